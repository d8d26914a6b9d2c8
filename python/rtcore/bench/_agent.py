"""The far end of ssh. It runs none of the user's code itself, so it can always clean up after a worker."""

import base64
import dataclasses
import math
import os
import signal
import tempfile
from collections.abc import Callable, Iterator
from importlib.metadata import version
from multiprocessing.connection import Connection
from time import monotonic, process_time
from typing import IO, Any, NoReturn

from rtcore._native._base import contextmanager, suppress
from rtcore.bench import _channel, _plan
from rtcore.bench._jobs import InWorkers
from rtcore.bench._results import Results

# A link can die without either machine being told.
_SILENCE_SECONDS = 90.0
_SLOWEST_BYTES_PER_SECOND = 10e3
_STOP_SECONDS = 5.0
_REPORT_SECONDS = 0.2
_OUTPUT_CHUNK_BYTES = 1 << 16
# The results so far are sent whole, so that happens less often as they grow.
_SO_FAR_SECONDS, _SO_FAR_TIME_SHARE, _SO_FAR_BYTES_PER_SECOND = 1.0, 0.02, 200e3
_LONG_STEP_SECONDS = 2.0


class _Link:
    """Standard input and output. A transfer that stalls is ended by SIGALRM, and all after it fail."""

    def __init__(self) -> None:
        self._incoming = Connection(os.dup(0), writable=False)
        self._outgoing = Connection(os.dup(1), readable=False)
        self._heard = monotonic()
        self._is_broken = self._is_stopping = self._is_interruptible = False
        self._transfer_size: int | None = None

    def request_stop(self, *_: object) -> None:
        """Handles a signal. Within a transfer it only shortens the time limit, to keep the message whole."""
        if self._is_stopping:
            return
        self._is_stopping = True
        if self._transfer_size is None:
            self._interrupt_if_stopping()
        else:
            self._start_timer(self._transfer_size)

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """A stop raises KeyboardInterrupt here, or a worker with the same signal would count as a crash."""
        try:
            self._is_interruptible = True
            self._interrupt_if_stopping()
            yield
        finally:
            self._is_interruptible = False

    def send(self, **message: Any) -> None:
        data = _channel.encode(message)
        with self._transfer(len(data)):
            self._outgoing.send_bytes(data)

    def receive(self) -> _channel.Message:
        with self._transfer():
            message = _channel.receive(self._incoming)
        self._heard = monotonic()
        return message

    def receive_bytes(self) -> bytes:
        if self._is_stopping:
            raise SystemExit("the run was stopped there")
        with self._transfer():
            return self._incoming.recv_bytes()

    def should_stop(self) -> bool:
        while self._incoming.poll():
            if self.receive().get("stop"):
                return True
        if monotonic() > self._heard + _SILENCE_SECONDS:
            self._is_broken = True
        # Python drops a signal's KeyboardInterrupt if that lands in a finalizer.
        return self._is_broken or self._is_stopping

    def interrupt(self) -> NoReturn:
        """No signal interrupts the cleanup that follows."""
        self._is_interruptible = False
        raise KeyboardInterrupt

    @contextmanager
    def _transfer(self, size: int = 0) -> Iterator[None]:
        if self._is_broken:
            raise ConnectionError("the link has gone silent")
        self._transfer_size = size
        self._is_broken = True  # nothing can follow half a message
        try:
            self._start_timer(size)
            yield
            self._is_broken = False
        finally:
            self._transfer_size = None
            signal.setitimer(signal.ITIMER_REAL, 0)
        self._interrupt_if_stopping()

    def _start_timer(self, size: int) -> None:
        patience = _STOP_SECONDS if self._is_stopping else _SILENCE_SECONDS
        signal.setitimer(signal.ITIMER_REAL, patience + size / _SLOWEST_BYTES_PER_SECOND)

    def _interrupt_if_stopping(self) -> None:
        if self._is_stopping and self._is_interruptible:
            self.interrupt()


