"""Setting a device's allocator, users' own allocators, stacks of them, and bad input."""

import contextlib
import copy
import gc
import itertools
import weakref

import pytest

import rtcore as rt
from conformance.allocators.support import KIB, MIB, Upstream, assert_apart, use_pool
from conformance.support import Gate, eventually, let_releases_happen, run_python

LAYERS = {"pool": rt.PoolAllocator, "tracker": rt.TrackingAllocator, "user": Upstream}


def test_a_users_allocator_gets_the_size_alignment_stream_and_tags(dev, s, upstream):
    dev.allocator = upstream
    assert dev.allocator is upstream
    plain = dev.empty((3, 5), "float32")
    ordered = s.empty(7, alignment=4096, semantic="weights", key="model", subkey=3)
    assert upstream.calls == [
        (60, dev.attributes.alignment, None, {"semantic": None, "key": None, "subkey": None}),
        (7, 4096, s, {"semantic": "weights", "key": "model", "subkey": 3}),
    ]
    assert upstream.live == {plain.ptr: 60, ordered.ptr: 7}
    assert dev.empty(0).nbytes == 0
    assert len(upstream.calls) == 2


def test_a_buffer_returns_to_the_allocator_that_made_it(dev, base):
    first, second = Upstream(base), Upstream(base)
    dev.allocator = first
    old = dev.empty(10)
    dev.allocator = second
    new = dev.empty(20)
    old.close()
    assert (first.live, second.live) == ({}, {new.ptr: 20})


def test_free_is_called_only_once_work_views_and_graphs_are_done(dev, s, upstream):
    dev.allocator = upstream
    queued, viewed, recorded = dev.empty(1), dev.empty(2), dev.empty(4)
    view = viewed[1:]
    with s.capture() as graph:
        s.fill(recorded, 1)
    with Gate(s):
        s.fill(queued, 1)
        del queued, viewed, recorded
        let_releases_happen()
        assert upstream.bytes == 7
    eventually(lambda: upstream.bytes == 6)
    view.close()
    graph.close()
    upstream.gets_everything_back()


def test_free_waits_for_the_end_of_a_capture(dev, s, upstream):
    dev.allocator = upstream
    buffer = dev.empty(8)
    with s.capture("global"):
        buffer.close()
        let_releases_happen()
        assert upstream.bytes == 8
    upstream.gets_everything_back()


def test_a_full_allocator_is_asked_again_once_its_pending_frees_are_back(dev, s, base):
    dev.allocator = Upstream(base, capacity=KIB)
    gate = Gate(s)
    s.fill(dev.empty(KIB), 1)
    assert gate.holds_up(lambda: dev.empty(KIB))


def test_an_allocators_exception_names_it_and_leaks_nothing(dev, upstream):
    dev.allocator = upstream
    upstream.fail = {1: LookupError}
    with pytest.raises(LookupError, match="injected") as caught:
        dev.empty(100)
    assert caught.value.__notes__ == [f"Raised by Upstream.allocate, for 100 bytes on {dev}."]
    assert dev.empty(100).nbytes == 100
    assert not upstream.live


def test_a_misaligned_pointer_is_refused_and_given_back(dev, base):
    class Askew(Upstream):
        def allocate(self, nbytes, alignment, stream, **tags):
            return super().allocate(nbytes + 8, alignment, stream) + 8

        def free(self, ptr, nbytes, stream):
            super().free(ptr - 8, nbytes + 8, stream)

    askew = Askew(base)
    for dev.allocator in (askew, rt.PoolAllocator(askew)):
        with pytest.raises(rt.Error, match=r"Askew.allocate returned 0x\w+, which is not aligned"):
            dev.empty(100)
        assert not askew.live


@pytest.mark.parametrize(
    ("answer", "kind"),
    [(None, TypeError), (256.0, TypeError), (True, TypeError), (0, rt.OutOfMemoryError)]
    + [(address, rt.Error) for address in (-256, 2**64, 2**64 - 256)],
)
def test_an_answer_that_is_no_address_is_refused(dev, base, answer, kind):
    class Odd(Upstream):
        def allocate(self, nbytes, alignment, stream, **tags):
            return answer

    dev.allocator = Odd(base)
    with pytest.raises(kind, match=r"Odd\.allocate"):
        dev.empty(KIB)


def test_too_little_memory_from_upstream_is_refused(dev, base):
    class Stingy(Upstream):
        def allocate(self, nbytes, alignment, stream, **tags):
            return super().allocate(1, alignment, stream)

        def free(self, ptr, nbytes, stream):
            super().free(ptr, 1, stream)

    dev.allocator = stingy = Stingy(base)
    with pytest.raises(rt.Error, match="has 1 bytes, not the 100"):
        dev.empty(100)
    assert not stingy.live


