"""Copies: their checks, and the host arrays that take part in them."""

cimport cython
from cpython.buffer cimport PyBUF_SIMPLE, PyBuffer_Release, PyObject_GetBuffer
from libc.stdint cimport uint32_t, uint64_t

from rtcore._native._backend cimport RT_HOST_DEVICE, RT_NOT_SUPPORTED, RT_OK
from rtcore._native._base cimport (
    OWNED, Deadline, DeviceCore, KeepAlive, Operation, StreamCore, Timeline, begin_operation, drop_owner,
    empty_operation, end_operation, hooks, keep_arrays, raise_if_faulted, start_deadline, timeline_of, use,
)
from rtcore._native._memory cimport (
    BYTE, Buffer, ElementType, Memory, is_buffer, memory_behind, plan_buffer, to_element,
)
from rtcore._native._interop cimport import_if_foreign

from operator import index as to_int

import numpy as np

from rtcore._errors import CaptureError, ClosedError


cdef inline int copy(StreamCore stream, object target, object source) except -1:
    if type(target) is not hooks.buffer:
        target = import_if_foreign(target, stream, True)
    if type(source) is not hooks.buffer:
        source = import_if_foreign(source, stream, True)
    if wants_record(stream):
        return perform_work(describe_copy(stream, target, source))
    return queue_copy(timeline_of(stream), target, source)


cdef Operation describe_copy(StreamCore stream, object target, object source):
    return Operation(
        "work", "Stream.copy", lambda: queue_copy(stream.timeline(), target, source),
        stream=stream, label="copy", node="memcpy",
        accesses=[
            describe_access(target, True, "its destination"), describe_access(source, False, "its source")],
        details=lambda: {
            "bytes": to_int(target.nbytes if hasattr(target, "nbytes") else memoryview(target).nbytes),
            "from": location_of(source),
            "to": location_of(target),
        },
    )


cdef str location_of(object operand):
    if not isinstance(operand, Buffer):
        return "host"
    return "pinned" if (<Buffer>operand).memory().pinned else (<Buffer>operand).device.label


cdef inline int queue_copy(Timeline timeline, object target, object source) except -1:
    if is_buffer(target) and is_buffer(source):
        if is_native(<Buffer>target, timeline) and is_native(<Buffer>source, timeline):
            return copy_native(timeline, <Buffer>target, <Buffer>source)
    return copy_any(timeline, Operand(target, True), Operand(source, False))


cdef inline bint is_native(Buffer buffer, Timeline timeline) noexcept:
    return buffer.device is timeline.device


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


cdef inline int copy_native(Timeline timeline, Buffer target, Buffer source) except -1:
    """The hot path: two buffers of the stream's own device."""
    cdef int status = RT_OK
    cdef uint64_t to, start, size = target.size
    if target.element is not source.element or size != source.size:
        check_match(target.element, size, source.element, source.size)
    if target.read_only:
        raise ValueError("the destination of a copy is read-only")
    begin_operation(timeline)
    try:
        if target.resource is None or source.resource is None:
            raise ClosedError("The buffer is closed.")
        to = (<Memory>target.resource).pointer + target.offset
        start = (<Memory>source.resource).pointer + source.offset
        check_apart(to, size, start, start + size)
        use(timeline, <void*>target.resource)
        use(timeline, <void*>source.resource)
        if size:
            with nogil:
                status = timeline.device.table.copy(timeline.device.native, timeline.native, to, start, size)
    finally:
        end_operation(timeline, status, "queue a copy")
    return 0


@cython.final
@cython.no_gc
cdef class Operand:
    """One end of a copy: a buffer, or a host array that may view rtcore's memory."""

    cdef Buffer buffer
    cdef object array
    cdef Memory memory
    cdef ElementType element
    cdef uint64_t size
    cdef bint packed

    def __cinit__(self, operand, bint written):
        role = "destination" if written else "source"
        if isinstance(operand, Buffer):
            self.buffer = operand
            self.memory = self.buffer.memory()
            self.element, self.size, self.packed = self.buffer.element, self.buffer.size, True
            if written and self.buffer.read_only:
                raise ValueError("the destination of a copy is read-only")
            return
        array = to_array(operand, role)
        dtype = array.dtype
        self.element = to_element(dtype if dtype.isnative else dtype.newbyteorder("="))
        self.array, self.memory, self.size = array, memory_behind(array), array.nbytes
        flags = array.flags
        self.packed = flags.c_contiguous and dtype.isnative
        if written and not (self.packed and flags.writeable):
            flaw = (
                "read-only" if not flags.writeable
                else "byte-swapped" if flags.c_contiguous
                else "not contiguous in C order"
            )
            raise ValueError(f"the destination of a copy cannot be written in place: it is {flaw}")

    cdef uint64_t address(self) except? 0:
        cdef Py_buffer view
        if self.buffer is not None:
            return self.buffer.memory().pointer + self.buffer.offset
        PyObject_GetBuffer(self.array, &view, PyBUF_SIMPLE)
        cdef uint64_t address = <uint64_t>view.buf
        PyBuffer_Release(&view)
        return address

    cdef Buffer whole(self):
        """A buffer to wait on for the work on this operand's memory."""
        return plan_buffer(0, "uint8").attach(self.memory, 0) if self.buffer is None else self.buffer

    cdef DeviceCore device_holding(self):
        """The device whose own memory this is; None for host memory."""
        return None if self.memory is None or self.memory.on_host else self.memory.device

    cdef bint is_pageable_for(self, DeviceCore device) noexcept:
        return self.memory is None or self.memory.device.backend is not device.backend


