"""Stream capture: what it records, what it forbids and how it ends."""

import ctypes

import numpy as np
import pytest
from cuda.bindings import driver as cu

from driver.support import (
    GLOBAL,
    LEGACY,
    PER_THREAD,
    RELAXED,
    THREAD_LOCAL,
    StreamCallback,
    add_callback,
    copy,
    nodes_of,
    ok,
    on_thread,
    raw,
    read,
    status,
)

NONE, ACTIVE, INVALIDATED = map(cu.CUstreamCaptureStatus, range(3))
UNSUPPORTED = "STREAM_CAPTURE_UNSUPPORTED"
THRESHOLD = cu.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD


def capturing(gpu, mode=THREAD_LOCAL, **options):
    stream = gpu.stream(**options)
    ok(cu.cuStreamBeginCapture(stream, mode))
    return stream


def state(stream):
    return ok(cu.cuStreamIsCapturing(stream))


def test_begin_refuses_the_legacy_stream_and_one_that_captures(gpu):
    assert status(cu.cuStreamBeginCapture(LEGACY, RELAXED)) != "SUCCESS"
    assert status(cu.cuStreamBeginCapture(capturing(gpu), RELAXED)) != "SUCCESS"


def test_captured_work_runs_only_when_launched(gpu):
    stream, data = gpu.stream(), gpu.zeros()
    graph = gpu.capture(stream, lambda: ok(cu.cuMemsetD32Async(data, 1, 1, stream)))
    ok(cu.cuCtxSynchronize())
    assert read(data) == [0]
    ok(cu.cuGraphLaunch(gpu.instantiate(graph), stream))
    ok(cu.cuStreamSynchronize(stream))
    assert read(data) == [1]


@pytest.mark.parametrize("same_thread", [True, False], ids=["own", "other"])
@pytest.mark.parametrize("thread_mode", [GLOBAL, THREAD_LOCAL, RELAXED], ids=lambda mode: mode.name[23:])
@pytest.mark.parametrize("capture_mode", [GLOBAL, THREAD_LOCAL, RELAXED], ids=lambda mode: mode.name[23:])
def test_modes_decide_who_may_make_unsafe_calls(gpu, capture_mode, thread_mode, same_thread):
    def allocate():
        ok(cu.cuCtxPushCurrent(gpu.context))
        previous = ok(cu.cuThreadExchangeStreamCaptureMode(thread_mode))
        result = cu.cuMemAlloc(4)
        assert ok(cu.cuThreadExchangeStreamCaptureMode(previous)) == thread_mode
        ok(cu.cuCtxPopCurrent())
        assert previous == GLOBAL
        return result

    stream = capturing(gpu, capture_mode)
    result = allocate() if same_thread else on_thread(allocate)
    if status(result) == "SUCCESS":
        gpu.own(result, cu.cuMemFree)
    modes = {capture_mode, thread_mode}
    barred = RELAXED not in modes if same_thread else modes == {GLOBAL}
    assert (status(result), state(stream)) == ((UNSUPPORTED, INVALIDATED) if barred else ("SUCCESS", ACTIVE))


@pytest.mark.unconfirmed
@pytest.mark.parametrize(
    "name",
    ["event query", "stream query", "stream sync", "pool get", "pool set", "pool trim", "alloc async", "pin"],
)
def test_unsafe_call_invalidates_the_capture(gpu, name):
    other, pool = gpu.stream(), gpu.pool()
    event = gpu.event(other)
    call = {
        "event query": lambda: cu.cuEventQuery(event),
        "stream query": lambda: cu.cuStreamQuery(other),
        "stream sync": lambda: cu.cuStreamSynchronize(other),
        "pool get": lambda: cu.cuMemPoolGetAttribute(pool, THRESHOLD),
        "pool set": lambda: cu.cuMemPoolSetAttribute(pool, THRESHOLD, cu.cuuint64_t(0)),
        "pool trim": lambda: cu.cuMemPoolTrimTo(pool, 0),
        "alloc async": lambda: cu.cuMemAllocAsync(4, other),
        "pin": lambda: cu.cuMemAllocHost(4),
    }[name]
    stream = capturing(gpu)
    assert (status(call()), state(stream)) == (UNSUPPORTED, INVALIDATED)


