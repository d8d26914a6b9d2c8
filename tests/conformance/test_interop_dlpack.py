"""DLPack both ways, against a producer and a consumer that know only dlpack.h."""

import weakref

import ml_dtypes
import numpy as np
import pytest
from cuda.bindings import driver as cu
from hypothesis import given, settings
from hypothesis import strategies as st

import rtcore as rt
from conformance.peers import (
    CPU,
    CUDA,
    CUDA_HOST,
    CUDA_MANAGED,
    IS_COPIED,
    READ_ONLY,
    Consumer,
    DriverStream,
    Managed,
    Producer,
    capsule_name,
    counting,
    dlpack_device_of,
    on_gpu_with_a_peer,
    stays_false,
)
from conformance.support import (
    Background,
    Gate,
    eventually,
    kernels,
    let_releases_happen,
    on_thread,
    replay,
    second_gpu,
)

peer = pytest.fixture(on_gpu_with_a_peer, name="peer")
V1 = {"max_version": (1, 0)}
TYPES = {
    "int8": (0, 8),
    "int64": (0, 64),
    "uint16": (1, 16),
    "float16": (2, 16),
    "float64": (2, 64),
    "bfloat16": (4, 16),
    "complex64": (5, 64),
    "complex128": (5, 128),
    "bool": (6, 8),
    "float8_e3m4": (7, 8),
    "float8_e4m3fn": (10, 8),
    "float8_e5m2": (12, 8),
    "float8_e8m0fnu": (14, 8),
}


def watched(dev):
    """A buffer, and a weak reference that dies once rtcore has let go of its memory."""
    memory = counting(dev)
    owner = Producer(memory)
    return dev.wrap(memory.ptr, 4, "int32", owner=owner), weakref.ref(owner)


# Exports


def test_an_export_describes_the_view(dev):
    view = dev.empty((4, 3, 2), "float32")[1:3]
    assert view.__dlpack_device__() == dlpack_device_of(dev)
    with Consumer(view.__dlpack__(**V1)) as taken:
        assert (taken.address, taken.device) == (view.ptr, dlpack_device_of(dev))
        assert (taken.shape, taken.strides) == ((2, 3, 2), (6, 2, 1))
        assert (taken.managed.major, taken.managed.flags, taken.tensor.lanes) == (1, 0, 1)


@pytest.mark.parametrize(("dtype", "code"), TYPES.items())
def test_dtypes_have_the_headers_codes_both_ways(dev, dtype, code):
    buffer = dev.empty(2, dtype)
    with Consumer(buffer.__dlpack__(**V1)) as taken:
        assert (taken.tensor.code, taken.tensor.bits) == code
    assert rt.from_dlpack(Producer(buffer, code=code[0], bits=code[1])).dtype == buffer.dtype


@pytest.mark.parametrize("dtype", ["longdouble", "i4,f4", "S4", "datetime64[s]"])
def test_a_dtype_that_dlpack_lacks_is_a_buffer_error(dev, dtype):
    with pytest.raises(BufferError, match="view"):
        dev.empty(2, dtype).__dlpack__(**V1)


@pytest.mark.parametrize(
    ("max_version", "name"),
    [
        (None, b"dltensor"),
        ((0, 8), b"dltensor"),
        ((1, 0), b"dltensor_versioned"),
        ((2, 3), b"dltensor_versioned"),
    ],
)
def test_the_consumers_version_picks_the_capsule(dev, max_version, name):
    capsule = counting(dev).__dlpack__(max_version=max_version)
    assert capsule_name(capsule) == name
    assert rt.from_dlpack(capsule).numpy().tolist() == [0, 1, 2, 3]
    with pytest.raises(TypeError, match="not been used"):
        rt.from_dlpack(capsule)


@pytest.mark.parametrize("options", [{"max_version": 1}, {"dl_device": "cpu"}, {"dl_device": (1,)}])
def test_malformed_options_are_type_errors(dev, options):
    with pytest.raises(TypeError, match=next(iter(options))):
        dev.empty(1).__dlpack__(**options)


