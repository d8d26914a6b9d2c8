"""Waiting for a stream or a whole device."""

from libc.stdint cimport UINT64_MAX

from rtcore._native._backend cimport RT_NOT_SUPPORTED, RT_OK
from rtcore._native._base cimport (
    DESTROYED, Deadline, DeviceCore, Operation, StreamCore, Timeline, has_capture, perform, process,
    raise_if_faulted, report, report_to_waiter, start_deadline, timeline_of,
)

from rtcore._errors import CaptureError

# How long a wait goes on for earlier releases, whose thread may be held up by work that came later.
cdef double SYNCHRONIZE_FLUSH_SECONDS = 1.0


cdef object stream_is_done(StreamCore stream):
    return perform(describe_stream_query(stream)) if process.observed else is_done(timeline_of(stream))


cdef Operation describe_stream_query(StreamCore stream):
    return Operation("wait", "Stream.query", lambda: is_done(stream.timeline()), subjects=(stream,))


cdef bint is_done(Timeline timeline) except -1:
    cdef bint done = timeline.reached(timeline.count_for_wait())
    timeline.collect()
    timeline.device.check_usable()
    raise_if_faulted(timeline)
    return done


cdef int synchronize_stream(StreamCore stream, object timeout) except -1:
    if process.observed:
        perform(describe_stream_synchronize(stream, timeout))
        return 0
    return wait_and_report(timeline_of(stream), timeout)


cdef Operation describe_stream_synchronize(StreamCore stream, object timeout):
    return Operation(
        "wait", "Stream.synchronize", lambda: wait_and_report(stream.timeline(), timeout), subjects=(stream,))


cdef int wait_and_report(Timeline timeline, object timeout) except -1:
    cdef Deadline deadline
    start_deadline(&deadline, timeout)
    cdef uint64_t count = timeline.count_for_wait()
    timeline.wait(count, &deadline)
    return report_to_waiter(timeline, count, None, False)


cdef int synchronize_device(DeviceCore device, object timeout) except -1:
    if not process.observed:
        return wait_for_device(device, timeout)
    perform(
        Operation("wait", "Device.synchronize", lambda: wait_for_device(device, timeout), subjects=(device,)))
    return 0


cdef int wait_for_device(DeviceCore device, object timeout) except -1:
    cdef Deadline deadline
    cdef Timeline timeline
    cdef int status
    start_deadline(&deadline, timeout)
    device.check_usable()
    refuse_if_capturing(device)
    waits = [(timeline, timeline.count_for_wait()) for timeline in list(device.timelines)]
    for timeline, count in waits:
        if timeline.phase != DESTROYED:
            timeline.wait(count, &deadline)
    if timeout is None:
        # A capture that another thread has dropped stays open in the driver until its stream is destroyed.
        device.disposer.flush(&deadline, SYNCHRONIZE_FLUSH_SECONDS)
        refuse_if_capturing(device)
        device.synchronizing += 1
        try:
            with nogil:
                status = device.table.device_synchronize(device.native)
        finally:
            device.synchronizing -= 1
        device.check(RT_OK if status == RT_NOT_SUPPORTED else status, "finish queued work")
    device.disposer.flush(&deadline, SYNCHRONIZE_FLUSH_SECONDS)
    for timeline, count in waits:
        report(timeline, count)
    while device.failed_timelines:
        report(device.failed_timelines.popleft(), UINT64_MAX)
    return 0


cdef int refuse_if_capturing(DeviceCore device) except -1:
    abandon_dropped()
    if has_capture(device):
        raise CaptureError(
            f"{device.label} cannot be synchronised while one of its streams is capturing. End the "
            "capture first, or synchronise the other streams one by one."
        )
    return 0
