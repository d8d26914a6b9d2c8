cimport cython

from rtcore._lifetime cimport Owner, Resource
from rtcore._timeline cimport Capture, Timeline
from rtcore._waiting cimport Turn


cdef class GraphHandle(Resource):
    cdef void* native
    cdef bint executable
    cdef bint borrowed
    cdef Turn turn  # a driver's graph objects are not thread-safe

    cdef int take(self) except -1
    cdef void give(self) noexcept


cdef class Graph(Owner):
    cdef readonly object device
    """The device that it belongs to."""
    cdef bint recording
    cdef list holds
    cdef tuple objects

    cdef GraphHandle open(self)
    cdef tuple describe(self, GraphHandle handle)


cdef class Executable(Owner):
    cdef readonly object device
    """The device that it belongs to."""
    cdef list holds
    cdef tuple objects
    cdef tuple callbacks

    cdef GraphHandle open(self)
    cdef int adopt_contents(self, GraphHandle handle, list holds, tuple objects) except -1
    cdef int prepare(self, GraphHandle handle, Timeline timeline) except -1
    cdef int queue(self, Timeline timeline, bint run) except -1


@cython.final
cdef class Recording:
    cdef Capture capture
    cdef readonly Graph graph
    cdef unsigned long thread  # the one that must end it; 0: any

    cdef int end(self, void** graph) except -1


cdef Recording begin_capture(Timeline timeline, int mode, tuple keep, object temporaries)
cdef int abandon_dropped() except -1
