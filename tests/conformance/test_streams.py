"""Order on and between streams, events, timers and callbacks."""

import asyncio
import os
import threading
import time
import traceback

import numpy as np
import pytest
from cuda.bindings import driver as cu

import rtcore as rt
from conformance.support import PATIENCE, Background, Gate, eventually, isolated, kernels, on_thread


def test_a_request_runs_end_to_end(dev, s):
    x, y = dev.pinned(1024, "float32"), dev.pinned(1024, "float32")
    x.array[:] = np.arange(1024)
    device_x, device_y = s.empty(1024, "float32"), s.empty(1024, "float32")
    s.copy(device_x, x)
    s.fill(device_y, 1)
    s.launch(kernels(dev)["saxpy"], 4, 256, 2.0, device_x, device_y, 1024)
    s.copy(y, device_y)
    s.synchronize()
    assert y.array.tolist() == [2 * index + 1 for index in range(1024)]


@pytest.mark.parametrize("default", [False, True])
def test_work_runs_in_the_order_it_was_queued(dev, s, default):
    stream = dev.default_stream if default else s
    buffer, pinned, seen = dev.empty(1, "int32"), dev.pinned(1, "int32"), []
    for value in range(300):
        stream.fill(buffer, value)
        stream.copy(pinned, buffer)
        stream.call(lambda: seen.append(int(pinned.array[0])))
    stream.synchronize()
    assert seen == list(range(300))


def test_threads_may_share_a_stream(dev, s):
    counter, add = dev.zeros(1, "int32"), kernels(dev)["add"]

    def work():
        for step in range(400):
            s.launch(add, 1, 1, counter, 1)
            if step % 50 == 0:
                s.record().synchronize()
                s.query()
                s.fill(s.empty(8), 0)
                s.synchronize()
                counter.synchronize()

    for thread in [Background(work) for _ in range(4)]:
        thread.result()
    assert counter.numpy()[0] == 1600


def test_threads_may_share_the_default_stream(dev):
    def work(seed):
        values = np.arange(seed, seed + 64)
        return all((dev.upload(values).numpy() == values).all() for _ in range(50))

    assert all(thread.result() for thread in [Background(work, seed) for seed in range(4)])


def test_what_a_stream_says_of_itself(dev, s):
    for stream in (s, dev.default_stream, dev.stream(priority=10**30)):
        assert (stream.device, stream.flags, stream.priority) == (dev, 1, 0)
        assert (stream.capturing, stream.query()) == (False, True)
    assert type(s.handle) is int
    assert s.handle != dev.stream().handle
    for priority in (0.5, "high", None):
        with pytest.raises(TypeError, match="priority"):
            dev.stream(priority=priority)


def test_cuda_streams_are_non_blocking_and_have_the_priority_they_report(cuda):
    with cuda:
        _, greatest = rt.check(cu.cuCtxGetStreamPriorityRange())
    for wanted, granted in [(0, 0), (-1, -1), (-(10**30), greatest)]:
        s = cuda.stream(priority=wanted)
        assert s.priority == rt.check(cu.cuStreamGetPriority(s.handle)) == granted
        assert rt.check(cu.cuStreamGetFlags(s.handle)) == 1
        assert s.dispatcher is None


def test_synchronize_includes_foreign_work_on_a_handle_that_was_given_out(cuda):
    s, pinned = cuda.stream(), cuda.pinned(4)
    s.synchronize()
    with cuda:
        rt.check(cu.cuMemsetD8Async(pinned.ptr, 9, 4, s.handle))
    s.synchronize()
    assert pinned.array.tolist() == [9] * 4


@pytest.mark.parametrize("through", ["event", "stream", "untimed event"])
@pytest.mark.parametrize("default", [False, True])
def test_wait_orders_one_stream_behind_another(dev, s, through, default):
    follower = dev.default_stream if default else dev.stream()
    source, result = dev.zeros(4, "int32"), dev.zeros(4, "int32")

    def follow():
        follower.wait(s if through == "stream" else s.record(dev.event(timing=through == "event")))
        follower.copy(result, source)
        follower.synchronize()

    with Gate(s) as gate:
        s.fill(source, 6)
        assert gate.holds_up(follow)
    assert result.numpy().tolist() == [6] * 4


def test_wait_blocks_the_stream_and_not_the_caller(dev, s):
    follower = dev.stream()
    with Gate(s):
        follower.wait(s)
        assert not follower.query()
    follower.synchronize()


