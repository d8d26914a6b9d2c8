"""The tracer: notes each call that queues or waits, and the time that its work takes on the device."""

from __future__ import annotations

import bisect
import numbers
import os
import stat
import threading
import time
import warnings
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

import rtcore as rt
from rtcore._native import _base, _instrument
from rtcore._native._base import Guard, Operation, WeakKeyDictionary, contextmanager, suppress
from rtcore._observe import chrome
from rtcore._observe.naming import as_text, call_site, stream_name
from rtcore._observe.spans import Clock, Span, Track

Proceed = Callable[[], Any]

_NVTX_DOMAIN = "rtcore"
_READ_INTERVAL = 64
_POLL_SECONDS = 0.001
_QUEUED = ("work", "graph", "record", "order")
_UNTRACED = ("export", "import", "upload")


def _details(operation: Operation[Any]) -> dict[str, object]:
    """Empty for bad arguments, which the call itself explains."""
    with suppress(TypeError, ValueError, BufferError, rt.ClosedError):
        return operation.details()
    return {}


def _tally(names: Iterable[str]) -> str:
    return as_text(", ".join(f"{count} x {name}" for name, count in Counter(names).items()))


def _contents(graph: rt.Graph) -> dict[str, object]:
    with suppress(rt.Error):
        nodes = graph.nodes
        return {"nodes": len(nodes), "work": _tally(node.name or node.kind for node in nodes)}
    return {}


def _logged_contents(executable: rt.Executable) -> dict[str, object]:
    """For one that was instantiated before the trace, whose nodes can no longer be listed."""
    if executable.closed or executable._capture_log is None:
        return {}
    entries = executable._capture_log.entries
    return {"work": _tally(label if node == "kernel" else node for label, node, *_ in entries)}


def _is_capturing(timeline: object) -> bool:
    with suppress(rt.Error):
        return _instrument.is_capturing(timeline)
    return False


def _import_nvtx() -> ModuleType | None:
    try:
        return import_module("nvtx")
    except ImportError:
        return None


