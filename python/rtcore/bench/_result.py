"""The outcome of one benchmark: its samples and their statistics, or the reason that it has none."""

import dataclasses
import functools
import math
import statistics
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, get_args

import numpy as np

from rtcore.bench import _flags, _text
from rtcore.bench._options import MAX_CALLS, MAX_SAMPLES, MAX_WORK, Mode, check_float, check_int, check_mode

Parameter = str | int | float | bool | None
Key = tuple[Parameter, str, frozenset[tuple[Parameter, Parameter]]]
Stop = Literal["noise", "count", "time"]

_LONGEST_MS = 1e12
_NORMAL_IQR = 1.349  # standard deviations, in a normal distribution


def noise_of(samples: Sequence[float]) -> float:
    """The relative standard deviation, estimated from the quartiles so that outliers do not sway it."""
    if len(samples) < 2:
        return math.inf
    low, median, high = np.quantile(samples, [0.25, 0.5, 0.75]).tolist()
    if high == low:
        return 0.0
    return float((high - low) / _NORMAL_IQR / median) if median else math.inf


def describe(params: Mapping[str, Parameter]) -> str:
    return " ".join(f"{axis}={value}" for axis, value in params.items())


@dataclasses.dataclass(frozen=True, kw_only=True)
class Named:
    """What tells one benchmark from another, within a run and between runs."""

    name: str = ""
    params: Mapping[str, Parameter] = dataclasses.field(default_factory=dict, hash=False)
    mode: Mode = "hot"

    def __post_init__(self) -> None:
        check_mode(self.mode)
        if not isinstance(self.name, str):
            raise TypeError(f"name must be a string, not {type(self.name).__name__}")
        if not isinstance(self.params, Mapping):
            raise TypeError(f"params must be a mapping, not {type(self.params).__name__}")
        for axis, value in self.params.items():
            if not (isinstance(axis, str) and isinstance(value, Parameter)):
                raise TypeError("params must map names to strings, numbers, booleans or None")
            if isinstance(value, int | float) and not abs(value) < 1e300:
                raise ValueError("params must be finite")
        object.__setattr__(self, "params", dict(self.params))

    @property
    def _key(self) -> Key:
        params = frozenset((_normalized(axis), _normalized(value)) for axis, value in self.params.items())
        return _normalized(self.name), self.mode, params

    @property
    def label(self) -> str:
        """The name, parameters and mode on one line."""
        return _text.visible(" ".join(filter(None, [self.name, describe(self.params), f"[{self.mode}]"])))


def refuse_duplicates(benchmarks: Iterable[Named]) -> None:
    seen: set[Key] = set()
    for benchmark in benchmarks:
        if benchmark._key in seen:
            raise ValueError(
                f"two benchmarks have the same name, parameters and mode: {benchmark.label:.200}"
            )
        seen.add(benchmark._key)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Omission(Named):
    """A benchmark that failed or was skipped, and why."""

    __module__ = "rtcore.bench"

    reason: str

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.reason, str):
            raise TypeError(f"reason must be a string, not {type(self.reason).__name__}")


