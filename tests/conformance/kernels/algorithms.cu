#include <float.h>

constexpr unsigned FULL_MASK = 0xffffffff;
constexpr int TILE = 16;

struct Sum {
    static constexpr float identity = 0;
    __device__ float operator()(float a, float b) const { return a + b; }
};

struct Max {
    static constexpr float identity = -FLT_MAX;
    __device__ float operator()(float a, float b) const { return fmaxf(a, b); }
};

template <class Op>
__device__ __forceinline__ float warp_reduce(float value, Op op) {
#pragma unroll
    for (int offset = warpSize / 2; offset > 0; offset /= 2)
        value = op(value, __shfl_xor_sync(FULL_MASK, value, offset));
    return value;
}

// Every thread gets the result.
template <class Op>
__device__ float block_reduce(float value, Op op) {
    __shared__ float partial[32];
    int lane = threadIdx.x % warpSize, warp = threadIdx.x / warpSize;
    value = warp_reduce(value, op);
    __syncthreads();
    if (lane == 0) partial[warp] = value;
    __syncthreads();
    return warp_reduce(lane < blockDim.x / warpSize ? partial[lane] : Op::identity, op);
}

__global__ void tree_sum(const float* __restrict__ x, float* __restrict__ block_sums, int n) {
    extern __shared__ float partial[];
    unsigned t = threadIdx.x, i = blockIdx.x * blockDim.x + t;
    partial[t] = i < n ? x[i] : 0;
    __syncthreads();
    for (unsigned stride = blockDim.x / 2; stride > 0; stride >>= 1) {
        if (t < stride) partial[t] += partial[t + stride];
        __syncthreads();
    }
    if (t == 0) block_sums[blockIdx.x] = partial[0];
}

__global__ void warp_sum(const float* x, float* total, int n) {
    float sum = 0;
    for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += blockDim.x * gridDim.x) sum += x[i];
    for (int offset = 16; offset > 0; offset >>= 1) sum += __shfl_down_sync(FULL_MASK, sum, offset);
    if ((threadIdx.x & 31) == 0) atomicAdd(total, sum);
}

__device__ unsigned blocks_done = 0;

// One pass: the block that finishes last adds up the others' sums.
__global__ void last_block_sum(const float* x, volatile float* block_sums, float* total, int n) {
    __shared__ bool is_last;
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    float sum = block_reduce(i < n ? x[i] : 0, Sum());
    if (threadIdx.x == 0) {
        block_sums[blockIdx.x] = sum;
        __threadfence();
        is_last = atomicInc(&blocks_done, gridDim.x - 1) == gridDim.x - 1;
    }
    __syncthreads();
    if (!is_last) return;
    sum = 0;
    for (int block = threadIdx.x; block < gridDim.x; block += blockDim.x) sum += block_sums[block];
    sum = block_reduce(sum, Sum());
    if (threadIdx.x == 0) *total = sum;
}

__device__ int warp_scan(int value) {
    for (int offset = 1; offset < 32; offset <<= 1) {
        int below = __shfl_up_sync(FULL_MASK, value, offset);
        if (threadIdx.x % 32 >= offset) value += below;
    }
    return value;
}

__global__ void scan_blocks(int* x, int* block_totals, int n) {
    __shared__ int warp_totals[32];
    int i = blockIdx.x * blockDim.x + threadIdx.x, lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    int value = warp_scan(i < n ? x[i] : 0);
    if (lane == 31) warp_totals[warp] = value;
    __syncthreads();
    if (warp == 0) warp_totals[lane] = warp_scan(lane < blockDim.x / 32 ? warp_totals[lane] : 0);
    __syncthreads();
    if (warp > 0) value += warp_totals[warp - 1];
    if (i < n) x[i] = value;
    if (block_totals && threadIdx.x == blockDim.x - 1) block_totals[blockIdx.x] = value;
}

__global__ void add_block_offsets(int* x, const int* scanned_totals, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (blockIdx.x > 0 && i < n) x[i] += scanned_totals[blockIdx.x - 1];
}

__global__ void histogram(const unsigned char* __restrict__ bytes, unsigned* counts, size_t n) {
    __shared__ unsigned local[256];
    for (int bin = threadIdx.x; bin < 256; bin += blockDim.x) local[bin] = 0;
    __syncthreads();
    for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += blockDim.x * gridDim.x)
        atomicAdd(&local[bytes[i]], 1);
    __syncthreads();
    for (int bin = threadIdx.x; bin < 256; bin += blockDim.x) atomicAdd(&counts[bin], local[bin]);
}

