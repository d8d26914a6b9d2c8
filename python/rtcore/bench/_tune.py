"""Finding the fastest of a case's variants."""

import dataclasses
import os
import random
import statistics
import traceback
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import rtcore as rt
from rtcore._compiler import cache as compile_cache
from rtcore._native._base import suppress
from rtcore.bench import _flags, _options
from rtcore.bench._cases import Benchmark, Grid
from rtcore.bench._compare import THRESHOLD, compare_one
from rtcore.bench._errors import COMPILED_CODE, explain
from rtcore.bench._fingerprint import fingerprint
from rtcore.bench._measure import chosen_device
from rtcore.bench._progress import Progress, ProgressBar
from rtcore.bench._provenance import describe_run, git_commit
from rtcore.bench._resources import DeviceResources
from rtcore.bench._result import Omission, Result, describe, refuse_duplicates
from rtcore.bench._results import Results, load
from rtcore.bench._schedule import Run, Schedule
from rtcore.bench._session import TURN_SAMPLES, Action, Session
from rtcore.bench._text import visible

# A variant is out if even its best sample is this far behind the leader's median.
_HOPELESS, _FEWEST_SAMPLES = 1.5, 3
_ENOUGH_SAMPLES = 20
_MAX_REMEMBERED = 1000
_CANNOT_LAUNCH = ("CUDA_ERROR_INVALID_VALUE", "CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES")


@dataclasses.dataclass(frozen=True)
class Tuning:
    """`best` and each of `ties` are arguments for the case. A tie could not be told from the best."""

    best: dict[str, Any]
    ties: list[dict[str, Any]]
    results: Results

    def __str__(self) -> str:
        best, *ties = (visible(describe(each.params)) for each in _winners(self.results))
        return "\n".join([self.results.table(), f"best: {best}", *(f"tie: {tie}" for tie in ties)])


def tune(
    case: Callable[..., object],
    axes: Mapping[str, object],
    *,
    device: rt.Device | str | None = None,
    remember: bool = True,
    **options: Any,
) -> Tuning:
    """Finds the combination of `axes` for which `case(device, **parameters)` is fastest.

    The variants are set up on several threads, so that they compile in parallel. Those that do not compile
    or launch are skipped, and those that are clearly slower are dropped early. The outcome has `best`, `ties`
    and `results`. It is remembered on disk for this device and this code, unless `remember` is false.
    `options` are `measure`'s, and override the case's own.
    """
    if not isinstance(axes, Mapping):
        raise TypeError(f"axes must be a dict of lists, not {type(axes).__name__}")
    benchmarks = Grid([options.pop("mode", "hot")], axes).benchmarks(case, None)
    refuse_duplicates(benchmark.identity for benchmark in benchmarks)
    overrides, device = _options.checked(options), chosen_device(device)
    facts = describe_run(device)

    def entry() -> Path:
        variants = [(vars(each.identity), each.arguments) for each in benchmarks]
        key = fingerprint(case, variants, overrides, facts["device"], facts["versions"])
        return Path(compile_cache.folder()).with_name("tuning") / f"{key}.json"

    remember = remember and compile_cache.limit() > 0
    before = entry() if remember else None
    with suppress(OSError, rt.Error, KeyError):
        if before:
            return _outcome(load(before), benchmarks)
    with DeviceResources(device) as resources, ProgressBar(None) as bar:
        session = _Variants(benchmarks, resources, overrides)
        runs = [Run(session, index, each.identity) for index, each in enumerate(benchmarks)]
        _race(runs, bar)
    results = _gather(runs, {"name": benchmarks[0].identity.name, "commit": git_commit("."), **facts})
    outcome = _outcome(results, benchmarks)
    if before and not any(failure.reason.startswith("DeviceFaultError") for failure in results.failures):
        _store(results, {before, entry()})  # the case may have filled a cache of its own meanwhile
    return outcome


class _Variants(Session):
    def __init__(
        self, benchmarks: Sequence[Benchmark], resources: DeviceResources, overrides: Mapping[str, Any]
    ) -> None:
        super().__init__(benchmarks, resources, {}, overrides)
        self._made: dict[int, Future[tuple[object, rt.Stream]]] = {}
        threads = ThreadPoolExecutor(len(os.sched_getaffinity(0)), "rtcore-tune")
        try:
            for index in range(len(benchmarks)):
                self._made[index] = threads.submit(super().call_case, index)
            threads.shutdown()
        finally:
            threads.shutdown(wait=False, cancel_futures=True)

    def call_case(self, index: int) -> tuple[object, rt.Stream]:
        return self._made.pop(index).result()

    def reason_to_skip(self, error: BaseException, action: Action) -> str | None:
        if action == "prepare" and _cannot_launch(error):
            return explain(error)
        return super().reason_to_skip(error, action)


