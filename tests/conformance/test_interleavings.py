"""One thread closes, captures or waits while another is in the middle of a call on the same object."""

import asyncio
import contextlib
import sys
import threading
import time

import pytest
from cuda.bindings import driver as cu

import rtcore as rt
from conformance.support import (
    PATIENCE,
    Background,
    Gate,
    isolated,
    kernels,
    replay,
    second_gpu,
    synchronizing_on_another_thread,
)


def switch_threads_often(dev):
    sys.setswitchinterval(1e-4)
    s = dev.stream()
    with s.capture():
        s.call(int)  # from now on, even a short call into the driver lets other threads run


def rounds(seconds=1):
    deadline, index = time.monotonic() + seconds, 1
    while index < 20 or time.monotonic() < deadline:
        yield index
        index += 1


def foreign_stream(cuda):
    with cuda:
        status, handle = cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING)
    assert status == cu.CUresult.CUDA_SUCCESS
    return int(handle)


# Closing


@isolated
def test_a_wait_for_an_event_that_is_being_closed_orders_or_raises(dev):
    switch_threads_often(dev)
    producer, first, second = dev.stream(), dev.stream(), dev.stream()
    source, target = dev.zeros(1, "int32"), dev.zeros(1, "int32")
    together = threading.Barrier(2, timeout=PATIENCE)

    def wait_and_copy(event):
        together.wait()
        try:
            second.wait(event)
        except rt.ClosedError:
            return False
        second.copy(target, source)
        return True

    for index in rounds():
        with Gate(producer):
            producer.fill(source, index)
            event = producer.record()
            thread = Background(wait_and_copy, event)
            together.wait()
            first.wait(event)
            event.close()
            copied = thread.result()
            time.sleep(0.002)
        producer.synchronize()
        assert not copied or target.numpy()[0] == index


@isolated
def test_work_never_goes_to_a_stream_that_another_thread_has_destroyed(dev):
    switch_threads_often(dev)

    def fill_until_closed(s, buffer):
        with contextlib.suppress(rt.ClosedError):
            while True:
                s.fill(buffer, 1)

    for index in rounds(2):
        s, buffer = dev.stream(), dev.empty(1, "int32")
        assert s.handle
        s.fill(buffer, 1)
        thread = Background(fill_until_closed, s, buffer)
        time.sleep(index % 5 * 5e-5)
        s.close()
        buffer.query()
        thread.result()
        assert buffer.numpy()[0] == 1


@isolated
def test_a_wrapped_stream_may_be_destroyed_once_closed_while_the_device_is_waited_for(cuda):
    switch_threads_often(cuda)
    buffer = cuda.empty(1, "int32")
    with synchronizing_on_another_thread(cuda):
        for index in rounds():
            handle = foreign_stream(cuda)
            s = cuda.wrap_stream(handle)
            s.fill(buffer, index)
            s.close()
            assert cu.cuStreamDestroy(handle) == (cu.CUresult.CUDA_SUCCESS,)
            assert buffer.numpy()[0] == index


@isolated
def test_a_buffer_can_be_exported_while_its_wrapped_stream_is_closed(cuda):
    switch_threads_often(cuda)
    producer, consumer, other = foreign_stream(cuda), foreign_stream(cuda), cuda.stream()
    buffer = cuda.empty(1, "int32")
    buffer.__dlpack__(stream=consumer)
    for index in rounds():
        with Gate(other):
            s = cuda.wrap_stream(producer)
            s.wait(other)
            s.fill(buffer, index)
            thread = Background(s.close)
            buffer.__dlpack__(stream=consumer)
            thread.result()
        assert buffer.numpy()[0] == index


@isolated
def test_closing_one_wrapper_leaves_open_the_one_that_another_thread_has_just_made(cuda):
    switch_threads_often(cuda)
    handle = foreign_stream(cuda)

    def wrap_and_close():
        buffer = cuda.empty(1, "int32")
        for index in rounds():
            s = cuda.wrap_stream(handle)
            s.fill(buffer, index)
            s.close()
        assert buffer.numpy()[0] == index

    for thread in [Background(wrap_and_close) for _ in range(3)]:
        thread.result()


# Capturing


@isolated
def test_a_capture_may_begin_while_a_device_synchronize_asks_about_shared_streams(cuda):
    switch_threads_often(cuda)
    streams, counter = [cuda.stream() for _ in range(50)], cuda.zeros(1, "int32")
    add, graphs = kernels(cuda)["add"], []
    assert all(s.handle for s in streams)
    with synchronizing_on_another_thread(cuda):
        for index, s in enumerate(streams * 6):
            time.sleep(index % 7 * 1e-4)
            with s.capture() as graph:
                time.sleep(5e-4)
                s.launch(add, 1, 1, counter, 1)
            graphs.append(graph)
    for graph in graphs:
        replay(graph, streams[0])
    assert counter.numpy()[0] == 300


