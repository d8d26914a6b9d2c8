cimport cython
from cpython.object cimport PyObject
from libc.stdint cimport int64_t, uint64_t, uintptr_t
from libcpp.deque cimport deque as cpp_deque
from libcpp.pair cimport pair
from libcpp.queue cimport priority_queue
from libcpp.vector cimport vector

from rtcore._native._backend cimport RT_OK, rt_backend, rt_device_info, rt_query, rt_stream_options


# handoff.h

cdef extern from "base/handoff.h" nogil:
    cdef struct rt_link:
        rt_link* next
        void* owner

    bint rt_push(rt_link** first, rt_link* link)
    rt_link* rt_take_all(rt_link** first)


# process.pxi

cdef extern from * nogil:
    """
    struct rt_flag {
        int value;
        rt_flag() = default;
        rt_flag(int initial) : value(initial) {}
        operator int() const { return __atomic_load_n(&value, __ATOMIC_RELAXED); }
        void operator=(int wanted) { __atomic_store_n(&value, wanted, __ATOMIC_RELAXED); }
    };
    """
    # Set under the GIL, and also read without it. It costs what a plain load or store does.
    ctypedef bint Flag "rt_flag"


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
    # A tracer or a checker wants to see each call.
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
    """Whether a release could break a capture, by rtcore or by another library."""
    return process.captures or process.foreign_captures


# postponed_interrupts.pxi

cdef bint postpone_interrupt(object error) except -1
cdef void hold_interrupts() noexcept
cdef void resume_interrupts() noexcept


# device.pxi

cdef extern from "base/small_int.h":
    bint read_small_int "rt_read_small_int"(object value, long long* into)


cdef class Hooks:
    cdef type buffer, stream, event, graph, executable, module, kernel
    cdef object translate
    cdef object import_array, current_device


# The public subclasses, and the error translator, that the Python layer hands down.
cdef Hooks hooks

cdef object new(type cls)
cdef object to_index(object value, str what)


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
    cdef str label
    cdef uint64_t traits
    cdef int wait_schedule
    cdef const int64_t* gil_hazards  # the process's count, or zero for a device with no driver
    cdef bint notifies  # its backend has `event_notify`
    cdef object poller
    cdef object fault
    # Kept here for _lifetime, which gives them their meaning.
    cdef set timelines
    cdef object failed_timelines
    cdef object disposer
    cdef object internal
    cdef object handover
    cdef int synchronizing
    cdef unsigned long paused_by  # a thread that moves memory, and that other threads' work waits for
    cdef object memory_source, pinned_source  # its allocators

    cdef int open(self, Backend backend, int index) except -1
    cdef object error(self, int status, str doing)
    cdef int check(self, int status, str doing) except -1
    cdef int check_usable(self) except -1
    cdef int flush_output(self, bint foreign_work) except -1


cdef extern from "base/backend_call.h":
    # Calls `slot(device.native, ...)`. Other threads may run meanwhile, so own what the call names.
    int call_backend "rt_call_backend"(DeviceCore device, ...) except? -1


# waiting.pxi

cdef extern from "<semaphore.h>" nogil:
    ctypedef struct sem_t:
        pass
    int sem_init(sem_t*, int, unsigned int)
    int sem_destroy(sem_t*)
    int sem_post(sem_t*)
    int sem_wait(sem_t*)

cdef extern from "<pthread.h>" nogil:
    unsigned long pthread_self()


cdef struct Deadline:
    uint64_t started   # 0 until the first real wait
    uint64_t expires  # 0: none
    double timeout
    bint sleep_at_once


cdef struct Waiter:
    sem_t granted
    unsigned long thread


cdef class FairLock:
    cdef unsigned long holder  # 0: free
    cdef Flag contended
    cdef cpp_deque[Waiter*] waiters

    cdef int acquire(self, Deadline* deadline) except -1
    cdef int try_acquire(self, Deadline* deadline) except -1
    cdef void release(self) noexcept


cdef inline int acquire(FairLock lock) except -1:
    if lock.holder:
        return lock.acquire(NULL)
    lock.holder = pthread_self()
    return 0


cdef inline void release(FairLock lock) noexcept:
    if lock.contended:
        lock.release()
    else:
        lock.holder = 0


cdef int start_deadline(Deadline* deadline, object timeout) except -1
cdef bint expired(Deadline* deadline) noexcept
cdef int check_deadline(Deadline* deadline) except -1
cdef int sleep_or_raise(Deadline* deadline) except -1
cdef int sleep_briefly(Deadline* deadline) except -1
cdef int poll(DeviceCore device, rt_query query, void* target, Deadline* deadline, Flag* stop) except -1
cdef int poll_released(
    DeviceCore device, rt_query query, void* target, Deadline* deadline, Flag* stop) except -1 nogil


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


