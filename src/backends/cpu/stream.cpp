#include "stream.h"

#include <system_error>

namespace rtcore::cpu {
namespace {

// The system gives one reason, "try again", for too many threads and for no room for a stack.
std::system_error no_thread(const std::system_error& cause) {
    pthread_attr_t defaults;
    size_t nbytes = 0;
    pthread_attr_init(&defaults);
    pthread_attr_getstacksize(&defaults, &nbytes);
    pthread_attr_destroy(&defaults);
    return {cause.code(), "the stream's thread cannot be started, with its stack of " + std::to_string(nbytes) + " bytes"};
}

}  // namespace

void Marker::stamp(FaultPtr stream_fault) {
    time_ns = now_ns();
    fault = std::move(stream_fault);
}

void Marker::wake() {
    notifier.notify();
    if (!has_callbacks_) return;
    std::lock_guard lock(mutex_);
    for (const auto& [notify, argument] : callbacks_) notify(argument, fault ? fault->status : RT_OK);
    callbacks_.clear();
}

void Marker::add_callback(rt_notification notify, void* argument) {
    std::lock_guard lock(mutex_);
    has_callbacks_ = true;  // before `reached` is read, so that one side sees the other
    if (reached()) notify(argument, fault ? fault->status : RT_OK);
    else callbacks_.emplace_back(notify, argument);
}

void Marker::wait() {
    notifier.spin_then_sleep_until([this] { return reached(); }, FOREVER_NS);
}

Event::Record Event::get() {
    std::lock_guard lock(mutex_);
    return record_;
}

MarkerPtr Event::marker() {
    std::lock_guard lock(mutex_);
    return record_.marker;
}

void Event::set(Record record) {
    std::lock_guard lock(mutex_);
    record_ = std::move(record);
}

void Schedule::apply(const Changes& changes) {
    replaced.resize(graph->size());
    for (const auto& [index, work] : changes) replaced[index] = work;
}

Stream* Stream::create(const rt_stream_options& options) {
    auto stream = std::make_shared<Stream>();
    stream->self_ = stream;
    stream->inline_ = options.run_inline;
    if (options.executor) stream->executor_ = *options.executor;
    return stream.get();
}

void Stream::destroy() {
    const auto last_reference = std::move(self_);
    destroyed_ = true;
    step_pushed_.notify();
}

template <class AnyStep>
void Stream::complete_inline(const AnyStep& step) {
    ++pushed_;
    try {
        complete(step);
    } catch (...) {
        ++*finished_;  // or no later marker would be reached
        drained_.notify();
        throw;
    }
    drained_.notify();
}

template <class AnyStep>
void Stream::complete(const AnyStep& step) {
    Marker* const marker = execute(step);
    ++*finished_;
    if (marker) marker->wake();
}

Node* Stream::queue(Work&& work) {
    if (capture_) return capture_->add(std::move(work), frontier_);
    if (inline_) complete_inline(work);  // which saves moving it into a Step
    else push(std::move(work));
    return nullptr;
}

void Stream::record(Event& event) {
    if (capture_) return event.set({nullptr, capture_, frontier_});
    event.set({mark(event.timed), nullptr, {}});
}

MarkerPtr Stream::mark(bool timed) {
    // An idle stream is there already, and its thread need not wake.
    if (*finished_ == pushed_) {
        auto marker = std::make_shared<Marker>(finished_, pushed_);
        marker->stamp(fault());
        return marker;
    }
    // A fence right behind a user's event is the same point, and must not keep the stream busy after it.
    if (!timed && last_queued_record_ && last_queued_record_->position() == pushed_) return last_queued_record_;
    auto marker = std::make_shared<Marker>(finished_, pushed_ + 1);
    push(RecordStep{marker});
    return last_queued_record_ = marker;
}

void Stream::wait(Event& event) {
    Event::Record record = event.get();
    if (record.capture) {
        if (!capture_) join(record.capture);
        capture_->merge(record.frontier, frontier_);
    } else if (record.marker) {
        push(WaitStep{std::move(record.marker)});
    }
}

void Stream::replay(Executable& executable, bool checked) {
    auto done = std::make_shared<Marker>(finished_, pushed_ + 1);
    push(ReplayStep{executable.schedule, executable.changes, executable.last_launch, done, checked});
    executable.changes = nullptr;
    executable.last_launch = std::move(done);
}

bool Stream::wait_idle(uint64_t timeout_ns) {
    const uint64_t wanted = pushed_;
    return drained_.sleep_until([&] { return *finished_ >= wanted; }, timeout_ns);
}

FaultPtr Stream::fault() {
    if (!faulted_) return nullptr;
    std::lock_guard lock(mutex_);
    return fault_;
}

void Stream::set_fault(FaultPtr fault) {
    std::lock_guard lock(mutex_);
    fault_ = std::move(fault);
    faulted_ = fault_ != nullptr;
}

void Stream::begin_capture() { join(std::make_shared<Capture>()); }

void Stream::join(std::shared_ptr<Capture> capture) {
    capture->add_stream(this);
    capture_ = std::move(capture);
    frontier_.clear();
}

Graph Stream::end_capture() {
    const auto capture = capture_;
    for (Stream* stream : capture->streams()) stream->capture_ = nullptr;
    return capture->finish(frontier_);
}

void Stream::push(Step step) {
    if (inline_) return complete_inline(step);
    {
        std::lock_guard lock(mutex_);
        try {
            if (!has_thread_) start_thread("rtcore-stream", [stream = shared_from_this()] { stream->drain(); });
        } catch (const std::system_error& error) {
            throw no_thread(error);
        }
        has_thread_ = true;
        steps_.push_back(std::move(step));
    }
    // Counted outside the lock, so that the spinning thread does not run into it.
    ++pushed_;
    step_pushed_.notify();
}

void Stream::drain() {
    std::vector<Step> batch;
    for (;;) {
        const bool woken =
            step_pushed_.spin_then_sleep_until([this] { return pushed_ > *finished_ || destroyed_; }, IDLE_EXIT_NS);
        {
            std::lock_guard lock(mutex_);
            batch.swap(steps_);
            if (batch.empty() && (!woken || destroyed_)) {
                has_thread_ = false;
                return;
            }
        }
        for (const Step& step : batch) complete(step);
        drained_.notify();
        batch.clear();
    }
}

void Stream::run(const Work& work, bool checked) {
    if (faulted_) return;
    if (FaultPtr fault = perform(work, executor_, checked)) set_fault(std::move(fault));
}

Marker* Stream::execute(const Work& work) {
    const auto* launch = std::get_if<Launch>(&work);
    run(work, launch && launch->checked);
    return nullptr;
}

// Returns the marker that the step ends at, if it has one.
Marker* Stream::execute(const Step& step) {
    if (const auto* work = std::get_if<Work>(&step)) {
        execute(*work);
    } else if (const auto* record = std::get_if<RecordStep>(&step)) {
        record->marker->stamp(fault());
        return record->marker.get();
    } else if (const auto* wait = std::get_if<WaitStep>(&step)) {
        wait->marker->wait();
        // What follows would read results that were never written.
        if (wait->marker->fault && !faulted_) set_fault(wait->marker->fault);
    } else {
        const auto& replay = std::get<ReplayStep>(step);
        if (replay.previous) replay.previous->wait();
        if (replay.changes) replay.schedule->apply(*replay.changes);
        for (const Node& node : *replay.schedule->graph) run(replay.schedule->work(node), replay.checked);
        return replay.done.get();
    }
    return nullptr;
}

}  // namespace rtcore::cpu
