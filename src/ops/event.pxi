"""Events: recording, waiting and timing."""

cimport cython
from libc.stdint cimport uint32_t, uintptr_t

from rtcore._native._backend cimport (
    RT_EVENT_BLOCKING, RT_EVENT_TIMING, RT_NOT_READY, RT_OK, RT_QUERIES_CAN_SLEEP, RT_RELEASES_ARE_SAFE,
    rt_status_is_fatal, rt_stream_options,
)
from rtcore._native._base cimport (
    OWNED, READER_WAIT_NS, Capture, Deadline, DeviceCore, Flag, LockedResource, Operation, Owner, Resource,
    StreamCore, Timeline, add_owner, begin_operation, call_backend, check_deadline, checked_timeline,
    cold_path, drop_owner, end_operation, hooks, lock_resource, new, own, perform, poll, process, report,
    sleep_ns, start_deadline, timeline_of, unlock_resource,
)

from rtcore._errors import CaptureError, ClosedError


@cython.no_gc
cdef class DriverHandle(LockedResource):
    """Destroying it waits for no work, and such handles come and go too often to wake a thread for each."""

    cdef int dispose(self) except -1:
        if self.device.traits & RT_RELEASES_ARE_SAFE:
            return Resource.dispose(self)
        return self.destroy_here_if_safe()


@cython.no_gc
cdef class NativeEvent(DriverHandle):

    cdef int destroy(self) except -1:
        cdef int status = RT_OK
        for native in self.spares:
            status = call_backend(self.device, self.device.table.event_destroy, native) or status
        return call_backend(self.device, self.device.table.event_destroy, self.native) or status

    cdef int query(self) except -1:
        begin_reading(self)
        try:
            return call_backend(self.device, self.device.table.event_query, self.native, 0)
        finally:
            end_reading(self)

    cdef int poll(self, Deadline* deadline) except -1:
        # A backend that sleeps would have to wake often to see the flag, so there a capture waits a slice.
        cdef Flag* stop = <Flag*>NULL if self.device.traits & RT_QUERIES_CAN_SLEEP else &self.captured
        begin_reading(self)
        try:
            return poll(self.device, self.device.table.event_query, self.native, deadline, stop)
        finally:
            end_reading(self)

    cdef int elapsed_until(self, NativeEvent end, double* milliseconds) except -1:
        begin_reading(self)
        begin_reading(end)
        try:
            return call_backend(
                self.device, self.device.table.event_elapsed, self.native, end.native, milliseconds)
        finally:
            end_reading(self)
            end_reading(end)

    cdef void mark_captured(self) noexcept:
        self.captured = True
        while self.readers:
            with nogil:
                sleep_ns(READER_WAIT_NS)


# A query takes no lock. It counts as a reader instead, and a record in a capture waits for the readers.

cdef inline void begin_reading(NativeEvent handle) noexcept:
    add_owner(handle)
    handle.readers += 1


cdef inline void end_reading(NativeEvent handle) noexcept:
    handle.readers -= 1
    drop_owner(handle)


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
    """The event's latest record, for a thread to query. The caller has the event's lock."""
    cdef NativeEvent handle = event.open()
    if handle.polled != NULL and not event.exposed:
        return <PolledRecord>handle.polled
    cdef PolledRecord polled = PolledRecord.__new__(PolledRecord)
    if event.exposed:
        event = snapshot_record(handle)
        handle = event.open()
    own(polled, handle)
    polled.native, handle.polled = handle.native, <void*>polled
    return polled


cdef Event snapshot_record(NativeEvent handle):
    """Another library may record the event again at any time, and only a stream's wait fixes the record."""
    cdef DeviceCore device = handle.device
    cdef Event snapshot = create_event(device, False, False)
    cdef void* native = (<NativeEvent>snapshot.resource).native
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
    return snapshot


cdef Event create_event(DeviceCore device, bint timing, bint blocking):
    cdef Event event = <Event>new(hooks.event)
    cdef NativeEvent handle = NativeEvent.__new__(NativeEvent)
    cdef uint32_t flags = (RT_EVENT_TIMING if timing else 0) | (RT_EVENT_BLOCKING if blocking else 0)
    device.check_usable()
    device.check(call_backend(device, device.table.event_create, flags, &handle.native), "create an event")
    handle.device, handle.flags = device, flags
    own(event, handle)
    event.device, event.timing, event.blocking = device, timing, blocking
    return event


cdef inline object record(StreamCore stream, object event):
    if process.observed:
        cold_path()
        return perform(describe_record(stream, event))
    return queue_record(stream, event)


