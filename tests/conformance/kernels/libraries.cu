#include <cooperative_groups.h>
#include <cooperative_groups/reduce.h>
#include <cooperative_groups/scan.h>
#include <cuda/std/complex>
#include <cuda/std/limits>

namespace cg = cooperative_groups;

__global__ void tiles(const int* x, int* out) {
    __shared__ int held[64];
    cg::thread_block block = cg::this_thread_block();
    cg::thread_block_tile<8> tile = cg::tiled_partition<8>(block);
    int i = cg::this_grid().thread_rank();
    held[block.thread_rank()] = x[i];
    block.sync();
    int value = held[block.size() - 1 - block.thread_rank()];
    out += 5 * i;
    out[0] = cg::reduce(tile, value, cg::plus<int>());
    out[1] = cg::exclusive_scan(tile, value);
    out[2] = tile.shfl(value, 3);
    out[3] = tile.ballot(value % 2);
    out[4] = tile.meta_group_rank();
}

__global__ void complex_axpy(cuda::std::complex<float> a, const cuda::std::complex<double>* x,
                             cuda::std::complex<double>* y, float* largest) {
    y[threadIdx.x] += cuda::std::complex<double>(a) * exp(x[threadIdx.x]);
    *largest = cuda::std::numeric_limits<float>::max();
}
