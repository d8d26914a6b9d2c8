"""Running a plan on another machine, through the user's own ssh. `_agent` is the other end."""

import base64
import dataclasses
import os
import shlex
import signal
import stat
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from importlib.metadata import version
from multiprocessing.connection import Connection
from typing import IO

from rtcore._errors import DeviceUnavailableError, UnsupportedError
from rtcore._native._base import contextmanager, reraise_interrupt, suppress
from rtcore.bench import _channel, _json, _plan
from rtcore.bench._process import explain_failed_start, last_line
from rtcore.bench._progress import Progress
from rtcore.bench._provenance import git_commit
from rtcore.bench._results import Results

MAX_SENT_BYTES = 1 << 30
_CHUNK_BYTES = 1 << 18
_NOT_SENT = {".git", "__pycache__"}
_POLL_SECONDS, _HEARTBEAT_SECONDS, _STOP_SECONDS = 0.2, 5.0, 15.0
_SSH_FAILED = 255
_SSH_OPTIONS = (
    "ConnectTimeout=20",
    "ServerAliveInterval=10",
    "ClearAllForwardings=yes",
    "RemoteCommand=none",
)
# A module in the home folder must not stand in for one that rtcore imports.
_PROGRAM = "import sys; sys.path[:] = filter(None, sys.path); from rtcore.bench._agent import main; main()"


class OnHost:
    """`paths` are the files and folders to send besides the suites."""

    def __init__(self, plan: _plan.Plan, host: str, python: str, paths: Sequence[str]) -> None:
        if not host or host.startswith("-") or not host.isprintable() or " " in host:
            raise _plan.SuiteError(f"{host!r} is not the name of a host")
        self._plan, self._host, self._python = plan, host, python
        self._files = _files_under([*(source.path for source in plan.sources), *paths])
        self._commits = [git_commit(os.path.dirname(os.path.abspath(each.path))) for each in plan.sources]
        self._latest: list[str] = []

    def results(self) -> list[Results]:
        """The latest that the host has sent, which outlive the link."""
        origin = f"The answer from {self._host}"
        return [
            dataclasses.replace(_json.decode(text.encode(), origin, Results), commit=commit)
            for text, commit in zip(self._latest, self._commits, strict=False)
        ]

    def run(self, progress: Progress) -> None:
        with tempfile.TemporaryFile() as log:
            ssh = self._start_ssh(log)
            assert ssh.stdin is not None and ssh.stdout is not None
            greeted = False
            try:
                with suppress(EOFError, ConnectionError):
                    if greeted := any(line.endswith(_channel.GREETING) for line in ssh.stdout):
                        with (
                            Connection(os.dup(ssh.stdout.fileno()), writable=False) as incoming,
                            Connection(os.dup(ssh.stdin.fileno()), readable=False) as outgoing,
                        ):
                            self._converse(incoming, outgoing, progress)
                        return
            finally:
                _hang_up(ssh, _STOP_SECONDS if greeted or sys.exception() is None else 0)
            log.seek(0)
            stderr = log.read().decode(errors="replace")
        if greeted:
            cause = last_line(stderr) or f"ssh exited with status {ssh.returncode}"
            raise DeviceUnavailableError(f"The link to {self._host} was lost: {cause}")
        if ssh.returncode == _SSH_FAILED:
            raise DeviceUnavailableError(f"{self._host} cannot be reached: {last_line(stderr)}")
        cause = explain_failed_start(self._python, stderr, f"status {ssh.returncode}")
        raise UnsupportedError(f"On {self._host}, {cause}")

    def _start_ssh(self, log: IO[bytes]) -> "subprocess.Popen[bytes]":
        # ssh starts in the home folder, and the quotes would keep the shell from expanding a tilde.
        python = f".{self._python[1:]}" if self._python.startswith("~/") else self._python
        options = [f"-o{option}" for option in _SSH_OPTIONS]
        command = ["ssh", "-T", *options, "--", self._host, shlex.join([python, "-c", _PROGRAM])]
        # ssh inherits the mask. It needs the terminal for a password, yet must outlive Ctrl-C there.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        try:
            return subprocess.Popen(command, 0, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log)
        except OSError as error:
            reraise_interrupt(error)
            raise UnsupportedError(f"ssh cannot be run: {error.strerror}") from None
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def _converse(self, incoming: Connection, outgoing: Connection, progress: Progress) -> None:
        theirs, ours = _receive(incoming), version("rtcore")
        if (theirs.get("rtcore"), theirs.get("protocol")) != (ours, _channel.PROTOCOL):
            raise UnsupportedError(
                f"On {self._host}, {self._python} has a different rtcore: {theirs.get('rtcore')}, "
                f"where this is {ours}. Install the same one in both."
            )
        for path in self._files:
            if progress.is_due:
                progress.draw(0, f"sending {os.path.basename(path)}")
            with open(path, "rb") as file:
                _channel.send(outgoing, file=path, executable=os.access(path, os.X_OK))
                while chunk := file.read(_CHUNK_BYTES):
                    outgoing.send_bytes(chunk)
                outgoing.send_bytes(b"")
        _channel.send(outgoing, plan=dataclasses.asdict(self._plan), folder=os.getcwd())
        with _interrupt_deferred() as is_interrupted:
            ending = self._follow(incoming, outgoing, progress, is_interrupted)
            if is_interrupted() and not ending:
                deadline = time.monotonic() + _STOP_SECONDS
                with suppress(ConnectionError):  # it may have finished, with its results still unread
                    _channel.send(outgoing, stop=True)
                self._follow(incoming, outgoing, progress, lambda: time.monotonic() > deadline)
        if ending != "finished":
            raise DeviceUnavailableError(f"The run on {self._host} was stopped there")

    def _follow(
        self, incoming: Connection, outgoing: Connection, progress: Progress, give_up: Callable[[], bool]
    ) -> str:
        """Gives how the run ended, or nothing if it had to give up first."""
        beat = time.monotonic()
        while not give_up():
            message = _receive(incoming) if incoming.poll(_POLL_SECONDS) else {}
            _plan.raise_refusal(message, f"On {self._host}: ")
            self._latest = message.get("results", self._latest)
            if "ending" in message:
                return str(message["ending"])
            if "share" in message and progress.is_due:
                progress.draw(message["share"], message["label"])
            if "output" in message:
                os.write(2, base64.b64decode(message["output"]))
            if (now := time.monotonic()) > beat + _HEARTBEAT_SECONDS:
                beat = now
                with suppress(ConnectionError):  # its last words may still be on their way
                    _channel.send(outgoing)
        return ""


