"""A graph runner's steps: their order on the stream, their results, and their staging memory."""

import asyncio
import functools
import gc
import threading
import time
import weakref

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rtcore as rt
import simcuda
from conformance.pipeline_model import CRASH, kernels, start
from conformance.support import (
    PATIENCE,
    Background,
    Gate,
    eventually,
    let_releases_happen,
    needs_simulator,
    press_ctrl_c_during,
)

INT, PAD = rt.Row((), "int32"), -7


def make(stream, after=None, **options):
    """y = 2x + 1, and each row of `total` is the sum of the whole bucket's `z`."""
    launchable = kernels(stream.device)

    def forward(stream, n, x, z, y, total):
        stream.launch(launchable["affine"], n, 1, x, y)
        stream.launch(launchable["total"], n, 1, z, n, total)
        if after is not None:
            after(stream)

    inputs = {"x": INT, "z": rt.Row((), "int32", pad=PAD)}
    options = {"buckets": (2, 5), **options}
    return rt.GraphRunner(stream, forward, inputs=inputs, outputs={"y": INT, "total": INT}, **options)


def submit(runner, *x, **options):
    return runner.submit(x=np.int32(x), z=np.int32(x), **options)


def y_of(step):
    return step.result(timeout=PATIENCE)["y"].tolist()


@pytest.fixture(scope="module")
def runner(dev):
    with make(dev.stream()) as running:
        yield running


def pinned_copy(dev, values):
    buffer = dev.pinned(len(values), "int32")
    buffer.array[:] = values
    return buffer


FORMS = [lambda dev, x: x, lambda dev, x: x.tolist(), rt.Device.upload, pinned_copy]
FORMS += [lambda dev, x: dev.upload(x.repeat(2))[::2]]


@settings(max_examples=20)
@given(st.lists(st.tuples(st.integers(1, 5), *[st.sampled_from(FORMS)] * 2), min_size=1, max_size=7))
def test_any_mix_of_inputs_gives_each_step_its_own_rows_and_padding(dev, runner, plan):
    steps = []
    with rt.check_races():
        for number, (size, x_form, z_form) in enumerate(plan):
            values = np.arange(size, dtype="int32") + 10 * number
            step = runner.submit(x=x_form(dev, values), z=z_form(dev, values))
            steps.append((values.copy(), step, step.device["y"]))
            values[:] = 0  # a host array has been read
        for values, step, on_device in reversed(steps):
            total = values.sum() + PAD * ((2 if len(values) <= 2 else 5) - len(values))
            assert step.result()["total"].tolist() == [total] * len(values)
            assert y_of(step) == on_device.numpy().tolist() == (2 * values + 1).tolist()


def test_steps_chain_on_the_device_in_order_with_the_streams_other_work(dev, s):
    with make(s, ahead=3) as runner:
        x = dev.empty(2, "int32")
        with Gate(s):
            s.fill(x, 1)
            for _ in range(3):
                step = runner.submit(x=x, z=x, timeout=0)
                x = step.device["y"]
        with Gate(s):  # later work does not hold up a step's result
            assert y_of(step) == [15, 15]
        assert (x.shape, x.dtype, x.device, list(step.device)) == ((2,), "int32", dev, ["y", "total"])


def test_forward_may_write_state_and_the_warm_up_does_so_once_for_each_bucket(dev, s):
    state = dev.zeros(1, "int32")
    add = dev.compile("__global__ void add(const int* x, int* state) { *state += *x; }")["add"]
    forward = lambda stream, n, x: stream.launch(add, 1, 1, x, state)  # noqa: E731
    with rt.GraphRunner(s, forward, inputs={"x": rt.Row((), "int32", pad=100)}, outputs={}) as runner:
        for number in range(5):
            step = runner.submit(x=[number])
    assert (step.result(), state.numpy()) == ({}, [400 + 10])


def test_tensors_are_inputs(runner):
    torch = pytest.importorskip("torch")
    x = torch.arange(6, dtype=torch.int32)
    assert y_of(runner.submit(x=x[:3], z=x[::2])) == [1, 3, 5]


