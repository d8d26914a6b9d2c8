"""A backend's stream with its bookkeeping: counts, fences, waits, deferred releases and its life cycle."""

cimport cython
from cpython.object cimport Py_SIZE
from cpython.ref cimport Py_DECREF, Py_INCREF
from libc.stdint cimport UINT64_MAX

from rtcore._native._backend cimport (
    RT_FAULT_ENDS_DEVICE, RT_HOST_DEVICE, RT_NOT_READY, RT_NOT_SUPPORTED, RT_OK, rt_status_is_fatal,
    rt_stream_options,
)

from collections import deque

from rtcore._errors import CaptureError, ClosedError, Error

cdef enum:
    # A fence is recorded after this many operations, or once the release of this many bytes is deferred.
    FENCE_INTERVAL = 256
    FENCE_BYTES = 16 << 20
    # A producer waits when it is this many operations ahead, or its stream alone holds this many bytes.
    MAX_AHEAD = 4096
    MAX_DEFERRED_BYTES = 256 << 20


cdef object capture_began_error():
    return CaptureError(
        "The work is on a stream that has since begun a capture, and cannot be waited for until that "
        "capture ends."
    )


cdef inline bint has_fences(Timeline timeline) noexcept:
    """It makes no call, since after a long wait each call is likely to miss the processor's caches."""
    return Py_SIZE(timeline.fences) > 0


@cython.final
@cython.no_gc
cdef class Fence:
    """An event behind a stream's first `count` operations. It is reused once no thread looks at it."""

    def __dealloc__(self):
        if self.event == NULL or process.forked or process.exiting:
            return
        if self.timeline.phase == DESTROYED:
            device = self.timeline.device
            warn_if_leaked(device, call_backend(device, device.table.event_destroy, self.event))
        else:
            self.timeline.spare_events.push_back(self.event)


