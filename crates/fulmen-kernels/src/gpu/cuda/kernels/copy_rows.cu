// Writes a matrix's values out, contiguously and in f32. A block takes one row.

struct Arguments {
    Matrix input;
    float *output;
    unsigned width;
};

extern "C" __global__ void __launch_bounds__(THREADS, 1) copy_rows(const Arguments arguments) {
    float *row = arguments.output + size_t(blockIdx.x) * arguments.width;
    // Only then does every row start at an address that suits a vector.
    if (arguments.width % VECTOR == 0) {
        for (unsigned at = threadIdx.x * VECTOR; at < arguments.width; at += THREADS * VECTOR) {
            store_vector(row + at, load_vector(arguments.input, blockIdx.x, at));
        }
        return;
    }
    for (unsigned at = threadIdx.x; at < arguments.width; at += THREADS) {
        row[at] = load_value(arguments.input, blockIdx.x, at);
    }
}
