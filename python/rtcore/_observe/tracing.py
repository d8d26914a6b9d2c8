"""The tracer: notes each call that queues or waits, and the time that its work takes on the device."""

from __future__ import annotations

import bisect
import numbers
import operator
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
from rtcore._native._base import Guard, WeakKeyDictionary, contextmanager, suppress
from rtcore._observe import chrome
from rtcore._observe.naming import as_text, call_site, stream_name, work_name
from rtcore._observe.spans import Clock, Span, Track

Proceed = Callable[[], Any]

_NVTX_DOMAIN = "rtcore"
_READ_INTERVAL = 64
_POLL_SECONDS = 0.001
_NAMED_WORK = ("Stream.launch", "Stream.call", "Stream.parallel")
_QUEUING = (*_NAMED_WORK, "Stream.copy", "Stream.fill", "Stream.record", "Stream.wait", "Executable.launch")
_WAITING = (".synchronize", ".query", ".__await__")
_UNTRACED = ("OpenCapture.abandon", "Buffer.export", "Stream.import")
_NODE_KINDS = {"Stream.copy": "memcpy", "Stream.fill": "memset"}
_TITLES = {"Stream._begin_capture": "Stream.begin_capture", "OpenCapture.finish": "Stream.end_capture"}


def _residence(operand: object) -> str:
    if not isinstance(operand, rt.Buffer):
        return "host"
    return "pinned" if operand._pinned else str(operand.device)


def _extents(value: Any) -> list[int]:
    return [operator.index(extent) for extent in (value if isinstance(value, (tuple, list)) else (value,))]


def _details(call: str, arguments: tuple[Any, ...], options: dict[str, Any]) -> dict[str, object]:
    """Empty for bad arguments, which the call itself explains."""
    with suppress(TypeError, ValueError, BufferError, rt.ClosedError):
        if call == "Stream.launch":
            shared = operator.index(options["shared"])
            return {"grid": _extents(arguments[1]), "block": _extents(arguments[2]), "shared": shared}
        if call == "Stream.copy":
            target, source = arguments
            size = target.nbytes if hasattr(target, "nbytes") else memoryview(target).nbytes
            return {"bytes": operator.index(size), "from": _residence(source), "to": _residence(target)}
        if call == "Stream.fill" and isinstance(arguments[0], rt.Buffer):
            return {"bytes": arguments[0].nbytes}
        if call == "Stream.parallel":
            return {"parallelism": operator.index(arguments[1])}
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
    return {"work": _tally(kernel[0] if kernel else _NODE_KINDS[call] for call, kernel, *_ in entries)}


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

    def __call__(
        self, call: str, target: Any, arguments: tuple[Any, ...], options: dict[str, Any], proceed: Proceed
    ) -> Any:
        if call in _UNTRACED or _instrument.is_refused():
            return proceed()
        if call.endswith(".__await__"):
            return self._await(f"await {call.partition('.')[0]}", target, proceed)
        title = _TITLES.get(call, call)
        if call in _NAMED_WORK:
            title += f" {work_name(call, arguments)}"
        if self._nvtx is not None:
            self._nvtx.push_range(title, domain=_NVTX_DOMAIN)
        try:
            with self._host_span(title, target if call.endswith(_WAITING) else None, False) as span:
                return (
                    proceed()
                    if span is None
                    else self._trace(span, call, target, arguments, options, proceed)
                )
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

    def _trace(
        self,
        span: Span,
        call: str,
        target: Any,
        arguments: tuple[Any, ...],
        options: dict[str, Any],
        proceed: Proceed,
    ) -> Any:
        if call in _QUEUING:
            is_graph = call == "Executable.launch"
            details = self._graph_details(target) if is_graph else _details(call, arguments, options)
            span.details.update(details)
            timeline = _instrument.timeline_of(arguments[0] if is_graph else target)
            if timeline is not None:
                work = Span(self._stream_track(timeline), work_name(call, arguments), details, cause=span)
                work.awaited = self._spans_awaited(arguments[0]) if call == "Stream.wait" else ()
                span.details["stream"] = work.track.name
                return self._time(work, timeline, proceed)
        result = proceed()
        if result is False:
            span.start = None  # a loop that polls would fill the trace
        elif call == "Graph.instantiate":
            self._graphs[result] = _contents(target)
        elif call == "Executable.update":
            self._graphs[target] = _contents(arguments[0])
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
        start = clock.stamp(timeline)
        result = proceed()
        end = None if start is None else clock.stamp(timeline)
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
        for track in tuple(self._unread):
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
        for timeline, track in tuple(self._streams.items()):
            if track.clock is not None and track.spans and not track.unread:
                stamp = track.clock.stamp(timeline) if timeout else None
                if stamp is not None:
                    time.sleep(0 if _instrument.has_passed(stamp.event) else _POLL_SECONDS)
                    if _instrument.has_passed(stamp.event):
                        track.clock.read(stamp)

    def results(self) -> tuple[list[Track], int]:
        """The tracks, and how many operations on them have no times."""
        self._read_stamps()
        for clock in tuple(self._clocks.values()):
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
