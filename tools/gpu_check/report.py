"""Writes the check's two files: the report, and the archive of logs."""

import datetime
import functools
import io
import os
import platform
import re
import tarfile
import time
from collections import Counter
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path

from gpu_check.results import NOT_RUN, RUNNING, Result, Step

REPORT, ARCHIVE = "report.md", "logs.tar.gz"
_PACKAGES = ("numpy", "cuda-bindings", "cuda-core", "cython", "cupy", "torch", "jax")
_TAIL_LINES = 50
_STACK_LINES = 120
_MAX_LOG_BYTES = 1 << 20
_PYTEST_FRAME = re.compile(r'\s*File ".*(/_pytest/|/pytest/|/pluggy/|runpy)')


@dataclass
class Report:
    folder: Path
    logs: Path
    steps: list[Step]
    gpus: list[str] = field(default_factory=list)
    versions: str = "unknown"
    ending: str = "UNFINISHED. The check was still running, or was killed, after it wrote this."

    @property
    def headline(self) -> str:
        if not self.gpus:
            return "NOTHING RAN: the build did not succeed, or no usable CUDA device was found."
        if any("Simulated" in name for name in self.gpus):
            return "REHEARSAL ON THE SIMULATED DRIVER. No GPU took part, and its times say nothing about one."
        return "This ran on hardware."

    def save(self) -> None:
        # The archive goes first, so that it has every log that the report names.
        _replace(self.folder / ARCHIVE, self._archive())
        _replace(self.folder / REPORT, self._text().encode(errors="replace"))

    def _archive(self) -> bytes:
        data = io.BytesIO()
        with tarfile.open(fileobj=data, mode="w:gz", compresslevel=3) as archive:
            for log in sorted(self.logs.iterdir()):
                content, entry = _abridged(log), tarfile.TarInfo(log.name)
                entry.size, entry.mtime = len(content), int(time.time())
                archive.addfile(entry, io.BytesIO(content))
        return data.getvalue()

    def _text(self) -> str:
        facts = [
            f"Date: {datetime.datetime.now(datetime.UTC):%Y-%m-%d %H:%M:%S} UTC",
            f"Devices: {', '.join(self.gpus) or 'none'}",
            f"Versions: {self.versions}",
            *_host(),
        ]
        lines = ["# rtcore GPU check", "", f"**{self.headline}**", "", self.ending, *_verbatim(facts)]
        lines += ["| Step | Result | Tests | Seconds |", "|---|---|---|---|"]
        for step in self.steps:
            lines.append(f"| {step.name} | {verdict(step.result)} | {tally(step)} | {step.seconds:.0f} |")
        lines.append("")
        for step in self.steps:
            routine = step.name in ("build", "devices") and step.result.outcome == "passed"
            if step.result.outcome != NOT_RUN and not routine:
                lines += [f"## {step.name}", *_verbatim(_tests(step) if step.paths else self._output(step))]
        return "\n".join(lines)

    def _output(self, step: Step) -> list[str]:
        log = self.logs / f"{step.name}.log"
        output = _abridged(log).decode(errors="replace") if log.exists() else ""
        before = output.removesuffix(step.result.stacks)
        return [*before.splitlines()[-_TAIL_LINES:], *_stacks(step.result)]


def verdict(result: Result) -> str:
    word = result.outcome if result.outcome in ("passed", RUNNING) else result.outcome.upper()
    return f"{word} ({result.reason})" if result.reason else word


def tally(step: Step) -> str:
    """A file that was never collected has an unknown number of tests, so it is counted apart."""
    counts = Counter(
        "file(s) not run" if (name, result.outcome) == ("(collection)", NOT_RUN) else result.outcome
        for (_, name), result in step.tests.items()
    )
    return ", ".join(f"{count} {outcome}" for outcome, count in counts.most_common())


def _tests(step: Step) -> list[str]:
    lines: list[str] = []
    skips: Counter[str] = Counter()
    not_run: dict[str, list[str]] = {}
    for (file, name), result in sorted(step.tests.items(), key=lambda item: item[0][0]):
        if result.outcome == "skipped":
            skips[result.reason] += 1
        elif result.outcome == NOT_RUN:
            not_run.setdefault(file, []).append(name)
        elif result.outcome != "passed":
            lines += [f"{result.outcome}: {file}::{name}: {result.reason}", *_stacks(result)]
    for file, names in not_run.items():
        which = "all of it" if names == ["(collection)"] else f"{len(names)}, from {names[0]} on"
        lines.append(f"not run: {file}: {which}")
    lines += [f"{count} skipped: {reason}" for reason, count in skips.items()]
    return lines or ["All passed." if step.tests else "No tests."]


def _stacks(result: Result) -> list[str]:
    lines = [line for line in result.stacks.splitlines() if not _PYTEST_FRAME.match(line)]
    if len(lines) > _STACK_LINES:  # the main thread comes last
        lines[_STACK_LINES // 2 : -_STACK_LINES // 2] = ["... (the log has the rest)"]
    return [f"    {line[:240]}" for line in lines]


def _verbatim(lines: list[str]) -> list[str]:
    return ["", *(f"    {line}".rstrip() for line in lines), ""]


@functools.cache
def _host() -> list[str]:
    installed = {(package.name or "").lower(): package.version for package in metadata.distributions()}
    facts = [
        f"Host: {platform.platform()}, {len(os.sched_getaffinity(0))} cores",
        f"Python: {platform.python_version()}",
    ]
    for wanted in _PACKAGES:
        names = [name for name in installed if name == wanted or name.startswith(f"{wanted}-cuda")]
        facts += [f"{name}: {installed[name]}" for name in names] or [f"{wanted}: not installed"]
    return facts


def _abridged(log: Path) -> bytes:
    """The start and end of a log, so that a test that prints without end cannot swell the archive."""
    with log.open("rb") as file:
        if log.stat().st_size <= _MAX_LOG_BYTES:
            return file.read(_MAX_LOG_BYTES)
        half = _MAX_LOG_BYTES // 2
        start = file.read(half)
        file.seek(-half, os.SEEK_END)
        return start + b"\ngpu-check: the middle of this log is left out\n" + file.read(half)


def _replace(path: Path, content: bytes) -> None:
    partial = path.with_name(f".{path.name}.partial")
    try:
        partial.write_bytes(content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
