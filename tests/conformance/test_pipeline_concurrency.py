"""Batching, the queue, and sharing a pipeline between tasks, threads and event loops."""

import asyncio
import gc
import random
import sys
import threading
import weakref

import pytest

import rtcore as rt
from conformance.pipeline_model import counts, held, is_answer, make, row, rows, start, until
from conformance.support import PATIENCE, Background, eventually, isolated, let_releases_happen


@pytest.fixture(params=["asyncio", "uvloop"])
def run(request):
    runner = asyncio.run if request.param == "asyncio" else pytest.importorskip("uvloop").run
    return lambda coroutine: runner(asyncio.wait_for(coroutine, 4 * PATIENCE))


def slot_threads():
    return {thread for thread in threading.enumerate() if thread.name.startswith("rtcore-pipeline")}


def test_an_idle_pipeline_launches_a_row_before_its_task_first_suspends(dev, run):
    async def main(pipe):
        call = pipe.infer(x=row(1))
        finished = call.send(None)
        assert counts(pipe, "batches", "queued") == (1, 0)
        await until(finished.done)
        with pytest.raises(StopIteration) as end:
            call.send(None)
        assert is_answer(end.value.value, row(1))

    with make(dev) as pipe:
        run(main(pipe))


def test_depth_batches_run_at_once_and_the_rows_that_wait_are_batched(dev, run):
    async def main(pipe):
        with held(dev) as arrivals:
            tasks = await start(*(pipe.infer(x=row(i)) for i in range(11)))
            await until(lambda: arrivals() == 3)
            assert counts(pipe, "in_flight", "queued") == (3, 8)
        for i, task in enumerate(tasks):
            assert is_answer(await task, row(i))

    with make(dev, depth=3) as pipe:
        run(main(pipe))
    assert pipe.stats()["batches_by_bucket"] == {1: 3, 4: 2}


def test_the_parts_of_a_split_batch_run_at_once(dev):
    with make(dev) as pipe:
        with held(dev) as arrivals:
            caller = Background(lambda: pipe.run(x=rows(14)))
            eventually(lambda: arrivals() == 2)
        assert is_answer(caller.result(), rows(14))


def test_batches_and_rows_take_turns_in_order_of_arrival_and_never_mix(dev):
    async def main(pipe):
        order = []

        async def ask(name, call, x):
            assert is_answer(await call(x=x), x)
            order.append(name)

        with held(dev):
            tasks = await start(
                ask("first", pipe.infer, row(0)),
                ask("batch 1", pipe.run_async, rows(2, 1)),
                ask("row 1", pipe.infer, row(3)),
                ask("batch 2", pipe.run_async, rows(2, 4)),
                ask("row 2", pipe.infer, row(6)),
            )
        await asyncio.gather(*tasks)
        assert order == ["first", "batch 1", "row 1", "row 2", "batch 2"]

    with make(dev, depth=1) as pipe:
        asyncio.run(main(pipe))
    assert counts(pipe, "batches") == (4,)


def test_a_bad_row_fails_alone(dev):
    async def main(pipe):
        bad = [{"x": rows(1)}, {"x": row(0).astype("float32")}, {"z": row(0)}]
        with held(dev):
            good = await start(pipe.infer(x=row(0)), pipe.infer(x=row(1)))
            failures = await asyncio.gather(*(pipe.infer(**inputs) for inputs in bad), return_exceptions=True)
            good += await start(pipe.infer(x=row(2)))
        assert list(map(type, failures)) == [ValueError, TypeError, TypeError]
        assert "infer takes one row" in str(failures[0])
        assert all(map(is_answer, await asyncio.gather(*good), rows(3)))

    with make(dev, depth=1) as pipe:
        asyncio.run(main(pipe))


def test_a_task_may_reuse_its_arrays_once_its_request_is_accepted(dev):
    async def main(pipe):
        batch, single = rows(11), row(5)
        with held(dev):
            tasks = await start(pipe.infer(x=single), pipe.run_async(x=batch), pipe.infer(x=single))
            batch[:] = single[:] = 0
        assert all(map(is_answer, await asyncio.gather(*tasks), [row(5), rows(11), row(5)]))

    with make(dev) as pipe:
        asyncio.run(main(pipe))


