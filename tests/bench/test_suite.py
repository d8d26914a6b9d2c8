import enum
import itertools
import signal
import socket
import subprocess
import sys
import weakref

import numpy as np
import pytest

import rtcore as rt
from rtcore import bench


def test_cases_run_over_their_axes(dev, brief, capsys):
    suite = bench.Suite("fills", **brief)

    @suite.case(n=[4, 64], dtype=["int8", np.float32], mode=["hot", "host"])
    def fill(device, n, dtype):
        x = device.zeros(n, dtype)
        return bench.Work(lambda stream: stream.fill(x, 3), check=lambda: x.numpy() == 3, bytes=x.nbytes)

    @suite.case
    def record(device):
        return rt.Stream.record

    results = suite.run(dev)
    assert [result.label for result in results] == suite.labels
    assert suite.labels[:2] == ["fill n=4 dtype=int8 [hot]", "fill n=4 dtype=float32 [hot]"]
    assert (len(results), results.failures) == (9, ())
    assert results.find("fill", n=64, dtype="float32", mode="hot").bytes == 256
    assert (results.device["id"], results.device["name"]) == (str(dev), dev.attributes.name)
    assert rt.versions().items() <= results.versions.items()
    assert capsys.readouterr() == (results.table() + "\n", "")
    assert results.table().startswith(f"fills on {dev} ({dev.attributes.name}), host {results.host}")


def test_benchmarks_take_turns(cpu, brief):
    suite, order = bench.Suite(reset=lambda: None, **brief | {"max_samples": 30}), []
    suite.case("note", which=["a", "b", "c"])(lambda device, which: lambda stream: order.append(which))
    assert [len(result.samples_ms) for result in suite.run(cpu, table=False)] == [30] * 3
    turns = [which for which, _ in itertools.groupby(order[6:])]
    assert all(turns.count(which) >= 3 for which in "abc")
    assert set(turns[:3]) == set("abc")


def test_a_failure_costs_only_its_own_time(dev, brief):
    suite, calls = bench.Suite(**brief), itertools.count()

    @suite.case(how=["check", "setup", "return", "later", "callback", "skip", "fine"])
    def case(device, how):
        if how == "setup":
            raise KeyError("typo")
        if how == "skip":
            raise bench.Skip("needs more memory")
        return {
            "check": bench.Work(rt.Stream.record, check=lambda: False),
            "later": lambda stream: 1 / (3 - next(calls)),
            "callback": lambda stream: stream.call(int, "x"),
            "fine": rt.Stream.record,
        }.get(how)

    results = suite.run(dev, table=False)
    assert [result.params["how"] for result in results] == ["fine"]
    kinds = [failure.reason.partition(":")[0] for failure in results.failures]
    assert kinds == ["CheckError", "KeyError", "TypeError", "ZeroDivisionError", "ValueError"]
    assert "test_suite.py:" in results.failures[1].reason
    assert "skipped: case how=skip [hot]: needs more memory\nFAILED: case how=check [hot]" in results.table()
    with pytest.raises(LookupError, match="has no time: CheckError"):
        results.find("case", how="check")


def test_the_run_overrides_the_case_which_overrides_the_suite(cpu, brief):
    suite = bench.Suite(**brief)
    suite.case("plain")(lambda device: rt.Stream.record)
    suite.case("own")(lambda device: bench.Work(rt.Stream.record, max_samples=2))

    def counts(**options):
        return [len(result.samples_ms) for result in suite.run(cpu, table=False, **options)]

    assert (counts(), counts(max_samples=3), counts(only="own")) == ([4, 2], [3, 3], [2])


def test_the_progress_bar_is_on_standard_error_and_clears_itself(cpu, brief, capsys, monkeypatch):
    monkeypatch.setattr("rtcore.bench._progress._REDRAW_SECONDS", 0)
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    suite = bench.Suite(**brief | {"max_samples": 20})
    suite.case("a\x1b[2J\n", n=[1, 2])(lambda device, n: rt.Stream.record)
    suite.run(cpu, table=False)
    out, err = capsys.readouterr()
    frames = [frame for frame in err.split("\r") if frame]
    percentages = [int(frame[26:30]) for frame in frames[:-1]]
    assert percentages == sorted(percentages)
    assert percentages[0] == 0 < percentages[-1]
    assert (out, frames[-1].strip()) == ("", "")
    assert all(frame.isprintable() for frame in frames)
    suite.run(cpu, table=False, progress=False)
    assert capsys.readouterr() == ("", "")


def test_results_hold_no_device_memory(dev, brief):
    suite, buffers = bench.Suite(**brief), []

    @suite.case(right=[True, False])
    def fill(device, right):
        x = device.empty(4)
        buffers.append(weakref.ref(x))
        return bench.Work(lambda stream: stream.fill(x, 0), check=lambda: right)

    results = suite.run(dev, table=False)
    assert (len(results), [buffer() for buffer in buffers]) == (1, [None, None])


