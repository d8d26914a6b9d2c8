"""Copies between buffers and host arrays."""

from libc.stdint cimport uint64_t

from rtcore._native._backend cimport RT_HOST_DEVICE, RT_OK
from rtcore._native._base cimport (
    OWNED, Deadline, DeviceCore, KeepAlive, Operation, StreamCore, Timeline, begin_operation, drop_owner,
    empty_operation, end_operation, hooks, keep_arrays, raise_if_faulted, start_deadline, timeline_of, use,
)
from rtcore._native._memory cimport Buffer, Memory, is_buffer
from rtcore._native._interop cimport FOR_COPY, WRITES, Importer, new_importer

from operator import index as to_int

import numpy as np

from rtcore._errors import CaptureError, ClosedError


cdef inline int copy(StreamCore stream, object target, object source) except -1:
    if type(target) is not hooks.buffer or type(source) is not hooks.buffer:
        return copy_arrays(stream, target, source)
    return copy_imported(stream, target, source)


cdef inline int copy_imported(StreamCore stream, object target, object source) except -1:
    if wants_record(stream):
        return perform_work(describe_copy(stream, target, source))
    return queue_copy(timeline_of(stream), target, source)


cdef int copy_arrays(StreamCore stream, object target, object source) except -1:
    cdef Importer importer = new_importer(stream)
    cdef bint queued = False
    target, source = importer.take(target, FOR_COPY | WRITES), importer.take(source, FOR_COPY)
    try:
        importer.wait_for_producers()
        copy_imported(stream, target, source)
        queued = True
    finally:
        importer.finish(queued)
    return 0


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
    return buffer.device is timeline.device and buffer.byte_strides is None


cdef inline int copy_native(Timeline timeline, Buffer target, Buffer source) except -1:
    """The hot path: two contiguous buffers of the stream's own device."""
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


cdef int wait_for_stream(Timeline timeline) except -1:
    cdef Deadline deadline
    start_deadline(&deadline, None)
    cdef uint64_t count = timeline.submitted if timeline.origin == OWNED else timeline.count_for_wait()
    return timeline.wait(count, &deadline)


cdef bint is_repacked(Operand source, DeviceCore device) noexcept:
    """NumPy's arrays always are. For a GPU so is other pageable memory, as it would be fetched in pieces."""
    if source.direct and source.strides is None:
        return False
    return source.buffer is None or (not device.traits & RT_HOST_DEVICE and source.is_pageable_for(device))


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
    if not source.direct and capturing:
        raise ValueError(
            "a captured copy rereads its source at each launch, so the source must be in native byte order, "
            "and either contiguous or with positive strides"
        )
    if not capturing and is_repacked(source, device):
        wait_for_stream(timeline)  # earlier work may still write the source
        array = source.array if source.buffer is None else source.buffer.array
        source = Operand(np.ascontiguousarray(array, source.element.dtype), False)
    elif not (capturing or device.traits & RT_HOST_DEVICE):
        # The driver may read pageable memory at once, and its own wait for the stream ignores Ctrl-C.
        if target.is_pageable_for(device) or source.is_pageable_for(device):
            wait_for_stream(timeline)
    return copy_direct(timeline, target, source)


cdef int copy_direct(Timeline timeline, Operand target, Operand source) except -1:
    cdef DeviceCore device = timeline.device
    cdef Runs runs
    cdef int status = RT_OK
    cdef Route route = route_for(device, target, source)
    plan_copy(&runs, target, source)
    runs.layout.flags = target.reach_from(device, True) | source.reach_from(device, False)
    cdef KeepAlive arrays = keep_host_arrays(device, (target, source))
    try:
        pinned = pinned_parts(device, (target, source))
        begin_operation(timeline)
        try:
            runs.layout.target, runs.layout.source = target.address(), source.address()
            use_operands(timeline, (target, source), arrays, pinned)
            with nogil:
                status = copy_runs(&route, timeline.native, &runs)
        finally:
            end_operation(timeline, status, "queue a copy")
    finally:
        if arrays is not None:
            drop_owner(arrays)
    return 0


cdef Route route_for(DeviceCore device, Operand target, Operand source) except *:
    cdef DeviceCore to = target.device_holding(), start = source.device_holding()
    cdef Route route = Route(device.table, device.native, NULL, NULL, False)
    if to is not None and start is not None and to is not start:
        route.target_device, route.source_device = to.native, start.native
    route.remote = to not in (None, device) or start not in (None, device)
    return route


cdef KeepAlive keep_host_arrays(DeviceCore device, object operands):
    """For those that are not rtcore's memory, or None. The caller is its one owner, and must drop it."""
    arrays = [(<Operand>each).array for each in operands if (<Operand>each).memory is None]
    return keep_arrays(device, arrays, max([array.nbytes for array in arrays]), None) if arrays else None


cdef list pinned_parts(DeviceCore device, object operands):
    return [part for part in [(<Operand>each).pinned_part(device) for each in operands] if part is not None]


cdef int use_operands(Timeline timeline, object operands, KeepAlive arrays, list pinned) except -1:
    cdef Operand operand
    for operand in operands:
        use(timeline, <void*>arrays if operand.memory is None else <void*>operand.memory)
    for part in pinned:
        use(timeline, <void*>(<Buffer>part).resource)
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
