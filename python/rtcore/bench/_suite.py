"""Many benchmarks over parameter axes, interleaved."""

import dataclasses
import enum
import itertools
import math
import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from time import perf_counter
from typing import Any, TypeVar, overload

import numpy as np

import rtcore as rt
from rtcore._native._base import contextmanager, reraise_interrupt
from rtcore.bench import _options, _text
from rtcore.bench._errors import explain
from rtcore.bench._measure import chosen_device
from rtcore.bench._options import Mode, Options
from rtcore.bench._progress import ProgressBar
from rtcore.bench._resources import DeviceResources
from rtcore.bench._result import Named, Omission, Parameter, Result, refuse_duplicates
from rtcore.bench._results import Results, describe_run
from rtcore.bench._sampler import Sampler

MAX_BENCHMARKS = 10_000
_SLICE_SAMPLES = 5
_SLICE_SECONDS = 0.05

Setup = TypeVar("Setup", bound=Callable[..., object])


class Skip(Exception):
    """A case raises this, with a reason, for parameters or a device that it does not suit."""

    __module__ = "rtcore.bench"


class Work:
    """What a case returns: the function to time, with any of `measure`'s options, such as `check`."""

    __module__ = "rtcore.bench"

    def __init__(self, fn: Callable[[rt.Stream], object], **options: Any) -> None:
        _options.check_function(fn, "fn")
        self.fn = fn
        self.options = _options.checked(options)

    def __repr__(self) -> str:
        return f"<rtcore.bench.Work {self.fn!r}, options: {', '.join(self.options) or 'none'}>"


@dataclasses.dataclass(frozen=True)
class _Benchmark:
    identity: Named
    setup: Callable[..., object]
    arguments: dict[str, object]


class Suite:
    """Cases over parameter axes. `options` are `measure`'s, as defaults for every case."""

    __module__ = "rtcore.bench"

    def __init__(self, name: str = "", **options: Any) -> None:
        if not isinstance(name, str):
            raise TypeError(f"name must be a string, not {type(name).__name__}")
        self.name = name
        self._options = _options.checked(options)
        self._benchmarks: list[_Benchmark] = []

    @overload
    def case(self, setup: Setup, /) -> Setup: ...
    @overload
    def case(
        self, name: str | None = None, /, *, mode: Mode | Iterable[Mode] = "hot", **axes: object
    ) -> Callable[[Setup], Setup]: ...
    def case(self, name: Any = None, /, *, mode: Any = "hot", **axes: object) -> Any:
        """Decorates `setup(device, **parameters)`, which returns a function to time, or a `Work`.

        It makes a benchmark of each mode with each combination of the axes' values. An axis is a list of
        values, or a dict of them by label.
        """
        if callable(name):
            return self.case(None, mode=mode, **axes)(name)
        modes = list(mode) if isinstance(mode, Iterable) and not isinstance(mode, str) else [mode]
        if not modes:
            raise ValueError("a case needs at least one mode")
        points = [_points(axis, values) for axis, values in axes.items()]
        if len(self._benchmarks) + len(modes) * math.prod(map(len, points)) > MAX_BENCHMARKS:
            raise ValueError(f"a suite holds at most {MAX_BENCHMARKS:,} benchmarks")

        def add(setup: Setup) -> Setup:
            _options.check_function(setup, "a case")
            title = getattr(setup, "__name__", type(setup).__name__) if name is None else name
            added = []
            for each_mode, *point in itertools.product(modes, *points):
                labels = {axis: label for axis, (label, _) in zip(axes, point, strict=True)}
                values = {axis: value for axis, (_, value) in zip(axes, point, strict=True)}
                added.append(_Benchmark(Named(name=title, params=labels, mode=each_mode), setup, values))
            refuse_duplicates(benchmark.identity for benchmark in [*self._benchmarks, *added])
            self._benchmarks += added
            return setup

        return add

    @property
    def labels(self) -> list[str]:
        """A line for each benchmark: its name, parameters and mode."""
        return [benchmark.identity.label for benchmark in self._benchmarks]

    def run(
        self,
        device: rt.Device | str | None = None,
        *,
        only: str = "",
        table: bool = True,
        progress: bool | None = None,
        **options: Any,
    ) -> Results:
        """Measures the benchmarks whose label contains `only`, in turns, and prints a table.

        One that raises gets no time and is listed in `failures`, and the others go on. The progress bar is
        on standard error, by default if that is a terminal. `options` override the suite's and the cases'.
        """
        overrides = _options.checked(options)
        chosen = [benchmark for benchmark in self._benchmarks if only in benchmark.identity.label]
        if not chosen:
            raise ValueError(f"no benchmark's label contains {only!r}" if only else "the suite has no cases")
        device = chosen_device(device)
        with DeviceResources(device) as resources, ProgressBar(progress) as bar:
            runs = [_Run(benchmark, resources, self._options, overrides) for benchmark in chosen]
            _interleave(runs, bar)
        results = Results(
            [run.result for run in runs if run.result],
            name=self.name,
            failures=[run.failure for run in runs if run.failure],
            skipped=[run.skip for run in runs if run.skip],
            **describe_run(device),
        )
        if table:
            _text.show(results.table())
        return results

    def __repr__(self) -> str:
        return f"<rtcore.bench.Suite {self.name!r}, {len(self._benchmarks)} benchmarks>"


