"""A pipeline after a cancel, a timeout, Ctrl-C, an error, a fault, a fork and at exit."""

import asyncio
import contextlib
import os
import signal
import threading

import numpy as np
import pytest

import rtcore as rt
import simcuda
from conformance.pipeline_model import CRASH, counts, held, is_answer, make, row, rows, start, until
from conformance.support import (
    PATIENCE,
    Background,
    eventually,
    isolated,
    let_releases_happen,
    needs_simulator,
    press_ctrl_c_during,
    run_python,
)
from rtcore._native import _base


def cancel(pipe):
    async def main():
        (task,) = await start(pipe.infer(x=row(50)))
        task.cancel()
        await asyncio.wait([task])
        assert task.cancelled()

    asyncio.run(main())
    return "cancelled"


def time_out_outside(pipe):
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(pipe.run_async(x=rows(3, 50)), 0.01))
    return "cancelled"


def time_out_a_task(pipe):
    with pytest.raises(TimeoutError, match=r"within 0\.01 s"):
        asyncio.run(pipe.infer(x=row(50), timeout=0.01))
    return "timed_out"


def time_out_a_thread(pipe):
    with pytest.raises(TimeoutError, match=r"within 0\.01 s"):
        pipe.run(x=rows(30, 50), timeout=0.01)
    return "timed_out"


def interrupt(pipe):
    press_ctrl_c_during(lambda: pipe.run(x=rows(3, 50)))
    return "cancelled"


leaving = pytest.mark.parametrize(
    "leave", [cancel, time_out_outside, time_out_a_task, time_out_a_thread, interrupt]
)


@leaving
def test_a_slot_stays_busy_until_the_device_has_finished_with_it(dev, leave):
    with make(dev, depth=1) as pipe:
        with held(dev):
            counter = leave(pipe)
            successor = Background(lambda: pipe.run(x=rows(2)))
            eventually(lambda: counts(pipe, "requests") == (2,))
            let_releases_happen()
            assert counts(pipe, "batches", "in_flight", "queued") == (1, 1, 1)
        assert is_answer(successor.result(), rows(2))
    assert counts(pipe, counter, "completed", "batches") == (1, 1, 2)


@leaving
def test_a_request_that_leaves_the_queue_makes_room_and_never_runs(dev, leave):
    with make(dev, depth=1, max_queue=1) as pipe:
        with held(dev) as arrivals:
            first = Background(lambda: pipe.run(x=rows(2)))
            eventually(arrivals)
            leave(pipe)
            counter = leave(pipe)
            assert counts(pipe, counter, "queued") == (2, 0)
        assert is_answer(first.result(), rows(2))
    assert counts(pipe, "batches") == (1,)


def test_cancelling_one_row_of_a_running_batch_leaves_the_others(dev):
    permits, running = threading.Semaphore(2), []

    def pause():
        running.append(None)
        assert permits.acquire(timeout=PATIENCE)

    async def main(pipe):
        running.clear()
        tasks = await start(*(pipe.infer(x=row(i)) for i in range(4)))
        permits.release()
        await until(lambda: len(running) == 2)
        tasks[2].cancel()
        await asyncio.wait([tasks[2]])
        permits.release()
        for index in (0, 1, 3):
            assert is_answer(await tasks[index], row(index))

    with make(dev, depth=1, after=lambda stream: stream.call(pause)) as pipe:
        asyncio.run(main(pipe))
    assert counts(pipe, "batches", "cancelled") == (2, 1)


@isolated
def test_a_storm_of_interrupts_loses_no_slot_and_mixes_no_answers(dev):
    armed = False

    def handler(*_):
        nonlocal armed
        if armed:
            armed = False
            raise KeyboardInterrupt

    with make(dev) as pipe:
        signal.signal(signal.SIGALRM, handler)
        for number in range(300):
            x = rows(1 + number % 11, number)
            try:
                armed = True
                signal.setitimer(signal.ITIMER_REAL, (1 + number * 7 % 300) * 1e-6)
                result = pipe.run(x=x)
                armed = False
            except KeyboardInterrupt:
                continue
            assert is_answer(result, x)
        eventually(lambda: counts(pipe, "in_flight", "queued") == (0, 0))
        assert is_answer(pipe.run(x=rows(9)), rows(9))
    assert sum(counts(pipe, "completed", "cancelled")) == pipe.stats()["requests"]


