"""Finding work that a function queues on another stream, where the pair of events does not see it."""

import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import rtcore as rt
from rtcore._native import _base, _instrument
from rtcore._native._base import Guard, Operation, contextmanager
from rtcore._observe.ordering import Timestamp, VectorClock


class StrayWatch:
    """Follows this thread's calls while `following`. Work is timed if it forks from `stream` and joins it."""

    def __init__(self, stream: rt.Stream) -> None:
        self._thread = threading.get_ident()
        self._clocks: dict[object, VectorClock] = {}
        self._records: dict[rt.Event, Timestamp] = {}
        self._elsewhere: list[Timestamp] = []
        self._timed = self._clock(stream)
        self._timed.tick = 1  # the sample's start

    @contextmanager
    def following(self) -> Iterator[None]:
        try:
            with Guard(partial(_base.add_observer, self), partial(_base.remove_observer, self)):
                yield
        finally:
            self._records.clear()

    @property
    def found(self) -> bool:
        return any(
            self._timed not in work.behind or self._timed.knows_done(work.clock) < work.tick
            for work in self._elsewhere
        )

    def _clock(self, stream: object) -> VectorClock:
        timeline = _instrument.timeline_behind(stream)
        return self._clocks.setdefault(timeline, VectorClock(timeline, "", False))

    def __call__(self, operation: "Operation[Any]", proceed: Callable[[], Any]) -> Any:
        result = proceed()
        if threading.get_ident() != self._thread:
            return result
        stream = operation.stream
        if operation.kind == "record":
            self._records[result] = self._clock(stream).now()
        elif operation.kind == "order":
            (awaited,) = operation.subjects
            timestamp = (
                self._records.get(awaited) if isinstance(awaited, rt.Event) else self._clock(awaited).now()
            )
            if timestamp is not None:
                self._clock(stream).follow(timestamp)
        elif operation.kind in ("work", "graph"):
            clock = self._clock(stream)
            if clock is not self._timed and not stream.capturing:
                clock.tick += 1
                self._elsewhere.append(clock.now())
        return result
