"""What every layer needs of a stream, and waiting for the work on a resource."""

from rtcore._errors import ClosedError


cdef class StreamCore(Owner):

    def __dealloc__(self):
        if self.wraps:
            (<Timeline>self.resource).wrappers -= 1

    cdef Timeline timeline(self):
        if self.resource is None:
            raise ClosedError("The stream is closed.")
        return <Timeline>self.resource

    cdef void wrap(self, Timeline timeline) noexcept:
        own(self, timeline)
        timeline.wrappers += 1
        self.wraps = True

    cdef int unwrap(self) except -1:
        """After its last wrapper closes, a waiter or a graph may own the timeline, but not its handle."""
        cdef Timeline timeline = <Timeline>self.resource
        if not self.wraps:
            return 0
        self.wraps = False
        timeline.wrappers -= 1
        if timeline.wrappers or timeline.origin != BORROWED or process.forked or process.exiting:
            return 0
        return timeline.detach()

    @property
    def capturing(self) -> bool:
        """Whether its work is being recorded into a graph, by rtcore or another library."""
        cdef Timeline timeline = timeline_of(self)
        if timeline.origin != OWNED:
            timeline.device.check_usable()
        return timeline.capturing()

    @property
    def closed(self) -> bool:
        """Whether `close` has been called."""
        return self.resource is None


cdef Timeline checked_timeline(object stream, str expected):
    if not isinstance(stream, StreamCore):
        raise TypeError(f"{expected}, not {type(stream).__name__}")
    return timeline_of(<StreamCore>stream)


cdef int wait_for_uses(Resource resource, Deadline* deadline) except -1:
    cdef Timeline timeline
    add_owner(resource)
    try:
        resource.device.check_for_fault()
        # Waits that are under way together all raise.
        uses = [
            (timeline, count, timeline.errors.was_reported_to(resource))
            for timeline, count in resource.uses()
        ]
        for timeline, count, _ in uses:
            timeline.wait(count, deadline)
        for timeline, count, already_reported in uses:
            report_to_waiter(timeline, count, resource, already_reported)
    finally:
        drop_owner(resource)
    return 0


cdef bint uses_done(Resource resource) except -1:
    cdef Timeline timeline
    cdef bint done = True
    add_owner(resource)
    try:
        resource.device.check_for_fault()
        for timeline, count in resource.uses():
            if not timeline.reached(count):
                done = False
                continue
            timeline.collect()
            timeline.device.check_usable()
            if timeline.errors.fault is not None:
                report_to_waiter(timeline, count, resource, timeline.errors.was_reported_to(resource))
    finally:
        drop_owner(resource)
    return done
