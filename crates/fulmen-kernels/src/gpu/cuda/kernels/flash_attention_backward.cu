// The backward pass of attention on tensor cores. gpu/attention/backward.rs has its formulas, and
// divides the work in the same way: a block holds TILE rows of one head of the outer side, and goes
// through the rows of the inner side that the mask pairs with them, TILE at a time.
//
//     FOR_KEYS   outer side   inner side   results
//     false      Q and dO     K and V      dQ
//     true       K and V      Q and dO     dK and dV
//
// Each step has two phases. First, a warp computes one 16 × 16 piece of P and dS, and leaves both
// in shared memory. Then each warp adds to its own dimensions of the gradients. So no score is
// computed twice, although the gradients of a head of 512 need the registers of all warps.

// A range of the inner side that is paired with a tile. The other fields matter only for keys.
struct MaskSegment {
    Range inner;
    Range key_rows;
    unsigned first_key_position;
};

// Two tensors of `[rows, heads, HEAD_DIM]`.
struct Side {
    const bf16 *q_or_k;
    const bf16 *do_or_v;
    unsigned heads;
};

struct Arguments {
    Side outer;
    Side inner;
    // `L` and `D`: `[queries, query heads]`
    const float *logsumexp;
    const float *d;
    const MaskTile *tiles;
    const MaskSegment *segments;
    const Range *visible;
    const unsigned *key_rows;
    // These have the shape of the outer side.
    float *grad_q_or_k;
    float *grad_v;
    float scale;
};

constexpr unsigned WARPS = THREADS / WARP;
constexpr unsigned COPIERS = THREADS / TILE;
constexpr unsigned TILE_PIECES = TILE / PIECE;
constexpr unsigned DIM_PIECES = PADDED_DIM / PIECE;
// A warp's pieces of a gradient's row are `WARPS` apart.
constexpr unsigned WARP_PIECES = (DIM_PIECES + WARPS - 1) / WARPS;
// The distance between the rows of P or dS, padded as HEAD_BYTES is.
constexpr unsigned WEIGHT_BYTES = TILE * sizeof(bf16) + 16;

typedef Sums Gradient[TILE_PIECES][WARP_PIECES];

// The tiles in shared memory, as offsets from its start.
constexpr unsigned OUTER_Q_OR_K = 0;
constexpr unsigned OUTER_DO_OR_V = OUTER_Q_OR_K + TILE * HEAD_BYTES;
constexpr unsigned INNER_Q_OR_K = OUTER_DO_OR_V + TILE * HEAD_BYTES;
constexpr unsigned INNER_DO_OR_V = INNER_Q_OR_K + TILE * HEAD_BYTES;
constexpr unsigned P = INNER_DO_OR_V + TILE * HEAD_BYTES;
constexpr unsigned DS = P + TILE * WEIGHT_BYTES;

// One step of one block.
struct Step {
    Range outer_rows;
    unsigned outer_head;
    MaskSegment segment;
    unsigned inner_start;
    unsigned inner_head;
};

// Starts to copy this thread's part of one row of both tensors of a side.
DEVICE void copy_side(unsigned tiles, const Side &side, unsigned row, unsigned head) {
    const size_t start = (size_t(row) * side.heads + head) * HEAD_DIM;
    const unsigned tile_row = threadIdx.x / COPIERS;
    copy_head<COPIERS>(tiles, tile_row, side.q_or_k + start);
    copy_head<COPIERS>(tiles + TILE * HEAD_BYTES, tile_row, side.do_or_v + start);
}

// Computes a piece of P and of dS, which are zero where the mask hides the key from the query.
DEVICE void compute_weights(const Arguments &arguments, const Step &step, char *shared_memory,
                            unsigned outer_piece, unsigned inner_piece) {
    const unsigned base = shared_address(shared_memory);
    Sums p = {};
    Sums ds = {};
#pragma unroll 2
    for (unsigned across = 0; across < DIM_PIECES; across++) {
        const unsigned outer = piece_at(base, outer_piece, across);
        const unsigned inner = piece_at(base, inner_piece, across);
        multiply_add(p, load_left(outer + OUTER_Q_OR_K, HEAD_BYTES),
                     load_right_transposed(inner + INNER_Q_OR_K, HEAD_BYTES));
        multiply_add(ds, load_left(outer + OUTER_DO_OR_V, HEAD_BYTES),
                     load_right_transposed(inner + INNER_DO_OR_V, HEAD_BYTES));
    }

    // So far `p` holds Q·Kᵀ, and `ds` holds dP.
    const MaskSegment &segment = step.segment;
    UNROLLED_FOR(cell, CELLS) {
        const unsigned outer =
            step.outer_rows.start + outer_piece * PIECE + Sums::row(Sums::side(cell));
        const unsigned inner = step.inner_start + inner_piece * PIECE + Sums::column(cell);
        const unsigned query = FOR_KEYS ? inner : outer;
        const unsigned key_position =
            FOR_KEYS ? segment.first_key_position + outer - segment.key_rows.start : inner;
        const bool exists = (FOR_KEYS ? segment.key_rows : step.outer_rows).contains(outer) &&
                            inner < segment.inner.end;
        if (!exists || !arguments.visible[query].contains(key_position)) {
            p.at[cell] = 0;
            ds.at[cell] = 0;
            continue;
        }
        const size_t index = FOR_KEYS ? size_t(query) * arguments.inner.heads + step.inner_head
                                      : size_t(query) * arguments.outer.heads + step.outer_head;
        p.at[cell] =
            power_of_two((arguments.scale * p.at[cell] - arguments.logsumexp[index]) * LOG2_E);
        ds.at[cell] = arguments.scale * p.at[cell] * (ds.at[cell] - arguments.d[index]);
    }

    UNROLLED_FOR(pair, CELLS / 2) {
        const unsigned cell = 2 * pair;
        char *place = shared_memory +
                      (outer_piece * PIECE + Sums::row(Sums::side(cell))) * WEIGHT_BYTES +
                      (inner_piece * PIECE + Sums::column(cell)) * sizeof(bf16);
        *reinterpret_cast<unsigned *>(place + P) = to_bf16_pair(p.at[cell], p.at[cell + 1]);
        *reinterpret_cast<unsigned *>(place + DS) = to_bf16_pair(ds.at[cell], ds.at[cell + 1]);
    }
}

