// `softmax(scale · Q · Kᵀ) · V` on tensor cores, by the method of Dao's FlashAttention-2. The
// scores never leave the registers: the keys are taken in steps of STEP_KEYS, and what has been
// summed so far is rescaled whenever a row's largest score grows.
//
// A block takes one KV head and one tile of queries. Its ROWS rows are the pairs of such a query
// and a query head of that KV head's group, so that all of them read the same keys. Each warp takes
// 16 rows. The output of a head of 512 does not fit a warp's registers, so there SPLITS warps
// compute the same scores and each keeps a part of the output.
//
// A few queries over very many keys would leave most of the GPU idle. The keys are then cut into
// `key_parts`, each part gets blocks of its own, and merge_attention.cu joins their results.

struct Arguments {
    // `[queries, heads, HEAD_DIM]`
    const bf16 *queries;
    // If not null, the output is multiplied by the sigmoid of these. They have the same shape.
    const bf16 *gates;
    // `[keys, kv_heads, HEAD_DIM]`
    const bf16 *keys;
    const bf16 *values;
    const MaskTile *tiles;
    // For each query, the positions in `key_rows` of the keys that it sees.
    const Range *visible;
    const unsigned *key_rows;
    // For inference. `output.values` is needed even if only the FP8 codes are wanted.
    LinearInput output;
    // For FP8: `[queries, heads × SPLITS]` for the largest magnitude in each warp's part of a row,
    // and for each tile a count of its finished blocks, which is zero before and after the launch.
    float *largest;
    unsigned *finished_blocks;
    // For training and for parts of the keys, in place of `output`: each part's output, and
    // `[key_parts, queries, heads]` for the logarithm of each softmax's divisor.
    float *f32_output;
    float *logsumexp;
    unsigned query_count;
    unsigned key_parts;
    unsigned heads;
    unsigned kv_heads;
    float scale;
};

constexpr unsigned KEY_PIECES = STEP_KEYS / PIECE;
constexpr unsigned OUTPUT_PIECES = PADDED_DIM / SPLITS / PIECE;
// This many threads copy one head, which is at least one line of the cache at a time.
constexpr unsigned COPIERS = THREADS / STEP_KEYS > 8 ? THREADS / STEP_KEYS : 8;
constexpr unsigned COPIED_AT_ONCE = THREADS / COPIERS;
constexpr unsigned COPY_TURNS = STEP_KEYS / COPIED_AT_ONCE;

// The rows of K and V that this thread helps to copy in one step.
struct StepRows {
    unsigned at[COPY_TURNS];
};

// A last step that is short repeats its last key, which the mask then hides.
DEVICE StepRows rows_of_step(const unsigned *key_rows, unsigned step, unsigned end) {
    StepRows rows;
    UNROLLED_FOR(turn, COPY_TURNS) {
        rows.at[turn] =
            key_rows[min(step + turn * COPIED_AT_ONCE + threadIdx.x / COPIERS, end - 1)];
    }
    return rows;
}

DEVICE void copy_step(unsigned tile, const bf16 *first_head, unsigned width, const StepRows &rows) {
    UNROLLED_FOR(turn, COPY_TURNS) {
        copy_head<COPIERS>(tile, turn * COPIED_AT_ONCE + threadIdx.x / COPIERS,
                           first_head + size_t(rows.at[turn]) * width);
    }
}

// What a block's rows stand for.
struct BlockRows {
    Range queries;
    unsigned heads;
    unsigned group_size;
    unsigned first_head;

    // Rows past the tile's end repeat its last query, and are not written.
    DEVICE bool exists(unsigned row) const {
        return queries.start + row / group_size < queries.end;
    }
    DEVICE unsigned query(unsigned row) const {
        return min(queries.start + row / group_size, queries.end - 1);
    }
    // The row's index among all pairs of a query and a head.
    DEVICE size_t index(unsigned row) const {
        return size_t(query(row)) * heads + first_head + row % group_size;
    }
};

// The running softmax of a lane's two rows. Scores are multiplied by LOG2_E.
struct Softmax {
    // It starts finite, so that a step in which a row sees no key leaves that row as it is.
    float largest[2] = {-1e30f, -1e30f};
    // This lane's part of the divisor.
    float total[2] = {};
};

