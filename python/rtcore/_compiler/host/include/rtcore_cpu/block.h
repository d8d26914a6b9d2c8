// Runs the threads of one block as fibers on one host thread. A fiber runs until it has to wait.
#pragma once

#include "fiber.h"

namespace rtcore_cpu {

constexpr u32 max_block_threads = 1024;

struct Fiber;
// Gives each lane in `group` the result of a warp operation.
using Combine = void (*)(Fiber* lanes, u32 group);

struct alignas(64) Fiber {
    void* stack_pointer;
    Fiber* next;
    uint3 index;
    u32 rank;
    // The warp operation that it waits in.
    Combine combine;
    u32 mask;
    u32 operand;
    u64 value;
    u64 result;
};

struct Queue {
    Fiber* head;
    Fiber* tail;

    RTCORE_INLINE void push(Fiber* fiber) {
        fiber->next = nullptr;
        (head ? tail->next : head) = fiber;
        tail = fiber;
    }
    RTCORE_INLINE void move_to_front_of(Queue& other) {
        if (!head) return;
        tail->next = other.head;
        if (!other.head) other.tail = tail;
        other.head = head;
        head = nullptr;
    }
};

// Clears and returns the lowest lane of a mask.
RTCORE_INLINE u32 take_lane(u32& lanes) {
    u32 lane = __builtin_ctz(lanes);
    lanes &= lanes - 1;
    return lane;
}

struct Warp {
    u32 alive;
    u32 waiting;
    u32 converging;  // in __activemask
};

struct Block {
    Fiber fibers[max_block_threads];
    Warp warps[max_block_threads / 32];
    Fiber host;  // the caller of run()
    Fiber* current;
    Queue ready, at_barrier, converging;
    Queue paused, paused_to_write;  // these resume when nothing else can run
    u32 threads, alive, arrived, votes;
    u32 last_votes;  // at the barrier that opened last
    const char* arguments;

    RTCORE_INLINE Fiber* lanes_of(const Fiber* fiber) { return fibers + (fiber->rank & ~31u); }

    // Makes the next runnable fiber the current one, and returns its stack pointer.
    RTCORE_INLINE void* advance() {
        if (__builtin_expect(!ready.head, 0)) refill();
        current = ready.head;
        ready.head = current->next;
        set_thread(current->index);
        return current->stack_pointer;
    }

    RTCORE_INTERNAL void refill() {
        for (Fiber* fiber = converging.head; fiber; fiber = fiber->next) {
            Fiber* lanes = lanes_of(fiber);
            fiber->result = 0;
            for (u32 rest = warps[fiber->rank / 32].converging; rest;) {
                u32 lane = take_lane(rest);
                if (lanes[lane].operand == fiber->operand) fiber->result |= 1u << lane;
            }
        }
        for (Fiber* fiber = converging.head; fiber; fiber = fiber->next) warps[fiber->rank / 32].converging = 0;
        paused.move_to_front_of(ready);
        paused_to_write.move_to_front_of(ready);
        converging.move_to_front_of(ready);
        if (ready.head) return;
        if (alive) report_deadlock();
        ready.push(&host);
    }

    // Every live thread at the barrier would have opened it, so some warp operation is stuck.
    [[noreturn]] RTCORE_INTERNAL __attribute__((cold)) void report_deadlock() {
        u32 warp = 0;
        while (!warps[warp].waiting) ++warp;
        const Fiber& stuck = fibers[warp * 32 + __builtin_ctz(warps[warp].waiting)];
        set_thread(stuck.index);
        fail(launch_failed,
             "deadlock: a warp operation with mask 0x%08x waits for lanes that are at __syncthreads() or in "
             "another warp operation",
             stuck.mask);
    }

    RTCORE_INLINE void open_barrier_if_full() {
        if (arrived != alive) return;
        last_votes = votes;
        arrived = votes = 0;
        at_barrier.move_to_front_of(ready);
    }

