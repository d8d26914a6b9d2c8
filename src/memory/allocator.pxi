"""What all allocators share, the backend's own, and the guard round those that users write."""

cimport cython
from cpython.number cimport PyIndex_Check, PyNumber_Index
from cpython.object cimport PyObject

from rtcore._native._backend cimport RT_HOST_DEVICE, RT_OK
from rtcore._native._base cimport (
    Deadline, DeviceCore, Hold, StreamCore, Timeline, checked_timeline, empty_operation, hold,
    hold_interrupts, hooks, postpone_interrupt, resume_interrupts, start_deadline, to_index,
)

import warnings

from rtcore._errors import CaptureError, ClosedError, Error, OutOfMemoryError

cdef extern from *:
    """
    // The UserMemory that a user's allocator is being asked for.
    static thread_local PyObject* pending_request = nullptr;
    """
    PyObject* pending_request

cdef enum:
    MAX_DEPTH = 32

# The thread that runs deferred frees may be the one that is waiting for them.
cdef double FLUSH_SECONDS = 1.0
cdef object MAX_SIZE = (1 << 63) - 1


@cython.final
@cython.no_gc
cdef class Tags:
    pass


cdef Tags to_tags(object semantic, object key, object subkey):
    if not (semantic is None or isinstance(semantic, str)):
        raise TypeError(f"semantic must be a string, not {type(semantic).__name__}")
    for name, value in (("key", key), ("subkey", subkey)):
        if not (value is None or isinstance(value, (str, int))):
            raise TypeError(f"{name} must be a string or an integer, not {type(value).__name__}")
    cdef Tags tags = Tags.__new__(Tags)
    tags.semantic, tags.key, tags.subkey = semantic, key, subkey
    return tags


cdef uint64_t to_size(object nbytes, str what) except? 0:
    nbytes = to_index(nbytes, what)
    if nbytes < 0:
        raise ValueError(f"{what} must be zero or more bytes, not {nbytes}")
    if nbytes > MAX_SIZE:
        raise OverflowError(f"{what} must be under 2**63 bytes")
    return nbytes


cdef Timeline optional_timeline_of(object stream):
    return None if stream is None else checked_timeline(stream, "stream must be a stream or None")


@cython.final
@cython.no_gc
cdef class UserMemory(ExternalMemory):
    cdef Allocator allocator
    cdef StreamCore stream
    cdef Memory source  # while it is asked for: the last thing that one of rtcore's allocators gave out

    cdef int recycle(self) except -1:
        self.allocator.pending_frees += 1
        return self.dispose_when_idle()

    cdef int destroy(self) except -1:
        cdef Allocator allocator = self.allocator
        self.allocator = None
        stream = None if self.stream is None or self.stream.resource is None else self.stream
        self.stream = None
        hold_interrupts()
        try:
            allocator.free(self.pointer, self.nbytes, stream)
        except BaseException as error:
            if not postpone_interrupt(error):
                warnings.warn(
                    f"{type(allocator).__name__}.free raised {error!r} for {describe_size(self.nbytes)}, "
                    "which may be leaked.", RuntimeWarning, stacklevel=1)
        finally:
            resume_interrupts()
            allocator.pending_frees -= self.retired
        return RT_OK


cdef object call_user_allocate(Allocator allocator, UserMemory memory, uint64_t alignment, Tags tags):
    """Calls a user's `allocate`, and checks that the answer is an address."""
    global pending_request
    cdef PyObject* outer = pending_request
    asked, nbytes = f"{type(allocator).__name__}.allocate", memory.nbytes
    pending_request = <PyObject*>memory
    try:
        pointer = allocator.allocate(
            nbytes, alignment, memory.stream, semantic=tags.semantic, key=tags.key, subkey=tags.subkey)
    except RecursionError as error:
        raise Error(f"{asked} calls itself. Have it ask an upstream allocator, not the device.") from error
    except Exception as error:
        note = f"Raised by {asked}, for {describe_size(nbytes)} on {memory.device.label}."
        if note not in getattr(error, "__notes__", ()):
            error.add_note(note)
        raise
    finally:
        pending_request = outer
    if isinstance(pointer, bool) or not PyIndex_Check(pointer):
        raise TypeError(f"{asked} must return an address as an int, not {type(pointer).__name__}")
    pointer = PyNumber_Index(pointer)
    if pointer == 0:
        error = OutOfMemoryError(f"{asked} returned a null pointer for {describe_size(nbytes)}.")
        error.requested = nbytes
        raise error
    if not 0 < pointer < 2**64 - <object>nbytes:
        raise Error(f"{asked} returned {pointer:#x}, which is no address.")
    return pointer


