"""What a pipeline builds, what it accepts, and what it answers."""

import asyncio
import gc
import json
import pickle

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rtcore as rt
import simcuda
from conformance.pipeline_model import WIDTH, counts, is_answer, kernels, make, row, rows, start
from conformance.support import Gate, eventually, needs_simulator
from rtcore._native import _base

INT = rt.Row((), "int32")


def identity(stream, n, x, y):
    stream.copy(y, x)


def echo(dev, layout, **options):
    return rt.Pipeline(
        dev, identity, inputs={"x": layout}, outputs={"y": layout}, **{"buckets": (2,), **options}
    )


@pytest.fixture(scope="module")
def pipe(dev):
    with make(dev) as pipeline:
        yield pipeline


@pytest.fixture(scope="module")
def summing(dev):
    def forward(stream, n, x, y):
        stream.launch(kernels(dev)["total"], n, 1, x, 2 * n, y)
        stream.fill(x, 12345)  # an input is the model's to overwrite

    inputs = {"x": rt.Row(2, "int32", pad=-7)}
    with rt.Pipeline(dev, forward, inputs=inputs, outputs={"y": INT}, buckets=(2, 5, 9), depth=1) as pipeline:
        yield pipeline


# Building


def test_each_slot_warms_up_and_captures_each_bucket_largest_first(dev):
    calls, streams = [], []

    def forward(stream, n, x, y):
        assert (x.shape, y.shape, x.device, rt.current_stream()) == ((n, 2), (n,), dev, stream)
        calls.append((n, stream.capturing, gc.isenabled()))
        streams.append(stream)

    layouts = {"inputs": {"x": rt.Row(2, "int8")}, "outputs": {"y": INT}}
    with rt.Pipeline(dev, forward, **layouts, buckets=[4, 1, 16, 4], depth=2) as pipeline:
        pipeline.run(x=np.zeros((40, 2), "int8"))
    assert calls == [(n, capturing, not capturing) for n in (16, 4, 1) for capturing in (False, True)] * 2
    assert len(set(streams[:6])) == len(set(streams[6:])) == 1
    assert streams[0] is not streams[6]
    assert gc.isenabled()


def test_a_slots_buckets_share_temporaries_and_slots_do_not(dev):
    places = {}

    def forward(stream, n, x, y):
        temporary = stream.empty((n, 1024), "float32")
        if stream.capturing:
            places.setdefault(stream, []).append(temporary.ptr)

    with rt.Pipeline(dev, forward, inputs={"x": INT}, outputs={"y": INT}, buckets=(1, 4, 16), depth=3):
        starts = sorted(largest for largest, *_ in places.values())
        assert all(
            largest <= each < largest + 16 * 4096 for largest, *rest in places.values() for each in rest
        )
        assert len(starts) == 3
        assert min(np.diff(starts)) >= 16 * 4096


@pytest.mark.parametrize("capturing", [False, True])
def test_an_exception_in_forward_comes_out_and_leaves_nothing_behind(dev, capturing):
    def forward(stream, n, x, y):
        if stream.capturing == capturing:
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError, match=f"n=16, during the {'capture' if capturing else 'warm-up'}"):
        rt.Pipeline(dev, forward, inputs={"x": INT}, outputs={"y": INT})
    assert gc.isenabled()
    dev.synchronize()