def test_read_only_memory_is_flagged_or_refused_and_its_copy_is_writable(dev):
    memory = counting(dev)
    frozen = dev.wrap(memory.ptr, 4, "int32", owner=memory, readonly=True)
    with Consumer(frozen[1:].__dlpack__(**V1)) as taken:
        assert taken.managed.flags == READ_ONLY
    with pytest.raises(BufferError, match="read-only"):
        frozen.__dlpack__()
    with Consumer(frozen.__dlpack__(copy=True)) as taken:
        assert isinstance(taken.managed, Managed)
    assert not rt.from_dlpack(frozen.__dlpack__(copy=True, **V1)).readonly


@pytest.mark.parametrize("copy", [None, False, True])
def test_only_a_copy_is_flagged_as_one(dev, copy):
    buffer = counting(dev)
    with Consumer(buffer.__dlpack__(copy=copy, dl_device=dlpack_device_of(dev), **V1)) as taken:
        assert (taken.managed.flags, taken.address == buffer.ptr) == (
            (IS_COPIED, False) if copy else (0, True)
        )
        dev.synchronize()
        assert dev.wrap(taken.address, 4, "int32").numpy().tolist() == [0, 1, 2, 3]


def test_device_memory_reaches_the_cpu_only_as_a_copy(cuda):
    buffer, s = counting(cuda), cuda.stream()
    gate = Gate(s)
    s.fill(buffer, 5)
    arrays = []
    assert gate.holds_up(lambda: arrays.append(np.from_dlpack(buffer, device="cpu")))
    assert arrays[0].tolist() == [5] * 4
    with Consumer(buffer.__dlpack__(dl_device=(CPU, 0), **V1)) as taken:
        assert (taken.device, taken.managed.flags) == ((CPU, 0), IS_COPIED)
    for refusal in (False, np.False_):
        with pytest.raises(BufferError, match="copy"):
            buffer.__dlpack__(dl_device=(CPU, 0), copy=refusal)


@pytest.mark.parametrize("dl_device", [(CUDA, 15), (CPU, 1), (10, 0)])
def test_any_other_device_is_a_buffer_error(dev, dl_device):
    with pytest.raises(BufferError, match="DLPack device"):
        dev.empty(1).__dlpack__(dl_device=dl_device, copy=True)


def test_pinned_memory_is_shared_with_the_cpu_after_its_work(dev, s):
    pinned, gate, arrays = dev.pinned(2, "int32"), Gate(s), []
    assert pinned.__dlpack_device__() == (CUDA_HOST if dev.kind == "cuda" else CPU, 0)
    s.fill(pinned, 3)
    pinned.__dlpack__(stream=-1)
    assert gate.holds_up(lambda: arrays.append(np.from_dlpack(pinned, device="cpu", copy=False)))
    assert (arrays[0].ctypes.data, arrays[0].tolist()) == (pinned.ptr, [3, 3])


@pytest.mark.parametrize("shape", [(0,), (3, 0), ()])
def test_empty_and_scalar_buffers_go_both_ways(dev, s, shape):
    buffer = dev.zeros(shape, "int32")
    with Consumer(buffer.__dlpack__(**V1)) as taken:
        assert (taken.shape, taken.tensor.data is None) == (shape, shape != ())
    producer = Producer(buffer)
    s.launch(kernels(dev)["add"], int(shape == ()), 1, producer, 1)
    s.copy(dev.empty(shape, "int32"), producer)
    s.fill(producer, 2)
    s.synchronize()
    np.testing.assert_array_equal(rt.from_dlpack(producer).numpy(), np.full(shape, 2, "int32"), strict=True)


