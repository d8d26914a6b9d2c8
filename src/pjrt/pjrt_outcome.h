// The end of a plugin's work, handed from its threads to any number of waiters. The work may have several
// parts, one for each replica. It is done when all have succeeded or one has failed, since the others may
// then wait for that one for ever.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <vector>

#include "pjrt_abi.h"

namespace pjrt {

class Outcome {
public:
    using Wake = void (*)(void* token, int status);

    Outcome(const Api* api, size_t parts) : api(api), running_(parts), reporting_(parts) {}

    bool done() const { return done_.load(std::memory_order_acquire); }
    bool all_ended() const { return running_ == 0; }

    // Null unless it is done and has failed.
    void* error() const { return done() ? error_ : nullptr; }

    // True if that decides the outcome, which then owns the error.
    bool end_part(void* error, Wake wake) {
        {
            std::lock_guard<std::mutex> lock(mutex_);
            if ((--running_ != 0 && !error) || done()) return false;
            error_ = error;
            done_.store(true, std::memory_order_release);
        }
        finished_.notify_all();
        for (void* token : tokens_) wake(token, 0);
        return true;
    }

    // A part's last use of this object, unless it is the last part, which gets the token to release.
    void* leave() { return --reporting_ == 0 ? token : nullptr; }

    bool sleep(uint64_t nanoseconds) {
        std::unique_lock<std::mutex> lock(mutex_);
        return finished_.wait_for(lock, std::chrono::nanoseconds(nanoseconds), [this] { return done(); });
    }

    // False if it is done already, and so will not use the token.
    bool subscribe(void* token) {
        std::lock_guard<std::mutex> lock(mutex_);
        if (done()) return false;
        tokens_.push_back(token);
        return true;
    }

    const Api* const api;
    // Keeps this object alive.
    void* token = nullptr;

private:
    std::atomic<size_t> running_, reporting_;
    std::atomic<bool> done_{false};
    void* error_ = nullptr;
    std::mutex mutex_;
    std::condition_variable finished_;
    std::vector<void*> tokens_;
};

}  // namespace pjrt
