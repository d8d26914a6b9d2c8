// The memory for a block's fibers. It is kept between launches and unmapped when the module is unloaded.
#pragma once

// The most that this module's own frames can need. It is measured, then appended to the assembly.
extern "C" __attribute__((visibility("hidden"))) const size_t rtcore_frame_bytes;

namespace rtcore_cpu {

// One mapping: a guard, the stacks, then the Block. Only the pages that are touched take up memory.
// A guard for each stack would soon use up the process's 65,530 mappings.
struct Stacks {
    static constexpr size_t guard_bytes = 64 * 1024;
    static constexpr size_t spare_bytes = 64 * 1024;  // for recursion, printf and signal handlers

    // An odd number of cache lines, so that the tops of the stacks spread over the cache's sets.
    static size_t stride() { return (rtcore_frame_bytes + spare_bytes + 4095) / 4096 * 4096 + 5 * 64; }
    static size_t stack_bytes() { return guard_bytes + max_block_threads * stride(); }
    static char* start_of(Block* block) { return reinterpret_cast<char*>(block) - stack_bytes(); }
    static char* top(Block* block, u32 rank) { return reinterpret_cast<char*>(block) - rank * stride(); }

    Block* idle[256];

    RTCORE_INTERNAL Block* acquire() {
        for (Block*& slot : idle)
            if (__atomic_load_n(&slot, __ATOMIC_RELAXED))
                if (Block* block = __atomic_exchange_n(&slot, nullptr, __ATOMIC_ACQUIRE)) return block;

        constexpr int no_access = 0, read_write = 3, private_anonymous_unreserved = 0x4022, no_huge_pages = 15;
        size_t bytes = stack_bytes() + sizeof(Block);
        void* start = libc::map(nullptr, bytes, read_write, private_anonymous_unreserved, -1, 0);
        if (start == reinterpret_cast<void*>(-1)) return nullptr;
        libc::advise(start, bytes, no_huge_pages);
        libc::protect(start, guard_bytes, no_access);
        return reinterpret_cast<Block*>(static_cast<char*>(start) + stack_bytes());
    }

    RTCORE_INTERNAL void release(Block* block) {
        for (Block*& slot : idle) {
            Block* empty = nullptr;
            if (__atomic_compare_exchange_n(&slot, &empty, block, false, __ATOMIC_RELEASE, __ATOMIC_RELAXED))
                return;
        }
        unmap(block);
    }

    static void unmap(Block* block) { libc::unmap(start_of(block), stack_bytes() + sizeof(Block)); }

    // At exit a kernel may still be running, but its stacks are not among the idle ones.
    RTCORE_INTERNAL ~Stacks() {
        for (Block*& slot : idle)
            if (Block* block = __atomic_exchange_n(&slot, nullptr, __ATOMIC_ACQUIRE)) unmap(block);
    }
};

template <class = void>
inline Stacks stacks;

}  // namespace rtcore_cpu
