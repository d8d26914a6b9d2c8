"""The text of a RaceError."""

from __future__ import annotations

import itertools
import linecache
from types import FrameType

import rtcore as rt
from rtcore._native import _instrument
from rtcore._observe.accesses import BY_ADDRESS, SHARED_ON_PURPOSE
from rtcore._observe.naming import CallSite, user_frames
from rtcore._observe.ordering import Queued

_FRAMES_SEARCHED = 3


def _streams_named_in(frame: FrameType) -> dict[object, str]:
    """Expressions for streams, by timeline."""
    variables = {**frame.f_globals, **frame.f_locals}.items()
    names = {
        _instrument.timeline_behind(value.default_stream): f"{name}.default_stream"
        for name, value in variables
        if issubclass(type(value), rt.Device)
    }
    return names | {
        _instrument.timeline_behind(value): name
        for name, value in variables
        if issubclass(type(value), rt.Stream)
    }


def _variables_for(first: object, second: object) -> tuple[str, str]:
    """What the calling code calls two streams, if one scope has names for both."""
    for frame in itertools.islice(user_frames(), _FRAMES_SEARCHED):
        names = _streams_named_in(frame)
        if first in names and second in names:
            return names[first], names[second]
    return "first_stream", "second_stream"


def _traceback(site: tuple[CallSite, ...]) -> list[str]:
    lines = []
    for file, line, function in reversed(site):
        source = linecache.getline(file, line).strip()
        lines += [f'  File "{file}", line {line}, in {function}'] + ([f"    {source}"] if source else [])
    return lines


def _describe(title: str, queued: Queued, variable: str) -> list[str]:
    access, region = queued.access, queued.access.region
    verb = "writes" if access.writes else "reads" if access.site else "uses"
    if region.space is BY_ADDRESS:
        extent = f"{region.stop - region.start} bytes at {region.start:#x}"
    else:
        extent = f"bytes {region.start} to {region.stop}"
    extent = extent if region.exact else f"some of {extent}"
    role = f" ({access.role})" if access.role else ""
    lines = [f"{title}, on {queued.timestamp.clock.name} ({variable}), {access.work} {verb} {extent}{role}:"]
    if queued.launch_site is None:
        return lines + _traceback(access.site)
    captured = ["  in a graph, where it was captured at", *_traceback(access.site)] if access.site else []
    return lines + _traceback(queued.launch_site) + captured


def race_error(first: Queued, second: Queued, in_capture: bool) -> rt.RaceError:
    timelines = first.timestamp.clock.timeline, second.timestamp.clock.timeline
    earlier, later = _variables_for(*timelines)
    lines = [
        f"Two {'branches of a capture' if in_capture else 'streams'} use the same memory, at least one of "
        "them to write, and nothing orders them.",
        *_describe("First", first, earlier),
        *_describe("Second", second, later),
        f"The second was not queued. To order them, call {later}.wait({earlier}) before it.",
    ]
    if any(queued.access.writes and queued.access.role.startswith("argument") for queued in (first, second)):
        lines.append(
            "If a kernel only reads, declare its pointer const. If it uses only a part, pass a view. Memory "
            f"that is shared on purpose, as through atomics, needs semantic={SHARED_ON_PURPOSE!r}."
        )
    if first.launch_site is not None and second.launch_site is not None:
        lines.append("Executables that share temporaries must not run at once.")
    if any(map(_instrument.is_shared, timelines)):
        lines.append("Waits made through other libraries are not seen.")
    return rt.RaceError("\n".join(lines))
