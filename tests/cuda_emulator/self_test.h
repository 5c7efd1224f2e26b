// What the parts of the self-test share. They use the stand-ins only through NVIDIA's interfaces.
#pragma once

#include <cmath>
#include <cstdint>
#include <functional>
#include <string>
#include <vector>

using Handle = void *;
using Floats = std::vector<float>;
using Words = std::vector<uint32_t>;

extern "C" {
int cuDevicePrimaryCtxRetain(Handle *context, int device);
int cuCtxSetCurrent(Handle context);
int cuCtxSynchronize();
int cuStreamCreate(Handle *stream, unsigned flags);
int cuStreamSynchronize(Handle stream);
int cuStreamWaitEvent(Handle stream, Handle event, unsigned flags);
int cuEventCreate(Handle *event, unsigned flags);
int cuEventRecord(Handle event, Handle stream);
int cuEventSynchronize(Handle event);
int cuEventElapsedTime_v2(float *milliseconds, Handle start, Handle end);
int cuCtxGetCurrent(Handle *context);
int cuCtxRecordEvent(Handle context, Handle event);
int cuCtxWaitEvent(Handle context, Handle event);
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
int nvrtcDestroyProgram(Handle *program);
int cublasLtCreate(Handle *handle);
int cublasLtMatmulDescCreate(Handle *description, int compute_type, int scale_type);
int cublasLtMatmulDescSetAttribute(Handle description, int attribute, const void *value, size_t size);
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
constexpr int CUDA_ERROR_ILLEGAL_INSTRUCTION = 715;
constexpr int CUDA_ERROR_MISALIGNED_ADDRESS = 716;
constexpr int CUDA_ERROR_LAUNCH_FAILED = 719;
constexpr unsigned THREADS = 128;

void expect(bool holds, const char *claim);
bool has_nan(const Floats &values);

// Tries a claim in a process of its own, since a fault spoils a GPU for good, and settings are read once.
bool holds_apart(const std::function<bool()> &claim);
// Whether a launch of `body` ends with this error.
bool fails_with(int error, const std::string &body);

// The source of a kernel named `test`. In `body`, `x` is its buffer, `t` the thread, and `s` a shared float
// for each thread. `words` is `x` as integers, and `shared` is the shared address of `s`.
std::string kernel_with(const std::string &body);
// What NVRTC gives for `source`, or "" if that does not compile.
std::string compile(const std::string &source,
                    std::vector<const char *> options = {"--gpu-architecture=sm_90a"});

// A stream on a GPU, whose context is current from here on.
struct Queue {
    Handle stream;

    explicit Queue(int gpu);

    // Room for one float for each thread, or for these bytes if they are more. It starts with these bytes.
    float *buffer(const void *values = nullptr, size_t bytes = 0);
    template <typename T> float *buffer(const std::vector<T> &values) {
        return buffer(values.data(), values.size() * sizeof(T));
    }

    template <typename T = float> std::vector<T> read(float *address, size_t count = THREADS) {
        std::vector<T> values(count);
        cuMemcpyDtoHAsync_v2(values.data(), address, count * sizeof(T), stream);
        return values;
    }

    // Launches one block of the compiled kernel named `test`, which has one parameter.
    int launch_code(const std::string &code, void *argument, unsigned threads = THREADS);
    void launch(float *x, const std::string &body) { launch_code(compile(kernel_with(body)), &x); }
    Floats run(const std::string &body);
    int status_after(const std::string &body);
};

// self_test_kernels.cpp
void test_threads();
void test_faults();
void test_built_ins();
void test_declarations();

// self_test_ptx.cpp
void test_translation();
void test_conversions();
void test_mma();
void test_ldmatrix();
void test_async_copies();

// self_test_driver.cpp
void test_streams();
void test_lazy_poison();
void test_log();
void test_nccl();

// self_test_cublaslt.cpp
void test_cublaslt();
void test_products();
void test_fp8_rules();