// Turns a step's scores into weights that are not yet divided, and rescales the sums to match.
DEVICE void weigh_scores(Sums (&scores)[KEY_PIECES], Sums (&output)[OUTPUT_PIECES],
                         Softmax &softmax, const Range (&visible)[2], unsigned step, float scale) {
    const float negative_infinity = __uint_as_float(0xff800000);
    float largest[2] = {softmax.largest[0], softmax.largest[1]};
    UNROLLED_FOR(piece, KEY_PIECES) {
        UNROLLED_FOR(cell, CELLS) {
            const unsigned side = Sums::side(cell);
            const bool is_seen = visible[side].contains(step + piece * PIECE + Sums::column(cell));
            float &score = scores[piece].at[cell];
            score = is_seen ? score * scale : negative_infinity;
            largest[side] = fmaxf(largest[side], score);
        }
    }

    float factor[2];
    UNROLLED_FOR(side, 2) {
        largest[side] = max_over_lanes<LANES_PER_ROW>(largest[side]);
        factor[side] = power_of_two(softmax.largest[side] - largest[side]);
        softmax.largest[side] = largest[side];
        softmax.total[side] *= factor[side];
    }
    UNROLLED_FOR(piece, KEY_PIECES) {
        UNROLLED_FOR(cell, CELLS) {
            float &score = scores[piece].at[cell];
            score = power_of_two(score - largest[Sums::side(cell)]);
            softmax.total[Sums::side(cell)] += score;
        }
    }
    // Over a long prompt, most steps have no new largest score.
    if (__any_sync(ALL_LANES, factor[0] != 1.0f || factor[1] != 1.0f)) {
        UNROLLED_FOR(piece, OUTPUT_PIECES) {
            UNROLLED_FOR(cell, CELLS) { output[piece].at[cell] *= factor[Sums::side(cell)]; }
        }
    }
}

// Where a warp's part of the output is.
struct WarpPlace {
    unsigned first_row;
    unsigned split;

    DEVICE unsigned dimension(unsigned piece, unsigned cell) const {
        return (split * OUTPUT_PIECES + piece) * PIECE + Sums::column(cell);
    }
};

DEVICE void write_f32_output(const Arguments &arguments, const BlockRows &rows, WarpPlace warp,
                             unsigned key_part, const Sums (&output)[OUTPUT_PIECES],
                             const Softmax &softmax) {
    const size_t part_start = size_t(key_part) * arguments.query_count * arguments.heads;
    UNROLLED_FOR(side, 2) {
        const unsigned row = warp.first_row + Sums::row(side);
        const size_t index = part_start + rows.index(row);
        const float total = sum_over_lanes<LANES_PER_ROW>(softmax.total[side]);
        if (!rows.exists(row)) continue;
        // A row may see none of a part's keys. Its sums are then zero.
        const float inverse_total = total == 0.0f ? 0.0f : 1.0f / total;
        UNROLLED_FOR(piece, OUTPUT_PIECES) {
            UNROLLED_FOR(half, 2) {
                const unsigned cell = 4 * half + 2 * side;
                if (warp.dimension(piece, cell) >= HEAD_DIM) continue;
                float *place =
                    arguments.f32_output + index * HEAD_DIM + warp.dimension(piece, cell);
                *reinterpret_cast<float2 *>(place) =
                    make_float2(output[piece].at[cell] * inverse_total,
                                output[piece].at[cell + 1] * inverse_total);
            }
        }
        if (warp.split == 0 && threadIdx.x % LANES_PER_ROW == 0) {
            arguments.logsumexp[index] = softmax.largest[side] / LOG2_E + logf(total);
        }
    }
}