cdef Operation describe_record(StreamCore stream, object event):
    return Operation(
        "record", "Stream.record", lambda: queue_record(stream, event), stream=stream, label="record")


cdef inline object queue_record(StreamCore stream, object event):
    cdef Timeline timeline = timeline_of(stream)
    cdef int status = RT_OK
    if type(event) is not hooks.event or (<Event>event).device is not timeline.device:
        cold_path()
        event = check_recordable(timeline, event)
    begin_operation(timeline)
    try:
        status = record_event(timeline, <Event>event)
    finally:
        end_operation(timeline, status, "record an event")
    return event


cdef Event check_recordable(Timeline timeline, object event):
    if event is None:
        return create_event(timeline.device, True, False)
    if not isinstance(event, Event):
        raise TypeError(f"record takes an event, not {type(event).__name__}")
    cdef DeviceCore device = (<Event>event).open().device
    if device is not timeline.device:
        raise ValueError(
            f"an event of {device.label} cannot be recorded on a stream of {timeline.device.label}")
    return <Event>event


cdef inline int record_event(Timeline timeline, Event event) except -1:
    """Inside an operation, records an event of the stream's device, and returns the status."""
    cdef int status = RT_OK
    cdef NativeEvent handle = <NativeEvent>event.resource
    if handle is None:
        cold_path()
        event.open()
    lock_resource(handle)
    try:
        if event.recorded_on is not timeline:
            cold_path()
            event.recorded_on = timeline
        event.recorded_count = timeline.current
        # A query of a captured event invalidates the capture, so the mark comes first and goes last.
        if timeline.capture is not None:
            cold_path()
            event.capture = timeline.capture
            handle.mark_captured()
        if handle.polled != NULL and not event.exposed:
            cold_path()
            status = record_on_spare(timeline, event, handle)
        else:
            status = record_native(timeline, handle.native)
        if event.capture is not timeline.capture:
            cold_path()
            event.capture, handle.captured = None, timeline.capture is not None
    finally:
        unlock_resource(handle)
    return status


cdef inline int record_native(Timeline timeline, void* native) except -1:
    with nogil:
        return timeline.device.table.event_record(timeline.device.native, timeline.native, native)


cdef int record_on_spare(Timeline timeline, Event event, NativeEvent handle) except -1:
    """Leaves the backend's event to those who poll it. The spare looks finished until it is recorded."""
    cdef void* spare = NULL
    cdef int status
    if handle.spares.empty():
        status = call_backend(handle.device, handle.device.table.event_create, handle.flags, &spare)
        if status != RT_OK:
            return status
    else:
        spare = handle.spares.back()
        handle.spares.pop_back()
    status = record_native(timeline, spare)
    if status != RT_OK or event.exposed:  # another thread may have read the handle meanwhile
        handle.spares.push_back(spare)
        return status or record_native(timeline, handle.native)
    if handle.polled == NULL:  # the task woke meanwhile
        handle.spares.push_back(handle.native)
    handle.native, handle.polled = spare, NULL
    return RT_OK


cdef int wait(StreamCore stream, object awaited) except -1:
    if process.observed:
        perform(describe_wait(stream, awaited))
        return 0
    return queue_wait(stream.timeline(), awaited)


cdef Operation describe_wait(StreamCore stream, object awaited):
    return Operation(
        "order", "Stream.wait", lambda: queue_wait(stream.timeline(), awaited),
        stream=stream, subjects=(awaited,), label="wait",
    )


cdef int queue_wait(Timeline timeline, object awaited) except -1:
    cdef Timeline other
    if isinstance(awaited, Event):
        return wait_for_event(timeline, <Event>awaited)
    other = checked_timeline(awaited, "wait takes an event or a stream")
    if other is timeline:
        return 0
    return wait_for_event(timeline, queue_record(awaited, create_event(other.device, False, False)))


cdef int wait_for_event(Timeline timeline, Event event) except -1:
    cdef Deadline deadline
    cdef int status = RT_OK
    cdef NativeEvent handle = event.open()
    cdef DeviceCore device = timeline.device
    cdef bint on_host = timeline.runs_inline or handle.device.backend is not device.backend
    device.check_usable()
    if not on_host or event.capture is not None or timeline.capturing():
        if handle.device is not device:
            device.waits_for_peers = True
        begin_operation(timeline)
        try:
            lock_resource(event.open())
            try:
                # While this waited for the locks, the event may have been closed or recorded again.
                event.open()
                on_host = on_host and event.capture is None and timeline.capture is None
                if not on_host and check_wait(timeline, event):
                    with nogil:
                        status = device.table.stream_wait(device.native, timeline.native, handle.native)
            finally:
                unlock_resource(handle)
        finally:
            end_operation(timeline, status, "wait for an event")
    if not on_host:
        return 0
    start_deadline(&deadline, None)
    return event.wait(&deadline)


