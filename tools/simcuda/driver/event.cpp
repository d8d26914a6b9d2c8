// Events.
#include <sched.h>

#include "capture.h"
#include "memory.h"

namespace simcuda {
namespace {

struct Timestamp : Work {
    Ref<Record> record = std::make_shared<Record>();
    void run(const Operation& operation) const override {
        record->time = operation.queue->progress->device_time;
    }
};

// As graph nodes, these two take the event as it is when the graph is launched.
struct EventWork : Work {
    explicit EventWork(Ref<Event> event) : event(std::move(event)) {}
    Ref<Event> event;

    void check_alive() const {
        if (event->destroyed) violation(format("a graph uses destroyed event %p", event->as<void*>()));
    }
};

struct RecordWork : EventWork {
    using EventWork::EventWork;
    CUgraphNodeType type() const override { return CU_GRAPH_NODE_TYPE_EVENT_RECORD; }
    void submit(Stream& stream) const override {
        check_alive();
        auto timestamp = std::make_shared<Timestamp>();
        enqueue(stream, timestamp);
        timestamp->record->mark = stream.queue->tail();
        event->record = timestamp->record;
        event->capture.reset();
    }
};

struct WaitWork : EventWork {
    using EventWork::EventWork;
    CUgraphNodeType type() const override { return CU_GRAPH_NODE_TYPE_WAIT_EVENT; }
    void submit(Stream& stream) const override {
        check_alive();
        if (event->record) stream.queue->order_after(event->record->mark);
        Work::submit(stream);
    }
};

void record(CUevent event_handle, CUstream stream_handle, unsigned flags) {
    auto event = find<Event>(event_handle);
    auto stream = working_stream(stream_handle);
    require(event->context_id == stream->context_id, CUDA_ERROR_INVALID_HANDLE);
    require(flags <= CU_EVENT_RECORD_EXTERNAL);
    require(flags == CU_EVENT_RECORD_DEFAULT || stream->capture, CUDA_ERROR_ILLEGAL_STATE);
    if (!stream->capture || flags == CU_EVENT_RECORD_EXTERNAL)
        return submit(*stream, std::make_shared<RecordWork>(event));
    event->record.reset();
    event->capture = stream->capture;
    event->capture_tail = stream->capture_tail;
}

// Null for an event that was never recorded.
Ref<Record> record_of(const Event& event) {
    if (event.capture) invalidate(*event.capture, CUDA_ERROR_CAPTURED_EVENT);
    return event.record;
}

void spin_until(const Point& point) {
    while (!poll(point) && !process().fault) {
        require(!process().exiting, CUDA_ERROR_DEINITIALIZED);
        Unlocked unlocked;
        sched_yield();
    }
}

}  // namespace

OFFER(cuEventCreate, 2000, health, (CUevent* handle, unsigned flags)) {
    auto context = current_context();
    require(handle && flags <= (CU_EVENT_BLOCKING_SYNC | CU_EVENT_DISABLE_TIMING | CU_EVENT_INTERPROCESS));
    require(!(flags & CU_EVENT_INTERPROCESS) || flags & CU_EVENT_DISABLE_TIMING);
    auto event = create<Event>();
    event->context_id = context->id;
    event->flags = flags;
    event->printed = context->printed;
    *handle = event->as<CUevent>();
}

OFFER(cuEventDestroy, 4000, health, (CUevent handle)) {
    auto event = find<Event>(handle);
    event->destroyed = true;
    retire(*event);
}

OFFER(cuEventRecord, 2000, health, (CUevent event, CUstream stream)) { record(event, stream, 0); }

OFFER(cuEventRecordWithFlags, 11010, health, (CUevent event, CUstream stream, unsigned flags)) {
    record(event, stream, flags);
}

OFFER(cuGreenCtxRecordEvent, 12040, health, (CUgreenCtx green_handle, CUevent handle)) {
    auto green = find<GreenContext>(green_handle, CUDA_ERROR_INVALID_CONTEXT);
    auto event = find<Event>(handle);
    auto primary = device_at(green->as_context->device).primary;
    require(event->context_id == primary->id, CUDA_ERROR_INVALID_HANDLE);
    auto join = open_stream(primary, CU_STREAM_NON_BLOCKING);
    close_stream(*join);
    for (auto& object : objects_of(Kind::stream)) {
        auto& stream = static_cast<Stream&>(*object);
        if (stream.green != green) continue;
        if (stream.capture) invalidate(*stream.capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
        join->queue->order_after(stream.queue->tail());
    }
    submit(*join, std::make_shared<RecordWork>(event));
}

OFFER(cuEventQuery, 2000, health, (CUevent handle)) {
    auto record = record_of(*find<Event>(handle));
    forbid_unsafe_call();
    if (!record) return;
    if (poll(record->mark.point))
        observe(record->mark);
    else
        this_thread().not_ready = true;
}

OFFER(cuEventSynchronize, 2000, health, (CUevent handle)) {
    auto event = find<Event>(handle);
    auto record = record_of(*event);
    forbid_unsafe_call();
    const FlushOnReturn flushing{event->printed};
    if (!record) return;
    if (!(event->flags & CU_EVENT_BLOCKING_SYNC)) spin_until(record->mark.point);
    wait(record->mark.point);
    observe(record->mark);
    settle_frees({record->mark});
}

OFFER(cuEventElapsedTime, 12080, health, (float* milliseconds, CUevent start_handle, CUevent end_handle)) {
    require(milliseconds != nullptr);
    auto start_event = find<Event>(start_handle), end_event = find<Event>(end_handle);
    auto start = record_of(*start_event), end = record_of(*end_event);
    require(start && end && start_event->context_id == end_event->context_id, CUDA_ERROR_INVALID_HANDLE);
    require(!((start_event->flags | end_event->flags) & CU_EVENT_DISABLE_TIMING), CUDA_ERROR_INVALID_HANDLE);
    const bool started = poll(start->mark.point), ended = poll(end->mark.point);
    this_thread().not_ready = !started || !ended;
    if (this_thread().not_ready) return;
    observe(start->mark);
    observe(end->mark);
    *milliseconds = float(double(end->time - start->time) / 1e6);
}

OFFER(cuStreamWaitEvent, 3020, health, (CUstream stream_handle, CUevent event_handle, unsigned flags)) {
    auto stream = working_stream(stream_handle);
    auto event = find<Event>(event_handle);
    require(flags <= CU_EVENT_WAIT_EXTERNAL);
    if (flags == CU_EVENT_WAIT_EXTERNAL) {
        require(stream->capture != nullptr, CUDA_ERROR_ILLEGAL_STATE);
    } else if (event->capture) {
        return join_capture(stream, *event);
    } else if (stream->capture) {
        if (event->record) invalidate(*stream->capture, CUDA_ERROR_STREAM_CAPTURE_ISOLATION);
        return;
    }
    submit(*stream, std::make_shared<WaitWork>(event));
}

}  // namespace simcuda