__global__ void __launch_bounds__(TILE* TILE)
    matmul(const float* __restrict__ a, const float* __restrict__ b, float* __restrict__ c, int m, int n, int k) {
    __shared__ float a_tile[TILE][TILE], b_tile[TILE][TILE];
    int tx = threadIdx.x, ty = threadIdx.y;
    int row = blockIdx.y * TILE + ty, col = blockIdx.x * TILE + tx;
    float sum = 0;
    for (int start = 0; start < k; start += TILE) {
        a_tile[ty][tx] = row < m && start + tx < k ? a[row * k + start + tx] : 0;
        b_tile[ty][tx] = col < n && start + ty < k ? b[(start + ty) * n + col] : 0;
        __syncthreads();
#pragma unroll
        for (int i = 0; i < TILE; ++i) sum += a_tile[ty][i] * b_tile[i][tx];
        __syncthreads();
    }
    if (row < m && col < n) c[row * n + col] = sum;
}

// Blocks of 32 by 8 threads move tiles of 32 by 32.
template <class T>
__global__ void transpose(const T* in, T* out, int rows, int cols) {
    __shared__ T tile[32][33];
    int x = blockIdx.x * 32 + threadIdx.x, y = blockIdx.y * 32 + threadIdx.y;
    for (int j = 0; j < 32; j += 8)
        if (x < cols && y + j < rows) tile[threadIdx.y + j][threadIdx.x] = in[(y + j) * cols + x];
    __syncthreads();
    x = blockIdx.y * 32 + threadIdx.x;
    y = blockIdx.x * 32 + threadIdx.y;
    for (int j = 0; j < 32; j += 8)
        if (x < rows && y + j < cols) out[(y + j) * rows + x] = tile[threadIdx.x][threadIdx.y + j];
}

__global__ void softmax(const float* x, float* y, int cols) {
    x += blockIdx.x * cols;
    y += blockIdx.x * cols;
    float largest = -FLT_MAX, sum = 0;
    for (int i = threadIdx.x; i < cols; i += blockDim.x) largest = max(largest, x[i]);
    largest = block_reduce(largest, Max());
    for (int i = threadIdx.x; i < cols; i += blockDim.x) sum += y[i] = __expf(x[i] - largest);
    sum = block_reduce(sum, Sum());
    for (int i = threadIdx.x; i < cols; i += blockDim.x) y[i] /= sum;
}

// `cols` is a multiple of four.
__global__ void layer_norm(const float* x, const float* gamma, const float* beta, float* y, int cols, float eps) {
    x += blockIdx.x * cols;
    y += blockIdx.x * cols;
    float sum = 0, squares = 0;
    for (int i = threadIdx.x; i < cols / 4; i += blockDim.x) {
        float4 v = reinterpret_cast<const float4*>(x)[i];
        sum += v.x + v.y + v.z + v.w;
    }
    float mean = block_reduce(sum, Sum()) / cols;
    for (int i = threadIdx.x; i < cols; i += blockDim.x) squares += (x[i] - mean) * (x[i] - mean);
    float scale = rsqrtf(block_reduce(squares, Sum()) / cols + eps);
    for (int i = threadIdx.x; i < cols; i += blockDim.x) y[i] = (x[i] - mean) * scale * gamma[i] + beta[i];
}

// Each block sorts blockDim.x keys, a power of two.
template <class Key>
__global__ void bitonic_sort(Key* keys) {
    extern __shared__ __align__(8) unsigned char memory[];
    Key* local = reinterpret_cast<Key*>(memory);
    unsigned t = threadIdx.x;
    keys += blockIdx.x * blockDim.x;
    local[t] = keys[t];
    __syncthreads();
    for (unsigned size = 2; size <= blockDim.x; size <<= 1) {
        for (unsigned stride = size >> 1; stride > 0; stride >>= 1) {
            unsigned partner = t ^ stride;
            if (partner > t && (local[t] > local[partner]) == ((t & size) == 0)) {
                Key held = local[t];
                local[t] = local[partner];
                local[partner] = held;
            }
            __syncthreads();
        }
    }
    keys[t] = local[t];
}
