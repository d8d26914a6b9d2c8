"""What a hit in the compiler's disk cache costs, beside a compile of the same source.

Needs no GPU. Exits with status 1 if a hit costs more than a twentieth of a compile.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import rtcore as rt

TARGET = 1 / 20

SAXPY = """
extern "C" __global__ void saxpy(float a, const float* x, float* y, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] += a * x[i];
}
"""
HEADER_COUNT = 20

FIRST_CALL = """
import pathlib, sys, time
import numpy, rtcore as rt
start = time.perf_counter()
compiler = rt.Compiler(sys.argv[1])
imported = time.perf_counter()
compiler.compile(pathlib.Path(sys.argv[2]), name=sys.argv[3])
print(imported - start, time.perf_counter() - imported)
"""

# A process imports the compiler's Python modules once, before its first hit or compile alike.
import_times: list[float] = []


def write_sources(folder: Path) -> dict[str, Path]:
    includes = "#include <cuda_fp16.h>\n"
    for index in range(HEADER_COUNT):
        (folder / f"part{index}.h").write_text(f"__device__ inline int part{index}() {{ return {index}; }}\n")
        includes += f'#include "part{index}.h"\n'
    (folder / "plain.cu").write_text(SAXPY)
    (folder / "headers.cu").write_text(includes + SAXPY)
    return {"saxpy": folder / "plain.cu", f"fp16, {HEADER_COUNT} headers": folder / "headers.cu"}


def in_this_process(arch: str, source: Path, name: str) -> float:
    start = time.perf_counter()
    rt.Compiler(arch).compile(source, name=name)
    return time.perf_counter() - start


def in_a_new_process(arch: str, source: Path, name: str) -> float:
    command = [sys.executable, "-c", FIRST_CALL, arch, str(source), name]
    importing, call = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.split()
    import_times.append(float(importing))
    return float(call)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arch", nargs="+", default=["sm_90", "cpu"])
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()

    met = True
    print(f"{os.uname().machine}, {os.cpu_count()} cores, no GPU. Target: a hit is at most 1/20 of a compile")
    print(f"{'arch':8}{'source':20}{'process':10}{'compile ms':>12}{'hit ms':>10}{'ratio':>9}")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["RTCORE_CACHE_DIR"] = os.path.join(scratch, "cache")
        os.environ.pop("RTCORE_CACHE_SIZE", None)
        # An installed package has its bytecode.
        os.environ["PYTHONPYCACHEPREFIX"] = os.path.join(scratch, "bytecode")
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        sources = write_sources(Path(scratch))
        for arch in arguments.arch:
            for label, source in sources.items():
                # Loading NVRTC is no part of a compile in a running process.
                in_this_process(arch, source, "warm-up")
                for process, measure in [("running", in_this_process), ("new", in_a_new_process)]:
                    # A new name makes a new entry.
                    names = [f"{process}{repeat}" for repeat in range(arguments.repeats)]
                    miss = statistics.median(measure(arch, source, name) for name in names)
                    hit = statistics.median(measure(arch, source, name) for name in names)
                    ratio = f"1/{miss / hit:.0f}"
                    print(f"{arch:8}{label:20}{process:10}{miss * 1e3:12.1f}{hit * 1e3:10.2f}{ratio:>9}")
                    met &= hit <= miss * TARGET
    print(f"Importing the compiler, once per process: {statistics.median(import_times) * 1e3:.1f} ms")
    print("Target met" if met else "Target MISSED")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
