"""rt.trace: the file's form, what is in it, and that it changes nothing."""

import asyncio
import functools
import inspect
import itertools
import json
import os
import sys
import threading
import time
import types

import numpy as np
import pytest

import rtcore as rt
import simcuda
from conformance.support import Background, Gate, eventually, isolated, kernels, needs_simulator, on_thread


def nanoseconds(microseconds):
    return round(microseconds * 1000)


class Trace:
    """A trace file, checked against the rules of the trace event format as it is read."""

    def __init__(self, path):
        text = path.read_text("utf-8")
        assert "\\ud83d" not in text, "Perfetto refuses an escaped surrogate pair"
        document = json.loads(text, parse_constant=pytest.fail)
        self.events, self.facts = document["traceEvents"], document["otherData"]
        assert self.facts["rtcore_trace_version"] == 1
        names = {(e["name"], e["pid"], e["tid"]): e["args"]["name"] for e in self.having(ph="M")}
        for event in self.events:
            assert event["ph"] in "MXsfbe" and event["name"].encode()
            if event["ph"] != "M":
                assert ("process_name", event["pid"], event["pid"]) in names and event["ts"] >= 0
                event["track"] = names["thread_name", event["pid"], event["tid"]]
                event["start"] = nanoseconds(event["ts"])
                event["end"] = event["start"] + nanoseconds(event.get("dur", 0))
        self.slices = self.having(ph="X", cat="host") + self.having(ph="X", cat="device")
        self.slices.sort(key=lambda event: (event["tid"], event["start"]))
        for one, following in itertools.pairwise(self.slices):
            assert one["tid"] != following["tid"] or one["start"] < one["end"] <= following["start"]
        heads = {event["id"]: event for event in self.having(ph="f", bp="e")}
        tails = self.having(ph="s")
        assert sorted(heads) == sorted(tail["id"] for tail in tails)
        assert all(tail["start"] < heads[tail["id"]]["start"] for tail in tails)
        slivers = {(each["tid"], each["start"] + 1) for each in self.having(ph="X", cat="wait")}
        for tail in self.having(ph="s", cat="wait"):  # Perfetto turns an arrow towards the later slice
            head = heads[tail["id"]]
            assert (head["tid"], head["start"]) in slivers and self.around(tail)["start"] < head["start"] - 1
        self.arrows = [(tail["name"], self.around(tail), self.around(heads[tail["id"]])) for tail in tails]

    def having(self, **fields):
        return [event for event in self.events if fields.items() <= event.items()]

    def around(self, point):
        (found,) = [
            each
            for each in self.slices
            if each["tid"] == point["tid"] and each["start"] < point["start"] < each["end"]
        ]
        return found

    def names(self, category):
        return [event["name"] for event in self.slices if event["cat"] == category]

    def one(self, name):
        (found,) = self.having(ph="X", name=name)
        return found

    def waits(self):
        return {(source["name"], target["name"]) for kind, source, target in self.arrows if kind == "wait"}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a trace é.json"


def test_calls_and_their_work_are_named_and_sized(dev, s, path):
    x, pinned, add = dev.zeros(8, "int32"), dev.pinned(8, "int32"), kernels(dev)["add"]
    line = inspect.currentframe().f_lineno
    with rt.trace(path):
        s.copy(x, np.arange(8, dtype="int32"))
        s.launch(add, (2, 1), np.int32(4), x, 1)
        s.fill(x[:2], 0)
        s.call(functools.partial(len, ""))
        s.copy(pinned[:4], x[:4])
        s.synchronize()
    trace = Trace(path)
    assert trace.names("device") == ["copy", "add", "fill", "len", "copy"]
    assert trace.names("host") == [
        f"Stream.{name}" for name in ("copy", "launch add", "fill", "call len", "copy", "synchronize")
    ]
    assert [event["args"] for event in trace.having(cat="device")] == [
        {"bytes": 32, "from": "host", "to": str(dev)},
        {"grid": [2, 1], "block": [4], "shared": 0},
        {"bytes": 8},
        {},
        {"bytes": 16, "from": str(dev), "to": "pinned"},
    ]
    assert trace.one("Stream.launch add")["args"]["site"] == f"{__file__}:{line + 3}"
    assert ("queue", trace.one("Stream.launch add"), trace.one("add")) in trace.arrows
    assert pinned.array[:4].tolist() == [0, 0, 3, 4]


