"""Each driver call of a whole request fails in turn, on whichever thread makes it."""

import asyncio
import gc
import importlib
import multiprocessing
import warnings
from collections import Counter

import numpy as np
import pytest
from hardening.usage import check_for_leaks, driver_objects

import rtcore as rt
import simcuda
from conformance.support import PATIENCE, SOURCE, needs_simulator, program, run_test

pytestmark = needs_simulator

X = np.arange(4, dtype="int32")
ANSWER = (2 * X + 1).tolist()
# How often a wait polls depends on timing, and so do the calls that guard each poll.
POLLS = {"cuStreamQuery", "cuEventQuery", "cuCtxGetCurrent", "cuThreadExchangeStreamCaptureMode"}
POLLS_TRIED = 12
# rtcore makes these again, or makes them in the background too, where the answer does not need them.
RECOVERABLE = {*POLLS, "cuEventCreate", "cuEventRecord", "cuMemFreeAsync", "cuStreamEndCapture"}


def forward(module, stream, x, y):
    between = stream.empty(4, "int32")
    stream.fill(between, 0)
    stream.launch(module["twice"], 1, 4, x, between)
    stream.launch(module["add"], 1, 4, between, 1)
    stream.copy(y, between)


def eager(dev, stream):
    module, other = dev.load(program(dev)), dev.stream()
    x, y, result = dev.upload(X), dev.zeros(4, "int32"), dev.pinned(4, "int32")
    with stream.timer() as timer:
        forward(module, stream, x, y)
        stream.call(int)
    other.wait(stream)
    other.copy(result, y)
    assert timer.ms >= 0
    return result.numpy()


def graph(dev, stream):
    module, fork = dev.load(program(dev)), dev.stream()
    x, y = dev.pinned(4, "int32"), dev.pinned(4, "int32")
    with stream.capture() as captured:
        fork.wait(stream)
        forward(module, fork, x, y)
        stream.call(int)
        stream.wait(fork)
    executable = captured.instantiate()
    executable.update(captured)
    executable.upload(stream)
    x.array[:] = X
    executable.launch(stream)
    assert len(captured.nodes) == 5
    return y.numpy()


def pipeline(dev, stream):
    module, rows = dev.load(program(dev)), rt.Row(4, "int32")

    def model(stream, n, x, y):
        forward(module, stream, x, y)

    with rt.Pipeline(dev, model, inputs={"x": rows}, outputs={"y": rows}, buckets=(1,), depth=1) as pipe:
        assert pipe.run(x=X[None])["y"].tolist() == [ANSWER]
        return asyncio.run(pipe.infer(x=X))["y"]


def awaited(dev, stream):
    module, x, y = dev.load(program(dev)), dev.pinned(4, "int32"), dev.pinned(4, "int32")
    x.array[:] = X

    async def ask():
        for pick in (lambda: stream, stream.record, lambda: y):
            forward(module, stream, x, y)
            await pick()
        return y.array.copy()

    return asyncio.run(asyncio.wait_for(ask(), PATIENCE))


REQUESTS = {request.__name__: request for request in (eager, graph, pipeline, awaited)}


def serve(request, dev):
    with dev.stream() as stream:
        assert REQUESTS[request](dev, stream).tolist() == ANSWER


def calls_of(request, dev):
    """How often the request, with the release of all that it made, calls each function."""
    serve(request, dev)
    driver_objects([dev])
    gc.freeze()  # later collections then take no time
    with simcuda.counting_calls() as calls:
        serve(request, dev)
        driver_objects([dev])
    return {name: min(count, POLLS_TRIED) if name in POLLS else count for name, count in calls.items()}


def check_message(error, name, status):
    assert (error.name, error.call) == (f"CUDA_ERROR_{status}", name), error
    assert name in str(error) and error.name in str(error), error


