// A thread that queries events for awaiting tasks, where a backend has no way to announce them.
#pragma once

#include <pthread.h>

#include <condition_variable>
#include <map>
#include <mutex>
#include <thread>
#include <vector>

#include "schedule.h"

namespace rtcore {

class Poller {
public:
    struct Watch {
        void* event;
        uint64_t sequence, order;  // as for `event_notify`, where it is the lane; never zero here
        int schedule;
        rt_notification notify;
        void* argument;
    };

    Poller(const rt_backend* table, void* device) : table_(table), device_(device) {
        std::thread([this] { run(); }).detach();
    }

    void add(const Watch& watch) {
        {
            std::lock_guard lock(mutex_);
            added_.push_back(watch);
            changed_ = true;
        }
        wake_.notify_all();
    }

    // At exit the thread must leave the driver. One that is stuck in it is left behind.
    void stop(double seconds) {
        std::unique_lock lock(mutex_);
        stopping_ = changed_ = true;
        wake_.notify_all();
        wake_.wait_for(lock, std::chrono::duration<double>(seconds), [this] { return stopped_; });
    }

private:
    void run() {
        pthread_setname_np(pthread_self(), "rtcore-poller");
        table_->device_adopt_thread(device_);
        while (!changed_ || take_added()) {
            if (query_all()) active_at_ = now_ns();
            if (sequences_.empty()) {
                std::unique_lock lock(mutex_);
                wake_.wait(lock, [this] { return changed_.load(); });
            } else if (const uint64_t now = now_ns(), pause = idle(schedule_, false, now, now - active_at_); pause) {
                std::unique_lock lock(mutex_);
                wake_.wait_for(lock, std::chrono::nanoseconds(pause), [this] { return changed_.load(); });
            }
        }
    }

    // False once it is told to stop.
    bool take_added() {
        std::lock_guard lock(mutex_);
        for (const Watch& watch : added_) {
            // The thread sleeps between queries only if every waiter asks for that.
            if (sequences_.empty() || watch.schedule != RT_SCHEDULE_BLOCKING) schedule_ = watch.schedule;
            sequences_[watch.sequence].emplace(watch.order, watch);
        }
        added_.clear();
        changed_ = false;
        active_at_ = now_ns();
        stopped_ = stopping_;
        if (stopped_) wake_.notify_all();
        return !stopped_;
    }

    // Only the first event of a sequence can be the next to be reached. Returns whether any was.
    bool query_all() {
        bool any = false;
        for (auto sequence = sequences_.begin(); sequence != sequences_.end();) {
            auto& watches = sequence->second;
            while (!watches.empty()) {
                const Watch& watch = watches.begin()->second;
                const rt_status status = table_->event_query(device_, watch.event, 0);
                if (status == RT_NOT_READY) break;
                watch.notify(watch.argument, status);
                watches.erase(watches.begin());
                any = true;
            }
            sequence = watches.empty() ? sequences_.erase(sequence) : std::next(sequence);
        }
        return any;
    }

    const rt_backend* const table_;
    void* const device_;

    std::mutex mutex_;
    std::condition_variable wake_;
    std::vector<Watch> added_;
    std::atomic<bool> changed_{false};
    bool stopping_ = false, stopped_ = false;

    // The thread's own.
    std::map<uint64_t, std::multimap<uint64_t, Watch>> sequences_;
    uint64_t active_at_ = 0;
    int schedule_ = RT_SCHEDULE_AUTO;
};

}  // namespace rtcore
