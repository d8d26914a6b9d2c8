"""Costs that must not grow with the size of a program: each is timed at a large size beside a small one.

It runs on the null driver, and exits with status 1 if a target is missed.
"""

import itertools
import random
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial

import interleaved
import null_driver
import ratios
from ratios import Row

import rtcore as rt

TARGET = 2
STREAMS, EXECUTABLES, VIEWS = (8, 1000), (2000, 20_000), 4096
SOURCE = 'extern "C" __global__ void touch(float* x) { *x = 1; }'


def compared(
    name: str, peer: str, large: Callable[[], float], small: Callable[[], float], seconds: float
) -> Row:
    samples = interleaved.sample({"large": large, "small": small}, seconds)
    large_ns, small_ns = (statistics.median(samples[size]) for size in ("large", "small"))
    return ratios.row(name, large_ns, peer, small_ns, times=TARGET)


def launches(kernel: rt.Kernel, plan: list[tuple[rt.Stream, rt.Buffer]]) -> float:
    start = time.perf_counter_ns()
    for stream, buffer in plan:
        stream.launch(kernel, 1, 1, buffer)
    return (time.perf_counter_ns() - start) / len(plan)


def shared_kernel(quick: bool) -> Iterator[Row]:
    device, (few, many) = rt.device("cuda"), STREAMS

    def in_turn(count: int) -> Callable[[], float]:
        buffer = device.empty(1, "float32")
        plan = [(device.stream(), buffer) for _ in range(count)]
        return partial(launches, device.compile(SOURCE)["touch"], plan * (4 * many // count))

    name = f"launch, {many:,} streams share the kernel"
    yield compared(name, f"{few} streams", in_turn(many), in_turn(few), 0 if quick else 2)


def shared_buffer(quick: bool) -> Iterator[Row]:
    device, (few, many) = rt.device("cuda"), (count // (10 if quick else 1) for count in EXECUTABLES)
    stream = device.stream()
    with stream.capture() as graph:
        stream.launch(device.compile(SOURCE)["touch"], 1, 1, device.empty(1, "float32"))

    def drop(count: int, step: int) -> float:
        executables = [graph.instantiate() for _ in range(count)][::step]
        start = time.perf_counter_ns()
        while executables:
            executables.pop()
        device.synchronize()  # which waits for the releases too
        return (time.perf_counter_ns() - start) / count

    for order, step in (("newest", 1), ("oldest", -1)):
        name = f"drop one of {many:,} executables, {order} first"
        yield compared(name, f"one of {few:,}", partial(drop, many, step), partial(drop, few, step), 0)


def race_checker(quick: bool) -> Iterator[Row]:
    device, count = rt.device("cuda"), VIEWS // (16 if quick else 1)
    kernel, whole = device.compile(SOURCE)["touch"], device.empty(count, "float32")
    views = [whole[index : index + 1] for index in range(count)]
    orders = {"ascending": views, "descending": views[::-1], "random": random.Random(0).sample(views, count)}

    def checked(streams: list[rt.Stream], operands: list[rt.Buffer]) -> float:
        with rt.check_races():
            return launches(kernel, list(zip(itertools.cycle(streams), operands)))

    for width in (1, 4):
        streams = [device.stream() for _ in range(width)]
        usual = partial(checked, streams, views[:width] * (count // width))
        for order, operands in orders.items():
            name = f"checked launch, {count:,} views, {order}, {width} stream{'s' * (width > 1)}"
            yield compared(name, "one view a stream", partial(checked, streams, operands), usual, 0)


if __name__ == "__main__":
    null_driver.enter()
    sections = {"streams": shared_kernel, "executables": shared_buffer, "races": race_checker}
    sys.exit(ratios.main(__doc__, sections))