def outcome_of_failure(request, dev, name, nth, status):
    """What the user saw: an error, a warning of a failed release, or the right answer. None: no such call."""
    outcome = "answer"
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        with simcuda.fail_call(name, status, nth=nth) as failure:
            try:
                serve(request, dev)
                driver_objects([dev])
            except rt.Error as error:
                check_message(error, name, status)
                assert not error.fatal
                outcome = "error"
        driver_objects([dev])
    if warned:
        assert [each.category for each in warned] == [ResourceWarning], [each.message for each in warned]
        assert name in str(warned[0].message) and "leaked" in str(warned[0].message)
        outcome = "warning"
    return outcome if failure.hit else None


def fail_each_call(cuda, kind, status):
    calls, outcomes = calls_of(kind, cuda), Counter()
    # A free that fails moves to rtcore's own stream. Recovering memory then fences that stream, which
    # keeps the event for the next time.
    outcome_of_failure("eager", cuda, "cuMemFreeAsync", 1, "UNKNOWN")
    outcome_of_failure("eager", cuda, "cuMemAllocFromPoolAsync", 1, "OUT_OF_MEMORY")
    before = driver_objects([cuda])
    for name, count in calls.items():
        for nth in range(1, count + 1):
            try:
                outcome = outcome_of_failure(kind, cuda, name, nth, status)
                outcomes[outcome] += 1
                assert outcome != "answer" or name in RECOVERABLE or status == "OUT_OF_MEMORY"
                serve(kind, cuda)
                # What the driver would not take back stays.
                check_for_leaks([cuda], before, allowed=outcome == "warning")
                if outcome == "warning":
                    before = driver_objects([cuda])
            except Exception as error:
                error.add_note(f"Call {nth} of {name} failed.")
                raise
    del outcomes[None]
    print(f"{kind}, {status}: {outcomes.total()} calls of {len(calls)} functions gave {dict(outcomes)}")
    assert outcomes["error"] > 40


@pytest.mark.parametrize("status", ["UNKNOWN", "OUT_OF_MEMORY"])
@pytest.mark.parametrize("kind", REQUESTS)
def test_a_failed_call_is_named_leaks_nothing_and_spares_the_next_request(cuda, kind, status):
    arguments = {"cuda": cuda, "kind": kind, "status": status}
    print(run_test(fail_each_call, arguments, env={"SIMCUDA_DELAY_MS": "1"}).stdout)


def in_child(function, *args):
    """Calls it in a fork, which starts the driver for itself, and returns its result."""
    receiver, sender = multiprocessing.Pipe(duplex=False)
    child = multiprocessing.get_context("fork").Process(target=lambda: sender.send(function(*args)))
    child.start()
    child.join(4 * PATIENCE)
    child.kill()
    assert child.exitcode == 0, f"status {child.exitcode} from {args}"
    return receiver.recv()


def meet_fault(request, name, nth):
    dev = rt.device("cuda")
    with simcuda.fail_call(name, "ILLEGAL_ADDRESS", nth=nth) as failure:
        for _ in range(2):  # the request that meets it, perhaps only in a release, and the next
            faulted = failure.hit
            try:
                serve(request, dev)
                driver_objects([dev])
            except rt.DeviceFaultError as error:
                assert error.fatal and "CUDA_ERROR_ILLEGAL_ADDRESS" in str(error)
            else:
                assert not faulted
    gc.collect()
    return failure.hit is not None


def fault_in_each_function(kind):
    """A fault lasts until exit, so each takes a process."""
    # None of this starts the driver, and the forks need not repeat it.
    for module in ("_native._cuda", "_serving", "_compiler.loading"):
        importlib.import_module(f"rtcore.{module}")
    rt.Compiler("sm_90").compile(SOURCE, name="support")
    gc.freeze()
    calls = in_child(lambda: calls_of(kind, rt.device("cuda")))
    met = sum(in_child(meet_fault, kind, name, count) for name, count in calls.items())
    print(f"{kind}: faults in {met} functions")
    assert met > 15


@pytest.mark.parametrize("kind", REQUESTS)
def test_a_device_fault_in_any_function_is_raised_by_this_request_and_the_next(cuda, kind):
    print(run_test(fault_in_each_function, {"kind": kind}, env={"SIMCUDA_DELAY_MS": "1"}).stdout)
