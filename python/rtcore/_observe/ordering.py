"""What the program has ordered before what, as vector clocks, and the accesses that may still be running.

Only the program's own waits count, never how far a stream happens to have got, so a race is found on
every run. Whatever is forgotten to stay within a bound can hide a race, but never invents one.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from rtcore._native import _instrument
from rtcore._observe.accesses import BY_ADDRESS, Access, Witness
from rtcore._observe.history import History
from rtcore._observe.naming import Place, stream_name

MAX_RANGES = 1024  # for each allocation and stream
MAX_CLOSED_STREAMS = 256
_SWEEP_INTERVAL = 256


class Lane:
    """A stream. Its operations are numbered from 1."""

    __slots__ = ("behind", "finished", "is_blocking", "name", "tick", "timeline")

    def __init__(self, timeline: object, name: str, is_blocking: bool) -> None:
        self.timeline, self.name, self.is_blocking = timeline, name, is_blocking
        self.tick = 0
        self.finished = 0  # how far the host has waited for it
        self.behind: dict[Lane, int] = {}  # how far it has waited for others; replaced, never changed

    def now(self) -> Moment:
        return Moment(self, self.tick, self.behind)

    def knows_done(self, other: Lane) -> int:
        """How many of another lane's operations come before whatever is queued on this one next."""
        return max(other.finished, self.behind.get(other, 0))

    def follow(self, moment: Moment) -> None:
        behind = dict(self.behind)
        for lane, tick in (*moment.behind.items(), (moment.lane, moment.tick)):
            behind[lane] = max(tick, behind.get(lane, 0))
        self.behind = {
            lane: tick for lane, tick in behind.items() if lane is not self and tick > lane.finished
        }


class Moment(NamedTuple):
    """A point in a stream, with all that comes before it."""

    lane: Lane
    tick: int
    behind: dict[Lane, int]

    def finish(self) -> None:
        for lane, tick in (*self.behind.items(), (self.lane, self.tick)):
            lane.finished = max(lane.finished, tick)


class Queued(NamedTuple):
    """An access at its place in a stream."""

    access: Access
    moment: Moment
    submission: int  # the runtime's own count, up to which it keeps the memory alive
    launch_site: tuple[Place, ...] | None  # if it is part of a graph

    def is_current(self) -> bool:
        """Whether its bytes still belong to what it accessed, and its work has not been dropped."""
        timeline = self.moment.lane.timeline
        witness: Witness | None = self.access.region.witness
        return not _instrument.has_faulted(timeline) and (
            witness is None or witness() is not None or _instrument.completed(timeline) < self.submission
        )


def _tick(queued: Queued) -> int:
    return queued.moment.tick


class Ordering:
    """The streams of the process, or the branches of one capture."""

    def __init__(self) -> None:
        self.lanes: dict[object, Lane] = {}
        self._spaces: dict[object, dict[Lane, History[Queued]]] = {}
        self._streams_seen = 0
        self._until_sweep = _SWEEP_INTERVAL

    def lane(self, timeline: object, is_blocking: bool) -> Lane:
        lane = self.lanes.get(timeline)
        if lane is None:
            self._tidy()
            self._streams_seen += not _instrument.is_default(timeline)
            lane = self.lanes[timeline] = Lane(
                timeline, stream_name(timeline, self._streams_seen), is_blocking
            )
        return lane

    def find_conflict(self, lane: Lane, access: Access) -> Queued | None:
        for other, history in tuple(self._spaces.get(access.region.space, {}).items()):
            if other is lane:
                continue
            done = lane.knows_done(other)
            if done >= other.tick or (newest := history.newest()) is None or newest.moment.tick <= done:
                continue
            nearby = history.overlapping(access.region.start, access.region.stop, reads=access.writes)
            unordered = [earlier for earlier in nearby if earlier.moment.tick > done]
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
            self._tidy()
        return replaced

    def withdraw(self, operation: list[Queued], replaced: list[Queued]) -> None:
        """Undoes `add`, for a call that failed."""
        for queued in operation:
            if self._history(queued).get(queued.access.key) is queued:
                self._history(queued).remove(queued.access.key)
        for queued in replaced:
            history = self._history(queued)
            if queued.moment is not operation[0].moment and history.get(queued.access.key) is None:
                for each in sorted([*history.entries(), queued], key=_tick):
                    history.put(each.access.key, each)

    def last_uses(self, space: object) -> list[Moment]:
        histories = tuple(self._spaces.get(space, {}).values())
        return [newest.moment for history in histories if (newest := history.newest()) is not None]

    def _history(self, queued: Queued) -> History[Queued]:
        histories = self._spaces.setdefault(queued.access.region.space, {})
        history = histories.get(queued.moment.lane)
        return histories.setdefault(queued.moment.lane, History()) if history is None else history

    def _tidy(self) -> None:
        self._until_sweep -= 1
        if self._until_sweep == 0:
            try:
                self._sweep()
            finally:
                self._until_sweep = _SWEEP_INTERVAL + len(self._spaces)

    def _sweep(self) -> None:
        closed = [lane for lane in tuple(self.lanes.values()) if _instrument.is_let_go(lane.timeline)]
        for lane in closed[:-MAX_CLOSED_STREAMS]:
            lane.finished = lane.tick
        for lane in closed:
            if lane.finished >= lane.tick:
                lane.behind = {}
                self.lanes.pop(lane.timeline, None)
        for space, histories in tuple(self._spaces.items()):
            for lane, history in tuple(histories.items()):
                if (newest := history.newest()) is None or newest.moment.tick <= lane.finished:
                    histories.pop(lane, None)
            if not histories or (space is not BY_ADDRESS and _instrument.is_let_go(space)):
                self._spaces.pop(space, None)
