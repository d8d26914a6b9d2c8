"""What holds up calls and work that have nothing to do with it: module loads and shared hardware queues."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from cuda.bindings import driver as cu

from driver.support import Gpu, ok, own_process, poll, status

pytestmark = pytest.mark.unconfirmed


def test_module_load_waits_for_queued_work(gpu):
    cubin, gate = gpu.cubin, gpu.gate(gpu.stream())
    assert gate.holds_up(lambda: (0, gpu.own(cu.cuModuleLoadData(cubin), cu.cuModuleUnload)))


def test_loading_a_function_waits_for_queued_work(gpu):
    assert gpu.module
    assert gpu.gate(gpu.stream()).holds_up(lambda: (0, gpu.kernel("add")))


@pytest.mark.parametrize("name", ["cuStreamQuery", "cuEventQuery", "cuEventDestroy"])
def test_other_threads_block_behind_a_waiting_load(gpu, name):
    cubin, idle, event = gpu.cubin, gpu.stream(), ok(cu.cuEventCreate(0))
    ok(cu.cuEventRecord(event, idle))
    ok(cu.cuStreamSynchronize(idle))
    gate, begun = gpu.gate(gpu.stream()), threading.Event()

    def load():
        ok(cu.cuCtxSetCurrent(gpu.context))
        begun.set()
        return cu.cuModuleLoadData(cubin)

    with ThreadPoolExecutor(1) as threads:
        loading = threads.submit(load)
        begun.wait()
        time.sleep(0.3)  # nothing shows that the load has reached its wait
        blocked = gate.holds_up(lambda: getattr(cu, name)(idle if name == "cuStreamQuery" else event))
        gpu.own(loading.result(), cu.cuModuleUnload)
    if name != "cuEventDestroy":
        ok(cu.cuEventDestroy(event))
    assert blocked


@own_process(CUDA_DEVICE_MAX_CONNECTIONS="8")
def test_waiting_stream_holds_up_some_unrelated_ones():
    with Gpu() as gpu:
        stalled, others = gpu.stream(), [gpu.stream() for _ in range(32)]
        events = [gpu.event() for _ in others]
        gate = gpu.gate(stalled)
        gpu.event(stalled)
        for stream, event in zip(others, events, strict=True):
            ok(cu.cuEventRecord(event, stream))
        poll(others[0])
        time.sleep(0.1)
        assert "NOT_READY" in {status(cu.cuEventQuery(event)) for event in events}
        gate.open()
        for event in events:
            ok(cu.cuEventSynchronize(event))
