"""`await` on streams, events and buffers."""

import asyncio
import contextlib
import ctypes
import gc
import os
import selectors
import sys
import threading
import warnings
import weakref

import numpy as np
import pytest
from cuda.bindings import driver as cu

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
    press_ctrl_c_during,
)
from rtcore._core import awaiting

TARGETS = ["stream", "event", "buffer"]


def new_loop(kind):
    return pytest.importorskip(kind).new_event_loop()


def run(coroutine, kind="asyncio"):
    with asyncio.Runner(loop_factory=lambda: new_loop(kind)) as runner:
        return runner.run(asyncio.wait_for(coroutine, PATIENCE))


@pytest.fixture(params=["asyncio", "uvloop"])
def loop_kind(request):
    pytest.importorskip(request.param)
    return request.param


def queue_fill(s, value=7):
    """Each way to wait for a fill, and the host array that it writes."""
    buffer = s.device.pinned(1, "int32")
    buffer.array[0] = 0
    s.fill(buffer, value)
    return {"stream": s, "event": s.record(), "buffer": buffer}, buffer.array


async def start(*targets):
    """Tasks that are waiting for the targets by the time that this returns."""
    tasks = [asyncio.ensure_future(target) for target in targets]
    await asyncio.sleep(0)
    return tasks


def counts():
    return len(os.listdir("/proc/self/task")), len(os.listdir("/proc/self/fd"))


@pytest.mark.parametrize("name", TARGETS)
def test_await_ends_with_the_work_and_the_loop_runs_meanwhile(s, name, loop_kind):
    async def main():
        with Gate(s):
            targets, result = queue_fill(s)
            (task,) = await start(targets[name])
            await asyncio.sleep(0.02)
            assert not task.done()
        assert await task is None
        assert result[0] == 7
        assert targets[name].query()

    run(main(), loop_kind)


def test_finished_work_is_awaited_without_yielding(dev, s):
    targets, _ = queue_fill(s)
    s.synchronize()
    for target in (*targets.values(), dev.event(), dev.empty(0), dev.default_stream):
        dev.synchronize()
        assert list(target.__await__()) == []


@pytest.mark.parametrize("name", TARGETS)
def test_later_work_is_not_waited_for(s, name):
    async def main():
        first = Gate(s)
        targets, result = queue_fill(s)
        tasks = await start(targets[name], targets[name])
        with Gate(s):
            (later,) = await start(s)
            first.open()
            await asyncio.gather(*tasks)
            assert (result[0], later.done()) == (7, False)
        await later

    run(main())


def test_a_stalled_wait_holds_up_no_other(dev, s):
    async def main():
        other, first = dev.stream(), Gate(s)
        early = s.record()
        with Gate(s):
            stalled, *tasks = await start(s, early)
            with Gate(other):
                tasks += await start(other)
            first.open()
            await asyncio.gather(*tasks)
            assert not stalled.done()
        await stalled

    run(main())


def test_a_buffer_is_awaited_on_every_stream_and_through_graphs(dev, s):
    other, buffer = dev.stream(), dev.pinned(2, "int32")
    with other.capture() as graph:
        other.fill(buffer[1], 2)
    executable = graph.instantiate()

    async def main():
        for last in range(2):
            buffer.array[:] = 0
            gates = [Gate(s), Gate(other)]
            s.fill(buffer[0], 1)
            executable.launch(other)
            (task,) = await start(buffer)
            with gates.pop(last):
                gates[0].open()
                await asyncio.sleep(0.02)
                assert not task.done()
            await task
            assert buffer.array.tolist() == [1, 2]

    run(main())


def test_an_event_recorded_again_wakes_each_waiter_at_its_own_record(dev, s):
    async def main():
        other, event = dev.stream(), dev.event()
        with Gate(s):
            (first,) = await start(s.record(event))
            with Gate(other):
                (second,) = await start(other.record(event))
            await second
            assert not first.done()
        await first

    run(main())


@pytest.mark.parametrize("name", TARGETS)
def test_cancelling_and_timeouts_leave_the_work_and_other_waiters_alone(s, name, loop_kind):
    async def main():
        with Gate(s):
            targets, result = queue_fill(s)
            cancelled, patient = await start(targets[name], targets[name])
            cancelled.cancel()
            with pytest.raises(asyncio.CancelledError):
                await cancelled
            with pytest.raises(TimeoutError):
                async with asyncio.timeout(0.005):
                    await targets[name]
            assert not patient.done()
        await targets[name]
        await patient
        assert result[0] == 7

    run(main(), loop_kind)


@pytest.mark.parametrize("given_out", [False, True])
@pytest.mark.parametrize("name", TARGETS)
def test_thousands_of_waits_on_stalled_work_fill_no_queue(s, name, given_out):
    async def main():
        with Gate(s):
            targets, result = queue_fill(s)
            if given_out:
                assert s.handle and targets["event"].handle
            tasks = await start(*[targets[name]] * 1500)
            for _ in range(1500):
                (impatient,) = await start(targets[name])
                assert not s.query()
                impatient.cancel()
            assert not any(task.done() for task in tasks)
        await asyncio.gather(*tasks)
        assert result[0] == 7

    before = simcuda.live_handles()["stream"] if simcuda.active() else 0
    run(main())
    if simcuda.active():
        assert simcuda.live_handles()["stream"] - before < 40