def test_a_free_that_raises_is_a_warning(dev, base):
    class Clumsy(Upstream):
        def free(self, ptr, nbytes, stream):
            super().free(ptr, nbytes, stream)
            raise OSError("oops")

    dev.allocator = Clumsy(base)
    with pytest.warns(RuntimeWarning, match=r"Clumsy\.free raised OSError"):
        dev.empty(1).close()


def test_an_allocator_needs_both_methods(dev, base):
    class Half(rt.Allocator):
        def allocate(self, nbytes, alignment, stream, **tags):
            raise AssertionError("nothing could free this")

    for dev.allocator in (rt.Allocator(), Half()):
        with pytest.raises(NotImplementedError, match=r"free\(\)"):
            dev.empty(1)


def test_an_allocator_that_asks_its_own_device_is_told_so(dev, base):
    class Circular(Upstream):
        def allocate(self, nbytes, alignment, stream, **tags):
            return dev.empty(nbytes).ptr

    circular = Circular(base)
    for dev.allocator in (circular, rt.PoolAllocator(circular)):
        with pytest.raises(rt.Error, match="calls itself"):
            dev.empty(1)


@pytest.mark.parametrize("how", ["empty", "scratch", "captured scratch"])
def test_an_allocator_may_be_replaced_while_it_runs(dev, s, base, how):
    class Leaving(Upstream):
        def allocate(self, *arguments, **tags):
            dev.allocator = base
            return super().allocate(*arguments, **tags)

    dev.allocator = rt.TrackingAllocator(rt.PoolAllocator(Leaving(base)))
    with s.capture() if how == "captured scratch" else contextlib.nullcontext():
        s.fill((s.empty if how == "empty" else s.scratch)(100), 1)
    assert dev.allocator is base


@pytest.mark.parametrize("order", list(itertools.product(LAYERS, repeat=3)), ids="-".join)
def test_allocators_stack_in_any_order_and_die_before_their_buffers(dev, s, upstream, order):
    top = upstream
    for layer in order:
        top = LAYERS[layer](top, **({"block_size": 64 * KIB} if layer == "pool" else {}))
    dev.allocator, top = top, None
    buffers = [dev.empty(100), s.empty(100 * KIB, alignment=8 * KIB), s.scratch(100), s.empty(1)]
    dev.allocator = upstream.upstream
    assert_apart(buffers)
    assert buffers[1].ptr % (8 * KIB) == 0
    for value, buffer in enumerate(buffers):
        s.fill(buffer, value)
    assert [set(buffer.numpy()) for buffer in buffers] == [{0}, {1}, {2}, {3}]
    del buffers, buffer
    s.close()
    upstream.gets_everything_back()


def test_a_pool_in_a_cycle_with_its_buffer_is_collected_after_the_work(dev, s, upstream):
    class Owning(rt.PoolAllocator):
        pass

    pool = dev.allocator = Owning(upstream)
    pool.itself, pool.buffer, gone = pool, s.empty(100), weakref.ref(pool)
    dev.allocator = upstream.upstream
    with Gate(s):
        s.fill(pool.buffer, 1)
        del pool
        gc.collect()
        assert gone() is None
        assert upstream.live
    upstream.gets_everything_back()


def test_a_subclass_can_override_a_built_in_allocator(dev, s, base):
    class Logged(rt.PoolAllocator):
        def allocate(self, nbytes, alignment, stream, **tags):
            sizes.append(nbytes)
            return super().allocate(nbytes, alignment, stream, **tags)

    sizes = []
    pool = dev.allocator = Logged(base)
    with s.empty(KIB):
        assert (sizes, pool.used_bytes) == ([KIB], KIB)
    s.synchronize()
    assert pool.used_bytes == 0


@pytest.mark.parametrize("kind", [rt.PoolAllocator, rt.TrackingAllocator])
def test_an_allocator_that_is_not_set_up_is_refused(dev, base, kind):
    blank = kind.__new__(kind)
    assert kind.__name__ in repr(blank)
    for other in (rt.PoolAllocator, rt.TrackingAllocator):
        with pytest.raises(TypeError, match="__init__ has not run"):
            other(blank)
    with pytest.raises(TypeError, match="__init__ has not run"):
        blank.__init__(blank)
    dev.allocator = blank
    with pytest.raises(TypeError, match="must call"):
        dev.empty(1)
    blank.__init__(base)
    assert dev.empty(1).nbytes == 1
    with pytest.raises(TypeError, match="set up already"):
        blank.__init__(base)
    with pytest.raises(TypeError):
        copy.copy(blank)


def test_a_stack_of_allocators_has_a_greatest_height(dev, base):
    for _ in range(32):
        dev.allocator = rt.TrackingAllocator(dev.allocator)
    assert dev.empty(1).nbytes == 1
    with pytest.raises(ValueError, match="at most 32"):
        rt.PoolAllocator(dev.allocator)


