"""The bytes that an operation reads and writes."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

import rtcore as rt
from rtcore._native import _instrument, _rt
from rtcore._native._base import WeakKeyDictionary, reraise_interrupt
from rtcore._native._rt import CaptureLog
from rtcore._observe.naming import CallSite, as_text, call_site, work_name

SITE_DEPTH = 3
SHARED_ON_PURPOSE = "concurrent"
# Host arrays and other libraries' memory have no allocation to go by, so they go by address.
BY_ADDRESS = object()

Liveness = Callable[[], object]

# For the buffers that stand for another library's arrays during one call.
_sources: WeakKeyDictionary[rt.Buffer, Liveness] = WeakKeyDictionary()


class Region(NamedTuple):
    """A range of bytes in a space: an allocation, or BY_ADDRESS."""

    space: object
    start: int
    stop: int
    exact: bool = True  # False: only some of these bytes, and nobody knows which
    # In a space that outlives its tenants: gives None once these bytes may have gone to another.
    liveness: Liveness | None = None


class Access(NamedTuple):
    region: Region
    writes: bool
    work: str = ""
    role: str = ""
    site: tuple[CallSite, ...] = ()

    @property
    def key(self) -> tuple[int, int, bool, bool]:
        return self.region.start, self.region.stop, self.region.exact, self.writes

    def conflicts_with(self, other: Access) -> bool:
        """Whether two accesses to one space are certain to share a byte that one of them writes."""
        if not (self.writes or other.writes):
            return False
        one, two = (self.region, other.region) if self.region.exact else (other.region, self.region)
        if not two.exact:
            return one.start <= two.start < two.stop <= one.stop
        return max(one.start, two.start) < min(one.stop, two.stop)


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
    # A pool's or a scratch stack's pieces are spaces of their own, as those allocators order each reuse.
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


def _region_of_array(operand: Any, capture: object) -> Region | None:
    try:
        array = operand if type(operand) is np.ndarray else _rt.as_array(operand)
    except (TypeError, ValueError, BufferError) as error:
        reraise_interrupt(error)
        return None  # the call says what is wrong with it
    if not array.size:
        return None
    start = stop = array.__array_interface__["data"][0]
    for extent, stride in zip(array.shape, array.strides, strict=True):
        start, stop = start + min(0, (extent - 1) * stride), stop + max(0, (extent - 1) * stride)
    stop += array.itemsize
    exact = array.flags.c_contiguous or array.flags.f_contiguous
    memory = _instrument.memory_viewed_by(array)
    if memory is not None:
        region = _region_in(memory, start - _instrument.extent_of(memory)[0], stop - start, capture)
        return region._replace(exact=exact)
    owner, liveness = operand, None
    while owner is not None:
        liveness = _weakly(owner) or liveness
        if isinstance(owner, np.ndarray):
            owner = owner.base
        else:
            owner = owner.obj if type(owner) is memoryview else None
    return Region(BY_ADDRESS, start, stop, exact, liveness or _nobody)


def _region_of(operand: object, capture: object) -> Region | None:
    if isinstance(operand, rt.Buffer):
        memory = _instrument.resource_of(operand)
        if memory is None:
            return None
        region = _region_in(memory, _instrument.offset_of(operand), operand.nbytes, capture)
        if region.space is BY_ADDRESS and operand in _sources:
            return region._replace(liveness=_sources[operand])
        return region
    if operand is None or isinstance(operand, (bytes, list, tuple, np.generic)):
        return None
    return _region_of_array(operand, capture)


def space_of(memory: object) -> object:
    """Where the work that a wait for this memory waits for is noted."""
    return _instrument.chunk_under(memory) or memory


def _use_of(memory: object) -> Access:
    """No bytes, but something for a wait on the memory to wait for."""
    return Access(Region(space_of(memory), 0, 0), False)


def _is_empty(grid: object) -> bool:
    extents = grid if isinstance(grid, (tuple, list)) else (grid,)
    return any(isinstance(extent, (int, np.integer)) and extent == 0 for extent in extents)


# Each operand with its role, and whether it is written. None: it is used, but counts as no access.
_Operands = list[tuple[object, str, bool | None]]
_ROLES = {"Stream.copy": [("its destination", True), ("its source", False)], "Stream.fill": [("", True)]}


def _kernel_operands(kernel: object, grid: object, block: object, *arguments: object) -> _Operands:
    if not isinstance(kernel, rt.Kernel) or kernel.closed or len(arguments) != len(kernel.signature):
        return []
    operands: _Operands = [(kernel, "", None)]
    for position, argument in enumerate(arguments):
        if isinstance(argument, rt.Buffer):
            role, writes = _parameter(kernel.signature, position)
            operands.append((argument, role, None if _is_empty(grid) else writes))
    return operands


def _parameter(signature: tuple[Any, ...], position: int) -> tuple[str, bool]:
    """Its role, and whether it is written. With no type to go by, all that is certain is a read."""
    ctype = signature[position]
    return f"argument {position + 1}, {ctype.name}", ctype.pointee is not None and not ctype.pointee.const


def _operands(call: str, arguments: tuple[Any, ...]) -> _Operands:
    if call == "Stream.launch":
        return _kernel_operands(*arguments)
    if call == "Stream.copy":
        return [(operand, *role) for operand, role in zip(arguments, _ROLES[call], strict=True)]
    if call == "Stream.fill":
        return [(arguments[0], *_ROLES[call][0])] if isinstance(arguments[0], rt.Buffer) else []
    # What a callback does with its arguments, if anything, cannot be known.
    return [(argument, "", None) for argument in arguments[1:] if isinstance(argument, rt.Buffer)]


def of_call(call: str, arguments: tuple[Any, ...], capture: object) -> list[Access]:
    """The accesses of a launch, a copy, a fill or a callback. `capture` is the one that it goes into."""
    name = work_name(call, arguments)
    work = f"kernel {name!r}" if call == "Stream.launch" else f"a {name}"
    site = call_site(SITE_DEPTH)
    accesses = []
    for operand, role, writes in _operands(call, arguments):
        region = None if writes is None else _region_of(operand, capture)
        if region is not None:
            accesses.append(Access(region, bool(writes), work, role, site))
        if region is None or region.space is BY_ADDRESS:
            memory = _instrument.resource_of(operand)
            accesses += [] if memory is None else [_use_of(memory)]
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
    for call, kernel, place, extents in log.entries:
        if kernel is not None and _is_empty(kernel[2]):
            continue
        work = f"a {call.partition('.')[2]}" if kernel is None else f"kernel {as_text(kernel[0])!r}"
        site = () if place is None else (CallSite(place[0].co_filename, place[1], place[0].co_name),)
        for position, memory, start, size in extents:
            role, writes = _ROLES[call][position] if kernel is None else _parameter(kernel[1], position)
            if memory is None:
                region = Region(BY_ADDRESS, start, start + size, True, weakref.ref(log))
            else:
                region = _region_in(memory, start, size, None)
            yield Access(region, writes, work, role, site)
