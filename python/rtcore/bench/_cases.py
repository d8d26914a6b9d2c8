"""Cases, the benchmarks that their axes make, and choosing among those."""

import dataclasses
import enum
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

import rtcore as rt
from rtcore.bench import _options
from rtcore.bench._options import Options
from rtcore.bench._result import Named, Parameter

MAX_BENCHMARKS = 10_000


class Skip(Exception):
    """A case raises this, with a reason, for parameters or a device that it does not suit."""

    __module__ = "rtcore.bench"


class Work:
    """What a case returns: the function to time, with any of `measure`'s options, such as `reference`."""

    __module__ = "rtcore.bench"

    def __init__(self, fn: Callable[[rt.Stream], object], **options: Any) -> None:
        _options.check_function(fn, "fn")
        self.fn = fn
        self.options = _options.checked(options)

    def __repr__(self) -> str:
        return f"<rtcore.bench.Work {self.fn!r}, options: {', '.join(self.options) or 'none'}>"


@dataclasses.dataclass(frozen=True)
class Benchmark:
    identity: Named
    setup: Callable[..., object]
    arguments: dict[str, object]


class Grid:
    """Every combination of some modes and the values of some axes."""

    def __init__(self, mode: Any, axes: Mapping[str, object], room: int = MAX_BENCHMARKS) -> None:
        self._modes = list(mode) if isinstance(mode, Iterable) and not isinstance(mode, str) else [mode]
        if not self._modes:
            raise ValueError("a case needs at least one mode")
        self._points = {axis: _points(axis, values) for axis, values in axes.items()}
        if len(self._modes) * math.prod(map(len, self._points.values())) > room:
            raise ValueError(f"a suite holds at most {MAX_BENCHMARKS:,} benchmarks")

    def benchmarks(self, setup: Callable[..., object], name: str | None) -> list[Benchmark]:
        _options.check_function(setup, "a case")
        title = getattr(setup, "__name__", type(setup).__name__) if name is None else name
        made = []
        for mode, *point in itertools.product(self._modes, *self._points.values()):
            labels = {axis: label for axis, (label, _) in zip(self._points, point, strict=True)}
            values = {axis: value for axis, (_, value) in zip(self._points, point, strict=True)}
            made.append(Benchmark(Named(name=title, params=labels, mode=mode), setup, values))
        return made


def patterns_of(only: str | Iterable[str]) -> list[str]:
    patterns = list(only) if isinstance(only, Iterable) and not isinstance(only, str) else [only]
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise TypeError("only must be a string or a list of strings")
    return patterns


def select(benchmarks: Sequence[Benchmark], patterns: Sequence[str]) -> list[Benchmark]:
    """Those that match, for each axis that is named, one of its patterns, and one of the other patterns.

    "n=64" names the axis n, and is exact if some benchmark has that value. Others are parts of labels.
    """
    if not benchmarks:
        raise ValueError("the suite has no cases")

    def settings(benchmark: Benchmark) -> dict[str, str]:
        return {f"{axis}={value}": axis for axis, value in benchmark.identity.params.items()}

    axis_of = {setting: axis for benchmark in benchmarks for setting, axis in settings(benchmark).items()}
    axes = set(axis_of.values())

    def matches(pattern: str, benchmark: Benchmark) -> bool:
        return pattern in (settings(benchmark) if pattern in axis_of else benchmark.identity.label)

    groups: dict[str | None, list[str]] = {}
    for pattern in patterns:
        axis, equals, _ = pattern.partition("=")
        groups.setdefault(axis_of.get(pattern, axis if equals and axis in axes else None), []).append(pattern)
    chosen = [
        benchmark
        for benchmark in benchmarks
        if all(any(matches(each, benchmark) for each in group) for group in groups.values())
    ]
    if not chosen:
        wanted = " and ".join(" or ".join(map(repr, group)) for group in groups.values())
        raise ValueError(f"no benchmark's label contains {wanted}")
    return chosen


def _points(axis: str, values: object) -> list[tuple[Parameter, object]]:
    """An axis's values, each with the label that results know it by."""
    if isinstance(values, Mapping):
        points = [(label_of(axis, label), value) for label, value in values.items()]
    elif isinstance(values, Iterable) and not isinstance(values, str | bytes):
        points = [(label_of(axis, value), value) for value in itertools.islice(values, MAX_BENCHMARKS + 1)]
    else:
        hint = ". Options go to Suite(...) or Work(...)." if hasattr(Options, axis) else ""
        raise TypeError(f"the axis {axis!r} must be a list of values, not {type(values).__name__}{hint}")
    if not points:
        raise ValueError(f"the axis {axis!r} has no values")
    return points


def label_of(axis: str, value: object) -> Parameter:
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    if isinstance(value, Parameter):
        return value
    text = str(getattr(value, "__name__", value))
    if " at 0x" in text:  # it would match nothing in the next run
        raise TypeError(f"a value of the axis {axis!r} has no lasting name: give a dict of label: value")
    return text
