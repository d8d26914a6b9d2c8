// How many blocks and clusters can be resident, and the launch attributes that depend on that.
#include "module.h"

namespace simcuda {
namespace {

constexpr uint64_t portable_cluster_blocks = 8, most_cluster_blocks = 16;
// A cluster's blocks share one group of multiprocessors, and not all groups are of one size.
constexpr int multiprocessor_groups[] = {16, 16, 16, 16, 16, 16, 18, 18};

uint64_t volume(const Extents& extents) { return uint64_t{extents[0]} * extents[1] * extents[2]; }

int resident_blocks(const Function& function, uint64_t threads, size_t dynamic_shared) {
    const kernels::Kernel& kernel = function.kernel();
    if (threads > kernel.max_threads || dynamic_shared > size_t(function.max_dynamic_shared)) return 0;
    const int warps = (threads + 31) / 32;
    const int warps_by_registers =
        4 * (limits::registers / 4 / round_up(std::max(kernel.registers, 1u) * 32, 256));
    const int shared = round_up(kernel.static_shared_bytes + dynamic_shared + limits::shared_reserved, 128);
    return std::min({limits::blocks_per_multiprocessor, limits::threads_per_multiprocessor / 32 / warps,
                     warps_by_registers / warps, limits::shared_per_multiprocessor / shared});
}

int resident_clusters(int blocks_per_multiprocessor, const Extents& cluster) {
    int clusters = 0;
    for (int group : multiprocessor_groups) clusters += group * blocks_per_multiprocessor / volume(cluster);
    return clusters;
}

// The cluster that the kernel would run with, or zeros. Fails unless it may.
Extents checked_cluster(const Function& function, Extents cluster, const Extents& grid) {
    const kernels::ClusterDemands& demands = function.kernel().cluster;
    const Extents required{demands.extents[0], demands.extents[1], demands.extents[2]};
    const auto valid = [](bool condition) { require(condition, CUDA_ERROR_INVALID_CLUSTER_SIZE); };
    if (cluster == Extents{}) cluster = required;
    if (cluster == Extents{}) return valid(!demands.is_explicit), cluster;
    require(has_hopper_features(), CUDA_ERROR_NOT_SUPPORTED);
    valid(required == Extents{} || cluster == required);
    for (int axis = 0; axis < 3; ++axis)
        valid(cluster[axis] > 0 && cluster[axis] <= most_cluster_blocks && grid[axis] % cluster[axis] == 0);
    valid(volume(cluster) <= (function.non_portable_cluster ? most_cluster_blocks : portable_cluster_blocks));
    valid(!demands.most_blocks || volume(cluster) <= demands.most_blocks);
    return cluster;
}

void suggest_block(int* grid, int* block, CUfunction handle, CUoccupancyB2DSize shared_for, size_t shared,
                   int limit) {
    current_context();
    auto function = find_function(handle);
    require(grid && block && limit >= 0);
    const int most = std::min(limit ? limit : limits::threads_per_block, int(function->kernel().max_threads));
    *grid = *block = 0;
    int best = 0;
    for (int rounded = round_up(most, 32); rounded > 0; rounded -= 32) {
        const int threads = std::min(rounded, most);
        if (shared_for) {
            Unlocked unlocked;
            shared = shared_for(threads);
        }
        const int blocks = resident_blocks(*function, threads, shared);
        if (blocks * threads <= best) continue;
        best = blocks * threads;
        *block = threads;
        *grid = blocks * limits::multiprocessors;
    }
}

void count_resident_blocks(int* blocks, CUfunction handle, int threads, size_t shared) {
    current_context();
    require(threads > 0);
    out(blocks) = resident_blocks(*find_function(handle), threads, shared);
}

}  // namespace

LaunchAttributes attributes_of(const CUlaunchConfig& config) {
    LaunchAttributes attributes;
    require(config.attrs || config.numAttrs == 0);
    for (unsigned i = 0; i < config.numAttrs; ++i) {
        const CUlaunchAttributeValue& value = config.attrs[i].value;
        switch (config.attrs[i].id) {
            case CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION:
                attributes.cluster = {value.clusterDim.x, value.clusterDim.y, value.clusterDim.z};
                break;
            case CU_LAUNCH_ATTRIBUTE_COOPERATIVE: attributes.cooperative = value.cooperative; break;
            case CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION:
                attributes.programmatic = value.programmaticStreamSerializationAllowed;
                break;
            case CU_LAUNCH_ATTRIBUTE_CLUSTER_SCHEDULING_POLICY_PREFERENCE:
            case CU_LAUNCH_ATTRIBUTE_PRIORITY:
            case CU_LAUNCH_ATTRIBUTE_IGNORE: break;
            default: not_simulated(format("launch attribute %d", config.attrs[i].id));
        }
    }
    return attributes;
}

Extents check_residency(const Function& function, const CUDA_KERNEL_NODE_PARAMS& shape,
                        const LaunchAttributes& attributes) {
    const Extents grid{shape.gridDimX, shape.gridDimY, shape.gridDimZ};
    const Extents given = checked_cluster(function, attributes.cluster, grid);
    const Extents cluster = given == Extents{} ? Extents{1, 1, 1} : given;
    if (!attributes.cooperative) return cluster;
    const int resident =
        resident_blocks(function, shape.blockDimX * shape.blockDimY * shape.blockDimZ, shape.sharedMemBytes);
    require(volume(grid) <= resident_clusters(resident, cluster) * volume(cluster),
            CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE);
    return cluster;
}

OFFER(cuOccupancyMaxActiveClusters, 11070, health, (int* count, CUfunction handle, const CUlaunchConfig* config)) {
    current_context();
    const CUlaunchConfig& c = out(config);
    auto function = find_function(handle);
    const uint64_t threads = volume({c.blockDimX, c.blockDimY, c.blockDimZ});
    require(count && threads > 0);
    const Extents cluster = checked_cluster(*function, attributes_of(c).cluster, {c.gridDimX, c.gridDimY, c.gridDimZ});
    require(cluster != Extents{}, CUDA_ERROR_INVALID_CLUSTER_SIZE);
    *count = resident_clusters(resident_blocks(*function, threads, c.sharedMemBytes), cluster);
}

OFFER(cuOccupancyMaxPotentialBlockSize, 6050, health,
      (int* grid, int* block, CUfunction function, CUoccupancyB2DSize shared_for, size_t shared, int limit)) {
    suggest_block(grid, block, function, shared_for, shared, limit);
}

OFFER(cuOccupancyMaxPotentialBlockSizeWithFlags, 7000, health,
      (int* grid, int* block, CUfunction function, CUoccupancyB2DSize shared_for, size_t shared, int limit,
       unsigned flags)) {
    require(flags <= CU_OCCUPANCY_DISABLE_CACHING_OVERRIDE);
    suggest_block(grid, block, function, shared_for, shared, limit);
}

OFFER(cuOccupancyMaxActiveBlocksPerMultiprocessor, 6050, health,
      (int* blocks, CUfunction function, int threads, size_t shared)) {
    count_resident_blocks(blocks, function, threads, shared);
}

OFFER(cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, 7000, health,
      (int* blocks, CUfunction function, int threads, size_t shared, unsigned flags)) {
    require(flags <= CU_OCCUPANCY_DISABLE_CACHING_OVERRIDE);
    count_resident_blocks(blocks, function, threads, shared);
}

}  // namespace simcuda
