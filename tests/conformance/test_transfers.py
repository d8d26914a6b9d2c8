"""`copy_many`, `copy_rows` and `dev.pin`."""

import mmap
import weakref

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rtcore as rt
import simcuda
from conformance.support import Gate, eventually, kernels, let_releases_happen, needs_simulator, replay


@settings(max_examples=40)
@given(axis=st.integers(-3, 2), captured=st.booleans(), data=st.data())
def test_copy_rows_is_numpys_indexed_assignment(dev, s, axis, captured, data):
    source = np.arange(60, dtype="int16").reshape(3, 4, 5)
    expected, extent = np.zeros_like(source), source.shape[axis]
    to = data.draw(st.lists(st.integers(0, extent - 1), unique=True))
    start = data.draw(st.lists(st.integers(0, extent - 1), min_size=len(to), max_size=len(to)))
    host, cache = dev.pinned(source.shape, "int16"), dev.upload(source)
    host.array[:] = 0
    if captured:
        with s.capture() as graph:
            s.copy_rows(host, to, cache, start, axis=axis)
        replay(graph, s)
    else:
        s.copy_rows(host, np.array(to, int), cache, start, axis=axis)
    np.moveaxis(expected, axis, 0)[to] = np.moveaxis(source, axis, 0)[start]
    np.testing.assert_array_equal(host.numpy(), expected)


def test_copy_many_takes_views_and_host_arrays_and_keeps_them(dev, s):
    table, host = dev.zeros((3, 4), "int32"), np.zeros(4, "int32")
    other = dev.upload(np.arange(4, dtype="int32"))
    s.copy_many([(table[0], other), (table[1:, 1], np.int32([7, 8])), (host, other), (table[:0], b"")])
    s.copy_many([])
    other.close()
    s.synchronize()
    assert (table.numpy().tolist(), host.tolist()) == (
        [[0, 1, 2, 3], [0, 7, 0, 0], [0, 8, 0, 0]],
        [0, 1, 2, 3],
    )


def test_one_bad_pair_queues_none(dev, s):
    cache, ones = dev.zeros((4, 2), "int32"), dev.upload(np.ones((4, 2), "int32"))
    good, closed = (cache[0], ones[0]), ones[1]
    closed.close()
    for call, error, message in [
        (lambda: s.copy_many([good, (cache[1], ones)]), ValueError, r"sizes(.|\n)*pair 1"),
        (lambda: s.copy_many([good, (cache[1], ones[1].view("float32"))]), TypeError, "float32"),
        (lambda: s.copy_many([good, (cache[:, 1], ones[:, 0])]), ValueError, "destinations overlap"),
        (lambda: s.copy_many([good, (cache[1], cache[0])]), ValueError, "source overlaps"),
        (lambda: s.copy_many([good, (cache[1], closed)]), rt.ClosedError, "pair 1"),
        (lambda: s.copy_many([good, cache]), TypeError, r"\(dst, src\)"),
        (lambda: s.copy_many(cache), TypeError, "list"),
        (lambda: s.copy_rows(cache, [0, 0], ones, [1, 2]), ValueError, "destinations overlap"),
        (lambda: s.copy_rows(cache, [0, 4], ones, [1, 2]), IndexError, "dst_rows has index 4"),
        (lambda: s.copy_rows(cache, [0, 1], ones, [1, -1]), IndexError, "src_rows has index -1"),
        (lambda: s.copy_rows(cache, [0, 1], ones, [1]), ValueError, "2 indices"),
        (lambda: s.copy_rows(cache, [0.0], ones, [1]), TypeError, "integer"),
        (lambda: s.copy_rows(cache, ones[0], ones, [1]), TypeError, "host integers"),
        (lambda: s.copy_rows(cache, range(2**62), ones, [1]), ValueError, "at most"),
        (lambda: s.copy_rows(cache, [0], ones[:, :1], [1]), ValueError, "rows of"),
        (lambda: s.copy_rows(cache, [0], ones, [1], axis=2), ValueError, "axis 2"),
    ]:
        with pytest.raises(error, match=message):
            call()
    s.synchronize()
    assert not cache.numpy().any()


@needs_simulator
def test_288_blocks_are_one_driver_call(cuda):
    cache, host, s = cuda.zeros((32, 16, 64), "uint8"), cuda.pinned((32, 9, 64), "uint8"), cuda.stream()
    pairs = [(host[layer, block], cache[layer, block + 2]) for layer in range(32) for block in range(9)]
    with simcuda.counting_calls() as calls:
        s.copy_many(pairs)
        s.copy_rows(host, range(9), cache, range(2, 11), axis=1)
    assert {name: count for name, count in calls.items() if "Memcpy" in name} == {"cuMemcpyBatchAsync": 2}


