"""What all allocators share, the backend's own, and the guard round those that users write."""

cimport cython
from cpython.number cimport PyIndex_Check, PyNumber_Index
from cpython.object cimport PyObject

from rtcore._native._backend cimport RT_HOST_DEVICE, RT_OK
from rtcore._native._base cimport (
    Disposer, Hold, Patience, Timeline, begin_wait, classes, hold, hold_interrupts, postpone_interrupt,
    resume_interrupts, to_index,
)

import warnings

from rtcore._errors import CaptureError, ClosedError, Error, OutOfMemoryError

cdef extern from *:
    """
    // The ScriptedMemory that a user's allocator is being asked for.
    static thread_local PyObject* being_asked = nullptr;
    """
    PyObject* being_asked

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
    if stream is None:
        return None
    if not isinstance(stream, classes.stream):
        raise TypeError(f"stream must be a stream or None, not {type(stream).__name__}")
    if (<Owner>stream).resource is None:
        raise ClosedError("The stream is closed.")
    return <Timeline>(<Owner>stream).resource


@cython.final
@cython.no_gc
cdef class ScriptedMemory(Loan):
    cdef Allocator allocator
    cdef Owner stream
    cdef Memory source  # while it is asked for: the last thing that one of rtcore's allocators gave out

    cdef int recycle(self) except -1:
        self.allocator.unreturned += 1
        return self.settle()

    cdef int release(self) except -1:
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
            allocator.unreturned -= self.retired
        return RT_OK


cdef object ask_script(Allocator allocator, ScriptedMemory memory, uint64_t alignment, Tags tags):
    """Calls a user's `allocate`, and checks that the answer is an address."""
    global being_asked
    cdef PyObject* outer = being_asked
    asked, nbytes = f"{type(allocator).__name__}.allocate", memory.nbytes
    being_asked = <PyObject*>memory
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
        being_asked = outer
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


cdef str flaw_of(ScriptedMemory memory, Memory source, uint64_t alignment):
    if memory.pointer % alignment:
        return f"is not aligned to the {alignment} bytes asked for"
    if source is None or source.pointer != memory.pointer:
        return None
    if source.device is not memory.device and not source.pinned:
        return f"is memory of {source.device.label}, not of {memory.device.label}"
    if source.nbytes < memory.nbytes:
        return f"has {source.nbytes} bytes, not the {memory.nbytes} asked for"
    return None


cdef Memory take_scripted(
    Allocator allocator, DeviceCore device, uint64_t nbytes, uint64_t alignment, Owner stream, Tags tags,
):
    cdef Patience patience
    cdef ScriptedMemory memory = ScriptedMemory.__new__(ScriptedMemory)
    cdef Timeline timeline = optional_timeline_of(stream)
    device.check_usable()
    if not allocator.depth and type(allocator).free is Allocator.free:
        raise NotImplementedError(f"{type(allocator).__name__} must define free() as well as allocate().")
    if timeline is not None:
        timeline.enter()  # holds back a producer that is far ahead
        timeline.finish(RT_OK, "")
    alignment, tags = max(alignment, <uint64_t>device.info.alignment), tags or Tags.__new__(Tags)
    memory.device, memory.nbytes, memory.stream = device, nbytes, stream
    cdef bint expects_more = allocator.unreturned > 0
    try:
        memory.pointer = ask_script(allocator, memory, alignment, tags)
    except MemoryError:
        if not expects_more:
            raise
    if not memory.pointer:
        wait_for_parked(device)
        begin_wait(&patience, None)
        (<Disposer>device.disposer).flush(&patience, FLUSH_SECONDS)
        memory.pointer = ask_script(allocator, memory, alignment, tags)
    flaw = flaw_of(memory, memory.source, alignment)
    memory.allocator, memory.source = allocator, None
    if flaw is not None:
        memory.release()
        raise Error(f"{type(allocator).__name__}.allocate returned {memory.pointer:#x}, which {flaw}.")
    memory.pinned, memory.on_host = allocator.pinned, allocator.pinned or device.traits & RT_HOST_DEVICE
    if timeline is not None:
        memory.home = timeline
        memory.note(timeline, timeline.so_far())
    return memory


