// Schedules blocks, warps and lanes, and checks their memory accesses.
#include "machine.h"

#include <algorithm>
#include <thread>

namespace simcuda::kernels {
namespace {

constexpr int iterations_per_turn = 2048;
constexpr size_t workspace_bytes = 64;
constexpr size_t most_cached_ranges = 64;
// Shared and local memory start as this, so that no kernel can count on finding zeros.
constexpr std::byte poison{0xCD};

void fill(Row& row, uint64_t value) { std::fill_n(row.lanes, warp_size, value); }

std::string triple(uint64_t x, uint64_t y, uint64_t z) {
    return "[" + std::to_string(x) + "," + std::to_string(y) + "," + std::to_string(z) + "]";
}

}  // namespace

Grid::Grid(const Program& program, const LinkedKernel& kernel, const Launch& launch)
    : program(program),
      kernel(kernel),
      launch(launch),
      threads_per_block(launch.block[0] * launch.block[1] * launch.block[2]),
      parameters(program.functions[kernel.function].parameter_bytes),
      shared(kernel.dynamic_shared_address - first_shared_address + launch.dynamic_shared_bytes),
      thread_indices(align_up(threads_per_block, warp_size) / warp_size * 3),
      symbols(new Row[program.symbols.size()]),
      epoch(launch.memory->epoch()),
      seen_epoch(epoch.load()) {
    for (uint32_t symbol : kernel.variables) fill(symbols[symbol], launch.variables[program.symbols[symbol].variable]);
    for (auto [symbol, address] : kernel.shared) fill(symbols[symbol], address);
    uint32_t thread = 0;
    for (uint32_t z = 0; z < launch.block[2]; ++z) {
        for (uint32_t y = 0; y < launch.block[1]; ++y) {
            for (uint32_t x = 0; x < launch.block[0]; ++x, ++thread) {
                Row* rows = &thread_indices[thread / warp_size * 3];
                rows[0].lanes[thread % warp_size] = x;
                rows[1].lanes[thread % warp_size] = y;
                rows[2].lanes[thread % warp_size] = z;
            }
        }
    }
}

void Grid::run() {
    for (block_index[2] = 0; block_index[2] < launch.grid[2]; ++block_index[2]) {
        for (block_index[1] = 0; block_index[1] < launch.grid[1]; ++block_index[1]) {
            for (block_index[0] = 0; block_index[0] < launch.grid[0]; ++block_index[0]) {
                start_block();
                while (live_warps > 0) {
                    if (!take_turns()) std::this_thread::sleep_until(next_waking());
                }
            }
        }
    }
}

void Grid::run_together(const std::vector<std::unique_ptr<Grid>>& blocks) {
    alignas(16) std::byte workspace[workspace_bytes] = {};
    for (uint32_t index = 0; index < blocks.size(); ++index) {
        Grid& block = *blocks[index];
        const uint32_t* extents = block.launch.grid;
        block.workspace = workspace;
        block.block_index[0] = index % extents[0];
        block.block_index[1] = index / extents[0] % extents[1];
        block.block_index[2] = index / extents[0] / extents[1];
        block.start_block();
    }
    for (bool any_live = true; any_live;) {
        auto waking = Clock::time_point::max();
        any_live = false;
        for (const auto& block : blocks) {
            if (block->live_warps == 0) continue;
            any_live = true;
            waking = std::min(waking, block->take_turns() ? Clock::time_point() : block->next_waking());
        }
        if (any_live) std::this_thread::sleep_until(waking);
    }
}

void Grid::start_block() {
    std::fill(shared.begin(), shared.end(), poison);
    for (Barrier& barrier : barriers) {
        if (barrier.arrived_warps) barrier = {};
    }
    live_warps = thread_indices.size() / 3;
    warps.resize(live_warps);
    // A warp that ends in its first turn hands its registers, still in the host's cache, to the next.
    for (uint32_t index = 0; index < warps.size(); ++index) {
        if (spare_warps.empty()) spare_warps.push_back(std::make_unique<Warp>(*this));
        warps[index] = std::move(spare_warps.back());
        spare_warps.pop_back();
        warps[index]->start(index);
        take_turn(warps[index]);
    }
}

bool Grid::take_turns() {
    bool any_ran = false;
    for (auto& warp : warps) any_ran |= take_turn(warp);
    return any_ran;
}

bool Grid::take_turn(std::unique_ptr<Warp>& warp) {
    if (!warp || !warp->runnable()) return false;
    if (launch.cancel && launch.cancel->load()) fail(Status::launch_failed, "the launch was cancelled");
    if (warp->wakes_at != Clock::time_point()) {
        if (Clock::now() < warp->wakes_at) return false;
        warp->wakes_at = {};
    }
    drop_stale_ranges();
    warp->run();
    if (!warp->live) {
        spare_warps.push_back(std::move(warp));
        --live_warps;
        complete_barriers(*this);
    }
    return true;
}

Clock::time_point Grid::next_waking() const {
    auto earliest = Clock::time_point::max();
    const Warp* stuck = nullptr;
    for (const auto& warp : warps) {
        if (warp && warp->runnable()) earliest = std::min(earliest, warp->wakes_at);
        if (warp && !stuck) stuck = warp.get();
    }
    if (earliest == Clock::time_point::max()) {
        stuck->fault(first_lane(stuck->live), Status::launch_failed,
                     "deadlock: every thread waits at a barrier or warp operation that others never reach");
    }
    return earliest;
}

void Grid::drop_ranges() {
    seen_epoch = epoch.load(std::memory_order_acquire);
    ranges.clear();
}

Warp::Warp(Grid& grid) : grid(grid) {
    banks[Slot::literals] = const_cast<Row*>(grid.program.literals.data());  // never a destination
    banks[Slot::symbols] = grid.symbols.get();
}

void Warp::start(uint32_t warp_index) {
    const Function& kernel = grid.program.functions[grid.kernel.function];
    const uint32_t threads = grid.threads_per_block - warp_index * warp_size;
    index = warp_index;
    live = threads >= warp_size ? all_lanes : bit(threads) - 1;
    wakes_at = {};
    reserve(kernel.slots, kernel.local_bytes);
    fill(registers[local_base_slot.index], 0);
    std::fill_n(pcs, warp_size, kernel.entry);
    std::fill_n(frames, warp_size, 0);
    for (auto& stack : callers) stack.clear();
}

void Warp::reserve(uint32_t slots, uint64_t local_bytes) {
    if (slots > registers.size()) registers.resize(slots);
    if (local_bytes <= local_stride) return;
    const size_t stride = align_up(std::max(local_bytes, 2 * local_stride), 16);
    std::vector<std::byte> grown(stride * warp_size, poison);
    for (int lane = 0; lane < warp_size; ++lane) {
        std::copy_n(local_memory(lane, 0), local_stride, grown.data() + lane * stride);
    }
    local = std::move(grown);
    local_stride = stride;
}

// Runs the lanes that are furthest behind, which brings those that parted together again.
// Returns the program counter at which they catch up with the next ones.
uint32_t Warp::choose_lanes() {
    const Mask candidates = runnable() & ~gave_way;
    uint32_t frame = 0, limit = UINT32_MAX;
    for_each_lane(candidates, [&](int lane) { frame = std::max(frame, frames[lane]); });
    pc = UINT32_MAX;
    for_each_lane(candidates, [&](int lane) {
        if (frames[lane] != frame) return;
        if (pcs[lane] < pc) {
            limit = pc;
            pc = pcs[lane];
            active = bit(lane);
        } else if (pcs[lane] == pc) {
            active |= bit(lane);
        } else {
            limit = std::min(limit, pcs[lane]);
        }
    });
    banks[Slot::frame] = &registers[frame];
    return limit;
}

void Warp::run() {
    const Instruction* code = grid.program.code.data();
    gave_way = 0;
    patience = iterations_per_turn;
    while (runnable() & ~gave_way) {
        const uint32_t limit = choose_lanes();
        while (active && pc < limit) {
            const Instruction& instruction = code[pc++];
            instruction.run(*this, instruction);
        }
        park(active, pc);
    }
}

void Warp::park(Mask lanes, uint32_t next_pc) {
    for_each_lane(lanes, [&](int lane) { pcs[lane] = next_pc; });
    active &= ~lanes;
}

void Warp::jump(Mask lanes, uint32_t target) {
    const bool loops = target < pc;
    if (lanes == active) {
        pc = target;
    } else {
        park(lanes, target);
        park(active, pc);
    }
    if (!loops) return;
    grid.drop_stale_ranges();
    if (--patience > 0) return;
    gave_way |= lanes;
    give_way();
}

void Warp::give_way() {
    gave_way |= active;
    patience = iterations_per_turn;
    park(active, pc);
}

Window Warp::window(Space space, uint64_t address, size_t bytes, bool write, int lane) {
    auto refuse = [&](const std::string& why) {
        fault(lane, Status::illegal_address,
              (write ? "write of " : "read of ") + std::to_string(bytes) + " bytes at " + hex(address) + ": " + why);
    };
    auto checked = [&](Window found, const char* why) {
        if (!found.holds(address, bytes)) refuse(why);
        return found;
    };
    const uint64_t base = address & ~(window_size - 1);
    const bool generic = space == Space::generic;
    if (space == Space::shared || (generic && base == shared_window)) {
        return checked({(generic ? base : 0) + first_shared_address, grid.shared.size(), grid.shared.data()},
                       "outside the block's shared memory");
    }
    if ((generic || space == Space::param) && base == parameter_window) {
        if (write) refuse("kernel parameters are read-only");
        return checked({base, grid.parameters.size(), grid.parameters.data()}, "outside the kernel's parameters");
    }
    if (base == workspace_window && grid.workspace) {
        return checked({base, workspace_bytes, grid.workspace}, "outside the grid's workspace");
    }
    // The parameters of device functions live in local memory.
    if (space == Space::local || space == Space::param || (generic && base == local_window)) {
        return checked({generic ? base : 0, local_stride, local.data(), local_stride},
                       "outside the thread's local memory");
    }
    for (const Range& range : grid.ranges) {
        const Window cached{range.begin, range.end - range.begin, range.host};
        if (cached.holds(address, bytes) && (range.writable || !write)) return cached;
    }
    Range range;
    std::string why;
    if (!grid.launch.memory->resolve(address, bytes, write, range, why)) refuse(why);
    if (write && !range.writable) refuse("the memory is read-only");
    if (grid.ranges.size() == most_cached_ranges) grid.ranges.erase(grid.ranges.begin());
    grid.ranges.push_back(range);
    return checked({range.begin, range.end - range.begin, range.host}, "past the end of its allocation");
}

std::string Warp::thread_name(int lane) const {
    const Row* rows = &grid.thread_indices[index * 3];
    return "block: " + triple(grid.block_index[0], grid.block_index[1], grid.block_index[2]) +
           ", thread: " + triple(rows[0].lanes[lane], rows[1].lanes[lane], rows[2].lanes[lane]);
}

void Warp::fault(int lane, Status status, const std::string& what) const {
    const uint32_t next = (runnable() & bit(lane)) ? pc : pcs[lane];
    fail(status,
         what + " (" + thread_name(lane) + ", PTX line " + std::to_string(grid.program.code[next - 1].line) + ")");
}

}  // namespace simcuda::kernels
