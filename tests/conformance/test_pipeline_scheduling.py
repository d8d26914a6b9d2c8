"""Rows that wait for a fuller batch, pauses, and what a pipeline keeps alive."""

import asyncio
import gc
import threading
import time
import weakref

import numpy as np
import pytest

import rtcore as rt
from conformance.pipeline_model import counts, held, is_answer, make, row, rows, start, until
from conformance.support import (
    PATIENCE,
    Background,
    Gate,
    eventually,
    let_releases_happen,
    press_ctrl_c_during,
)

INT = rt.Row((), "int32")
STEPS = 12


async def each_in_a_loop(ask):
    async def client(number):
        for _ in range(STEPS):
            await ask(number)

    await asyncio.gather(*map(client, range(8)))


async def all_gathered(ask):
    for _ in range(STEPS):
        await asyncio.gather(*map(ask, range(8)))


@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize("clients", [each_in_a_loop, all_gathered])
def test_clients_in_lockstep_come_to_share_a_batch(dev, clients, depth):
    async def ask(number):
        assert is_answer(await asyncio.wait_for(pipe.infer(x=row(number)), PATIENCE), row(number))

    with make(dev, after=lambda s: s.call(time.sleep, 0.005), buckets=(1, 7, 8), depth=depth) as pipe:
        for _ in range(10):  # a machine that stalls the loop splits a batch, as it should
            before = pipe.stats()["batches_by_bucket"][8]
            asyncio.run(clients(ask))
            if pipe.stats()["batches_by_bucket"][8] - before >= STEPS - 3:
                return
    pytest.fail(str(pipe.stats()["batches_by_bucket"]))


def test_a_lone_client_is_launched_at_once_every_time(dev):
    async def main(pipe):
        for number in range(1, 6):
            call = pipe.infer(x=row(number))
            finished = call.send(None)
            assert counts(pipe, "batches", "queued") == (number, 0)
            await until(finished.done)
            with pytest.raises(StopIteration):
                call.send(None)

    with make(dev) as pipe:
        asyncio.run(main(pipe))


@pytest.mark.parametrize("ending", ["wait", "close"])
def test_a_row_that_is_held_back_does_not_depend_on_its_loop(dev, ending):
    async def main(pipe):
        async with pipe.paused():
            (other,) = await start(pipe.infer(x=row(0)))
            first = asyncio.ensure_future(blocker(pipe))
            await asyncio.sleep(0)
        await asyncio.gather(other, first)

    async def blocker(pipe):
        await pipe.infer(x=row(1))
        call = pipe.infer(x=row(2))  # it waits for the other task, which does not come back
        call.send(None)
        if ending == "close":
            pipe.close(timeout=PATIENCE)
        eventually(lambda: counts(pipe, "completed") == (3,))
        call.close()

    with make(dev) as pipe:
        asyncio.run(main(pipe))


def test_max_delay_holds_a_batch_until_it_is_full_or_closed(dev):
    async def main(pipe):
        tasks = await start(*(pipe.infer(x=row(i)) for i in range(3)))
        assert is_answer(pipe.run(x=rows(2)), rows(2))
        assert counts(pipe, "batches", "queued") == (1, 3)
        tasks += await start(*(pipe.infer(x=row(i)) for i in range(3, 5)))
        await asyncio.gather(*tasks[:4])
        assert counts(pipe, "batches", "queued") == (2, 1)
        await pipe.aclose()
        assert all(map(is_answer, await asyncio.gather(*tasks), rows(5)))

    with make(dev, max_delay=1000, max_queue=0) as pipe:
        asyncio.run(asyncio.wait_for(main(pipe), PATIENCE))


def test_max_delay_runs_out_while_the_loop_is_blocked(dev):
    async def main(pipe):
        (task,) = await start(pipe.infer(x=row(0)))
        eventually(lambda: counts(pipe, "completed") == (1,))
        assert is_answer(await task, row(0))

    with make(dev, max_delay=0.15) as pipe:
        asyncio.run(main(pipe))
    assert pipe.stats()["histograms"]["queue"]["sum"] >= 0.15


# Pauses


