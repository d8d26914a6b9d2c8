"""Kernels that crash. A CUDA fault lasts until exit, so each of those tests has its own process."""

import pickle
import threading
import time
import weakref

import numpy as np
import pytest

import rtcore as rt
import simcuda
from conformance.support import (
    PATIENCE,
    Background,
    Gate,
    eventually,
    isolated,
    kernels,
    needs_simulator,
)


def assert_faults(call):
    with pytest.raises(rt.DeviceFaultError) as caught:
        call()
    error = pickle.loads(pickle.dumps(caught.value))
    assert error.fatal
    assert error.code
    assert error.name in str(error)
    return error


def waits_for(dev, s, crash):
    """Queues work behind `crash()`, and gives every way to wait for it."""
    buffer, start = dev.zeros(4), s.record()
    with Gate(s), s.timer() as timer:
        crash()
        s.fill(buffer, 1)
        event = s.record()
    return {
        "stream": s.synchronize,
        "with a timeout": lambda: s.synchronize(timeout=PATIENCE),
        "event": event.synchronize,
        "buffer": buffer.synchronize,
        "numpy": buffer.numpy,
        "copy": lambda: rt.copy(np.empty(4, "uint8"), buffer),
        "timer": lambda: timer.ms,
        "elapsed_time": lambda: start.elapsed_time(event),
        "device": dev.synchronize,
        "device with a timeout": lambda: dev.synchronize(timeout=PATIENCE),
        "polling the stream": lambda: eventually(s.query),
        "polling the event": lambda: eventually(event.query),
        "polling the buffer": lambda: eventually(buffer.query),
    }


@pytest.mark.parametrize(
    "first", ["stream", "event", "buffer", "device", "elapsed_time", "polling the buffer"]
)
@isolated
def test_after_a_fault_on_a_gpu_everything_raises(cuda, first):
    s, idle, untouched, unrecorded = cuda.stream(), cuda.stream(), cuda.zeros(4), cuda.event()
    waits = waits_for(cuda, s, lambda: s.launch(kernels(cuda)["crash"], 1, 1))
    error = assert_faults(waits[first])
    assert "restart" in str(error)
    for call in [
        *waits.values(),
        *(each.synchronize for each in (idle, untouched, unrecorded, cuda.default_stream)),
        *(cuda.stream, cuda.event, idle.record, idle.begin_capture),
        lambda: cuda.empty(4),
        lambda: idle.fill(untouched, 1),
    ]:
        assert assert_faults(call).code == error.code
    for each in (s, idle, untouched, unrecorded):
        each.close()
    assert rt.device("cpu").upload([1]).numpy() == 1


@isolated
def test_a_fault_wakes_every_waiter_and_releases_what_skipped_calls_held(dev):
    s, follower, buffer, argument, calls = dev.stream(), dev.stream(), dev.zeros(4), [np.ones(1)], []
    alive, failed = weakref.ref(argument[0]), dev.event()
    with Gate(s):
        s.launch(kernels(dev)["crash"], 1, 1)
        s.call(lambda _: calls.append(1), argument.pop())
        follower.wait(s.record(failed))
        follower.fill(buffer, 1)
        waiters = [Background(assert_faults, each.synchronize) for each in (s, s, failed, buffer)]
    for waiter in waiters:
        waiter.result()
    eventually(lambda: alive() is None)
    assert calls == []


@pytest.mark.parametrize("in_graph", [False, True])
@isolated(PYTHONMALLOC="debug")
def test_a_fault_on_another_stream_frees_nothing_under_a_running_call(dev, in_graph):
    s, other, crash = dev.stream(), dev.stream(), kernels(dev)["crash"]
    entered, leave, seen, argument = threading.Event(), threading.Event(), [], [np.arange(3)]
    alive = weakref.ref(argument[0])

    def slow(array):
        entered.set()
        leave.wait(PATIENCE)
        seen.append(array.tolist())

    if in_graph:
        with s.capture() as graph:
            s.call(slow, argument.pop())
        graph.instantiate().launch(s)
        graph.close()
    else:
        s.call(slow, argument.pop())
    assert entered.wait(PATIENCE)
    other.launch(crash, 1, 1)
    assert_faults(other.synchronize)
    time.sleep(0.1)  # several passes of the thread that releases finished work
    leave.set()
    eventually(lambda: alive() is None)
    assert seen == [[0, 1, 2]]


