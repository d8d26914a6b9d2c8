"""The benchmarks that print ratios run, and the null driver's work takes time. No speed is judged."""

import json
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

BENCHMARKS = Path(__file__).resolve().parents[2] / "benchmarks"


def run(*arguments):
    done = subprocess.run(
        [sys.executable, *arguments], capture_output=True, text=True, cwd=BENCHMARKS, timeout=240
    )
    assert done.stderr == ""
    return done


@pytest.mark.parametrize(
    ("script", "sections"),
    [
        ("launches.py", {"triton": 1, "options": 3}),
        ("waits.py", {"lateness": 12, "await": 6, "core-use": 2, "busy-core": 1}),
        ("scaling.py", {"streams": 1, "executables": 2, "races": 6}),
        ("tensors.py", {"pytorch": 6, "no-table": 1, "ordering": 2}),
        ("graph_updates.py", {"parameters": 2, "transfers": 2}),
    ],
)
def test_each_figure_has_a_peer_and_a_target(script, sections):
    done = run(script, "--quick", "--json")
    rows = json.loads(done.stdout)["figures"]
    assert Counter(row["section"] for row in rows) == sections
    assert all(row["ns"] >= 0 and row["peer_ns"] > 0 and row["target"] for row in rows)
    assert all(row["met"] for row in rows if row["section"] in ("ordering", "transfers"))  # counts, not times
    assert done.returncode == (not all(row["met"] for row in rows))


def test_a_section_is_printed_as_a_table():
    *_, heading, line = run("scaling.py", "--quick", "--only", "streams").stdout.splitlines()
    assert heading.split() == ["rtcore", "us", "peer", "us", "ratio", "target", "peer"]
    assert line.startswith("launch, 1,000 streams") and line.endswith("8 streams")


TIMED_WORK = """
import time, null_driver
null_driver.enter()
import rtcore as rt
from cuda.bindings import driver as cu

dev = rt.device("cuda")
kernel, s, called = dev.compile("__global__ void nothing() {}")["nothing"], dev.stream(), []
with s.capture() as graph:
    s.launch(kernel, 1, 1)
launches = [lambda s: s.launch(kernel, 1, 1), graph.instantiate().launch]

for launch in launches:
    for wait in [lambda: cu.cuStreamSynchronize(s.handle), lambda: cu.cuEventSynchronize(event.handle)]:
        start = time.monotonic_ns()
        with null_driver.work_takes(0.005):
            launch(s), launch(s)
        s.call(lambda: called.append(time.monotonic_ns()))
        event = s.record()
        rt.check(wait())
        assert called.pop() >= null_driver.work_end() >= start + 10_000_000
        assert s.query() and event.query()

for launch in launches:
    busy, follower = dev.stream(), dev.stream()
    before = busy.record()
    with null_driver.work_takes(3600):
        launch(busy)
    after = busy.record()
    follower.wait(after)
    print(before.query(), s.query(), after.query(), busy.query(), follower.query(), flush=True)
import os; os._exit(0)
"""


def test_the_null_drivers_work_can_take_time():
    assert run("-c", TIMED_WORK).stdout == "True True False False False\n" * 2