@cython.final
@cython.no_gc
cdef class Timeline(LockedResource):

    # The slow paths of an operation

    cdef int lock_if_open(self) except -1:
        """Takes the lock, with `capture` up to date and any lazy fence recorded."""
        acquire(self.lock)
        try:
            if self.phase >= DETACHED:
                raise ClosedError("The stream is closed.")
            follow_foreign_capture(self)
            return self.fence() if self.slow_reasons & FENCE_FIRST and self.capture is None else 0
        except BaseException:
            release(self.lock)
            raise

    cdef int begin_slowly(self) except -1:
        if process.unusual or self.device.fault is not None:
            self.device.check_usable()
        if self.slow_reasons & ~FENCE_FIRST or self.submitted >= self.next_fence_at:
            self.throttle()
        return lock_and_count(self)

    cdef int end_slowly(self, int status, str doing) except -1:
        if status != RT_OK:
            raise self.device.error(status, doing)
        if self.capture is None:  # the work has run, inline
            query_stream(self, True)
            if self.errors.unreported and isinstance(self.errors.call_error, KeyboardInterrupt):
                report(self, UINT64_MAX)
        return 0

    cdef int use_slowly(self, Resource resource) except -1:
        if self.capture is not None:
            return self.capture.hold(resource)
        resource.note_use(self, self.current)
        return 0

    cdef int throttle(self) except -1:
        """Records a fence, and holds back a producer that is far ahead."""
        cdef Deadline deadline
        raise_if_faulted(self)
        start_deadline(&deadline, None)
        while self.device.paused_by and self.device.paused_by != current_thread_id():
            sleep_or_raise(&deadline)
        self.slow_reasons &= ~PAUSED
        add_owner(self)
        try:
            self.fence_unless_capturing()
            self.check_fences()
            self.collect()
            while self.is_far_ahead():
                self.wait((<Fence>self.fences[0]).count, &deadline)
        finally:
            drop_owner(self)
        self.device.check_usable()
        raise_if_faulted(self)
        self.slow_reasons &= ~FENCE_DUE
        self.next_fence_at = self.submitted + FENCE_INTERVAL
        return 0

    cdef bint is_far_ahead(self) noexcept:
        return has_fences(self) and (
            self.submitted - self.query_count - (<Fence>self.fences[0]).operations >= MAX_AHEAD
            or self.deferred_bytes > MAX_DEFERRED_BYTES
        )

    # Other libraries

    cdef int share(self) except -1:
        """Other libraries are about to know the handle."""
        if self.origin == OWNED:
            self.record_lazy_fence()
            if not process.forked:
                wait_for_readers(self)
            self.origin = SHARED
        if self.phase < DETACHED and not self.device.traits & RT_HOST_DEVICE:
            capturable.add(self)
        return 0

    cdef bint capturing(self) except -1:
        cdef int active = False
        cdef uint64_t id
        if self.origin != OWNED:
            self.device.check(find_capture(self, &active, &id), "ask whether a stream is capturing")
        return active or in_own_capture(self)

    # Fences

    cdef Fence new_fence(self):
        """One that has not been recorded."""
        cdef Fence fence = Fence.__new__(Fence)
        self.device.check(assign_event(self, fence), "create an event")
        return fence

    cdef int fence(self) except -1:
        """Puts a fence behind all work so far. The caller has the lock, and the stream is not capturing."""
        cdef uint64_t count = self.current - 1 if self.current else self.submitted, last_free = self.last_free
        self.unfenced_bytes = 0
        if self.is_fenced(count) and self.fenced_free == last_free:
            self.slow_reasons &= ~FENCE_FIRST
            return 0
        cdef Fence fence = Fence.__new__(Fence)
        fence.count, fence.operations = count, self.submitted - self.query_count
        cdef int status = assign_event(self, fence)
        if status == RT_OK:
            with nogil:
                status = self.device.table.event_record(self.device.native, self.native, fence.event)
        if status != RT_OK:
            return self.apply_status(status, 0)
        self.slow_reasons &= ~FENCE_FIRST
        # If another library has just begun a capture, querying this event would invalidate it.
        if self.origin != OWNED and self.capturing():
            return 0
        if self.fenced_free != last_free:
            self.free_fence, self.fenced_free = fence, last_free
        if self.completed < count:
            self.fences.append(fence)
        return 0

    cdef int fence_unless_capturing(self) except -1:
        add_owner(self)
        try:
            self.lock_if_open()
            try:
                return self.fence() if self.capture is None else 0
            finally:
                release(self.lock)
        finally:
            drop_owner(self)

    cdef int fence_lazily(self) except -1:
        """Puts a fence behind all work so far once more is queued, so a wait that comes first saves it."""
        if self.origin != OWNED or self.lock.holder or self.capture is not None:
            return self.fence_unless_capturing()
        self.slow_reasons |= FENCE_FIRST
        return 0

    cdef int record_lazy_fence(self) except -1:
        """For whoever is about to queue work on the native stream outside an operation."""
        if self.slow_reasons & FENCE_FIRST and not process.unusual and self.device.fault is None:
            self.fence_unless_capturing()
        return 0

    cdef void extend_fence(self, uint64_t count) noexcept:
        """For a count that queued nothing: a fence behind the count before it serves for it too."""
        if has_fences(self) and (<Fence>self.fences[-1]).count + 1 == count:
            (<Fence>self.fences[-1]).count = count

    cdef bint is_fenced(self, uint64_t count) noexcept:
        """Whether the first `count` operations are done, or have a fence behind them."""
        return self.completed >= count or (has_fences(self) and (<Fence>self.fences[-1]).count >= count)

    cdef Fence find_fence(self, uint64_t count):
        """The first fence behind the first `count` operations, if there is one."""
        cdef Fence fence
        if self.is_fenced(count):
            for fence in self.fences:
                if fence.count >= count:
                    return fence
        return None

    cdef Fence fence_behind(self, uint64_t count):
        """A fence behind the first `count` operations, recorded now if need be. None if they are done."""
        if not self.is_fenced(count):
            fence_if_open(self)
        if not self.is_fenced(count):
            self.device.check_usable()
            raise capture_began_error()
        return None if self.completed >= count else self.find_fence(count)

    # Learning how far the stream has got

    cdef uint64_t count_so_far(self) noexcept:
        """A count that stands for all work so far, other libraries' too. It cannot fail."""
        if self.origin != OWNED and self.phase < DETACHED and not in_own_capture(self):
            self.submitted += 1
            self.query_count += 1
        return self.submitted

    cdef uint64_t count_for_wait(self) except? 0:
        """As `count_so_far`, but it always takes a query to reach, and a capture refuses it."""
        self.device.check_usable()
        if self.capturing():
            raise CaptureError(
                "A capturing stream cannot be waited on or queried, as its work is recorded and not run. "
                "End the capture and launch the graph first."
            )
        if self.phase < DETACHED:
            self.submitted += 1
            self.query_count += 1
        return self.submitted

    cdef int apply_status(self, int status, uint64_t count) except -1:
        """Takes in the answer to a query about the first `count` operations."""
        if status == RT_NOT_READY:
            return 0
        if status != RT_OK:
            error = self.device.error(status, "finish queued work")
            if not rt_status_is_fatal(status):
                raise error
            if not self.device.traits & RT_FAULT_ENDS_DEVICE:
                add_fault(self, error)
            if self.device.fault is not None or not self.is_default:
                count = UINT64_MAX
        self.completed = max(self.completed, count)
        while has_fences(self) and (<Fence>self.fences[0]).count <= self.completed:
            self.fences.popleft()
        if DEBUG:
            check_invariants(self)
        return 0

    cdef int check_fences(self) except -1:
        cdef Fence fence
        cdef int status = RT_OK
        while has_fences(self) and status == RT_OK:
            fence = self.fences[0]
            status = call_backend(self.device, self.device.table.event_query, fence.event, 0)
            self.apply_status(status, fence.count)
        return 0

    cdef bint reached(self, uint64_t count) except -1:
        """Whether the first `count` operations are known to be done, after a query."""
        if self.device.fault is not None:
            self.completed = UINT64_MAX
        if self.completed < count:
            self.check_fences()
        if not (self.is_fenced(count) or self.capturing()):
            query_stream(self, True)
        return self.completed >= count

    cdef int wait(self, uint64_t count, Deadline* deadline) except -1:
        """Waits for the first `count` operations. A fault of this stream alone is left for `report`."""
        cdef Fence fence
        cdef int status
        add_owner(self)
        try:
            while self.completed < count and self.device.fault is None:
                fence = self.find_fence(count)
                if fence is not None:
                    status = poll(self.device, self.device.table.event_query, fence.event, deadline, NULL)
                    self.apply_status(status, fence.count)
                elif self.lock.try_acquire(deadline):
                    try:
                        self.wait_on_stream(count, deadline)
                    finally:
                        release(self.lock)
                if self.completed < count:
                    self.check_fences()
                    self.collect()
                if self.completed < count:
                    check_deadline(deadline)
        finally:
            drop_owner(self)
        self.collect()
        self.device.check_usable()
        return self.device.flush_output(self.origin != OWNED)

    cdef int wait_on_stream(self, uint64_t count, Deadline* deadline) except -1:
        """Polls the stream itself, which saves a record, until another thread wants to queue on it."""
        cdef uint64_t covered = self.submitted
        cdef int status
        if self.is_fenced(count):
            return 0
        if self.capturing():
            raise capture_began_error()
        status = poll(
            self.device, self.device.table.stream_query, self.native, deadline, &self.lock.contended)
        self.apply_status(status, covered)
        if status == RT_NOT_READY and self.lock.contended:
            self.fence()
        return 0

    cdef int confirm_frees(self, Deadline* deadline) except -1:
        """Waits for its stream-ordered frees, so that the backend can give their memory to anybody."""
        cdef int status = RT_NOT_READY
        if self.fenced_free != self.last_free and self.phase < DETACHED:
            fence_if_open(self)
        cdef Fence fence = self.free_fence
        if fence is None:
            return 0
        while status == RT_NOT_READY:
            check_deadline(deadline)
            status = poll(self.device, self.device.table.event_query, fence.event, deadline, NULL)
        self.apply_status(status, fence.count)
        if status == RT_OK:
            with nogil:
                status = self.device.table.event_synchronize(self.device.native, fence.event)
            self.apply_status(RT_OK if status == RT_NOT_SUPPORTED else status, 0)
        if self.free_fence is fence:
            self.free_fence = None
        self.collect()
        return self.device.check_usable()

    # Releases that wait for its work

    cdef int defer_release(self, Resource resource, uint64_t count) except -1:
        if self.deferred.empty():
            deferring.add(self)
            reaper.wake()
        Py_INCREF(resource)
        # The queue yields its greatest key first.
        self.deferred.push(pair[uint64_t, uintptr_t](~count, <uintptr_t><PyObject*>resource))
        self.deferred_bytes += resource.nbytes
        self.unfenced_bytes += resource.nbytes
        if self.unfenced_bytes >= FENCE_BYTES or self.deferred_bytes > MAX_DEFERRED_BYTES:
            self.slow_reasons |= FENCE_DUE
        return 0

    cdef uint64_t first_deferred(self) noexcept:
        """The count that the earliest deferred release waits for. There must be one."""
        return ~self.deferred.top().first

    cdef int collect(self) except -1:
        """Lets go of what finished work held. That can run any finalizer, so hold no lock."""
        cdef Resource resource
        while not self.deferred.empty() and self.first_deferred() <= self.completed:
            resource = <Resource><PyObject*>self.deferred.top().second
            self.deferred.pop()
            Py_DECREF(resource)
            self.deferred_bytes -= resource.nbytes
            if self.deferred.empty():
                deferring.discard(self)
            resource.dispose_when_idle()
            resource = None  # its death can let other threads in, so must not come between a top and a pop
        return 0

    cdef int check_deferred(self) except -1:
        """Finds out, without waiting, whether deferred releases are due, or sees that a later call can."""
        if self.deferred.empty():
            return 0
        if self.device.fault is not None:
            self.completed = UINT64_MAX
            return 0
        self.check_fences()
        if self.completed >= self.submitted or self.capturing():
            return 0
        # Another library may begin a capture at any time: a query would break it, and a record does not.
        query_stream(self, False)
        if self.lock.holder or self.deferred.empty() or self.phase >= DETACHED or in_own_capture(self):
            return 0
        if has_fences(self) and (<Fence>self.fences[-1]).count >= self.first_deferred():
            return 0
        lock_resource(self)
        try:
            return self.fence()
        finally:
            unlock_resource(self)

    # As a resource, a stream is used by its own work

    cdef int retire(self) except -1:
        if self.phase == DESTROYED:
            return 0
        if self.phase == OPEN:
            self.phase = DRAINING
        if self.origin == SHARED and self.phase < DETACHED:
            self.submitted += 1
        elif self.origin == BORROWED and not self.lock.holder:
            self.detach()
        return self.dispose_when_idle()

    cdef int detach(self) except -1:
        """Fences a borrowed stream's work, as its owner may destroy it from now on.

        In a callback or a capture that cannot be done, and the handle stays in use until its work is.
        """
        if in_callback():
            return 0
        acquire(self.lock)
        try:
            wait_for_readers(self)
            # While the backend is called, another thread may take a count, or wrap the stream again.
            while self.phase < DETACHED and not self.wrappers:
                if self.is_fenced(self.submitted):
                    give_up_handle(self, DETACHED)
                elif self.capturing():
                    break
                else:
                    self.fence()
                    wait_for_readers(self)
        except Error:
            pass
        finally:
            release(self.lock)
        return 0

    cdef int detach_in_capture(self) except -1:
        """Gives up one of rtcore's own streams whose capture only its destruction can end."""
        # The capture began behind a fence, and later counts queued nothing.
        if has_fences(self):
            (<Fence>self.fences[-1]).count = self.submitted
        else:
            self.completed = max(self.completed, self.submitted)
        return give_up_handle(self, DETACHED)

    cdef bint pending(self) noexcept:
        self.count = self.submitted
        self.used_on = self if self.completed < self.submitted else None
        return self.used_on is not None

    cdef int dispose(self) except -1:
        give_up_handle(self, DESTROYED)
        self.device.timelines.discard(self)
        if self.errors.unreported:
            self.device.failed_timelines.append(self)
        return Resource.dispose(self)

    cdef int destroy(self) except -1:
        cdef int status = RT_OK
        cdef void* event
        wait_for_readers(self)
        self.fences.clear()
        self.free_fence = self.capture = None
        if self.errors.reported_to:  # they name this timeline, so would otherwise never die
            self.errors.reported_to.clear()
        with nogil:
            for event in self.spare_events:
                status = self.device.table.event_destroy(self.device.native, event) or status
            if self.origin != BORROWED:
                status = self.device.table.stream_destroy(self.device.native, self.native) or status
        self.spare_events.clear()
        self.executor = None
        return status