def test_a_pause_waits_for_running_requests_and_holds_the_rest(dev):
    def pause():
        with pipe.paused():
            assert counts(pipe, "completed", "in_flight", "queued") == (1, 0, 1)
            with pytest.raises(TimeoutError):
                pipe.run(x=rows(1), timeout=0.01)
            with pytest.raises(rt.Error, match="would wait for ever"):
                pipe.run(x=rows(1))

    with make(dev, depth=1) as pipe:
        with held(dev):
            split = Background(lambda: pipe.run(x=rows(14)))
            eventually(lambda: counts(pipe, "requests") == (1,))
            later = Background(lambda: pipe.run(x=rows(2)))
            eventually(lambda: counts(pipe, "requests") == (2,))
            pauser = Background(pause)
            eventually(lambda: is_paused(pipe))
        pauser.result()
        assert is_answer(split.result(), rows(14))
        assert is_answer(later.result(), rows(2))


def is_paused(pipe):
    return any(type(each).__name__ == "Pause" for each in gc.get_referrers(pipe))


@pytest.mark.parametrize("in_task", [False, True])
def test_requests_wait_for_weights_that_are_still_being_copied(dev, s, in_task):
    weights, new = dev.upload(np.int32([1, 1])), dev.upload(np.int32([2, 2]))

    async def main(pipe):
        async def swap():
            gate = Gate(s)
            s.copy(weights, new)
            threading.Timer(0.05, gate.open).start()
            return await start(pipe.run_async(x=[0] * 5))

        if in_task:
            async with pipe.paused():
                (task,) = await swap()
        else:
            with pipe.paused():
                (task,) = await swap()
        assert (await task)["y"].tolist() == [2] * 5

    with rt.check_races():
        forward = lambda stream, n, x, y: stream.copy(y, weights)  # noqa: E731
        with rt.Pipeline(dev, forward, inputs={"x": INT}, outputs={"y": INT}, buckets=2) as pipe:
            assert pipe.run(x=[0])["y"] == [1]
            asyncio.run(main(pipe))


def test_a_pause_that_is_cancelled_or_interrupted_is_over(dev):
    async def pause():
        async with pipe.paused():
            raise AssertionError

    async def main():
        with held(dev):
            first, pauser = await start(pipe.infer(x=row(0)), pause())
            press_ctrl_c_during(pipe.paused().__enter__)
            pauser.cancel()
        assert is_answer(await first, row(0))
        assert is_answer(await pipe.infer(x=row(1), timeout=PATIENCE), row(1))

    with make(dev) as pipe:
        asyncio.run(main())


def test_pauses_nest_and_a_close_inside_one_loses_nothing(dev):
    async def main(pipe):
        with pipe.paused():
            with pipe.paused():
                tasks = await start(pipe.infer(x=row(0)), pipe.infer(x=row(1)))
                with pytest.raises(rt.OverloadedError, match="paused"):
                    await pipe.infer(x=row(2))
            pipe.close()
            assert counts(pipe, "batches", "queued") == (0, 2)
        assert all(map(is_answer, await asyncio.gather(*tasks), rows(2)))
        with pytest.raises(rt.ClosedError), pipe.paused():
            pass

    with make(dev, max_queue=2) as pipe:
        asyncio.run(main(pipe))


# Lifetimes


class Thing:
    def after(self, stream):
        pass


@pytest.mark.parametrize("way", ["forward", "keep"])
def test_it_holds_forward_and_keep_until_its_last_batch_even_in_a_cycle(dev, way):
    thing = Thing()
    thing.pipe = make(dev, after=thing.after) if way == "forward" else make(dev, keep=[thing])
    ended = threading.Event()
    thing.marker = np.frombuffer(payload := type("Payload", (bytearray,), {})(1), "uint8")
    weakref.finalize(payload, ended.set)
    with held(dev):
        with pytest.raises(TimeoutError):
            thing.pipe.run(x=rows(1), timeout=0)
        del thing, payload
        gc.collect()
        let_releases_happen()
        assert not ended.is_set()
    eventually(lambda: gc.collect() is None or ended.is_set())


def test_a_buffer_in_keep_outlives_its_close(dev):
    allocator = rt.TrackingAllocator(dev.allocator)
    upstream, dev.allocator = dev.allocator, allocator
    try:
        weights = dev.empty(1024)
    finally:
        dev.allocator = upstream
    with make(dev, keep=[weights]):
        weights.close()
        let_releases_happen()
        assert allocator.usage().current_bytes == 1024
    eventually(lambda: allocator.usage().current_bytes == 0)
    with pytest.raises(rt.ClosedError, match="keep names a closed Buffer"):
        make(dev, keep=[weights])
