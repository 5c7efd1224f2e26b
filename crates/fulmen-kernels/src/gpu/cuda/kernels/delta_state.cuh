// For the kernels that take a head's `[KEY_DIM, VALUE_DIM]` state, or its gradient, through the
// gated delta rule token by token, and keep it in registers.
//
// A *line* is a column of the state, or in one kernel a row. It has LINE_LENGTH values, and does
// not depend on the other lines. A block takes LINES of them. LANES adjacent lanes share
// THREAD_LINES lines, so that what a lane reads from shared memory serves all of those.
//
// The inputs are copied to shared memory in *stages* of STAGE_TOKENS.

// A lane has runs of four values of a line. The lanes take the runs in turn, so that together they
// read adjacent bytes of a key.
constexpr unsigned RUNS = LINE_LENGTH / 4 / LANES;

DEVICE unsigned lane_in_line() { return threadIdx.x % LANES; }
// The first of this thread's lines among those of its block.
DEVICE unsigned first_own_line() { return threadIdx.x / LANES * THREAD_LINES; }

// A lane's part of a line, or of a vector of the same length.
struct Line {
    float4 runs[RUNS];

    static DEVICE Line of(const float (&vector)[LINE_LENGTH]) {
        Line line;
        UNROLLED_FOR(run, RUNS) {
            line.runs[run] = reinterpret_cast<const float4 *>(vector)[run * LANES + lane_in_line()];
        }
        return line;
    }

    // The product of both whole lines. There are four sums, so that each addition need not wait for
    // the one before.
    DEVICE float dot(const Line &other) const {
        float4 sums = make_float4(0, 0, 0, 0);
        UNROLLED_FOR(run, RUNS) {
            sums.x += runs[run].x * other.runs[run].x;
            sums.y += runs[run].y * other.runs[run].y;
            sums.z += runs[run].z * other.runs[run].z;
            sums.w += runs[run].w * other.runs[run].w;
        }
        return sum_over_lanes<LANES>((sums.x + sums.y) + (sums.z + sums.w));
    }

    // `line ← decay · line + factor · other`
    DEVICE void update(float decay, float factor, const Line &other) {
        UNROLLED_FOR(run, RUNS) {
            runs[run].x = decay * runs[run].x + factor * other.runs[run].x;
            runs[run].y = decay * runs[run].y + factor * other.runs[run].y;
            runs[run].z = decay * runs[run].z + factor * other.runs[run].z;
            runs[run].w = decay * runs[run].w + factor * other.runs[run].w;
        }
    }
};

// A thread's part of a state. In memory, lines start LINE_STRIDE apart, and their values are
// VALUE_STRIDE apart. `start` is always where the block's first line starts.
template <unsigned LINE_STRIDE, unsigned VALUE_STRIDE> struct StatePart {
    Line lines[THREAD_LINES];

    static DEVICE unsigned offset(unsigned line, unsigned run, unsigned value) {
        return (first_own_line() + line) * LINE_STRIDE +
               ((run * LANES + lane_in_line()) * 4 + value) * VALUE_STRIDE;
    }

    static DEVICE StatePart load(const float *start) {
        StatePart part;
        UNROLLED_FOR(line, THREAD_LINES) {
            UNROLLED_FOR(run, RUNS) {
                part.lines[line].runs[run] =
                    make_float4(start[offset(line, run, 0)], start[offset(line, run, 1)],
                                start[offset(line, run, 2)], start[offset(line, run, 3)]);
            }
        }
        return part;
    }

    DEVICE void store(float *start) const {
        UNROLLED_FOR(line, THREAD_LINES) {
            UNROLLED_FOR(run, RUNS) {
                start[offset(line, run, 0)] = lines[line].runs[run].x;
                start[offset(line, run, 1)] = lines[line].runs[run].y;
                start[offset(line, run, 2)] = lines[line].runs[run].z;
                start[offset(line, run, 3)] = lines[line].runs[run].w;
            }
        }
    }
};

typedef StatePart<1, VALUE_DIM> Columns;
typedef StatePart<VALUE_DIM, 1> Rows;

// Starts to copy WIDTH values of each of a stage's tokens, whose rows are `stride` apart. A last
// stage that is short repeats the last token.
template <unsigned WIDTH>
DEVICE void copy_tokens(float (&tile)[STAGE_TOKENS][WIDTH], const float *source, unsigned stride,
                        unsigned first_token, unsigned tokens) {
    UNROLLED_FOR(turn, (STAGE_TOKENS * WIDTH / 4 + THREADS - 1) / THREADS) {
        const unsigned at = 4 * (turn * THREADS + threadIdx.x);
        if (at >= STAGE_TOKENS * WIDTH) continue;
        const size_t token = min(first_token + at / WIDTH, tokens - 1);
        copy_async(shared_address(&tile[at / WIDTH][at % WIDTH]),
                   source + token * stride + at % WIDTH);
    }
}

struct __align__(8) Gates {
    // `exp(g)`
    float decay;
    float beta;
};

// A token's gates are too few bytes for `copy_async`. So each of the block's first threads loads
// those of one of a stage's tokens, and they wait in its registers.
struct LoadedGates {
    float log_decay;
    float beta;

    static DEVICE LoadedGates load(const DeltaInputs &inputs, unsigned head, unsigned first_token) {
        const size_t token = min(first_token + threadIdx.x % STAGE_TOKENS, inputs.tokens - 1);
        const size_t at = token * inputs.value_heads + head;
        return {inputs.log_decay[at], inputs.beta[at]};
    }

    DEVICE void store(Gates (&tile)[STAGE_TOKENS]) const {
        if (threadIdx.x < STAGE_TOKENS) tile[threadIdx.x] = {expf(log_decay), beta};
    }
};
