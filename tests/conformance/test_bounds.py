"""What a stream holds is bounded, and running out of memory is an error that can be recovered from."""

import os
import pickle
import time
from pathlib import Path

import numpy as np
import pytest

import rtcore as rt
from conformance.support import (
    Background,
    Gate,
    isolated,
    kernels,
    needs_simulator,
    press_ctrl_c_during,
)

MIB = 1 << 20


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def count_until_stuck(produce, most):
    """Calls `produce` on a thread. Gives the number of the call that got stuck, and the thread."""
    done = [0]

    def run():
        for done[0] in range(1, most + 1):
            produce()

    producer, seen = Background(run), None
    while seen != done[0] or not seen:
        seen = done[0]
        time.sleep(0.15)
    return seen, producer


def test_a_producer_that_is_far_ahead_waits_and_loses_nothing(dev, s):
    calls = []
    with Gate(s):
        ahead, producer = count_until_stuck(lambda: s.call(calls.append, None), 6000)
        assert ahead < 4096 + 512
        with pytest.raises(TimeoutError):
            s.synchronize(timeout=0.01)
    producer.result()
    s.synchronize()
    assert len(calls) == 6000


def test_a_producer_that_drops_much_memory_waits(dev, s):
    with Gate(s):
        ahead, producer = count_until_stuck(lambda: s.fill(dev.empty(32 * MIB)[:1], 0), 20)
        assert ahead * 32 <= 256 + 3 * 32
    producer.result()


def test_a_producer_that_drops_large_host_arrays_waits(cpu):
    s, target = cpu.stream(), cpu.empty(32 * MIB)
    with Gate(s):
        ahead, producer = count_until_stuck(lambda: s.copy(target, np.zeros(32 * MIB, "uint8")), 14)
        assert ahead * 32 <= 256 + 3 * 32
    producer.result()
    s.synchronize()


def test_a_producer_that_hands_large_arrays_to_calls_waits(dev, s):
    with Gate(s):
        ahead, producer = count_until_stuck(lambda: s.call(len, np.empty(32 * MIB, "uint8")), 20)
        assert ahead * 32 <= 256 + 3 * 32
    producer.result()


def test_a_producer_that_is_held_back_answers_ctrl_c(dev, s):
    def produce():
        for _ in range(20):
            s.fill(dev.empty(64 * MIB)[:1], 0)

    with Gate(s):
        press_ctrl_c_during(produce)
    buffer = dev.empty(4)
    s.fill(buffer, 2)
    assert buffer.numpy().tolist() == [2] * 4


@isolated
def test_a_million_operations_with_no_synchronize_leave_memory_flat(dev):
    s, other, event = dev.stream(), dev.stream(), dev.event()
    counter, source, target = dev.zeros(1, "int32"), dev.pinned(64), dev.empty(64)
    add = kernels(dev)["add"]
    with s.capture() as graph:
        s.fill(target, 1)
    executable = graph.instantiate()

    def hundred_operations():
        s.launch(add, 1, 1, counter, 1)
        s.call(int)
        s.record()
        other.wait(s)
        executable.launch(s)
        s.fill(s.empty(64), 0)
        s.copy(dev.empty(64), source)
        for _ in range(31):
            s.copy(target, source)
            s.copy(target[:8], source[8:16])
            s.record(event)

    for _ in range(1500):
        hundred_operations()
    warm = resident_bytes()
    for _ in range(10_000):
        hundred_operations()
    growth = resident_bytes() - warm
    assert growth < 4 * MIB, f"{growth} bytes"
    assert counter.numpy()[0] == 11_500


@isolated
def test_short_lived_streams_and_graphs_leave_memory_flat(dev):
    shared = dev.empty(64)

    def requests(count):
        for index in range(1, count + 1):
            s = dev.stream()
            with s.capture() as graph:
                s.fill(shared, 1)
                s.fill(s.empty(4096), 1)
            graph.instantiate().launch(s)
            s.synchronize()
            # Dropped streams pile up while the disposer's thread gets no core, which would look like a leak.
            if index % 20 == 0:
                dev.synchronize()

    def growth():
        before = resident_bytes()
        requests(2000)
        return resident_bytes() - before

    requests(300)
    # A leak grows in every round, and a new high-water mark in only one.
    rounds = [growth() for _ in range(3)]
    assert sorted(rounds)[1] < MIB // 2, f"{rounds} bytes"


@pytest.mark.parametrize("how", ["empty", "zeros", "pinned", "ordered"])
def test_out_of_memory_gives_the_size_wanted_and_what_is_free(dev, s, how):
    wanted = 1 << 50
    with pytest.raises(rt.OutOfMemoryError) as caught:
        (s.empty if how == "ordered" else getattr(dev, how))(wanted // 4, "float32")
    for error in (caught.value, pickle.loads(pickle.dumps(caught.value))):
        assert isinstance(error, MemoryError)
        assert (error.code, error.fatal, error.requested) == (2, False, wanted)
        assert 0 < error.free < wanted
        assert f"{wanted} bytes" in str(error)
        assert f"{error.free} bytes" in str(error)
    if dev.kind == "cuda":
        assert error.name == "CUDA_ERROR_OUT_OF_MEMORY"
        # Pinned memory meets its pool's cap before the driver is asked.
        assert error.call.startswith("PoolAllocator" if how == "pinned" else "cuMem")
    buffer = s.empty(4)
    s.fill(buffer, 1)
    assert buffer.numpy().tolist() == [1] * 4


def test_out_of_memory_does_not_break_a_capture(dev, s):
    buffer = dev.zeros(4)
    with s.capture("global") as graph:
        with pytest.raises(rt.OutOfMemoryError):
            s.empty(1 << 50)
        s.fill(buffer, 1)
    graph.instantiate().launch(s)
    assert buffer.numpy().tolist() == [1] * 4


@needs_simulator
@isolated(SIMCUDA_MEMORY="128M", SIMCUDA_PINNED_MEMORY="128M")
def test_memory_that_was_let_go_of_is_found_before_an_allocation_fails(cuda):
    s, other = cuda.stream(), cuda.stream()
    makers = [cuda.empty, s.empty, other.empty, cuda.empty, cuda.pinned, cuda.pinned, s.empty]
    for make in makers * 2:
        buffer = make(80 * MIB)
        s.wait(other)
        s.fill(buffer[:1], 0)
        del buffer
    held = cuda.empty(80 * MIB)
    for make in (cuda.empty, s.empty):
        with pytest.raises(rt.OutOfMemoryError) as caught:
            make(80 * MIB)
        assert caught.value.free <= 48 * MIB
    kernels(cuda)
    with Gate(s) as gate:
        s.fill(held[:1], 0)
        del held
        assert gate.holds_up(lambda: cuda.empty(80 * MIB))