def test_the_timeout_covers_a_busy_pinned_buffer_in_a_list(dev, s, runner):
    pinned, source = pinned_copy(dev, [0, 0]), dev.upload(np.int32([3, 4]))
    inputs = {"x": [pinned[0], pinned[1]], "z": [0, 0]}
    with Gate(s):
        s.copy(pinned, source)
        with pytest.raises(TimeoutError):
            runner.submit(**inputs, timeout=0.01)
    assert y_of(runner.submit(**inputs, timeout=PATIENCE)) == [7, 9]


def test_a_device_result_is_never_another_steps(runner):
    first = submit(runner, 1)
    mine, outputs = first.device["y"], first.device
    second = submit(runner, 2)
    with pytest.raises(rt.ClosedError, match="before the next submit"):
        outputs["y"]
    with pytest.raises(KeyError, match="gives 'y', 'total'"):
        second.device["x"]
    assert (mine.numpy(), second.device["y"].numpy(), y_of(first)) == ([3], [5], [3])


def time_out(runner):
    with pytest.raises(TimeoutError):
        submit(runner, 50, timeout=0.01)


def cancel(runner):
    async def main():
        (task,) = await start(runner.ready())
        assert not task.done()
        task.cancel()

    asyncio.run(main())


@pytest.mark.parametrize("leave", [time_out, cancel, lambda r: press_ctrl_c_during(lambda: submit(r, 50))])
def test_staging_is_not_reused_under_an_unfinished_step(runner, leave):
    async def give_up_on(step):
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(step, 0.01)

    runner.stream.synchronize()
    with Gate(runner.stream):
        steps = [submit(runner, 1), submit(runner, 2, 3)]
        asyncio.run(give_up_on(steps[0]))
        with pytest.raises(TimeoutError):
            steps[0].result(timeout=0)
        leave(runner)
        time_out(runner)
    steps += [submit(runner, number) for number in (4, 5, 6)]
    assert list(map(y_of, steps)) == [[3], [5, 7], [9], [11], [13]]


def test_ready_and_await_leave_the_loop_free(runner, tmp_path):
    async def main():
        with Gate(runner.stream):
            steps = [submit(runner, 1), submit(runner, 2)]
            tasks = await start(runner.ready(), *steps, steps[0])
            assert not any(task.done() for task in tasks)
        await tasks[0]
        assert (await submit(runner, 3, timeout=0))["y"] == [7]
        assert [(await task)["y"] for task in tasks[1:]] == [[3], [5], [3]]

    with rt.check_races(), rt.trace(tmp_path / "trace.json"):
        asyncio.run(main())


def test_threads_share_a_runner(runner):
    def client(first):
        for number in range(first, first + 30):
            assert y_of(submit(runner, number)) == [2 * number + 1]

    for thread in [Background(client, first) for first in (0, 100, 200)]:
        thread.result()


def test_a_step_that_another_thread_ends_before_submit_returns_has_its_results(cpu):
    """This stream runs work under its lock. A call that is next in line keeps `submit` from its fence."""
    stream, blockers = cpu.default_stream, None
    blocking, ended, go_on = threading.Event(), threading.Event(), threading.Event()

    def block():
        blocking.set()
        assert go_on.wait(PATIENCE)

    def line_up():
        if blockers == []:
            blockers.append(Background(stream.call, block))
            time.sleep(0.05)

    with make(stream, after=lambda stream: stream.call(line_up), ahead=1) as runner:
        blockers = []
        submitting = Background(submit, runner, 20)
        assert blocking.wait(PATIENCE)
        ending = Background(lambda: asyncio.run(runner.ready()) or ended.set())
        ended.wait(1)  # in vain only if the call came too late to hold `submit` up
        go_on.set()
        assert y_of(submitting.result()) == [41]
        for thread in (ending, *blockers):
            thread.result()


