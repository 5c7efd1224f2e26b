// A stand-in for NCCL's sums of floats, in plain loops: over the GPUs of one process, and over processes
// that have one GPU each and run on one machine.
//
// It refuses what NCCL's documentation forbids. Where the real library would wait for ever, that is a refusal
// too.

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdio>

#include "emulator.h"

using namespace emulator;

enum ncclResult_t {
    ncclSuccess = 0,
    ncclUnhandledCudaError = 1,
    ncclSystemError = 2,
    ncclInvalidArgument = 4,
    ncclInvalidUsage = 5
};
enum { ncclFloat32 = 7 };
enum { ncclSum = 0 };

constexpr int MAX_PROCESSES = 8;
constexpr size_t MAILBOX_VALUES = 1 << 16;

// The memory that the processes of a group share. It starts as zeros.
struct Meeting {
    std::atomic<size_t> arrivals;
    int gpu_indices[MAX_PROCESSES];
    size_t counts[MAX_PROCESSES];
    float mailboxes[MAX_PROCESSES][MAILBOX_VALUES];
};

// The path under which other processes can open a `Meeting`.
struct ncclUniqueId {
    char path[128];
};

struct Communicator {
    // The GPUs of this process's ranks. The communicators that belong together share it.
    const std::vector<Gpu *> *members;
    int rank;
    // It is null unless the other ranks are other processes.
    Meeting *meeting = nullptr;
    size_t process_count = 0;

    void wait_for_all_processes() const {
        size_t all_arrived = (meeting->arrivals++ / process_count + 1) * process_count;
        while (meeting->arrivals < all_arrived) {
            usleep(50);
        }
    }
};

// One rank's call.
struct Reduction {
    const Communicator *communicator;
    const float *source;
    float *target;
    size_t count;
    int root;
    Stream *stream;
};

static thread_local int group_depth;
static thread_local std::vector<Reduction> grouped;

static void sum_into_root(const std::vector<Reduction> &calls) {
    const Reduction &root = calls[calls[0].root];
    bool is_inside = is_allocated(root.stream->gpu, root.target, root.count * sizeof(float));
    for (const Reduction &call : calls) {
        is_inside &= is_allocated(call.stream->gpu, call.source, call.count * sizeof(float));
    }
    if (!is_inside)
        return set_fault(root.stream->gpu, CUDA_ERROR_ILLEGAL_ADDRESS,
                         "ncclReduce went outside an allocation");
    for (size_t at = 0; at < root.count; at++) {
        float sum = 0;
        for (const Reduction &call : calls) {
            sum += call.source[at];
        }
        root.target[at] = sum;
    }
}

static void sum_over_processes(const Reduction &call) {
    const Communicator &own = *call.communicator;
    Meeting &meeting = *own.meeting;
    Gpu *gpu = call.stream->gpu;
    size_t bytes = call.count * sizeof(float);
    if (!is_allocated(gpu, call.source, bytes) || !is_allocated(gpu, call.target, bytes)) {
        return set_fault(gpu, CUDA_ERROR_ILLEGAL_ADDRESS, "ncclAllReduce went outside an allocation");
    }
    meeting.counts[own.rank] = call.count;
    own.wait_for_all_processes();
    bool counts_agree = std::count(meeting.counts, meeting.counts + own.process_count, call.count) ==
                        ptrdiff_t(own.process_count);
    own.wait_for_all_processes();
    if (!counts_agree) {
        return set_fault(gpu, CUDA_ERROR_LAUNCH_FAILED, "the ranks of ncclAllReduce differ in their count");
    }
    for (size_t start = 0; start < call.count; start += MAILBOX_VALUES) {
        size_t length = std::min(MAILBOX_VALUES, call.count - start);
        std::copy_n(call.source + start, length, meeting.mailboxes[own.rank]);
        own.wait_for_all_processes();
        for (size_t at = 0; at < length; at++) {
            float sum = 0;
            for (size_t rank = 0; rank < own.process_count; rank++) {
                sum += meeting.mailboxes[rank][at];
            }
            call.target[start + at] = sum;
        }
        own.wait_for_all_processes();
    }
}

