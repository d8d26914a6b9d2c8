"""What a step costs: a graph runner's `submit`, clients in lockstep, and a lone client of a pipeline.

`submit` runs on the null driver, and the clients there and on the CPU device. Nothing here runs on a GPU.
Exits with status 1 if a target is missed.
"""

import argparse
import asyncio
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import interleaved
import null_driver
import numpy as np
import serving
from serving import INPUTS, OUTPUTS, ROWS

import rtcore as rt

Figure = dict[str, Any]
DEVICES = {"cuda": "null driver", "cpu": "CPU device"}
LOCKSTEP_CLIENTS, LOCKSTEP_STEPS, LONE_REQUESTS = 8, 500, 3000
# By hand, two sets of staging memory are taken in turn, each with a graph and an event.
QUEUE = "staged_x[...] = batch; replay(stream); record(done)"
TAKE_TURN = "this, last = last, this; staged_x, replay, done, _ = this"
STEPS = {
    "A submit": ("submit(x=batch)", f"{TAKE_TURN}; done.sync(); {QUEUE}"),
    "A submit and the last step's result": (
        "step, previous = submit(x=batch), step; previous.result()['y']",
        f"{TAKE_TURN}; {QUEUE}; _, _, done, result = last; done.sync(); result()",
    ),
}


def figure(name: str, value: float, at_most: float, detail: str = "") -> Figure:
    return {"name": name, "value": value, "at_most": at_most, "met": value <= at_most, "detail": detail}


def compared(name: str, ours: list[float], peer: str, theirs: list[float], at_most: float) -> Figure:
    detail = f"{statistics.median(ours):.0f} ns against {statistics.median(theirs):.0f} ns"
    return figure(f"{name}, over {peer}", interleaved.share(ours, theirs), at_most, detail)


def python_calls(function: partial[object]) -> int:
    events: list[str] = []
    sys.setprofile(lambda frame, event, argument: events.append(event))
    function()
    sys.setprofile(None)
    return events.count("call")


def submit(seconds: float) -> Iterator[Figure]:
    device, batch = rt.device("cuda"), np.ones((ROWS, INPUTS), "float32")
    ports = {"inputs": {"x": rt.Row(INPUTS, "float32")}, "outputs": {"y": rt.Row(OUTPUTS, "float32")}}
    runner = rt.GraphRunner(device.stream(), serving.model(device), **ports)
    sets = [serving.cuda_core_requests()[1] for _ in range(2)]
    stream = sets[0]["stream"]
    this, last = ((each["staged_x"], each["replay"], stream.record(), each["result"]) for each in sets)
    names = {"this": this, "last": last, "stream": stream, "record": stream.record, "batch": batch}
    names |= {"submit": runner.submit, "step": runner.submit(x=batch)}
    for name, statements in STEPS.items():
        timers = [interleaved.repeated(statement, names) for statement in statements]
        ours, theirs = interleaved.sample({each: partial(each, 200) for each in timers}, seconds).values()
        yield compared(name, ours, "cuda.core by hand", theirs, 1)

    calls, step = [], runner.submit(x=batch)
    step.result()
    for _ in range(1000):
        with null_driver.counting() as counted:
            step, previous = runner.submit(x=batch), step
        previous.result()
        calls.append(null_driver.charged(counted))
    yield figure("Driver calls in a submit", max(calls), 2)
    calls.clear()
    for _ in range(1000):
        with null_driver.counting() as counted:
            runner.submit(x=batch)
        calls.append(null_driver.charged(counted))
    yield figure("Driver calls in a submit, if no step is waited for", max(calls), 2)
    runner.submit(x=batch).result()
    yield figure("Python functions that a submit runs", python_calls(partial(runner.submit, x=batch)), 0)


async def lockstep(kind: str) -> Figure:
    row = np.ones(INPUTS, "float32")

    async def client() -> None:
        for _ in range(LOCKSTEP_STEPS):
            await pipe.infer(x=row)

    with serving.pipeline(rt.device(kind), (1, 4, 16)) as pipe:
        await asyncio.gather(*(client() for _ in range(LOCKSTEP_CLIENTS)))
        batches = pipe.stats()["batches"] / LOCKSTEP_STEPS
    return figure(f"Batches a step for {LOCKSTEP_CLIENTS} clients, {DEVICES[kind]}", batches, 1.2)


async def print_lone_latency(kind: str) -> None:
    row = np.ones(INPUTS, "float32")
    with serving.pipeline(rt.device(kind), (1, 4, 16)) as pipe:
        times = [time.perf_counter_ns()]
        for _ in range(LONE_REQUESTS):
            await pipe.infer(x=row)
            times.append(time.perf_counter_ns())
    print(np.median(np.diff(times)))


def lone_client(kind: str, baseline: Path, seconds: float) -> Figure:
    """Each sample is a new process, since where its threads land can change the latency twofold."""

    def latency(**environment: str) -> float:
        code = f"import asyncio, serving_steps; asyncio.run(serving_steps.print_lone_latency({kind!r}))"
        place = {"cwd": Path(__file__).parent, "env": os.environ | environment}
        return float(subprocess.check_output([sys.executable, "-c", code], **place))

    cases = {"ours": latency, "theirs": partial(latency, PYTHONPATH=str(baseline.resolve()))}
    ours, theirs = interleaved.sample(cases, 5 * seconds).values()
    return compared(f"A lone client's latency, {DEVICES[kind]}", ours, "the baseline", theirs, 1.1)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    parser.add_argument("--seconds", type=float, default=4, help="for each submit (default: 4)")
    parser.add_argument(
        "--baseline", type=Path, metavar="FOLDER", help="another rtcore, installed with pip install --target"
    )
    arguments = parser.parse_args()
    if arguments.baseline and not (arguments.baseline / "rtcore").is_dir():
        parser.error(f"{arguments.baseline} has no rtcore")
    null_driver.enter()
    figures = [*submit(arguments.seconds), *(asyncio.run(lockstep(kind)) for kind in DEVICES)]
    if arguments.baseline:
        figures += [lone_client(kind, arguments.baseline, arguments.seconds) for kind in DEVICES]
    if arguments.json:
        print(json.dumps({"version": 1, "machine": interleaved.machine(), "figures": figures}, indent=2))
    else:
        print(f"{interleaved.machine()}; no GPU\n")
        for row in figures:
            verdict = "met" if row["met"] else "MISSED"
            print(
                f"{row['name']:58}{row['value']:7.3f}  at most {row['at_most']:<4g}{verdict:8}{row['detail']}"
            )
    return int(not all(row["met"] for row in figures))


if __name__ == "__main__":
    sys.exit(main())
