// The gated delta rule, token by token:
//
//     e = v − exp(g)·Sᵀk          the error of the value that the state holds for this key
//     S ← exp(g)·S + k·(β·e)ᵀ
//     o = Sᵀq
//
// The lines of delta_state.cuh are the state's columns. A block goes through all branches of the
// token tree in order, and the state leaves its registers only where it is needed later.

// A branch takes its state from a slot, and may leave it in one. A slot holds all heads' states.
struct Branch {
    unsigned end_token;
    unsigned input_slot;
    unsigned output_slot;
};

// As an input, the state is still in the registers. As an output, nothing reads it later.
constexpr unsigned NO_SLOT = 0;
constexpr unsigned INITIAL_SLOT = 1;
constexpr unsigned TRUNK_SLOT = 2;
constexpr unsigned FIRST_KEPT_SLOT = 3;

struct Arguments {
    DeltaInputs inputs;
    const Branch *branches;
    // Null stands for zeros.
    const float *initial_state;
    float *trunk_state;
    float *kept_states;
    // `o`, and `e` if WRITES_ERRORS: `[tokens, value_heads × VALUE_DIM]`
    float *output;
    float *errors;
};

struct Stage {
    float queries[STAGE_TOKENS][KEY_DIM];
    float keys[STAGE_TOKENS][KEY_DIM];
    float values[STAGE_TOKENS][LINES];
    Gates gates[STAGE_TOKENS];
};

// A thread reads back only what it wrote itself, so the slots need no barrier.
DEVICE float *written_slot(const Arguments &arguments, unsigned slot) {
    if (slot == TRUNK_SLOT) return arguments.trunk_state;
    return arguments.kept_states + arguments.inputs.state_start(slot - FIRST_KEPT_SLOT, 0);
}

// Takes the state through a stage's `token`. `start` is where the thread's results for it go.
DEVICE void advance(const Arguments &arguments, Columns &state, const Stage &stage, unsigned token,
                    size_t start) {
    const Line key = Line::of(stage.keys[token]);
    const Line query = Line::of(stage.queries[token]);
    const Gates gates = stage.gates[token];
    float errors[THREAD_LINES];
    UNROLLED_FOR(line, THREAD_LINES) {
        const float value = stage.values[token][first_own_line() + line];
        errors[line] = value - gates.decay * state.lines[line].dot(key);
    }
    float outputs[THREAD_LINES];
    UNROLLED_FOR(line, THREAD_LINES) {
        state.lines[line].update(gates.decay, gates.beta * errors[line], key);
        outputs[line] = state.lines[line].dot(query);
    }
    if (lane_in_line() != 0) return;
    UNROLLED_FOR(line, THREAD_LINES) {
        arguments.output[start + line] = outputs[line];
        if (WRITES_ERRORS) arguments.errors[start + line] = errors[line];
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    delta_recurrence(const Arguments arguments) {
    extern __shared__ __align__(16) char shared_memory[];
    Stage *stages = reinterpret_cast<Stage *>(shared_memory);

    const DeltaInputs &inputs = arguments.inputs;
    const unsigned tokens = inputs.tokens;
    const unsigned first_column = blockIdx.x * LINES;
    const unsigned head = first_column / VALUE_DIM;
    const size_t in_slot = inputs.state_start(0, head) + first_column % VALUE_DIM;
    const auto copy_stage = [&](Stage &stage, unsigned first) {
        const unsigned key_start = inputs.key_start(head);
        copy_tokens(stage.queries, inputs.queries + key_start, inputs.key_stride, first, tokens);
        copy_tokens(stage.keys, inputs.keys + key_start, inputs.key_stride, first, tokens);
        copy_tokens(stage.values, inputs.values + first_column, inputs.value_stride, first, tokens);
    };
    const auto initial_state = [&] {
        return arguments.initial_state ? Columns::load(arguments.initial_state + in_slot)
                                       : Columns{};
    };

    Columns state = initial_state();
    const Branch *next_branch = arguments.branches;
    Branch branch = *next_branch++;

    // The copies are one stage ahead.
    copy_stage(stages[0], 0);
    LoadedGates gates = LoadedGates::load(inputs, head, 0);
    for (unsigned first = 0; first < tokens; first += STAGE_TOKENS) {
        const unsigned parity = first / STAGE_TOKENS % 2;
        gates.store(stages[parity].gates);
        wait_for_copies();
        __syncthreads();
        const unsigned end = min(first + STAGE_TOKENS, tokens);
        if (end < tokens) copy_stage(stages[1 - parity], end);
        gates = LoadedGates::load(inputs, head, end);

        for (unsigned token = first; token < end;) {
            const unsigned stop = min(end, branch.end_token);
#pragma unroll 4
            for (; token < stop; token++) {
                const size_t row_start = size_t(token) * inputs.value_width();
                advance(arguments, state, stages[parity], token - first,
                        row_start + first_column + first_own_line());
            }
            if (token < branch.end_token) break;

            if (branch.output_slot != NO_SLOT)
                state.store(written_slot(arguments, branch.output_slot) + in_slot);
            if (token == tokens) break;
            branch = *next_branch++;
            if (branch.input_slot == INITIAL_SLOT) {
                state = initial_state();
            } else if (branch.input_slot != NO_SLOT) {
                state = Columns::load(written_slot(arguments, branch.input_slot) + in_slot);
            }
        }
    }
}