// `gradient += weights · heads`, for the tiles at these addresses.
DEVICE void accumulate(Gradient &gradient, unsigned weights, unsigned heads) {
    if (threadIdx.x / WARP >= DIM_PIECES) return;
    UNROLLED_FOR(inner, TILE_PIECES) {
        Piece left[TILE_PIECES];
        UNROLLED_FOR(outer, TILE_PIECES) {
            const unsigned corner = (outer * WEIGHT_BYTES + inner * sizeof(bf16)) * PIECE;
            left[outer] = load_left(weights + corner, WEIGHT_BYTES);
        }
        UNROLLED_FOR(own, WARP_PIECES) {
            const unsigned across = own * WARPS + threadIdx.x / WARP;
            if (across >= DIM_PIECES) continue;
            const Piece right = load_right(piece_at(heads, inner, across), HEAD_BYTES);
            UNROLLED_FOR(outer, TILE_PIECES) {
                multiply_add(gradient[outer][own], left[outer], right);
            }
        }
    }
}

DEVICE void write_gradient(float *output, const Gradient &gradient, const Step &step,
                           unsigned heads) {
    UNROLLED_FOR(outer, TILE_PIECES) {
        UNROLLED_FOR(own, WARP_PIECES) {
            UNROLLED_FOR(pair, CELLS / 2) {
                const unsigned cell = 2 * pair;
                const size_t row =
                    step.outer_rows.start + outer * PIECE + Sums::row(Sums::side(cell));
                const unsigned across = own * WARPS + threadIdx.x / WARP;
                const unsigned dimension = across * PIECE + Sums::column(cell);
                if (row >= step.outer_rows.end || dimension >= HEAD_DIM) continue;
                const Sums &sums = gradient[outer][own];
                float *place = output + (row * heads + step.outer_head) * HEAD_DIM + dimension;
                *reinterpret_cast<float2 *>(place) = make_float2(sums.at[cell], sums.at[cell + 1]);
            }
        }
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    flash_attention_backward(const Arguments arguments) {
    extern __shared__ __align__(16) char shared_memory[];
    const unsigned base = shared_address(shared_memory);
    const unsigned warp = threadIdx.x / WARP;
    const unsigned copied_row = threadIdx.x / COPIERS;
    const MaskTile tile = arguments.tiles[blockIdx.x / arguments.outer.heads];

    Step step;
    step.outer_rows = tile.rows;
    step.outer_head = blockIdx.x % arguments.outer.heads;
    // A query head has one KV head, and a KV head has a group of query heads.
    const unsigned first_head = step.outer_head * arguments.inner.heads / arguments.outer.heads;
    const unsigned head_count = FOR_KEYS ? arguments.inner.heads / arguments.outer.heads : 1;

    // A short tile repeats its last row, on either side.
    const unsigned outer_row = min(tile.rows.start + copied_row, tile.rows.end - 1);
    copy_side(base + OUTER_Q_OR_K, arguments.outer, outer_row, step.outer_head);
    wait_for_copies();

    Gradient grad_q_or_k = {};
    Gradient grad_v = {};
    for (unsigned segment = tile.segments.start; segment < tile.segments.end; segment++) {
        step.segment = arguments.segments[segment];
        const Range inner = step.segment.inner;
        for (step.inner_head = first_head; step.inner_head < first_head + head_count;
             step.inner_head++) {
            for (step.inner_start = inner.start; step.inner_start < inner.end;
                 step.inner_start += TILE) {
                const unsigned position = min(step.inner_start + copied_row, inner.end - 1);
                const unsigned inner_row = FOR_KEYS ? position : arguments.key_rows[position];
                copy_side(base + INNER_Q_OR_K, arguments.inner, inner_row, step.inner_head);
                wait_for_copies();
                __syncthreads();

                if (warp < TILE_PIECES * TILE_PIECES) {
                    compute_weights(arguments, step, shared_memory, warp / TILE_PIECES,
                                    warp % TILE_PIECES);
                }
                __syncthreads();

                accumulate(grad_q_or_k, base + DS, base + INNER_Q_OR_K);
                if (FOR_KEYS) accumulate(grad_v, base + P, base + INNER_DO_OR_V);
                __syncthreads();
            }
        }
    }

    write_gradient(arguments.grad_q_or_k, grad_q_or_k, step, arguments.outer.heads);
    if (FOR_KEYS) write_gradient(arguments.grad_v, grad_v, step, arguments.outer.heads);
}
