"""What DLPack leaves out of a PyTorch tensor: its storage, its lazy flags, and autograd.

PyTorch is never imported here. A tensor's own type shows that the user has done so.
"""

cimport cython
from cpython.object cimport PyObject
from cpython.ref cimport Py_DECREF, Py_INCREF
from cython.operator cimport dereference
from libc.stdint cimport uintptr_t
from libcpp.unordered_map cimport unordered_map

from rtcore._native._backend cimport RT_HOST_DEVICE
from rtcore._native._base cimport (
    DeviceCore, StreamCore, call_unbound, forget_last_use, release_must_wait, reuse,
)
from rtcore._native._memory cimport Buffer, ElementType, Memory, span_of

import sys
import weakref
from functools import partial

from rtcore._native._base import reraise_interrupt

# A reference to the StorageMemory of each living storage that has been an argument, by the storage's address.
cdef unordered_map[uintptr_t, uintptr_t] storages


cdef struct StorageExtent:
    uint64_t base, nbytes


@cython.final
cdef class Torch:
    cdef object tensor, is_grad_enabled, increment_versions, whole_bytes, storage_base, storage_bytes

    def __cinit__(self, module):
        self.tensor, self.is_grad_enabled = module.Tensor, module.is_grad_enabled
        self.whole_bytes = module.uint8, module.int8
        self.storage_base, self.storage_bytes = module.UntypedStorage.data_ptr, module.UntypedStorage.nbytes
        # Releases that have DLPack's table take all the tensors in one call, with no Python frame.
        if hasattr(module.Tensor, "__dlpack_c_exchange_api__"):
            self.increment_versions = module._C._increment_version
        else:
            self.increment_versions = partial(_increment_each, module.autograd.graph)


def _increment_each(graph, tensors):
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
@cython.no_gc_clear
cdef class StorageMemory(ForeignMemory):
    """Holds a storage for all the operations that are using it. Its buffers' offsets are their addresses.

    Between uses it lets go of the storage, but stays listed, so that the next use allocates nothing. It may
    be `remembered` meanwhile: it stands for the same bytes again, and the race checker relies on that.
    """

    cdef uintptr_t key         # in `storages`
    cdef uint64_t start, stop  # the addresses that are known to lie in the storage
    cdef uint64_t base         # the storage's address when it was last checked
    cdef object watcher        # a weak reference to the storage

    cdef int enlist(self, object storage) except -1:
        self.key, self.watcher = <uintptr_t><void*>storage, weakref.ref(storage, self._storage_died)
        if listed_memory(self.key) != NULL:
            replaced = <StorageMemory>listed_memory(self.key)
            replaced.unlist()
        storages[self.key] = <uintptr_t><void*>self
        Py_INCREF(self)
        return 0

    cdef void unlist(self) noexcept:
        if listed_memory(self.key) == <PyObject*>self:
            storages.erase(self.key)
            self.watcher = None
            Py_DECREF(self)

    def _storage_died(self, watcher):
        self.unlist()

    cdef int dispose(self) except -1:
        if release_must_wait():
            self.unlist()
            return self.device.disposer.add(self)
        forget_last_use(self)
        return self.destroy()


cdef inline PyObject* listed_memory(uintptr_t key) noexcept:
    cdef unordered_map[uintptr_t, uintptr_t].iterator found = storages.find(key)
    if found == storages.end():
        return NULL
    return <PyObject*>dereference(found).second


cdef object unusable(object tensor, object error):
    """PyTorch's own messages go on with a C++ stack."""
    cause = str(error).partition("\n")[0]
    return BufferError(f"this {type(tensor).__name__} is not a plain array in memory: {cause}")


cdef object storage_of(object tensor, Producer producer):
    """Which keeps the memory. The tensor does not, as `.data =` and `set_` give it other memory."""
    try:
        if call_unbound(producer.is_neg, tensor):
            raise BufferError(
                "the tensor is lazily negated, so its memory has the other sign. Use resolve_neg().")
        return call_unbound(producer.untyped_storage, tensor)
    except (RuntimeError, ValueError) as error:
        reraise_interrupt(error)
        raise unusable(tensor, error) from None


cpdef object owner_of_bytes(object array):
    """What lives as long as an array's memory does. A tensor may die sooner, as a slice does, or later."""
    cdef Producer producer = producer_of(type(array))
    try:
        return storage_of(array, producer) if producer.is_torch else array
    except BufferError:
        return array  # the import says why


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


cdef uint64_t base_of(object storage) except? 0:
    """It is 0 for a storage that only pretends to have memory, as a fake tensor's or a wrapper's does."""
    try:
        return call_unbound(torch.storage_base, storage)
    except RuntimeError as error:
        reraise_interrupt(error)
        return 0


cdef StorageExtent check_inside(object storage, uint64_t start, uint64_t span, uint64_t known_base) except *:
    """The storage may have been resized under the tensor. `known_base` is from an earlier check, or 0."""
    cdef uint64_t nbytes = call_unbound(torch.storage_bytes, storage)
    if not span or (start == known_base and span == nbytes):
        return StorageExtent(known_base, nbytes)
    cdef uint64_t base = base_of(storage)
    if nbytes and not base:
        raise BufferError("the tensor is not a plain array in memory: its storage has no valid address")
    if span > nbytes or start - base > nbytes - span:
        raise BufferError(f"the tensor reaches outside its storage, which has been resized to {nbytes} bytes")
    return StorageExtent(base, nbytes)


