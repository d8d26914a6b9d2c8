"""Capturing work, and what a capture refuses."""

import contextlib
import itertools
import re
import sys
import time

import numpy as np
import pytest
from cuda.bindings import driver as cu

import rtcore as rt
from conformance.support import (
    Background,
    Gate,
    isolated,
    kernels,
    needs_simulator,
    on_thread,
    program,
    replay,
    synchronizing_on_another_thread,
)

MODES = ["global", "thread_local", "relaxed"]


@pytest.fixture
def add(dev):
    return kernels(dev)["add"]


@pytest.fixture
def counter(dev):
    return dev.zeros(1, "int32")


def edges(graph):
    """The dependencies, as pairs of labels."""
    dot = graph.to_dot()
    labels = dict(re.findall(r'(\w+) \[label="(.*)"\]', dot))
    return sorted((labels[source], labels[target]) for source, target in re.findall(r"(\w+) -> (\w+)", dot))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("default", [False, True])
def test_captured_work_runs_at_each_launch_and_not_before(dev, s, add, counter, mode, default):
    stream, calls = dev.default_stream if default else s, []
    with stream.capture(mode) as graph:
        assert stream.capturing
        stream.launch(add, 1, 1, counter, 2)
        stream.call(calls.append, "ran")
    assert not stream.capturing
    dev.synchronize()
    assert (counter.numpy()[0], calls) == (0, [])
    executable = graph.instantiate()
    executable.upload(stream)
    assert counter.numpy()[0] == 0
    for target in (stream, dev.stream(), dev.default_stream):
        executable.launch(target)
    assert (counter.numpy()[0], calls) == (6, ["ran"] * 3)


def test_begin_and_end_capture(s, add, counter):
    with pytest.raises(rt.CaptureError, match="not capturing"):
        s.end_capture()
    assert s.begin_capture() is None
    s.launch(add, 1, 1, counter, 1)
    graph = s.end_capture()
    with pytest.raises(rt.CaptureError, match="not capturing"):
        s.end_capture()
    replay(graph, s, 2)
    assert counter.numpy()[0] == 2


@pytest.mark.parametrize("pinned", [False, True])
def test_a_replay_reads_and_writes_host_memory_anew(dev, s, add, pinned):
    x, y = (dev.pinned(8, "int32").array if pinned else np.empty(8, "int32") for _ in range(2))
    with s.capture() as graph:
        temporary = s.empty(8, "int32")
        s.copy(temporary, x)
        s.launch(add, 1, 8, temporary, 1)
        s.copy(y, temporary)
    executable = graph.instantiate()
    for value in range(3):
        x[:] = value
        executable.launch(s)
        s.synchronize()
        assert y.tolist() == [value + 1] * 8


def test_scalars_are_fixed_at_capture(s, counter):
    value = np.array(3, "int32")
    with s.capture() as graph:
        s.fill(counter, value)
    value[()] = 4
    replay(graph, s)
    assert counter.numpy()[0] == 3


def test_nodes_and_dot_describe_the_work(dev, s, add, counter):
    with s.capture() as graph:
        s.fill(counter, 1)
        s.launch(add, 1, 1, counter, 1)
        s.launch(add, 0, 1, counter, 1)
        s.copy(s.empty(1, "int32"), counter)
        s.call(int)
    assert sorted(node.kind for node in graph.nodes) == ["host", "kernel", "memcpy", "memset"]
    assert [node.name for node in graph.nodes if node.name] == ["add"]
    assert graph.to_dot().startswith("digraph")
    assert edges(graph) == [("kernel add", "memcpy"), ("memcpy", "host"), ("memset", "kernel add")]
    assert type(graph.handle) is int
    if dev.kind == "cuda":
        assert rt.check(cu.cuGraphGetNodes(graph.handle))[1] == 4


def test_an_empty_graph_launches(s):
    with s.capture() as graph:
        pass
    assert graph.nodes == []
    replay(graph, s)


