"""The allocator that calls another package's C functions."""

cimport cython

from rtcore._native._backend cimport RT_HOST_DEVICE, RT_OK
from rtcore._native._base cimport DeviceCore, StreamCore, Timeline, empty_operation

from rtcore._errors import ClosedError, Error, OutOfMemoryError

cdef str NOT_FROM_PYTHON = "this allocator comes from rtcore.capi.make_allocator, in Cython"


@cython.final
@cython.no_gc
cdef class FunctionMemory(ExternalMemory):
    cdef FunctionAllocator allocator

    cdef int destroy(self) except -1:
        cdef FunctionAllocator allocator = self.allocator
        cdef bint pushed
        self.allocator = None
        with nogil:
            pushed = self.device.table.device_push(self.device.native) == RT_OK
            allocator.free_function(allocator.context, self.pointer, self.nbytes)
            if pushed:
                self.device.table.device_pop(self.device.native)
        return RT_OK


@cython.final
cdef class FunctionAllocator(Allocator):
    """Memory from two C functions."""

    cdef Allocate allocate_function
    cdef Free free_function
    cdef void* context
    cdef object owner

    def __init__(self):
        raise TypeError(NOT_FROM_PYTHON)

    cdef Memory obtain_builtin(
        self, DeviceCore device, uint64_t nbytes, uint64_t alignment, StreamCore stream, Tags tags,
    ):
        cdef FunctionMemory memory = FunctionMemory.__new__(FunctionMemory)
        cdef bint pushed
        if self.allocate_function == NULL:
            raise TypeError(NOT_FROM_PYTHON)
        self.bind(device)
        device.check_usable()
        if stream is not None:
            if stream.resource is None:
                raise ClosedError("The stream is closed.")
            memory.allocated_on = <Timeline>stream.resource
            empty_operation(memory.allocated_on)
            memory.note_use(memory.allocated_on, memory.allocated_on.count_so_far())
        alignment = max(alignment, <uint64_t>device.info.alignment)
        with nogil:
            pushed = device.table.device_push(device.native) == RT_OK
            memory.pointer = self.allocate_function(self.context, nbytes, alignment)
            if pushed:
                device.table.device_pop(device.native)
        if not memory.pointer:
            error = OutOfMemoryError(f"{self!r} has no room for {describe_size(nbytes)}.")
            error.requested = nbytes
            raise error
        memory.device, memory.nbytes, memory.allocator = device, nbytes, self
        memory.on_host = device.traits & RT_HOST_DEVICE
        if memory.pointer % alignment:
            memory.destroy()
            raise Error(f"{self!r} gave {memory.pointer:#x}, which is not aligned to {alignment} bytes.")
        return memory

    def __repr__(self) -> str:
        return f"<rtcore allocator of C functions on {self.device}>"


cdef object from_functions(DeviceCore device, Allocate allocate, Free free, void* context, object owner):
    if allocate == NULL or free == NULL:
        raise ValueError("an allocator needs both of its functions")
    cdef FunctionAllocator allocator = FunctionAllocator.__new__(FunctionAllocator)
    allocator.device, allocator.context, allocator.owner = device, context, owner
    allocator.allocate_function, allocator.free_function = allocate, free
    return allocator