cdef StorageMemory memory_of_storage(
    object storage, DeviceCore device, bint pinned, uint64_t pointer, uint64_t span,
):
    """Weights that every launch uses share one memory, which counts towards a stream's bound only once.

    The caller must own it before any Python code runs.
    """
    cdef uintptr_t key = <uintptr_t><void*>storage
    cdef StorageMemory memory = listed_for(key, device, pinned)
    if memory is not None and memory.owner is not None:
        if memory.start <= pointer and pointer + span <= memory.stop:
            return memory
    cdef StorageExtent extent = check_inside(storage, pointer, span, 0 if memory is None else memory.base)
    if memory is None or memory.watcher is None:  # that call may have let another thread list or unlist one
        memory = listed_for(key, device, pinned)
    if memory is None:
        memory = new_storage_memory(storage, device, pinned, pointer, span, extent.nbytes)
    elif memory.owner is None:
        reuse(memory)
        memory.owner, memory.nbytes, memory.start, memory.stop = storage, 0, pointer, pointer + span
    memory.base = extent.base
    return memory


cdef inline StorageMemory listed_for(uintptr_t key, DeviceCore device, bint pinned):
    cdef PyObject* listed = listed_memory(key)
    if listed == NULL or (<Memory>listed).device is not device or (<Memory>listed).pinned != pinned:
        return None
    return <StorageMemory>listed


cdef StorageMemory new_storage_memory(
    object storage, DeviceCore device, bint pinned, uint64_t pointer, uint64_t span, uint64_t nbytes,
):
    cdef StorageMemory memory = StorageMemory.__new__(StorageMemory)
    device.check_usable()
    memory.nbytes = 0 if is_seen(storage) else nbytes
    memory.device, memory.foreign, memory.pinned = device, True, pinned
    memory.on_host = pinned or device.traits & RT_HOST_DEVICE
    memory.enlist(storage)
    memory.owner, memory.start, memory.stop = storage, pointer, pointer + span
    return memory


cdef Buffer attach_storage(Buffer buffer, DeviceCore device, bint pinned, uint64_t pointer, object storage):
    check_address(buffer, pointer)
    return buffer.attach(memory_of_storage(storage, device, pinned, pointer, span_of(buffer)), pointer)


cdef bint is_pinned_for_good(object tensor, object storage) except -1:
    """PyTorch also says yes where `dev.pin` has pinned the storage's first byte, which does not last."""
    cdef uint64_t base
    if registrations:
        base = base_of(storage)
        if overlapping_registration(base, base + 1) is not None:
            return False
    try:
        return tensor.is_pinned()
    except RuntimeError as error:
        reraise_interrupt(error)
        raise unusable(tensor, error) from None


cdef object import_torch_tensor(
    object source, Producer producer, StreamCore user, int use, DLTensor* tensor,
):
    """It leaves the DLPack device in `tensor`."""
    cdef DeviceCore device = None
    cdef Buffer buffer
    storage = storage_of(source, producer)
    try:
        producer.table.describe(<void*>source, tensor)
    except RuntimeError as error:
        reraise_interrupt(error)
        raise unusable(source, error) from None
    # The shape is the tensor's own, so it is read before any Python code can run.
    planned = plan_tensor(tensor, use, tensor.device_type == DL_CPU)
    check_dtype(source, tensor.code, tensor.bits)
    cdef uint64_t pointer = <uint64_t>tensor.data + tensor.byte_offset
    if tensor.device_type == DL_CPU and not runs_on_host(user):
        device = some_gpu(user, 0) if is_pinned_for_good(source, storage) else exporting_gpu(pointer, user)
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
    nbytes = check_inside(storage, pointer, span_of(buffer), 0).nbytes
    borrow(buffer, device, pointer, storage, pinned, False).resource.nbytes = nbytes
    discount_if_seen(buffer, storage)
    return buffer


cdef Memory usual_tensor_memory(
    object source, Producer producer, DeviceCore device, ElementType element, bint writes, DLTensor* tensor,
):
    """Makes no buffer, for a contiguous tensor of this device and type that passes every check.

    Any other gives None, and `import_torch_tensor` then takes it or says what is wrong.
    """
    cdef int64_t count
    try:
        if call_unbound(producer.is_neg, source) or (writes and is_tracked_by_autograd(source)):
            return None
        storage = call_unbound(producer.untyped_storage, source)
        producer.table.describe(<void*>source, tensor)
        count = count_if_contiguous(tensor)
        if count < 0 or tensor.data == NULL or tensor.ndim > MAX_DIMENSIONS:
            return None
        if element_of(tensor) is not element or not is_on(tensor, device):
            return None
        check_dtype(source, tensor.code, tensor.bits)
        return memory_of_storage(
            storage, device, False, <uint64_t>tensor.data + tensor.byte_offset, count * element.size)
    except Exception as error:
        reraise_interrupt(error)
        return None


cdef object plain_tensor(object source, Producer producer):
    """For a tensor with no table: one that nobody else can give other memory, and that DLPack will export."""
    storage_of(source, producer)
    return source.detach()


cdef int check_exported(object source, Producer producer, Buffer buffer) except -1:
    """The table's checks, for a tensor with none. A subclass that exports other memory answers for that."""
    cdef uint64_t pointer = buffer.memory().pointer + buffer.offset
    storage = storage_of(source, producer)
    if pointer == base_of(storage) + source.storage_offset() * source.element_size():
        check_inside(storage, pointer, span_of(buffer), 0)
        if buffer.element.dtype.kind in "iu":
            check_dtype(source, 0, 8 * buffer.element.size)
    return 0