cdef str problem_with(UserMemory memory, Memory source, uint64_t alignment):
    if memory.pointer % alignment:
        return f"is not aligned to the {alignment} bytes asked for"
    if source is None or source.pointer != memory.pointer:
        return None
    if source.device is not memory.device and not source.pinned:
        return f"is memory of {source.device.label}, not of {memory.device.label}"
    if source.nbytes < memory.nbytes:
        return f"has {source.nbytes} bytes, not the {memory.nbytes} asked for"
    return None


cdef Memory obtain_from_user(
    Allocator allocator, DeviceCore device, uint64_t nbytes, uint64_t alignment, StreamCore stream, Tags tags,
):
    cdef Deadline deadline
    cdef UserMemory memory = UserMemory.__new__(UserMemory)
    cdef Timeline timeline = optional_timeline_of(stream)
    device.check_usable()
    if not allocator.depth and type(allocator).free is Allocator.free:
        raise NotImplementedError(f"{type(allocator).__name__} must define free() as well as allocate().")
    if timeline is not None:
        empty_operation(timeline)
    alignment, tags = max(alignment, <uint64_t>device.info.alignment), tags or Tags.__new__(Tags)
    memory.device, memory.nbytes, memory.stream = device, nbytes, stream
    cdef bint expects_more = allocator.pending_frees > 0
    try:
        memory.pointer = call_user_allocate(allocator, memory, alignment, tags)
    except MemoryError:
        if not expects_more:
            raise
    if not memory.pointer:
        wait_for_deferred(device)
        start_deadline(&deadline, None)
        device.disposer.flush(&deadline, FLUSH_SECONDS)
        memory.pointer = call_user_allocate(allocator, memory, alignment, tags)
    problem = problem_with(memory, memory.source, alignment)
    memory.allocator, memory.source = allocator, None
    if problem is not None:
        memory.destroy()
        raise Error(f"{type(allocator).__name__}.allocate returned {memory.pointer:#x}, which {problem}.")
    memory.pinned, memory.on_host = allocator.pinned, allocator.pinned or device.traits & RT_HOST_DEVICE
    if timeline is not None:
        memory.allocated_on = timeline
        memory.note_use(timeline, timeline.count_so_far())
    return memory