@pytest.mark.parametrize("max_queue", [0, 3])
def test_a_full_queue_refuses_until_there_is_room(dev, max_queue):
    async def main(pipe):
        with held(dev):
            tasks = await start(*(pipe.infer(x=row(i)) for i in range(2 + max_queue)))
            for call in (pipe.infer(x=row(0)), pipe.run_async(x=rows(2))):
                with pytest.raises(rt.OverloadedError, match=f"max_queue={max_queue}"):
                    await call
            with pytest.raises(rt.OverloadedError):
                pipe.run(x=rows(1))
        assert all(map(is_answer, await asyncio.gather(*tasks), rows(len(tasks))))
        assert is_answer(await pipe.run_async(x=rows(20)), rows(20))

    with make(dev, max_queue=max_queue) as pipe:
        asyncio.run(main(pipe))
    assert counts(pipe, "rejected", "completed") == (3, 3 + max_queue)


def test_a_caller_that_has_its_answer_finds_the_slot_free(dev):
    async def main(pipe):
        for i in range(30):
            assert is_answer(await pipe.infer(x=row(i)), row(i))
            assert is_answer(pipe.run(x=rows(5, i)), rows(5, i))

    with make(dev, depth=1, max_queue=0) as pipe:
        asyncio.run(main(pipe))


def test_a_blocking_run_inside_a_loop_whose_tasks_hold_every_slot(dev, run):
    async def main(pipe):
        tasks = await start(*(pipe.infer(x=row(i)) for i in range(9)))
        assert is_answer(pipe.run(x=rows(6), timeout=PATIENCE), rows(6))
        assert all(map(is_answer, await asyncio.gather(*tasks), rows(9)))

    with make(dev) as pipe:
        run(main(pipe))


@pytest.mark.parametrize("close_loop", [False, True])
def test_a_loop_that_stops_holds_up_nobody(dev, close_loop):
    loop = asyncio.new_event_loop()
    loop.set_exception_handler(lambda *_: None)
    with make(dev, depth=1) as pipe:
        with held(dev):
            tasks = loop.run_until_complete(start(*(pipe.infer(x=row(i)) for i in range(3))))
            if close_loop:
                loop.close()
        assert is_answer(asyncio.run(pipe.infer(x=row(7), timeout=PATIENCE)), row(7))
    if not close_loop:
        assert all(map(is_answer, loop.run_until_complete(asyncio.gather(*tasks)), rows(3)))
        loop.close()


def test_threads_and_loops_share_a_pipeline_through_timeouts_and_device_waits(dev):
    def blocking(seed):
        chance = random.Random(seed)
        for _ in range(40):
            x = rows(chance.randint(1, 10), chance.randrange(10**6))
            try:
                assert is_answer(pipe.run(x=x, timeout=chance.choice([None, None, 0, 0.001])), x)
            except TimeoutError:
                dev.synchronize(timeout=PATIENCE)

    async def client(seed):
        chance = random.Random(seed)
        for _ in range(20):
            first = chance.randrange(10**6)
            call, x = chance.choice(
                [(pipe.infer, row(first)), (pipe.run_async, rows(chance.randint(1, 10), first))]
            )
            try:
                async with asyncio.timeout(chance.choice([None, None, 0, 0.001])):
                    assert is_answer(await call(x=x), x)
            except TimeoutError:
                pass

    async def clients(seed):
        await asyncio.gather(*(client(seed + i) for i in range(5)))

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with make(dev) as pipe:
            callers = [Background(blocking, seed) for seed in range(3)]
            callers += [
                Background(asyncio.run, clients(10)),
                Background(pytest.importorskip("uvloop").run, clients(20)),
            ]
            for caller in callers:
                caller.result()
    finally:
        sys.setswitchinterval(interval)
    assert counts(pipe, "requests", "failed", "queued", "in_flight") == (320, 0, 0, 0)
    assert sum(counts(pipe, "completed", "cancelled", "timed_out")) == 320


