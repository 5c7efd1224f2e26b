// A stand-in for NVIDIA's driver and NCCL. It runs no kernel, and every read gives zeros. It checks what a launch may
// ask for, counts memory, and appends a line for each event of interest to the file STAND_IN_LOG.
//
// STAND_IN_SM is the architecture, STAND_IN_GPUS their number, and STAND_IN_MIB each one's memory. While the file
// STAND_IN_FULL exists, no more is given out. Names and numbers are those of cuda.h and nccl.h.

#include <fcntl.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { OK = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NO_DEVICE = 100, HOST_MEMORY = 1, MAX_GPUS = 8, MAX_BLOCKS = 1 << 16 };
// A block's address is its index, shifted by this.
enum { BLOCK_BITS = 40 };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t joined = PTHREAD_COND_INITIALIZER;
static struct { size_t bytes; int gpu; } blocks[MAX_BLOCKS];
static size_t used[MAX_GPUS], peak[MAX_GPUS];
static int groups, members[256];
// A context is its GPU's index plus one.
static __thread intptr_t context;

static long setting(const char *name, long usual) { return getenv(name) ? atol(getenv(name)) : usual; }
static size_t capacity(void) { return (size_t)setting("STAND_IN_MIB", 81559) << 20; }
static int shared_memory(void) { return 1024 * (setting("STAND_IN_SM", 90) == 90 ? 227 : setting("STAND_IN_SM", 90) == 80 ? 163 : 99); }

static int note(const char *event, const char *text, size_t number, int result) {
    int file = open(getenv("STAND_IN_LOG"), O_WRONLY | O_APPEND | O_CREAT, 0644);
    char line[512];
    (void)!write(file, line, snprintf(line, sizeof line, "%s %.400s %zu\n", event, text, number));
    close(file);
    return result;
}

#define SUCCEEDS(name) int name() { return OK; }
#define GIVES(name, type, value) int name(type *out) { *out = (value); return OK; }
SUCCEEDS(cuDevicePrimaryCtxRelease_v2) SUCCEEDS(cuFuncSetAttribute) SUCCEEDS(cuModuleUnload)
SUCCEEDS(cuStreamDestroy_v2) SUCCEEDS(cuStreamSynchronize) SUCCEEDS(cuStreamWaitEvent)
SUCCEEDS(cuEventDestroy_v2) SUCCEEDS(cuEventRecord) SUCCEEDS(cuEventSynchronize) SUCCEEDS(cuEventQuery)
SUCCEEDS(cuMemcpyHtoDAsync_v2) SUCCEEDS(cuMemcpyDtoDAsync_v2) SUCCEEDS(ncclRecv) SUCCEEDS(ncclCommDestroy)
GIVES(cuStreamCreate, intptr_t, 1) GIVES(cuStreamCreateWithPriority, intptr_t, 1) GIVES(cuEventCreate, intptr_t, 1)
GIVES(cuEventElapsedTime, float, 0.1f) GIVES(cuEventElapsedTime_v2, float, 0.1f)
GIVES(cuDriverGetVersion, int, setting("STAND_IN_VERSION", 12080)) GIVES(cuDeviceGetCount, int, setting("STAND_IN_GPUS", 1))
GIVES(cuDeviceTotalMem_v2, size_t, capacity()) GIVES(cuCtxGetCurrent, intptr_t, context) GIVES(cuModuleLoadData, intptr_t, 1)

int cuInit(void) { return setting("STAND_IN_GPUS", 1) ? OK : NO_DEVICE; }
int cuDeviceGet(int *device, int index) { *device = index; return OK; }
int cuDeviceGetName(char *name, int length) { snprintf(name, length, "NVIDIA stand-in"); return OK; }
int cuDeviceGetPCIBusId(char *id, int length, int device) { snprintf(id, length, "0000:%02x:00.0", device); return OK; }
int cuDevicePrimaryCtxRetain(intptr_t *out, int device) { *out = device + 1; return OK; }
int cuCtxSetCurrent(intptr_t current) { context = current; return OK; }
int cuCtxGetStreamPriorityRange(int *least, int *greatest) { *least = *greatest = 0; return OK; }
int cuGetErrorName(int error, const char **text) { *text = error == OUT_OF_MEMORY ? "out of memory" : "refused"; return OK; }
int cuGetErrorString(int error, const char **text) { return cuGetErrorName(error, text); }

