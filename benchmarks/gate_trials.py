"""How often the regression gate is wrong, on real runs of a compute-bound and a memory-bound kernel.

Each kernel is in the suite twice: unchanged, and with 10% more work in the new version. Exits with
status 1 if `--against` misses a target: at most 1 false alarm in 20, and at least 18 slowdowns found.
"""

import argparse
import contextlib
import io
import json
import runpy
import statistics
import sys
import tempfile
import time
from pathlib import Path

import rtcore as rt
from rtcore import bench
from rtcore._cli import main as rtcore

CASES = '''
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

def compute(device, size):
    kernel, x = device.compile(SOURCE)["compute"], device.zeros(32, "float32")
    return lambda stream: stream.launch(kernel, 1, 32, x, size)

def memory(device, size):
    kernel = device.compile(SOURCE)["memory"]
    x, y = (device.zeros(size * 256, "float32") for _ in range(2))
    return lambda stream: stream.launch(kernel, size, 256, x, y)
'''
KERNELS = ("compute", "memory")
WAYS = ("against", "processes", "single")
# Long enough that a launch's fixed cost is small, so that 10% more work takes 10% more time.
SHORTEST_MS = 0.2


def write_suites(folder: Path, device: rt.Device, max_time: float) -> None:
    (folder / "cases.py").write_text(CASES)
    cases, sizes = runpy.run_path(str(folder / "cases.py")), dict.fromkeys(KERNELS, 100)
    for name in KERNELS:
        while (
            ms := bench.measure(cases[name](device, sizes[name]), device=device, max_time=0.05).min_ms
        ) < SHORTEST_MS:
            sizes[name] *= 2
        print(f"The {name}-bound kernel takes {ms:.2f} ms")
    for version, percent in {"old": 100, "new": 110}.items():
        lines = [CASES, f"suite = bench.Suite(max_time={max_time})"]
        for name, size in sizes.items():
            lines.append(
                f"suite.case(size={ ({'unchanged': size, 'slowed': size * percent // 100}) })({name})"
            )
        (folder / f"{version}.py").write_text("\n".join(lines))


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
    return {(each["name"], each["params"]["size"]): each for each in found["comparisons"]}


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
    parser.add_argument("--max-time", type=float, default=0.2, help="seconds for each benchmark")
    arguments = parser.parse_args()
    device, met = rt.device(arguments.device), True
    print(f"On {device} ({device.attributes.name})")
    with tempfile.TemporaryDirectory() as folder:
        write_suites(Path(folder), device, arguments.max_time)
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