class _Tracer:
    """The lock is never held across a call that may block."""

    def __init__(self, max_calls: int) -> None:
        self.origin = time.monotonic_ns()
        self.dropped_calls = 0
        self._room = max_calls
        self._lock = threading.RLock()  # a finalizer or a signal handler may call rtcore
        self._nvtx = _import_nvtx()
        self._threads = threading.local()
        self._tracks: list[Track] = []
        self._streams: dict[object, Track] = {}
        self._streams_named = 0
        self._clocks: dict[rt.Device, Clock] = {}
        self._unread: set[Track] = set()
        self._until_read = _READ_INTERVAL
        self._graphs: WeakKeyDictionary[rt.Executable, dict[str, object]] = WeakKeyDictionary()
        self._stopped = False

    def __call__(self, operation: Operation[Any], proceed: Proceed) -> Any:
        if operation.kind in _UNTRACED:
            return proceed()
        title = operation.name
        if operation.kind == "await":
            return self._await(title, operation.subjects[0], proceed)
        if operation.node in ("kernel", "host"):  # their labels are the user's names
            title += f" {as_text(operation.label)}"
        awaited = operation.subjects[0] if operation.kind == "wait" and len(operation.subjects) == 1 else None
        if self._nvtx is not None:
            self._nvtx.push_range(title, domain=_NVTX_DOMAIN)
        try:
            with self._host_span(title, awaited, False) as span:
                return proceed() if span is None else self._trace(span, operation, proceed)
        finally:
            if self._nvtx is not None:
                self._nvtx.pop_range(domain=_NVTX_DOMAIN)

    def _await(self, title: str, target: object, proceed: Proceed) -> Generator[Any, None, None]:
        handle = None if self._nvtx is None else self._nvtx.start_range(title, domain=_NVTX_DOMAIN)
        try:
            with self._host_span(title, target, True):
                yield from proceed()
        finally:
            if self._nvtx is not None and handle is not None:
                self._nvtx.end_range(handle)

    # The host's side

    @contextmanager
    def _host_span(self, title: str, awaited: object, overlaps: bool) -> Iterator[Span | None]:
        """None once the trace is full. A span whose start the block clears is left out."""
        with self._lock:
            is_full = self._room <= 0
            self.dropped_calls += is_full
            self._room -= not is_full
        if is_full:
            yield None
            return
        span = Span(self._thread_track(overlaps), title, {}, awaited=self._spans_awaited(awaited))
        for place in call_site(1):
            span.details["site"] = as_text(f"{place.file}:{place.line}")
        span.start = time.monotonic_ns()
        try:
            yield span
        except BaseException as error:
            span.details["error"], span.awaited = type(error).__name__, ()
            raise
        finally:
            span.end = time.monotonic_ns()
            with self._lock:
                if span.start is None:
                    self._room += 1
                elif not self._stopped:
                    span.track.spans.append(span)

    def _thread_track(self, overlaps: bool) -> Track:
        key = "awaits" if overlaps else "calls"
        track: Track | None = getattr(self._threads, key, None)
        if track is None:
            name = as_text(threading.current_thread().name) + (" awaits" if overlaps else "")
            track = Track(name, overlaps=overlaps)
            self._tracks.append(track)
            setattr(self._threads, key, track)
        return track

    def _trace(self, span: Span, operation: Operation[Any], proceed: Proceed) -> Any:
        kind, subjects = operation.kind, operation.subjects
        if kind in _QUEUED:
            details = self._graph_details(*subjects) if kind == "graph" else _details(operation)
            span.details.update(details)
            timeline = _instrument.timeline_behind(operation.stream)
            if timeline is not None:
                work = Span(self._stream_track(timeline), as_text(operation.label), details, cause=span)
                work.awaited = self._spans_awaited(*subjects) if kind == "order" else ()
                span.details["stream"] = work.track.name
                return self._time(work, timeline, proceed)
        result = proceed()
        if result is False:
            span.start = None  # a loop that polls would fill the trace
        elif kind == "instantiate":
            self._graphs[result] = _contents(*subjects)
        elif kind == "update":
            self._graphs[subjects[0]] = _contents(subjects[1])
        return result

    def _graph_details(self, executable: rt.Executable) -> dict[str, object]:
        if executable not in self._graphs:
            self._graphs[executable] = _logged_contents(executable)
        return self._graphs[executable]

    # The devices' side

    def _stream_track(self, timeline: object) -> Track:
        with self._lock:
            if timeline not in self._streams:
                device = _instrument.device_of(timeline)
                self._streams_named += not _instrument.is_default(timeline)
                clock = self._clocks.setdefault(device, Clock(device))
                self._streams[timeline] = Track(stream_name(timeline, self._streams_named), clock)
                self._tracks.append(self._streams[timeline])
            return self._streams[timeline]

    def _spans_awaited(self, target: object) -> tuple[Span, ...]:
        spans = {}
        for timeline, count in _instrument.awaited_points(target):
            if timeline in self._streams and (span := self._streams[timeline].span_at(count)) is not None:
                spans[id(span)] = span
        return tuple(spans.values())

    def _time(self, work: Span, timeline: object, proceed: Proceed) -> Any:
        track, clock = work.track, work.track.clock
        assert clock is not None and work.cause is not None
        start = clock.record_timestamp(timeline)
        result = proceed()
        end = None if start is None else clock.record_timestamp(timeline)
        if end is None and _is_capturing(timeline):
            work.cause.details["captured"] = True
            return result
        work.position = _instrument.submitted(timeline) if start is None else start.position
        with self._lock:
            if self._stopped:
                return result
            bisect.insort(track.spans, work, key=lambda span: span.position)
            if start is not None and end is not None:
                track.unread.append((work, start, end))
                self._unread.add(track)
                self._until_read -= 1
                if self._until_read == 0:
                    self._read_stamps()
        return result

    def _read_stamps(self) -> None:
        for track in list(self._unread):
            track.read_stamps()
            if not track.unread:
                self._unread.discard(track)
        self._until_read = _READ_INTERVAL + len(self._unread)

    def stop(self) -> None:
        with self._lock:
            self._stopped = True

    def wait_for_work(self, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        self._read_stamps()
        while self._unread and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
            self._read_stamps()
        # If every stream was busy all along, only a stamp on one that is idle now can set its clock.
        for timeline, track in dict(self._streams).items():
            if track.clock is not None and track.spans and not track.unread:
                stamp = track.clock.record_timestamp(timeline) if timeout else None
                if stamp is not None:
                    time.sleep(0 if _instrument.has_passed(stamp.event) else _POLL_SECONDS)
                    if _instrument.has_passed(stamp.event):
                        track.clock.read(stamp)

    def results(self) -> tuple[list[Track], int]:
        """The tracks, and how many operations on them have no times."""
        self._read_stamps()
        for clock in list(self._clocks.values()):
            clock.release_events()  # tracks and spans form cycles, which would keep them
        tracks, untimed = list(self._tracks), 0
        for track in tracks:
            track.unread.clear()
            for span in track.spans:
                if span.cause is not None and (span.start is None or span.end is None):
                    span.cause.details["unfinished"] = True
                    untimed += 1
        return tracks, untimed


def _check_limits(max_calls: int, timeout: float) -> None:
    if isinstance(max_calls, bool) or not isinstance(max_calls, numbers.Integral):
        raise TypeError(f"max_calls must be an integer, not {type(max_calls).__name__}")
    if max_calls < 1:
        raise ValueError(f"max_calls must be at least 1, not {max_calls}")
    if isinstance(timeout, bool) or not isinstance(timeout, numbers.Real):
        raise TypeError(f"timeout must be a number of seconds, not {type(timeout).__name__}")
    if not float(timeout) >= 0:
        raise ValueError(f"timeout must be zero or more seconds, not {timeout}")


@contextmanager
def trace(path: str | os.PathLike[str], *, max_calls: int = 200_000, timeout: float = 10.0) -> Iterator[None]:
    """Writes what all threads queue and wait for inside the block to `path`, as Chrome trace JSON.

    The file is written at the end of the block, also if that raises. It holds the first `max_calls` calls.
    The end waits up to `timeout` seconds for work that is still running, to learn its times.
    """
    _check_limits(max_calls, timeout)
    # Opened now, so that a bad path fails before the work. An earlier trace stays until there is a new one.
    with open(os.fspath(path), "a", encoding="utf-8") as file:
        tracer, process = _Tracer(max_calls), os.getpid()
        try:
            with Guard(partial(_base.add_observer, tracer), partial(_base.remove_observer, tracer)):
                yield
        except KeyboardInterrupt:
            timeout = 0
            raise
        finally:
            if os.getpid() == process:
                tracer.stop()
                try:
                    tracer.wait_for_work(timeout)
                finally:
                    tracks, untimed = tracer.results()
                    if stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                        file.truncate(0)
                    facts = {"dropped_calls": tracer.dropped_calls, "unfinished_operations": untimed}
                    chrome.write(file, tracks, tracer.origin, facts)
    if tracer.dropped_calls:
        warnings.warn(
            f"The trace holds only the first {max_calls:,} calls, and leaves out {tracer.dropped_calls:,}. "
            "Trace a shorter stretch, or raise max_calls.",
            RuntimeWarning,
            stacklevel=2,
        )
