"""Many benchmarks over parameter axes, interleaved."""

import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, TypeVar, overload

import rtcore as rt
from rtcore._native._base import innermost_device, reraise_interrupt
from rtcore.bench import _cases, _options, _text
from rtcore.bench._baseline import is_baseline
from rtcore.bench._cases import MAX_BENCHMARKS, Benchmark, Grid
from rtcore.bench._jobs import InProcess, InWorkers, Job
from rtcore.bench._measure import chosen_device
from rtcore.bench._options import Mode
from rtcore.bench._plan import TIMEOUT, Plan, Source, SuiteError
from rtcore.bench._progress import ProgressBar
from rtcore.bench._provenance import git_commit
from rtcore.bench._result import Named, describe, refuse_duplicates
from rtcore.bench._results import Results

Setup = TypeVar("Setup", bound=Callable[..., object])


class RunReached(BaseException):
    """Ends a worker's import of a script at the script's own isolated run, which would start another."""


class _Origin(NamedTuple):
    """The top-level line that made a suite, directly or through functions."""

    path: str
    line: int
    module: str
    package: str | None


class Suite:
    """Cases over parameter axes. `options` are `measure`'s, as defaults for every case.

    `baseline` gives the parameters, such as {"impl": "torch"}, that each case's speed-ups are over.
    """

    __module__ = "rtcore.bench"

    _in_worker: ClassVar[bool] = False

    def __init__(
        self, name: str = "", *, baseline: Mapping[str, object] | None = None, **options: Any
    ) -> None:
        if not isinstance(name, str):
            raise TypeError(f"name must be a string, not {type(name).__name__}")
        if not isinstance(baseline, Mapping | None):
            raise TypeError(
                f"baseline must be a dict such as {{'impl': 'torch'}}, not {type(baseline).__name__}"
            )
        labels = {axis: _cases.label_of(axis, value) for axis, value in (baseline or {}).items()}
        self.name = name
        self._baseline = Named(params=labels).params
        self._options = _options.checked(options)
        self._benchmarks: list[Benchmark] = []
        self._origin = _find_origin()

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
        grid = Grid(mode, axes, MAX_BENCHMARKS - len(self._benchmarks))

        def add(setup: Setup) -> Setup:
            added = grid.benchmarks(setup, name)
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
        only: str | Iterable[str] = "",
        table: bool = True,
        progress: bool | None = None,
        isolate: bool = False,
        timeout: float | None = None,
        **options: Any,
    ) -> Results:
        """Measures the benchmarks in turns, and prints a table.

        One that raises gets no time and is listed in `failures`, and the others go on.

        Args:
            only: Part of a label, or a parameter such as "n=64", or a list of those.
            progress: Whether to draw a bar on standard error; by default, if that is a terminal.
            isolate: Run in a worker process, which imports the suite's file again. A crash, hang, exit or
                device fault then fails only the benchmark that caused it.
            timeout: With `isolate`, the seconds that a benchmark's set-up, or one of its turns, may take.
            options: These override the suite's and the cases'.
        """
        overrides, patterns = _options.checked(options), _cases.patterns_of(only)
        if not isinstance(isolate, bool):
            raise TypeError(f"isolate must be True or False, not {type(isolate).__name__}")
        if timeout is not None and not isolate:
            raise ValueError("timeout needs isolate=True, as only another process can be stopped")
        job: Job
        if isolate:
            job = InWorkers(self._plan(device, patterns, overrides, timeout))
        else:
            job = self._in_process(device, patterns, overrides)
        try:
            with ProgressBar(progress) as bar:
                job.run(bar)
        except KeyboardInterrupt:
            for results in job.results() if table else ():
                _text.show(results.table())
            raise
        (results,) = job.results()
        if table:
            _text.show(results.table())
        return results

    def _choose(self, patterns: Sequence[str]) -> list[Benchmark]:
        try:
            chosen = _cases.select(self._benchmarks, patterns)
        except ValueError as error:
            reraise_interrupt(error)
            raise SuiteError(str(error)) from None
        baseline = self._baseline
        if baseline and not any(is_baseline(each.identity.params, baseline) for each in self._benchmarks):
            raise SuiteError(f"no benchmark has the baseline's parameters, {describe(baseline)}")
        return chosen

    def _in_process(
        self, device: rt.Device | str | None, patterns: Sequence[str], overrides: Mapping[str, Any]
    ) -> InProcess:
        chosen = self._choose(patterns)
        folder = os.path.dirname(self._origin.path) if self._is_importable() and self._origin else "."
        facts = {"name": self.name, "baseline": self._baseline, "commit": git_commit(folder)}
        return InProcess(chosen, chosen_device(device), self._options, overrides, facts)

    def _plan(
        self, device: object, patterns: Sequence[str], overrides: Mapping[str, Any], timeout: float | None
    ) -> Plan:
        if self._in_worker:
            raise RunReached
        self._choose(patterns)
        if self._origin is None or not self._is_importable():
            raise ValueError(
                "An isolated run imports the suite's file again, and this suite has no file. Keep it in a "
                "variable at the top level of a .py file."
            )
        for name in ("reset", "check", "reference"):
            if overrides.get(name) is not None:
                raise ValueError(
                    f"{name} cannot be sent to a worker process: give it to the suite or the Work"
                )
        device = innermost_device() if device is None else device
        if not isinstance(device, rt.Device | str | None):
            raise TypeError(f"device must be a device or its name, not {type(device).__name__}")
        source = Source(
            self._origin.path,
            signature=self._signature,
            package=self._origin.package,
            search_path=list(map(str, sys.path)),
            argv=sys.argv,
        )
        seconds = TIMEOUT if timeout is None else _options.check_float(timeout, "timeout", 0.001)
        return Plan([source], None if device is None else str(device), patterns, overrides, seconds)

    @property
    def _signature(self) -> list[Any]:
        """What tells it from the file's other suites."""
        return [self._origin and self._origin.line, self.name, self.labels]

    def _is_importable(self) -> bool:
        """A suite made in a test or a notebook has only the launcher's file above it."""
        if self._origin is None:
            return False
        module = sys.modules.get(self._origin.module)
        if os.path.abspath(getattr(module, "__file__", None) or "") != self._origin.path:
            return True  # it was run from its path, and its variables cannot be seen
        return any(value is self for value in tuple(vars(module).values()))

    def __repr__(self) -> str:
        return f"<rtcore.bench.Suite {self.name!r}, {len(self._benchmarks)} benchmarks>"


def _find_origin() -> _Origin | None:
    frame = sys._getframe()
    while frame.f_code.co_name != "<module>" and frame.f_back is not None:
        frame = frame.f_back
    names = frame.f_globals
    path = names.get("__file__")
    if frame.f_code.co_name != "<module>" or not isinstance(path, str) or path.startswith("<"):
        return None
    return _Origin(os.path.abspath(path), frame.f_lineno, names.get("__name__", ""), names.get("__package__"))