def test_only_a_fitting_allocator_can_be_set(dev, base):
    for wrong in (None, rt.PoolAllocator, object()):
        with pytest.raises(TypeError, match="Allocator"):
            dev.allocator = wrong
        with pytest.raises(TypeError, match="upstream must be an allocator"):
            rt.PoolAllocator(wrong)
    with pytest.raises(ValueError, match="pinned"):
        dev.allocator = dev.pinned_allocator
    with pytest.raises(ValueError, match="pinned"):
        dev.pinned_allocator = base
    assert dev.allocator is base


def test_one_devices_memory_never_passes_for_anothers(cuda, cpu, monkeypatch):
    base = cpu.allocator
    with pytest.raises(ValueError, match="cannot serve"):
        cpu.allocator = rt.TrackingAllocator(rt.PoolAllocator(cuda.allocator))
    monkeypatch.setattr(cpu, "allocator", Upstream(cuda.allocator))
    with pytest.raises(rt.Error, match="is memory of cuda:0, not of cpu:0"):
        cpu.empty(1)
    assert not cpu.allocator.live
    cpu.allocator = Upstream(cuda.pinned_allocator)
    assert cpu.zeros(2).array.tolist() == [0, 0]
    pool = use_pool(cpu, Upstream(base))
    cpu.empty(1)
    with pytest.raises(ValueError, match="cannot serve"):
        pool.allocate(1, None, cuda.default_stream)


def test_raw_allocations_are_checked(dev, s, base):
    pool = rt.PoolAllocator(base)
    pointer = pool.allocate(KIB, 4096, s)
    assert (pointer % 4096, pool.used_bytes) == (0, KIB)
    with pytest.raises(ValueError, match="has 1024 bytes, not 8"):
        pool.free(pointer, 8, s)
    with pytest.raises(TypeError, match="stream"):
        pool.free(pointer, KIB, 0)
    pool.free(pointer, KIB, s)
    with pytest.raises(ValueError, match="free already"):
        pool.free(pointer, KIB, s)
    with s.capture(), pytest.raises(rt.CaptureError):
        pool.allocate(KIB, None, s)
    pool.free(pool.allocate(0), 0)
    assert pool.used_bytes == 0


@pytest.mark.parametrize("layer", ["none", *LAYERS])
def test_bad_sizes_alignments_and_tags_get_clear_errors(dev, s, base, layer):
    dev.allocator = base if layer == "none" else LAYERS[layer](base)
    for make in (dev.empty, dev.pinned, s.empty, s.scratch, dev.allocator.allocate):
        if isinstance(getattr(make, "__self__", None), Upstream):
            continue
        with pytest.raises(ValueError, match="-1"):
            make(-1)
        with pytest.raises(OverflowError, match=r"2\*\*63"):
            make(2**63)
        with pytest.raises(TypeError, match="integer"):
            make(1.5)
        for huge in (1 << 50, 2**62 + 1, 2**63 - 4096):
            with pytest.raises(rt.OutOfMemoryError):
                make(huge)
        with pytest.raises((rt.OutOfMemoryError, OverflowError)):
            make(2**63 - 1, alignment=MIB)
        for alignment in (0, -64, 3, 96, 2**31, 2**64):
            with pytest.raises(ValueError, match="power of two"):
                make(1, alignment=alignment)
    with pytest.raises(OverflowError):
        dev.empty((2**32, 2**32))
    for tags in ({"semantic": 1}, {"key": 1.5}, {"subkey": []}):
        with pytest.raises(TypeError, match=next(iter(tags))):
            dev.empty(1, **tags)
    assert dev.empty(1).nbytes == 1


@pytest.mark.parametrize("option", ["limit", "block_size", "max_idle"])
def test_a_pools_options_are_checked(base, option):
    for value, kind in ((-1, ValueError), (2**64, OverflowError), ("1G", TypeError), (1e9, TypeError)):
        with pytest.raises(kind, match=option):
            rt.PoolAllocator(base, **{option: value})


def test_exit_is_silent_with_memory_in_every_kind_of_allocator(dev):
    source = """
        import sys, rtcore as rt
        from conformance.allocators.support import Upstream

        dev = rt.device(sys.argv[1])
        pool = rt.PoolAllocator(Upstream(dev.allocator))
        dev.allocator = tracker = rt.TrackingAllocator(pool)
        s, shared, raw = dev.stream(), rt.Temporaries(), pool.allocate(8, None, dev.default_stream)
        with s.capture(temporaries=shared) as graph:
            s.fill(s.scratch(8), 1)
        held = [s.empty(8), s.scratch(8), dev.pinned(8), dev.empty(8, movable=True), graph.instantiate()]
        held.append(held)
        s.fill(s.empty(8), 1)
    """
    assert run_python(source, dev).stdout == ""
