// In-order queues, each with a thread of its own while it has work, and the events between them.
#pragma once

#include <map>
#include <mutex>
#include <vector>

#include "graph.h"
#include "threading.h"

namespace rtcore::cpu {

using StepCount = std::atomic<uint64_t>;

// A point in a stream. `time_ns` and `fault` may be read once it is reached.
// It has no flag of its own, so that an event and its stream never disagree about what is done.
struct Marker {
    Marker(std::shared_ptr<const StepCount> finished, uint64_t position)
        : finished_(std::move(finished)), position_(position) {}

    uint64_t time_ns = 0;
    FaultPtr fault;
    Notifier notifier;

    bool reached() const { return *finished_ >= position_; }
    uint64_t position() const { return position_; }
    void stamp(FaultPtr stream_fault);  // before its step is counted
    void wake();                        // after
    void wait();
    void add_callback(rt_notification notify, void* argument);

private:
    const std::shared_ptr<const StepCount> finished_;
    const uint64_t position_;
    std::atomic<bool> has_callbacks_{false};
    std::mutex mutex_;
    std::vector<std::pair<rt_notification, void*>> callbacks_;
};
using MarkerPtr = std::shared_ptr<Marker>;

struct Event {
    explicit Event(bool timed) : timed(timed) {}
    const bool timed;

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

using WorkPtr = std::shared_ptr<const Work>;
using Changes = std::map<size_t, WorkPtr>;  // by node index

// What an executable's launches run. Only they touch it, and they run one after another.
struct Schedule {
    explicit Schedule(Graph graph) : graph(std::move(graph)) {}
    const Graph graph;
    std::vector<WorkPtr> replaced;  // by node index; empty until the first change

    void apply(const Changes& changes);
    const Work& work(const Node& node) const {
        return !replaced.empty() && replaced[node.index] ? *replaced[node.index] : node.work;
    }
};

struct Executable {
    std::shared_ptr<Schedule> schedule;
    // The next launch takes these along, so that the launches before it do not see them.
    std::shared_ptr<Changes> changes;
    MarkerPtr last_launch;
};

class Stream : public std::enable_shared_from_this<Stream> {
public:
    static Stream* create(const rt_stream_options& options);
    void destroy();

    Node* queue(Work&& work);  // null outside a capture
    void record(Event& event);
    void wait(Event& event);
    void replay(Executable& executable, bool checked);

    bool wait_idle(uint64_t timeout_ns);
    FaultPtr fault();
    void set_fault(FaultPtr fault);

    bool is_capturing() const { return capture_ != nullptr; }
    void begin_capture();
    Graph end_capture();

private:
    struct RecordStep { MarkerPtr marker; };
    struct WaitStep { MarkerPtr marker; };
    struct ReplayStep {
        std::shared_ptr<Schedule> schedule;
        std::shared_ptr<const Changes> changes;
        MarkerPtr previous, done;
        bool checked;
    };
    using Step = std::variant<Work, RecordStep, WaitStep, ReplayStep>;

    MarkerPtr mark(bool timed);
    void push(Step step);
    void drain();
    template <class AnyStep>
    void complete_inline(const AnyStep& step);
    template <class AnyStep>
    void complete(const AnyStep& step);
    Marker* execute(const Work& work);
    Marker* execute(const Step& step);
    void run(const Work& work, bool checked);
    void join(std::shared_ptr<Capture> capture);

    std::shared_ptr<Stream> self_;  // the handle's reference; the thread has another
    rt_executor executor_{nullptr, 1, nullptr, nullptr};
    bool inline_ = false;

    std::mutex mutex_;
    std::vector<Step> steps_;
    bool has_thread_ = false;
    FaultPtr fault_;
    std::atomic<bool> faulted_{false}, destroyed_{false};
    StepCount pushed_{0};
    const std::shared_ptr<StepCount> finished_ = std::make_shared<StepCount>(0);
    Notifier step_pushed_, drained_;
    MarkerPtr last_queued_record_;

    std::shared_ptr<Capture> capture_;
    Frontier frontier_;
};

}  // namespace rtcore::cpu