def test_each_stream_has_one_track(dev, cpu, s, path):
    other, x, y = dev.stream(), dev.empty((3, 1)), cpu.empty(1)
    with rt.trace(path):
        s.fill(x[0], 0)
        other.fill(x[1], 0)
        dev.wrap_stream(s.handle).fill(x[0], 0)
        cpu.default_stream.fill(y, 0)
    tracks = [event["track"] for event in Trace(path).having(cat="device")]
    assert tracks == [f"{dev} stream 1"] * 2 + [f"{dev} stream 2", "cpu:0 default stream"]


def test_a_span_is_when_the_work_ran_and_not_when_it_was_queued(dev, s, path):
    x = dev.empty(1)
    with rt.trace(path):
        for _ in range(3):  # long enough for the clock to change its reference
            s.call(time.sleep, 0.06)
        s.fill(x, 0)
        s.synchronize()
    trace = Trace(path)
    sleeps = trace.having(name="sleep")
    assert all(each["dur"] >= 59_000 for each in sleeps) and len(sleeps) == 3
    assert trace.one("fill")["start"] >= trace.having(name="Stream.call sleep")[0]["start"] + 179_000_000
    assert trace.one("fill")["end"] <= trace.one("Stream.synchronize")["end"] + 1000


def test_waits_have_arrows_from_the_work_that_they_wait_for(dev, s, path):
    other, third, x, y = dev.stream(), dev.stream(), dev.zeros(8, "int32"), dev.empty(8, "int32")
    add = kernels(dev)["add"]
    with rt.trace(path):
        s.launch(add, 1, 8, x, 1)
        other.wait(s)
        other.copy(y, x)
        copied = other.record()
        other.fill(x, 0)
        third.wait(copied)
        y.synchronize()
        other.synchronize()
    assert Trace(path).waits() == {
        ("add", "wait"),
        ("record", "wait"),
        ("copy", "Buffer.synchronize"),
        ("fill", "Stream.synchronize"),
    }


def test_tracing_neither_waits_nor_orders(dev, s, path):
    other, x, y = dev.stream(), dev.empty(1), dev.empty(1)
    with rt.trace(path), Gate(s):
        for _ in range(70):
            s.fill(x, 0)
        other.fill(y, 0)
        other.synchronize()
        assert not s.query()
    trace = Trace(path)
    assert trace.names("device").count("fill") == 71 and "Stream.query" not in trace.names("host")


@pytest.mark.parametrize("tracer_outside", [True, False])
def test_tracing_hides_no_race(dev, s, path, tracer_outside):
    x, blocks = dev.empty(1), [rt.trace(path), rt.check_races()][:: 1 if tracer_outside else -1]
    with pytest.raises(rt.RaceError), blocks[0], blocks[1]:
        for _ in range(200):
            s.fill(x, 0)
        dev.stream().fill(x, 1)
    assert Trace(path).names("device") == ["fill"] * 200


def test_a_capture_gains_no_nodes_and_a_replay_is_one_span(dev, s, path):
    side, x, add = dev.stream(), dev.zeros(8, "int32"), kernels(dev)["add"]
    with rt.trace(path):
        with s.capture() as graph:
            side.wait(s)
            side.launch(add, 1, 8, x, 1)
            s.wait(side)
        graph.instantiate().launch(s)
    trace = Trace(path)
    assert [node.kind for node in graph.nodes] == ["kernel"] and x.numpy().tolist() == [1] * 8
    assert trace.names("device") == ["graph"]
    assert trace.one("graph")["args"] == {"nodes": 1, "work": "1 x add"}
    assert trace.one("Stream.launch add")["args"]["captured"] is True