@pytest.mark.unconfirmed
@pytest.mark.parametrize("name", ["free", "free host", "free async", "unload"])
def test_releasing_is_unsafe(gpu, name):
    other = gpu.stream()
    acquire, release = {
        "free": (lambda: cu.cuMemAlloc(4), cu.cuMemFree),
        "free host": (lambda: cu.cuMemAllocHost(4), cu.cuMemFreeHost),
        "free async": (lambda: cu.cuMemAllocAsync(4, other), lambda data: cu.cuMemFreeAsync(data, other)),
        "unload": (lambda: cu.cuModuleLoadData(gpu.cubin), cu.cuModuleUnload),
    }[name]
    handle = ok(acquire())
    stream = capturing(gpu)
    assert (status(release(handle)), state(stream)) == (UNSUPPORTED, INVALIDATED)
    cu.cuStreamEndCapture(stream)
    ok(release(handle))


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        pytest.param(lambda stream, _: cu.cuStreamQuery(stream), UNSUPPORTED, id="stream query"),
        pytest.param(lambda stream, _: cu.cuStreamSynchronize(stream), UNSUPPORTED, id="stream sync"),
        pytest.param(lambda *_: cu.cuCtxSynchronize(), UNSUPPORTED, id="context sync"),
        pytest.param(lambda _, event: cu.cuEventQuery(event), "CAPTURED_EVENT", id="event query"),
        pytest.param(lambda _, event: cu.cuEventSynchronize(event), "CAPTURED_EVENT", id="event sync"),
    ],
)
def test_captured_work_cannot_be_awaited_in_any_mode(gpu, call, expected):
    stream = capturing(gpu, RELAXED)
    assert status(call(stream, gpu.event(stream))) == expected
    assert state(stream) == INVALIDATED


def test_legacy_stream_is_unusable_while_a_blocking_stream_captures(gpu):
    data, host = gpu.zeros(), np.zeros(1, np.int32)
    stream = capturing(gpu, RELAXED, flags=0)
    assert status(cu.cuStreamIsCapturing(LEGACY)) == "STREAM_CAPTURE_IMPLICIT"
    assert state(stream) == ACTIVE
    assert status(cu.cuMemcpyDtoH(host.ctypes.data, data, 4)) == "STREAM_CAPTURE_IMPLICIT"
    assert state(stream) == INVALIDATED


def test_legacy_stream_is_usable_while_a_non_blocking_stream_captures(gpu):
    data = gpu.zeros()
    stream = capturing(gpu, RELAXED)
    assert read(data) == [0]
    assert (state(LEGACY), state(stream)) == (NONE, ACTIVE)


def test_fork_and_join_become_edges(gpu):
    data, stream, side = int(gpu.zeros(4)), gpu.stream(), gpu.stream()

    def diamond():
        ok(cu.cuMemsetD32Async(data, 1, 1, stream))
        ok(cu.cuStreamWaitEvent(side, gpu.event(stream), 0))
        assert state(side) == ACTIVE
        assert int(ok(cu.cuStreamGetCaptureInfo(side))[1]) == int(ok(cu.cuStreamGetCaptureInfo(stream))[1])
        ok(copy(data + 4, data, 1, side))
        ok(copy(data + 8, data, 1, stream))
        ok(cu.cuStreamWaitEvent(stream, gpu.event(side), 0))
        ok(copy(data + 12, data + 4, 1, stream))

    graph = gpu.capture(stream, diamond)
    assert state(side) == NONE
    assert len(nodes_of(graph)) == 4
    assert ok(cu.cuGraphGetEdges(graph, 0))[-1] == 4
    ok(cu.cuGraphLaunch(gpu.instantiate(graph), stream))
    ok(cu.cuStreamSynchronize(stream))
    assert read(data, 4) == [1, 1, 1, 1]


def test_two_captures_cannot_merge(gpu):
    first, second = capturing(gpu, RELAXED), capturing(gpu, RELAXED)
    assert status(cu.cuStreamWaitEvent(first, gpu.event(second), 0)) == "STREAM_CAPTURE_MERGE"


def test_capture_cannot_wait_for_uncaptured_work(gpu):
    other = gpu.stream()
    gpu.gate(other)
    event = gpu.event(other)
    assert status(cu.cuStreamWaitEvent(capturing(gpu), event, 0)) == "STREAM_CAPTURE_ISOLATION"


