"""`dev.wrap`, the CUDA array interface and the buffer protocol."""

import gc
import io
import weakref

import numpy as np
import pytest

import rtcore as rt
from conformance.peers import (
    DriverStream,
    InterfaceArray,
    Producer,
    counting,
    on_gpu_with_a_peer,
    stays_false,
)
from conformance.support import (
    Gate,
    eventually,
    isolated,
    kernels,
    let_releases_happen,
    press_ctrl_c_during,
    replay,
    second_gpu,
)

peer = pytest.fixture(on_gpu_with_a_peer, name="peer")


class Owner:
    pass


# dev.wrap


def test_wrap_shares_memory_and_keeps_its_owner_while_anything_uses_it(dev, s):
    memory, owner = counting(dev, 8), Owner()
    alive, buffer = weakref.ref(owner), dev.wrap(memory.ptr + 8, (2, 2), "int32", owner=owner)
    assert (buffer.ptr, buffer.device, buffer.numpy().tolist()) == (memory.ptr + 8, dev, [[2, 3], [4, 5]])
    with Gate(s):
        s.fill(buffer[1], 9)
        del owner, buffer
        let_releases_happen()
        assert alive() is not None
    eventually(lambda: alive() is None)
    assert memory.numpy().tolist() == [0, 1, 2, 3, 9, 9, 6, 7]


def test_wrapping_part_of_its_owner_shares_that_buffers_work_and_outlives_it(dev, s):
    memory, gate = counting(dev), Gate(s)
    part = dev.wrap(memory.ptr + 4, 2, "uint32", owner=memory, readonly=True)
    s.fill(memory, 7)
    assert (part.readonly, memory.readonly) == (True, False)
    memory.close()
    assert gate.holds_up(part.synchronize)
    assert part.numpy().tolist() == [7, 7]
    with pytest.raises(rt.ClosedError):
        dev.wrap(part.ptr, 1, "uint8", owner=memory)


@pytest.mark.parametrize(
    ("ptr", "shape", "error", "message"),
    [
        (0, 1, ValueError, "address"),
        (-8, 1, ValueError, "address"),
        (2**64, 1, ValueError, "address"),
        (2**64 - 4, 2, ValueError, "address"),
        (4097, 1, ValueError, "aligned"),
        (4096.0, 1, TypeError, "ptr"),
        (None, 1, TypeError, "ptr"),
        (4096, -1, ValueError, "negative"),
    ],
)
def test_wrap_refuses_what_cannot_be_memory(dev, ptr, shape, error, message):
    with pytest.raises(error, match=message):
        dev.wrap(ptr, shape, "int32")


def test_an_empty_wrap_needs_no_address(dev, s):
    empty = dev.wrap(0, (0, 3), "int32")
    s.fill(empty, 1)
    s.launch(kernels(dev)["add"], 0, 1, empty, 1)
    assert empty.numpy().shape == (0, 3)


def test_wrap_knows_pinned_memory_and_another_gpus(cuda):
    pinned = cuda.pinned(2, "int32")
    pinned.array[:] = 4
    assert cuda.wrap(pinned.ptr, 2, "int32").array.tolist() == [4, 4]
    elsewhere = counting(second_gpu())
    with pytest.raises(ValueError, match="cuda:1"):
        cuda.wrap(elsewhere.ptr, 4, "int32")


# Exports through the CUDA array interface


def test_the_interface_describes_the_view(cuda):
    view = cuda.zeros((4, 3), "float16")[1:]
    assert view.__cuda_array_interface__ == {
        "version": 3,
        "shape": (3, 3),
        "typestr": "<f2",
        "strides": None,
        "data": (view.ptr, False),
        "stream": None,
    }
    assert view[:0].__cuda_array_interface__["data"] == (0, False)
    assert cuda.wrap(view.ptr, 1, "uint8", readonly=True).__cuda_array_interface__["data"][1] is True


def test_cpu_memory_has_no_cuda_interface(cpu):
    assert not hasattr(cpu.empty(1), "__cuda_array_interface__")


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e5m2", "float8_e4m3fn"])
def test_a_dtype_with_no_type_string_goes_as_raw_bytes(cuda, dtype):
    buffer = cuda.empty(2, dtype)
    assert np.dtype(buffer.__cuda_array_interface__["typestr"]) == np.dtype(f"V{buffer.dtype.itemsize}")


@pytest.mark.parametrize(
    "dtype",
    [
        np.dtype([("a", "i1"), ("b", "f8", (2,))], align=True),
        np.dtype({"names": ["late"], "formats": ["i4"], "offsets": [4], "itemsize": 12}),
        np.dtype("V3"),
        np.dtype(bool),
    ],
)
def test_a_dtype_survives_the_interface_with_its_padding(cuda, dtype):
    buffer = cuda.zeros(2, dtype)
    assert rt.from_dlpack(InterfaceArray(buffer, **buffer.__cuda_array_interface__)).dtype == dtype


