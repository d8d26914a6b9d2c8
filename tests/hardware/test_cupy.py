"""rtcore beside CuPy. That needs the CUDA runtime, which refuses the simulated driver.

CuPy's kernel runs once before a stream is stalled, as loading it may wait for the device.
"""

import asyncio
import weakref

import numpy as np
import pytest

import rtcore as rt
import simcuda
from conformance.peers import counting, stays_false
from conformance.support import Gate, eventually, kernels, program, replay


@pytest.fixture(scope="module")
def cupy():
    if simcuda.active() or not rt.devices("cuda"):
        pytest.skip("needs a real GPU")
    module = pytest.importorskip("cupy", reason="needs CuPy, and a GPU for it")
    increment(module.zeros(4, "int32"))
    module.cuda.Device().synchronize()
    return module


@pytest.fixture
def gpu(cupy):
    return rt.device("cuda:0")


@pytest.fixture
def array(cupy):
    values = cupy.arange(4, dtype="int32")
    cupy.cuda.Device().synchronize()
    return values


def increment(array):
    array += 1
    return array


def as_cupys(cupy, s):
    if hasattr(cupy.cuda.Stream, "from_external"):  # since CuPy 14
        return cupy.cuda.Stream.from_external(s)
    return cupy.cuda.ExternalStream(s.handle)


class OnlyInterface:
    """Hides an array's DLPack methods."""

    def __init__(self, array):
        self.array, self.__cuda_array_interface__ = array, array.__cuda_array_interface__


@pytest.mark.parametrize("dtype", ["bool", "int64", "float16", "float32", "complex64"])
@pytest.mark.parametrize("convert", ["from_dlpack", "asarray"])
def test_memory_is_shared_both_ways(cupy, gpu, convert, dtype):
    values = np.arange(6).reshape(2, 3).astype(dtype)
    theirs = cupy.asarray(values)[1:]
    buffer = rt.from_dlpack(theirs if convert == "from_dlpack" else OnlyInterface(theirs))
    back = getattr(cupy, convert)(buffer)
    assert (buffer.device, buffer.ptr, back.data.ptr) == (gpu, theirs.data.ptr, theirs.data.ptr)
    np.testing.assert_array_equal(buffer.numpy(), values[1:], strict=True)
    np.testing.assert_array_equal(back.get(), values[1:], strict=True)


@pytest.mark.parametrize("convert", ["from_dlpack", "asarray"])
def test_empty_arrays_go_both_ways(cupy, gpu, convert):
    s, theirs = gpu.stream(), getattr(cupy, convert)(gpu.empty((0, 3), "int32"))
    for empty in (theirs, OnlyInterface(theirs)):
        s.launch(kernels(gpu)["add"], 0, 1, empty, 1)
        assert rt.from_dlpack(empty).shape == (0, 3)


@pytest.mark.parametrize("kind", ["null", "ptds", "non_blocking"])
def test_cupys_stream_waits_for_an_exported_buffer(cupy, gpu, kind):
    buffer, s = counting(gpu), gpu.stream()
    with cupy.cuda.Stream(**{kind: True}) as stream:
        with Gate(s):
            s.fill(buffer, 5)
            theirs = increment(cupy.from_dlpack(buffer))
            buffer.close()
            assert stays_false(lambda: stream.done)
        assert theirs.get().tolist() == [6] * 4


def test_asarray_waits_for_the_interfaces_stream(cupy, gpu):
    buffer, s, arrays = counting(gpu), gpu.stream(), []
    gate = Gate(s)
    s.fill(buffer, 5)
    assert gate.holds_up(lambda: arrays.append(cupy.asarray(buffer).get()))
    assert arrays[0].tolist() == [5] * 4


@pytest.mark.parametrize("kind", ["null", "non_blocking"])
@pytest.mark.parametrize("only_interface", [False, True])
def test_a_launch_waits_for_an_arrays_work(cupy, gpu, array, kind, only_interface):
    s, result = gpu.stream(), counting(gpu)
    with cupy.cuda.Stream(**{kind: True}) as stream:
        wrapper = gpu.wrap_stream(stream.ptr)
        with Gate(wrapper):
            increment(array)
            s.launch(kernels(gpu)["twice"], 1, 4, OnlyInterface(array) if only_interface else array, result)
            if only_interface:  # which names a stream that can be made to wait in turn
                increment(array)
            assert stays_false(s.query)
        wrapper.close()
        assert result.numpy().tolist() == [2, 4, 6, 8]
        stream.synchronize()


def test_managed_memory_is_a_kernel_argument(cupy, gpu):
    s, managed = gpu.stream(), cupy.ndarray(4, "int32", cupy.cuda.malloc_managed(16))
    s.fill(managed, 1)
    s.launch(kernels(gpu)["add"], 1, 4, managed, 2)
    s.synchronize()
    assert managed.get().tolist() == [3] * 4


def test_a_strided_array_becomes_a_view(gpu, array):
    for strided in (array[::2], OnlyInterface(array[::2])):
        assert rt.from_dlpack(strided).numpy().tolist() == array.get()[::2].tolist()


def test_await_covers_cupys_work_on_rtcores_stream(cupy, gpu, array):
    s = gpu.stream()

    async def main():
        with as_cupys(cupy, s), Gate(s):
            increment(array)
            task = asyncio.ensure_future(s)
            await asyncio.sleep(0.02)
            assert not task.done()
        await task

    asyncio.run(main())
    assert array.get().tolist() == [1, 2, 3, 4]


def test_cupys_work_in_rtcores_capture(cupy, gpu, array):
    s = gpu.stream()
    with as_cupys(cupy, s), s.capture(keep=[array]) as graph:
        increment(array)
        s.launch(kernels(gpu)["add"], 1, 4, array, 10)
    replay(graph, s, 2)
    assert array.get().tolist() == [22, 23, 24, 25]


def test_cupys_graph_owns_rtcores_launch(cupy, gpu, array):
    stream, source = cupy.cuda.Stream(non_blocking=True), counting(gpu)
    s, twice, owner = gpu.wrap_stream(stream.ptr), gpu.load(program(gpu))["twice"], {source}
    alive, source = weakref.ref(owner), gpu.wrap(source.ptr, 4, "int32", owner=owner)
    with stream:
        stream.begin_capture()
        s.launch(twice, 1, 4, source, array)
        increment(array)
        del twice, source, owner
        graph = stream.end_capture()
    s.close()
    gpu.synchronize()
    graph.launch(stream)
    stream.synchronize()
    assert (array.get().tolist(), alive() is not None) == ([1, 3, 5, 7], True)
    del graph
    eventually(lambda: alive() is None)


def test_cupys_graph_is_adopted(cupy, gpu, array):
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        increment(array)
        theirs = stream.end_capture()
    graph = rt.Graph.adopt(gpu, theirs.graph, keep=[array])
    del theirs
    replay(graph, gpu.stream(), 3)
    assert array.get().tolist() == [3, 4, 5, 6]
