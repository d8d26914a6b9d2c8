"""Copies and fills are really carried out, just past the sizes that 32 bits hold."""

import numpy as np
import pytest

import rtcore as rt

WORD = 0x01020304


@pytest.fixture(scope="module")
def memory():
    # NumPy asks for huge pages, which are several times faster to touch for the first time.
    return np.empty(2**32 + 128, "uint8")


@pytest.mark.parametrize("boundary", [2**31, 2**32])
def test_a_copy_and_a_fill_reach_their_last_byte_and_no_further(cpu, memory, boundary):
    nbytes, stream = boundary + 64, cpu.stream()
    target, words = rt.from_dlpack(memory)[:nbytes], memory[:nbytes].view("uint32")
    samples = np.r_[0 : len(words) : 2**16, len(words) - 32 : len(words)]
    memory[nbytes] = 9

    stream.fill(target.view("uint32"), WORD)
    stream.synchronize()
    assert (words[samples] == WORD).all()

    source = np.zeros(len(words), "uint32")  # its untouched pages take no memory
    source[[0, -17, -16, -1]] = 1, 2, 3, 4
    stream.copy(target, rt.from_dlpack(source))
    stream.synchronize()
    assert (words[samples] == source[samples]).all()

    stream.fill(target, 7)
    stream.synchronize()
    assert (words[samples] == 0x07070707).all() and memory[nbytes] == 9
