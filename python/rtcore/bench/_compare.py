"""Whether two results differ."""

import collections
import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Literal, get_args, overload

import numpy as np
from numpy.typing import NDArray

from rtcore.bench import _text
from rtcore.bench._options import check_float
from rtcore.bench._result import Omission, Result, describe
from rtcore.bench._results import Results

Verdict = Literal["faster", "slower", "same", "undecided"]

THRESHOLD = 0.03
_MIN_BLOCKS, _MAX_BLOCKS, _BLOCK_SAMPLES = 10, 12, 3
_Z_95 = 1.96
_SHORTEST_MS = 1e-9  # stands for zero, which has no logarithm


@dataclasses.dataclass(frozen=True, repr=False)
class Comparison:
    """The `verdict` on `new` against `old`: "faster", "slower", "same" or "undecided".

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
        return f"{self.new.label}: {self.verdict}, {_change(self.ratio)} ({_span(self.interval)})"

    def __repr__(self) -> str:
        return f"<rtcore.bench.Comparison {self}>"


@dataclasses.dataclass(frozen=True, repr=False)
class Comparisons:
    """The `Comparison`s of the benchmarks that two runs share.

    `failed` lists the new run's failures, `missing` the other old results with no new time, and `added` the
    new results with no old time. `notes` say where the device or the versions differ.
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

    def __len__(self) -> int:
        return len(self.comparisons)

    def __iter__(self) -> Iterator[Comparison]:
        return iter(self.comparisons)

    def __getitem__(self, index: int) -> Comparison:
        return self.comparisons[index]

    @property
    def regressed(self) -> bool:
        """Whether a benchmark is slower, or failed in the new run."""
        return bool(self.failed) or any(comparison.verdict == "slower" for comparison in self)

    def table(self) -> str:
        """The text that `rtcore compare` prints."""
        headings = ("benchmark", "parameters", "mode", "old", "new", "change", "95% interval", "verdict")
        rows = [
            [
                *(each.new.name, describe(each.new.params), each.new.mode),
                *(_text.duration(each.old.median_ms), _text.duration(each.new.median_ms)),
                *(_change(each.ratio), _span(each.interval), each.verdict),
            ]
            for each in self
        ]
        lines = _text.table(headings, rows, left={"benchmark", "parameters", "mode", "verdict"})
        lines += [f"note: {_text.visible(note)}" for note in self.notes]
        lines += [f"added: {result.label}" for result in self.added]
        lines += [f"missing: {result.label}" for result in self.missing]
        lines += [f"FAILED: {failure.label}: {_text.visible(failure.reason)}" for failure in self.failed]
        return "\n".join([*lines, self._summary()])

    def _summary(self) -> str:
        verdicts = collections.Counter(comparison.verdict for comparison in self)
        others = {"failed": self.failed, "missing": self.missing, "added": self.added}
        counts = [f"{verdicts[verdict]} {verdict}" for verdict in get_args(Verdict)]
        return ", ".join(counts + [f"{len(entries)} {word}" for word, entries in others.items() if entries])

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
    "same" when it lies within it, and otherwise "undecided".
    """
    threshold = check_float(threshold, "threshold", 0, 100)
    if isinstance(old, Result) and isinstance(new, Result):
        return _compare_one(old, new, threshold)
    if isinstance(old, Results) and isinstance(new, Results):
        return _compare_runs(old, new, threshold)
    raise TypeError(
        f"compare takes two of bench.Result or two of bench.Results, not {type(old).__name__} and "
        f"{type(new).__name__}. bench.load(path) reads a file, and bench.Result(samples_ms) wraps samples."
    )


def _compare_one(old: Result, new: Result, threshold: float) -> Comparison:
    ratio = max(new.median_ms, _SHORTEST_MS) / max(old.median_ms, _SHORTEST_MS)
    interval = _interval(_log_block_medians(old), _log_block_medians(new))
    if interval is None:
        return Comparison(old, new, "undecided", ratio, None)
    low, high = min(interval[0], ratio), max(interval[1], ratio)
    verdict: Verdict = "undecided"
    if low > 1 + threshold:
        verdict = "slower"
    elif high < 1 / (1 + threshold):
        verdict = "faster"
    elif low >= 1 / (1 + threshold) and high <= 1 + threshold:
        verdict = "same"
    return Comparison(old, new, verdict, ratio, (low, high))


def _log_block_medians(result: Result) -> NDArray[np.float64]:
    """Neighbouring samples share the machine's mood, so each stretch of a run counts as one observation."""
    samples = np.array(result.samples_ms)
    wanted = max(_MIN_BLOCKS, min(samples.size // _BLOCK_SAMPLES, _MAX_BLOCKS))
    blocks = np.array_split(samples, min(wanted, samples.size))
    logarithms = np.log(np.maximum([np.median(block) for block in blocks], _SHORTEST_MS))
    return np.asarray(logarithms, np.float64)


def _interval(old: NDArray[np.float64], new: NDArray[np.float64]) -> tuple[float, float] | None:
    """The shifts that a Mann-Whitney test would not reject (Hodges-Lehmann), for any distribution."""
    shifts = np.sort(np.subtract.outer(new, old), axis=None)
    # The most that the statistic can deviate. The usual formula fails when one run is noisier than the other.
    deviation = math.sqrt(shifts.size * max(old.size, new.size) / 4)
    excluded = math.floor((shifts.size - 1) / 2 - _Z_95 * deviation)
    return None if excluded < 0 else (math.exp(shifts[excluded]), math.exp(shifts[-1 - excluded]))


def _compare_runs(old: Results, new: Results, threshold: float) -> Comparisons:
    before = {result._key: result for result in old}
    accounted = {entry._key for entry in [*new, *new.failures]}
    notes = []
    if old.device.get("name") != new.device.get("name"):
        notes.append(
            f"The devices differ: {old.device_label or 'unknown'}, then {new.device_label or 'unknown'}."
        )
    notes += [
        f"{library} went from {version or 'absent'} to {new.versions[library] or 'absent'}."
        for library, version in old.versions.items()
        if new.versions.get(library, version) != version
    ]
    return Comparisons(
        tuple(
            _compare_one(before[result._key], result, threshold) for result in new if result._key in before
        ),
        failed=new.failures,
        missing=tuple(result for result in old if result._key not in accounted),
        added=tuple(result for result in new if result._key not in before),
        notes=tuple(notes),
    )


def _change(ratio: float) -> str:
    return f"{ratio - 1:+.1%}"


def _span(interval: tuple[float, float] | None) -> str:
    return "too few samples" if interval is None else " to ".join(map(_change, interval))
