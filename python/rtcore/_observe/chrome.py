"""Writes tracks in Chrome's trace event format, which Perfetto and chrome://tracing open."""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import TextIO

from rtcore._observe.spans import Span, Track

FORMAT_VERSION = 1
# In nanoseconds: room for an arrow to attach strictly inside a slice.
_SHORTEST_SPAN = 8

_Event = dict[str, object]


def _microseconds(nanoseconds: int) -> float:
    return nanoseconds / 1000


class _Layout:
    """Each track's ids, and each finished span's times on one clock that starts with the trace."""

    def __init__(self, tracks: Sequence[Track], origin: int) -> None:
        self.processes: dict[str, int] = {}
        self.ids: dict[Track, dict[str, int]] = {}
        self.times: dict[int, tuple[int, int]] = {}
        numbers = itertools.count(1)  # Perfetto takes a thread whose id is its process's for the main one
        for track in sorted(tracks, key=lambda track: track.clock is not None):
            process = "Python" if track.clock is None else str(track.clock.device)
            if process not in self.processes:
                self.processes[process] = next(numbers)
            self.ids[track] = {"pid": self.processes[process], "tid": next(numbers)}
            self._place(track, (0 if track.clock is None else track.clock.offset) - origin)

    def _place(self, track: Track, shift: int) -> None:
        free_from = 0
        for span in track.spans:
            if span.start is None or span.end is None:
                continue
            # Threads that share a stream interleave their stamps, but its work never overlaps.
            start = max(span.start + shift, free_from)
            end = max(span.end + shift, start + _SHORTEST_SPAN)
            free_from = 0 if track.clock is None else end + 1
            self.times[id(span)] = start, end


def _names(layout: _Layout) -> Iterator[_Event]:
    for name, pid in layout.processes.items():
        yield {"ph": "M", "name": "process_name", "pid": pid, "tid": pid, "args": {"name": name}}
    for track, ids in layout.ids.items():
        yield {"ph": "M", "name": "thread_name", **ids, "args": {"name": track.name}}


def _slices(layout: _Layout, span: Span, number: int) -> Iterator[_Event]:
    start, end = layout.times[id(span)]
    category = "host" if span.track.clock is None else "device"
    common = {"name": span.name, "cat": category, **layout.ids[span.track], "ts": _microseconds(start)}
    if span.track.overlaps:
        yield {"ph": "b", **common, "id": number, "args": span.details}
        yield {"ph": "e", **common, "id": number, "ts": _microseconds(end)}
    else:
        yield {"ph": "X", **common, "dur": _microseconds(end - start), "args": span.details}


def _arrow(
    layout: _Layout, kind: str, source: Span, target: Span, times: tuple[int, int], number: int
) -> Iterator[_Event]:
    common = {"name": kind, "cat": kind, "id": number}
    yield {"ph": "s", **common, **layout.ids[source.track], "ts": _microseconds(times[0])}
    yield {"ph": "f", "bp": "e", **common, **layout.ids[target.track], "ts": _microseconds(times[1])}


def _arrows_into(layout: _Layout, span: Span, numbers: Iterator[int]) -> Iterator[_Event]:
    start, end = layout.times[id(span)]
    if span.cause is not None and id(span.cause) in layout.times:
        tail = layout.times[id(span.cause)][0] + 1
        if tail <= start:
            yield from _arrow(layout, "queue", span.cause, span, (tail, start + 1), next(numbers))
    sources = [source for source in span.awaited if id(source) in layout.times]
    if not sources or span.track.overlaps:
        return
    # Perfetto points an arrow at whichever slice starts later, and a wait often starts before the work
    # that it waits for. So the arrows go to a sliver at its end.
    ids = layout.ids[span.track]
    yield {"ph": "X", "name": "released", "cat": "wait", **ids, "ts": _microseconds(end - 3), "dur": 0.002}
    for source in sources:
        source_start, source_end = layout.times[id(source)]
        tail = min(source_end, end) - 4
        if source_start < tail:
            yield from _arrow(layout, "wait", source, span, (tail, end - 2), next(numbers))


def _events(tracks: Sequence[Track], origin: int) -> Iterator[_Event]:
    layout = _Layout(tracks, origin)
    numbers = itertools.count(1)
    yield from _names(layout)
    for track in layout.ids:
        for span in track.spans:
            if id(span) not in layout.times:
                continue
            yield from _slices(layout, span, next(numbers))
            yield from _arrows_into(layout, span, numbers)


def write(file: TextIO, tracks: Sequence[Track], origin: int, facts: Mapping[str, object]) -> None:
    """Writes one event a line. `origin` is the host's time at the start of the trace."""
    # Perfetto refuses a file with an escaped surrogate pair, so names stay in UTF-8.
    encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode
    file.write('{"traceEvents":[')
    for index, event in enumerate(_events(tracks, origin)):
        file.write((",\n" if index else "\n") + encode(event))
    about = encode({"rtcore_trace_version": FORMAT_VERSION, **facts})
    file.write(f'\n],"displayTimeUnit":"ns","otherData":{about}}}\n')
