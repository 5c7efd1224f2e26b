// Shows that the emulator catches each kind of fault, and that it runs the same program without that fault.
// It uses the stand-ins only through NVIDIA's interfaces, and needs eight GPUs, since a fault spoils one for
// good.

#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <vector>

using Handle = void *;
using Floats = std::vector<float>;

extern "C" {
int cuDevicePrimaryCtxRetain(Handle *context, int device);
int cuCtxSetCurrent(Handle context);
int cuCtxSynchronize();
int cuStreamCreate(Handle *stream, unsigned flags);
int cuStreamSynchronize(Handle stream);
int cuStreamWaitEvent(Handle stream, Handle event, unsigned flags);
int cuEventCreate(Handle *event, unsigned flags);
int cuEventRecord(Handle event, Handle stream);
int cuMemAlloc_v2(float **address, size_t bytes);
int cuMemcpyHtoDAsync_v2(float *to, const void *from, size_t bytes, Handle stream);
int cuMemcpyDtoHAsync_v2(void *to, float *from, size_t bytes, Handle stream);
int cuModuleLoadData(Handle *module, const char *code);
int cuModuleGetFunction(Handle *function, Handle module, const char *name);
int cuLaunchKernel(Handle function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                   unsigned block_y, unsigned block_z, unsigned shared_bytes, Handle stream, void **arguments,
                   void **extra);
int nvrtcCreateProgram(Handle *program, const char *source, const char *name, int headers, void *texts,
                       void *names);
int nvrtcCompileProgram(Handle program, int option_count, const char **options);
int nvrtcGetPTXSize(Handle program, size_t *size);
int nvrtcGetPTX(Handle program, char *code);
int cublasLtCreate(Handle *handle);
int cublasLtMatmulDescCreate(Handle *description, int compute_type, int scale_type);
int cublasLtMatrixLayoutCreate(Handle *layout, int type, uint64_t rows, uint64_t columns,
                               int64_t leading_dimension);
int cublasLtMatmulPreferenceCreate(Handle *preference);
int cublasLtMatmulAlgoGetHeuristic(Handle handle, Handle description, Handle a, Handle b, Handle c, Handle d,
                                   Handle preference, int wanted, void *results, int *found);
int cublasLtMatmul(Handle handle, Handle description, const float *alpha, void *a, Handle a_layout, void *b,
                   Handle b_layout, const float *beta, void *c, Handle c_layout, void *d, Handle d_layout,
                   const void *algorithm, void *workspace, size_t workspace_bytes, Handle stream);
int ncclCommInitAll(Handle *communicators, int count, const int *devices);
int ncclGroupStart();
int ncclGroupEnd();
int ncclReduce(const float *source, float *target, size_t count, int type, int operation, int root,
               Handle communicator, Handle stream);
}

constexpr int CUDA_ERROR_ILLEGAL_ADDRESS = 700;
constexpr unsigned THREADS = 128;

static void expect(bool holds, const char *claim) {
    printf("%s: %s\n", holds ? "ok" : "FAILED", claim);
    if (!holds) exit(1);
}

// A stream on a GPU, whose context is current from here on.
struct Queue {
    Handle stream;

    explicit Queue(int gpu) {
        Handle context;
        cuDevicePrimaryCtxRetain(&context, gpu);
        cuCtxSetCurrent(context);
        cuStreamCreate(&stream, 1);
    }

    // Room for one float for each thread, which starts with these bytes.
    float *buffer(const void *values = nullptr, size_t bytes = 0) {
        float *address;
        cuMemAlloc_v2(&address, THREADS * sizeof(float));
        if (values) cuMemcpyHtoDAsync_v2(address, values, bytes, stream);
        return address;
    }

    Floats read(float *address, size_t count = THREADS) {
        Floats values(count);
        cuMemcpyDtoHAsync_v2(values.data(), address, count * sizeof(float), stream);
        return values;
    }

    // Launches one block of `body`, in which `x` is the buffer, `t` the thread, and `s` a shared float for
    // each thread.
    void launch(float *x, const std::string &body) {
        std::string source = "extern \"C\" __global__ void test(float *x) {\n"
                             "extern __shared__ __align__(16) char memory[];\n"
                             "float *s = (float *)memory; unsigned t = threadIdx.x;\n" +
                             body + "\n}";
        Handle program, module, function;
        size_t size;
        nvrtcCreateProgram(&program, source.c_str(), nullptr, 0, nullptr, nullptr);
        if (nvrtcCompileProgram(program, 0, nullptr)) exit(1);
        nvrtcGetPTXSize(program, &size);
        std::string code(size, 0);
        nvrtcGetPTX(program, code.data());
        cuModuleLoadData(&module, code.c_str());
        cuModuleGetFunction(&function, module, "test");
        void *arguments[] = {&x};
        cuLaunchKernel(function, 1, 1, 1, THREADS, 1, 1, THREADS * sizeof(float), stream, arguments, nullptr);
    }

    Floats run(const std::string &body) {
        float *x = buffer();
        launch(x, body);
        return read(x);
    }

