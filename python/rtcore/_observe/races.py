"""The race checker: follows each call that queues or waits, and refuses an access that nothing orders."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable, Generator, Iterator
from typing import Any

import rtcore as rt
from rtcore._native import _base, _instrument
from rtcore._native._base import WeakKeyDictionary, contextmanager, is_interrupt
from rtcore._observe import accesses
from rtcore._observe.accesses import Access
from rtcore._observe.explaining import race_error
from rtcore._observe.naming import Place, call_site
from rtcore._observe.ordering import Lane, Moment, Ordering, Queued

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
        self._records: WeakKeyDictionary[rt.Event, tuple[Ordering, Moment]] = WeakKeyDictionary()
        self._launches: WeakKeyDictionary[rt.Executable, Moment] = WeakKeyDictionary()
        # All other libraries' streams as one, which exports make wait and imports wait for.
        self._outside = Lane(None, "", False)

    def __call__(
        self, call: str, target: Any, arguments: tuple[Any, ...], options: dict[str, Any], proceed: Proceed
    ) -> Any:
        handler = _HANDLERS.get(call)
        if handler is None or _instrument.is_refused():
            return proceed()
        return handler(self, call, target, arguments, proceed)

    def _place(self, stream: Any) -> tuple[Ordering, Lane] | None:
        """Where a stream's work goes. None if it is no open stream, or is in a capture that is not seen."""
        timeline = _instrument.timeline_of(stream)
        if timeline is None:
            return None
        ordering: Ordering | None = self._process
        if _instrument.is_capturing(timeline):
            ordering = self._captures.get(_instrument.capture_on(timeline))
        if ordering is None:
            return None
        lane = ordering.lane(timeline, not stream.flags & _NON_BLOCKING)
        if ordering is self._process and _instrument.is_shared(timeline):
            self._follow_implicit_waits(lane)
        return ordering, lane

    def _follow_implicit_waits(self, lane: Lane) -> None:
        """CUDA orders its legacy stream and the blocking streams against each other."""
        lane.follow(self._outside.now())
        is_legacy = _instrument.is_legacy(lane.timeline)
        if not (is_legacy or lane.is_blocking):
            return
        for other in tuple(self._process.lanes.values()):
            if _instrument.device_of(other.timeline) is _instrument.device_of(lane.timeline) and (
                _instrument.is_legacy(other.timeline) or (is_legacy and other.is_blocking)
            ):
                lane.follow(other.now())

    # Queuing

    def _admit(
        self, ordering: Ordering, lane: Lane, work: list[Access], launch_site: tuple[Place, ...] | None
    ) -> tuple[Moment, Callable[[], None]]:
        """Raises if the work races. Otherwise notes it, and gives its moment and a way to take it back."""
        moment = Moment(lane, lane.tick + 1, lane.behind)
        submission = _instrument.submitted(lane.timeline) + 1
        operation = [Queued(access, moment, submission, launch_site) for access in work]
        for queued in operation:
            earlier = ordering.find_conflict(lane, queued.access)
            if earlier is not None:
                raise race_error(earlier, queued, ordering is not self._process)
        lane.tick += 1
        replaced = ordering.add(operation)
        return moment, lambda: ordering.withdraw(operation, replaced)

    def _run(
        self, ordering: Ordering, moment: Moment, take_back: Callable[[], None], proceed: Proceed
    ) -> None:
        try:
            proceed()
        except BaseException:
            with self._lock:
                take_back()
            raise
        self._finish_if_inline(ordering, moment)

    def _finish_if_inline(self, ordering: Ordering, moment: Moment) -> None:
        if ordering is self._process and _instrument.is_inline(moment.lane.timeline):
            with self._lock:
                moment.finish()

    def queue(self, call: str, stream: rt.Stream, arguments: tuple[Any, ...], proceed: Proceed) -> None:
        with self._lock:
            place = self._place(stream)
            if place is not None:
                ordering, lane = place
                capture = ordering if isinstance(ordering, _Capture) else None
                work = accesses.of_call(call, arguments, capture and capture.identity)
                moment, take_back = self._admit(ordering, lane, work, None)
        if place is None:
            proceed()
            return
        self._run(ordering, moment, take_back, proceed)

    def record(self, call: str, stream: rt.Stream, arguments: tuple[Any, ...], proceed: Proceed) -> rt.Event:
        with self._lock:
            place = self._place(stream)
            record = None if place is None else (place[0], place[1].now())
        event: rt.Event = proceed()
        if record is None:
            self._records.pop(event, None)
        else:
            self._records[event] = record
        return event

    def wait_on_stream(
        self, call: str, stream: rt.Stream, arguments: tuple[Any, ...], proceed: Proceed
    ) -> None:
        awaited = arguments[0]
        with self._lock:
            source = self._records.get(awaited) if isinstance(awaited, rt.Event) else None
            if (other := self._place(awaited)) is not None:
                source = other[0], other[1].now()
        proceed()
        with self._lock:
            place = self._place(stream)  # the wait may have made it join a capture
            if source is None or place is None or place[0] is not source[0]:
                return
            ordering, lane = place
            if ordering is self._process and _waits_on_host(lane, source[1].lane):
                source[1].finish()
            lane.follow(source[1])

    # Waiting on the host

    def _awaited(self, target: object) -> list[Moment]:
        if isinstance(target, rt.Event):
            ordering, moment = self._records.get(target, (None, None))
            return [moment] if ordering is self._process and moment is not None else []
        if isinstance(target, rt.Buffer):
            memory = _instrument.resource_of(target)
            return [] if memory is None else self._process.last_uses(accesses.space_of(memory))
        if isinstance(target, rt.Device):
            lanes = tuple(self._process.lanes.values())
            return [lane.now() for lane in lanes if _instrument.device_of(lane.timeline) is target]
        place = self._place(target)
        return [place[1].now()] if place is not None and place[0] is self._process else []

    @contextmanager
    def _waiting(self, *targets: object) -> Iterator[list[Moment]]:
        """Whatever is left in the list at the end of the block has been waited for."""
        with self._lock:
            moments = [moment for target in targets for moment in self._awaited(target)]
        try:
            yield moments
        except BaseException as error:
            if isinstance(error, _CUT_SHORT) or not isinstance(error, Exception) or is_interrupt(error):
                # A callback can raise these too, and then its stream is idle.
                moments = [moment for moment in moments if _is_idle(moment.lane)]
            raise
        finally:
            with self._lock:
                for moment in moments:
                    moment.finish()

    def wait(self, call: str, target: object, arguments: tuple[Any, ...], proceed: Proceed) -> Any:
        with self._waiting(target, *(arguments if call == "Event.elapsed_time" else ())) as moments:
            result = proceed()
            if result is False:
                moments.clear()
        return result

    def wait_in_task(
        self, call: str, target: object, arguments: tuple[Any, ...], proceed: Proceed
    ) -> Generator[Any, None, None]:
        with self._waiting(target):
            yield from proceed()

    # Other libraries

    def export(self, call: str, buffer: rt.Buffer, arguments: tuple[Any, ...], proceed: Proceed) -> Any:
        with self._lock:  # first, as an export may queue a copy on the consumer's stream
            for moment in self._awaited(buffer):
                self._outside.follow(moment)
        return proceed()

    def import_(self, call: str, stream: object, arguments: tuple[Any, ...], proceed: Proceed) -> Any:
        source = arguments[0]
        with self._lock:
            moments = self._awaited(source) if isinstance(source, rt.Buffer) else []
        buffer = proceed()
        if not isinstance(buffer, rt.Buffer):
            return buffer
        with self._lock:
            accesses.note_source(buffer, source)
            place = self._place(stream or _base.stream_on(buffer.device))
            if place is not None and place[0] is self._process:
                for moment in (*moments, self._outside.now()):
                    place[1].follow(moment)
        return buffer

    # Graphs

    def begin_capture(
        self, call: str, stream: rt.Stream, arguments: tuple[Any, ...], proceed: Proceed
    ) -> Any:
        recording = proceed()
        identity = _instrument.capture_of(recording)
        with self._lock:
            for earlier in tuple(self._captures):
                if _instrument.has_ended(earlier):
                    self._captures.pop(earlier, None)
            self._captures[identity] = _Capture(identity)
        return recording

    def end_capture(self, call: str, recording: object, arguments: tuple[Any, ...], proceed: Proceed) -> Any:
        identity = _instrument.capture_of(recording)
        graph = proceed()
        self._captures.pop(identity, None)
        return graph

    def replay(
        self, call: str, executable: rt.Executable, arguments: tuple[Any, ...], proceed: Proceed
    ) -> None:
        work = None if executable.closed else _accesses_of(executable)
        with self._lock:
            place = self._place(arguments[0])
            seen = (
                place is not None and place[0] is self._process and arguments[0].device is executable.device
            )
            if place is not None and work is not None and seen:
                lane = place[1]
                moment, take_back = self._admit_replay(executable, lane, work)
        if work is None or not seen:
            proceed()
        else:
            self._run(self._process, moment, take_back, proceed)

    def _admit_replay(
        self, executable: rt.Executable, lane: Lane, work: list[Access]
    ) -> tuple[Moment, Callable[[], None]]:
        behind = lane.behind
        if executable in self._launches:
            lane.follow(self._launches[executable])
        try:
            moment, take_back = self._admit(self._process, lane, work, call_site(accesses.SITE_DEPTH))
        except rt.RaceError:
            lane.behind = behind
            raise
        self._launches[executable] = moment
        return moment, take_back