@needs_simulator
@pytest.mark.parametrize("name", ["stream", "event", "buffer", "producer"])
@isolated
def test_a_fault_from_another_library_reaches_a_wait_with_nothing_to_wait_for(cuda, name):
    s, buffer = cuda.stream(), cuda.zeros(4)
    event = s.record()
    cuda.synchronize()
    with cuda:
        simcuda.inject_fault("ECC_UNCORRECTABLE")
        calls = {"stream": s.synchronize, "event": event.synchronize, "buffer": buffer.synchronize}
        error = assert_faults(calls.get(name, lambda: s.fill(buffer, 0)))
    assert error.name == "CUDA_ERROR_ECC_UNCORRECTABLE"


# On the CPU a fault ends only its stream.


@pytest.mark.parametrize("captured", [False, True])
def test_every_wait_raises_a_cpu_fault(cpu, captured):
    def crash():
        if captured:
            executable.launch(s)
        else:
            s.launch(kernels(cpu)["crash"], 2, 2)

    s = cpu.stream()
    with s.capture() as graph:
        s.launch(kernels(cpu)["crash"], 2, 2)
    executable = graph.instantiate()
    names = list(waits_for(cpu, s, int))
    for name in names:
        s = cpu.stream()
        assert "new stream" in str(assert_faults(waits_for(cpu, s, crash)[name])), name
        for call in (s.synchronize, s.query, s.record, s.begin_capture):
            assert_faults(call)
        cpu.synchronize()


def test_a_cpu_fault_drops_later_work_and_spares_other_streams(cpu):
    s, other, buffer = cpu.stream(), cpu.stream(), cpu.zeros(3)
    with Gate(s):
        s.fill(buffer[0], 1)
        earlier = s.record()
        s.launch(kernels(cpu)["crash"], 1, 1)
        s.fill(buffer[1], 2)
    other.fill(buffer[2], 3)
    assert_faults(s.synchronize)
    earlier.synchronize()
    other.synchronize()
    assert buffer.array.tolist() == [1, 0, 3]


@pytest.mark.parametrize("captured", [False, True])
def test_results_that_a_cpu_fault_dropped_are_never_read_as_good(cpu, captured):
    s, results = cpu.stream(), [cpu.zeros(1), cpu.zeros(1)]
    with Gate(s):
        if captured:
            s.begin_capture()
        s.launch(kernels(cpu)["crash"], 1, 1)
        for result in results:
            s.fill(result, 1)
        if captured:
            executable = s.end_capture().instantiate()
            executable.launch(s)
    for result in results:
        assert_faults(result.numpy)
        rt.copy(result, b"\2")
        assert result.numpy()[0] == 2


def test_every_thread_that_waits_for_a_dropped_result_is_told(cpu):
    class Timeout(float):
        """A wait compares it as it begins."""

        def __gt__(self, other):
            begun.append(self)
            return float(self) > other

    s, result, begun = cpu.stream(), cpu.zeros(1), []
    with Gate(s):
        s.launch(kernels(cpu)["crash"], 1, 1)
        s.fill(result, 1)
        waits = [Background(result.synchronize, Timeout(PATIENCE)) for _ in range(3)]
        eventually(lambda: len(begun) == len(waits))
        time.sleep(0.06)
    for wait in waits:
        assert_faults(wait.result)
    result.synchronize()


def test_a_closed_cpu_streams_fault_goes_to_the_device(cpu):
    cpu.stream().launch(kernels(cpu)["crash"], 1, 1)
    assert_faults(cpu.synchronize)
    cpu.synchronize()


@pytest.mark.parametrize("noticed_by", ["synchronize", "record", "device"])
def test_the_cpus_default_stream_recovers_once_its_fault_is_raised(cpu, noticed_by):
    s = cpu.default_stream
    for _ in range(2):
        s.launch(kernels(cpu)["crash"], 1, 1)
        assert_faults(cpu.synchronize if noticed_by == "device" else getattr(s, noticed_by))
        assert cpu.upload([5]).numpy() == 5
    cpu.synchronize()