@pytest.mark.parametrize(
    ("change", "error", "text"),
    [
        (lambda dev: {"x": [1] * 6, "z": [1] * 6}, ValueError, "1 to 5 rows, not 6"),
        (lambda dev: {"x": [], "z": []}, ValueError, "1 to 5 rows, not 0"),
        (lambda dev: {"w": [1]}, TypeError, "no input 'w'; this runner takes 'x', 'z'"),
        (lambda dev: {"z": dev.empty(2, "int32")}, ValueError, "'z' has 2 rows and 'x' has 1"),
        (lambda dev: {"z": dev.empty(1, "float32")}, TypeError, "must be int32, not float32"),
        (lambda dev: {"z": dev.empty((1, 1), "int32")}, ValueError, "shape"),
        (lambda dev: {"z": dev.empty((), "int32")}, ValueError, "shape"),
        (lambda dev: {"timeout": -1}, ValueError, "timeout"),
    ],
)
def test_a_bad_step_is_refused_before_anything_is_queued(dev, runner, change, error, text):
    step = submit(runner, 4)
    with pytest.raises(error, match=text):
        runner.submit(**{"x": [1], "z": [1], **change(dev)})
    assert step.device["y"].numpy() == [9]


def test_bad_settings_and_captures_are_refused(dev, s):
    for change, error in [
        ({"ahead": 0}, ValueError),
        ({"buckets": ()}, ValueError),
        ({"keep": 1}, TypeError),
    ]:
        with pytest.raises(error):
            make(s, **change)
    with pytest.raises(TypeError, match=r"rt\.Stream"):
        rt.GraphRunner(dev, print, inputs={"x": INT}, outputs={})
    with pytest.raises(TypeError, match="not Ragged"):
        rt.GraphRunner(s, print, inputs={"x": rt.Ragged((), "int32")}, outputs={})
    with make(s) as runner:
        step = submit(runner, 1)
        with s.capture() as graph:
            for use in (lambda: submit(runner, 2), lambda: step.device["y"], lambda: make(s)):
                with pytest.raises(rt.CaptureError):
                    use()
        assert (graph.nodes, y_of(step)) == ([], [3])
        assert repr(runner) == f"<rtcore.GraphRunner on {dev} (x, z) -> (y, total), buckets (2, 5), ahead 2>"


def test_a_failed_call_fails_its_own_step_every_time_and_is_never_lost(s):
    plan = []

    def call():
        if plan and plan.pop(0):
            raise LookupError(len(plan))

    with make(s, after=lambda stream: stream.call(call), ahead=4) as runner:
        plan[:] = [False, True, True, False]
        steps = [submit(runner, number) for number in range(4)]
        assert (y_of(steps[3]), y_of(steps[0])) == ([7], [1])
        for index in (2, 1, 1):
            with pytest.raises(LookupError, match=str(3 - index)):
                steps[index].result()
        for finish in (lambda: None, lambda: submit(runner, 0).result()):
            plan[:] = [True]
            step = submit(runner, 0)
            finish()
            del step
            with pytest.raises(LookupError):
                s.synchronize()


@pytest.mark.parametrize("stream_of", [rt.Device.stream, lambda dev: dev.default_stream])
def test_on_the_cpu_a_fault_fails_the_steps_that_it_drops(cpu, stream_of):
    stream = stream_of(cpu)
    with make(stream) as runner:
        good = submit(runner, 1)
        good.result()
        if stream is cpu.default_stream:  # it runs inline, and starts afresh once it has raised
            steps = [submit(runner, CRASH)]
        else:
            with Gate(stream):
                steps = [submit(runner, CRASH), submit(runner, 2)]
        with pytest.raises(rt.DeviceFaultError):
            stream.synchronize()
        for step in steps * 2:
            with pytest.raises(rt.DeviceFaultError):
                step.result()
        assert y_of(good) == [3]


class Payload(bytearray):
    pass


@pytest.mark.parametrize("ending", ["close", "cycle"])
def test_it_holds_keep_until_its_last_step_which_still_gives_its_result(s, ending):
    ended, payload = threading.Event(), Payload(1)
    weakref.finalize(payload, ended.set)
    owners = [np.frombuffer(payload, "uint8")]
    owners.append(runner := make(s, keep=[owners]))
    with Gate(s):
        step = submit(runner, 1)
        if ending == "close":
            runner.close()
            for use in (functools.partial(submit, runner, 2), runner.__enter__, lambda: step.device["y"]):
                with pytest.raises(rt.ClosedError):
                    use()
        else:
            step = None
        del owners, runner, payload
        use = None
        gc.collect()
        let_releases_happen()
        assert not ended.is_set()
    assert step is None or y_of(step) == [3]
    eventually(lambda: gc.collect() is None or ended.is_set())


