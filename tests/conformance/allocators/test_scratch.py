"""Scratch, and the temporaries that graphs share."""

import itertools

import pytest

import rtcore as rt
from conformance.allocators.support import KIB, MIB, Upstream, assert_apart, use_pool
from conformance.support import Gate, on_thread


def test_a_repeating_step_stops_asking_for_memory(dev, s, upstream):
    def step():
        for outer, inner in ((100 * KIB, 400 * KIB), (200 * KIB, 300 * KIB), (600 * KIB, 1)):
            with s.scratch(outer) as first, s.scratch(inner, alignment=4 * KIB) as second:
                assert_apart([first, second])
                assert (second.ptr % (4 * KIB), second.semantic) == (0, "workspace")
                s.fill(first[:1], 1)

    dev.allocator = upstream
    for _ in range(3):
        step()
    calls = len(upstream.calls)
    with Gate(s):
        for _ in range(20):
            step()
    assert len(upstream.calls) == calls
    s.synchronize()
    assert upstream.bytes <= 2 * 600 * KIB


def test_release_may_come_in_any_order(dev, s, upstream):
    dev.allocator = upstream
    for order in itertools.permutations(range(3)):
        frames = [s.scratch(16 * KIB) for _ in range(3)]
        for value, frame in enumerate(frames):
            s.fill(frame, value)
        for index in order:
            frames[index].close()
            with s.scratch(16 * KIB) as newcomer:
                s.fill(newcomer, 9)
            assert all(frame.closed or set(frame.numpy()) == {value} for value, frame in enumerate(frames))
    assert len(upstream.calls) == 1


def test_each_thread_and_stream_has_its_own(dev, s, upstream):
    def start(stream):
        with stream.scratch(KIB) as frame:
            return frame.ptr

    dev.allocator = upstream
    other = dev.stream()
    mine = start(s)
    assert start(s) == mine
    assert len({mine, start(other), on_thread(start, s)}) == 3
    del other
    upstream.calls.clear()
    s.close()
    upstream.gets_everything_back()


def test_a_dropped_stream_gives_its_scratch_back(dev, upstream):
    dev.allocator = upstream
    stream = dev.stream()
    stream.fill(stream.scratch(KIB), 1)
    upstream.calls.clear()
    del stream
    upstream.gets_everything_back()


def test_a_view_or_another_streams_work_keeps_a_frame(dev, s, base):
    other = dev.stream()
    with Gate(other):
        with s.scratch(KIB) as viewed, s.scratch(KIB) as lent:
            _view, taken = viewed[:1], {viewed.ptr, lent.ptr}
            other.fill(lent, 1)
        assert not taken & {frame.ptr for frame in [s.scratch(KIB), s.scratch(KIB)]}


def test_a_frame_outlives_its_thread_and_its_stream(dev, base):
    stream = dev.stream()
    frame = on_thread(stream.scratch, KIB)
    stream.fill(frame, 5)
    stream.close()
    assert set(frame.numpy()) == {5}


def test_scratch_fits_in_a_small_pool(dev, s, base):
    use_pool(dev, base, limit=4 * KIB)
    assert s.scratch(KIB).nbytes == KIB
    assert s.scratch((0, 3), "float32").shape == (0, 3)


@pytest.mark.parametrize("mode", ["global", "thread_local", "relaxed"])
def test_a_graph_keeps_the_scratch_that_it_used(dev, s, upstream, mode):
    results = dev.zeros((10, KIB))
    dev.allocator = upstream
    with s.capture(mode) as graph:
        for row in range(10):
            with s.scratch(KIB) as workspace:
                s.fill(workspace, row)
                s.copy(results[row], workspace)
    assert upstream.bytes == KIB
    step = graph.instantiate()
    graph.close()
    with s.scratch(KIB) as later:
        s.fill(later, 99)
        step.launch(s)
        assert set(later.numpy()) == {99}
    assert results.numpy()[:, 0].tolist() == list(range(10))
    step.close()
    s.close()
    upstream.gets_everything_back()


def test_scratch_from_before_a_capture_stays_the_graphs(dev, s, base):
    with s.scratch(KIB) as workspace, s.capture() as graph:
        s.fill(workspace, 1)
    with s.scratch(KIB) as later:
        s.fill(later, 2)
        graph.instantiate().launch(s)
        s.synchronize()
        assert set(later.numpy()) == {2}


