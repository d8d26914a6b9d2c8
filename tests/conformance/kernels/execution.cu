#include <assert.h>
#include <stdio.h>

constexpr unsigned ALL = 0xffffffff;

__device__ unsigned thread_rank() { return threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z); }

__device__ void write_indices(unsigned* out) {
    unsigned block = blockIdx.x + gridDim.x * (blockIdx.y + gridDim.y * blockIdx.z);
    out += 6 * (block * blockDim.x * blockDim.y * blockDim.z + thread_rank());
    out[0] = blockIdx.z, out[1] = blockIdx.y, out[2] = blockIdx.x;
    out[3] = threadIdx.z, out[4] = threadIdx.y, out[5] = threadIdx.x;
}

__global__ void indices(unsigned* out) { write_indices(out); }

__global__ void indices_after_fence(unsigned* out) {
    __threadfence();
    write_indices(out);
}

__global__ void indices_after_barrier(unsigned* out) {
    __syncthreads();
    write_indices(out);
}

extern __shared__ int words[];

// All dynamic arrays start at the same address, and none overlaps a static one.
__global__ void shared_layout(int* out, int count) {
    extern __shared__ unsigned char bytes[];
    extern __shared__ int pairs[][2];
    static __shared__ int fixed[64];
    fixed[threadIdx.x] = -1;
    for (int i = threadIdx.x; i < count; i += blockDim.x) words[i] = i;
    __syncthreads();
    int i = count - 1 - threadIdx.x;
    out[3 * threadIdx.x] = bytes[4 * i];
    out[3 * threadIdx.x + 1] = pairs[i / 2][i % 2];
    out[3 * threadIdx.x + 2] = fixed[63 - threadIdx.x];
}

__global__ void barrier_votes(const int* flags, int* out) {
    int t = threadIdx.x, flag = flags[blockIdx.x * blockDim.x + t];
    int count = __syncthreads_count(flag), all = __syncthreads_and(flag), any = __syncthreads_or(flag);
    out += 3 * (blockIdx.x * blockDim.x + t);
    out[0] = count, out[1] = all != 0, out[2] = any != 0;
}

__global__ void reverse_first(int* x, int n) {
    __shared__ int held[256];
    int t = threadIdx.x;
    if (t >= n) return;
    held[t] = x[t];
    __syncthreads();
    x[t] = held[n - 1 - t];
}

__global__ void rotate_in_warp(int* x) {
    __shared__ int held[128];
    int t = threadIdx.x;
    held[t] = x[t];
    __syncwarp();
    x[t] = held[t / 32 * 32 + (t + 1) % 32];
}

__global__ void shuffles(const double* x, double* out, int amount, int width) {
    int t = thread_rank();
    double value = x[t];
    out[4 * t] = __shfl_sync(ALL, value, amount, width);
    out[4 * t + 1] = __shfl_up_sync(ALL, value, amount, width);
    out[4 * t + 2] = __shfl_down_sync(ALL, value, amount, width);
    out[4 * t + 3] = __shfl_xor_sync(ALL, value, amount, width);
}

// The odd and the even lanes run different operations, each under its own mask.
__global__ void divergent_halves(int* x) {
    int t = threadIdx.x, value = x[t];
    if (t % 2) {
        for (int bit = 2; bit < 32; bit *= 2) value += __shfl_xor_sync(0xaaaaaaaa, value, bit);
    } else {
        value = __shfl_sync(0x55555555, value, 30);
    }
    x[t] = value + __shfl_xor_sync(ALL, value, 1);
}

__global__ void votes(const int* values, unsigned* out) {
    int t = threadIdx.x, value = values[t], lanes = min(32, blockDim.x - t / 32 * 32), same;
    unsigned mask = ALL >> (32 - lanes);
    out += 9 * t;
    out[0] = __ballot_sync(mask, value);
    out[1] = __any_sync(mask, value) != 0;
    out[2] = __all_sync(mask, value) != 0;
    out[3] = __uni_sync(mask, value) != 0;
    out[4] = __match_any_sync(mask, value);
    out[5] = __match_all_sync(mask, value, &same);
    out[6] = same != 0;
#if __CUDA_ARCH__ >= 800
    out[7] = __reduce_add_sync(mask, value);
    out[8] = __reduce_max_sync(mask, value);
#endif
}

