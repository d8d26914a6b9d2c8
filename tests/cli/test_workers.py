"""Isolation, several processes, and old against new."""

import itertools
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from conformance.support import eventually
from rtcore import bench
from rtcore.bench import _jobs

HEAD = """
import ctypes, itertools, os, pathlib, subprocess, sys, time
import rtcore as rt
from rtcore import bench
suite = bench.Suite(max_samples=10, noise=0, max_time=600, warmup=0, gate_timeout=120, min_clock=0)
"""
MISHAPS = """
def segfault():
    ctypes.string_at(0)

@suite.case(how=["fine", "segfault", "exit", "late", "also fine"])
def case(device, how):
    calls = itertools.count()
    if how == "exit":
        os._exit(0)
    crashes_at = {"segfault": 0, "late": 9}.get(how)
    return bench.Work(lambda s: next(calls) == crashes_at and segfault(), clock="host")
"""
FAULT = """
@suite.case(faults=[None, True, False])
def case(device, faults):
    kernel = device.compile("__global__ void trap() { __trap(); }")["trap"]
    return lambda s: s.launch(kernel, 1, 1) if faults else s.record()
"""
# The second benchmark hangs with the GIL held, once the first has samples, and has a process of its own.
HANG = """
turns = []

@suite.case(hangs=[False, True])
def case(device, hangs):
    def work(stream):
        turns.append(hangs)
        if hangs and turns.count(False) > 5:
            child = subprocess.Popen(["sleep", "600"])
            pathlib.Path(PIDS + ".tmp").write_text(f"{os.getpid()} {child.pid}")
            os.rename(PIDS + ".tmp", PIDS)
            ctypes.PyDLL(None).sleep(600)
    return bench.Work(work, clock="host", max_samples=40)
"""


def write(path, body, **names):
    Path(path).write_text(HEAD + "".join(f"{name} = {value!r}; " for name, value in names.items()) + body)
    return path


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def test_a_crash_or_an_exit_fails_only_its_own_benchmark(rtcore):
    status, _, err = rtcore("bench", write("é.py", MISHAPS), "-d", "cpu", "--isolate", "-o", "a.json")
    results = bench.load("a.json")
    assert (status, err) == (1, "")
    assert [(x.params["how"], len(x.samples_ms)) for x in results] == [("fine", 10), ("also fine", 10)]
    crash = "The worker process crashed: Segmentation fault, SIGSEGV (é.py:8)"
    assert {failure.params["how"]: failure.reason for failure in results.failures} == {
        "segfault": crash,
        "exit": "The worker process exited with status 0 (é.py:10)",
        "late": crash,
    }


def test_a_failure_with_no_line_of_its_own_points_at_its_case(rtcore):
    body = """
@suite.case
def wild(device):
    kernel = device.compile("__global__ void k(long address) { *(volatile int*)address = 1; }")["k"]
    return lambda s: s.launch(kernel, 1, 1, 8)

@suite.case
def cancelled(device):
    import threading
    threading.Thread(target=time.sleep, args=[600]).start()
    raise GeneratorExit
"""
    outcome = rtcore("bench", write("suite.py", body), "-d", "cpu", "--isolate", "--json")
    assert [failure["reason"] for failure in outcome.json["failures"]] == [
        "The worker process crashed: Segmentation fault, SIGSEGV (suite.py:7)",
        "The worker process exited with status 1 (suite.py:12)",
    ]


def test_a_hang_is_killed_with_its_children(rtcore, tmp_path):
    write("suite.py", HANG, PIDS=str(tmp_path / "pids"))
    status, out, _ = rtcore("bench", "suite.py", "-d", "cpu", "--timeout", 3, "-o", "a.json")
    assert (status, [len(result.samples_ms) for result in bench.load("a.json")]) == (1, [40])
    assert "hangs=True [hot]: Timed out: no answer for 3 s, so the worker was killed (suite.py:17)" in out
    eventually(lambda: not any(map(is_running, Path("pids").read_text().split())))


@pytest.mark.parametrize("isolate", [True, False])
def test_a_sticky_fault(cuda, rtcore_process, tmp_path, isolate):
    write(tmp_path / "suite.py", FAULT)
    outcome = rtcore_process("bench", "suite.py", "-d", "cuda", "--json", *["--isolate"] * isolate)
    results, (failure,), skipped = (outcome.json[name] for name in ("results", "failures", "skipped"))
    assert (outcome.status, failure["params"], failure["reason"][:16]) == (
        1,
        {"faults": True},
        "DeviceFaultError",
    )
    assert len(results) == 2 * isolate
    reason = "not run, because case faults=True [hot] faulted the device"
    assert [each["reason"] for each in skipped] == [reason] * 2 * (not isolate)


