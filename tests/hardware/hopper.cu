// Kernels that need what only a real GPU of compute capability 9.0 has.
#include <cuda.h>

__device__ void sync_cluster() {
    __cluster_barrier_arrive();
    __cluster_barrier_wait();
}

// Each block reads the shared memory of the next block of its cluster.
extern "C" __global__ void rotate(const int* in, int* out) {
    __shared__ int mine[64];
    const int at = blockIdx.x * 64 + threadIdx.x;
    mine[threadIdx.x] = in[at];
    sync_cluster();
    const unsigned next = (__clusterRelativeBlockRank() + 1) % __clusterSizeInBlocks();
    out[at] = static_cast<int*>(__cluster_map_shared_rank(mine, next))[threadIdx.x];
    sync_cluster();  // no block may exit while another reads its memory
}

// Lets its dependent start, and then waits for up to 200 ms to see that it has.
extern "C" __global__ void produce(volatile int* started, int* overlapped, int* value) {
    asm volatile("griddepcontrol.launch_dependents;");
    for (int tries = 0; tries < 2000 && !*started; ++tries) __nanosleep(100000);
    *overlapped = *started;
    *value = 21;
}

extern "C" __global__ void consume(volatile int* started, int* value) {
    *started = 1;
    __threadfence();
    asm volatile("griddepcontrol.wait;" ::: "memory");
    *value *= 2;
}

constexpr int ROWS = 8, COLUMNS = 32;

__device__ unsigned shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Loads one tile with TMA, and writes it out as it lies in shared memory. It takes ROWS * COLUMNS threads.
extern "C" __global__ void load_tile(const __grid_constant__ CUtensorMap map, int row, int column, float* out) {
    __shared__ alignas(1024) float tile[ROWS * COLUMNS];
    __shared__ alignas(8) unsigned long long barrier;
    if (threadIdx.x == 0) {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(shared_address(&barrier)) : "memory");
        asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    }
    __syncthreads();
    if (threadIdx.x == 0) {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(&barrier)),
                     "r"(int(sizeof tile))
                     : "memory");
        asm volatile(
            "cp.async.bulk.tensor.2d.shared::cluster.global.tile.mbarrier::complete_tx::bytes"
            " [%0], [%1, {%2, %3}], [%4];" ::"r"(shared_address(tile)),
            "l"(&map), "r"(column), "r"(row), "r"(shared_address(&barrier))
            : "memory");
    }
    for (int done = 0; !done;) {
        asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], 0; selp.b32 %0, 1, 0, p; }"
                     : "=r"(done)
                     : "r"(shared_address(&barrier))
                     : "memory");
    }
    out[threadIdx.x] = tile[threadIdx.x];
}

// Stores one tile of the threads' numbers with TMA.
extern "C" __global__ void store_tile(const __grid_constant__ CUtensorMap map, int row, int column) {
    __shared__ alignas(128) float tile[ROWS * COLUMNS];
    tile[threadIdx.x] = threadIdx.x;
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    __syncthreads();
    if (threadIdx.x != 0) return;
    asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.tile.bulk_group [%0, {%1, %2}], [%3];" ::"l"(&map),
                 "r"(column), "r"(row), "r"(shared_address(tile))
                 : "memory");
    asm volatile("cp.async.bulk.commit_group;");
    asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
}
