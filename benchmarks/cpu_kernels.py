"""How fast CUDA C runs on the CPU device, beside plain C++, NumPy and NVIDIA Warp's CPU device.

Needs g++ or clang++, and two idle cores. Warp is left out unless it is installed (pip install warp-lang).
Contenders take turns, each one's best time counts, and every result is checked. Exits with status 1 if a
target is missed.
"""

import argparse
import ctypes
import functools
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import rtcore as rt

BLOCK = 256
ITERATIONS = 200  # of the logistic map, which keeps its value in a register
BARRIERS = 64

# Ways to write saxpy's index and its bound check.
CHECKS = {
    "if": "int i = blockIdx.x * blockDim.x + threadIdx.x; if (i < n)",
    "return": "unsigned i = threadIdx.x + blockDim.x * blockIdx.x; if (i >= n) return;",
    "size_t": "size_t i = size_t(blockIdx.x) * blockDim.x + threadIdx.x; if (i < size_t(n))",
    "two_sided": "int i = int(blockIdx.x * blockDim.x) + int(threadIdx.x); if (i >= 0 && i <= n - 1)",
    "clamped": "int i = min(int(blockIdx.x * blockDim.x + threadIdx.x), n - 1);",
    "loop": "for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += gridDim.x * blockDim.x)",
}
SAXPY = """
extern "C" __global__ void saxpy_{}(float a, const float* x, const float* y, float* out, int n) {{
    {} out[i] = a * x[i] + y[i];
}}
"""
KERNELS = """
extern "C" __global__ void logistic(const float* x, float* out, int iterations) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    float value = x[i];
    for (int step = 0; step < iterations; ++step) value = 2.5f * value * (1 - value);
    out[i] = value;
}
extern "C" __global__ void rotate(const float* x, float* out, int turns) {
    __shared__ float ring[2][256];
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    float value = x[i];
    for (int turn = 0; turn < turns; ++turn) {
        ring[turn % 2][threadIdx.x] = value;
        __syncthreads();
        value = ring[turn % 2][(threadIdx.x + 1) % 256];
    }
    out[i] = value;
}
"""
PLAIN_LOOP = """
extern "C" void saxpy(float a, const float* x, const float* y, float* out, int n) {
    for (int i = 0; i < n; ++i) out[i] = a * x[i] + y[i];
}
"""

Run = Callable[[], object]


def build_plain_loop(folder: Path, name: str, *options: str) -> Any:
    compiler = shlex.split(os.environ.get("CXX", "")) or [shutil.which("g++") or "clang++"]
    (folder / "loop.cpp").write_text(PLAIN_LOOP)
    command = [*compiler, "-O3", "-march=native", *options, "-shared", "-fPIC", "loop.cpp", "-o", name]
    subprocess.run(command, cwd=folder, check=True)
    loop = ctypes.CDLL(str(folder / name)).saxpy
    loop.argtypes = [ctypes.c_float, *[ctypes.c_void_p] * 3, ctypes.c_int]
    return loop


def load_warp(folder: Path) -> tuple[Any, Any, Any] | None:
    try:
        import warp as wp
    except ImportError:
        return None
    wp.config.kernel_cache_dir = str(folder / "warp")
    wp.config.enable_backward = False
    if hasattr(wp, "LOG_WARNING"):
        wp.config.log_level = wp.LOG_WARNING
    floats = wp.array(dtype=float)

    @wp.kernel
    def saxpy(a: float, x: floats, y: floats, out: floats):
        i = wp.tid()
        out[i] = a * x[i] + y[i]

    @wp.kernel
    def logistic(x: floats, out: floats, iterations: int):
        i = wp.tid()
        value = x[i]
        for _ in range(iterations):
            value = 2.5 * value * (1.0 - value)
        out[i] = value

    return wp, saxpy, logistic


