"""Waits that release the GIL, answer Ctrl-C and time out."""

from cpython.exc cimport PyErr_CheckSignals

from rtcore._native._backend cimport RT_NOT_READY, RT_QUERIES_CAN_SLEEP, RT_SCHEDULE_BLOCKING, rt_query

cdef extern from "schedule.h" namespace "rtcore" nogil:
    uint64_t idle(int schedule, bint backend_wakes, uint64_t now, uint64_t waited)

cdef enum:
    # How long a backend may sleep while another thread might want the stream.
    STOPPABLE_SLEEP_NS = 1_000_000

cdef double LONGEST_TIMEOUT = 1e9


cdef int start_deadline(Deadline* deadline, object timeout) except -1:
    deadline.started = deadline.expires = 0
    deadline.sleep_at_once = False
    if timeout is None:
        return 0
    try:
        deadline.timeout = min(timeout, LONGEST_TIMEOUT)
    except TypeError:
        raise TypeError(
            f"timeout must be a number of seconds or None, not {type(timeout).__name__}"
        ) from None
    if not deadline.timeout >= 0:
        raise ValueError(f"timeout must be zero or more seconds, not {timeout!r}")
    deadline.started = now_ns()
    deadline.expires = deadline.started + <uint64_t>(deadline.timeout * 1e9)
    return 0


cdef bint expired(Deadline* deadline) noexcept:
    return deadline.expires and now_ns() >= deadline.expires


cdef int check_deadline(Deadline* deadline) except -1:
    PyErr_CheckSignals()
    if expired(deadline):
        raise TimeoutError(
            f"The work did not finish within {deadline.timeout:g} s. It goes on, and can be waited for again."
        )
    return 0


cdef inline uint64_t slice_end(Deadline* deadline, uint64_t now) noexcept nogil:
    if not deadline.started:
        deadline.started = now
    return min(now + SLICE_NS, deadline.expires) if deadline.expires else now + SLICE_NS


cdef int sleep_or_raise(Deadline* deadline) except -1:
    """One step of a wait for a condition that only the GIL's holder can test."""
    check_deadline(deadline)
    return sleep_briefly(deadline)


cdef int sleep_briefly(Deadline* deadline) except -1:
    """For a caller that tests `expired` itself, so that any TimeoutError is a signal handler's."""
    PyErr_CheckSignals()
    cdef uint64_t now = now_ns()
    slice_end(deadline, now)
    with nogil:
        sleep_ns(idle(RT_SCHEDULE_BLOCKING, False, now, now - deadline.started))
    return 0


cdef int poll(DeviceCore device, rt_query query, void* target, Deadline* deadline, Flag* stop) except -1:
    """Queries for one slice, or until `stop` is set. The driver's own waits could not be interrupted."""
    cdef int status = call_backend(device, query, target, 0)
    if status != RT_NOT_READY:
        return status
    with nogil:
        return poll_without_gil(device, query, target, deadline, stop)


cdef int poll_without_gil(
    DeviceCore device, rt_query query, void* target, Deadline* deadline, Flag* stop,
) except -1 nogil:
    """`poll` for a caller that has let go of the GIL, and knows that the work was not done just now."""
    cdef void* native = device.native
    cdef int status = RT_NOT_READY
    cdef bint backend_sleeps = device.traits & RT_QUERIES_CAN_SLEEP
    cdef int schedule = RT_SCHEDULE_BLOCKING if deadline.sleep_at_once else device.wait_schedule
    cdef uint64_t pause, now = now_ns(), end = slice_end(deadline, now)
    while status == RT_NOT_READY and now < end and not (stop != NULL and stop[0]):
        pause = idle(schedule, backend_sleeps, now, now - deadline.started)
        if pause and backend_sleeps:
            pause = min(end - now, <uint64_t>(SLICE_NS if stop == NULL else STOPPABLE_SLEEP_NS))
        elif pause:
            sleep_ns(min(end - now, pause))
            pause = 0
        status = query(native, target, pause)
        now = now_ns()
    return status
