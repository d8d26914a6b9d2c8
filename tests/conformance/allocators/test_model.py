"""Random programs against a plain model: no overlap, no lost byte, and exact accounts."""

import functools
from dataclasses import dataclass, field

import numpy as np
import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)

import rtcore as rt
from conformance.allocators.support import KIB, Upstream, address
from conformance.support import PATIENCE

BLOCK = 16 * KIB
KEYS = ("a", "b")
picks, values, streams = st.integers(0, 63), st.integers(1, 255), st.integers(0, 2)
sizes = st.sampled_from([1, 300, KIB, 3 * KIB, 5000, 8 * KIB, 20 * KIB])


@dataclass(eq=False)
class Memory:
    """The model of one allocation. `fixed_at` is its address while it may not move."""

    contents: np.ndarray
    key: str
    alignment: int
    movable: bool
    last_stream: rt.Stream
    locks: list = field(default_factory=list)
    fixed_at: int | None = None


@dataclass(eq=False)
class View:
    buffer: rt.Buffer
    memory: Memory
    start: int

    @property
    def expected(self):
        return self.memory.contents[self.start : self.start + self.buffer.nbytes]

    @property
    def origin(self):
        return address(self.buffer) - self.start


@dataclass
class Graph:
    executable: object
    memory: Memory
    expected: np.ndarray
    value: int


def with_views(method):
    """Not a precondition: whether an allocation fits under a limit depends on timing, and draws must not."""

    @functools.wraps(method)
    def guarded(self, *arguments, **options):
        if self.views:
            method(self, *arguments, **options)

    return guarded