@pytest.mark.parametrize("maker", ["origin", "branch"])
def test_a_temporary_is_not_reused_beside_a_branch_that_uses_it(dev, s, base, maker):
    branch, results = dev.stream(), dev.zeros((2, KIB))
    with s.capture(temporaries=rt.Temporaries()) as graph:
        branch.wait(s)
        with (s if maker == "origin" else branch).empty(KIB) as first:
            start = first.ptr
            branch.fill(first, 1)
            branch.copy(results[0], first)
        with s.empty(KIB) as second:
            assert second.ptr != start
            s.fill(second, 2)
            s.copy(results[1], second)
        s.wait(branch)
    graph.instantiate().launch(s)
    assert [set(row) for row in results.numpy()] == [{1}, {2}]


def test_each_branch_reuses_its_own_temporaries(dev, s, base):
    branch, shared = dev.stream(), rt.Temporaries()
    with s.capture(temporaries=shared):
        branch.wait(s)
        for stream in (s, branch) * 10:
            stream.fill(stream.scratch(KIB), 1)
        s.wait(branch)
    assert shared.reserved_bytes == 2 * KIB


def test_a_branch_that_other_libraries_know_may_use_any_temporary(dev, s, base):
    branch = dev.stream()
    assert branch.handle
    with s.capture(temporaries=rt.Temporaries()):
        branch.wait(s)
        assert s.empty(KIB).ptr != s.empty(KIB).ptr
        s.wait(branch)


def test_ten_batch_sizes_share_the_memory_of_the_largest(dev, s, base):
    def capture(rows):
        with s.capture(temporaries=shared) as graph:
            wide, narrow = s.empty((rows, 4 * KIB)), s.scratch((rows, KIB))
            s.fill(wide, rows)
            s.copy(narrow, wide.view(shape=narrow.shape))
            s.copy(results[rows], narrow[rows - 1])
        return graph.instantiate()

    results, shared = dev.zeros((11, KIB)), rt.Temporaries()
    dev.allocator = upstream = Upstream(base)
    steps = [capture(rows) for rows in range(10, 0, -1)]
    assert upstream.bytes == shared.reserved_bytes == 50 * KIB
    shared.close()
    for step in steps:
        step.launch(s)
    assert results.numpy()[:, -1].tolist() == list(range(11))
    del steps, step
    upstream.gets_everything_back()


def test_a_temporary_that_is_kept_carries_data_to_a_later_graph(dev, s, base):
    result = dev.zeros(KIB)
    with rt.Temporaries() as shared:
        with s.capture(temporaries=shared) as producer:
            carried = s.empty(KIB)
            s.fill(carried, 3)
        with s.capture(temporaries=shared) as consumer:
            s.fill(s.empty(KIB), 9)
            s.copy(result, carried)
    gate = Gate(s)
    producer.instantiate().launch(s)
    assert gate.holds_up(carried.synchronize)
    carried.close()
    consumer.instantiate().launch(s)
    assert set(result.numpy()) == {3}


def test_temporaries_serve_one_capture_at_a_time_and_survive_a_failed_one(dev, s, base):
    shared, other = rt.Temporaries(), dev.stream()
    with pytest.raises(KeyError), s.capture(temporaries=shared):
        s.fill(s.empty(MIB), 1)
        with pytest.raises(rt.CaptureError, match="one graph at a time"):
            other.begin_capture(temporaries=shared)
        raise KeyError
    with other.capture(temporaries=shared):
        other.fill(other.empty(MIB), 1)
    assert shared.reserved_bytes == MIB
    with pytest.raises(TypeError, match="Temporaries"):
        s.begin_capture(temporaries=base)
    shared.close()
    with pytest.raises(rt.ClosedError):
        s.begin_capture(temporaries=shared)
    assert not s.capturing


def test_temporaries_belong_to_one_device(cuda, cpu):
    shared = rt.Temporaries()
    with cuda.stream().capture(temporaries=shared):
        pass
    with pytest.raises(ValueError, match="cannot serve"):
        cpu.stream().begin_capture(temporaries=shared)
