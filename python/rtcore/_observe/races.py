"""The race checker: follows each call that queues or waits, and refuses an access that nothing orders."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable, Generator, Iterator
from typing import Any

import rtcore as rt
from rtcore._native import _base, _instrument
from rtcore._native._base import Operation, WeakKeyDictionary, contextmanager, is_interrupt
from rtcore._observe import accesses
from rtcore._observe.accesses import Access
from rtcore._observe.explaining import race_error
from rtcore._observe.naming import CallSite, call_site
from rtcore._observe.ordering import Ordering, Queued, Timestamp, VectorClock

Proceed = Callable[[], Any]
_NON_BLOCKING = 1
# A wait that raises anything else is passing on an error of work that has ended.
_CUT_SHORT = (TimeoutError, rt.CaptureError, rt.ClosedError)
_warned_of: WeakKeyDictionary[rt.Executable, None] = WeakKeyDictionary()
_on_for_good = False


class _Capture(Ordering):
    def __init__(self, identity: object) -> None:
        super().__init__()
        self.identity = identity


class _Checker:
    """The lock is never held across the call that is observed, which may block."""

    def __init__(self) -> None:
        self._lock = threading.RLock()  # a finalizer or a signal handler may call rtcore
        self._process = Ordering()
        self._captures: dict[object, _Capture] = {}
        self._records: WeakKeyDictionary[rt.Event, tuple[Ordering, Timestamp]] = WeakKeyDictionary()
        self._launches: WeakKeyDictionary[rt.Executable, Timestamp] = WeakKeyDictionary()
        # All other libraries' streams as one, which exports make wait and imports wait for.
        self._outside = VectorClock(None, "", False)

    def __call__(self, operation: Operation[Any], proceed: Proceed) -> Any:
        return _HANDLERS[operation.kind](self, operation, proceed)

    def ignore(self, operation: Operation[Any], proceed: Proceed) -> Any:
        return proceed()

    def _place(self, stream: Any) -> tuple[Ordering, VectorClock] | None:
        """Where a stream's work goes. None if it is no open stream, or is in a capture that is not seen."""
        timeline = _instrument.timeline_behind(stream)
        if timeline is None:
            return None
        ordering: Ordering | None = self._process
        if _instrument.is_capturing(timeline):
            ordering = self._captures.get(_instrument.capture_on(timeline))
        if ordering is None:
            return None
        clock = ordering.clock(timeline, not stream.flags & _NON_BLOCKING)
        if ordering is self._process and _instrument.is_shared(timeline):
            self._follow_implicit_waits(clock)
        return ordering, clock

    def _follow_implicit_waits(self, clock: VectorClock) -> None:
        """CUDA orders its legacy stream and the blocking streams against each other."""
        clock.follow(self._outside.now())
        is_legacy = _instrument.is_legacy(clock.timeline)
        if not (is_legacy or clock.is_blocking):
            return
        for other in list(self._process.clocks.values()):
            if _instrument.device_of(other.timeline) is _instrument.device_of(clock.timeline) and (
                _instrument.is_legacy(other.timeline) or (is_legacy and other.is_blocking)
            ):
                clock.follow(other.now())

    # Queuing

    def _admit(
        self,
        ordering: Ordering,
        clock: VectorClock,
        work: list[Access],
        launch_site: tuple[CallSite, ...] | None,
    ) -> tuple[Timestamp, Callable[[], None]]:
        """Raises if the work races. Otherwise notes it, and gives its timestamp and a way to undo that."""
        timestamp = Timestamp(clock, clock.tick + 1, clock.behind)
        submission = _instrument.submitted(clock.timeline) + 1
        queued_work = [Queued(access, timestamp, submission, launch_site) for access in work]
        for queued in queued_work:
            earlier = ordering.find_conflict(clock, queued.access)
            if earlier is not None:
                raise race_error(earlier, queued, ordering is not self._process)
        clock.tick += 1
        replaced = ordering.add(queued_work)
        return timestamp, lambda: ordering.withdraw(queued_work, replaced)

    def _run(
        self, ordering: Ordering, timestamp: Timestamp, undo: Callable[[], None], proceed: Proceed
    ) -> None:
        try:
            proceed()
        except BaseException:
            with self._lock:
                undo()
            raise
        self._finish_if_inline(ordering, timestamp)

    def _finish_if_inline(self, ordering: Ordering, timestamp: Timestamp) -> None:
        if ordering is self._process and _instrument.is_inline(timestamp.clock.timeline):
            with self._lock:
                timestamp.finish()

    def queue(self, operation: Operation[Any], proceed: Proceed) -> None:
        with self._lock:
            place = self._place(operation.stream)
            if place is not None:
                ordering, clock = place
                capture = ordering if isinstance(ordering, _Capture) else None
                work = accesses.of_work(operation, capture and capture.identity)
                timestamp, undo = self._admit(ordering, clock, work, None)
        if place is None:
            proceed()
            return
        self._run(ordering, timestamp, undo, proceed)

    def record(self, operation: Operation[Any], proceed: Proceed) -> rt.Event:
        with self._lock:
            place = self._place(operation.stream)
            record = None if place is None else (place[0], place[1].now())
        event: rt.Event = proceed()
        if record is None:
            self._records.pop(event, None)
        else:
            self._records[event] = record
        return event

    def wait_on_stream(self, operation: Operation[Any], proceed: Proceed) -> None:
        (awaited,) = operation.subjects
        with self._lock:
            source = self._records.get(awaited) if isinstance(awaited, rt.Event) else None
            if (other := self._place(awaited)) is not None:
                source = other[0], other[1].now()
        proceed()
        with self._lock:
            place = self._place(operation.stream)  # the wait may have made it join a capture
            if source is None or place is None or place[0] is not source[0]:
                return
            ordering, clock = place
            if ordering is self._process and _waits_on_host(clock, source[1].clock):
                source[1].finish()
            clock.follow(source[1])

    # Waiting on the host

    def _awaited(self, target: object) -> list[Timestamp]:
        if isinstance(target, rt.Event):
            ordering, timestamp = self._records.get(target, (None, None))
            return [timestamp] if ordering is self._process and timestamp is not None else []
        if isinstance(target, rt.Buffer):
            memory = _instrument.resource_of(target)
            return [] if memory is None else self._process.last_uses(accesses.space_of(memory))
        if isinstance(target, rt.Device):
            clocks = list(self._process.clocks.values())
            return [clock.now() for clock in clocks if _instrument.device_of(clock.timeline) is target]
        place = self._place(target)
        return [place[1].now()] if place is not None and place[0] is self._process else []

    @contextmanager
    def _waiting(self, *targets: object) -> Iterator[list[Timestamp]]:
        """Whatever is left in the list at the end of the block has been waited for."""
        with self._lock:
            timestamps = [timestamp for target in targets for timestamp in self._awaited(target)]
        try:
            yield timestamps
        except BaseException as error:
            if isinstance(error, _CUT_SHORT) or not isinstance(error, Exception) or is_interrupt(error):
                # A callback can raise these too, and then its stream is idle.
                timestamps = [timestamp for timestamp in timestamps if _is_idle(timestamp.clock)]
            raise
        finally:
            with self._lock:
                for timestamp in timestamps:
                    timestamp.finish()

    def wait(self, operation: Operation[Any], proceed: Proceed) -> Any:
        with self._waiting(*operation.subjects) as timestamps:
            result = proceed()
            if result is False:
                timestamps.clear()
        return result

    def wait_in_task(self, operation: Operation[Any], proceed: Proceed) -> Generator[Any, None, None]:
        with self._waiting(*operation.subjects):
            yield from proceed()

    # Other libraries

    def export(self, operation: Operation[Any], proceed: Proceed) -> Any:
        with self._lock:  # first, as an export may queue a copy on the consumer's stream
            for timestamp in self._awaited(*operation.subjects):
                self._outside.follow(timestamp)
        return proceed()

    def import_(self, operation: Operation[Any], proceed: Proceed) -> Any:
        (source,) = operation.subjects
        with self._lock:
            timestamps = self._awaited(source) if isinstance(source, rt.Buffer) else []
        buffer = proceed()
        if not isinstance(buffer, rt.Buffer):
            return buffer
        with self._lock:
            accesses.note_source(buffer, source)
            place = self._place(operation.stream or _base.stream_on(buffer.device))
            if place is not None and place[0] is self._process:
                for timestamp in (*timestamps, self._outside.now()):
                    place[1].follow(timestamp)
        return buffer

    # Graphs

    def begin_capture(self, operation: Operation[Any], proceed: Proceed) -> Any:
        recording = proceed()
        identity = _instrument.capture_of(recording)
        with self._lock:
            for earlier in list(self._captures):
                if _instrument.has_ended(earlier):
                    self._captures.pop(earlier, None)
            self._captures[identity] = _Capture(identity)
        return recording

    def end_capture(self, operation: Operation[Any], proceed: Proceed) -> Any:
        identity = _instrument.capture_of(*operation.subjects)
        graph = proceed()
        self._captures.pop(identity, None)
        return graph

    def replay(self, operation: Operation[Any], proceed: Proceed) -> None:
        (executable,) = operation.subjects
        work = None if executable.closed else _accesses_of(executable)
        with self._lock:
            place = self._place(operation.stream)
            seen = (
                place is not None
                and place[0] is self._process
                and operation.stream.device is executable.device
            )
            if place is not None and work is not None and seen:
                clock = place[1]
                timestamp, undo = self._admit_replay(executable, clock, work)
        if work is None or not seen:
            proceed()
        else:
            self._run(self._process, timestamp, undo, proceed)

    def _admit_replay(
        self, executable: rt.Executable, clock: VectorClock, work: list[Access]
    ) -> tuple[Timestamp, Callable[[], None]]:
        behind = clock.behind
        if executable in self._launches:
            clock.follow(self._launches[executable])
        try:
            timestamp, undo = self._admit(self._process, clock, work, call_site(accesses.SITE_DEPTH))
        except rt.RaceError:
            clock.behind = behind
            raise
        self._launches[executable] = timestamp
        return timestamp, undo


