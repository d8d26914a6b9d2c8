// Kernels for the checker. A comment at the end of a line names it for the tests.

__global__ void shift(float* out, const float* x, int by) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < 1000) out[i] = x[i + by];  // shift
}

__global__ void poke(int* x, long long at) { x[at] = 1; }  // poke
__global__ void poke_bytes(char* x, int at) { *(int*)(x + at) = 1; }

struct Pair {
    int *first, *second;
};
__global__ void poke_field(Pair pair, int at) { pair.second[at] = 1; }
__global__ void poke_table(int* const* table, int at) { table[1][at] = 1; }

__device__ __noinline__ void set(int* x, int at) { x[at] = 1; }  // set
__global__ void poke_in_call(int* x, int at) { set(x, at); }

__device__ int counters[8];
__constant__ int constants[8];
__global__ void poke_variable(int* x, int at) { counters[at] = *x; }
__global__ void poke_constant(int* x, int at) { set(constants, at); }

__global__ void poke_heap(int* x, int at) {
    int* block = (int*)malloc(32);
    set(block, at);
    free(block);
}

__device__ __noinline__ void release(int* block) { free(block); }
__global__ void misuse_heap(int* x, int how) {
    int* block = (int*)malloc(32);
    release(block);
    if (how == 0) set(block, 1);
    else release(how == 1 ? block : x);
}

__global__ void poke_shared(int* x, int at) {
    __shared__ int first[8], second[8];
    second[threadIdx.x] = 2, first[at] = 1;
    __syncthreads();
    *x = first[*x + at] + second[*x];
}

__global__ void poke_local(int* x, int at) {
    int own[8] = {};
    own[at] = 1;
    *x = own[*x];
}

// Each thread below `writers` writes a slot, and each thread then reads the slot `distance` further on.
__global__ void pass_on(int* out, int writers, int distance, int wait) {
    __shared__ int slots[128];
    int t = threadIdx.x;
    if (t < writers) slots[t] = t;  // fill
    if (wait == 1) __syncwarp();
    if (wait == 2) __syncthreads();
    if (wait == 3) asm volatile("bar.sync %0, 64;" ::"r"(1 + t / 64) : "memory");
    if (wait == 4) __syncwarp(0xffffu << (t & 16));
    out[blockIdx.x * blockDim.x + t] = slots[t ^ distance];  // take
}

__global__ void overwrite_too_soon(int* out, int reader, int writer) {
    __shared__ int slots[64];
    int t = threadIdx.x;
    slots[t] = t;
    __syncthreads();
    if (t / 32 == reader) out[t] = slots[t % 32 + out[t]];  // early
    if (t / 32 == writer) slots[(t + 1) % 32] = -1;         // late
}

__global__ void write_together(int* x, int step, int how) {
    int value = 7 + step * (blockIdx.x + threadIdx.x);
    if (how == 0) *x = value;  // together
    if (how == 1) *(volatile int*)x = value;
    if (how == 2) atomicAdd(x, value);
    if (how == 3) ((char*)x)[blockIdx.x + threadIdx.x] = value;
}

__global__ void smooth_in_place(float* x) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    x[i] += x[i ^ blockDim.x];
}

// Thread 0 of the first block hands a number to the second block.
__global__ void hand_over(int* data, int* flag, int* out, bool fence) {
    if (blockIdx.x == 0) {
        *data = 5;
        if (fence) __threadfence();
        atomicExch(flag, 1);
    } else if (atomicAdd(flag, 0)) {
        *out = *data;
    }
}

__global__ void skip_barrier(int* out, int count) {
    if (threadIdx.x < count) __syncthreads();  // skipped
    out[threadIdx.x] = 1;
}

__global__ void two_barriers(int* out, int count) {
    __shared__ int slots[64];
    if (threadIdx.x < count) {
        slots[threadIdx.x] = 1;
        __syncthreads();
        out[threadIdx.x] = slots[0];
    } else {
        atomicAdd(out + threadIdx.x, 2);
        __syncthreads();
        atomicAdd(out + threadIdx.x, 2);
    }
}

// A compiler may give the two ways one store at the end, so that the threads which return seem to go on.
__global__ void return_early(int* out, int count) {
    __shared__ int slots[64];
    int t = threadIdx.x;
    if (t >= count) {
        out[t] = 0;
        return;
    }
    slots[t] = t;
    __syncthreads();
    out[t] = slots[count - 1 - t];
}

__device__ __noinline__ int skip_in_call(int count) {
    if (threadIdx.x < count) __syncthreads();
    return count;
}
__global__ void skip_barrier_in_call(int* out, int count) { out[threadIdx.x] = skip_in_call(count); }

