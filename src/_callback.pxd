cimport cython
from libc.stdint cimport uint64_t

from rtcore._backend cimport rt_executor
from rtcore._timeline cimport Timeline


@cython.final
cdef class Callback:
    cdef object function
    cdef tuple arguments
    cdef uint64_t calls_per_run
    cdef uint64_t calls_left
    cdef bint runs_once    # it is in no graph
    cdef object runs       # (timeline, count) for each run that is queued
    cdef tuple latest      # the last that was queued
    cdef tuple run         # the one in progress, or the last

    cdef int expect_run(self, Timeline timeline) except -1
    cdef int cancel_run(self) except -1
    cdef int invoke(self, tuple arguments) except -1


@cython.final
cdef class DispatcherBridge:
    cdef rt_executor executor
    cdef object dispatcher
    cdef Timeline timeline


cdef int call(Timeline timeline, object function, tuple arguments) except -1
cdef int parallel(Timeline timeline, object function, object parallelism) except -1