DEVICE void write_bf16_output(const Arguments &arguments, const BlockRows &rows, WarpPlace warp,
                              const Sums (&output)[OUTPUT_PIECES], const Softmax &softmax) {
    UNROLLED_FOR(side, 2) {
        const unsigned row = warp.first_row + Sums::row(side);
        const bool exists = rows.exists(row);
        const size_t index = rows.index(row);
        const float inverse_total = 1.0f / sum_over_lanes<LANES_PER_ROW>(softmax.total[side]);

        // All gates are loaded first, as each load would otherwise wait for the store before it.
        unsigned gates[OUTPUT_PIECES][2] = {};
        UNROLLED_FOR(piece, OUTPUT_PIECES) {
            UNROLLED_FOR(half, 2) {
                const unsigned dimension = warp.dimension(piece, 4 * half);
                if (!arguments.gates || dimension >= HEAD_DIM) continue;
                const bf16 *pair = arguments.gates + index * HEAD_DIM + dimension;
                gates[piece][half] = *reinterpret_cast<const unsigned *>(pair);
            }
        }

        float largest = 0;
        UNROLLED_FOR(piece, OUTPUT_PIECES) {
            UNROLLED_FOR(half, 2) {
                const unsigned cell = 4 * half + 2 * side;
                const unsigned dimension = warp.dimension(piece, cell);
                if (!exists || dimension >= HEAD_DIM) continue;
                float low = output[piece].at[cell] * inverse_total;
                float high = output[piece].at[cell + 1] * inverse_total;
                if (arguments.gates) {
                    low *= sigmoid(low_bf16(gates[piece][half]));
                    high *= sigmoid(high_bf16(gates[piece][half]));
                }
                const unsigned pair = to_bf16_pair(low, high);
                bf16 *place = arguments.output.values + index * HEAD_DIM + dimension;
                *reinterpret_cast<unsigned *>(place) = pair;
                largest = fmaxf(largest, fmaxf(fabsf(low_bf16(pair)), fabsf(high_bf16(pair))));
            }
        }

        largest = max_over_lanes<LANES_PER_ROW>(largest);
        if (arguments.largest && exists && threadIdx.x % LANES_PER_ROW == 0) {
            arguments.largest[index * SPLITS + warp.split] = largest;
        }
    }
}

