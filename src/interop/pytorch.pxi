"""What DLPack leaves out of a PyTorch tensor: its storage, its lazy flags, and autograd.

PyTorch is never imported here. A tensor's own type shows that the user has done so.
"""

cimport cython
from cpython.object cimport PyObject
from libc.stdint cimport uintptr_t

from rtcore._native._backend cimport RT_HOST_DEVICE
from rtcore._native._base cimport DeviceCore, StreamCore
from rtcore._native._memory cimport Buffer, span_of

import sys
import weakref
from functools import partial

from rtcore._native._base import reraise_interrupt

cdef dict storages = {}  # a StorageRecord for each living storage that has been an argument, by its address


@cython.final
cdef class Torch:
    cdef object tensor, is_grad_enabled, increment_versions, whole_bytes

    def __cinit__(self, module):
        self.tensor, self.is_grad_enabled = module.Tensor, module.is_grad_enabled
        self.whole_bytes = module.uint8, module.int8
        # Releases that have DLPack's table take all the tensors in one call, with no Python frame.
        if hasattr(module.Tensor, "__dlpack_c_exchange_api__"):
            self.increment_versions = module._C._increment_version
        else:
            self.increment_versions = partial(increment_each, module.autograd.graph)


def increment_each(graph, tensors):
    for tensor in tensors:
        if not tensor.is_inference():
            graph.increment_version(tensor)


cdef Torch torch = None


cdef bint is_tensor_type(object cls) except -1:
    global torch
    if torch is None:
        module = sys.modules.get("torch")
        if not hasattr(module, "autograd"):
            return False
        torch = Torch(module)
    return issubclass(cls, torch.tensor)


@cython.final
@cython.no_gc
cdef class StorageRecord:
    cdef object watcher    # a weak reference, which removes this record
    cdef PyObject* memory  # the StorageMemory that work is using, or NULL


@cython.final
@cython.no_gc_clear
cdef class StorageMemory(ForeignMemory):
    """Holds a storage for all the operations that are using it. Its buffers' offsets are their addresses."""

    cdef StorageRecord record
    cdef uint64_t start, stop  # the addresses that are known to lie in the storage

    def __dealloc__(self):
        self.leave_record()

    cdef void leave_record(self) noexcept:
        if self.record is not None and self.record.memory == <PyObject*>self:
            self.record.memory = NULL

    cdef int dispose(self) except -1:
        self.leave_record()
        return ForeignMemory.dispose(self)


cdef object unusable(object tensor, object error):
    """PyTorch's own messages go on with a C++ stack."""
    cause = str(error).partition("\n")[0]
    return BufferError(f"this {type(tensor).__name__} is not a plain array in memory: {cause}")


cdef object storage_of(object tensor):
    """Which keeps the memory. The tensor does not, as `.data =` and `set_` give it other memory."""
    try:
        if tensor.is_neg():
            raise BufferError(
                "the tensor is lazily negated, so its memory has the other sign. Use resolve_neg().")
        return tensor.untyped_storage()
    except (RuntimeError, ValueError) as error:
        reraise_interrupt(error)
        raise unusable(tensor, error) from None


cdef int check_dtype(object tensor, int code, int bits) except -1:
    if code == 5 and tensor.is_conj():
        raise BufferError(
            "the tensor is lazily conjugated, so its memory has other values. Use resolve_conj().")
    if code <= 1 and bits == 8 and tensor.dtype not in torch.whole_bytes:
        raise TypeError(
            f"DLPack would pass {tensor.dtype} off as whole bytes. Use view(torch.uint8) for that.")
    return 0


cdef inline bint is_tracked_by_autograd(object tensor) except -1:
    return tensor.requires_grad and torch.is_grad_enabled()


cdef uint64_t check_inside(object storage, uint64_t start, uint64_t span) except? 0:
    """Gives the size of the storage, which may have been resized under the tensor."""
    cdef uint64_t nbytes = storage.nbytes()
    if span and span != nbytes and (span > nbytes or start - <uint64_t>storage.data_ptr() > nbytes - span):
        raise BufferError(f"the tensor reaches outside its storage, which has been resized to {nbytes} bytes")
    return nbytes


cdef Buffer attach_storage(Buffer buffer, DeviceCore device, bint pinned, uint64_t pointer, object storage):
    """Weights that every launch uses share one memory, which counts towards a stream's bound only once."""
    cdef StorageMemory memory
    cdef uint64_t span = span_of(buffer)
    check_address(buffer, pointer)
    key = <uintptr_t><void*>storage
    cdef StorageRecord record = <StorageRecord>storages.get(key)
    if record is not None and record.memory != NULL:
        memory = <StorageMemory>record.memory
        if memory.device is device:
            if not (memory.start <= pointer and pointer + span <= memory.stop):
                check_inside(storage, pointer, span)
            if record.memory == <PyObject*>memory:  # that call may have let another thread release it
                return buffer.attach(memory, pointer)
    device.check_usable()
    cdef uint64_t nbytes = check_inside(storage, pointer, span)
    memory = StorageMemory.__new__(StorageMemory)
    if record is None:
        record, memory.nbytes = StorageRecord.__new__(StorageRecord), nbytes
        # The callback runs no Python code, in which Ctrl-C would be lost.
        record.watcher = weakref.ref(storage, partial(storages.pop, key))
        storages[key] = record
    memory.device, memory.owner, memory.foreign, memory.pinned = device, storage, True, pinned
    memory.on_host = pinned or device.traits & RT_HOST_DEVICE
    memory.start, memory.stop = pointer, pointer + span
    memory.record, record.memory = record, <PyObject*>memory
    return buffer.attach(memory, pointer)


cdef object import_torch_tensor(
    object source, ExchangeTable* table, StreamCore user, int use, DLTensor* tensor,
):
    """It leaves the DLPack device in `tensor`."""
    cdef DeviceCore device = None
    cdef Buffer buffer
    storage = storage_of(source)
    try:
        table.describe(<void*>source, tensor)
    except RuntimeError as error:
        reraise_interrupt(error)
        raise unusable(source, error) from None
    # The shape is the tensor's own, so it is read before any Python code can run.
    planned = plan_tensor(tensor, use, tensor.device_type == DL_CPU)
    check_dtype(source, tensor.code, tensor.bits)
    cdef uint64_t pointer = <uint64_t>tensor.data + tensor.byte_offset
    if tensor.device_type == DL_CPU and not runs_on_host(user):
        device = some_gpu(user, 0) if source.is_pinned() else exporting_gpu(pointer, user)
    cdef bint pinned = device is not None
    if not pinned:
        device = device_for(tensor.device_type, tensor.device_id, user)
    if type(planned) is HostLayout:
        layout = <HostLayout>planned
        attach_storage(layout.span, device, pinned, pointer + layout.start, storage)
        return layout.as_array()
    buffer = <Buffer>planned
    pointer = address_of(tensor, buffer)
    if not use & FOR_KEEPING:
        return attach_storage(buffer, device, pinned, pointer, storage)
    nbytes = check_inside(storage, pointer, span_of(buffer))
    borrow(buffer, device, pointer, storage, pinned, False).resource.nbytes = nbytes
    discount_if_seen(buffer, storage)
    return buffer


cdef object plain_tensor(object source):
    """For a tensor with no table: one that nobody else can give other memory, and that DLPack will export."""
    storage_of(source)
    return source.detach()
