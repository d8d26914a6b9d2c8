// Kernels for launch options that use no cluster barrier and no TMA, so that the simulator runs them too.

// A grid-wide barrier on the word that the driver provides, since cooperative_groups.h takes seconds to compile.
// The manual's example uses the real one. Together the blocks add 2^31, which flips the top bit alone.
__device__ void sync_grid() {
    unsigned high, low;
    asm("mov.u32 %0, %%envreg1; mov.u32 %1, %%envreg2;" : "=r"(high), "=r"(low));
    unsigned* workspace = reinterpret_cast<unsigned*>(static_cast<unsigned long long>(high) << 32 | low);
    if (!workspace) __trap();
    __syncthreads();
    if (threadIdx.x == 0) {
        __threadfence();
        const unsigned phase = atomicAdd(workspace + 1, blockIdx.x ? 1 : (1u << 31) - gridDim.x + 1) >> 31;
        while (atomicAdd(workspace + 1, 0) >> 31 == phase) {}
        __threadfence();
    }
    __syncthreads();
}

// Each block reads what the block opposite wrote before the barrier.
extern "C" __global__ void meet(int* data) {
    data[blockIdx.x] = blockIdx.x + 1;
    sync_grid();
    data[gridDim.x + blockIdx.x] = data[gridDim.x - 1 - blockIdx.x];
}

extern "C" __global__ void meet_if(int wanted) {
    if (wanted) sync_grid();
}

extern "C" __global__ void plain() {}

#if __CUDA_ARCH__ >= 900
#include <cuda.h>

__device__ void write_place(int* out) {
    out[blockIdx.y * gridDim.x + blockIdx.x] = 100 * __clusterSizeInBlocks() + __clusterRelativeBlockRank();
}

extern "C" __global__ void place(int* out) { write_place(out); }
extern "C" __global__ void __cluster_dims__(2) paired(int* out) { write_place(out); }
extern "C" __global__ void __launch_bounds__(32, 1, 2) bounded() {}

extern "C" __global__ void twice_after(int* data) {
    asm volatile("griddepcontrol.wait;" ::: "memory");
    *data *= 2;
}

extern "C" __global__ void take_map(const __grid_constant__ CUtensorMap map, int* ran) { *ran += 1; }
#endif