def test_the_interfaces_stream_ends_with_all_work_on_the_buffer_and_outlives_it(cuda, peer):
    buffer, streams = cuda.zeros(2, "int32"), [cuda.stream(), cuda.stream()]
    with Gate(streams[0]):
        for index, stream in enumerate(streams):
            stream.fill(buffer[index], index + 1)
        interface = buffer.__cuda_array_interface__
        for stream in streams:
            stream.close()
        given = DriverStream(cuda, interface["stream"])
        assert given.is_held_up()
    cuda.synchronize()
    result = given.read(interface["data"][0], 2)
    given.synchronize()
    assert (result.tolist(), buffer.__cuda_array_interface__["stream"]) == ([1, 2], None)


def test_the_interfaces_stream_does_not_wait_for_another_buffer(cuda, peer):
    buffers, streams = [counting(cuda), counting(cuda)], [cuda.stream(), cuda.stream()]
    with Gate(streams[0]):
        with Gate(streams[1]):
            for stream, buffer in zip(streams, buffers, strict=True):
                stream.fill(buffer, 1)
            given = [DriverStream(cuda, buffer.__cuda_array_interface__["stream"]) for buffer in buffers]
        eventually(lambda: not given[1].is_held_up())
        assert given[0].is_held_up()


# Imports through it


@pytest.mark.parametrize("number", [1, 2, "handle"])
@pytest.mark.parametrize("operation", ["launch", "copy"])
def test_an_argument_is_used_after_the_producers_earlier_work_and_before_its_later(
    cuda, peer, number, operation
):
    producer = peer if number == "handle" else DriverStream(cuda, number)
    array, s, result = InterfaceArray(counting(cuda), stream=producer.handle), cuda.stream(), counting(cuda)
    with Gate(s):
        with producer.stalled():
            producer.fill(array.memory.ptr, 3, 4)
            if operation == "launch":
                s.launch(kernels(cuda)["twice"], 1, 4, array, result)
            else:
                s.copy(result, array)
            producer.fill(array.memory.ptr, 100, 4)
        assert producer.is_held_up()
    producer.synchronize()
    assert result.numpy().tolist() == [6 if operation == "launch" else 3] * 4


def test_an_imported_buffer_waits_for_the_producer(cuda, peer):
    array = InterfaceArray(counting(cuda), stream=peer.handle)
    with peer.stalled():
        peer.fill(array.memory.ptr, 3, 4)
        buffer = rt.from_dlpack(array)
        assert stays_false(buffer.query)
    assert (buffer.ptr, buffer.numpy().tolist()) == (array.memory.ptr, [3] * 4)


@pytest.mark.parametrize(
    "entries",
    [{"version": 2}, {"stream": None, "mask": None}, {"strides": (4,)}, {"descr": [("", "<i4")]}],
)
def test_an_argument_is_kept_until_its_work_is_done(cuda, entries):
    array, s, result = InterfaceArray(counting(cuda), **entries), cuda.stream(), counting(cuda)
    alive = weakref.ref(array)
    with Gate(s):
        s.launch(kernels(cuda)["twice"], 1, 4, array, result)
        del array
        assert stays_false(lambda: alive() is None)
    assert result.numpy().tolist() == [0, 2, 4, 6]
    eventually(lambda: alive() is None)


@pytest.mark.parametrize("address", [0, None, 12345])
def test_an_empty_array_is_taken_whatever_its_address(cuda, address):
    s, array = cuda.stream(), InterfaceArray(cuda.empty(0, "int32"), data=(address, False), stream=1)
    s.launch(kernels(cuda)["saxpy"], 1, 1, 1.0, None, InterfaceArray(array.memory, typestr="<f4"), 0)
    s.launch(kernels(cuda)["add"], 0, 1, array, 1)
    s.copy(np.empty(0, "int32"), array)
    s.synchronize()
    assert cuda.upload(array).shape == (0,)


