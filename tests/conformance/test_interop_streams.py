"""Other libraries' streams, captures and graphs."""

import asyncio
import contextlib
import gc
import weakref

import numpy as np
import pytest
from cuda.bindings import driver as cu

import rtcore as rt
import simcuda
from conformance.peers import (
    DriverStream,
    InterfaceArray,
    Producer,
    counting,
    on_gpu_with_a_peer,
    stays_false,
)
from conformance.support import (
    Background,
    Gate,
    eventually,
    kernels,
    let_releases_happen,
    needs_simulator,
    on_thread,
    program,
    replay,
    second_gpu,
)

peer = pytest.fixture(on_gpu_with_a_peer, name="peer")


class Owner:
    def __init__(self, **attributes):
        vars(self).update(attributes)


def owned(dev):
    """A buffer, and a weak reference that dies once rtcore has let go of its memory."""
    owner = Owner(memory=counting(dev))
    return dev.wrap(owner.memory.ptr, 4, "int32", owner=owner), weakref.ref(owner)


async def wait_for(target):
    await target


def test_only_cuda_streams_offer_the_protocol(s):
    if s.device.kind == "cuda":
        assert s.__cuda_stream__() == (0, s.handle)
    else:
        assert not hasattr(s, "__cuda_stream__")


@pytest.mark.parametrize("form", ["handle", "method", "attribute"])
def test_a_wrapped_stream_shares_its_order_with_the_owner(cuda, peer, form):
    forms = {"handle": peer.handle, "method": peer, "attribute": Owner(__cuda_stream__=(0, peer.handle))}
    buffer = counting(cuda)
    with contextlib.closing(cuda.wrap_stream(forms[form])) as s:
        assert (s.handle, s.device) == (peer.handle, cuda)
        with peer.stalled():
            peer.fill(buffer.ptr, 1, 4)
            assert not s.query()
            s.launch(kernels(cuda)["add"], 1, 4, buffer, 2)
            result = peer.read(buffer.ptr, 4)
        asyncio.run(wait_for(s))
        assert result.tolist() == [3] * 4
    peer.synchronize()


def test_a_wrapper_reports_the_streams_own_flags_and_priority(cuda, peer):
    with contextlib.closing(DriverStream(cuda, flags=0, priority=-1)) as blocking:
        s = cuda.wrap_stream(blocking)
        assert (s.flags, s.priority) == (0, -1)
        s.close()


@pytest.mark.parametrize("handle", [0, 1])
def test_the_legacy_stream_can_be_wrapped_and_used_from_any_thread(cuda, handle):
    buffer, s = counting(cuda), cuda.wrap_stream(handle)
    on_thread(s.fill, buffer, 5)
    assert (s.handle, buffer.numpy().tolist()) == (1, [5] * 4)
    s.close()


@pytest.mark.parametrize(
    ("value", "error", "message"),
    [
        (2, ValueError, "per-thread"),
        (-1, ValueError, "handle"),
        (3, ValueError, "handle"),
        (2**64, ValueError, "handle"),
        (None, TypeError, "NoneType"),
        (True, TypeError, "bool"),
        ("1", TypeError, "str"),
        (Owner(__cuda_stream__=lambda: (1, 4096)), TypeError, "version 1"),
    ],
)
def test_wrap_stream_refuses_what_is_no_stream(dev, value, error, message):
    with pytest.raises(error, match=message):
        dev.wrap_stream(value)


def test_wrap_stream_refuses_another_devices(cuda, cpu):
    s = cuda.stream()
    for device in (cpu, second_gpu()):
        for value in (s, s.handle):
            with pytest.raises(ValueError, match=f"not a stream of {device}"):
                device.wrap_stream(value)


def test_wrapping_rtcores_own_stream_shares_it(dev):
    s, buffer = dev.stream(), counting(dev)
    wrapper = dev.wrap_stream(s.handle)
    with s.capture() as graph:
        wrapper.fill(buffer, 2)
    s.close()
    replay(graph, wrapper)
    assert buffer.numpy().tolist() == [2] * 4


