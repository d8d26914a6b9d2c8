from libc.stdint cimport uint32_t, uint64_t
from libcpp.vector cimport vector

from rtcore._device cimport DeviceCore
from rtcore._lifetime cimport Owner, Resource
from rtcore._timeline cimport Capture, Timeline
from rtcore._waiting cimport Patience, Turn


cdef class NativeEvent(Resource):
    cdef void* native
    cdef Turn turn  # keeps what the front knows of its capture in step with the backend
    cdef uint32_t flags
    cdef void* polled  # the PolledRecord of `native`, if a task awaits it
    cdef vector[void*] spares

    cdef int query(self) except -1
    cdef int elapsed_until(self, NativeEvent end, double* milliseconds) except -1
    cdef int switch_to_spare(self) except -1


cdef class PolledRecord(Owner):
    cdef void* native


cdef class Event(Owner):
    cdef readonly object device
    """The device that it belongs to."""
    cdef readonly bint timing
    """Whether it records a time."""
    cdef readonly bint blocking
    """Whether waits on it sleep from the start."""
    cdef bint exposed
    # Where it was last recorded.
    cdef Timeline recorded_on
    cdef uint64_t recorded_count
    cdef Capture capture

    cdef NativeEvent open(self)
    cdef int check_uncaptured(self) except -1
    cdef bint is_reached(self) except -1
    cdef int wait(self, Patience* patience) except -1
    cdef int fail(self, int status, str doing) except -1


cdef Event create_event(DeviceCore device, bint timing, bint blocking)
cdef PolledRecord poll_record(Event event)
cdef int record(Timeline timeline, Event event) except -1
cdef int wait_for_event(Timeline timeline, Event event) except -1
