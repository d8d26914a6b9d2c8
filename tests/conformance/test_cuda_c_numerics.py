"""Math functions, intrinsics, half and bfloat16."""

import math

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from conformance.kernels import Kernels

PAIRS = {"half": "half2", "nv_bfloat16": "nv_bfloat162"}
SMALL_INSTANCES = [
    *(f"{name}<{ctype}>" for name in ("widen", "narrow", "arithmetic") for ctype in PAIRS),
    *(f"pairs<{pair}, {ctype}>" for ctype, pair in PAIRS.items()),
]
each_small_float = pytest.mark.parametrize(
    ("ctype", "dtype"), [("half", np.float16), ("nv_bfloat16", ml_dtypes.bfloat16)]
)


@pytest.fixture
def kernels(dev):
    return Kernels.from_file(dev, "numerics.cu", ("overloads<float>", "overloads<double>"))


@pytest.fixture
def small(dev):
    return Kernels.from_file(dev, "small_floats.cu", SMALL_INSTANCES)


@pytest.fixture
def rng():
    return np.random.default_rng(3)


@pytest.mark.parametrize(("ctype", "dtype"), [("float", "float32"), ("double", "float64")])
def test_math_overloads(kernels, rng, ctype, dtype):
    xs, ys = rng.uniform(0.01, 0.99, 200).astype(dtype), rng.uniform(-3, 3, 200).astype(dtype)
    x, y = xs.astype("float64"), ys.astype("float64")
    erf, erfc, lgamma = map(np.vectorize, (math.erf, math.erfc, math.lgamma))
    expected = [
        *(np.sqrt(x), x**-0.5, np.cbrt(y), np.exp(y), np.exp2(y), np.expm1(y), np.log(x), np.log2(x)),
        *(np.log1p(x), x**y, y**3, np.sin(y), np.cos(y), np.tanh(y), np.arctan2(y, x), np.arcsin(x), erf(y)),
        *(lgamma(x), np.hypot(x, y), np.fmod(y, x), abs(y), np.floor(y), np.rint(y), x * y + x),
        *(np.copysign(x, y), np.sin(np.pi * y), np.cos(np.pi * y), 2 * x - 1, x),
        *(np.exp(y * y) * erfc(y), np.i0(y)),
    ]
    out = np.zeros((200, len(expected)), dtype)
    kernels.run(f"overloads<{ctype}>", 1, 200, xs, ys, out)
    tolerance = 32 * np.finfo(dtype).eps
    assert_allclose(out.T, expected, rtol=tolerance, atol=tolerance)


def test_fast_math_intrinsics(kernels, rng):
    x = rng.uniform(0.05, 1, 100).astype("float32")
    expected = [np.exp(x), np.log(x), np.log2(x), np.sin(x), np.cos(x), x**1.5, 1 / x]
    expected += [np.clip(3 * x - 1, 0, 1), x**-0.5, 1 / x, np.sqrt(x), np.sqrt(x * x + 5)]
    out = np.zeros((100, len(expected)), "float32")
    kernels.run("fast_forms", 1, 100, x, out)
    assert_allclose(out.T, expected, rtol=2e-6, atol=2e-6)


def test_min_and_max_ignore_a_nan(kernels):
    x, y = np.array([[1, np.nan, 2, np.nan, -np.inf], [-1, 3, np.nan, np.nan, 0]], "float32")
    out = np.zeros((5, 4), "float32")
    kernels.run("min_max", 1, 5, x, y, out)
    assert_array_equal(out.T, [np.fmin(x, y), np.fmax(x, y)] * 2)


def test_min_and_max_of_mixed_signs_compare_as_unsigned(kernels):
    out = np.zeros(5, "int64")
    kernels.run("mixed_min_max", 1, 1, -1, 5, -(2**40), out)
    assert list(out) == [-1, 5, 2**32 - 1, -(2**40), 2**40]


def test_rounding_intrinsics(kernels):
    out = np.zeros(9, "float32")
    kernels.run("directed", 1, 1, 1.0, 1e-10, 2**24 + 1, out)
    unfused, fused = 2**-11, 2**-11 + 2**-24
    assert list(out) == [1, 1 + 2**-23, -1 - 2**-23, 1 - 2**-24, 2**24, 2**24 + 2, unfused, fused, 1]


def test_conversion_intrinsics_saturate(kernels):
    x = np.array([2.5, -2.5, 3.5, 3e9, -3e9, 1e20, np.inf, np.nan], "float32")
    out = np.zeros((8, 5), "int64")
    kernels.run("to_integers", 1, 8, x, out)
    wide = np.nan_to_num(x.astype("float64"))
    signed = [np.clip(whole(wide), -(2**31), 2**31 - 1) for whole in (np.rint, np.trunc, np.ceil, np.floor)]
    assert_array_equal(out.T, [*signed, np.clip(np.trunc(wide), 0, 2**32 - 1)])


