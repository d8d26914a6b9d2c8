"""A backend stream with its bookkeeping: taking turns, fences, waits, bounds and late errors.

An operation is `enter()`, `use()` for each resource, one backend call, and `finish()`. No Python code
may run between the first and the last.
"""

cimport cython
from libc.stdint cimport UINT64_MAX

from rtcore._native._backend cimport (
    RT_FAULT_ENDS_DEVICE, RT_HOST_DEVICE, RT_NOT_READY, RT_NOT_SUPPORTED, RT_OK, rt_status_is_fatal,
)

import copy
from collections import deque

from rtcore._errors import CaptureError, ClosedError, Error

cdef enum:
    FENCE_INTERVAL = 256
    READER_WAIT_NS = 20_000
    # The legacy stream's answer while a stream that synchronises with it is capturing.
    CAPTURE_IMPLICIT = 906


cdef object capture_began_error():
    return CaptureError(
        "The work is on a stream that has since begun a capture, and cannot be waited for until that "
        "capture ends."
    )


@cython.final
@cython.no_gc
cdef class Capture:
    """What the work recorded so far needs, for as long as its graph lives."""

    def __cinit__(self):
        self.holds, self.objects, self.members = {}, [], []

    cdef int hold(self, Resource resource) except -1:
        resource = resource.held_by_capture(self)
        if resource not in self.holds:
            self.holds[resource] = hold(resource, None)
        return 0

    cdef int add_member(self, Timeline timeline) except -1:
        self.members.append(timeline)
        timeline.owners += 1
        timeline.capture = self
        return 0


@cython.final
@cython.no_gc
cdef class Fence:
    """An event behind a stream's first `count` operations. It is reused once no thread looks at it."""

    def __dealloc__(self):
        if self.event == NULL or process.forked or process.exiting:
            return
        if self.timeline.destroyed:
            device = self.timeline.device
            warn_if_leaked(device, call_backend(device, device.table.event_destroy, self.event))
        else:
            self.timeline.spare_events.push_back(self.event)


