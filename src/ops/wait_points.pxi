"""Points in streams that a task can await.

While a milestone is `pending`, its waiter has one signal `watch` its `point`, unless another waiter's does
already, and passes that signal's status to `arrive`. Then it calls `report`.
"""

cimport cython
from libc.stdint cimport uint64_t, uintptr_t

from rtcore._native._backend cimport RT_OK
from rtcore._native._memory cimport Buffer
from rtcore._native._base cimport DeviceCore, Fence, Wakeup, Timeline, wake_up, poll_event, check_for_fault

cdef enum:
    # Each fence and each notification takes room in a driver queue, and a full queue would block the loop.
    # Past this many for what looks like the same work, a waiter lets those end and then looks again.
    MAX_REPEATS = 32


cdef int notify(
    DeviceCore device, void* event, Timeline sequence, uint64_t order, bint blocking, Wakeup wakeup,
) except -1:
    cdef Timeline internal = device.internal
    cdef uintptr_t key = 0 if sequence is None else <uintptr_t><void*>sequence
    cdef int status = -1
    cdef void* token
    if not device.notifies:
        return poll_event(device, event, key, order, blocking, wakeup)
    internal.lock.acquire(NULL)
    try:
        token = wakeup.arm()
        try:
            with nogil:
                status = device.table.event_notify(device.native, event, key, order, wake_up, token)
        finally:
            if status != RT_OK:
                wakeup.disarm()
    finally:
        internal.lock.release()
    return status


@cython.final
@cython.no_gc
cdef class WaitPoint:
    """The first `count` operations of a stream, as awaited on `buffer`, or on the stream if that is None."""

    cdef Timeline timeline
    cdef uint64_t count
    cdef Buffer buffer
    cdef Fence fence  # the next to wait for
    cdef bint already_reported    # the buffer had raised its stream's fault before this wait began

    def __cinit__(self, Timeline timeline not None, uint64_t count, Buffer buffer):
        self.timeline, self.count, self.buffer = timeline, count, buffer
        self.already_reported = buffer is not None and timeline.reported_to is not None and buffer.resource in timeline.reported_to
        if timeline.reached(count):
            return
        if buffer is None and is_crowded(timeline):
            self.fence = timeline.fences[-1]
        else:
            self.fence = timeline.fence_behind(count)

    @property
    def pending(self) -> bool:
        return self.fence is not None and self.timeline.completed < self.count

    def point(self, watched):
        return self.fence

    def watch(self, Wakeup wakeup not None) -> None:
        cdef DeviceCore device = self.timeline.device
        wakeup.payload = self.fence
        device.check(
            notify(device, self.fence.event, self.timeline, self.fence.count, False, wakeup),
            "await queued work",
        )

    def arrive(self, int status) -> None:
        cdef Timeline timeline = self.timeline
        if not self.pending:
            return
        # After a fault, a query on this thread also gets its description.
        if status == RT_OK or not timeline.reached(self.fence.count):
            timeline.apply_status(status, self.fence.count)
        self.fence = None if timeline.reached(self.count) else timeline.fence_behind(self.count)

    def report(self) -> None:
        """Raises what `synchronize` would."""
        cdef Timeline timeline = self.timeline
        timeline.collect()
        timeline.device.check_usable()
        timeline.device.flush_output(timeline.exposed)
        cdef bint dropped = timeline.fault is not None and (
            self.buffer is None or (self.count >= timeline.fault_count and not self.already_reported))
        if dropped and self.buffer is not None and self.buffer.resource is not None:
            timeline.reported_to.add(self.buffer.resource)
        timeline.report(self.count)
        if dropped and timeline.fault is not None:
            timeline.raise_fault()


cdef bint is_crowded(Timeline timeline) except -1:
    return len(timeline.fences) >= MAX_REPEATS and (
        (<Fence>timeline.fences[-<int>MAX_REPEATS]).operations == timeline.submitted - timeline.query_count)


@cython.final
@cython.no_gc
cdef class EventWaitPoint:
    """An event's latest record, which another library may have made."""

    cdef Event event
    cdef Timeline timeline
    cdef uint64_t count
    cdef bint unsure  # the signal that it shares may be for an earlier record
    cdef bint private  # no other library knew the event when the wait began
    cdef bint unreached
    cdef WaitPoint fallback  # its place in its stream, for when the event no longer says that

    def __cinit__(self, Event event not None):
        self.event, self.timeline, self.count = event, event.recorded_on, event.recorded_count
        self.private, self.unreached = not event.exposed, not event.is_reached()

    @property
    def pending(self) -> bool:
        return self.unreached if self.fallback is None else self.fallback.pending

    def point(self, watched):
        cdef int repeat = 0
        if self.fallback is not None:
            return self.fallback.point(watched)
        record = self.event.open(), self.timeline, self.count
        while self.event.exposed and repeat < MAX_REPEATS and (record, repeat) in watched:
            repeat += 1
        self.unsure = self.event.exposed and (record, repeat) in watched
        return record, repeat

    def watch(self, Wakeup wakeup not None) -> None:
        if self.fallback is not None:
            return self.fallback.watch(wakeup)
        cdef Event event = self.event
        cdef NativeEvent handle = event.open()
        cdef Timeline sequence
        cdef PolledRecord polled
        cdef void* native
        cdef int status
        handle.owners += 1
        try:
            handle.lock.acquire(NULL)  # or a record in a capture could come between the check and the wait
            try:
                event.check_uncaptured()
                sequence, native = None if event.exposed else event.recorded_on, handle.native
                polled = None if handle.device.notifies else poll_record(event)
                if polled is not None:
                    native = polled.native
                wakeup.payload = sequence, polled
                status = notify(handle.device, native, sequence, event.recorded_count, event.blocking, wakeup)
            finally:
                handle.lock.release()
            handle.device.check(status, "await an event")
        finally:
            handle.drop()

    def arrive(self, int status) -> None:
        if self.fallback is not None:
            return self.fallback.arrive(status)
        if status != RT_OK:
            if self.timeline is not None and self.timeline.reached(self.count):
                self.timeline.report(self.count)
            raise (<DeviceCore>self.event.device).error(status, "finish queued work")
        self.unreached = self.unsure and not self.event.is_reached()
        # Once its handle is given out, the record that was polled may have been replaced.
        if self.private and self.event.exposed and not (<DeviceCore>self.event.device).notifies:
            self.fallback = WaitPoint(self.timeline, self.count, None)

    def report(self) -> None:
        (<DeviceCore>self.event.device).flush_output(self.event.exposed)
        if self.timeline is not None:
            self.timeline.report(self.count)


def of_stream(Stream stream not None) -> list:
    cdef Timeline timeline = stream.timeline()
    cdef uint64_t count = timeline.count_for_wait()
    # With nothing queued since the latest fence, that one serves this wait too.
    if timeline.fences and not timeline.exposed and (<Fence>timeline.fences[-1]).count + 1 == count:
        (<Fence>timeline.fences[-1]).count = count
    return [WaitPoint(timeline, count, None)]


def of_buffer(Buffer buffer not None) -> list:
    check_for_fault(buffer.memory().device)
    return [WaitPoint(timeline, count, buffer) for timeline, count in buffer.memory().uses()]


def of_event(Event event not None) -> list:
    return [EventWaitPoint(event)]
