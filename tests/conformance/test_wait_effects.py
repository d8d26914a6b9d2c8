"""rtcore waits by polling, and must still have the effects of the driver's own waits."""

import asyncio
import ctypes
import threading

import numpy as np
import pytest

import rtcore as rt
import simcuda
from conformance.support import Gate, isolated, kernels, needs_simulator, press_ctrl_c_during, second_gpu

GREET = 'extern "C" __global__ void greet(int* x) { printf("hello %d\\n", ++*x); }'
MIB = 1 << 20


async def wait_for(target):
    await target


WAITS = {
    "stream": lambda s, x: s.synchronize(),
    "event": lambda s, x: s.record().synchronize(),
    "buffer": lambda s, x: x.synchronize(),
    "device": lambda s, x: s.device.synchronize(timeout=30),
    "after a query": lambda s, x: (list(iter(x.query, True)), x.synchronize()),
    "await": lambda s, x: asyncio.run(wait_for(s)),
}


def printed(capfd):
    ctypes.CDLL(None).fflush(None)
    return capfd.readouterr().out


@pytest.mark.parametrize("wait", WAITS)
def test_a_kernels_output_has_appeared_when_a_wait_returns(dev, capfd, wait):
    s, x = dev.stream(), dev.zeros(1, "int32")
    s.launch(dev.compile(GREET)["greet"], 1, 1, x)
    WAITS[wait](s, x)
    assert printed(capfd) == "hello 1\n"


def test_a_wait_through_another_gpus_stream_shows_the_output(cuda, capfd):
    s, follower = cuda.stream(), second_gpu().stream()
    s.launch(cuda.compile(GREET)["greet"], 1, 1, cuda.zeros(1, "int32"))
    follower.wait(s)
    follower.synchronize()
    assert printed(capfd) == "hello 1\n"


@needs_simulator
@isolated
def test_awaiting_an_event_behind_another_librarys_work_flushes_its_output(cuda):
    s = cuda.stream()
    assert s.handle
    with simcuda.counting_calls() as calls:
        asyncio.run(wait_for(s.record()))
    assert calls["cuStreamSynchronize"] == 1


def test_a_kernels_output_has_appeared_when_a_pipeline_answers(dev, capfd):
    greet, row = dev.compile(GREET)["greet"], rt.Row(1, "int32")

    def forward(s, n, x, y):
        s.launch(greet, 1, 1, x)
        s.copy(y, x)

    with rt.Pipeline(dev, forward, inputs={"x": row}, outputs={"y": row}, buckets=(1,)) as pipe:
        printed(capfd)
        pipe.run(x=np.array([[6]], "int32"))
        assert printed(capfd) == "hello 7\n"


@needs_simulator
@isolated(SIMCUDA_MEMORY="256M")
@pytest.mark.parametrize("then", ["nothing", "wait", "close", "stall", "use elsewhere"])
def test_running_out_of_memory_gets_back_what_the_drivers_pool_holds(cuda, then):
    s, other = cuda.stream(), cuda.stream()
    x = s.empty(160 * MIB)
    if then == "use elsewhere":
        other.wait(s)
        other.fill(x[:4], 0)
    del x
    if then in ("wait", "stall"):
        s.synchronize()
    if then == "close":
        s.close()
    if then == "stall":
        allocated = rt.device("cpu").pinned(1, "int32").array
        allocated[0] = 0
        s.call(lambda: list(iter(lambda: allocated[0], 1)))
    assert cuda.empty(160 * MIB).nbytes == 160 * MIB
    if then == "stall":
        allocated[0] = 1


@needs_simulator
@isolated(SIMCUDA_MEMORY="256M")
def test_getting_memory_back_answers_ctrl_c(cuda):
    kernels(cuda)
    s = cuda.stream()
    with Gate(s):
        s.empty(160 * MIB)
        press_ctrl_c_during(lambda: cuda.empty(160 * MIB))
    assert cuda.empty(160 * MIB).nbytes == 160 * MIB


@needs_simulator
def test_await_uses_no_driver_callback_and_no_other_stream(cuda):
    s, x = cuda.stream(), cuda.empty(4)

    async def main():
        with Gate(s):
            s.fill(x, 1)
            tasks = [asyncio.ensure_future(target) for target in (s, s.record(), x)]
            await asyncio.sleep(0)
        await asyncio.gather(*tasks)

    asyncio.run(main())
    with simcuda.counting_calls() as calls:
        asyncio.run(main())
    assert not [
        name for name in calls if any(part in name for part in ("Callback", "HostFunc", "StreamCreate"))
    ]
    assert not calls["cuStreamWaitEvent"]


def test_another_streams_call_holds_up_no_await(dev):
    blocked, s, x = dev.stream(), dev.stream(), dev.empty(4)

    async def main():
        woken, seen = threading.Event(), []
        blocked.call(lambda: seen.append(woken.wait(30)))
        with Gate(s):
            s.fill(x, 1)
            task = asyncio.ensure_future(x)
            await asyncio.sleep(0.02)
        await task
        woken.set()
        await blocked
        assert seen == [True]

    kernels(dev)
    asyncio.run(main())


def test_an_event_that_is_given_out_and_recorded_again_wakes_no_waiter_early(dev):
    s, idle = dev.stream(), dev.stream()

    async def main():
        with Gate(s):
            event = s.record()
            task = asyncio.ensure_future(event)
            await asyncio.sleep(0)
            assert event.handle
            idle.record(event).synchronize()
            await asyncio.sleep(0.03)
            assert not task.done()
        await task

    asyncio.run(main())
