"""Copies in every direction, on one device and between devices."""

import array
import ctypes
import itertools
import mmap

import numpy as np
import pytest
from cuda.bindings import driver as cu
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import rtcore as rt
from conformance.support import Gate, kernels, second_gpu

VALUES = np.arange(24, dtype="float32")
PLACES = ["device", "ordered", "pinned", "pinned array", "array"]


def place(stream, where, values):
    """A copy of `values` in that kind of memory."""
    if where == "array":
        return values.copy()
    dev = stream.device
    make = {"device": dev.empty, "ordered": stream.empty}.get(where, dev.pinned)
    buffer = make(values.shape, values.dtype)
    rt.copy(buffer, values)
    return buffer.array if where == "pinned array" else buffer


def read(operand):
    return operand if isinstance(operand, np.ndarray) else operand.numpy()


def copy_and_wait(stream, dst, src):
    stream.copy(dst, src)
    stream.synchronize()


@pytest.fixture(params=["queued", "blocking", "captured"])
def copy(request, s):
    def captured(dst, src):
        with s.capture() as graph:
            s.copy(dst, src)
        graph.instantiate().launch(s)
        s.synchronize()

    forms = {"queued": lambda dst, src: copy_and_wait(s, dst, src), "blocking": rt.copy, "captured": captured}
    return forms[request.param]


def test_every_pair_of_places(s, copy):
    for to, start in itertools.product(PLACES, repeat=2):
        target, source = place(s, to, -VALUES), place(s, start, VALUES)
        copy(target[2:7], source[10:15])
        assert read(target).tolist() == [0, -1, *range(10, 15), *range(-7, -24, -1)], (to, start)


@settings(max_examples=60)
@given(
    st.lists(
        st.tuples(*[st.integers(0, len(PLACES) - 1)] * 2, *[st.integers(0, 16)] * 2, st.integers(0, 8)),
        max_size=12,
    )
)
def test_a_sequence_of_copies_with_no_wait_agrees_with_numpy(dev, copies):
    s = dev.stream()
    model = [VALUES + 100 * index for index in range(len(PLACES))]
    real = [place(s, where, values) for where, values in zip(PLACES, model, strict=True)]
    for to, start, to_offset, start_offset, count in copies:
        into, out_of = slice(to_offset, to_offset + count), slice(start_offset, start_offset + count)
        if to == start and abs(to_offset - start_offset) < count:
            with pytest.raises(ValueError, match="overlap"):
                s.copy(real[to][into], real[start][out_of])
        else:
            s.copy(real[to][into], real[start][out_of])
            model[to][into] = model[start][out_of]
    s.synchronize()
    assert_array_equal([read(each) for each in real], model)


@settings(max_examples=100)
@given(
    dtype=st.sampled_from(["u1", "<i2", ">i2", "<f4", ">f4", ">c8", ">f8", "u1,>i4"]),
    axes=st.permutations(range(3)),
    steps=st.tuples(*[st.sampled_from([1, 1, 2, -1, -3])] * 3),
    broadcast=st.booleans(),
    writeable=st.booleans(),
)
def test_any_source_layout_arrives_in_c_order_and_native(dev, dtype, axes, steps, broadcast, writeable):
    source = np.arange(24).astype(dtype).reshape(2, 3, 4).transpose(axes)
    source = source[tuple(slice(None, None, step) for step in steps)]
    source.flags.writeable = writeable
    if broadcast:
        source = np.broadcast_to(source, (2, *source.shape))
    native = source.dtype.newbyteorder("=")
    queued, blocking = dev.empty(source.shape, native), dev.empty(source.shape, native)
    dev.default_stream.copy(queued, source)
    rt.copy(blocking, source)
    for buffer in (queued, blocking, dev.upload(source)):
        assert buffer.dtype == native
        assert buffer.numpy().tolist() == source.tolist()


