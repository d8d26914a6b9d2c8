"""The bytes that an operation reads and writes, as its record gives them."""

cimport cython
from cpython.buffer cimport PyObject_CheckBuffer

from rtcore._native._base cimport Capture, Owner, Resource
from rtcore._native._memory cimport Buffer, Memory, memory_behind, span_of

import numpy as np
from numpy import ndarray


cdef object to_array(object operand, str role):
    if type(operand) is ndarray:
        return operand
    if isinstance(operand, (ndarray, np.generic)):
        array = np.asarray(operand)
        if not isinstance(operand, ndarray):
            array.flags.writeable = False
        return array
    if not PyObject_CheckBuffer(operand):
        raise TypeError(
            f"the {role} of a copy must be a buffer, a NumPy array or bytes, not {type(operand).__name__}"
        )
    view = memoryview(operand)
    if view.format.lstrip("@=<>!") == "c" and view.c_contiguous:
        return np.frombuffer(view, np.uint8)
    return np.asarray(view)


def as_array(operand):
    """What `upload` takes, as an array: bytes are uint8, and sequences convert as NumPy has it."""
    return to_array(operand, "source") if PyObject_CheckBuffer(operand) else np.asarray(operand)


cdef tuple byte_bounds(object array):
    low = high = array.__array_interface__["data"][0]
    for extent, stride in zip(array.shape, array.strides):
        low += min(0, (extent - 1) * stride)
        high += max(0, (extent - 1) * stride)
    return low, high + array.itemsize


cdef tuple layout_of(object array):
    """From its lowest address, for a buffer or a NumPy array."""
    return array.dtype.itemsize, array.shape, tuple([abs(stride) for stride in array.strides])


@cython.final
cdef class OperandAccess:
    """Bytes `start` to `stop` of an allocation, or of the address space where `memory` is None."""

    cdef readonly Resource memory
    cdef readonly uint64_t start, stop
    cdef readonly bint exact     # False: only some of these bytes
    cdef readonly object writes  # None: the memory is kept alive, and what happens to it is unknown
    cdef readonly str role       # as an error names it: "its source"
    cdef readonly object operand
    cdef readonly tuple layout   # of a strided one: the size of an item, its shape and its strides
    cdef readonly str untyped    # the kernel's name, if it may write here and nothing says so
    cdef int argument            # of a kernel, counted from 1


cdef OperandAccess describe_access(object operand, object writes, str role):
    """None for an operand that has no bytes of its own, or that the operation will refuse."""
    cdef OperandAccess access = OperandAccess.__new__(OperandAccess)
    cdef uint64_t origin = 0
    access.operand, access.writes, access.role, access.exact = operand, writes, role, True
    if isinstance(operand, Owner):
        access.memory = (<Owner>operand).resource
        if access.memory is None:
            return None
        if isinstance(operand, Buffer):
            access.start = (<Buffer>operand).offset
            access.stop = access.start + span_of(<Buffer>operand)
            if (<Buffer>operand).byte_strides is not None:
                access.exact, access.layout = False, layout_of(operand)
    else:
        if isinstance(operand, (bytes, np.generic)) or not PyObject_CheckBuffer(operand):
            return None
        try:
            array = to_array(operand, "")
        except (TypeError, ValueError, BufferError):
            return None
        if not array.size:
            return None
        access.memory = memory_behind(array)
        if access.memory is not None:
            origin = (<Memory>access.memory).pointer
        low, high = byte_bounds(array)
        access.start, access.stop = low - origin, high - origin
        access.exact = array.flags.c_contiguous or array.flags.f_contiguous
        if not access.exact:
            access.layout = layout_of(array)
    if access.memory is not None:
        access.memory.remembered = True
    return access


cdef OperandAccess as_captured(OperandAccess access, Capture capture):
    """A copy that keeps no operand alive."""
    cdef OperandAccess kept = OperandAccess.__new__(OperandAccess)
    cdef Memory memory = <Memory>access.memory, held
    kept.memory, kept.start, kept.stop = memory, access.start, access.stop
    kept.exact, kept.writes, kept.role = access.exact, access.writes, access.role
    kept.layout, kept.untyped, kept.argument = access.layout, access.untyped, access.argument
    # A temporary of this capture is a part of what the graph holds, and is soon gone itself.
    held = memory if memory is None or capture is None else <Memory>memory.held_by_capture(capture)
    if held is not memory:
        kept.memory, held.remembered = held, True
        kept.start += memory.pointer - held.pointer
        kept.stop = kept.start + (0 if memory.semantic == "concurrent" else access.stop - access.start)
    return kept
