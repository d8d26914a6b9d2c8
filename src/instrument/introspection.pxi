"""What the tracer and the race checker need to know of streams and memory, and the tracer's timestamps.

Timelines, captures and allocations leave here as plain identities. Referring to one does not own it.
"""

from libc.stdint cimport uint64_t, uintptr_t

from rtcore._native._backend cimport RT_NOT_READY, RT_OK
from rtcore._native._base cimport (
    OPEN, OWNED, Capture, DeviceCore, Hold, Owner, Resource, Timeline, begin_query, leave_operation, process,
)
from rtcore._native._memory cimport Block, Buffer, GraphArena, Memory, Suballocation, memory_under
from rtcore._native._rt cimport (
    CaptureGuard, Event, Executable, NativeEvent, Stream, create_event, record_event,
)

from rtcore._errors import Error

cdef uintptr_t LEGACY_STREAM = 1


# Streams


def timeline_behind(stream):
    """What all wrappers of an open stream share. None for anything else."""
    return (<Stream>stream).resource if isinstance(stream, Stream) else None


def device_of(Timeline timeline not None):
    return timeline.device


def is_default(Timeline timeline not None) -> bool:
    return timeline.is_default


def is_legacy(Timeline timeline not None) -> bool:
    return <uintptr_t>timeline.native == LEGACY_STREAM


def is_inline(Timeline timeline not None) -> bool:
    return timeline.runs_inline


def is_shared(Timeline timeline not None) -> bool:
    return timeline.origin != OWNED


def has_faulted(Timeline timeline not None) -> bool:
    return timeline.errors.fault is not None or timeline.device.fault is not None


def submitted(Timeline timeline not None) -> int:
    return timeline.submitted


def completed(Timeline timeline not None) -> int:
    """How far the runtime happens to know that it has got, which a program cannot rely on."""
    return timeline.completed


def count_kept_events(DeviceCore device not None) -> int:
    """Those that its streams keep as fences, or for later ones. A check for leaks has to leave them out."""
    cdef Timeline timeline
    count = 0
    for timeline in {device.internal, *device.timelines}:
        count += timeline.spare_events.size() + len({timeline.free_fence, *timeline.fences} - {None})
    return count


def is_capturing(Timeline timeline not None) -> bool:
    return timeline.capturing()


def capture_on(Timeline timeline not None):
    """The capture that it takes part in, if rtcore began that."""
    return None if timeline.capture is None or timeline.capture.foreign else timeline.capture


def capture_of(CaptureGuard recording not None):
    return recording.capture


def has_ended(Capture capture not None) -> bool:
    return capture.ended


def awaited_points(target) -> list:
    """The (timeline, count) pairs that a wait for a stream, an event, a buffer or a device is a wait for."""
    if isinstance(target, DeviceCore):
        return [(each, (<Timeline>each).submitted) for each in tuple((<DeviceCore>target).timelines)]
    if not isinstance(target, Owner) or (<Owner>target).resource is None:
        return []
    if isinstance(target, Stream):
        return [((<Stream>target).resource, (<Timeline>(<Stream>target).resource).submitted)]
    if isinstance(target, Event):
        if (<Event>target).recorded_on is None or (<Event>target).capture is not None:
            return []
        return [((<Event>target).recorded_on, (<Event>target).recorded_count)]
    return (<Owner>target).resource.uses() if isinstance(target, Buffer) else []


# Memory


cdef Resource remember(Resource resource):
    """Observers tell allocations apart by these objects, so one that they have seen is never reused."""
    if resource is not None:
        resource.remembered = True
    return resource


def resource_of(owner):
    """What a buffer or a kernel keeps alive. None if it is closed, or something else."""
    return remember((<Owner>owner).resource) if isinstance(owner, Owner) else None


def has_no_owner(Resource resource not None) -> bool:
    return not resource.owners


def extent_of(Memory memory not None) -> tuple:
    """Its address now, and its size."""
    return memory.pointer, memory.nbytes


def is_foreign(Memory memory not None) -> bool:
    """Whether another library allocated it, so that other objects may stand for the same bytes."""
    return memory.foreign


def semantic_of(Memory memory not None):
    return memory.semantic


def chunk_under(Memory memory not None):
    """The allocation that a capture's temporary is cut from, which other temporaries share. Else None."""
    if not isinstance(memory, Suballocation) or type((<Suballocation>memory).arena) is not GraphArena:
        return None
    cdef Block* block = (<Suballocation>memory).block
    return None if block == NULL else remember(memory_under(block))


def is_temporary_of(Memory memory not None, Capture capture) -> bool:
    return memory.held_by_capture(capture) is not memory


def memory_held_by(Executable executable not None) -> list:
    held = [(<Hold>held).resource for held in executable.holds or ()]
    return [remember(resource) for resource in held if isinstance(resource, Memory)]


# Timestamps. These pass the observers by and report no failure, so the program's own calls meet every error.


def record_timestamp(Timeline timeline not None, Event spare):
    """Records a timing event, and returns it with its count. None if the stream is capturing or cannot."""
    cdef Event event = spare
    cdef int status
    if timeline.errors.fault is not None or timeline.phase != OPEN:
        return None
    try:
        if event is None:
            event = create_event(timeline.device, True, False)
        timeline.device.check_usable()
        begin_query(timeline)
    except Error:
        return None
    cdef uint64_t count = timeline.current
    try:
        if timeline.capture is not None:
            return None
        status = record_event(timeline, event)
    finally:
        leave_operation(timeline)
    try:
        # If another library has just begun a capture, querying this event would invalidate it.
        return None if status != RT_OK or timeline.capturing() else (event, count)
    except Error:
        return None


def has_passed(Event event not None):
    """Whether the stream has got to a stamp. None if it never will."""
    cdef NativeEvent handle = event.open()
    if handle.device.fault is not None or process.exiting:
        return None
    cdef int status = handle.query()
    return status == RT_OK if status == RT_OK or status == RT_NOT_READY else None


def milliseconds_between(Event start not None, Event end not None):
    """None if the device cannot say."""
    cdef double milliseconds = 0
    cdef int status = start.open().elapsed_until(end.open(), &milliseconds)
    return milliseconds if status == RT_OK else None
