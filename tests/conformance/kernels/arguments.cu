#include <cuComplex.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>

enum Plain { below = -1, above = 70000 };
enum class Narrow : unsigned char { off, on };
struct Padded {
    char tag;
    double scale;
    short ids[3];
};
struct alignas(64) Aligned {
    int values[16];
};

// The bytes on either side show whether the value was put at its alignment and kept to its size.
template <class T>
__global__ void echo(char before, T value, char after, void* out) {
    char* bytes = static_cast<char*>(out);
    bytes[0] = before, bytes[1] = after;
    memcpy(bytes + 2, &value, sizeof value);
}

extern "C" __global__ void saxpy(float a, const float* __restrict__ x, float* __restrict__ y, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] += a * x[i];
}

__global__ void __launch_bounds__(96) tiled(int* out, int count) {
    __shared__ int fixed[1000];
    extern __shared__ int sized[];
    fixed[threadIdx.x] = sized[count - 1 - threadIdx.x] = threadIdx.x;
    __syncthreads();
    out[threadIdx.x] = fixed[blockDim.x - 1 - threadIdx.x] + 100 * sized[count - blockDim.x + threadIdx.x];
}

struct Table {
    int values[4096];
};
__global__ void look_up(const __grid_constant__ Table table, int* out) { *out = table.values[*out]; }
