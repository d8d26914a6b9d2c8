"""Points in streams that a task can await.

While one is `pending`, its waiter has a wakeup `watch` its `point`, unless another waiter's does already,
and passes that wakeup's status to `arrive`. Then it calls `report`.
"""

cimport cython
from libc.stdint cimport uint64_t, uintptr_t

from rtcore._native._backend cimport RT_OK
from rtcore._native._base cimport (
    OWNED, DeviceCore, Fence, Resource, StreamCore, Timeline, Wakeup, lock_resource, report, report_to_waiter,
    unlock_resource, wake_when_reached,
)
from rtcore._native._memory cimport Buffer

cdef enum:
    # Each fence and each notification takes room in a driver queue, and a full queue would block the loop.
    # Past this many for what looks like the same work, a waiter lets those end and then looks again.
    MAX_REPEATS = 32


@cython.final
@cython.no_gc
cdef class WaitPoint:
    """The first `count` operations of a stream, as awaited on `buffer`, or on the stream if that is None."""

    cdef Timeline timeline
    cdef uint64_t count
    cdef Buffer buffer
    cdef Resource resource  # the buffer's, even if that is closed meanwhile
    cdef Fence fence  # the next to wait for
    cdef bint already_reported    # the buffer had raised its stream's fault before this wait began

    def __cinit__(self, Timeline timeline not None, uint64_t count, Buffer buffer):
        self.timeline, self.count, self.buffer = timeline, count, buffer
        self.already_reported = buffer is not None and timeline.errors.was_reported_to(buffer.resource)
        if buffer is not None:
            self.resource = buffer.memory()
            self.resource.remembered = True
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
            wake_when_reached(device, self.fence.event, self.timeline, self.fence.count, False, wakeup),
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
        timeline.device.flush_output(timeline.origin != OWNED)
        report_to_waiter(timeline, self.count, self.resource, self.already_reported)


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
    cdef bint unsure  # the wakeup that it shares may be for an earlier record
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
        cdef Timeline timeline
        cdef PolledRecord polled
        cdef void* native
        cdef int status
        lock_resource(handle)  # or a record in a capture could come between the check and the wait
        try:
            event.check_uncaptured()
            timeline, native = None if event.exposed else event.recorded_on, handle.native
            polled = None if handle.device.notifies else poll_record(event)
            if polled is not None:
                native = polled.native
            wakeup.payload = timeline, polled
            status = wake_when_reached(
                handle.device, native, timeline, event.recorded_count, event.blocking, wakeup)
        finally:
            unlock_resource(handle)
        handle.device.check(status, "await an event")

    def arrive(self, int status) -> None:
        if self.fallback is not None:
            return self.fallback.arrive(status)
        if status != RT_OK:
            if self.timeline is not None and self.timeline.reached(self.count):
                report(self.timeline, self.count)
            raise self.event.device.error(status, "finish queued work")
        self.unreached = self.unsure and not self.event.is_reached()
        # Once its handle is given out, the record that was polled may have been replaced.
        if self.private and self.event.exposed and not self.event.device.notifies:
            self.fallback = WaitPoint(self.timeline, self.count, None)

    def report(self) -> None:
        self.event.device.flush_output(
            self.event.exposed or (self.timeline is not None and self.timeline.origin != OWNED))
        if self.timeline is not None:
            report(self.timeline, self.count)


def of_stream(StreamCore stream not None) -> list:
    cdef Timeline timeline = stream.timeline()
    cdef uint64_t count = timeline.count_for_wait()
    if timeline.origin == OWNED:
        timeline.extend_fence(count)
    return [WaitPoint(timeline, count, None)]


def of_buffer(Buffer buffer not None) -> list:
    buffer.memory().device.check_for_fault()
    return [WaitPoint(timeline, count, buffer) for timeline, count in buffer.memory().uses()]


def of_event(Event event not None) -> list:
    return [EventWaitPoint(event)]