@pytest.mark.parametrize("take", [rt.Stream.empty, rt.Stream.scratch])
def test_a_slot_keeps_the_temporaries_of_its_largest_bucket_and_no_more(dev, take):
    def forward(stream, n, x, y):
        for _ in range(3):
            with take(stream, (n, 1 << 16)) as temporary:
                stream.fill(temporary, 0)

    upstream = dev.allocator
    dev.allocator = allocator = rt.TrackingAllocator(upstream)
    try:
        pipeline = rt.Pipeline(dev, forward, inputs={"x": INT}, outputs={"y": INT}, buckets=(1, 4, 7, 8))
    finally:
        dev.allocator = upstream
    with pipeline:
        eventually(lambda: allocator.usage().current_bytes // (1 << 16) == pipeline.depth * 8)


@pytest.mark.parametrize("other", [lambda dev: dev.stream(), lambda dev: dev.default_stream])
def test_work_that_misses_the_capture_is_refused(dev, other):
    side = other(dev)

    def forward(stream, n, x, y):
        if stream.capturing:  # in the warm-up it would race
            side.copy(y, x)

    with pytest.raises(rt.CaptureError, match="outside the capture"):
        rt.Pipeline(dev, forward, inputs={"x": INT}, outputs={"y": INT})


@pytest.mark.parametrize(
    "give", [lambda y: y, lambda y: y[1:], lambda y: {"y": y.view("uint8")}, lambda y: (None, np.True_)]
)
def test_forward_may_return_its_outputs(dev, give):
    def forward(stream, n, x, y):
        stream.copy(y, x)
        return give(y)

    with rt.Pipeline(dev, forward, inputs={"x": INT}, outputs={"y": INT}, buckets=2, depth=1) as pipeline:
        assert pipeline.run(x=[3])["y"] == [3]


def test_the_model_outlives_the_users_references_to_it(dev):
    weights = [dev.upload(np.int32([5, 6]))]

    def forward(stream, n, x, y):
        stream.copy(y, weights[0])

    with rt.Pipeline(dev, forward, inputs={"x": INT}, outputs={"y": INT}, buckets=2) as pipeline:
        weights.pop().close()
        others = [dev.zeros(2, "int32") for _ in range(4)]
        assert pipeline.run(x=[0, 0])["y"].tolist() == [5, 6]
        del others


def by_name(stream, n, y, *, b, a):
    stream.copy(y, b)


def by_position(s, rows, first, second, out):
    s.copy(out, second)


def by_any_name(stream, n, **buffers):
    stream.copy(buffers["y"], buffers["b"])


@pytest.mark.parametrize("forward", [by_name, by_position, by_any_name, lambda *args: by_position(*args)])
def test_buffers_go_by_name_where_forward_has_the_names_and_else_in_order(cpu, forward):
    with rt.Pipeline(cpu, forward, inputs={"a": INT, "b": INT}, outputs={"y": INT}, buckets=1) as pipeline:
        assert pipeline.run(b=[2], a=[1])["y"] == [2]


@pytest.mark.parametrize("name", ["self", "n", "input.1", "entrée"])
def test_an_input_can_have_any_other_name(cpu, name):
    def forward(stream, size, x, y):
        stream.copy(y, x)

    with rt.Pipeline(cpu, forward, inputs={name: INT}, outputs={"timeout": INT}, buckets=1) as pipeline:
        assert pipeline.run(**{name: [4]})["timeout"] == [4]
        assert asyncio.run(pipeline.infer(**{name: 4}))["timeout"] == 4


async def asynchronous(stream, n, x, y):
    pass


async def yielding(stream, n, x, y):
    yield


@pytest.mark.parametrize(
    ("change", "error", "text"),
    [
        ({"device": "cpu"}, TypeError, "rt.device"),
        ({"forward": 3}, TypeError, "function"),
        ({"forward": asynchronous}, TypeError, "plain function"),
        ({"forward": lambda stream, x, y: None}, TypeError, r"\(stream, n, x, y\)"),
        ({"forward": lambda stream, n, y, other: None}, TypeError, "y in the place of x"),
        ({"forward": lambda stream, n, x, y: stream.empty(4)}, TypeError, "into the output buffers"),
        ({"forward": lambda stream, n, x, y: x}, TypeError, "into the output buffers"),
        ({"forward": lambda stream, n, x, y: {"y": stream.empty(4)}}, TypeError, "into the output buffers"),
        ({"forward": lambda stream, n, x, y: (y, np.ones(n))}, TypeError, "into the output buffers"),
        ({"forward": lambda *arguments: asynchronous(*arguments)}, TypeError, "plain function"),
        ({"forward": yielding}, TypeError, "plain function"),
        ({"inputs": {}}, ValueError, "at least one input"),
        ({"inputs": [INT]}, TypeError, "map names"),
        ({"inputs": {1: INT}}, TypeError, "string"),
        ({"inputs": {"x": (3, "int32")}}, TypeError, "rt.Row"),
        ({"inputs": {"timeout": INT}}, ValueError, "'timeout' cannot be an input"),
        ({"inputs": {"_x": INT}}, ValueError, "'_x' cannot be an input"),
        ({"outputs": {"x": INT}}, ValueError, "both"),
        ({"buckets": ()}, ValueError, "at least one bucket"),
        ({"buckets": (0, 1)}, ValueError, "bucket must be 1 to"),
        ({"buckets": (1.5,)}, TypeError, "integer"),
        ({"buckets": range(1, 10**12)}, ValueError, "at most 1024"),
        ({"depth": 0}, ValueError, "depth must be 1 to 64"),
        ({"depth": True}, TypeError, "integer"),
        ({"max_queue": -1}, ValueError, "max_queue"),
        ({"max_queue": None}, TypeError, "max_queue"),
        ({"max_delay": -1}, ValueError, "max_delay"),
        ({"max_delay": float("nan")}, ValueError, "max_delay"),
        ({"max_delay": "1"}, TypeError, "max_delay"),
        ({"priority": 0.5}, TypeError, "priority"),
        ({"keep": np.ones(2)}, TypeError, "keep must be a list"),
        ({"max_rows": 4}, ValueError, "max_rows is for ragged"),
        ({"inputs": {"x": rt.Ragged((), "int32")}}, ValueError, "needs max_rows"),
        ({"inputs": {"x": rt.Ragged((), "int32")}, "max_rows": 0}, ValueError, "max_rows must be"),
        ({"inputs": {"x": rt.Ragged((), "int32"), "x_offsets": INT}}, ValueError, "is taken"),
        ({"outputs": {"y": rt.Ragged((), "int32")}}, ValueError, "needs a ragged input"),
    ],
)
def test_bad_settings_are_refused(cpu, change, error, text):
    with pytest.raises(error, match=text):
        rt.Pipeline(
            **{"device": cpu, "forward": identity, "inputs": {"x": INT}, "outputs": {"y": INT}, **change}
        )


@pytest.mark.parametrize(
    ("shape", "dtype", "pad", "error"),
    [
        (0, "int8", 0, ValueError),
        ((2, -1), "int8", 0, ValueError),
        ((1,) * 40, "int8", 0, ValueError),
        ((2**30, 2**30), "int8", 0, ValueError),
        (2.0, "int8", 0, TypeError),
        (None, "int8", 0, TypeError),
        (2, object, 0, TypeError),
        (2, None, 0, TypeError),
        (2, "no such type", 0, TypeError),
        (2, "int8", 300, OverflowError),
        (2, "uint64", -1, OverflowError),
        (2, "int64", 10**30, OverflowError),
        (2, "float16", 1e9, OverflowError),
        (2, bool, 2, OverflowError),
        (2, "S1", b"ab", TypeError),
        (2, "int8", 0.5, TypeError),
        (2, "float32", "1", TypeError),
        (2, "float32", None, TypeError),
        (2, "int8", [1, 2], ValueError),
        (2, "i1,f4", (1,), ValueError),
        (2, "i1,f4", (300, 0.0), OverflowError),
        (2, "i1,f4", (0.5, 0.0), TypeError),
        (2, "i1,(2,)f4", (1, [1, 2, 3]), ValueError),
    ],
)
def test_bad_rows_are_refused(shape, dtype, pad, error):
    with pytest.raises(error):
        rt.Row(shape, dtype, pad=pad)


def test_rows_are_values():
    layout = rt.Row([2, 3], ">f4", pad=-np.inf)
    assert (layout.shape, layout.dtype, layout.pad, layout.nbytes) == ((2, 3), np.float32, -np.inf, 24)
    assert repr(layout) == "rtcore.Row((2, 3), 'float32', pad=-inf)"
    assert {pickle.loads(pickle.dumps(layout))} == {layout}
    assert layout != rt.Row((2, 3), "float32")
    assert rt.Row(np.array(3), "int8").shape == (3,)


@pytest.mark.parametrize("kind", [rt.Row, rt.Ragged])
@pytest.mark.parametrize(
    ("dtype", "pad"),
    [
        ([("slot", "i4"), ("gain", "f4")], (-1, 0.5)),
        (np.dtype([("a", "i1"), ("b", "f8", (2,)), ("c", [("d", "u2")])], align=True), (1, [2, 3], (4,))),
    ],
)
def test_a_structured_row_takes_the_pad_that_it_prints(kind, dtype, pad):
    layout = kind(2, dtype, pad=pad)
    assert layout.pad == np.array(pad, dtype)
    assert eval(repr(layout), {"rtcore": rt}) == layout == kind(2, dtype, pad=layout.pad)
    assert rt.Row(2, dtype, pad=pad) != rt.Ragged(2, dtype, pad=pad)


def test_its_streams_have_its_priority(dev):
    seen, granted = set(), dev.stream(priority=-1).priority
    with make(dev, after=lambda stream: seen.add(stream.priority), priority=-1, buckets=1):
        assert seen == {granted}


def test_it_describes_itself(dev, pipe):
    assert (pipe.device, pipe.buckets, pipe.depth, pipe.max_queue) == (dev, (1, 4), 2, 1024)
    assert pipe.inputs == {"x": rt.Row(WIDTH, "int32")}
    assert list(pipe.outputs) == ["y"]
    assert repr(pipe) == f"<rtcore.Pipeline on {dev} (x) -> (y), buckets (1, 4), depth 2>"


def test_one_that_was_never_set_up_is_harmless():
    blank = rt.Pipeline.__new__(rt.Pipeline)
    with pytest.raises(rt.ClosedError):
        blank.run(x=1)
    blank.close()
    asyncio.run(blank.aclose())
    assert "not set up" in repr(blank)


# Answers


@pytest.mark.parametrize("count", [0, 1, 2, 4, 5, 8, 23])
def test_a_batch_of_any_size(pipe, count):
    assert is_answer(pipe.run(x=rows(count)), rows(count))
    assert is_answer(asyncio.run(pipe.run_async(x=rows(count, 7))), rows(count, 7))


def test_several_inputs_and_outputs(dev):
    def forward(stream, n, image, label, flag, same_image, doubled, same_flag):
        stream.copy(same_image, image)
        stream.launch(kernels(dev)["affine"], n, 1, label, doubled)
        stream.copy(same_flag, flag)

    image, flag = rt.Row((2, 3, 5), "float16"), rt.Row(1, bool)
    inputs = {"image": image, "label": INT, "flag": flag}
    outputs = {"same_image": image, "doubled": INT, "same_flag": flag}
    images = np.random.default_rng(0).normal(size=(7, 2, 3, 5)).astype("float16")
    labels, flags = np.arange(7, dtype="int32"), np.arange(7).reshape(7, 1) % 2 == 0
    with rt.Pipeline(dev, forward, inputs=inputs, outputs=outputs, buckets=(2, 4)) as pipeline:
        whole = pipeline.run(label=labels, flag=flags, image=images)
        single = asyncio.run(pipeline.infer(label=labels[2], flag=flags[2], image=images[2]))
        with pytest.raises(ValueError, match="'label' has 6 rows and 'image' has 7"):
            pipeline.run(label=labels[:6], flag=flags, image=images)
    for name, expected in zip(outputs, (images, 2 * labels + 1, flags), strict=True):
        np.testing.assert_array_equal(whole[name], expected, strict=True)
        np.testing.assert_array_equal(single[name], np.asarray(expected[2]), strict=True)


@pytest.mark.parametrize(
    ("dtype", "pad"),
    [
        ("float32", np.nan),
        (ml_dtypes.bfloat16, 1.5),
        ("complex128", 1j),
        ("uint64", 2**63),
        ("i1,f8", 0),
        ("S3", b"a"),
        (bool, 1),
    ],
)
def test_padding_of_any_dtype(dev, dtype, pad):
    def forward(stream, n, x, y):
        stream.copy(y[0], x[n - 1])

    layout = rt.Row(3, dtype, pad=pad)
    with rt.Pipeline(
        dev, forward, inputs={"x": layout}, outputs={"y": layout}, buckets=4, depth=1
    ) as pipeline:
        pipeline.run(x=np.ones((4, 3), dtype))
        found = pipeline.run(x=np.ones((1, 3), dtype))["y"]
    assert found.dtype == np.dtype(dtype)
    assert found.tobytes() == np.array([pad] * 3, dtype).tobytes()


@settings(max_examples=25)
@given(st.lists(st.integers(1, 21), min_size=1, max_size=6))
def test_a_bucket_holds_only_its_own_rows_and_padding(summing, sizes):
    for size in sizes:
        x = np.arange(1000 * size, 1002 * size, dtype="int32").reshape(size, 2)
        expected = []
        for part in (x[first : first + 9] for first in range(0, size, 9)):
            bucket = min(each for each in (2, 5, 9) if each >= len(part))
            expected += [part.sum() - 7 * 2 * (bucket - len(part))] * len(part)
        assert summing.run(x=x)["y"].tolist() == expected


def test_what_forward_leaves_unwritten_is_padding_and_not_an_earlier_answer(dev):
    def forward(stream, n, x, y):
        stream.launch(kernels(dev)["copy_positive"], n, 1, x, y)

    outputs = {"y": rt.Row((), "int32", pad=-1)}
    with rt.Pipeline(dev, forward, inputs={"x": INT}, outputs=outputs, depth=1) as pipeline:
        assert pipeline.run(x=[7, 8, 9])["y"].tolist() == [7, 8, 9]
        assert pipeline.run(x=[0, 5])["y"].tolist() == [-1, 5]


def test_results_are_the_callers_own(dev):
    with make(dev, depth=1) as pipeline:
        results = [pipeline.run(x=rows(2, first)) for first in range(3)]
        results.append(asyncio.run(pipeline.infer(x=row(9))))
    assert all(map(is_answer, results, [rows(2, 0), rows(2, 1), rows(2, 2), row(9)]))
    assert all(result["y"].flags.owndata and result["y"].flags.writeable for result in results)


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    "disguise",
    [
        np.asfortranarray,
        lambda x: x[::-1].copy()[::-1],
        lambda x: np.repeat(x, 2, axis=1)[:, ::2],
        lambda x: x.astype(">i4"),
        lambda x: np.frombuffer(b"?" + x.tobytes(), "int32", offset=1).reshape(x.shape),
        lambda x: pickle.loads(pickle.dumps(x)),
        lambda x: x.view(np.recarray),
        read_only,
        memoryview,
        list,
        np.ndarray.tolist,
    ],
)
def test_inputs_in_any_layout(pipe, disguise):
    assert is_answer(pipe.run(x=disguise(rows(6))), rows(6))


