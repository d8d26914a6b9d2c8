"""A driver can wait for a stream callback under a lock of its own, so no call into it may hold the GIL."""

import asyncio
import os
import threading
import time

import numpy as np

import rtcore as rt
import simcuda
from conformance.support import Background, Gate, eventually, isolated, kernels, needs_simulator, program


@isolated
def test_a_module_loads_behind_a_callback_while_other_threads_query(cuda):
    s, other, loadable = cuda.stream(), cuda.stream(), program(cuda)
    event, ran, stop = other.record(), [], threading.Event()

    def query():
        while not stop.is_set():
            other.query(), event.query(), cuda.event(), event.elapsed_time(event)

    querying = Background(query)
    for index in range(3):
        s.call(time.sleep, 0.06)
        s.call(ran.append, index)
        assert "add" in cuda.load(loadable)
    stop.set()
    querying.result()
    s.synchronize()
    assert ran == [0, 1, 2]


def use_everything(cuda):
    s, x = cuda.stream(priority=-1), cuda.zeros(64, "int32")
    module = cuda.load(program(cuda))
    add = module["add"]
    assert add.occupancy(shared=64 << 10).block_size
    with cuda, s.timer() as timer:
        s.launch(add, 1, 64, x, 1)
        s.copy(s.empty(64, "int32"), x)
        s.empty(64, "int32")
    event = s.record()
    s.synchronize()
    assert timer.ms >= 0 and s.query() and x.query() and event.query()
    cuda.schedule = cuda.schedule
    wrapped = cuda.wrap_stream(s.handle)
    with wrapped.capture() as graph:
        wrapped.launch(add, 1, 64, x, 1)
    assert len(graph.nodes) == 1
    graph.instantiate().launch(s)
    assert x.__cuda_array_interface__["shape"] == cuda.wrap(x.ptr, 64, "int32").shape
    rt.from_dlpack(x)

    async def wait():
        await s, await s.record(), await x

    asyncio.run(wait())
    with rt.trace(os.devnull):
        s.fill(x, 3)
        s.synchronize()
    row = {"x": rt.Row(4, "f4")}, {"y": rt.Row(4, "f4")}
    with rt.Pipeline(cuda, lambda s, n, x, y: s.copy(y, x), inputs=row[0], outputs=row[1]) as pipe:
        pipe.run(x=np.ones((40, 4), "f4"))
    try:
        cuda.empty(1 << 60)
    except rt.OutOfMemoryError:
        cuda.memory_info(), cuda.synchronize()


@needs_simulator
@isolated
def test_no_driver_call_holds_the_gil_once_a_callback_has_been_queued(cuda):
    cuda.stream().call(int)
    with simcuda.calls_holding_gil() as calls:
        use_everything(cuda)
    assert not calls


@needs_simulator
@isolated
def test_rtcores_own_threads_never_hold_the_gil_in_the_driver(cuda):
    add = kernels(cuda)["add"]
    with simcuda.calls_holding_gil() as calls:
        use_everything(cuda)
        cuda.synchronize()
        before, s = simcuda.live_handles(), cuda.stream()
        with Gate(s):
            s.launch(add, 1, 64, cuda.empty(64, "int32"), 1)
            s.close()
            time.sleep(0.1)
        eventually(lambda: simcuda.live_handles()["stream"] <= before["stream"])
    assert {thread for _, thread in calls} == {threading.get_native_id()}


@isolated
def test_queries_on_other_threads_break_no_capture(cuda):
    s, add, x = cuda.stream(), kernels(cuda)["add"], cuda.zeros(1, "int32")
    s.call(int)
    stop = threading.Event()

    def query():
        while not stop.is_set():
            try:
                s.query()
            except rt.CaptureError as error:
                assert error.code is None

    threads = [Background(query) for _ in range(2)]
    try:
        for _ in range(40):
            with s.capture() as graph:
                s.launch(add, 1, 1, x, 1)
            graph.instantiate().launch(s)
    finally:
        stop.set()
    for thread in threads:
        thread.result()
    assert x.numpy()[0] == 40