def test_a_crowd_of_waiters_still_sees_another_librarys_later_work(cuda):
    s, result = cuda.stream(), cuda.pinned(1, "int32")
    result.array[0], event = 0, cuda.event()

    async def main():
        first = Gate(s)
        rt.check(cu.cuEventRecord(event.handle, s.handle))
        early = await start(*[s, event] * 100)
        stall = kernels(cuda)["stall"].handle
        arguments = (result.ptr,), (ctypes.c_void_p,)
        rt.check(cu.cuLaunchKernel(stall, 1, 1, 1, 1, 1, 1, 0, s.handle, arguments, 0))
        try:
            rt.check(cu.cuEventRecord(event.handle, s.handle))
            late = await start(s, event)
            first.open()
            await asyncio.gather(*early[:2])
            await asyncio.sleep(0.02)
            assert not any(task.done() for task in late)
        finally:
            result.array[0] = 1
        await asyncio.gather(*early, *late)

    with cuda:
        run(main())


@pytest.mark.parametrize("name", TARGETS)
def test_closing_what_is_awaited_does_not_end_the_wait(dev, name):
    async def main():
        s = dev.stream()
        with Gate(s):
            targets, result = queue_fill(s)
            (task,) = await start(targets[name])
            for target in targets.values():
                target.close()
            with pytest.raises(rt.ClosedError):
                await targets[name]
            assert not task.done()
        await task
        assert result[0] == 7

    run(main())


def test_await_releases_what_the_work_held(dev, s):
    async def main():
        held = np.ones(1)
        alive = weakref.ref(held)
        with Gate(s):
            s.call(len, held)
            del held
        await s
        assert alive() is None

    run(main())


def test_a_calls_exception_is_raised_once(s):
    async def main():
        with Gate(s):
            s.call(int, "not a number")
            tasks = await start(s, s)
        outcomes = await asyncio.gather(*tasks, return_exceptions=True)
        assert [type(each) for each in outcomes] == [ValueError, type(None)]

    run(main())


def test_a_capturing_stream_and_its_events_cannot_be_awaited_but_earlier_work_can(dev, s):
    async def main():
        with s.capture():  # a backend with no graphs stops here, before the gate is shut
            pass
        gate = Gate(s)
        targets, result = queue_fill(s)
        with s.capture("global") as graph:
            s.fill(targets["buffer"], 8)
            for target in (s, s.record()):
                with pytest.raises(rt.CaptureError):
                    await target
            tasks = await start(targets["buffer"], targets["event"])
            gate.open()
            await asyncio.gather(*tasks)
        assert (result[0], len(graph.nodes)) == (7, 1)

    run(main())


def test_several_loops_in_several_threads(dev, s):
    pytest.importorskip("uvloop")
    add, waiting = kernels(dev)["add"], threading.Barrier(5)

    async def count(rounds):
        stream, counter = dev.stream(), dev.pinned(1, "int32")
        counter.array[0] = 0
        for done in range(1, rounds + 1):
            stream.launch(add, 1, 1, counter, 1)
            await (stream, counter, stream.record())[done % 3]
            assert counter.array[0] == done

    async def main():
        shared = await start(*targets.values())
        waiting.wait(PATIENCE)
        await asyncio.gather(*shared)
        assert result[0] == 7
        await asyncio.gather(*(count(9) for _ in range(3)))

    with Gate(s):
        targets, result = queue_fill(s)
        threads = [Background(run, main(), kind) for kind in ("asyncio", "uvloop") * 2]
        waiting.wait(PATIENCE)
    for thread in threads:
        thread.result()


@isolated
def test_waits_and_loops_add_no_threads_or_descriptors(dev):
    streams, flag = [dev.stream(), dev.stream()], dev.pinned(1, "int32", semantic="concurrent")

    async def main(waiters):
        flag.array[0] = 0
        for stream in streams:
            stream.launch(kernels(dev)["stall"], 1, 1, flag)
        tasks = await start(*(streams[index % 2].record() for index in range(waiters)))
        during = counts()
        flag.array[0] = 1
        await asyncio.gather(*tasks)
        return during

    for _ in range(2):
        threads, descriptors = run(main(20))
    for _ in range(10):
        during = run(main(100))
    # A driver or a dispatcher may start a worker or two as it sees fit.
    assert during[0] <= threads + 4
    assert during[1] == descriptors


def test_the_loop_sleeps_while_a_task_waits(s):
    class Counting(selectors.DefaultSelector):
        def select(self, timeout=None):
            timeouts.append(timeout)
            return super().select(timeout)

    timeouts, gate = [], Gate(s)
    with contextlib.closing(asyncio.SelectorEventLoop(Counting())) as loop:
        assert gate.holds_up(lambda: loop.run_until_complete(s))
    assert set(timeouts) <= {0, None}
    assert len(timeouts) < 8