    // Finishes the warp operation that `fiber` waits in, if all the live lanes of its mask are in it.
    RTCORE_INLINE void finish_if_complete(Fiber* fiber) {
        Warp& warp = warps[fiber->rank / 32];
        u32 group = fiber->mask & warp.alive;
        if (group & ~warp.waiting) return;
        Fiber* lanes = lanes_of(fiber);
        Queue woken{};
        for (u32 rest = group; rest;) {
            Fiber* lane = lanes + take_lane(rest);
            if (lane->mask != fiber->mask || lane->combine != fiber->combine) return;
            woken.push(lane);
        }
        if (fiber->combine) fiber->combine(lanes, group);
        warp.waiting &= ~group;
        // A warp goes on while its stacks are still in the cache.
        woken.move_to_front_of(ready);
    }

    // Each of these parks the current fiber and returns the stack pointer to switch to.

    RTCORE_INTERNAL void* arrive_at_barrier(bool vote) {
        at_barrier.push(current);
        ++arrived;
        votes += vote;
        open_barrier_if_full();
        return advance();
    }

    RTCORE_INTERNAL void* arrive_in_warp(u32 mask, Combine combine, u64 value, u32 operand) {
        Fiber* fiber = current;
        u32 lane_bit = 1u << fiber->rank % 32;
        if (!(mask & lane_bit))
            fail(launch_failed, "lane %u is not in the mask 0x%08x of its warp operation", fiber->rank % 32, mask);
        fiber->mask = mask;
        fiber->combine = combine;
        fiber->value = value;
        fiber->operand = operand;
        warps[fiber->rank / 32].waiting |= lane_bit;
        finish_if_complete(fiber);
        return advance();
    }

    RTCORE_INTERNAL void* converge(u32 call_site) {
        current->operand = call_site;
        warps[current->rank / 32].converging |= 1u << current->rank % 32;
        converging.push(current);
        return advance();
    }

    RTCORE_INTERNAL void* pause(bool to_write) {
        (to_write ? paused_to_write : paused).push(current);
        return advance();
    }

    // A thread that has returned no longer holds up a barrier or its warp.
    RTCORE_INTERNAL void* retire() {
        Warp& warp = warps[current->rank / 32];
        warp.alive &= ~(1u << current->rank % 32);
        --alive;
        for (u32 rest = warp.waiting; rest; rest &= warp.waiting)
            finish_if_complete(lanes_of(current) + take_lane(rest));
        open_barrier_if_full();
        return advance();
    }

    RTCORE_INTERNAL void* begin() {
        ready.head = at_barrier.head = converging.head = paused.head = paused_to_write.head = nullptr;
        alive = threads;
        arrived = votes = 0;
        for (u32 rank = 0; rank < threads; ++rank) ready.push(fibers + rank);
        for (u32 first = 0; first < threads; first += 32)
            warps[first / 32] = {threads - first >= 32 ? ~0u : (1u << (threads - first)) - 1, 0, 0};
        current = &host;
        return advance();
    }
};

// Null while a kernel runs as a plain loop.
static __thread Block* current_block;

// Suspends the calling thread. `park` is given the block and calls one of its parking methods.
template <class Park>
RTCORE_INLINE Fiber& suspend(Park park) {
    Block* block = current_block;
    if (__builtin_expect(!block, 0))
        fail(launch_failed, "reached a barrier that the GPU compiler found unreachable (undefined behaviour?)");
    Fiber* self = block->current;
    void* next = park(*block);
    if (block->current != self) rtcore_switch_stack(&self->stack_pointer, next);
    compiler_barrier();
    return *self;
}

// Lets the block's other threads run, since the caller may be waiting for one of them.
RTCORE_INLINE void pause(bool to_write = false) {
    if (current_block) suspend([=](Block& block) { return block.pause(to_write); });
}

RTCORE_INLINE Block& barrier(bool vote) {
    suspend([=](Block& block) { return block.arrive_at_barrier(vote); });
    return *current_block;
}

}  // namespace rtcore_cpu

RTCORE_INLINE void __syncthreads() { rtcore_cpu::barrier(false); }
RTCORE_INLINE int __syncthreads_count(int predicate) { return rtcore_cpu::barrier(predicate).last_votes; }
RTCORE_INLINE int __syncthreads_or(int predicate) { return __syncthreads_count(predicate) != 0; }
RTCORE_INLINE int __syncthreads_and(int predicate) { return __syncthreads_count(!predicate) == 0; }
