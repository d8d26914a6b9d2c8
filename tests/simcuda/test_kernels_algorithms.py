"""Kernels whose threads work together, as GPU programmers write them, against NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from simcuda.kernels.harness import Module

SOURCE = r"""
#define KERNEL extern "C" __global__ void
constexpr unsigned FULL = 0xffffffff;

template <class Op>
__device__ float block_reduce(float value, float identity, Op op) {
    __shared__ float partial[32];
    for (int step = 16; step; step /= 2) value = op(value, __shfl_down_sync(FULL, value, step));
    __syncthreads();
    if (threadIdx.x % 32 == 0) partial[threadIdx.x / 32] = value;
    __syncthreads();
    value = threadIdx.x % 32 < blockDim.x / 32 ? partial[threadIdx.x % 32] : identity;
    for (int step = 16; step; step /= 2) value = op(value, __shfl_xor_sync(FULL, value, step));
    return value;
}
__device__ float block_sum(float v) { return block_reduce(v, 0, [](float a, float b) { return a + b; }); }

KERNEL sum(const float4* x, float* total, int n) {
    float own = 0;
    for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += gridDim.x * blockDim.x) {
        float4 v = __ldg(x + i);
        own += v.x + v.y + v.z + v.w;
    }
    own = block_sum(own);
    if (threadIdx.x == 0) atomicAdd(total, own);
}

KERNEL scan(int* x) {
    extern __shared__ int totals[];
    int lane = threadIdx.x % 32, warp = threadIdx.x / 32, value = x[threadIdx.x];
    for (int step = 1; step < 32; step *= 2) {
        int below = __shfl_up_sync(FULL, value, step);
        if (lane >= step) value += below;
    }
    if (lane == 31) totals[warp] = value;
    __syncthreads();
    for (int w = 0; w < warp; ++w) value += totals[w];
    x[threadIdx.x] = value;
}

KERNEL histogram(const unsigned char* x, unsigned* bins, int n) {
    __shared__ unsigned own[256];
    own[threadIdx.x] = 0;
    __syncthreads();
    for (int i = blockIdx.x * 256 + threadIdx.x; i < n; i += gridDim.x * 256) atomicAdd(own + x[i], 1);
    __syncthreads();
    atomicAdd(bins + threadIdx.x, own[threadIdx.x]);
}

KERNEL matmul(const float* a, const float* b, float* c, int m, int k, int n) {
    __shared__ float tile_a[16][16], tile_b[16][16];
    int x = threadIdx.x, y = threadIdx.y, row = blockIdx.y * 16 + y, column = blockIdx.x * 16 + x;
    float total = 0;
    for (int at = 0; at < k; at += 16) {
        tile_a[y][x] = row < m && at + x < k ? a[row * k + at + x] : 0;
        tile_b[y][x] = column < n && at + y < k ? b[(at + y) * n + column] : 0;
        __syncthreads();
        for (int i = 0; i < 16; ++i) total += tile_a[y][i] * tile_b[i][x];
        __syncthreads();
    }
    if (row < m && column < n) c[row * n + column] = total;
}

KERNEL transpose(const double* in, double* out, int rows, int columns) {
    __shared__ double tile[32][33];
    int left = blockIdx.x * 32, top = blockIdx.y * 32, x = threadIdx.x;
    for (int y = threadIdx.y; y < 32; y += blockDim.y)
        if (top + y < rows && left + x < columns) tile[y][x] = in[(top + y) * columns + left + x];
    __syncthreads();
    for (int y = threadIdx.y; y < 32; y += blockDim.y)
        if (left + y < columns && top + x < rows) out[(left + y) * rows + top + x] = tile[x][y];
}

KERNEL softmax(float* x, int n) {
    x += blockIdx.x * n;
    float most = -1e30f, total = 0;
    for (int i = threadIdx.x; i < n; i += blockDim.x) most = fmaxf(most, x[i]);
    most = block_reduce(most, -1e30f, [](float a, float b) { return fmaxf(a, b); });
    for (int i = threadIdx.x; i < n; i += blockDim.x) total += x[i] = expf(x[i] - most);
    total = block_sum(total);
    for (int i = threadIdx.x; i < n; i += blockDim.x) x[i] /= total;
}

