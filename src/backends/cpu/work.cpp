#include "work.h"

#include <algorithm>
#include <cstring>

#include "grid.h"
#include "threading.h"

namespace rtcore::cpu {
namespace {

// Below this, waking other threads costs more than they save.
constexpr float PARALLEL_THRESHOLD_NS = 20'000;
// Several ranges a thread even out blocks of unequal cost.
constexpr uint64_t RANGES_PER_THREAD = 8;

template <class Body>
void run(const rt_executor& executor, Body body) {
    if (!executor.run) return body();
    executor.run(executor.self, [](void* self, uint64_t, uint32_t) { (*static_cast<Body*>(self))(); }, &body);
}

void run_parallel(const rt_executor& executor, rt_task task, void* argument, uint64_t count) {
    if (executor.run_parallel) return executor.run_parallel(executor.self, task, argument, count);
    for (uint64_t index = 0; index < count; ++index) task(argument, index, 0);
}

struct RunningGrid {
    const Function* function;
    Shape shape;
    uint64_t blocks;
    uint64_t first = 0;
    uint64_t ranges = 1;
    std::atomic<bool> faulted{false};
    FaultPtr fault = nullptr;

    static void run_range(void* self, uint64_t range, uint32_t) {
        auto& grid = *static_cast<RunningGrid*>(self);
        if (grid.faulted) return;
        const uint64_t size = grid.blocks / grid.ranges, longer = grid.blocks % grid.ranges;
        const uint64_t first = grid.first + range * size + std::min(range, longer);
        FaultPtr fault = run_blocks(*grid.function, grid.shape, first, size + (range < longer));
        if (fault && !grid.faulted.exchange(true)) grid.fault = std::move(fault);
    }
};

struct WorkVisitor {
    const rt_executor& executor;
    bool checked;

    FaultPtr operator()(const Launch& launch) const {
        const Shape& shape = launch.shape;
        RunningGrid grid{launch.function, shape, uint64_t{shape.grid[0]} * shape.grid[1] * shape.grid[2]};
        grid.shape.params = launch.params.data();
        if (checked && launch.function->checked) {
            run(executor, [&] { grid.fault = run_checked(*launch.function, grid.shape, launch.regions); });
            return grid.fault;
        }
        if (grid.blocks == 1 || executor.threads == 1) {
            run_parallel(executor, RunningGrid::run_range, &grid, 1);
            return grid.fault;
        }
        const uint64_t blocks = grid.blocks, most_ranges = executor.threads * RANGES_PER_THREAD;
        const float threads = float(blocks) * shape.block[0] * shape.block[1] * shape.block[2];
        const uint64_t started = now_ns();
        // A user's executor (it has `run`) decides for itself what is worth spreading.
        bool spread = executor.run || threads * launch.function->ns_per_thread > PARALLEL_THRESHOLD_NS;
        if (!spread) {
            // The last launch was short, but this one's arguments may make it long. A sample tells.
            grid.blocks = std::max<uint64_t>(blocks / most_ranges, 1);
            RunningGrid::run_range(&grid, 0, 0);
            grid.first = grid.blocks;
            grid.blocks = blocks - grid.first;
            spread = float(now_ns() - started) * grid.blocks / grid.first > PARALLEL_THRESHOLD_NS;
        }
        if (spread) grid.ranges = std::min(grid.blocks, most_ranges);
        run_parallel(executor, RunningGrid::run_range, &grid, grid.ranges);
        launch.function->ns_per_thread = (now_ns() - started) / threads;
        return grid.fault;
    }

    template <class Transfer>
    FaultPtr operator()(const Transfer& transfer) const {
        run(executor, [&] { transfer.run(); });
        return nullptr;
    }

    FaultPtr operator()(const Call& call) const {
        if (call.function) run(executor, [&] { call.function(call.argument); });
        else run_parallel(executor, call.task, call.argument, call.count);
        return nullptr;
    }
};

// The front may pack the arguments of a kernel from foreign PTX otherwise than the kernel's code expects.
void repack(Launch& work, const rt_launch& launch) {
    const Kernel& kernel = *work.function->kernel;
    const auto given_offset = [&](uint32_t index) {
        return uint32_t(static_cast<const char*>(launch.arguments[index]) - static_cast<const char*>(launch.params));
    };
    uint32_t same = 0;
    while (same < kernel.parameter_count && given_offset(same) == kernel.parameters[2 * same]) ++same;
    if (same == kernel.parameter_count) return;
    const std::vector<rt_region> regions = work.regions;
    for (uint32_t index = same; index < kernel.parameter_count; ++index) {
        const uint32_t offset = kernel.parameters[2 * index], size = kernel.parameters[2 * index + 1];
        work.params.resize(offset);
        work.params.append(static_cast<const char*>(launch.arguments[index]), size);
        for (size_t each = 0; each < regions.size(); ++each)
            if (const uint32_t within = regions[each].params_offset - given_offset(index); regions[each].params_offset >= 0 && within < size)
                work.regions[each].params_offset = offset + within;
    }
}

}  // namespace

Work make_launch(Function& function, const rt_launch& launch, const rt_launch_options* options) {
    Work result{std::in_place_type<Launch>};
    Launch& work = std::get<Launch>(result);
    work.function = &function;
    // In one piece, since a later wide read of several narrow writes would stall the processor.
    static_assert(offsetof(rt_launch, block) == offsetof(Shape, block) && offsetof(rt_launch, shared_bytes) == offsetof(Shape, dynamic_shared_bytes));
    std::memcpy(&work.shape, &launch, offsetof(Shape, params));
    if (launch.params_size) work.params.assign(static_cast<const char*>(launch.params), launch.params_size);
    if (options && options->regions) work.regions.assign(options->regions, options->regions + options->region_count);
    if (function.kernel) repack(work, launch);
    return result;
}

int node_kind(const Work& work) {
    if (std::holds_alternative<Launch>(work)) return RT_NODE_KERNEL;
    if (std::holds_alternative<Call>(work)) return RT_NODE_CALL;
    return std::holds_alternative<Fill>(work) || std::holds_alternative<StridedFill>(work) ? RT_NODE_FILL : RT_NODE_COPY;
}

FaultPtr perform(const Work& work, const rt_executor& executor, bool checked) {
    return std::visit(WorkVisitor{executor, checked}, work);
}

}  // namespace rtcore::cpu
