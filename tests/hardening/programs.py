"""Runs random programs on devices, and compares what they read back with the NumPy model."""

import argparse
import functools
import gc
import time

import numpy as np
from hardening import model
from hardening.generator import generate
from hardening.usage import check_for_leaks, objects_in_use

import rtcore as rt

SOURCE = """
extern "C" __global__ void mix(unsigned* target, const unsigned* source, int count, unsigned factor) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < count) target[i] = target[i] * factor + source[i] + i;
}
extern "C" __global__ void dawdle() { __nanosleep(500000); }
"""


@functools.cache
def kernels(dev):
    module = dev.compile(SOURCE, name="programs")
    return module["mix"], module["dawdle"]


def run(code, dev, mix, pause, default, pool):
    seen = []
    names = {"dev": dev, "mix": mix, "pause": pause, "np": np, "gc": gc, "seen": seen}
    exec(code, names | {"allocators": {"default": default, "pool": pool}})
    return [array.tolist() for array in seen]


def run_on_model(code):
    return run(code, model.Device(), model.mix, model.pause, None, model.Inert())


def run_on_device(code, dev):
    default = dev.allocator
    pool = rt.PoolAllocator(default, block_size=4096)
    try:
        return run(code, dev, *kernels(dev), default, pool)
    finally:
        dev.allocator = default


def check(seeds, devices):
    """Returns the number of lines run on each device."""
    lines = 0
    for seed in seeds:
        source = generate(seed)
        code = compile(source, f"program {seed}", "exec")
        expected = run_on_model(code)
        lines += source.count("\n") + 1
        for dev in devices:
            try:
                assert run_on_device(code, dev) == expected, "the results differ from the model's"
            except Exception as error:
                numbered = (f"{number:4} {line}" for number, line in enumerate(source.splitlines(), 1))
                error.add_note("\n".join([f"Program {seed} on {dev}:", *numbered]))
                raise
    return lines


def check_leaving_nothing(seeds, devices):
    for dev in devices:
        kernels(dev)
        dev.default_stream.empty(1).close()  # the driver's pool is made on first use, and then stays
    before = objects_in_use(devices)
    lines = check(seeds, devices)
    check_for_leaks(devices, before, count=objects_in_use)
    return lines


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    options = parser.parse_args()
    devices, started = [rt.device("cpu"), rt.device("cuda")], time.monotonic()
    lines = check_leaving_nothing(range(options.first, options.first + options.count), devices)
    print(f"{options.count:,} programs of {lines:,} lines in all agree with the model on {devices}.")
    print(f"It took {time.monotonic() - started:.0f} s, and {time.process_time():.0f} s of CPU.")


if __name__ == "__main__":
    main()
