"""The pool: reuse in stream order, splitting and merging, its limit, and pinned memory."""

import os
import threading

import numpy as np
import pytest

import rtcore as rt
import simcuda
from conformance.allocators.support import KIB, MIB, Upstream, address, assert_apart, use_pool
from conformance.support import PATIENCE, Background, Gate, eventually, needs_simulator, press_ctrl_c_during


def test_blocks_are_split_and_merged(dev, upstream):
    pool = use_pool(dev, upstream, block_size=64 * KIB)
    parts = [dev.empty(8 * KIB) for _ in range(8)]
    start = parts[0].ptr
    assert [part.ptr - start for part in parts] == list(range(0, 64 * KIB, 8 * KIB))
    assert (pool.used_bytes, pool.reserved_bytes) == (64 * KIB, 64 * KIB)
    for index in (1, 5, 3, 0, 7, 2, 6, 4):
        parts[index].close()
    assert dev.empty(64 * KIB).ptr == start
    assert len(upstream.calls) == 1


def test_every_alignment_is_honoured_and_its_padding_is_not_lost(dev, upstream):
    pool = use_pool(dev, upstream, block_size=MIB)
    buffers = [dev.empty(1 + power, alignment=1 << power) for power in range(25)]
    assert all(buffer.ptr % max(64, 1 << power) == 0 for power, buffer in enumerate(buffers))
    assert_apart(buffers)
    assert pool.used_bytes == 25 * dev.attributes.alignment
    del buffers
    reserved = pool.reserved_bytes
    assert (pool.trim(), pool.reserved_bytes, upstream.live) == (reserved, 0, {})


def test_the_same_stream_reuses_memory_without_waiting(dev, s, base):
    use_pool(dev, base)
    seen = dev.empty(KIB)
    with Gate(s):
        with s.empty(KIB) as first:
            start = first.ptr
            s.fill(first, 1)
            s.copy(seen, first)
        second = s.empty(KIB)
        s.fill(second, 2)
        assert second.ptr == start
    assert (set(seen.numpy()), set(second.numpy())) == ({1}, {2})


def test_nobody_else_gets_busy_memory_while_the_pool_can_grow(dev, s, base):
    use_pool(dev, base, block_size=4 * KIB)
    other = dev.stream()
    with Gate(s):
        with s.empty(4 * KIB) as busy:
            start = busy.ptr
            s.fill(busy, 1)
        others = [other.empty(4 * KIB), dev.empty(4 * KIB)]
        assert start not in [buffer.ptr for buffer in others]
    s.synchronize()
    assert other.empty(4 * KIB).ptr == start


def test_at_the_limit_another_stream_is_ordered_after_the_last_use(dev, s, base):
    seen, other = dev.empty(4 * KIB), dev.stream()
    use_pool(dev, base, limit=4 * KIB)
    with Gate(s):
        with s.empty(4 * KIB) as first:
            s.fill(first, 1)
            s.copy(seen, first)
        second = other.empty(4 * KIB)
        other.fill(second, 2)
        with pytest.raises(TimeoutError):
            other.synchronize(timeout=0.03)
    assert (set(seen.numpy()), set(second.numpy())) == ({1}, {2})


def test_memory_used_on_two_streams_waits_for_both(dev, s, base):
    other = dev.stream()
    use_pool(dev, base, limit=4 * KIB)
    gate = Gate(other)
    with s.empty(4 * KIB) as buffer:
        other.fill(buffer[:8], 1)
        s.fill(buffer[8:], 2)
    assert gate.holds_up(lambda: s.empty(4 * KIB))


def test_memory_used_by_another_device_is_gathered_too(cuda, cpu, monkeypatch):
    pool = rt.PoolAllocator(cuda.pinned_allocator, limit=4 * KIB)
    stream = cpu.stream()
    gate = Gate(stream)
    monkeypatch.setattr(cuda, "pinned_allocator", pool)
    stream.fill(cuda.pinned(4 * KIB), 1)
    assert gate.holds_up(lambda: cuda.pinned(4 * KIB))


def test_work_queued_through_a_streams_handle_counts_as_a_use(dev, s, base):
    use_pool(dev, base, limit=4 * KIB)
    buffer = s.empty(4 * KIB)
    assert s.handle
    gate = Gate(s)
    buffer.close()
    assert gate.holds_up(lambda: dev.empty(4 * KIB))


