"""The ratio of two results' times, and a 95% confidence interval for it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rtcore.bench._result import Result

Floats = NDArray[np.float64]
Interval = tuple[float, float]

_MIN_BLOCKS, _MAX_BLOCKS, _BLOCK_SAMPLES = 10, 12, 3
_Z_95 = 1.96
_T_95 = (12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365)  # by degrees of freedom, from 1
_SHORTEST_MS = 1e-9  # stands for zero, which has no logarithm


class Estimate(NamedTuple):
    """`interval` is None with too few samples."""

    ratio: float
    interval: Interval | None


def estimate(old: Result, new: Result) -> Estimate:
    """Of the new time over the old, for results that were sampled independently."""
    ratio = max(new.median_ms, _SHORTEST_MS) / max(old.median_ms, _SHORTEST_MS)
    before, after = _logs_by_process(old), _logs_by_process(new)
    if len(before) == len(after) == 1:
        return _covering(ratio, _rank_interval(_block_medians(before[0]), _block_medians(after[0])))
    # A process's samples share its memory layout and its hour, so it counts as one observation.
    first, second = _medians(before), _medians(after)
    freedom = first.size + second.size - 2
    variance = (first.var() * first.size + second.var() * second.size) / freedom
    error = math.sqrt(variance * (1 / first.size + 1 / second.size))
    return _covering(ratio, _t_interval(second.mean() - first.mean(), error, freedom))


def estimate_paired(old: Result, new: Result) -> Estimate:
    """For results whose nth samples in each process were taken together, so that drift cancels."""
    shifts = [
        after[: before.size] - before[: after.size]
        for before, after in zip(_logs_by_process(old), _logs_by_process(new), strict=False)
    ]
    observed = _medians(shifts) if len(shifts) > 1 else _block_medians(shifts[0])
    ratio = math.exp(observed.mean())
    if len(shifts) == 1 and observed.size < 5:
        return Estimate(ratio, None)
    error = observed.std(ddof=1) / math.sqrt(observed.size)
    return _covering(ratio, _t_interval(observed.mean(), error, observed.size - 1))


def _covering(ratio: float, interval: Interval | None) -> Estimate:
    return Estimate(ratio, interval and (min(interval[0], ratio), max(interval[1], ratio)))


def _logs_by_process(result: Result) -> list[Floats]:
    logarithms = np.log(np.maximum(result.samples_ms, _SHORTEST_MS))
    return np.split(logarithms, np.cumsum(result.samples_per_process[:-1], dtype=int))


def _medians(parts: Sequence[Floats]) -> Floats:
    return np.array([np.median(part) for part in parts], np.float64)


def _block_medians(values: Floats) -> Floats:
    """Neighbouring samples share the machine's mood, so each stretch of a run counts as one observation."""
    wanted = max(_MIN_BLOCKS, min(values.size // _BLOCK_SAMPLES, _MAX_BLOCKS))
    return _medians(np.array_split(values, min(wanted, values.size)))


def _rank_interval(old: Floats, new: Floats) -> Interval | None:
    """The shifts that a Mann-Whitney test would not reject (Hodges-Lehmann), for any distribution."""
    shifts = np.sort(np.subtract.outer(new, old), axis=None)
    # The most that the statistic can deviate. The usual formula fails when one run is noisier than the other.
    deviation = math.sqrt(shifts.size * max(old.size, new.size) / 4)
    excluded = math.floor((shifts.size - 1) / 2 - _Z_95 * deviation)
    return None if excluded < 0 else (math.exp(shifts[excluded]), math.exp(shifts[-1 - excluded]))


def _t_interval(shift: float, error: float, freedom: int) -> Interval:
    """Student's interval for a logarithm, as ratios. Past the table, the series is right to three digits."""
    t = _T_95[freedom - 1] if freedom <= len(_T_95) else _Z_95 + 2.38 / freedom + 3.1 / freedom**2
    margin = min(t * error, 100)
    return math.exp(shift - margin), math.exp(shift + margin)
