#include "thread_pool.h"

#include <algorithm>

namespace rtcore::cpu {

ThreadPool::ThreadPool(uint32_t threads) : running_(threads, false) {
    executor_ = {this, threads, nullptr, [](void* self, rt_task task, void* argument, uint64_t count) {
                     static_cast<ThreadPool*>(self)->run_parallel(task, argument, count);
                 }};
}

void ThreadPool::stop() {
    stopped_ = true;
    job_posted_.notify();
}

void ThreadPool::Job::work(uint32_t thread_id) {
    for (uint64_t index; (index = next.fetch_add(1)) < count;) task(argument, index, thread_id);
}

void ThreadPool::run_parallel(rt_task task, void* argument, uint64_t count) {
    Job job{task, argument, count};
    if (count == 1 || executor_.threads == 1) return job.work(0);
    {
        std::lock_guard lock(mutex_);
        jobs_.push_back(&job);
        ++jobs_posted_;
        start_workers(count - 1);
    }
    job_posted_.notify();
    job.work(0);
    {
        std::lock_guard lock(mutex_);
        jobs_.erase(std::find(jobs_.begin(), jobs_.end(), &job));
    }
    worker_left_.spin_then_sleep_until([&] { return job.workers == 0; }, FOREVER_NS);
}

void ThreadPool::start_workers(uint64_t wanted) {
    for (uint32_t id = 1; id < executor_.threads && id <= wanted; ++id) {
        if (running_[id]) continue;
        try {
            start_thread("rtcore-pool", [pool = shared_from_this(), id] { pool->worker_loop(id); });
        } catch (const std::exception&) {
            return;  // the caller does the work that nobody else takes
        }
        running_[id] = true;
    }
}

void ThreadPool::worker_loop(uint32_t thread_id) {
    std::unique_lock lock(mutex_);
    for (;;) {
        auto open = std::find_if(jobs_.begin(), jobs_.end(), [](Job* job) { return job->next < job->count; });
        if (open != jobs_.end()) {
            Job* job = *open;
            ++job->workers;
            lock.unlock();
            job->work(thread_id);
            --job->workers;
            worker_left_.notify();
            lock.lock();
            continue;
        }
        const uint64_t seen = jobs_posted_;
        lock.unlock();
        job_posted_.spin_then_sleep_until([&] { return jobs_posted_ != seen || stopped_; }, IDLE_EXIT_NS);
        lock.lock();
        if (jobs_posted_ == seen) break;
    }
    running_[thread_id] = false;
}

}  // namespace rtcore::cpu
