"""Times several things in many short rounds, so that a noisy machine slows them all alike."""

import os
import platform
import random
import statistics
import time
import timeit
from collections.abc import Callable, Hashable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

Key = TypeVar("Key", bound=Hashable)

_MIN_ROUNDS = 5


def repeated(statement: str, names: Mapping[str, object], unroll: int = 10) -> Callable[[int], float]:
    """Gives `run(count)`, which runs the statement `count` times and returns the nanoseconds each took.

    The names are local variables and the loop is unrolled, so the loop itself costs about a nanosecond.
    `count` is a multiple of `unroll`. The garbage collector stays on, as it is for users.
    """
    used = [name for name in compile(statement, "<statement>", "exec").co_names if name in names]
    setup = "\n".join(["import gc; gc.enable()", *(f"{name} = _names[{name!r}]" for name in used)])
    timer = timeit.Timer("\n".join([statement] * unroll), setup, time.perf_counter_ns, {"_names": names})
    return lambda count: timer.timeit(count // unroll) / count


def sample(cases: Mapping[Key, Callable[[], float]], seconds: float) -> dict[Key, list[float]]:
    """Calls each case once a round, in a new order, for about `seconds`. A warm-up round is dropped."""
    samples: dict[Key, list[float]] = {key: [] for key in cases}
    order, shuffler = list(cases), random.Random(0)
    for case in cases.values():
        case()
    rounds, end = 0, time.monotonic() + seconds
    while rounds < _MIN_ROUNDS or time.monotonic() < end:
        shuffler.shuffle(order)
        for key in order:
            samples[key].append(cases[key]())
        rounds += 1
    return samples


def share(ours: Sequence[float], theirs: Sequence[float]) -> float:
    """The median, over the rounds, of our time as a share of theirs in the same round."""
    return statistics.median(a / b for a, b in zip(ours, theirs, strict=True))


def machine() -> str:
    """The processor, the cores that this process may use, and the Python."""
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    model = next((line.split(":", 1)[1].strip() for line in lines if line.startswith("model name")), None)
    cores = len(os.sched_getaffinity(0))
    return f"{model or platform.machine()}, {cores} cores, Python {platform.python_version()}"
