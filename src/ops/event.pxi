"""Events: recording, waiting and timing."""

cimport cython
from libc.stdint cimport uint32_t, uintptr_t

from rtcore._native._backend cimport (
    RT_EVENT_BLOCKING, RT_EVENT_TIMING, RT_NOT_READY, RT_OK, rt_status_is_fatal, rt_stream_options,
)
from rtcore._native._base cimport (
    start_deadline, call_backend, capture_is_open, hooks, drop, enter, finish, release, in_callback,
    intercept, intercepting, check_deadline, new, poll, process, acquire,
)

from rtcore._errors import CaptureError, ClosedError


@cython.no_gc
cdef class NativeEvent(Resource):

    cdef int dispose(self) except -1:
        # Destroying an event never waits, and timers come and go too often to wake a thread for each.
        if capture_is_open() or in_callback():
            return Resource.dispose(self)
        self.destroy_now()
        return 0

    cdef int destroy(self) except -1:
        cdef int status = RT_OK
        for native in self.spares:
            status = call_backend(self.device, self.device.table.event_destroy, native) or status
        return call_backend(self.device, self.device.table.event_destroy, self.native) or status

    cdef int query(self) except -1:
        self.owners += 1
        try:
            return call_backend(self.device, self.device.table.event_query, self.native, 0)
        finally:
            drop(self)

    cdef int elapsed_until(self, NativeEvent end, double* milliseconds) except -1:
        self.owners += 1
        end.owners += 1
        try:
            return call_backend(
                self.device, self.device.table.event_elapsed, self.native, end.native, milliseconds)
        finally:
            drop(self)
            drop(end)

    cdef int switch_to_spare(self) except -1:
        """Leaves the backend's event to those who poll it, and returns the status of getting another."""
        cdef void* fresh = NULL
        cdef int status = RT_OK
        if self.spares.empty():
            status = call_backend(self.device, self.device.table.event_create, self.flags, &fresh)
        else:
            fresh = self.spares.back()
            self.spares.pop_back()
        if status == RT_OK and self.polled == NULL:  # the task woke meanwhile
            self.spares.push_back(fresh)
        elif status == RT_OK:
            self.native, self.polled = fresh, NULL
        return status


@cython.final
@cython.no_gc
cdef class PolledRecord(Owner):
    """One record of an event, which rtcore's later records leave alone while this lives."""

    def __dealloc__(self):
        if self.resource is None:
            return
        if (<NativeEvent>self.resource).polled == <void*>self:
            (<NativeEvent>self.resource).polled = NULL
        elif (<NativeEvent>self.resource).native != self.native:
            (<NativeEvent>self.resource).spares.push_back(self.native)


cdef PolledRecord poll_record(Event event):
    """The event's latest record, for a thread to query. The caller has the event's turn."""
    cdef NativeEvent handle = event.open()
    if handle.polled != NULL and not event.exposed:
        return <PolledRecord>handle.polled
    cdef PolledRecord polled = PolledRecord.__new__(PolledRecord)
    if event.exposed:
        event = copy_record(handle)
        handle = event.open()
    polled.own(handle)
    polled.native, handle.polled = handle.native, <void*>polled
    return polled


cdef Event copy_record(NativeEvent handle):
    """Another library may record the event again at any time, and only a stream's wait fixes the record."""
    cdef DeviceCore device = handle.device
    cdef Event copy = create_event(device, False, False)
    cdef void* native = (<NativeEvent>copy.resource).native
    cdef void* stream = NULL
    cdef rt_stream_options options = rt_stream_options(0, False, NULL)
    cdef int status
    with nogil:
        status = device.table.stream_create(device.native, &options, &stream)
        if status == RT_OK:
            status = (
                device.table.stream_wait(device.native, stream, handle.native)
                or device.table.event_record(device.native, stream, native)
            )
            status = device.table.stream_destroy(device.native, stream) or status
    device.check(status, "await an event")
    return copy