def test_the_lender_is_kept_until_the_wrappers_work_is_done(cuda, peer):
    lender = Owner(__cuda_stream__=peer.__cuda_stream__)
    alive, s = weakref.ref(lender), cuda.wrap_stream(lender)
    with Gate(s):
        del lender, s
        assert stays_false(lambda: alive() is None)
    eventually(lambda: alive() is None)


@pytest.mark.parametrize("then", ["numpy", "await", "export", "device", "nothing"])
def test_the_owner_may_destroy_its_stream_once_the_wrapper_is_closed(cuda, peer, then):
    lent, (source, alive), result = DriverStream(cuda), owned(cuda), counting(cuda)
    s = cuda.wrap_stream(lent.handle)
    with Gate(s):
        ordered, event = s.empty(4, "int32"), s.record()
        with s.scratch(4, "int32") as scratch:
            s.copy(scratch, source)
            s.copy(ordered, scratch)
        s.launch(kernels(cuda)["twice"], 1, 4, ordered, result)
        s.close()
        lent.close()
        del source, scratch
        assert stays_false(lambda: result.query() or event.query() or alive() is None)
        ordered.close()
        if then == "export":
            result.__dlpack__(stream=peer.handle)
            assert peer.is_held_up()
    if then == "await":
        asyncio.run(wait_for(result))
    elif then == "device":
        cuda.synchronize()
    elif then == "nothing":
        eventually(lambda: alive() is None)
    assert result.numpy().tolist() == [0, 2, 4, 6]
    cuda.synchronize()


@pytest.mark.parametrize("user", ["a waiting thread", "a graph"])
def test_closing_returns_the_stream_whoever_else_holds_the_wrapper(cuda, peer, user):
    lent, buffer = DriverStream(cuda), counting(cuda)
    first, s = cuda.wrap_stream(lent), cuda.wrap_stream(lent)
    with s.capture(keep=[s] if user == "a graph" else []) as graph:
        first.close()
    with Gate(s):
        s.fill(buffer, 1)
        waiter = Background(buffer.synchronize if user == "a waiting thread" else int)
        let_releases_happen()
        s.close()
        lent.close()
    waiter.result()
    cuda.synchronize()
    assert (buffer.numpy().tolist(), graph.closed) == ([1] * 4, False)


@needs_simulator
def test_wrappers_leave_no_handles_behind(cuda, peer):
    def use():
        with contextlib.closing(cuda.wrap_stream(peer)) as s:
            s.fill(buffer, 1)
        cuda.synchronize()

    buffer = counting(cuda)
    use()
    before = simcuda.live_handles()
    for _ in range(20):
        use()
    eventually(lambda: not simcuda.live_handles() - before)


# Captures that another library makes


@pytest.fixture(params=["rtcore's stream", "a wrapped stream"])
def shared(request, cuda, peer):
    """One stream, as rtcore and another library see it."""
    s = cuda.stream() if request.param == "rtcore's stream" else cuda.wrap_stream(peer)
    yield s, DriverStream(cuda, s.handle)
    s.synchronize()
    s.close()


@pytest.mark.parametrize("mode", [0, 1, 2])
def test_another_librarys_graph_owns_all_that_was_queued_into_it(cuda, shared, mode):
    (s, theirs), (source, alive), result, calls = shared, owned(cuda), cuda.pinned(4, "int32"), []
    twice = cuda.load(program(cuda))["twice"]
    with theirs.capture(mode) as graphs:
        temporary = s.empty(4, "int32")
        with s.scratch(4, "int32") as scratch:
            s.launch(twice, 1, 4, source, scratch)
            s.launch(twice, 1, 4, scratch, temporary)
        s.copy(result, temporary)
        s.call(calls.append, np.ones(1))
        del twice, source, temporary, scratch
        gc.collect(1)
    cuda.synchronize()
    squatters = [s.empty(4, "int32") for _ in range(3)]
    for squatter in squatters:
        s.fill(squatter, -1)
    for _ in range(2):
        theirs.replay(graphs[0])
    assert (result.array.tolist(), len(calls), alive() is not None) == ([0, 4, 8, 12], 2, True)
    assert all(squatter.numpy().tolist() == [-1] * 4 for squatter in squatters)
    rt.check(cu.cuGraphDestroy(graphs[0]))
    eventually(lambda: alive() is None)


