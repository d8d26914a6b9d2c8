"""The third guarantee: no wait is stuck. Waits that meet a fault are in test_faults.py."""

import ctypes
import faulthandler
import signal
import threading
import time
from types import SimpleNamespace

import numpy as np
import pytest
from cuda.bindings import driver as cu

import rtcore as rt
from conformance.support import (
    PATIENCE,
    Background,
    Gate,
    eventually,
    isolated,
    on_thread,
    press_ctrl_c_during,
)


@pytest.fixture
def stalled(dev, s):
    """Work of every kind that can be waited for, behind a shut gate."""
    buffer, spare = dev.zeros(4, "int32"), dev.zeros(4, "int32")
    start = s.record()
    with Gate(s) as gate:
        with s.timer() as timer:
            s.fill(buffer, 7)
        yield SimpleNamespace(
            dev=dev,
            stream=s,
            gate=gate,
            buffer=buffer,
            spare=spare,
            start=start,
            timer=timer,
            event=s.record(),
            blocking_event=s.record(dev.event(blocking=True)),
        )


def on_current_stream(stream, call, *args):
    with stream:
        return call(*args)


SYNCHRONIZABLE = ["stream", "event", "blocking_event", "buffer", "dev"]
WAITS = {
    **{name: lambda w, name=name: getattr(w, name).synchronize() for name in SYNCHRONIZABLE},
    "with a timeout": lambda w: w.stream.synchronize(timeout=2 * PATIENCE),
    "view": lambda w: w.buffer[1:].synchronize(),
    "numpy": lambda w: w.buffer.numpy(),
    "copy from": lambda w: rt.copy(w.spare, w.buffer),
    "copy into": lambda w: rt.copy(w.buffer, np.full(4, 7, "int32")),
    "timer": lambda w: w.timer.ms,
    "elapsed_time": lambda w: w.start.elapsed_time(w.event),
    "zeros": lambda w: on_current_stream(w.stream, w.dev.zeros, 4),
    "upload": lambda w: on_current_stream(w.stream, w.dev.upload, np.ones(4)),
    "strided source": lambda w: w.stream.copy(w.spare, np.arange(8, dtype="int32")[::2]),
}


def answers_ctrl_c_promptly(call):
    # A loaded machine can delay any one try, but a wait that looks up too rarely is late in all.
    return any(press_ctrl_c_during(call) < 0.1 for _ in range(10))


@pytest.mark.parametrize("wait", WAITS)
def test_every_wait_answers_ctrl_c_and_can_be_repeated(stalled, wait):
    """The thread that sends the signal, and the one that opens the gate, need the GIL meanwhile."""
    assert answers_ctrl_c_promptly(lambda: WAITS[wait](stalled))
    assert stalled.gate.holds_up(lambda: WAITS[wait](stalled))
    assert stalled.buffer.numpy().tolist() == [7] * 4


@pytest.mark.parametrize("schedule", ["spin", "yield", "blocking"])
def test_every_schedule_answers_ctrl_c_and_times_out(stalled, schedule):
    before, stalled.dev.schedule = stalled.dev.schedule, schedule
    try:
        assert answers_ctrl_c_promptly(stalled.stream.synchronize)
        with pytest.raises(TimeoutError):
            stalled.event.synchronize(timeout=0.005)
        assert stalled.gate.holds_up(stalled.stream.synchronize)
    finally:
        stalled.dev.schedule = before


def test_a_pageable_copy_behind_stalled_work_answers_ctrl_c(cuda):
    s, buffer, host = cuda.stream(), cuda.zeros(4, "int32"), np.ones(4, "int32")
    with Gate(s):
        assert answers_ctrl_c_promptly(lambda: s.copy(host, buffer))
    s.synchronize()
    assert host.tolist() == [1] * 4


@pytest.mark.parametrize("name", SYNCHRONIZABLE)
def test_every_synchronize_times_out_and_the_work_goes_on(stalled, name):
    target = getattr(stalled, name)
    with pytest.raises(TimeoutError):
        target.synchronize(timeout=0)
    started = time.monotonic()
    with pytest.raises(TimeoutError, match=r"0\.03 s"):
        target.synchronize(0.03)
    assert time.monotonic() - started >= 0.03
    stalled.gate.open()
    target.synchronize(timeout=PATIENCE)
    assert stalled.buffer.numpy().tolist() == [7] * 4
    target.synchronize(timeout=float("inf"))


