// This is apart from hopper.cu because its header takes seconds to compile.
#include <cooperative_groups.h>

// In each round, every block takes the value of the next one and adds 1.
extern "C" __global__ void pass_on(int* data, int rounds) {
    const auto grid = cooperative_groups::this_grid();
    for (int round = 0; round < rounds; ++round) {
        const int next = data[(blockIdx.x + 1) % gridDim.x];
        grid.sync();
        if (threadIdx.x == 0) data[blockIdx.x] = next + 1;
        grid.sync();
    }
}
