"""What the allocators cost in time, driver calls and memory.

It runs on the null driver, where only the libraries cost time, driver calls are counted and device memory
is only addresses. It exits with status 1 if a target is missed.
"""

import argparse
import functools
import itertools
import json
import random
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass

import contenders
import interleaved
import null_driver
import server_trace

import rtcore as rt

BATCH = 2000
COUNTED_OPERATIONS = 20_000
FEW_LIVE = 1000
BATCH_SIZES = (512, 384, 256, 192, 128, 96, 64, 32, 8, 1)
TRACE_SEEDS = (0, 1, 2)
MIB = 1 << 20


@dataclass(frozen=True)
class Figure:
    name: str
    value: float
    at_most: float | None
    detail: str = ""

    @property
    def met(self) -> bool | None:
        return None if self.at_most is None else self.value <= self.at_most


def ratio(name: str, ours: list[float], theirs: list[float], at_most: float | None) -> Figure:
    detail = f"{statistics.median(ours):.0f} ns against {statistics.median(theirs):.0f} ns"
    return Figure(name, interleaved.share(ours, theirs), at_most, detail)


def with_allocator(
    dev: rt.Device, allocator: rt.Allocator, run: Callable[[int], float]
) -> Callable[[], float]:
    def once() -> float:
        dev.allocator = allocator
        return run(BATCH)

    return once


def hit_times(dev: rt.Device, base: rt.Allocator, seconds: float) -> Iterator[Figure]:
    """Each statement allocates, and frees by dropping the result."""
    pool, stream, peer = rt.PoolAllocator(base), dev.stream(), contenders.cuda_core()
    tracker = rt.TrackingAllocator(pool)
    tracker.set_key("model", "layer")
    names = {"ordered": stream.empty, "empty": dev.empty, "scratch": stream.scratch}
    runs = {name: interleaved.repeated(f"{name}({contenders.NBYTES})", names) for name in names}
    cases = {name: with_allocator(dev, pool, run) for name, run in runs.items()}
    cases["tracked"] = with_allocator(dev, tracker, runs["ordered"])
    idioms = peer.idioms[contenders.ALLOCATE]
    for idiom in idioms:
        cases[idiom] = with_allocator(dev, pool, interleaved.repeated(idiom, peer.names))
    times = interleaved.sample(cases, seconds)
    core = min((times[idiom] for idiom in idioms), key=statistics.median)
    yield ratio("s.empty from a pool, over cuda.core", times["ordered"], core, 0.25)
    yield ratio("dev.empty from a pool, over cuda.core", times["empty"], core, 0.25)
    yield ratio("s.scratch, over cuda.core", times["scratch"], core, None)
    yield ratio("tracked pool hit, over untracked", times["tracked"], times["ordered"], 1.5)


def driver_calls(dev: rt.Device, base: rt.Allocator) -> Iterator[Figure]:
    dev.allocator = rt.TrackingAllocator(rt.PoolAllocator(base))
    stream = dev.stream()

    def nested_scratch() -> None:
        with stream.scratch(MIB), stream.scratch(4 * MIB), stream.scratch(256):
            pass

    steps: dict[str, Callable[[], object]] = {
        "s.empty from a pool": lambda: stream.empty(4096),
        "dev.empty from a pool": lambda: dev.empty(4096),
        "dev.pinned": lambda: dev.pinned(4096),
        "three nested s.scratch": nested_scratch,
    }
    for name, step in steps.items():
        step()
        dev.synchronize()
        with null_driver.counting() as calls:
            for _ in range(COUNTED_OPERATIONS):
                step()
        yield Figure(f"driver calls, {name}", calls.total() / COUNTED_OPERATIONS, 0)


