"""A worker process, as its parent sees it."""

import dataclasses
import multiprocessing.connection
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable

from rtcore._errors import UnsupportedError
from rtcore._native._base import reraise_interrupt, suppress
from rtcore.bench import _channel, _plan
from rtcore.bench._channel import Message
from rtcore.bench._errors import place_among
from rtcore.bench._result import Named
from rtcore.bench._session import TURN_SAMPLES, Action, Step

# Imports are no benchmark's fault, so they get this much more than the timeout.
_IMPORT_SECONDS = 60.0
_EXIT_SECONDS = 5.0
_POLL_SECONDS = 0.2
_FRAME = re.compile(r'^  File "(.+)", line (\d+) in ', re.MULTILINE)


class _Ended(Exception):
    """The process gave no answer, and is gone. The message says what became of it."""

    def __init__(self, fate: str, place: str = "") -> None:
        super().__init__(fate + place)
        self.fate, self.place = fate, place


class Worker:
    """Takes a `Session`'s steps in another process, which it starts again after a crash."""

    def __init__(
        self, source: _plan.Source, plan: _plan.Plan, time_share: float, attend: Callable[[], None]
    ) -> None:
        self.benchmarks: list[Named] = []
        self.facts: Message = {}
        self._source, self._plan, self._time_share, self._attend = source, plan, time_share, attend
        self._python = source.python or sys.executable
        self._process: subprocess.Popen[bytes] | None = None
        self._refusal = ""
        self._places: list[str] = []

    def start(self) -> None:
        """The process imports rtcore meanwhile. `load` must follow."""
        self._connection, theirs = multiprocessing.connection.Pipe()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115, as `stop` closes it
        stderr = os.dup(2)
        try:
            self._process = subprocess.Popen(
                [self._python, "-P", "-m", "rtcore.bench._worker", str(theirs.fileno()), str(stderr)],
                stdin=subprocess.DEVNULL,
                stderr=self._log,
                pass_fds=(theirs.fileno(), stderr),
                process_group=0,  # out of Ctrl-C's way, and can be killed whole
            )
        except OSError as error:
            reraise_interrupt(error)
            self._connection.close()
            self._log.close()
            raise UnsupportedError(f"{self._python} cannot be run: {error.strerror}") from None
        finally:
            theirs.close()
            os.close(stderr)

    def load(self) -> None:
        plan, path = self._plan, self._source.path
        try:
            if self._answer(None, _IMPORT_SECONDS).get("protocol") != _channel.PROTOCOL:
                raise UnsupportedError(
                    f"{self._python} has a different rtcore. Install the same one in both."
                )
        except _Ended as ended:
            raise UnsupportedError(explain_failed_start(self._python, self._output, str(ended))) from None
        request = {
            "source": dataclasses.asdict(self._source),
            "device": self.facts["device"]["id"] if self.facts else plan.device,
            "only": plan.only,
            "overrides": plan.overrides,
            "time_share": self._time_share,
            "wants_facts": not self.facts,
        }
        try:
            reply = self._answer(request, plan.timeout + _IMPORT_SECONDS)
        except _Ended as ended:
            raise _plan.SuiteError(f"{path} cannot be run: {ended}") from None
        is_ambiguous = len(plan.sources) > 1 and path not in reply.get("message", "")
        _plan.raise_refusal(reply, f"{path}: " * is_ambiguous)
        benchmarks = [Named(**fields) for fields in reply["benchmarks"]]
        if self.facts and benchmarks != self.benchmarks:
            raise _plan.SuiteError(f"{path} gives other benchmarks each time that it is imported")
        self.benchmarks, self.facts = benchmarks, self.facts or reply["facts"]
        self._places = reply["places"]

    def step(self, action: Action, index: int, most: int = TURN_SAMPLES, rewarm: bool = False) -> Step:
        if self._process is None and not self._refusal:
            try:
                self.start()
                self.load()
            except _plan.REFUSALS as error:
                reraise_interrupt(error)
                self.stop()
                self._refusal = f"The worker process could not be started again: {error}"
        if self._refusal:
            return Step("failed", reason=self._refusal)
        try:
            request = {"action": action, "index": index, "most": most, "rewarm": rewarm}
            return Step(**self._answer(request, self._plan.timeout))
        except _Ended as ended:
            # A kernel runs after its launch has returned, so none of the user's lines is on the stack.
            return Step("failed", reason=ended.fate + (ended.place or self._places[index]), lost=True)

    def restart(self) -> bool:
        self.stop()
        return True

    def stop(self, *, gently: bool = False) -> int | None:
        """Ends the process and any that it started, and gives its status. The next step starts another."""
        if (process := self._process) is None:
            return None
        try:
            self._connection.close()
            if gently:
                self._await_exit(_EXIT_SECONDS)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            self._process = None
            with self._log:
                process.wait()
                self._log.seek(0)
                self._output = self._log.read().decode(errors="replace")
        return process.returncode

    def _answer(self, request: Message | None, timeout: float) -> Message:
        deadline = time.monotonic() + timeout
        with suppress(EOFError, ConnectionError):
            self._attend()
            if request is not None:
                _channel.send(self._connection, **request)
            while not self._connection.poll(min(_POLL_SECONDS, timeout)):
                self._attend()
                if self._has_exited():  # a process that it forked may keep the pipe open
                    raise EOFError
                if time.monotonic() > deadline:
                    raise self._give_up(timeout)
            return _channel.receive(self._connection)
        status = self.stop(gently=True) or 0
        if status >= 0:
            raise _Ended(f"The worker process exited with status {status}")
        name = next((each.name for each in signal.Signals if each == -status), f"signal {-status}")
        raise _Ended(f"The worker process crashed: {signal.strsignal(-status)}, {name}", self._place())

    def _give_up(self, timeout: float) -> _Ended:
        assert self._process is not None
        os.kill(self._process.pid, signal.SIGUSR1)  # it dumps its stacks, and dies
        self._await_exit(_EXIT_SECONDS)
        self.stop()
        return _Ended(f"Timed out: no answer for {timeout:g} s, so the worker was killed", self._place())

    def _place(self) -> str:
        stacks = self._output.partition("Current thread's C stack trace")[0]  # which Python 3.14 adds
        main_thread = stacks.rpartition("(most recent call first):")[2]
        # faulthandler writes what is not ASCII as escapes.
        return place_among(
            traceback.FrameSummary(path.encode().decode("unicode_escape", "replace"), int(line), "")
            for path, line in _FRAME.findall(main_thread)
        )

    def _has_exited(self) -> bool:
        """It is not reaped, so that its id stays that of its group."""
        assert self._process is not None
        return os.waitid(os.P_PID, self._process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None

    def _await_exit(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not self._has_exited() and time.monotonic() < deadline:
            time.sleep(0.005)


def explain_failed_start(python: str, stderr: str, otherwise: str) -> str:
    if "No module named 'rtcore'" in stderr:
        return f"{python} has no rtcore. Install it there, or name another Python."
    if re.search(r"No module named '?rtcore\.bench", stderr):
        return f"{python} has a different, older rtcore. Install the same one in both."
    return f"{python} did not start: {last_line(stderr) or otherwise}"


def last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2].strip()[:300]