def _is_idle(clock: VectorClock) -> bool:
    return _instrument.completed(clock.timeline) >= _instrument.submitted(clock.timeline)


def _waits_on_host(clock: VectorClock, awaited: VectorClock) -> bool:
    """Whether `wait` blocks its caller: on an inline stream, and across kinds of device."""
    kinds = {_instrument.device_of(each.timeline).kind for each in (clock, awaited)}
    return _instrument.is_inline(clock.timeline) or len(kinds) > 1


def _accesses_of(executable: rt.Executable) -> list[Access]:
    if executable._capture_log is None and not _on_for_good and executable not in _warned_of:
        _warned_of[executable] = None
        (place,) = call_site(1) or (CallSite(__file__, 0, ""),)
        warnings.warn_explicit(
            "Another library captured this graph, so most races with it cannot be seen.",
            RuntimeWarning,
            place.file,
            place.line,
        )
    return accesses.of_replay(executable)


_HANDLERS: dict[str, Callable[..., Any]] = {
    "work": _Checker.queue,
    "graph": _Checker.replay,
    "record": _Checker.record,
    "order": _Checker.wait_on_stream,
    "wait": _Checker.wait,
    "await": _Checker.wait_in_task,
    "export": _Checker.export,
    "import": _Checker.import_,
    "begin-capture": _Checker.begin_capture,
    "end-capture": _Checker.end_capture,
    **dict.fromkeys(("instantiate", "update", "set", "upload"), _Checker.ignore),
}


_checking = _base.SharedObserver(_Checker)


@contextmanager
def check_races() -> Iterator[None]:
    """Inside the block, work that would race raises `RaceError` instead of being queued, on every thread.

    A race is two accesses to overlapping memory, one of them a write, on streams that nothing orders. Work
    queued before the block is not seen, but graphs may be captured at any time.
    """
    with _checking:
        yield


def check_races_from_now_on() -> None:
    """Switches the checker on for the rest of the process, as RTCORE_CHECK_RACES=1 asks."""
    global _on_for_good
    _on_for_good = True
    _checking.__enter__()