@pytest.mark.parametrize("through", ["stream", "event"])
def test_streams_fork_and_join_through_wait(dev, s, add, through):
    fork, pair, result = dev.stream(), dev.zeros(2, "int32"), dev.pinned(2, "int32")

    def follow(follower, leader):
        follower.wait(leader if through == "stream" else leader.record())

    with s.capture() as graph:
        s.fill(pair, 1)
        follow(fork, s)
        assert fork.capturing
        fork.launch(add, 1, 1, pair[0], 1)
        s.launch(kernels(dev)["nothing"], 1, 1)
        follow(s, fork)
        s.copy(result, pair)
    assert not fork.capturing
    fork.synchronize()
    assert edges(graph) == [
        ("kernel add", "memcpy"),
        ("kernel nothing", "memcpy"),
        ("memset", "kernel add"),
        ("memset", "kernel nothing"),
    ]
    replay(graph, s)
    assert result.array.tolist() == [2, 1]


def test_a_temporary_on_a_branch_is_not_reused_by_another_branch(dev, s):
    fork, results = dev.stream(), dev.zeros((2, 256), "int32")
    with s.capture() as graph:
        temporary = s.empty(256, "int32")
        s.fill(temporary, 1)
        fork.wait(s)
        fork.copy(results[0], temporary)
        address = temporary.ptr
        del temporary
        second = s.empty(256, "int32")
        assert second.ptr != address
        s.fill(second, 2)
        s.copy(results[1], second)
        s.wait(fork)
    assert {node.kind for node in graph.nodes} == {"memset", "memcpy"}
    executables = [graph.instantiate(), graph.instantiate()]
    for executable in executables * 5:
        executable.launch(s)
    assert results.numpy().tolist() == [[1] * 256, [2] * 256]


def test_a_stream_with_unfinished_work_can_capture_or_be_forked(dev, s, add, counter):
    fork, earlier = dev.stream(), dev.zeros(2, "int32")
    with Gate(s) as first, Gate(fork) as second:
        s.fill(earlier[0], 1)
        fork.fill(earlier[1], 2)
        with s.capture() as graph:
            fork.wait(s)
            fork.launch(add, 1, 1, counter, 1)
            s.wait(fork)
            first.open()
            assert second.holds_up(earlier.synchronize)
            assert earlier.numpy().tolist() == [1, 2]
    replay(graph, fork)
    assert counter.numpy()[0] == 1


def test_a_capture_may_be_longer_than_a_streams_bound(s, counter):
    with s.capture() as graph:
        for value in range(5000):
            s.fill(counter, value)
    replay(graph, s)
    assert (len(graph.nodes), counter.numpy()[0]) == (5000, 4999)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("where", ["here", "on a thread"])
def test_ordinary_use_of_rtcore_does_not_break_a_capture(dev, s, add, counter, mode, where):
    def carry_on():
        other, module = dev.stream(priority=-1), dev.load(program(dev))
        buffer = dev.upload(np.arange(4, dtype="int32"))
        with other.timer() as timer:
            other.launch(module["add"], 1, 4, buffer, 1)
            other.copy(other.empty(4, "int32"), dev.zeros(4, "int32"))
            other.copy(dev.pinned(4, "int32"), buffer)
        with other.capture("relaxed") as inner:
            other.launch(add, 1, 4, buffer, 1)
        replay(inner, other)
        assert (timer.ms >= 0, other.query(), dev.memory_info()[0] > 0, len(inner.nodes)) == (
            True,
            True,
            True,
            1,
        )
        assert buffer.numpy().tolist() == [2, 3, 4, 5]

    with s.capture(mode) as graph:
        s.launch(add, 1, 1, counter, 1)
        carry_on() if where == "here" else on_thread(carry_on)
        s.launch(add, 1, 1, counter, 1)
    replay(graph, s)
    assert counter.numpy()[0] == 2