class Crowd:
    """A pool with many live buffers of mixed sizes, and holes between them."""

    def __init__(self, dev: rt.Device, base: rt.Allocator, count: int) -> None:
        self.pool = dev.allocator = rt.PoolAllocator(base)
        self.empty, self.random = dev.empty, random.Random(count)
        self.live = [dev.empty(size) for size in self.sizes(count + count // 4)]
        del self.live[::5]
        self.oldest = itertools.cycle(range(len(self.live)))

    def sizes(self, count: int) -> list[int]:
        return self.random.choices(range(256, 8193, 256), k=count)

    def pass_through(self, count: int) -> float:
        empty, sizes = self.empty, self.sizes(count)
        started = time.perf_counter_ns()
        for size in sizes:
            empty(size)
        return (time.perf_counter_ns() - started) / count

    def replace_oldest(self, count: int) -> float:
        return self.replace(list(itertools.islice(self.oldest, count)))

    def replace_any(self, count: int) -> float:
        return self.replace(self.random.choices(range(len(self.live)), k=count))

    def replace(self, places: list[int]) -> float:
        empty, live, steps = self.empty, self.live, list(zip(places, self.sizes(len(places)), strict=True))
        started = time.perf_counter_ns()
        for place, size in steps:
            live[place] = empty(size)
        return (time.perf_counter_ns() - started) / len(steps)


def scaling(dev: rt.Device, base: rt.Allocator, many: int, seconds: float) -> Iterator[Figure]:
    crowds = Crowd(dev, base, many), Crowd(dev, base, FEW_LIVE)
    patterns = {
        "free the newest": "pass_through",
        "free the oldest": "replace_oldest",
        "free at random": "replace_any",
    }
    for pattern, method in patterns.items():
        cases = {crowd: with_allocator(dev, crowd.pool, getattr(crowd, method)) for crowd in crowds}
        large, small = interleaved.sample(cases, seconds / 2).values()
        yield ratio(f"{many:,} live over {FEW_LIVE:,}, {pattern}", large, small, 3)
    # What the processor's caches alone make of the last pattern.
    for crowd in crowds:
        crowd.empty = lambda size: [size]
        crowd.live = [crowd.empty(0) for _ in crowd.live]
    cases = {crowd: functools.partial(crowd.replace_any, BATCH) for crowd in crowds}
    large, small = interleaved.sample(cases, seconds / 4).values()
    yield ratio("the same with Python lists in place of buffers", large, small, None)


def fragmentation(dev: rt.Device, base: rt.Allocator) -> Iterator[Figure]:
    for seed in TRACE_SEEDS:
        pool = dev.allocator = rt.PoolAllocator(base)
        server = server_trace.Server(dev.stream(), seed)
        most_used = most_reserved = 0
        for used in server.run():
            most_used, most_reserved = max(most_used, used), max(most_reserved, pool.reserved_bytes)
        detail = f"{most_reserved / MIB:.0f} MiB for {most_used / MIB:.0f} MiB"
        yield Figure(f"trace {seed}: peak reserved over peak used", most_reserved / most_used, None, detail)
        used = server.used_bytes()
        for stage, step in (
            ("at its end", int),
            ("after trim()", pool.trim),
            ("after compact()", pool.compact),
        ):
            step()
            at_most = 1.1 + pool.block_size / used if step == pool.compact else None
            detail = f"{pool.reserved_bytes / MIB:.0f} MiB for {used / MIB:.0f} MiB"
            yield Figure(
                f"trace {seed}: reserved over used {stage}", pool.reserved_bytes / used, at_most, detail
            )


def shared_temporaries(dev: rt.Device, base: rt.Allocator) -> Iterator[Figure]:
    def needed(batch_sizes: tuple[int, ...]) -> int:
        tracker = dev.allocator = rt.TrackingAllocator(base)
        stream, shared, graphs = dev.stream(), rt.Temporaries(), []
        for rows in batch_sizes:
            with stream.capture(temporaries=shared) as graph:
                server_trace.forward(stream, rows)
            graphs.append(graph)
        return tracker.usage().peak_bytes

    largest, together = needed(BATCH_SIZES[:1]), needed(BATCH_SIZES)
    detail = f"{together / MIB:.0f} MiB against {largest / MIB:.0f} MiB"
    yield Figure("ten batch sizes, over the largest alone", together / largest, 1.1, detail)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    parser.add_argument("--seconds", type=float, default=3, help="time to spend on each group of timings")
    parser.add_argument("--live", type=int, default=1_000_000, help="buffers in the larger crowd")
    arguments = parser.parse_args()
    if arguments.live < FEW_LIVE:
        parser.error(f"--live must be at least {FEW_LIVE}")
    null_driver.enter()
    dev = rt.device("cuda")
    base = dev.allocator
    figures = [
        *hit_times(dev, base, arguments.seconds),
        *driver_calls(dev, base),
        *fragmentation(dev, base),
        *shared_temporaries(dev, base),
        *scaling(dev, base, arguments.live, arguments.seconds),
    ]
    if arguments.json:
        rows = [asdict(figure) | {"met": figure.met} for figure in figures]
        report = {"version": 1, "device": dev.attributes.name, "machine": interleaved.machine()}
        print(json.dumps(report | {"figures": rows}, indent=2))
    else:
        print(f"Allocators on {dev.attributes.name}; {interleaved.machine()}\n\n{'':52}  figure  target")
        for figure in figures:
            target = "-" if figure.at_most is None else f"{figure.at_most:.2f}"
            verdict = {True: "met", False: "MISSED", None: ""}[figure.met]
            print(f"{figure.name:52}{figure.value:8.2f}{target:>8}  {verdict:8}{figure.detail}".rstrip())
        print(
            "\nA time is one allocation with its free; a ratio of times is the median of interleaved rounds."
        )
        print("Driver calls are per step once warm, with none left out. Used bytes are those asked for.")
    return int(any(figure.met is False for figure in figures))


if __name__ == "__main__":
    sys.exit(main())
