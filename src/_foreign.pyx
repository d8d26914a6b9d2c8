"""Other libraries' memory as buffers, and the order between their streams and rtcore's."""

cimport cython
from libc.stdint cimport uintptr_t

from rtcore._backend cimport (
    RT_HOST_DEVICE, RT_NOT_FOUND, RT_NOT_SUPPORTED, RT_OK, rt_pointer_info, rt_stream_options,
)
from rtcore._buffer cimport plan_buffer
from rtcore._device cimport to_index
from rtcore._event cimport Event, NativeEvent, create_event
from rtcore._lifetime cimport Owner, hold
from rtcore._memory cimport Loan, Memory
from rtcore._rt cimport Stream
from rtcore._timeline cimport Fence, Timeline, open_timeline
from rtcore._waiting cimport Patience, begin_wait

from rtcore._errors import ClosedError

cdef enum:
    MAX_REMEMBERED_ADDRESSES = 4096
    LOWEST_HANDLE = 4096

cdef set seen_addresses = set()


@cython.final
@cython.no_gc
cdef class Foreign(Loan):
    cdef object owner

    cdef int release(self) except -1:
        self.owner = None
        return RT_OK


cdef Buffer borrow(Buffer buffer, DeviceCore device, uint64_t pointer, object owner, bint pinned, bint readonly):
    """Attaches a planned buffer to memory that `owner` keeps alive."""
    cdef Foreign memory = Foreign.__new__(Foreign)
    device.check_usable()
    if buffer.size and not 0 < pointer <= <uint64_t>-1 - buffer.size:
        raise ValueError(f"{pointer:#x} is not the address of {buffer.size} bytes")
    if buffer.size and pointer % buffer.element.alignment:
        raise ValueError(f"{pointer:#x} is not aligned for {buffer.element.dtype}")
    memory.device, memory.pointer, memory.owner = device, pointer, owner
    memory.pinned, memory.on_host = pinned, pinned or device.traits & RT_HOST_DEVICE
    # Weights that are passed to every launch must not count towards a stream's bound each time.
    if pointer not in seen_addresses:
        if len(seen_addresses) >= MAX_REMEMBERED_ADDRESSES:
            seen_addresses.clear()
        seen_addresses.add(pointer)
        memory.nbytes = buffer.size
    buffer.frozen = readonly
    return buffer.attach(memory, 0)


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
    cdef int status = device.table.pointer_inspect(device.native, pointer, &info) if pointer else RT_NOT_FOUND
    if status == RT_NOT_FOUND or status == RT_NOT_SUPPORTED:
        return None
    device.check(status, "look up an address")
    return info.device_index, info.on_host != 0


def wrap(DeviceCore device not None, ptr, shape, dtype, owner, bint readonly):
    cdef Buffer whole, buffer = plan_buffer(shape, dtype)
    cdef uint64_t start, pointer = to_address(ptr, "ptr")
    if isinstance(owner, Buffer) and (<Buffer>owner).home is device:
        whole = <Buffer>owner
        start = whole.memory().pointer + whole.offset
        if start <= pointer <= start + whole.size and buffer.size <= start + whole.size - pointer:
            buffer = whole.view(dtype, shape, pointer - start)
            buffer.frozen = whole.frozen or readonly
            return buffer
    if isinstance(owner, Owner):
        if (<Owner>owner).resource is None:
            raise ClosedError(f"The owner is a closed {type(owner).__name__}.")
        owner = owner, hold((<Owner>owner).resource, None)
    index, pinned = locate(device, pointer) or (device.index, False)
    if index != device.index and not pinned:
        raise ValueError(f"{pointer:#x} is memory of {device.kind}:{index}, not of {device.label}")
    return borrow(buffer, device, pointer, owner, pinned, readonly)


def freeze(Buffer buffer not None) -> None:
    buffer.frozen = True


