"""New buffers: for any stream, in one stream's order, and inside a capture."""

from rtcore._native._base cimport (
    OWNED, Capture, DeviceCore, StreamCore, Timeline, cold_path, release, timeline_of,
)
from rtcore._native._memory cimport (
    AllocatingDevice, Allocator, Buffer, DeviceAllocator, GraphArena, Memory, ScratchArena, Tags, allocate,
    allocate_ordered, allocator_of, attach_new, to_tags,
)


cdef inline Tags tags_of(object semantic, object key, object subkey):
    return None if semantic is None and key is None and subkey is None else to_tags(semantic, key, subkey)


cdef inline int attach_memory(
    Buffer buffer, DeviceCore device, bint pinned, uint64_t alignment, StreamCore stream, Tags tags,
) except -1:
    cdef Allocator source = (<AllocatingDevice>device).pinned_source if pinned else allocator_of(device)
    cdef Memory memory
    if source is None or not buffer.size:
        memory = allocate(device, 0, 0, pinned)
    elif type(source) is DeviceAllocator and stream is not None and source.device is device:
        memory = allocate_ordered(timeline_of(stream), buffer.size, alignment)
    else:
        memory = source.obtain(device, buffer.size, alignment, stream, tags)
    attach_new(buffer, memory)
    return 0


cdef inline Buffer label(Buffer buffer, object semantic, bint movable):
    if semantic is not None:
        (<Memory>buffer.resource).semantic = semantic
    (<Memory>buffer.resource).movable = movable
    return buffer


cdef inline bint follow_capture(Timeline timeline) except -1:
    """Brings `timeline.capture` up to date, and says whether there is one."""
    if timeline.origin != OWNED:
        timeline.device.check_usable()
        timeline.lock_if_open()  # finds out about another library's capture
        release(timeline.lock)
    return timeline.capture is not None


cdef inline int empty_on(StreamCore stream, Buffer buffer, uint64_t alignment, Tags tags) except -1:
    cdef Timeline timeline = timeline_of(stream)
    if not follow_capture(timeline):
        return attach_memory(buffer, timeline.device, False, alignment, stream, tags)
    cold_path()
    cdef Capture capture = timeline.capture
    cdef GraphArena arena = None if capture.foreign else (<OwnCapture>capture).temporaries
    return attach_captured_memory(buffer, timeline, capture, arena, alignment, tags)


cdef int attach_captured_memory(
    Buffer buffer, Timeline timeline, Capture capture, GraphArena arena, uint64_t alignment, Tags tags,
) except -1:
    """Ordinary memory that the graph owns. Memory nodes would limit a graph to one executable."""
    timeline.device.check_usable()
    if arena is None or not buffer.size:
        attach_memory(buffer, timeline.device, False, alignment, None, tags)
    else:
        attach_new(buffer, arena.take(timeline, buffer.size, alignment, tags))
    if not capture.ended:
        capture.hold(buffer.resource)
    return 0


cdef GraphArena scratch_arena_of(OwnCapture capture, Timeline timeline):
    cdef GraphArena arena = capture.temporaries or capture.scratch
    if arena is None:
        arena = GraphArena.__new__(GraphArena)
        arena.serve(capture, timeline)
        capture.scratch = arena
    return arena


cdef Buffer scratch_on(StreamCore stream, object arenas, Buffer buffer, uint64_t alignment):
    """`arenas` is the stream's `threading.local`."""
    cdef Timeline timeline = timeline_of(stream)
    cdef Capture capture
    cdef GraphArena shared
    if follow_capture(timeline):
        capture = timeline.capture
        shared = None if capture.foreign else scratch_arena_of(<OwnCapture>capture, timeline)
        attach_captured_memory(buffer, timeline, capture, shared, alignment, to_tags("workspace", None, None))
        return label(buffer, "workspace", False)
    if not buffer.size:
        empty_on(stream, buffer, 0, None)
        return buffer
    arena = getattr(arenas, "arena", None)
    if arena is None:
        arena = arenas.arena = ScratchArena.__new__(ScratchArena)
    timeline_of(stream)
    attach_new(buffer, (<ScratchArena>arena).take(stream, buffer.size, alignment))
    return buffer
