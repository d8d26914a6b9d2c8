"""benchmarks/request.py runs and checks its answers. Nothing here judges a time."""

import json

import simcuda
from project.support import CHECKOUT, python

BENCHMARKS = CHECKOUT / "benchmarks"
SABOTAGED = f"""
import sys
sys.path.insert(0, {str(BENCHMARKS)!r})
import request, request_contenders as contenders

def broken(copies):
    raise OSError("no luck")

contenders.pytorch = broken
contenders.pipe_infer = lambda: lambda rows: ([1] * len(rows), rows)
sys.exit(request.main())
"""


def test_every_contender_answers_rightly(cuda):
    report = json.loads(python(BENCHMARKS / "request.py", "--json", "--seconds", 0).stdout)
    assert report["driver"] == ("simulated" if simcuda.active() else "hardware")
    rows = {(row["memory"], row["name"]): row for row in report["rows"] if row["name"] != "PyTorch graph"}
    both = ("C++", "rtcore graph", "rtcore graph, await", "cuda.core")
    assert set(rows) == {
        *(("copies", name) for name in (*both, "pipe.run", "await pipe.infer")),
        *(("pinned", name) for name in both),
    }
    for (memory, _), row in rows.items():
        assert (row["error"], row["absent"]) == (None, None)
        assert 0 < row["p50_us"] <= row["p99_us"]
        assert row["p50_ratio"] == row["p50_us"] / rows[memory, "C++"]["p50_us"]


def test_a_failure_or_a_wrong_answer_costs_only_its_own_row(cuda):
    table = python("-c", SABOTAGED, "--seconds", 0, status=1).stdout
    failed = [line.split()[0] for line in table.splitlines() if "FAILED" in line]
    assert failed == ["await", "PyTorch", "PyTorch"]
    assert "answers are wrong" in table and "OSError: no luck" in table
    assert ("SIMULATED" in table, "This ran on a GPU" in table) == (simcuda.active(), not simcuda.active())