def test_values_get_labels_that_last():
    suite = bench.Suite()
    layout = enum.Enum("Layout", "ROWS")
    values = [np.int64(3), (2, 3), np.dtype("f2"), len, layout.ROWS, float("inf"), None]
    suite.case("k", v=values)(print)
    suite.case("d", v={"small": object()})(print)
    words = [label[4:-6] for label in suite.labels]
    assert words == ["3", "(2, 3)", "float16", "len", "ROWS", "inf", "None", "small"]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"n": 4}, TypeError, "must be a list"),
        ({"dtype": "float32"}, TypeError, "must be a list"),
        ({"max_time": 1}, TypeError, "Options go to"),
        ({"n": []}, ValueError, "no values"),
        ({"n": [1, 1]}, ValueError, "same name, parameters and mode"),
        ({"n": [object()]}, TypeError, "no lasting name"),
        ({"n": itertools.count()}, ValueError, "at most 10,000"),
        ({"m": range(200), "n": range(200)}, ValueError, "at most 10,000"),
        ({"mode": "warm"}, ValueError, "mode must be"),
        ({"mode": []}, ValueError, "at least one mode"),
    ],
)
def test_a_bad_case_is_refused_whole(arguments, error, message):
    suite = bench.Suite()
    with pytest.raises(error, match=message):
        suite.case("k", **arguments)(print)
    assert suite.labels == []


def test_bad_options_and_empty_runs(cpu):
    with pytest.raises(TypeError, match="'max_tme' is not an option"):
        bench.Suite(max_tme=1)
    with pytest.raises(TypeError, match="belongs to the case"):
        bench.Work(print, mode="cold")
    with pytest.raises(ValueError, match="no cases"):
        bench.Suite().run(cpu)


def test_find_wants_exactly_one():
    results = bench.Results([bench.Result([1], name="k", params={"n": n}) for n in (1, 2)])
    assert results.find("k", n=2) is results[1]
    with pytest.raises(LookupError, match="2 results match"):
        results.find("k")
    with pytest.raises(LookupError, match=r"0 results match .* k n=1 \[hot\]"):
        results.find("k", n=3)


@pytest.mark.parametrize(
    ("only", "chosen"),
    [
        ("n=1", "a1 b1"),
        ("n=10", "a10 b10"),
        (["n=1", "n=100"], "a1 a100 b1 b100"),
        (["a ", "n=10"], "a10"),
        (["a ", "b ", "n=1"], "a1 b1"),
        (["n=1", "n=7"], "a1 b1"),
        ("=10", "a10 a100 b10 b100"),
    ],
)
def test_only_takes_exact_parameters_and_parts_of_labels(cpu, brief, only, chosen):
    suite = bench.Suite(**brief | {"max_samples": 1})
    for name in "ab":
        suite.case(name, n=[1, 10, 100])(lambda device, n: rt.Stream.record)
    assert [f"{x.name}{x.params['n']}" for x in suite.run(cpu, only=only, table=False)] == chosen.split()


def test_a_failure_points_at_the_users_line(dev, brief, increment):
    def refused(stream):
        stream.launch(increment, 1, 1)

    suite = bench.Suite(**brief)
    suite.case("refused")(lambda device: refused)
    suite.case("quits")(lambda device: lambda stream: sys.exit(0))
    first, second = suite.run(dev, table=False).failures
    assert first.reason.endswith(f"({__file__}:{refused.__code__.co_firstlineno + 1})")
    assert second.reason.startswith("SystemExit")


def test_a_trap_on_the_cpu_costs_only_its_own_benchmark(cpu, brief):
    trap, suite = cpu.compile("__global__ void trap() { __trap(); }")["trap"], bench.Suite(**brief)
    suite.case("k", traps=[0, 1, None])(lambda device, traps: lambda s: s.launch(trap, traps or 0, 1))
    results = suite.run(cpu, table=False)
    assert (len(results), [failure.params for failure in results.failures]) == (2, [{"traps": 1}])


def test_a_baseline_must_be_among_the_benchmarks(cpu, brief):
    suite = bench.Suite(baseline={"dtype": np.float32}, **brief)
    suite.case("k", dtype=["int8"])(lambda device, dtype: rt.Stream.record)
    with pytest.raises(ValueError, match="baseline's parameters, dtype=float32"):
        suite.run(cpu)
    suite.case("k", dtype=[np.float32])(lambda device, dtype: rt.Stream.record)
    assert "speed-up" in suite.run(cpu, table=False).table()


def test_results_record_the_host_and_the_commit(cpu, brief, tmp_path, monkeypatch):
    def git(*words):
        identity = [
            "-c",
            "user.name=test",
            "-c",
            "user.email=test@example.invalid",
            "-c",
            "commit.gpgsign=false",
        ]
        return subprocess.check_output(["git", *identity, *words], text=True).strip()

    def commit():
        results = suite.run(cpu, table=False)
        assert results.host == socket.gethostname()
        return results.commit

    suite = bench.Suite(**brief)
    suite.case("k")(lambda device: rt.Stream.record)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path.parent))
    assert commit() == ""
    (tmp_path / "tracked").write_text("1")
    git("init", "-q"), git("add", ".")
    assert commit() == ""
    git("commit", "-qm", "first")
    assert commit() == git("rev-parse", "HEAD")
    (tmp_path / "tracked").write_text("22")
    assert commit() == git("rev-parse", "HEAD") + "-dirty"
    before = signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    try:
        assert commit().endswith("-dirty")
    finally:
        signal.signal(signal.SIGCHLD, before)
    monkeypatch.setenv("PATH", "")
    assert commit() == ""


def test_a_suite_with_no_file_cannot_be_isolated(cpu):
    suite = bench.Suite()
    suite.case("k")(print)
    with pytest.raises(ValueError, match="no file"):
        suite.run(cpu, isolate=True)
    with pytest.raises(ValueError, match="needs isolate"):
        suite.run(cpu, timeout=1)