@cython.final
@cython.no_gc
cdef class Timeline(Progress):

    # Queuing

    cdef int enter(self) except -1:
        if process.unusual or self.submitted >= self.checkpoint or self.device.fault is not None:
            self.throttle()
        if self.lock.holder or self.exposed or self.destroyed:
            self.lock_if_open(NULL)
        else:
            self.lock.holder = pthread_self()
        if self.capture is None:
            self.submitted += 1
            self.current = self.submitted
        return 0

    cdef bint try_enter(self) noexcept:
        """`enter` for destructors: false where it would have to wait, or might land in a capture."""
        if self.lock.holder or self.exposed or self.destroyed or self.capture is not None:
            return False
        if process.unusual and in_callback():
            return False
        self.lock.holder = pthread_self()
        self.submitted += 1
        self.current = self.submitted
        return True

    cdef int use(self, Resource resource) except -1:
        if self.capture is not None:
            self.capture.hold(resource)
        elif resource.progress is self:
            resource.count = self.current
        else:
            resource.note_use(self, self.current)
        return 0

    cdef void skip_operation(self) noexcept:
        """The operation in progress joins a capture and so never runs: the work before it stands for it."""
        if self.completed + 1 == self.current:
            self.completed = self.current
        elif self.fences and (<Fence>self.fences[-1]).count + 1 == self.current:
            (<Fence>self.fences[-1]).count = self.current

    cdef void leave(self) noexcept:
        self.current = 0
        release(self.lock)

    cdef int finish(self, int status, str doing) except -1:
        self.leave()
        if status != RT_OK:
            raise self.device.error(status, doing)
        if self.runs_inline and self.capture is None:
            self.check_stream(True)
            if self.has_unreported_error and isinstance(self.error, KeyboardInterrupt):
                self.report(UINT64_MAX)
        return 0

    cdef int lock_if_open(self, Deadline* deadline) except -1:
        """Takes the turn, with `capture` up to date."""
        self.lock.acquire(deadline)
        try:
            if self.destroyed or self.detached:
                raise ClosedError("The stream is closed.")
            self.follow_foreign_capture()
        except BaseException:
            self.lock.release()
            raise
        return 0

    cdef void wait_for_readers(self) noexcept:
        """Comes before a change that a query must not overlap: a capture, or the end of the handle."""
        self.writers += 1
        while self.readers:
            with nogil:
                sleep_ns(READER_WAIT_NS)
        self.writers -= 1

    cdef void wait_for_writers(self) noexcept:
        while self.writers:
            with nogil:
                sleep_ns(READER_WAIT_NS)

    cdef int expose(self) except -1:
        """Other libraries are about to know the handle."""
        if not self.exposed:
            if not process.forked:
                self.wait_for_readers()
            self.exposed = True
            watch_for_captures(self, not (self.destroyed or self.device.traits & RT_HOST_DEVICE))
        return 0

    cdef int find_capture(self, int* active, uint64_t* id) except -1:
        """Asks whether another library is capturing it, and returns the status."""
        self.wait_for_writers()
        if self.destroyed or self.detached or (self.capture is not None and not self.capture.foreign):
            return RT_OK
        cdef int status
        self.readers += 1
        try:
            status = call_backend(self.device, self.device.table.capture_find, self.native, active, id)
        finally:
            self.readers -= 1
        note_foreign_capture(self, active[0] or status == CAPTURE_IMPLICIT)
        return RT_OK if status == RT_NOT_SUPPORTED else status

    cdef int look_for_capture(self) except -1:
        cdef int active = False
        cdef uint64_t id
        self.find_capture(&active, &id)
        return 0

    cdef int follow_foreign_capture(self) except -1:
        """If another library is capturing this stream, makes its graph own what we queue."""
        cdef int active = False, status
        cdef uint64_t id = 0
        cdef Capture capture
        if not self.exposed or (self.capture is not None and not self.capture.foreign):
            return 0
        self.device.check(self.find_capture(&active, &id), "ask whether a stream is capturing")
        if self.capture is not None and active and self.capture.id == id:
            return 0
        self.capture = None
        if active:
            capture = Capture()
            capture.foreign, capture.id = True, id
            status = call_backend(
                self.device, self.device.table.capture_attach, self.native, stop_keeping,
                keep_until_called(capture),
            )
            self.device.check(status, "join another library's capture")
            self.capture = capture
        return 0

    cdef bint capturing(self) except -1:
        cdef int active = False
        cdef uint64_t id
        if self.exposed:
            self.device.check(self.find_capture(&active, &id), "ask whether a stream is capturing")
        return active or (self.capture is not None and not self.capture.foreign)

    cdef int throttle(self) except -1:
        """The slow start of an operation: refuses, or fences and holds back a producer that is far ahead."""
        cdef Deadline deadline
        self.device.check_usable()
        if self.fault is not None:
            self.raise_fault()
        if self.submitted < self.checkpoint:
            return 0
        start_deadline(&deadline, None)
        while self.device.paused_by and self.device.paused_by != pthread_self():
            sleep_or_raise(&deadline)
        self.lock_if_open(NULL)
        self.owners += 1
        try:
            try:
                if self.capture is None:
                    self.fence()
            finally:
                self.lock.release()
            self.check_fences()
            self.collect()
            while self.is_far_ahead():
                self.wait((<Fence>self.fences[0]).count, &deadline)
        finally:
            self.drop()
        self.device.check_usable()
        if self.fault is not None:
            self.raise_fault()
        self.checkpoint = self.submitted + FENCE_INTERVAL
        return 0

    cdef bint is_far_ahead(self) noexcept:
        return len(self.fences) > 0 and (
            self.submitted - self.query_count - (<Fence>self.fences[0]).operations >= MAX_AHEAD
            or self.deferred_bytes > MAX_DEFERRED_BYTES
        )

    # Learning how far the stream has got

    cdef Fence new_fence(self):
        """One that has not been recorded."""
        cdef Fence fence = Fence.__new__(Fence)
        cdef void* event = NULL
        cdef int status
        if self.spare_events.empty():
            with nogil:
                status = self.device.table.event_create(self.device.native, 0, &event)
            self.device.check(status, "create an event")
        else:
            event = self.spare_events.back()
            self.spare_events.pop_back()
        fence.timeline, fence.event = self, event
        return fence

    cdef int fence(self) except -1:
        """Puts a fence behind all work so far. The caller has the turn, and the stream is not capturing."""
        cdef int status = RT_OK
        cdef Fence fence
        cdef uint64_t count = self.current - 1 if self.current else self.submitted
        self.unfenced_bytes = 0
        cdef uint64_t last_free = self.last_free
        if self.completed >= count or (self.fences and (<Fence>self.fences[-1]).count >= count):
            if self.fenced_free == last_free:
                return 0
        fence = Fence.__new__(Fence)
        fence.timeline, fence.count = self, count
        fence.operations = self.submitted - self.query_count
        cdef void* event = NULL
        if not self.spare_events.empty():
            event = self.spare_events.back()
            self.spare_events.pop_back()
        with nogil:
            if event == NULL:
                status = self.device.table.event_create(self.device.native, 0, &event)
            if status == RT_OK:
                fence.event = event
                status = self.device.table.event_record(self.device.native, self.native, event)
        if status != RT_OK:
            return self.apply_status(status, 0)
        # If another library has just begun a capture, querying this event would invalidate it.
        if self.exposed and self.capturing():
            return 0
        if self.fenced_free != last_free:
            self.free_fence, self.fenced_free = fence, last_free
        if self.completed < count:
            self.fences.append(fence)
        return 0

    cdef Fence find_fence(self, uint64_t count):
        """The first fence behind the first `count` operations, if there is one."""
        cdef Fence fence
        if self.fences and (<Fence>self.fences[-1]).count >= count:
            for fence in self.fences:
                if fence.count >= count:
                    return fence
        return None

    cdef Fence fence_behind(self, uint64_t count):
        """A fence behind the first `count` operations, recorded now if need be. None if they are done."""
        if self.completed < count and self.find_fence(count) is None:
            self.lock_if_open(NULL)
            self.owners += 1
            try:
                if self.capture is None:
                    self.fence()
            finally:
                self.lock.release()
                self.drop()
        if self.completed >= count:
            return None
        cdef Fence fence = self.find_fence(count)
        if fence is None:
            self.device.check_usable()
            raise capture_began_error()
        return fence

    cdef uint64_t count_so_far(self) noexcept:
        """A count that stands for all work so far, other libraries' too. It cannot fail."""
        if self.exposed and not (self.destroyed or self.detached):
            if self.capture is None or self.capture.foreign:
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
            if self.fault is None and not self.device.traits & RT_FAULT_ENDS_DEVICE:
                self.fault, self.fault_count, self.fault_reported = error, self.completed + 1, False
                self.has_unreported_error, self.checkpoint, self.reported_to = True, 0, set()
            if self.device.fault is not None or not self.permanent:
                count = UINT64_MAX
        self.completed = max(self.completed, count)
        while self.fences and (<Fence>self.fences[0]).count <= self.completed:
            self.fences.popleft()
        return 0

    cdef int check_fences(self) except -1:
        cdef Fence fence
        cdef int status = RT_OK
        while self.fences and status == RT_OK:
            fence = self.fences[0]
            status = call_backend(self.device, self.device.table.event_query, fence.event, 0)
            self.apply_status(status, fence.count)
        return 0

    cdef int check_stream(self, bint even_if_exposed) except -1:
        """Queries the stream itself, unless rtcore is capturing it. No capture of ours begins meanwhile."""
        self.wait_for_writers()
        if self.destroyed or self.detached or (self.capture is not None and not self.capture.foreign):
            return 0
        if self.exposed and not even_if_exposed:
            return 0
        cdef uint64_t count = self.current - 1 if self.current else self.submitted
        cdef int status
        self.readers += 1
        try:
            status = call_backend(self.device, self.device.table.stream_query, self.native, 0)
        finally:
            self.readers -= 1
        return self.apply_status(status, count)

    cdef bint reached(self, uint64_t count) except -1:
        """Whether the first `count` operations are known to be done, after a look that does not wait."""
        if self.device.fault is not None:
            self.completed = UINT64_MAX
        if self.completed < count:
            self.check_fences()
        if self.completed >= count or (self.fences and (<Fence>self.fences[-1]).count >= count):
            return self.completed >= count
        if not self.capturing():
            self.check_stream(True)
        return self.completed >= count

    cdef int poll(self) except -1:
        if self.deferred.empty():
            return 0
        if self.device.fault is not None:
            self.completed = UINT64_MAX
            return 0
        self.check_fences()
        if self.completed >= self.submitted or self.capturing():
            return 0
        # Another library may begin a capture at any time: a query would break it, and a record does not.
        self.check_stream(False)
        if self.lock.holder or self.deferred.empty() or self.destroyed or self.detached:
            return 0
        if self.capture is not None and not self.capture.foreign:
            return 0
        if self.fences and (<Fence>self.fences[-1]).count >= ~self.deferred.top().first:
            return 0
        self.lock.holder = pthread_self()
        self.owners += 1
        try:
            self.fence()
        finally:
            self.lock.release()
            self.drop()
        return 0

    cdef uint64_t count_for_wait(self) except 0:
        """A count that stands for all work so far, other libraries' too, and takes a query to reach."""
        self.device.check_usable()
        if self.capturing():
            raise CaptureError(
                "A capturing stream cannot be waited on or queried, as its work is recorded and not run. "
                "End the capture and launch the graph first."
            )
        if not self.detached:
            self.submitted += 1
            self.query_count += 1
        return self.submitted

    cdef int wait(self, uint64_t count, Deadline* deadline) except -1:
        """Waits for the first `count` operations. A fault of this stream alone is left for `report`."""
        cdef Fence fence
        self.owners += 1
        try:
            while self.completed < count and self.device.fault is None:
                fence = self.find_fence(count)
                if fence is not None:
                    self.apply_status(
                        poll(self.device, self.device.table.event_query, fence.event, deadline, NULL),
                        fence.count,
                    )
                elif self.lock.try_acquire(deadline):
                    try:
                        self.wait_on_stream(count, deadline)
                    finally:
                        self.lock.release()
                if self.completed < count:
                    self.check_fences()
                    self.collect()
                if self.completed < count:
                    check_deadline(deadline)
        finally:
            self.drop()
        self.collect()
        self.device.check_usable()
        return self.device.flush_output(self.exposed)

    cdef int confirm_frees(self, Deadline* deadline) except -1:
        """Waits for its stream-ordered frees, so that the backend can give their memory to anybody."""
        cdef int status = RT_NOT_READY
        if self.fenced_free != self.last_free and not self.destroyed:
            self.owners += 1
            try:
                self.lock_if_open(NULL)
                try:
                    if self.capture is None:
                        self.fence()
                finally:
                    self.lock.release()
            finally:
                self.drop()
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

    cdef int wait_on_stream(self, uint64_t count, Deadline* deadline) except -1:
        """Polls the stream itself, which saves a record, until another thread wants to queue on it."""
        cdef uint64_t covered = self.submitted
        cdef int status
        if self.completed >= count or (self.fences and (<Fence>self.fences[-1]).count >= count):
            return 0
        if self.capturing():
            raise capture_began_error()
        status = poll(
            self.device, self.device.table.stream_query, self.native, deadline, &self.lock.contended)
        self.apply_status(status, covered)
        if status == RT_NOT_READY and self.lock.contended:
            self.fence()
        return 0

    # Errors that come after the call that caused them

    cdef int fail_call(self, object error, uint64_t count) except -1:
        if self.error is None:
            self.error, self.error_count, self.later_errors = error, count, 0
        elif isinstance(error, KeyboardInterrupt):
            error.__context__, self.error = self.error, error
        else:
            self.later_errors += 1
        self.has_unreported_error = True
        return 0

    cdef int report(self, uint64_t count) except -1:
        """Raises, once, what went wrong in the first `count` operations."""
        if not self.has_unreported_error:
            return 0
        if self.error is not None and self.error_count <= count:
            error, self.error = self.error, None
            self.has_unreported_error = self.fault is not None and not self.fault_reported
            if self.later_errors:
                error.add_note(f"{self.later_errors} later call(s) on this stream failed too.")
            try:
                raise error
            finally:
                error = None
        if self.fault is not None and not self.fault_reported and self.fault_count <= count:
            self.raise_fault()
        return 0

    cdef int raise_fault(self) except -1:
        fault = copy.copy(self.fault)
        self.fault_reported = True
        self.has_unreported_error = self.error is not None
        # A device has one default stream for good, so that one starts afresh.
        if self.permanent:
            if call_backend(self.device, self.device.table.stream_recover, self.native) == RT_OK:
                self.fault = self.reported_to = None
        raise fault

    # As a resource, a stream is used by its own work

    cdef int retire(self) except -1:
        if self.destroyed:
            return 0
        if self.borrowed:
            self.try_detach()
        elif self.exposed:
            self.submitted += 1
        return self.dispose_when_idle()

    cdef int try_detach(self) except -1:
        """Fences a borrowed stream's work, as its owner may destroy it from now on."""
        if self.detached or self.lock.holder or in_callback():
            return 0
        self.lock.holder = pthread_self()
        try:
            return self.detach()
        finally:
            self.lock.release()

    cdef int detach(self) except -1:
        """The caller has the turn. If it cannot be done now, the stream stays in use until later."""
        try:
            if self.detached or self.capturing():
                return 0
            self.fence()
        except Error:
            pass
        self.wait_for_readers()
        self.detached = self.completed >= self.submitted or self.find_fence(self.submitted) is not None
        return note_foreign_capture(self, False) if self.detached else 0

    cdef bint pending(self) noexcept:
        self.count = self.submitted
        self.progress = self if self.completed < self.submitted else None
        return self.progress is not None

    cdef int dispose(self) except -1:
        self.destroyed = True
        self.device.timelines.discard(self)
        watch_for_captures(self, False)
        if self.has_unreported_error:
            self.device.failed_timelines.append(self)
        return Progress.dispose(self)

    cdef int destroy(self) except -1:
        cdef int status = RT_OK
        cdef void* event
        self.wait_for_readers()
        self.fences.clear()
        self.spare_allocation = self.free_fence = None
        if self.reported_to:  # they name this timeline, so would otherwise never die
            self.reported_to.clear()
        self.capture = None
        with nogil:
            for event in self.spare_events:
                status = self.device.table.event_destroy(self.device.native, event) or status
            if not self.borrowed:
                status = self.device.table.stream_destroy(self.device.native, self.native) or status
        self.spare_events.clear()
        self.executor = None
        return status


