// Takes the projections of Gated DeltaNet to what delta_recurrence.cu reads: the causal convolution
// with its SiLU, the norm of each query head and key head, and the two gates.
//
// A thread takes `VECTOR` channels of BLOCK_TOKENS tokens, and keeps their taps in registers.

struct Arguments {
    // `[tokens, channels]`: the queries, the keys and then the values.
    Matrix projected;
    // `[TAPS - 1, channels]`: the last inputs of an earlier pass. Null values stand for zeros.
    Matrix history;
    // `[tokens, value_heads]`
    Matrix a;
    Matrix b;
    // `[TAPS, channels]`
    const float *taps;
    // `[tokens, TAPS]`: each tap's row, counted through `history` and then through `projected`.
    const unsigned *windows;
    Norm query_norm;
    Norm key_norm;
    // `[value_heads]`
    const float *dt_bias;
    const float *decay_rates;
    // `[tokens, channels]`
    float *convolved;
    // The gates `g` and `β`: `[tokens, value_heads]`
    float *log_decay;
    float *beta;
    // `[saved branches, TAPS - 1, channels]`: the `history` for a pass that continues each.
    float *next_histories;
    // `[tokens]`: 0, or at the end of a saved branch 1 + its index in `next_histories`.
    const unsigned *history_slots;
    unsigned tokens;
    unsigned channels;
    // The channels of the queries, and as many of the keys.
    unsigned key_width;
    unsigned value_heads;
};

DEVICE Vector load_input(const Arguments &arguments, unsigned row, unsigned channel) {
    if (row >= TAPS - 1) return load_vector(arguments.projected, row - (TAPS - 1), channel);
    return arguments.history.values ? load_vector(arguments.history, row, channel) : Vector{};
}

DEVICE void write_gates(const Arguments &arguments, unsigned first_token, unsigned end_token) {
    const unsigned heads = arguments.value_heads;
    for (unsigned at = first_token * heads + threadIdx.x; at < end_token * heads; at += THREADS) {
        const unsigned token = at / heads;
        const unsigned head = at % heads;
        const float dt = load_value(arguments.a, token, head) + arguments.dt_bias[head];
        // This form of ln(1 + exp(x)) cannot overflow.
        const float softplus = fmaxf(dt, 0.0f) + log1pf(expf(-fabsf(dt)));
        arguments.log_decay[at] = softplus * arguments.decay_rates[head];
        arguments.beta[at] = sigmoid(load_value(arguments.b, token, head));
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) delta_inputs(const Arguments arguments) {
    const unsigned blocks_across = (arguments.channels / VECTOR + THREADS - 1) / THREADS;
    const unsigned first_token = blockIdx.x / blocks_across * BLOCK_TOKENS;
    const unsigned end_token = min(first_token + BLOCK_TOKENS, arguments.tokens);
    if (blockIdx.x % blocks_across == 0) write_gates(arguments, first_token, end_token);

    // A lane past the last channel still takes part in its warp's sums, and writes nothing.
    const unsigned own_channel = (blockIdx.x % blocks_across * THREADS + threadIdx.x) * VECTOR;
    const bool exists = own_channel < arguments.channels;
    if (!__any_sync(ALL_LANES, exists)) return;
    const unsigned channel = exists ? own_channel : 0;
    const bool is_value = channel >= 2 * arguments.key_width;
    const Norm norm = channel < arguments.key_width ? arguments.query_norm : arguments.key_norm;

    Vector taps[TAPS];
    UNROLLED_FOR(tap, TAPS) {
        taps[tap] = load_vector(arguments.taps + tap * arguments.channels + channel);
    }
    for (unsigned token = first_token; token < end_token; token++) {
        const unsigned history_slot = arguments.history_slots[token];
        Vector x = {};
        UNROLLED_FOR(tap, TAPS) {
            const Vector input =
                load_input(arguments, arguments.windows[token * TAPS + tap], channel);
            UNROLLED_FOR(i, VECTOR) { x.at[i] += taps[tap].at[i] * input.at[i]; }
            if (tap > 0 && history_slot != 0 && exists) {
                const size_t row = (history_slot - 1) * (TAPS - 1) + tap - 1;
                store_vector(arguments.next_histories + row * arguments.channels + channel, input);
            }
        }
        UNROLLED_FOR(i, VECTOR) { x.at[i] *= sigmoid(x.at[i]); }

        // A head lies in adjacent lanes of one warp.
        const float squares = sum_over_lanes<KEY_DIM / VECTOR>(sum_of_squares(x));
        if (!is_value) {
            const float factor = inverse_rms(squares, KEY_DIM, norm.epsilon);
            x = normalized(x, factor, norm.gain + channel % KEY_DIM);
        }
        if (exists)
            store_vector(arguments.convolved + size_t(token) * arguments.channels + channel, x);
    }
}
