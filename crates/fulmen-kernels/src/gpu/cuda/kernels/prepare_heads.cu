// Takes the projections of an attention layer to what flash_attention.cu reads. It normalizes each
// head, rotates the queries and keys (RoPE), and writes the keys and values into the KV cache.
//
// A warp takes one head of HEAD_DIM values. The warps take all query heads first, then the key
// heads, the value heads, and last any cached heads that have to move to the cache's new buffers.
//
// RoPE rotates each dimension `i < PAIRS` together with dimension `i + PARTNER_OFFSET`.

// The keys, or the values.
struct CachedHeads {
    Matrix projected;
    Norm norm;
    // `[moved_rows, kv_heads × HEAD_DIM]`
    const bf16 *moved;
    // `[cached_rows + tokens, kv_heads × HEAD_DIM]`
    bf16 *cache;
};

struct Arguments {
    // `[query_count, heads × HEAD_DIM]`. If there are `gates`, each head is followed by its gate.
    Matrix projected_queries;
    Norm query_norm;
    CachedHeads keys;
    CachedHeads values;
    // `[tokens, PAIRS]`
    const float *cos;
    const float *sin;
    // The token of each query, or null if every token has a query.
    const unsigned *query_tokens;
    // `[query_count, heads × HEAD_DIM]`
    bf16 *queries;
    bf16 *gates;
    unsigned query_count;
    unsigned tokens;
    unsigned cached_rows;
    // Zero if the cached rows are in place already, and otherwise `cached_rows`.
    unsigned moved_rows;
    unsigned heads;
    unsigned kv_heads;
};

// Each lane holds this many vectors of a head, which are called its items.
constexpr unsigned ITEMS = (HEAD_DIM / VECTOR + WARP - 1) / WARP;

DEVICE unsigned dimension_of(unsigned item) { return (item * WARP + threadIdx.x % WARP) * VECTOR; }

// A token's sines or cosines from `first_pair` on, with `unrotated` past the last pair.
DEVICE Vector load_angles(const float *table, unsigned token, unsigned first_pair,
                          float unrotated) {
    const float *angles = table + size_t(token) * PAIRS + first_pair;
    if (PAIRS % VECTOR == 0) return load_vector(angles);
    Vector x;
    UNROLLED_FOR(i, VECTOR) { x.at[i] = first_pair + i < PAIRS ? angles[i] : unrotated; }
    return x;
}

// Where a head is in its projection.
struct HeadPlace {
    unsigned row;
    unsigned column;
    unsigned token;
};

template <bool ROTATES>
DEVICE void prepare_head(const Arguments &arguments, const Matrix &projected, const Norm &norm,
                         HeadPlace place, bf16 *output) {
    Vector head[ITEMS] = {};
    float squares = 0;
    UNROLLED_FOR(item, ITEMS) {
        if (dimension_of(item) >= HEAD_DIM) continue;
        head[item] = load_vector(projected, place.row, place.column + dimension_of(item));
        squares += sum_of_squares(head[item]);
    }
    const float factor = inverse_rms(sum_over_lanes<WARP>(squares), HEAD_DIM, norm.epsilon);

    UNROLLED_FOR(item, ITEMS) {
        const unsigned dimension = dimension_of(item);
        if (dimension >= HEAD_DIM) continue;
        Vector x = head[item];
        if (norm.gain) x = normalized(x, factor, norm.gain + dimension);

        const bool is_second = dimension >= PARTNER_OFFSET;
        const unsigned first_pair = is_second ? dimension - PARTNER_OFFSET : dimension;
        if (ROTATES && first_pair < PAIRS) {
            // Another lane has just loaded the partner, so it comes from the L1 cache.
            const unsigned other = is_second ? first_pair : first_pair + PARTNER_OFFSET;
            Vector partner = load_vector(projected, place.row, place.column + other);
            if (norm.gain) partner = normalized(partner, factor, norm.gain + other);
            const Vector cos = load_angles(arguments.cos, place.token, first_pair, 1.0f);
            const Vector sin = load_angles(arguments.sin, place.token, first_pair, 0.0f);
            const float sign = is_second ? 1.0f : -1.0f;
            UNROLLED_FOR(i, VECTOR) {
                x.at[i] = x.at[i] * cos.at[i] + sign * partner.at[i] * sin.at[i];
            }
        }
        store_vector(output + dimension, x);
    }
}

DEVICE void prepare_query(const Arguments &arguments, unsigned index) {
    const unsigned row = index / arguments.heads;
    const unsigned head_stride = arguments.gates ? 2 * HEAD_DIM : HEAD_DIM;
    const unsigned column = index % arguments.heads * head_stride;
    const unsigned token = arguments.query_tokens ? arguments.query_tokens[row] : row;
    const size_t start = size_t(index) * HEAD_DIM;
    prepare_head<true>(arguments, arguments.projected_queries, arguments.query_norm,
                       {row, column, token}, arguments.queries + start);
    if (!arguments.gates) return;
    UNROLLED_FOR(item, ITEMS) {
        if (dimension_of(item) >= HEAD_DIM) continue;
        const unsigned gate_column = column + HEAD_DIM + dimension_of(item);
        store_vector(arguments.gates + start + dimension_of(item),
                     load_vector(arguments.projected_queries, row, gate_column));
    }
}

template <bool ROTATES>
DEVICE void append_head(const Arguments &arguments, const CachedHeads &heads, unsigned index) {
    const unsigned token = index / arguments.kv_heads;
    const unsigned column = index % arguments.kv_heads * HEAD_DIM;
    const size_t cached_heads = size_t(arguments.cached_rows) * arguments.kv_heads;
    prepare_head<ROTATES>(arguments, heads.projected, heads.norm, {token, column, token},
                          heads.cache + (cached_heads + index) * HEAD_DIM);
}

DEVICE void move_head(const CachedHeads &heads, unsigned index) {
    UNROLLED_FOR(item, ITEMS) {
        if (dimension_of(item) >= HEAD_DIM) continue;
        const size_t at = size_t(index) * HEAD_DIM + dimension_of(item);
        *reinterpret_cast<uint4 *>(heads.cache + at) =
            *reinterpret_cast<const uint4 *>(heads.moved + at);
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) prepare_heads(const Arguments arguments) {
    const unsigned query_heads = arguments.query_count * arguments.heads;
    const unsigned new_heads = arguments.tokens * arguments.kv_heads;
    const unsigned moved_heads = arguments.moved_rows * arguments.kv_heads;

    unsigned index = blockIdx.x * (THREADS / WARP) + threadIdx.x / WARP;
    if (index < query_heads) return prepare_query(arguments, index);
    index -= query_heads;
    if (index < new_heads) return append_head<true>(arguments, arguments.keys, index);
    index -= new_heads;
    if (index < new_heads) return append_head<false>(arguments, arguments.values, index);
    index -= new_heads;
    if (index < moved_heads) {
        move_head(arguments.keys, index);
        move_head(arguments.values, index);
    }
}
