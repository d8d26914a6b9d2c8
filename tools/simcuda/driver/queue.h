// Queued work, the order that is guaranteed between pieces of it, and the threads that run it.
#pragma once

#include <deque>

#include "core.h"

namespace simcuda {

int64_t now_ns();

// How far one queue has got. Each figure is a number of operations.
struct Progress {
    uint64_t submitted = 0;
    uint64_t wanted = 0;  // may run now; the rest is held back
    uint64_t started = 0;  // no longer in the way of others in its hardware queue
    uint64_t completed = 0;
    uint64_t observed = 0;  // known by the host, through the API, to be complete
    uint64_t wake_at = UINT64_MAX;
    int64_t device_time = 0;  // when the completed work would have ended, had it not been held back

    // Each is set to a unique_id() when the host observes that operation.
    std::map<uint64_t, uint64_t*> watchers;
};

// The moment at which a queue has completed `count` operations.
struct Point {
    Ref<Progress> progress;
    uint64_t count = 0;

    bool completed() const { return !progress || progress->completed >= count; }
    bool observed() const { return !progress || progress->observed >= count; }
};

// A point, with the points on other queues that are guaranteed to come before it: a vector clock.
struct Mark {
    Point point;
    Ref<const std::vector<Point>> after;

    bool follows(const Point& other) const;
};

// The last work on each queue to have used something.
class Uses {
public:
    void add(const Point& point);

    // Whether all of it is sure to be over by `mark`, or the host has seen it end.
    bool precede(const Mark& mark) const;

private:
    std::vector<Point> points_;
};

struct Operation;
struct Stream;

// One thing for a stream to do. It never changes, so graphs and queues share it.
struct Work : std::enable_shared_from_this<Work> {
    bool from_plain_call = false;  // a copy or memset with no Async in its name

    virtual ~Work() = default;
    virtual CUgraphNodeType type() const { return CU_GRAPH_NODE_TYPE_EMPTY; }
    virtual std::string describe() const { return "an operation"; }

    // Queues it, directly or as part of a graph launch.
    virtual void submit(Stream& stream) const;

    // Called with the lock held; anything slow goes inside a Running.
    virtual void run(const Operation&) const {}

    // Called in place of run() after a device fault.
    virtual void abandon(const Operation&) const {}

    virtual bool is_callback() const { return false; }
    virtual bool is_programmatic() const { return false; }

    // Whether cuGraphExecUpdate may put `other`, of the same type, in its place.
    virtual bool can_become(const Work&) const { return true; }
};

struct Queue;

struct Operation {
    Ref<const Work> work;
    Queue* queue;
    Mark mark;
    std::vector<Point> waits;
    Point ahead;  // in its hardware queue: has to start first, which orders nothing
    uint64_t id;  // a unique_id(), taken at submission
    int64_t submitted_at;
    bool takes_slot;
};

// Outlives its stream for as long as it has work.
struct Queue : std::enable_shared_from_this<Queue> {
    Ref<Progress> progress = std::make_shared<Progress>();
    Ref<const std::vector<Point>> after;
    std::vector<Point> next_waits;
    std::deque<Operation> operations;
    Ref<std::string> printed;    // shared by a context's queues: printf output that is yet to be flushed
    Ref<bool> callback_running;  // shared by a context's queues: its host functions run one at a time
    Ref<Point> hardware_tail;    // the last operation in a hardware queue that it shares, if it does
    size_t slots_used = 0;
    uint64_t submitted_by_last_tick = 0;
    bool running = false;
    bool blocking = false;  // synchronises with the legacy stream
    bool closed = false;

    Mark tail() const { return {{progress, progress->submitted}, after}; }

    // Puts whatever is pushed from now on behind `mark`.
    void order_after(const Mark& mark);
    void push(Ref<const Work> work);

    // Charges one slot for all that a call has pushed, and blocks if the queue is full. That drops the
    // lock, so it comes last in the call.
    void take_slot();
};

// Drops the lock round slow work, and sees to it that other queues go on meanwhile.
class Running {
public:
    enum Where { on_device, in_callback };
    Running(const Operation& operation, Where where);
    ~Running();

private:
    const Operation& operation_;
    Where where_;
    int64_t started_;
};

// Lets work run up to the point, and says whether it has been reached.
bool poll(const Point& point);

// Drops the lock until the point is reached. Fails if the device faults first.
void wait(const Point& point);

// Holds a context's lock, so that other threads' calls on it block.
class ContextLock {
public:
    explicit ContextLock(uint64_t context_id);
    ~ContextLock();
    ContextLock(const ContextLock&) = delete;

private:
    uint64_t context_id_;
};

// Notes that the API has told the host that the mark is reached.
void observe(const Mark& mark);

// Writes out what finished kernels have printed.
void flush(std::string& printed);

// Runs user objects' destructors, in order, on a thread of their own.
void destroy_later(CUhostFn destructor, void* data);

void raise_fault(CUresult status);
const std::atomic<bool>& kernels_cancelled();
void stop_workers();

}  // namespace simcuda
