// The scheduler. Work is held back until somebody waits or polls for it, its queue fills, or it has
// been there for a whole tick. A queue that is stuck in a kernel or host function keeps one worker.
#include "queue.h"

#include <dlfcn.h>
#include <pthread.h>
#include <signal.h>

#include <chrono>
#include <condition_variable>
#include <cstdio>
#include <set>
#include <thread>

namespace simcuda {
namespace {

constexpr size_t queue_slots = 1024;
constexpr size_t longest_clock = 64;
constexpr size_t most_idle_workers = 4;

struct Scheduler {
    std::vector<Ref<Queue>> busy;  // the queues that hold operations
    std::deque<std::pair<CUhostFn, void*>> destructors;
    std::condition_variable work_ready, work_done, work_queued, destructor_queued, context_unlocked;
    std::set<uint64_t> locked_contexts;
    size_t idle_workers = 0;
    size_t running_on_device = 0;
    bool worker_on_its_way = false;
    bool timer_started = false;
    bool timer_parked = false;
    bool destructor_thread_started = false;
    std::atomic<bool> cancelled{false};
};
Scheduler& scheduler() { return immortal<Scheduler>(); }

// The lock that the caller already holds, in the form that condition variables take.
struct Held : std::unique_lock<std::mutex> {
    Held() : unique_lock(driver_mutex(), std::adopt_lock) {}
    ~Held() { release(); }
};

void sleep_on(std::condition_variable& condition) {
    Held held;
    condition.wait(held);
}

// Signals are for the program's own threads.
void start_thread(const char* name, void (*body)()) {
    sigset_t blocked, previous;
    sigfillset(&blocked);
    for (int synchronous : {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGABRT}) sigdelset(&blocked, synchronous);
    pthread_sigmask(SIG_SETMASK, &blocked, &previous);
    std::thread([name, body] {
        pthread_setname_np(pthread_self(), name);
        std::lock_guard lock(driver_mutex());
        body();
    }).detach();
    pthread_sigmask(SIG_SETMASK, &previous, nullptr);
}

bool want(const Point& point) {
    if (!point.progress || point.progress->wanted >= point.count) return false;
    point.progress->wanted = point.count;
    return true;
}

// Also asks for whatever the queue's next operation waits for.
bool can_run(const Queue& queue, bool& wanted_more) {
    if (queue.running || queue.operations.empty() || process().exiting) return false;
    if (queue.progress->wanted <= queue.progress->completed) return false;
    const Operation& next = queue.operations.front();
    bool ready = !(next.work->is_callback() && *queue.callback_running);
    for (const Point& point : next.waits) {
        if (point.completed()) continue;
        wanted_more |= want(point);
        ready = false;
    }
    if (next.ahead.progress && next.ahead.progress->started < next.ahead.count) {
        wanted_more |= want(next.ahead);
        ready = false;
    }
    return ready;
}

// The queue that got its work last goes first, which is the order that careless code least expects.
Ref<Queue> find_runnable() {
    auto& busy = scheduler().busy;
    for (bool again = true; again;) {
        again = false;
        for (auto queue = busy.rbegin(); queue != busy.rend(); ++queue)
            if (can_run(**queue, again)) return *queue;
    }
    return nullptr;
}

void run_next(Queue& queue) {
    const Operation& operation = queue.operations.front();
    Progress& progress = *queue.progress;
    progress.device_time = std::max(progress.device_time, operation.submitted_at);
    for (const Point& point : operation.waits)
        progress.device_time = std::max(progress.device_time, point.progress->device_time);

    queue.running = true;
    // The device waits for a host function, so that holds up the hardware queue until it returns.
    if (!operation.work->is_callback()) ++progress.started;
    if (process().fault)
        operation.work->abandon(operation);
    else
        operation.work->run(operation);
    queue.running = false;
    progress.started = progress.completed + 1;

    queue.slots_used -= operation.takes_slot;
    queue.operations.pop_front();
    if (++progress.completed >= progress.wake_at) {
        progress.wake_at = UINT64_MAX;
        scheduler().work_done.notify_all();
    }
    if (queue.operations.empty()) {
        auto& busy = scheduler().busy;
        busy.erase(std::find(busy.begin(), busy.end(), queue.shared_from_this()));
    }
}

void work() {
    Scheduler& s = scheduler();
    for (;;) {
        s.worker_on_its_way = false;
        while (Ref<Queue> queue = find_runnable()) {
            bool ignored = false;
            do run_next(*queue);
            while (can_run(*queue, ignored));
        }
        if (s.idle_workers >= most_idle_workers) return;
        ++s.idle_workers;
        sleep_on(s.work_ready);
        --s.idle_workers;
    }
}

void dispatch() {
    Scheduler& s = scheduler();
    if (s.worker_on_its_way || !find_runnable()) return;
    s.worker_on_its_way = true;
    if (s.idle_workers > 0)
        s.work_ready.notify_one();
    else
        start_thread("simcuda-worker", work);
}

// Work that was only held back by the simulator must not call into an interpreter that has gone.
bool python_is_exiting() {
    using Query = int (*)();
    static const auto query = [] {
        void* found = dlsym(RTLD_DEFAULT, "Py_IsFinalizing");
        return reinterpret_cast<Query>(found ? found : dlsym(RTLD_DEFAULT, "_Py_IsFinalizing"));
    }();
    return query && query();
}

void keep_time() {
    Scheduler& s = scheduler();
    for (;;) {
        while (s.busy.empty()) {
            s.timer_parked = true;
            sleep_on(s.work_queued);
        }
        for (auto& queue : s.busy) queue->submitted_by_last_tick = queue->progress->submitted;
        {
            Unlocked unlocked;
            std::this_thread::sleep_for(std::chrono::milliseconds(settings().delay_ms) +
                                        std::chrono::microseconds(50));
            if (python_is_exiting()) continue;
        }
        for (auto& queue : s.busy) want({queue->progress, queue->submitted_by_last_tick});
        dispatch();
    }
}

void run_destructors() {
    Scheduler& s = scheduler();
    this_thread().in_callback = true;
    for (;;) {
        while (s.destructors.empty() || process().exiting) sleep_on(s.destructor_queued);
        const auto [destructor, data] = s.destructors.front();
        s.destructors.pop_front();
        Unlocked unlocked;
        destructor(data);
    }
}

void observe(const Point& point) {
    if (point.observed()) return;
    Progress& progress = *point.progress;
    progress.observed = point.count;
    const auto end = progress.watchers.upper_bound(point.count);
    for (auto watcher = progress.watchers.begin(); watcher != end; ++watcher) *watcher->second = unique_id();
    progress.watchers.erase(progress.watchers.begin(), end);
}

void merge(std::vector<Point>& clock, const Point& point) {
    for (Point& known : clock) {
        if (known.progress != point.progress) continue;
        known.count = std::max(known.count, point.count);
        return;
    }
    clock.push_back(point);
}

}  // namespace

int64_t now_ns() {
    return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

bool Mark::follows(const Point& other) const {
    if (point.progress == other.progress) return point.count >= other.count;
    if (after)
        for (const Point& known : *after)
            if (known.progress == other.progress) return known.count >= other.count;
    return false;
}

void Uses::add(const Point& point) {
    const auto superseded = [&](const Point& use) {
        return use.progress == point.progress || use.observed();
    };
    points_.erase(std::remove_if(points_.begin(), points_.end(), superseded), points_.end());
    points_.push_back(point);
}

bool Uses::precede(const Mark& mark) const {
    const auto over = [&](const Point& use) { return use.observed() || mark.follows(use); };
    return std::all_of(points_.begin(), points_.end(), over);
}

void Queue::order_after(const Mark& mark) {
    if (mark.point.observed() || tail().follows(mark.point)) return;
    std::vector<Point> clock = after ? *after : std::vector<Point>();
    merge(clock, mark.point);
    if (mark.after)
        for (const Point& point : *mark.after) merge(clock, point);
    // To stay bounded among very many streams, give finished work the benefit of the doubt.
    if (clock.size() > longest_clock)
        for (const Point& point : clock)
            if (point.completed()) observe(point);
    const auto needless = [&](const Point& point) { return point.observed() || point.progress == progress; };
    clock.erase(std::remove_if(clock.begin(), clock.end(), needless), clock.end());
    after = std::make_shared<std::vector<Point>>(std::move(clock));
    merge(next_waits, mark.point);
}

void Queue::push(Ref<const Work> work) {
    Scheduler& s = scheduler();
    if (operations.empty()) s.busy.push_back(shared_from_this());
    ++progress->submitted;
    const Point ahead = hardware_tail ? std::exchange(*hardware_tail, tail().point) : Point();
    operations.push_back(
        {std::move(work), this, tail(), std::move(next_waits), ahead, unique_id(), now_ns(), false});
    next_waits.clear();
    if (!std::exchange(s.timer_started, true)) start_thread("simcuda-timer", keep_time);
    if (std::exchange(s.timer_parked, false)) s.work_queued.notify_one();
}

void Queue::take_slot() {
    operations.back().takes_slot = true;
    if (++slots_used <= queue_slots) return;
    const Ref<Queue> keep = shared_from_this();
    wait({progress, progress->completed + operations.size() / 2});
}

Running::Running(const Operation& operation, Where where) : operation_(operation), where_(where) {
    if (where == in_callback) {
        flush(*operation.queue->printed);
        *operation.queue->callback_running = true;
        this_thread().in_callback = true;
    } else {
        ++scheduler().running_on_device;
    }
    dispatch();
    driver_mutex().unlock();
    started_ = now_ns();
}

Running::~Running() {
    const int64_t ended = now_ns();
    driver_mutex().lock();
    int64_t& device_time = operation_.queue->progress->device_time;
    if (where_ == in_callback) {
        *operation_.queue->callback_running = false;
        this_thread().in_callback = false;
        device_time = ended;  // it may have waited for something in real time
    } else {
        device_time += ended - started_;
        if (--scheduler().running_on_device == 0 && process().exiting) scheduler().work_done.notify_all();
    }
}

bool poll(const Point& point) {
    if (want(point)) dispatch();
    return point.completed();
}

void wait(const Point& given) {
    const Point point = given;  // the original may go while the lock is dropped
    while (!poll(point) && !process().fault) {
        point.progress->wake_at = std::min(point.progress->wake_at, point.count);
        sleep_on(scheduler().work_done);
        require(!process().exiting, CUDA_ERROR_DEINITIALIZED);
    }
    if (process().fault) fail(process().fault);
}

bool wait_for_context_lock(uint64_t context_id) {
    Scheduler& s = scheduler();
    if (!s.locked_contexts.count(context_id)) return false;
    while (s.locked_contexts.count(context_id)) sleep_on(s.context_unlocked);
    require(!process().exiting, CUDA_ERROR_DEINITIALIZED);
    return true;
}

ContextLock::ContextLock(uint64_t context_id) : context_id_(context_id) {
    wait_for_context_lock(context_id);
    scheduler().locked_contexts.insert(context_id);
}

ContextLock::~ContextLock() {
    scheduler().locked_contexts.erase(context_id_);
    scheduler().context_unlocked.notify_all();
}

void observe(const Mark& mark) {
    observe(mark.point);
    if (mark.after)
        for (const Point& point : *mark.after) observe(point);
}

void flush(std::string& printed) {
    if (printed.empty()) return;
    fwrite(printed.data(), 1, printed.size(), stdout);
    fflush(stdout);
    printed.clear();
}

void destroy_later(CUhostFn destructor, void* data) {
    Scheduler& s = scheduler();
    s.destructors.emplace_back(destructor, data);
    if (!std::exchange(s.destructor_thread_started, true)) start_thread("simcuda-destroy", run_destructors);
    s.destructor_queued.notify_one();
}

void raise_fault(CUresult status) {
    if (process().fault) return;
    process().fault = status;
    if (process().forked) return;
    scheduler().cancelled = true;
    scheduler().work_done.notify_all();
}

const std::atomic<bool>& kernels_cancelled() { return scheduler().cancelled; }

// Kernels must be out of the interpreter before its static data goes. Host functions are left behind.
void stop_workers() {
    Scheduler& s = scheduler();
    s.cancelled = true;
    Held held;
    s.work_done.wait_for(held, std::chrono::seconds(2), [&] { return s.running_on_device == 0; });
}

}  // namespace simcuda
