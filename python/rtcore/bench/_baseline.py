"""Speed-ups over the results that a suite names as its baseline."""

from collections.abc import Mapping, Sequence

from rtcore.bench._result import Key, Parameter, Result
from rtcore.bench._statistics import Estimate, estimate


def is_baseline(params: Mapping[str, Parameter], baseline: Mapping[str, Parameter]) -> bool:
    return bool(baseline) and baseline.items() <= params.items()


def speedups(results: Sequence[Result], baseline: Mapping[str, Parameter]) -> dict[Key, Estimate]:
    """For each valid result, the time of its baseline over its own."""
    bases = [result for result in results if is_baseline(result.params, baseline)]
    found = {}
    for result in results if bases else ():
        if result.valid and not is_baseline(result.params, baseline):
            base = _baseline_of(result, bases, baseline)
            if base is not None and base.valid:
                found[result._key] = estimate(result, base)
    return found


def _baseline_of(result: Result, bases: list[Result], baseline: Mapping[str, Parameter]) -> Result | None:
    """It may lack some of the result's axes, such as a block size."""
    wanted = {**result.params, **baseline}.items()
    candidates = [
        base
        for base in bases
        if (base.name, base.mode) == (result.name, result.mode) and base.params.items() <= wanted
    ]
    return max(candidates, key=lambda base: len(base.params), default=None)
