"""The serving benchmark runs, and its counts, which do not depend on the machine, meet their targets."""

import json
import subprocess
import sys
from pathlib import Path

BENCHMARK = Path(__file__).parents[2] / "benchmarks/serving.py"


def test_a_request_makes_two_driver_calls_and_allocates_nothing():
    command = [sys.executable, BENCHMARK, "--json", "--seconds", "0.2"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=240)
    assert done.stderr == ""
    report = json.loads(done.stdout)
    assert (report["request"]["driver_calls"], report["request"]["allocations"]) == (2, 0)
    assert len(report["load"]) == 8
    assert all(row["rows_per_batch"] == 1 for row in report["load"] if not row["batching"])


def test_a_submit_is_one_native_call_and_two_driver_calls():
    command = [sys.executable, BENCHMARK.with_name("serving_steps.py"), "--json", "--seconds", "0"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=240)
    assert done.stderr == ""
    figures = {row["name"]: row["value"] for row in json.loads(done.stdout)["figures"]}
    assert (figures["Driver calls in a submit"], figures["Python functions that a submit runs"]) == (2, 0)
    assert figures["Driver calls in a submit, if no step is waited for"] == 2
    assert len(figures) == 7
