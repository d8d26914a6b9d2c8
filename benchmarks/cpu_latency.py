"""Two latencies that need no GPU: a launch and its wait on the CPU device, and `import rtcore`.

Exits with status 1 if a target is missed.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import interleaved

import rtcore as rt

ROUND_TRIP_TARGET = 1 / 5
IMPORT_TARGET = 1 / 2
BATCH = 200

# rtcore is imported second, so its time is what it adds to NumPy's.
IMPORTS = """
import time
start = time.perf_counter_ns()
import numpy
middle = time.perf_counter_ns()
import rtcore
print(time.perf_counter_ns() - middle, middle - start)
"""


def compared(name: str, peer: str, ours: list[float], theirs: list[float], target: float) -> dict[str, Any]:
    share = interleaved.share(ours, theirs)
    return {
        "operation": name,
        "peer": peer,
        "ns": statistics.median(ours),
        "peer_ns": statistics.median(theirs),
        "share": share,
        "target_share": target,
        "met": share <= target,
        "rounds": len(ours),
    }


def round_trip(seconds: float) -> dict[str, Any]:
    device = rt.device("cpu")
    stream, kernel = device.stream(), device.compile("__global__ void nothing() {}")["nothing"]
    with ThreadPoolExecutor(1) as pool:
        names = {"launch": stream.launch, "wait": stream.synchronize, "kernel": kernel}
        ours = interleaved.repeated("launch(kernel, 1, 1); wait()", names)
        theirs = interleaved.repeated("submit(nothing).result()", {"submit": pool.submit, "nothing": int})
        samples = interleaved.sample({"ours": lambda: ours(BATCH), "theirs": lambda: theirs(BATCH)}, seconds)
    name, peer = "empty launch and wait", "a ThreadPoolExecutor round trip"
    return compared(name, peer, samples["ours"], samples["theirs"], ROUND_TRIP_TARGET)


def import_time(processes: int) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as bytecode:
        # An installed package has its bytecode, which the first process writes.
        environment = {**os.environ, "PYTHONPYCACHEPREFIX": bytecode}
        environment.pop("PYTHONDONTWRITEBYTECODE", None)
        command = [sys.executable, "-c", IMPORTS]
        runs = [subprocess.check_output(command, env=environment).split() for _ in range(1 + processes)][1:]
    ours, theirs = ([float(run[column]) for run in runs] for column in (0, 1))
    return compared("import rtcore, after NumPy", "import numpy", ours, theirs, IMPORT_TARGET)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    parser.add_argument("--seconds", type=float, default=3, help="time to spend on round trips")
    parser.add_argument("--processes", type=int, default=15, help="processes in which to time the imports")
    arguments = parser.parse_args()
    if arguments.processes < 1:
        parser.error("--processes must be at least 1")

    rows = [round_trip(arguments.seconds), import_time(arguments.processes)]
    if arguments.json:
        print(json.dumps({"version": 1, "machine": interleaved.machine(), "operations": rows}, indent=2))
    else:
        print(f"On the CPU device; {interleaved.machine()}\n")
        print(f"{'':28}{'rtcore us':>12}{'peer us':>12}{'share':>8}{'target':>8}{'':10}peer")
        for row in rows:
            print(
                f"{row['operation']:28}{row['ns'] / 1e3:12.2f}{row['peer_ns'] / 1e3:12.2f}{row['share']:8.3f}"
                f"{row['target_share']:8.2f}  {'met' if row['met'] else 'MISSED':8}{row['peer']}"
            )
    return int(not all(row["met"] for row in rows))


if __name__ == "__main__":
    sys.exit(main())