@pytest.mark.parametrize("through", ["event", "stream"])
def test_wait_leaves_out_later_work_and_later_records(dev, s, through):
    follower, event = dev.stream(), dev.event()
    with Gate(s) as first:
        follower.wait(s if through == "stream" else s.record(event))
        with Gate(s):
            s.record(event)
            first.open()
            follower.synchronize()
            assert not event.query()


def test_waiting_for_nothing_does_nothing(dev, s):
    event = dev.event()
    s.wait(s)
    s.wait(event)
    event.synchronize()
    assert event.query()


def test_an_event_follows_its_latest_record_on_any_stream(dev, s):
    event = dev.event()
    with Gate(s):
        assert s.record(event) is event
        assert not event.query()
        dev.stream().record(event).synchronize()
        assert event.query()


def test_a_buffer_waits_for_every_stream_that_uses_any_view_of_it(dev):
    streams, buffer = [dev.stream() for _ in range(3)], dev.zeros(3, "int32")
    with Gate(streams[0]) as gate:
        for index, stream in enumerate(streams):
            stream.fill(buffer[index], index + 1)
        streams[2].synchronize()
        assert not buffer.query()
        assert gate.holds_up(buffer.synchronize)
    assert buffer.numpy().tolist() == [1, 2, 3]


@isolated
def test_a_cpu_stream_is_idle_once_any_wait_for_its_last_work_has_ended(cpu):
    s, other, buffer = cpu.stream(), cpu.stream(), cpu.empty(4, "int32")
    # On one core, whoever the stream's thread wakes then runs before that thread goes on.
    core = {min(os.sched_getaffinity(0))}
    os.sched_setaffinity(0, core)
    s.call(os.sched_setaffinity, 0, core)
    s.call(os.sched_setscheduler, 0, os.SCHED_BATCH, os.sched_param(0))
    s.call(os.nice, 10)

    def through_another_stream():
        other.wait(s.record())
        other.synchronize()

    async def awaiting():
        await s

    with asyncio.Runner() as runner:
        waits = {
            "event": lambda: s.record().synchronize(),
            "buffer": buffer.synchronize,
            "stream": through_another_stream,
            "await": lambda: runner.run(awaiting()),
        }
        for name, wait in list(waits.items()) * 50:
            s.call(time.sleep, 0.001)  # rtcore fences a call, to release it
            s.fill(buffer, 1)
            wait()
            assert s.query() and buffer.query(), name


def test_elapsed_time_is_in_milliseconds(dev, s):
    before = time.perf_counter()
    start = s.record()
    start.synchronize()
    s.call(time.sleep, 0.03)
    end = s.record(dev.event(blocking=True))
    elapsed = start.elapsed_time(end)
    assert type(elapsed) is float
    assert 29 <= elapsed <= (time.perf_counter() - before) * 1000 + 1
    assert end.elapsed_time(start) == pytest.approx(-elapsed)
    assert start.elapsed_time(start) == 0


def test_a_timer_leaves_out_the_work_before_and_after_it(dev, s):
    s.call(time.sleep, 0.05)
    outer_start = s.record()
    with s.timer() as timer:
        s.call(time.sleep, 0.02)
    s.call(time.sleep, 0.02)
    assert 19 <= timer.ms == timer.ms <= outer_start.elapsed_time(s.record()) - 19


def test_a_timer_has_no_time_until_its_block_ends_well(dev, s):
    with pytest.raises(ZeroDivisionError), s.timer() as timer:
        with pytest.raises(rt.Error, match="with"):
            _ = timer.ms
        raise ZeroDivisionError
    with pytest.raises(rt.Error, match="exception"):
        _ = timer.ms


def test_events_with_no_time_are_refused(dev, s):
    timed = s.record()
    for event, why in [(dev.event(), "recorded"), (s.record(dev.event(timing=False)), "timing=False")]:
        for start, end in [(event, timed), (timed, event)]:
            with pytest.raises(ValueError, match=why):
                start.elapsed_time(end)


# Callbacks


def test_a_call_gets_its_arguments_and_the_stream_waits_for_it(dev, s):
    entered, leave, seen, result = threading.Event(), threading.Event(), [], dev.pinned(1)
    result.array[0] = 0

    def callback(*arguments):
        entered.set()
        leave.wait(PATIENCE)
        seen.append((arguments, int(result.array[0])))

    s.call(callback, 1, None, "three")
    s.fill(result, 1)
    assert entered.wait(PATIENCE)
    assert not s.query()
    leave.set()
    s.synchronize()
    assert seen == [((1, None, "three"), 0)]


def fail(error):
    raise error