def queued_by(action):
    with simcuda.counting_calls() as calls:
        step = action()
    assert not [name for name in calls if name.startswith(("cuMem", "cuLaunch"))]
    return step, calls["cuGraphLaunch"], calls["cuEventRecord"]


@needs_simulator
def test_a_submit_of_host_inputs_is_a_graph_launch_and_a_record_for_an_unfinished_step_before_it(cuda):
    with make(cuda.stream()) as runner:
        assert queued_by(lambda: submit(runner, 1).result())[1:] == (1, 0)
        with Gate(runner.stream):
            first, second = queued_by(lambda: submit(runner, 2)), queued_by(lambda: submit(runner, 3))
        assert (first[1:], second[1:]) == ((1, 0), (1, 1))
        assert (y_of(first[0]), y_of(second[0])) == ([5], [7])


def queue_a_call(runner, hold):
    runner.stream.call(hold)


def queue_through_the_handle(runner, hold):
    runner.stream.device.wrap_stream(runner.stream.handle).call(hold)


@pytest.mark.parametrize("queue", [queue_a_call, queue_through_the_handle])
@pytest.mark.parametrize("steps_between", [0, 1])
def test_a_wait_for_a_step_leaves_out_what_was_queued_after_it(dev, queue, steps_between):
    go = threading.Event()
    with make(dev.stream()) as runner:
        with Gate(runner.stream):
            steps = [submit(runner, 1) for _ in range(1 + steps_between)]
            queue(runner, lambda: go.wait(2 * PATIENCE))
        try:
            assert [y_of(step) for step in steps] == [[3]] * len(steps)
        finally:
            go.set()


def test_a_wait_for_a_step_leaves_out_a_later_import_of_a_busy_buffer(cuda):
    busy, other = cuda.zeros(4, "int32"), cuda.stream()
    with make(cuda.stream()) as runner, Gate(other):
        other.fill(busy, 1)
        step = submit(runner, 1)
        with runner.stream:
            rt.from_dlpack(busy)
        assert y_of(step) == [3]


def test_a_wait_for_a_step_leaves_out_another_runners_on_the_same_stream(s):
    go = threading.Event()
    go.set()
    with make(s) as quick, make(s, after=lambda s: s.call(lambda: go.wait(2 * PATIENCE))) as held:
        s.synchronize()
        go.clear()
        with Gate(s):
            first, second, third = submit(quick, 1), submit(held, 2), submit(quick, 3)
        try:
            assert y_of(first) == [3]
        finally:
            go.set()
        assert (y_of(second), y_of(third)) == ([5], [7])


LOOPS = {
    "its own result": lambda runner, steps: steps[-1].result(),
    "the result before": lambda runner, steps: steps[-2].result(),
    "ready": lambda runner, steps: asyncio.run(runner.ready()),
    "the stream": lambda runner, steps: runner.stream.synchronize(),
}


@needs_simulator
@pytest.mark.parametrize("wait_for", LOOPS.values(), ids=LOOPS)
def test_a_submit_that_has_room_never_makes_a_query(cuda, wait_for):
    with make(cuda.stream()) as runner:
        steps = [submit(runner, 1), submit(runner, 2)]
        for _ in range(300):  # past the point where a stream checks how far ahead its producer is
            wait_for(runner, steps)
            with (
                simcuda.fail_call("cuEventQuery", this_thread=True),
                simcuda.fail_call("cuStreamQuery", this_thread=True),
            ):
                steps = [steps[-1], submit(runner, 3)]


@needs_simulator
@pytest.mark.parametrize("call", ["cuGraphLaunch", "cuEventRecord"])
def test_a_refused_driver_call_loses_only_its_step(cuda, call):
    with make(cuda.stream()) as runner:
        with Gate(runner.stream):
            first = submit(runner, 1)
            with simcuda.fail_call(call, "OUT_OF_MEMORY"), pytest.raises(rt.OutOfMemoryError):
                submit(runner, 2)
            time_out(runner)
        assert [y_of(submit(runner, 3)), y_of(submit(runner, 4)), y_of(first)] == [[7], [9], [3]]
