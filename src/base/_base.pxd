cimport cython
from cpython.object cimport PyObject
from libc.stdint cimport int64_t, uint64_t, uintptr_t
from libcpp.deque cimport deque as cpp_deque
from libcpp.pair cimport pair
from libcpp.queue cimport priority_queue
from libcpp.vector cimport vector

from rtcore._native._backend cimport RT_OK, rt_backend, rt_device_info, rt_query, rt_stream_options

cdef class Timeline
cdef class Capture
cdef class Disposer

cdef extern from "base/atomics.h" nogil:
    # Set under the GIL, and also read without it. It costs what a plain load or store does.
    ctypedef bint Flag "rt_flag"

    cdef struct rt_link:
        rt_link* next
        void* owner

    bint rt_push(rt_link** first, rt_link* link)
    rt_link* rt_take_all(rt_link** first)

cdef extern from "base/fast_paths.h":
    bint DEBUG "RTCORE_DEBUG"
    object call_unbound "rt_call_unbound"(object method, object self)
    void cold_path "rt_cold_path"() nogil
    bint read_small_int "rt_read_small_int"(object value, long long* into)
    unsigned long current_thread_id "rt_current_thread_id"() nogil

cdef extern from "<semaphore.h>" nogil:
    ctypedef struct sem_t:
        pass
    int sem_init(sem_t*, int, unsigned int)
    int sem_destroy(sem_t*)
    int sem_post(sem_t*)
    int sem_wait(sem_t*)


# process.pxi

cdef struct Process:
    # Nonzero while `check_caller` might refuse, so that hot paths test one word.
    int unusual
    # After a fork, and at exit, destructors leak rather than call a backend.
    bint forked
    Flag exiting
    # Captures that rtcore has begun and not ended, on all devices.
    int captures
    # Streams that another library is known to be capturing.
    int foreign_captures
    # Reasons not to hold the GIL across a driver call: each Python callback that has been queued on a
    # driver, which may wait for it under a lock of its own, and each of rtcore's threads that is at work.
    int64_t gil_hazards
    # A tracer or a checker wants to see each operation.
    bint observed


cdef Process process

cdef int check_caller() except -1
cdef bint in_callback() noexcept
cdef void enter_callback() noexcept
cdef void leave_callback() noexcept
cdef int note_backend_started() except -1
cdef uint64_t now_ns() noexcept nogil
cdef void sleep_ns(uint64_t duration) noexcept nogil


cdef inline bint capture_is_open() noexcept:
    return process.captures or process.foreign_captures


cdef inline bint release_must_wait() noexcept:
    """Whether freeing something here and now could break a capture, or call a driver from its callback."""
    return capture_is_open() or (process.unusual and in_callback())


# postponed_interrupts.pxi

cdef bint postpone_interrupt(object error) except -1
cdef void hold_interrupts() noexcept
cdef void resume_interrupts() noexcept


# hooks.pxi

@cython.final
cdef class Hooks:
    cdef type buffer, stream, event, graph, executable, module, kernel
    cdef object translate, explain_graph_error, largest_holders
    cdef object open_device, current_device, new_stream


cdef Hooks hooks

cdef object new(type cls)
cdef object to_index(object value, str what)


# device.pxi

cdef class Backend:
    cdef rt_backend table
    cdef readonly str kind
    cdef object capsule

    cdef object error(self, int status, str label, str doing)


cdef class DeviceCore:
    cdef rt_backend* table
    cdef void* native
    cdef rt_device_info info
    cdef Backend backend
    cdef readonly str kind
    """The name of its backend, such as "cuda" or "cpu"."""
    cdef readonly int index
    """Its number among the devices of its kind."""
    cdef public object _default_stream
    cdef str label
    cdef uint64_t traits
    cdef int wait_schedule
    cdef const int64_t* gil_hazards  # the process's count, or zero for a device with no driver
    cdef bint notifies               # its backend has `event_notify`
    cdef bint waits_for_peers        # one of its streams has waited for another device of its backend
    cdef object fault
    cdef set timelines
    cdef object failed_timelines     # closed, with an error for the device's next wait
    cdef Timeline internal           # for rtcore's own frees and copies
    cdef Disposer disposer
    cdef int synchronizing           # threads inside the backend's wait for the whole device
    cdef unsigned long paused_by     # a thread that moves memory, and that other threads' work waits for

    cdef int open(self, Backend backend, int index) except -1
    cdef object error(self, int status, str doing)
    cdef int check(self, int status, str doing) except -1
    cdef int check_usable(self) except -1
    cdef int check_for_fault(self) except -1
    cdef int flush_output(self, bint foreign_work) except -1
    cdef void pause(self) noexcept
    cdef void resume(self) noexcept


