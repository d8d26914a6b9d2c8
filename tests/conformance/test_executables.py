"""Launching, updating and instantiating graphs."""

import itertools

import pytest

import rtcore as rt
import simcuda
from conformance.support import (
    PATIENCE,
    Gate,
    kernels,
    needs_simulator,
    replay,
)


@pytest.fixture
def add(dev):
    return kernels(dev)["add"]


@pytest.fixture
def counter(dev):
    return dev.zeros(1, "int32")


def test_a_buffers_wait_includes_the_launches_that_use_it(dev, s, add, counter):
    with s.capture() as graph:
        s.launch(add, 1, 1, counter, 1)
    executable = graph.instantiate()
    assert counter.query()
    with Gate(s) as gate:
        executable.launch(s)
        assert not counter.query()
        executable.close()
        assert gate.holds_up(counter.synchronize)
    assert counter.numpy()[0] == 1


def test_launches_of_one_executable_never_overlap(dev, s, add, counter):
    other = dev.stream()
    with s.capture() as graph:
        s.launch(add, 1, 1, counter, 1)
    executable = graph.instantiate()
    with Gate(s) as gate:
        executable.launch(s)
        executable.launch(other)
        assert gate.holds_up(other.synchronize)
    assert counter.numpy()[0] == 2


def test_a_captured_calls_exception_goes_to_the_stream_that_launched_it(dev, s):
    other, runs = dev.stream(), itertools.count()
    with s.capture() as graph:
        s.call(lambda: 1 / (next(runs) % 2))
    executable = graph.instantiate()
    for failing, passing in [(other, s), (s, other)]:
        executable.launch(failing)
        executable.launch(passing)
        passing.synchronize()
        with pytest.raises(ZeroDivisionError):
            failing.synchronize()


def test_two_executables_of_a_graph_each_raise_their_own_calls_exception(dev, s):
    other, runs = dev.stream(), itertools.count()
    with s.capture() as graph:
        s.call(lambda: 1 / next(runs))
    first, second = graph.instantiate(), graph.instantiate()

    def launch_second():
        second.launch(other)
        try:
            other.synchronize(timeout=PATIENCE)
        except ZeroDivisionError:
            return other
        return s

    with Gate(s) as gate:
        first.launch(s)
        outcome = []
        ran_last = gate.holds_up(lambda: outcome.append(launch_second()))
    try:
        s.synchronize()
    except ZeroDivisionError:
        outcome.append(s)
    assert outcome == [other] or (ran_last and outcome == [s, s])


def step(s, buffer, start, amount, calls):
    with s.capture() as graph:
        s.fill(buffer, start)
        s.launch(kernels(s.device)["add"], 1, len(buffer), buffer, amount)
        s.call(calls.append, amount)
    return graph


def test_update_takes_new_values_buffers_and_callbacks(dev, s):
    first, second, calls = dev.zeros(4, "int32"), dev.zeros(4, "int32"), []
    executable = step(s, first, 0, 1, calls).instantiate()
    executable.launch(s)
    executable.update(step(s, second, 10, 2, calls))
    executable.launch(s)
    assert (second.numpy().tolist(), first.numpy().tolist(), calls) == ([12] * 4, [1] * 4, [1, 2])


@pytest.mark.parametrize("change", ["topology", "kind"])
def test_a_refused_update_says_why_and_changes_nothing(dev, s, add, counter, change):
    with s.capture() as graph:
        s.launch(add, 1, 1, counter, 1)
    with s.capture() as different:
        if change == "topology":
            s.launch(add, 1, 1, counter, 100)
        s.fill(counter, 50)
    executable = graph.instantiate()
    with pytest.raises(rt.GraphError, match=change) as caught:
        executable.update(different)
    assert change in caught.value.log
    assert not caught.value.fatal
    if change == "kind":
        assert caught.value.node.kind == "memset"
    graph.close()
    different.close()
    executable.launch(s)
    assert counter.numpy()[0] == 1


@needs_simulator
def test_a_failure_to_instantiate_carries_a_node_and_a_log(cuda):
    s = cuda.stream()
    with s.capture() as graph:
        s.fill(cuda.empty(1), 1)
    with (
        simcuda.fail_call("cuGraphInstantiateWithParams", "INVALID_VALUE"),
        pytest.raises(rt.GraphError) as caught,
    ):
        graph.instantiate()
    assert caught.value.node is None
    assert "CUDA_ERROR_INVALID_VALUE" in caught.value.log
    replay(graph, s)
