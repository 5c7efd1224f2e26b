// The stand-in driver's GPUs and contexts.

#include <cstdio>

#include "emulator.h"

namespace emulator {

constexpr int MAX_GPUS = 8;

std::mutex driver_mutex;
static thread_local Gpu *current;

static int gpu_count() {
    static const int count = std::min<long>(setting("GPUS", 1), MAX_GPUS);
    return count;
}

int architecture() {
    static const int capability = setting("SM", 90);
    return capability;
}

Gpu *gpu_at(int index) {
    // They are never destroyed, as other threads may still call the driver while the process exits.
    static Gpu *gpus = [] {
        Gpu *all = new Gpu[MAX_GPUS];
        for (int at = 0; at < MAX_GPUS; at++) {
            all[at].index = at;
        }
        return all;
    }();
    return index >= 0 && index < gpu_count() ? &gpus[index] : nullptr;
}

Gpu *current_gpu() { return current; }
CUresult context_status() { return current ? current->fault : CUDA_ERROR_INVALID_CONTEXT; }

size_t capacity_bytes() {
    // By default, that of an H100.
    static const size_t bytes = size_t(setting("MIB", 81559)) << 20;
    return bytes;
}

int driver_version() {
    static const int version = setting("DRIVER", 12080);
    return version;
}

size_t max_shared_bytes() {
    switch (architecture()) {
    case 80: return 163 << 10;
    case 90: return 227 << 10;
    default: return 99 << 10;
    }
}

void set_fault(Gpu *gpu, CUresult fault, const std::string &cause) {
    fprintf(stderr, "CUDA emulator: GPU %d has a fault: %s\n", gpu->index, cause.c_str());
    note("fault", std::to_string(gpu->index), fault);
    gpu->fault = fault;
}

} // namespace emulator

using namespace emulator;

enum CUdevice_attribute {
    MAX_THREADS_PER_BLOCK = 1,
    MAX_BLOCK_DIM_X = 2,
    MAX_BLOCK_DIM_Y = 3,
    MAX_BLOCK_DIM_Z = 4,
    MAX_GRID_DIM_X = 5,
    MAX_GRID_DIM_Y = 6,
    MAX_GRID_DIM_Z = 7,
    THREADS_PER_WARP = 10,
    MULTIPROCESSOR_COUNT = 16,
    COMPUTE_CAPABILITY_MAJOR = 75,
    COMPUTE_CAPABILITY_MINOR = 76,
    MAX_SHARED_MEMORY_PER_BLOCK_OPTIN = 97,
    MEMORY_POOLS_SUPPORTED = 115,
};

template <typename T, typename Value> static CUresult give(T *out, Value value) {
    *out = value;
    return CUDA_SUCCESS;
}

extern "C" {

CUresult cuInit(unsigned) { return gpu_count() > 0 ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE; }
CUresult cuDriverGetVersion(int *version) { return give(version, driver_version()); }
CUresult cuDeviceGetCount(int *count) { return give(count, gpu_count()); }
CUresult cuDeviceTotalMem_v2(size_t *bytes, int) { return give(bytes, capacity_bytes()); }
CUresult cuDeviceGet(int *device, int index) {
    return gpu_at(index) ? give(device, index) : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDeviceGetName(char *name, int length, int) {
    snprintf(name, length, "CUDA emulator");
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetUuid_v2(char *uuid, int device) {
    snprintf(uuid, 16, "emulated %06x", device & 0xffffff);
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetPCIBusId(char *id, int length, int device) {
    snprintf(id, length, "0000:%02x:00.0", device);
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, int) {
    switch (attribute) {
    case MAX_THREADS_PER_BLOCK:
    case MAX_BLOCK_DIM_X:
    case MAX_BLOCK_DIM_Y: return give(value, 1024);
    case MAX_BLOCK_DIM_Z: return give(value, 64);
    case MAX_GRID_DIM_X: return give(value, INT32_MAX);
    case MAX_GRID_DIM_Y:
    case MAX_GRID_DIM_Z: return give(value, 65535);
    case THREADS_PER_WARP: return give(value, WARP_SIZE);
    case MULTIPROCESSOR_COUNT: return give(value, 132);
    case COMPUTE_CAPABILITY_MAJOR: return give(value, architecture() / 10);
    case COMPUTE_CAPABILITY_MINOR: return give(value, architecture() % 10);
    case MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: return give(value, max_shared_bytes());
    case MEMORY_POOLS_SUPPORTED: return give(value, 1);
    }
    return refuse(CUDA_ERROR_INVALID_VALUE, __func__,
                  "attribute " + std::to_string(attribute) + " is not emulated");
}

CUresult cuDevicePrimaryCtxRetain(Gpu **context, int device) {
    return gpu_at(device) ? give(context, gpu_at(device)) : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDevicePrimaryCtxRelease_v2(int) { return CUDA_SUCCESS; }
CUresult cuCtxGetCurrent(Gpu **context) { return give(context, current); }
CUresult cuCtxSetCurrent(Gpu *context) { return give(&current, context); }

// The real NVRTC 13 asks for the driver's private functions. It does without them only if this is there to
// say no.
CUresult cuGetExportTable(const void **, const void *) { return CUDA_ERROR_NOT_FOUND; }

CUresult cuGetErrorName(CUresult error, const char **name) {
#define NAME(error)                                                                                          \
    case error: return give(name, #error)
    switch (error) {
        NAME(CUDA_SUCCESS);
        NAME(CUDA_ERROR_INVALID_VALUE);
        NAME(CUDA_ERROR_OUT_OF_MEMORY);
        NAME(CUDA_ERROR_NO_DEVICE);
        NAME(CUDA_ERROR_INVALID_DEVICE);
        NAME(CUDA_ERROR_INVALID_CONTEXT);
        NAME(CUDA_ERROR_INVALID_PTX);
        NAME(CUDA_ERROR_INVALID_HANDLE);
        NAME(CUDA_ERROR_NOT_FOUND);
        NAME(CUDA_ERROR_ILLEGAL_ADDRESS);
        NAME(CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES);
        NAME(CUDA_ERROR_ILLEGAL_INSTRUCTION);
        NAME(CUDA_ERROR_MISALIGNED_ADDRESS);
        NAME(CUDA_ERROR_LAUNCH_FAILED);
    }
    return CUDA_ERROR_INVALID_VALUE;
}

CUresult cuGetErrorString(CUresult error, const char **text) {
    return error == CUDA_ERROR_OUT_OF_MEMORY ? give(text, "out of memory") : cuGetErrorName(error, text);
}
}
