// Shows that the emulator catches each kind of fault, and that it runs the same program without that fault.
// It needs eight GPUs. This file runs the tests, and has what they share.

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <sys/wait.h>
#include <unistd.h>

#include "self_test.h"

void expect(bool holds, const char *claim) {
    printf("%s: %s\n", holds ? "ok" : "FAILED", claim);
    if (!holds) exit(1);
}

bool has_nan(const Floats &values) {
    for (float value : values) {
        if (std::isnan(value)) return true;
    }
    return false;
}

bool holds_apart(const std::function<bool()> &claim) {
    // Otherwise both processes would print what is still buffered.
    fflush(stdout);
    pid_t child = fork();
    if (child == 0) exit(claim() ? 0 : 1);
    int status;
    return child > 0 && waitpid(child, &status, 0) == child && status == 0;
}

bool fails_with(int error, const std::string &body) {
    return holds_apart([&] { return Queue(0).status_after(body) == error; });
}

std::string kernel_with(const std::string &body) {
    return "extern \"C\" __global__ void test(float *x) {\n"
           "extern __shared__ __align__(16) char memory[];\n"
           "float *s = (float *)memory; unsigned t = threadIdx.x; unsigned *words = (unsigned *)x;\n"
           "unsigned shared = (unsigned)__cvta_generic_to_shared(s);\n" +
           body + "\n}";
}

std::string compile(const std::string &source, std::vector<const char *> options) {
    Handle program;
    std::string code;
    nvrtcCreateProgram(&program, source.c_str(), nullptr, 0, nullptr, nullptr);
    if (nvrtcCompileProgram(program, options.size(), options.data()) == 0) {
        size_t size;
        nvrtcGetPTXSize(program, &size);
        code.resize(size);
        nvrtcGetPTX(program, code.data());
    }
    nvrtcDestroyProgram(&program);
    return code;
}

Queue::Queue(int gpu) {
    Handle context;
    cuDevicePrimaryCtxRetain(&context, gpu);
    cuCtxSetCurrent(context);
    cuStreamCreate(&stream, 1);
}

float *Queue::buffer(const void *values, size_t bytes) {
    float *address;
    cuMemAlloc_v2(&address, std::max(bytes, THREADS * sizeof(float)));
    if (values) cuMemcpyHtoDAsync_v2(address, values, bytes, stream);
    return address;
}

int Queue::launch_code(const std::string &code, void *argument, unsigned threads) {
    if (code.empty()) expect(false, "the kernel compiles");
    Handle module;
    Handle function;
    cuModuleLoadData(&module, code.c_str());
    cuModuleGetFunction(&function, module, "test");
    return cuLaunchKernel(function, 1, 1, 1, threads, 1, 1, THREADS * sizeof(float), stream, &argument,
                          nullptr);
}

Floats Queue::run(const std::string &body) {
    float *x = buffer();
    launch(x, body);
    return read(x);
}

int Queue::status_after(const std::string &body) {
    launch(buffer(), body);
    return cuStreamSynchronize(stream);
}

int main() {
    for (auto test : {test_threads, test_faults, test_built_ins, test_declarations, test_translation,
                      test_conversions, test_mma, test_ldmatrix, test_async_copies, test_streams,
                      test_lazy_poison, test_log, test_cublaslt, test_products, test_fp8_rules, test_nccl}) {
        bool passes = holds_apart([test] {
            test();
            return true;
        });
        if (!passes) return 1;
    }
}