def test_a_graph_from_before_the_trace_names_its_work(dev, s, path):
    x, add = dev.empty(8, "int32"), kernels(dev)["add"]
    with s.capture() as graph:
        s.fill(x, 0)
        s.launch(add, 1, 8, x, 1)
        s.launch(add, 1, 8, x, 2)
    step = graph.instantiate()
    with rt.trace(path):
        step.launch(s)
    assert Trace(path).one("graph")["args"] == {"work": "1 x memset, 2 x add"}


def test_a_trace_can_end_inside_a_capture(dev, s, path):
    x = dev.empty(1)
    with rt.trace(path):
        s.fill(x, 0)
        s.begin_capture("global")
        s.fill(x, 1)
    assert len(s.end_capture().nodes) == 1 and Trace(path).names("device") == ["fill"]


def test_awaits_may_overlap(dev, s, path):
    async def wait_twice():
        s.call(time.sleep, 0.01)
        await asyncio.gather(s, s.record())

    with rt.trace(path):
        asyncio.run(wait_twice())
    trace = Trace(path)
    begun, ended = ({event["id"]: event["name"] for event in trace.having(ph=phase)} for phase in "be")
    assert begun == ended and sorted(begun.values()) == ["await Event", "await Stream"]


def test_threads_can_share_a_stream(dev, s, path):
    x = dev.empty(1)

    def work():
        for _ in range(50):
            s.fill(x, 0)

    with rt.trace(path):
        for each in [Background(work) for _ in range(4)]:
            each.result()
    trace = Trace(path)
    assert trace.names("device") == ["fill"] * 200
    assert len({event["tid"] for event in trace.having(cat="host")}) == 4


def test_traces_nest(dev, s, path, tmp_path):
    x = dev.empty(1)
    with rt.trace(path):
        s.fill(x, 0)
        with rt.trace(tmp_path / "inner.json"):
            s.call(int)
    s.fill(x, 1)
    assert Trace(path).names("device") == ["fill", "int"]
    assert Trace(tmp_path / "inner.json").names("device") == ["int"]


@pytest.mark.parametrize("name", ['"],\\\n<b>é😀', "=1+1", "\udc80\0"])
def test_names_stay_text(s, path, name):
    def callback():
        pass

    def queue():
        threading.current_thread().name = callback.__qualname__ = name
        s.call(callback)

    with rt.trace(path):
        on_thread(queue)
    trace, shown = Trace(path), {"\udc80\0": "\\udc80\\x00"}.get(name, name)
    assert trace.names("device") == [shown] and trace.one(f"Stream.call {shown}")["track"] == shown


def test_it_is_written_when_the_block_raises(dev, s, path):
    x = dev.empty(1)
    with pytest.raises(TypeError, match="kernel"), rt.trace(path):
        s.fill(x, 0)
        s.launch("no kernel", "no grid", None)
    trace = Trace(path)
    assert (
        trace.names("device") == ["fill"]
        and trace.one("Stream.launch launch")["args"]["error"] == "TypeError"
    )


@isolated
def test_a_fault_reaches_the_program_and_the_trace_is_written(dev, tmp_path):
    crash, path = kernels(dev)["crash"], tmp_path / "fault.json"
    with pytest.raises(rt.DeviceFaultError), rt.trace(path):
        dev.default_stream.launch(crash, 1, 1)
        dev.default_stream.synchronize()
    trace = Trace(path)
    assert trace.one("Stream.launch crash")["args"]["unfinished"] is True
    assert trace.one("Stream.synchronize")["args"]["error"] == "DeviceFaultError"


