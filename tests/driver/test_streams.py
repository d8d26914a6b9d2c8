"""Streams, events and host functions."""

import ctypes
import threading
import time
from pathlib import Path

import pytest
from cuda.bindings import driver as cu

from driver.support import (
    LEGACY,
    NON_BLOCKING,
    PATIENCE,
    PER_THREAD,
    Semaphore,
    StreamCallback,
    add_callback,
    copy,
    eventually,
    host_function,
    ok,
    on_thread,
    read,
    status,
)

BLOCKING_SYNC = int(cu.CUevent_flags.CU_EVENT_BLOCKING_SYNC)
DISABLE_TIMING = int(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING)


def stays_unfinished(event):
    cu.cuEventQuery(event)
    time.sleep(0.02)
    return status(cu.cuEventQuery(event)) == "NOT_READY"


@pytest.mark.parametrize("legacy_first", [True, False])
@pytest.mark.parametrize("per_thread", [True, False])
def test_blocking_and_legacy_streams_wait_for_each_other(gpu, legacy_first, per_thread):
    blocking = PER_THREAD if per_thread else gpu.stream(0)
    first, second = (LEGACY, blocking) if legacy_first else (blocking, LEGACY)
    data = gpu.zeros()
    gate = gpu.gate(first)
    ok(cu.cuMemsetD32Async(data, 1, 1, first))
    ok(cu.cuMemsetD32Async(data, 2, 1, second))
    assert stays_unfinished(gpu.event(second))
    gate.open()
    assert read(data) == [2]


def test_non_blocking_stream_ignores_the_legacy_stream(gpu):
    stream, data, host = gpu.stream(), gpu.zeros(), gpu.pinned(9)
    gpu.gate(LEGACY)
    ok(copy(host, data, 1, stream))
    ok(cu.cuStreamSynchronize(stream))
    assert host[0] == 0


def test_legacy_stream_is_shared_and_the_per_thread_stream_is_not(gpu):
    def ids():
        ok(cu.cuCtxSetCurrent(gpu.context))
        return [ok(cu.cuStreamGetId(handle)) for handle in (0, LEGACY, PER_THREAD)]

    (null, legacy, own), (_, others_legacy, others_own) = ids(), on_thread(ids)
    assert null == legacy == others_legacy
    assert len({legacy, own, others_own}) == 3


@pytest.mark.parametrize("special", [LEGACY, PER_THREAD], ids=["legacy", "per-thread"])
@pytest.mark.parametrize("special_first", [True, False])
def test_event_orders_a_special_stream_against_a_non_blocking_one(gpu, special, special_first):
    first, second = (special, gpu.stream()) if special_first else (gpu.stream(), special)
    data, host = gpu.zeros(), gpu.pinned(0)
    gate = gpu.gate(first)
    ok(cu.cuMemsetD32Async(data, 1, 1, first))
    ok(cu.cuStreamWaitEvent(second, gpu.event(first), 0))
    ok(copy(host, data, 1, second))
    assert gate.holds_up(lambda: cu.cuStreamSynchronize(second))
    assert host[0] == 1


def test_destroy_returns_at_once_and_work_goes_on(gpu):
    stream, event = ok(cu.cuStreamCreate(NON_BLOCKING)), ok(cu.cuEventCreate(0))
    data, follower = gpu.zeros(), gpu.stream()
    gate = gpu.gate(stream)
    ok(cu.cuMemsetD32Async(data, 5, 1, stream))
    ok(cu.cuEventRecord(event, stream))
    ok(cu.cuStreamWaitEvent(follower, event, 0))
    ok(cu.cuEventDestroy(event))
    ok(cu.cuStreamDestroy(stream))
    gate.open()
    ok(cu.cuStreamSynchronize(follower))
    assert read(data) == [5]


@pytest.mark.unconfirmed
def test_stream_handles_come_back(gpu):
    handles = set()
    for _ in range(600):
        stream = ok(cu.cuStreamCreate(NON_BLOCKING))
        handles.add(int(stream))
        ok(cu.cuStreamDestroy(stream))
    assert len(handles) < 600


def test_stream_ids_never_come_back(gpu):
    ids = set()
    for _ in range(600):
        stream = ok(cu.cuStreamCreate(NON_BLOCKING))
        ids.add(ok(cu.cuStreamGetId(stream)))
        ok(cu.cuStreamDestroy(stream))
    assert len(ids) == 600


def test_not_ready_is_no_failure(gpu):
    stream = gpu.stream()
    gate = gpu.gate(stream)
    event = gpu.event(stream)
    assert status(cu.cuStreamQuery(stream)) == status(cu.cuEventQuery(event)) == "NOT_READY"
    gate.open()
    eventually(lambda: status(cu.cuStreamQuery(stream)) == "SUCCESS")
    ok(cu.cuEventQuery(event))


def test_priorities_are_clamped(gpu):
    least, greatest = ok(cu.cuCtxGetStreamPriorityRange())
    for asked, given in [(-1000, greatest), (1000, least)]:
        stream = gpu.own(cu.cuStreamCreateWithPriority(NON_BLOCKING, asked), cu.cuStreamDestroy)
        assert ok(cu.cuStreamGetPriority(stream)) == given