def _receive(incoming: Connection) -> _channel.Message:
    try:
        return _channel.receive(incoming)
    except OSError as error:  # the link broke within the message
        reraise_interrupt(error)
        raise EOFError from None


@contextmanager
def _interrupt_deferred() -> Iterator[Callable[[], bool]]:
    """Raises a first Ctrl-C only when the block ends, as nothing can be read after half a message."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    if not is_main_thread or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield lambda: False
        return
    is_interrupted = False

    def defer(*_: object) -> None:
        nonlocal is_interrupted
        is_interrupted = True
        signal.signal(signal.SIGINT, signal.default_int_handler)

    try:
        signal.signal(signal.SIGINT, defer)
        yield lambda: is_interrupted
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        if is_interrupted:
            raise KeyboardInterrupt from None


def _hang_up(ssh: "subprocess.Popen[bytes]", patience: float) -> None:
    """The other end cleans up when its input ends, and ssh exits after it."""
    assert ssh.stdin is not None and ssh.stdout is not None
    try:
        ssh.stdin.close()
        ssh.stdout.close()
        with suppress(subprocess.TimeoutExpired):
            ssh.wait(patience)
    finally:
        ssh.terminate()
        ssh.wait()


def _files_under(paths: Sequence[str]) -> list[str]:
    files, total = dict[str, None](), 0
    for path in paths:
        for file in _walk(path):
            status = os.stat(file)
            if not stat.S_ISREG(status.st_mode):
                raise _plan.SuiteError(f"{file} cannot be sent, as it is not a plain file")
            files[os.path.abspath(file)] = None
            if (total := total + status.st_size) > MAX_SENT_BYTES:
                raise _plan.SuiteError(f"{path} takes the files to send past {MAX_SENT_BYTES >> 30} GiB")
    return list(files)


def _walk(path: str, above: tuple[str, ...] = ()) -> Iterator[str]:
    """Follows links, except to a folder that it is already inside."""
    if not os.path.isdir(path):
        yield path
        return
    real = os.path.realpath(path)
    if any(os.path.commonpath([real, folder]) == real for folder in above):
        return
    for name in sorted(set(os.listdir(path)) - _NOT_SENT):
        if os.path.isdir(entry := os.path.join(path, name)) or os.path.isfile(entry):
            yield from _walk(entry, (*above, real))