__global__ void uneven_loop(int* out, int count) {
    for (int i = threadIdx.x; i < count; i += 64) __syncthreads();
    out[threadIdx.x] = 1;
}

__global__ void return_from_loop(int* out, int count) {
    __shared__ int slots[64];
    int sum = 0;
#pragma unroll 1
    for (int turn = 0; turn < count; ++turn) {
        slots[threadIdx.x] = turn;
        __syncthreads();
        sum += slots[63];
        __syncthreads();
        if (threadIdx.x == turn) {
            out[threadIdx.x] = -1;
            return;
        }
    }
    out[threadIdx.x] = sum;
}

// The compiler reads all four with one load.
__global__ void three_of_four(int* out) {
    __shared__ __align__(16) int slots[4];
    if (threadIdx.x < 3) slots[threadIdx.x] = 1;
    __syncthreads();
    *out = slots[0] + slots[1] + slots[2];
}

__device__ __noinline__ int* past(int* x, int by) { return x + by; }
__device__ __noinline__ int first_of(Pair pair) { return *pair.first; }
__global__ void peek_in_calls(int* out, int* x, int at) { *out = first_of({past(x, at), out}); }

// The pointers go through local memory.
__global__ void poke_either(int* x, int* y, int which, int at) {
    int* volatile both[2] = {x, y};
    both[which][at] = 1;
}

__global__ void poke_raw(const unsigned long long* addresses, int at) { ((int*)addresses[0])[at] = 1; }

__global__ void print(const char* text, long long at, int precision) { printf("[%.*s]", precision, text + at); }

__device__ __noinline__ void only_wait() { __syncthreads(); }
__global__ void skip_call_of_barrier(int* out, int count) {
    if (threadIdx.x < count) only_wait();
    out[threadIdx.x] = 1;
}

__device__ __noinline__ void wait_below(int count) {
    if (threadIdx.x < count) __syncthreads();
}
__global__ void leave_call_before_barrier(int* out, int count) {
    wait_below(count);
    out[threadIdx.x] = 1;
}
__global__ void return_after_call(int* out, int count) {
    out[threadIdx.x] = 0;
    wait_below(count);
    if (threadIdx.x < count) out[threadIdx.x] = 1;
}

#define LEAVE_IF(condition)       \
    if (condition) {              \
        out[threadIdx.x] = 0;     \
        return;                   \
    }
__global__ void return_in_macro(int* out, int count) {
    __shared__ int slots[64];
    LEAVE_IF(threadIdx.x >= count)
    slots[threadIdx.x] = 1;
    __syncthreads();
    out[threadIdx.x] = slots[count - 1 - threadIdx.x];
}

__device__ void put(int* out, int at, int value) { out[at] = value; }
__global__ void return_a_call(int* out, int count) {
    __shared__ int slots[64];
    int t = threadIdx.x;
    if (t >= count) return put(out, t, 0);
    slots[t] = t;
    __syncthreads();
    put(out, t, slots[count - 1 - t]);
}

__global__ void skip_barrier_beside_a_comment(int* out, int count) {
    __shared__ int slots[64];
    int t = threadIdx.x, value = 0;
    slots[t] = t;
    if (t < count) {  // there is no return; here
        __syncthreads();
        value = slots[t];
    }
    out[t] = value;
}

__global__ void sum_three_of_four(float* out, const float* x, int by) {
    float4 value = ((const float4*)(x + by))[threadIdx.x];
    out[threadIdx.x] = value.x + value.y + value.z;
}

__global__ void histogram(int* out, bool in_shared, bool waits) {
    __shared__ int shared_bins[32];
    int *bins = in_shared ? shared_bins : out, t = threadIdx.x;
    if (t < 32) bins[t] = 0;  // clear
    if (waits) __syncthreads();
    atomicAdd(bins + t % 32, 1);
}

__global__ void relay(int* out, bool by_warps) {
    __shared__ int slots[96];
    int t = threadIdx.x;
    slots[t] = t;
    if (by_warps) {
        if (t < 64) asm volatile("bar.sync 1, 64;" ::: "memory");
        if (t >= 32) asm volatile("bar.sync 2, 64;" ::: "memory");
        if (t >= 64) out[t] = slots[t - 64];
    } else {
        __syncwarp(0xfu << (t & 28));
        __syncwarp(0x11111111u << (t & 3));
        out[t] = slots[t ^ 31];
    }
}

__global__ void poll_with_zero(int* flag) {
    if (threadIdx.x == 0) while (!atomicAdd(flag, 0)) {}
    if (threadIdx.x == 32) *flag = 1;
}