class Machine(RuleBasedStateMachine):
    """Rules do not wait, so work stays queued under frees, reuse and moves."""

    def __init__(self, dev, base, limit):
        super().__init__()
        self.dev, self.upstream = dev, Upstream(base)
        self.pool = rt.PoolAllocator(self.upstream, block_size=BLOCK, limit=limit)
        self.tracker = dev.allocator = rt.TrackingAllocator(self.pool)
        self.streams, self.shared = [dev.stream() for _ in range(3)], rt.Temporaries()
        self.views, self.graphs, self.snapshots, self.launcher = [], [], [], None
        self.peak = 0

    def pick(self, index):
        return self.views[index % len(self.views)]

    def ordered(self, index, *memories):
        stream = self.streams[index]
        for memory in memories:
            stream.wait(memory.last_stream)
            memory.last_stream = stream
        return stream

    def memories(self):
        return {holder.memory for holder in (*self.views, *self.graphs)}

    def held(self):
        return {memory for memory in self.memories() if memory.locks} | {
            graph.memory for graph in self.graphs
        }

    @initialize(layout=st.lists(st.tuples(sizes, st.booleans()), min_size=4, max_size=10))
    def start_with_holes(self, layout):
        for index, (size, _) in enumerate(layout):
            self.allocate(size, 64, index % 3, True, True, KEYS[index % 2], index + 1)
        self.views = [view for view, (_, kept) in zip(self.views, layout, strict=False) if kept]

    @rule(
        size=sizes,
        alignment=st.sampled_from([1, 64, 2048]),
        stream=streams,
        in_order=st.booleans(),
        movable=st.sampled_from([True, True, False]),
        key=st.sampled_from(KEYS),
        value=values,
    )
    def allocate(self, size, alignment, stream, in_order, movable, key, value):
        stream = self.streams[stream]
        try:
            buffer = (stream if in_order else self.dev).empty(
                size, alignment=alignment, movable=movable, key=key
            )
        except rt.OutOfMemoryError:
            assert self.pool.reserved_bytes + size + self.dev.attributes.alignment > self.pool.limit
            return
        stream.fill(buffer, value)
        stream.fill(buffer[size // 2 :], 255 - value)
        contents = np.full(size, value, np.uint8)
        contents[size // 2 :] = 255 - value
        memory = Memory(contents, key, alignment, movable, stream, fixed_at=None if movable else buffer.ptr)
        self.views.append(View(buffer, memory, 0))
        self.peak = max(self.peak, sum(memory.contents.size for memory in self.memories()))

    @rule(index=picks, share=st.sampled_from([0, 0.3, 0.5]))
    @with_views
    def view(self, index, share):
        whole = self.pick(index)
        start = int(whole.buffer.nbytes * share)
        self.views.append(View(whole.buffer[start:], whole.memory, whole.start + start))

    @rule(index=picks, stream=streams, value=values)
    @with_views
    def write(self, index, stream, value):
        view = self.pick(index)
        self.ordered(stream, view.memory).fill(view.buffer, value)
        view.expected[:] = value

    @rule(to=picks, source=picks, stream=streams, through_scratch=st.booleans())
    @with_views
    def copy(self, to, source, stream, through_scratch):
        to, source = self.pick(to), self.pick(source)
        size = min(to.buffer.nbytes, source.buffer.nbytes)
        stream = self.ordered(stream, to.memory, source.memory)
        if through_scratch or to.memory is source.memory:
            try:
                workspace = stream.scratch(size)
            except rt.OutOfMemoryError:
                return
            stream.copy(workspace, source.buffer[:size])
            stream.copy(to.buffer[:size], workspace)
        else:
            stream.copy(to.buffer[:size], source.buffer[:size])
        to.expected[:size] = source.expected[:size].copy()

    @rule(index=picks, stream=streams, then_close=st.booleans())
    @with_views
    def read_later(self, index, stream, then_close):
        view = self.pick(index)
        snapshot = self.dev.pinned(view.buffer.nbytes)
        self.ordered(stream, view.memory).copy(snapshot, view.buffer)
        self.snapshots.append((snapshot, view.expected.copy()))
        if then_close:
            self.close(index)

    @rule(index=picks, stream=streams, value=values)
    @with_views
    def capture(self, index, stream, value):
        view, stream = self.pick(index), self.streams[stream]
        try:
            with (
                stream.capture(temporaries=self.shared) as graph,
                stream.scratch(view.buffer.nbytes) as between,
            ):
                stream.fill(between, value)
                stream.copy(view.buffer, between)
        except rt.OutOfMemoryError:
            return
        self.graphs.append(Graph(graph.instantiate(), view.memory, view.expected, value))
        view.memory.fixed_at = view.origin

    @rule(index=picks, stream=streams, then_close=st.booleans())
    def replay(self, index, stream, then_close):
        if not self.graphs:
            return
        graph = self.graphs[index % len(self.graphs)]
        stream = self.ordered(stream, graph.memory)
        stream.wait(self.launcher or stream)  # they share temporaries
        graph.executable.launch(stream)
        graph.expected[:], self.launcher = graph.value, stream
        if then_close:
            del self.graphs[index % len(self.graphs)]
            graph.executable.close()

    @rule(index=picks)
    @with_views
    def lock_or_unlock(self, index):
        view = self.pick(index)
        if view in view.memory.locks:
            view.memory.locks.remove(view)
            view.buffer.unlock()
        else:
            view.buffer.lock()
            view.memory.locks.append(view)
            view.memory.fixed_at = view.origin

    @rule(index=picks)
    @with_views
    def close(self, index):
        view = self.pick(index)
        if view in view.memory.locks:
            self.lock_or_unlock(index)
        self.views.remove(view)
        view.buffer.close()

    @rule(method=st.sampled_from(["compact", "compact", "trim"]), failing=st.booleans())
    def give_back(self, method, failing):
        before = self.pool.reserved_bytes
        self.upstream.fail = {len(self.upstream.calls) + 1: MemoryError} if failing else {}
        assert getattr(self.pool, method)() == before - self.pool.reserved_bytes
        self.upstream.fail = {}

    @rule(size=sizes, stream=streams, other=streams, in_order=st.booleans(), value=values)
    def reuse_at_once(self, size, stream, other, in_order, value):
        """The other rules seldom line up to free busy memory and ask for the same size."""
        count = len(self.views)
        self.allocate(size, 64, stream, True, True, KEYS[0], value)
        if len(self.views) > count:
            self.read_later(count, stream, True)
            self.allocate(size, 64, other, in_order, True, KEYS[1], value ^ 1)
            self.streams[other].synchronize()

    @rule(stream=streams, value=values, closed=picks)
    @with_views
    def compact_under_work(self, stream, value, closed):
        self.close(closed)
        self.dev.synchronize()
        for index in range(len(self.views)):
            self.write(index, stream, value)
        self.pool.compact()
        self.read_everything()

    @rule()
    def read_everything(self):
        for view in self.views:
            assert np.array_equal(view.buffer.numpy(), view.expected)
        for snapshot, expected in self.snapshots:
            assert np.array_equal(snapshot.numpy(), expected)
        self.snapshots.clear()

    @invariant()
    def places_are_apart_aligned_and_kept(self):
        held = self.held()
        origins = {view.memory: view.origin for view in self.views}
        origins = {graph.memory: graph.memory.fixed_at for graph in self.graphs} | origins
        end = 0
        for memory, origin in sorted(origins.items(), key=lambda item: item[1]):
            assert origin >= end
            assert origin % max(memory.alignment, 64) == 0
            assert origin == memory.fixed_at or (memory.movable and memory not in held)
            end = origin + memory.contents.size
            assert any(
                start <= origin and end <= start + size for start, size in list(self.upstream.live.items())
            )

    @invariant()
    def accounts_are_exact(self):
        for key in KEYS:
            mine = [memory.contents.size for memory in self.memories() if memory.key == key]
            usage = self.tracker.usage(key)
            assert (usage.current_bytes, usage.allocations) == (sum(mine), len(mine))
        assert self.peak <= self.tracker.usage().peak_bytes
        assert self.tracker.usage().current_bytes <= self.pool.used_bytes <= self.pool.reserved_bytes
        assert self.pool.reserved_bytes <= (self.pool.limit or self.pool.reserved_bytes)

    def teardown(self):
        self.read_everything()
        for owner in (*self.streams, self.shared, *(graph.executable for graph in self.graphs)):
            owner.close()
        self.graphs.clear()
        self.dev.synchronize(timeout=PATIENCE)
        self.pool.compact()
        step = self.dev.attributes.alignment
        assert self.pool.used_bytes == sum(
            -(-memory.contents.size // step) * step for memory in self.memories()
        )
        self.read_everything()
        for view in self.views:
            view.buffer.close()
        self.pool.compact()
        assert (self.pool.reserved_bytes, self.tracker.usage().current_bytes) == (0, 0)
        self.upstream.gets_everything_back()


@pytest.mark.parametrize("limit", [None, 4 * BLOCK])
def test_random_programs_match_the_model(dev, base, limit):
    run_state_machine_as_test(
        lambda: Machine(dev, base, limit),
        settings=settings(max_examples=50, stateful_step_count=40, phases=[Phase.generate]),
    )