cdef class Allocator:
    """The base of allocators. A subclass gives `allocate` and `free`."""

    def __cinit__(self):
        self.raw_allocations = {}
        self.user_defined = (
            type(self).allocate is not Allocator.allocate or type(self).free is not Allocator.free)

    cdef Memory obtain(
        self, DeviceCore device, uint64_t nbytes, uint64_t alignment, StreamCore stream, Tags tags,
    ):
        """Memory for the caller to own at once, in the order of `stream` if any. Never zero bytes."""
        if self.user_defined:
            return obtain_from_user(self, device, nbytes, alignment, stream, tags)
        return self.obtain_builtin(device, nbytes, alignment, stream, tags)

    cdef Memory obtain_builtin(
        self, DeviceCore device, uint64_t nbytes, uint64_t alignment, StreamCore stream, Tags tags,
    ):
        raise NotImplementedError(f"{type(self).__name__} must define allocate() and free().")

    cdef int bind(self, DeviceCore device) except -1:
        if self.device is not None and self.device is not device:
            raise ValueError(f"an allocator of {self.device.label} cannot serve {device.label}")
        self.device = device
        return 0

    cdef int set_upstream(self, object upstream) except -1:
        if not isinstance(upstream, Allocator):
            raise TypeError(
                f"upstream must be an allocator, such as dev.allocator, not {type(upstream).__name__}")
        if (<Allocator>upstream).depth < 0:
            raise TypeError(f"upstream is a {type(upstream).__name__} whose __init__ has not run")
        if (<Allocator>upstream).depth >= MAX_DEPTH:
            raise ValueError(f"an allocator can have at most {<int>MAX_DEPTH} others under it")
        self.depth = (<Allocator>upstream).depth + 1
        self.device, self.pinned = (<Allocator>upstream).device, (<Allocator>upstream).pinned
        return 0

    def allocate(self, nbytes, alignment=None, stream=None, **tags) -> int:
        """The address of `nbytes` bytes, ready for any stream, or for what `stream` does next."""
        cdef Timeline timeline = optional_timeline_of(stream)
        cdef uint64_t size = to_size(nbytes, "nbytes"), aligned = to_alignment(alignment)
        cdef Tags labels = to_tags(tags.get("semantic"), tags.get("key"), tags.get("subkey"))
        cdef DeviceCore device = self.device if timeline is None else timeline.device
        if device is None and pending_request != NULL:
            device = (<UserMemory>pending_request).device
        if device is None:
            device = hooks.current_device()
        device.check_usable()
        if timeline is not None and timeline.capturing():
            raise CaptureError("A graph cannot own a raw allocation. Use the stream's empty() in a capture.")
        if not size:
            return 0
        cdef Memory memory = self.obtain_builtin(device, size, aligned, stream, labels)
        self.raw_allocations[memory.pointer] = hold(memory)
        if pending_request != NULL:
            (<UserMemory>pending_request).source = memory
        return memory.pointer

    def free(self, ptr, nbytes, stream=None) -> None:
        """Takes back what `allocate` gave, after the work now queued on `stream` if there is one."""
        cdef Timeline timeline = optional_timeline_of(stream)
        pointer, size = to_index(ptr, "ptr"), to_size(nbytes, "nbytes")
        if pointer == 0 and size == 0:
            return
        cdef Hold held = self.raw_allocations.get(pointer)
        if held is None:
            raise ValueError(f"{pointer:#x} did not come from this allocate(), or is free already")
        if held.resource.nbytes != size:
            raise ValueError(f"{pointer:#x} has {held.resource.nbytes} bytes, not {size}")
        if timeline is not None:
            held.resource.note_use(timeline, timeline.count_so_far())
        self.raw_allocations.pop(pointer, None)

    def __repr__(self) -> str:
        return f"<rtcore.Allocator {type(self).__qualname__}>"


@cython.final
cdef class DeviceAllocator(Allocator):
    """The backend's own allocator, at the bottom of every stack."""

    def __init__(self):
        raise TypeError("a device's own allocator comes from dev.allocator")

    cdef Memory obtain_builtin(
        self, DeviceCore device, uint64_t nbytes, uint64_t alignment, StreamCore stream, Tags tags,
    ):
        if device is not self.device:
            self.bind(device)
        if stream is None or self.pinned:
            return allocate(device, nbytes, alignment, self.pinned)
        if stream.resource is None:
            raise ClosedError("The stream is closed.")
        return allocate_ordered(<Timeline>stream.resource, nbytes, alignment)

    def __repr__(self) -> str:
        return f"<rtcore {'pinned ' if self.pinned else ''}allocator of {self.device}>"


cdef DeviceAllocator backend_allocator(DeviceCore device, bint pinned):
    cdef DeviceAllocator allocator = DeviceAllocator.__new__(DeviceAllocator)
    allocator.device, allocator.pinned = device, pinned
    return allocator


cdef Allocator check_allocator(DeviceCore device, object allocator, bint pinned):
    device.check_usable()
    if not isinstance(allocator, Allocator):
        raise TypeError(f"expected an rt.Allocator, not {type(allocator).__name__}")
    if (<Allocator>allocator).pinned != pinned:
        raise ValueError(
            "a pinned allocator is a pool or a tracker on top of the device's own pinned allocator"
            if pinned else "this allocator gives pinned host memory; set it as pinned_allocator"
        )
    if (<Allocator>allocator).device is not None:
        (<Allocator>allocator).bind(device)
    return allocator


cdef class AllocatingDevice(DeviceCore):
    """A device with its allocators. Every open device is one."""

    cdef int set_up_allocators(self) except -1:
        self.memory_source, self.pinned_source = backend_allocator(self, False), backend_allocator(self, True)
        return 0

    @property
    def allocator(self):
        """Where new buffers get their memory. Each returns it to the allocator that it came from."""
        return self.memory_source

    @allocator.setter
    def allocator(self, allocator) -> None:
        self.memory_source = check_allocator(self, allocator, False)

    @property
    def pinned_allocator(self):
        """Where `pinned` gets its memory: at first a pool."""
        return self.pinned_source

    @pinned_allocator.setter
    def pinned_allocator(self, allocator) -> None:
        self.pinned_source = check_allocator(self, allocator, True)
