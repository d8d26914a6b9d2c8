"""Query, timeout, Ctrl-C and await, on work that a custom call holds up."""

import asyncio
import ctypes
import sys
import time

import numpy as np
import pytest
from pjrt.support import LONG, custom_call, ramp, shut_gate, tensor

from conformance.support import PATIENCE, Background, press_ctrl_c_during, run_python
from rtcore import pjrt


@pytest.fixture
def x(client):
    return client.upload(ramp(LONG))


def test_query_and_timeout(gated, handlers, x):
    with shut_gate(handlers):
        (y,) = gated(x)
        assert not y.query()
        for timeout in (0, 0.03):
            with pytest.raises(TimeoutError, match="goes on"):
                y.synchronize(timeout=timeout)
        assert (y.shape, y.nbytes) == ((LONG,), 4 * LONG)
    y.synchronize(PATIENCE)
    assert y.query()
    np.testing.assert_array_equal(y.numpy(), 2 * ramp(LONG))


@pytest.mark.parametrize(("timeout", "error"), [(-1, ValueError), (np.nan, ValueError), ("1", TypeError)])
def test_a_bad_timeout_is_refused(x, timeout, error):
    with pytest.raises(error, match="timeout"):
        x.synchronize(timeout)


@pytest.mark.parametrize("wait", [pjrt.Array.synchronize, pjrt.Array.numpy, np.from_dlpack])
def test_ctrl_c_ends_a_wait(gated, handlers, x, wait):
    with shut_gate(handlers):
        (y,) = gated(x)
        # The best of several, since the machine may be busy.
        assert any(press_ctrl_c_during(lambda: wait(y)) < 0.1 for _ in range(10))
        assert not y.query()
    assert y.numpy()[1] == 2


def test_a_producer_that_runs_ahead_waits_and_answers_ctrl_c(gated, handlers, x):
    results = []

    def produce():
        while True:
            results.extend(gated(x))

    with shut_gate(handlers):
        press_ctrl_c_during(produce)
        assert len(results) <= 32
        assert not results[0].query()
    assert all(result.numpy()[1] == 2 for result in results)


def test_many_threads_wait_for_one_array_without_the_gil(gated, handlers, x):
    with shut_gate(handlers):
        (y,) = gated(x)
        waiters = [Background(y.numpy) for _ in range(4)]
        assert not y.query()
    assert [waiter.result()[1] for waiter in waiters] == [2] * 4


def test_work_ends_while_python_holds_the_gil(client, gated, handlers):
    sleep_with_the_gil, interval = ctypes.PyDLL(None).usleep, sys.getswitchinterval()

    async def main():
        with shut_gate(handlers) as open_gate:
            # The end of the first run wakes a loop and releases foreign memory.
            waiting = asyncio.ensure_future(gated(client.from_dlpack(ramp(LONG)))[0])
            (last,) = gated(client.upload(ramp(LONG)))
            await asyncio.sleep(0.01)
            sys.setswitchinterval(10 * PATIENCE)
            open_gate()
            deadline = time.monotonic() + PATIENCE
            while not last.query():
                assert time.monotonic() < deadline
                sleep_with_the_gil(1000)
        await waiting

    try:
        asyncio.run(main())
    finally:
        sys.setswitchinterval(interval)


def test_await_lets_the_loop_run(client, gated, handlers, x):
    async def main():
        with shut_gate(handlers):
            (y,) = gated(x)
            moved = client.upload(y, client.devices[1])
            (z,) = gated(moved, device=moved.device)
            waiting = asyncio.gather(y, y.numpy_async(), z.numpy_async())
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(z, 0.02)
            assert not waiting.done()
            z.close()
        same, first, second = await asyncio.wait_for(waiting, PATIENCE)
        assert same is y is await y
        return first[1], second[1]

    assert asyncio.run(main()) == (2, 4)


def test_work_may_outlast_the_loop_that_awaited_it(gated, handlers, x):
    async def give_up(y):
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(y, 0.01)

    with shut_gate(handlers):
        (y,) = gated(x)
        asyncio.run(give_up(y))
    assert asyncio.run(y.numpy_async())[1] == 2


def test_a_failure_is_raised_by_every_wait_and_spoils_only_what_depends_on_it(client, gated, handlers, x):
    client.register_custom_call("gated_failure", handlers)
    failing = client.compile(custom_call("gated_failure", tensor([LONG])))

    async def await_failure():
        with shut_gate(handlers):
            (y,) = failing(x)
            dependent, waiting = gated(y)[0], asyncio.ensure_future(y)
            await asyncio.sleep(0.01)
        with pytest.raises(pjrt.PjrtError, match="the handler gave up"):
            await waiting
        return y, dependent

    y, dependent = asyncio.run(await_failure())
    for wait in (y.synchronize, y.query, y.numpy, y.__dlpack__, lambda: asyncio.run(y.numpy_async())):
        with pytest.raises(pjrt.PjrtError, match="the handler gave up") as caught:
            wait()
        assert (caught.value.code, caught.value.name) == (13, "INTERNAL")
    for spoilt in (lambda: dependent, lambda: gated(y)[0], lambda: client.upload(y, client.devices[1])):
        with pytest.raises(pjrt.PjrtError, match="the handler gave up"):
            spoilt().numpy()
    assert gated(x)[0].numpy()[1] == 2


@pytest.mark.parametrize("impatient", [False, True])
def test_one_failed_replica_fails_the_run_and_does_not_end_the_process(plugin, handlers, impatient):
    """The plugin's own limit is too long to wait for. The impatient case shows that rtcore's replaces it."""
    source = """
        import asyncio, resource, sys, time, pytest
        from pjrt.support import LONG, VECTOR, all_reduce, custom_call, ramp, shut_gate, tensor
        from rtcore import pjrt
        if sys.argv[2] == "True":
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            pjrt._environment.ABORT_AFTER_SECONDS = 1
        client, kind = pjrt.Client(cpu_device_count=2), tensor([LONG])
        client.register_custom_call("gated_failure", sys.argv[1])
        failing = client.compile(custom_call("gated_failure", kind))
        reduction = client.compile(all_reduce([0, 1]).replace(VECTOR, kind), num_replicas=2)
        first, second = (client.upload(ramp(LONG), device) for device in client.devices)
        gave_up = lambda: pytest.raises(pjrt.PjrtError, match="the handler gave up")

        (failed,) = failing(first)
        with gave_up():
            failed.synchronize()
        with gave_up():
            reduction.replicated([[failed], [second]])
        assert reduction.replicated([[first], [second]])[1][0].numpy()[1] == 2

        with shut_gate(sys.argv[1]):
            _, (abandoned,) = reduction.replicated([failing(first), [second]])
        with gave_up():
            asyncio.run(abandoned.numpy_async())
        time.sleep(30 if sys.argv[2] == "True" else 1.5)
        print("alive")
        """
    flags = "--xla_cpu_collective_call_warn_stuck_timeout_seconds=0"
    done = run_python(source, handlers, impatient, env={"XLA_FLAGS": flags}, check=False)
    if impatient:
        assert "of 1 seconds exceeded" in done.stderr
    else:
        assert (done.returncode, done.stdout) == (0, "alive\n"), done.stderr
