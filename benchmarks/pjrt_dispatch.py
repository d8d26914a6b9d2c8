"""What it costs to run a trivial program and wait for it, beside jax.jit, and whether memory stays flat.

Runs on the CPU plugin and needs JAX. Exits with status 1 if a target is missed.
"""

import argparse
import os
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np

from rtcore import pjrt

TARGET_RATIO = 0.5
# A leak of the smallest allocation on each execution would be 30 times as much.
TARGET_BYTES_PER_EXECUTION = 1.0
BATCH = 2000


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def microseconds_each(batch: Callable[[], None]) -> float:
    start = time.perf_counter()
    batch()
    return (time.perf_counter() - start) / BATCH * 1e6


def verdict(met: bool) -> str:
    return "met" if met else "MISSED"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--rounds", type=int, default=101, help=f"of {BATCH} calls on each side (default: 101)"
    )
    parser.add_argument(
        "--executions", type=int, default=1_000_000, help="for the memory check (default: 1000000)"
    )
    options = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")

    host = np.arange(4, dtype="float32")
    jitted, on_jax = jax.jit(lambda x: x + x), jax.device_put(host)
    client = pjrt.Client("cpu", cpu_device_count=1)
    executable, x = client.compile(jax.export.export(jitted)(host).mlir_module()), client.upload(host)
    np.testing.assert_array_equal(executable(x)[0].numpy(), jitted(on_jax))

    def ours() -> None:
        for _ in range(BATCH):
            executable(x)[0].synchronize()

    def theirs() -> None:
        for _ in range(BATCH):
            jitted(on_jax).block_until_ready()

    ours()
    theirs()
    # In turns, so that a change in the machine's speed falls on both.
    rounds = [(microseconds_each(ours), microseconds_each(theirs)) for _ in range(max(options.rounds, 1))]
    ours_us, theirs_us = map(statistics.median, zip(*rounds, strict=True))
    ratio = statistics.median(mine / other for mine, other in rounds)

    batches, before = max(options.executions // BATCH, 1), resident_bytes()
    for _ in range(batches):
        ours()
    growth, executions = resident_bytes() - before, batches * BATCH

    fast, flat = ratio <= TARGET_RATIO, growth <= TARGET_BYTES_PER_EXECUTION * executions
    major, minor = client.plugin.api_version
    print(f"{client.plugin.path.name} (API {major}.{minor}) and JAX {jax.__version__}, both on the CPU")
    print(
        f"{os.uname().machine}, {len(os.sched_getaffinity(0))} cores; "
        f"x + x on float32[4], medians of {len(rounds)} rounds"
    )
    print(f"rtcore, checked call and synchronize  {ours_us:7.2f} us")
    print(f"jax.jit and block_until_ready         {theirs_us:7.2f} us")
    print(f"{'ratio':37} {ratio:7.2f}     target at most {TARGET_RATIO}: {verdict(fast)}")
    print(
        f"resident memory over {executions:,} executions: {growth:+,} bytes; "
        f"target at most {TARGET_BYTES_PER_EXECUTION:g} byte each: {verdict(flat)}"
    )
    return 0 if fast and flat else 1


if __name__ == "__main__":
    sys.exit(main())