@isolated
def test_the_wake_up_needs_no_gil(dev):
    kernels(dev)  # without kernels the gate is a Python call, which needs the GIL
    selector, holding_the_gil = selectors.EpollSelector(), ctypes.PyDLL(None)

    async def main():
        s = dev.stream()
        with Gate(s):
            (task,) = await start(s)
            sys.setswitchinterval(PATIENCE)
        events = ctypes.create_string_buffer(64)
        assert holding_the_gil.epoll_wait(selector.fileno(), events, 1, 1000 * PATIENCE) == 1
        await task

    asyncio.SelectorEventLoop(selector).run_until_complete(main())


@isolated
def test_waits_finish_while_another_library_calls_the_driver_with_the_gil_held(cuda):
    s, address = cuda.stream(), cu.cuGetProcAddress(b"cuCtxSynchronize", 2000, 0)[1]
    synchronize_holding_the_gil = ctypes.PYFUNCTYPE(ctypes.c_int)(address)
    sys.setswitchinterval(PATIENCE)

    async def main():
        for _ in range(5):
            with Gate(s):
                targets, result = queue_fill(s)
                tasks = await start(*targets.values())
            assert synchronize_holding_the_gil() == 0
            await asyncio.gather(*tasks)
            assert result[0] == 7

    with cuda:
        run(main())


def test_ctrl_c_interrupts_a_loop_that_awaits(s):
    with Gate(s):
        press_ctrl_c_during(lambda: run(s))
    assert run(s) is None


def test_an_interrupt_in_the_middle_of_waking_loses_no_other_waiter(dev):
    class Interrupted(asyncio.Future):
        def set_result(self, result):
            if not interrupts:
                interrupts.append(self)
                raise KeyboardInterrupt
            super().set_result(result)

    streams, interrupts = [dev.stream(), dev.stream()], []
    with contextlib.closing(asyncio.new_event_loop()) as loop:
        loop.create_future = lambda: Interrupted(loop=loop)
        with Gate(streams[0]), Gate(streams[1]):
            tasks = loop.run_until_complete(start(*streams))
        dev.synchronize()
        everything = asyncio.gather(*tasks)
        with pytest.raises(KeyboardInterrupt):
            loop.run_until_complete(everything)
        loop.run_until_complete(asyncio.wait_for(everything, PATIENCE))


def test_a_loop_that_ends_before_the_work_is_let_go_of_and_disturbs_no_later_one(s, loop_kind):
    async def abandon():
        await start(s)
        return weakref.ref(asyncio.get_running_loop())

    async def main():
        with Gate(s):
            (task,) = await start(s)
            first.open()
            await asyncio.sleep(0.02)
            assert not task.done()
        await task

    first = Gate(s)
    earlier = run(abandon(), loop_kind)
    run(main(), loop_kind)
    eventually(lambda: earlier() is None or gc.collect() < 0)


@isolated
def test_exit_with_a_wait_outstanding_is_silent(dev):
    s = dev.stream()
    Gate(s)
    run(start(s))


@isolated
def test_a_forked_child_does_not_listen_to_the_parents_descriptor(cpu):
    async def descriptors():
        awaiting.expect()
        return counts()[1]

    before = run(descriptors())
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        child = os.fork()
    if not child:
        os._exit(run(descriptors()) - before)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 1


@isolated
def test_a_fault_reaches_every_waiter_on_every_loop(dev):
    s, follower, waiting = dev.stream(), dev.stream(), threading.Barrier(3)

    async def main():
        tasks = await start(*[*targets.values(), *others.values(), *second.values()] * 2)
        waiting.wait(PATIENCE)
        return await asyncio.gather(*tasks, return_exceptions=True)

    with Gate(s):
        s.launch(kernels(dev)["crash"], 1, 1)
        targets, second = queue_fill(s)[0], queue_fill(s)[0]
        follower.wait(s)
        others = queue_fill(follower)[0]
        threads = [Background(run, main()) for _ in range(2)]
        waiting.wait(PATIENCE)
    for thread in threads:
        errors = thread.result()
        assert [type(error) for error in errors] == [rt.DeviceFaultError] * 18
        assert all(error.fatal and error.name in str(error) for error in errors)
    with pytest.raises(rt.DeviceFaultError):
        run(s)


def test_each_result_that_a_cpu_fault_dropped_says_so_once(cpu):
    s = cpu.stream()
    with Gate(s):
        s.launch(kernels(cpu)["crash"], 1, 1)
        buffers = [queue_fill(s)[0]["buffer"] for _ in range(2)]
    with pytest.raises(rt.DeviceFaultError):
        s.synchronize()
    for buffer in buffers:
        with pytest.raises(rt.DeviceFaultError):
            run(buffer)
        assert run(buffer) is None


@needs_simulator
@pytest.mark.parametrize("call", ["cuEventRecord", "cuStreamQuery"])
def test_a_wait_that_the_driver_refuses_raises_and_can_be_made_again(cuda, call):
    async def main():
        s = cuda.stream()
        with Gate(s):
            with simcuda.fail_call(call, this_thread=True), pytest.raises(rt.Error, match=call):
                await s
            (task,) = await start(s)
        await task

    run(main())