def fix_address(Buffer buffer not None) -> int:
    """For an export that has no end: the memory never moves again."""
    buffer.memory().stand_still()
    cdef Memory memory = buffer.memory()
    memory.anchors += memory.movable
    return memory.pointer + buffer.offset if buffer.size else 0


cdef void* to_stream(object handle) except NULL:
    """As DLPack and the CUDA array interface number them: 1 is the legacy stream, 2 the per-thread one."""
    cdef uint64_t value = to_address(handle, "stream")
    if value == 0 or 2 < value < LOWEST_HANDLE:
        raise ValueError(f"stream {value} is not allowed: use 1 for the legacy stream, 2 for the per-thread one")
    return <void*><uintptr_t>value


cdef bint is_capturing(DeviceCore device, void* stream) except -1:
    cdef int active = False
    cdef uint64_t id
    device.check(device.table.capture_find(device.native, stream, &active, &id), "ask if a stream is capturing")
    return active


cdef bint hand_over(Memory memory, void* consumer) except -1:
    """Makes a native stream wait for the work on some memory. False if there is none."""
    cdef Patience patience
    cdef Timeline timeline
    cdef Fence fence
    cdef DeviceCore device = memory.device
    cdef int status
    cdef bint waited = False
    device.check_usable()
    begin_wait(&patience, None)
    for timeline, count in memory.uses():
        if timeline.native == consumer or timeline.completed >= count:
            continue
        # An event from outside a capture would invalidate it.
        if timeline.device.backend is not device.backend or is_capturing(device, consumer):
            timeline.wait(count, &patience)
            continue
        fence = timeline.mark(count)
        if fence is not None:
            with nogil:
                status = device.table.stream_wait(device.native, consumer, fence.event)
            device.check(status, "order another library's stream")
            waited = True
    return waited


def order_consumer(Buffer buffer not None, stream) -> None:
    hand_over(buffer.memory(), to_stream(stream))


def handover_stream(Buffer buffer not None):
    """The handle of a stream that ends with the work on a buffer, or None if that is done."""
    cdef rt_stream_options options = rt_stream_options(0, False, NULL)
    cdef DeviceCore device = buffer.memory().device
    cdef Timeline timeline
    if buffer.query():
        return None
    if device.handover is None:
        timeline = open_timeline(device, &options, None)
        timeline.owners += 1
        device.handover = timeline
    timeline = device.handover
    timeline.turn.take(NULL)
    try:
        return <uintptr_t>timeline.native if hand_over(buffer.memory(), timeline.native) else None
    finally:
        timeline.turn.give()


def consumer_handle(Stream stream not None) -> int:
    """What a producer should order: -1 in a capture, which a wait from outside would invalidate."""
    cdef Timeline timeline = stream.timeline()
    timeline.device.check_usable()
    return -1 if timeline.capturing() else <object><uintptr_t>timeline.native


def follow_producer(Stream stream not None, producer) -> None:
    """Makes a stream wait for all work now on another library's."""
    cdef Timeline timeline = stream.timeline()
    cdef DeviceCore device = timeline.device
    cdef void* native = to_stream(producer)
    cdef int status = RT_OK
    device.check_usable()
    if native == timeline.native or timeline.capturing() or is_capturing(device, native):
        return
    cdef Event event = create_event(device, False, False)
    cdef void* marker = (<NativeEvent>event.resource).native
    timeline.enter()
    try:
        if timeline.capture is None:
            with nogil:
                status = (
                    device.table.event_record(device.native, native, marker)
                    or device.table.stream_wait(device.native, timeline.native, marker)
                )
    except BaseException:
        timeline.leave()
        raise
    timeline.finish(status, "wait for another library's stream")


def arrive_on(Stream stream not None, Buffer buffer not None) -> None:
    """Notes that a buffer is ready only once this stream has got this far."""
    cdef Timeline timeline = stream.timeline()
    cdef Memory memory = buffer.memory()
    timeline.enter()
    if timeline.capture is None:
        timeline.use(memory)
    timeline.finish(RT_OK, "")
