"""A failure at each upstream call, and at each driver call, loses no byte and leaks none."""

import itertools

import pytest

import rtcore as rt
import simcuda
from conformance.allocators.support import KIB, Upstream, assert_whole, scattered, use_pool
from conformance.support import eventually, needs_simulator

BLOCK = 32 * KIB
# It takes moves within a block, by way of the host, and into another block.
LAYOUT = [-KIB, 15 * KIB, -12 * KIB, 4 * KIB, -16 * KIB, 8 * KIB]


@pytest.fixture(autouse=True)
def _restore_capture_mode():
    """The call that fails may be the one that would have put this thread's capture mode back."""
    yield
    if simcuda.active():
        from cuda.bindings import driver

        driver.cuThreadExchangeStreamCaptureMode(driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL)


def workload(stream, pool):
    """Steps that each ask upstream for memory, or give some back."""

    def ordered():
        stream.fill(stream.empty(48 * KIB), 1)

    def scratch():
        with stream.scratch(KIB) as small, stream.scratch(80 * KIB) as large:
            stream.copy(small, large[:KIB])

    def captured():
        with stream.capture(temporaries=rt.Temporaries()):
            stream.fill(stream.empty(40 * KIB), 1)
            stream.fill(stream.scratch(60 * KIB), 1)

    return [ordered, scratch, captured, pool.trim, pool.compact]


@pytest.mark.parametrize("kind", [MemoryError, OSError, KeyboardInterrupt])
def test_each_upstream_call_may_fail(dev, base, kind):
    for nth in itertools.count(1):
        upstream, stream = Upstream(base), dev.stream()
        pool = rt.PoolAllocator(upstream, block_size=BLOCK)
        tracker = dev.allocator = rt.TrackingAllocator(pool)
        dev.empty(256 * KIB).close()
        buffers = scattered(dev, LAYOUT)
        failing = len(upstream.calls) + nth
        upstream.fail = dict.fromkeys(range(failing, failing + 4) if kind is MemoryError else [failing], kind)
        for step in [pool.compact, *workload(stream, pool)]:
            try:
                step()
            except kind as error:
                assert "injected" in str(error)
                assert kind is not MemoryError or isinstance(error, rt.OutOfMemoryError)
            assert_whole(buffers)
        stream.close()
        dev.synchronize()
        assert tracker.usage().current_bytes == sum(buffer.nbytes for buffer in buffers.values())
        buffers.clear()
        pool.compact()
        assert (pool.used_bytes, pool.reserved_bytes, tracker.usage().allocations) == (0, 0, 0)
        upstream.gets_everything_back()
        if len(upstream.calls) < failing:
            break
    assert nth > 5


def each_driver_call():
    """Gives, for each call in turn, a failure to enter. It ends once one has gone unused."""
    for nth in itertools.count(1):
        injections = []

        def arm(nth=nth, injections=injections):
            injections.append(simcuda.fail_call(nth=nth, this_thread=True))
            return injections[0]

        yield arm
        if injections[0].hit is None:
            return


@needs_simulator
@pytest.mark.parametrize("at_limit", [False, True])
def test_each_driver_call_of_a_compaction_may_fail(cuda, monkeypatch, at_limit):
    base, sheltered, failures = cuda.allocator, 0, 0
    monkeypatch.setattr(cuda, "allocator", base)
    for arm in each_driver_call():
        upstream = Upstream(base)
        pool = use_pool(cuda, upstream, block_size=BLOCK, limit=4 * BLOCK if at_limit else None)
        cuda.empty(4 * BLOCK * at_limit).close()
        buffers = scattered(cuda, LAYOUT)
        try:
            with arm():
                pool.compact()
        except rt.Error:
            failures += 1
        sheltered += not all(map(upstream.holds, buffers.values()))
        assert_whole(buffers)
        pool.compact()
        assert all(map(upstream.holds, buffers.values()))
        assert 27 * KIB == pool.used_bytes <= pool.reserved_bytes <= BLOCK
        assert_whole(buffers)
        buffers.clear()
        pool.compact()
        upstream.gets_everything_back()
    assert failures > sheltered > 0


@needs_simulator
def test_each_driver_call_of_an_allocation_may_fail(cuda, monkeypatch):
    base, failures = cuda.allocator, 0
    monkeypatch.setattr(cuda, "allocator", base)
    first, second, seen = cuda.stream(), cuda.stream(), cuda.empty(BLOCK)
    for arm in each_driver_call():
        upstream = Upstream(base)
        pool = use_pool(cuda, upstream, block_size=BLOCK, limit=2 * BLOCK)
        with first.empty(BLOCK) as busy:
            first.fill(busy, 1)
            first.copy(seen, busy)
        held = []
        try:
            with arm():
                held += (second.empty(BLOCK) for _ in range(2))
        except rt.Error:
            failures += 1
        for buffer in held:
            second.fill(buffer, 2)
        assert [set(buffer.numpy()) for buffer in (seen, *held)] == [{1}] + [{2}] * len(held)
        assert pool.used_bytes == len(held) * BLOCK
        held = buffer = None
        pool.compact()
        upstream.gets_everything_back()
    assert failures > 1


@needs_simulator
def test_a_buffer_that_is_left_on_the_host_is_usable_and_freed(cuda, monkeypatch):
    monkeypatch.setattr(cuda, "allocator", rt.PoolAllocator(cuda.allocator))
    stream, buffer = cuda.stream(), scattered(cuda, [-KIB, 8 * KIB])[1]
    with simcuda.counting_calls() as calls:
        stream.copy(buffer[:1], buffer[1:2])
    (copy,) = (name for name in calls if "Memcpy" in name)
    cuda.synchronize()
    before = simcuda.live_bytes().total()
    with simcuda.fail_call(copy, nth=2), pytest.raises(rt.Error, match="move a buffer"):
        cuda.allocator.compact()
    assert simcuda.live_bytes().total() > before
    stream.fill(buffer, 3)
    assert set(buffer.numpy()) == {3}
    stream.fill(buffer, 4)
    buffer.close()
    eventually(lambda: simcuda.live_bytes().total() == before and cuda.allocator.used_bytes == 0)


@needs_simulator
def test_without_pinned_memory_an_overlapping_move_is_left_out(cuda, monkeypatch):
    monkeypatch.setattr(cuda, "allocator", rt.PoolAllocator(cuda.allocator, block_size=BLOCK))
    buffers = scattered(cuda, LAYOUT)
    with simcuda.fail_call("cuMemHostAlloc", "OUT_OF_MEMORY", times=None) as failure:
        assert cuda.allocator.compact() == BLOCK
    assert failure.hit
    assert_whole(buffers)


@pytest.mark.parametrize("kind", [MemoryError, KeyboardInterrupt])
def test_buffers_wait_on_the_host_if_upstream_fails_to_replace_their_block(dev, s, upstream, kind):
    pool = use_pool(dev, upstream, block_size=4 * KIB, limit=BLOCK)
    dev.empty(BLOCK).close()
    buffers = scattered(dev, [KIB, 2 * KIB, 3 * KIB])
    upstream.fail = dict.fromkeys(range(100), kind)
    with pytest.raises(kind):
        pool.compact()
    assert not upstream.live
    assert_whole(buffers)
    s.fill(buffers.pop(1), 0)
    upstream.fail = {}
    pool.compact()
    assert (pool.used_bytes, pool.reserved_bytes) == (4 * KIB, upstream.bytes)
    assert all(map(upstream.holds, buffers.values()))
    assert_whole(buffers)