def test_python_numbers_take_the_rows_dtype(cpu):
    with echo(cpu, rt.Row(2, "float32")) as pipeline:
        assert pipeline.run(x=[[1, 2.5]])["y"].tolist() == [[1, 2.5]]
        assert pipeline.run(x=[])["y"].shape == (0, 2)
        with pytest.raises(ValueError, match=r"not \(0,\)"):
            asyncio.run(pipeline.infer(x=[]))


@pytest.mark.parametrize(
    ("dtype", "fitting", "too_large"),
    [
        ("uint64", [2**64 - 1, 1], [2**63, -1]),
        ("int64", [2**63 - 1, -(2**63)], [2**63, 1]),
        ("float32", [2**100, 0.5], [2**200, 0.5]),
        ("float64", [-(2**100), 1], [2**2000]),
        (bool, [1, 0, True], [1, 2]),
    ],
)
def test_python_numbers_arrive_exactly_or_overflow(cpu, dtype, fitting, too_large):
    with echo(cpu, rt.Row((), dtype), depth=1) as pipeline:
        assert pipeline.run(x=fitting)["y"].tolist() == fitting
        with pytest.raises(OverflowError, match=r"'x' has .* out of range"):
            pipeline.run(x=too_large)


def endless():
    nest = []
    nest += [nest, nest]
    return nest


