"""What the program has ordered before what, as vector clocks, and the accesses that may still be running.

Only the program's own waits count, never how far a stream happens to have got, so a race is found on
every run. Whatever is forgotten to stay within a bound can hide a race, but never invents one.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from rtcore._native import _instrument
from rtcore._observe.accesses import BY_ADDRESS, Access, Liveness
from rtcore._observe.history import History
from rtcore._observe.naming import CallSite, stream_name

MAX_RANGES = 1024  # for each allocation and stream
MAX_CLOSED_STREAMS = 256
_SWEEP_INTERVAL = 256


class VectorClock:
    """A stream. Its operations are numbered from 1."""

    __slots__ = ("behind", "finished", "is_blocking", "name", "tick", "timeline")

    def __init__(self, timeline: object, name: str, is_blocking: bool) -> None:
        self.timeline, self.name, self.is_blocking = timeline, name, is_blocking
        self.tick = 0
        self.finished = 0  # how far the host has waited for it
        self.behind: dict[VectorClock, int] = {}  # how far it has waited for others; replaced, never changed

    def now(self) -> Timestamp:
        return Timestamp(self, self.tick, self.behind)

    def knows_done(self, other: VectorClock) -> int:
        """How many of another stream's operations come before whatever is queued on this one next."""
        return max(other.finished, self.behind.get(other, 0))

    def follow(self, timestamp: Timestamp) -> None:
        behind = dict(self.behind)
        for clock, tick in (*timestamp.behind.items(), (timestamp.clock, timestamp.tick)):
            behind[clock] = max(tick, behind.get(clock, 0))
        self.behind = {
            clock: tick for clock, tick in behind.items() if clock is not self and tick > clock.finished
        }


class Timestamp(NamedTuple):
    """A point in a stream, with all that comes before it."""

    clock: VectorClock
    tick: int
    behind: dict[VectorClock, int]

    def finish(self) -> None:
        for clock, tick in (*self.behind.items(), (self.clock, self.tick)):
            clock.finished = max(clock.finished, tick)


class Queued(NamedTuple):
    """An access at its place in a stream."""

    access: Access
    timestamp: Timestamp
    submission: int  # the runtime's own count, up to which it keeps the memory alive
    launch_site: tuple[CallSite, ...] | None  # if it is part of a graph

    def is_current(self) -> bool:
        """Whether its bytes still belong to what it accessed, and its work has not been dropped."""
        timeline = self.timestamp.clock.timeline
        liveness: Liveness | None = self.access.region.liveness
        return not _instrument.has_faulted(timeline) and (
            liveness is None or liveness() is not None or _instrument.completed(timeline) < self.submission
        )


def _tick(queued: Queued) -> int:
    return queued.timestamp.tick


class Ordering:
    """The streams of the process, or the branches of one capture."""

    def __init__(self) -> None:
        self.clocks: dict[object, VectorClock] = {}
        self._spaces: dict[object, dict[VectorClock, History[Queued]]] = {}
        self._streams_seen = 0
        self._until_sweep = _SWEEP_INTERVAL

    def clock(self, timeline: object, is_blocking: bool) -> VectorClock:
        clock = self.clocks.get(timeline)
        if clock is None:
            self._count_towards_sweep()
            self._streams_seen += not _instrument.is_default(timeline)
            clock = self.clocks[timeline] = VectorClock(
                timeline, stream_name(timeline, self._streams_seen), is_blocking
            )
        return clock

    def find_conflict(self, clock: VectorClock, access: Access) -> Queued | None:
        for other, history in tuple(self._spaces.get(access.region.space, {}).items()):
            if other is clock:
                continue
            done = clock.knows_done(other)
            if done >= other.tick or (newest := history.newest()) is None or newest.timestamp.tick <= done:
                continue
            nearby = history.overlapping(access.region.start, access.region.stop, reads=access.writes)
            unordered = [earlier for earlier in nearby if earlier.timestamp.tick > done]
            for earlier in sorted(unordered, key=_tick, reverse=True) if unordered else ():
                if access.conflicts_with(earlier.access) and earlier.is_current():
                    return earlier
        return None

    def add(self, operation: Iterable[Queued]) -> list[Queued]:
        """Returns the accesses whose place it took, for `withdraw`."""
        replaced = []
        for queued in operation:
            history = self._history(queued)
            if (earlier := history.put(queued.access.key, queued)) is not None:
                replaced.append(earlier)
            elif len(history) > MAX_RANGES:
                history.remove_oldest()
            self._count_towards_sweep()
        return replaced

    def withdraw(self, operation: list[Queued], replaced: list[Queued]) -> None:
        """Undoes `add`, for a call that failed."""
        for queued in operation:
            if self._history(queued).get(queued.access.key) is queued:
                self._history(queued).remove(queued.access.key)
        for queued in replaced:
            history = self._history(queued)
            if queued.timestamp is not operation[0].timestamp and history.get(queued.access.key) is None:
                for each in sorted([*history.entries(), queued], key=_tick):
                    history.put(each.access.key, each)

    def last_uses(self, space: object) -> list[Timestamp]:
        histories = tuple(self._spaces.get(space, {}).values())
        return [newest.timestamp for history in histories if (newest := history.newest()) is not None]

    def _history(self, queued: Queued) -> History[Queued]:
        histories = self._spaces.setdefault(queued.access.region.space, {})
        history = histories.get(queued.timestamp.clock)
        return histories.setdefault(queued.timestamp.clock, History()) if history is None else history

    def _count_towards_sweep(self) -> None:
        self._until_sweep -= 1
        if self._until_sweep == 0:
            try:
                self._sweep()
            finally:
                self._until_sweep = _SWEEP_INTERVAL + len(self._spaces)

    def _sweep(self) -> None:
        closed = [clock for clock in list(self.clocks.values()) if _instrument.has_no_owner(clock.timeline)]
        for clock in closed[:-MAX_CLOSED_STREAMS]:
            clock.finished = clock.tick
        for clock in closed:
            if clock.finished >= clock.tick:
                clock.behind = {}
                self.clocks.pop(clock.timeline, None)
        for space, histories in dict(self._spaces).items():
            for clock, history in dict(histories).items():
                if (newest := history.newest()) is None or newest.timestamp.tick <= clock.finished:
                    histories.pop(clock, None)
            if not histories or (space is not BY_ADDRESS and _instrument.has_no_owner(space)):
                self._spaces.pop(space, None)
