"""Points in streams that a task can await.

While a milestone is `pending`, its waiter has one signal `watch` its `point`, unless another waiter's does
already, and passes that signal's status to `arrive`. Then it calls `report`.
"""

cimport cython
from libc.stdint cimport uint64_t, uintptr_t

from rtcore._native._backend cimport RT_OK
from rtcore._native._memory cimport Buffer
from rtcore._native._base cimport DeviceCore, Fence, Signal, Timeline, fire, poll_event, probe

cdef enum:
    # Each fence and each notification takes room in a driver queue, and a full queue would block the loop.
    # Past this many for what looks like the same work, a waiter lets those end and then looks again.
    MAX_REPEATS = 32


cdef int notify(
    DeviceCore device, void* event, Timeline lane, uint64_t order, bint blocking, Signal signal,
) except -1:
    cdef Timeline service = device.service
    cdef uintptr_t key = 0 if lane is None else <uintptr_t><void*>lane
    cdef int status = -1
    cdef void* ticket
    if not device.notifies:
        return poll_event(device, event, key, order, blocking, signal)
    service.turn.take(NULL)
    try:
        ticket = signal.arm()
        try:
            with nogil:
                status = device.table.event_notify(device.native, event, key, order, fire, ticket)
        finally:
            if status != RT_OK:
                signal.disarm()
    finally:
        service.turn.give()
    return status


@cython.final
@cython.no_gc
cdef class Milestone:
    """The first `count` operations of a stream, as awaited on `buffer`, or on the stream if that is None."""

    cdef Timeline timeline
    cdef uint64_t count
    cdef Buffer buffer
    cdef Fence fence  # the next to wait for
    cdef bint told    # the buffer had raised its stream's fault before this wait began

    def __cinit__(self, Timeline timeline not None, uint64_t count, Buffer buffer):
        self.timeline, self.count, self.buffer = timeline, count, buffer
        self.told = buffer is not None and timeline.told is not None and buffer.resource in timeline.told
        if timeline.reached(count):
            return
        if buffer is None and is_crowded(timeline):
            self.fence = timeline.fences[-1]
        else:
            self.fence = timeline.mark(count)

    @property
    def pending(self) -> bool:
        return self.fence is not None and self.timeline.completed < self.count

    def point(self, watched):
        return self.fence

    def watch(self, Signal signal not None) -> None:
        cdef DeviceCore device = self.timeline.device
        signal.payload = self.fence
        device.check(
            notify(device, self.fence.event, self.timeline, self.fence.count, False, signal),
            "await queued work",
        )

    def arrive(self, int status) -> None:
        cdef Timeline timeline = self.timeline
        if not self.pending:
            return
        # After a fault, a query on this thread also gets its description.
        if status == RT_OK or not timeline.reached(self.fence.count):
            timeline.absorb(status, self.fence.count)
        self.fence = None if timeline.reached(self.count) else timeline.mark(self.count)

    def report(self) -> None:
        """Raises what `synchronize` would."""
        cdef Timeline timeline = self.timeline
        timeline.collect()
        timeline.device.check_usable()
        timeline.device.flush_output(timeline.exposed)
        cdef bint dropped = timeline.fault is not None and (
            self.buffer is None or (self.count >= timeline.fault_count and not self.told))
        if dropped and self.buffer is not None and self.buffer.resource is not None:
            timeline.told.add(self.buffer.resource)
        timeline.report(self.count)
        if dropped and timeline.fault is not None:
            timeline.raise_fault()


cdef bint is_crowded(Timeline timeline) except -1:
    return len(timeline.fences) >= MAX_REPEATS and (
        (<Fence>timeline.fences[-<int>MAX_REPEATS]).operations == timeline.submitted - timeline.looks)


@cython.final
@cython.no_gc
cdef class EventMilestone:
    """An event's latest record, which another library may have made."""

    cdef Event event
    cdef Timeline timeline
    cdef uint64_t count
    cdef bint unsure  # the signal that it shares may be for an earlier record
    cdef bint private  # no other library knew the event when the wait began
    cdef bint unreached
    cdef Milestone fallback  # its place in its stream, for when the event no longer says that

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

    def watch(self, Signal signal not None) -> None:
        if self.fallback is not None:
            return self.fallback.watch(signal)
        cdef Event event = self.event
        cdef NativeEvent handle = event.open()
        cdef Timeline lane
        cdef PolledRecord polled
        cdef void* native
        cdef int status
        handle.owners += 1
        try:
            handle.turn.take(NULL)  # or a record in a capture could come between the check and the wait
            try:
                event.check_uncaptured()
                lane, native = None if event.exposed else event.recorded_on, handle.native
                polled = None if handle.device.notifies else poll_record(event)
                if polled is not None:
                    native = polled.native
                signal.payload = lane, polled
                status = notify(handle.device, native, lane, event.recorded_count, event.blocking, signal)
            finally:
                handle.turn.give()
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
            self.fallback = Milestone(self.timeline, self.count, None)

    def report(self) -> None:
        (<DeviceCore>self.event.device).flush_output(self.event.exposed)
        if self.timeline is not None:
            self.timeline.report(self.count)


def of_stream(Stream stream not None) -> list:
    cdef Timeline timeline = stream.timeline()
    cdef uint64_t count = timeline.everything()
    # With nothing queued since the latest fence, that one serves this wait too.
    if timeline.fences and not timeline.exposed and (<Fence>timeline.fences[-1]).count + 1 == count:
        (<Fence>timeline.fences[-1]).count = count
    return [Milestone(timeline, count, None)]


def of_buffer(Buffer buffer not None) -> list:
    probe(buffer.memory().device)
    return [Milestone(timeline, count, buffer) for timeline, count in buffer.memory().uses()]


def of_event(Event event not None) -> list:
    return [EventMilestone(event)]