def test_the_race_checker_sees_each_row(dev, s):
    cache, host, other = dev.zeros((2, 4, 3), "int32"), dev.pinned((2, 4, 3), "int32"), dev.stream()
    with rt.check_races():
        s.copy_rows(cache, [0, 2], host, [0, 1], axis=1)
        other.fill(cache[:, 1], 0)
        with pytest.raises(rt.RaceError):
            other.fill(cache[1, 2], 0)
    other.synchronize()


def test_pinned_memory_is_the_arrays_own_and_copies_of_it_do_not_block(dev, s):
    array = np.zeros(5001, "int32")[1:]
    alive, pinned, out = weakref.ref(array.base), dev.pin(array), dev.empty(5000, "int32")
    assert (pinned.ptr, pinned.shape, pinned.dtype) == (array.ctypes.data, array.shape, array.dtype)
    with Gate(s):
        s.launch(kernels(dev)["add"], 1, 2, pinned, 3)
        s.copy(out, pinned)
        del array, pinned
        let_releases_happen()
        assert alive() is not None
    assert out.numpy()[:3].tolist() == [3, 3, 0]
    eventually(lambda: alive() is None)


def test_neighbours_parts_and_memory_that_is_pinned_already(dev, s):
    array = np.arange(100, dtype="uint8")
    left, right, part = dev.pin(array[:50]), dev.pin(array[50:]), dev.pin(array[10:20:2])
    own = dev.pinned(4)
    assert dev.pin(own.array).ptr == own.ptr and dev.pin(array[:0]).shape == (0,)
    left.close()
    let_releases_happen()
    assert dev.upload(part).numpy().tolist() == [10, 12, 14, 16, 18]
    if dev.kind == "cuda":
        with pytest.raises(ValueError, match="Pin the whole array"):
            dev.pin(array[40:60])
        with pytest.raises(ValueError, match="only a part"):
            dev.upload(array)
    s.fill(right, 1)
    del part, right
    whole = dev.pin(array)
    s.synchronize()
    assert whole.numpy()[48:52].tolist() == [48, 49, 1, 1]


def test_read_only_memory_is_pinned_as_that(dev, tmp_path):
    (tmp_path / "weights").write_bytes(b"abcd")
    with (tmp_path / "weights").open("rb") as file:
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    for source in (mapped, bytes(mapped)):
        pinned = dev.pin(source)
        assert (pinned.readonly, dev.upload(pinned).numpy().tobytes()) == (True, b"abcd")


@needs_simulator
def test_no_copy_writes_to_memory_that_is_pinned_as_read_only(cuda):
    array, s, ones, other = np.zeros(8, "uint8"), cuda.stream(), cuda.upload(b"\1" * 8), cuda.zeros(8)
    with cuda.pin(memoryview(array).toreadonly()):
        for call in (lambda: s.copy(array, ones), lambda: s.copy_many([(other, ones), (array, ones)])):
            with pytest.raises(ValueError, match="as read-only"):
                call()
    s.copy(array, ones)
    s.synchronize()
    assert array.all() and not other.numpy().any()


def test_what_cannot_be_pinned_says_why(dev):
    for value, error, message in [
        ([1, 2], TypeError, "list"),
        (np.zeros(4)[::-1], ValueError, "negative"),
        (np.zeros(9, "uint8")[1:].view("int32"), ValueError, "aligned"),
        (np.zeros(2, object), TypeError, "objects"),
    ]:
        with pytest.raises(error, match=message):
            dev.pin(value)


@needs_simulator
def test_memory_stays_pinned_under_a_copy_that_names_only_the_array(cuda):
    array, s, out = np.ones(64, "uint8"), cuda.stream(), cuda.empty(64)
    with s.capture() as graph:
        pinned = cuda.pin(array)
        s.copy(out, array)
    cuda.synchronize()
    with simcuda.counting_calls() as calls:
        pinned.close()
        let_releases_happen()
        replay(graph, s)
    assert out.numpy().all() and not calls["cuMemHostUnregister"]
    before = simcuda.call_counts()["cuMemHostUnregister"]
    graph.close()
    eventually(lambda: simcuda.call_counts()["cuMemHostUnregister"] > before)
