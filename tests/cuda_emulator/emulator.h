// What the stand-in libraries share. libcuda.so holds all of it.
//
// The names and numbers of NVIDIA's interfaces are those of cuda.h, nvrtc.h, cublasLt.h and nccl.h.
#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <mutex>
#include <string>
#include <string_view>
#include <vector>

#include "include/kernel_interface.h"

enum CUresult {
    CUDA_SUCCESS = 0,
    CUDA_ERROR_INVALID_VALUE = 1,
    CUDA_ERROR_OUT_OF_MEMORY = 2,
    CUDA_ERROR_NO_DEVICE = 100,
    CUDA_ERROR_INVALID_DEVICE = 101,
    CUDA_ERROR_INVALID_CONTEXT = 201,
    CUDA_ERROR_INVALID_PTX = 218,
    CUDA_ERROR_INVALID_HANDLE = 400,
    CUDA_ERROR_NOT_FOUND = 500,
    CUDA_ERROR_ILLEGAL_ADDRESS = 700,
    CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES = 701,
    CUDA_ERROR_ILLEGAL_INSTRUCTION = 715,
    CUDA_ERROR_MISALIGNED_ADDRESS = 716,
    CUDA_ERROR_LAUNCH_FAILED = 719,
};

namespace emulator {

// settings.cpp

// A byte of memory that nothing has written. It makes every float NaN, and every index huge.
constexpr int POISON = 0xff;

// The number in the variable `CUDA_EMULATOR_<name>`. It is slow, so frequent callers keep the number.
long setting(const char *name, long usual);
// Whether work is run. Otherwise it is only checked and counted, and every read gives zeros.
bool executes();
// The path of a file by which a test makes something fail, or "" if that file does not exist.
std::string trigger(const char *name);
// Appends a line to the log, if there is one.
void note(const char *event, std::string_view subject, size_t number = 0);
// Reports a call that NVIDIA's documents forbid.
void complain(const char *call, const std::string &reason);

template <typename Status> Status refuse(Status status, const char *call, const std::string &reason) {
    complain(call, reason);
    return status;
}

// devices.cpp

// Each entry point holds this, and work runs under it. So only one thread of one kernel runs at a time.
extern std::mutex driver_mutex;
using Lock = std::lock_guard<std::mutex>;

struct Stream;

// A place in a stream: after its first `count` operations.
struct Mark {
    Stream *stream;
    size_t count;
};

// A GPU. It is also its own primary context, and its own pool of memory.
struct Gpu {
    int index = 0;
    // After a fault, every call on the context gives that error, as on a real card.
    CUresult fault = CUDA_SUCCESS;
    std::vector<Stream *> streams;
    size_t used_bytes = 0;
    // What the pool holds that no allocation uses.
    size_t kept_bytes = 0;
    size_t peak_bytes = 0;
};

Gpu *gpu_at(int index);
// The calling thread's context, or null.
Gpu *current_gpu();
// The error that any call on the current context would give.
CUresult context_status();
// The GPUs' compute capability, such as 90 for sm_90.
int architecture();
size_t capacity_bytes();
size_t max_shared_bytes();
int driver_version();
void set_fault(Gpu *gpu, CUresult fault, const std::string &cause);

// streams.cpp

struct Operation {
    // What other streams must have done first.
    std::vector<Mark> after;
    std::function<void()> run;
};

struct Stream {
    Gpu *gpu;
    // What has been queued and has not run.
    std::deque<Operation> pending;
    size_t done = 0;
    // How many events were recorded on it, and up to which of them the host has waited.
    size_t recorded_events = 0;
    size_t seen_events = 0;

    Mark end() { return {this, done + pending.size()}; }
};

// Whether the current context may use this stream, with a complaint if not.
CUresult check_stream(Stream *stream, const char *call);
// Queues work. It runs only when something waits for it.
void enqueue(Stream *stream, std::function<void()> run, std::vector<Mark> after = {});
void run_until(Mark mark);
void finish_all(Gpu *gpu);

// memory.cpp

// Whether these bytes lie within one allocation of this GPU.
bool is_allocated(const Gpu *gpu, const void *start, size_t bytes);
// The GPU whose allocation holds this address, or null.
const Gpu *owner_of(const void *address);

// threads.cpp

struct Launch {
    const Kernel *kernel;
    Dim3 grid_size;
    Dim3 block_size;
    size_t shared_bytes;
    void **arguments;
};

struct Fault {
    CUresult error = CUDA_SUCCESS;
    const char *cause = "";
};

// Runs every thread of a launch, or stops at the first fault.
Fault run_grid(const Launch &launch);

// The first line of what the stand-in NVRTC gives as PTX. The second is the path of a shared library.
constexpr char MODULE_HEADER[] = "// compiled for the CUDA emulator\n";

} // namespace emulator
