"""The driver calls that each hot operation makes, counted on the null driver. Nothing here judges a time."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import simcuda

BENCHMARKS = Path(__file__).resolve().parents[2] / "benchmarks"
NECESSARY_CALLS = {
    "launch, 4 arguments": 1,
    "copy, device to device": 1,
    "copy, pinned to device": 1,
    "graph launch": 1,
    "event record": 1,
    "elapsed time": 1,
    "stream-ordered alloc and free": 2,
}


def run(*arguments):
    environment = {**os.environ, "PYTHONPATH": f"{BENCHMARKS}:{os.environ.get('PYTHONPATH', '')}".rstrip(":")}
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, env=environment)
    assert done.stderr == ""
    return done.stdout


@pytest.fixture(scope="module")
def report():
    return json.loads(run(BENCHMARKS / "hot_paths.py", "--json", "--seconds", "0"))


@pytest.mark.parametrize(("operation", "necessary"), NECESSARY_CALLS.items())
def test_an_operation_makes_hardly_more_calls_than_it_must(report, operation, necessary):
    (calls,) = (row["calls"] for row in report["operations"] if row["operation"] == operation)
    assert calls["cuda.bindings"] == pytest.approx(necessary, abs=0.001)
    assert 0 < calls["rtcore"] <= necessary + 0.05


def test_both_peers_run_on_the_null_driver(report):
    assert (report["driver"], report["absent"]) == ("null", {})
    assert all(set(row["ns"]) == {"rtcore", "cuda.core", "cuda.bindings"} for row in report["operations"])


def test_the_hardware_mode_says_what_it_ran_on(cuda):
    table = run(BENCHMARKS / "hot_paths.py", "--hardware", "--seconds", "0")
    assert cuda.attributes.name in table
    assert ("SIMULATED" in table) == simcuda.active()
    assert "target" not in table
    assert all(operation in table for operation in NECESSARY_CALLS)


def test_the_cpu_latencies_are_reported():
    output = run(BENCHMARKS / "cpu_latency.py", "--json", "--seconds", "0", "--processes", "1")
    rows = json.loads(output)["operations"]
    assert [row["target_share"] for row in rows] == [0.2, 0.5]
    assert all(row["ns"] > 0 and row["peer_ns"] > 0 for row in rows)


NULL_DRIVER_USER = """
import threading, null_driver
null_driver.enter()
import rtcore as rt

dev = rt.device("cuda")
big = sorted((b.ptr, b.nbytes) for b in [dev.empty(8 << 30) for _ in range(4)])
assert all(start + size <= following for (start, size), (following, _) in zip(big, big[1:]))

first, second, seen = dev.stream(), dev.stream(), []
with first.capture() as graph:
    second.wait(first)
    second.call(seen.append, "replayed")
    first.wait(second)
assert seen == [] and not second.capturing
step = graph.instantiate()
with null_driver.counting() as calls:
    thread = threading.Thread(target=step.launch, args=[first])
    thread.start()
    thread.join()
    step.launch(first)
first.call(seen.append, "called")
first.synchronize()
print(calls["cuGraphLaunch"], *seen)
"""


def test_the_null_driver_has_addresses_captures_host_functions_and_counts_for_all_threads():
    assert run("-c", NULL_DRIVER_USER) == "2 replayed replayed called\n"