def expected_bits(x, y):
    wide, swapped = x << 32 | y, y << 32 | x
    signed_x, signed_y = (value - (value >> 31 << 32) for value in (x, y))
    pool = swapped.to_bytes(8, "little")
    results = [
        *(x.bit_count(), wide.bit_count(), 32 - x.bit_length(), 64 - wide.bit_length()),
        *((x & -x).bit_length(), (wide & -wide).bit_length()),
        *(int(f"{x:032b}"[::-1], 2), int(f"{y:032b}"[::-1], 2)),
        *(x * y >> 32, signed_x * signed_y >> 32, wide * wide >> 64, (x & 0xFFFFFF) * (y & 0xFFFFFF)),
        int.from_bytes(bytes(pool[i] for i in (0, 5, 2, 7)), "little"),
        *(swapped << 5 >> 32, swapped >> 5, abs(x - y) + 1),
        *(1 + sum(pool[i] * pool[i + 4] for i in range(4)), x & 0x3FFFFFFF),
    ]
    return [result % 2**32 for result in results]


def test_bit_intrinsics(kernels, rng):
    x, y = rng.integers(0, 2**32, (2, 64), dtype="uint32")
    x[:4], y[:4] = (0, 0, 2**32 - 1, 2**31), (0, 1, 2**32 - 1, 0)
    expected = list(map(expected_bits, x.tolist(), y.tolist()))
    out = np.zeros_like(expected, "uint32")
    kernels.run("bits", 1, 64, x, y, out)
    assert_array_equal(out, expected)


@each_small_float
def test_every_small_float_widens_exactly(small, ctype, dtype):
    x, out = np.arange(2**16, dtype="uint16").view(dtype), np.zeros(2**16, "float32")
    small.run(f"widen<{ctype}>", 256, 256, x, out)
    assert_array_equal(out, x.astype("float32"))


@each_small_float
def test_narrowing_rounds_to_even_at_every_boundary(small, ctype, dtype):
    with np.errstate(all="ignore"):
        exact = np.arange(2**15, dtype="uint16").view(dtype).astype("float64")
        ties = ((exact[:-1] + exact[1:]) / 2).astype("float32")
        up = np.float32(np.inf)
        extremes = np.array([65519.99, 65520, 3.4e38], "float32")
        x = np.concatenate([ties, -ties, np.nextafter(ties, up), np.nextafter(ties, -up), extremes])
        expected = x.astype(dtype).astype("float32")
    out = np.zeros(x.size, dtype)
    small.run(f"narrow<{ctype}>", x.size // 256 + 1, 256, x, out, x.size)
    assert_array_equal(out.astype("float32"), expected)


@each_small_float
def test_small_float_arithmetic(small, rng, ctype, dtype):
    xs, ys = rng.uniform(-8, 8, (2, 256)).astype(dtype)
    out = np.zeros((256, 8), dtype)
    small.run(f"arithmetic<{ctype}>", 2, 128, xs, ys, 1.5, out)
    x, y = xs.astype("float64"), ys.astype("float64")
    exact = [x + y, x - y, x * 1.5, x * y + 1.5, np.maximum(x, y), np.where(x < y, -x, abs(y))]
    exact += [x[np.arange(256) ^ 1], np.floor(x)]
    assert_array_equal(out.T.astype("float32"), np.array(exact).astype(dtype).astype("float32"))


@each_small_float
def test_pairs_and_atomic_add(small, rng, ctype, dtype):
    x, y = rng.uniform(-8, 8, (2, 200, 2)).astype(dtype)
    products, dots, count = np.zeros_like(x), np.zeros(200, "float32"), np.zeros(2, dtype)
    small.run(f"pairs<{PAIRS[ctype]}, {ctype}>", 4, 50, x, y, products, dots, count)
    expected = (x * y[:, ::-1]).astype("float32")
    assert_array_equal(products.astype("float32"), expected)
    assert_array_equal(dots, expected.sum(axis=1))
    assert list(count) == [200, 0]


def test_half_rounding_modes(small):
    out, whole = np.zeros(6, "float16"), np.zeros(1, "int32")
    small.run("half_rounding", 1, 1, 1.0007, 1 + 2**-11 + 2**-40, out, whole)
    above_one = 1 + 2**-10
    assert out.tolist() == [1, above_one, -1, 65504, above_one, above_one]
    assert whole[0] == 2


def test_classification_and_byte_swaps(kernels):
    x, out = np.array([1.5, -0.0, np.inf, np.nan], "float32"), np.zeros((4, 5), "int32")
    kernels.run("classify", 1, 4, x, out)
    assert_array_equal(out.T, [np.isnan(x), np.isinf(x), np.isfinite(x), np.signbit(x), x.view(">i4")])
