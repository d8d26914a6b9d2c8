// Offering the core to other threads, for as long as that is cheap. This header is not installed.
#pragma once

#include <sched.h>
#include <sys/resource.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <utility>

namespace rtcore {

inline uint64_t now_ns() {
    return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

// Whether another thread has taken this one's core since the last call. A yield is also slow when a
// hypervisor pauses the whole core, and sleeping does not help with that.
inline bool was_preempted() {
    static thread_local long seen = 0;
    rusage usage;
    return getrusage(RUSAGE_THREAD, &usage) != 0 || std::exchange(seen, usage.ru_nivcsw) != usage.ru_nivcsw;
}

// Beside a busy thread, a yield gives away a whole time slice, whereas a sleeper is woken promptly. So after
// a slow yield this returns false for a while, which is longer each time, and the caller should sleep.
inline bool try_yield(uint64_t now) {
    constexpr uint64_t SLOW_NS = 500'000, SHORTEST_BACKOFF_NS = 16'000'000, LONGEST_BACKOFF_NS = 1'024'000'000;
    constexpr auto relaxed = std::memory_order_relaxed;
    static std::atomic<uint64_t> resume_at{0}, backoff{0};
    const uint64_t resumed = resume_at.load(relaxed);
    if (now < resumed) return false;
    sched_yield();
    const uint64_t after = now_ns();
    if (after - now > SLOW_NS && was_preempted()) {
        const bool again = now - resumed < SHORTEST_BACKOFF_NS;
        const uint64_t pause = again ? std::min(8 * backoff.load(relaxed), LONGEST_BACKOFF_NS) : SHORTEST_BACKOFF_NS;
        backoff.store(pause, relaxed);
        resume_at.store(after + pause, relaxed);
    }
    return true;
}

}  // namespace rtcore
