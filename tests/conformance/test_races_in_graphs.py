"""rt.check_races on captures and replays, on random programs, and on correct ones."""

import weakref

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rtcore as rt
from conformance.support import TESTS, kernels, run_python
from rtcore._native import _base


def races(match=None):
    return pytest.raises(rt.RaceError, match=match)


def skip_if_always_on():
    if _base.is_observed():
        pytest.skip("RTCORE_CHECK_RACES leaves nothing unchecked")


def capture(stream, work, **options):
    with stream.capture(**options) as graph:
        work(stream)
    return graph


def filling(stream, buffer):
    return capture(stream, lambda s: s.fill(buffer, 1))


@pytest.fixture
def parts(dev):
    """Two streams and a buffer."""
    kernels(dev)
    yield dev.stream(), dev.stream(), dev.zeros(8, "int32")
    dev.synchronize()


@rt.check_races()
def test_branches_of_one_capture_race_unless_joined(parts):
    origin, side, x = parts
    with origin.capture() as graph:
        origin.fill(x, 1)
        side.wait(origin)
        side.fill(x[:4], 2)
        origin.fill(x[4:], 3)
        with races(r"(?s)branches of a capture.*origin\.wait\(side\)"):
            origin.fill(x, 4)
        origin.wait(side.record())
        origin.fill(x[:1], 5)
    graph.instantiate().launch(origin)
    assert x.numpy().tolist() == [5, 2, 2, 2, 3, 3, 3, 3]


@rt.check_races()
def test_capturing_is_no_access_and_orders_nothing(dev, parts):
    a, b, x = parts
    b.fill(x, 1)
    with a.capture():
        b.wait(a)
        a.wait(b)
        a.fill(x, 2)
    b.fill(x, 3)
    with races():
        a.fill(x, 4)


@rt.check_races()
def test_a_replay_races_with_eager_work_either_way_round(dev, parts):
    a, b, x = parts
    y = dev.empty(4, "int32")
    step = capture(a, lambda s: s.launch(kernels(dev)["twice"], 1, 4, x[:4], y)).instantiate()
    step.launch(a)
    b.fill(x[4:], 1)
    b.copy(x[4:], x[:4])
    with races(r"(?s)'twice' reads bytes 0 to 16.*step\.launch\(a\).*captured at.*s\.launch\(.*b\.wait\(a\)"):
        b.fill(x, 1)
    y.synchronize()
    b.fill(x, 1)
    with races():
        step.launch(a)
    assert y.numpy().tolist() == [0] * 4


@rt.check_races()
def test_launches_of_one_executable_are_ordered_but_not_those_of_two(dev, parts):
    a, b, x = parts
    graph, y = filling(a, x), dev.empty(1)
    step, twin = graph.instantiate(), graph.instantiate()
    a.fill(y, 0)
    step.launch(a)
    step.launch(b)
    b.fill(y, 1)
    with races():
        twin.launch(a)


@rt.check_races()
def test_an_update_changes_what_later_launches_access(dev, parts):
    a, b, x = parts
    step = filling(a, x[:4]).instantiate()
    step.update(filling(a, x[4:]))
    with pytest.raises(rt.GraphError):
        step.update(capture(a, lambda s: s.copy(x[:4], x[4:])))
    step.launch(a)
    b.fill(x[:4], 0)
    with races():
        b.fill(x[4:], 0)


@rt.check_races()
@pytest.mark.parametrize("shared", [True, False])
def test_executables_that_share_temporaries_must_be_ordered(parts, shared):
    def work(stream):
        for size in (1024, 512):
            with stream.scratch(size) as workspace:
                stream.fill(workspace, 0)
            stream.fill(stream.empty(size), 0)

    a, b, _ = parts
    temporaries = rt.Temporaries() if shared else None
    first, second = (capture(a, work, temporaries=temporaries).instantiate() for _ in range(2))
    first.launch(a)
    if shared:
        with races("share temporaries"):
            second.launch(b)
        b.wait(a)
    second.launch(b)