def test_a_stream_joins_its_own_freed_memory_with_idle_memory(dev, s, base):
    use_pool(dev, base, limit=64 * KIB, block_size=64 * KIB)
    with Gate(s):
        s.fill(s.empty(16 * KIB), 1)
        whole = s.empty(64 * KIB)
        s.fill(whole, 2)
    assert set(whole.numpy()) == {2}


@pytest.mark.parametrize("bound", ["limit", "upstream"])
def test_it_gathers_trims_and_tries_again_before_it_gives_up(dev, s, base, bound):
    upstream = Upstream(base, capacity=64 * KIB if bound == "upstream" else None)
    pool = use_pool(dev, upstream, limit=64 * KIB if bound == "limit" else None, block_size=16 * KIB)
    gate = Gate(s)
    for buffer in [dev.empty(16 * KIB) for _ in range(4)]:
        s.fill(buffer, 1)
    del buffer
    assert gate.holds_up(lambda: dev.empty(64 * KIB))
    assert pool.reserved_bytes == upstream.bytes == 64 * KIB


def test_memory_that_only_a_queued_call_holds_is_found(dev, s, monkeypatch):
    gate = Gate(s)
    monkeypatch.setattr(dev, "pinned_allocator", rt.PoolAllocator(dev.pinned_allocator, limit=4 * KIB))
    s.call(len, dev.pinned(4 * KIB).array)
    assert gate.holds_up(lambda: dev.pinned(4 * KIB))


def test_the_wait_for_memory_answers_ctrl_c(dev, s, base):
    pool = use_pool(dev, base, limit=4 * KIB)
    with Gate(s):
        s.fill(dev.empty(4 * KIB), 1)
        press_ctrl_c_during(lambda: dev.empty(4 * KIB))
    assert dev.empty(4 * KIB).nbytes == pool.reserved_bytes


def test_the_limit_holds_to_the_byte_and_can_be_changed(dev, base):
    pool = use_pool(dev, base, limit=10 * KIB)
    held = [dev.empty(4 * KIB), dev.empty(6 * KIB)]
    with pytest.raises(rt.OutOfMemoryError, match="limit of 10240 bytes") as caught:
        dev.empty(1)
    assert (caught.value.requested, caught.value.free) == (dev.attributes.alignment, 0)
    assert pool.limit == pool.reserved_bytes == 10 * KIB
    pool.limit = None
    held.append(dev.empty(1))
    pool.limit = 0
    with pytest.raises(rt.OutOfMemoryError):
        dev.empty(MIB)


def test_trim_gives_back_only_whole_idle_blocks_and_does_not_wait(dev, s, upstream):
    pool = use_pool(dev, upstream, block_size=4 * KIB)
    assert pool.trim() == 0
    with Gate(s):
        _kept, busy, idle = dev.empty(1), s.empty(8 * KIB), dev.empty(16 * KIB)
        s.fill(busy, 1)
        del busy, idle
        assert pool.trim() == 16 * KIB
    s.synchronize()
    assert (pool.trim(), pool.reserved_bytes, upstream.bytes) == (8 * KIB, 4 * KIB, 4 * KIB)


def test_max_idle_bounds_what_is_kept(dev, s, base):
    pool = use_pool(dev, base, block_size=4 * KIB, max_idle=16 * KIB)
    buffers = [dev.empty(8 * KIB) for _ in range(8)]
    del buffers
    assert pool.reserved_bytes == 16 * KIB
    with Gate(s):
        for buffer in [s.empty(8 * KIB) for _ in range(8)]:
            s.fill(buffer, 1)
        del buffer
    s.synchronize()
    with dev.empty(MIB):
        assert pool.reserved_bytes == MIB + 16 * KIB


def test_the_memory_of_a_closed_stream_is_used_again(dev, base):
    pool = use_pool(dev, base, limit=4 * KIB)
    for value in range(20):
        stream = dev.stream()
        stream.fill(stream.empty(4 * KIB), value)
        stream.close()
    assert dev.empty(4 * KIB).nbytes == pool.reserved_bytes


