"""The results of one run, and the ways to show and keep them."""

import dataclasses
import math
import os
import platform
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

import rtcore as rt
from rtcore._native._base import reraise_interrupt
from rtcore.bench import _csv, _files, _flags, _json, _text
from rtcore.bench._baseline import is_baseline, speedups
from rtcore.bench._result import Named, Omission, Parameter, Result, describe, refuse_duplicates
from rtcore.bench._statistics import Estimate

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_HEADINGS = (
    *("benchmark", "parameters", "mode", "median", "q1", "q3", "p99", "noise", "host"),
    *("bandwidth", "of peak", "compute", "speed-up", "95% interval"),
    *("samples", "processes", "calls", "throttled", "stop", "timed by", "status"),
)
_FLUSH_LEFT = {"benchmark", "parameters", "mode", "stop", "timed by", "status"}


@dataclasses.dataclass(frozen=True, repr=False)
class Results:
    """The `Result`s of a run, with the benchmarks that failed or were skipped, and what it all ran on.

    `commit` is the git commit of the suite's file, and `baseline` the parameters that speed-ups are over.
    """

    __module__ = "rtcore.bench"

    results: Sequence[Result]
    _: dataclasses.KW_ONLY
    name: str = ""
    failures: Sequence[Omission] = ()
    skipped: Sequence[Omission] = ()
    device: Mapping[str, Any] = dataclasses.field(default_factory=dict, hash=False)
    versions: Mapping[str, str | None] = dataclasses.field(default_factory=dict, hash=False)
    created: str = ""
    host: str = ""
    commit: str = ""
    baseline: Mapping[str, Parameter] = dataclasses.field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        for field, kind in (("results", Result), ("failures", Omission), ("skipped", Omission)):
            object.__setattr__(self, field, tuple(getattr(self, field)))
            if not all(isinstance(entry, kind) for entry in getattr(self, field)):
                raise TypeError(f"{field} must be a list of bench.{kind.__name__}")
        for field in ("name", "created", "host", "commit"):
            if not isinstance(getattr(self, field), str):
                raise TypeError(f"{field} must be a string")
        for field in ("device", "versions", "baseline"):
            facts = getattr(self, field)
            if not isinstance(facts, Mapping):
                raise TypeError(f"{field} must be a mapping")
            try:
                object.__setattr__(self, field, Named(params=facts).params)
            except (TypeError, ValueError) as error:
                reraise_interrupt(error)
                raise TypeError(f"{field} must map names to strings or finite numbers") from None
        refuse_duplicates([*self.results, *self.failures, *self.skipped])

    def __len__(self) -> int:
        return len(self.results)

    def __iter__(self) -> Iterator[Result]:
        return iter(self.results)

    def __getitem__(self, index: int) -> Result:
        return self.results[index]

    def find(self, name: str, /, *, mode: str | None = None, **params: object) -> Result:
        """The one result with this name, mode and parameters. Leave out those that are not needed."""

        def matches(entry: Named) -> bool:
            return (
                entry.name == name and mode in (None, entry.mode) and params.items() <= entry.params.items()
            )

        found = list(filter(matches, self.results))
        if len(found) == 1:
            return found[0]
        if not found and (omitted := next(filter(matches, [*self.failures, *self.skipped]), None)):
            raise LookupError(f"{omitted.label} has no time: {_text.visible(omitted.reason)}")
        choices = "; ".join(result.label for result in (found or self.results)[:8]) or "none"
        raise LookupError(f"{len(found)} results match {name!r} with {params}. Among the results: {choices}")

    @property
    def device_label(self) -> str:
        """Such as "cuda:0 (NVIDIA H100)"; empty if the device is not known."""
        name = self.device.get("name")
        return _text.visible(f"{self.device.get('id', '')} ({name})".strip() if name else "")

    @property
    def _title(self) -> str:
        return " on ".join(filter(None, [self.name, self.device_label]))

    def _report(self) -> _text.Report:
        gains = speedups(self.results, self.baseline)
        rows = [
            _row(result, gains.get(result._key), is_baseline(result.params, self.baseline))
            for result in self.results
        ]
        noted: dict[str, list[str]] = {}
        for result in self.results:
            for note in result.notes:
                noted.setdefault(note, []).append(result.label)
        remarks = [("note", f"{_text.first_of(labels)}: {note}") for note, labels in noted.items()]
        remarks += [("skipped", f"{skip.label}: {skip.reason}") for skip in self.skipped]
        remarks += [("FAILED", f"{failure.label}: {failure.reason}") for failure in self.failures]
        origin = [self.host and f"host {self.host}", self.commit and f"commit {_short_commit(self.commit)}"]
        title = ", ".join(filter(None, [self._title, *origin]))
        return _text.Report(title, _HEADINGS, rows, _FLUSH_LEFT, remarks)

    def table(self) -> str:
        """The text that `Suite.run` prints."""
        return self._report().text()

    def to_markdown(self) -> str:
        """The table in Markdown, for a pull request."""
        return self._report().markdown()

    def to_json(self) -> str:
        """Everything, raw samples included, in the format that `load` reads."""
        return _json.encode(vars(self))

    def to_csv(self) -> str:
        """A row of statistics for each benchmark, for a spreadsheet."""
        return _csv.encode(vars(self))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes CSV if the name ends in .csv, and otherwise JSON. If that fails, an older file is kept."""
        text = self.to_csv() if os.fsdecode(path).lower().endswith(".csv") else self.to_json()
        _files.write(path, text.encode(errors="backslashreplace"))

    def plot(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        x: str | None = None,
        y: Literal["time", "bandwidth", "flops"] | None = None,
    ) -> "Figure":
        """Draws each case's medians and quartiles with matplotlib, and saves the figure if given a path.

        `x` names an axis, by default each case's first numeric one. `y` is by default a rate where the
        work was stated, and otherwise time.
        """
        from rtcore.bench import _plot

        return _plot.plot(self.results, self._title, path, x, y)

    def __str__(self) -> str:
        return self.table()

    def __repr__(self) -> str:
        counts = f"{len(self.results)} measured, {len(self.failures)} failed, {len(self.skipped)} skipped"
        return f"<rtcore.bench.Results {self.name!r}, {counts}>"


def load(path: str | os.PathLike[str]) -> Results:
    """Reads results saved as JSON. A damaged, foreign or newer file raises `FormatError`."""
    return _json.decode(_files.read(path), _text.visible(os.fsdecode(path)), Results)


def describe_device(device: rt.Device) -> dict[str, Any]:
    attributes = device.attributes._asdict()
    attributes["compute_version"] = "{}.{}".format(*attributes["compute_version"])
    return {"id": str(device), **attributes}


def describe_versions() -> dict[str, str | None]:
    return {**rt.versions(), "python": platform.python_version(), "numpy": np.__version__}


def _short_commit(commit: str) -> str:
    digits, dash, state = commit.partition("-")
    return digits[:10] + dash + state


def _row(result: Result, gain: Estimate | None, is_base: bool) -> list[object]:
    return [
        result.name,
        describe(result.params),
        result.mode,
        *map(_text.duration, (result.median_ms, result.q1_ms, result.q3_ms, result.p99_ms)),
        f"{result.noise:.1%}" if math.isfinite(result.noise) else "",
        "" if result.host_ms is None else _text.duration(result.host_ms),
        _text.rate(result.bytes_per_s, "B/s"),
        "" if result.share_of_peak is None else f"{result.share_of_peak:.1%}",
        _text.rate(result.flops_per_s, "FLOP/s"),
        "baseline" if is_base else _times(gain.ratio) if gain else "",
        " to ".join(map(_times, gain.interval or ())) if gain else "",
        len(result.samples_ms),
        len(result.samples_per_process) or "",
        result.calls if result.calls > 1 else "",
        result.throttled or "",
        result.stopped_by,
        result._timed_by,
        result._invalidity or ", ".join(flag for flag in result.flags if flag in _flags.CAVEATS),
    ]


def _times(ratio: float) -> str:
    return f"{ratio:#.3g}x" if ratio < 99.95 else f"{ratio:,.0f}x"