cdef class Allocator:
    """The base of allocators. A subclass gives `allocate` and `free`."""

    def __cinit__(self):
        self.lent = {}
        self.scripted = type(self).allocate is not Allocator.allocate or type(self).free is not Allocator.free

    cdef Memory obtain(self, DeviceCore device, uint64_t nbytes, uint64_t alignment, Owner stream, Tags tags):
        """Memory for the caller to own at once, in the order of `stream` if any. Never zero bytes."""
        if self.scripted:
            return take_scripted(self, device, nbytes, alignment, stream, tags)
        return self.take(device, nbytes, alignment, stream, tags)

    cdef Memory take(self, DeviceCore device, uint64_t nbytes, uint64_t alignment, Owner stream, Tags tags):
        raise NotImplementedError(f"{type(self).__name__} must define allocate() and free().")

    cdef int bind(self, DeviceCore device) except -1:
        if self.home is not None and self.home is not device:
            raise ValueError(f"an allocator of {self.home.label} cannot serve {device.label}")
        self.home = device
        return 0

    cdef int stack_on(self, object upstream) except -1:
        if not isinstance(upstream, Allocator):
            raise TypeError(
                f"upstream must be an allocator, such as dev.allocator, not {type(upstream).__name__}")
        if (<Allocator>upstream).depth < 0:
            raise TypeError(f"upstream is a {type(upstream).__name__} whose __init__ has not run")
        if (<Allocator>upstream).depth >= MAX_DEPTH:
            raise ValueError(f"an allocator can have at most {<int>MAX_DEPTH} others under it")
        self.depth = (<Allocator>upstream).depth + 1
        self.home, self.pinned = (<Allocator>upstream).home, (<Allocator>upstream).pinned
        return 0

    def allocate(self, nbytes, alignment=None, stream=None, **tags) -> int:
        """The address of `nbytes` bytes, ready for any stream, or for what `stream` does next."""
        cdef Timeline timeline = optional_timeline_of(stream)
        cdef uint64_t size = to_size(nbytes, "nbytes"), aligned = to_alignment(alignment)
        cdef Tags labels = to_tags(tags.get("semantic"), tags.get("key"), tags.get("subkey"))
        cdef DeviceCore device = self.home if timeline is None else timeline.device
        if device is None:
            device = classes.current_device() if being_asked == NULL else (<ScriptedMemory>being_asked).device
        device.check_usable()
        if timeline is not None and timeline.capturing():
            raise CaptureError("A graph cannot own a raw allocation. Use the stream's empty() in a capture.")
        if not size:
            return 0
        cdef Memory memory = self.take(device, size, aligned, stream, labels)
        self.lent[memory.pointer] = hold(memory, None)
        if being_asked != NULL:
            (<ScriptedMemory>being_asked).source = memory
        return memory.pointer

    def free(self, ptr, nbytes, stream=None) -> None:
        """Takes back what `allocate` gave, after the work now queued on `stream` if there is one."""
        cdef Timeline timeline = optional_timeline_of(stream)
        pointer, size = to_index(ptr, "ptr"), to_size(nbytes, "nbytes")
        if pointer == 0 and size == 0:
            return
        cdef Hold claim = self.lent.get(pointer)
        if claim is None:
            raise ValueError(f"{pointer:#x} did not come from this allocate(), or is free already")
        if claim.resource.nbytes != size:
            raise ValueError(f"{pointer:#x} has {claim.resource.nbytes} bytes, not {size}")
        if timeline is not None:
            claim.resource.note(timeline, timeline.so_far())
        self.lent.pop(pointer, None)

    def __repr__(self) -> str:
        return f"<rtcore.Allocator {type(self).__qualname__}>"


@cython.final
cdef class DeviceAllocator(Allocator):
    """The backend's own allocator, at the bottom of every stack."""

    def __init__(self):
        raise TypeError("a device's own allocator comes from dev.allocator")

    cdef Memory take(self, DeviceCore device, uint64_t nbytes, uint64_t alignment, Owner stream, Tags tags):
        if device is not self.home:
            self.bind(device)
        if stream is None or self.pinned:
            return allocate(device, nbytes, alignment, self.pinned)
        if stream.resource is None:
            raise ClosedError("The stream is closed.")
        return allocate_ordered(<Timeline>stream.resource, nbytes, alignment)

    def __repr__(self) -> str:
        return f"<rtcore {'pinned ' if self.pinned else ''}allocator of {self.home}>"


cdef DeviceAllocator backend_allocator(DeviceCore device, bint pinned):
    cdef DeviceAllocator allocator = DeviceAllocator.__new__(DeviceAllocator)
    allocator.home, allocator.pinned = device, pinned
    return allocator
