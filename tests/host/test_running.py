"""Faults, and how blocks are run, on the CPU device."""

import random

import numpy as np
import pytest

import rtcore as rt

SOURCE = """__global__ void check(int limit) { assert(threadIdx.x < limit); }
__global__ void trap(int limit) { __syncthreads(); if (threadIdx.x == limit) __trap(); __syncthreads(); }
__global__ void stuck(int limit) { if (threadIdx.x < limit) __syncwarp(); else __syncthreads(); }
__global__ void unlisted(int limit) { __syncwarp((1u << limit) - 1); }
__global__ void count(int* x) { __syncthreads(); atomicAdd(x, 1); }
__global__ void meet(int* arrived, long long patience) {
    if (!patience) return;
    if (blockIdx.x == 0) return __nanosleep(100000);
    atomicAdd(arrived, 1);
    for (long long end = clock64() + patience; atomicAdd(arrived, 0) < 2;) assert(clock64() < end);
}
"""


@pytest.fixture(scope="module")
def module(cpu):
    return cpu.compile(SOURCE, name="faults")


def count_on(stream, module):
    x = module.device.zeros(1, "int32")
    stream.launch(module["count"], 5, 70, x)
    stream.synchronize(timeout=60)
    return x.numpy()[0]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("check", r"thread \(5, 0, 0\): faults\.cu:1: assertion `threadIdx.x < limit` failed"),
        ("trap", r"thread \(5, 0, 0\): __trap"),
        ("stuck", "deadlock: a warp operation with mask 0xffffffff"),
        ("unlisted", "lane 5 is not in the mask 0x0000001f"),
    ],
)
def test_a_fault_ends_only_its_stream(cpu, module, name, message):
    stream, other, later = cpu.stream(), cpu.stream(), cpu.zeros(1, "int32")
    stream.launch(module[name], 3, 32, 5)
    stream.launch(module["count"], 1, 1, later)
    for _ in range(2):
        with pytest.raises(rt.DeviceFaultError, match=message):
            stream.synchronize(timeout=60)
    stream.close()
    assert count_on(other, module) == count_on(cpu.default_stream, module) == 350


def test_the_default_stream_goes_on_after_a_fault(cpu, module):
    with pytest.raises(rt.DeviceFaultError, match="assertion"):
        cpu.default_stream.launch(module["check"], 1, 8, 5)
        cpu.default_stream.synchronize()
    assert count_on(cpu.default_stream, module) == 350


def test_two_threads_run_two_blocks_at_once_even_after_short_launches(cpu, module):
    stream, arrived = cpu.stream(dispatcher=rt.ThreadDispatcher(2)), cpu.zeros(1, "int32")
    for _ in range(5):
        stream.launch(module["meet"], 3, 1, arrived, 0)
    stream.launch(module["meet"], 3, 1, arrived, 60 * 10**9)
    stream.synchronize()
    assert arrived.numpy()[0] == 2


def test_conversions_and_shifts_are_a_gpus_in_any_syntax(cpu):
    module = cpu.compile("""struct Bits { unsigned low : 9; };
        __device__ int sum(int a, int b, int c) { return a + b + c; }
        __global__ void k(int* x, int n, float real) {
            Bits bits{1};
            bits.low <<= n;
            x[0] = sum(bits.low, abs(n), abs(n));
            x[1] = 0;
            x[1] += real;
        }""")
    x = cpu.zeros(2, "int32")
    for n, real, expected in ((3, 1e20, [14, 2**31 - 1]), (35, -1e20, [70, -(2**31)])):
        cpu.default_stream.launch(module["k"], 1, 1, x, n, real)
        assert np.array_equal(x.numpy(), expected)


WAITS = """__device__ __noinline__ int peek(volatile int* flag) { return *flag; }
__global__ void wait(int* flag, unsigned* out, int how) {
    if (threadIdx.x == 63) atomicExch(flag, 1);
    if (threadIdx.x == 0 && how == 0) while (!peek(flag)) {}
    if (threadIdx.x == 0 && how == 1) while (!*flag) __threadfence();
    if (threadIdx.x == 0 && how == 2) while (!__ldcg(flag)) {}
    __syncwarp();
    out[threadIdx.x] = __activemask();
}
__global__ void odds(unsigned long long* out, float nan) {
    unsigned short half;
    asm("mov.b64 %0, {%%tid.x, %%ntid.x};" : "=l"(out[threadIdx.x]));
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(nan));
    out[2] = half;
    if (threadIdx.x == 0) printf("%.*f", -1, 1.5);
}"""


