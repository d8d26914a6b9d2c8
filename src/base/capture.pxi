"""What a capture holds, and following the captures that other libraries begin."""

cimport cython

from rtcore._native._backend cimport RT_NOT_SUPPORTED, RT_OK

from rtcore._errors import CaptureError

cdef enum:
    # The legacy stream's answer while a stream that synchronises with it is capturing.
    CAPTURE_IMPLICIT = 906

cdef set capturable = set()  # the timelines whose handles other libraries know
cdef set captured = set()    # those of them that were capturing when last asked


@cython.no_gc
cdef class Capture:
    """What the work recorded so far needs, for as long as its graph lives."""

    def __cinit__(self):
        self.holds, self.objects, self.members = {}, [], []

    cdef int hold(self, Resource resource) except -1:
        resource = resource.held_by_capture(self)
        if resource not in self.holds:
            self.holds[resource] = hold(resource)
        return 0

    cdef int open(self, Timeline origin) except -1:
        """Comes just before the backend begins it. The caller has locked and fenced the stream."""
        wait_until_capturable(origin)
        add_member(self, origin)
        process.captures += 1
        return 0

    cdef int join(self, Timeline timeline) except -1:
        """The operation in progress, a wait for one of this capture's events, takes its stream in."""
        timeline.fence()  # none can be recorded until the capture ends
        wait_until_capturable(timeline)
        if self.ended:
            raise CaptureError("The event's capture has ended, so no stream can join it.")
        # That operation never runs, so the work before it stands for it.
        if timeline.completed + 1 == timeline.current:
            timeline.completed = timeline.current
        else:
            timeline.extend_fence(timeline.current)
        return timeline.share() if self.foreign else add_member(self, timeline)

    cdef int close(self) except -1:
        cdef Timeline member
        self.ended = True
        members, self.members = self.members, []
        for member in members:
            member.capture = None
        process.captures -= 1
        if not process.captures:
            wake_disposers()
        for member in members:
            drop_owner(member)
        return 0


cdef int wait_until_capturable(Timeline timeline) except -1:
    """A query of the stream, or a wait for its whole device, would invalidate a capture."""
    cdef Deadline deadline
    start_deadline(&deadline, None)
    wait_for_readers(timeline)
    while timeline.device.synchronizing:
        sleep_or_raise(&deadline)
        wait_for_readers(timeline)
    return 0


cdef int add_member(Capture capture, Timeline timeline) except -1:
    capture.members.append(timeline)
    add_owner(timeline)
    timeline.capture = capture
    return 0


cdef inline bint in_own_capture(Timeline timeline) noexcept:
    return timeline.capture is not None and not timeline.capture.foreign


cdef bint has_capture(DeviceCore device) except -1:
    """For rtcore's own captures, the answer holds until the caller lets another thread run."""
    if any([(<Timeline>timeline).capturing() for timeline in list(device.timelines)]):
        return True
    # Asking the backend may have let another thread begin a capture on a stream that was already passed.
    for timeline in device.timelines:
        if in_own_capture(<Timeline>timeline):
            return True
    return False


cdef int find_capture(Timeline timeline, int* active, uint64_t* id) except -1:
    """Asks whether another library is capturing a stream, and returns the status."""
    cdef int status
    if not begin_reading(timeline):
        return RT_OK
    try:
        status = call_backend(
            timeline.device, timeline.device.table.capture_find, timeline.native, active, id)
    finally:
        timeline.readers -= 1
    note_foreign_capture(timeline, active[0] or status == CAPTURE_IMPLICIT)
    return RT_OK if status == RT_NOT_SUPPORTED else status


cdef int follow_foreign_capture(Timeline timeline) except -1:
    """If another library is capturing a locked stream, makes its graph own what we queue."""
    cdef DeviceCore device = timeline.device
    cdef int active = False, status
    cdef uint64_t id = 0
    cdef Capture capture
    if timeline.origin == OWNED or in_own_capture(timeline):
        return 0
    device.check(find_capture(timeline, &active, &id), "ask whether a stream is capturing")
    if timeline.capture is not None and active and timeline.capture.id == id:
        return 0
    timeline.capture = None
    if active:
        capture = Capture()
        capture.foreign, capture.id = True, id
        status = call_backend(
            device, device.table.capture_attach, timeline.native, stop_keeping, keep_until_called(capture))
        device.check(status, "join another library's capture")
        timeline.capture = capture
    return 0


cdef int look_for_captures(set timelines) except -1:
    cdef int active
    cdef uint64_t id
    for timeline in list(timelines) if timelines else ():
        active = False
        find_capture(timeline, &active, &id)
    return 0


cdef int note_foreign_capture(Timeline timeline, bint active) except -1:
    """Nothing announces the end of such a capture, so the reaper goes on asking while it may."""
    if active and timeline.phase < DETACHED:
        captured.add(timeline)
        reaper.wake()
    elif process.foreign_captures and timeline in captured:
        captured.remove(timeline)
        wake_disposers()
    process.foreign_captures = len(captured)
    return 0