// A token's FP8 scale depends on all of its heads, which several blocks compute. So the block that
// finishes a tile last rounds the tile's rows, while they are still in the L2 cache. The fences
// make each block's output visible before its count is, and `__ldcg` reads past the block's own L1
// cache.
DEVICE void round_finished_tile(const Arguments &arguments, unsigned tile, Range queries) {
    __threadfence();
    __syncthreads();
    const unsigned last = arguments.kv_heads - 1;
    // The count goes back to zero after `last`.
    const bool is_last =
        threadIdx.x == 0 && atomicInc(arguments.finished_blocks + tile, last) == last;
    if (!__syncthreads_or(is_last)) return;
    __threadfence();

    const unsigned lane = threadIdx.x % WARP;
    const unsigned parts = arguments.heads * SPLITS;
    const unsigned vectors = arguments.heads * HEAD_DIM / VECTOR;
    const uint4 *values = reinterpret_cast<const uint4 *>(arguments.output.values);
    uint2 *codes = reinterpret_cast<uint2 *>(arguments.output.codes);
    for (size_t query = queries.start + threadIdx.x / WARP; query < queries.end;
         query += THREADS / WARP) {
        float largest = 0;
        for (unsigned part = lane; part < parts; part += WARP) {
            largest = fmaxf(largest, __ldcg(arguments.largest + query * parts + part));
        }
        const float scale = fp8_scale(max_over_lanes<WARP>(largest));
        if (lane == 0) arguments.output.scales[query] = scale;

        // One block reads all of this, so each thread must have many loads under way at once.
        constexpr unsigned BATCH = 16;
        for (unsigned first = lane; first < vectors; first += BATCH * WARP) {
            uint4 batch[BATCH];
            UNROLLED_FOR(i, BATCH) {
                batch[i] = __ldcg(values + query * vectors + min(first + i * WARP, vectors - 1));
            }
            UNROLLED_FOR(i, BATCH) {
                const unsigned vector = first + i * WARP;
                if (vector >= vectors) continue;
                codes[query * vectors + vector] = to_fp8(from_bf16(batch[i]), scale);
            }
        }
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    flash_attention(const Arguments arguments) {
    extern __shared__ __align__(16) char shared_memory[];
    const unsigned query_tile = shared_address(shared_memory);
    const unsigned key_tile = query_tile + ROWS * HEAD_BYTES;
    const unsigned value_tile = key_tile + STEP_KEYS * HEAD_BYTES;

    // Later queries see more keys. They go first, so that the short blocks fill the gaps at the
    // end.
    const unsigned tile = (gridDim.x - 1 - blockIdx.x) / arguments.kv_heads / arguments.key_parts;
    const unsigned key_part = blockIdx.x / arguments.kv_heads % arguments.key_parts;
    const unsigned kv_head = blockIdx.x % arguments.kv_heads;
    const unsigned group_size = arguments.heads / arguments.kv_heads;
    const BlockRows rows = {arguments.tiles[tile].rows, arguments.heads, group_size,
                            kv_head * group_size};
    const unsigned row_piece = threadIdx.x / WARP % (ROWS / PIECE);
    const unsigned split = threadIdx.x / WARP / (ROWS / PIECE);

    // Both ends of the visible range grow with the query.
    const unsigned first_key = arguments.visible[rows.queries.start].start;
    const unsigned end_key = arguments.visible[rows.queries.end - 1].end;
    // A part has whole steps, so that no step reaches into the next part.
    const unsigned all_steps = (end_key - first_key + STEP_KEYS - 1) / STEP_KEYS;
    const unsigned part_keys =
        (all_steps + arguments.key_parts - 1) / arguments.key_parts * STEP_KEYS;
    const unsigned start = first_key + key_part * part_keys;
    const unsigned end = min(start + part_keys, end_key);
    const Range visible[2] = {arguments.visible[rows.query(row_piece * PIECE + Sums::row(0))],
                              arguments.visible[rows.query(row_piece * PIECE + Sums::row(1))]};
    const bf16 *keys = arguments.keys + kv_head * HEAD_DIM;
    const bf16 *values = arguments.values + kv_head * HEAD_DIM;
    const unsigned kv_width = arguments.kv_heads * HEAD_DIM;

    for (unsigned row = threadIdx.x / COPIERS; row < ROWS; row += COPIED_AT_ONCE) {
        copy_head<COPIERS>(query_tile, row, arguments.queries + rows.index(row) * HEAD_DIM);
    }
    StepRows step_rows = rows_of_step(arguments.key_rows, start, end);
    copy_step(key_tile, keys, kv_width, step_rows);

    // A step's values arrive while its scores are computed, and the next keys during the rest.
    Softmax softmax;
    Sums output[OUTPUT_PIECES] = {};
    for (unsigned step = start; step < end; step += STEP_KEYS) {
        wait_for_copies();
        __syncthreads();
        copy_step(value_tile, values, kv_width, step_rows);
        step_rows = rows_of_step(arguments.key_rows, step + STEP_KEYS, end);

        Sums scores[KEY_PIECES] = {};
#pragma unroll 4
        for (unsigned across = 0; across < PADDED_DIM / PIECE; across++) {
            const Piece query = load_left(piece_at(query_tile, row_piece, across), HEAD_BYTES);
            UNROLLED_FOR(piece, KEY_PIECES) {
                const unsigned corner = piece_at(key_tile, piece, across);
                multiply_add(scores[piece], query, load_right_transposed(corner, HEAD_BYTES));
            }
        }

        wait_for_copies();
        __syncthreads();
        if (step + STEP_KEYS < end) copy_step(key_tile, keys, kv_width, step_rows);

        weigh_scores(scores, output, softmax, visible, step, arguments.scale * LOG2_E);
        UNROLLED_FOR(piece, KEY_PIECES) {
            const Piece weights = to_left(scores[piece]);
            UNROLLED_FOR(across, OUTPUT_PIECES) {
                const unsigned corner = piece_at(value_tile, piece, split * OUTPUT_PIECES + across);
                multiply_add(output[across], weights, load_right(corner, HEAD_BYTES));
            }
        }
    }

    // A part without any keys has not waited for its first copies.
    wait_for_copies();
    const WarpPlace warp = {row_piece * PIECE, split};
    if (arguments.f32_output)
        return write_f32_output(arguments, rows, warp, key_part, output, softmax);
    write_bf16_output(arguments, rows, warp, output, softmax);
    if (arguments.output.codes) round_finished_tile(arguments, tile, rows.queries);
}