@rt.check_races()
def test_a_temporary_that_outlives_its_capture_is_memory_like_any_other(parts):
    a, b, _ = parts
    with a.capture(temporaries=rt.Temporaries()) as graph:
        result = a.empty(8, "int32")
        a.fill(result, 1)
    graph.instantiate().launch(a)
    with races():
        b.fill(result, 2)
    result.synchronize()
    b.fill(result, 2)


def test_a_graph_from_an_earlier_block_is_still_seen(parts):
    a, b, x = parts
    with rt.check_races():
        step = filling(a, x[:4]).instantiate()
    with rt.check_races():
        step.launch(a)
        with races():
            b.copy(x[4:], x[:4])


def test_a_graph_from_before_any_block_is_seen_exactly(dev, parts):
    a, b, x = parts
    y, twice = dev.empty(8, "int32"), kernels(dev)["twice"]
    with a.capture() as graph:
        a.launch(twice, 1, 4, x[:4], y[:4])
        a.launch(twice, 0, 4, x[4:], y[4:])
    step = graph.instantiate()
    graph.close()
    with rt.check_races():
        step.launch(a)
        b.copy(y[4:], x[:4])
        b.fill(x[4:], 0)
        with races(r"(?s)'twice' reads bytes 0 to 16.*captured at.*a\.launch\(twice, 1, 4"):
            b.fill(x[3:4], 0)
        with races("'twice' writes bytes 0 to 16"):
            b.copy(x[4:], y[:4])
        y.synchronize()
        b.fill(x, 0)


def test_an_update_outside_a_block_is_seen(parts):
    a, b, x = parts
    step = filling(a, x[:4]).instantiate()
    for written, other in [(x[4:], x[:4]), (x[:4], x[4:])]:
        step.update(filling(a, written))
        with rt.check_races():
            step.launch(a)
            b.fill(other, 0)
            with races():
                b.fill(written, 0)
            a.wait(b)
            a.synchronize()


@pytest.mark.parametrize("pinned", [True, False])
def test_a_graphs_host_arrays_are_seen(dev, parts, pinned):
    a, b, x = parts
    host = dev.pinned(8, "int32").array if pinned else np.zeros(8, "int32")
    step = capture(a, lambda s: s.copy(host[:4], x[:4])).instantiate()
    with rt.check_races():
        step.launch(a)
        b.copy(x[4:], host[4:])
        with races():
            b.copy(x[4:], host[:4])


def test_what_a_capture_notes_keeps_no_array_alive(dev, parts):
    a, _, x = parts
    arrays = [np.zeros(8, "int32")]
    alive = weakref.ref(arrays[0])
    step = capture(a, lambda s: s.copy(arrays.pop(), x)).instantiate()
    with rt.check_races():
        step.launch(a)
    step.close()
    dev.synchronize()
    assert alive() is None


def test_shared_temporaries_from_before_the_block_are_seen(parts):
    a, b, _ = parts
    temporaries = rt.Temporaries()
    first, second = (
        capture(a, lambda s: s.fill(s.empty(512), 0), temporaries=temporaries).instantiate() for _ in range(2)
    )
    with rt.check_races():
        first.launch(a)
        with races("share temporaries"):
            second.launch(b)


def test_an_adopted_graph_warns_and_races_only_where_that_is_certain(cuda):
    skip_if_always_on()
    a, b, x = cuda.stream(), cuda.stream(), cuda.zeros(8, "int32")
    theirs = filling(a, x[:4])
    step = rt.Graph.adopt(cuda, theirs.handle, keep=[x]).instantiate()
    with rt.check_races():
        with pytest.warns(RuntimeWarning, match="Another library") as caught:
            step.launch(a)
            step.launch(a)
        assert [warning.filename for warning in caught] == [__file__]
        b.fill(x[4:], 0)
        with races("another library's graph"):
            b.fill(x, 0)
        x.synchronize()
        b.fill(x, 0)