def _is_idle(lane: Lane) -> bool:
    return _instrument.completed(lane.timeline) >= _instrument.submitted(lane.timeline)


def _waits_on_host(lane: Lane, awaited: Lane) -> bool:
    """Whether `wait` blocks its caller: on an inline stream, and across kinds of device."""
    kinds = {_instrument.device_of(each.timeline).kind for each in (lane, awaited)}
    return _instrument.is_inline(lane.timeline) or len(kinds) > 1


def _accesses_of(executable: rt.Executable) -> list[Access]:
    if executable._journal is None and not _on_for_good and executable not in _warned_of:
        _warned_of[executable] = None
        (place,) = call_site(1) or (Place(__file__, 0, ""),)
        warnings.warn_explicit(
            "Another library captured this graph, so most races with it cannot be seen.",
            RuntimeWarning,
            place.file,
            place.line,
        )
    return accesses.of_replay(executable)


_HANDLERS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("Stream.launch", "Stream.copy", "Stream.fill"), _Checker.queue),
    **dict.fromkeys(("Stream.call", "Stream.parallel"), _Checker.queue),
    "Stream.record": _Checker.record,
    "Stream.wait": _Checker.wait_on_stream,
    **{f"{kind}.query": _Checker.wait for kind in ("Stream", "Event", "Buffer")},
    **{f"{kind}.synchronize": _Checker.wait for kind in ("Stream", "Event", "Buffer", "Device")},
    **{f"{kind}.__await__": _Checker.wait_in_task for kind in ("Stream", "Event", "Buffer")},
    "Event.elapsed_time": _Checker.wait,
    "Buffer.export": _Checker.export,
    "Stream.import": _Checker.import_,
    "Stream._begin_capture": _Checker.begin_capture,
    "Recording.finish": _Checker.end_capture,
    "Executable.launch": _Checker.replay,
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
