"""Giving benchmarks their turns, wherever they run, and keeping what they have yielded so far."""

import random
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol

from rtcore.bench import _flags
from rtcore.bench._progress import Progress
from rtcore.bench._result import Named, Omission, Result, Stop
from rtcore.bench._results import Results
from rtcore.bench._session import TURN_SAMPLES, Action, State, Step


class Runner(Protocol):
    """A `Session`, or the worker process that has one."""

    def step(self, action: Action, index: int, most: int = ..., rewarm: bool = ...) -> Step: ...

    def restart(self) -> bool:
        """Called after a step that lost the device. Says whether later steps can work."""


class Run:
    """One benchmark in one process."""

    def __init__(self, runner: Runner, index: int, identity: Named) -> None:
        self.runner, self.index, self.identity = runner, index, identity
        self.reason = ""
        self.start_again()

    def start_again(self) -> None:
        self.state: State = "new"
        self.samples: list[float] = []
        self.fields: Mapping[str, Any] = {}
        self.stopped_by: Stop | None = None
        self.progress = 0.0

    @property
    def has_ended(self) -> bool:
        return self.state not in ("new", "running")

    def result(self, unfinished: str = _flags.INTERRUPTED) -> Result:
        """`unfinished` is the flag for a run that has not ended."""
        fields = dict(self.fields)
        if not self.has_ended:
            fields["flags"] = [*fields["flags"], unfinished]
            fields["notes"] = [*fields["notes"], _flags.NOTES[unfinished]]
        return Result(self.samples, **vars(self.identity), **fields)


class Schedule:
    """Short turns in a changing order, so that a drifting machine slows every benchmark alike.

    The runs of a group take their turns back to back, and their nth samples are a pair.
    """

    def __init__(self, groups: Sequence[Sequence[Run]], progress: Progress) -> None:
        self._groups, self._progress = groups, progress
        self._shuffler = random.Random(0)
        self._latest: Run | None = None

    def run(self) -> None:
        while self.prepare():
            turns = [group for group in self._groups if _running(group)]
            self._shuffler.shuffle(turns)
            for group in turns:
                self._take_turn(group)

    def prepare(self) -> bool:
        """Sets up the runs that need it, and says whether any is left to sample."""
        # Those that a crash sends back wait for the next pass, so that many crashes cost one more each.
        while waiting := [run for group in self._groups for run in group if run.state == "new"]:
            for run in waiting:
                self.step(run, "prepare")
        return any(map(_running, self._groups))

    def step(self, run: Run, action: Action, most: int = TURN_SAMPLES) -> None:
        if run.state != ("new" if action == "prepare" else "running"):
            return
        if self._progress.is_due:
            runs = [each for group in self._groups for each in group]
            done = sum(1 if each.has_ended else each.progress for each in runs)
            self._progress.draw(done / len(runs), "preparing " * (action == "prepare") + run.identity.label)
        step = run.runner.step(action, run.index, most, run is not self._latest)
        self._latest = run
        run.fields, run.stopped_by, run.progress = step.fields, step.stopped_by, step.progress
        run.state, run.reason = step.state, step.reason
        run.samples += step.samples
        if step.lost:
            self._recover_from(run)

    def _take_turn(self, group: Sequence[Run]) -> None:
        runs = _running(group)
        if not runs:
            return
        leader, *followers = self._shuffler.sample(runs, len(runs))
        self.step(leader, "sample")
        for run in followers:
            while (behind := len(leader.samples) - len(run.samples)) > 0:
                self.step(run, "sample", behind)
                if len(leader.samples) - len(run.samples) >= behind:
                    break  # it has failed, or is throttled
        stops = [run.stopped_by for run in _running(group)]
        if all(stops) or "time" in stops or "count" in stops:
            for run in runs:
                self.step(run, "finish")

    def _recover_from(self, culprit: Run) -> None:
        restarted = culprit.runner.restart()
        for group in self._groups:
            unfinished = [run for run in group if not run.has_ended]
            if any(run.runner is culprit.runner for run in unfinished):
                for run in unfinished:
                    run.start_again()
                    if not restarted:
                        run.state = "skipped"
                        run.reason = f"not run, because {culprit.identity.label} faulted the device"


def _running(group: Sequence[Run]) -> list[Run]:
    return [run for run in group if run.state == "running"]


def gather(benchmarks: Iterable[tuple[Named, Sequence[Run]]], facts: Mapping[str, Any]) -> Results:
    """The results so far, given each benchmark's runs in one process after another."""
    results, omitted = [], {"failed": list[Omission](), "skipped": list[Omission]()}
    for identity, runs in benchmarks:
        if ended := next((run for run in runs if run.state in omitted), None):
            omitted[ended.state].append(Omission(**vars(identity), reason=ended.reason))
        elif parts := [run.result() for run in runs if run.samples]:
            results.append(Result._joined(parts))
        else:
            reason = "not run, because the run was interrupted"
            omitted["skipped"].append(Omission(**vars(identity), reason=reason))
    return Results(results, failures=omitted["failed"], skipped=omitted["skipped"], **facts)
