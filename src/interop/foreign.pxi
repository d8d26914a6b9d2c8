"""Other libraries' memory as buffers, and the order between their streams and rtcore's."""

cimport cython
from cpython.object cimport PyObject, PyTypeObject, traverseproc, visitproc
from cpython.ref cimport Py_INCREF
from libc.stdint cimport uintptr_t

from rtcore._native._backend cimport (
    RT_HOST_DEVICE, RT_NOT_FOUND, RT_NOT_SUPPORTED, RT_OK, rt_pointer_info, rt_stream_options,
)
from rtcore._native._base cimport (
    DETACHED, Deadline, DeviceCore, Fence, Owner, StreamCore, Timeline, acquire, add_owner, begin_operation,
    call_backend, end_operation, fix_address, held_bytes, hold, hooks, in_callback, is_plain, open_timeline,
    postpone_interrupt, release, release_must_wait, release_reference, root_of, start_deadline, to_index, use,
)
from rtcore._native._memory cimport Buffer, ExternalMemory, Memory, is_foreign_array, plan_buffer

import weakref
from functools import partial

from rtcore._errors import CaptureError, ClosedError, Error

cdef enum:
    MAX_HANDOVER_STREAMS = 8
    LOWEST_HANDLE = 4096

cdef dict handover_timelines = {}  # by device
cdef dict seen_owners = {}  # weak references by id, as arrays do not hash


@cython.final
@cython.no_gc_clear
cdef class ForeignMemory(ExternalMemory):
    cdef object owner
    cdef bint plain  # letting go of the owner runs no code that might break a capture
    cdef void* producer  # the stream of an argument's array interface

    cdef int retire(self) except -1:
        # An argument is let go of once its operation is queued. The producer's later work must follow that.
        cdef void* producer = self.producer
        self.producer = NULL
        try:
            if producer != NULL and not in_callback():
                hand_over(self, producer)
        except Error:
            pass  # a fault, or a capture that began meanwhile: the streams' users are told of either
        except BaseException as error:
            if not postpone_interrupt(error):
                raise
        finally:
            ExternalMemory.retire(self)
        return 0

    cdef int dispose(self) except -1:
        return self.destroy() if self.plain else ExternalMemory.dispose(self)

    cdef int destroy(self) except -1:
        cdef PyObject* owner = <PyObject*>self.owner
        Py_INCREF(self.owner)
        self.owner = None
        release_reference(owner)
        return RT_OK


cdef int traverse_foreign(PyObject* memory, visitproc visit, void* argument) noexcept:
    """An owner may store its own buffer. The collector sees that cycle only when the memory can go."""
    if not (<ForeignMemory>memory).is_idle() or release_must_wait():
        return 0
    return visit(<PyObject*>(<ForeignMemory>memory).owner, argument)


(<PyTypeObject*>ForeignMemory).tp_traverse = <traverseproc>traverse_foreign


cdef Buffer borrow(
    Buffer buffer, DeviceCore device, uint64_t pointer, object owner, bint pinned, bint readonly,
):
    """Attaches a planned buffer to memory that `owner` keeps alive."""
    cdef ForeignMemory memory = ForeignMemory.__new__(ForeignMemory)
    device.check_usable()
    if buffer.size and not 0 < pointer <= <uint64_t>-1 - buffer.size:
        raise ValueError(f"{pointer:#x} is not the address of {buffer.size} bytes")
    if buffer.size and pointer % buffer.element.alignment:
        raise ValueError(f"{pointer:#x} is not aligned for {buffer.element.dtype}")
    memory.device, memory.pointer, memory.owner, memory.foreign = device, pointer, owner, True
    memory.pinned, memory.on_host = pinned, pinned or device.traits & RT_HOST_DEVICE
    memory.nbytes, memory.in_cycles = 0 if owner is None else buffer.size, owner is not None
    buffer.read_only = readonly
    return buffer.attach(memory, 0)


def discount_if_seen(Buffer buffer not None, owner) -> None:
    """Weights that are passed to every launch must not count towards a stream's bound each time."""
    if type(buffer.resource) is not ForeignMemory:
        return
    (<ForeignMemory>buffer.resource).plain = is_plain(owner)
    root = root_of(owner)
    if is_seen(owner):
        buffer.resource.nbytes = 0
    elif root is not owner and not is_seen(root):
        buffer.resource.nbytes = max(buffer.resource.nbytes, held_bytes(root))