cdef class StreamCore(Owner):
    """What every layer needs of a stream."""

    cdef Timeline timeline(self):
        if self.resource is None:
            raise ClosedError("The stream is closed.")
        return <Timeline>self.resource


cdef Timeline new_timeline(DeviceCore device, object executor):
    cdef Timeline timeline = Timeline.__new__(Timeline)
    device.check_usable()
    timeline.device, timeline.executor = device, executor
    timeline.lock, timeline.fences, timeline.checkpoint = FairLock.__new__(FairLock), deque(), FENCE_INTERVAL
    return timeline


cdef Timeline borrow_timeline(DeviceCore device, void* native, object owner):
    cdef Timeline timeline = new_timeline(device, owner)
    timeline.native, timeline.borrowed = native, True
    timeline.expose()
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


cdef int check_for_fault(DeviceCore device) except -1:
    """Raises the device's fault, for a wait that has no work of its own to ask about."""
    cdef int status
    device.check_usable()
    if device.traits & RT_FAULT_ENDS_DEVICE:
        status = call_backend(device, device.table.stream_query, (<Timeline>device.internal).native, 0)
        if status != RT_NOT_READY:
            device.check(status, "finish queued work")
    return 0


cdef int wait_for_uses(Resource resource, Deadline* deadline) except -1:
    cdef Timeline timeline
    check_for_fault(resource.device)
    uses = resource.uses()
    cdef tuple already_reported = ()  # before this wait began: those that are under way together all raise
    for timeline, _ in uses:
        if was_reported(timeline, resource):
            already_reported += (timeline,)
    for timeline, count in uses:
        timeline.wait(count, deadline)
    for timeline, count in uses:
        report_to_user(timeline, count, resource, timeline in already_reported)
    return 0


cdef inline bint was_reported(Timeline timeline, Resource resource) except -1:
    return timeline.reported_to is not None and resource in timeline.reported_to


cdef int report_to_user(Timeline timeline, uint64_t count, Resource resource, bint already_reported) except -1:
    """Each resource whose work a fault dropped says so once, whoever else has been told."""
    cdef bint dropped = timeline.fault is not None and count >= timeline.fault_count
    if dropped:
        timeline.reported_to.add(resource)
    timeline.report(count)
    if dropped and not already_reported and timeline.fault is not None:
        timeline.raise_fault()
    return 0


cdef bint uses_done(Resource resource) except -1:
    cdef Timeline timeline
    cdef bint done = True
    check_for_fault(resource.device)
    for timeline, count in resource.uses():
        if timeline.reached(count):
            timeline.collect()
            timeline.device.check_usable()
            if timeline.fault is not None:
                report_to_user(timeline, count, resource, was_reported(timeline, resource))
        else:
            done = False
    return done
