"""Streams of green contexts."""

import pytest
from cuda.bindings import driver as cu

from driver.support import NON_BLOCKING, copy, launch, ok, status


def test_stream_names_its_green_context_and_the_primary_one(gpu):
    green = gpu.green_context()
    stream = gpu.green_stream(green)
    assert int(ok(cu.cuStreamGetCtx(stream))) == int(ok(cu.cuCtxFromGreenCtx(green))) != int(gpu.context)
    assert list(map(int, ok(cu.cuStreamGetCtx_v2(stream)))) == [int(gpu.context), int(green)]
    assert list(map(int, ok(cu.cuStreamGetCtx_v2(gpu.stream())))) == [int(gpu.context), 0]


def test_stream_made_while_one_is_current_belongs_to_it(gpu):
    green = gpu.green_context()
    ok(cu.cuCtxPushCurrent(ok(cu.cuCtxFromGreenCtx(green))))
    made = cu.cuStreamCreate(NON_BLOCKING)
    ok(cu.cuCtxPopCurrent())
    assert int(ok(cu.cuStreamGetGreenCtx(gpu.own(made, cu.cuStreamDestroy)))) == int(green)


def test_stream_must_be_non_blocking(gpu):
    assert status(cu.cuGreenCtxStreamCreate(gpu.green_context(), 0, 0)) == "INVALID_VALUE"


@pytest.mark.unconfirmed
def test_stream_takes_the_primary_contexts_kernels_memory_and_events(gpu):
    add, data, host, other = gpu.kernel("add"), gpu.zeros(), gpu.pinned(0), gpu.stream()
    stream = gpu.green_stream(gpu.green_context())
    ok(launch(add, other, data, 1))
    ok(cu.cuStreamWaitEvent(stream, gpu.event(other), 0))
    ok(launch(add, stream, data, 2))
    ok(copy(host, data, 1, stream))
    ok(cu.cuEventSynchronize(gpu.event(stream)))
    assert host[0] == 3


def test_synchronising_the_primary_context_waits_for_it(gpu):
    assert gpu.gate(gpu.green_stream(gpu.green_context())).holds_up(cu.cuCtxSynchronize)


def test_recording_the_whole_context_takes_an_event_of_the_primary_one(gpu):
    green, event = gpu.green_context(), gpu.event()
    gate = gpu.gate(gpu.green_stream(green))
    ok(cu.cuGreenCtxRecordEvent(green, event))
    assert gate.holds_up(lambda: cu.cuEventSynchronize(event))
