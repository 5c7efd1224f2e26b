// The gated delta rule for inference, token by token, with the state in registers:
//
//     u = β·(v − exp(g)·Sᵀk)
//     S ← exp(g)·S + k·uᵀ
//     o = Sᵀq
//
// The columns of a head's `[KEY_DIM, value_dim]` state do not depend on each other. A block takes
// COLUMNS of them, and LANES adjacent lanes share one. The block goes through all branches of the
// token tree in order, and the state leaves its registers only where a later branch needs it.
//
// The inputs are copied to shared memory in stages of STAGE_TOKENS, one stage ahead.

// A branch takes its state from a slot, and may leave it in one. A slot holds all heads' states.
struct Branch {
    unsigned end_token;
    unsigned input_slot;
    unsigned output_slot;
};

// As an input, the state is still in the registers. As an output, no later branch reads it.
constexpr unsigned NO_SLOT = 0;
constexpr unsigned INITIAL_SLOT = 1;
constexpr unsigned TRUNK_SLOT = 2;
constexpr unsigned FIRST_FORK_SLOT = 3;

struct Arguments {
    // `[tokens, channels]`: the queries, the keys and then the values.
    const float *convolved;
    // `[tokens, value_heads]`: `exp(g)` and `β`.
    const float2 *gates;
    const Branch *branches;
    // Null stands for zeros.
    const float *initial_state;
    float *trunk_state;
    float *fork_states;
    // `[tokens, value_heads × value_dim]`
    float *output;
    unsigned tokens;
    unsigned key_heads;
    unsigned value_heads;
    unsigned value_dim;
};

// A lane has runs of four rows of its column. The lanes take the runs in turn, so that together
// they read adjacent bytes of a key.
constexpr unsigned RUNS = KEY_DIM / 4 / LANES;

struct Stage {
    float4 queries[STAGE_TOKENS][KEY_DIM / 4];
    float4 keys[STAGE_TOKENS][KEY_DIM / 4];
    float values[STAGE_TOKENS][COLUMNS];
    float2 gates[STAGE_TOKENS];
};

// Where a block's inputs for token 0 are.
struct BlockInputs {
    const float *queries;
    const float *keys;
    const float *values;
    unsigned channels;
};

// A last stage that is short repeats the last token.
DEVICE void copy_stage(Stage &stage, const BlockInputs &inputs, unsigned first, unsigned tokens) {
    for (unsigned at = threadIdx.x; at < STAGE_TOKENS * KEY_DIM / 4; at += THREADS) {
        const unsigned token = at / (KEY_DIM / 4);
        const unsigned run = at % (KEY_DIM / 4);
        const size_t start = size_t(min(first + token, tokens - 1)) * inputs.channels + 4 * run;
        copy_async(shared_address(&stage.queries[token][run]), inputs.queries + start);
        copy_async(shared_address(&stage.keys[token][run]), inputs.keys + start);
    }
    for (unsigned at = threadIdx.x; at < STAGE_TOKENS * COLUMNS / 4; at += THREADS) {
        const unsigned token = at / (COLUMNS / 4);
        const unsigned column = at % (COLUMNS / 4) * 4;
        const size_t start = size_t(min(first + token, tokens - 1)) * inputs.channels + column;
        copy_async(shared_address(&stage.values[token][column]), inputs.values + start);
    }
}

// A lane's part of the state, and where that part is within a slot.
struct State {
    float4 runs[RUNS];
    unsigned first_offset;
    unsigned value_dim;

    DEVICE unsigned offset(unsigned run, unsigned row) const {
        return first_offset + (run * LANES * 4 + row) * value_dim;
    }

    DEVICE void load(const float *slot) {
        UNROLLED_FOR(run, RUNS) {
            runs[run] = slot ? make_float4(slot[offset(run, 0)], slot[offset(run, 1)],
                                           slot[offset(run, 2)], slot[offset(run, 3)])
                             : make_float4(0, 0, 0, 0);
        }
    }

    DEVICE void store(float *slot) const {
        UNROLLED_FOR(run, RUNS) {
            slot[offset(run, 0)] = runs[run].x;
            slot[offset(run, 1)] = runs[run].y;
            slot[offset(run, 2)] = runs[run].z;
            slot[offset(run, 3)] = runs[run].w;
        }
    }