cdef bint is_seen(object owner) except -1:
    """Whether this has been asked about it before."""
    if id(owner) in seen_owners:
        return True
    try:
        # The callback runs no Python code, in which Ctrl-C would be lost.
        seen_owners[id(owner)] = weakref.ref(owner, partial(seen_owners.pop, id(owner)))
    except TypeError:
        pass  # it has no weak references, so it counts each time
    return False


cdef uint64_t to_address(object value, str what) except? 0:
    value = to_index(value, what)
    if not 0 <= value < 2**64:
        raise ValueError(f"{what} must be an address, from 0 to 2**64 - 1")
    return value


def locate(DeviceCore device not None, ptr):
    """(device index, whether it is pinned host memory) for an address that the backend knows, else None."""
    cdef rt_pointer_info info = rt_pointer_info(0, False)
    cdef uint64_t pointer = to_address(ptr, "ptr")
    device.check_usable()
    if not pointer:
        return None
    cdef int status = call_backend(device, device.table.pointer_inspect, pointer, &info)
    if status == RT_NOT_FOUND or status == RT_NOT_SUPPORTED:
        return None
    device.check(status, "look up an address")
    return info.device_index, info.on_host != 0


def wrap(DeviceCore device not None, ptr, shape, dtype, owner, bint readonly):
    cdef Buffer whole, buffer = plan_buffer(shape, dtype)
    cdef uint64_t start, pointer = to_address(ptr, "ptr")
    if isinstance(owner, Buffer) and (<Buffer>owner).device is device:
        whole = <Buffer>owner
        start = whole.memory().pointer + whole.offset
        if start <= pointer <= start + whole.size and buffer.size <= start + whole.size - pointer:
            buffer = whole.view(dtype, shape, pointer - start)
            buffer.read_only = whole.read_only or readonly
            return buffer
    kept = owner
    if isinstance(owner, Owner):
        if (<Owner>owner).resource is None:
            raise ClosedError(f"The owner is a closed {type(owner).__name__}.")
        kept = owner, hold((<Owner>owner).resource)
    index, pinned = locate(device, pointer) or (device.index, False)
    if index != device.index and not pinned:
        raise ValueError(f"{pointer:#x} is memory of {device.kind}:{index}, not of {device.label}")
    discount_if_seen(borrow(buffer, device, pointer, kept, pinned, readonly), owner)
    return buffer


def freeze(Buffer buffer not None) -> None:
    buffer.read_only = True


def permanent_address(Buffer buffer not None) -> int:
    """For an export that has no end: the memory never moves again."""
    buffer.memory().wait_for_move()
    cdef Memory memory = buffer.memory()
    if memory.movable:
        fix_address(memory)
    return memory.pointer + buffer.offset if buffer.size else 0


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
    if not timeline.capturing() and hand_over(buffer.memory(), timeline.native):
        note_ready_on(stream, buffer)


def follow_producer(StreamCore stream not None, producer, Buffer argument) -> None:
    """Makes a stream wait for all work now on another library's, and that one for the use of `argument`."""
    cdef Timeline timeline = stream.timeline()
    cdef DeviceCore device = timeline.device
    cdef void* native = to_stream(producer)
    cdef int status = RT_OK
    device.check_usable()
    if timeline.capturing():
        return
    if is_capturing(device, native):
        raise CaptureError(
            "The array's own stream is capturing, so its work is recorded and not run, and a stream outside "
            "the capture cannot wait for it. Queue on that stream, through dev.wrap_stream()."
        )
    if argument is not None and type(argument.resource) is ForeignMemory:
        (<ForeignMemory>argument.resource).producer = native
    if native == timeline.native:
        return
    cdef Fence fence = timeline.new_fence()
    cdef void* marker = fence.event
    begin_operation(timeline)
    try:
        if timeline.capture is None:
            with nogil:
                status = (
                    device.table.event_record(device.native, native, marker)
                    or device.table.stream_wait(device.native, timeline.native, marker)
                )
    finally:
        end_operation(timeline, status, "wait for another library's stream")


def note_ready_on(StreamCore stream not None, Buffer buffer not None) -> None:
    """Notes that a buffer is ready only once this stream has got this far."""
    cdef Timeline timeline = stream.timeline()
    cdef Memory memory = buffer.memory()
    begin_operation(timeline)
    try:
        if timeline.capture is None:
            use(timeline, <void*>memory)
    finally:
        end_operation(timeline, RT_OK, "")


cdef object import_if_foreign(object value, StreamCore stream, bint for_copy):
    """Another library's array becomes a buffer that is ready for `stream`. Anything else stays as it is."""
    return hooks.import_array(value, stream, for_copy) if is_foreign_array(value) else value
