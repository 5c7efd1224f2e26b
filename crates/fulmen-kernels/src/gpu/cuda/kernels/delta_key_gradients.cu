// The gradients of the delta rule's queries and keys. delta_recurrence.cu has left `e` and the
// state at each segment's start, and delta_state_gradient.cu has left `du` and `dS` at its end. A
// key both reads the state and writes to it, so its gradient has two terms:
//
//     forwards:    dk = −exp(g)·β·S·du     S ← exp(g)·S + β·k·eᵀ     dq = S·do
//     backwards:   dS ← dS + q·doᵀ         dk += β·dS·e              dS ← exp(g)·(dS − β·k·duᵀ)
//
// These are sums along rows, so here the lines of delta_state.cuh are the state's rows. A block
// takes one segment, and one after another the value heads that share a key head.

struct Arguments {
    DeltaInputs inputs;
    const Segment *segments;
    // Null stands for zeros.
    const float *initial_state;
    const float *states;
    const float *grad_states;
    // `e`, `do` and `du`: `[tokens, value_heads × VALUE_DIM]`
    const float *errors;
    const float *grad_output;
    const float *grad_updates;
    // `[tokens, key_heads × KEY_DIM]`
    float *grad_queries;
    float *grad_keys;
};

struct Stage {
    float errors[STAGE_TOKENS][VALUE_DIM];
    float grad_output[STAGE_TOKENS][VALUE_DIM];
    float grad_updates[STAGE_TOKENS][VALUE_DIM];
    float queries[STAGE_TOKENS][LINES];
    float keys[STAGE_TOKENS][LINES];
    Gates gates[STAGE_TOKENS];
};

// The block's results so far, for one token.
struct TokenSums {
    float grad_query[LINES];
    float grad_key[LINES];
};

struct SharedMemory {
    Stage stage;
    TokenSums sums[SEGMENT_TOKENS];
};

// Other blocks of the multiprocessor compute while this one waits.
DEVICE void load_stage(const Arguments &arguments, Stage &stage, unsigned head, unsigned first_row,
                       unsigned first) {
    const DeltaInputs &inputs = arguments.inputs;
    const unsigned tokens = inputs.tokens;
    const unsigned width = inputs.value_width();
    const unsigned column = head * VALUE_DIM;
    const unsigned key_start = inputs.key_start(head) + first_row;
    __syncthreads();
    copy_tokens(stage.errors, arguments.errors + column, width, first, tokens);
    copy_tokens(stage.grad_output, arguments.grad_output + column, width, first, tokens);
    copy_tokens(stage.grad_updates, arguments.grad_updates + column, width, first, tokens);
    copy_tokens(stage.queries, inputs.queries + key_start, inputs.key_stride, first, tokens);
    copy_tokens(stage.keys, inputs.keys + key_start, inputs.key_stride, first, tokens);
    LoadedGates::load(inputs, head, first).store(stage.gates);
    wait_for_copies();
    __syncthreads();
}

// All lanes of a line have each of its sums, and each adds that of one line.
DEVICE void add_to_sums(float (&sums)[LINES], const float (&terms)[THREAD_LINES]) {
    float term = 0;
    UNROLLED_FOR(line, THREAD_LINES) { term += lane_in_line() == line ? terms[line] : 0.0f; }
    if (lane_in_line() < THREAD_LINES) sums[first_own_line() + lane_in_line()] += term;
}

DEVICE void advance(Rows &state, const Stage &stage, unsigned token, TokenSums &sums) {
    const Line grad_update = Line::of(stage.grad_updates[token]);
    const Line error = Line::of(stage.errors[token]);
    const Line grad_output = Line::of(stage.grad_output[token]);
    const Gates gates = stage.gates[token];
    float grad_key[THREAD_LINES];
    float grad_query[THREAD_LINES];
    UNROLLED_FOR(line, THREAD_LINES) {
        const float key = stage.keys[token][first_own_line() + line];
        grad_key[line] = -gates.decay * gates.beta * state.lines[line].dot(grad_update);
        state.lines[line].update(gates.decay, gates.beta * key, error);
        grad_query[line] = state.lines[line].dot(grad_output);
    }
    add_to_sums(sums.grad_key, grad_key);
    add_to_sums(sums.grad_query, grad_query);
}

