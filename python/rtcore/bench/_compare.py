"""Whether two results differ."""

import collections
import dataclasses
import os
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Literal, overload

from rtcore.bench import _flags, _statistics, _text
from rtcore.bench._options import check_float
from rtcore.bench._result import Omission, Result, describe
from rtcore.bench._results import Results

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Verdict = Literal["faster", "slower", "same", "undecided", "invalid"]

THRESHOLD = 0.03
_EARLY_WIDENING = 1.5
_ONE_PROCESS = (
    "Each side was sampled in one process, so this cannot see the noise between processes, which may pass "
    "for a change. For a gate, use 'rtcore bench NEW --against OLD', or save both with '--processes 5'."
)


@dataclasses.dataclass(frozen=True, repr=False)
class Comparison:
    """The `verdict` on `new` against `old`: "faster", "slower", "same", "undecided" or "invalid".

    `ratio` is the new median over the old. `interval` holds the true ratio with at least 95% confidence,
    and is None with too few samples.
    """

    __module__ = "rtcore.bench"

    old: Result
    new: Result
    verdict: Verdict
    ratio: float
    interval: tuple[float, float] | None

    def __post_init__(self) -> None:
        if not (isinstance(self.old, Result) and isinstance(self.new, Result)):
            raise TypeError("a Comparison is of two bench.Result, and comes from bench.compare")

    def __str__(self) -> str:
        if self.verdict == "invalid":
            return f"{self.new.label}: invalid"
        return f"{self.new.label}: {self.verdict}, {_change(self.ratio)} ({_span(self.interval)})"

    def __repr__(self) -> str:
        return f"<rtcore.bench.Comparison {self}>"


@dataclasses.dataclass(frozen=True, repr=False)
class Comparisons:
    """The `Comparison`s of the benchmarks that two runs share.

    `failed` lists the new run's failures, `missing` the other old results with no new time, and `added` the
    new results with no old time. `notes` say where the machines or the versions differ, and what the
    comparison cannot see.
    """

    __module__ = "rtcore.bench"

    comparisons: Sequence[Comparison]
    failed: Sequence[Omission]
    missing: Sequence[Result]
    added: Sequence[Result]
    notes: Sequence[str]

    def __post_init__(self) -> None:
        if not all(isinstance(each, Comparison) for each in self.comparisons):
            raise TypeError("comparisons must be a list of bench.Comparison, as bench.compare makes")
        for field, kind in (("failed", Omission), ("missing", Result), ("added", Result)):
            if not all(isinstance(entry, kind) for entry in getattr(self, field)):
                raise TypeError(f"{field} must be a list of bench.{kind.__name__}")

    def __len__(self) -> int:
        return len(self.comparisons)

    def __iter__(self) -> Iterator[Comparison]:
        return iter(self.comparisons)

    def __getitem__(self, index: int) -> Comparison:
        return self.comparisons[index]

    @property
    def regressed(self) -> bool:
        """Whether a benchmark is slower or invalid, or failed in the new run."""
        return bool(self.failed or self._invalid()) or any(each.verdict == "slower" for each in self)

    def table(self) -> str:
        """The text that `rtcore compare` prints."""
        return self._report().text()

    def to_markdown(self) -> str:
        """The table in Markdown, for a pull request."""
        return self._report().markdown()

    def plot(self, path: str | os.PathLike[str] | None = None) -> "Figure":
        """Draws each change and its interval with matplotlib, and saves the figure if given a path."""
        from rtcore.bench import _plot

        rows = [_plot.Change(each.new.label, each.verdict, each.ratio, each.interval) for each in self]
        rows += [_plot.Change(result.label, "invalid") for result in self.added if not result.valid]
        rows += [_plot.Change(failure.label, "failed") for failure in self.failed]
        return _plot.plot_changes(rows, self._summary(), path)

    def _invalid(self) -> list[tuple[str, Result]]:
        sides = [("old", each.old) for each in self] + [("new", each.new) for each in self]
        sides += [("new", result) for result in self.added]
        return [(side, result) for side, result in sides if not result.valid]

    def _report(self) -> _text.Report:
        headings = ("benchmark", "parameters", "mode", "old", "new", "change", "95% interval", "verdict")
        rows = [
            [
                *(each.new.name, describe(each.new.params), each.new.mode),
                *(_text.duration(each.old.median_ms), _text.duration(each.new.median_ms)),
                *(("", "") if each.verdict == "invalid" else (_change(each.ratio), _span(each.interval))),
                each.verdict,
                " then ".join(dict.fromkeys(side._timed_by or "events" for side in (each.old, each.new)))
                * bool(each.old._timed_by or each.new._timed_by),
            ]
            for each in self
        ]
        remarks = [("note", note) for note in self.notes]
        remarks += [("added", result.label) for result in self.added]
        remarks += [("missing", result.label) for result in self.missing]
        remarks += [
            ("INVALID", " ".join([f"{result.label}, in the {side} run.", *result.notes]))
            for side, result in self._invalid()
        ]
        remarks += [("FAILED", f"{failure.label}: {failure.reason}") for failure in self.failed]
        left = {"benchmark", "parameters", "mode", "verdict", "timed by"}
        return _text.Report("", (*headings, "timed by"), rows, left, remarks, self._summary())

    def _summary(self) -> str:
        verdicts = collections.Counter[str](comparison.verdict for comparison in self)
        others = {
            "invalid": verdicts["invalid"] + sum(not result.valid for result in self.added),
            "failed": len(self.failed),
            "missing": len(self.missing),
            "added": len(self.added),
        }
        counts = [f"{verdicts[verdict]} {verdict}" for verdict in ("faster", "slower", "same", "undecided")]
        return ", ".join(counts + [f"{count} {word}" for word, count in others.items() if count])

    def __str__(self) -> str:
        return self.table()

    def __repr__(self) -> str:
        return f"<rtcore.bench.Comparisons {self._summary()}>"


