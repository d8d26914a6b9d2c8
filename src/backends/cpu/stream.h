// In-order queues, each with a thread of its own while it has work, and the events between them.
#pragma once

#include <mutex>
#include <vector>

#include "graph.h"
#include "waking.h"

namespace rtcore::cpu {

// A point in a stream. `time_ns` and `fault` may be read once it is reached.
struct Marker {
    std::atomic<bool> reached{false};
    uint64_t time_ns = 0;
    FaultPtr fault;
    Signal signal;

    void reach(FaultPtr stream_fault);
    void await();
    void when_reached(rt_notification notify, void* argument);

private:
    std::atomic<bool> watched_{false};
    std::mutex mutex_;
    std::vector<std::pair<rt_notification, void*>> watchers_;
};
using MarkerPtr = std::shared_ptr<Marker>;

struct Event {
    // What its latest record was: a point in a stream, or in a capture.
    struct Record {
        MarkerPtr marker;
        std::shared_ptr<Capture> capture;
        Frontier frontier;
    };
    Record get();
    MarkerPtr marker();
    void set(Record record);

private:
    std::mutex mutex_;
    Record record_;
};

struct Executable {
    Graph graph;
    MarkerPtr last_launch;
};

class Stream : public std::enable_shared_from_this<Stream> {
public:
    static Stream* create(const rt_stream_options& options);
    void destroy();

    void queue(Work work);
    void record(Event& event);
    void wait(Event& event);
    void replay(Executable& executable);

    bool await_idle(uint64_t patience_ns);
    FaultPtr fault();
    void set_fault(FaultPtr fault);

    void begin_capture();
    Graph end_capture();

private:
    struct Reach { MarkerPtr marker; };
    struct Await { MarkerPtr marker; };
    struct Replay { Graph graph; MarkerPtr previous, done; };
    using Step = std::variant<Work, Reach, Await, Replay>;

    void push(Step step);
    void drain();
    void execute(const Step& step);
    void run(const Work& work);
    void join(std::shared_ptr<Capture> capture);

    std::shared_ptr<Stream> self_;  // the handle's reference; the thread has another
    rt_executor executor_{nullptr, 1, nullptr, nullptr};
    bool inline_ = false;

    std::mutex mutex_;
    std::vector<Step> steps_;
    bool has_thread_ = false;
    FaultPtr fault_;
    std::atomic<bool> faulted_{false}, destroyed_{false};
    std::atomic<uint64_t> pushed_{0}, finished_{0};
    Signal step_pushed_, drained_;

    std::shared_ptr<Capture> capture_;
    Frontier frontier_;
};

}  // namespace rtcore::cpu
