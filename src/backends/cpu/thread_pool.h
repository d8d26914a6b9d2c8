// The executor behind ThreadDispatcher: the calling thread, helped by up to `threads - 1` others.
#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "rtcore/backend.h"
#include "threading.h"

namespace rtcore::cpu {

class ThreadPool : public std::enable_shared_from_this<ThreadPool> {
public:
    explicit ThreadPool(uint32_t threads);
    const rt_executor* executor() const { return &executor_; }
    void stop();

private:
    struct Job {
        rt_task task;
        void* argument;
        uint64_t count;
        std::atomic<uint64_t> next{0};
        std::atomic<uint32_t> workers{0};
        void work(uint32_t thread_id);
    };

    void run_parallel(rt_task task, void* argument, uint64_t count);
    void start_workers(uint64_t wanted);
    void worker_loop(uint32_t thread_id);

    rt_executor executor_;
    std::mutex mutex_;
    std::vector<Job*> jobs_;
    std::vector<bool> running_;  // by thread id
    std::atomic<uint64_t> jobs_posted_{0};
    std::atomic<bool> stopped_{false};
    Notifier job_posted_, worker_left_;
};

}  // namespace rtcore::cpu