@pytest.mark.parametrize(
    ("inputs", "error", "text"),
    [
        ({}, TypeError, "'x' is missing"),
        ({"z": rows(1)}, TypeError, "no input 'z'; this pipeline takes 'x'"),
        ({"x": rows(1), "z": rows(1)}, TypeError, "no input 'z'"),
        ({"x": rows(1).astype("int64")}, TypeError, "'x' must be int32, not int64"),
        ({"x": list(rows(2).astype("int64"))}, TypeError, "'x' must be int32, not int64"),
        ({"x": rows(1).astype(object)}, TypeError, "not object"),
        ({"x": None}, TypeError, "not NoneType"),
        ({"x": "abc"}, TypeError, "not str"),
        ({"x": [[1.5, 2, 3]]}, TypeError, "must be int32"),
        ({"x": [[1, 2, 2**31]]}, OverflowError, "2147483648"),
        ({"x": [[1, 2, 3], [4]]}, ValueError, "not a regular array"),
        ({"x": endless()}, ValueError, "not a regular array"),
        ({"x": row(0)}, ValueError, r"\(rows, 3\), not \(3,\). Add a first axis"),
        ({"x": np.int32(1)}, ValueError, r"not \(\)"),
        ({"x": np.zeros((2, 4), "int32")}, ValueError, r"not \(2, 4\)"),
        ({"x": np.zeros((2, 3, 1), "int32")}, ValueError, "shape"),
        ({"x": rows(1), "timeout": -1}, ValueError, "timeout"),
        ({"x": rows(1), "timeout": "1"}, TypeError, "timeout"),
    ],
)
def test_a_bad_request_is_refused_before_anything_is_queued(pipe, inputs, error, text):
    before = counts(pipe, "requests", "batches")
    with pytest.raises(error, match=text):
        pipe.run(**inputs)
    with pytest.raises(error, match=text):
        asyncio.run(pipe.run_async(**inputs))
    assert counts(pipe, "requests", "batches") == before