def test_what_would_break_their_capture_is_refused_and_leaves_it_whole(cuda, shared):
    (s, theirs), buffer = shared, counting(cuda)
    with s.capture() as graph:
        s.fill(buffer, 1)
    executable, outside = graph.instantiate(), cuda.stream().record()
    with theirs.capture() as graphs:
        s.fill(buffer, 2)
        for call in (
            *(s.synchronize, s.query, s.timer, s.begin_capture, s.end_capture, cuda.synchronize),
            s.record().synchronize,
            lambda: asyncio.run(wait_for(s)),
            lambda: s.wait(outside),
            lambda: executable.launch(s),
        ):
            with pytest.raises(rt.CaptureError):
                call()
        with s, pytest.raises(rt.CaptureError):
            buffer.numpy()
    assert buffer.numpy().tolist() == [0, 1, 2, 3]
    theirs.replay(graphs[0])
    rt.check(cu.cuGraphDestroy(graphs[0]))
    assert buffer.numpy().tolist() == [2] * 4


def test_releases_and_long_runs_of_work_do_not_break_their_capture(cuda, shared):
    (s, theirs), (earlier, alive), counter = shared, owned(cuda), cuda.zeros(1, "int32")
    ordered, other = s.empty(4, "int32"), cuda.stream()
    with Gate(s):
        s.copy(ordered, earlier)
        rt.check(cu.cuStreamBeginCapture(s.handle, cu.CUstreamCaptureMode(0)))
    del earlier, ordered
    let_releases_happen()
    other.fill(cuda.empty(4), 0)
    other.synchronize()
    for _ in range(300):
        s.launch(kernels(cuda)["add"], 1, 1, counter, 1)
    graph = rt.check(cu.cuStreamEndCapture(s.handle))
    assert rt.check(cu.cuGraphGetNodes(graph))[1] == 300
    theirs.replay(graph)
    rt.check(cu.cuGraphDestroy(graph))
    assert counter.numpy()[0] == 300
    eventually(lambda: alive() is None)


def test_a_stream_forked_into_their_capture_is_held_too(cuda, shared):
    (s, theirs), (source, alive), result, fork = shared, owned(cuda), counting(cuda), cuda.stream()
    with theirs.capture() as graphs:
        fork.wait(s)
        fork.launch(kernels(cuda)["twice"], 1, 4, source, result)
        s.wait(fork)
    source.close()
    fork.synchronize()
    assert stays_false(lambda: alive() is None)
    theirs.replay(graphs[0])
    rt.check(cu.cuGraphDestroy(graphs[0]))
    assert result.numpy().tolist() == [0, 2, 4, 6]


def test_a_stream_that_a_capturing_producer_pulls_in_is_held_too(cuda, peer):
    s, producer, result = cuda.stream(), Producer(counting(cuda)), counting(cuda)
    producer.order = peer.precede
    with peer.capture() as graphs:
        s.launch(kernels(cuda)["twice"], 1, 4, producer, result)
        assert s.capturing
        DriverStream(cuda, producer.requests[0]["stream"]).precede(peer.handle)
    s.synchronize()
    assert stays_false(lambda: producer.deletions)
    peer.replay(graphs[0])
    rt.check(cu.cuGraphDestroy(graphs[0]))
    assert result.numpy().tolist() == [0, 2, 4, 6]


