"""The bytes that each captured operation names, kept for a race checker or a tracer that starts later.

Entries refer to allocations by identity and to no host array, so a journal keeps no memory alive.
"""

cimport cython
from libc.stdint cimport uint64_t

from rtcore._native._memory cimport Buffer, Memory, memory_behind
from rtcore._native._base cimport Timeline

import os


cdef extern from "Python.h":
    void* PyEval_GetFrame()

cdef str PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
cdef dict open_logs = {}  # by capture


@cython.final
cdef class CaptureLog:
    """Each entry is (call, kernel, site, extents).

    `kernel` is (name, signature, grid) for a launch, and `site` is (code, line). An extent is (position among
    the operands, allocation, offset, size); for host memory it has no allocation, and an address.
    """

    cdef readonly list entries
    cdef public object accesses  # what the race checker has made of the entries
    cdef object __weakref__

    def __cinit__(self):
        self.entries = []


def begin_log(capture) -> CaptureLog:
    log = open_logs[capture] = CaptureLog()
    return log


def end_log(capture) -> None:
    open_logs.pop(capture, None)


def add_to_log(Timeline timeline, str call, tuple operands not None, Kernel kernel=None, grid=None) -> None:
    """Adds an operation that has just been accepted, if it went into a capture."""
    if timeline is None or timeline.capture is None:
        return
    capture = timeline.capture
    cdef CaptureLog log = open_logs.get(capture)
    if log is None:
        return
    cdef list extents = []
    cdef Buffer buffer
    for position, operand in enumerate(operands):
        if isinstance(operand, Buffer):
            buffer = <Buffer>operand
            memory = buffer.resource
            if memory is not None:
                extents.append(extent_in(position, <Memory>memory, buffer.offset, buffer.size, capture))
        elif kernel is None and not isinstance(operand, (bytes, list, tuple)):
            extents.append(extent_of_array(position, as_array(operand), capture))
    launched = None if kernel is None else (kernel.name, kernel.signature, grid)
    log.entries.append((call, launched, call_site(), extents))


cdef tuple extent_in(object position, Memory memory, uint64_t offset, uint64_t size, object capture):
    # A temporary of this capture is a part of what the graph holds, and is soon gone itself.
    cdef Memory held = <Memory>memory.held_by_capture(capture)
    if held is not memory:
        offset += memory.pointer - held.pointer
        size = 0 if memory.semantic == "concurrent" else size
    return position, held, offset, size


cdef tuple extent_of_array(object position, object array, object capture):
    """A captured copy takes only contiguous arrays."""
    cdef uint64_t address = array.__array_interface__["data"][0]
    cdef Memory memory = memory_behind(array)
    if memory is None:
        return position, None, address, array.nbytes
    return extent_in(position, memory, address - memory.pointer, array.nbytes, capture)


cdef object call_site():
    """The nearest line outside rtcore."""
    cdef void* innermost = PyEval_GetFrame()
    frame = None if innermost == NULL else <object>innermost
    while frame is not None:
        code = frame.f_code
        if not (<str>code.co_filename).startswith(PACKAGE):
            return code, frame.f_lineno or 0
        frame = frame.f_back
    return None
