#include <cooperative_groups.h>
#include <cooperative_groups/reduce.h>
#include <cub/block/block_radix_sort.cuh>
#include <cub/block/block_reduce.cuh>
#include <cub/block/block_scan.cuh>
#include <cuda/atomic>

extern "C" __global__ void sort_scan_and_sum(int* keys, int* before, int* total) {
    using Sort = cub::BlockRadixSort<int, 64, 2>;
    using Scan = cub::BlockScan<int, 64>;
    using Reduce = cub::BlockReduce<int, 64>;
    __shared__ union {
        Sort::TempStorage sort;
        Scan::TempStorage scan;
        Reduce::TempStorage reduce;
    } storage;
    const int first = 2 * (blockIdx.x * 64 + threadIdx.x);
    int own[2] = {keys[first], keys[first + 1]}, sums[2];
    Sort(storage.sort).Sort(own);
    __syncthreads();
    Scan(storage.scan).ExclusiveSum(own, sums);
    __syncthreads();
    const int sum = Reduce(storage.reduce).Sum(own);
    for (int i = 0; i < 2; ++i) keys[first + i] = own[i], before[first + i] = sums[i];
    if (threadIdx.x == 0) cuda::atomic_ref<int, cuda::thread_scope_device>(*total).fetch_add(sum, cuda::memory_order_relaxed);
}

// `state` is a lock, the count that it guards, and a maximum.
extern "C" __global__ void count_under_lock(int* state) {
    cuda::atomic_ref<int> lock(state[0]);
    while (lock.exchange(1, cuda::memory_order_acquire)) {
    }
    ++state[1];
    lock.store(0, cuda::memory_order_release);
    ((cuda::atomic<int>*)state)[2].fetch_max(threadIdx.x);
}

extern "C" __global__ void groups(int* out) {
    namespace cg = cooperative_groups;
    const int t = threadIdx.x;
    const auto pair_of_warps = cg::tiled_partition<64>(cg::this_thread_block());
    out[3 * t] = cg::reduce(pair_of_warps, t, cg::plus<int>());
    out[3 * t + 1] = cg::labeled_partition(cg::tiled_partition<32>(pair_of_warps), t % 5).size();
    if (t % 4 == 0) out[3 * t + 2] = cg::reduce(cg::coalesced_threads(), t, cg::greater<int>());
}

extern "C" __global__ void intrinsics(unsigned* words, float* turns) {
    const unsigned a = words[0], b = words[1];
    words[0] = __vabsdiffu4(a, b), words[1] = __vsadu4(a, b), words[2] = __vsadu2(a, b), words[3] = __vadd4(a, b);
#if __CUDACC_VER_MAJOR__ > 13 || __CUDACC_VER_MINOR__ >= 5
    *turns = __sin2pif(*turns);
#else
    *turns = sinpif(2 * *turns);
#endif
}