def test_a_pinned_buffer_is_read_once_its_queued_work_is_done(dev, s, pipe):
    async def main():
        with Gate(s):
            s.copy(pinned, source)
            with pytest.raises(TimeoutError):
                pipe.run(x=pinned, timeout=0.01)
            with pytest.raises(TimeoutError):
                await pipe.infer(x=pinned[1], timeout=0.01)
            tasks = await start(pipe.infer(x=pinned[1]), pipe.run_async(x=[pinned[0], pinned[1]]))
        assert all(map(is_answer, await asyncio.gather(*tasks), [row(1), rows(2)]))

    pinned, source = dev.pinned((2, WIDTH), "int32"), dev.upload(rows(2))
    asyncio.run(main())
    assert is_answer(pipe.run(x=pinned), rows(2))


def test_host_tensors_are_inputs(dev):
    torch = pytest.importorskip("torch")
    values = torch.arange(6, dtype=torch.bfloat16).reshape(3, 2)
    with echo(dev, rt.Row(2, torch.bfloat16)) as pipeline:
        for x in (values, list(values), values.T.contiguous().T):
            assert pipeline.run(x=x)["y"].astype("float32").tolist() == values.tolist()
        assert asyncio.run(pipeline.infer(x=values[1]))["y"].astype("float32").tolist() == [2, 3]
        with pytest.raises(TypeError, match="must be bfloat16, not float32"):
            pipeline.run(x=values.float())


