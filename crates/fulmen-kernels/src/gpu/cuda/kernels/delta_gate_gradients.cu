// The gradients of the delta rule's values and gates, from the `du` of delta_state_gradient.cu. A
// block takes one segment and one value head. With `S` the state at the segment's end:
//
//     dv    = β·du
//     dβ    = e·du
//     dg[t] = sum(S ⊙ dS) + the sum of (o·do − v·dv) over the segment's tokens from t on
//
// The terms of `dg` mostly cancel, so their rounding errors would add up over a long sequence. That
// is why each segment starts anew from its own state.

struct Arguments {
    DeltaInputs inputs;
    const Segment *segments;
    const float *states;
    const float *grad_states;
    // `o`, `e`, `do`, `du` and `dv`: `[tokens, value_heads × VALUE_DIM]`
    const float *output;
    const float *errors;
    const float *grad_output;
    const float *grad_updates;
    float *grad_values;
    // `[tokens, value_heads]`
    float *grad_log_decay;
    float *grad_beta;
};

// This many adjacent lanes take one token.
constexpr unsigned TOKEN_LANES = VALUE_DIM / VECTOR;

struct SharedMemory {
    // Each warp's part of `sum(S ⊙ dS)`.
    float by_warp[THREADS / WARP];
    // `o·do − v·dv`
    float by_token[SEGMENT_TOKENS];
};

DEVICE float dot(const Vector &a, const Vector &b) {
    float sum = 0;
    UNROLLED_FOR(i, VECTOR) { sum += a.at[i] * b.at[i]; }
    return sum;
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    delta_gate_gradients(const Arguments arguments) {
    extern __shared__ __align__(16) char shared_memory[];
    SharedMemory &shared = *reinterpret_cast<SharedMemory *>(shared_memory);

    const DeltaInputs &inputs = arguments.inputs;
    const unsigned index = blockIdx.x / inputs.value_heads;
    const unsigned head = blockIdx.x % inputs.value_heads;
    const Segment segment = arguments.segments[index];
    const unsigned length = segment.end_token - segment.first_token;

    const size_t state_start = inputs.state_start(index, head);
    float state_term = 0;
    for (unsigned at = threadIdx.x * VECTOR; at < KEY_DIM * VALUE_DIM; at += THREADS * VECTOR) {
        state_term += dot(load_vector(arguments.states + state_start + at),
                          load_vector(arguments.grad_states + state_start + at));
    }
    state_term = sum_over_lanes<WARP>(state_term);
    if (threadIdx.x % WARP == 0) shared.by_warp[threadIdx.x / WARP] = state_term;

    const unsigned column = head * VALUE_DIM + threadIdx.x % TOKEN_LANES * VECTOR;
    for (unsigned first = 0; first < length; first += THREADS / TOKEN_LANES) {
        // Lanes past the segment's end repeat its last token, as the whole warp takes part in sums.
        const unsigned own = first + threadIdx.x / TOKEN_LANES;
        const size_t token = segment.first_token + min(own, length - 1);
        const size_t at = token * inputs.value_width() + column;
        const size_t gate_at = token * inputs.value_heads + head;

        const Vector grad_update = load_vector(arguments.grad_updates + at);
        const float beta = inputs.beta[gate_at];
        Vector grad_value;
        UNROLLED_FOR(i, VECTOR) { grad_value.at[i] = beta * grad_update.at[i]; }
        const Vector value = load_vector(inputs.values + token * inputs.value_stride + column);
        const float read =
            dot(load_vector(arguments.output + at), load_vector(arguments.grad_output + at));
        const float token_term = sum_over_lanes<TOKEN_LANES>(read - dot(value, grad_value));
        const float grad_beta =
            sum_over_lanes<TOKEN_LANES>(dot(load_vector(arguments.errors + at), grad_update));
        if (own >= length) continue;
        store_vector(arguments.grad_values + at, grad_value);
        if (threadIdx.x % TOKEN_LANES == 0) {
            arguments.grad_beta[gate_at] = grad_beta;
            shared.by_token[own] = token_term;
        }
    }
    __syncthreads();

    for (unsigned own = threadIdx.x; own < length; own += THREADS) {
        float sum = 0;
        UNROLLED_FOR(warp, THREADS / WARP) { sum += shared.by_warp[warp]; }
        for (unsigned later = length; later-- > own;)
            sum += shared.by_token[later];
        arguments.grad_log_decay[size_t(segment.first_token + own) * inputs.value_heads + head] =
            sum;
    }
}
