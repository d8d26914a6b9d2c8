"""The ends of a copy, and the checks between them."""

cimport cython
from cpython.buffer cimport PyBUF_STRIDES, PyBuffer_Release, PyObject_GetBuffer
from libc.stdint cimport uint32_t, uint64_t

from rtcore._native._backend cimport (
    RT_HOST_DEVICE, RT_SOURCE_PAGEABLE, RT_SOURCE_REMOTE, RT_TARGET_PAGEABLE, RT_TARGET_REMOTE,
)
from rtcore._native._base cimport DeviceCore
from rtcore._native._memory cimport (
    BYTE, Buffer, ElementType, Memory, contiguous_strides, memory_behind, plan_buffer, span_of, to_element,
)
from rtcore._native._interop cimport pinned_range

from rtcore._native._memory import layouts_overlap


@cython.final
@cython.no_gc
cdef class Operand:
    """One end of a copy: a buffer, or a host array that may view rtcore's memory."""

    cdef Buffer buffer
    cdef object array
    cdef Memory memory
    cdef ElementType element
    cdef uint64_t size
    cdef tuple strides  # None: contiguous in C order
    cdef bint written
    cdef bint direct    # a backend can use it as it is: it does not run backwards, and is not byte-swapped

    def __cinit__(self, operand, bint written):
        self.written = written
        if isinstance(operand, Buffer):
            self.buffer = operand
            self.memory = self.buffer.memory()
            self.element, self.size, self.direct = self.buffer.element, self.buffer.size, True
            self.strides = self.buffer.byte_strides
            if written and self.buffer.read_only:
                raise ValueError("the destination of a copy is read-only")
        else:
            array = to_array(operand, "destination" if written else "source")
            dtype, flags = array.dtype, array.flags
            self.element = to_element(dtype if dtype.isnative else dtype.newbyteorder("="))
            self.array, self.memory, self.size = array, memory_behind(array), array.nbytes
            if not flags.c_contiguous:
                self.strides = tuple([each if n > 1 else 0 for n, each in zip(array.shape, array.strides)])
            self.direct = dtype.isnative and (self.strides is None or min(self.strides) >= 0)
            if written and not (self.direct and flags.writeable):
                flaw = (
                    "read-only" if not flags.writeable
                    else "not contiguous, and has a negative stride" if dtype.isnative
                    else "byte-swapped"
                )
                raise ValueError(f"the destination of a copy cannot be written in place: it is {flaw}")
        if written and self.strides is not None:
            check_distinct_elements(
                self.shape(), self.strides, self.element.size, "the destination of a copy")

    cdef tuple shape(self):
        return (self.array if self.buffer is None else self.buffer).shape

    cdef tuple layout(self):
        return (self.size, (), ()) if self.strides is None else layout_of(self.buffer or self.array)

    cdef uint64_t address(self) except? 0:
        """Of its first element."""
        cdef Py_buffer view
        if self.buffer is not None:
            return self.buffer.memory().pointer + self.buffer.offset
        PyObject_GetBuffer(self.array, &view, PyBUF_STRIDES)
        cdef uint64_t address = <uint64_t>view.buf
        PyBuffer_Release(&view)
        return address

    cdef (uint64_t, uint64_t) bounds(self) except *:
        if self.buffer is None and self.strides is not None:
            return byte_bounds(self.array)
        cdef uint64_t start = self.address()
        return start, start + (self.size if self.buffer is None else span_of(self.buffer))

    cdef Buffer whole(self):
        """A buffer to wait on for the work on this operand's memory."""
        return plan_buffer(0, "uint8").attach(self.memory, 0) if self.buffer is None else self.buffer

    cdef DeviceCore device_holding(self):
        """The device whose own memory this is; None for host memory."""
        return None if self.memory is None or self.memory.on_host else self.memory.device

    cdef bint is_pageable_for(self, DeviceCore device) noexcept:
        return self.memory is None or self.memory.device.backend is not device.backend

    cdef uint32_t reach_from(self, DeviceCore device, bint written) except? 0:
        """The flags of `rt_strided` for this side."""
        if self.is_pageable_for(device):
            return RT_TARGET_PAGEABLE if written else RT_SOURCE_PAGEABLE
        if self.device_holding() not in (None, device):
            return RT_TARGET_REMOTE if written else RT_SOURCE_REMOTE
        return 0

    cdef Buffer pinned_part(self, DeviceCore device):
        """What keeps it pinned, if `dev.pin` pinned it and it was passed without that buffer."""
        cdef uint64_t start, stop
        if device.traits & RT_HOST_DEVICE or not self.size or not self.is_pageable_for(device):
            return None
        start, stop = self.bounds()
        memory = pinned_range(start, stop, self.written)
        return None if memory is None else plan_buffer(0, "uint8").attach(memory, 0)


cdef inline int check_match(
    ElementType target, uint64_t target_size, ElementType source, uint64_t source_size,
) except -1:
    if not (target is source or target is BYTE or source is BYTE or target.equals(source)):
        raise TypeError(
            f"cannot copy {source.dtype} into {target.dtype}: a copy does not convert. Use astype() to "
            "convert, or view() to keep the bytes."
        )
    if target_size != source_size:
        raise ValueError(f"cannot copy {source_size} bytes into {target_size} bytes: the sizes must be equal")
    return 0


cdef inline int check_apart(uint64_t target, uint64_t size, uint64_t low, uint64_t high) except -1:
    if size and target < high and low < target + size:
        raise ValueError("the source and the destination of a copy overlap")
    return 0


cdef int check_shapes(Operand target, Operand source) except -1:
    check_match(target.element, target.size, source.element, source.size)
    if target.strides is None or source.strides is None:
        return 0
    if without_ones(target.shape()) != without_ones(source.shape()):
        raise ValueError(
            f"cannot copy shape {source.shape()} into shape {target.shape()}: where "
            "neither side is contiguous, "
            "the shapes must be equal"
        )
    return 0


cdef list without_ones(tuple shape):
    return [extent for extent in shape if extent != 1]


cdef int check_operands(Operand target, Operand source) except -1:
    cdef uint64_t start, stop, low, high
    check_shapes(target, source)
    if not target.size:
        return 0
    start, stop = target.bounds()
    low, high = source.bounds()
    if start < high and low < stop and (target.strides is not None or source.strides is not None):
        if layouts_overlap(start, target.layout(), low, source.layout()) is False:
            return 0
    return check_apart(start, stop - start, low, high)


cdef int plan_copy(Runs* runs, Operand target, Operand source) except -1:
    """A contiguous side is cut to the other's shape, so that elements pair up in C order."""
    cdef Operand strided = source if target.strides is None else target
    if strided.strides is None:
        return plan_runs(runs, (), target.size, (), ())
    shape = strided.shape()
    packed = contiguous_strides(shape, strided.element.size)
    if target.strides is None or source.strides is None:
        return plan_runs(
            runs, shape, strided.element.size, target.strides or packed, source.strides or packed)
    return plan_runs(
        runs, tuple(without_ones(shape)), strided.element.size, steps_of(target), steps_of(source))


cdef tuple steps_of(Operand operand):
    return tuple([stride for extent, stride in zip(operand.shape(), operand.strides) if extent != 1])