KERNEL layer_norm(float* x, int n) {
    x += blockIdx.x * n;
    float total = 0, squares = 0;
    for (int i = threadIdx.x; i < n; i += blockDim.x) total += x[i];
    float mean = block_sum(total) / n;
    for (int i = threadIdx.x; i < n; i += blockDim.x) squares += (x[i] - mean) * (x[i] - mean);
    float scale = rsqrtf(block_sum(squares) / n + 1e-5f);
    for (int i = threadIdx.x; i < n; i += blockDim.x) x[i] = (x[i] - mean) * scale;
}

KERNEL bitonic_sort(int* x) {
    extern __shared__ int keys[];
    unsigned i = threadIdx.x;
    keys[i] = x[i];
    __syncthreads();
    for (unsigned run = 2; run <= blockDim.x; run *= 2) {
        for (unsigned step = run / 2; step; step /= 2) {
            unsigned j = i ^ step;
            if (j > i && (keys[i] > keys[j]) == !(i & run)) {
                int kept = keys[i];
                keys[i] = keys[j];
                keys[j] = kept;
            }
            __syncthreads();
        }
    }
    x[i] = keys[i];
}

KERNEL indices(unsigned* out) {
    unsigned block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
    unsigned thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x, lane;
    asm("mov.u32 %0, %%laneid;" : "=r"(lane));
    out[block * blockDim.x * blockDim.y * blockDim.z + thread] = block * 10000 + thread * 100 + lane;
}

KERNEL warp_operations(const int* x, int* out) {
    int lane = threadIdx.x, v = x[lane];
    out += lane;
    out[0 * 32] = __ballot_sync(FULL, v > 0);
    out[1 * 32] = __all_sync(FULL, v > 0) + 2 * __any_sync(FULL, v > 0) + 4 * __uni_sync(FULL, v > 99);
    out[2 * 32] = __match_any_sync(FULL, v);
    out[3 * 32] = __reduce_min_sync(FULL, v);
    out[4 * 32] = __reduce_add_sync(lane < 8 ? 0xff : ~0xff, v);
    out[5 * 32] = __shfl_sync(FULL, v, 3, 8);
    out[6 * 32] = __shfl_down_sync(FULL, v, 3, 16);
    if (lane % 2) out[7 * 32] = __activemask();
    __syncwarp();
    // The two halves meet although they are at different instructions.
    if (lane < 16) asm volatile("shfl.sync.bfly.b32 %0, %1, 16, 31, -1; // low" : "=r"(v) : "r"(v));
    else asm volatile("shfl.sync.bfly.b32 %0, %1, 16, 31, -1; // high" : "=r"(v) : "r"(v));
    out[8 * 32] = v;
}

KERNEL early_exit(int* out, int n) {
    if (threadIdx.x >= n) return;
    int thirds = __syncthreads_count(threadIdx.x % 3 == 0);
    int all = __syncthreads_and(threadIdx.x < n), any = __syncthreads_or(threadIdx.x == 5);
    out[threadIdx.x] = 100 * thirds + 10 * all + any;
}

KERNEL locked_count(int* lock, volatile int* count) {
    while (atomicCAS(lock, 0, 1)) {}
    *count = *count + 1;
    __threadfence();
    atomicExch(lock, 0);
}

KERNEL pass_backwards(int* order) {
    __shared__ volatile int turn;
    if (threadIdx.x == 0) turn = blockDim.x - 1;
    __syncthreads();
    while (turn != threadIdx.x) {}
    order[threadIdx.x] = order[blockDim.x]++;
    turn = turn - 1;
}