@pytest.mark.parametrize("mode", MODES)
@isolated
def test_the_first_use_of_everything_may_be_inside_a_capture(cuda, mode):
    s = cuda.stream()
    with s.capture(mode) as graph:
        temporary, result = s.empty(4, "int32"), cuda.pinned(4, "int32")
        s.fill(temporary, 1)
        s.launch(kernels(cuda)["add"], 1, 4, temporary, 1)
        s.copy(result, temporary)
        cuda.stream().empty(4)
        rt.devices()
    replay(graph, s)
    assert result.array.tolist() == [2] * 4


def test_threads_capture_and_replay_at_once(dev, add):
    def work():
        s, counter = dev.stream(), dev.zeros(1, "int32")
        for _ in range(25):
            with s.capture() as graph:
                s.fill(s.empty(8), 0)
                s.launch(add, 1, 1, counter, 1)
            replay(graph, s, 2)
        return counter.numpy()[0]

    assert [thread.result() for thread in [Background(work) for _ in range(3)]] == [50] * 3


def test_a_device_synchronize_on_another_thread_never_breaks_a_capture(dev, s, add, counter):
    with synchronizing_on_another_thread(dev):
        for _ in range(60):
            with s.capture() as graph:
                s.launch(add, 1, 1, counter, 1)
            replay(graph, s)
    assert counter.numpy()[0] == 60


@isolated
def test_a_stream_that_joins_a_capture_just_as_it_ends_is_not_left_capturing(dev):
    sys.setswitchinterval(1e-5)
    origin, event, deadline = dev.stream(), dev.event(), time.monotonic() + 1
    joiners = {dev.stream(): dev.zeros(1) for _ in range(3)}

    def join(s):
        while time.monotonic() < deadline:
            with contextlib.suppress(rt.CaptureError):
                s.fill(joiners[s], 0)
                s.wait(event)

    threads = [Background(join, s) for s in joiners]
    while time.monotonic() < deadline:
        with contextlib.suppress(rt.CaptureError), origin.capture():
            origin.record(event)
        origin.record(event)
    for thread in threads:
        thread.result()
    for s, buffer in joiners.items():
        s.fill(buffer, 1)
        assert (s.capturing, buffer.numpy()[0]) == (False, 1)


# Misuse


@pytest.mark.parametrize("mode", MODES)
def test_what_a_capture_cannot_do_is_refused_and_the_capture_goes_on(dev, s, add, counter, mode):
    fork, outside, rival = dev.stream(), dev.stream(), dev.stream()
    before, timer, target = s.record(), s.timer(), dev.empty(2, "int32")
    with outside.capture() as finished:
        stale = outside.record()
    executable = finished.instantiate()

    def on_s(call, *args):
        with s:
            call(*args)

    with s.capture(mode) as graph, rival.capture("relaxed"):
        s.launch(add, 1, 1, counter, 1)
        inside = s.record()
        fork.wait(inside)
        for call in [
            *(each.synchronize for each in (s, fork, inside, stale, dev)),
            *(each.query for each in (s, fork, inside)),
            *(s.timer, timer.__enter__, s.begin_capture, fork.begin_capture, s.end_capture, fork.end_capture),
            *(graph.instantiate, graph.to_dot),
            lambda: dev.synchronize(timeout=1),
            lambda: on_thread(dev.synchronize),
            lambda: on_thread(s.synchronize),
            lambda: before.elapsed_time(inside),
            lambda: s.wait(before),
            lambda: s.wait(outside),
            lambda: s.wait(rival),
            lambda: s.wait(stale),
            lambda: outside.wait(stale),
            lambda: executable.launch(s),
            lambda: on_s(dev.zeros, 1),
            lambda: on_s(dev.upload, [1]),
            lambda: on_s(counter.numpy),
        ]:
            with pytest.raises(rt.CaptureError):
                call()
        for source in (np.arange(2, dtype="int32")[::-1], np.arange(2, dtype=">i4")):
            with pytest.raises(ValueError, match="captured copy"):
                s.copy(target, source)
        s.wait(fork)
    assert len(graph.nodes) == 1
    replay(graph, s)
    assert counter.numpy()[0] == 1
    s.record(inside).synchronize()