class _Run:
    """One benchmark on its way to a result, a failure or a skip. It has a sampler while under way."""

    def __init__(
        self,
        benchmark: _Benchmark,
        resources: DeviceResources,
        defaults: dict[str, Any],
        overrides: dict[str, Any],
    ) -> None:
        self.identity = benchmark.identity
        self.sampler: Sampler | None = None
        self.result: Result | None = None
        self.failure: Omission | None = None
        self.skip: Omission | None = None
        self._benchmark, self._resources, self._defaults, self._overrides = (
            benchmark,
            resources,
            defaults,
            overrides,
        )

    def prepare(self) -> None:
        device = self._resources.device
        with self._recording_failure(), device.stream() as stream:
            made = self._benchmark.setup(device, **self._benchmark.arguments)
            if not (isinstance(made, Work) or callable(made)):
                raise TypeError(f"a case returns a function or a bench.Work, not {type(made).__name__}")
            work = made if isinstance(made, Work) else Work(made)
            options = Options(self.identity.mode, **(self._defaults | work.options | self._overrides))
            self.sampler = Sampler(work.fn, options, self._resources, stream)
            self.sampler.prepare()

    def run_slice(self, sampler: Sampler, after_another: bool) -> None:
        with self._recording_failure(), sampler.stream:
            if after_another:
                sampler.rewarm()
            ends = perf_counter() + _SLICE_SECONDS
            for _ in range(_SLICE_SAMPLES):
                sampler.sample()
                if sampler.stopped_by or perf_counter() >= ends:
                    break
            if sampler.stopped_by:
                self.result, self.sampler = sampler.finish(self.identity.name, self.identity.params), None

    @contextmanager
    def _recording_failure(self) -> Iterator[None]:
        try:
            yield
        except Skip as skip:
            self.skip, self.sampler = Omission(**vars(self.identity), reason=str(skip)), None
        except Exception as error:
            reraise_interrupt(error)
            self.failure, self.sampler = Omission(**vars(self.identity), reason=explain(error)), None


def _interleave(runs: list[_Run], bar: ProgressBar) -> None:
    """Short turns in a changing order, so that a drifting machine slows every benchmark alike."""
    for run in runs:
        if bar.is_due:
            bar.draw(0, f"preparing {run.identity.label}")
        run.prepare()
    shuffler, latest = random.Random(0), runs[-1]
    while turns := [run for run in runs if run.sampler]:
        shuffler.shuffle(turns)
        for run in turns:
            if bar.is_due:
                done = sum(other.sampler.progress if other.sampler else 1 for other in runs)
                bar.draw(done / len(runs), run.identity.label)
            if run.sampler:
                run.run_slice(run.sampler, run is not latest)
            latest = run


def _points(axis: str, values: object) -> list[tuple[Parameter, object]]:
    """An axis's values, each with the label that results know it by."""
    if isinstance(values, Mapping):
        points = [(_label(axis, label), value) for label, value in values.items()]
    elif isinstance(values, Iterable) and not isinstance(values, str | bytes):
        points = [(_label(axis, value), value) for value in itertools.islice(values, MAX_BENCHMARKS + 1)]
    else:
        hint = ". Options go to Suite(...) or Work(...)." if hasattr(Options, axis) else ""
        raise TypeError(f"the axis {axis!r} must be a list of values, not {type(values).__name__}{hint}")
    if not points:
        raise ValueError(f"the axis {axis!r} has no values")
    return points


def _label(axis: str, value: object) -> Parameter:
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