cdef extern from "base/fast_paths.h":
    # Calls `slot(device.native, ...)`. Other threads may run meanwhile, so own what the call names.
    int call_backend "rt_call_backend"(DeviceCore device, ...) except? -1


# waiting.pxi

cdef enum:
    # How long a wait stays away from signal handlers.
    SLICE_NS = 25_000_000


cdef struct Deadline:
    uint64_t started  # 0 until the first real wait
    uint64_t expires  # 0: never
    double timeout
    bint sleep_at_once


cdef int start_deadline(Deadline* deadline, object timeout) except -1
cdef bint expired(Deadline* deadline) noexcept
cdef int check_deadline(Deadline* deadline) except -1
cdef int sleep_or_raise(Deadline* deadline) except -1
cdef int sleep_briefly(Deadline* deadline) except -1
cdef int poll(DeviceCore device, rt_query query, void* target, Deadline* deadline, Flag* stop) except -1
cdef int poll_without_gil(
    DeviceCore device, rt_query query, void* target, Deadline* deadline, Flag* stop) except -1 nogil


# lock.pxi

cdef struct Waiter:
    sem_t granted
    unsigned long thread


@cython.final
cdef class FairLock:
    cdef unsigned long holder  # 0: free
    cdef Flag contended
    cdef cpp_deque[Waiter*] waiters

    cdef int wait_and_acquire(self) except -1
    cdef int try_acquire(self, Deadline* deadline) except -1
    cdef void pass_on(self) noexcept


cdef inline int acquire(FairLock lock) except -1:
    if lock.holder:
        return lock.wait_and_acquire()
    lock.holder = current_thread_id()
    return 0


cdef inline void release(FairLock lock) noexcept:
    release_borrowed(<PyObject*>lock)


cdef inline void release_borrowed(PyObject* lock) noexcept:
    """For the hot paths, since passing an attribute as an object counts a reference."""
    if (<FairLock>lock).contended:
        cold_path()
        (<FairLock>lock).pass_on()
    else:
        (<FairLock>lock).holder = 0


cdef inline bint is_mine(FairLock lock) noexcept:
    return lock.holder == current_thread_id()


# worker.pxi

cdef class Worker:
    cdef sem_t semaphore
    cdef bint woken, stopped
    cdef bint started, running
    cdef uint64_t delay_ns
    cdef str name
    cdef object task

    cdef int start(self) except -1
    cdef void wake(self) noexcept
    cdef void stop(self) noexcept
    cdef int join(self, Deadline* deadline) except -1


# wakeup.pxi and poller.pxi

@cython.final
cdef class WakeupQueue:
    cdef readonly int fd
    cdef rt_link* fired


@cython.final
cdef class Wakeup:
    cdef rt_link link
    cdef WakeupQueue wakeups
    cdef object future
    cdef object payload  # kept until it has been delivered
    cdef int status
    cdef bint armed

    cdef void* arm(self) except NULL
    cdef void disarm(self) noexcept


cdef void wake_up(void* token, int status) noexcept nogil
cdef int wake_when_reached(
    DeviceCore device, void* event, Timeline timeline, uint64_t count, bint blocking, Wakeup wakeup) except -1


# operation.pxi

@cython.final
cdef class Operation:
    cdef readonly str kind, name, label, node
    cdef readonly object stream
    cdef readonly tuple subjects
    cdef readonly list accesses
    cdef object run, describe_details


cdef object perform(Operation operation)


# lifetime.pxi

cdef struct Use:
    PyObject* timeline
    uint64_t count