# wakeup.pxi

@cython.final
cdef class WakeupQueue:
    cdef readonly int fd
    cdef rt_link* fired


@cython.final
cdef class Wakeup:
    cdef rt_link link
    cdef WakeupQueue wakeups
    cdef object future
    cdef object payload  # kept until it has fired
    cdef int status
    cdef bint armed

    cdef void* arm(self) except NULL
    cdef void disarm(self) noexcept


cdef void wake_up(void* token, int status) noexcept nogil


# poller.pxi

cdef int poll_event(
    DeviceCore device, void* event, uint64_t sequence, uint64_t order, bint blocking, Wakeup wakeup) except -1


# observers.pxi

cdef bint intercepting(object target) noexcept
cdef object intercept(str name, object target, tuple arguments, dict options)


# lifetime.pxi

cdef class Progress


cdef struct Use:
    PyObject* progress
    uint64_t count


cdef class Resource:
    cdef DeviceCore device
    cdef uint64_t nbytes  # what it counts for against a stream's bound
    cdef Py_ssize_t owners
    cdef Py_ssize_t address_owners  # those of them that rely on its address: graphs and exports
    cdef bint retired
    # The latest use, and the last one on each other stream.
    cdef Progress progress
    cdef uint64_t count
    cdef vector[Use] other_uses
    cdef size_t prune_at  # past a few streams, `earlier` may repeat one until it has grown to this
    cdef dict executables  # executables whose launches are uses of this too, by the address of their hold

    cdef void note_use(self, Progress progress, uint64_t count) noexcept
    cdef void prune(self) noexcept
    cdef bint is_idle(self) noexcept
    cdef bint pending(self) noexcept
    cdef bint pending_on_one_stream(self) noexcept
    cdef list uses(self)
    cdef void note_uses_of(self, Resource other) noexcept
    cdef Resource held_by_capture(self, object capture)
    cdef void drop(self) noexcept
    cdef int retire(self) except -1
    cdef int dispose_when_idle(self) except -1
    cdef int dispose(self) except -1
    cdef void destroy_now(self) noexcept
    cdef int destroy(self) except -1


cdef class Progress(Resource):
    cdef uint64_t submitted
    cdef uint64_t completed
    cdef uint64_t checkpoint  # the count at which the next operation stops to catch up
    cdef bint has_unreported_error        # it has an error that nobody has been told of
    cdef priority_queue[pair[uint64_t, uintptr_t]] deferred
    cdef uint64_t deferred_bytes
    cdef uint64_t unfenced_bytes
    cdef size_t place         # scratch for `Resource.prune`

    cdef int defer_release(self, Resource resource, uint64_t count) except -1
    cdef int collect(self) except -1
    cdef int poll(self) except -1
    cdef int look_for_capture(self) except -1


cdef class Owner:
    cdef Resource resource

    cdef void own(self, Resource resource) noexcept
    cdef void disown(self) noexcept


cdef class AddressOwner(Owner):
    cdef void own_address(self, Resource resource) noexcept


@cython.final
cdef class Hold(AddressOwner):
    cdef Resource executable


cdef class KeepAlive(Resource):
    cdef object payload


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


cdef int warn_if_leaked(DeviceCore device, int status) except -1
cdef Hold hold(Resource resource, Resource executable)
cdef KeepAlive keep_alive(DeviceCore device, object payload, uint64_t nbytes)
cdef int start_threads(DeviceCore device) except -1
cdef void captures_ended() noexcept
cdef int watch_for_captures(Progress stream, bint wanted) except -1
cdef int note_foreign_capture(Progress stream, bint active) except -1
cdef void release_reference(PyObject* value) noexcept
cdef void* keep_until_called(object payload) except NULL
cdef void stop_keeping(void* token) noexcept nogil
cdef void stop_keeping_now(void* token) noexcept
cdef list timelines_with_deferred()


cdef inline void drop(Resource resource) noexcept:
    if resource.owners > 1:
        resource.owners -= 1
    else:
        resource.drop()


# timeline.pxi

cdef enum:
    # A producer waits when it is this many operations ahead, or its stream alone holds this many bytes.
    MAX_AHEAD = 4096
    MAX_DEFERRED_BYTES = 256 << 20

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
    cdef int add_member(self, Timeline timeline) except -1


@cython.final
cdef class Fence:
    cdef Timeline timeline
    cdef void* event
    cdef uint64_t count
    cdef uint64_t operations  # of `count`, those that were real