cdef int check_operands(Operand target, Operand source) except -1:
    cdef uint64_t low, high
    check_match(target.element, target.size, source.element, source.size)
    if not target.size:
        return 0
    if source.packed:
        low = source.address()
        high = low + source.size
    else:
        low, high = byte_bounds(source.array)
    return check_apart(target.address(), target.size, low, high)


cdef int wait_for_stream(Timeline timeline) except -1:
    cdef Deadline deadline
    start_deadline(&deadline, None)
    cdef uint64_t count = timeline.submitted if timeline.origin == OWNED else timeline.count_for_wait()
    return timeline.wait(count, &deadline)


cdef int copy_any(Timeline timeline, Operand target, Operand source) except -1:
    cdef DeviceCore device = timeline.device, holder
    check_operands(target, source)
    device.check_usable()
    if not target.size:
        return empty_operation(timeline)
    cdef bint capturing = timeline.capturing()
    for holder in (target.device_holding(), source.device_holding()):
        if holder is not None and holder.backend is not device.backend:
            if capturing:
                raise CaptureError(f"A copy of {holder.label} memory cannot be captured on {device.label}.")
            return copy_by_proxy(timeline, holder, target, source)
    if not source.packed:
        if capturing:
            raise ValueError(
                "a captured copy rereads its source at each launch, so the source must be contiguous in C "
                "order and in native byte order"
            )
        wait_for_stream(timeline)  # earlier work may still write the source
        source = Operand(np.ascontiguousarray(source.array, source.element.dtype), False)
    elif not (capturing or device.traits & RT_HOST_DEVICE):
        # The driver may read pageable memory at once, and its own wait for the stream ignores Ctrl-C.
        if target.is_pageable_for(device) or source.is_pageable_for(device):
            wait_for_stream(timeline)
    return copy_packed(timeline, target, source)


cdef int copy_packed(Timeline timeline, Operand target, Operand source) except -1:
    cdef DeviceCore device = timeline.device
    cdef DeviceCore to_device = target.device_holding(), from_device = source.device_holding()
    cdef bint peer = to_device is not None and from_device is not None and to_device is not from_device
    cdef bint remote = to_device not in (None, device) or from_device not in (None, device)
    cdef uint64_t to, start, size = target.size
    cdef int status = RT_OK
    cdef KeepAlive arrays = None
    if target.memory is None or source.memory is None:
        arrays = keep_arrays(
            device, [(<Operand>end).array for end in (target, source) if (<Operand>end).memory is None], size,
            None,
        )
    try:
        begin_operation(timeline)
        try:
            to, start = target.address(), source.address()
            use(timeline, <void*>arrays if target.memory is None else <void*>target.memory)
            use(timeline, <void*>arrays if source.memory is None else <void*>source.memory)
            with nogil:
                if peer:
                    status = device.table.copy_peer(
                        device.native, timeline.native, to_device.native, to, from_device.native, start, size)
                elif remote:
                    status = device.table.copy_remote(device.native, timeline.native, to, start, size)
                if not peer and (not remote or status == RT_NOT_SUPPORTED):
                    status = device.table.copy(device.native, timeline.native, to, start, size)
        finally:
            end_operation(timeline, status, "queue a copy")
    finally:
        if arrays is not None:
            drop_owner(arrays)
    return 0


cdef int copy_by_proxy(Timeline timeline, DeviceCore holder, Operand target, Operand source) except -1:
    """This stream cannot reach that memory, so waits while a stream that can does the copy."""
    cdef DeviceCore other = source.device_holding()
    wait_for_stream(timeline)
    raise_if_faulted(timeline)
    if other is not None and other.backend is not holder.backend:
        staged = np.empty(source.size, np.uint8)
        copy_by_proxy(timeline, other, Operand(staged, True), source)
        source = Operand(staged, False)
    copy_any(holder.internal, target, source)
    return wait_for_stream(holder.internal)


def prepare_blocking_copy(target, source):
    """Checks a copy, and waits for the work on both ends. Returns the device that should do it, or None."""
    cdef Operand end, to = Operand(target, True), start = Operand(source, False)
    check_operands(to, start)
    device = None
    for end in (start, to):
        if end.memory is not None:
            end.whole().synchronize()
            device = end.memory.device
    return to.device_holding() or start.device_holding() or device
