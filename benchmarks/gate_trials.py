"""How often the regression gate is wrong, on real runs of a compute-bound and a memory-bound kernel.

Each kernel is in the suite twice: unchanged, and with 10% more work in the new version. Exits with
status 1 if `--against` misses a target: at most 1 false alarm in 20, and at least 18 slowdowns found.
"""

import argparse
import contextlib
import io
import json
import statistics
import sys
import tempfile
import time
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
    return lambda stream: stream.launch(kernel, 1, 32, x, STEPS * percent // 100)

@suite.case(percent=PERCENT)
def memory(device, percent):
    kernel = device.compile(SOURCE)["memory"]
    x, y = (device.zeros(KIBIBYTES * 128, "float32") for _ in range(2))

    # More passes over the same data, since more data might no longer fit the same cache.
    def passes(stream):
        for _ in range(percent // 10):
            stream.launch(kernel, KIBIBYTES // 2, 256, x, y)
    return passes
'''
KERNELS = ("compute", "memory")
WAYS = ("against", "processes", "single")
# Enough that a launch's fixed cost is small, so that 10% more work takes 10% more time.
STEPS = 50_000


def write_suites(folder: Path, max_time: float, kibibytes: int) -> None:
    for version, percent in {"old": 100, "new": 110}.items():
        settings = ({"unchanged": 100, "slowed": percent}, max_time, STEPS, kibibytes)
        (folder / f"{version}.py").write_text(f"PERCENT, MAX_TIME, STEPS, KIBIBYTES = {settings}{SUITE}")


def command(*words: object) -> dict:
    with contextlib.redirect_stdout(io.StringIO()) as output:
        status = rtcore([*map(str, words), "--json"])
    assert status in (0, 1), output.getvalue()
    return json.loads(output.getvalue())


def trial(way: str, folder: Path, device: rt.Device) -> dict[tuple[str, str], dict]:
    old, new = folder / "old.py", folder / "new.py"
    if way == "against":
        found = command("bench", new, "--against", old, "-d", device)
    else:
        for suite in (old, new):
            processes = 5 if way == "processes" else 1
            command("bench", suite, "--processes", processes, "-d", device, "-o", suite.with_suffix(".json"))
        found = command("compare", old.with_suffix(".json"), new.with_suffix(".json"))
    assert not (found["failed"] or found["invalid"]), found
    return {(each["name"], each["params"]["percent"]): each for each in found["comparisons"]}


def report(way: str, trials: list[dict[tuple[str, str], dict]]) -> bool:
    """Says whether the targets are met."""
    alarms = sum(any(each[name, "unchanged"]["verdict"] == "slower" for name in KERNELS) for each in trials)
    print(f"{way}: unchanged code failed {alarms} of {len(trials)} trials")
    met = alarms <= 0.05 * len(trials)
    for name in KERNELS:
        found = sum(each[name, "slowed"]["verdict"] == "slower" for each in trials)
        change = statistics.median(each[name, "slowed"]["ratio"] for each in trials) - 1
        print(f"{way}: the {name}-bound kernel's slowdown (median {change:+.1%}) was found in {found}")
        met &= found >= 0.9 * len(trials)
    return met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", help="default: RTCORE_DEVICE, else the first GPU, else the CPU")
    parser.add_argument("--way", choices=WAYS, action="append", help="default: all")
    parser.add_argument("--trials", type=int, default=20)
    parser.add_argument("--max-time", type=float, default=0.4, help="seconds for each benchmark")
    parser.add_argument("--kibibytes", type=int, default=512, help="the memory-bound kernel's data")
    arguments = parser.parse_args()
    device, met = rt.device(arguments.device), True
    print(f"On {device} ({device.attributes.name})")
    with tempfile.TemporaryDirectory() as folder:
        write_suites(Path(folder), arguments.max_time, arguments.kibibytes)
        for way in arguments.way or WAYS:
            trials = []
            for _ in range(arguments.trials):
                began = time.monotonic()
                trials.append(trial(way, Path(folder), device))
                cells = (f"{each['ratio'] - 1:+8.1%} {each['verdict']:9}" for each in trials[-1].values())
                print(*cells, f"{time.monotonic() - began:.1f} s", flush=True)
            met &= report(way, trials) or way != "against"
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
