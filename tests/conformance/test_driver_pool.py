"""The driver's pool behind `s.empty` on CUDA: when it is made, and when it gives memory back."""

import threading
import time

import pytest

import simcuda
from conformance.support import Background, eventually, isolated, needs_simulator

pytestmark = needs_simulator

MIB = 1 << 20


def reserved(dev):
    free, total = dev.memory_info()
    return total - free


@isolated
def test_pool_is_made_once_on_first_use(cuda):
    streams = [cuda.stream() for _ in range(8)]
    assert cuda.zeros(4, "int32").numpy().tolist() == [0] * 4
    cuda.synchronize()
    assert simcuda.call_counts()["cuMemPoolCreate"] == 0

    start = threading.Barrier(len(streams))
    threads = [Background(lambda s: (start.wait(), s.empty(MIB)), stream) for stream in streams]
    for thread in threads:
        thread.result()
    assert simcuda.live_handles()["pool"] == 1


@isolated(SIMCUDA_POOLS=0)
def test_device_works_without_a_pool(cuda):
    stream = cuda.stream()
    for value in (3, 4):
        buffer = stream.empty(4, "int32")
        stream.fill(buffer, value)
        assert buffer.numpy().tolist() == [value] * 4
    cuda.synchronize()
    assert simcuda.call_counts()["cuMemPoolCreate"] == 1


@pytest.mark.parametrize("wait", ["stream", "device", "device twice"])
@isolated
def test_steady_loop_neither_unmaps_nor_maps(cuda, wait):
    stream = cuda.stream()

    def step():
        stream.empty(1024 * MIB, "uint8").close()
        (stream if wait == "stream" else cuda).synchronize()
        if wait == "device twice":
            cuda.synchronize()

    step()
    with simcuda.counting_memory_traffic() as traffic:
        for _ in range(50):
            step()
        # Also across the moments at which the pool looks for memory to give back.
        while wait != "stream" and simcuda.call_counts()["cuMemPoolGetAttribute"] < 4:
            step()
    assert not traffic


@isolated
def test_memory_that_stays_unused_is_given_back_but_later_if_it_was_needed_again(cuda):
    stream, before = cuda.stream(), reserved(cuda)

    def seconds_kept():
        began = time.monotonic()
        stream.empty(1024 * MIB, "uint8").close()
        cuda.synchronize()
        eventually(lambda: (cuda.synchronize(), reserved(cuda) - before == 256 * MIB)[1])
        return time.monotonic() - began

    # Only lower bounds, which a slow machine cannot break.
    assert seconds_kept() >= 1
    assert seconds_kept() >= 2


@isolated
def test_frees_on_a_closed_stream_count(cuda):
    stream = cuda.stream()
    stream.empty(MIB).close()
    stream.synchronize()
    streams = simcuda.live_handles()["stream"]
    with simcuda.counting_calls() as calls:
        stream.close()
        eventually(lambda: simcuda.live_handles()["stream"] < streams)
    assert calls["cuStreamSynchronize"] == 1
