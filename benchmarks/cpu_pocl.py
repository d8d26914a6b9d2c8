"""Kernels that were written for a GPU, on one thread of the CPU device and of PoCL, and under the checker.

PoCL is left out unless it is installed (Debian's pocl-opencl-icd, and pip install pyopencl). Contenders take
turns, each one's best time counts, and every result is checked. Exits with status 1 if a target is missed.
"""

import argparse
import math
import os
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import rtcore as rt

FOLDER = Path(__file__).with_name("gpu_kernels")
EACH_TARGET, MEAN_TARGET, CHECKER_TARGET = 1.0, 0.3, 30

Array = NDArray[Any]
Run = Callable[[], object]


class Case(NamedTuple):
    grid: tuple[int, ...]
    block: tuple[int, ...]
    inputs: list[tuple[int, ...]]  # their shapes
    n: int
    reference: Callable[..., Array]


def gelu(x: Array) -> Array:
    return np.asarray(0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))))


def softmax(x: Array) -> Array:
    return np.asarray(np.exp(x) / np.exp(x).sum(axis=1, keepdims=True))


def stencil(x: Array) -> Array:
    return np.pad(0.2 * (x[1:-1, 1:-1] + x[1:-1, :-2] + x[1:-1, 2:] + x[:-2, 1:-1] + x[2:, 1:-1]), 1)


CASES = {
    "triad": Case((128,), (256,), [(1 << 22,)] * 2, 1 << 22, lambda x, y: x + 3 * y),
    "gelu": Case((1 << 13,), (256,), [(1 << 21,)], 1 << 21, gelu),
    "naive_matmul": Case((24, 24), (16, 16), [(384, 384)] * 2, 384, np.matmul),
    "tiled_matmul": Case((24, 24), (16, 16), [(384, 384)] * 2, 384, np.matmul),
    "gemv": Case((2048,), (256,), [(2048, 2048), (2048,)], 2048, np.matmul),
    "softmax": Case((1024,), (256,), [(1024, 2048)], 2048, softmax),
    "stencil": Case((64, 256), (32, 8), [(2048, 2048)], 2048, stencil),
    "warp_gemv": Case((256,), (256,), [(2048, 2048), (2048,)], 2048, np.matmul),
}


class Pocl:
    def __init__(self) -> None:
        os.environ.update(POCL_MAX_PTHREAD_COUNT="1", POCL_CPU_MAX_CU_COUNT="1")
        import pyopencl as cl

        try:
            platform = next(each for each in cl.get_platforms() if "Portable" in each.name)
        except (cl.Error, StopIteration) as error:
            raise ImportError("PoCL is not installed") from error
        device = platform.get_devices(cl.device_type.CPU)[0]
        self.cl, self.context = cl, cl.Context([device])
        self.version = f"PoCL {device.driver_version} ({device.name})"
        self.queue = cl.CommandQueue(self.context)
        self.program = cl.Program(self.context, (FOLDER / "kernels.cl").read_text()).build()

    def launcher(self, name: str, case: Case, arrays: list[Array]) -> Run:
        """The kernel works in the arrays' own memory."""
        cl, kernel = self.cl, self.cl.Kernel(self.program, name)
        buffers = [cl.Buffer(self.context, cl.mem_flags.USE_HOST_PTR, hostbuf=array) for array in arrays]
        threads = tuple(blocks * size for blocks, size in zip(case.grid, case.block, strict=True))
        return lambda: kernel(self.queue, threads, case.block, *buffers, np.int32(case.n)).wait()


def best_times(name: str, module: rt.Module, pocl: Pocl | None, seconds: float) -> dict[str, float]:
    case, device, rng = CASES[name], module.device, np.random.default_rng(0)
    inputs = [device.pinned(shape, "float32") for shape in case.inputs]
    for buffer in inputs:
        rng.standard_normal(dtype="float32", out=buffer.array)
    expected = case.reference(*(buffer.array for buffer in inputs))
    out = device.pinned(expected.shape, "float32")

    def launch() -> None:
        device.default_stream.launch(module[name], case.grid, case.block, *inputs, out, case.n)
        device.default_stream.synchronize()

    contenders: dict[str, Run] = {"rtcore": launch, "checked": rt.check_kernels()(launch)}
    if pocl:
        contenders["PoCL"] = pocl.launcher(name, case, [buffer.array for buffer in (*inputs, out)])
    for run in contenders.values():
        out.array[...] = 0
        run()
        np.testing.assert_allclose(out.array, expected, atol=1e-5 * np.abs(expected).max())
    best = dict.fromkeys(contenders, math.inf)
    end = time.perf_counter() + seconds
    while math.inf in best.values() or time.perf_counter() < end:
        for contender, run in contenders.items():
            for _ in range(1 if contender == "checked" else 3):
                start = time.perf_counter()
                run()
                best[contender] = min(best[contender], time.perf_counter() - start)
    return best


def verdict(what: str, figure: float, target: float) -> bool:
    print(f"{what}: {figure:.2f} (target: at most {target}): {'met' if figure <= target else 'MISSED'}")
    return figure <= target


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=1, help="how long each kernel is timed")
    parser.add_argument("--kernel", nargs="+", choices=CASES, default=list(CASES))
    arguments = parser.parse_args()
    try:
        pocl = Pocl()
    except ImportError:
        pocl = None
    module = rt.device("cpu").compile(FOLDER / "kernels.cu")
    print(f"CPU device: {module.device.attributes.name}; {pocl.version if pocl else 'no PoCL'}\n")
    print(f"{'':14}{'rtcore ms':>11}{'PoCL ms':>11}{'share':>8}{'checked ms':>12}{'slowdown':>10}")
    shares, slowdowns = [], []
    for name in arguments.kernel:
        best = best_times(name, module, pocl, arguments.seconds)
        ours, theirs, checked = (1e3 * best.get(each, math.nan) for each in ("rtcore", "PoCL", "checked"))
        shares.append(ours / theirs)
        slowdowns.append(checked / ours)
        print(f"{name:14}{ours:11.2f}{theirs:11.2f}{shares[-1]:8.2f}{checked:12.1f}{slowdowns[-1]:10.1f}")
    print()
    met = [verdict("The checker's largest slowdown", max(slowdowns), CHECKER_TARGET)]
    if pocl:
        met.append(verdict("The largest share of PoCL's time", max(shares), EACH_TARGET))
        met.append(
            verdict("The geometric mean of the shares", statistics.geometric_mean(shares), MEAN_TARGET)
        )
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