cdef int fence_if_open(Timeline timeline) except -1:
    """For a wait that does not own the stream. If another thread closes it meanwhile, that fences it."""
    try:
        timeline.fence_unless_capturing()
    except ClosedError:
        if timeline.phase < DETACHED:
            raise
    return 0


cdef int assign_event(Timeline timeline, Fence fence) except -1:
    """Gives a new fence its event, and returns the status."""
    cdef void* event = NULL
    cdef int status = RT_OK
    if timeline.spare_events.empty():
        with nogil:
            status = timeline.device.table.event_create(timeline.device.native, 0, &event)
    else:
        event = timeline.spare_events.back()
        timeline.spare_events.pop_back()
    if status == RT_OK:
        fence.timeline, fence.event = timeline, event
    return status


cdef int give_up_handle(Timeline timeline, Phase phase) except -1:
    timeline.phase = phase
    capturable.discard(timeline)
    if DEBUG:
        check_invariants(timeline)
    return note_foreign_capture(timeline, False)


# A query takes no lock, as the lock's holder may be blocked. It counts as a reader instead, and whatever it
# must not overlap, which is the start of a capture or the end of the handle, waits for the readers.

cdef bint begin_reading(Timeline timeline) noexcept:
    """False if the handle may not be asked about. Otherwise the caller must take one from `readers`."""
    while timeline.writers:
        with nogil:
            sleep_ns(READER_WAIT_NS)
    if timeline.phase >= DETACHED or in_own_capture(timeline):
        return False
    timeline.readers += 1
    return True


