"""Operations that rtcore queues for its own ends. `_base.pxd` has the usual way to queue one."""

from rtcore._native._backend cimport RT_OK


cdef inline void count_operation(Timeline timeline) noexcept:
    timeline.submitted += 1
    timeline.current = timeline.submitted


cdef inline int lock_and_count(Timeline timeline) except -1:
    add_owner(timeline)  # another thread may close it, and until it has a count nothing else keeps it
    try:
        timeline.lock_if_open()
        if timeline.capture is None:
            count_operation(timeline)
    finally:
        drop_owner(timeline)
    return 0


cdef int empty_operation(Timeline timeline) except -1:
    """Makes an operation's checks, and holds back a producer that is far ahead."""
    begin_operation(timeline)
    return end_operation(timeline, RT_OK, "")


cdef int order_after(Timeline timeline, Fence fence) except -1:
    """Inside an operation, makes the stream wait for a fence, unless that is None. Returns the status."""
    cdef int status = RT_OK
    if fence is not None:
        with nogil:
            status = timeline.device.table.stream_wait(timeline.device.native, timeline.native, fence.event)
    return status


cdef int begin_query(Timeline timeline) except -1:
    """`begin_operation` for what only measures: it is never held back, and holds nobody else back."""
    lock_and_count(timeline)
    if timeline.capture is None:
        timeline.query_count += 1
    return 0


cdef inline int queue_free(Timeline timeline, uint64_t pointer) except -1:
    cdef int status
    count_operation(timeline)
    try:
        with nogil:
            status = timeline.device.table.free_ordered(timeline.device.native, timeline.native, pointer)
        timeline.last_free = timeline.current
    finally:
        leave_operation(timeline)
    return status


cdef bint free_in_order(Timeline timeline, uint64_t pointer) except -1:
    """Frees behind the stream's work, for a destructor. False if that would wait, or may meet a capture."""
    if (
        timeline.lock.holder or timeline.origin != OWNED or timeline.phase >= DETACHED
        or timeline.capture is not None or process.foreign_captures or (process.unusual and in_callback())
    ):
        cold_path()
        return False
    acquire(timeline.lock)
    return queue_free(timeline, pointer) == RT_OK


cdef int free_when_unused(DeviceCore device, uint64_t pointer) except -1:
    """Frees stream-ordered memory that no work uses, and returns the status."""
    acquire(device.internal.lock)
    return queue_free(device.internal, pointer)
