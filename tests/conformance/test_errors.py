"""The exceptions, and the second guarantee: misuse is refused before anything is queued."""

import pickle

import numpy as np
import pytest
from cuda.bindings import driver as cu
from cuda.bindings import nvrtc, runtime

import rtcore as rt
from conformance.support import Gate, kernels, program

SUBCLASSES = [
    rt.DeviceUnavailableError,
    rt.OutOfMemoryError,
    rt.CompileError,
    rt.CaptureError,
    rt.GraphError,
    rt.DeviceFaultError,
    rt.ClosedError,
    rt.UnsupportedError,
    rt.OverloadedError,
    rt.RaceError,
]


@pytest.mark.parametrize("kind", [rt.Error, *SUBCLASSES])
def test_every_error_carries_its_status_through_pickle(kind):
    error = pickle.loads(pickle.dumps(kind("text", code=7, name="NAME", call="call", fatal=True)))
    assert type(error) is kind
    assert isinstance(error, rt.Error)
    assert (str(error), error.code, error.name, error.call, error.fatal) == ("text", 7, "NAME", "call", True)
    bare = kind()
    assert (bare.code, bare.name, bare.call, bare.fatal) == (None, None, None, False)


def test_a_graph_error_pickles_with_its_node_and_log(dev, s):
    with s.capture() as first:
        s.call(int)
    with s.capture() as second:
        s.fill(dev.empty(1), 0)
    with pytest.raises(rt.GraphError) as caught:
        first.instantiate().update(second)
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.node, error.log, error.code) == (caught.value.node, caught.value.log, 910)
    assert "Instantiate the new graph" in str(error)


def test_error_name():
    assert rt.error_name(0) == "CUDA_SUCCESS"
    assert rt.error_name(2) == rt.error_name(np.int8(2)) == "CUDA_ERROR_OUT_OF_MEMORY"
    assert rt.error_name(cu.CUresult.CUDA_ERROR_ILLEGAL_ADDRESS) == "CUDA_ERROR_ILLEGAL_ADDRESS"
    for unknown in (-1, 12345, 10**30):
        assert str(unknown) in rt.error_name(unknown)
    with pytest.raises(TypeError):
        rt.error_name("2")


def test_check_gives_the_values_of_a_call_that_succeeded(cuda):
    with cuda:
        assert rt.check(cu.cuInit(0)) is None
        assert rt.check(cu.cuDeviceGetCount()) == rt.device_counts()["cuda"]
        assert len(rt.check(cu.cuMemGetInfo())) == 2
        with pytest.raises(rt.OutOfMemoryError):
            rt.check(cu.cuMemAlloc(1 << 50))
    assert rt.check(runtime.getLocalRuntimeVersion()) >= 13000
    assert rt.check(nvrtc.nvrtcVersion())[0] == 13


