"""Well-known GPU algorithms, written for a GPU, against NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from conformance.kernels import Kernels

INSTANCES = ("transpose<float>", "transpose<short>", "bitonic_sort<int>", "bitonic_sort<double>")


@pytest.fixture
def kernels(dev):
    return Kernels.from_file(dev, "algorithms.cu", INSTANCES)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def blocks_for(n, block):
    return -(-n // block)


def whole_floats(rng, n):
    """Their sums are exact in any order."""
    return rng.integers(-50, 100, n).astype("float32")


@pytest.mark.parametrize("block", [1, 32, 1024])
def test_block_reduction(kernels, rng, block):
    x = whole_floats(rng, 2500)
    sums = np.zeros(blocks_for(x.size, block), "float32")
    kernels.run("tree_sum", sums.size, block, x, sums, x.size, shared=4 * block)
    assert_array_equal(sums, np.add.reduceat(x, np.arange(0, x.size, block)))


def test_warp_reduction(kernels, rng):
    x, total = whole_floats(rng, 20_001), np.zeros(1, "float32")
    kernels.run("warp_sum", 7, 96, x, total, x.size)
    assert total[0] == x.sum()


def test_reduction_finished_by_the_last_block(kernels, rng):
    for _ in range(2):  # the counter is back at zero for the second launch
        x, total = whole_floats(rng, 9000), np.zeros(1, "float32")
        grid = blocks_for(x.size, 64)
        kernels.run("last_block_sum", grid, 64, x, np.zeros(grid, "float32"), total, x.size)
        assert total[0] == x.sum()


def test_scan(kernels, rng):
    x = rng.integers(-1000, 1000, 10_007, dtype="int32")
    expected = np.cumsum(x)
    totals = np.zeros(blocks_for(x.size, 256), "int32")
    kernels.run("scan_blocks", totals.size, 256, x, totals, x.size)
    kernels.run("scan_blocks", 1, 64, totals, None, totals.size)
    kernels.run("add_block_offsets", totals.size, 256, x, totals, x.size)
    assert_array_equal(x, expected)


def test_histogram(kernels, rng):
    data, counts = rng.binomial(255, 0.4, 50_000).astype("uint8"), np.zeros(256, "uint32")
    kernels.run("histogram", 16, 96, data, counts, data.size)
    assert_array_equal(counts, np.bincount(data, minlength=256))


def test_tiled_matmul(kernels, rng):
    m, n, k = 37, 50, 70
    a, b = rng.standard_normal((m, k), "float32"), rng.standard_normal((k, n), "float32")
    c = np.zeros((m, n), "float32")
    kernels.run("matmul", (blocks_for(n, 16), blocks_for(m, 16)), (16, 16), a, b, c, m, n, k)
    assert_allclose(c, a.astype("float64") @ b, atol=1e-4)


@pytest.mark.parametrize(("ctype", "dtype"), [("float", "float32"), ("short", "int16")])
def test_transpose(kernels, ctype, dtype):
    x, out = np.arange(70 * 45, dtype=dtype).reshape(70, 45), np.zeros((45, 70), dtype)
    kernels.run(f"transpose<{ctype}>", (2, 3), (32, 8), x, out, 70, 45)
    assert_array_equal(out, x.T)


def test_softmax(kernels, rng):
    x = 500 + 3 * rng.standard_normal((9, 333), "float32")
    y = np.zeros_like(x)
    kernels.run("softmax", 9, 128, x, y, 333)
    weights = np.exp(x.astype("float64") - x.max(axis=1, keepdims=True))
    assert_allclose(y, weights / weights.sum(axis=1, keepdims=True), rtol=2e-5)


def test_layer_norm(kernels, rng):
    x = 5 + rng.standard_normal((6, 772), "float32")
    gamma, beta = rng.standard_normal((2, 772), "float32")
    y = np.zeros_like(x)
    kernels.run("layer_norm", 6, 128, x, gamma, beta, y, 772, 1e-5)
    wide = x.astype("float64")
    normal = (wide - wide.mean(axis=1, keepdims=True)) / np.sqrt(wide.var(axis=1, keepdims=True) + 1e-5)
    assert_allclose(y, normal * gamma + beta, atol=2e-5)


@pytest.mark.parametrize(("ctype", "dtype", "block"), [("int", "int32", 1024), ("double", "float64", 64)])
def test_bitonic_sort(kernels, rng, ctype, dtype, block):
    keys = rng.uniform(-300, 300, (3, block)).astype(dtype)
    expected = np.sort(keys)
    kernels.run(f"bitonic_sort<{ctype}>", 3, block, keys, shared=block * keys.itemsize)
    assert_array_equal(keys, expected)
