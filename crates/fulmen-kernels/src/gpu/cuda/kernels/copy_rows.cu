// Writes a matrix's values out, contiguously, as f32 or as bf16. A block takes one row.

struct Arguments {
    Matrix input;
    void *output;
    unsigned width;
    bool writes_f32;
};

extern "C" __global__ void __launch_bounds__(THREADS, 1) copy_rows(const Arguments arguments) {
    const size_t start = size_t(blockIdx.x) * arguments.width;
    float *f32_row = static_cast<float *>(arguments.output) + start;
    bf16 *bf16_row = static_cast<bf16 *>(arguments.output) + start;

    // Only then does every row start at an address that suits a vector.
    if (arguments.width % VECTOR == 0) {
        for (unsigned at = threadIdx.x * VECTOR; at < arguments.width; at += THREADS * VECTOR) {
            const Vector x = load_vector(arguments.input, blockIdx.x, at);
            if (arguments.writes_f32) {
                store_vector(f32_row + at, x);
            } else {
                store_vector(bf16_row + at, x);
            }
        }
        return;
    }
    for (unsigned at = threadIdx.x; at < arguments.width; at += THREADS) {
        const float x = load_value(arguments.input, blockIdx.x, at);
        if (arguments.writes_f32) {
            f32_row[at] = x;
        } else {
            bf16_row[at] = bf16(to_bf16_pair(x, 0.0f));
        }
    }
}
