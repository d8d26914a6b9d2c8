"""`rt.Parameter` and `Executable.set`."""

import weakref

import pytest

import rtcore as rt
from conformance.peers import Producer, counting
from conformance.support import Gate, eventually, kernels, let_releases_happen


def captured(s, *launches):
    with s.capture() as graph:
        for launch in launches:
            s.launch(*launch)
    return graph


def test_a_scalar_a_buffer_and_a_grid_change_for_later_launches_only(dev, s):
    first, second, add = dev.zeros(4, "int32"), dev.zeros(4, "int32"), kernels(dev)["add"]
    data, amount, grid = rt.Parameter(first), rt.Parameter(1), rt.Parameter(1)
    s.launch(add, grid, 1, data, amount)
    graph = captured(s, (add, grid, 1, data, amount), (add, 1, 1, data, amount))
    changed, untouched = graph.instantiate(), graph.instantiate()
    graph.close()
    changed.upload(s)
    with Gate(s):
        changed.launch(s)
        changed.set(amount, 10)
        changed.launch(s)
        changed.set(data, second)
        changed.set(grid, 3)
        changed.launch(s)
        untouched.launch(s)
    assert (first.numpy().tolist(), second.numpy().tolist()) == ([25, 0, 0, 0], [20, 10, 10, 0])
    assert amount.value == 1


def test_an_old_buffer_lives_for_the_queued_launches_and_no_longer(dev, s):
    owners = [Producer(counting(dev)) for _ in range(2)]
    alive = [weakref.ref(owner) for owner in owners]
    buffers = [dev.wrap(owner.memory.ptr, 4, "int32", owner=owner) for owner in owners]
    data = rt.Parameter(buffers[0])
    executable = captured(s, (kernels(dev)["add"], 1, 4, data, 1)).instantiate()
    del owners
    with Gate(s):
        executable.launch(s)
        executable.set(data, buffers[1])
        for buffer in buffers:
            buffer.close()
        let_releases_happen()
        assert alive[0]() is not None
    eventually(lambda: alive[0]() is None)
    executable.launch(s)
    s.synchronize()
    assert alive[1]().memory.numpy().tolist() == [1, 2, 3, 4]
    executable.close()
    eventually(lambda: alive[1]() is None)


def test_a_refused_value_changes_no_launch(dev, s):
    ints, floats, module = counting(dev), dev.zeros(4, "float32"), kernels(dev)
    value, data, grid = rt.Parameter(2), rt.Parameter(ints), rt.Parameter(1)
    launches = (module["saxpy"], 1, 4, value, floats, floats, 4), (module["add"], grid, 4, data, value)
    executable, closed = captured(s, *launches).instantiate(), counting(dev)
    closed.close()
    for parameter, wrong, error, message in [
        (value, 0.5, TypeError, "'add', argument 2"),
        (value, 2**31, OverflowError, "out of range"),
        (value, value, TypeError, "another Parameter"),
        (data, floats, TypeError, "float32"),
        (data, ints[::2], ValueError, r"rt\.strided"),
        (data, closed, rt.ClosedError, "closed"),
        (grid, 0, ValueError, "empty grid"),
        (grid, (1, 1, 1, 1), ValueError, "three extents"),
        (rt.Parameter(2), 1, ValueError, "that Parameter"),
        (2, 1, TypeError, r"rt\.Parameter"),
    ]:
        with pytest.raises(error, match=message):
            executable.set(parameter, wrong)
    s.fill(floats, 1)
    executable.launch(s)
    assert (floats.numpy().tolist(), ints.numpy().tolist()) == ([3] * 4, [2, 3, 4, 5])


def test_waits_and_the_race_checker_follow_the_new_buffer(dev, s):
    old, new, other = counting(dev), counting(dev), dev.stream()
    data = rt.Parameter(old)
    graph = captured(s, (kernels(dev)["add"], 1, 4, data, 1))
    executable, twin = graph.instantiate(), graph.instantiate()
    executable.set(data, new)
    gate = Gate(s)
    with rt.check_races():
        executable.launch(s)
        twin.launch(other)
        with pytest.raises(rt.RaceError):
            other.fill(new, 0)
    assert gate.holds_up(new.synchronize)
    assert new.numpy().tolist() == old.numpy().tolist() == [1, 2, 3, 4]


def test_after_an_update_the_new_graphs_parameters_are_the_ones_to_set(dev, s):
    data, add, old, new = dev.zeros(1, "int32"), kernels(dev)["add"], rt.Parameter(1), rt.Parameter(2)
    executable = captured(s, (add, 1, 1, data, old), (add, 1, 1, data, 10)).instantiate()
    graph = captured(s, (add, 1, 1, data, 100), (add, 1, 1, data, new))
    executable.update(graph)
    executable.set(new, 5)
    executable.launch(s)
    assert data.numpy()[0] == 105
    with pytest.raises(ValueError, match="that Parameter"):
        executable.set(old, 0)
    plain = captured(s, (add, 1, 1, data, 0), (add, 1, 1, data, 0)).instantiate()
    plain.update(graph)
    with pytest.raises(rt.GraphError, match="Instantiate"):
        plain.set(new, 1)