def test_bad_capture_options_are_refused(dev, s):
    closed = dev.empty(1)
    closed.close()
    for options, kind, message in [
        ({"mode": "local"}, ValueError, "thread_local"),
        ({"mode": 1}, TypeError, "mode"),
        ({"keep": 1}, TypeError, "keep"),
        ({"keep": dev.empty(2)}, TypeError, "keep"),
        ({"keep": [closed]}, rt.ClosedError, "keep"),
    ]:
        with pytest.raises(kind, match=message), s.capture(**options):
            pass
        with pytest.raises(kind, match=message):
            s.begin_capture(**options)
        assert not s.capturing


def assert_usable(*streams):
    for stream in streams:
        assert not stream.capturing
        buffer = stream.empty(1)
        with stream.capture() as graph:
            stream.fill(buffer, 5)
        replay(graph, stream)
        assert buffer.numpy()[0] == 5
    stream.device.synchronize()


@pytest.mark.parametrize("forked", [False, True])
@pytest.mark.parametrize("kind", [KeyError, KeyboardInterrupt])
def test_an_exception_ends_the_capture_and_leaves_the_streams_usable(dev, s, counter, forked, kind):
    fork = dev.stream()
    with pytest.raises(kind, match="mine"), s.capture("global") as graph:
        s.fill(counter, 1)
        if forked:
            fork.wait(s)
            fork.fill(counter, 2)
        raise kind("mine")
    with pytest.raises(rt.ClosedError, match="capture failed"):
        graph.instantiate()
    assert_usable(s, fork)
    assert counter.numpy()[0] == 0


def test_a_fork_that_is_not_joined_fails_the_capture(dev, s, counter):
    fork = dev.stream()
    with pytest.raises(rt.CaptureError, match="Join") as caught, s.capture():
        fork.wait(s)
        fork.fill(counter, 1)
    assert caught.value.name.endswith("STREAM_CAPTURE_UNJOINED")
    assert_usable(s, fork)


def test_a_capture_that_another_library_breaks_raises_and_leaves_the_stream_usable(cuda):
    s, buffer = cuda.stream(), cuda.zeros(1)
    with pytest.raises(rt.CaptureError) as caught, s.capture():
        s.fill(buffer, 1)
        with pytest.raises(rt.CaptureError):
            rt.check(cu.cuStreamSynchronize(s.handle))
        with pytest.raises(rt.CaptureError):
            s.fill(buffer, 2)
    assert (caught.value.name, caught.value.fatal) == ("CUDA_ERROR_STREAM_CAPTURE_INVALIDATED", False)
    assert_usable(s)


@pytest.mark.parametrize("mode", MODES)
def test_only_a_relaxed_capture_ends_on_another_thread(s, counter, mode):
    s.begin_capture(mode)
    on_thread(s.fill, counter, 3)
    if mode == "relaxed":
        graph = on_thread(s.end_capture)
    else:
        with pytest.raises(rt.CaptureError, match="thread"):
            on_thread(s.end_capture)
        graph = s.end_capture()
    replay(graph, s)
    assert counter.numpy()[0] == 3


def test_a_stream_or_graph_may_be_closed_inside_its_capture(dev, s, counter):
    origin, fork = dev.stream(), dev.stream()
    with origin.capture() as graph:
        fork.wait(origin)
        fork.fill(counter, 1)
        origin.wait(fork)
        fork.close()
        origin.close()
    replay(graph, s)
    assert counter.numpy()[0] == 1
    with s.capture() as unwanted:
        unwanted.close()
    assert unwanted.closed
    assert_usable(s)