// Queues one collective, given each rank's call.
static ncclResult_t start(std::vector<Reduction> calls) {
    Lock lock(driver_mutex);
    std::sort(calls.begin(), calls.end(),
              [](auto &a, auto &b) { return a.communicator->rank < b.communicator->rank; });
    const std::vector<Gpu *> *members = calls[0].communicator->members;
    bool is_complete = calls.size() == members->size();
    std::vector<Mark> arrivals;
    for (size_t rank = 0; rank < calls.size(); rank++) {
        const Reduction &call = calls[rank];
        is_complete &= call.communicator->members == members && call.communicator->rank == int(rank);
        if (call.count != calls[0].count || call.root != calls[0].root) {
            return refuse(ncclInvalidUsage, "ncclReduce", "the ranks differ in their count or their root");
        }
        if (call.stream->gpu->fault) return ncclUnhandledCudaError;
        arrivals.push_back(call.stream->end());
    }
    if (!is_complete)
        return refuse(ncclInvalidUsage, "ncclReduce", "one group must hold one call of each rank");

    note("reduced", "values", calls[0].count);
    Stream *root_stream = calls[calls[0].root].stream;
    enqueue(root_stream, [calls] { sum_into_root(calls); }, arrivals);
    // No rank may change its source before the sum has read it.
    Mark summed = root_stream->end();
    for (const Reduction &call : calls) {
        enqueue(call.stream, nullptr, {summed});
    }
    return ncclSuccess;
}

extern "C" {

ncclResult_t ncclCommInitAll(Communicator **communicators, int count, const int *devices) {
    auto members = new std::vector<Gpu *>;
    for (int rank = 0; rank < count; rank++) {
        Gpu *gpu = gpu_at(devices[rank]);
        if (!gpu || std::count(members->begin(), members->end(), gpu)) {
            return refuse(ncclInvalidUsage, __func__, "each rank needs a GPU of its own");
        }
        members->push_back(gpu);
        communicators[rank] = new Communicator{members, rank};
    }
    return ncclSuccess;
}

ncclResult_t ncclGetUniqueId(ncclUniqueId *id) {
    int file = memfd_create("nccl", 0);
    if (file < 0 || ftruncate(file, sizeof(Meeting)) != 0) return ncclSystemError;
    snprintf(id->path, sizeof id->path, "/proc/%d/fd/%d", getpid(), file);
    return ncclSuccess;
}

ncclResult_t ncclCommInitRank(Communicator **communicator, int count, ncclUniqueId id, int rank) {
    if (count > MAX_PROCESSES || rank < 0 || rank >= count) {
        return refuse(ncclInvalidArgument, __func__, "the rank or the count is out of range");
    }
    Gpu *gpu = current_gpu();
    if (!gpu) return refuse(ncclInvalidUsage, __func__, "the thread has not chosen its GPU");
    int file = open(id.path, O_RDWR);
    if (file < 0) return refuse(ncclInvalidArgument, __func__, "the id is of no group");
    void *memory = mmap(nullptr, sizeof(Meeting), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
    if (memory == MAP_FAILED) return ncclSystemError;

    auto meeting = static_cast<Meeting *>(memory);
    *communicator = new Communicator{new std::vector<Gpu *>{gpu}, rank, meeting, size_t(count)};
    meeting->gpu_indices[rank] = gpu->index;
    (*communicator)->wait_for_all_processes();
    if (std::count(meeting->gpu_indices, meeting->gpu_indices + count, gpu->index) > 1) {
        return refuse(ncclInvalidUsage, __func__, "each rank needs a GPU of its own");
    }
    return ncclSuccess;
}

ncclResult_t ncclAllReduce(const float *source, float *target, size_t count, int type, int operation,
                           const Communicator *communicator, Stream *stream) {
    if (type != ncclFloat32 || operation != ncclSum || !communicator->meeting) {
        return refuse(ncclInvalidArgument, __func__, "only sums of f32 over processes are emulated");
    }
    if (!stream || stream->gpu != communicator->members->front()) {
        return refuse(ncclInvalidUsage, __func__, "the stream is not on the rank's GPU");
    }
    Lock lock(driver_mutex);
    if (stream->gpu->fault) return ncclUnhandledCudaError;
    note("reduced", "values", count);
    Reduction call{communicator, source, target, count, 0, stream};
    enqueue(stream, [call] { sum_over_processes(call); });
    return ncclSuccess;
}

ncclResult_t ncclGroupStart() {
    group_depth++;
    return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
    if (group_depth == 0) return refuse(ncclInvalidUsage, __func__, "no group was started");
    if (--group_depth > 0 || grouped.empty()) return ncclSuccess;
    std::vector<Reduction> calls;
    calls.swap(grouped);
    return start(calls);
}

ncclResult_t ncclReduce(const float *source, float *target, size_t count, int type, int operation, int root,
                        const Communicator *communicator, Stream *stream) {
    if (type != ncclFloat32 || operation != ncclSum) {
        return refuse(ncclInvalidArgument, __func__, "only sums of f32 are emulated");
    }
    if (root < 0 || size_t(root) >= communicator->members->size()) {
        return refuse(ncclInvalidArgument, __func__, "the root is no rank");
    }
    if (!stream || stream->gpu != (*communicator->members)[communicator->rank]) {
        return refuse(ncclInvalidUsage, __func__, "the stream is not on the rank's GPU");
    }
    ncclGroupStart();
    grouped.push_back({communicator, source, target, count, root, stream});
    return ncclGroupEnd();
}
}