@isolated
def test_ten_thousand_rows_with_a_tenth_cancelled_get_their_own_answers_in_flat_memory(dev):
    total, chance = 10_000, random.Random(0)

    async def wave(pipe, first):
        x = rows(total, first)
        doomed = chance.sample(range(total), total // 10)
        with held(dev):
            tasks = await start(*(pipe.infer(x=each) for each in x))
            assert counts(pipe, "in_flight", "queued") == (2, total - 2)
            for index in doomed[:500]:
                tasks[index].cancel()
        for index in doomed[500:]:  # these race with their batches
            tasks[index].cancel()
            await asyncio.sleep(0)
        await asyncio.wait(tasks)
        assert all(tasks[index].cancelled() for index in doomed[:500])
        for index in doomed:
            if tasks[index].cancelled():
                tasks[index] = None
        assert all(
            task is None or is_answer(task.result(), each) for task, each in zip(tasks, x, strict=True)
        )

    async def main(pipe):
        blocks = []
        for number in range(4):
            await wave(pipe, number * total)
            await until(lambda: counts(pipe, "in_flight") == (0,))
            gc.collect()
            blocks.append((sys.getallocatedblocks(), allocator.usage().allocations))
        assert blocks[-1][0] - blocks[1][0] < 200  # one object for each cancel would be 2,000
        assert blocks[-1][1] == blocks[0][1]

    dev.allocator = allocator = rt.TrackingAllocator(dev.allocator)
    with make(dev, buckets=(1, 16, 128), max_queue=total) as pipe:
        asyncio.run(main(pipe))
    assert sum(counts(pipe, "completed", "cancelled")) == 4 * total


# Closing


def test_close_drains_and_refuses_what_comes_later(dev):
    async def main(pipe):
        with held(dev):
            tasks = await start(*(pipe.infer(x=row(i)) for i in range(7)), pipe.run_async(x=rows(9)))
            with pytest.raises(TimeoutError):
                pipe.close(timeout=0.02)
            assert pipe.closed
            with pytest.raises(rt.ClosedError):
                await pipe.infer(x=row(0))
        pipe.close()  # blocks this loop, which the requests do not need
        assert counts(pipe, "completed", "in_flight") == (8, 0)
        assert all(map(is_answer, await asyncio.gather(*tasks), [*rows(7), rows(9)]))

    before = slot_threads()
    pipe = make(dev)
    asyncio.run(main(pipe))
    pipe.close()
    assert slot_threads() <= before
    assert "closed" in repr(pipe)
    for use in (lambda: pipe.run(x=rows(0)), pipe.__enter__):
        with pytest.raises(rt.ClosedError):
            use()


def test_aclose_drains_while_the_loop_runs(dev, run):
    async def main():
        async with make(dev) as pipe:
            with held(dev):
                *tasks, closing = await start(*(pipe.infer(x=row(i)) for i in range(5)), pipe.aclose())
                await asyncio.sleep(0.02)
                assert pipe.closed
                assert not closing.done()
            await closing
            assert counts(pipe, "completed") == (5,)
            assert all(map(is_answer, await asyncio.gather(*tasks), rows(5)))

    run(main())


@pytest.mark.parametrize("ending", ["close", "del"])
def test_its_threads_and_memory_go_with_it_but_not_from_under_the_device(dev, ending):
    upstream = dev.allocator
    dev.allocator = allocator = rt.TrackingAllocator(upstream)
    before = slot_threads()
    try:
        pipe = make(dev)
    finally:
        dev.allocator = upstream
    with held(dev):
        with pytest.raises(TimeoutError):
            pipe.run(x=rows(1), timeout=0)
        if ending == "del":
            reference, pipe = weakref.ref(pipe), None
            assert reference() is None
        let_releases_happen()
        assert allocator.usage().current_bytes > 0
    if ending == "close":
        pipe.close()
    eventually(lambda: slot_threads() <= before)
    eventually(lambda: allocator.usage().current_bytes == 0)
