cimport cython
from libc.stdint cimport uint64_t
from libcpp.vector cimport vector

from rtcore._backend cimport RT_OK, rt_stream_options
from rtcore._device cimport DeviceCore
from rtcore._lifetime cimport Progress, Resource
from rtcore._process cimport process
from rtcore._waiting cimport Patience, Turn, pthread_self

cdef enum:
    # A producer waits when it is this many operations ahead, or its stream alone holds this many bytes.
    MAX_AHEAD = 4096
    MAX_PARKED_BYTES = 256 << 20

cdef class Timeline


@cython.final
cdef class Capture:
    cdef dict holds      # resource: Hold
    cdef list objects    # callbacks, and the owners of foreign work
    cdef list members    # the timelines that take part, the origin first; empty if it is foreign
    cdef bint ended
    cdef bint foreign
    cdef uint64_t id
    cdef object temporaries  # the arena that it shares with other captures
    cdef object scratch      # an arena of its own

    cdef int hold(self, Resource resource) except -1
    cdef int enrol(self, Timeline timeline) except -1


@cython.final
cdef class Fence:
    cdef Timeline timeline
    cdef void* event
    cdef uint64_t count
    cdef uint64_t operations  # of `count`, those that were real


@cython.final
cdef class Timeline(Progress):
    cdef void* native
    cdef Turn turn
    cdef uint64_t current  # the count of the operation being queued, else 0
    cdef uint64_t looks    # counts that went to waits and queries, not to operations
    cdef uint64_t last_free  # the count of its latest stream-ordered free
    cdef Fence free_fence    # behind the frees that the backend has not yet been told are finished
    cdef uint64_t fenced_free  # the latest free that a fence was recorded behind
    cdef int readers   # threads that are asking about it without its turn, and perhaps without the GIL
    cdef int writers   # threads that wait for those to leave
    cdef Py_ssize_t wrappers  # the open streams that `wrap_stream` gave for it
    cdef Capture capture
    cdef bint exposed      # other libraries know the handle, so may queue on it or capture it
    cdef bint borrowed     # another library's, which rtcore must not destroy
    cdef bint returned     # borrowed and let go of: only its fences may be touched
    cdef bint runs_inline
    cdef bint permanent
    cdef bint gone
    cdef object executor   # or the owner of a borrowed stream
    cdef object fences
    cdef object spare_allocation  # a freed one's Python object, for the next
    cdef vector[void*] spare_events
    cdef object error
    cdef uint64_t error_count
    cdef Py_ssize_t later_errors
    cdef object fault
    cdef uint64_t fault_count
    cdef bint fault_reported
    cdef set told  # the resources whose waits have raised the fault

    cdef int enter(self) except -1
    cdef bint try_enter(self) noexcept
    cdef int use(self, Resource resource) except -1
    cdef void withdraw(self) noexcept
    cdef void leave(self) noexcept
    cdef int finish(self, int status, str doing) except -1

    cdef int lock(self, Patience* patience) except -1
    cdef void wait_for_readers(self) noexcept
    cdef void wait_for_writers(self) noexcept
    cdef int expose(self) except -1
    cdef int find_capture(self, int* active, uint64_t* id) except -1
    cdef int follow_foreign_capture(self) except -1
    cdef bint capturing(self) except -1
    cdef int catch_up(self) except -1
    cdef bint is_far_ahead(self) noexcept
    cdef int fence(self) except -1
    cdef Fence covering(self, uint64_t count)
    cdef Fence mark(self, uint64_t count)
    cdef uint64_t so_far(self) noexcept
    cdef int absorb(self, int status, uint64_t count) except -1
    cdef int check_fences(self) except -1
    cdef int check_stream(self, bint even_if_exposed) except -1
    cdef bint reached(self, uint64_t count) except -1
    cdef int wait(self, uint64_t count, Patience* patience) except -1
    cdef int wait_on_stream(self, uint64_t count, Patience* patience) except -1
    cdef int confirm_frees(self, Patience* patience) except -1
    cdef uint64_t everything(self) except 0

    cdef int fail_call(self, object error, uint64_t count) except -1
    cdef int report(self, uint64_t count) except -1
    cdef int raise_fault(self) except -1
    cdef int give_back(self) except -1
    cdef int detach(self) except -1


cdef Timeline open_timeline(DeviceCore device, rt_stream_options* options, object executor)
cdef Timeline borrow_timeline(DeviceCore device, void* native, object owner)
cdef int wait_for_uses(Resource resource, Patience* patience) except -1
cdef bint uses_done(Resource resource) except -1
cdef int probe(DeviceCore device) except -1


cdef inline bint is_clear(Timeline timeline) noexcept:
    """Whether an operation can start with nothing to check, wait for or capture."""
    return not (
        process.unusual or timeline.turn.holder or timeline.exposed or timeline.gone
        or timeline.submitted >= timeline.checkpoint or timeline.capture is not None
        or timeline.device.fault is not None
    )


# The usual cases of the methods of the same names, inlined for the hot paths.

cdef inline int enter(Timeline timeline) except -1:
    if not is_clear(timeline):
        return timeline.enter()
    timeline.turn.holder = pthread_self()
    timeline.submitted += 1
    timeline.current = timeline.submitted
    return 0


cdef inline int use(Timeline timeline, void* resource) except -1:
    if (<Resource>resource).progress is not timeline or not timeline.current:
        return timeline.use(<Resource>resource)
    (<Resource>resource).count = timeline.current
    return 0


cdef inline int finish(Timeline timeline, int status, str doing) except -1:
    if status != RT_OK or timeline.runs_inline or timeline.turn.contended:
        return timeline.finish(status, doing)
    timeline.current = timeline.turn.holder = 0
    return 0