cdef class Resource:
    cdef DeviceCore device
    cdef uint64_t nbytes            # what it counts for against a stream's bound
    cdef Py_ssize_t owners
    cdef Py_ssize_t address_owners  # those of them that rely on its address: graphs and exports
    cdef bint retired               # its last owner has let go
    cdef bint remembered            # something that does not own it knows this object, so it is never reused
    # The latest use, and the last one on each other stream.
    cdef Timeline used_on
    cdef uint64_t count
    cdef vector[Use] other_uses
    cdef size_t prune_at   # past a few streams, `other_uses` may repeat one until it has grown to this
    cdef dict executables  # those whose launches are uses of this too, by the address of their hold

    cdef void note_use(self, Timeline timeline, uint64_t count) noexcept
    cdef void prune(self) noexcept
    cdef bint is_idle(self) noexcept
    cdef bint pending(self) noexcept
    cdef bint pending_on_one_stream(self) noexcept
    cdef list uses(self)
    cdef void note_uses_of(self, Resource other) noexcept
    cdef Resource held_by_capture(self, Capture capture)
    cdef void drop_last_owner(self) noexcept
    cdef int retire(self) except -1
    cdef int dispose_when_idle(self) except -1
    cdef int dispose(self) except -1
    cdef int destroy_here_if_safe(self) except -1
    cdef int destroy(self) except -1


cdef class LockedResource(Resource):
    cdef FairLock lock


cdef class Owner:
    cdef Resource resource

    cdef void disown(self) noexcept


cdef class AddressOwner(Owner):
    cdef void own_address(self, Resource resource) noexcept


@cython.final
cdef class Hold(AddressOwner):
    cdef Resource executable


cdef class KeepAlive(Resource):
    cdef object payload


cdef Hold hold(Resource resource, Resource executable=*)
cdef KeepAlive keep_alive(DeviceCore device, object payload)
cdef void fix_address(Resource resource) noexcept
cdef void release_reference(PyObject* value) noexcept


cdef inline void add_owner(Resource resource) noexcept:
    """Pair it with `drop_owner` in a `finally`."""
    resource.owners += 1


cdef inline void drop_owner(Resource resource) noexcept:
    if resource.owners > 1:
        resource.owners -= 1
    else:
        resource.drop_last_owner()


cdef inline void own(Owner owner, Resource resource) noexcept:
    resource.owners += 1
    owner.resource = resource


cdef inline int lock_resource(LockedResource resource) except -1:
    """Owns and locks it. Pair it with `unlock_resource` in a `finally`."""
    if resource.lock.holder:
        cold_path()
        return wait_for_resource(resource)
    resource.owners += 1
    resource.lock.holder = current_thread_id()
    return 0


cdef inline void unlock_resource(LockedResource resource) noexcept:
    release_borrowed(<PyObject*>resource.lock)
    drop_owner(resource)


cdef int wait_for_resource(LockedResource resource) except -1


cdef inline void set_first_use(Resource resource, Timeline timeline, uint64_t count) noexcept:
    """`note_use` for memory that is just being handed out, and so has no other use."""
    resource.used_on, resource.count = timeline, count


cdef inline void forget_last_use(Resource resource) noexcept:
    resource.used_on = None


cdef inline void reuse(Resource resource) noexcept:
    """Lets a retired object that is not `remembered` stand for a new allocation."""
    resource.retired, resource.address_owners = False, 0


# disposal.pxi

@cython.final
cdef class Disposer:
    cdef DeviceCore device
    cdef object backlog
    cdef uint64_t backlog_bytes
    cdef uint64_t added, done
    cdef bint adopted
    cdef Worker worker

    cdef int add(self, Resource resource) except -1
    cdef int flush(self, Deadline* deadline, double longest) except -1


cdef void* keep_until_called(object payload) except NULL
cdef void stop_keeping(void* token) noexcept nogil
cdef void stop_keeping_now(void* token) noexcept
cdef list timelines_with_deferred()


# stream_errors.pxi

@cython.final
cdef class StreamErrors:
    cdef bint unreported         # there is one that no wait has raised
    cdef object call_error       # the first exception of a callback
    cdef uint64_t call_count     # the operation that raised it
    cdef Py_ssize_t later_calls  # how many more have raised since
    cdef object fault            # where a fault ends only the stream
    cdef uint64_t fault_count    # the first operation that it may have dropped
    cdef bint fault_reported
    cdef set reported_to         # the resources whose waits have raised the fault

    cdef int add_call_error(self, object error, uint64_t count) except -1
    cdef bint was_reported_to(self, Resource resource) except -1