@pytest.mark.parametrize("kind", [KeyError, SystemExit, StopIteration])
@pytest.mark.parametrize("default", [False, True])
def test_the_next_wait_raises_a_calls_exception_once_and_later_work_runs(dev, s, kind, default):
    stream, error, buffer = dev.default_stream if default else s, kind("mine"), dev.zeros(1)
    stream.call(fail, error)
    stream.fill(buffer, 1)
    dev.stream().synchronize()
    with pytest.raises(kind) as caught:
        stream.synchronize()
    assert caught.value is error
    assert "fail" in [frame.name for frame in traceback.extract_tb(error.__traceback__)]
    stream.synchronize()
    assert buffer.numpy()[0] == 1


@pytest.mark.parametrize("wait", ["buffer", "numpy", "event", "timer", "device"])
def test_every_wait_for_later_work_raises_a_calls_exception(dev, s, wait):
    buffer, earlier = dev.zeros(1), s.record()
    with s.timer() as timer:
        s.call(fail, KeyError("mine"))
        s.fill(buffer, 1)
    event = s.record()
    eventually(s.query)
    earlier.synchronize()
    waits = {
        "buffer": buffer.synchronize,
        "numpy": buffer.numpy,
        "event": event.synchronize,
        "timer": lambda: timer.ms,
        "device": dev.synchronize,
    }
    with pytest.raises(KeyError, match="mine"):
        waits[wait]()
    waits[wait]()


def test_the_first_of_several_exceptions_is_raised_and_counts_the_rest(dev, s):
    for index in range(3):
        s.call(fail, KeyError(index))
    with pytest.raises(KeyError) as caught:
        s.synchronize()
    assert caught.value.args == (0,)
    assert "2 later" in caught.value.__notes__[0]


@pytest.mark.parametrize("finished", [False, True])
def test_a_closed_streams_exception_goes_to_the_device(dev, finished):
    s = dev.stream()
    s.call(fail, KeyError("orphan"))
    if finished:
        eventually(s.query)
    s.close()
    with pytest.raises(KeyError, match="orphan"):
        dev.synchronize()
    dev.synchronize()


@pytest.mark.parametrize("default", [False, True])
def test_queuing_or_waiting_inside_a_call_raises(dev, cpu, s, default):
    stream, other, buffer, spare = (
        dev.default_stream if default else s,
        dev.stream(),
        dev.zeros(4),
        dev.zeros(4),
    )
    event, host_stream = other.record(), cpu.stream()
    forbidden = [
        *(target.synchronize for target in (stream, other, event, buffer, dev, host_stream)),
        *(stream.record, buffer.numpy, dev.stream, dev.event, other.begin_capture),
        lambda: stream.fill(buffer, 1),
        lambda: other.copy(buffer, spare),
        lambda: other.copy(buffer, bytes([1] * 4)),
        lambda: other.call(int),
        lambda: other.record(event),
        lambda: other.wait(event),
        lambda: other.empty(4),
        lambda: event.elapsed_time(event),
        lambda: dev.empty(4),
        lambda: dev.zeros(4),
        lambda: rt.copy(buffer, spare),
    ]
    for call in forbidden:
        stream.call(call)
        with pytest.raises(rt.Error, match="callback"):
            stream.synchronize(timeout=PATIENCE)
    assert buffer.numpy().tolist() == [0] * 4


def test_other_threads_may_use_rtcore_while_a_call_runs(dev, s):
    other, buffer = dev.stream(), dev.zeros(1)
    s.call(on_thread, other.fill, buffer, 4)
    s.synchronize()
    assert buffer.numpy()[0] == 4


def test_a_wait_for_a_buffer_leaves_out_a_later_call(dev, s):
    buffer, leave = dev.pinned(1), threading.Event()
    s.fill(buffer, 8)
    s.call(leave.wait, PATIENCE)
    try:
        buffer.synchronize(timeout=PATIENCE / 2)
    finally:
        leave.set()
    assert buffer.array[0] == 8


def test_a_wait_for_a_buffer_includes_a_call_that_takes_it(dev, s):
    buffer = dev.pinned(1)
    with Gate(s) as gate:
        s.call(lambda pinned: pinned.array.fill(5), buffer)
        assert gate.holds_up(buffer.synchronize)
    assert buffer.array[0] == 5


def test_a_call_can_use_a_pinned_array_after_its_buffer_is_closed(dev, s):
    seen = []
    with Gate(s), dev.pinned(2) as buffer:
        s.fill(buffer, 3)
        s.call(seen.extend, buffer.array)
    s.synchronize()
    assert seen == [3, 3]
