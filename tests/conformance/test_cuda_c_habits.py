"""What C++ leaves open, and code that has only ever run on a GPU counts on."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from conformance.kernels import Kernels


@pytest.fixture
def kernels(dev):
    return Kernels.from_file(dev, "habits.cu")


def test_a_long_shift_moves_every_bit_out(kernels):
    cases = [(x, n) for x in (5, -5) for n in (0, 1, 31, 32, 33, 64, 200)]
    xs, amounts = np.array(cases).T
    out = np.zeros((len(cases), 6), "int64")
    kernels.run("shifts", 1, len(cases), xs.astype("int32"), amounts.astype("uint32"), out)
    word = 2**32
    for (x, n), row in zip(cases, out, strict=True):
        expected = [(2**n - 1) % word, (word - 1) >> n, x >> n, (x << n) % word, x % word >> n, 4**n % 2**64]
        assert list(row) == expected, (x, n)


def test_conversions_to_integers_saturate(kernels):
    xs = np.array([2.9, -2.9, 3e9, -3e9, 1e20, np.inf, -np.inf], "float32")
    ints, out = np.zeros(xs.size, "int32"), np.zeros((xs.size, 12), "int64")
    kernels.run("conversions", 1, xs.size, xs, ints, out)
    whole = np.trunc(xs.astype("float64"))
    signed, unsigned = whole.clip(-(2**31), 2**31 - 1), whole.clip(0, 2**32 - 1)
    assert_array_equal(ints, signed)
    assert_array_equal(
        out.T, [*[signed] * 3, *[unsigned] * 2, whole.clip(0, 9), *[signed] * 3, *[unsigned] * 3]
    )

    out = np.zeros((xs.size, 3), "int64")
    kernels.run("passed_conversions", 1, xs.size, xs, out)
    assert_array_equal(out.T, [unsigned, signed, whole.clip(0, 255)])


def test_arguments_are_evaluated_from_left_to_right(kernels):
    out = np.zeros(7, "int32")
    kernels.run("argument_order", 1, 1, 0, out)
    assert list(out) == [1, 4, 3, 4, 1, 2, 506]


def test_one_buffer_for_two_pointers(kernels):
    x = np.arange(1024, dtype="float32").reshape(-1, 2)
    buffer = kernels.dev.upload(x)
    kernels.run("butterfly", 2, 256, buffer, buffer)
    assert_array_equal(buffer.numpy().T, [x.sum(axis=1), x[:, 0]])


def test_a_warp_moves_together_through_volatile_memory(kernels):
    out = np.zeros(1, "int32")
    kernels.run("lockstep_sum", 1, 64, np.arange(64, dtype="int32") ** 2, out)
    assert out[0] == sum(t * t for t in range(64))


def test_dynamic_shared_memory_through_a_template(kernels):
    x = np.arange(64.0).reshape(8, 8)
    kernels.run("shared_through_a_template", 1, 64, x, shared=x.nbytes)
    assert_array_equal(x.T.ravel(), np.arange(64))


def test_dividing_by_zero_does_not_trap(kernels):
    out = np.array([9, 9, -(2**31)], "int32")
    kernels.run("divide", 1, 3, np.array([2, 0, -1], "int32"), out)
    assert list(out) == [4, -7, -7]