def test_an_array_whose_stream_is_capturing_is_refused_outside_that_capture(cuda, peer):
    array, s, wrapper = (
        InterfaceArray(counting(cuda), stream=peer.handle),
        cuda.stream(),
        cuda.wrap_stream(peer),
    )
    with peer.capture() as graphs:
        with pytest.raises(rt.CaptureError, match="wrap_stream"):
            s.fill(array, 1)
        wrapper.fill(array, 2)
    peer.replay(graphs[0])
    rt.check(cu.cuGraphDestroy(graphs[0]))
    wrapper.close()
    assert array.memory.numpy().tolist() == [2] * 4


# Their work in rtcore's graphs


def test_keep_holds_the_owners_of_their_work_in_rtcores_capture(cuda, peer):
    s, (source, alive), gate_stream = cuda.stream(), owned(cuda), cuda.stream()
    with s.capture(keep=[source]) as graph:
        result = DriverStream(cuda, s.handle).read(source.ptr, 4)
    executable = graph.instantiate()
    with Gate(gate_stream):
        executable.launch(gate_stream)
        assert not source.query()
        for each in (source, graph, executable):
            each.close()
        assert stays_false(lambda: alive() is None)
    eventually(lambda: alive() is None)
    assert result.tolist() == [0, 1, 2, 3]


def test_an_adopted_graph_outlives_the_original_and_holds_keep(cuda, peer):
    (buffer, alive), s, owner = owned(cuda), cuda.stream(), Owner()
    kept = weakref.ref(owner)
    with peer.capture() as graphs:
        peer.fill(buffer.ptr, 4, 4)
    graph = rt.Graph.adopt(cuda, graphs[0], keep=[buffer, owner])
    rt.check(cu.cuGraphDestroy(graphs[0]))
    assert ([node.kind for node in graph.nodes], graph.device) == (["memset"], cuda)
    executable = graph.instantiate()
    del graph, owner
    with Gate(s):
        executable.launch(s)
        del executable
        assert stays_false(lambda: buffer.query() or kept() is None)
    assert buffer.numpy().tolist() == [4] * 4
    buffer.close()
    eventually(lambda: alive() is None and kept() is None)


def test_an_adopted_graph_keeps_what_rtcore_queued_into_the_original(cuda, shared):
    (s, theirs), (source, alive), result = shared, owned(cuda), counting(cuda)
    with theirs.capture() as graphs:
        s.launch(kernels(cuda)["twice"], 1, 4, source, result)
    graph = rt.Graph.adopt(cuda, graphs[0])
    rt.check(cu.cuGraphDestroy(graphs[0]))
    source.close()
    assert stays_false(lambda: alive() is None)
    replay(graph, s)
    assert result.numpy().tolist() == [0, 2, 4, 6]


def test_a_graph_with_memory_nodes_is_borrowed_and_never_destroyed(cuda, peer):
    with peer.capture() as graphs:
        address = int(rt.check(cu.cuMemAllocAsync(16, peer.handle)))
        peer.fill(address, 6, 4)
        result = peer.read(address, 4)
        rt.check(cu.cuMemFreeAsync(address, peer.handle))
    graph = rt.Graph.adopt(cuda, graphs[0])
    assert graph.handle == graphs[0]
    replay(graph, cuda.stream(), 2)
    graph.close()
    cuda.synchronize()
    rt.check(cu.cuGraphDestroy(graphs[0]))
    assert result.tolist() == [6] * 4


def test_rtcores_own_graph_can_be_adopted_by_its_handle(dev, s):
    buffer = counting(dev)
    with s.capture() as graph:
        s.launch(kernels(dev)["add"], 1, 4, buffer, 1)
    adopted = rt.Graph.adopt(dev, graph.handle, keep=[graph])
    graph.close()
    replay(adopted, s, 2)
    assert buffer.numpy().tolist() == [2, 3, 4, 5]


@pytest.mark.parametrize(("handle", "error"), [(0, ValueError), (-1, ValueError), (None, TypeError)])
def test_adopt_refuses_what_is_no_handle(dev, handle, error):
    with pytest.raises(error, match="handle"):
        rt.Graph.adopt(dev, handle)
