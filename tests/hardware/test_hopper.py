"""Clusters, cooperative and dependent launches, and TMA, with kernels that the simulator cannot run."""

from pathlib import Path

import numpy as np
import pytest

import rtcore as rt
import simcuda
from conformance.support import Gate, replay

SOURCE = Path(__file__).with_name("hopper.cu")
NAMES = {"rotate", "produce", "consume", "load_tile", "store_tile"}
BOX = ROWS, COLUMNS = 8, 32
MATRIX = np.arange(20 * 96, dtype="float32").reshape(20, 96)


def test_the_kernels_compile_and_only_a_store_writes_through_its_map():
    program = rt.Compiler("sm_90a").compile(SOURCE)
    assert set(program.kernels) == NAMES
    maps = [program._kernel(name).parameters[0] for name in ("load_tile", "store_tile")]
    assert [ctype.written for ctype in maps] == [False, True]


@pytest.fixture(scope="module")
def gpu():
    if simcuda.active() or not rt.devices("cuda") or rt.device("cuda:0").attributes.compute_version < (9, 0):
        pytest.skip("needs a real GPU of compute capability 9.0 or later")
    return rt.device("cuda:0")


@pytest.fixture(scope="module")
def kernel(gpu):
    module = gpu.compile(SOURCE)
    return {name: module[name] for name in NAMES}


@pytest.fixture(params=["eager", "captured"])
def run(request, gpu):
    """Queues `work(stream)` behind a gate, so that its launches are ready together, or replays it."""

    def eager(work):
        stream = gpu.stream()
        with Gate(stream):
            work(stream)
        stream.synchronize()

    def captured(work):
        stream = gpu.stream()
        with stream.capture() as graph:
            work(stream)
        replay(graph, stream)

    return eager if request.param == "eager" else captured


@pytest.mark.parametrize("size", [2, 8])
def test_blocks_of_a_cluster_share_memory(gpu, kernel, run, size):
    values = np.arange(32 * 64, dtype="int32").reshape(-1, size, 64)
    x, out = gpu.upload(values), gpu.zeros(values.shape, "int32")
    run(lambda s: s.launch(kernel["rotate"], 32, 64, x, out, cluster=size))
    np.testing.assert_array_equal(out.numpy(), np.roll(values, -1, axis=1))


def test_a_block_on_each_multiprocessor_meets_at_grid_wide_barriers(gpu, run):
    pass_on = gpu.compile(SOURCE.with_name("cooperative.cu"))["pass_on"]
    values = 100 * np.arange(gpu.attributes.multiprocessor_count, dtype="int32")
    data = gpu.upload(values)
    run(lambda s: s.launch(pass_on, len(values), 128, data, 5, cooperative=True))
    np.testing.assert_array_equal(data.numpy(), np.roll(values, -5) + 5)


@pytest.mark.parametrize("pdl", [False, True])
def test_a_dependent_launch_may_start_early_and_sees_the_result(gpu, kernel, run, pdl):
    started, overlapped, value = (gpu.zeros(1, "int32") for _ in range(3))

    def work(s):
        s.launch(kernel["produce"], 1, 1, started, overlapped, value)
        s.launch(kernel["consume"], 1, 1, started, value, pdl=pdl)

    run(work)
    assert value.numpy()[0] == 42
    if pdl and not overlapped.numpy()[0]:
        pytest.xfail("the driver may overlap the two launches, but did not")
    assert overlapped.numpy()[0] == pdl


def load_tile(gpu, kernel, run, buffer, row, column, **options):
    tiles, out = gpu.tensor_map(buffer, BOX, **options), gpu.zeros(BOX, "float32")
    run(lambda s: s.launch(kernel["load_tile"], 1, ROWS * COLUMNS, tiles, row, column, out))
    return out.numpy()


def test_tma_loads_a_tile_of_a_view(gpu, kernel, run):
    tile = load_tile(gpu, kernel, run, gpu.upload(MATRIX)[::2, 16:], 1, 4, l2_promotion=128)
    np.testing.assert_array_equal(tile, MATRIX[::2, 16:][1:9, 4:36])


@pytest.mark.parametrize("fill_nan", [False, True])
def test_tma_fills_what_lies_outside(gpu, kernel, run, fill_nan):
    expected = np.full(BOX, np.nan if fill_nan else 0, "float32")
    expected[:4, :16] = MATRIX[16:, 80:]
    tile = load_tile(gpu, kernel, run, gpu.upload(MATRIX), 16, 80, fill_nan=fill_nan)
    np.testing.assert_array_equal(tile, expected)


def test_tma_swizzles_chunks_of_16_bytes_by_their_row(gpu, kernel, run):
    chunks = load_tile(gpu, kernel, run, gpu.upload(MATRIX), 0, 0, swizzle=128).reshape(ROWS, 8, 4)
    restored = [chunks[row, np.arange(8) ^ row] for row in range(ROWS)]
    np.testing.assert_array_equal(np.reshape(restored, BOX), MATRIX[:ROWS, :COLUMNS])


def test_tma_stores_a_tile(gpu, kernel, run):
    matrix, expected = gpu.upload(MATRIX), MATRIX.copy()
    tiles = gpu.tensor_map(matrix, BOX)
    run(lambda s: s.launch(kernel["store_tile"], 1, ROWS * COLUMNS, tiles, 2, 8))
    expected[2:10, 8:40] = np.arange(ROWS * COLUMNS).reshape(BOX)
    np.testing.assert_array_equal(matrix.numpy(), expected)
