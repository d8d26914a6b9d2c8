"""NVIDIA's header libraries, which are written in inline PTX, with the checker off and on."""

from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import rtcore as rt
from conformance.kernels import Kernels


@pytest.fixture(scope="module")
def module(cpu):
    return cpu.compile(Path(__file__).with_name("libraries.cu"))


@pytest.fixture(params=[nullcontext, rt.check_kernels], ids=["unchecked", "checked"])
def kernels(cpu, module, request):
    with request.param():
        yield Kernels(cpu, module)


def test_cub(kernels):
    keys = np.random.default_rng(0).integers(-(10**6), 10**6, (3, 128), "int32")
    expected, before, total = np.sort(keys), np.zeros_like(keys), np.zeros(1, "int32")
    kernels.run("sort_scan_and_sum", 3, 64, keys, before, total)
    assert_array_equal(keys, expected)
    assert_array_equal(before, expected.cumsum(axis=1) - expected)
    assert total[0] == expected.sum()


def test_cuda_atomic(kernels):
    state = np.zeros(3, "int32")
    kernels.run("count_under_lock", 3, 40, state)
    assert state.tolist() == [0, 120, 39]


def test_cooperative_groups(kernels):
    out, t = np.zeros((128, 3), "int32"), np.arange(128)
    kernels.run("groups", 1, 128, out)
    assert_array_equal(out[:, 0], t.reshape(2, 64).sum(axis=1).repeat(64))
    assert out[:, 1].tolist() == [((t // 32 == i // 32) & (t % 5 == i % 5)).sum() for i in t]
    assert_array_equal(out[::4, 2], t[::4] // 32 * 32 + 28)


def test_intrinsics(kernels):
    words, turns = np.array([0x01FF_1000, 0x0302_08FF, 0, 0], "uint32"), np.array([100.125], "float32")
    kernels.run("intrinsics", 1, 1, words, turns)
    assert words.tolist() == [0x02FD_08FF, 2 + 0xFD + 8 + 0xFF, 0x103 + 0x701, 0x0401_18FF]
    assert turns[0] == pytest.approx(0.5**0.5, abs=1e-6)
