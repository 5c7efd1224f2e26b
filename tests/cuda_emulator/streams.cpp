// The stand-in driver's streams and events.
//
// Work runs as late as it may, and across streams in the least helpful order that the events allow. So a
// missing event gives a wrong result every time, where a real card would give one now and then.

#include <chrono>
#include <cstdlib>
#include <memory>

#include "emulator.h"

namespace emulator {

CUresult check_stream(Stream *stream, const char *call) {
    if (CUresult status = context_status()) return status;
    if (!stream) return refuse(CUDA_ERROR_INVALID_HANDLE, call, "the default stream is not emulated");
    if (stream->gpu != current_gpu())
        return refuse(CUDA_ERROR_INVALID_HANDLE, call, "the stream is another GPU's");
    return CUDA_SUCCESS;
}

void enqueue(Stream *stream, std::function<void()> run, std::vector<Mark> after) {
    if (executes()) stream->pending.push_back({std::move(after), std::move(run)});
}

void run_until(Mark mark) {
    Stream *stream = mark.stream;
    // The other streams go first, and run none of this one but what they wait for. Work there that should
    // have waited for this stream's thus finds its input unwritten.
    for (size_t at = stream->done; at < mark.count; at++) {
        if (at < stream->done) continue;
        // A copy, as the other streams' waits take operations off this one.
        std::vector<Mark> after = stream->pending[at - stream->done].after;
        for (Mark earlier : after) {
            run_until(earlier);
        }
    }
    while (stream->done < mark.count) {
        Operation operation = std::move(stream->pending.front());
        stream->pending.pop_front();
        stream->done++;
        if (operation.run && !stream->gpu->fault) operation.run();
    }
}

void finish_all(Gpu *gpu) {
    // The latest stream goes first, since it is the one that is most likely to depend on the others.
    for (auto stream = gpu->streams.rbegin(); stream != gpu->streams.rend(); ++stream) {
        run_until((*stream)->end());
    }
}

} // namespace emulator

using namespace emulator;
using Clock = std::chrono::steady_clock;

struct Event {
    Gpu *gpu;
    bool is_timed;
    // The work that its latest record has captured.
    std::vector<Mark> marks;
    // When a stream reached that record.
    std::shared_ptr<Clock::time_point> time;
    // How many events its stream had recorded by then, or 0 if it was recorded for a whole context.
    size_t ordinal = 0;
};

// An older driver does not have these functions at all, and a program that calls one there ends.
static void require_context_events(const char *call) {
    if (driver_version() >= 12050) return;
    complain(call, "drivers have it from CUDA 12.5");
    abort();
}

extern "C" {

CUresult cuStreamCreate(Stream **stream, unsigned) {
    Lock lock(driver_mutex);
    if (CUresult status = context_status()) return status;
    *stream = new Stream{current_gpu(), {}, 0};
    current_gpu()->streams.push_back(*stream);
    return CUDA_SUCCESS;
}

// The stream stays, as events may refer to its work.
CUresult cuStreamDestroy_v2(Stream *) { return CUDA_SUCCESS; }

CUresult cuStreamSynchronize(Stream *stream) {
    Lock lock(driver_mutex);
    if (CUresult status = check_stream(stream, __func__)) return status;
    note("waited", __func__);
    run_until(stream->end());
    return stream->gpu->fault;
}

CUresult cuCtxSynchronize() {
    Lock lock(driver_mutex);
    if (CUresult status = context_status()) return status;
    note("waited", __func__);
    note("stalled", __func__);
    finish_all(current_gpu());
    return context_status();
}

CUresult cuEventCreate(Event **event, unsigned flags) {
    constexpr unsigned CU_EVENT_DISABLE_TIMING = 2;
    Lock lock(driver_mutex);
    if (CUresult status = context_status()) return status;
    *event = new Event{current_gpu(), !(flags & CU_EVENT_DISABLE_TIMING), {}, nullptr};
    return CUDA_SUCCESS;
}

CUresult cuEventDestroy_v2(Event *event) {
    delete event;
    return CUDA_SUCCESS;
}

CUresult cuEventRecord(Event *event, Stream *stream) {
    Lock lock(driver_mutex);
    if (stream->gpu->fault) return stream->gpu->fault;
    if (event->gpu != stream->gpu)
        return refuse(CUDA_ERROR_INVALID_HANDLE, __func__, "the event is another GPU's");
    if (event->is_timed) {
        event->time = std::make_shared<Clock::time_point>(Clock::now());
        enqueue(stream, [time = event->time] { *time = Clock::now(); });
    }
    event->marks = {stream->end()};
    event->ordinal = ++stream->recorded_events;
    return CUDA_SUCCESS;
}

CUresult cuCtxRecordEvent(Gpu *context, Event *event) {
    Lock lock(driver_mutex);
    require_context_events(__func__);
    if (context->fault) return context->fault;
    if (event->gpu != context)
        return refuse(CUDA_ERROR_INVALID_HANDLE, __func__, "the event is another GPU's");
    note("ordered", __func__);
    event->time = nullptr;
    event->ordinal = 0;
    event->marks.clear();
    for (Stream *stream : context->streams) {
        event->marks.push_back(stream->end());
    }
    return CUDA_SUCCESS;
}

CUresult cuStreamWaitEvent(Stream *stream, Event *event, unsigned) {
    Lock lock(driver_mutex);
    enqueue(stream, nullptr, event->marks);
    return stream->gpu->fault;
}

CUresult cuCtxWaitEvent(Gpu *context, Event *event) {
    Lock lock(driver_mutex);
    require_context_events(__func__);
    note("ordered", __func__);
    if (!executes()) return context->fault;
    for (Stream *stream : context->streams) {
        enqueue(stream, nullptr, event->marks);
    }
    return context->fault;
}

CUresult cuEventSynchronize(Event *event) {
    Lock lock(driver_mutex);
    // The host cannot wait for an event if it has already seen a later one of the same stream.
    Stream *stream = event->ordinal ? event->marks[0].stream : nullptr;
    if (!stream || event->ordinal > stream->seen_events) note("waited", __func__);
    if (stream) stream->seen_events = std::max(stream->seen_events, event->ordinal);
    for (Mark mark : event->marks) {
        run_until(mark);
    }
    return event->gpu->fault;
}

CUresult cuEventElapsedTime_v2(float *milliseconds, Event *start, Event *end) {
    Lock lock(driver_mutex);
    if (!start->time || !end->time)
        return refuse(CUDA_ERROR_INVALID_HANDLE, __func__, "an event has no time");
    *milliseconds = std::chrono::duration<float, std::milli>(*end->time - *start->time).count();
    return CUDA_SUCCESS;
}
}