KERNEL atomics(int* i, unsigned long long* wide, double* real, float2* pair) {
    int t = blockIdx.x * blockDim.x + threadIdx.x;
    atomicMin(i + 0, t - 50);
    atomicMax((unsigned*)i + 1, t - 1);
    atomicInc((unsigned*)i + 2, 6);
    atomicDec((unsigned*)i + 3, 6);
    atomicOr(i + 4, 1 << t % 9);
    atomicXor(i + 5, t * t);
    atomicAdd(wide, 1ull << 33);
    atomicAdd(real, 0.25);
    atomicAdd(pair, make_float2(1, -2));
}

struct Record { char tag; double weight; short steps[3]; };
__device__ __noinline__ int fibonacci(int n) { return n < 2 ? n : fibonacci(n - 1) + fibonacci(n - 2); }
__device__ __noinline__ int square(int n) { return n * n; }
__device__ __noinline__ Record stepped(Record r, int which) { r.steps[which] += r.tag; return r; }
__device__ __noinline__ void bump(int* anywhere) { *anywhere += 1 + __isShared(anywhere); }
__device__ int (*functions[2])(int) = {fibonacci, square};
__constant__ int primes[4] = {2, 3, 5, 7};
__device__ int seed[2] = {10, 20};
__device__ int* second_seed = seed + 1;

KERNEL calls(char unused, const __grid_constant__ Record record, int* out) {
    __shared__ int in_shared[40];
    int t = threadIdx.x, in_local[4] = {1, 2, 3, 4};
    in_shared[t] = t;
    bump(in_shared + t);
    bump(in_local + t % 4);
    out[0 * 40 + t] = functions[t % 2](t % 13);
    out[1 * 40 + t] = stepped(record, t % 3).steps[1] + record.weight + record.steps[t % 3];
    out[2 * 40 + t] = in_shared[t] + in_local[t % 3];
    out[3 * 40 + t] = primes[t % 4] + *second_seed;
}

