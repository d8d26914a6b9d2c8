"""The gate, and what it does for a measurement. Times are compared only where their order is certain."""

import ctypes
import gc
import sys
import threading
import time

import numpy as np
import pytest

import rtcore as rt
from rtcore import bench
from rtcore._native._instrument import Gate
from rtcore.bench import _gating

IMPATIENT = {"gate_timeout": 0.01, "warmup": 0, "min_clock": 0}


def reach(stream, gate):
    while not (stream.query() or gate.reached()):
        pass


def test_nothing_passes_until_it_opens(dev):
    stream, ran = dev.stream(), []
    gate = Gate(stream, 120)
    stream.call(ran.append, 1)
    reach(stream, gate)
    with pytest.raises(TimeoutError):
        stream.synchronize(timeout=0.02)
    assert ran == []
    gate.open()
    stream.synchronize()
    assert (ran, gate.escaped) == ([1], False)


def test_its_timer_needs_no_gil(dev):
    stream, sleep_with_the_gil = dev.stream(), ctypes.PyDLL(None).usleep
    gate = Gate(stream, 0.02)
    reach(stream, gate)
    interval = sys.getswitchinterval()
    sys.setswitchinterval(600)
    try:
        for _ in range(60_000):
            if gate.escaped:
                break
            sleep_with_the_gil(1000)
        assert gate.escaped
    finally:
        sys.setswitchinterval(interval)
    stream.synchronize()


def test_a_gate_that_is_dropped_opens(dev):
    stream = dev.stream()
    for _ in range(50):
        Gate(stream, 3600)
    stream.synchronize(timeout=120)
    assert stream.query()


def test_it_refuses_streams_that_cannot_be_held(dev, cpu):
    stream = dev.stream()
    with stream.capture() as graph, pytest.raises(rt.CaptureError):
        Gate(stream, 1)
    assert graph.nodes == []
    with pytest.raises(ValueError, match="inline"):
        Gate(cpu.default_stream, 1)
    with pytest.raises(ValueError, match="above zero"):
        Gate(stream, float("nan"))
    stream.close()
    with pytest.raises(rt.ClosedError):
        Gate(stream, 1)


@pytest.mark.parametrize("mode", ["hot", "cold", "host"])
def test_the_device_does_not_start_until_python_is_done(dev, brief, small_cache, mode):
    held = []

    def slow(stream):
        event = stream.record()
        stream.call(int)
        try:
            event.synchronize(timeout=0.005 if len(held) >= 2 else None)
        except TimeoutError:
            held.append(True)
        else:
            held.append(False)

    bench.measure(slow, device=dev, mode=mode, reset=lambda: None, **brief)
    assert held == [False, False, True, True, True, True]  # two warm-up calls, then the samples


def test_slow_python_lies_outside_the_timed_span(dev, brief):
    """Each sample is shorter than the time from the function's return to the next reset."""
    returned, resets = [], []

    def slow(stream):
        stream.call(int)
        time.sleep(0.02)
        stream.call(int)
        returned.append(time.perf_counter())

    result = bench.measure(slow, device=dev, reset=lambda: resets.append(time.perf_counter()), **brief)
    resets.append(time.perf_counter())
    bounds_ms = 1e3 * (np.array(resets[3:]) - returned[2:])
    assert (np.array(result.samples_ms) <= bounds_ms).all()


def test_without_the_gate_python_is_timed_and_the_result_says_so(dev, brief):
    def waits(stream):
        stream.call(int)
        stream.synchronize()
        time.sleep(0.005)

    result = bench.measure(waits, device=dev, gate=False, mode="host", **brief)
    assert result.min_ms >= 5
    assert "Not gated" in bench.measure(waits, device=dev, gate=False, **brief).notes[0]


@pytest.mark.parametrize("wait", ["stream", "event", "buffer", "device", "upload"])
def test_a_wait_is_explained(dev, wait):
    x, stream = dev.zeros(4), dev.stream()
    waits = {
        "stream": stream.synchronize,
        "event": lambda: stream.record().synchronize(),
        "buffer": x.numpy,
        "device": dev.synchronize,
        "upload": lambda: dev.zeros(4),
    }

    def blocks(stream):
        stream.fill(x, 1)
        waits[wait]()

    with pytest.raises(bench.BlockedError, match=r"a wait .* pageable .* gate=False"):
        bench.measure(blocks, stream=stream, **IMPATIENT)
    stream.fill(x, 2)
    assert x.numpy().tolist() == [2] * 4


