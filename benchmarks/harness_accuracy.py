"""Whether rtcore.bench tells the truth.

It times work of a known duration, the same work behind slow Python, and compares seeded synthetic runs.
Exits with status 1 if a target is missed.
"""

import argparse
import sys
import time

import numpy as np

import rtcore as rt
from rtcore import bench

TOLERANCE = 0.05
MOST_FALSE_ALARMS = 0.05
FEWEST_FOUND = 0.95
TRIALS, SAMPLES = 400, 200

SOURCE = """
__device__ unsigned long long nanoseconds() {
#ifdef ON_GPU
    unsigned long long now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
#else
    return clock64();
#endif
}
extern "C" __global__ void spin(unsigned long long duration) {
    for (const unsigned long long start = nanoseconds(); nanoseconds() - start < duration;) {}
}
extern "C" __global__ void increment(float* x) { x[blockIdx.x * blockDim.x + threadIdx.x] += 1; }
extern "C" __global__ void chase(const int* next, int* end, int steps) {
    int at = 0;
    while (steps--) at = next[at];
    *end = at;
}
"""


def drifting(random: np.random.Generator) -> np.ndarray:
    level, levels = random.normal(0, 0.04), []
    for step in random.normal(0, 0.04 * np.sqrt(1 - 0.8**2), SAMPLES):
        levels.append(level := 0.8 * level + step)
    return np.exp(levels)


DISTRIBUTIONS = {
    "normal, 5% noise": lambda random: random.normal(1, 0.05, SAMPLES),
    "skewed, 10% noise": lambda random: 0.9 + random.exponential(0.12, SAMPLES),
    "a tenth are outliers": lambda random: (
        random.normal(1, 0.03, SAMPLES) + (random.random(SAMPLES) < 0.1) * random.exponential(5, SAMPLES)
    ),
    "drifting, 4% noise": drifting,
}


def report(what: str, figure: str, target: str, met: bool) -> bool:
    print(f"  {what:44}{figure:>30}   {target:12}{'met' if met else 'MISSED'}")
    return met


def within_tolerance(what: str, measured_ms: float, known_ms: float) -> bool:
    error = measured_ms / known_ms - 1
    figure = f"{measured_ms:.4f} ms, {error:+.2%}"
    return report(what, figure, f"within {TOLERANCE:.0%}", abs(error) <= TOLERANCE)


def known_durations(device: rt.Device, spin: rt.Kernel) -> bool:
    print("Work of a known duration")
    suite = bench.Suite(max_time=0.5)

    @suite.case(mode=["hot", "cold", "graph"], ms=[0.25, 1, 10])
    def kernel(device: rt.Device, ms: float):
        return lambda stream: stream.launch(spin, 1, 1, int(ms * 1e6))

    @suite.case(mode="host", ms=[0.25])
    def python(device: rt.Device, ms: float):
        def busy(stream: rt.Stream) -> None:
            until = time.perf_counter() + ms / 1e3
            stream.launch(spin, 1, 1, 2_000_000)  # which is no part of the cost of queuing
            while time.perf_counter() < until:
                pass

        return busy

    results = suite.run(device, table=False)
    outcomes = [within_tolerance(result.label, result.median_ms, result.params["ms"]) for result in results]
    outcomes += [report(failure.label, failure.reason, "", False) for failure in results.failures]
    return all(outcomes)


def slow_python(device: rt.Device, spin: rt.Kernel) -> bool:
    print("Two kernels of 0.5 ms with slow Python between them, against the same with none")

    def pair(pause: float):
        def queue(stream: rt.Stream) -> None:
            stream.launch(spin, 1, 1, 500_000)
            if pause:
                time.sleep(pause)
            stream.launch(spin, 1, 1, 500_000)

        return queue

    def median(pause: float, **options: object) -> float:
        return bench.measure(pair(pause), device=device, max_time=1, **options).median_ms

    quick = median(0)
    outcomes = [
        within_tolerance(f"{pause * 1e3:g} ms of Python", median(pause), quick) for pause in (0.005, 0.05)
    ]
    print(
        f"  With no gate, as a plain timer sees it, 5 ms of Python gives {median(0.005, gate=False):.2f} ms."
    )
    return all(outcomes)


def slow_python_and_caches(device: rt.Device, increment: rt.Kernel) -> None:
    """A kernel that lives in the cache also feels what a shared machine does to that meanwhile."""
    suite = bench.Suite(max_time=4, noise=0, max_samples=150)

    @suite.case(blocks=[64, 4096], pause=[0, 0.001])
    def kernel(device: rt.Device, blocks: int, pause: float):
        x = device.zeros(blocks * 256, "float32")

        def queue(stream: rt.Stream) -> None:
            if pause:
                time.sleep(pause)
            stream.launch(increment, blocks, 256, x)

        return queue

    results = suite.run(device, table=False)
    print("A kernel that is bound by memory, behind 1 ms of Python, against the same with none (no target)")
    for quick, slow in zip(results.results[::2], results.results[1::2], strict=True):
        found = bench.compare(quick, slow)
        times = f"{quick.median_ms * 1e3:.1f} us, then {slow.median_ms * 1e3:.1f} us"
        print(f"  {quick.params['blocks']} KiB: {times}, {found.ratio - 1:+.1%}, {found.verdict}")


def cold_cache(device: rt.Device, chase: rt.Kernel) -> None:
    lines, stride = 2048, 32
    order = np.random.default_rng(0).permutation(lines) * stride
    table = np.zeros(lines * stride, "int32")
    table[order] = np.roll(order, -1)
    links, end = device.upload(table), device.empty(1, "int32")
    hot, cold = (
        bench.measure(
            lambda s: s.launch(chase, 1, 1, links, end, lines), device=device, mode=mode, max_time=1
        )
        for mode in ("hot", "cold")
    )
    loads = [f"{result.median_ms * 1e6 / lines:.1f} ns {result.mode}" for result in (hot, cold)]
    print(f"A dependent load within {table.nbytes >> 10} KiB takes {' and '.join(loads)} (no target)")


def verdicts() -> bool:
    print(f"Verdicts on {TRIALS} pairs of synthetic runs, each of {SAMPLES} samples")
    outcomes = []
    for name, draw in DISTRIBUTIONS.items():
        random = np.random.default_rng(0)
        alarms = found = 0
        for _ in range(TRIALS):
            old = bench.Result(draw(random).tolist())
            alarms += bench.compare(old, bench.Result(draw(random).tolist())).verdict in ("faster", "slower")
            found += bench.compare(old, bench.Result((1.1 * draw(random)).tolist())).verdict == "slower"
        alarms, found = alarms / TRIALS, found / TRIALS
        outcomes += [
            report(name, f"alike, called changed {alarms:.1%}", "at most 5%", alarms <= MOST_FALSE_ALARMS),
            report("", f"10% slower, found {found:.1%}", "95% or more", found >= FEWEST_FOUND),
        ]
    return all(outcomes)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", help="default: RTCORE_DEVICE, else the first GPU, else the CPU")
    device = rt.device(parser.parse_args().device)
    print(f"On {device} ({device.attributes.name})")
    module = device.compile(SOURCE, options=["-DON_GPU"] if device.kind == "cuda" else [])
    outcomes = [known_durations(device, module["spin"]), slow_python(device, module["spin"])]
    slow_python_and_caches(device, module["increment"])
    cold_cache(device, module["chase"])
    if "Simulated" in device.attributes.name:
        print("SIMULATED: the device times above are the simulator's, and do not decide the exit status.")
        outcomes = []
    return 0 if all([*outcomes, verdicts()]) else 1


if __name__ == "__main__":
    sys.exit(main())
