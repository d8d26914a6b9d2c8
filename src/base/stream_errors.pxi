"""Errors that come after the call that caused them, and who is told of each."""

cimport cython

from rtcore._native._backend cimport RT_OK

import copy


@cython.final
@cython.no_gc
cdef class StreamErrors:

    cdef int add_call_error(self, object error, uint64_t count) except -1:
        if self.call_error is None:
            self.call_error, self.call_count, self.later_calls = error, count, 0
        elif isinstance(error, KeyboardInterrupt):
            error.__context__, self.call_error = self.call_error, error
        else:
            self.later_calls += 1
        self.unreported = True
        return 0

    cdef bint was_reported_to(self, Resource resource) except -1:
        return self.reported_to is not None and resource in self.reported_to


cdef int add_fault(Timeline timeline, object fault) except -1:
    cdef StreamErrors errors = timeline.errors
    reported_to = set()
    if errors.fault is None:
        errors.fault, errors.fault_count, errors.fault_reported = fault, timeline.completed + 1, False
        errors.unreported, errors.reported_to = True, reported_to
        timeline.slow_reasons |= FAULTED
    return 0


cdef int report(Timeline timeline, uint64_t count) except -1:
    """Raises, once, what went wrong in the first `count` operations."""
    cdef StreamErrors errors = timeline.errors
    if not errors.unreported:
        return 0
    if errors.call_error is not None and errors.call_count <= count:
        error, errors.call_error = errors.call_error, None
        errors.unreported = errors.fault is not None and not errors.fault_reported
        if errors.later_calls:
            error.add_note(f"{errors.later_calls} later call(s) on this stream failed too.")
        try:
            raise error
        finally:
            error = None
    if not errors.fault_reported and errors.fault_count <= count:
        raise_if_faulted(timeline)
    return 0


cdef int raise_if_faulted(Timeline timeline) except -1:
    cdef StreamErrors errors = timeline.errors
    if errors.fault is None:
        return 0
    fault = copy.copy(errors.fault)
    errors.fault_reported = True
    errors.unreported = errors.call_error is not None
    # A device has one default stream for good, so that one starts afresh.
    if timeline.is_default:
        if call_backend(timeline.device, timeline.device.table.stream_recover, timeline.native) == RT_OK:
            errors.fault = errors.reported_to = None
            timeline.slow_reasons &= ~FAULTED
    raise fault


cdef int report_to_waiter(
    Timeline timeline, uint64_t count, Resource resource, bint already_reported,
) except -1:
    """Ends a wait for a resource, or with None for the stream.

    The stream raises its fault every time. Each resource whose work the fault dropped raises it once,
    whoever else has been told. `already_reported` is as it was when the wait began.
    """
    cdef StreamErrors errors = timeline.errors
    if not errors.unreported and errors.fault is None:
        return 0
    cdef bint dropped = errors.fault is not None and (resource is None or count >= errors.fault_count)
    if dropped and resource is not None:
        resource.remembered = True
        errors.reported_to.add(resource)
    report(timeline, count)
    return raise_if_faulted(timeline) if dropped and not already_reported else 0