    int status_after(const std::string &body) {
        launch(buffer(), body);
        return cuStreamSynchronize(stream);
    }
};

static bool has_nan(const Floats &values) {
    for (float value : values) {
        if (std::isnan(value)) return true;
    }
    return false;
}

static void test_threads() {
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

static void test_faults() {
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

// One stream writes 1, a second doubles it, and the first reads it.
static float hand_over_and_back(bool second_waits, bool first_waits) {
    Queue first(0), second(0);
    Handle event;
    cuEventCreate(&event, 0);
    float *x = first.buffer();
    first.launch(x, "x[t] = 1;");
    cuEventRecord(event, first.stream);
    if (second_waits) cuStreamWaitEvent(second.stream, event, 0);
    second.launch(x, "x[t] *= 2;");
    cuEventRecord(event, second.stream);
    if (first_waits) cuStreamWaitEvent(first.stream, event, 0);
    return first.read(x)[0];
}

static void test_streams() {
    expect(hand_over_and_back(true, true) == 2, "events order two streams");
    expect(hand_over_and_back(false, true) != 2, "a missing event on the way there gives a wrong result");
    expect(hand_over_and_back(true, false) != 2, "a missing event on the way back gives a wrong result");
}

// By columns, A is [1 3 5; 2 4 6] and B is [1; 2; 3]. It returns nothing if the library refuses.
static Floats multiply(uint64_t b_rows, int64_t a_leading_dimension, size_t d_offset) {
    constexpr int CUBLAS_COMPUTE_32F = 68, CUDA_R_32F = 0, CUDA_R_16BF = 14;
    const uint16_t one_to_six[] = {0x3f80, 0x4000, 0x4040, 0x4080, 0x40a0, 0x40c0};
    Queue queue(0);
    float *a = queue.buffer(one_to_six, sizeof one_to_six);
    float *b = queue.buffer(one_to_six, sizeof one_to_six);
    float *d = queue.buffer() + d_offset;
    Handle handle, description, preference, a_layout, b_layout, d_layout;
    cublasLtCreate(&handle);
    cublasLtMatmulDescCreate(&description, CUBLAS_COMPUTE_32F, CUDA_R_32F);
    cublasLtMatmulPreferenceCreate(&preference);
    cublasLtMatrixLayoutCreate(&a_layout, CUDA_R_16BF, 2, 3, a_leading_dimension);
    cublasLtMatrixLayoutCreate(&b_layout, CUDA_R_16BF, b_rows, 1, b_rows);
    cublasLtMatrixLayoutCreate(&d_layout, CUDA_R_32F, 2, 1, 2);
    uint64_t algorithm[12];
    int found;
    const float alpha = 1, beta = 0;
    bool is_refused = cublasLtMatmulAlgoGetHeuristic(handle, description, a_layout, b_layout, d_layout,
                                                     d_layout, preference, 1, algorithm, &found) ||
                      cublasLtMatmul(handle, description, &alpha, a, a_layout, b, b_layout, &beta, d,
                                     d_layout, d, d_layout, algorithm, nullptr, 0, queue.stream);
    return is_refused ? Floats() : queue.read(d, 2);
}

static void test_cublaslt() {
    expect(multiply(3, 2, 0) == Floats{22, 28}, "cuBLASLt multiplies matrices that are stored by columns");
    expect(multiply(2, 2, 0).empty(), "it refuses sizes that do not fit");
    expect(multiply(3, 1, 0).empty(), "it refuses a leading dimension under the rows");
    expect(multiply(3, 2, 1).empty(), "it refuses a misaligned pointer");
}

static void test_nccl() {
    constexpr int ncclFloat32 = 7, ncclSum = 0;
    const int same[] = {0, 0}, both[] = {0, 1};
    const float parts[] = {3, 4};
    Handle ranks[2];
    expect(ncclCommInitAll(ranks, 2, same) != 0, "two ranks cannot share a GPU");
    ncclCommInitAll(ranks, 2, both);
    Queue second(1);
    float *second_part = second.buffer(&parts[1], sizeof(float));
    Queue first(0);
    float *first_part = first.buffer(&parts[0], sizeof(float));
    float *sum = first.buffer();
    auto reduce = [&](size_t second_count) {
        ncclGroupStart();
        ncclReduce(first_part, sum, 1, ncclFloat32, ncclSum, 0, ranks[0], first.stream);
        ncclReduce(second_part, nullptr, second_count, ncclFloat32, ncclSum, 0, ranks[1], second.stream);
        return ncclGroupEnd();
    };
    expect(ncclReduce(first_part, sum, 1, ncclFloat32, ncclSum, 0, ranks[0], first.stream) != 0,
           "one thread must group its calls");
    expect(reduce(2) != 0, "the ranks must agree on the count");
    expect(reduce(1) == 0 && first.read(sum)[0] == 7, "NCCL sums over two GPUs");
}

int main() {
    test_threads();
    test_faults();
    test_streams();
    test_cublaslt();
    test_nccl();
}
