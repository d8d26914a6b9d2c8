"""Indices, shared memory, barriers, warps, atomics, printing and faults."""

import ctypes
import operator
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from conformance.kernels import FOLDER, Kernels


@pytest.fixture
def kernels(dev):
    return Kernels.from_file(dev, "execution.cu")


@pytest.fixture
def rng():
    return np.random.default_rng(1)


def lanes_where(flags):
    return sum(1 << lane for lane, flag in enumerate(flags) if flag)


@pytest.mark.parametrize("name", ["indices", "indices_after_fence", "indices_after_barrier"])
@pytest.mark.parametrize(
    ("grid", "block"), [((3, 4, 5), (7, 3, 2)), ((1, 1, 2), (1, 1, 64)), ((2, 1, 1), (1024, 1, 1))]
)
def test_every_thread_of_a_3d_grid_runs_once(kernels, name, grid, block):
    shape = (*grid[::-1], *block[::-1])
    out = np.full((*shape, 6), 9999, "uint32")
    kernels.run(name, grid, block, out)
    assert_array_equal(out, np.moveaxis(np.indices(shape), 0, -1))


@pytest.mark.parametrize(
    ("ctype", "dtype"), [("int", "int32"), ("unsigned", "uint32"), ("long", "int64"), ("size_t", "uint64")]
)
def test_a_bound_check_lets_exactly_its_threads_through(dev, ctype, dtype):
    comparisons = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
    module = dev.compile(
        "".join(
            f"""__global__ void check{number}(int* out, {ctype} n) {{
                {ctype} i = blockIdx.x * blockDim.x + threadIdx.x;
                if (i {sign} n) out[i] += 1 + threadIdx.x;
            }}"""
            for number, sign in enumerate(comparisons)
        )
    )
    least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
    bounds = {least, least + 1, max(least, -1), 0, 1, 36, 37, 38, 110, 111, most // 2 + 1, most - 1, most}
    for number, compare in enumerate(comparisons.values()):
        for n in sorted(bounds):
            out = dev.zeros(112, "int32")
            dev.default_stream.launch(module[f"check{number}"], 3, 37, out, n)
            expected = [(1 + i % 37) * (i < 111 and compare(i, n)) for i in range(112)]
            assert out.numpy().tolist() == expected, (compare.__name__, n)


@pytest.mark.parametrize("count", [64, 15_000])
def test_dynamic_shared_arrays_overlay_each_other(kernels, count):
    out = np.zeros((64, 3), "int32")
    kernels.run("shared_layout", 1, 64, out, count, shared=4 * count)
    words = count - 1 - np.arange(64)
    assert_array_equal(out.T, [words % 256, words, np.full(64, -1)])


def test_barriers_that_count(kernels, rng):
    flags = np.array([np.zeros(70), np.full(70, 4), rng.integers(-1, 2, 70)], "int32")
    out = np.zeros((3, 70, 3), "int32")
    kernels.run("barrier_votes", 3, 70, flags, out)
    for block, row in zip(out, flags, strict=True):
        assert_array_equal(block, [[np.count_nonzero(row), row.all(), row.any()]] * 70)


@pytest.mark.parametrize("n", [0, 1, 45, 255])
def test_threads_may_return_before_a_barrier(kernels, n):
    x = np.arange(256, dtype="int32")
    kernels.run("reverse_first", 1, 256, x, n)
    assert_array_equal(x, [*reversed(range(n)), *range(n, 256)])


def test_syncwarp(kernels):
    x = np.arange(128, dtype="int32")
    kernels.run("rotate_in_warp", 1, 128, x)
    assert_array_equal(x.reshape(4, 32), np.roll(np.arange(128).reshape(4, 32), -1, axis=1))


@pytest.mark.parametrize(("amount", "width"), [(0, 32), (5, 32), (31, 32), (3, 8), (9, 8), (1, 2)])
def test_shuffles(kernels, rng, amount, width):
    x, out = rng.standard_normal(64), np.zeros((64, 4))
    kernels.run("shuffles", 1, (4, 8, 2), x, out, amount, width)
    t = np.arange(64)
    first = t - t % width
    sources = [
        first + amount % width,
        np.where(t - amount >= first, t - amount, t),
        np.where(t + amount < first + width, t + amount, t),
        np.where(t ^ amount < first + width, t ^ amount, t),  # it can read earlier groups, but not later ones
    ]
    assert_array_equal(out.T, x[sources])


def test_divergent_lanes_use_their_own_masks(kernels, rng):
    x = rng.integers(0, 1000, (2, 32), dtype="int32")
    expected = x[:, 1::2].sum(axis=1) + x[:, 30]
    kernels.run("divergent_halves", 1, 64, x)
    assert_array_equal(x.T, [expected] * 32)


def test_votes_matches_and_reductions_with_a_partial_warp(kernels, rng):
    warps = [rng.integers(-1, 3, 32), np.zeros(32, int), np.full(32, -6), rng.integers(1, 3, 11)]
    out = np.zeros((107, 9), "uint32")
    kernels.run("votes", 1, 107, np.concatenate(warps).astype("int32"), out)
    expected = []
    for warp in warps:
        same = bool((warp == warp[0]).all())
        votes = [lanes_where(warp), warp.any(), warp.all(), warp.any() == warp.all()]
        rest = [same * (2**warp.size - 1), same, warp.sum() % 2**32, warp.max() % 2**32]
        expected += [[*votes, lanes_where(warp == value), *rest] for value in warp]
    columns = 7 if kernels.dev.compiler.arch == "sm_75" else 9
    assert_array_equal(out[:, :columns], np.array(expected)[:, :columns])


def test_activemask(kernels, rng):
    x = rng.integers(-100, 100, 1000, dtype="int32")
    kept, count = np.zeros_like(x), np.zeros(1, "int32")
    kernels.run("compact", 8, 128, x, kept, count, x.size)
    assert_array_equal(np.sort(kept[: count[0]]), np.sort(x[x > 0]))


def test_integer_atomics(kernels, rng):
    x = rng.integers(-(2**15), 2**15, 50 * 129, dtype="int32")
    ints = np.array([0, 0, 0, 0, -1, 0, 0, 0, 0], "int32")
    counters, wide = np.zeros(2, "uint32"), np.zeros(1, "uint64")
    kernels.run("integer_atomics", 50, 129, x, ints, counters, wide)
    assert list(ints[:7]) == [x.sum(), -x.sum(), x.min(), x.max(), 0x0F0F, 0x0FF0, np.bitwise_xor.reduce(x)]
    assert ints[7] + ints[8] == x.sum()  # each value was exchanged out once, but for the last
    assert list(counters) == [x.size % 100, -x.size % 100]
    assert wide[0] == x.size << 33


def test_float_atomics_and_a_compare_and_swap_loop(kernels, rng):
    x = rng.integers(-500, 500, 64 * 100).astype("float32")
    total, wide_total, largest = np.zeros(1, "float32"), np.zeros(1), np.full(1, -np.inf, "float32")
    kernels.run("float_atomics", 64, 100, x, total, wide_total, largest)
    assert (total[0], wide_total[0], largest[0]) == (x.sum(), x.sum(), x.max())


def test_spin_lock(kernels):
    count = np.zeros(1, "int32")
    kernels.run("count_under_lock", 6, 40, np.zeros(1, "int32"), count)
    assert count[0] == 240


@pytest.mark.parametrize("use_atomics", [False, True])
def test_a_thread_may_spin_on_another_of_its_block(kernels, use_atomics):
    out = np.zeros(32, "int32")
    kernels.run("wait_for_last_thread", 1, 96, out, use_atomics)
    assert_array_equal(out, 7)


def test_large_local_arrays_and_recursion(kernels):
    out = np.zeros(8, "int32")
    kernels.run("large_frames", 1, 8, out, 6)
    assert_array_equal(out, 29999 + 2 * np.arange(8) + 8)


def test_local_arrays_are_not_shared_between_threads(kernels, rng):
    keys, out = rng.integers(0, 16, 512, dtype="int32"), np.zeros(512, "int32")
    kernels.run("local_tables", 2, 256, keys, out)
    assert_array_equal(out, np.where(keys % 4 == keys // 4, -1, (keys // 4 + 1) * np.arange(512)))


def test_launch_bounds(kernels):
    out = np.zeros(65, "int32")
    kernels.run("bounded", 1, 64, out)
    assert_array_equal(out[:64], 64)
    with pytest.raises(ValueError, match="64"):
        kernels.run("bounded", 1, 65, out)


def test_the_clock_advances_during_a_sleep(kernels):
    ticks = np.zeros(4, "int64")
    kernels.run("sleep_for", 1, 4, 200_000, ticks)
    assert (ticks > 0).all()


def test_printf(kernels, capfd):
    kernels.run("greet", 2, 2, 1.5)
    kernels.dev.synchronize()
    ctypes.CDLL(None).fflush(None)  # CUDA's driver prints through the C library's buffer
    lines = [f"block {block} thread {thread}: 1.50 text {2**40}%" for block in (0, 1) for thread in (0, 1)]
    assert sorted(capfd.readouterr().out.splitlines()) == [*lines, "plain"]


def test_an_assertion_that_holds_and_a_trap_that_is_not_reached(kernels):
    kernels.run("assert_below", 2, 8, 8)
    kernels.run("trap_after_barrier", 2, 8, 8)
    out = np.zeros(1, "int32")
    kernels.run("bounded", 1, 1, out)
    assert out[0] == 1


FAULT = """
import sys, rtcore as rt
spec, program, name = sys.argv[1:]
dev = rt.device(spec)
stream = dev.stream()
stream.launch(dev.load(program)[name], 2, 8, 5)
try:
    stream.synchronize(timeout=30)
except rt.DeviceFaultError as error:
    print("fault", error.code, error.fatal)
"""


@pytest.mark.parametrize(("name", "code"), [("assert_below", 710), ("trap_after_barrier", 719)])
def test_a_fault_raises(dev, tmp_path, name, code):
    """In another process, because on CUDA a fault ends the device."""
    program = tmp_path / "execution.rtp"
    dev.compiler.compile(FOLDER / "execution.cu").save(program)
    command = [sys.executable, "-c", FAULT, f"{dev.kind}:{dev.index}", program, name]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60, check=True)
    assert f"fault {code} True" in done.stdout
