"""When work ran on a device: timing events round each operation, read without ever waiting for one."""

from __future__ import annotations

import bisect
import time
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

import rtcore as rt
from rtcore._native import _instrument

# CUDA gives intervals in single precision, so each is taken from a recent event.
_LONGEST_INTERVAL_MS = 100.0


@dataclass(slots=True)
class Span:
    """A slice of a track. Times are in nanoseconds, on the track's clock or else the host's."""

    track: Track
    name: str
    details: dict[str, object]
    start: int | None = None
    end: int | None = None
    cause: Span | None = None  # the host's call that queued it
    awaited: tuple[Span, ...] = ()
    position: int = 0  # in the runtime's count of its stream's operations


@dataclass(slots=True, eq=False)
class Track:
    """A stream or a thread."""

    name: str
    clock: Clock | None = None
    spans: list[Span] = field(default_factory=list)
    unread: deque[tuple[Span, Timestamp, Timestamp]] = field(default_factory=deque)
    overlaps: bool = False  # its spans need not nest, as with awaits

    def span_at(self, count: int) -> Span | None:
        """The last one among a stream's first `count` operations."""
        index = bisect.bisect_right(self.spans, count, key=lambda span: span.position)
        return self.spans[index - 1] if index else None

    def read_stamps(self) -> None:
        """Gives their times to the spans that are over. Those that a fault cut off keep none."""
        while self.unread and self.clock is not None:
            passed = _instrument.has_passed(self.unread[0][2].event)
            if passed is False:
                return
            span, start, end = self.unread.popleft()
            if passed:
                span.start, span.end = self.clock.read(start), self.clock.read(end)


class Timestamp(NamedTuple):
    event: rt.Event
    position: int
    host_time: int  # just before it was queued


class Clock:
    """A device's clock, and how it lies against the host's.

    No stamp is passed before it is queued, and one on an idle stream is passed at once. So the offset is the
    smallest that puts every stamp after its queuing, and finding it takes no wait.
    """

    def __init__(self, device: rt.Device) -> None:
        self.device = device
        self.offset = 0
        self._reference: rt.Event | None = None
        self._reference_time = 0
        self._spare: list[rt.Event] = []

    def record_timestamp(self, timeline: object) -> Timestamp | None:
        try:
            spare = self._spare.pop()
        except IndexError:
            spare = None
        now = time.monotonic_ns()
        stamped = _instrument.record_timestamp(timeline, spare)
        return None if stamped is None else Timestamp(*stamped, now)

    def release_events(self) -> None:
        self._reference, self._spare = None, []

    def read(self, stamp: Timestamp) -> int | None:
        """The device time of a stamp that has been passed, which is then used up."""
        if self._reference is None:
            self._reference, self.offset = stamp.event, stamp.host_time
            return 0
        milliseconds = _instrument.milliseconds_between(self._reference, stamp.event)
        if milliseconds is None:
            return None
        reading = self._reference_time + round(milliseconds * 1e6)
        self.offset = max(self.offset, stamp.host_time - reading)
        if milliseconds > _LONGEST_INTERVAL_MS:
            self._reference, self._reference_time = stamp.event, reading
        else:
            self._spare.append(stamp.event)
        return reading
