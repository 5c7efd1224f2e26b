// The stand-in driver's memory, and copies to and from it.
//
// Each allocation starts as poison, and ends where a wide range of forbidden addresses begins. So a kernel
// that goes past its end has a fault. Sizes are rounded up to the 256 bytes that CUDA aligns to, and no
// further.

#include <algorithm>
#include <cstring>
#include <map>
#include <sys/mman.h>
#include <unistd.h>

#include "emulator.h"

using namespace emulator;

constexpr size_t PAGE = 4096;
constexpr size_t ALIGNMENT = 256;
// A float with any 32-bit index lies within this distance of its buffer's start.
constexpr size_t GUARD_BYTES = size_t(16) << 30;
// A process may have about 65,000 mappings, and at this size a whole card takes about 5,000.
constexpr size_t POISON_FILE_BYTES = 16 << 20;

struct Allocation {
    Gpu *gpu;
    size_t bytes;
    char *mapping;
    size_t mapping_bytes;
    // Whether it has been freed in a stream's order. Its memory stays until that stream gets there.
    bool is_freed;
};

// By their first address. Neither is ever destroyed, as other threads may use them while the process exits.
static auto &allocations = *new std::map<const char *, Allocation>;
static auto &pinned_sizes = *new std::map<const char *, size_t>;

static size_t round_up(size_t bytes, size_t multiple) { return (bytes + multiple - 1) / multiple * multiple; }

bool emulator::is_allocated(const Gpu *gpu, const void *start, size_t bytes) {
    auto address = static_cast<const char *>(start);
    auto next = allocations.upper_bound(address);
    if (next == allocations.begin()) return false;
    auto &[first, allocation] = *std::prev(next);
    return allocation.gpu == gpu && size_t(address - first) + bytes <= allocation.bytes;
}

const Gpu *emulator::owner_of(const void *address) {
    auto next = allocations.upper_bound(static_cast<const char *>(address));
    if (next == allocations.begin()) return nullptr;
    const Gpu *gpu = std::prev(next)->second.gpu;
    return is_allocated(gpu, address, 1) ? gpu : nullptr;
}

static bool is_pinned(const char *address) {
    auto next = pinned_sizes.upper_bound(address);
    return next != pinned_sizes.begin() && address < std::prev(next)->first + std::prev(next)->second;
}

// A file in memory that is full of poison, or -1.
static int new_poison_file() {
    int file = memfd_create("poison", MFD_CLOEXEC);
    std::string piece(16 * PAGE, char(POISON));
    for (size_t written = 0; written < POISON_FILE_BYTES; written += piece.size()) {
        if (write(file, piece.data(), piece.size()) != ssize_t(piece.size())) return -1;
    }
    return file;
}

// Opens pages as private views of one file of poison, so that only those that are written take memory.
static bool map_poison(char *start, size_t bytes) {
    static const int file = new_poison_file();
    for (size_t at = 0; at < bytes; at += POISON_FILE_BYTES) {
        void *mapped = mmap(start + at, std::min(POISON_FILE_BYTES, bytes - at), PROT_READ | PROT_WRITE,
                            MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE, file, 0);
        if (mapped == MAP_FAILED) return false;
    }
    return true;
}