def test_external_events_become_nodes(gpu):
    stream, other, done = gpu.stream(), gpu.stream(), gpu.event()
    awaited = gpu.event(other)

    def work():
        ok(cu.cuStreamWaitEvent(stream, awaited, 1))
        ok(cu.cuEventRecordWithFlags(done, stream, 1))

    executable = gpu.instantiate(gpu.capture(stream, work))
    gate = gpu.gate(other)
    ok(cu.cuEventRecord(awaited, other))
    ok(cu.cuGraphLaunch(executable, stream))
    assert status(cu.cuEventQuery(done)) == "NOT_READY"
    gate.open()
    ok(cu.cuEventSynchronize(done))


def test_end_needs_the_origin_stream(gpu):
    stream, side = capturing(gpu), gpu.stream()
    ok(cu.cuStreamWaitEvent(side, gpu.event(stream), 0))
    assert status(cu.cuStreamEndCapture(side)) == "STREAM_CAPTURE_UNMATCHED"


def test_end_needs_every_fork_joined(gpu):
    data = gpu.zeros()
    stream, side = capturing(gpu), gpu.stream()
    ok(cu.cuStreamWaitEvent(side, gpu.event(stream), 0))
    ok(cu.cuMemsetD32Async(data, 1, 1, side))
    assert status(cu.cuStreamEndCapture(stream)) == "STREAM_CAPTURE_UNJOINED"
    assert state(stream) == state(side) == NONE


def test_end_needs_the_starting_thread_unless_relaxed(gpu):
    def end(stream):
        ok(cu.cuCtxSetCurrent(gpu.context))
        return cu.cuStreamEndCapture(stream)

    relaxed = capturing(gpu, RELAXED)
    gpu.own(on_thread(lambda: end(relaxed)), cu.cuGraphDestroy)
    strict = capturing(gpu)
    assert status(on_thread(lambda: end(strict))) == "STREAM_CAPTURE_WRONG_THREAD"


def test_invalidated_capture_refuses_work_until_it_ends(gpu):
    data = gpu.zeros()
    stream = capturing(gpu)
    cu.cuStreamQuery(stream)
    assert status(cu.cuMemsetD32Async(data, 1, 1, stream)) == "STREAM_CAPTURE_INVALIDATED"
    graph = ctypes.c_void_p(1)
    ended = raw("cuStreamEndCapture", 10000, *[ctypes.c_void_p] * 2)(int(stream), ctypes.byref(graph))
    assert (status(ended), graph.value) == ("STREAM_CAPTURE_INVALIDATED", None)
    ok(cu.cuMemsetD32Async(data, 2, 1, stream))
    ok(cu.cuStreamSynchronize(stream))
    assert read(data) == [2]


def test_capture_info_lends_the_graph_and_its_last_nodes(gpu):
    data = gpu.zeros()
    stream = capturing(gpu)
    ok(cu.cuMemsetD32Async(data, 1, 1, stream))
    found, _, lent, last, _, count = ok(cu.cuStreamGetCaptureInfo(stream))
    last = [int(node) for node in last]
    graph = gpu.own(cu.cuStreamEndCapture(stream), cu.cuGraphDestroy)
    assert (found, int(lent), count) == (ACTIVE, int(graph), 1)
    assert last == [int(node) for node in nodes_of(graph)]


@pytest.mark.parametrize("pinned", [True, pytest.param(False, marks=pytest.mark.unconfirmed)])
def test_captured_copy_rereads_its_source(gpu, pinned):
    stream, data = gpu.stream(), gpu.zeros()
    host = gpu.pinned(0) if pinned else np.zeros(1, np.int32)
    executable = gpu.instantiate(gpu.capture(stream, lambda: ok(copy(data, host, 1, stream))))
    for value in (1, 2):
        host[0] = value
        ok(cu.cuGraphLaunch(executable, stream))
        ok(cu.cuStreamSynchronize(stream))
        assert read(data) == [value]


def test_stream_callback_cannot_be_captured(gpu):
    assert add_callback(capturing(gpu), StreamCallback(lambda *_: None)) == UNSUPPORTED


def test_per_thread_stream_can_capture_and_counts_as_blocking(gpu):
    def work():
        assert state(PER_THREAD) == ACTIVE
        assert status(cu.cuStreamIsCapturing(LEGACY)) == "STREAM_CAPTURE_IMPLICIT"
        ok(cu.cuMemsetD32Async(data, 1, 1, PER_THREAD))

    data = gpu.zeros()
    assert len(nodes_of(gpu.capture(PER_THREAD, work))) == 1
