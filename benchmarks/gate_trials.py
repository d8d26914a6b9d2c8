"""How often the regression gate is wrong, on real runs of a compute-bound and a memory-bound kernel.

Each kernel is in the suite twice: unchanged, and with 10% more work in the new version. Exits with
status 1 if `--against` misses a target: at most 1 false alarm in 20, and at least 18 slowdowns found.
"""

import argparse
import contextlib
import io
import json
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import rtcore as rt
from rtcore._cli import main as rtcore

SUITE = '''
from rtcore import bench

SOURCE = """
extern "C" __global__ void compute(float* x, int steps) {
    float value = x[threadIdx.x];
    for (int step = 0; step < steps; ++step) value = value * 0.999f + 0.5f;
    x[threadIdx.x] = value;
}
extern "C" __global__ void memory(const float* x, float* y) {
    const int i = blockIdx.x * blockDim.x + threadIdx.x;
    y[i] = 2 * x[i] + 1;
}
"""
suite = bench.Suite(max_time=MAX_TIME)

@suite.case(percent=PERCENT)
def compute(device, percent):
    kernel, x = device.compile(SOURCE)["compute"], device.zeros(32, "float32")
    return lambda stream: stream.launch(kernel, 1, 32, x, 40 * percent)

@suite.case(percent=PERCENT)
def memory(device, percent):
    kernel = device.compile(SOURCE)["memory"]
    x, y = (device.zeros(10 * percent * 256, "float32") for _ in range(2))
    return lambda stream: stream.launch(kernel, 10 * percent, 256, x, y)
'''
WAYS = ("against", "processes", "single")


def command(*words: object) -> dict:
    with contextlib.redirect_stdout(io.StringIO()) as output:
        status = rtcore([*map(str, words), "--json"])
    assert status in (0, 1), output.getvalue()
    return json.loads(output.getvalue())


def trial(way: str, folder: Path, device: str) -> list[dict]:
    old, new = folder / "old.py", folder / "new.py"
    if way == "against":
        found = command("bench", new, "--against", old, "-d", device)
    else:
        for suite in (old, new):
            processes = 5 if way == "processes" else 1
            command("bench", suite, "--processes", processes, "-d", device, "-o", suite.with_suffix(".json"))
        found = command("compare", old.with_suffix(".json"), new.with_suffix(".json"))
    assert not (found["failed"] or found["invalid"]), found
    return found["comparisons"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", help="default: RTCORE_DEVICE, else the first GPU, else the CPU")
    parser.add_argument("--way", choices=WAYS, action="append", help="default: all")
    parser.add_argument("--trials", type=int, default=20)
    parser.add_argument("--max-time", type=float, default=0.5, help="seconds for each benchmark")
    parser.add_argument(
        "--stop-after", type=float, default=float("inf"), help="begin no trial after that long"
    )
    arguments = parser.parse_args()
    device, met, began = rt.device(arguments.device), True, time.monotonic()
    print(f"On {device} ({device.attributes.name})")
    with tempfile.TemporaryDirectory() as folder:
        for name, percent in {"old": 100, "new": 110}.items():
            settings = f"PERCENT, MAX_TIME = {({'unchanged': 100, 'slowed': percent}, arguments.max_time)}"
            Path(folder, f"{name}.py").write_text(settings + SUITE)
        for way in arguments.way or WAYS:
            trials, alarms, found = 0, 0, Counter(compute=0, memory=0)
            while trials < arguments.trials and time.monotonic() < began + arguments.stop_after:
                changes = trial(way, Path(folder), str(device))
                slower = [(x["name"], x["params"]["percent"]) for x in changes if x["verdict"] == "slower"]
                trials, alarms = trials + 1, alarms + any(version == "unchanged" for _, version in slower)
                found.update(name for name, version in slower if version == "slowed")
                print(*(f"  {each['ratio'] - 1:+6.1%} {each['verdict']:9}" for each in changes), flush=True)
            print(
                f"{way}: of {trials} trials, unchanged code failed {alarms}; the slowdown was found in "
                f"{found['compute']} for the compute-bound kernel, and {found['memory']} for the memory-bound"
            )
            met &= way != "against" or (alarms <= 0.05 * trials and min(found.values()) >= 0.9 * trials)
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
