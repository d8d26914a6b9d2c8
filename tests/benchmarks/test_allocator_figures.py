"""The allocators' driver calls and sizes, on the null driver. Nothing here judges a time."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).resolve().parents[2] / "benchmarks/allocators.py"


@pytest.fixture(scope="module")
def figures():
    command = [sys.executable, SCRIPT, "--json", "--seconds", "0", "--live", "2000"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stderr == ""
    return {row["name"]: row for row in json.loads(done.stdout)["figures"]}


@pytest.mark.parametrize(
    "step", ["s.empty from a pool", "dev.empty from a pool", "dev.pinned", "three nested s.scratch"]
)
def test_a_warm_step_makes_no_driver_call(figures, step):
    assert figures[f"driver calls, {step}"]["value"] == 0


@pytest.mark.parametrize("seed", range(3))
def test_compaction_leaves_little_spare_where_trimming_does_not(figures, seed):
    compacted = figures[f"trace {seed}: reserved over used after compact()"]
    assert 1 <= compacted["value"] <= compacted["at_most"] < 1.12
    assert figures[f"trace {seed}: reserved over used after trim()"]["value"] > 1.12


def test_ten_batch_sizes_need_little_more_than_the_largest(figures):
    assert 1 <= figures["ten batch sizes, over the largest alone"]["value"] <= 1.1


def test_every_timing_is_reported(figures):
    assert sum(" ns against " in row["detail"] and row["value"] > 0 for row in figures.values()) == 8
