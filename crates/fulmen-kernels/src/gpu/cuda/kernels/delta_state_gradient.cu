// The sequential part of the backward pass of delta_recurrence.cu. It takes the state's gradient
// from the last token to the first. With `u = β·e`, and `dX` the gradient of `X`:
//
//     dS ← dS + q·doᵀ
//     du = dSᵀk
//     dS ← exp(g)·(dS − k·(β·du)ᵀ)
//
// The lines of delta_state.cuh are the columns of `dS`. It is left in a slot at the end of each
// segment, so that the other gradients can be computed for all segments at once.

struct Arguments {
    DeltaInputs inputs;
    const Segment *segments;
    // `do` and `du`: `[tokens, value_heads × VALUE_DIM]`
    const float *grad_output;
    float *grad_updates;
    // `[segment_count, value_heads, KEY_DIM, VALUE_DIM]`
    float *grad_states;
    unsigned segment_count;
};

struct Stage {
    float queries[STAGE_TOKENS][KEY_DIM];
    float keys[STAGE_TOKENS][KEY_DIM];
    float grad_output[STAGE_TOKENS][LINES];
    Gates gates[STAGE_TOKENS];
};

// Takes the gradient back through a stage's `token`, and writes the thread's `du`.
DEVICE void retreat(Columns &gradient, const Stage &stage, unsigned token, float *grad_updates) {
    const Line query = Line::of(stage.queries[token]);
    const Line key = Line::of(stage.keys[token]);
    const Gates gates = stage.gates[token];
    float du[THREAD_LINES];
    UNROLLED_FOR(line, THREAD_LINES) {
        gradient.lines[line].update(1, stage.grad_output[token][first_own_line() + line], query);
        du[line] = gradient.lines[line].dot(key);
    }
    UNROLLED_FOR(line, THREAD_LINES) {
        gradient.lines[line].update(gates.decay, -gates.decay * gates.beta * du[line], key);
    }
    if (lane_in_line() != 0) return;
    UNROLLED_FOR(line, THREAD_LINES) { grad_updates[line] = du[line]; }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    delta_state_gradient(const Arguments arguments) {
    extern __shared__ __align__(16) char shared_memory[];
    Stage *stages = reinterpret_cast<Stage *>(shared_memory);

    const DeltaInputs &inputs = arguments.inputs;
    const unsigned tokens = inputs.tokens;
    const unsigned width = inputs.value_width();
    const unsigned first_column = blockIdx.x * LINES;
    const unsigned head = first_column / VALUE_DIM;
    const auto copy_stage = [&](Stage &stage, unsigned first) {
        const unsigned key_start = inputs.key_start(head);
        copy_tokens(stage.queries, inputs.queries + key_start, inputs.key_stride, first, tokens);
        copy_tokens(stage.keys, inputs.keys + key_start, inputs.key_stride, first, tokens);
        copy_tokens(stage.grad_output, arguments.grad_output + first_column, width, first, tokens);
    };
    // A thread reads back only what it wrote itself, so the slots need no barrier.
    const auto slot = [&](unsigned segment) {
        return arguments.grad_states + inputs.state_start(segment, head) + first_column % VALUE_DIM;
    };

    unsigned index = arguments.segment_count - 1;
    Segment segment = arguments.segments[index];
    Columns gradient = {};
    gradient.store(slot(index));

    // The copies are one stage ahead.
    const unsigned last_stage = (tokens - 1) / STAGE_TOKENS;
    copy_stage(stages[last_stage % 2], last_stage * STAGE_TOKENS);
    LoadedGates gates = LoadedGates::load(inputs, head, last_stage * STAGE_TOKENS);
    for (unsigned stage = last_stage + 1; stage-- > 0;) {
        const unsigned first = stage * STAGE_TOKENS;
        gates.store(stages[stage % 2].gates);
        wait_for_copies();
        __syncthreads();
        if (stage > 0) {
            copy_stage(stages[1 - stage % 2], first - STAGE_TOKENS);
            gates = LoadedGates::load(inputs, head, first - STAGE_TOKENS);
        }

        for (unsigned end = min(first + STAGE_TOKENS, tokens); end > first;) {
            const unsigned stop = max(first, segment.first_token);
#pragma unroll 4
            for (; end > stop; end--) {
                float *row = arguments.grad_updates + size_t(end - 1) * width;
                retreat(gradient, stages[stage % 2], end - 1 - first,
                        row + first_column + first_own_line());
            }
            if (end > segment.first_token || index == 0) break;

            // A state's gradient is the sum over the segments that continue it.
            const unsigned parent = segment.parent;
            if (parent != NO_SEGMENT) {
                if (arguments.segments[parent].last_child != index) {
                    const Columns later = Columns::load(slot(parent));
                    UNROLLED_FOR(line, THREAD_LINES) {
                        gradient.lines[line].update(1, 1, later.lines[line]);
                    }
                }
                gradient.store(slot(parent));
            }
            segment = arguments.segments[--index];
            if (segment.last_child == NO_SEGMENT) {
                gradient = {};
                gradient.store(slot(index));
            } else if (parent != index) {
                gradient = Columns::load(slot(index));
            }
        }
    }
}
