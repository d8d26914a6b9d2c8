"""The first guarantee: queued work and graphs own what they use, and let go of it by themselves."""

import contextlib
import gc
import threading
import time
import weakref

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import rtcore as rt
import simcuda
from conformance.support import (
    PATIENCE,
    Background,
    Gate,
    eventually,
    isolated,
    kernels,
    let_releases_happen,
    needs_simulator,
    on_thread,
    program,
)

COUNT = 1024
VALUES = np.arange(COUNT, dtype="int32")


def in_a_cycle(objects):
    objects.append(objects[:])
    objects[-1].append(objects[-1])
    objects.clear()
    gc.collect()


def close_all(objects):
    for each in objects:
        each.close()


# Each takes a list that holds the only references.
WAYS_TO_LET_GO = {
    "del": list.clear,
    "close": close_all,
    "collection": in_a_cycle,
    "del on a thread": lambda objects: on_thread(objects.clear),
    "close on a thread": lambda objects: on_thread(close_all, objects),
}


def reuse_freed_memory(dev, count=8):
    """Allocates what has been freed, and overwrites it. The caller keeps the result until it has looked."""
    let_releases_happen()
    s = dev.stream()
    squatters = [make(COUNT, "int32") for make in (dev.empty, dev.pinned, s.empty) for _ in range(count)]
    for squatter in squatters:
        s.fill(squatter, -1)
    s.synchronize(timeout=PATIENCE)
    return squatters


def filled(make, stream):
    buffer = make(COUNT, "int32")
    stream.copy(buffer, VALUES)
    stream.synchronize()
    return buffer


@pytest.mark.parametrize(
    ("kind", "way"), [*(("empty", way) for way in WAYS_TO_LET_GO), ("pinned", "del"), ("ordered", "del")]
)
def test_a_queued_copy_owns_its_source(dev, kind, way):
    s, result = dev.stream(), dev.empty(COUNT, "int32")
    source = [filled(s.empty if kind == "ordered" else getattr(dev, kind), s)]
    with Gate(s):
        s.copy(result, source[0])
        WAYS_TO_LET_GO[way](source)
        _squatters = reuse_freed_memory(dev)
    assert_array_equal(result.numpy(), VALUES)


@pytest.mark.parametrize("operation", ["copy", "fill"])
def test_queued_work_owns_its_destination(dev, operation):
    s, source = dev.stream(), dev.upload(VALUES)
    with Gate(s):
        if operation == "copy":
            s.copy(dev.empty(COUNT, "int32"), source)
        else:
            s.fill(dev.empty(COUNT, "int32"), 5)
        squatters = reuse_freed_memory(dev)
    s.synchronize()
    assert all((squatter.numpy() == -1).all() for squatter in squatters)


def test_a_queued_copy_owns_pinned_memory_that_it_got_as_an_array(dev):
    s, result = dev.stream(), dev.empty(COUNT, "int32")
    array = filled(dev.pinned, s).array
    with Gate(s):
        s.copy(result, array)
        del array
        _squatters = reuse_freed_memory(dev)
    assert_array_equal(result.numpy(), VALUES)


def test_a_queued_copy_owns_its_host_arrays(cpu):
    s, middle = cpu.stream(), cpu.empty(COUNT, "int32")
    source, target = VALUES.copy(), np.empty_like(VALUES)
    alive = [weakref.ref(source), weakref.ref(target)]
    with Gate(s):
        s.copy(middle, source)
        s.copy(target, middle)
        del source, target
        let_releases_happen()
        assert all(array() is not None for array in alive)
    eventually(lambda: all(array() is None for array in alive))
    assert_array_equal(middle.numpy(), VALUES)


def test_a_bytearray_cannot_be_resized_under_a_copy(cpu):
    s, data = cpu.stream(), bytearray(64)
    with Gate(s):
        s.copy(data, cpu.zeros(64))
        with pytest.raises(BufferError):
            data.extend(bytes(1 << 20))
    s.synchronize()
    data.clear()