@pytest.fixture
def about_to_block(monkeypatch):
    """An event. The thread that looks for where a function blocks waits for it, and not for a time."""
    event, watch = threading.Event(), _gating.SampleGate._watch
    monkeypatch.setattr(_gating.SampleGate, "_watch", lambda *arguments: (event.wait(), watch(*arguments)))
    monkeypatch.setattr(_gating, "_WATCHER_GRACE_SECONDS", 120)
    yield event
    event.set()


def test_the_explanation_names_the_line_that_blocks(cpu, about_to_block):
    def blocks(stream):
        stream.record(), len(calls) == 3 and about_to_block.set(), stream.synchronize()
        calls.append(None)

    calls = []
    with pytest.raises(bench.BlockedError, match=r"at .*test_gate.py:\d+ \(.*stream.synchronize\(\)\)"):
        bench.measure(blocks, device=cpu, reset=lambda: None, **IMPATIENT)


def test_a_pageable_copy_is_explained(cuda):
    x, pageable = cuda.empty(64), np.zeros(64, "uint8")
    with pytest.raises(bench.BlockedError, match="pageable"):
        bench.measure(lambda stream: stream.copy(x, pageable), device=cuda, **IMPATIENT)


def test_a_full_queue_is_explained(dev):
    x = dev.empty(4)

    def floods(stream):
        for _ in range(5000):
            stream.fill(x, 0)

    with pytest.raises(bench.BlockedError, match=r"5,00\d operations, and a full launch queue"):
        bench.measure(floods, device=dev, **IMPATIENT)


def test_a_sample_that_holds_too_much_memory_is_explained(cpu, about_to_block):
    def temporary(stream):
        with cpu.empty(300 << 20) as x:
            stream.fill(x[:4], 0)
        calls.append(None)
        if len(calls) == 4:
            about_to_block.set()

    calls = []
    with pytest.raises(bench.BlockedError, match="holds 300 MiB"):
        bench.measure(temporary, device=cpu, reset=lambda: None, **IMPATIENT)


@pytest.mark.parametrize(("mode", "mebibytes"), [("host", 40), ("hot", 150)])
def test_the_harness_never_queues_more_than_a_stream_may_hold(cpu, brief, monkeypatch, mode, mebibytes):
    def temporary(stream):
        with cpu.empty(mebibytes << 20) as x:
            stream.fill(x[:4], 0)

    monkeypatch.setattr("rtcore.bench._sampler._HOST_SECONDS", 1000)
    result = bench.measure(temporary, device=cpu, mode=mode, **brief)
    assert (result.calls, result.notes) == (3 if mode == "host" else 1, ())


def test_one_stall_costs_one_sample(dev, brief, monkeypatch):
    timeouts = iter([0.01])
    monkeypatch.setattr(_gating, "Gate", lambda stream, timeout: Gate(stream, next(timeouts, timeout)))
    calls = []

    def stalls_once(stream):
        calls.append(stream.record())
        if len(calls) == 3:
            stream.synchronize()

    result = bench.measure(stalls_once, device=dev, reset=lambda: None, **brief)
    assert (len(calls), len(result.samples_ms)) == (2 + 1 + 4, 4)
    assert "stalled" in result.notes[0]


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
def test_an_exception_behind_the_gate_opens_it(dev, brief, error):
    stream, calls = dev.stream(), []

    def fails_later(stream):
        calls.append(stream.record())
        if len(calls) == 3:
            raise error

    with pytest.raises(error) as _kept_with_its_frames:
        bench.measure(fails_later, stream=stream, **brief | {"gate_timeout": 3600})
    stream.synchronize(timeout=120)
    assert gc.isenabled()


def test_a_fault_ahead_of_the_gate_raises(cpu, brief):
    trap = cpu.compile("__global__ void trap() { __trap(); }")["trap"]
    resets = []

    def reset(stream):
        resets.append(None)
        if len(resets) == 3:
            stream.launch(trap, 1, 1)

    with pytest.raises(rt.DeviceFaultError):
        bench.measure(lambda stream: stream.record(), device=cpu, reset=reset, **brief)