class _Reporter:
    """Sends progress, output and the results so far, and raises KeyboardInterrupt when it is time to stop."""

    def __init__(self, link: _Link, output: IO[bytes], results: Callable[[], list[str]]) -> None:
        self._link, self._output, self._results = link, output, results
        self._draw_at = self._attend_at = self._results_at = 0.0
        self._has_news = False
        self._forwarded = 0

    @property
    def is_due(self) -> bool:
        return monotonic() >= self._draw_at

    def draw(self, share: float, label: str) -> None:
        """This is called between steps, when sending disturbs no sample."""
        self._link.send(share=share, label=label)
        self._send_results_so_far()
        self._draw_at, self._has_news = monotonic() + _REPORT_SECONDS, True

    def attend(self) -> None:
        if (now := monotonic()) < self._attend_at:
            return
        self._attend_at = now + _REPORT_SECONDS
        with suppress(EOFError, OSError):
            if self._has_news and now > self._draw_at + _LONG_STEP_SECONDS:
                self._send_results_so_far()
            self.forward_output(until=monotonic() + _REPORT_SECONDS)
            if not self._link.should_stop():
                return
        self._link.interrupt()

    def forward_output(self, until: float = math.inf) -> None:
        descriptor = self._output.fileno()
        end = os.fstat(descriptor).st_size
        while self._forwarded < end and monotonic() < until:
            chunk = os.pread(descriptor, _OUTPUT_CHUNK_BYTES, self._forwarded)
            self._forwarded += len(chunk)
            self._link.send(output=base64.b64encode(chunk).decode())

    def _send_results_so_far(self) -> None:
        if monotonic() < self._results_at:
            return
        began = process_time()
        results = self._results()
        pause = max(
            _SO_FAR_SECONDS,
            (process_time() - began) / _SO_FAR_TIME_SHARE,
            sum(map(len, results)) / _SO_FAR_BYTES_PER_SECOND,
        )
        self._link.send(results=results)
        self._results_at, self._has_news = monotonic() + pause, False


def main() -> None:
    link = _Link()
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
        signal.signal(number, link.request_stop)
    os.write(1, _channel.GREETING)
    with (
        tempfile.TemporaryDirectory(prefix="rtcore-bench-", ignore_cleanup_errors=True) as root,
        tempfile.TemporaryFile("a+b") as output,
        suppress(EOFError, ConnectionError),
    ):
        link.send(rtcore=version("rtcore"), protocol=_channel.PROTOCOL)
        root = os.path.realpath(root)
        job = InWorkers(_unpack(link, root))

        def results() -> list[str]:
            return [_with_original_paths(each, root).to_json() for each in job.results()]

        reporter, stderr = _Reporter(link, output, results), os.dup(2)
        try:
            os.dup2(output.fileno(), 1)
            os.dup2(output.fileno(), 2)
            ending = _run(job, link, reporter, root)
        finally:
            os.dup2(stderr, 2)  # ssh passes a failure of this program on
        link.send(results=results())  # first, as the other end may not wait for a backlog of output
        reporter.forward_output()
        link.send(**ending)


def _unpack(link: _Link, root: str) -> _plan.Plan:
    """Each file gets its own path under `root`, so that relative paths between them still hold."""
    while "file" in (message := link.receive()):
        path = root + message["file"]
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(path, "wb") as file:
            file.writelines(iter(link.receive_bytes, b""))
        os.chmod(path, 0o700 if message["executable"] else 0o600)
    sources = []
    for fields in message["plan"]["sources"]:
        source = _plan.Source(**fields)
        python = source.python and os.path.expanduser(source.python)
        sources.append(
            dataclasses.replace(
                source,
                path=root + os.path.abspath(os.path.join(message["folder"], source.path)),
                python=os.path.abspath(python) if python and os.sep in python else python,
            )
        )
    os.makedirs(root + message["folder"], exist_ok=True)
    os.chdir(root + message["folder"])
    return _plan.Plan(**message["plan"] | {"sources": sources})


def _run(job: InWorkers, link: _Link, reporter: _Reporter, root: str) -> _channel.Message:
    try:
        with link.interruptible():
            job.run(reporter)
    except _plan.REFUSALS as error:
        message = str(error).replace(root, "")
        if "ModuleNotFoundError" in message or "FileNotFoundError" in message:
            message += ". The host has only the suite's file, and what --send names."
        return _plan.describe_refusal(error) | {"message": message}
    except KeyboardInterrupt:
        return {"ending": "stopped"}
    return {"ending": "finished"}


def _with_original_paths(results: Results, root: str) -> Results:
    failures = [dataclasses.replace(each, reason=each.reason.replace(root, "")) for each in results.failures]
    return dataclasses.replace(results, failures=failures)