@pytest.mark.parametrize("where", ["array", "pinned array"])
@pytest.mark.parametrize("step", [1, 2])
def test_a_source_is_read_in_stream_order(dev, s, where, step):
    host, source, result = place(s, where, -VALUES), dev.upload(VALUES), dev.empty(24 // step, "float32")
    with Gate(s) as gate:
        s.call(np.copyto, host, VALUES)
        assert gate.holds_up(lambda: copy_and_wait(s, result, host[::step]))
    assert_array_equal(result.numpy(), VALUES[::step])
    s.fill(source, 1)
    s.copy(host, source)
    s.copy(result, host[::step])
    assert (result.numpy() == 1).all()


def test_copies_of_pinned_and_device_memory_do_not_wait(dev, s):
    pinned, first, second = place(s, "pinned", VALUES), dev.empty(24, "float32"), dev.empty(24, "float32")
    with Gate(s):
        s.copy(first, pinned.array)
        s.copy(second, first)
        s.copy(pinned[:12], second[12:])
        assert_array_equal(pinned.array, VALUES)
    assert_array_equal(pinned.numpy()[:12], VALUES[12:])


def test_a_blocking_copy_waits_for_work_on_a_pinned_arrays_buffer(dev, s):
    pinned, result = place(s, "pinned", VALUES), np.empty(24, "float32")
    with Gate(s) as gate:
        s.fill(pinned, 5)
        assert gate.holds_up(lambda: rt.copy(result, pinned.array))
    assert (result == 5).all()


def test_bytes_and_uint8_match_any_dtype(dev, s, copy):
    buffer, raw = dev.empty(24, "float32"), VALUES.tobytes()
    for source in (raw, bytearray(raw), memoryview(raw), VALUES.view("uint8"), dev.upload(raw)):
        s.fill(buffer, 0)
        copy(buffer, source)
        assert_array_equal(buffer.numpy(), VALUES)
    for target in (bytearray(96), np.zeros(96, "uint8"), mmap.mmap(-1, 96), ctypes.create_string_buffer(96)):
        copy(target, buffer)
        assert bytes(target) == raw


def test_other_typed_exporters_are_taken_with_their_dtype(dev, copy):
    buffer = dev.empty(2, "float32")
    for source in (array.array("f", [1, 2]), (ctypes.c_float * 2)(1, 2), np.ma.array([1, 2], "float32")):
        copy(buffer, source)
        assert buffer.numpy().tolist() == [1, 2]
    copy(buffer[1], np.float32(5))
    assert buffer.numpy().tolist() == [1, 5]
    with pytest.raises(TypeError, match="int32"):
        copy(buffer, array.array("i", [1, 2]))


def test_shapes_need_not_match(dev, copy):
    buffer = dev.empty((4, 6), "float32")
    copy(buffer, VALUES.reshape(2, 3, 4))
    assert_array_equal(buffer.numpy().ravel(), VALUES)


def read_only(values):
    values = values.copy()
    values.flags.writeable = False
    return values


BAD_COPIES = {
    "longer source": (lambda b: (b[:23], VALUES), ValueError, "96 bytes into 92"),
    "shorter source": (lambda b: (b, b.device.empty(23, "float32")), ValueError, "92 bytes into 96"),
    "empty source": (lambda b: (b, b""), ValueError, "0 bytes into 96"),
    "array's dtype": (lambda b: (b, VALUES.astype("int32")), TypeError, "int32 into float32"),
    "buffer's dtype": (lambda b: (b, b.device.empty(12, "float64")), TypeError, "float64 into float32"),
    "int8 is not bytes": (lambda b: (b, np.zeros(96, "int8")), TypeError, "int8 into float32"),
    "reversed target": (lambda b: (np.zeros(24, "float32")[::-1], b), ValueError, "negative stride"),
    "swapped target": (lambda b: (np.zeros(24, ">f4"), b), ValueError, "byte-swapped"),
    "read-only target": (lambda b: (read_only(VALUES), b), ValueError, "read-only"),
    "bytes target": (lambda b: (bytes(96), b), ValueError, "read-only"),
    "scalar target": (lambda b: (np.float32(0), b[0]), ValueError, "read-only"),
    "itself": (lambda b: (b, b), ValueError, "overlap"),
    "overlap by a byte": (lambda b: (b.view("u1")[47:95], b.view("u1")[:48]), ValueError, "overlap"),
    "overlapping arrays": (lambda b: ((a := VALUES.copy())[1:], a[:-1]), ValueError, "overlap"),
    "its own array": (lambda b: (p := b.device.pinned(4), p.array), ValueError, "overlap"),
    "object source": (lambda b: (b.view("u1"), np.zeros(12, object)), TypeError, "objects"),
    "object target": (lambda b: (np.zeros(12, object), b.view("u1")), TypeError, "objects"),
    "list": (lambda b: (b, VALUES.tolist()), TypeError, "source.*list"),
    "address": (lambda b: (b.ptr, b), TypeError, "destination.*int"),
    "none": (lambda b: (b, None), TypeError, "NoneType"),
}


@pytest.mark.parametrize("case", BAD_COPIES)
def test_a_bad_copy_is_refused_at_once(dev, s, case):
    operands, kind, message = BAD_COPIES[case]
    buffer = dev.upload(-VALUES)
    dst, src = operands(buffer)
    with Gate(s), s:
        for copy in (s.copy, rt.copy):
            with pytest.raises(kind, match=message):
                copy(dst, src)
        assert buffer.query()
    assert_array_equal(buffer.numpy(), -VALUES)


def test_a_copy_and_a_fill_past_32_bits_are_queued_whole(cuda):
    s, nbytes = cuda.stream(), 2**32 + 64
    try:
        source, target = cuda.empty(nbytes), cuda.empty(nbytes)
    except rt.OutOfMemoryError:
        pytest.skip("needs a GPU with 9 GiB free")
    with s.capture() as graph:
        s.fill(source, 1)
        s.copy(target, source)
    nodes = {node.kind: node.handle for node in graph.nodes}
    fill = rt.check(cu.cuGraphMemsetNodeGetParams(nodes["memset"]))
    assert fill.width * fill.elementSize * fill.height == nbytes
    assert rt.check(cu.cuGraphMemcpyNodeGetParams(nodes["memcpy"])).WidthInBytes == nbytes


# Between devices


@pytest.fixture(params=["cpu", "second gpu"])
def other(request, cuda, cpu):
    return cpu if request.param == "cpu" else second_gpu()


def test_any_stream_copies_between_any_two_devices(cuda, other):
    streams = [cuda.stream(), other.stream()]
    ends = list(itertools.product(streams, ["device", "ordered", "pinned", "array"]))
    for stream, to, start in itertools.product([*streams, None], ends, ends):
        target, source = place(*to, -VALUES), place(*start, VALUES)
        if stream is None:
            rt.copy(target, source)
        else:
            copy_and_wait(stream, target, source)
        assert_array_equal(read(target), VALUES, err_msg=str((stream, to, start)))


@pytest.mark.parametrize("backwards", [False, True])
def test_a_stream_waits_for_another_devices_stream(cuda, other, backwards):
    producer, consumer = (other.stream(), cuda.stream()) if backwards else (cuda.stream(), other.stream())
    source, target = producer.device.zeros(32, "int32"), consumer.device.zeros(32, "int32")
    add = kernels(consumer.device)["add"]

    def consume():
        consumer.wait(producer)
        consumer.copy(target, source)
        consumer.launch(add, 1, 32, target, 1)
        consumer.synchronize()

    with Gate(producer) as gate:
        producer.fill(source, 4)
        assert gate.holds_up(consume)
    assert target.numpy().tolist() == [5] * 32


def test_a_copy_between_gpus_owns_both_ends(cuda):
    second, s = second_gpu(), cuda.stream()
    result, source, middle = cuda.empty(24, "float32"), cuda.upload(VALUES), second.empty(24, "float32")
    with Gate(s):
        s.copy(middle, source)
        s.copy(result, middle)
        assert not middle.query()
        del source, middle
        second.synchronize()
        _squatter = second.zeros(24, "float32")
    assert_array_equal(result.numpy(), VALUES)


def test_a_copy_between_gpus_can_be_captured(cuda):
    s, source, target = cuda.stream(), cuda.upload(VALUES), second_gpu().empty(24, "float32")
    with s.capture() as graph:
        s.copy(target, source)
    graph.instantiate().launch(s)
    assert_array_equal(target.numpy(), VALUES)


def test_a_cpu_capture_refuses_gpu_memory(cuda, cpu):
    s, source, target = cpu.stream(), cuda.upload(VALUES), cpu.empty(24, "float32")
    with s.capture() as graph, pytest.raises(rt.CaptureError, match="cuda:0"):
        s.copy(target, source)
    assert graph.nodes == []


def test_another_devices_objects_are_refused(cuda, other):
    s, foreign_stream, foreign = cuda.stream(), other.stream(), other.zeros(32, "int32")
    with foreign_stream.capture() as foreign_graph:
        pass
    with s.capture() as graph:
        pass
    for kind, call in [
        (TypeError, lambda: s.fill(foreign, 1)),
        (TypeError, lambda: s.launch(kernels(cuda)["add"], 1, 32, foreign, 1)),
        (TypeError, lambda: s.launch(kernels(other)["nothing"], 1, 1)),
        (ValueError, lambda: s.record(other.event())),
        (ValueError, lambda: foreign_graph.instantiate().launch(s)),
        (ValueError, lambda: foreign_graph.instantiate().upload(s)),
        (ValueError, lambda: graph.instantiate().update(foreign_graph)),
    ]:
        with pytest.raises(kind, match=str(other)):
            call()
    with pytest.raises(ValueError, match="two devices"):
        s.record().elapsed_time(foreign_stream.record())
    s.synchronize()
    assert not foreign.numpy().any()


def test_each_device_has_its_own_current_stream(cuda, other):
    with cuda.stream() as first, other.stream() as second:
        assert rt.current_stream() is second
        with cuda:
            assert rt.current_stream() is first
