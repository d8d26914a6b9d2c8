"""Other libraries' memory as buffers."""

cimport cython
from cpython.object cimport PyObject, PyTypeObject, traverseproc, visitproc
from cpython.ref cimport Py_INCREF

from rtcore._native._backend cimport RT_HOST_DEVICE, RT_NOT_FOUND, RT_NOT_SUPPORTED, RT_OK, rt_pointer_info
from rtcore._native._base cimport (
    DeviceCore, Owner, call_backend, fix_address, held_bytes, hold, is_plain, release_must_wait,
    release_reference, root_of, to_index,
)
from rtcore._native._memory cimport Buffer, ExternalMemory, Memory, plan_buffer, span_of

import weakref
from functools import partial

from rtcore._errors import ClosedError

cdef dict seen_owners = {}  # weak references by id, as arrays do not hash


@cython.no_gc_clear
cdef class ForeignMemory(ExternalMemory):
    cdef object owner
    cdef bint plain  # letting go of the owner runs no code that might break a capture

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


cdef inline int check_address(Buffer buffer, uint64_t pointer) except -1:
    if buffer.size and not 0 < pointer <= <uint64_t>-1 - span_of(buffer):
        raise ValueError(f"{pointer:#x} is not the address of {buffer.size} bytes")
    if buffer.size and pointer & (buffer.element.alignment - 1):
        raise ValueError(f"{pointer:#x} is not aligned for {buffer.element.dtype}")
    return 0


cdef Buffer borrow(
    Buffer buffer, DeviceCore device, uint64_t pointer, object owner, bint pinned, bint readonly,
):
    """Attaches a planned buffer to memory that `owner` keeps alive."""
    cdef ForeignMemory memory = ForeignMemory.__new__(ForeignMemory)
    device.check_usable()
    check_address(buffer, pointer)
    memory.device, memory.pointer, memory.owner, memory.foreign = device, pointer, owner, True
    memory.pinned, memory.on_host = pinned, pinned or device.traits & RT_HOST_DEVICE
    memory.nbytes, memory.in_cycles = 0 if owner is None else span_of(buffer), owner is not None
    buffer.read_only = readonly
    return buffer.attach(memory, 0)


cdef int discount_if_seen(Buffer buffer, object owner) except -1:
    """Weights that are passed to every launch must not count towards a stream's bound each time."""
    if type(buffer.resource) is not ForeignMemory:
        return 0
    (<ForeignMemory>buffer.resource).plain = is_plain(owner)
    root = root_of(owner)
    if is_seen(owner):
        buffer.resource.nbytes = 0
    elif root is not owner and not is_seen(root):
        buffer.resource.nbytes = max(buffer.resource.nbytes, held_bytes(root))
    return 0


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


cdef tuple locate(DeviceCore device, object ptr):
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
    if isinstance(owner, Buffer) and (<Buffer>owner).device is device and owner.contiguous:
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


def permanent_address(Buffer buffer not None) -> int:
    """For an export that has no end: the memory never moves again."""
    buffer.memory().wait_for_move()
    cdef Memory memory = buffer.memory()
    if memory.movable:
        fix_address(memory)
    return memory.pointer + buffer.offset if buffer.size else 0