def test_a_buffer_is_not_an_input(dev, pipe):
    for x in (dev.upload(rows(1)), [dev.upload(row(0))]):
        with pytest.raises(TypeError, match=r"\.numpy\(\)"):
            pipe.run(x=x)


def test_stats(dev):
    with make(dev) as pipeline:
        assert pipeline.stats()["latency_ms"] == {"p50": None, "p90": None, "p99": None, "max": None}
        for count in (1, 3, 9):
            pipeline.run(x=rows(count))
    stats = pipeline.stats()
    json.dumps(stats)
    latency = stats.pop("latency_ms")
    assert 0 < latency["p50"] <= latency["p90"] <= latency["p99"] <= latency["max"]
    histograms = stats.pop("histograms")
    assert list(histograms) == ["queue", "device", "total"]
    for histogram in histograms.values():
        bounds, cumulative = zip(*histogram["buckets"].items(), strict=True)
        assert (list(bounds), list(cumulative)) == (sorted(set(bounds)), sorted(cumulative))
        assert (bounds[0], bounds[-1], cumulative[-1], histogram["count"]) == (1e-5, 100, 3, 3)
    queue, device, total = (histogram["sum"] for histogram in histograms.values())
    assert queue + device == pytest.approx(total)
    assert latency["max"] / 1e3 < total <= 3 * latency["max"] / 1e3
    assert stats == {
        **dict.fromkeys(["failed", "cancelled", "timed_out", "rejected", "queued", "in_flight"], 0),
        "requests": 3,
        "completed": 3,
        "rows": 13,
        "padded_rows": 1,
        "batches": 5,
        "batches_by_bucket": {1: 2, 4: 3},
    }


