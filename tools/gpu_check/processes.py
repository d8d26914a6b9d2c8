"""Runs one child process, takes its stacks if it hangs, and leaves none of its descendants behind."""

import asyncio
import contextlib
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
HANG_SECONDS = 45
# With these, a hang costs under a minute.
_STACK_SECONDS, _DEBUGGER_SECONDS = 2, 9
_POLL_SECONDS = 0.02
_MAX_INSPECTED = 8


@dataclass
class Context:
    """What the processes of a check share."""

    logs: Path
    scratch: Path
    environment: dict[str, str]
    hang_seconds: float
    jobs: int
    deadline: float  # of the current step, on the monotonic clock
    interrupted: bool = False

    @property
    def stopped(self) -> str | None:
        """Why nothing more may run in this step."""
        if self.interrupted:
            return "interrupted"
        return "out of time" if time.monotonic() >= self.deadline else None


@dataclass(frozen=True)
class Exit:
    outcome: str  # "exited", "hung", "out of time" or "interrupted"
    status: int = 0
    stacks: str = ""

    @property
    def reason(self) -> str:
        return f"status {self.status}" if self.status >= 0 else signal.strsignal(-self.status) or "a signal"


async def run_python(context: Context, name: str, arguments: list[str], hung: Callable[[], bool]) -> Exit:
    """Runs this Python until it exits, `hung()` is true or the step stops. `name` names its log."""
    stacks = context.scratch / f"{name}.stacks"
    with (context.logs / f"{name}.log").open("ab", buffering=0) as log:
        child = subprocess.Popen(
            [sys.executable, *arguments],
            cwd=CHECKOUT,
            env=context.environment | {"GPU_CHECK_STACKS": str(stacks)},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        # If the check is killed, the pipe closes and this ends the child's process group.
        guard = subprocess.Popen(
            ["sh", "-c", f"read _; kill -s KILL -- -{child.pid}"],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        try:
            while child.poll() is None:
                if outcome := "hung" if hung() else context.stopped:
                    family, end = _family(child.pid)[:_MAX_INSPECTED], time.monotonic() + _STACK_SECONDS
                    text = "".join([await _stacks(pid, stacks, end) for pid in family])
                    log.write(f"\ngpu-check: {outcome}\n{text}".encode())
                    if outcome == "hung":
                        await asyncio.gather(*(_native_stacks(context, name, pid) for pid in family))
                    return Exit(outcome, stacks=text)
                await asyncio.sleep(_POLL_SECONDS)
            return Exit("exited", child.returncode)
        finally:
            for pid in _family(child.pid):
                with contextlib.suppress(OSError):
                    os.kill(pid, signal.SIGKILL)
            guard.communicate()
            # A process that is stuck in the kernel's driver may outlive SIGKILL, so this wait is bounded.
            await _until(lambda: child.poll() is not None, 1)


async def _until(condition: Callable[[], bool], seconds: float) -> None:
    end = time.monotonic() + seconds
    while not condition() and time.monotonic() < end:
        await asyncio.sleep(_POLL_SECONDS)


def _read(path: str | Path) -> str:
    try:
        return Path(path).read_text(errors="replace")
    except OSError:
        return ""


def _family(leader: int) -> list[int]:
    """The live processes of the leader's session and their descendants, the leader first."""
    parents, family = {}, []
    for entry in Path("/proc").glob("[0-9]*"):
        fields = _read(entry / "stat").rpartition(")")[2].split()
        if fields and fields[0] != "Z":
            parents[int(entry.name)] = int(fields[1])
            family += [int(entry.name)] if int(fields[3]) == leader else []
    for member in family:
        family += [pid for pid, parent in parents.items() if parent == member and pid not in family]
    return sorted(family, key=lambda pid: (pid != leader, pid))


async def _stacks(pid: int, file: Path, end: float) -> str:
    """Where each thread waits in the kernel, and the Python stacks that hooks/sitecustomize.py writes."""
    command = " ".join(_read(f"/proc/{pid}/cmdline").replace("\0", " ").split())
    threads = [
        f"{_read(task / 'comm').strip()} ({_read(task / 'wchan').strip('0') or 'running'})"
        for task in Path(f"/proc/{pid}/task").glob("*")
    ]
    file.write_bytes(b"")
    with contextlib.suppress(OSError):
        os.kill(pid, signal.SIGURG)
    await _until(lambda: bool(_read(file)), end - time.monotonic() if "python" in command else 0)
    await asyncio.sleep(0.2)  # the stacks are written a word at a time
    python = _read(file) or "No Python stack: it runs no Python, is past Python's exit, or takes no signal.\n"
    return f"Process {pid}: {command[:160]}\nThreads: {', '.join(dict.fromkeys(threads))}\n{python}"


async def _native_stacks(context: Context, name: str, pid: int) -> None:
    debugger = shutil.which("gdb") or shutil.which("cuda-gdb")
    if not debugger:
        return
    with (context.logs / f"{name}.native-{pid}.log").open("wb") as log:
        command = [debugger, "-nx", "-batch", "-iex", "set debuginfod enabled off", "-p", str(pid)]
        command += ["-ex", "thread apply all backtrace 40"]
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        await _until(lambda: process.poll() is not None or bool(context.stopped), _DEBUGGER_SECONDS)
        process.kill()