cdef bint check_wait(Timeline timeline, Event event) except -1:
    """Applies the rules that the driver enforces by invalidating a capture. False: nothing to wait for."""
    cdef Capture capture = event.capture
    cdef bint same_backend = event.device.backend is timeline.device.backend
    if event.recorded_on is None and not event.exposed:
        return False
    if capture is None:
        if timeline.capture is not None and not (event.exposed and same_backend):
            raise CaptureError(
                "A capturing stream cannot wait for work outside its capture. Wait before the "
                "capture begins, "
                "or fork the other stream first with other.wait(this)."
            )
        return True
    if capture.ended:
        event.check_uncaptured()
    if not same_backend:
        raise CaptureError(
            f"A stream of {timeline.device.label} cannot join a capture on another kind of device.")
    if timeline.capture is None:
        capture.join(timeline)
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
        error = self.device.error(status, doing)
        if rt_status_is_fatal(status) and self.recorded_on is not None:
            # The stream must learn of its fault too, and that somebody has been told.
            if self.recorded_on.reached(self.recorded_count):
                report(self.recorded_on, self.recorded_count)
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
        add_owner(handle)
        try:
            while True:
                device.check_usable()
                self.check_uncaptured()
                if handle.captured:  # and closed since
                    self.open()
                status = handle.poll(deadline)
                if status != RT_NOT_READY:
                    break
                check_deadline(deadline)
            if status != RT_OK:
                self.fail(status, "finish queued work")
        finally:
            drop_owner(handle)
        cdef Timeline timeline = self.recorded_on
        return device.flush_output(self.exposed or (timeline is not None and timeline.origin != OWNED))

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
        return perform(describe_event_query(self)) if process.observed else self.is_reached()

    def synchronize(self, timeout=None) -> None:
        """Waits for the work before its latest record."""
        if process.observed:
            perform(describe_event_synchronize(self, timeout))
        else:
            synchronize_event(self, timeout)

    def elapsed_time(self, end) -> float:
        """Milliseconds of device time from this event to `end`. Waits for both if it has to."""
        return elapsed_time(self, end)


cdef Operation describe_event_query(Event event):
    return Operation("wait", "Event.query", lambda: event.is_reached(), subjects=(event,))


cdef Operation describe_event_synchronize(Event event, object timeout):
    return Operation(
        "wait", "Event.synchronize", lambda: synchronize_event(event, timeout), subjects=(event,))


cdef Operation describe_elapsed_time(Event start, object end):
    return Operation("wait", "Event.elapsed_time", lambda: time_events(start, end), subjects=(start, end))


cdef int synchronize_event(Event event, object timeout) except -1:
    cdef Deadline deadline
    start_deadline(&deadline, timeout)
    event.wait(&deadline)
    return 0 if event.recorded_on is None else report(event.recorded_on, event.recorded_count)


cdef inline object elapsed_time(Event start, object end):
    if process.observed:
        cold_path()
        return perform(describe_elapsed_time(start, end))
    return time_events(start, end)


cdef inline object time_events(Event start, object end):
    cdef double milliseconds = 0
    cdef int status = RT_OK
    if (
        type(end) is hooks.event and can_be_timed(start, <Event>end)
        and not process.unusual and start.device.fault is None and not start.device.gil_hazards[0]
    ):
        status = start.device.table.event_elapsed(
            start.device.native, (<NativeEvent>start.resource).native,
            (<NativeEvent>(<Event>end).resource).native, &milliseconds,
        )
        if status == RT_OK:
            return milliseconds
    cold_path()
    return time_events_slowly(start, end, status)


cdef object time_events_slowly(Event start, object end, int status):
    """`status` is what the backend has said, or RT_OK if it has not been asked."""
    cdef Deadline deadline
    cdef double milliseconds = 0
    if not isinstance(end, Event):
        raise TypeError(f"elapsed_time takes an event, not {type(end).__name__}")
    while True:
        if status == RT_NOT_READY:
            start_deadline(&deadline, None)
            start.wait(&deadline)
            (<Event>end).wait(&deadline)
        elif status != RT_OK:
            (<Event>end).fail(status, "time two events")
        if not can_be_timed(start, <Event>end):
            check_timed(start, <Event>end)
        start.device.check_usable()
        status = start.open().elapsed_until((<Event>end).open(), &milliseconds)
        if status == RT_OK:
            return milliseconds


cdef inline bint can_be_timed(Event start, Event end) noexcept:
    return is_timed(start) and is_timed(end) and start.device is end.device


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