cdef int report(Timeline timeline, uint64_t count) except -1
cdef int raise_if_faulted(Timeline timeline) except -1
cdef int report_to_waiter(
    Timeline timeline, uint64_t count, Resource resource, bint already_reported) except -1


# capture.pxi

cdef class Capture:
    cdef dict holds    # resource: Hold
    cdef list objects  # callbacks, and the owners of foreign work
    cdef list members  # the timelines that take part, the origin first; empty if it is foreign
    cdef bint ended
    cdef bint foreign  # another library began it
    cdef uint64_t id

    cdef int hold(self, Resource resource) except -1
    cdef int open(self, Timeline origin) except -1
    cdef int join(self, Timeline timeline) except -1
    cdef int close(self) except -1


cdef bint has_capture(DeviceCore device) except -1


# timeline.pxi

cdef enum Origin:
    OWNED     # rtcore made it, and nobody else knows its handle
    SHARED    # rtcore made it, and other libraries may queue on it or capture it
    BORROWED  # another library made it, and destroys it


cdef enum Phase:
    OPEN
    DRAINING   # its owners have let go, and its work may still be running
    DETACHED   # its handle may be gone, or is stuck in a capture: only its fences may be touched
    DESTROYED


cdef enum:
    READER_WAIT_NS = 20_000  # between looks at whether other threads' queries have returned


cdef enum:
    # Why the next operation must take the slow path.
    FENCE_DUE = 1
    FAULTED = 2
    PAUSED = 4
    FENCE_FIRST = 8  # see `fence_lazily`


@cython.final
cdef class Fence:
    cdef Timeline timeline
    cdef void* event
    cdef uint64_t count
    cdef uint64_t operations  # of `count`, those that were not queries


@cython.final
cdef class Timeline(LockedResource):
    cdef void* native
    cdef Origin origin
    cdef Phase phase
    cdef int slow_reasons
    cdef bint runs_inline
    cdef bint is_default
    cdef Capture capture
    cdef StreamErrors errors
    cdef object executor         # or the owner of a borrowed stream
    cdef Py_ssize_t wrappers     # the open streams that `wrap_stream` gave for it
    cdef int readers             # threads that ask about it without its lock, and perhaps without the GIL
    cdef int writers             # threads that wait for those to leave

    cdef uint64_t submitted      # the count of its latest operation
    cdef uint64_t completed      # how many are known to be done
    cdef uint64_t current        # the count of the operation being queued, else 0
    cdef uint64_t query_count    # counts that went to waits and queries, not to operations

    cdef object fences
    cdef uint64_t next_fence_at
    cdef vector[void*] spare_events
    cdef uint64_t last_free      # the count of its latest stream-ordered free
    cdef uint64_t fenced_free    # and of the latest that a fence was recorded behind
    cdef Fence free_fence        # that fence, until the backend has been told that it is reached

    cdef priority_queue[pair[uint64_t, uintptr_t]] deferred
    cdef uint64_t deferred_bytes
    cdef uint64_t unfenced_bytes
    cdef size_t prune_slot       # scratch for `Resource.prune`

    cdef int lock_if_open(self) except -1
    cdef int begin_slowly(self) except -1
    cdef int end_slowly(self, int status, str doing) except -1
    cdef int use_slowly(self, Resource resource) except -1
    cdef int throttle(self) except -1
    cdef bint is_far_ahead(self) noexcept
    cdef int share(self) except -1
    cdef bint capturing(self) except -1

    cdef Fence new_fence(self)
    cdef int fence(self) except -1
    cdef int fence_unless_capturing(self) except -1
    cdef int fence_lazily(self) except -1
    cdef int record_lazy_fence(self) except -1
    cdef void extend_fence(self, uint64_t count) noexcept
    cdef bint is_fenced(self, uint64_t count) noexcept
    cdef Fence find_fence(self, uint64_t count)
    cdef Fence fence_behind(self, uint64_t count)

    cdef uint64_t count_so_far(self) noexcept
    cdef uint64_t count_for_wait(self) except? 0
    cdef int apply_status(self, int status, uint64_t count) except -1
    cdef int check_fences(self) except -1
    cdef bint reached(self, uint64_t count) except -1
    cdef int wait(self, uint64_t count, Deadline* deadline) except -1
    cdef int wait_on_stream(self, uint64_t count, Deadline* deadline) except -1
    cdef int confirm_frees(self, Deadline* deadline) except -1

    cdef int defer_release(self, Resource resource, uint64_t count) except -1
    cdef uint64_t first_deferred(self) noexcept
    cdef int collect(self) except -1
    cdef int check_deferred(self) except -1

    cdef int detach(self) except -1
    cdef int detach_in_capture(self) except -1