@pytest.mark.parametrize("where", ["here", "on a thread", "in a call"])
@isolated
def test_a_capture_ends_when_its_stream_is_dropped(dev, where):
    s, streams = dev.stream(), [dev.stream()]
    streams[0].begin_capture()
    streams[0].fill(dev.empty(1), 1)
    if where == "here":
        streams.clear()
    elif where == "on a thread":
        on_thread(streams.clear)
    else:
        s.call(streams.clear)
        s.synchronize()
    assert_usable(s)


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("busy", [False, True])
@isolated
def test_a_capture_dropped_on_another_thread_leaves_the_device_usable(dev, shared, busy):
    streams, counter = [dev.stream()], dev.zeros(1, "int32")
    assert not shared or streams[0].handle
    temporaries = [streams[0].empty(1) for _ in range(2)]
    with Gate(streams[0]) if busy else contextlib.nullcontext():
        streams[0].fill(counter, 7)
        if not busy:
            streams[0].synchronize()
        streams[0].begin_capture()
        streams[0].fill(temporaries.pop(), 1)
        on_thread(streams.clear)
        temporaries.clear()
    dev.synchronize()
    assert counter.numpy()[0] == 7
    assert_usable(dev.stream())


@needs_simulator
@isolated
def test_a_stream_whose_capture_cannot_be_ended_takes_no_more_work(cuda):
    s, buffer = cuda.stream(), cuda.empty(1)
    blocks = [s.capture()]
    blocks[0].__enter__()
    on_thread(blocks.clear)
    assert s.query()
    with pytest.raises(rt.ClosedError):
        s.fill(buffer, 1)
    with pytest.raises(rt.CaptureError):
        cuda.synchronize()
    s.close()
    cuda.synchronize()
    assert_usable(cuda.stream())


@isolated
def test_the_device_can_be_waited_for_as_soon_as_another_thread_has_dropped_a_capture(dev):
    def drop_and_wait():
        streams.clear()
        dev.synchronize()
        finished.append(len(finished))

    finished = []
    for _ in range(30):
        streams = [dev.stream()]
        streams[0].begin_capture()
        on_thread(drop_and_wait)
    assert finished == list(range(30))
    assert_usable(dev.stream())


@pytest.mark.parametrize("mode", MODES)
def test_the_mode_reaches_the_driver(cuda, mode):
    def allocate():
        with cuda:
            status, pointer = cu.cuMemAlloc(1)
        pointers.append(pointer)
        return status == 0

    allowed, pointers = [], []
    for run in (lambda call: call(), on_thread):
        s = cuda.stream()
        try:
            with s.capture(mode):
                allowed.append(run(allocate))
        except rt.CaptureError:
            assert not allowed[-1]
    with cuda:
        for pointer in itertools.compress(pointers, allowed):
            rt.check(cu.cuMemFree(pointer))
    assert allowed == [mode == "relaxed", mode != "global"]


def test_a_graph_that_another_library_captures_owns_the_module_and_buffers(cuda):
    s, result = cuda.stream(), cuda.zeros(4, "int32")
    with cuda:
        module, source = cuda.load(program(cuda)), cuda.upload(np.arange(4, dtype="int32"))
        twice = module["twice"]
        rt.check(cu.cuStreamBeginCapture(s.handle, cu.CUstreamCaptureMode(1)))
        assert s.capturing
        s.launch(twice, 1, 4, source, result)
        del module, twice, source
        with pytest.raises(rt.CaptureError):
            s.synchronize()
        graph = rt.check(cu.cuStreamEndCapture(s.handle))
        executable = rt.check(cu.cuGraphInstantiate(graph, 0))
        rt.check(cu.cuGraphDestroy(graph))
        s.synchronize()
        cuda.synchronize()
        _squatter = cuda.zeros(4, "int32")
        rt.check(cu.cuGraphLaunch(executable, s.handle))
        s.synchronize()
        rt.check(cu.cuGraphExecDestroy(executable))
    assert result.numpy().tolist() == [0, 2, 4, 6]