DEVICE void retreat(Rows &gradient, const Stage &stage, unsigned token, TokenSums &sums) {
    const Line grad_output = Line::of(stage.grad_output[token]);
    const Line error = Line::of(stage.errors[token]);
    const Line grad_update = Line::of(stage.grad_updates[token]);
    const Gates gates = stage.gates[token];
    float grad_key[THREAD_LINES];
    UNROLLED_FOR(line, THREAD_LINES) {
        const float query = stage.queries[token][first_own_line() + line];
        const float key = stage.keys[token][first_own_line() + line];
        gradient.lines[line].update(1, query, grad_output);
        grad_key[line] = gates.beta * gradient.lines[line].dot(error);
        gradient.lines[line].update(gates.decay, -gates.decay * gates.beta * key, grad_update);
    }
    add_to_sums(sums.grad_key, grad_key);
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    delta_key_gradients(const Arguments arguments) {
    extern __shared__ __align__(16) char shared_memory[];
    SharedMemory &shared = *reinterpret_cast<SharedMemory *>(shared_memory);

    const DeltaInputs &inputs = arguments.inputs;
    const unsigned key_width = inputs.key_heads * KEY_DIM;
    const unsigned index = blockIdx.x / (key_width / LINES);
    const unsigned first_dimension = blockIdx.x % (key_width / LINES) * LINES;
    const unsigned first_row = first_dimension % KEY_DIM;
    const unsigned group_size = inputs.value_heads / inputs.key_heads;
    const unsigned first_head = first_dimension / KEY_DIM * group_size;
    const Segment segment = arguments.segments[index];
    const unsigned length = segment.end_token - segment.first_token;
    const unsigned stage_count = (length + STAGE_TOKENS - 1) / STAGE_TOKENS;

    for (unsigned at = threadIdx.x; at < length * LINES; at += THREADS) {
        shared.sums[at / LINES].grad_query[at % LINES] = 0;
        shared.sums[at / LINES].grad_key[at % LINES] = 0;
    }
    for (unsigned head = first_head; head < first_head + group_size; head++) {
        const auto start_in = [&](unsigned slot) {
            return inputs.state_start(slot, head) + first_row * VALUE_DIM;
        };
        Rows state = {};
        if (segment.parent != NO_SEGMENT) {
            state = Rows::load(arguments.states + start_in(segment.parent));
        } else if (arguments.initial_state) {
            state = Rows::load(arguments.initial_state + start_in(0));
        }
        for (unsigned stage = 0; stage < stage_count; stage++) {
            const unsigned first = stage * STAGE_TOKENS;
            load_stage(arguments, shared.stage, head, first_row, segment.first_token + first);
            for (unsigned token = 0; token < min(STAGE_TOKENS, length - first); token++) {
                advance(state, shared.stage, token, shared.sums[first + token]);
            }
        }

        Rows gradient = Rows::load(arguments.grad_states + start_in(index));
        for (unsigned stage = stage_count; stage-- > 0;) {
            const unsigned first = stage * STAGE_TOKENS;
            load_stage(arguments, shared.stage, head, first_row, segment.first_token + first);
            for (unsigned token = min(STAGE_TOKENS, length - first); token-- > 0;) {
                retreat(gradient, shared.stage, token, shared.sums[first + token]);
            }
        }
    }

    __syncthreads();
    for (unsigned at = threadIdx.x; at < length * LINES; at += THREADS) {
        const size_t token = segment.first_token + at / LINES;
        const size_t place = token * key_width + first_dimension + at % LINES;
        arguments.grad_queries[place] = shared.sums[at / LINES].grad_query[at % LINES];
        arguments.grad_keys[place] = shared.sums[at / LINES].grad_key[at % LINES];
    }
}
