// Detached threads, and waits on a condition that are cheap to notify while nobody sleeps.
#pragma once

#include <linux/futex.h>
#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <climits>
#include <cstdint>
#include <thread>

#include "yielding.h"

namespace rtcore::cpu {

constexpr uint64_t FOREVER_NS = UINT64_MAX / 2;
// Waking a sleeping thread takes tens of microseconds, so a thread that expects work spins for that long.
constexpr uint64_t SPIN_NS = 100'000;
// A thread that has had no work for this long ends, and is started again on demand.
constexpr uint64_t IDLE_EXIT_NS = 5'000'000'000;

class Notifier {
public:
    // Call after making a waiter's condition true.
    void notify() {
        if (!(epoch_.fetch_add(2) & SLEEPERS)) return;
        // Until they have had a core and gone back to sleep, later calls need no system call.
        epoch_.fetch_and(~SLEEPERS);
        syscall(SYS_futex, &epoch_, FUTEX_WAKE_PRIVATE, INT_MAX, nullptr, nullptr, 0);
    }

    template <class Condition>
    bool sleep_until(Condition ready, uint64_t timeout_ns) {
        if (ready()) return true;
        if (timeout_ns == 0) return false;
        const uint64_t deadline = now_ns() + timeout_ns;
        bool done;
        for (;;) {
            const uint32_t seen = epoch_.fetch_or(SLEEPERS) | SLEEPERS;
            const uint64_t now = now_ns();
            if ((done = ready()) || now >= deadline) break;
            const timespec left{time_t((deadline - now) / 1'000'000'000), long((deadline - now) % 1'000'000'000)};
            syscall(SYS_futex, &epoch_, FUTEX_WAIT_PRIVATE, seen, &left, nullptr, 0);
        }
        return done;
    }

    template <class Condition>
    bool spin_then_sleep_until(Condition ready, uint64_t timeout_ns) {
        if (ready()) return true;
        for (uint64_t now = now_ns(), stop = now + SPIN_NS; now < stop; now = now_ns()) {
            for (int spin = 0; spin < 256; ++spin)
                if (ready()) return true;
            if (!try_yield(now)) break;  // the thread that we wait for may need this core
        }
        return sleep_until(ready, timeout_ns);
    }

private:
    static constexpr uint32_t SLEEPERS = 1;  // the epoch's lowest bit
    std::atomic<uint32_t> epoch_{0};
};

// Never joined, so that exit does not wait for queued work.
template <class Body>
void start_thread(const char* name, Body body) {
    std::thread([name, body] {
        pthread_setname_np(pthread_self(), name);
        body();
    }).detach();
}

}  // namespace rtcore::cpu