def test_a_forward_that_gives_its_stream_to_another_library(dev):
    with make(dev, after=lambda stream: stream.handle) as pipeline:
        assert is_answer(pipeline.run(x=rows(9)), rows(9))


def test_a_forward_that_forks_a_second_stream(dev):
    def forward(stream, n, x, y):
        side = dev.stream()
        side.wait(stream)
        side.copy(y, x)
        stream.wait(side)

    with rt.Pipeline(dev, forward, inputs={"x": INT}, outputs={"y": INT}) as pipeline:
        assert pipeline.run(x=[1, 2, 3])["y"].tolist() == [1, 2, 3]


def test_observers_see_each_batch_launched_and_waited_for(pipe):
    seen = {}

    def observer(operation, proceed):
        seen.setdefault(operation.stream or operation.subjects[0], []).append(operation.name)
        return proceed()

    _base.add_observer(observer)
    try:
        assert is_answer(pipe.run(x=rows(5)), rows(5))
        assert is_answer(asyncio.run(pipe.infer(x=row(0))), row(0))
    finally:
        _base.remove_observer(observer)
    calls = [name for names in seen.values() for name in names]
    assert calls == ["Executable.launch", "Stream.synchronize"] * 3


@needs_simulator
def test_a_request_is_one_graph_launch_and_queries(cuda):
    with make(cuda) as pipeline:
        cuda.synchronize()
        with simcuda.counting_calls() as calls:
            for _ in range(10):
                pipeline.run(x=rows(3))
    assert calls["cuGraphLaunch"] == 10
    assert not [
        name for name in calls if name.startswith(("cuMemAlloc", "cuMemHostAlloc", "cuMemcpy", "cuLaunch"))
    ]


@pytest.mark.parametrize("count", [4, 5, 20])
def test_many_inputs_and_outputs(dev, count):
    def forward(stream, n, **buffers):
        for k in range(count):
            stream.copy(buffers[f"y{k}"], buffers[f"x{k}"])

    inputs, outputs = ({f"{name}{k}": INT for k in range(count)} for name in "xy")
    with rt.Pipeline(dev, forward, inputs=inputs, outputs=outputs, buckets=(2,)) as pipeline:
        answer = pipeline.run(**{f"x{k}": [k, -k, 7] for k in range(count)})
    assert [answer[f"y{k}"].tolist() for k in range(count)] == [[k, -k, 7] for k in range(count)]
