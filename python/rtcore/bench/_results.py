"""The results of one run, and the ways to show and keep them."""

import dataclasses
import datetime
import math
import os
import platform
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

import rtcore as rt
from rtcore._native._base import reraise_interrupt
from rtcore.bench import _csv, _files, _json, _text
from rtcore.bench._result import Named, Omission, Result, describe, refuse_duplicates

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_HEADINGS = (
    *("benchmark", "parameters", "mode", "median", "q1", "q3", "p99", "noise"),
    *("bandwidth", "compute", "samples", "calls", "throttled", "stop"),
)


@dataclasses.dataclass(frozen=True, repr=False)
class Results:
    """The `Result`s of a run, with the benchmarks that failed or were skipped, and what it all ran on."""

    __module__ = "rtcore.bench"

    results: Sequence[Result]
    _: dataclasses.KW_ONLY
    name: str = ""
    failures: Sequence[Omission] = ()
    skipped: Sequence[Omission] = ()
    device: Mapping[str, Any] = dataclasses.field(default_factory=dict, hash=False)
    versions: Mapping[str, str | None] = dataclasses.field(default_factory=dict, hash=False)
    created: str = ""

    def __post_init__(self) -> None:
        for field, kind in (("results", Result), ("failures", Omission), ("skipped", Omission)):
            object.__setattr__(self, field, tuple(getattr(self, field)))
            if not all(isinstance(entry, kind) for entry in getattr(self, field)):
                raise TypeError(f"{field} must be a list of bench.{kind.__name__}")
        for field in ("name", "created"):
            if not isinstance(getattr(self, field), str):
                raise TypeError(f"{field} must be a string")
        for field in ("device", "versions"):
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

    def table(self) -> str:
        """The text that `Suite.run` prints."""
        title = " on ".join(filter(None, [_text.visible(self.name), self.device_label]))
        rows = list(map(_row, self.results))
        lines = [title] if title else []
        lines += _text.table(_HEADINGS, rows, left={"benchmark", "parameters", "mode", "stop"})
        noted: dict[str, list[str]] = {}
        for result in self.results:
            for note in result.notes:
                noted.setdefault(note, []).append(result.label)
        for note, labels in noted.items():
            others = f" and {len(labels) - 1} more" if len(labels) > 1 else ""
            lines.append(f"note: {labels[0]}{others}: {_text.visible(note)}")
        lines += [f"skipped: {skip.label}: {_text.visible(skip.reason)}" for skip in self.skipped]
        lines += [f"FAILED: {failure.label}: {_text.visible(failure.reason)}" for failure in self.failures]
        return "\n".join(lines)

    def to_json(self) -> str:
        """Everything, raw samples included, in the format that `load` reads."""
        return _json.encode(vars(self))

    def to_csv(self) -> str:
        """A row of statistics for each benchmark, for a spreadsheet."""
        return _csv.encode(self.results, self.failures, self.skipped, self.device, self.versions)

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
        """Draws medians and quartiles with matplotlib, and saves the figure if given a path.

        `x` names an axis, by default each case's first numeric one. `y` is by default a rate where the
        work was stated, and otherwise time.
        """
        from rtcore.bench import _plot

        return _plot.plot(self.results, self.name, self.device_label, path, x, y)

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


def describe_run(device: rt.Device) -> dict[str, Any]:
    now = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
    return {"device": describe_device(device), "versions": describe_versions(), "created": now}


def _row(result: Result) -> list[object]:
    return [
        result.name,
        describe(result.params),
        result.mode,
        *map(_text.duration, (result.median_ms, result.q1_ms, result.q3_ms, result.p99_ms)),
        f"{result.noise:.1%}" if math.isfinite(result.noise) else "",
        _text.rate(result.bytes_per_s, "B/s"),
        _text.rate(result.flops_per_s, "FLOP/s"),
        len(result.samples_ms),
        result.calls if result.calls > 1 else "",
        result.throttled or "",
        result.stopped_by,
    ]