cdef Event create_event(DeviceCore device, bint timing, bint blocking):
    cdef Event event = <Event>new(hooks.event)
    cdef NativeEvent handle = NativeEvent.__new__(NativeEvent)
    cdef uint32_t flags = (RT_EVENT_TIMING if timing else 0) | (RT_EVENT_BLOCKING if blocking else 0)
    device.check_usable()
    device.check(call_backend(device, device.table.event_create, flags, &handle.native), "create an event")
    handle.device, handle.lock, handle.flags = device, FairLock.__new__(FairLock), flags
    event.own(handle)
    event.device, event.timing, event.blocking = device, timing, blocking
    return event


cdef int record_event(Timeline timeline, Event event) except -1:
    cdef int status = RT_OK
    cdef NativeEvent handle = <NativeEvent>event.resource
    if handle is None:
        event.open()
    if handle.device is not timeline.device:
        raise ValueError(
            f"an event of {handle.device.label} cannot be recorded on a stream of {timeline.device.label}")
    cdef void* device = handle.device.native
    handle.owners += 1
    try:
        enter(timeline)
        try:
            acquire(handle.lock)
            try:
                if handle.polled != NULL and not event.exposed:
                    status = handle.switch_to_spare()
                if status == RT_OK:
                    # Set first, so that no other thread queries an event that is being captured.
                    event.capture, event.recorded_on = timeline.capture, timeline
                    event.recorded_count = timeline.current
                    with nogil:
                        status = handle.device.table.event_record(device, timeline.native, handle.native)
            finally:
                release(handle.lock)
        except BaseException:
            timeline.leave()
            raise
        finish(timeline, status, "record an event")
    finally:
        drop(handle)
    return 0


cdef int wait_for_event(Timeline timeline, Event event) except -1:
    cdef Deadline deadline
    cdef int status = RT_OK
    cdef NativeEvent handle = event.open()
    cdef DeviceCore device = timeline.device
    cdef bint on_host = timeline.runs_inline or handle.device.backend is not device.backend
    device.check_usable()
    if on_host and event.capture is None and not timeline.capturing():
        start_deadline(&deadline, None)
        return event.wait(&deadline)
    handle.owners += 1
    try:
        timeline.enter()
        try:
            acquire(handle.lock)
            try:
                if check_wait(timeline, event):
                    with nogil:
                        status = device.table.stream_wait(device.native, timeline.native, handle.native)
            finally:
                release(handle.lock)
        except BaseException:
            timeline.leave()
            raise
        timeline.finish(status, "wait for an event")
    finally:
        handle.drop()
    return 0


cdef bint check_wait(Timeline timeline, Event event) except -1:
    """Applies the rules that the driver enforces by invalidating a capture. False: nothing to wait for."""
    cdef Capture capture = event.capture
    if event.recorded_on is None and not event.exposed:
        return False
    if capture is None:
        if timeline.capture is not None and not event.exposed:
            raise CaptureError(
                "A capturing stream cannot wait for work outside its capture. Wait before the "
                "capture begins, "
                "or fork the other stream first with other.wait(this)."
            )
        return True
    if capture.ended:
        event.check_uncaptured()
    if (<DeviceCore>event.device).backend is not timeline.device.backend:
        raise CaptureError(
            f"A stream of {timeline.device.label} cannot join a capture on another kind of device.")
    if timeline.capture is None:
        timeline.fence()  # none can be recorded until the capture ends
        timeline.wait_for_readers()
        if capture.ended:
            raise CaptureError("The event's capture has ended, so no stream can join it.")
        timeline.skip_operation()
        if capture.foreign:
            timeline.expose()
        else:
            capture.add_member(timeline)
    elif timeline.capture is not capture and not (capture.foreign or timeline.capture.foreign):
        raise CaptureError("The event belongs to another capture, and two captures cannot be merged.")
    return True


