// The self-test of streams, memory, the log and NCCL.

#include <cstdlib>
#include <fstream>
#include <sstream>
#include <sys/resource.h>
#include <unistd.h>

#include "self_test.h"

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

void test_streams() {
    expect(hand_over_and_back(true, true) == 2, "events order two streams");
    expect(hand_over_and_back(false, true) != 2, "a missing event on the way there gives a wrong result");
    expect(hand_over_and_back(true, false) != 2, "a missing event on the way back gives a wrong result");

    constexpr unsigned CU_EVENT_DISABLE_TIMING = 2;
    Queue queue(0);
    Handle timed;
    Handle untimed;
    cuEventCreate(&timed, 0);
    cuEventCreate(&untimed, CU_EVENT_DISABLE_TIMING);
    cuEventRecord(timed, queue.stream);
    cuEventRecord(untimed, queue.stream);
    cuStreamSynchronize(queue.stream);
    float milliseconds;
    expect(cuEventElapsedTime_v2(&milliseconds, timed, timed) == 0, "an event has a time");
    expect(cuEventElapsedTime_v2(&milliseconds, timed, untimed) != 0,
           "one that was made without timing has none");
}

void test_lazy_poison() {
    constexpr size_t BYTES = size_t(8) << 30;
    Queue queue(0);
    float *x;
    cuMemAlloc_v2(&x, BYTES);
    float *last = x + BYTES / sizeof(float) - THREADS;
    float *middle = last - BYTES / sizeof(float) / 2;
    queue.launch(last, "x[t] = 1;");
    expect(queue.read(last)[0] == 1 && has_nan(queue.read(middle)), "a write leaves other pages as poison");
    rusage usage;
    getrusage(RUSAGE_SELF, &usage);
    expect(size_t(usage.ru_maxrss) << 10 < BYTES / 32, "pages that nothing touches take no memory");
}

void test_log() {
    std::string path = std::string(getenv("CUDA_EMULATOR_BUILD")) + "/log." + std::to_string(getpid());
    setenv("CUDA_EMULATOR_LOG", path.c_str(), true);
    Queue queue(0);
    Handle context;
    Handle event;
    cuCtxGetCurrent(&context);
    cuEventCreate(&event, 0);
    queue.buffer();
    cuCtxRecordEvent(context, event);
    cuCtxWaitEvent(context, event);
    cuEventSynchronize(event);
    cuStreamSynchronize(queue.stream);
    cuCtxSynchronize();
    std::ostringstream log;
    log << std::ifstream(path).rdbuf();
    unlink(path.c_str());
    expect(log.str() == "allocated bytes 512\n"
                        "peak 0 512\n"
                        "ordered cuCtxRecordEvent 0\n"
                        "ordered cuCtxWaitEvent 0\n"
                        "waited cuEventSynchronize 0\n"
                        "waited cuStreamSynchronize 0\n"
                        "waited cuCtxSynchronize 0\n"
                        "stalled cuCtxSynchronize 0\n",
           "the log has allocations, waits and orderings");
}

void test_nccl() {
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
