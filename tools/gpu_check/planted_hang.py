"""For a rehearsal: scripts/gpu-check --add-tests tools/gpu_check/planted_hang.py

The report should show one hung test with its stack, and two that passed.
"""

import ctypes

import rtcore as rt


def test_before_the_hang() -> None:
    assert rt.device("cuda").zeros(2, "int32").numpy().tolist() == [0, 0]


def test_that_deadlocks_with_the_gil_held() -> None:
    rt.device("cuda").synchronize()
    libc, mutex = ctypes.PyDLL(None), ctypes.create_string_buffer(64)
    libc.pthread_mutex_lock(mutex)
    libc.pthread_mutex_lock(mutex)


def test_after_the_hang() -> None:
    assert rt.device("cuda").zeros(2, "int32").numpy().tolist() == [0, 0]