// One atomic for each warp, however many of its lanes keep their value.
__global__ void compact(const int* x, int* kept, int* count, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x, lane = threadIdx.x % 32, first;
    if (i >= n || x[i] <= 0) return;
    unsigned active = __activemask();
    int leader = __ffs(active) - 1;
    if (lane == leader) first = atomicAdd(count, __popc(active));
    kept[__shfl_sync(active, first, leader) + __popc(active & ((1u << lane) - 1))] = x[i];
}

__global__ void integer_atomics(const int* x, int* ints, unsigned* counters, unsigned long long* wide) {
    int value = x[blockIdx.x * blockDim.x + threadIdx.x];
    atomicAdd(ints, value);
    atomicSub(ints + 1, value);
    atomicMin(ints + 2, value);
    atomicMax(ints + 3, value);
    atomicAnd(ints + 4, value | 0x0f0f);
    atomicOr(ints + 5, value & 0x0ff0);
    atomicXor(ints + 6, value);
    atomicAdd_system(ints + 8, atomicExch(ints + 7, value));
    atomicInc(counters, 99);
    atomicDec(counters + 1, 99);
    atomicAdd(wide, 1ull << 33);
}

__global__ void float_atomics(const float* x, float* sum, double* wide_sum, float* largest) {
    float value = x[blockIdx.x * blockDim.x + threadIdx.x];
    atomicAdd(sum, value);
    atomicAdd(wide_sum, value);
    int *bits = (int*)largest, seen = *bits, assumed;
    do {
        assumed = seen;
        seen = atomicCAS(bits, assumed, __float_as_int(fmaxf(value, __int_as_float(assumed))));
    } while (seen != assumed);
}

__global__ void count_under_lock(int* lock, volatile int* count) {
    while (atomicCAS(lock, 0, 1) != 0) {
    }
    __threadfence();
    *count = *count + 1;
    __threadfence();
    atomicExch(lock, 0);
}

// The first warp spins until the last thread of the block has written.
__global__ void wait_for_last_thread(int* out, bool use_atomics) {
    __shared__ int flag;
    if (threadIdx.x == 0) flag = 0;
    __syncthreads();
    if (threadIdx.x == blockDim.x - 1) atomicExch(&flag, 7);
    if (threadIdx.x >= 32) return;
    int seen;
    do {
        seen = use_atomics ? atomicAdd(&flag, 0) : *(volatile int*)&flag;
    } while (!seen);
    out[threadIdx.x] = seen;
}

__device__ __noinline__ int fibonacci(int n) { return n < 2 ? n : fibonacci(n - 1) + fibonacci(n - 2); }

// Each thread's array is its own, and lives through a barrier.
__global__ void large_frames(int* out, int index) {
    int mine[30000];
    for (int i = 0; i < 30000; ++i) mine[i] = i + threadIdx.x;
    __syncthreads();
    out[threadIdx.x] = mine[index] + mine[29999 - index] + fibonacci(index);
}

__global__ void local_tables(const int* keys, int* out) {
    int i = blockIdx.x * blockDim.x + threadIdx.x, table[4] = {i, 2 * i, 3 * i, 4 * i};
    table[keys[i] % 4] = -1;
    out[i] = table[keys[i] / 4];
}

__global__ void __launch_bounds__(64, 2) bounded(int* out) { out[threadIdx.x] = blockDim.x; }

__global__ void sleep_for(unsigned nanoseconds, long long* ticks) {
    long long start = clock64();
    __nanosleep(nanoseconds);
    ticks[threadIdx.x] = clock64() - start;
}

__global__ void greet(float x) {
    printf("block %d thread %u: %.2f %s %lld%%\n", blockIdx.x, threadIdx.x, x, "text", 1ll << 40);
    if (blockIdx.x + threadIdx.x == 0) printf("plain\n");
}

__global__ void assert_below(int limit) { assert(threadIdx.x < limit); }

__global__ void trap_after_barrier(int thread) {
    __syncthreads();
    if (threadIdx.x == thread) __trap();
}