@pytest.mark.parametrize("how", range(3), ids=["with a call", "with a fence", "past the cache"])
def test_a_spin_loop_lets_others_run_and_its_warp_meets_again(cpu, how):
    stream, out = cpu.stream(), cpu.zeros(64, "uint32")
    stream.launch(cpu.compile(WAITS)["wait"], 1, 64, cpu.zeros(1, "int32"), out, how)
    stream.synchronize(timeout=60)
    assert (out.numpy() == 0xFFFFFFFF).all()


def test_packed_special_registers_a_half_nan_and_a_negative_precision(cpu, capfd):
    out = cpu.zeros(3, "uint64")
    cpu.default_stream.launch(cpu.compile(WAITS)["odds"], 1, 2, out, -np.nan)
    assert out.numpy().tolist() == [2 << 32, 2 << 32 | 1, 0x7FFF] and capfd.readouterr().out == "1.500000"


@pytest.mark.parametrize("alignment", [128, 1024])
def test_a_local_array_has_the_alignment_that_it_asks_for(cpu, alignment):
    module = cpu.compile(f"""
        __device__ __noinline__ long long remainder_of(char* bytes) {{
            *bytes = threadIdx.x;
            return (long long)bytes % {alignment};
        }}
        __device__ __noinline__ long long nested() {{
            alignas({alignment}) char bytes[8];
            return remainder_of(bytes);
        }}
        __global__ void k(long long* out) {{
            alignas({alignment}) char bytes[8];
            out[threadIdx.x] = remainder_of(bytes) + nested();
            __syncthreads();
            out[threadIdx.x] += *bytes;
        }}""")
    out = cpu.zeros(70, "int64")
    with rt.check_kernels():
        cpu.default_stream.launch(module["k"], 1, 70, out)
    assert out.numpy().tolist() == list(range(70))


WIDE = """__global__ void divide(unsigned long long* numbers) {
    unsigned __int128* own = (unsigned __int128*)numbers + 4 * threadIdx.x;
    unsigned __int128 a = own[0], b = own[1];
    own[0] = a / b, own[1] = a % b, own[2] = a - b, own[3] = -(__int128)a / (__int128)b;
}"""


def test_integers_of_128_bits(cpu):
    draw = random.Random(0)
    pairs = [(100, 7), *([draw.getrandbits(draw.randint(1, 127)) | 1 for _ in "ab"] for _ in range(255))]

    def packed(rows):
        return b"".join((each % (1 << 128)).to_bytes(16, "little") for row in rows for each in row)

    numbers = cpu.upload(np.frombuffer(packed((a, b, 0, 0) for a, b in pairs), "uint64"))
    cpu.default_stream.launch(cpu.compile(WIDE)["divide"], 1, len(pairs), numbers)
    assert numbers.numpy().tobytes() == packed((a // b, a % b, a - b, -(a // b)) for a, b in pairs)


TILES = """__global__ void visit(int* visits) {
    int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y * blockDim.y + threadIdx.y;
    visits[(threadIdx.z * gridDim.y * blockDim.y + y) * gridDim.x * blockDim.x + x] += x + 1000 * y + 1;
}"""


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("block", [(32, 8, 1), (96, 3, 2), (64, 1, 1), (16, 4, 1)])
def test_each_thread_of_each_tile_runs_once(cpu, block, threads):
    visits = cpu.zeros((block[2], 3 * block[1], 7 * block[0]), "int32")
    stream = cpu.stream(dispatcher=rt.ThreadDispatcher(threads))
    stream.launch(cpu.compile(TILES)["visit"], (7, 3), block, visits)
    _, y, x = np.indices(visits.shape)
    assert np.array_equal(visits.numpy(), x + 1000 * y + 1)


NAPS = """__global__ void nap(int* order) {
    if (threadIdx.x % 2 == 0) __nanosleep(1000000);
    order[1 + threadIdx.x] = atomicAdd(order, 1);
}"""


def test_other_threads_run_while_one_sleeps(cpu):
    order = cpu.zeros(3, "int32")
    cpu.default_stream.launch(cpu.compile(NAPS)["nap"], 1, 2, order)
    assert order.numpy().tolist() == [2, 1, 0]


@pytest.mark.parametrize(
    ("constant", "value"),
    [("~0U >> 60", 15), ("~0 >> 60", 15), ("-8 >> 1", -4), ("-7 / 2", -3), ("-1 / 2U", (1 << 63) - 1)],
)
def test_a_constant_is_signed_or_unsigned_as_ptx_says(cpu, constant, value):
    text = f""".version 8.0
        .target sm_80
        .address_size 64
        .visible .entry k(.param .u64 out) {{
            .reg .b64 %out; ld.param.u64 %out, [out]; st.global.b64 [%out], ({constant}); ret;
        }}"""
    out = cpu.zeros(1, "int64")
    cpu.default_stream.launch(cpu.load(text)["k"], 1, 1, out)
    assert out.numpy()[0] == value
