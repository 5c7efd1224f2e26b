// A stand-in for NCCL's sum of floats over the GPUs of one process, in plain loops.
//
// It refuses what NCCL's documentation forbids. Where the real library would wait for ever, that is a refusal
// too.

#include <algorithm>

#include "emulator.h"

using namespace emulator;

enum ncclResult_t {
    ncclSuccess = 0,
    ncclUnhandledCudaError = 1,
    ncclInvalidArgument = 4,
    ncclInvalidUsage = 5
};
enum { ncclFloat32 = 7 };
enum { ncclSum = 0 };

struct Communicator {
    // The GPUs of all ranks. The communicators that belong together share it.
    const std::vector<Gpu *> *members;
    int rank;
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