@pytest.mark.parametrize("way", ["del", "close"])
def test_a_queued_launch_owns_its_views_kernel_and_module(dev, way):
    s, result = dev.stream(), dev.zeros(COUNT // 2, "int32")
    used = [dev.load(program(dev)), dev.upload(VALUES)]
    used += [used[0]["twice"], used[1][COUNT // 2 :]]
    with Gate(s):
        s.launch(used[2], 2, COUNT // 4, used[3], result)
        WAYS_TO_LET_GO[way](used)
        _squatters = reuse_freed_memory(dev)
    assert_array_equal(result.numpy(), 2 * VALUES[COUNT // 2 :])


@pytest.mark.parametrize("last", [0, 1, 2])
@pytest.mark.parametrize("ordered", [False, True])
def test_memory_waits_for_the_last_of_several_streams(dev, last, ordered):
    streams = [dev.stream() for _ in range(3)]
    results = [dev.empty(COUNT, "int32") for _ in streams]
    source = filled(streams[0].empty if ordered else dev.empty, streams[0])
    with Gate(streams[last]):
        for stream, result in zip(streams, results, strict=True):
            stream.copy(result, source)
        del source
        for stream in streams[:last] + streams[last + 1 :]:
            stream.fill(stream.empty(COUNT, "int32"), -1)
            stream.synchronize()
        _squatters = reuse_freed_memory(dev)
    for result in results:
        assert_array_equal(result.numpy(), VALUES)


def test_a_queued_call_owns_its_function_and_arguments(dev):
    class Witness:
        def __call__(self, argument):
            seen.append((self.itself is self, argument.tolist()))

    s, seen, witness, argument = dev.stream(), [], Witness(), np.arange(3)
    witness.itself = witness
    alive = [weakref.ref(witness), weakref.ref(argument)]
    with Gate(s):
        s.call(witness, argument)
        del witness, argument
        gc.collect()
        assert all(each() is not None for each in alive)
    eventually(lambda: alive[1]() is None)
    gc.collect()
    assert (seen, alive[0]()) == ([(True, [0, 1, 2])], None)


def test_a_full_pool_waits_for_a_buffer_that_only_a_queued_call_holds(dev, s):
    gate, usual = Gate(s), dev.allocator
    dev.allocator = rt.PoolAllocator(usual, limit=1 << 20)
    try:
        s.call(id, dev.empty(1 << 20))
        assert gate.holds_up(lambda: dev.empty(1 << 20))
    finally:
        dev.allocator = usual


@pytest.mark.parametrize("way", WAYS_TO_LET_GO)
def test_work_still_runs_when_its_stream_and_events_go(dev, way):
    other, result = dev.stream(), dev.zeros(COUNT, "int32")
    used = [dev.stream()]
    used.append(filled(used[0].empty, used[0]))
    with Gate(used[0]):
        used[0].copy(result, used[1])
        used.append(used[0].record())
        other.wait(used[2])
        WAYS_TO_LET_GO[way](used)
        let_releases_happen()
        assert not other.query()
    other.synchronize()
    assert_array_equal(result.numpy(), VALUES)


def test_a_buffer_outlives_the_stream_that_allocated_it(dev):
    s = dev.stream()
    buffer = filled(s.empty, s)
    s.close()
    _squatters = reuse_freed_memory(dev)
    assert_array_equal(buffer.numpy(), VALUES)
    buffer.close()
    dev.synchronize()


def test_views_and_arrays_outlive_a_closed_buffer(dev, s):
    with filled(dev.empty, s) as buffer, filled(dev.pinned, s) as pinned:
        view, array = buffer[4:], pinned.array
    _squatters = reuse_freed_memory(dev)
    assert_array_equal(view.numpy(), VALUES[4:])
    assert_array_equal(array, VALUES)


def test_an_interrupted_wait_releases_nothing(dev, s):
    result = dev.empty(COUNT, "int32")
    source = dev.upload(VALUES)
    with Gate(s):
        s.copy(result, source)
        del source
        for target in (s, result, dev):
            with pytest.raises(TimeoutError):
                target.synchronize(timeout=0.002)
        _squatters = reuse_freed_memory(dev)
    assert_array_equal(result.numpy(), VALUES)


# Graphs


@pytest.mark.parametrize("way", ["del", "close"])
def test_an_executable_owns_what_its_graph_used(dev, way):
    s, result = dev.stream(), dev.zeros(COUNT, "int32")
    used = [dev.load(program(dev)), dev.upload(VALUES)]
    used.append(used[0]["twice"])
    with s.capture() as graph:
        s.launch(used[2], 4, COUNT // 4, used[1], result)
    WAYS_TO_LET_GO[way](used)
    dev.synchronize()
    executable = graph.instantiate()
    graph.close()
    dev.synchronize()
    _squatters = reuse_freed_memory(dev)
    executable.launch(s)
    assert_array_equal(result.numpy(), 2 * VALUES)


@pytest.mark.parametrize("way", ["del", "close", "collection"])
def test_a_queued_launch_owns_what_its_executable_did(dev, way):
    s, result, calls = dev.stream(), dev.zeros(COUNT, "int32"), []
    used = [dev.upload(VALUES)]
    with s.capture() as graph:
        s.copy(result, used[0])
        s.call(lambda: calls.append(1))
    used += [graph, graph.instantiate()]
    del graph
    with Gate(s):
        used[-1].launch(s)
        WAYS_TO_LET_GO[way](used)
        _squatters = reuse_freed_memory(dev)
    s.synchronize()
    assert_array_equal(result.numpy(), VALUES)
    assert calls == [1]


def test_a_queued_launch_owns_what_an_update_replaced(dev):
    def copy_into(result, values):
        source = dev.upload(values)
        with s.capture() as graph:
            s.copy(result, source)
        return graph

    s, first, second = dev.stream(), dev.zeros(COUNT, "int32"), dev.zeros(COUNT, "int32")
    executable, replacement = copy_into(first, VALUES).instantiate(), copy_into(second, -VALUES)
    with Gate(s):
        executable.launch(s)
        executable.update(replacement)
        replacement.close()
        executable.launch(s)
        _squatters = reuse_freed_memory(dev)
    assert_array_equal(first.numpy(), VALUES)
    assert_array_equal(second.numpy(), -VALUES)


def test_a_graph_holds_arrays_callbacks_and_keep_until_its_last_executable_goes(dev, s):
    result, array, argument, kept = dev.empty(COUNT, "int32"), VALUES.copy(), np.ones(1), np.ones(1)
    with s.capture(keep=[kept]) as graph:
        s.copy(result, array)
        s.call(len, argument)
    alive = [weakref.ref(each) for each in (array, argument, kept)]
    first, second = graph.instantiate(), graph.instantiate()
    del array, argument, kept, graph, first
    with Gate(dev.default_stream if dev.kind == "cuda" else dev.stream()):
        let_releases_happen()
        assert all(each() is not None for each in alive)
    second.launch(s)
    del second
    eventually(lambda: all(each() is None for each in alive))
    assert_array_equal(result.numpy(), VALUES)


def test_keep_holds_a_buffer_that_is_then_closed(dev, s):
    buffer = filled(dev.empty, s)
    address = buffer.ptr
    with s.capture(keep=[buffer]) as _graph:
        pass
    buffer.close()
    dev.synchronize()
    assert address not in [squatter.ptr for squatter in reuse_freed_memory(dev)]


def test_a_model_whose_graph_calls_its_own_method_is_collected(dev, s):
    class Model:
        def __init__(self):
            with s.capture() as self.graph:
                s.call(self.step)
            self.executable = self.graph.instantiate()

        def step(self):
            steps.append(self.executable)

    steps, model = [], Model()
    alive = weakref.ref(model)
    with Gate(s):
        model.executable.launch(s)
        del model
        gc.collect()
    s.synchronize()
    assert len(steps) == 1
    steps.clear()
    eventually(lambda: gc.collect() >= 0 and alive() is None)


def test_a_failed_capture_lets_go_of_what_it_held(dev, s):
    array, buffer = VALUES.copy(), dev.empty(COUNT, "int32")
    alive = weakref.ref(array)
    with contextlib.suppress(ZeroDivisionError), s.capture(keep=[array]) as _graph:
        s.copy(buffer, array)
        del array
        raise ZeroDivisionError
    eventually(lambda: alive() is None)


def one_of_everything(dev):
    """Objects of every kind, all with work that nobody has waited for."""
    s, module = dev.stream(), dev.load(program(dev))
    buffers = [make(COUNT, "int32") for make in (dev.empty, dev.pinned, s.empty)]
    kernel = module["add"]
    with s.capture() as graph:
        for buffer in (*buffers, s.empty(COUNT, "int32")):
            s.fill(buffer, 0)
            s.launch(kernel, 1, 32, buffer, 1)
    executable = graph.instantiate()
    executable.launch(s)
    return [s, module, kernel, *buffers, graph, executable, s.record()]


@pytest.mark.parametrize("way", WAYS_TO_LET_GO)
@pytest.mark.parametrize("mode", ["global", "thread_local", "relaxed"])
def test_letting_go_of_anything_does_not_break_a_capture(dev, s, mode, way):
    result, source = dev.zeros(COUNT, "int32"), [dev.upload(VALUES)]
    doomed = one_of_everything(dev)
    doomed.append(s.empty(COUNT, "int32"))
    s.fill(doomed[-1], 1)
    with s.capture(mode) as graph:
        s.copy(result, source[0])
        doomed += source
        source.clear()
        WAYS_TO_LET_GO[way](doomed)
        let_releases_happen()
        s.launch(kernels(dev)["add"], 4, COUNT // 4, result, 1)
    assert [node.kind for node in sorted(graph.nodes)] == ["kernel", "memcpy"]
    graph.instantiate().launch(s)
    assert_array_equal(result.numpy(), VALUES + 1)


def test_a_callback_may_drop_the_last_reference_to_anything(dev, s):
    doomed = one_of_everything(dev)
    s.call(close_all, doomed[::2])
    s.call(doomed.clear)
    dev.synchronize()
    assert doomed == []


def test_a_finalizer_of_a_held_object_may_use_the_same_stream(dev, s):
    buffer, done = dev.zeros(4, "int32"), threading.Event()
    argument = np.ones(1)
    weakref.finalize(argument, lambda: (s.fill(buffer, 9), s.synchronize(), done.set()))
    s.call(len, argument)
    del argument
    s.synchronize()
    assert done.wait(PATIENCE)
    assert buffer.numpy().tolist() == [9] * 4


def test_closing_races_with_use_on_another_thread(dev, s):
    result, current, stop = dev.zeros(COUNT, "int32"), [dev.upload(VALUES)], threading.Event()

    def use():
        while not stop.is_set():
            with contextlib.suppress(rt.ClosedError):
                s.copy(result, current[0])
            time.sleep(0)

    user = Background(use)
    for _ in range(100):
        old, current[0] = current[0], dev.upload(VALUES)
        old.close()
    stop.set()
    user.result()
    s.copy(result, current[0])
    assert_array_equal(result.numpy(), VALUES)


# Release


@pytest.mark.parametrize("exposed", [False, True])
def test_finished_work_lets_go_with_no_further_call(dev, s, exposed):
    if exposed:
        assert s.handle
    argument = np.ones(1)
    alive = weakref.ref(argument)
    with Gate(s):
        s.call(len, argument)
        del argument
    eventually(lambda: alive() is None)


@isolated
def test_a_finalizer_may_make_a_stream_at_any_point_of_a_device_synchronize(dev):
    class Cycle:
        def __del__(self):
            streams.append(dev.stream())

    streams = [dev.stream() for _ in range(30)]
    gc.freeze()
    for allocations in range(1, 61):
        gc.collect()
        cycle = Cycle()
        cycle.itself = cycle
        del cycle
        gc.set_threshold(gc.get_count()[0] + allocations)
        dev.synchronize()
    gc.collect()
    assert len(streams) == 90


def test_a_capture_does_not_keep_earlier_work_from_being_seen_to_end(dev, s):
    buffer = dev.empty(4, "int32")
    with Gate(s) as gate:
        s.fill(buffer, 3)
        with s.capture():
            assert not buffer.query()
            gate.open()
            assert buffer.numpy().tolist() == [3] * 4


@needs_simulator
@isolated
def test_every_handle_goes_back_to_the_driver_with_no_synchronize(cuda):
    def handles():
        # Memory may stay in a pool, and a stream keeps its fences for reuse.
        return {kind: count for kind, count in simcuda.live_handles().items() if "mem" not in kind.lower()}

    cuda.default_stream.empty(1).close()  # the driver's pool is made on first use, and then stays
    before = handles()
    for way in WAYS_TO_LET_GO.values():
        objects = one_of_everything(cuda)
        assert handles() != before
        way(objects)
        eventually(lambda: handles() == before)
