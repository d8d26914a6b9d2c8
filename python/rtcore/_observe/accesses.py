"""An operation's accesses, as regions that the race checker can compare."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

import rtcore as rt
from rtcore._native import _instrument, _memory
from rtcore._native._base import Operation, WeakKeyDictionary
from rtcore._native._rt import CaptureLog, OperandAccess
from rtcore._observe.history import Key
from rtcore._observe.naming import CallSite, as_text, call_site

SITE_DEPTH = 3
SHARED_ON_PURPOSE = "concurrent"
# Host arrays and other libraries' memory have no allocation to go by, so they go by address.
BY_ADDRESS = object()

Liveness = Callable[[], object]
Layout = tuple[int, tuple[int, ...], tuple[int, ...]]  # the size of an item, a shape and strides

# For the buffers that stand for another library's arrays during one call.
_sources: WeakKeyDictionary[rt.Buffer, Liveness] = WeakKeyDictionary()
_warned_of: set[str] = set()


class Region(NamedTuple):
    """A range of bytes in a space: an allocation, or BY_ADDRESS."""

    space: object
    start: int
    stop: int
    exact: bool = True  # False: only some of these bytes
    # In a space that outlives its allocations: gives None once these bytes may have gone to another.
    liveness: Liveness | None = None
    layout: Layout | None = None  # which bytes those are, where it is strided

    def elements(self) -> Layout:
        return self.layout or (self.stop - self.start, (), ())


class Access(NamedTuple):
    region: Region
    writes: bool
    work: str = ""
    role: str = ""
    site: tuple[CallSite, ...] = ()

    @property
    def key(self) -> Key:
        return self.region.start, self.region.stop, self.region.exact, self.writes, self.region.layout or ()

    def conflicts_with(self, other: Access) -> bool:
        """Whether two accesses to one space are certain to share a byte that one of them writes."""
        if not (self.writes or other.writes):
            return False
        one, two = sorted((self.region, other.region), key=lambda each: not (each.exact or each.layout))
        if not (two.exact or two.layout):
            return one.layout is None and one.start <= two.start < two.stop <= one.stop
        if max(one.start, two.start) >= min(one.stop, two.stop):
            return False
        if one.exact and two.exact:
            return True
        return bool(_memory.layouts_overlap(one.start, one.elements(), two.start, two.elements()))


def note_source(buffer: object, source: object) -> None:
    """An imported array's bytes stay its own for as long as it lives, though the buffer goes at once."""
    if isinstance(buffer, rt.Buffer) and (liveness := _weakly(source)) is not None:
        _sources[buffer] = liveness


def _weakly(owner: object) -> Liveness | None:
    try:
        return weakref.ref(owner)
    except TypeError:
        return None


def _nobody() -> None:
    return None


def _while_owned(memory: object) -> Liveness:
    return lambda: None if _instrument.has_no_owner(memory) else memory


def _region_in(memory: object, offset: int, size: int, capture: object) -> Region:
    if _instrument.semantic_of(memory) == SHARED_ON_PURPOSE:
        return _use_of(memory).region
    # A pool's or a scratch arena's allocations are spaces of their own, as those allocators order each reuse.
    if _instrument.is_foreign(memory):
        start = _instrument.extent_of(memory)[0] + offset
        return Region(BY_ADDRESS, start, start + size, True, _while_owned(memory))
    chunk = _instrument.chunk_under(memory)
    if chunk is None:
        return Region(memory, offset, offset + size)
    start = _instrument.extent_of(memory)[0] - _instrument.extent_of(chunk)[0] + offset
    # A graph goes on using its own temporaries after they are let go of.
    liveness = None if _instrument.is_temporary_of(memory, capture) else _while_owned(memory)
    return Region(chunk, start, start + size, True, liveness)


def _liveness_of_array(owner: object) -> Liveness:
    """That of the object at the bottom of a chain of views."""
    liveness = None
    while owner is not None:
        liveness = _weakly(owner) or liveness
        if isinstance(owner, np.ndarray):
            owner = owner.base
        else:
            owner = owner.obj if type(owner) is memoryview else None
    return liveness or _nobody


def _region_of(access: OperandAccess, capture: object, liveness_of_array: Liveness) -> Region:
    if access.memory is None:
        return Region(BY_ADDRESS, access.start, access.stop, access.exact, liveness_of_array, access.layout)
    region = _region_in(access.memory, access.start, access.stop - access.start, capture)
    if region.space is BY_ADDRESS and isinstance(access.operand, rt.Buffer) and access.operand in _sources:
        region = region._replace(liveness=_sources[access.operand])
    return region if access.exact else region._replace(exact=False, layout=access.layout)


def space_of(memory: object) -> object:
    """Where the work that a wait for this memory waits for is noted."""
    return _instrument.chunk_under(memory) or memory


def _use_of(memory: object) -> Access:
    """No bytes, but something for a wait on the memory to wait for."""
    return Access(Region(space_of(memory), 0, 0), False)


def _warn_if_untyped(access: OperandAccess) -> None:
    if access.untyped is None or access.untyped in _warned_of:
        return
    _warned_of.add(access.untyped)
    (place,) = call_site(1) or (CallSite(__file__, 0, ""),)
    warnings.warn_explicit(
        f"Kernel {as_text(access.untyped)!r} has neither types nor PTX, so the race checker takes its "
        "pointers for reads, and misses races with its writes. Give it types with "
        'kernel.typed("const float*, float*, ...").',
        RuntimeWarning,
        place.file,
        place.line,
    )


def _work_name(label: str, node: str) -> str:
    return f"kernel {as_text(label)!r}" if node == "kernel" else f"a {label}"


def of_work(operation: Operation[Any], capture: object) -> list[Access]:
    """The accesses of a launch, a copy, a fill or a callback. `capture` is the one that it goes into."""
    work, site, accesses = _work_name(operation.label, operation.node), call_site(SITE_DEPTH), []
    for access in operation.accesses:
        region = None
        if access.writes is not None:
            _warn_if_untyped(access)
            liveness = _liveness_of_array(access.operand) if access.memory is None else _nobody
            region = _region_of(access, capture, liveness)
            accesses.append(Access(region, access.writes, work, access.role, site))
        if access.memory is not None and (region is None or region.space is BY_ADDRESS):
            accesses.append(_use_of(access.memory))
    return accesses


def of_replay(executable: rt.Executable) -> list[Access]:
    """The accesses of a launch. Of another library's graph, only the allocations that it owns are known."""
    log = executable._capture_log
    if log is None:
        held = _instrument.memory_held_by(executable)
        wholes = [_region_in(memory, 0, _instrument.extent_of(memory)[1], None) for memory in held]
        vague = [Access(whole._replace(exact=False), False, "another library's graph") for whole in wholes]
        return vague + list(map(_use_of, held))
    if log.accesses is None:
        distinct: dict[object, Access] = {}
        for access in (*map(_use_of, _instrument.memory_held_by(executable)), *_captured(log)):
            distinct.setdefault((access.region.space, access.key), access)
        log.accesses = list(distinct.values())
    known: list[Access] = log.accesses
    return known


def _captured(log: CaptureLog) -> Iterator[Access]:
    for label, node, place, accesses in log.entries:
        site = () if place is None else (CallSite(place[0].co_filename, place[1], place[0].co_name),)
        for access in accesses:
            _warn_if_untyped(access)
            region = _region_of(access, None, weakref.ref(log))
            yield Access(region, bool(access.writes), _work_name(label, node), access.role, site)