@cython.final
cdef class Timeline(Progress):
    cdef void* native
    cdef FairLock lock
    cdef uint64_t current  # the count of the operation being queued, else 0
    cdef uint64_t query_count    # counts that went to waits and queries, not to operations
    cdef uint64_t last_free  # the count of its latest stream-ordered free
    cdef Fence free_fence    # behind the frees that the backend has not yet been told are finished
    cdef uint64_t fenced_free  # the latest free that a fence was recorded behind
    cdef int readers   # threads that are asking about it without its turn, and perhaps without the GIL
    cdef int writers   # threads that wait for those to leave
    cdef Py_ssize_t wrappers  # the open streams that `wrap_stream` gave for it
    cdef Capture capture
    cdef bint exposed      # other libraries know the handle, so may queue on it or capture it
    cdef bint borrowed     # another library's, which rtcore must not destroy
    cdef bint detached     # borrowed and let go of: only its fences may be touched
    cdef bint runs_inline
    cdef bint permanent
    cdef bint destroyed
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
    cdef set reported_to  # the resources whose waits have raised the fault

    cdef int enter(self) except -1
    cdef bint try_enter(self) noexcept
    cdef int use(self, Resource resource) except -1
    cdef void skip_operation(self) noexcept
    cdef void leave(self) noexcept
    cdef int finish(self, int status, str doing) except -1

    cdef int lock_if_open(self, Deadline* deadline) except -1
    cdef void wait_for_readers(self) noexcept
    cdef void wait_for_writers(self) noexcept
    cdef int expose(self) except -1
    cdef int find_capture(self, int* active, uint64_t* id) except -1
    cdef int follow_foreign_capture(self) except -1
    cdef bint capturing(self) except -1
    cdef int throttle(self) except -1
    cdef bint is_far_ahead(self) noexcept
    cdef Fence new_fence(self)
    cdef int fence(self) except -1
    cdef Fence find_fence(self, uint64_t count)
    cdef Fence fence_behind(self, uint64_t count)
    cdef uint64_t count_so_far(self) noexcept
    cdef int apply_status(self, int status, uint64_t count) except -1
    cdef int check_fences(self) except -1
    cdef int check_stream(self, bint even_if_exposed) except -1
    cdef bint reached(self, uint64_t count) except -1
    cdef int wait(self, uint64_t count, Deadline* deadline) except -1
    cdef int wait_on_stream(self, uint64_t count, Deadline* deadline) except -1
    cdef int confirm_frees(self, Deadline* deadline) except -1
    cdef uint64_t count_for_wait(self) except 0

    cdef int fail_call(self, object error, uint64_t count) except -1
    cdef int report(self, uint64_t count) except -1
    cdef int raise_fault(self) except -1
    cdef int try_detach(self) except -1
    cdef int detach(self) except -1


cdef Timeline open_timeline(DeviceCore device, rt_stream_options* options, object executor)
cdef Timeline borrow_timeline(DeviceCore device, void* native, object owner)
cdef int wait_for_uses(Resource resource, Deadline* deadline) except -1
cdef bint uses_done(Resource resource) except -1
cdef int check_for_fault(DeviceCore device) except -1


cdef inline bint is_clear(Timeline timeline) noexcept:
    """Whether an operation can start with nothing to check, wait for or capture."""
    return not (
        process.unusual or timeline.lock.holder or timeline.exposed or timeline.destroyed
        or timeline.submitted >= timeline.checkpoint or timeline.capture is not None
        or timeline.device.fault is not None
    )


# The usual cases of the methods of the same names, inlined for the hot paths.

cdef inline int enter(Timeline timeline) except -1:
    if not is_clear(timeline):
        return timeline.enter()
    timeline.lock.holder = pthread_self()
    timeline.submitted += 1
    timeline.current = timeline.submitted
    return 0


cdef inline int use(Timeline timeline, void* resource) except -1:
    if (<Resource>resource).progress is not timeline or not timeline.current:
        return timeline.use(<Resource>resource)
    (<Resource>resource).count = timeline.current
    return 0


cdef inline int finish(Timeline timeline, int status, str doing) except -1:
    if status != RT_OK or timeline.runs_inline or timeline.lock.contended:
        return timeline.finish(status, doing)
    timeline.current = timeline.lock.holder = 0
    return 0


cdef class StreamCore(Owner):
    cdef Timeline timeline(self)


cdef inline Timeline timeline_of(StreamCore stream):
    if stream.resource is None:
        return stream.timeline()
    return <Timeline>stream.resource


# host_arrays.pxi

cdef KeepAlive keep_arrays(DeviceCore device, object arrays, uint64_t nbytes, object payload)
cdef object root_of(object array)
cdef uint64_t held_bytes(object root) except? 0
cdef bint is_plain(object array) except -1