@pytest.mark.parametrize(
    ("status", "kind", "fatal"),
    [
        (cu.CUresult.CUDA_ERROR_INVALID_VALUE, rt.Error, False),
        (cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY, rt.OutOfMemoryError, False),
        (cu.CUresult.CUDA_ERROR_NO_DEVICE, rt.DeviceUnavailableError, False),
        (cu.CUresult.CUDA_ERROR_NOT_SUPPORTED, rt.UnsupportedError, False),
        (cu.CUresult.CUDA_ERROR_STREAM_CAPTURE_INVALIDATED, rt.CaptureError, False),
        (cu.CUresult.CUDA_ERROR_GRAPH_EXEC_UPDATE_FAILURE, rt.GraphError, False),
        (cu.CUresult.CUDA_ERROR_ILLEGAL_ADDRESS, rt.DeviceFaultError, True),
        (cu.CUresult.CUDA_ERROR_ASSERT, rt.DeviceFaultError, True),
        (cu.CUresult.CUDA_ERROR_LAUNCH_TIMEOUT, rt.DeviceFaultError, True),
        (runtime.cudaError_t.cudaErrorMemoryAllocation, rt.OutOfMemoryError, False),
        (runtime.cudaError_t.cudaErrorInsufficientDriver, rt.DeviceUnavailableError, False),
        (runtime.cudaError_t.cudaErrorMisalignedAddress, rt.DeviceFaultError, True),
        (nvrtc.nvrtcResult.NVRTC_ERROR_COMPILATION, rt.CompileError, False),
        (nvrtc.nvrtcResult.NVRTC_ERROR_OUT_OF_MEMORY, rt.OutOfMemoryError, False),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_check_raises_the_exception_for_a_status(status, kind, fatal):
    for result in (status, (status,), (status, None)):
        with pytest.raises(kind, match=status.name) as caught:
            rt.check(result)
        error = caught.value
        assert (type(error), error.code, error.name, error.fatal) == (kind, int(status), status.name, fatal)


@pytest.mark.parametrize("result", [None, 0, (), (0, 1), "CUDA_SUCCESS"])
def test_check_refuses_what_is_not_a_result(result):
    with pytest.raises(TypeError, match="status"):
        rt.check(result)


def assert_nothing_is_queued(s, cases):
    """Each (exception, message, call) is refused at once behind stalled work, and adds no node to a graph."""

    def try_all():
        for index, (kind, message, call) in enumerate(cases):
            with pytest.raises(kind, match=message):
                call()
                pytest.fail(f"case {index} was accepted")

    with Gate(s):
        try_all()
    with s.capture() as graph:
        try_all()
    assert graph.nodes == []


def test_arguments_of_the_wrong_kind_are_refused(dev, s):
    buffer, event = dev.empty(4), dev.event()
    assert_nothing_is_queued(
        s,
        [
            (TypeError, "ndarray", lambda: s.fill(np.zeros(4), 0)),
            (TypeError, "NoneType", lambda: s.fill(None, 0)),
            (TypeError, "function", lambda: s.call(None)),
            (TypeError, "Stream", lambda: s.record(s)),
            (TypeError, "int", lambda: s.record(0)),
            (TypeError, "NoneType", lambda: s.wait(None)),
            (TypeError, "Buffer", lambda: s.wait(buffer)),
            (TypeError, "NoneType", lambda: event.elapsed_time(None)),
            (TypeError, "kernel", lambda: s.launch("add", 1, 1)),
        ],
    )
    with s.capture() as graph:
        pass
    executable = graph.instantiate()
    for method in (executable.launch, executable.upload, executable.update):
        for argument in (None, 0, executable, dev):
            with pytest.raises(TypeError, match=type(argument).__name__):
                method(argument)


def test_bad_launches_are_refused(dev, s):
    saxpy, x = kernels(dev)["saxpy"], dev.zeros(4, "float32")
    most_threads, most_shared = (
        dev.attributes.max_threads_per_block,
        dev.attributes.max_shared_memory_per_block,
    )

    def shaped(grid, block, shared=0):
        return lambda: s.launch(saxpy, grid, block, 1.0, x, x, 4, shared=shared)

    def given(*args):
        return lambda: s.launch(saxpy, 1, 4, *args)

    assert_nothing_is_queued(
        s,
        [
            *((ValueError, "grid", shaped(grid, 1)) for grid in (-1, 2**31, 2**64, (1, 65536), (), (1,) * 4)),
            *((TypeError, "grid", shaped(grid, 1)) for grid in (1.0, None, (1, "2"))),
            *(
                (ValueError, "block", shaped(1, block))
                for block in (0, most_threads + 1, (64, 64), (1, 1, 65))
            ),
            *((ValueError, "shared", shaped(1, 1, shared)) for shared in (-1, most_shared + 1, 2**32)),
            *((TypeError, "shared", shaped(1, 1, shared)) for shared in (None, 1.0)),
            (TypeError, "saxpy.*4 arguments", given(1.0, x, x)),
            (TypeError, "saxpy.*4 arguments", given(1.0, x, x, 4, 4)),
            (TypeError, "saxpy", given(1.0, x, x, 4.0)),
            (OverflowError, "saxpy", given(1.0, x, x, 2**31)),
            (TypeError, "saxpy", given("1", x, x, 4)),
            (TypeError, "int32", given(1.0, x.view("int32"), x, 4)),
            (TypeError, "saxpy", given(1.0, x.ptr, x, 4)),
            (TypeError, "saxpy", given(1.0, np.zeros(4, "float32"), x, 4)),
            (TypeError, "saxpy", lambda: s.launch(saxpy, 0, 1, 1.0, x, x, 4.0)),
        ],
    )


def test_a_python_float_reaches_a_float_parameter_and_an_empty_grid_does_nothing(dev, s):
    saxpy, x, y = kernels(dev)["saxpy"], dev.upload(np.ones(4, "float32")), dev.zeros(4, "float32")
    for grid in (0, (1, 0), (1, 1, 0), (np.int64(1), 1, 1)):
        s.launch(saxpy, grid, (4, 1), 0.1, x, y, 4)
    assert y.numpy().tolist() == [np.float32(0.1)] * 4


def closed(thing):
    thing.close()
    return thing


def test_closed_objects_are_refused_as_arguments(dev, s):
    buffer, gone, event = dev.empty(1, "int32"), closed(dev.empty(1, "int32")), closed(s.record())
    add, stream = kernels(dev)["add"], closed(dev.stream())
    kernel = closed(dev.load(program(dev))["add"])
    calls = [
        lambda: s.copy(buffer, gone),
        lambda: s.copy(gone, buffer),
        lambda: s.copy(gone, bytes(4)),
        lambda: rt.copy(buffer, gone),
        lambda: s.fill(gone, 0),
        lambda: s.launch(add, 1, 1, gone, 1),
        lambda: s.launch(kernel, 1, 1, buffer, 1),
        lambda: s.call(id, gone),
        lambda: s.record(event),
        lambda: s.wait(event),
        lambda: s.wait(stream),
        lambda: dev.upload(gone),
    ]
    assert_nothing_is_queued(s, [(rt.ClosedError, "closed", call) for call in calls])


def test_closed_objects_refuse_all_use(dev, s):
    with s.capture() as graph, dev.stream().capture() as open_graph:
        pass
    executable, open_executable = closed(graph.instantiate()), graph.instantiate()
    stream, event, buffer, open_buffer = (
        closed(dev.stream()),
        closed(s.record()),
        closed(dev.pinned(4)),
        dev.empty(4),
    )
    graph.close()
    for call in [
        *(each.synchronize for each in (stream, event, buffer)),
        *(each.query for each in (stream, event, buffer)),
        *(lambda each=each: each.handle for each in (stream, event, graph, executable)),
        *(stream.record, stream.timer, stream.begin_capture, stream.end_capture, stream.__enter__),
        *(buffer.numpy, buffer.view, buffer.__enter__, graph.instantiate, graph.to_dot),
        lambda: stream.fill(open_buffer, 0),
        lambda: stream.copy(open_buffer, bytes(4)),
        lambda: stream.call(int),
        lambda: stream.launch(kernels(dev)["nothing"], 1, 1),
        lambda: stream.empty(1),
        lambda: stream.wait(s),
        lambda: event.elapsed_time(s.record()),
        lambda: s.record().elapsed_time(event),
        lambda: buffer.ptr,
        lambda: buffer.array,
        lambda: buffer[:1],
        lambda: graph.nodes,
        lambda: executable.launch(s),
        lambda: executable.upload(s),
        lambda: executable.update(open_graph),
        lambda: open_executable.update(graph),
        lambda: open_executable.launch(stream),
    ]:
        with pytest.raises(rt.ClosedError):
            call()


def test_an_argument_that_closes_things_while_it_is_converted_is_survived(dev, s):
    class Closing:
        def __init__(self, victim):
            self.victim = victim

        def __index__(self):
            self.victim.close()
            dev.synchronize()
            return 1

    add = kernels(dev)["add"]
    for call in [
        lambda buffer, _: s.launch(add, 1, 1, buffer, Closing(buffer)),
        lambda buffer, stream: stream.launch(add, 1, 1, buffer, Closing(stream)),
        lambda buffer, _: buffer[Closing(buffer)],
        lambda buffer, _: buffer.view(shape=Closing(buffer)),
        lambda buffer, _: buffer.synchronize(timeout=0) or buffer[: Closing(buffer)],
        lambda _, stream: stream.empty(Closing(stream)),
    ]:
        with pytest.raises(rt.ClosedError):
            call(dev.empty(2, "int32"), dev.stream())