def test_ctrl_c_saves_the_results_so_far(tmp_path):
    write(tmp_path / "suite.py", HANG, PIDS=str(pids := tmp_path / "pids"))
    command = [sys.executable, "-m", "rtcore", "bench", "suite.py", "-d", "cpu", "--isolate", "-o", "a.json"]
    command[:0] = ["env", "--default-signal=INT"]  # a shell's background job inherits it as ignored
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, process_group=0) as process:
        eventually(pids.exists)
        os.killpg(process.pid, signal.SIGINT)
        assert (b"cut short" in process.stdout.read(), process.wait()) == (True, 130)
    assert bench.load(tmp_path / "a.json").find("case", hangs=False).flags == ("host-clock", "interrupted")
    eventually(lambda: not any(map(is_running, pids.read_text().split())))


def test_ctrl_c_without_isolation_saves_them_too(rtcore):
    body = (
        HANG.partition("            child")[0]
        + "            raise KeyboardInterrupt\n    return bench.Work(work, clock='host')"
    )
    assert (
        rtcore("bench", write("suite.py", body), "-d", "cpu", "-o", "a.json", "--max-samples", 40).status
        == 130
    )
    assert "interrupted" in bench.load("a.json").find("case", hangs=False).flags


def test_a_script_can_isolate_its_own_suite(tmp_path):
    body = """
other, twin = suite, bench.Suite(max_samples=1)
for each in (other, twin):
    each.case("pid")(lambda device: bench.Work(lambda s: None, clock="host", flops=os.getpid()))
(result,) = twin.run("cpu", isolate=True, timeout=100, table=False, warmup=0)
print(len(result.samples_ms), result.flops != os.getpid())
"""
    assert (
        subprocess.check_output([sys.executable, write(tmp_path / "script.py", body)], text=True)
        == "1 True\n"
    )


# Each call takes `MS` on a clock of the suite's own, and is logged.
SCRIPTED = """
from rtcore.bench import _sampler
now, log = [0.0], open("log", "a", buffering=1)
_sampler.perf_counter = lambda: now[0]

@suite.case(ms=MS)
def case(device, ms):
    def work(stream):
        now[0] += ms / 1e3
        print(__file__[-6:], os.getpid(), file=log)
    return bench.Work(work, clock="host")
"""


def test_several_processes_are_kept_apart(rtcore):
    write("new.py", SCRIPTED, MS=[1])
    assert rtcore("bench", "new.py", "-d", "cpu", "--processes", 2, "-o", "a.json").status == 0
    assert bench.load("a.json")[0].samples_per_process == (10, 10)
    assert len(set(Path("log").read_text().splitlines())) == 2


def test_old_against_new(rtcore, tmp_path, monkeypatch):
    monkeypatch.setattr(_jobs, "_FEWEST_PAIRS", 2)
    write("old.py", SCRIPTED, MS={"same": 1, "slowed": 1, "gone": 1})
    write("new.py", SCRIPTED, MS={"same": 1, "slowed": 1.1})
    (python := tmp_path / "old python").write_text(f'#!/bin/sh\necho >> used\nexec "{sys.executable}" "$@"')
    python.chmod(0o755)
    words = ["--against", "old.py", "--against-python", python, "-o", "new.json", "--json"]
    outcome = rtcore("bench", "new.py", "-d", "cpu", *words)
    found = [(each["verdict"], round(each["ratio"], 3)) for each in outcome.json["comparisons"]]
    assert (outcome.status, found, outcome.json["notes"]) == (1, [("same", 1), ("slower", 1.1)], [])
    assert [each["params"] for each in outcome.json["missing"]] == [{"ms": "gone"}]
    assert (bench.load("new.json")[1].samples_per_process, Path("used").read_text()) == ((10, 10), "\n\n")
    turns = [line[:3] for line in Path("log").read_text().splitlines()]
    assert sum(a != b for a, b in itertools.pairwise(turns)) >= 8


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (["--against", "absent.py"], 2, "absent.py: No such file"),
        (["--against", "suite.py", "--against-python", "absent"], 3, "absent cannot be run"),
        (["--against", "suite.py", "--against-python", "./bare"], 3, "./bare has no rtcore"),
        (["--against-python", "python"], 2, "needs --against"),
        (["--threshold", "0"], 2, "needs --against"),
        (["--against", "other.py", "-k", "fine"], 2, "other.py: no benchmark's label contains 'fine'"),
        (["--send", "suite.py"], 2, "needs --on"),
        (["--processes", "0"], 2, "--processes must be from 1"),
        (["--timeout", "0"], 2, "--timeout must be"),
    ],
)
def test_a_run_that_cannot_start_gets_one_line(rtcore, words, status, message):
    Path("bare").write_text(f'#!/bin/sh\nexec "{sys.executable}" -I -S "$@"')
    Path("bare").chmod(0o755)
    write("other.py", "suite.case('k')(print)")
    assert rtcore("bench", write("suite.py", MISHAPS), "-d", "cpu", *words).is_error(status, message)