def test_a_callbacks_exception_is_left_for_the_program(s, path):
    with rt.trace(path):
        s.call(lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        s.synchronize()


def test_work_that_outlasts_the_timeout_is_marked(dev, s, path):
    x = dev.empty(1)
    with Gate(s), rt.trace(path, timeout=0.01):
        s.fill(x, 0)
    trace = Trace(path)
    assert trace.facts["unfinished_operations"] == 1 and trace.names("device") == []
    assert trace.one("Stream.fill")["args"]["unfinished"] is True


def test_it_keeps_no_memory_alive_and_outlives_a_closed_stream(dev, path, monkeypatch):
    tracker = rt.TrackingAllocator(dev.allocator)
    monkeypatch.setattr(dev, "allocator", tracker)
    with rt.trace(path):
        dev.stream().fill(dev.empty(1), 0)
        eventually(lambda: tracker.usage().current_bytes == 0)
    assert Trace(path).names("device") == ["fill"]


@needs_simulator
def test_its_events_are_few_and_go_with_the_block(cuda, path):
    s, x = cuda.stream(), cuda.empty(1)
    before = simcuda.live_handles()
    with simcuda.counting_calls() as calls, rt.trace(path):
        for _ in range(400):
            s.fill(x, 0)
            s.synchronize()
    assert calls["cuEventCreate"] < 150
    assert (simcuda.live_handles() - before).total() < 10  # the stream keeps a few for its fences


def test_calls_past_the_limit_run_and_are_counted(dev, s, path):
    x, add = dev.zeros(1, "int32"), kernels(dev)["add"]
    with pytest.warns(RuntimeWarning, match="first 3 calls") as caught, rt.trace(path, max_calls=3):
        for _ in range(10):
            s.launch(add, 1, 1, x, 1)
    trace = Trace(path)
    assert trace.names("device") == ["add"] * 3 and trace.facts["dropped_calls"] == 7
    assert x.numpy().tolist() == [10] and caught[0].filename == __file__


def test_an_earlier_file_is_replaced_only_at_the_end(path, tmp_path, monkeypatch):
    path.write_text("earlier " * 100)
    monkeypatch.chdir(tmp_path)
    with rt.trace(path.name):
        monkeypatch.chdir(tmp_path.parent)
        assert path.read_text().startswith("earlier")
    assert Trace(path).events == []
    with rt.trace(os.devnull):
        pass


def test_bad_arguments_fail_before_the_block(path, tmp_path):
    for error, arguments in [
        (FileNotFoundError, {"path": tmp_path / "missing/trace.json"}),
        (IsADirectoryError, {"path": tmp_path}),
        (TypeError, {"path": 1}),
        (TypeError, {"path": path, "max_calls": 1.5}),
        (ValueError, {"path": path, "max_calls": 0}),
        (TypeError, {"path": path, "timeout": None}),
        (ValueError, {"path": path, "timeout": float("nan")}),
    ]:
        with pytest.raises(error), rt.trace(**arguments):
            pytest.fail("the block ran")
    assert not path.exists()


def test_each_call_is_an_nvtx_range(dev, s, path, monkeypatch):
    nvtx, seen, nothing = pytest.importorskip("nvtx"), [], kernels(dev)["nothing"]

    def spy(name):
        def call(*arguments, **options):
            seen.append((name, *[each for each in arguments if isinstance(each, str)], *options.values()))
            return getattr(nvtx, name)(*arguments, **options) or 1

        return call

    async def wait():
        await s

    names = ("push_range", "pop_range", "start_range")
    module = types.SimpleNamespace(
        **{name: spy(name) for name in names}, end_range=lambda _: seen.append("end")
    )
    monkeypatch.setitem(sys.modules, "nvtx", module)
    with rt.trace(path):
        s.launch(nothing, 1, 1)
        with pytest.raises(TypeError):
            s.fill(None, 0)
        asyncio.run(wait())
    assert seen == [
        ("push_range", "Stream.launch nothing", "rtcore"),
        ("pop_range", "rtcore"),
        ("push_range", "Stream.fill", "rtcore"),
        ("pop_range", "rtcore"),
        ("start_range", "await Stream", "rtcore"),
        "end",
    ]


def test_nvtx_is_optional(s, path, monkeypatch):
    monkeypatch.setitem(sys.modules, "nvtx", None)
    with rt.trace(path):
        s.call(int)
    assert Trace(path).names("device") == ["int"]
