"""A stream of a green context, wrapped."""

import asyncio

import pytest
from cuda.bindings import driver as cu
from driver.support import Gpu, ok

import simcuda
from conformance.support import Gate, kernels, needs_simulator, replay, second_gpu


@pytest.fixture
def green(cuda):
    """The context's handle, and its stream as rtcore's."""
    kernels(cuda)
    with Gpu(cuda.index) as gpu:
        context = gpu.green_context()
        stream = cuda.wrap_stream(int(gpu.green_stream(context)))
        yield ok(cu.cuCtxFromGreenCtx(context)), stream
        stream.synchronize()
        stream.close()


def test_it_launches_copies_and_waits_for_other_streams(cuda, green):
    _, stream = green
    other, add, host = cuda.stream(), kernels(cuda)["add"], cuda.pinned(4, "int32")
    data = stream.empty(4, "int32")
    stream.fill(data, 1)
    with Gate(stream):
        other.wait(stream)
        other.launch(add, 1, 4, data, 2)
        stream.wait(other)
        stream.launch(add, 1, 4, data, 4)
        stream.copy(host, data)
        done = stream.record()
        assert not done.query()
    done.synchronize()
    assert host.array.tolist() == [7] * 4


def test_it_is_captured_and_awaited_while_its_context_is_current(cuda, green):
    context, stream = green
    data = cuda.zeros(4, "int32")

    async def add_again():
        stream.launch(kernels(cuda)["add"], 1, 4, data, 1)
        await stream

    ok(cu.cuCtxPushCurrent(context))
    try:
        with stream.capture() as graph:
            stream.launch(kernels(cuda)["add"], 1, 4, data, 2)
        replay(graph, stream, 2)
        asyncio.run(add_again())
        assert int(ok(cu.cuCtxGetCurrent())) == int(context)
    finally:
        ok(cu.cuCtxPopCurrent())
    assert data.numpy().tolist() == [5] * 4


def test_another_device_refuses_it(green):
    with pytest.raises(ValueError, match="stream"):
        second_gpu().wrap_stream(green[1].handle)


@needs_simulator
def test_events_work_on_a_driver_that_will_not_record_them_on_its_stream(green):
    _, stream = green
    with simcuda.fail_call("cuEventRecord", "INVALID_HANDLE", times=None), Gate(stream):
        done = stream.record()
        assert not done.query()
    done.synchronize()