cdef class Event(Owner):

    cdef NativeEvent open(self):
        if self.resource is None:
            raise ClosedError("The event is closed.")
        return <NativeEvent>self.resource

    cdef int check_uncaptured(self) except -1:
        if self.capture is not None:
            raise CaptureError(
                "The event was last recorded in a capture, where it only orders nodes: it never "
                "completes and "
                "has no time. Record it again outside the capture."
            )
        return 0

    cdef int fail(self, int status, str doing) except -1:
        error = (<DeviceCore>self.device).error(status, doing)
        if rt_status_is_fatal(status) and self.recorded_on is not None:
            # The stream must learn of its fault too, and that somebody has been told.
            if self.recorded_on.reached(self.recorded_count):
                self.recorded_on.report(self.recorded_count)
        raise error

    cdef bint is_reached(self) except -1:
        cdef NativeEvent handle = self.open()
        handle.device.check_usable()
        self.check_uncaptured()
        cdef int status = handle.query()
        if status != RT_OK and status != RT_NOT_READY:
            self.fail(status, "finish queued work")
        return status == RT_OK

    cdef int wait(self, Deadline* deadline) except -1:
        cdef NativeEvent handle = self.open()
        cdef DeviceCore device = handle.device
        cdef int status
        deadline.sleep_at_once = self.blocking
        handle.owners += 1
        try:
            while True:
                device.check_usable()
                self.check_uncaptured()
                status = poll(device, device.table.event_query, handle.native, deadline, NULL)
                if status != RT_NOT_READY:
                    break
                check_deadline(deadline)
            if status != RT_OK:
                self.fail(status, "finish queued work")
        finally:
            handle.drop()
        cdef Timeline timeline = self.recorded_on
        return device.flush_output(self.exposed or (timeline is not None and timeline.exposed))

    @property
    def handle(self) -> int:
        """On CUDA, the CUevent."""
        cdef NativeEvent handle = self.open()
        self.exposed = True
        return <uintptr_t>handle.native

    @property
    def closed(self) -> bool:
        """Whether `close` has been called."""
        return self.resource is None

    def close(self) -> None:
        """Destroys the event. Work that waits for it is not affected."""
        self.recorded_on = self.capture = None
        self.disown()

    def query(self) -> bool:
        """Whether the work before its latest record is done. An event that was never recorded is."""
        if process.observed and intercepting(self):
            return intercept("Event.query", self, (), None)
        return self.is_reached()

    def synchronize(self, timeout=None) -> None:
        """Waits for the work before its latest record."""
        if process.observed and intercepting(self):
            return intercept("Event.synchronize", self, (timeout,), None)
        cdef Deadline deadline
        start_deadline(&deadline, timeout)
        self.wait(&deadline)
        if self.recorded_on is not None:
            self.recorded_on.report(self.recorded_count)

    @cython.binding(False)
    def elapsed_time(self, end) -> float:
        """Milliseconds of device time from this event to `end`. Waits for both if it has to."""
        if process.observed and intercepting(self):
            return intercept("Event.elapsed_time", self, (end,), None)
        cdef Deadline deadline
        cdef double milliseconds = 0
        cdef int status
        if not isinstance(end, Event):
            raise TypeError(f"elapsed_time takes an event, not {type(end).__name__}")
        while True:
            if not (is_timed(self) and is_timed(<Event>end) and self.device is (<Event>end).device):
                check_timed(self, <Event>end)
            if process.unusual or (<DeviceCore>self.device).fault is not None:
                (<DeviceCore>self.device).check_usable()
            if (<DeviceCore>self.device).gil_hazards[0]:
                status = self.open().elapsed_until((<Event>end).open(), &milliseconds)
            else:
                status = (<DeviceCore>self.device).table.event_elapsed(
                    (<DeviceCore>self.device).native, (<NativeEvent>self.resource).native,
                    (<NativeEvent>(<Event>end).resource).native, &milliseconds,
                )
            if status == RT_OK:
                return milliseconds
            if status != RT_NOT_READY:
                (<Event>end).fail(status, "time two events")
            start_deadline(&deadline, None)
            self.wait(&deadline)
            (<Event>end).wait(&deadline)


cdef inline bint is_timed(Event event) noexcept:
    return (
        event.resource is not None and event.timing and event.capture is None
        and event.recorded_on is not None
    )


cdef int check_timed(Event start, Event end) except -1:
    cdef Event event
    for event in (start, end):
        event.open()
        event.check_uncaptured()
        if not event.timing:
            raise ValueError("an event made with timing=False has no time")
        if event.recorded_on is None and not event.exposed:
            raise ValueError("an event has no time until it is recorded")
    if start.device is not end.device:
        raise ValueError("events of two devices have no common clock")
    return 0