def test_a_pipeline_from_before_the_block_is_checked(dev):
    staged = dev.empty((4, 2), "int32")

    def forward(stream, n, x, y):
        stream.copy(staged[:n], x)
        stream.copy(y, staged[:n])

    rows = {"inputs": {"x": rt.Row(2, "int32")}, "outputs": {"y": rt.Row(2, "int32")}}
    with rt.Pipeline(dev, forward, **rows, buckets=(4,), depth=1) as pipe, rt.check_races():
        assert pipe.run(x=np.ones((4, 2), "int32"))["y"].all()
        dev.stream().fill(staged, 0)
        with races(r"stream\.copy\(staged"):
            pipe.run(x=np.ones((4, 2), "int32"))


@rt.check_races()
def test_a_pipeline_races_only_if_its_slots_write_shared_memory(dev):
    def forward(stream, n, x, y):
        stream.copy(staged := stream.empty((n, 2), "int32"), x)
        stream.copy(y, staged)

    rows = {"inputs": {"x": rt.Row(2, "int32")}, "outputs": {"y": rt.Row(2, "int32")}}
    batch = np.arange(40, dtype="int32").reshape(20, 2)
    with rt.Pipeline(dev, forward, **rows, buckets=(1, 4), depth=2) as pipe:
        assert pipe.run(x=batch)["y"].tolist() == batch.tolist()


_streams = st.integers(0, 2)
_steps = st.one_of(
    st.tuples(st.sampled_from(["read", "write"]), _streams, st.integers(0, 3), st.integers(1, 4)),
    st.tuples(st.sampled_from(["wait", "record", "wait for event"]), _streams, _streams),
    st.tuples(st.sampled_from(["synchronize", "synchronize event"]), _streams, st.just(0)),
)


@settings(max_examples=60)
@given(program=st.lists(_steps, min_size=10, max_size=40))
def test_it_agrees_with_a_model_that_keeps_whole_sets_of_predecessors(dev, program):
    streams, events, x = [dev.stream() for _ in range(3)], [dev.event() for _ in range(3)], dev.empty(8)
    before, recorded, finished, accesses = [set() for _ in streams], [set() for _ in events], set(), []
    with rt.check_races():
        for kind, index, other, *size in program:
            stream = streams[index]
            if kind == "wait":
                stream.wait(streams[other])
                before[index] |= before[other]
            elif kind == "record":
                stream.record(events[other])
                recorded[other] = set(before[index])
            elif kind == "wait for event":
                stream.wait(events[other])
                before[index] |= recorded[other]
            elif kind.startswith("synchronize"):
                (stream if kind == "synchronize" else events[index]).synchronize()
                finished |= (before if kind == "synchronize" else recorded)[index]
            else:
                span, writes = set(range(other, other + size[0])), kind == "write"
                view, own = x[other : other + size[0]], dev.empty(size[0])
                if any(
                    span & earlier and (writes or wrote) and number not in before[index] | finished
                    for number, (earlier, wrote) in enumerate(accesses)
                ):
                    with races():
                        stream.copy(*((view, own) if writes else (own, view)))
                else:
                    stream.copy(*((view, own) if writes else (own, view)))
                    before[index].add(len(accesses))
                    accesses.append((span, writes))


def test_correct_programs_raise_nothing(dev):
    """A quick sample. `RTCORE_CHECK_RACES=1 pytest` checks every test."""
    source = """
        import runpy, sys, pytest
        example, *sys.argv[1:] = sys.argv[1:]
        if pytest.main(sys.argv[1:]):
            sys.exit(1)
        sys.argv[1:] = []
        runpy.run_path(example, run_name="__main__")
    """
    tests = [TESTS / f"conformance/test_{name}.py" for name in ("streams", "executables", "copies")]
    run_python(
        source,
        TESTS.parent / "examples/mlp.py",
        *("-qx", "-p", "no:cacheprovider", "--device", dev.kind, *tests),
        env={"RTCORE_DEVICE": dev, "RTCORE_CHECK_RACES": 1},
    )