def test_ctrl_c_interrupts_close_and_the_requests_still_finish(dev):
    pipe = make(dev)
    with held(dev) as arrivals:
        caller = Background(lambda: pipe.run(x=rows(2)))
        eventually(arrivals)
        press_ctrl_c_during(pipe.close)
    pipe.close()
    assert is_answer(caller.result(), rows(2))


def test_a_signal_handler_can_use_and_close_the_pipeline_in_the_middle_of_a_run(dev):
    pipe, hold, seen = make(dev, depth=1), held(dev), []

    def handler(*_):
        hold.__exit__(None, None, None)
        seen.append(pipe.run(x=rows(1, 9), timeout=PATIENCE))
        pipe.close(timeout=PATIENCE)

    def send(arrivals):
        eventually(arrivals)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    previous = signal.signal(signal.SIGUSR1, handler)
    try:
        sender = Background(send, hold.__enter__())
        assert is_answer(pipe.run(x=rows(2)), rows(2))
        sender.result()
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert is_answer(seen[0], rows(1, 9))


def test_a_close_that_interrupts_its_own_threads_launch_does_not_wait_for_it(dev):
    pipe = make(dev, depth=1)

    def observer(operation, proceed):  # Python code, where signal handlers run
        if operation.name == "Executable.launch":
            pipe.close(timeout=PATIENCE)
        return proceed()

    _base.add_observer(observer)
    try:
        assert is_answer(pipe.run(x=rows(6)), rows(6))
    finally:
        _base.remove_observer(observer)
    assert pipe.closed
    pipe.close()


def test_an_exception_in_a_stream_call_fails_its_whole_batch_and_no_other(dev):
    plan = []

    def step():
        if plan and plan.pop(0):
            raise LookupError("no luck")

    async def main(pipe):
        plan[:] = [False, True, False]
        with held(dev):
            tasks = await start(*(pipe.infer(x=row(i)) for i in range(6)))
        results = await asyncio.gather(*tasks, return_exceptions=True)
        assert [type(result) for result in results] == [dict, *[LookupError] * 4, dict]
        assert is_answer(results[5], row(5))

    with make(dev, depth=1, after=lambda stream: stream.call(step)) as pipe:
        asyncio.run(main(pipe))
        plan[:] = [False, True]
        with pytest.raises(LookupError, match="no luck"):
            pipe.run(x=rows(40))
        assert is_answer(pipe.run(x=rows(2)), rows(2))
    assert counts(pipe, "failed", "batches") == (5, 6)


def test_a_failed_batch_is_no_answer_even_if_a_device_wait_takes_its_exception(dev):
    failing = []

    def step():
        if failing:
            raise LookupError

    def wait():
        with contextlib.suppress(LookupError):
            dev.synchronize(timeout=PATIENCE)

    with make(dev, depth=1, after=lambda stream: stream.call(step)) as pipe:
        failing.append(True)
        for _ in range(10):
            with held(dev) as arrivals:
                caller = Background(lambda: pipe.run(x=rows(1)))
                eventually(arrivals)
                thief = Background(wait)
            with pytest.raises((LookupError, rt.Error)):
                caller.result()
            thief.result()


def test_a_stream_call_cannot_use_a_pipeline(dev, s):
    with make(dev) as pipe:
        for use in (lambda: pipe.run(x=rows(1)), pipe.close):
            s.call(use)
            with pytest.raises(rt.Error, match="stream callback"):
                s.synchronize()
        assert not pipe.closed


def test_a_run_does_not_disturb_a_capture(dev, s):
    with make(dev) as pipe, s.capture("global") as graph:
        assert is_answer(pipe.run(x=rows(9)), rows(9))
    assert graph.nodes == []


def test_on_the_cpu_a_fault_fails_only_its_batch(cpu):
    crash = np.full(3, CRASH, "int32")

    async def main(pipe):
        with held(cpu):
            tasks = await start(*(pipe.infer(x=crash if i == 2 else row(i)) for i in range(6)))
        results = await asyncio.gather(*tasks, return_exceptions=True)
        assert [type(result) for result in results] == [dict, *[rt.DeviceFaultError] * 4, dict]
        assert is_answer(results[5], row(5))

    with make(cpu, depth=1) as pipe:
        asyncio.run(main(pipe))
        for _ in range(3):
            with pytest.raises(rt.DeviceFaultError):
                pipe.run(x=[crash])
            assert is_answer(pipe.run(x=rows(3)), rows(3))
    cpu.synchronize()