@pytest.mark.parametrize("max_version", [None, (1, 0)])
@pytest.mark.parametrize("end", ["unused", "deleted", "deleted on a thread without the GIL"])
def test_an_export_holds_the_memory_until_its_deleter(dev, end, max_version):
    buffer, alive = watched(dev)
    capsule = buffer.__dlpack__(max_version=max_version)
    buffer.close()
    if end != "unused":
        taken, capsule = Consumer(capsule), None
    assert stays_false(lambda: alive() is None)
    if end == "deleted":
        taken.delete()
    elif end != "unused":
        on_thread(taken.delete, False)
    del capsule
    eventually(lambda: alive() is None)


def test_a_closed_buffer_exports_nothing(dev):
    buffer = dev.empty(1)
    buffer.close()
    for call in (buffer.__dlpack__, buffer.__dlpack_device__, lambda: rt.from_dlpack(buffer)):
        with pytest.raises(rt.ClosedError):
            call()


@pytest.mark.parametrize("stream", [0, 1, 2, 4096])
def test_host_memory_takes_no_stream(cpu, stream):
    with pytest.raises(ValueError, match="None"):
        cpu.empty(1).__dlpack__(stream=stream)


@pytest.mark.parametrize("stream", [0, -2, 3, 2**64, True, 1.0, "1"])
def test_a_stream_that_the_protocol_forbids_is_refused(cuda, stream):
    for buffer in (cuda.empty(1), cuda.pinned(1)):
        with pytest.raises(ValueError if type(stream) is int else TypeError, match="stream"):
            buffer.__dlpack__(stream=stream, copy=True)


@pytest.mark.parametrize("copy", [None, True])
@pytest.mark.parametrize("number", [None, 1, 2, "handle"])
def test_the_consumers_stream_waits_for_every_stream(cuda, peer, number, copy):
    consumer = peer if number == "handle" else DriverStream(cuda, number or 1)
    buffer, streams, capsules = cuda.zeros(2, "int32"), [cuda.stream(), cuda.stream()], []

    def export():
        capsules.append(buffer.__dlpack__(stream=peer.handle if number == "handle" else number, copy=copy))

    gate = Gate(streams[0])
    streams[0].fill(buffer[0], 1)
    streams[1].fill(buffer[1], 2)
    if copy and number == 2:
        assert gate.holds_up(export)
    else:
        with gate:
            export()
            assert consumer.is_held_up()
    with Consumer(capsules[0]) as taken:
        result = consumer.read(taken.address, 2)
        consumer.synchronize()
    assert result.tolist() == [1, 2]


@pytest.mark.parametrize("number", [2, "handle"])
def test_a_copy_is_made_in_the_order_of_the_consumers_stream(cuda, peer, number):
    consumer, buffer = peer if number == "handle" else DriverStream(cuda, 2), counting(cuda)
    s, capsules = cuda.stream(), []
    gate, event = Gate(s), s.record()
    rt.check(cu.cuStreamWaitEvent(consumer.handle, event.handle, 0))
    consumer.fill(buffer.ptr, 9, 4)
    gate.holds_up(lambda: capsules.append(buffer.__dlpack__(stream=consumer.handle, copy=True)))
    consumer.synchronize()
    assert rt.from_dlpack(capsules[0]).numpy().tolist() == [9] * 4


def test_minus_one_orders_nothing(cuda, peer):
    buffer, s = counting(cuda), cuda.stream()
    with Gate(s):
        s.fill(buffer, 1)
        buffer.__dlpack__(stream=-1)
        eventually(lambda: not DriverStream(cuda, 1).is_held_up())


def test_each_gpu_has_its_own_legacy_stream(cuda, peer):
    other = second_gpu()
    buffer, source, legacy = cuda.zeros(4, "int32"), counting(other), other.wrap_stream(1)
    with Gate(legacy):
        legacy.copy(buffer, source)
        buffer.__dlpack__(stream=1)
        assert DriverStream(cuda, 1).is_held_up()
    legacy.close()


def test_an_export_to_a_capturing_consumer_waits_on_the_host(cuda, peer):
    buffer, s = counting(cuda), cuda.stream()
    gate = Gate(s)
    s.fill(buffer, 1)
    with peer.capture() as graphs:
        assert gate.holds_up(lambda: buffer.__dlpack__(stream=peer.handle))
    rt.check(cu.cuGraphDestroy(graphs[0]))