def _cannot_launch(error: BaseException) -> bool:
    if isinstance(error, rt.Error):
        refusals = rt.CompileError | rt.OutOfMemoryError | rt.UnsupportedError
        return isinstance(error, refusals) or error.name in _CANNOT_LAUNCH
    # rtcore refuses a block or shared memory that is too large before the driver sees it.
    innermost = traceback.extract_tb(error.__traceback__)[-1]
    return isinstance(error, ValueError) and innermost.filename.endswith(COMPILED_CODE)


def _race(runs: Sequence[Run], progress: Progress) -> None:
    """A loser is only set aside, so it comes back if the leader fails a check or was lucky."""
    schedule, shuffler = Schedule([[run] for run in runs], progress), random.Random(0)
    schedule.prepare()
    while contenders := _contenders(runs):
        running = [run for run in contenders if run.state == "running"]
        waiting = [run for run in running if not run.stopped_by]
        if waiting and not _is_settled(contenders):
            # Judging costs time too, so it grows rarer as the samples mount.
            for _ in range(1 + min(len(run.samples) for run in waiting) // (3 * TURN_SAMPLES)):
                for run in shuffler.sample(waiting, len(waiting)):
                    if not run.stopped_by:
                        schedule.step(run, "sample")
        elif running:
            for run in running:
                schedule.step(run, "finish")
        else:
            break
    for run in runs:
        if not _is_valid(run):
            schedule.step(run, "sample")
            schedule.step(run, "finish")


def _is_valid(run: Run) -> bool:
    return not any(flag in _flags.INVALID for flag in run.fields.get("flags", ()))


def _contenders(runs: Sequence[Run]) -> list[Run]:
    """The leader, and then those that are not clearly slower."""
    alive = [run for run in runs if run.state in ("running", "done") and _is_valid(run)]
    alive.sort(key=lambda run: statistics.median(run.samples or [float("inf")]))
    return [run for run in alive if run is alive[0] or not _is_beaten(run, alive[0])]


def _is_beaten(run: Run, leader: Run) -> bool:
    """By all the leader's samples, and by those from the same turns, when the machine was the same."""
    if min(len(run.samples), len(leader.samples)) < _FEWEST_SAMPLES:
        return False
    return all(
        min(run.samples) > _HOPELESS * statistics.median(samples)
        or _verdict(samples, run.samples) == "slower"
        for samples in (leader.samples[: len(run.samples)], leader.samples)
    )


def _is_settled(contenders: Sequence[Run]) -> bool:
    leader, *others = contenders
    return all(len(run.samples) >= _ENOUGH_SAMPLES or run.stopped_by for run in contenders) and all(
        run.samples and _verdict(leader.samples, run.samples) == "same" for run in others
    )


def _verdict(old: Sequence[float], new: Sequence[float]) -> str:
    """Two turns' samples could all lie in one burst of noise."""
    if min(len(old), len(new)) < 3 * TURN_SAMPLES:
        return "undecided"
    return compare_one(Result(old), Result(new), THRESHOLD).verdict


def _gather(runs: Sequence[Run], facts: Mapping[str, Any]) -> Results:
    def omitted(state: str) -> list[Omission]:
        return [Omission(**vars(run.identity), reason=run.reason) for run in runs if run.state == state]

    results = [
        dataclasses.replace(run.result(_flags.DROPPED_EARLY), stopped_by=run.stopped_by or "count")
        for run in runs
        if run.state in ("running", "done")
    ]
    results.sort(key=lambda result: (not result.valid, result.median_ms))
    return Results(results, failures=omitted("failed"), skipped=omitted("skipped"), **facts)


def _winners(results: Results) -> list[Result]:
    """The best, and then its ties."""
    finalists = [each for each in results if each.valid and _flags.DROPPED_EARLY not in each.flags]
    return [each for each in finalists if _verdict(finalists[0].samples_ms, each.samples_ms) != "slower"]


def _outcome(results: Results, benchmarks: Sequence[Benchmark]) -> Tuning:
    if not (winners := _winners(results)):
        reasons = [f"{each.label}: {each.reason}" for each in (*results.failures, *results.skipped)]
        reasons += [" ".join([f"{each.label}:", *each.notes]) for each in results]
        raise rt.Error(f"None of the {len(benchmarks)} variants gave a valid time. {reasons[0]}")
    best, *ties = winners
    arguments = {each.identity._key: each.arguments for each in benchmarks}
    return Tuning(arguments[best._key], [arguments[tie._key] for tie in ties], results)


def _store(results: Results, entries: set[Path]) -> None:
    with suppress(OSError):  # the compile cache warns of a folder that cannot be written
        for entry in entries:
            os.makedirs(entry.parent.parent, 0o700, exist_ok=True)
            os.makedirs(entry.parent, 0o700, exist_ok=True)
            results.save(entry)
        for old in sorted(entry.parent.glob("*.json"), key=os.path.getmtime)[:-_MAX_REMEMBERED]:
            old.unlink()