@isolated
def test_a_gpu_fault_reaches_every_request_in_flight_or_waiting(cuda):
    async def main(pipe):
        with held(cuda):
            crash = np.full(3, CRASH, "int32")
            (first,) = await start(pipe.infer(x=row(0)))
            thread = Background(lambda: pipe.run(x=rows(30)))
            await until(lambda: counts(pipe, "in_flight") == (2,))
            tasks = await start(*(pipe.infer(x=row(i)) for i in range(9)), pipe.run_async(x=rows(9)))
            with pytest.raises(rt.DeviceFaultError):
                await other.infer(x=crash)
            results = await asyncio.gather(first, *tasks, return_exceptions=True)
        assert all(isinstance(result, rt.DeviceFaultError) and result.fatal for result in results)
        assert len(set(map(id, results))) == len(results)
        with pytest.raises(rt.DeviceFaultError):
            thread.result()

    with make(cuda) as pipe, make(cuda) as other:
        asyncio.run(asyncio.wait_for(main(pipe), PATIENCE))
        with pytest.raises(rt.DeviceFaultError):
            pipe.run(x=rows(1))
    assert counts(pipe, "failed", "in_flight", "queued") == (12, 0, 0)


@needs_simulator
@pytest.mark.parametrize(
    "ask", [lambda pipe: pipe.run(x=rows(9)), lambda pipe: asyncio.run(pipe.infer(x=row(0)))]
)
def test_a_refused_launch_fails_its_request_and_no_other(cuda, ask):
    with make(cuda) as pipe:
        with simcuda.fail_call("cuGraphLaunch", "OUT_OF_MEMORY"), pytest.raises(rt.OutOfMemoryError):
            ask(pipe)
        assert is_answer(pipe.run(x=rows(9)), rows(9))


@needs_simulator
def test_a_failed_query_does_not_free_the_slot(cuda):
    with make(cuda, depth=1) as pipe:
        with held(cuda):
            with (
                simcuda.fail_call("cuStreamQuery", this_thread=True),
                pytest.raises(rt.Error, match="UNKNOWN"),
            ):
                pipe.run(x=rows(1, 50))
            with pytest.raises(TimeoutError):
                pipe.run(x=rows(1), timeout=0.05)
            assert counts(pipe, "batches", "in_flight") == (1, 1)
        assert is_answer(pipe.run(x=rows(2)), rows(2))


@needs_simulator
@isolated
def test_nobody_is_stuck_behind_streams_that_cannot_be_queried(cuda):
    async def main(pipe):
        results = await asyncio.gather(*(pipe.infer(x=row(i)) for i in range(5)), return_exceptions=True)
        assert [result.name for result in results] == ["CUDA_ERROR_UNKNOWN"] * 5

    pipe = make(cuda)
    with simcuda.fail_call("cuStreamQuery", times=None):
        asyncio.run(asyncio.wait_for(main(pipe), PATIENCE))
        pipe.close(timeout=PATIENCE)


@isolated
def test_a_forked_child_is_refused_and_the_parent_goes_on(dev):
    with make(dev) as pipe:
        child = os.fork()
        if not child:
            try:
                with pytest.raises(rt.DeviceUnavailableError, match="forked"):
                    pipe.run(x=rows(1))
                pipe.close()
                os._exit(0)
            finally:
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0
        assert is_answer(pipe.run(x=rows(9)), rows(9))


def test_exit_is_silent_with_requests_under_way(dev):
    source = """
        import asyncio, atexit, sys, threading
        import rtcore as rt

        atexit.register(lambda: print(pipe.run(x=rows(9))["y"][-1, -1]))
        from conformance.pipeline_model import make, rows

        def load():
            try:
                while True:
                    pipe.run(x=rows(20))
            except rt.ClosedError:
                pass

        pipe = make(rt.device(sys.argv[1]))
        for _ in range(3):
            threading.Thread(target=load, daemon=True).start()
        pipe.run(x=rows(20))
    """
    assert run_python(source, dev).stdout == "53\n"