# Imports


@pytest.mark.parametrize("version", [None, (1, 0), (1, 99)])
def test_an_import_shares_the_memory_from_its_byte_offset(dev, version):
    memory = counting(dev, 8)
    producer = Producer(memory, (2, 1, 3), (3, 77, 1), version=version, byte_offset=8)
    buffer = rt.from_dlpack(producer)
    assert (buffer.ptr, buffer.device, buffer.readonly) == (memory.ptr + 8, dev, False)
    assert buffer.numpy().tolist() == [[[2, 3, 4]], [[5, 6, 7]]]
    assert capsule_name(producer.capsules[0]).startswith(b"used_dltensor")
    assert producer.requests[0].get("max_version", (0,))[0] == (version is not None)


@pytest.mark.parametrize("version", [None, (1, 0)])
def test_the_deleter_runs_once_after_the_last_view_work_and_graph(dev, s, version):
    producer, result = Producer(counting(dev), version=version), dev.zeros(3, "int32")
    view = rt.from_dlpack(producer)[1:]
    with s.capture() as graph:
        s.copy(result, view)
    executable = graph.instantiate()
    with Gate(s):
        executable.launch(s)
        for each in (view, graph, executable):
            assert not producer.deletions
            each.close()
        let_releases_happen()
        assert not producer.deletions
    eventually(lambda: producer.deletions)
    assert (result.numpy().tolist(), len(producer.deletions)) == ([1, 2, 3], 1)


def test_a_deleter_waits_for_the_end_of_a_capture(dev, s):
    producer = Producer(counting(dev))
    buffer = rt.from_dlpack(producer)
    dev.synchronize()
    with s.capture("global"):
        buffer.close()
        assert stays_false(lambda: producer.deletions)
    eventually(lambda: producer.deletions)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"version": (2, 0)}, BufferError, r"DLPack 2\.0"),
        ({"lanes": 4}, TypeError, "4 lanes"),
        ({"code": 17, "bits": 4}, TypeError, "type 17"),
        ({"tensor_device_type": 10}, TypeError, "device type 10"),
        ({"shape": (2,), "strides": (-1,), "byte_offset": 4}, ValueError, "negative strides"),
        ({"shape": (2,), "strides": (2**62,)}, OverflowError, "fit"),
        ({"shape": (-1,)}, ValueError, "negative"),
        ({"shape": (1,) * 33}, ValueError, "at most 32"),
        ({"shape": (2**62, 4)}, OverflowError, "fit"),
        ({"tensor_shape": None}, ValueError, "no shape"),
        ({"data": None, "byte_offset": 64}, ValueError, "address"),
        ({"byte_offset": 2**64 - 64}, ValueError, "address"),
        ({"byte_offset": 1, "shape": (1,)}, ValueError, "aligned"),
    ],
)
def test_a_refused_tensor_stays_with_its_capsule(dev, options, error, message):
    producer = Producer(counting(dev), **options)
    with pytest.raises(error, match=message):
        rt.from_dlpack(producer)
    assert (capsule_name(producer.capsules[0]), producer.deletions) == (b"dltensor_versioned", [])


@pytest.mark.parametrize("value", [None, 4096, b"bytes", [1], type("Half", (), {"__dlpack__": print})()])
def test_what_is_not_an_array_is_a_type_error(s, value):
    with pytest.raises(TypeError, match=type(value).__name__):
        rt.from_dlpack(value)
    with pytest.raises(TypeError, match=type(value).__name__):
        s.fill(value, 0)


