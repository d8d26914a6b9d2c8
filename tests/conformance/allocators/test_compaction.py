"""Locks, and compact(): what moves, what stays, and what other code may do meanwhile."""

import random
import signal
import threading

import numpy as np
import pytest

import rtcore as rt
from conformance.allocators.support import KIB, Upstream, address, assert_whole, pattern, scattered, use_pool
from conformance.support import Background, Gate, press_ctrl_c_during

BLOCK = 64 * KIB


def test_a_movable_buffer_has_an_address_only_while_locked(dev, base):
    buffer = dev.empty(8, movable=True)
    view = buffer[4:]
    for each in (buffer, view):
        with pytest.raises(rt.Error, match="locked"):
            _ = each.ptr
    buffer.lock()
    with view.locked():
        assert view.ptr == buffer.ptr + 4
    assert view.ptr
    view.unlock()
    with pytest.raises(rt.Error, match="not locked"):
        buffer.unlock()
    with pytest.raises(rt.Error, match="locked"):
        _ = buffer.ptr


def test_blocks_are_given_back_and_contents_and_views_stay_right(dev, upstream):
    pool = use_pool(dev, upstream, block_size=BLOCK)
    assert pool.compact() == 0
    buffers = scattered(dev, [8 * KIB, -24 * KIB] * 8)
    views = {seed: buffer[100:200].view("int32") for seed, buffer in buffers.items()}
    assert (pool.trim(), pool.compact(), pool.compact()) == (0, 3 * BLOCK, 0)
    assert pool.used_bytes == pool.reserved_bytes == upstream.bytes == BLOCK
    assert_whole(buffers)
    assert all(
        view.numpy().tobytes() == pattern(8 * KIB, seed)[100:200].tobytes() for seed, view in views.items()
    )


@pytest.mark.parametrize("bound", ["limit", "upstream"])
def test_it_works_in_a_full_pool_where_each_new_place_overlaps_the_old(dev, base, bound):
    upstream = Upstream(base, capacity=BLOCK if bound == "upstream" else None)
    pool = use_pool(dev, upstream, block_size=BLOCK, limit=BLOCK if bound == "limit" else None)
    buffers = scattered(dev, [-KIB, 15 * KIB] * 4)
    with pytest.raises(rt.OutOfMemoryError, match=r"compact\(\)"):
        dev.empty(4 * KIB)
    pool.compact()
    buffers[99] = dev.upload(pattern(4 * KIB, 99))
    assert_whole(buffers)
    (start,) = upstream.live
    assert all(start <= address(buffer) < start + BLOCK for buffer in buffers.values())


def test_a_large_block_is_not_kept_for_a_small_buffer(dev, upstream):
    pool = use_pool(dev, upstream, block_size=4 * KIB)
    dev.empty(BLOCK).close()
    buffers = scattered(dev, [KIB])
    assert pool.compact() == BLOCK - KIB
    assert_whole(buffers)


@pytest.mark.parametrize("seed", range(4))
def test_little_is_left_spare_and_alignments_are_kept(dev, upstream, seed):
    pool, draw = use_pool(dev, upstream, block_size=BLOCK), random.Random(seed)
    alignments = [draw.choice([64, 64, 64, 1024]) for _ in range(100)]
    buffers = {
        index: dev.upload(
            pattern(draw.randrange(1, 1 << draw.randrange(12, 18)), index), movable=True, alignment=a
        )
        for index, a in enumerate(alignments)
    }
    buffers = dict(draw.sample(sorted(buffers.items()), 50))
    before = pool.reserved_bytes
    assert pool.compact() == before - pool.reserved_bytes
    assert pool.reserved_bytes <= 1.1 * sum(buffer.nbytes for buffer in buffers.values()) + BLOCK
    assert all(address(buffer) % alignments[index] == 0 for index, buffer in buffers.items())
    assert_whole(buffers)


@pytest.mark.parametrize("holder", ["lock", "dlpack", "array", "open capture", "graph", "executable"])
def test_held_buffers_stay_until_they_are_let_go(dev, s, base, holder):
    if holder == "array" and dev.kind != "cpu":
        holder = "dlpack"
    pool = use_pool(dev, base, block_size=BLOCK)
    buffers = scattered(dev, [-8 * KIB, 4 * KIB])
    view, start = buffers[1][8:], address(buffers[1])
    if holder == "lock":
        view.lock()
    elif holder in ("dlpack", "array"):
        held = view.__dlpack__() if holder == "dlpack" else view.array
    else:
        with s.capture() as held:
            s.fill(view, 0)
            if holder == "open capture":
                pool.compact()
        if holder == "executable":
            held = held.instantiate()
    pool.compact()
    assert address(buffers[1]) == start
    held = view.unlock() if holder == "lock" else None
    pool.compact()
    assert address(buffers[1]) == start - 8 * KIB
    assert_whole(buffers)


def test_ordinary_buffers_never_move_and_others_gather_round_them(dev, base):
    pool = use_pool(dev, base, block_size=BLOCK)
    hole, fixed, filler = dev.empty(16 * KIB), dev.upload(pattern(16 * KIB, 9)), dev.empty(32 * KIB)
    buffers, start = scattered(dev, [16 * KIB, 30 * KIB]), fixed.ptr
    del hole, filler
    assert (pool.compact(), fixed.ptr) == (BLOCK, start)
    assert_whole(buffers | {9: fixed})


def test_the_cuda_array_interface_fixes_a_buffer_for_good(cuda, monkeypatch):
    monkeypatch.setattr(cuda, "allocator", rt.PoolAllocator(cuda.allocator))
    buffer = scattered(cuda, [-KIB, KIB])[1]
    start = buffer.__cuda_array_interface__["data"][0]
    cuda.allocator.compact()
    assert address(buffer) == start


