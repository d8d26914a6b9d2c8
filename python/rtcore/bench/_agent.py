"""The far end of ssh. It runs none of the user's code itself, so it can always clean up after a worker."""

import base64
import dataclasses
import os
import signal
import tempfile
from importlib.metadata import version
from multiprocessing.connection import Connection
from time import monotonic
from typing import IO, Any

from rtcore._native._base import suppress
from rtcore.bench import _channel, _plan
from rtcore.bench._jobs import InWorkers
from rtcore.bench._results import Results

# A link can die without either machine being told.
_SILENCE_SECONDS = 90.0
_REPORT_SECONDS = 0.2
_OUTPUT_CHUNK_BYTES = 1 << 16


class _Link:
    """Sends progress and the workers' output, and raises KeyboardInterrupt when it is time to stop."""

    def __init__(self, incoming: Connection, outgoing: Connection, output: IO[bytes]) -> None:
        self._incoming, self._outgoing, self._output = incoming, outgoing, output
        self._heard = monotonic()
        self._draw_at = self._attend_at = 0.0
        self._forwarded = 0

    @property
    def is_due(self) -> bool:
        return monotonic() >= self._draw_at

    def draw(self, share: float, label: str) -> None:
        self._draw_at = monotonic() + _REPORT_SECONDS
        _channel.send(self._outgoing, share=share, label=label)

    def attend(self) -> None:
        if (now := monotonic()) < self._attend_at:
            return
        self._attend_at = now + _REPORT_SECONDS
        try:
            self.forward_output()
            while self._incoming.poll():
                self._heard = now
                if _channel.receive(self._incoming).get("stop"):
                    raise KeyboardInterrupt
        except (EOFError, OSError):
            raise KeyboardInterrupt from None
        if now > self._heard + _SILENCE_SECONDS:
            raise KeyboardInterrupt

    def forward_output(self) -> None:
        descriptor = self._output.fileno()
        end = os.fstat(descriptor).st_size
        while self._forwarded < end:
            chunk = os.pread(descriptor, _OUTPUT_CHUNK_BYTES, self._forwarded)
            self._forwarded += len(chunk)
            _channel.send(self._outgoing, output=base64.b64encode(chunk).decode())


def main() -> None:
    for number in (signal.SIGHUP, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    incoming, outgoing = Connection(os.dup(0), writable=False), Connection(os.dup(1), readable=False)
    os.write(1, _channel.GREETING)
    with (
        tempfile.TemporaryDirectory(prefix="rtcore-bench-", ignore_cleanup_errors=True) as root,
        tempfile.TemporaryFile("a+b") as output,
        suppress(EOFError, ConnectionError),
    ):
        _channel.send(outgoing, rtcore=version("rtcore"), protocol=_channel.PROTOCOL)
        root = os.path.realpath(root)
        plan = _unpack(incoming, root)
        link, stderr = _Link(incoming, outgoing, output), os.dup(2)
        try:
            os.dup2(output.fileno(), 1)
            os.dup2(output.fileno(), 2)
            answer = _run(plan, link, root)
        finally:
            os.dup2(stderr, 2)  # ssh passes a failure of this program on
        link.forward_output()
        _channel.send(outgoing, **answer)


def _unpack(incoming: Connection, root: str) -> _plan.Plan:
    """Each file gets its own path under `root`, so that relative paths between them still hold."""
    while "file" in (message := _channel.receive(incoming)):
        path = root + message["file"]
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(path, "wb") as file:
            file.writelines(iter(incoming.recv_bytes, b""))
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


def _run(plan: _plan.Plan, link: _Link, root: str) -> dict[str, Any]:
    job = InWorkers(plan)
    try:
        job.run(link)
    except _plan.REFUSALS as error:
        return _plan.describe_refusal(error) | {"message": str(error).replace(root, "")}
    except KeyboardInterrupt:
        pass
    return {"results": [_with_original_paths(results, root).to_json() for results in job.results()]}


def _with_original_paths(results: Results, root: str) -> Results:
    failures = [dataclasses.replace(each, reason=each.reason.replace(root, "")) for each in results.failures]
    return dataclasses.replace(results, failures=failures)
