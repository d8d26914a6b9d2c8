"""Runs each file of a suite in a process of its own, and goes on after a test that hangs or crashes."""

import asyncio
import itertools
import json
import time
from pathlib import Path

from gpu_check.processes import CHECKOUT, HANG_SECONDS, Context, Exit, run_python
from gpu_check.results import HARMLESS, NOT_RUN, RUNNING, Result, Step

_COLLECTION, _EXIT = "(collection)", "(exit)"
_NO_TESTS_STATUS = 5
_CRASH_LINES = 80
# With no capture, what a test printed before it hung or crashed is in the log.
_PYTEST = ["-m", "pytest", "-v", "--capture=no", "--no-summary", "--continue-on-collection-errors"]
_PYTEST += ["-p", "no:cacheprovider", "-p", "gpu_check_plugin", "-c", str(CHECKOUT / "pyproject.toml")]


async def run_suite(context: Context, step: Step) -> Result:
    paths = [CHECKOUT / path for path in step.paths]
    files = {file for path in paths for file in (path.rglob("test_*.py") if path.is_dir() else [path])}
    suite = _Suite(context, step)
    # The largest start first, so that none of them runs alone at the end.
    ordered = sorted(files, key=lambda file: (-file.stat().st_size, file))
    names = [str(file.relative_to(CHECKOUT) if file.is_relative_to(CHECKOUT) else file) for file in ordered]
    step.tests.update({(name, _COLLECTION): Result() for name in names})
    await asyncio.gather(*map(suite.run, names))

    outcomes = {result.outcome for result in step.tests.values()}
    if not outcomes:
        return Result("failed", "no tests were found")
    if outcomes <= set(HARMLESS):
        return Result("passed")
    if outcomes & {"failed", "hung", "crashed"}:
        return Result("failed")
    return Result(context.stopped or "failed")


class _Suite:
    def __init__(self, context: Context, step: Step) -> None:
        self._context, self._step = context, step
        self._slots = asyncio.Semaphore(context.jobs)
        self._numbers = itertools.count(1)

    async def run(self, file: str, selection: list[str] | None = None) -> None:
        async with self._slots:
            if self._context.stopped:
                return
            name = f"{self._step.name}-{next(self._numbers):02}-{Path(file).stem}"
            process = _Process(self._context, self._step, file, name)
            ending = await process.run(selection)
        left = [test for test in process.collected if self._step.tests[file, test].outcome == NOT_RUN]
        if len(left) < len(process.collected):
            # Neighbours tend to hang alike, so they are dealt out to processes that wait side by side.
            parts = min(self._context.jobs if ending.outcome == "hung" else 1, len(left))
            await asyncio.gather(*(self.run(file, left[part::parts]) for part in range(parts)))


class _Process:
    """One run of pytest, whose events go into the step's results as they come."""

    def __init__(self, context: Context, step: Step, file: str, name: str) -> None:
        self._context, self._step, self._file, self._name = context, step, file, name
        self._events = context.scratch / f"{name}.events"
        self._offset = 0
        self._current = _COLLECTION
        self._failed = False
        # A short limit is for the tests, and not for the start of Python and pytest.
        self._hangs_at = time.monotonic() + max(context.hang_seconds, HANG_SECONDS)
        self.collected: list[str] = []

    async def run(self, selection: list[str] | None) -> Exit:
        self._events.touch()
        arguments = [*_PYTEST, f"--events={self._events}", self._file, *self._step.arguments]
        if selection is not None:
            listing = self._events.with_suffix(".selection")
            listing.write_text(json.dumps(selection))
            arguments.append(f"--selection={listing}")
        ending = await run_python(self._context, self._name, arguments, self._hung)
        self._read_events()

        log = f"{self._name}.log"
        if ending.outcome != "exited":
            self._set(self._current, Result(ending.outcome, f"see {log}", ending.stacks))
        elif self._current != _EXIT or ending.status not in (0, _NO_TESTS_STATUS, int(self._failed)):
            output = (self._context.logs / log).read_text(errors="replace")
            _, mark, rest = output.rpartition("Fatal Python error")
            lines = (mark + rest).splitlines() if mark else output.splitlines()[-_CRASH_LINES:]
            self._set(self._current, Result("crashed", f"{ending.reason}, see {log}", "\n".join(lines)))
        return ending

    def _set(self, test: str, result: Result) -> None:
        if test == _EXIT and (self._file, test) in self._step.tests:
            test = f"(exit of {self._name})"
        self._step.tests[self._file, test] = result

    def _hung(self) -> bool:
        self._read_events()
        return time.monotonic() > self._hangs_at

    def _read_events(self) -> None:
        with self._events.open("rb") as file:
            file.seek(self._offset)
            lines = [line for line in file if line.endswith(b"\n")]
        self._offset += sum(map(len, lines))
        tests = self._step.tests
        for event in map(json.loads, lines):
            if event["event"] != "result":  # a test's setup, call and teardown share one limit
                self._hangs_at = time.monotonic() + self._context.hang_seconds
            match event:
                case {"event": "collected", "names": names}:
                    if tests.get((self._file, _COLLECTION)) == Result():
                        del tests[self._file, _COLLECTION]
                    tests.update({(self._file, name): Result() for name in names})
                    self.collected, self._current = names, _EXIT
                case {"event": "start", "name": name}:
                    self._current = name
                    self._set(name, Result(RUNNING, f"see {self._name}.log"))
                case {"event": "result", "name": name, "outcome": outcome, "reason": reason}:
                    self._failed |= outcome == "failed"
                    if tests.get((self._file, name), Result()).outcome != "failed":
                        self._set(name, Result(outcome, reason))
                case {"event": "finish", "faulted": faulted}:
                    self._failed |= faulted  # pytest then stops with status 1, even after an expected failure
                    self._current = _EXIT