def test_unrecorded_event_is_complete(gpu):
    event, stream = gpu.event(), gpu.stream()
    ok(cu.cuEventQuery(event))
    ok(cu.cuEventSynchronize(event))
    ok(cu.cuStreamWaitEvent(stream, event, 0))
    ok(cu.cuStreamSynchronize(stream))


def test_wait_uses_the_record_current_at_the_call(gpu):
    stalled, idle, waiter = gpu.stream(), gpu.stream(), gpu.stream()
    gate = gpu.gate(stalled)
    event = gpu.event(stalled)
    ok(cu.cuStreamWaitEvent(waiter, event, 0))
    ok(cu.cuEventRecord(event, idle))
    ok(cu.cuEventSynchronize(event))
    assert stays_unfinished(gpu.event(waiter))
    gate.open()
    ok(cu.cuStreamSynchronize(waiter))


def test_elapsed_time_needs_two_finished_timing_records(gpu):
    stream = gpu.stream()
    start, untimed = gpu.event(stream), gpu.event(stream, DISABLE_TIMING)
    ok(cu.cuStreamSynchronize(stream))
    assert status(cu.cuEventElapsedTime(start, gpu.event())) == "INVALID_HANDLE"
    assert status(cu.cuEventElapsedTime(start, untimed)) == "INVALID_HANDLE"
    gate = gpu.gate(stream)
    end = gpu.event(stream)
    assert status(cu.cuEventElapsedTime(start, end)) == "NOT_READY"
    time.sleep(0.02)
    gate.open()
    ok(cu.cuEventSynchronize(end))
    assert ok(cu.cuEventElapsedTime(start, end)) >= 19


@pytest.mark.parametrize(("flags", "state"), [(0, "R"), (BLOCKING_SYNC, "S")], ids=["spins", "sleeps"])
def test_event_wait_spins_unless_the_event_is_blocking(gpu, flags, state):
    stream = gpu.stream()
    gate = gpu.gate(stream)
    event = gpu.event(stream, flags)
    waiter = threading.Thread(target=lambda: (cu.cuCtxSetCurrent(gpu.context), cu.cuEventSynchronize(event)))
    waiter.start()

    def waiters_state():
        time.sleep(0.002)
        return Path(f"/proc/self/task/{waiter.native_id}/stat").read_text().rpartition(")")[2].split()[0]

    eventually(lambda: all(waiters_state() == state for _ in range(10)))
    gate.open()
    waiter.join()


def test_callback_runs_once_in_order_with_its_arguments_and_stalls_its_stream(gpu):
    stream, data, host, seen, leave = gpu.stream(), gpu.zeros(), gpu.pinned(0), [], threading.Event()

    @StreamCallback
    def callback(*arguments):
        seen.append((*arguments, host[0]))
        leave.wait(PATIENCE)

    ok(cu.cuMemsetD32Async(data, 3, 1, stream))
    ok(copy(host, data, 1, stream))
    assert add_callback(stream, callback, flags=1) == "INVALID_VALUE"
    assert add_callback(stream, callback, 1234) == "SUCCESS"
    after = gpu.event(stream)
    eventually(lambda: seen)
    stalled = stays_unfinished(after)
    leave.set()
    ok(cu.cuStreamSynchronize(stream))
    assert stalled
    assert seen == [(int(stream), 0, 1234, 3)]


def test_host_function_runs_in_order_on_another_thread(gpu):
    stream, data, host, seen = gpu.stream(), gpu.zeros(), gpu.pinned(0), []
    function = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(
        lambda _: seen.append((host[0], threading.get_ident()))
    )
    ok(cu.cuMemsetD32Async(data, 3, 1, stream))
    ok(copy(host, data, 1, stream))
    assert host_function(stream, function) == "SUCCESS"
    ok(cu.cuStreamSynchronize(stream))
    [(value, thread)] = seen
    assert value == 3
    assert thread != threading.get_ident()


def test_work_proceeds_with_nobody_waiting(gpu):
    called = Semaphore()
    assert host_function(gpu.stream(), Semaphore.POST, called.address) == "SUCCESS"
    eventually(lambda: called.value == 1)


@pytest.mark.unconfirmed
def test_host_functions_of_independent_streams_are_serialised(gpu):
    stalled, other = gpu.stream(), gpu.stream()
    entered, leave, called = threading.Event(), threading.Event(), Semaphore()

    @ctypes.CFUNCTYPE(None, ctypes.c_void_p)
    def block(_):
        entered.set()
        leave.wait(5)

    host_function(stalled, block)
    assert entered.wait(5)
    host_function(other, Semaphore.POST, called.address)
    held_up = stays_unfinished(gpu.event(other))
    leave.set()
    ok(cu.cuCtxSynchronize())
    assert held_up
    assert called.value == 1


@pytest.mark.unconfirmed
def test_full_queue_blocks_the_caller(gpu):
    stream, data = gpu.stream(), gpu.zeros()

    def flood():
        for value in range(5000):
            ok(cu.cuMemsetD32Async(data, value, 1, stream))
        return cu.cuCtxGetCurrent()

    assert gpu.gate(stream).holds_up(flood)