def test_queued_work_on_every_stream_comes_first(dev, s, base):
    other, seen = dev.stream(), dev.empty(KIB)
    pool = use_pool(dev, base)
    buffer = scattered(dev, [-2 * KIB, 2 * KIB])[1]
    start, gate = address(buffer), Gate(other)
    other.fill(buffer[:KIB], 7)
    s.copy(seen, buffer[KIB:])
    assert gate.holds_up(pool.compact)
    assert address(buffer) != start
    assert set(buffer[:KIB].numpy()) == {7}
    assert np.array_equal(seen.numpy(), pattern(2 * KIB, 1)[KIB:])


def test_another_librarys_work_from_a_locked_spell_comes_first(dev, s, base):
    pool = use_pool(dev, base)
    buffer = scattered(dev, [-KIB, KIB])[1]
    gate = Gate(s)
    with buffer.locked():
        # rtcore knows of this work only that it is on a stream whose handle was given out.
        dev.wrap_stream(s.handle).fill(dev.wrap(buffer.ptr, KIB, "uint8"), 7)
    assert gate.holds_up(pool.compact)
    assert set(buffer.numpy()) == {7}


def test_work_that_has_nothing_to_do_with_the_pool_is_not_waited_for(dev, s, base):
    with Gate(s):
        s.fill(dev.empty(KIB), 1)
        pool = use_pool(dev, base)
        hole, buffer = dev.empty(KIB), dev.empty(KIB, movable=True)
        start = hole.ptr
        hole.close()
        pool.compact()
        assert address(buffer) == start


def test_ctrl_c_while_it_waits_leaves_everything_usable(dev, s, base):
    pool = use_pool(dev, base, block_size=BLOCK)
    buffers = scattered(dev, [-24 * KIB, 8 * KIB] * 4)
    with Gate(s):
        s.fill(buffers[3][:0], 0)
        press_ctrl_c_during(pool.compact)
    assert_whole(buffers)
    pool.compact()
    assert pool.reserved_bytes == BLOCK
    assert_whole(buffers)


@pytest.mark.parametrize("action", ["interrupt", "lock", "write", "close", "allocate", "compact"])
def test_a_signal_handler_may_strike_anywhere(dev, s, base, action):
    def handler(*_):
        nonlocal armed
        if not armed:
            return
        armed = False
        seed = draw.choice(list(buffers))
        if action == "interrupt":
            raise KeyboardInterrupt
        if action == "lock":
            address(buffers[seed])
        elif action == "write":
            buffers[seed + 100] = buffer = buffers.pop(seed)
            s.copy(buffer, pattern(buffer.nbytes, seed + 100))
        elif action == "close":
            del buffers[seed]
        elif action == "allocate":
            buffers[100] = dev.empty(KIB, movable=True)
            s.copy(buffers[100], pattern(KIB, 100))
        else:
            refusals.append(pool.compact())

    draw, armed, refusals = random.Random(0), False, []
    previous = signal.signal(signal.SIGALRM, handler)
    timer = signal.getitimer(signal.ITIMER_REAL)
    try:
        for round_ in range(1, 13):
            pool = use_pool(dev, base, block_size=BLOCK)
            buffers = scattered(dev, [-KIB, 15 * KIB, -16 * KIB, 8 * KIB, -24 * KIB] * 2)
            try:
                armed = True
                signal.setitimer(signal.ITIMER_REAL, round_ * round_ * 1e-5)
                pool.compact()
                armed = False
            except KeyboardInterrupt:
                assert action == "interrupt"
            except rt.Error as error:
                assert action == "compact"
                assert "in the middle of" in str(error)
            assert_whole(buffers)
            pool.compact()
            assert_whole(buffers)
            assert pool.used_bytes == sum(buffer.nbytes for buffer in buffers.values())
            assert pool.reserved_bytes <= 2 * BLOCK
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
        signal.setitimer(signal.ITIMER_REAL, *timer)


def test_other_threads_go_on_using_the_pool(dev, base):
    def user(seed):
        stream, draw, held = dev.stream(), random.Random(seed), {}
        for step in range(120):
            slot = draw.randrange(6)
            if slot in held and draw.random() < 0.5:
                buffer, value = held.pop(slot)
                with buffer.locked() if draw.random() < 0.3 else buffer:
                    assert set(buffer.numpy()) == {value}
                continue
            buffer = (
                held[slot][0] if slot in held else stream.empty(draw.randrange(1, 12 * KIB), movable=True)
            )
            stream.fill(buffer, step)
            held[slot] = buffer, step
        assert all(set(buffer.numpy()) == {value} for buffer, value in held.values())

    def compactor():
        while not done.wait(0.001):
            pool.compact()

    pool, done = use_pool(dev, base, block_size=32 * KIB), threading.Event()
    compactors = [Background(compactor) for _ in range(2)]
    try:
        for worker in [Background(user, seed) for seed in range(3)]:
            worker.result()
    finally:
        done.set()
        for worker in compactors:
            worker.result()
    pool.compact()
    assert (pool.used_bytes, pool.reserved_bytes) == (0, 0)


def test_at_the_limit_holes_that_no_buffer_fits_are_joined_too(dev, base):
    upstream = Upstream(base, capacity=8 * BLOCK)
    pool = use_pool(dev, upstream, block_size=BLOCK, limit=8 * BLOCK)
    buffers = scattered(dev, [24 * KIB] * 16)
    with pytest.raises(rt.OutOfMemoryError):
        dev.empty(24 * KIB)
    assert pool.compact() > 0
    assert upstream.bytes == pool.reserved_bytes <= 1.1 * pool.used_bytes + BLOCK
    buffers[99] = dev.upload(pattern(24 * KIB, 99))
    assert_whole(buffers)
