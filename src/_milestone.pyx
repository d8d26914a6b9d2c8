"""Points in streams that a task can await."""

cimport cython
from libc.stdint cimport uint64_t, uintptr_t

from rtcore._backend cimport RT_OK
from rtcore._buffer cimport Buffer
from rtcore._device cimport DeviceCore
from rtcore._event cimport Event, NativeEvent
from rtcore._rt cimport Stream
from rtcore._signal cimport Signal, fire
from rtcore._timeline cimport Fence, Timeline, probe


cdef int notify(DeviceCore device, void* event, Timeline lane, uint64_t order, Signal signal) except -1:
    cdef Timeline service = device.service
    cdef uintptr_t key = 0 if lane is None else <uintptr_t><void*>lane
    cdef int status = -1
    cdef void* ticket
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
    """The first `count` operations of a stream."""

    cdef Timeline timeline
    cdef uint64_t count
    cdef Fence fence
    cdef bint whole  # it stands for the stream itself, which stays faulted

    def __cinit__(self, Timeline timeline not None, uint64_t count, bint whole):
        self.timeline, self.count, self.whole = timeline, count, whole
        if not timeline.reached(count):
            self.fence = timeline.mark(count)

    @property
    def pending(self) -> bool:
        return self.fence is not None and self.timeline.completed < self.count

    def watch(self, Signal signal not None) -> None:
        if not self.pending:
            fire(signal.arm(), RT_OK)
            return
        signal.payload = self.fence
        self.timeline.device.check(
            notify(self.timeline.device, self.fence.event, self.timeline, self.fence.count, signal),
            "await queued work",
        )

    def arrive(self, int status) -> None:
        """Takes in what the signal said."""
        cdef Timeline timeline = self.timeline
        if not self.pending:
            return
        if status == RT_OK:
            timeline.absorb(RT_OK, self.fence.count)
        elif not timeline.reached(self.count):  # a query on this thread also gets the fault's description
            timeline.absorb(status, self.fence.count)

    def report(self) -> None:
        """Raises what `synchronize` would."""
        cdef Timeline timeline = self.timeline
        timeline.collect()
        timeline.device.check_usable()
        timeline.report(self.count)
        if self.whole and timeline.fault is not None:
            timeline.raise_fault()


@cython.final
@cython.no_gc
cdef class EventMilestone:
    """An event's latest record, which another library may have made."""

    cdef Event event
    cdef Timeline timeline
    cdef uint64_t count
    cdef readonly bint pending

    def __cinit__(self, Event event not None):
        self.event, self.timeline, self.count = event, event.recorded_on, event.recorded_count
        self.pending = not event.is_reached()

    def watch(self, Signal signal not None) -> None:
        cdef Event event = self.event
        cdef NativeEvent handle = event.open()
        cdef int status
        event.check_uncaptured()
        signal.payload = self.timeline
        handle.owners += 1
        try:
            status = notify(
                handle.device, handle.native, None if event.exposed else self.timeline, self.count, signal)
            handle.device.check(status, "await an event")
        finally:
            handle.drop()

    def arrive(self, int status) -> None:
        if status != RT_OK:
            if self.timeline is not None and self.timeline.reached(self.count):
                self.timeline.report(self.count)
            raise (<DeviceCore>self.event.device).error(status, "finish queued work")

    def report(self) -> None:
        if self.timeline is not None:
            self.timeline.report(self.count)


def of_stream(Stream stream not None) -> list:
    cdef Timeline timeline = stream.timeline()
    return [Milestone(timeline, timeline.everything(), True)]


def of_buffer(Buffer buffer not None) -> list:
    probe(buffer.memory().device)
    return [Milestone(timeline, count, False) for timeline, count in buffer.memory().uses()]


def of_event(Event event not None) -> list:
    return [EventMilestone(event)]
