"""Pipelines whose requests differ in length."""

import asyncio
import functools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rtcore as rt
from conformance.pipeline_model import counts, start
from conformance.support import Gate

MAX_ROWS, BUCKETS = 3, (4, 10)

SOURCE = """
// A block for each request. `rest` sums whatever the batch has beyond its requests.
extern "C" __global__ void scan(const int* x, const int* offsets, const short* w, const int* bias, int n,
                                int* running, int* total, int* rest) {
    int sum = bias[blockIdx.x], others = 0;
    for (int i = offsets[blockIdx.x]; i < offsets[blockIdx.x + 1]; ++i)
        running[i] = sum += x[i] * w[2 * i + 1];
    for (int i = offsets[gridDim.x]; i < n; ++i) others += x[i] != -7;
    total[blockIdx.x] = sum;
    rest[blockIdx.x] = others;
}"""


@functools.cache
def scan(dev):
    return dev.compile(SOURCE)["scan"]


@pytest.fixture(scope="module")
def pipe(dev):
    def forward(stream, n, x, x_offsets, w, bias, running, total, rest):
        assert (x.shape, w.shape, running.shape) == ((n,), (n, 2), (n,))
        assert (x_offsets.shape, x_offsets.dtype, bias.shape, total.shape) == ((4,), "int32", (3,), (3,))
        stream.launch(scan(dev), MAX_ROWS, 1, x, x_offsets, w, bias, n, running, total, rest)

    number = rt.Row((), "int32")
    inputs = {"x": rt.Ragged((), "int32", pad=-7), "w": rt.Ragged(2, "int16"), "bias": number}
    outputs = {"running": rt.Ragged((), "int32"), "total": number, "rest": number}
    with rt.Pipeline(
        dev, forward, inputs=inputs, outputs=outputs, buckets=BUCKETS, max_rows=MAX_ROWS, depth=1
    ) as pipeline:
        yield pipeline


def request(length, bias=0):
    x = np.arange(bias, bias + length, dtype="int32")
    return {"x": x, "w": np.full((length, 2), [0, 3], "int16"), "bias": bias}


def expected(one):
    return (one["bias"] + np.cumsum(3 * one["x"])).tolist(), one["bias"] + 3 * one["x"].sum(), 0


def batch_of(requests):
    return {name: [each[name] for each in requests] for name in ("x", "w", "bias")}


@settings(max_examples=25)
@given(st.lists(st.integers(0, 10), max_size=9))
def test_each_request_gets_its_own_part_of_a_packed_batch(pipe, lengths):
    requests = [request(length, 10 * index) for index, length in enumerate(lengths)]

    async def one_by_one():
        return await asyncio.gather(*(pipe.infer(**each) for each in requests))

    for whole in (pipe.run(**batch_of(requests)), asyncio.run(pipe.run_async(**batch_of(requests)))):
        assert type(whole["running"]) is list
        found = zip([part.tolist() for part in whole["running"]], whole["total"], whole["rest"], strict=True)
        assert list(found) == list(map(expected, requests))
    found = [(each["running"].tolist(), each["total"], each["rest"]) for each in asyncio.run(one_by_one())]
    assert found == list(map(expected, requests))


@pytest.mark.parametrize(
    ("lengths", "by_bucket", "padding"),
    [([1, 3], (1, 0), 0), ([1, 1, 1, 1], (2, 0), 4), ([6, 5, 5], (0, 2), 4), ([0], (1, 0), 4)],
)
def test_buckets_count_elements_and_max_rows_requests(pipe, lengths, by_bucket, padding):
    def figures():
        stats = pipe.stats()
        return np.array([*stats["batches_by_bucket"].values(), stats["rows"], stats["padded_rows"]])

    async def main():
        async with pipe.paused():
            tasks = await start(*(pipe.infer(**request(length)) for length in lengths))
        await asyncio.gather(*tasks)

    for send in (lambda: pipe.run(**batch_of(list(map(request, lengths)))), lambda: asyncio.run(main())):
        before = figures()
        send()
        assert (figures() - before).tolist() == [*by_bucket, sum(lengths), padding]


@pytest.mark.parametrize(
    ("change", "error", "text"),
    [
        (request(11), ValueError, "'x' has 11 elements.*, and the largest bucket holds 10"),
        ({"w": np.ones((3, 2), "int16")}, ValueError, "'w' has 3 elements.* and 'x' has 2"),
        ({"w": np.ones((11, 2), "int16")}, ValueError, "'w' has 11 elements.* and 'x' has 2"),
        ({"w": np.ones(2, "int16")}, ValueError, r"\(length, 2\), not \(2,\)"),
        ({"x": np.ones(2)}, TypeError, "must be int32"),
    ],
)
def test_a_bad_request_fails_alone(pipe, change, error, text):
    async def main():
        async with pipe.paused():
            tasks = await start(*(pipe.infer(**each) for each in (good, good | change, good)))
        with pytest.raises(error, match=text):
            await tasks[1]
        assert [(await task)["total"] for task in tasks[::2]] == [expected(good)[1]] * 2

    good = request(2, 5)
    asyncio.run(main())
    before = counts(pipe, "requests")
    with pytest.raises(error, match=text):
        pipe.run(**batch_of([good, good | change]))
    with pytest.raises(TypeError, match="a list of arrays"):
        pipe.run(**batch_of([good]) | {"x": 5})
    assert counts(pipe, "requests") == before


@pytest.mark.parametrize("first", [[0], np.int32([0])])
def test_a_busy_pinned_buffer_anywhere_in_a_list_blocks_neither_a_timeout_nor_the_loop(dev, s, pipe, first):
    pinned, source = dev.pinned(2, "int32"), dev.upload(request(2)["x"])
    batch = batch_of([request(1), request(2)]) | {"x": [first, pinned]}

    async def main():
        with Gate(s):
            s.copy(pinned, source)
            with pytest.raises(TimeoutError):
                pipe.run(**batch, timeout=0.01)
            (task,) = await start(pipe.run_async(**batch))
        assert (await task)["total"].tolist() == [0, 3]

    asyncio.run(main())


def test_offsets_follow_their_input_for_a_forward_without_the_names(cpu):
    layouts = {"inputs": {"x": rt.Ragged((), "int8")}, "outputs": {"y": rt.Row((), "int32")}}
    with rt.Pipeline(cpu, lambda s, n, a, b, c: s.copy(c, b[1:]), **layouts, max_rows=4) as pipeline:
        assert pipeline.run(x=[[1, 2], [], [3]])["y"].tolist() == [2, 2, 3]
