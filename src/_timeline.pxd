cimport cython
from libc.stdint cimport uint64_t
from libcpp.vector cimport vector

from rtcore._backend cimport rt_stream_options
from rtcore._device cimport DeviceCore
from rtcore._lifetime cimport Progress, Resource
from rtcore._waiting cimport Patience, Turn

cdef class Timeline


@cython.final
cdef class Capture:
    cdef dict holds      # resource: Hold
    cdef list objects    # callbacks, and the owners of foreign work
    cdef list members    # the timelines that take part, the origin first; empty if it is foreign
    cdef bint ended
    cdef bint foreign
    cdef uint64_t id

    cdef int hold(self, Resource resource) except -1
    cdef int enrol(self, Timeline timeline) except -1


@cython.final
cdef class Fence:
    cdef Timeline timeline
    cdef void* event
    cdef uint64_t count


@cython.final
cdef class Timeline(Progress):
    cdef void* native
    cdef Turn turn
    cdef uint64_t current  # the count of the operation being queued, else 0
    cdef Capture capture
    cdef bint exposed      # other libraries know the handle, so may queue on it or capture it
    cdef bint runs_inline
    cdef bint permanent
    cdef bint gone
    cdef object executor
    cdef object fences
    cdef vector[void*] spare_events
    cdef object error
    cdef uint64_t error_count
    cdef Py_ssize_t later_errors
    cdef object fault
    cdef uint64_t fault_count
    cdef bint fault_reported

    cdef int enter(self) except -1
    cdef bint try_enter(self) noexcept
    cdef int use(self, Resource resource) except -1
    cdef void withdraw(self) noexcept
    cdef void leave(self) noexcept
    cdef int finish(self, int status, str doing) except -1

    cdef int lock(self, Patience* patience) except -1
    cdef int follow_foreign_capture(self) except -1
    cdef bint capturing(self) except -1
    cdef int catch_up(self) except -1
    cdef int fence(self) except -1
    cdef int absorb(self, int status, uint64_t count) except -1
    cdef int check_fences(self) except -1
    cdef int check_stream(self) except -1
    cdef bint reached(self, uint64_t count) except -1
    cdef int wait(self, uint64_t count, Patience* patience) except -1
    cdef int wait_on_stream(self, uint64_t count, Patience* patience) except -1
    cdef uint64_t everything(self) except 0

    cdef int fail_call(self, object error, uint64_t count) except -1
    cdef int report(self, uint64_t count) except -1
    cdef int raise_fault(self) except -1


cdef Timeline open_timeline(DeviceCore device, rt_stream_options* options, object executor)
cdef int wait_for_uses(Resource resource, Patience* patience) except -1
cdef bint uses_done(Resource resource) except -1
cdef int probe(DeviceCore device) except -1
