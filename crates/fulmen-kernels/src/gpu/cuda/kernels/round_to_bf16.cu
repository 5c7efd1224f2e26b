// Rounds TENSORS contiguous tensors from f32 to bf16, in one launch. A thread takes `VECTOR`
// values, and the threads take one tensor after another.

struct Tensor {
    const float *input;
    bf16 *output;
    size_t vectors;
};

struct Arguments {
    Tensor tensors[TENSORS];
};

extern "C" __global__ void __launch_bounds__(THREADS, 1) round_to_bf16(const Arguments arguments) {
    size_t vector = size_t(blockIdx.x) * THREADS + threadIdx.x;
    UNROLLED_FOR(index, TENSORS) {
        const Tensor &tensor = arguments.tensors[index];
        if (vector < tensor.vectors) {
            const size_t start = vector * VECTOR;
            return store_vector(tensor.output + start, load_vector(tensor.input + start));
        }
        vector -= tensor.vectors;
    }
}