@dataclasses.dataclass(frozen=True, repr=False)
class Result(Named):
    """The times of one benchmark. Each sample is the time of one call: a batch is divided by `calls`.

    `stopped_by` is "noise", "count" or "time". `throttled` counts the samples that were dropped, and is
    None where the clock was not watched. `bytes` and `flops` are the stated work of one call.

    `flags` are stable codes for what `notes` say in words. A result is not `valid` if its time leaves out
    work. `host_ms` is the host's time for a call, beside the device's. `samples_per_process` divides the
    samples among the processes that took them, and `peak_bytes_per_s` is a GPU's memory bandwidth.
    """

    __module__ = "rtcore.bench"

    samples_ms: Sequence[float]
    _: dataclasses.KW_ONLY
    calls: int = 1
    stopped_by: Stop = "count"
    throttled: int | None = None
    bytes: float | None = None
    flops: float | None = None
    notes: Sequence[str] = ()
    flags: Sequence[str] = ()
    valid: bool = True
    host_ms: float | None = None
    peak_bytes_per_s: float | None = None
    samples_per_process: Sequence[int] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        samples = _as_tuple(self.samples_ms, "samples_ms")
        if not 1 <= len(samples) <= MAX_SAMPLES:
            raise ValueError(f"a result has 1 to {MAX_SAMPLES:,} samples, not {len(samples):,}")
        if self.stopped_by not in get_args(Stop):
            raise ValueError(f"stopped_by must be one of {', '.join(get_args(Stop))}")
        settle = functools.partial(object.__setattr__, self)
        for name in ("notes", "flags"):
            settle(name, _as_tuple(getattr(self, name), name))
            if not all(isinstance(text, str) for text in getattr(self, name)):
                raise TypeError(f"{name} must be strings")
        if not isinstance(self.valid, bool):
            raise TypeError(f"valid must be True or False, not {type(self.valid).__name__}")
        settle("valid", self.valid and not any(flag in _flags.INVALID for flag in self.flags))
        counts = tuple(
            check_int(count, "each of samples_per_process", 1, MAX_SAMPLES)
            for count in _as_tuple(self.samples_per_process, "samples_per_process")
        )
        if counts and sum(counts) != len(samples):
            raise ValueError(f"samples_per_process must add up to the {len(samples):,} samples")
        settle("samples_per_process", counts if len(counts) > 1 else ())
        settle("samples_ms", tuple(_sample(sample) for sample in samples))
        settle("calls", check_int(self.calls, "calls", 1, MAX_CALLS))
        if self.throttled is not None:
            settle("throttled", check_int(self.throttled, "throttled", 0, 2**53))
        for name in ("bytes", "flops", "host_ms", "peak_bytes_per_s"):
            if getattr(self, name) is not None:
                settle(name, check_float(getattr(self, name), name, 0, MAX_WORK))

    @staticmethod
    def _joined(parts: "Sequence[Result]") -> "Result":
        """One result from those of several processes."""
        if len(parts) == 1:
            return parts[0]
        samples = [part.samples_ms[: MAX_SAMPLES // len(parts)] for part in parts]
        host_times = [part.host_ms for part in parts if part.host_ms is not None]
        throttled = [part.throttled for part in parts if part.throttled is not None]
        return dataclasses.replace(
            parts[-1],
            samples_ms=[sample for each in samples for sample in each],
            samples_per_process=list(map(len, samples)),
            notes=list(dict.fromkeys(note for part in parts for note in part.notes)),
            flags=list(dict.fromkeys(flag for part in parts for flag in part.flags)),
            host_ms=statistics.median(host_times) if host_times else None,
            throttled=sum(throttled) if throttled else None,
        )

    @property
    def _timed_by(self) -> str:
        """Empty for the usual pair of events around rtcore's own work."""
        return ", ".join(label for flag, label in _flags.LABELS.items() if flag in self.flags)

    @property
    def _invalidity(self) -> str:
        """The mark of an invalid result, with its causes."""
        causes = ", ".join(flag for flag in self.flags if flag in _flags.INVALID)
        return "" if self.valid else f"INVALID ({causes})" if causes else "INVALID"

    @functools.cached_property
    def _quantiles(self) -> list[float]:
        return [float(value) for value in np.quantile(self.samples_ms, [0.25, 0.5, 0.75, 0.99])]

    @property
    def median_ms(self) -> float:
        """The median sample."""
        return self._quantiles[1]

    @property
    def q1_ms(self) -> float:
        """The lower quartile."""
        return self._quantiles[0]

    @property
    def q3_ms(self) -> float:
        """The upper quartile."""
        return self._quantiles[2]

    @property
    def p99_ms(self) -> float:
        """The 99th percentile. With under a hundred samples it says little more than the slowest."""
        return self._quantiles[3]

    @property
    def min_ms(self) -> float:
        """The fastest sample."""
        return min(self.samples_ms)

    @property
    def noise(self) -> float:
        """The samples' relative standard deviation, estimated from the quartiles; infinite for one sample."""
        return noise_of(self.samples_ms)

    @property
    def bytes_per_s(self) -> float | None:
        """The bandwidth at the median time, if `bytes` was stated and the result is valid."""
        return self._per_second(self.bytes)

    @property
    def flops_per_s(self) -> float | None:
        """FLOP/s at the median time, if `flops` was stated and the result is valid."""
        return self._per_second(self.flops)

    @property
    def share_of_peak(self) -> float | None:
        """On a GPU, `bytes_per_s` over its memory's peak bandwidth. Data in the cache can take it past 1."""
        rate, peak = self.bytes_per_s, self.peak_bytes_per_s
        return rate / peak if rate is not None and peak and peak >= 1 else None

    def _per_second(self, work: float | None) -> float | None:
        if work is None or not self.valid or self.median_ms < 1e-12:
            return None
        return work * 1e3 / self.median_ms

    def __str__(self) -> str:
        parts = [
            f"{self.label}: {_text.duration(self.median_ms)}",
            self._invalidity,
            f"timed by {self._timed_by}" if self._timed_by else "",
            "" if self.host_ms is None else f"host {_text.duration(self.host_ms)}",
            f"noise {self.noise:.1%}" if math.isfinite(self.noise) else "",
            _text.rate(self.bytes_per_s, "B/s"),
            "" if self.share_of_peak is None else f"{self.share_of_peak:.1%} of peak",
            _text.rate(self.flops_per_s, "FLOP/s"),
            f"{len(self.samples_ms)} sample(s)" + (f" of {self.calls} calls" if self.calls > 1 else ""),
            f"{self.throttled} more dropped as throttled" if self.throttled else "",
            f"stopped by {self.stopped_by}",
        ]
        return "\n".join([", ".join(filter(None, parts)), *map(_text.visible, self.notes)])

    def __repr__(self) -> str:
        return f"<rtcore.bench.Result {str(self).splitlines()[0]}>"


def _normalized(value: Parameter) -> Parameter:
    """An accent has two spellings, and a name taken from a file may have either."""
    return unicodedata.normalize("NFC", value) if isinstance(value, str) else value


def _sample(value: object) -> float:
    if type(value) is float and 0 <= value <= _LONGEST_MS:
        return value
    return check_float(value, "a sample", 0, _LONGEST_MS)


def _as_tuple(values: object, name: str) -> tuple[object, ...]:
    if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
        raise TypeError(f"{name} must be a list, not {type(values).__name__}")
    return tuple(values)