@pytest.mark.parametrize("name", SYNCHRONIZABLE)
def test_bad_timeouts_are_refused(stalled, name):
    for timeout, kind in [(-1, ValueError), (float("nan"), ValueError), ("1", TypeError), (1j, TypeError)]:
        with pytest.raises(kind, match="timeout"):
            getattr(stalled, name).synchronize(timeout=timeout)


def test_finished_work_does_not_time_out(dev, s):
    buffer = dev.empty(4)
    s.fill(buffer, 1)
    event = s.record()
    dev.synchronize()
    for target in (s, event, buffer, dev):
        assert target.synchronize(timeout=0) is None


@pytest.mark.parametrize("name", ["stream", "event", "buffer"])
def test_query_does_not_wait_and_polling_it_sees_the_end(stalled, name):
    target = getattr(stalled, name)
    assert target.query() is False
    stalled.gate.open()
    eventually(target.query)
    assert target.query() is True


def test_polling_a_busy_stream_does_not_make_the_next_operation_wait(stalled):
    assert not any(stalled.stream.query() for _ in range(10_000))
    stalled.stream.fill(stalled.spare, 1)
    assert not stalled.gate.is_open


def test_a_wait_does_not_keep_other_threads_from_queuing(stalled):
    waiters = [Background(getattr(stalled, name).synchronize, PATIENCE) for name in SYNCHRONIZABLE]
    for value in range(20):
        stalled.stream.fill(stalled.spare, value)
        time.sleep(0.001)
    stalled.gate.open()
    assert [waiter.result() for waiter in waiters] == [None] * len(waiters)
    assert stalled.spare.numpy().tolist() == [19] * 4


def test_a_wait_leaves_out_work_that_is_queued_after_it_began(dev, s):
    entered = threading.Event()
    with Gate(s) as first:
        waiter = Background(lambda: (entered.set(), s.synchronize()))
        entered.wait()
        time.sleep(0.1)
        with Gate(s):
            first.open()
            waiter.result()
            assert not s.query()


def test_a_stalled_stream_stalls_nothing_else(stalled):
    other = stalled.dev.stream()
    other.fill(stalled.spare, 3)
    other.synchronize()
    assert stalled.spare.query()
    assert stalled.spare.numpy().tolist() == [3] * 4
    assert stalled.dev.memory_info()[0] > 0
    stalled.start.synchronize()
    assert not stalled.stream.query()


def test_a_timeout_holds_while_another_thread_waits_without_one(stalled):
    waiter = Background(stalled.stream.synchronize)
    for _ in range(3):
        with pytest.raises(TimeoutError):
            stalled.stream.synchronize(timeout=0.02)
    stalled.gate.open()
    waiter.result()


def test_a_signal_handler_may_use_the_stream_that_is_being_waited_for(stalled):
    def handler(*_):
        stalled.stream.fill(stalled.spare, 5)
        stalled.gate.open()
        stalled.stream.synchronize()

    previous = signal.signal(signal.SIGUSR1, handler)
    sender = threading.Timer(0.05, signal.pthread_kill, (threading.get_ident(), signal.SIGUSR1))
    try:
        sender.start()
        stalled.stream.synchronize()
    finally:
        sender.join()
        signal.signal(signal.SIGUSR1, previous)
    assert stalled.spare.numpy().tolist() == [5] * 4


@pytest.mark.parametrize("name", ["stream", "event", "buffer"])
def test_closing_an_object_does_not_disturb_a_wait_on_it(stalled, name):
    target, entered = getattr(stalled, name), threading.Event()
    waiter = Background(lambda: (entered.set(), target.synchronize(), stalled.gate.is_open)[-1])
    entered.wait()
    time.sleep(0.1)
    on_thread(target.close)
    stalled.gate.open()
    assert waiter.result()


@isolated
def test_queued_work_needs_no_gil_to_finish(cuda):
    """So another library may wait for it in the driver without letting go of the GIL."""
    faulthandler.dump_traceback_later(PATIENCE, exit=True)
    s, result = cuda.stream(), cuda.pinned(4)
    with s.capture(keep=[object()]) as graph:
        s.fill(s.empty(4), 1)
    for value in range(300):
        temporary = cuda.empty(4)
        graph.instantiate().launch(s)
        s.fill(temporary, value % 256)
        s.copy(result, temporary)
    address, _ = rt.check(cu.cuGetProcAddress(b"cuStreamSynchronize", 2000, 0))
    assert ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(int(address))(s.handle) == 0
    assert result.array.tolist() == [299 % 256] * 4
