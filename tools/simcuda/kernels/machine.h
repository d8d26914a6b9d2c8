// The state of a running launch.
//
// Blocks run one after another, and the warps of a block take turns. In a cooperative launch the blocks
// take turns too. Every lane has its own program counter; those that agree run together. A loop gives way
// after a while, so one thread may wait for another.
#pragma once

#include <chrono>
#include <cstring>
#include <memory>

#include "failure.h"
#include "program.h"

namespace simcuda::kernels {

using Clock = std::chrono::steady_clock;

constexpr Mask bit(int lane) { return Mask{1} << lane; }
inline int first_lane(Mask mask) { return __builtin_ctz(mask); }

template <class Visit>
inline void for_each_lane(Mask mask, Visit visit) {
    for (; mask; mask &= mask - 1) visit(first_lane(mask));
}

// Addresses [begin, begin + size) of one space, as host memory.
struct Window {
    uint64_t begin = 0;
    uint64_t size = 0;
    std::byte* host = nullptr;
    size_t lane_stride = 0;  // not zero for local memory, where each lane has its own copy

    bool holds(uint64_t address, size_t bytes) const {
        return address - begin < size && bytes <= size - (address - begin);
    }
    std::byte* at(uint64_t address, int lane) const { return host + lane * lane_stride + (address - begin); }
};

// What a lane brought to an instruction that needs other lanes.
struct Arrival {
    const Instruction* instruction = nullptr;
    Mask members = 0;
    uint64_t values[3] = {};
};

struct Barrier {
    uint32_t arrived_warps = 0;
    uint32_t expected_threads = 0;  // zero for all that have not exited
    uint32_t threads = 0;
    uint32_t votes = 0;
    std::vector<Warp*> waiting;
};

struct Grid {
    Grid(const Program& program, const LinkedKernel& kernel, const Launch& launch);

    void run();
    static void run_together(const std::vector<std::unique_ptr<Grid>>& blocks);  // each runs one block
    void drop_stale_ranges() {
        if (epoch.load(std::memory_order_acquire) != seen_epoch) drop_ranges();
    }

    const Program& program;
    const LinkedKernel& kernel;
    const Launch& launch;
    const uint32_t threads_per_block;
    std::vector<std::byte> parameters;
    std::vector<std::byte> shared;
    std::vector<Range> ranges;
    std::vector<Row> thread_indices;  // x, y and z of each warp
    std::unique_ptr<Row[]> symbols;
    uint32_t block_index[3] = {};
    uint32_t live_warps = 0;
    Barrier barriers[16];
    std::byte* workspace = nullptr;  // null unless the launch is cooperative
    std::string printed;
    std::string failed_assertions;

private:
    void start_block();
    bool take_turns();
    bool take_turn(std::unique_ptr<Warp>& warp);
    Clock::time_point next_waking() const;
    void drop_ranges();

    const std::atomic<uint64_t>& epoch;
    uint64_t seen_epoch;
    std::vector<std::unique_ptr<Warp>> warps;
    std::vector<std::unique_ptr<Warp>> spare_warps;
};

struct Warp {
    struct Caller {
        uint32_t return_pc;
        uint32_t frame;
        uint32_t call;
        uint32_t callee;
    };

    explicit Warp(Grid& grid);

    void start(uint32_t warp_index);
    void run();  // until every lane has exited, is waiting or has given way

    // A row of the lanes that are running, or one lane's register wherever that lane is.
    uint64_t* operator[](Slot slot) const { return banks[slot.bank][slot.index].lanes; }
    uint64_t& lane_register(int lane, Slot slot) { return registers[frames[lane] + slot.index].lanes[lane]; }

    Mask runnable() const { return live & ~gathering & ~at_barrier; }
    void park(Mask lanes, uint32_t next_pc);  // takes them out of `active`
    void jump(Mask lanes, uint32_t target);
    void give_way();
    void reserve(uint32_t slots, uint64_t local_bytes);

    // Throws unless [address, address + bytes) is there to be used.
    Window window(Space space, uint64_t address, size_t bytes, bool write, int lane);
    std::byte* locate(Space space, uint64_t address, size_t bytes, bool write, int lane) {
        return window(space, address, bytes, write, lane).at(address, lane);
    }
    std::byte* local_memory(int lane, uint64_t address) { return local.data() + lane * local_stride + address; }
    [[noreturn]] void fault(int lane, Status status, const std::string& what) const;
    std::string thread_name(int lane) const;

    Grid& grid;
    Row* banks[3] = {};
    uint32_t index = 0;
    uint32_t pc = 0;  // of the instruction after the one that is running
    Mask active = 0;
    Mask live = 0;
    Mask gathering = 0;   // waiting for other lanes
    Mask at_barrier = 0;  // waiting for other warps
    Mask gave_way = 0;
    int patience = 0;  // loop iterations left before giving way
    Clock::time_point wakes_at;
    uint32_t pcs[warp_size] = {};
    uint32_t frames[warp_size] = {};
    Arrival arrivals[warp_size];
    std::vector<Caller> callers[warp_size];
    std::vector<Row> registers;
    std::vector<std::byte> local;
    size_t local_stride = 0;

private:
    uint32_t choose_lanes();
};

// In ops_sync.cpp. Each finishes whatever no longer has anyone to wait for.
void complete_gatherings(Warp& warp);
void complete_barriers(Grid& grid);

// In built_ins.cpp. Null unless the driver provides a function of that name.
Handler built_in_function(const std::string& name);

}  // namespace simcuda::kernels