def test_a_read_only_import_is_never_written(dev, s):
    frozen, result = Producer(counting(dev), flags=READ_ONLY), dev.zeros(4, "int32")
    assert rt.from_dlpack(frozen)[1:].readonly
    s.launch(kernels(dev)["twice"], 1, 4, frozen, result)
    with pytest.raises(TypeError, match="read-only"):
        s.launch(kernels(dev)["twice"], 1, 4, result, frozen)
    for write in (lambda: s.copy(frozen, result), lambda: s.fill(frozen, 0), lambda: rt.copy(frozen, result)):
        with pytest.raises(ValueError, match="read-only"):
            write()
    assert (result.numpy().tolist(), frozen.memory.numpy().tolist()) == ([0, 2, 4, 6], [0, 1, 2, 3])


def test_the_producer_is_told_the_stream_that_will_use_the_array(dev, s):
    producer, other = Producer(counting(dev)), dev.stream()
    rt.from_dlpack(producer)
    with s:
        rt.from_dlpack(producer)
        other.fill(producer, 0)
    with s.capture():
        s.fill(producer, 0)
    expected = [dev.default_stream.handle, s.handle, other.handle, -1] if dev.kind == "cuda" else [None] * 4
    assert [request.get("stream") for request in producer.requests] == expected


def test_the_legacy_stream_is_sent_as_1_and_never_as_0(cuda):
    producer = Producer(counting(cuda))
    with cuda.wrap_stream(0):
        rt.from_dlpack(producer)
    assert producer.requests[0]["stream"] == 1


@pytest.mark.parametrize("use", ["numpy", "launch", "copy", "blocking copy", "copy on the cpu", "export"])
def test_an_import_is_used_only_after_the_producers_work(cuda, cpu, peer, use):
    producer, s, result = Producer(counting(cuda)), cuda.stream(), cuda.zeros(4, "int32")
    producer.order, host = peer.precede, np.zeros(4, "int32")

    def consume():
        if use == "launch":
            s.launch(kernels(cuda)["twice"], 1, 4, producer, result)
            host[:] = result.numpy() // 2
        elif use == "copy":
            s.copy(result, producer)
            host[:] = result.numpy()
        elif use == "export":
            passed_on = rt.from_dlpack(producer)
            with s:
                s.copy(result, rt.from_dlpack(passed_on))
            host[:] = result.numpy()
        elif use == "numpy":
            host[:] = rt.from_dlpack(producer).numpy()
        else:
            (rt if use == "blocking copy" else cpu.default_stream).copy(host, producer)

    with peer.stalled():
        peer.fill(producer.memory.ptr, 6, 4)
        consumer = Background(consume)
        eventually(lambda: producer.requests)
        assert stays_false(host.any)
    consumer.result()
    assert host.tolist() == [6] * 4


def test_rtcores_own_buffer_comes_back_ready_for_the_current_stream(dev, s):
    buffer, result, other = counting(dev), dev.zeros(4, "int32"), dev.stream()
    gate = Gate(other)
    other.fill(buffer, 8)
    with s:
        assert gate.holds_up(lambda: (s.copy(result, rt.from_dlpack(buffer)), s.synchronize()))
    assert result.numpy().tolist() == [8] * 4


@pytest.mark.parametrize("in_capsule", [CUDA_HOST, CPU])
def test_pinned_memory_is_imported_for_kernels_and_for_the_host(cuda, in_capsule):
    pinned, s = cuda.pinned(4, "int32"), cuda.stream()
    pinned.array[:] = 1
    producer = Producer(pinned, device=(CUDA_HOST, 0), tensor_device_type=in_capsule)
    s.launch(kernels(cuda)["add"], 1, 4, producer, 2)
    s.synchronize()
    assert rt.from_dlpack(producer).array.tolist() == [3] * 4
    assert all(request.get("stream") is None for request in producer.requests)


def test_managed_memory_belongs_to_the_gpu_that_uses_it(cuda):
    other = second_gpu()
    with other:
        address = int(rt.check(cu.cuMemAllocManaged(16, 1)))
        producer, s = Producer(cuda.empty(4, "int32"), device=(CUDA_MANAGED, 0), data=address), other.stream()
        s.fill(producer, 1)
        s.launch(kernels(other)["add"], 1, 4, producer, 2)
        s.synchronize()
        assert rt.from_dlpack(producer).numpy().tolist() == [3] * 4
        assert producer.requests[0]["stream"] == s.handle
        rt.check(cu.cuMemFree(address))