@overload
def compare(old: Result, new: Result, *, threshold: float = ...) -> Comparison: ...
@overload
def compare(old: Results, new: Results, *, threshold: float = ...) -> Comparisons: ...
def compare(
    old: Result | Results, new: Result | Results, *, threshold: float = THRESHOLD
) -> Comparison | Comparisons:
    """Compares two results, or two runs benchmark by benchmark.

    The verdict is "slower" or "faster" when the whole 95% interval of the ratio lies beyond `threshold`,
    "same" when it lies within it, and otherwise "undecided". It is "invalid" if either result is.
    """
    threshold = check_float(threshold, "threshold", 0, 100)
    if isinstance(old, Result) and isinstance(new, Result):
        return compare_one(old, new, threshold)
    if isinstance(old, Results) and isinstance(new, Results):
        return compare_runs(old, new, threshold)
    raise TypeError(
        f"compare takes two of bench.Result or two of bench.Results, not {type(old).__name__} and "
        f"{type(new).__name__}. bench.load(path) reads a file, and bench.Result(samples_ms) wraps samples."
    )


def compare_one(old: Result, new: Result, threshold: float, paired: bool = False) -> Comparison:
    """`paired` is for results that were sampled in turns."""
    ratio, interval = (_statistics.estimate_paired if paired else _statistics.estimate)(old, new)
    verdict: Verdict = "undecided"
    if not (old.valid and new.valid):
        verdict = "invalid"
    elif interval is not None:
        low, high = interval
        if low > 1 + threshold:
            verdict = "slower"
        elif high < 1 / (1 + threshold):
            verdict = "faster"
        elif low >= 1 / (1 + threshold) and high <= 1 + threshold:
            verdict = "same"
    return Comparison(old, new, verdict, ratio, interval)


def is_settled(comparison: Comparison, threshold: float) -> bool:
    """Whether sampling may stop early. Every look is a chance of a false alarm, so a change must be plain."""
    if comparison.interval is None or comparison.verdict not in ("slower", "faster"):
        return comparison.verdict != "undecided"
    low, high = (
        comparison.ratio * (end / comparison.ratio) ** _EARLY_WIDENING for end in comparison.interval
    )
    return bool(low > 1 + threshold or high < 1 / (1 + threshold))


def compare_runs(old: Results, new: Results, threshold: float, paired: bool = False) -> Comparisons:
    before = {result._key: result for result in old}
    accounted = {entry._key for entry in [*new, *new.failures]}
    comparisons = tuple(
        compare_one(before[result._key], result, threshold, paired) for result in new if result._key in before
    )
    notes = []
    if old.device.get("name") != new.device.get("name"):
        notes.append(
            f"The devices differ: {old.device_label or 'unknown'}, then {new.device_label or 'unknown'}."
        )
    if old.host and new.host and old.host != new.host:
        notes.append(f"The hosts differ: {old.host}, then {new.host}.")
    notes += [
        f"{library} went from {version or 'absent'} to {new.versions[library] or 'absent'}."
        for library, version in old.versions.items()
        if new.versions.get(library, version) != version
    ]
    notes += [
        f"{failure.label} failed in the old run: {failure.reason}"
        for failure in old.failures
        if any(failure._key == result._key for result in new)
    ]
    for flag in (_flags.HOST_BOUND, _flags.INTERRUPTED):
        if labels := [each.new.label for each in comparisons if flag in each.new.flags]:
            notes.append(f"{_text.first_of(labels)}, in the new run: {_flags.NOTES[flag]}")
    if any(not (each.old.samples_per_process or each.new.samples_per_process) for each in comparisons):
        notes.append(_ONE_PROCESS)
    return Comparisons(
        comparisons,
        failed=new.failures,
        missing=tuple(result for result in old if result._key not in accounted),
        added=tuple(result for result in new if result._key not in before),
        notes=tuple(notes),
    )


def _change(ratio: float) -> str:
    return f"{ratio - 1:+.1%}"


def _span(interval: tuple[float, float] | None) -> str:
    return "too few samples" if interval is None else " to ".join(map(_change, interval))
