"""The time of a whole small request: upload, ten kernels, download and wait, beside plain C++.

It is also timed with kernels that read and write pinned memory in place of the copies. It runs on the
installed driver and checks every answer. The status is 1 if rtcore or the C++ fails or answers wrongly.
"""

import argparse
import contextlib
import json
import math
import statistics
import sys
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import interleaved
import numpy as np
import request_contenders as contenders

import rtcore as rt

GOAL = 1.05
BASELINE = "C++"
PEERS = ("cuda.core", "PyTorch graph")
# The requests of one turn. The first tenth is not counted, as the last contender's data fills the caches.
TURN = {"hardware": 200, "simulated": 10}


@dataclass
class Entry:
    memory: str
    name: str
    turn: contenders.Turn | None = None
    absent: str | None = None
    error: str | None = None
    turns: list[list[int]] = field(default_factory=list)

    @contextlib.contextmanager
    def dropped_on_error(self) -> Iterator[None]:
        try:
            yield
        except contenders.UnavailableError as error:
            self.turn, self.absent = None, str(error)
        except Exception as error:
            traceback.print_exc()
            self.turn, self.error = None, f"{type(error).__name__}: {error}".partition("\n")[0]

    def take_turn(self, random: np.random.Generator, count: int) -> float:
        """Every request has a new input, so an answer that is read too early is wrong."""
        if self.turn:
            with self.dropped_on_error():
                rows = random.integers(0, 1000, (count, contenders.WIDTH)).astype("float32")
                times, answers = self.turn(rows)
                wrong = (np.reshape(answers, rows.shape) != contenders.expected(rows)).any(axis=1).sum()
                if wrong:
                    raise ValueError(f"{wrong} of {count} answers are wrong")
                self.turns.append([int(time) for time in times[count // 10 :]])
                return statistics.median(self.turns[-1])
        return math.nan


def gather() -> list[Entry]:
    entries = []
    for memory, copies in (("copies", True), ("pinned", False)):
        makers: dict[str, Callable[[], contenders.Turn]] = {BASELINE: partial(contenders.cpp, copies)}
        if copies:  # a Pipeline always copies
            makers |= {"pipe.run": contenders.pipe_run, "await pipe.infer": contenders.pipe_infer}
        makers |= {
            "rtcore graph": partial(contenders.rtcore_graph, copies, awaited=False),
            "rtcore graph, await": partial(contenders.rtcore_graph, copies, awaited=True),
            "cuda.core": partial(contenders.cuda_core, copies),
            "PyTorch graph": partial(contenders.pytorch, copies),
        }
        for name, make in makers.items():
            entries.append(entry := Entry(memory, name))
            with entry.dropped_on_error():
                entry.turn = make()
    return entries


def measure(entries: list[Entry], count: int, seconds: float) -> list[dict[str, Any]]:
    random = np.random.default_rng(0)
    interleaved.sample(
        {n: partial(entry.take_turn, random, count) for n, entry in enumerate(entries)}, seconds
    )
    rows: list[dict[str, Any]] = []
    for entry in entries:
        row: dict[str, Any] = {key: getattr(entry, key) for key in ("memory", "name", "absent", "error")}
        rows.append(row)
        if entry.turn:
            times = np.ravel(entry.turns[1:]) / 1000  # without the warm-up round
            row |= {"requests": len(times), **{f"p{q}_us": float(np.percentile(times, q)) for q in (50, 99)}}
            baseline = next(r for r in rows if (r["memory"], r["name"]) == (entry.memory, BASELINE))
            if "requests" in baseline:
                row |= {f"p{q}_ratio": row[f"p{q}_us"] / baseline[f"p{q}_us"] for q in (50, 99)}
    return rows


def show(report: dict[str, Any]) -> None:
    on_gpu = report["driver"] == "hardware"
    print(f"One request of {contenders.NBYTES} bytes and {contenders.LAYERS} kernels, in microseconds")
    print(f"On {report['device']}; {report['machine']}")
    if on_gpu:
        print("This ran on a GPU.")
    else:
        print("SIMULATED: this is a rehearsal. The times are the simulator's, and say nothing about a GPU.")
    for memory, title in (("copies", "With copies"), ("pinned", "In pinned memory")):
        print(f"\n{title:24}" + "".join(f"{h:>10}" for h in ("p50", "p99", "p50/C++", "p99/C++", "requests")))
        for row in (row for row in report["rows"] if row["memory"] == memory):
            line = f"  {row['name']:22}"
            if "requests" not in row:
                print(line + (f"FAILED: {row['error']}" if row["error"] else f"left out: {row['absent']}"))
                continue
            line += f"{row['p50_us']:10.1f}{row['p99_us']:10.1f}"
            line += "".join(f"{row.get(key, math.nan):10.2f}" for key in ("p50_ratio", "p99_ratio"))
            line += f"{row['requests']:10}"
            if on_gpu and row["name"] not in (BASELINE, *PEERS) and "p50_ratio" in row:
                line += "  goal met" if row["p50_ratio"] <= GOAL else "  goal missed"
            print(line)
    print(f"\nThe goal on a GPU is a p50 of at most {GOAL} times that of C++. The contenders took turns.")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    parser.add_argument("--seconds", type=float, default=6, help="time to spend measuring")
    arguments = parser.parse_args()
    try:
        device = rt.device("cuda:0").attributes.name
    except rt.DeviceUnavailableError as error:
        parser.exit(2, f"{error}\n")
    driver = "simulated" if "Simulated" in device else "hardware"
    rows = measure(gather(), TURN[driver], arguments.seconds)
    report = {"version": 1, "driver": driver, "device": device, "machine": interleaved.machine()}
    report |= {"goal": GOAL, "rows": rows}
    if arguments.json:
        print(json.dumps(report, indent=2))
    else:
        show(report)
    return int(any(row["error"] for row in rows if row["name"] not in PEERS))


if __name__ == "__main__":
    sys.exit(main())