class Bench:
    """Every contender reads and writes the same memory."""

    def __init__(self, folder: Path, seconds: float) -> None:
        self.seconds = seconds
        self.dev = rt.device("cpu")
        self.module = self.dev.compile(KERNELS + "".join(SAXPY.format(*each) for each in CHECKS.items()))
        variants = {"C++ loop": [], "C++ loop, not vectorised": ["-fno-tree-vectorize"]}
        if os.uname().machine == "x86_64":  # rtcore may ask for these too
            variants["C++ loop, widest vectors"] = ["-mprefer-vector-width=512"]
        self.loops = {
            name: build_plain_loop(folder, f"loop{number}.so", *options)
            for number, (name, options) in enumerate(variants.items())
        }
        self.warp = load_warp(folder)

    def allocate(self, n: int) -> None:
        self.n = n
        self.buffers = [self.dev.pinned(n, "float32") for _ in range(3)]
        self.x, self.y, self.out = (buffer.array for buffer in self.buffers)
        self.x[:], self.y[:] = np.random.default_rng(0).uniform(0.1, 0.9, (2, n))

    def launcher(self, stream: rt.Stream, name: str, *arguments: object) -> Run:
        kernel, grid = self.module[name], self.n // BLOCK

        def run() -> None:
            stream.launch(kernel, grid, BLOCK, *arguments)
            stream.synchronize()

        return run

    def warp_launcher(self, index: int, *arguments: object) -> dict[str, Run]:
        if self.warp is None:
            return {}
        wp, kernel = self.warp[0], self.warp[index]
        inputs = [
            wp.array(a, copy=False, device="cpu") if isinstance(a, np.ndarray) else a for a in arguments
        ]
        return {"Warp, CPU device": wp.launch(kernel, self.n, inputs, device="cpu", record_cmd=True).launch}

    def race(self, title: str, contenders: dict[str, Run], expected: np.ndarray) -> dict[str, float]:
        for run in contenders.values():
            self.out[:] = 0
            run()
            np.testing.assert_allclose(self.out, expected, rtol=1e-5)
        best = dict.fromkeys(contenders, float("inf"))
        end = time.perf_counter() + self.seconds
        while time.perf_counter() < end:
            for name, run in contenders.items():
                for _ in range(3):
                    start = time.perf_counter()
                    run()
                    best[name] = min(best[name], time.perf_counter() - start)
        print(f"\n{title}")
        for name, seconds in best.items():
            print(f"  {name:28}{seconds * 1e6:12.1f} us")
        return best

    def elementwise(self, n: int) -> bool:
        self.allocate(n)
        x, y, out = self.x, self.y, self.out
        pointers = [array.ctypes.data for array in (x, y, out)]
        ours = {
            f"rtcore, {form}": self.launcher(self.dev.default_stream, f"saxpy_{form}", 2.0, *self.buffers, n)
            for form in CHECKS
        }
        contenders = {
            **ours,
            **{name: functools.partial(loop, 2.0, *pointers, n) for name, loop in self.loops.items()},
            "NumPy": lambda: np.add(np.multiply(x, 2, out=out), y, out=out),
            **self.warp_launcher(1, 2.0, x, y, out),
        }
        best = self.race(f"Elementwise: saxpy of {n:,} floats, on one thread", contenders, 2 * x + y)
        ratio = max(best[name] for name in ours) / min(best[name] for name in self.loops)
        return verdict(
            f"The slowest form takes {ratio:.2f} times the fastest C++ loop", "at most 1.25", ratio <= 1.25
        )

    def compute_bound(self) -> bool:
        self.allocate(1 << 19)
        x, out = self.x, self.out

        def with_numpy() -> None:
            out[:] = x
            for _ in range(ITERATIONS):
                np.multiply(2.5 * out, 1 - out, out=out)

        def on_threads(count: int) -> Run:
            stream = self.dev.stream(dispatcher=rt.ThreadDispatcher(count))
            return self.launcher(stream, "logistic", self.buffers[0], self.buffers[2], ITERATIONS)

        contenders = {
            "rtcore, 1 thread": on_threads(1),
            "rtcore, 2 threads": on_threads(2),
            "NumPy": with_numpy,
            **self.warp_launcher(2, x, out, ITERATIONS),
        }
        title = f"Compute-bound: {ITERATIONS} steps of the logistic map on {self.n:,} floats"
        best = self.race(title, contenders, np.full(self.n, 0.6))
        gain = best["rtcore, 1 thread"] / best["rtcore, 2 threads"]
        return verdict(f"{gain:.2f} times faster on two threads", "at least 1.7", gain >= 1.7)

    def barriers(self) -> bool:
        self.allocate(32 * BLOCK)
        run = self.launcher(self.dev.default_stream, "rotate", self.buffers[0], self.buffers[2], BARRIERS)
        title = f"Barriers: {BARRIERS} in each of 32 blocks of {BLOCK}, with a shared store and load between"
        best = self.race(title, {"rtcore": run}, np.roll(self.x.reshape(-1, BLOCK), -BARRIERS, 1).ravel())
        nanoseconds = best["rtcore"] * 1e9 / (self.n * BARRIERS)
        return verdict(f"{nanoseconds:.1f} ns for each thread and barrier", "under 100", nanoseconds < 100)


def verdict(figure: str, target: str, met: bool) -> bool:
    print(f"  {figure} (target: {target}): {'met' if met else 'MISSED'}")
    return met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=3, help="how long each comparison runs")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(Path(folder), arguments.seconds)
        warp = f"Warp {bench.warp[0].__version__}" if bench.warp else "no Warp (pip install warp-lang)"
        cores = len(os.sched_getaffinity(0))
        print(f"CPU device: {bench.dev.attributes.name}, {cores} cores; NumPy {np.__version__}; {warp}")
        met = [
            bench.elementwise(1 << 16),
            bench.elementwise(1 << 22),
            bench.compute_bound(),
            bench.barriers(),
        ]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