int cuDeviceGetAttribute(int *value, int attribute) {
    switch (attribute) {
    case 1: case 2: case 3: *value = 1024; break;  // A block's threads, and its first two sides.
    case 4: *value = 64; break;
    case 5: *value = INT32_MAX; break;  // A grid's sides.
    case 6: case 7: *value = 65535; break;
    case 10: *value = 32; break;  // A warp.
    case 16: *value = 132; break;  // Multiprocessors.
    case 75: *value = setting("STAND_IN_SM", 90) / 10; break;
    case 76: *value = setting("STAND_IN_SM", 90) % 10; break;
    case 97: *value = shared_memory(); break;
    default: *value = 0;
    }
    return OK;
}

int cuMemGetInfo_v2(size_t *free, size_t *total) { *total = capacity(); *free = *total - used[context - 1]; return OK; }
int cuMemAllocHost_v2(void **out, size_t bytes) { return posix_memalign(out, 4096, bytes) ? OUT_OF_MEMORY : OK; }
int cuMemFreeHost(void *memory) { free(memory); return OK; }

int cuMemAlloc_v2(uint64_t *address, size_t bytes) {
    int gpu = context - 1, result = OUT_OF_MEMORY;
    uint64_t block = 1;
    pthread_mutex_lock(&lock);
    while (block < MAX_BLOCKS && blocks[block].bytes) block++;
    if (block < MAX_BLOCKS && used[gpu] + bytes <= capacity() && !(getenv("STAND_IN_FULL") && access(getenv("STAND_IN_FULL"), F_OK) == 0)) {
        blocks[block].bytes = bytes, blocks[block].gpu = gpu, used[gpu] += bytes, *address = block << BLOCK_BITS, result = OK;
        if (used[gpu] > peak[gpu]) note("peak", gpu ? "later" : "first", peak[gpu] = used[gpu], OK);
    }
    pthread_mutex_unlock(&lock);
    return result;
}

int cuMemFree_v2(uint64_t address) {
    pthread_mutex_lock(&lock);
    used[blocks[address >> BLOCK_BITS].gpu] -= blocks[address >> BLOCK_BITS].bytes;
    blocks[address >> BLOCK_BITS].bytes = 0;
    pthread_mutex_unlock(&lock);
    return OK;
}

int cuMemcpyDtoHAsync_v2(void *host, uint64_t address, size_t bytes) {
    (void)address;
    memset(host, 0, bytes);
    return note("read", "bytes", bytes, OK);
}

struct side { size_t x, y; int kind; void *host; uint64_t device; void *array; size_t pitch; };
struct copy { struct side from, to; size_t width, height; };

int cuMemcpy2DAsync_v2(const struct copy *copy) {
    return copy->to.kind == HOST_MEMORY ? cuMemcpyDtoHAsync_v2(copy->to.host, copy->from.device, copy->width * copy->height) : OK;
}

int cuModuleGetFunction(const char **function, void *module, const char *name) {
    (void)module;
    *function = strdup(name);
    return note("loaded", name, 0, OK);
}

int cuLaunchKernel(const char *function, unsigned x, unsigned y, unsigned z, unsigned width, unsigned height, unsigned depth, unsigned shared) {
    int is_valid = x && x <= INT32_MAX && y && y <= 65535 && z && z <= 65535 && width * height * depth <= 1024 && shared <= (unsigned)shared_memory();
    return is_valid ? OK : note("refused", function, shared, INVALID_VALUE);
}

int cuTensorMapEncodeTiled(void *map, int type, unsigned rank, uint64_t address, const uint64_t *sizes, const uint64_t *strides, const unsigned *box) {
    (void)map, (void)type;
    int is_valid = address % 16 == 0;
    for (unsigned axis = 0; axis < rank; axis++) is_valid &= sizes[axis] && box[axis] && box[axis] <= 256 && (axis == 0 || strides[axis - 1] % 16 == 0);
    return is_valid ? OK : note("refused", "tensor-map", rank, INVALID_VALUE);
}

struct group { unsigned char bytes[128]; };

int ncclGetUniqueId(struct group *group) {
    memset(group, __atomic_fetch_add(&groups, 1, __ATOMIC_SEQ_CST), sizeof *group);
    return OK;
}

// As in NCCL, it returns only when all have joined.
int ncclCommInitRank(intptr_t *communicator, int count, struct group group) {
    pthread_mutex_lock(&lock);
    members[group.bytes[0]]++;
    pthread_cond_broadcast(&joined);
    while (members[group.bytes[0]] < count) pthread_cond_wait(&joined, &lock);
    pthread_mutex_unlock(&lock);
    *communicator = 1;
    return OK;
}

int ncclSend(void) { return note("sent", "values", 0, OK); }

int ncclAllReduce(uint64_t from, uint64_t to, size_t count) {
    (void)from, (void)to;
    return note("reduced", "values", count, OK);
}
