"""A timing harness for kernels, copies and graphs, on any device.

`measure` times one function, a `Suite` times many over parameter axes, `tune` finds the fastest of them,
and `compare` says whether two results differ.
"""

from rtcore.bench._cases import Skip, Work
from rtcore.bench._compare import Comparison, Comparisons, compare
from rtcore.bench._errors import BlockedError, CheckError, FormatError, ThrottledError
from rtcore.bench._measure import measure
from rtcore.bench._result import Omission, Result
from rtcore.bench._results import Results, load
from rtcore.bench._suite import Suite
from rtcore.bench._tune import tune

__all__ = [
    "BlockedError",
    "CheckError",
    "Comparison",
    "Comparisons",
    "FormatError",
    "Omission",
    "Result",
    "Results",
    "Skip",
    "Suite",
    "ThrottledError",
    "Work",
    "compare",
    "load",
    "measure",
    "tune",
]
