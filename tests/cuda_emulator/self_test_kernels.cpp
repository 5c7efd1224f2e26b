// The self-test of threads, their faults, and CUDA C++'s built-in names.

#include "self_test.h"

void test_threads() {
    Queue queue(0);
    expect(has_nan(queue.read(queue.buffer())), "device memory starts as poison");
    expect(has_nan(queue.run("x[t] = s[t];")), "shared memory starts as poison");
    Floats reversed = queue.run("s[t] = t; __syncthreads(); x[t] = s[127 - t];");
    expect(!has_nan(reversed) && reversed[3] == 124, "threads exchange values across a barrier");
    expect(has_nan(queue.run("s[t] = t; __syncwarp(); x[t] = s[127 - t];")),
           "without the barrier they do not");
    Floats sums =
        queue.run("float v = t; for (int b = 16; b; b /= 2) v += __shfl_xor_sync(~0u, v, b); x[t] = v;");
    expect(sums[0] == 496 && sums[127] == 3568, "a warp sums by shuffles");
    Floats masks = queue.run("x[t] = 0; if (t % 32 < 3) x[t] = __activemask();");
    expect(masks[33] == 7, "the active mask has the lanes that took a branch");
    const char *last_writer = "x[0] = t / 32;";
    Floats first = queue.run(last_writer);
    bool varies = false;
    for (int turn = 0; turn < 20; turn++) {
        varies |= queue.run(last_writer)[0] != first[0];
    }
    expect(varies, "warps run in a shuffled order");
}

void test_faults() {
    Queue queue(2);
    expect(queue.status_after("x[t] = 1;") == 0, "a kernel may write all of its allocation");
    expect(queue.status_after("x[t + 1] = 1;") == CUDA_ERROR_ILLEGAL_ADDRESS, "one float further is a fault");
    expect(cuCtxSynchronize() == CUDA_ERROR_ILLEGAL_ADDRESS, "the fault is permanent");
    expect(Queue(3).status_after("x[t] = s[t + 1];") == CUDA_ERROR_ILLEGAL_ADDRESS,
           "shared memory has an end too");
    expect(Queue(4).status_after("struct alignas(16) V { float v[4]; }; x[t] = ((V *)(x + 1))->v[t % 4];") !=
               0,
           "a misaligned vector is a fault");
    expect(Queue(5).status_after("if (t < 32) __syncthreads();\nelse __syncthreads();") != 0,
           "a block must meet at one barrier");
    float *foreign = Queue(0).buffer();
    Queue other(6);
    other.launch(foreign, "x[t] = 1;");
    expect(cuStreamSynchronize(other.stream) == CUDA_ERROR_ILLEGAL_ADDRESS,
           "another GPU's memory is out of reach");
}

void test_built_ins() {
    Queue queue(0);
    Floats votes = queue.run("x[t] = 2 * __syncthreads_or(t == 77);\n x[t] += __syncthreads_or(0);");
    expect(votes == Floats(THREADS, 2), "a barrier tells every thread whether any has voted");
    Floats counts = queue.run("if (t == 0) words[0] = 0; __syncthreads(); atomicInc(words, 9);\n"
                              "__syncthreads(); if (t == 0) x[0] = __ldcg(words);");
    expect(counts[0] == THREADS % 10, "atomicInc wraps after its limit");
    Floats groups = queue.run("x[t] = __shfl_sync(~0u, t, 1, 4) + 1000 * __shfl_down_sync(~0u, t, 1, 8);");
    expect(groups[6] == 7005 && groups[7] == 7005, "a shuffle keeps to its width");
    Floats values = queue.run(R"(
        float two = blockDim.x / 64;
        if (t != 0) return;
        ((float4 *)x)[0] = make_float4(exp2f(two), log2f(two), rsqrtf(two * two), sqrtf(two * two));
        ((float4 *)x)[1] = make_float4(fabsf(-two), fmaf(two, 3, 1), __fdividef(1, two), __expf(two - 2));
        ((float2 *)x)[4] = make_float2(logf(expf(two - 2)), log1pf(two - 2));
        ((float2 *)x)[5] = make_float2(__int_as_float(0x40400000), __ldg((float2 *)x).x);)");
    values.resize(12);
    expect(values == Floats{4, 1, 0.5, 2, 2, 7, 0.5, 1, 0, 0, 3, 4},
           "the functions of floats have their values");
    expect(fails_with(CUDA_ERROR_ILLEGAL_INSTRUCTION, "*(uint4 *)s = *(uint4 *)(x + 2);"),
           "a uint4 needs 16-byte alignment");
    expect(fails_with(CUDA_ERROR_LAUNCH_FAILED, "if (t == 5) __trap();"), "a trap is a fault");
}

void test_declarations() {
    std::string code = compile(R"(
        // A __global__ or an asm( in a comment means nothing.
        constexpr int WARPS = 2;
        struct Arguments { int count; float *x; };
        extern __shared__ __align__(16) char shared_memory[];
        template <int AT> __device__ __forceinline__ float shared_float() {
            extern __shared__ float floats[];
            return floats[AT];
        }
        extern "C" __global__ void __launch_bounds__((WARPS + 2) * 32, 2)
        test(const __grid_constant__ Arguments arguments) {
            reinterpret_cast<float *>(shared_memory)[threadIdx.x] = threadIdx.x * arguments.count;
            __syncthreads();
            arguments.x[threadIdx.x] = shared_float<5>();
        })");
    Queue queue(0);
    struct {
        int count;
        float *x;
    } arguments = {3, queue.buffer()};
    queue.launch_code(code, &arguments);
    expect(queue.read(arguments.x) == Floats(THREADS, 15),
           "a kernel may take a struct, and declare shared memory anywhere");
    expect(queue.launch_code(code, &arguments, THREADS + 32) != 0, "launch bounds may be an expression");
    Queue other(1);
    other.launch_code(code, &arguments);
    expect(cuStreamSynchronize(other.stream) == CUDA_ERROR_ILLEGAL_ADDRESS,
           "another GPU's memory is out of a struct's reach too");
}
