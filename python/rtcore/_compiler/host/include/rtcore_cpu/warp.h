// Shuffles, votes, matches and reductions among the lanes of a warp.
#pragma once

namespace rtcore_cpu {

RTCORE_INLINE u32 thread_rank() { return threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z); }
RTCORE_INLINE u32 lane_id() { return thread_rank() % 32; }

RTCORE_INLINE u64 warp_operation(u32 mask, Combine combine, u64 value = 0, u32 operand = 0) {
    return suspend([=](Block& block) { return block.arrive_in_warp(mask, combine, value, operand); }).result;
}

RTCORE_INLINE u32 active_mask(u32 call_site) {
    return suspend([=](Block& block) { return block.converge(call_site); }).result;
}

// Reading from a lane that takes no part is undefined on a GPU. Here it gives zero.
RTCORE_INTERNAL inline void combine_shuffle(Fiber* lanes, u32 group) {
    for (u32 rest = group; rest;) {
        Fiber& lane = lanes[take_lane(rest)];
        lane.result = group >> lane.operand & 1 ? lanes[lane.operand].value : 0;
    }
}

RTCORE_INLINE void broadcast(Fiber* lanes, u32 group, u64 result) {
    while (group) lanes[take_lane(group)].result = result;
}

// The low half of the result has the lanes that voted yes, and the high half those that voted no.
RTCORE_INTERNAL inline void combine_votes(Fiber* lanes, u32 group) {
    u32 yes = 0;
    for (u32 rest = group; rest;) {
        u32 lane = take_lane(rest);
        yes |= u32(lanes[lane].value) << lane;
    }
    broadcast(lanes, group, u64(group & ~yes) << 32 | yes);
}

// The low half of the result has the lanes with the same value, and the high half the others.
RTCORE_INTERNAL inline void combine_matches(Fiber* lanes, u32 group) {
    for (u32 rest = group; rest;) {
        Fiber& lane = lanes[take_lane(rest)];
        u32 same = 0;
        for (u32 others = group; others;) {
            u32 other = take_lane(others);
            same |= u32(lanes[other].value == lane.value) << other;
        }
        lane.result = u64(group & ~same) << 32 | same;
    }
}

enum class Reduction { add, min, max, bit_and, bit_or, bit_xor };

template <Reduction reduction, class Value>
RTCORE_INTERNAL void combine_reduction(Fiber* lanes, u32 group) {
    u32 rest = group;
    Value total = lanes[take_lane(rest)].value;
    while (rest) {
        Value value = lanes[take_lane(rest)].value;
        switch (reduction) {
            case Reduction::add: total = u32(total) + u32(value); break;
            case Reduction::min: total = value < total ? value : total; break;
            case Reduction::max: total = value > total ? value : total; break;
            case Reduction::bit_and: total &= value; break;
            case Reduction::bit_or: total |= value; break;
            case Reduction::bit_xor: total ^= value; break;
        }
    }
    broadcast(lanes, group, total);
}

template <class Value>
RTCORE_INLINE u64 to_word(Value value) {
    u64 word = 0;
    __builtin_memcpy(&word, &value, sizeof value);
    return word;
}

template <class Value>
RTCORE_INLINE Value shuffle(u32 mask, Value value, u32 source_lane) {
    u64 word = warp_operation(mask, combine_shuffle, to_word(value), source_lane);
    __builtin_memcpy(static_cast<void*>(&value), &word, sizeof value);
    return value;
}

// The lane that each kind of shuffle reads. As in hardware, only an offset's low five bits count.
RTCORE_INLINE u32 lane_at(int index, int width) { return (lane_id() & -width) | (index & (width - 1) & 31); }
RTCORE_INLINE u32 lane_below(u32 delta, int width) {
    u32 lane = lane_id();
    return (lane & (width - 1)) >= delta % 32 ? lane - delta % 32 : lane;
}
RTCORE_INLINE u32 lane_if_in_reach(u32 source, int width) {
    return source <= ((lane_id() | (width - 1)) & 31) ? source : lane_id();
}
RTCORE_INLINE u32 lane_above(u32 delta, int width) { return lane_if_in_reach(lane_id() + delta % 32, width); }
RTCORE_INLINE u32 lane_across(int bits, int width) { return lane_if_in_reach(lane_id() ^ (bits & 31), width); }

RTCORE_INLINE u64 vote(u32 mask, bool yes) { return warp_operation(mask, combine_votes, yes); }

}  // namespace rtcore_cpu