@pytest.mark.parametrize(
    ("entries", "error", "message"),
    [
        ({"stream": 0}, ValueError, "stream 0"),
        ({"stream": -1}, ValueError, "stream -1"),
        ({"stream": "1"}, TypeError, "stream"),
        ({"mask": Owner()}, ValueError, "mask"),
        ({"strides": (8,)}, ValueError, "contiguous"),
        ({"strides": (4, 4)}, ValueError, "contiguous"),
        ({"strides": 4}, TypeError, "malformed"),
        ({"typestr": ">i4"}, TypeError, "byte-swapped"),
        ({"typestr": "|O"}, TypeError, "objects"),
        ({"typestr": "what"}, TypeError, "malformed"),
        ({"typestr": "<f4"}, TypeError, "float32"),
        ({"data": 4096}, TypeError, "malformed"),
        ({"data": (0, False)}, ValueError, "not CUDA memory"),
        ({"shape": None}, TypeError, "malformed"),
    ],
)
def test_a_bad_interface_is_refused_before_anything_is_queued(cuda, entries, error, message):
    array, s = InterfaceArray(counting(cuda), **entries), cuda.stream()
    with pytest.raises(error, match=message):
        s.launch(kernels(cuda)["add"], 1, 4, array, 1)
    s.synchronize()
    assert array.memory.numpy().tolist() == [0, 1, 2, 3]


def test_read_only_pageable_and_another_gpus_memory(cuda):
    s, memory, pageable, add = cuda.stream(), counting(cuda), np.zeros(4, "int32"), kernels(cuda)["add"]
    with pytest.raises(TypeError, match="read-only"):
        s.launch(add, 1, 4, InterfaceArray(memory, data=(memory.ptr, True)), 1)
    with pytest.raises(ValueError, match="not CUDA memory"):
        s.launch(add, 1, 4, InterfaceArray(memory, data=(pageable.ctypes.data, False)), 1)
    elsewhere = InterfaceArray(second_gpu().upload(np.full(4, 5, "int32")), stream=1)
    with pytest.raises(TypeError, match="cuda:1"):
        s.launch(add, 1, 4, elsewhere, 1)
    s.copy(memory, elsewhere)
    assert memory.numpy().tolist() == [5] * 4


def test_a_captured_argument_is_held_by_the_graph_and_waits_for_no_stream(cuda, peer):
    array, s, result = InterfaceArray(counting(cuda), stream=peer.handle), cuda.stream(), counting(cuda)
    with s.capture() as graph:
        s.launch(kernels(cuda)["twice"], 1, 4, array, result)
    del array
    let_releases_happen()
    replay(graph, s)
    assert result.numpy().tolist() == [0, 2, 4, 6]


# The buffer protocol


def test_host_memory_is_a_python_buffer_once_its_work_is_done(dev, s):
    pinned, gate, views = dev.pinned((2, 3), "int16"), Gate(s), []
    s.fill(pinned, 1)
    assert gate.holds_up(lambda: views.append(memoryview(pinned[1:])))
    (view,) = views
    assert (view.format, view.shape, view.readonly, view.tolist()) == ("h", (1, 3), False, [[1, 1, 1]])
    assert io.BytesIO(b"\2\0").readinto(pinned[1]) == 2
    assert bytes(pinned[1]) == b"\2\0\1\0\1\0"
    pinned.close()
    let_releases_happen()
    dev.pinned((2, 3), "int16").array[:] = 0
    assert view.tolist() == [[2, 1, 1]]


def test_numpy_raises_what_the_wait_raised(dev, s):
    pinned = dev.pinned(1)
    with Gate(s):
        s.call(int, "not a number")
        s.fill(pinned, 1)
        press_ctrl_c_during(lambda: np.asarray(pinned))
    with pytest.raises(ValueError, match="not a number"):
        np.asarray(pinned)
    assert np.asarray(pinned).tolist() == [1]


def test_a_read_only_buffer_gives_read_only_views(cpu):
    memory = counting(cpu)
    frozen = cpu.wrap(memory.ptr, 4, "int32", readonly=True)
    assert memoryview(frozen).readonly
    for array in (np.asarray(frozen), np.from_dlpack(frozen), frozen.array):
        with pytest.raises(ValueError, match="read-only"):
            array[0] = 1
    with pytest.raises(TypeError):
        io.BytesIO(b"1234").readinto(frozen)


def test_device_memory_is_no_python_buffer(cuda):
    with pytest.raises(BufferError, match="numpy"):
        memoryview(cuda.empty(1))
    with pytest.raises(TypeError, match="numpy"):
        np.asarray(cuda.empty(1))


def test_numpy_gets_dtypes_that_the_buffer_protocol_cannot_name(dev):
    pinned = dev.pinned(2, "bfloat16")
    with pytest.raises(BufferError, match="bfloat16"):
        memoryview(pinned)
    array = np.asarray(pinned)
    assert (array.dtype, array.ctypes.data) == (pinned.dtype, pinned.ptr)


@isolated
def test_exit_with_live_imports_and_exports_is_silent(dev):
    cycle = [rt.from_dlpack(Producer(counting(dev))), counting(dev).__dlpack__(), rt.from_dlpack(np.ones(1))]
    cycle += [np.from_dlpack(dev.pinned(1)), memoryview(dev.pinned(1)), cycle]
    gc.garbage.append(cycle)
