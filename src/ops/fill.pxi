"""Fills, and turning a value into the pattern that they repeat."""

from cpython.float cimport PyFloat_AS_DOUBLE
from libc.float cimport FLT_MAX
from libc.stdint cimport uint32_t
from libc.string cimport memcmp

from rtcore._native._backend cimport RT_HOST_DEVICE, RT_OK
from rtcore._native._base cimport (
    DeviceCore, Operation, StreamCore, Timeline, begin_operation, end_operation, read_small_int, use,
)
from rtcore._native._memory cimport Buffer, ElementType, Memory
from rtcore._native._interop cimport WRITES, Importer, new_importer

import numbers

import numpy as np
from numpy import ndarray

from rtcore._errors import ClosedError

cdef enum:
    MAX_PATTERN_BYTES = 256


cdef int fill(StreamCore stream, object target, object value) except -1:
    cdef Importer importer = new_importer(stream)
    cdef bint queued = False
    target = importer.take(target, WRITES)
    try:
        importer.wait_for_producers()
        fill_imported(stream, target, value)
        queued = True
    finally:
        importer.finish(queued)
    return 0


cdef int fill_imported(StreamCore stream, object target, object value) except -1:
    if wants_record(stream):
        return perform_work(describe_fill(stream, target, value))
    return queue_fill(stream.timeline(), target, value)


cdef Operation describe_fill(StreamCore stream, object target, object value):
    cdef bint valid = isinstance(target, Buffer)
    return Operation(
        "work", "Stream.fill", lambda: queue_fill(stream.timeline(), target, value),
        stream=stream, label="fill", node="memset",
        accesses=[describe_access(target, True, "")] if valid else [],
        details=lambda: {"bytes": target.nbytes} if valid else {},
    )


cdef bytes usual_pattern(object value, ElementType element):
    """`to_pattern` without NumPy, for a Python number that surely fits. Any other gives None."""
    cdef long long integer = 0
    cdef double wide
    cdef float narrow
    cdef bint is_integer = read_small_int(value, &integer)
    if not (is_integer or type(value) is float) or element.size > 8:
        return None
    kind = element.dtype.kind
    if kind == "f":
        wide = integer if is_integer else PyFloat_AS_DOUBLE(value)
        if element.size == 8:
            return (<char*>&wide)[:8]
        if element.size == 4 and -FLT_MAX <= wide <= FLT_MAX:
            narrow = <float>wide
            return (<char*>&narrow)[:4]
    if is_integer and integer == 0 and kind in ("b", "i", "u", "f"):
        return (<char*>&integer)[:element.size]
    if is_integer and kind in ("i", "u") and integer > 0 and not integer >> (8 * element.size - 1):
        return (<char*>&integer)[:element.size]
    return None


cdef bytes to_pattern(object value, object dtype):
    if isinstance(value, (np.generic, ndarray)) and value.shape == ():
        if value.dtype == dtype:
            return value.tobytes()
        value = value.item()
    cdef bint numeric = dtype.kind in "biufc" or (dtype.kind == "V" and dtype.type is not np.void)
    if numeric and not isinstance(value, numbers.Complex if dtype.kind == "c" else numbers.Real):
        raise TypeError(f"cannot fill a {dtype} buffer with {type(value).__name__}")
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        if not limits.min <= int(value) <= limits.max:
            raise OverflowError(f"{value!r} is out of range for {dtype}")
    element = np.zeros((), dtype)
    with np.errstate(over="ignore"):
        element[()] = value
    if numeric and not np.isfinite(element) and np.isfinite(complex(value)):
        raise OverflowError(f"{value!r} is out of range for {dtype}")
    return element.tobytes()


def to_fill_pattern(value, dtype) -> bytes:
    return to_pattern(value, dtype)


cdef int queue_fill(Timeline timeline, object target, object value) except -1:
    if not isinstance(target, Buffer):
        raise TypeError(f"only a buffer can be filled, not {type(target).__name__}")
    cdef Buffer buffer = <Buffer>target
    cdef Memory memory = buffer.memory()
    cdef DeviceCore device = timeline.device
    if memory.device is not device and not (memory.on_host and device.traits & RT_HOST_DEVICE):
        raise TypeError(f"a stream of {device.label} cannot fill memory of {memory.device.label}")
    if buffer.read_only:
        raise ValueError("the buffer is read-only")
    cdef bytes pattern = usual_pattern(value, buffer.element) or to_pattern(value, buffer.element.dtype)
    cdef const char* start = pattern
    cdef uint32_t width = len(pattern)
    cdef bint uniform = memcmp(start, start + 1, width - 1) == 0
    cdef Runs runs
    cdef int status = RT_OK
    if width > MAX_PATTERN_BYTES and not uniform:
        raise ValueError(f"a fill repeats at most {<int>MAX_PATTERN_BYTES} bytes, and this dtype has {width}")
    if buffer.byte_strides is None:
        plan_runs(&runs, (), buffer.size, (), ())
    else:
        check_distinct_elements(buffer.shape, buffer.byte_strides, width, "a buffer to fill")
        plan_runs(&runs, buffer.shape, width, buffer.byte_strides, buffer.byte_strides)
    begin_operation(timeline)
    try:
        if buffer.resource is None:
            raise ClosedError("The buffer is closed.")
        # A graph's shape must not depend on the value, or it could not be updated with another.
        if uniform and (timeline.capture is None or width > MAX_PATTERN_BYTES):
            width = 1
        runs.layout.target = memory.pointer + buffer.offset
        use(timeline, <void*>memory)
        if buffer.size:
            with nogil:
                status = fill_runs(device.table, device.native, timeline.native, &runs, start, width)
    finally:
        end_operation(timeline, status, "queue a fill")
    return 0