def test_arguments_are_checked_like_buffers(cuda, cpu):
    s, add = cuda.stream(), kernels(cuda)["add"]
    with pytest.raises(TypeError, match=r"add.*float32"):
        s.launch(add, 1, 1, Producer(counting(cuda), code=2), 1)
    with pytest.raises(TypeError, match="cpu:0"):
        s.launch(add, 1, 1, Producer(counting(cpu)), 1)
    with pytest.raises(ValueError, match="sizes"):
        s.copy(cuda.empty(3, "int32"), Producer(counting(cuda)))
    with pytest.raises(ValueError, match="contiguous"):
        s.launch(add, 1, 1, Producer(counting(cuda), (2,), (2,)), 1)
    with pytest.raises(TypeError, match="cuda:1"):
        s.launch(add, 1, 1, Producer(counting(second_gpu())), 1)


def test_a_graph_holds_the_foreign_arrays_that_it_names(dev, s):
    producer, result = Producer(counting(dev)), dev.zeros(4, "int32")
    with s.capture() as graph:
        s.launch(kernels(dev)["twice"], 1, 4, producer, result)
    let_releases_happen()
    replay(graph, s)
    assert (result.numpy().tolist(), producer.deletions) == ([0, 2, 4, 6], [])
    graph.close()
    eventually(lambda: producer.deletions)


@settings(max_examples=25)
@given(
    shape=st.lists(st.integers(1, 3), max_size=3),
    strides=st.lists(st.integers(-5, 5), min_size=3, max_size=3),
    misalignment=st.integers(0, 1),
)
def test_any_host_layout_is_copied_in_c_order(dev, cpu, shape, strides, misalignment):
    memory, strides = cpu.upload(np.arange(160, dtype="uint8")), strides[: len(shape)]
    offset, dtype = 80 + misalignment, ml_dtypes.bfloat16
    producer = Producer(memory, shape, strides, code=4, bits=16, byte_offset=offset)
    expected = np.ndarray(shape, dtype, memory.array, offset, [2 * stride for stride in strides])
    result = dev.upload(producer).numpy()
    assert (result.dtype, result.shape, result.tobytes()) == (dtype, expected.shape, expected.tobytes())
    eventually(lambda: len(producer.deletions) == 1)


def test_new_arrays_count_towards_a_streams_bound_and_the_same_weights_do_not(dev, s):
    memory, twice = counting(dev), kernels(dev)["twice"]

    def launch(weights):
        s.launch(twice, 0, 1, weights, memory)

    def hundred_megabytes():
        return Producer(memory, (25 << 20,))

    weights, gate = hundred_megabytes(), Gate(s)
    for _ in range(10):
        launch(weights)
    assert not gate.is_open
    assert gate.holds_up(lambda: [launch(hundred_megabytes()) for _ in range(5)])


def test_the_producer_runs_with_the_arrays_device_current(cuda):
    other, seen = second_gpu(), []
    producer = Producer(counting(other))
    producer.order = lambda _: seen.append(int(rt.check(cu.cuCtxGetCurrent())))
    on_thread(rt.from_dlpack, producer)
    with cuda:
        rt.from_dlpack(producer)
        producer.order(None)
    assert seen == [other.context, other.context, cuda.context]


def test_elements_that_overlap_can_be_read_and_not_written(dev, s):
    whole = dev.zeros((4, 6), "int32")
    repeated = rt.from_dlpack(Producer(whole, (3, 2), (0, 1)))
    for write in (lambda: s.copy(repeated, dev.empty(6, "int32")), lambda: s.fill(repeated, 1)):
        with pytest.raises(ValueError, match="overlap each other"):
            write()
    assert repeated.numpy().shape == (3, 2) and not whole.numpy().any()