    // The product of the whole column with a key or query, of which this lane has `vector`. There
    // are four sums, so that each addition need not wait for the one before.
    DEVICE float dot(const float4 (&vector)[RUNS]) const {
        float4 sums = make_float4(0, 0, 0, 0);
        UNROLLED_FOR(run, RUNS) {
            sums.x += runs[run].x * vector[run].x;
            sums.y += runs[run].y * vector[run].y;
            sums.z += runs[run].z * vector[run].z;
            sums.w += runs[run].w * vector[run].w;
        }
        return sum_over_lanes<LANES>((sums.x + sums.y) + (sums.z + sums.w));
    }

    // Takes the state through one token of a stage, and returns the column's output.
    DEVICE float advance(const Stage &stage, unsigned token) {
        float4 key[RUNS];
        float4 query[RUNS];
        UNROLLED_FOR(run, RUNS) {
            key[run] = stage.keys[token][run * LANES + threadIdx.x % LANES];
            query[run] = stage.queries[token][run * LANES + threadIdx.x % LANES];
        }
        const float decay = stage.gates[token].x;
        const float beta = stage.gates[token].y;
        const float update = beta * (stage.values[token][threadIdx.x / LANES] - decay * dot(key));
        UNROLLED_FOR(run, RUNS) {
            runs[run].x = decay * runs[run].x + key[run].x * update;
            runs[run].y = decay * runs[run].y + key[run].y * update;
            runs[run].z = decay * runs[run].z + key[run].z * update;
            runs[run].w = decay * runs[run].w + key[run].w * update;
        }
        return dot(query);
    }
};

// A thread reads back only what it wrote itself, so the slots need no barrier.
DEVICE float *written_slot(const Arguments &arguments, unsigned slot) {
    if (slot == TRUNK_SLOT) return arguments.trunk_state;
    const size_t slot_values = size_t(arguments.value_heads) * KEY_DIM * arguments.value_dim;
    return arguments.fork_states + (slot - FIRST_FORK_SLOT) * slot_values;
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    delta_recurrence(const Arguments arguments) {
    extern __shared__ __align__(16) char shared_memory[];
    Stage *stages = reinterpret_cast<Stage *>(shared_memory);

    const unsigned tokens = arguments.tokens;
    const unsigned key_width = arguments.key_heads * KEY_DIM;
    const unsigned value_width = arguments.value_heads * arguments.value_dim;
    const unsigned first_column = blockIdx.x * COLUMNS;
    const unsigned column = first_column + threadIdx.x / LANES;
    const unsigned head = first_column / arguments.value_dim;
    const unsigned key_start = head * arguments.key_heads / arguments.value_heads * KEY_DIM;
    const BlockInputs inputs = {
        arguments.convolved + key_start, arguments.convolved + key_width + key_start,
        arguments.convolved + 2 * key_width + first_column, 2 * key_width + value_width};
    // A token's gates are too few bytes for `copy_async`, so they wait in a register instead.
    const auto load_gates = [&](unsigned first) {
        const size_t token = min(first + threadIdx.x % STAGE_TOKENS, tokens - 1);
        return arguments.gates[token * arguments.value_heads + head];
    };

    State state;
    state.value_dim = arguments.value_dim;
    state.first_offset = (head * KEY_DIM + threadIdx.x % LANES * 4) * arguments.value_dim +
                         column % arguments.value_dim;
    state.load(arguments.initial_state);
    const Branch *next_branch = arguments.branches;
    Branch branch = *next_branch++;

    copy_stage(stages[0], inputs, 0, tokens);
    float2 gates = load_gates(0);
    for (unsigned first = 0; first < tokens; first += STAGE_TOKENS) {
        const unsigned parity = first / STAGE_TOKENS % 2;
        if (threadIdx.x < STAGE_TOKENS) stages[parity].gates[threadIdx.x] = gates;
        wait_for_copies();
        __syncthreads();
        const unsigned end = min(first + STAGE_TOKENS, tokens);
        if (end < tokens) copy_stage(stages[1 - parity], inputs, end, tokens);
        gates = load_gates(end);

        for (unsigned token = first; token < end;) {
            const unsigned stop = min(end, branch.end_token);
#pragma unroll 2
            for (; token < stop; token++) {
                const float output = state.advance(stages[parity], token - first);
                if (threadIdx.x % LANES == 0) {
                    arguments.output[size_t(token) * value_width + column] = output;
                }
            }
            if (token < branch.end_token) break;

            if (branch.output_slot != NO_SLOT)
                state.store(written_slot(arguments, branch.output_slot));
            if (token == tokens) break;
            branch = *next_branch++;
            if (branch.input_slot == INITIAL_SLOT) {
                state.load(arguments.initial_state);
            } else if (branch.input_slot != NO_SLOT) {
                state.load(written_slot(arguments, branch.input_slot));
            }
        }
    }
}