KERNEL staged_copy(const int4* in, int4* out) {
    __shared__ int4 stage[32];
    unsigned to = __cvta_generic_to_shared(stage + threadIdx.x);
    asm volatile("cp.async.ca.shared.global [%0], [%1], 16, 12;" ::"r"(to), "l"(in + threadIdx.x));
    asm volatile("cp.async.wait_all;" ::: "memory");
    __syncthreads();
    out[threadIdx.x] = stage[31 - threadIdx.x];
}
"""


# A debug build keeps every call and uses generic addresses, so its PTX is quite different.
@pytest.fixture(scope="module", params=["-lineinfo", "-G"])
def module(request):
    return Module.compile(SOURCE, request.param)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def test_sum(module, rng):
    x, total = rng.integers(-9, 99, 4 * 3001).astype(np.float32), np.zeros(1, np.float32)
    module.run("sum", 5, 192, x, total, 3001)
    assert total[0] == x.sum()


def test_scan(module, rng):
    x = rng.integers(-99, 99, 1024, np.int32)
    expected = x.cumsum()
    module.run("scan", 1, 1024, x, shared=128)
    assert_array_equal(x, expected)


def test_histogram(module, rng):
    x, bins = rng.integers(0, 256, 10_000, np.uint8), np.zeros(256, np.uint32)
    module.run("histogram", 3, 256, x, bins, len(x))
    assert_array_equal(bins, np.bincount(x))


def test_tiled_matmul(module, rng):
    a, b, c = (rng.standard_normal(shape, np.float32) for shape in [(37, 50), (50, 21), (37, 21)])
    module.run("matmul", (2, 3), (16, 16), a, b, c, 37, 50, 21)
    assert_allclose(c, a @ b, atol=1e-4)


def test_transpose(module, rng):
    x, out = rng.random((45, 70)), np.zeros((70, 45))
    module.run("transpose", (3, 2), (32, 8), x, out, 45, 70)
    assert_array_equal(out, x.T)


def test_softmax(module, rng):
    x = 5 * rng.standard_normal((4, 333), np.float32)
    powers = np.exp(x.astype(np.float64))
    module.run("softmax", 4, 128, x, 333)
    assert_allclose(x, powers / powers.sum(1, keepdims=True), rtol=1e-5)


def test_layer_norm(module, rng):
    x = rng.standard_normal((4, 333), np.float32) + 3
    expected = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)
    module.run("layer_norm", 4, 96, x, 333)
    assert_allclose(x, expected, atol=1e-5)


def test_bitonic_sort(module, rng):
    x = rng.integers(-999, 999, 512, np.int32)
    expected = np.sort(x)
    module.run("bitonic_sort", 1, 512, x, shared=x.nbytes)
    assert_array_equal(x, expected)


def test_three_dimensions(module):
    out = np.zeros((24, 45), np.uint32)
    module.run("indices", (2, 3, 4), (5, 3, 3), out)
    block, thread = np.indices(out.shape)
    assert_array_equal(out, block * 10000 + thread * 100 + thread % 32)


def test_warp_operations(module, rng):
    x, out, lane = rng.integers(-3, 4, 32, np.int32), np.zeros((9, 32), np.int32), np.arange(32)
    module.run("warp_operations", 1, 32, x, out)
    expected = [
        (x > 0) @ 2**lane,
        2 + 4,
        (x[:, None] == x) @ 2**lane,
        x.min(),
        np.where(lane < 8, x[:8].sum(), x[8:].sum()),
        x[lane // 8 * 8 + 3],
        x[np.where(lane % 16 < 13, lane + 3, lane)],
        lane % 2 * 0xAAAAAAAA,
        x[lane ^ 16],
    ]
    assert_array_equal(out, np.array(np.broadcast_arrays(*expected)).astype(np.int32))


def test_barriers_do_not_wait_for_threads_that_returned(module):
    out = np.zeros(70, np.int32)
    module.run("early_exit", 1, 256, out, 70)
    assert_array_equal(out, 24 * 100 + 11)


def test_threads_of_one_warp_can_share_a_lock(module):
    lock, count = np.zeros(1, np.int32), np.zeros(1, np.int32)
    module.run("locked_count", 2, 96, lock, count)
    assert count[0] == 192


def test_a_thread_can_spin_on_a_later_thread(module):
    order = np.zeros(71, np.int32)
    module.run("pass_backwards", 1, 70, order)
    assert_array_equal(order[:70], np.arange(70)[::-1])


def test_atomics(module):
    i, wide, real = np.zeros(6, np.int32), np.zeros(1, np.uint64), np.zeros(1)
    pair = np.zeros(2, np.float32)
    module.run("atomics", 3, 50, i, wide, real, pair)
    assert i.tolist() == [-50, -1, 150 % 7, -150 % 7, 511, np.bitwise_xor.reduce(np.arange(150) ** 2)]
    assert (wide[0], real[0], *pair) == (150 << 33, 37.5, 150, -300)


def test_calls_structs_and_variables(module):
    layout = np.dtype([("tag", "i1"), ("weight", "f8"), ("steps", "i2", 3)], align=True)
    record = np.array([(-7, 1000.0, (10, 20, 30))], layout)[0]
    out, t = np.zeros((4, 40), np.int32), np.arange(40)
    module.run("calls", 1, 40, np.int8(0), record, out)
    fibonacci = np.array([0, 1, 1, 2, 3, 5, 8, 13, 21, 34, 55, 89, 144])
    assert_array_equal(out[0], np.where(t % 2, (t % 13) ** 2, fibonacci[t % 13]))
    assert_array_equal(out[1], 20 - 7 * (t % 3 == 1) + 1000 + 10 * (t % 3 + 1))
    assert_array_equal(out[2], t + 2 + t % 3 + 1 + (t % 3 == t % 4))
    assert_array_equal(out[3], np.array([2, 3, 5, 7])[t % 4] + 20)


def test_asynchronous_copy_fills_with_zeros(module, rng):
    x, out = rng.integers(1, 99, (32, 4), np.int32), np.ones((32, 4), np.int32)
    module.run("staged_copy", 1, 32, x, out)
    assert_array_equal(out, x[::-1] * [1, 1, 1, 0])