static CUresult allocate(char **address, size_t bytes, const char *call) {
    Gpu *gpu = current_gpu();
    if (bytes == 0) return refuse(CUDA_ERROR_INVALID_VALUE, call, "it asks for no bytes");
    if (bytes > capacity_bytes() - gpu->used_bytes || !trigger("full").empty())
        return CUDA_ERROR_OUT_OF_MEMORY;

    size_t open_bytes = round_up(bytes, PAGE);
    size_t mapping_bytes = PAGE + open_bytes + GUARD_BYTES;
    void *mapped =
        mmap(nullptr, mapping_bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (mapped == MAP_FAILED) return refuse(CUDA_ERROR_OUT_OF_MEMORY, call, "the host has no addresses left");
    char *mapping = static_cast<char *>(mapped);
    if (executes() && !map_poison(mapping + PAGE, open_bytes)) {
        munmap(mapping, mapping_bytes);
        return refuse(CUDA_ERROR_OUT_OF_MEMORY, call, "the host cannot map that much poison");
    }
    *address = mapping + PAGE + open_bytes - round_up(bytes, ALIGNMENT);
    allocations[*address] = {gpu, bytes, mapping, mapping_bytes, false};

    note("allocated", "bytes", bytes);
    gpu->used_bytes += bytes;
    gpu->kept_bytes -= std::min(gpu->kept_bytes, bytes);
    if (gpu->used_bytes > gpu->peak_bytes) {
        gpu->peak_bytes = gpu->used_bytes;
        note("peak", std::to_string(gpu->index), gpu->peak_bytes);
    }
    return CUDA_SUCCESS;
}

// Takes an allocation out of its GPU's count. It returns null if the address starts no live allocation.
static Allocation *count_as_freed(char *address) {
    auto found = allocations.find(address);
    if (found == allocations.end() || found->second.is_freed) return nullptr;
    found->second.is_freed = true;
    found->second.gpu->used_bytes -= found->second.bytes;
    return &found->second;
}

static void unmap(char *address) {
    munmap(allocations.at(address).mapping, allocations.at(address).mapping_bytes);
    allocations.erase(address);
}

// One side of a copy.
struct Side {
    char *start;
    size_t pitch;
    bool is_on_host;
};

static CUresult copy(Side to, Side from, size_t width, size_t height, Stream *stream, const char *call) {
    Lock lock(driver_mutex);
    if (CUresult status = check_stream(stream, call)) return status;
    auto span = [&](Side side) { return (height - 1) * side.pitch + width; };
    for (Side side : {to, from}) {
        if (side.pitch < width) return refuse(CUDA_ERROR_INVALID_VALUE, call, "a pitch is under the width");
        if (!side.is_on_host && !is_allocated(stream->gpu, side.start, span(side))) {
            return refuse(CUDA_ERROR_INVALID_VALUE, call, "it goes outside an allocation");
        }
    }
    if (to.is_on_host) note("read", "bytes", width * height);
    if (!executes()) {
        if (to.is_on_host) memset(to.start, 0, span(to));
        return CUDA_SUCCESS;
    }

    // As on a real card, pinned memory is used when the stream gets to the copy. Any other host memory is
    // read during the call, or written before the call returns.
    std::string staged;
    if (from.is_on_host && !is_pinned(from.start)) staged.assign(from.start, span(from));
    enqueue(stream, [=, staged = std::move(staged)] {
        const char *source = staged.empty() ? from.start : staged.data();
        for (size_t row = 0; row < height; row++) {
            memcpy(to.start + row * to.pitch, source + row * from.pitch, width);
        }
    });
    if (to.is_on_host && !is_pinned(to.start)) run_until(stream->end());
    return stream->gpu->fault;
}

struct CUDA_MEMCPY2D {
    static constexpr int CU_MEMORYTYPE_HOST = 1;

    struct {
        size_t x_bytes, y;
        int memory_type;
        char *host, *device;
        void *array;
        size_t pitch;

        Side side() const {
            bool is_on_host = memory_type == CU_MEMORYTYPE_HOST;
            return {(is_on_host ? host : device) + y * pitch + x_bytes, pitch, is_on_host};
        }
    } from, to;
    size_t width_bytes, height;
};

extern "C" {

CUresult cuMemAlloc_v2(char **address, size_t bytes) {
    Lock lock(driver_mutex);
    if (CUresult status = context_status()) return status;
    return allocate(address, bytes, __func__);
}

CUresult cuMemAllocAsync(char **address, size_t bytes, Stream *stream) {
    Lock lock(driver_mutex);
    if (CUresult status = check_stream(stream, __func__)) return status;
    return allocate(address, bytes, __func__);
}

CUresult cuMemFree_v2(char *address) {
    Lock lock(driver_mutex);
    Allocation *allocation = count_as_freed(address);
    if (!allocation) return refuse(CUDA_ERROR_INVALID_VALUE, __func__, "that is no live allocation");
    note("stalled", __func__);
    finish_all(allocation->gpu);
    unmap(address);
    return context_status();
}

CUresult cuMemFreeAsync(char *address, Stream *stream) {
    Lock lock(driver_mutex);
    if (CUresult status = check_stream(stream, __func__)) return status;
    Allocation *allocation = count_as_freed(address);
    if (!allocation) return refuse(CUDA_ERROR_INVALID_VALUE, __func__, "that is no live allocation");
    note("freed", "bytes", allocation->bytes);
    allocation->gpu->kept_bytes += allocation->bytes;
    if (executes()) {
        enqueue(stream, [address] { unmap(address); });
    } else {
        unmap(address);
    }
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetDefaultMemPool(Gpu **pool, int device) {
    *pool = gpu_at(device);
    return *pool ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

// The stand-in pool always keeps what is freed, so it only notes the threshold.
CUresult cuMemPoolSetAttribute(Gpu *, int attribute, uint64_t *value) {
    constexpr int CU_MEMPOOL_ATTR_RELEASE_THRESHOLD = 4;
    if (attribute != CU_MEMPOOL_ATTR_RELEASE_THRESHOLD) {
        return refuse(CUDA_ERROR_INVALID_VALUE, __func__, "that attribute is not emulated");
    }
    note("keeps", "bytes", *value);
    return CUDA_SUCCESS;
}

CUresult cuMemPoolTrimTo(Gpu *pool, size_t bytes) {
    Lock lock(driver_mutex);
    pool->kept_bytes = std::min(pool->kept_bytes, bytes);
    return CUDA_SUCCESS;
}

CUresult cuMemGetInfo_v2(size_t *free, size_t *total) {
    Lock lock(driver_mutex);
    if (CUresult status = context_status()) return status;
    *total = capacity_bytes();
    *free = *total - current_gpu()->used_bytes - current_gpu()->kept_bytes;
    return CUDA_SUCCESS;
}

CUresult cuMemAllocHost_v2(char **address, size_t bytes) {
    Lock lock(driver_mutex);
    if (CUresult status = context_status()) return status;
    *address = static_cast<char *>(aligned_alloc(PAGE, round_up(bytes, PAGE)));
    if (!*address) return CUDA_ERROR_OUT_OF_MEMORY;
    pinned_sizes[*address] = bytes;
    return CUDA_SUCCESS;
}

CUresult cuMemFreeHost(char *address) {
    Lock lock(driver_mutex);
    if (!pinned_sizes.erase(address)) return refuse(CUDA_ERROR_INVALID_VALUE, __func__, "that is not pinned");
    // A real driver waits for the device too.
    if (current_gpu()) finish_all(current_gpu());
    free(address);
    return CUDA_SUCCESS;
}

CUresult cuMemcpyHtoDAsync_v2(char *to, char *from, size_t bytes, Stream *stream) {
    return copy({to, bytes, false}, {from, bytes, true}, bytes, 1, stream, __func__);
}

CUresult cuMemcpyDtoHAsync_v2(char *to, char *from, size_t bytes, Stream *stream) {
    return copy({to, bytes, true}, {from, bytes, false}, bytes, 1, stream, __func__);
}

CUresult cuMemcpyDtoDAsync_v2(char *to, char *from, size_t bytes, Stream *stream) {
    return copy({to, bytes, false}, {from, bytes, false}, bytes, 1, stream, __func__);
}

CUresult cuMemcpy2DAsync_v2(const CUDA_MEMCPY2D *sides, Stream *stream) {
    return copy(sides->to.side(), sides->from.side(), sides->width_bytes, sides->height, stream, __func__);
}
}