@pytest.mark.parametrize("mode", ["global", "thread_local", "relaxed"])
def test_a_pools_first_use_may_be_in_a_capture(dev, s, base, mode):
    result = dev.empty(KIB)
    pool = use_pool(dev, base)
    with s.capture(mode) as graph, s.empty(KIB) as temporary:
        s.fill(temporary, 7)
        s.copy(result, temporary)
        assert pool.trim() == 0
    step = graph.instantiate()
    graph.close()
    other = dev.zeros(KIB)
    step.launch(s)
    assert (set(result.numpy()), set(other.numpy()), pool.used_bytes) == ({7}, {0}, 2 * KIB)
    step.close()
    assert pool.used_bytes == KIB


def test_a_thread_waits_for_the_block_that_another_is_fetching(dev, base):
    class Slow(Upstream):
        def allocate(self, *arguments, **tags):
            asked.set()
            assert answer.wait(PATIENCE)
            return super().allocate(*arguments, **tags)

    asked, answer = threading.Event(), threading.Event()
    use_pool(dev, Slow(base), limit=4 * KIB)
    first = Background(dev.empty, KIB)
    assert asked.wait(PATIENCE)
    threading.Timer(0.05, answer.set).start()
    assert_apart([dev.empty(KIB), first.result()])


def test_threads_share_a_small_pool(dev, base):
    def work(value):
        stream, sizes = dev.stream(), np.random.default_rng(value).integers(1, 4 * KIB, 60)
        seen = []
        for size in sizes:
            with stream.empty(size) as buffer:
                stream.fill(buffer, value)
                seen.append(results[value, len(seen)])
                stream.copy(seen[-1], buffer[-1:])
        return {int(result.numpy()[0]) for result in seen}

    rows = dev.zeros((4, 60, 1))
    results = {(value, step): rows[value][step] for value in range(4) for step in range(60)}
    pool = use_pool(dev, base, limit=20 * KIB)
    workers = [Background(work, value) for value in range(4)]
    assert [worker.result() for worker in workers] == [{0}, {1}, {2}, {3}]
    eventually(lambda: pool.used_bytes == 0)


def test_pinned_memory_is_pooled_with_a_cap(dev):
    pool = dev.pinned_allocator
    assert pool.limit == os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
    with pytest.raises(rt.OutOfMemoryError, match=r"pinned pool.*limit"):
        dev.pinned(pool.limit + 1)
    dev.pinned(3 * MIB).close()
    assert pool.reserved_bytes - pool.used_bytes >= 3 * MIB
    assert pool.trim() >= 3 * MIB


def test_pinned_memory_is_not_handed_out_under_a_queued_copy_or_an_array(dev, s, monkeypatch):
    gate, target = Gate(s), dev.empty(KIB)
    monkeypatch.setattr(dev, "pinned_allocator", rt.PoolAllocator(dev.pinned_allocator.upstream))
    with gate:
        array = dev.pinned(KIB).array
        with dev.pinned(KIB) as source:
            source.array[:], array[:] = 1, 2
            s.copy(target, source)
        dev.pinned(KIB).array[:] = 3
    assert (set(target.numpy()), set(array)) == ({1}, {2})


@needs_simulator
def test_reuse_behind_queued_work_adds_no_driver_call(cuda, monkeypatch):
    monkeypatch.setattr(cuda, "allocator", rt.TrackingAllocator(rt.PoolAllocator(cuda.allocator)))
    stream = cuda.stream()

    def step():
        with stream.empty(KIB) as buffer, stream.scratch(KIB) as workspace:
            stream.copy(buffer, workspace)

    step()
    cuda.synchronize()
    with simcuda.counting_calls() as calls:
        for _ in range(100):
            step()
    stream.synchronize()
    del calls["cuCtxGetCurrent"], calls["cuThreadExchangeStreamCaptureMode"]
    assert list(calls.values()) == [100]


def test_a_buffer_inherits_nothing_from_the_one_whose_memory_it_gets(dev, s, base):
    pool = use_pool(dev, base)
    hole, first = dev.empty(64 * KIB), s.empty(KIB, semantic="weights", movable=True)
    first.lock()
    start, _ = first.ptr, getattr(first, "__cuda_array_interface__", None)
    first.close()
    second = dev.empty(KIB - 1, movable=True)
    assert (address(second), second.nbytes, second.semantic) == (start, KIB - 1, None)
    with pytest.raises(rt.Error, match="not locked"):
        second.unlock()
    hole.close()
    pool.compact()
    assert address(second) < start
    second.close()
    assert not s.empty(KIB).movable
