"""The order between other libraries' streams and rtcore's."""

from libc.stdint cimport uintptr_t

from rtcore._native._backend cimport RT_OK, rt_stream_options
from rtcore._native._base cimport (
    DETACHED, Deadline, DeviceCore, Fence, StreamCore, Timeline, acquire, add_owner, begin_operation,
    call_backend, end_operation, open_timeline, release, start_deadline, to_index, use,
)
from rtcore._native._memory cimport Buffer, Memory

from rtcore._errors import CaptureError

cdef enum:
    MAX_HANDOVER_STREAMS = 8
    LOWEST_HANDLE = 4096
    LEGACY_STREAM = 1
    # The legacy stream's answer while a stream that synchronises with it is capturing.
    CAPTURE_IMPLICIT = 906

cdef enum Rule:
    # How a producer's stream takes part in an operation on its array.
    ASSUMED  # it named none, so the legacy stream comes first
    NAMED    # it comes first, and then waits for the operation
    JOINS    # as NAMED, and its capture takes the operation in, as a DLPack producer's does

cdef dict handover_timelines = {}  # by device


cdef void* to_stream(object handle) except NULL:
    """As DLPack and the CUDA array interface number them: 1 is the legacy stream, 2 the per-thread one."""
    value = to_index(handle, "stream")
    if not (value in (1, 2) or LOWEST_HANDLE <= value < 2**64):
        raise ValueError(
            f"stream {value} is not allowed: use a handle, 1 for the legacy stream or 2 for the thread's own")
    return <void*><uintptr_t>value


def check_stream(handle) -> None:
    to_stream(handle)


cdef bint is_capturing(DeviceCore device, void* stream) except -1:
    cdef int active = False
    cdef uint64_t id
    cdef int status = call_backend(device, device.table.capture_find, stream, &active, &id)
    device.check(status, "ask whether a stream is capturing")
    return active


cdef bint hand_over(Memory memory, void* consumer) except -1:
    """Makes a native stream wait for the work on some memory. False if there is none."""
    cdef Deadline deadline
    cdef Timeline timeline
    cdef Fence fence
    cdef DeviceCore device = memory.device
    cdef int status
    cdef bint waited = False
    device.check_usable()
    start_deadline(&deadline, None)
    for timeline, count in memory.uses():
        if timeline.completed >= count:
            continue
        # Handle 1 is another stream on each device, and that of a destroyed stream is given out again.
        if timeline.native == consumer and timeline.device is device and timeline.phase < DETACHED:
            continue
        # An event from outside a capture would invalidate it.
        if timeline.device.backend is not device.backend or is_capturing(device, consumer):
            timeline.wait(count, &deadline)
            continue
        fence = timeline.fence_behind(count)
        if fence is not None:
            with nogil:
                status = device.table.stream_wait(device.native, consumer, fence.event)
            device.check(status, "order another library's stream")
            waited = True
    return waited


def order_consumer(Buffer buffer not None, stream) -> None:
    hand_over(buffer.memory(), to_stream(stream))


cdef Timeline handover_timeline(DeviceCore device):
    """An idle one if it can, so that a consumer does not also wait for the work on other buffers."""
    cdef rt_stream_options options = rt_stream_options(0, False, NULL)
    cdef Timeline timeline
    cdef list timelines = handover_timelines.setdefault(device, [])
    for timeline in timelines:
        if not timeline.lock.holder:
            if call_backend(device, device.table.stream_query, timeline.native, 0) == RT_OK:
                return timeline
    if len(timelines) < MAX_HANDOVER_STREAMS:
        timeline = open_timeline(device, &options, None)
        add_owner(timeline)  # for good: it must outlive every array that names it
    else:
        timeline = timelines.pop(0)
    timelines.append(timeline)
    return timeline


def handover_stream(Buffer buffer not None):
    """The handle of a stream that ends with the work on a buffer, or None if that is done."""
    if buffer.query():
        return None
    cdef Timeline timeline = handover_timeline(buffer.memory().device)
    acquire(timeline.lock)
    try:
        return <uintptr_t>timeline.native if hand_over(buffer.memory(), timeline.native) else None
    finally:
        release(timeline.lock)


def follow_uses(StreamCore stream not None, Buffer buffer not None) -> None:
    """Makes a stream wait for the work on a buffer of its device. A capture can wait for nothing outside."""
    cdef Timeline timeline = stream.timeline()
    timeline.record_lazy_fence()
    if not timeline.capturing() and hand_over(buffer.memory(), timeline.native):
        note_ready_on(stream, buffer)


cdef int link_streams(Timeline timeline, void* first, void* second) except -1:
    """Makes `second` wait for all work now on `first`. One of them is the timeline's own stream."""
    cdef DeviceCore device = timeline.device
    cdef Fence fence = timeline.new_fence()
    cdef void* marker = fence.event
    cdef int status = RT_OK
    begin_operation(timeline)
    try:
        if timeline.capture is None or timeline.capture.foreign:
            with nogil:
                status = (
                    device.table.event_record(device.native, first, marker)
                    or device.table.stream_wait(device.native, second, marker)
                )
    finally:
        end_operation(timeline, status, "order another library's stream")
    return 0


cdef bint follow_producer(Timeline timeline, void* producer, Rule rule) except -1:
    """Makes a stream wait for all work now on another library's. False if there is nothing to order."""
    cdef DeviceCore device = timeline.device
    cdef int active = False
    cdef uint64_t id = 0
    if producer == timeline.native:
        return False
    device.check_usable()
    cdef bint capturing = timeline.capturing()
    if capturing and rule != JOINS:
        return False
    cdef int status = call_backend(device, device.table.capture_find, producer, &active, &id)
    if (capturing or rule == ASSUMED) and status == CAPTURE_IMPLICIT:
        return False
    device.check(status, "ask whether a stream is capturing")
    if capturing:
        if not (active and is_in_foreign_capture(timeline, id)):
            return False  # a wait for work outside would invalidate the capture
    elif active and rule != JOINS:
        raise CaptureError(
            "The array's own stream is capturing, so its work is recorded and not run, and a stream outside "
            "the capture cannot wait for it. Queue on that stream, through dev.wrap_stream()."
        )
    elif active:
        timeline.fence_unless_capturing()  # none can be recorded until the capture ends
        timeline.share()
    link_streams(timeline, producer, timeline.native)
    return True


cdef bint is_in_foreign_capture(Timeline timeline, uint64_t id) except -1:
    timeline.lock_if_open()
    release(timeline.lock)
    return timeline.capture is not None and timeline.capture.foreign and timeline.capture.id == id


def follow_stream(StreamCore stream not None, producer) -> None:
    follow_producer(stream.timeline(), to_stream(producer), NAMED)


cdef int note_ready_on(StreamCore stream, Buffer buffer) except -1:
    """Notes that a buffer is ready only once this stream has got this far."""
    cdef Timeline timeline = stream.timeline()
    cdef Memory memory
    begin_operation(timeline)
    try:
        memory = buffer.memory()
        if timeline.capture is None:
            use(timeline, <void*>memory)
    finally:
        end_operation(timeline, RT_OK, "")
    return 0
