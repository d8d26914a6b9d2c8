// %tid, %clock64 and the other registers that describe a thread and its launch.
#include <algorithm>

#include "decoder.h"
#include "lanewise.h"

namespace simcuda::kernels {
namespace {

// `detail` is the axis, for registers that have one.
template <class Read>
Handler per_lane(Read read) {
    static const Read kept = read;
    return [](Warp& warp, const Instruction& instruction) {
        u64* out = warp[instruction.out[0]];
        for_each_lane(warp.active, [&](int lane) { out[lane] = kept(warp, instruction.detail, lane); });
    };
}

template <class Read>
Handler per_warp(Read read) {
    static const Read kept = read;
    return [](Warp& warp, const Instruction& instruction) {
        u64* out = warp[instruction.out[0]];
        const u64 value = kept(warp, instruction.detail);
        for_independent_lanes(warp.active, [&](int lane) { out[lane] = value; });
    };
}

// Clocks tick once a nanosecond. A loop that reads one is probably waiting, and lets other warps start.
u64 now(Warp& warp) {
    warp.patience -= 16;
    return std::chrono::nanoseconds(Clock::now().time_since_epoch()).count();
}

u32 place_in_cluster(const Grid& grid, u32 axis) { return grid.block_index[axis] % grid.launch.cluster[axis]; }

u32 rank_in_cluster(const Grid& grid) {
    const u32* extents = grid.launch.cluster;
    return (place_in_cluster(grid, 2) * extents[1] + place_in_cluster(grid, 1)) * extents[0] + place_in_cluster(grid, 0);
}

u32 blocks_in_cluster(const Launch& launch) { return launch.cluster[0] * launch.cluster[1] * launch.cluster[2]; }

Handler with_axis(std::string_view name) {
    if (name == "%tid") {
        return per_lane(
            [](Warp& w, u32 axis, int lane) { return w.grid.thread_indices[3 * w.index + axis].lanes[lane]; });
    }
    if (name == "%ntid") return per_warp([](Warp& w, u32 axis) { return w.grid.launch.block[axis]; });
    if (name == "%ctaid") return per_warp([](Warp& w, u32 axis) { return w.grid.block_index[axis]; });
    if (name == "%nctaid") return per_warp([](Warp& w, u32 axis) { return w.grid.launch.grid[axis]; });
    if (name == "%cluster_nctaid") return per_warp([](Warp& w, u32 axis) { return w.grid.launch.cluster[axis]; });
    if (name == "%cluster_ctaid") return per_warp([](Warp& w, u32 axis) { return place_in_cluster(w.grid, axis); });
    if (name == "%clusterid") {
        return per_warp([](Warp& w, u32 axis) { return w.grid.block_index[axis] / w.grid.launch.cluster[axis]; });
    }
    if (name == "%nclusterid") {
        return per_warp([](Warp& w, u32 axis) { return w.grid.launch.grid[axis] / w.grid.launch.cluster[axis]; });
    }
    return nullptr;
}

Handler without_axis(std::string_view name) {
    if (name == "%laneid") return per_lane([](Warp&, u32, int lane) { return lane; });
    if (name == "%lanemask_eq") return per_lane([](Warp&, u32, int lane) { return bit(lane); });
    if (name == "%lanemask_lt") return per_lane([](Warp&, u32, int lane) { return bit(lane) - 1; });
    if (name == "%lanemask_le") return per_lane([](Warp&, u32, int lane) { return 2 * bit(lane) - 1; });
    if (name == "%lanemask_ge") return per_lane([](Warp&, u32, int lane) { return ~(bit(lane) - 1); });
    if (name == "%lanemask_gt") return per_lane([](Warp&, u32, int lane) { return ~(2 * bit(lane) - 1); });
    if (name == "%warpid") return per_warp([](Warp& w, u32) { return w.index; });
    if (name == "%cluster_ctarank") return per_warp([](Warp& w, u32) { return rank_in_cluster(w.grid); });
    if (name == "%cluster_nctarank") return per_warp([](Warp& w, u32) { return blocks_in_cluster(w.grid.launch); });
    // The upper half of a cooperative launch's workspace. It is null in any other, so a grid-wide barrier traps.
    if (name == "%envreg1") return per_warp([](Warp& w, u32) { return w.grid.workspace ? workspace_window >> 32 : 0; });
    if (name == "%dynamic_smem_size") return per_warp([](Warp& w, u32) { return w.grid.launch.dynamic_shared_bytes; });
    if (name == "%total_smem_size") return per_warp([](Warp& w, u32) { return w.grid.shared.size(); });
    if (name == "%clock" || name == "%clock64" || name == "%globaltimer" || name == "%globaltimer_lo") {
        return per_warp([](Warp& w, u32) { return now(w); });
    }
    if (name == "%clock_hi" || name == "%globaltimer_hi") return per_warp([](Warp& w, u32) { return now(w) >> 32; });
    return nullptr;
}

}  // namespace

std::optional<Slot> read_special_register(Decoder& d, const std::string& name) {
    if (name == "WARP_SZ") return d.literal(warp_size);
    if (name == "%smid" || name == "%envreg2") return d.literal(0);
    if (name == "%nwarpid") return d.literal(64);
    const size_t dot = name.find('.');
    const size_t axis = dot == name.npos ? 0 : std::string_view("xyz").find(name.back());
    const Handler handler = dot == name.npos ? without_axis(name) : with_axis(name.substr(0, dot));
    if (handler && axis < 3) {
        Instruction& instruction = d.emit(handler, d.temporary());
        instruction.detail = axis;
        return instruction.out[0];
    }
    for (const char* family : {"%nsmid", "%gridid", "%is_explicit_cluster", "%envreg", "%pm", "%reserved_smem",
                               "%aggr_smem_size", "%current_graph_exec"}) {
        if (name.rfind(family, 0) == 0) d.unsupported("the special register " + name);
    }
    return std::nullopt;
}

}  // namespace simcuda::kernels
