cimport cython
from cpython.object cimport PyObject
from libc.stdint cimport uint64_t, uintptr_t
from libcpp.pair cimport pair
from libcpp.queue cimport priority_queue
from libcpp.vector cimport vector

from rtcore._device cimport DeviceCore
from rtcore._janitor cimport Janitor
from rtcore._waiting cimport Patience

cdef class Progress


cdef struct Use:
    PyObject* progress
    uint64_t count


cdef class Resource:
    cdef DeviceCore device
    cdef uint64_t nbytes  # what it counts for against a stream's bound
    cdef Py_ssize_t owners
    cdef Py_ssize_t anchors  # those of them that rely on its address: graphs and exports
    cdef bint retired
    # The latest use, and the last one on each other stream.
    cdef Progress progress
    cdef uint64_t count
    cdef vector[Use] earlier
    cdef size_t prune_at  # past a few streams, `earlier` may repeat one until it has grown to this
    cdef dict replayers  # executables whose launches are uses of this too, by the address of their hold

    cdef void note(self, Progress progress, uint64_t count) noexcept
    cdef void prune(self) noexcept
    cdef bint is_idle(self) noexcept
    cdef bint pending(self) noexcept
    cdef bint pending_on_one_stream(self) noexcept
    cdef list uses(self)
    cdef void note_uses_of(self, Resource other) noexcept
    cdef Resource stand_in(self, object capture)
    cdef void drop(self) noexcept
    cdef int retire(self) except -1
    cdef int settle(self) except -1
    cdef int dispose(self) except -1
    cdef void release_now(self) noexcept
    cdef int release(self) except -1


cdef class Progress(Resource):
    cdef uint64_t submitted
    cdef uint64_t completed
    cdef uint64_t checkpoint  # the count at which the next operation stops to catch up
    cdef bint troubled        # it has an error that nobody has been told of
    cdef priority_queue[pair[uint64_t, uintptr_t]] parked
    cdef uint64_t parked_bytes
    cdef uint64_t unfenced_bytes
    cdef size_t place         # scratch for `Resource.prune`

    cdef int park(self, Resource resource, uint64_t count) except -1
    cdef int collect(self) except -1
    cdef int tend(self) except -1
    cdef int look_for_capture(self) except -1


cdef class Owner:
    cdef Resource resource

    cdef void own(self, Resource resource) noexcept
    cdef void disown(self) noexcept


cdef class Anchor(Owner):
    cdef void anchor(self, Resource resource) noexcept


@cython.final
cdef class Hold(Anchor):
    cdef Resource replayer


cdef class Keep(Resource):
    cdef object payload


@cython.final
cdef class Disposer:
    cdef DeviceCore device
    cdef object backlog
    cdef uint64_t backlog_bytes
    cdef uint64_t added, done
    cdef bint adopted
    cdef Janitor janitor

    cdef int add(self, Resource resource) except -1
    cdef int flush(self, Patience* patience, double longest) except -1


cdef int warn_if_leaked(DeviceCore device, int status) except -1
cdef Hold hold(Resource resource, Resource replayer)
cdef Keep keep(DeviceCore device, object payload, uint64_t nbytes)
cdef int start_threads(DeviceCore device) except -1
cdef void captures_ended() noexcept
cdef int watch_for_captures(Progress stream, bint wanted) except -1
cdef int note_foreign_capture(Progress stream, bint active) except -1
cdef void release_reference(PyObject* value) noexcept
cdef void* keep_until_called(object payload) except NULL
cdef void stop_keeping(void* ticket) noexcept nogil
cdef void stop_keeping_now(void* ticket) noexcept
cdef list streams_with_parked_work()


cdef inline void drop(Resource resource) noexcept:
    if resource.owners > 1:
        resource.owners -= 1
    else:
        resource.drop()
