"""What a capture's operations were, for a race checker or a tracer that starts later.

Entries refer to allocations by identity and to no host array, so a log keeps no memory alive.
"""

cimport cython

from rtcore._native._base cimport Operation, StreamCore, Timeline, perform, process

import os

cdef extern from "Python.h":
    void* PyEval_GetFrame()

cdef str PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


@cython.final
cdef class CaptureLog:
    pass


cdef inline bint wants_record(StreamCore stream) noexcept:
    return process.observed or (
        stream.resource is not None and (<Timeline>stream.resource).capture is not None)


cdef int perform_work(Operation operation) except -1:
    """`perform`, and then a line in the log of the capture that took it. Gives the line's number, or 0."""
    perform(operation)
    cdef Timeline timeline = <Timeline>(<StreamCore>operation.stream).resource
    if timeline is None or timeline.capture is None or timeline.capture.foreign:
        return 0
    cdef OwnCapture capture = <OwnCapture>timeline.capture
    cdef CaptureLog log = capture.log
    accesses = [as_captured(each, capture) for each in operation.accesses if each.writes is not None]
    log.entries.append((operation.label, operation.node, call_site(), accesses))
    return len(log.entries)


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
