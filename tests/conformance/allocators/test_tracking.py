"""The tracker's accounts, its report and what it adds to an OutOfMemoryError."""

import asyncio
import pickle

import pytest

import rtcore as rt
from conformance.allocators.support import KIB, MIB, Upstream
from conformance.support import on_thread


@pytest.fixture
def tracker(dev, base):
    dev.allocator = rt.TrackingAllocator(base)
    return dev.allocator


def test_accounts_are_kept_by_key_subkey_and_semantic(dev, s, tracker):
    with tracker.scope("model", "layer0"):
        weights = dev.empty(100, semantic="weights")
        held = [s.empty(20, semantic="activations"), dev.empty(3, subkey="layer1"), dev.empty(4, key=7)]
    held.append(dev.empty(5000))
    view = weights[:1]
    weights.close()
    assert tracker.usage() == (5127, 5127, 5, 5)
    assert (tracker.keys(), tracker.subkeys("model"), tracker.subkeys(7)) == (
        ["model", 7],
        ["layer0", "layer1"],
        [],
    )
    assert tracker.usage(semantic="weights").current_bytes == 100
    assert view.semantic == "weights"
    view.close()
    usage = tracker.usage("model")
    assert (usage.current_bytes, usage.peak_bytes, usage.allocations, usage.total_allocations) == (
        23,
        123,
        2,
        3,
    )
    assert tracker.usage("model", "layer0") == (20, 120, 1, 2)
    assert tracker.usage("model", "layer0", semantic="activations") == (20, 20, 1, 1)
    assert tracker.usage("nobody") == (0, 0, 0, 0)
    assert tracker.usage(7) == (4, 4, 1, 1)


def test_a_peak_is_of_the_sum_and_can_be_reset(dev, tracker):
    for subkey in range(3):
        dev.empty(10, key="turns", subkey=subkey).close()
    tracker.set_key("lasting")
    lasting = dev.empty(4)
    dev.empty(2).close()
    assert (tracker.usage("turns").peak_bytes, tracker.usage().peak_bytes) == (10, 10)
    tracker.reset_peaks()
    assert (tracker.keys(), tracker.usage().peak_bytes) == (["lasting"], 4)
    lasting.close()
    tracker.reset_peaks()
    with dev.empty(1):
        assert tracker.usage("lasting")[:3] == tracker.usage()[:3] == (1, 1, 1)


def test_scopes_nest_and_end_on_an_exception(dev, tracker):
    with tracker.scope("outer"):
        with pytest.raises(KeyError), tracker.scope("inner"):
            held = [dev.empty(1)]
            raise KeyError
        held.append(dev.empty(2))
    held.append(dev.empty(4))
    assert [tracker.usage(key).current_bytes for key in ("inner", "outer", None)] == [1, 2, 7]


def test_the_key_is_per_thread_and_per_task(dev, tracker):
    async def task(key, nbytes):
        tracker.set_key(key)
        await asyncio.sleep(0)
        return dev.empty(nbytes)

    async def both():
        return await asyncio.gather(task("a", 1), task("b", 2))

    def thread():
        tracker.set_key("thread")
        return dev.empty(4)

    tracker.set_key("main")
    held = [asyncio.run(both()), on_thread(thread), dev.empty(8)]
    assert [tracker.usage(key).current_bytes for key in ("a", "b", "thread", "main")] == [1, 2, 4, 8]
    on_thread(held.clear)
    assert tracker.usage().allocations == 0


def test_a_tracker_under_a_pool_sees_blocks_and_one_over_it_sees_buffers(dev, tracker):
    pool = rt.PoolAllocator(tracker, block_size=MIB)
    middle = rt.TrackingAllocator(pool)
    top = dev.allocator = rt.TrackingAllocator(middle)
    with top.scope("key"), dev.empty(10):
        assert [each.usage("key").current_bytes for each in (top, middle)] == [10, 10]
    assert [each.usage().current_bytes for each in (top, middle, tracker)] == [0, 0, MIB]
    pool.trim()
    assert tracker.usage() == (0, MIB, 0, 1)


def test_a_graph_holds_its_temporaries_on_the_account(dev, s, tracker):
    with tracker.scope("step"), s.capture() as graph:
        s.fill(s.empty(KIB), 0)
        s.fill(s.scratch(2 * KIB), 0)
    assert tracker.usage("step").current_bytes == 3 * KIB
    assert tracker.usage("step", semantic="workspace").current_bytes == 2 * KIB
    graph.close()
    assert tracker.usage().current_bytes == 0


def test_the_report_is_a_table_with_the_largest_first(dev, tracker):
    _held = [dev.empty(10), dev.empty(2 * MIB, key="model", semantic="weights"), dev.empty(KIB, key="a\nb")]
    dev.empty(3 * KIB, key="request", subkey=12)
    assert tracker.report().splitlines() == [
        "key      subkey  semantic  current     peak  live  made",
        "model    -       weights   2.0 MiB  2.0 MiB     1     1",
        "'a\\nb'   -       -         1.0 KiB  1.0 KiB     1     1",
        "-        -       -            10 B     10 B     1     1",
        "request  12      -             0 B  3.0 KiB     0     1",
        "total                      2.0 MiB  2.0 MiB     3     4",
    ]


@pytest.mark.parametrize("bound", ["pool", "user", "device"])
def test_out_of_memory_lists_the_largest_holders_once(dev, base, bound):
    under = {"pool": rt.PoolAllocator(base, limit=MIB), "user": Upstream(base, MIB), "device": base}[bound]
    tracker = dev.allocator = rt.TrackingAllocator(rt.TrackingAllocator(under))
    held = [dev.empty(KIB, key="cache", subkey=request) for request in range(100)]
    held += [dev.empty((2 + index) * KIB, key=f"model{index}", semantic="weights") for index in range(8)]
    before = tracker.usage()
    with pytest.raises(rt.OutOfMemoryError) as caught:
        dev.empty(1 << 50)
    text = str(pickle.loads(pickle.dumps(caught.value)))
    assert (
        text.count("Largest holders: cache 100.0 KiB (0 1.0 KiB, 1 1.0 KiB, 2 1.0 KiB), model7 9.0 KiB") == 1
    )
    assert "model0" not in text
    assert tracker.usage() == before


def test_bad_keys_are_refused(tracker):
    with pytest.raises(TypeError, match="key must be"):
        tracker.set_key(["a"])
    for call in (tracker.set_key, tracker.usage):
        with pytest.raises(ValueError, match="needs a key"):
            call(None, "subkey")