cdef Timeline open_timeline(DeviceCore device, rt_stream_options* options, object executor)
cdef Timeline borrow_timeline(DeviceCore device, void* native, object owner)
cdef int query_stream(Timeline timeline, bint even_if_shared) except -1
cdef void check_invariants(Timeline timeline) noexcept


# The one way to queue work:
#
#     begin_operation(timeline)
#     try:
#         use(timeline, resource)
#         with nogil:
#             status = ...one backend call...
#     finally:
#         end_operation(timeline, status, "queue a copy")
#
# No Python code may run in between. Look at a resource again there, as `begin_operation` may have waited.

cdef inline int begin_operation(Timeline timeline) except -1:
    """Locks the stream and counts the operation. It may refuse, or hold back a producer that is far ahead."""
    if (
        process.unusual | timeline.slow_reasons | <int>timeline.origin | <int>timeline.phase
        or timeline.lock.holder or timeline.submitted >= timeline.next_fence_at
        or timeline.capture is not None or timeline.device.fault is not None
    ):
        cold_path()
        return timeline.begin_slowly()
    timeline.lock.holder = current_thread_id()
    timeline.submitted += 1
    timeline.current = timeline.submitted
    return 0


cdef inline int use(Timeline timeline, void* resource) except -1:
    """Keeps a resource alive until the operation is done, or as long as the graph that captures it."""
    if (<Resource>resource).used_on is not timeline or not timeline.current:
        cold_path()
        return timeline.use_slowly(<Resource>resource)
    (<Resource>resource).count = timeline.current
    return 0


cdef inline void leave_operation(Timeline timeline) noexcept:
    """`end_operation` for a caller that deals with the status itself."""
    if DEBUG:
        check_invariants(timeline)
    timeline.current = 0
    release_borrowed(<PyObject*>timeline.lock)


cdef inline int end_operation(Timeline timeline, int status, str doing) except -1:
    """Unlocks the stream, and raises if the status is an error."""
    leave_operation(timeline)
    if status != RT_OK or timeline.runs_inline:
        return timeline.end_slowly(status, doing)
    return 0


cdef inline Fence take_lazy_fence(Timeline timeline):
    """The caller records any that this gives as the first step of an operation, which it begins at once."""
    if timeline.slow_reasons != FENCE_FIRST or timeline.is_fenced(timeline.submitted):
        return None
    cdef Fence fence = timeline.new_fence()
    if timeline.slow_reasons != FENCE_FIRST or timeline.lock.holder:  # making an event lets other threads run
        return None
    fence.count, fence.operations = timeline.submitted, timeline.submitted - timeline.query_count
    timeline.slow_reasons = 0
    return fence


# submission.pxi

cdef int empty_operation(Timeline timeline) except -1
cdef int order_after(Timeline timeline, Fence fence) except -1
cdef int begin_query(Timeline timeline) except -1
cdef bint free_in_order(Timeline timeline, uint64_t pointer) except -1
cdef int free_when_unused(DeviceCore device, uint64_t pointer) except -1


# stream.pxi

cdef class StreamCore(Owner):
    cdef readonly DeviceCore device
    """The device that it belongs to."""
    cdef bint wraps  # it counts among its timeline's wrappers

    cdef Timeline timeline(self)
    cdef void wrap(self, Timeline timeline) noexcept
    cdef int unwrap(self) except -1


cdef Timeline checked_timeline(object stream, str expected)
cdef int wait_for_uses(Resource resource, Deadline* deadline) except -1
cdef bint uses_done(Resource resource) except -1


cdef inline Timeline timeline_of(StreamCore stream):
    if stream.resource is None:
        cold_path()
        return stream.timeline()
    return <Timeline>stream.resource


# host_arrays.pxi

cdef KeepAlive keep_arrays(DeviceCore device, object arrays, uint64_t nbytes, object payload)
cdef object root_of(object array)
cdef uint64_t held_bytes(object root) except? 0
cdef bint is_plain(object array) except -1