#define __activemask() rtcore_cpu::active_mask(__COUNTER__)

RTCORE_OVERLOAD void __syncwarp(unsigned mask = ~0u) { rtcore_cpu::warp_operation(mask, nullptr); }

RTCORE_OVERLOAD unsigned __ballot_sync(unsigned mask, int predicate) { return rtcore_cpu::vote(mask, predicate); }
RTCORE_OVERLOAD int __any_sync(unsigned mask, int predicate) { return __ballot_sync(mask, predicate) != 0; }
RTCORE_OVERLOAD int __all_sync(unsigned mask, int predicate) { return !(rtcore_cpu::vote(mask, predicate) >> 32); }
RTCORE_OVERLOAD int __uni_sync(unsigned mask, int predicate) {
    rtcore_cpu::u64 votes = rtcore_cpu::vote(mask, predicate);
    return !unsigned(votes) || !(votes >> 32);
}

#define RTCORE_SHUFFLES(Value)                                                                         \
    RTCORE_OVERLOAD Value __shfl_sync(unsigned mask, Value value, int lane, int width = 32) {          \
        return rtcore_cpu::shuffle(mask, value, rtcore_cpu::lane_at(lane, width));                     \
    }                                                                                                  \
    RTCORE_OVERLOAD Value __shfl_up_sync(unsigned mask, Value value, unsigned delta, int width = 32) { \
        return rtcore_cpu::shuffle(mask, value, rtcore_cpu::lane_below(delta, width));                 \
    }                                                                                                  \
    RTCORE_OVERLOAD Value __shfl_down_sync(unsigned mask, Value value, unsigned delta, int width = 32) { \
        return rtcore_cpu::shuffle(mask, value, rtcore_cpu::lane_above(delta, width));                 \
    }                                                                                                  \
    RTCORE_OVERLOAD Value __shfl_xor_sync(unsigned mask, Value value, int bits, int width = 32) {      \
        return rtcore_cpu::shuffle(mask, value, rtcore_cpu::lane_across(bits, width));                 \
    }

#define RTCORE_WARP_OPERATIONS(Value)                                                                  \
    RTCORE_SHUFFLES(Value)                                                                             \
    RTCORE_OVERLOAD unsigned __match_any_sync(unsigned mask, Value value) {                            \
        return rtcore_cpu::warp_operation(mask, rtcore_cpu::combine_matches, rtcore_cpu::to_word(value)); \
    }                                                                                                  \
    RTCORE_OVERLOAD unsigned __match_all_sync(unsigned mask, Value value, int* all_equal) {            \
        auto lanes = rtcore_cpu::warp_operation(mask, rtcore_cpu::combine_matches, rtcore_cpu::to_word(value)); \
        *all_equal = !(lanes >> 32);                                                                   \
        return *all_equal ? unsigned(lanes) : 0;                                                       \
    }

RTCORE_WARP_OPERATIONS(int)
RTCORE_WARP_OPERATIONS(unsigned)
RTCORE_WARP_OPERATIONS(long)
RTCORE_WARP_OPERATIONS(unsigned long)
RTCORE_WARP_OPERATIONS(long long)
RTCORE_WARP_OPERATIONS(unsigned long long)
RTCORE_WARP_OPERATIONS(float)
RTCORE_WARP_OPERATIONS(double)
#undef RTCORE_WARP_OPERATIONS

#define RTCORE_REDUCTION(name, reduction, Value)                                                   \
    RTCORE_OVERLOAD Value name(unsigned mask, Value value) {                                       \
        using namespace rtcore_cpu;                                                                \
        return warp_operation(mask, combine_reduction<Reduction::reduction, Value>, value);        \
    }

RTCORE_REDUCTION(__reduce_add_sync, add, int)
RTCORE_REDUCTION(__reduce_min_sync, min, int)
RTCORE_REDUCTION(__reduce_max_sync, max, int)
RTCORE_REDUCTION(__reduce_add_sync, add, unsigned)
RTCORE_REDUCTION(__reduce_min_sync, min, unsigned)
RTCORE_REDUCTION(__reduce_max_sync, max, unsigned)
RTCORE_REDUCTION(__reduce_and_sync, bit_and, unsigned)
RTCORE_REDUCTION(__reduce_or_sync, bit_or, unsigned)
RTCORE_REDUCTION(__reduce_xor_sync, bit_xor, unsigned)
#undef RTCORE_REDUCTION