@isolated
def test_a_stream_may_join_a_capture_while_its_own_gpu_is_waited_for(cuda):
    switch_threads_often(cuda)
    other = second_gpu()
    origin, joiner, buffer = cuda.stream(), other.stream(), cuda.zeros(1, "int32")
    with synchronizing_on_another_thread(other):
        for index in rounds():
            time.sleep(index % 7 * 1e-4)
            with origin.capture() as graph:
                origin.fill(buffer, index)
                joiner.wait(origin)
                time.sleep(2e-4)
                origin.wait(joiner)
    replay(graph, origin)
    assert buffer.numpy()[0] == index


@isolated
def test_an_event_that_another_thread_waits_for_may_be_recorded_in_a_capture(dev):
    busy, s, event, buffer = dev.stream(), dev.stream(), dev.event(), dev.zeros(1, "int32")

    def wait():
        try:
            event.synchronize()
        except rt.CaptureError as error:
            assert error.code is None, "the driver refused, and so the capture is lost"

    for index in range(1, 6):
        with Gate(busy):
            busy.record(event)
            thread = Background(wait)
            time.sleep(0.005)
            with s.capture() as graph:
                s.record(event)
                time.sleep(0.005)
                s.fill(buffer, index)
        thread.result()
        replay(graph, s)
        assert buffer.numpy()[0] == index


@isolated
def test_closing_an_event_that_is_waited_for_does_not_hold_up_its_record_in_a_capture(dev):
    switch_threads_often(dev)
    busy, s, together = dev.stream(), dev.stream(), threading.Barrier(2, timeout=PATIENCE)

    def wait(event):
        with contextlib.suppress(rt.CaptureError, rt.ClosedError):
            event.synchronize()

    def record_in_a_capture(event):
        with s.capture(), contextlib.suppress(rt.ClosedError):
            together.wait()
            s.record(event)

    for index in rounds(0.5):
        event = dev.event(blocking=True)
        with Gate(busy) as gate:
            busy.record(event)
            waiter = Background(wait, event)
            time.sleep(0.002)
            recorder = Background(record_in_a_capture, event)
            together.wait()
            time.sleep(index % 4 * 2e-5)
            event.close()
            recorder.result()
            assert not gate.is_open
        waiter.result()


@isolated
def test_a_cpu_stream_may_wait_for_a_gpus_event_that_goes_in_and_out_of_captures(cpu, cuda):
    switch_threads_often(cuda)
    waiting, s, event, stop = cpu.stream(), cuda.stream(), cuda.event(), threading.Event()

    def wait():
        while not stop.is_set():
            with contextlib.suppress(rt.CaptureError):
                waiting.wait(event)

    thread = Background(wait)
    for _ in rounds():
        with s.capture():
            s.record(event)
        s.record(event)
    stop.set()
    thread.result()
    waiting.wait(event)
    assert event.query()


@isolated
def test_a_capture_cannot_wait_for_another_kinds_event_whose_handle_was_read(cpu, cuda):
    for capturing, other in ((cpu, cuda), (cuda, cpu)):
        s, event = capturing.stream(), other.stream().record()
        assert event.handle
        with s.capture(), pytest.raises(rt.CaptureError, match="outside its capture"):
            s.wait(event)


# Recording and launching


@isolated
def test_an_awaited_event_is_never_done_early_while_another_thread_records_it_again(dev):
    s, event = dev.stream(), dev.event()

    def record_often():
        for _ in range(40):
            s.record(event)
            time.sleep(1e-4)
        recorded.set()

    async def wait(gate):
        await event
        assert gate.is_open

    async def wait_and_query():
        tasks = []
        with Gate(s) as gate:
            s.record(event)
            thread = Background(record_often)
            while not recorded.is_set():
                tasks.append(asyncio.create_task(wait(gate)))
                await asyncio.sleep(0)
                assert not event.query()
            thread.result()
        await asyncio.gather(*tasks)

    sys.setswitchinterval(1e-4)
    for _ in rounds(0.5):
        recorded = threading.Event()
        asyncio.run(wait_and_query())


@isolated
def test_two_executables_launched_at_once_each_raise_their_own_run_of_a_callback(dev):
    first, second, together = dev.stream(), dev.stream(), threading.Barrier(2, timeout=PATIENCE)
    with first.capture() as graph:
        first.call(int, "not a number")
    executables = {s: graph.instantiate() for s in (first, second)}

    def launch(s):
        together.wait()
        executables[s].launch(s)

    for _ in rounds(2):
        with Gate(first):
            thread = Background(launch, second)
            launch(first)
            thread.result()
            with pytest.raises((ValueError, TimeoutError)) as raised:
                second.synchronize(timeout=0.002)
        for s in (first, second) if raised.type is TimeoutError else (first,):
            with pytest.raises(ValueError, match="not a number"):
                s.synchronize()
