"""Running a suite to its end, in this process or in workers. The results so far outlive an interrupt."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import rtcore as rt
from rtcore.bench._cases import Benchmark
from rtcore.bench._compare import compare_runs, is_settled
from rtcore.bench._plan import Plan
from rtcore.bench._process import Worker
from rtcore.bench._progress import Progress
from rtcore.bench._provenance import describe_run, git_commit
from rtcore.bench._resources import DeviceResources
from rtcore.bench._result import Key, Named
from rtcore.bench._results import Results
from rtcore.bench._schedule import Run, Schedule, gather
from rtcore.bench._session import Session

# Old against new takes the first number of processes, and goes on to the second for what is undecided.
_FEWEST_PAIRS, _MOST_PAIRS = 4, 12


class Job(Protocol):
    def run(self, progress: Progress) -> None: ...

    def results(self) -> list[Results]:
        """Of the suite, and then of the older one if there is one. Empty if the run never began."""


class InProcess:
    def __init__(
        self,
        benchmarks: Sequence[Benchmark],
        device: rt.Device,
        defaults: Mapping[str, Any],
        overrides: Mapping[str, Any],
        facts: Mapping[str, Any],
    ) -> None:
        self._benchmarks, self._device, self._options = benchmarks, device, (defaults, overrides)
        self._facts = {**facts, **describe_run(device)}
        self._runs: list[Run] = []

    def run(self, progress: Progress) -> None:
        with DeviceResources(self._device) as resources:
            session = Session(self._benchmarks, resources, *self._options)
            self._runs = [Run(session, index, each.identity) for index, each in enumerate(self._benchmarks)]
            Schedule([[run] for run in self._runs], progress).run()

    def results(self) -> list[Results]:
        return [gather([(run.identity, [run]) for run in self._runs], self._facts)] if self._runs else []


class _Side:
    """One suite, and each of its benchmarks' runs in one process after another."""

    def __init__(self, worker: Worker, path: str) -> None:
        self.worker = worker
        self.runs: dict[Key, tuple[Named, list[Run]]] = {each._key: (each, []) for each in worker.benchmarks}
        self._facts = worker.facts | {"commit": git_commit(os.path.dirname(os.path.abspath(path)))}

    def add_runs(self, wanted: set[Key]) -> list[Run]:
        added = []
        for index, (key, (identity, runs)) in enumerate(self.runs.items()):
            if key in wanted and all(run.state == "done" for run in runs):
                added.append(Run(self.worker, index, identity))
                runs.append(added[-1])
        return added

    def results(self) -> Results:
        return gather(self.runs.values(), self._facts)


class InWorkers:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._sides: list[_Side] = []
        chosen = (_FEWEST_PAIRS, _MOST_PAIRS) if len(plan.sources) > 1 else (1, 1)
        self._fewest, self._most = chosen if plan.processes is None else (plan.processes, plan.processes)

    def run(self, progress: Progress) -> None:
        plan = self._plan
        workers = [Worker(each, plan, 1 / max(self._fewest, 1), progress.attend) for each in plan.sources]
        try:
            for worker in workers:
                worker.start()
            for worker in workers:
                worker.load()
            self._sides = [
                _Side(*pair) for pair in zip(workers, (each.path for each in plan.sources), strict=True)
            ]
            for number in range(self._most):
                if groups := self._groups(number):
                    Schedule(groups, _PartOf(progress, number, max(self._fewest, number + 1))).run()
                for worker in workers:
                    worker.stop(gently=True)
        finally:
            for worker in workers:
                worker.stop()

    def results(self) -> list[Results]:
        return [side.results() for side in self._sides]

    def _groups(self, number: int) -> list[list[Run]]:
        """The runs of one more process for each side. Only the new suite's benchmarks matter."""
        if number < self._fewest:
            wanted = set(self._sides[0].runs)
        else:
            new, old = self.results()
            found = compare_runs(old, new, self._plan.threshold, paired=True)
            wanted = {each.new._key for each in found if not is_settled(each, self._plan.threshold)}
        if number == 0:
            wanted.update(*(side.runs for side in self._sides))  # so that what is missing has a result
        groups: dict[Key, list[Run]] = {}
        for side in self._sides:
            for run in side.add_runs(wanted):
                groups.setdefault(run.identity._key, []).append(run)
        return list(groups.values())


class _PartOf:
    """The progress of one process, as part of the whole."""

    def __init__(self, whole: Progress, number: int, count: int) -> None:
        self._whole, self._number, self._count = whole, number, count

    @property
    def is_due(self) -> bool:
        return self._whole.is_due

    def draw(self, share: float, label: str) -> None:
        self._whole.draw((self._number + share) / self._count, label)

    def attend(self) -> None:
        self._whole.attend()
