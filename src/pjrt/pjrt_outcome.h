// The end of one piece of a plugin's work, handed from the plugin's thread to any number of waiters.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <vector>

namespace pjrt {

class Outcome {
public:
    using Wake = void (*)(void* ticket, int status);

    bool done() const { return done_.load(std::memory_order_acquire); }

    // Null unless it is done and has failed.
    void* error() const { return done() ? error_ : nullptr; }

    void finish(void* error, Wake wake) {
        {
            std::lock_guard<std::mutex> lock(mutex_);
            error_ = error;
            done_.store(true, std::memory_order_release);
        }
        finished_.notify_all();
        for (void* ticket : tickets_) wake(ticket, 0);
    }

    bool sleep(uint64_t nanoseconds) {
        std::unique_lock<std::mutex> lock(mutex_);
        return finished_.wait_for(lock, std::chrono::nanoseconds(nanoseconds), [this] { return done(); });
    }

    // False if it is done already, and so will not wake the ticket.
    bool subscribe(void* ticket) {
        std::lock_guard<std::mutex> lock(mutex_);
        if (done()) return false;
        tickets_.push_back(ticket);
        return true;
    }

    // Keeps this object alive until `finish` has returned.
    void* loan = nullptr;

private:
    std::atomic<bool> done_{false};
    void* error_ = nullptr;
    std::mutex mutex_;
    std::condition_variable finished_;
    std::vector<void*> tickets_;
};

}  // namespace pjrt