cdef void wait_for_readers(Timeline timeline) noexcept:
    timeline.writers += 1
    while timeline.readers:
        with nogil:
            sleep_ns(READER_WAIT_NS)
    timeline.writers -= 1


cdef int query_stream(Timeline timeline, bint even_if_shared) except -1:
    cdef int status = RT_NOT_READY
    if not begin_reading(timeline):
        return 0
    cdef uint64_t count = timeline.current - 1 if timeline.current else timeline.submitted
    try:
        if even_if_shared or timeline.origin == OWNED:
            status = call_backend(timeline.device, timeline.device.table.stream_query, timeline.native, 0)
    finally:
        timeline.readers -= 1
    return timeline.apply_status(status, count)


cdef Timeline new_timeline(DeviceCore device, object executor):
    cdef Timeline timeline = Timeline.__new__(Timeline)
    device.check_usable()
    timeline.device, timeline.executor = device, executor
    timeline.errors = StreamErrors.__new__(StreamErrors)
    timeline.fences, timeline.next_fence_at = deque(), FENCE_INTERVAL
    return timeline


cdef Timeline borrow_timeline(DeviceCore device, void* native, object owner):
    cdef Timeline timeline = new_timeline(device, owner)
    timeline.native, timeline.origin = native, BORROWED
    timeline.share()
    device.timelines.add(timeline)
    return timeline


cdef Timeline open_timeline(DeviceCore device, rt_stream_options* options, object executor):
    cdef int status
    cdef Timeline timeline = new_timeline(device, executor)
    timeline.runs_inline = options.run_inline
    with nogil:
        status = device.table.stream_create(device.native, options, &timeline.native)
    device.check(status, "create a stream")
    device.timelines.add(timeline)
    return timeline
