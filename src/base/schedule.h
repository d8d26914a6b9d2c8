// What a thread does between two queries of unfinished work.
#pragma once

#include "rtcore/backend.h"
#include "yielding.h"

namespace rtcore {

// How long to sleep before the next query. Zero: query now, after this has yielded if it should.
inline uint64_t idle(int schedule, bool backend_wakes, uint64_t now, uint64_t waited) {
    constexpr uint64_t SPIN_NS = 5'000, SHORTEST_SLEEP_NS = 20'000, LONGEST_SLEEP_NS = 1'000'000;
    // A sleep overshoots by 50 µs or more. But a backend that can wake us is one whose work needs this core.
    const uint64_t awake_ns = backend_wakes ? 50'000 : 25'000'000;
    if (schedule == RT_SCHEDULE_SPIN) return 0;
    if (schedule == RT_SCHEDULE_YIELD) return sched_yield(), 0;
    if (schedule != RT_SCHEDULE_BLOCKING && waited < awake_ns) {
        if ((waited < SPIN_NS && !backend_wakes) || try_yield(now)) return 0;
    }
    return std::clamp(waited / 64, SHORTEST_SLEEP_NS, LONGEST_SLEEP_NS);
}

}  // namespace rtcore
