// Streams and host functions.
#include "capture.h"
#include "memory.h"

namespace simcuda {
namespace {

constexpr auto stream_detached = CUresult(917);  // which older headers lack

// Forgets the queues of destroyed streams once they are empty.
void sweep(Context& context) {
    auto& queues = context.queues;
    if (queues.size() < context.next_sweep) return;
    const auto finished = [](const Ref<Queue>& queue) {
        if (!queue->closed || !queue->operations.empty()) return false;
        observe(queue->tail());
        return true;
    };
    queues.erase(std::remove_if(queues.begin(), queues.end(), finished), queues.end());
    context.next_sweep = 2 * queues.size() + 64;
}

// The legacy stream is complete only when the blocking streams are.
std::vector<Mark> frontier(const Stream& stream) {
    std::vector<Mark> marks{stream.queue->tail()};
    if (stream.is_legacy)
        for (auto& queue : stream.context->queues)
            if (queue->blocking) marks.push_back(queue->tail());
    return marks;
}

Ref<Stream> stream_to_wait_for(CUstream handle) {
    auto stream = working_stream(handle);
    if (stream->capture) invalidate(*stream->capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    forbid_unsafe_call();
    return stream;
}

void create_in_current(CUstream* handle, unsigned flags, int priority) {
    auto context = current_context();
    require(handle && flags <= CU_STREAM_NON_BLOCKING);
    auto stream = create_stream(context, flags, priority);
    stream->green = this_thread().contexts.back()->green.lock();
    *handle = stream->as<CUstream>();
}

// A callback can tell the host that all before it is complete.
void observe_earlier_work(const Operation& operation) {
    Mark before = operation.mark;
    --before.point.count;
    observe(before);
}

struct Callback : Work {
    CUstreamCallback function;
    CUstream stream;
    void* data;

    bool is_callback() const override { return true; }
    void run(const Operation& operation) const override {
        observe_earlier_work(operation);
        abandon(operation);
    }
    void abandon(const Operation& operation) const override {
        const CUresult status = process().fault;
        Running running(operation, Running::in_callback);
        function(stream, status, data);
    }
};

}  // namespace

void HostWork::run(const Operation& operation) const {
    observe_earlier_work(operation);
    Running running(operation, Running::in_callback);
    function(data);
}

void Work::submit(Stream& stream) const { enqueue(stream, shared_from_this()); }

Ref<Stream> open_stream(const Ref<Context>& context, unsigned flags) {
    auto stream = std::make_shared<Stream>();
    stream->context = context;
    stream->context_id = context->id;
    stream->id = unique_id();
    stream->flags = flags;
    stream->queue = std::make_shared<Queue>();
    stream->queue->blocking = flags != CU_STREAM_NON_BLOCKING;
    stream->queue->callback_running = context->callback_running;
    stream->queue->printed = context->printed;
    if (auto& shared = context->hardware_tails; !shared.empty())
        stream->queue->hardware_tail = shared[context->streams_opened++ % shared.size()];
    sweep(*context);
    context->queues.push_back(stream->queue);
    return stream;
}

Ref<Stream> create_stream(const Ref<Context>& context, unsigned flags, int priority) {
    auto stream = open_stream(context, flags);
    stream->priority = std::clamp(priority, limits::greatest_priority, 0);
    publish(Kind::stream, stream);
    return stream;
}

void close_stream(Stream& stream) {
    stream.queue->closed = true;
    abandon_capture(stream);
    if (stream.handle) retire(stream);
}

Ref<Stream> find_stream(CUstream handle) {
    Thread& thread = this_thread();
    if (!handle) handle = thread.per_thread_call ? CU_STREAM_PER_THREAD : CU_STREAM_LEGACY;
    if (handle != CU_STREAM_LEGACY && handle != CU_STREAM_PER_THREAD) {
        auto stream = find<Stream>(handle);
        require(!stream->green || !stream->green->destroyed, stream_detached);
        return stream;
    }
    auto context = current_context();
    if (context != thread.contexts.back()) not_simulated("a green context's default stream");
    if (handle == CU_STREAM_LEGACY) return context->legacy;
    Ref<Stream>& stream = thread.default_streams[context->id];
    if (!stream) stream = open_stream(context, CU_STREAM_DEFAULT);
    return stream;
}

Ref<Stream> working_stream(CUstream handle) {
    auto stream = find_stream(handle);
    check_captures(*stream);
    return stream;
}

void enqueue(Stream& stream, Ref<const Work> work) {
    Queue& queue = *stream.queue;
    if (stream.is_legacy) {
        for (auto& other : stream.context->queues)
            if (other->blocking) queue.order_after(other->tail());
    } else if (queue.blocking && stream.context->legacy) {
        queue.order_after(stream.context->legacy->queue->tail());
    }
    queue.push(std::move(work));
}

void submit(Stream& stream, Ref<const Work> work) {
    if (stream.capture) return capture_work(stream, std::move(work));
    work->submit(stream);
    stream.queue->take_slot();
}

std::vector<Mark> synchronize(Stream& stream) {
    const std::vector<Mark> marks = frontier(stream);
    for (const Mark& mark : marks) poll(mark.point);
    for (const Mark& mark : marks) wait(mark.point);
    for (const Mark& mark : marks) observe(mark);
    return marks;
}

OFFER(cuStreamCreate, 2000, health, (CUstream* handle, unsigned flags)) {
    create_in_current(handle, flags, 0);
}

OFFER(cuStreamCreateWithPriority, 5050, health, (CUstream* handle, unsigned flags, int priority)) {
    create_in_current(handle, flags, priority);
}

OFFER(cuStreamDestroy, 4000, health, (CUstream handle)) {
    require(handle != CU_STREAM_LEGACY && handle != CU_STREAM_PER_THREAD, CUDA_ERROR_INVALID_HANDLE);
    close_stream(*find<Stream>(handle));
}

OFFER(cuStreamGetPriority, 5050, health, (CUstream handle, int* priority)) {
    out(priority) = find_stream(handle)->priority;
}

OFFER(cuStreamGetFlags, 5050, health, (CUstream handle, unsigned* flags)) {
    out(flags) = find_stream(handle)->flags;
}

OFFER(cuStreamGetId, 12000, health, (CUstream handle, unsigned long long* id)) {
    out(id) = find_stream(handle)->id;
}

OFFER(cuStreamGetDevice, 12080, health, (CUstream handle, CUdevice* device)) {
    out(device) = find_stream(handle)->context->device;
}

OFFER(cuStreamGetCtx, 9020, health, (CUstream handle, CUcontext* context)) {
    auto stream = find_stream(handle);
    out(context) = (stream->green ? stream->green->as_context : stream->context)->as<CUcontext>();
}

OFFER(cuStreamGetCtx, 12050, health, (CUstream handle, CUcontext* context, CUgreenCtx* green)) {
    auto stream = find_stream(handle);
    set_optional(context, stream->context->as<CUcontext>());
    set_optional(green, stream->green ? stream->green->as<CUgreenCtx>() : nullptr);
}

OFFER(cuStreamQuery, 2000, health, (CUstream handle)) {
    const std::vector<Mark> marks = frontier(*stream_to_wait_for(handle));
    bool& not_ready = this_thread().not_ready;
    for (const Mark& mark : marks) not_ready |= !poll(mark.point);
    if (!not_ready)
        for (const Mark& mark : marks) observe(mark);
}

OFFER(cuStreamSynchronize, 2000, health, (CUstream handle)) {
    auto stream = stream_to_wait_for(handle);
    const FlushOnReturn flushing{stream->context->printed};
    settle_frees(synchronize(*stream));
}

OFFER(cuLaunchHostFunc, 10000, health, (CUstream handle, CUhostFn function, void* data)) {
    auto stream = working_stream(handle);
    require(function != nullptr);
    submit(*stream, std::make_shared<HostWork>(function, data));
}

OFFER(cuStreamAddCallback, 5000, health,
      (CUstream handle, CUstreamCallback function, void* data, unsigned flags)) {
    auto stream = working_stream(handle);
    require(function && flags == 0);
    if (stream->capture) invalidate(*stream->capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    auto callback = std::make_shared<Callback>();
    callback->function = function;
    callback->stream = handle;
    callback->data = data;
    submit(*stream, callback);
}

}  // namespace simcuda
