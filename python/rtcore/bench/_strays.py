"""Finding work that a function queues on another stream, where the timer does not see it."""

import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import rtcore as rt
from rtcore._native import _base, _instrument
from rtcore._native._base import Guard, Operation, contextmanager
from rtcore._observe.ordering import Timestamp, VectorClock


class StrayWatch:
    """Follows some of a benchmark's calls.

    Behind a gate, work is timed if it forks from `stream` and joins it. With no gate it need not fork, and
    the function may wait for it instead of joining.
    """

    def __init__(self, stream: rt.Stream, gated: bool) -> None:
        self._stream, self._gated = stream, gated
        self._on_this_thread = False
        self._calls = self._calls_with_other_threads = 0

    @contextmanager
    def following(self) -> Iterator[None]:
        call = _Call(self._stream)
        try:
            with Guard(partial(_base.add_observer, call), partial(_base.remove_observer, call)):
                yield
        finally:
            call.records.clear()
        threads = call.threads_that_strayed(self._gated)
        self._on_this_thread |= threading.get_ident() in threads
        self._calls += 1
        self._calls_with_other_threads += bool(threads)

    @property
    def found(self) -> bool:
        # Another thread may be about its own business, unless its work comes with every call.
        return self._on_this_thread or 1 < self._calls == self._calls_with_other_threads


class _Call:
    """The observer of one call."""

    def __init__(self, stream: rt.Stream) -> None:
        self.records: dict[rt.Event, Timestamp] = {}
        self._clocks: dict[object, VectorClock] = {}
        self._elsewhere: list[tuple[int, Timestamp]] = []
        self._timed = self._clock(stream)
        self._timed.tick = 1  # the sample's start

    def threads_that_strayed(self, gated: bool) -> set[int]:
        def is_timed(work: Timestamp) -> bool:
            joined = self._timed.knows_done(work.clock) >= work.tick
            if gated:
                return joined and self._timed in work.behind
            return joined or _instrument.completed(work.clock.timeline) >= work.tick

        return {thread for thread, work in self._elsewhere if not is_timed(work)}

    def _clock(self, stream: object) -> VectorClock:
        timeline = _instrument.timeline_behind(stream)
        return self._clocks.setdefault(timeline, VectorClock(timeline, "", False))

    def __call__(self, operation: "Operation[Any]", proceed: Callable[[], Any]) -> Any:
        result = proceed()
        stream = operation.stream
        if operation.kind == "record":
            self.records[result] = self._clock(stream).now()
        elif operation.kind == "order":
            (awaited,) = operation.subjects
            timestamp = (
                self.records.get(awaited) if isinstance(awaited, rt.Event) else self._clock(awaited).now()
            )
            if timestamp is not None:
                self._clock(stream).follow(timestamp)
        elif operation.kind in ("work", "graph"):
            clock = self._clock(stream)
            if clock is not self._timed and clock.timeline is not None and not stream.capturing:
                clock.tick = _instrument.submitted(clock.timeline)
                self._elsewhere.append((threading.get_ident(), clock.now()))
        return result
