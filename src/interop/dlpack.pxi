"""DLPack tensors as buffers."""

cimport cython
from cpython.list cimport PyList_GET_ITEM
from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_IsValid, PyCapsule_SetName

from rtcore._native._backend cimport RT_HOST_DEVICE
from rtcore._native._base cimport DeviceCore, StreamCore, hooks, process
from rtcore._native._memory cimport Buffer, ElementType, plan_buffer, plan_flat_buffer, to_element

from numpy import ndarray

from rtcore._native._base import innermost_device

cdef enum:
    MAX_DIMENSIONS = 32
    # Sizes that cannot overflow when two are multiplied.
    SMALL = 1 << 30

cdef dict CODES = {
    **{f"int{bits}": (0, bits) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": (1, bits) for bits in (8, 16, 32, 64)},
    **{f"float{bits}": (2, bits) for bits in (16, 32, 64)},
    "bfloat16": (4, 16),
    "complex64": (5, 64),
    "complex128": (5, 128),
    "bool": (6, 8),
    **{
        f"float8_{layout}": (code, 8)
        for code, layout in enumerate(
            ("e3m4", "e4m3", "e4m3b11fnuz", "e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu"), 7)
    },
}
cdef dict DTYPES = {code: name for name, code in CODES.items()}
cdef list known_elements = [None] * (32 * 32)  # by code and size in bytes
cdef dict gpus = {}  # by index
cdef DeviceCore cpu_device = None


# DLPack 1.3's `DLPackExchangeAPI`, which exports with no Python call and no synchronising.
cdef struct ExchangeTable:
    uint32_t major
    uint32_t minor
    ExchangeTable* older
    void* allocate
    int (*export_)(void* source, DLManagedTensorVersioned** tensor) except -1
    void* to_object
    int (*describe)(void* source, DLTensor* tensor) except -1  # may be NULL
    int (*current_stream)(int device_type, int32_t device_id, void** stream) except -1


@cython.final
@cython.no_gc
cdef class ImportedTensor:
    """A producer's tensor, whose deleter runs when this dies."""

    cdef DLManagedTensorVersioned* versioned
    cdef DLManagedTensor* plain

    def __dealloc__(self):
        if process.exiting or process.forked:
            return
        if self.versioned != NULL and self.versioned.deleter != NULL:
            self.versioned.deleter(self.versioned)
        elif self.plain != NULL and self.plain.deleter != NULL:
            self.plain.deleter(self.plain)


cdef DeviceCore gpu_at(int index):
    if index not in gpus:
        gpus[index] = hooks.open_device(f"cuda:{index}")
    return gpus[index]


cdef DeviceCore some_gpu(StreamCore user, int otherwise):
    """The one in use, for memory that every GPU reaches. `otherwise` is an index."""
    cdef DeviceCore device = innermost_device() if user is None else user.device
    return device if device is not None and device.kind == "cuda" else gpu_at(otherwise)


cdef DeviceCore device_for(int device_type, int device_id, StreamCore user):
    global cpu_device
    if device_type == DL_CPU:
        if cpu_device is None:
            cpu_device = hooks.open_device("cpu")
        return cpu_device
    if device_type != DL_CUDA and device_type != DL_CUDA_HOST and device_type != DL_CUDA_MANAGED:
        raise TypeError(f"rtcore has no device for DLPack device type {device_type}")
    if device_id < 0:
        raise ValueError(f"DLPack device {device_id} is not the index of a GPU")
    return gpu_at(device_id) if device_type == DL_CUDA else some_gpu(user, device_id)


cdef inline bint is_on(DLTensor* tensor, DeviceCore device) except -1:
    if tensor.device_type == DL_CPU:
        return device is device_for(DL_CPU, 0, None)
    cdef bint is_gpu = tensor.device_type == DL_CUDA and tensor.device_id == device.index
    return is_gpu and device is gpu_at(device.index)


cdef inline ElementType element_of(DLTensor* tensor):
    cdef bint listed = tensor.lanes == 1 and tensor.code < 32 and not tensor.bits % 8
    cdef Py_ssize_t index = 32 * tensor.code + (tensor.bits >> 3)
    if listed and <void*>PyList_GET_ITEM(known_elements, index) != <void*>None:
        return <ElementType>PyList_GET_ITEM(known_elements, index)
    return find_element(tensor, listed, index)


cdef ElementType find_element(DLTensor* tensor, bint listed, Py_ssize_t index):
    dtype = DTYPES.get((tensor.code, tensor.bits))
    if dtype is None or not listed:
        raise TypeError(
            f"no dtype is DLPack type {tensor.code} with {tensor.bits} bits and {tensor.lanes} lanes")
    known_elements[index] = to_element(dtype)
    return <ElementType>known_elements[index]


cdef int64_t count_if_contiguous(DLTensor* tensor) noexcept:
    """The number of elements of a contiguous tensor of a usual size, else -1."""
    cdef int64_t count = 1, extent
    cdef int axis
    for axis in reversed(range(tensor.ndim)):
        extent = tensor.shape[axis]
        if not (0 < extent < SMALL and count < SMALL):
            return -1
        if extent != 1 and tensor.strides != NULL and tensor.strides[axis] != count:
            return -1
        count *= extent
    return count if count < (<int64_t>SMALL << 20) else -1


cdef object plan_tensor(DLTensor* tensor, int use, bint on_host):
    """A buffer that has no memory yet, or a `HostLayout` for a copy that no buffer can serve."""
    cdef int axis
    cdef Buffer buffer
    cdef ElementType element = element_of(tensor)
    if not 0 <= tensor.ndim <= MAX_DIMENSIONS:
        raise ValueError(f"a buffer has at most {<int>MAX_DIMENSIONS} dimensions, not {tensor.ndim}")
    if tensor.ndim and tensor.shape == NULL:
        raise ValueError(f"the DLPack tensor has {tensor.ndim} dimensions and no shape")
    cdef int64_t count = count_if_contiguous(tensor)
    strides = None
    if count >= 0 and (tensor.ndim == 1 or use & FOR_KERNEL):
        buffer = plan_flat_buffer(count * element.size, element)
    else:
        if count < 0 and tensor.strides != NULL:
            strides = tuple([<object>tensor.strides[axis] * element.size for axis in range(tensor.ndim)])
        buffer = plan_buffer(tuple([tensor.shape[axis] for axis in range(tensor.ndim)]), element.dtype)
    if not buffer.size:
        return buffer
    if tensor.data == NULL or <uint64_t>tensor.data + tensor.byte_offset < tensor.byte_offset:
        raise ValueError(f"the DLPack tensor has {buffer.size} bytes and no valid address")
    if on_host and use & FOR_COPY:
        if address_of(tensor, buffer) % element.alignment or (strides is not None and min(strides) < 0):
            return HostLayout(buffer, strides)
    if strides is not None:
        buffer.set_strides(strides)
    return buffer


cdef inline uint64_t address_of(DLTensor* tensor, Buffer buffer) noexcept:
    return <uint64_t>tensor.data + tensor.byte_offset if buffer.size else 0


@cython.final
cdef class HostLayout:
    """That of a NumPy array, which unlike a buffer can run backwards or be misaligned."""

    cdef Buffer planned
    cdef Buffer span   # the bytes from its lowest address to its highest, with no memory yet
    cdef tuple strides
    cdef int64_t start  # of those bytes, from its first element

    def __cinit__(self, Buffer planned not None, tuple strides):
        low, high = 0, planned.size
        if strides is not None:
            reaches = [(extent - 1) * stride for extent, stride in zip(planned.shape, strides)]
            low = sum([reach for reach in reaches if reach < 0])
            high = sum([reach for reach in reaches if reach > 0]) + planned.element.size
        self.planned, self.strides = planned, strides
        self.span, self.start = plan_buffer(high - low, "uint8"), low

    cdef object as_array(self):
        return ndarray(self.planned.shape, self.planned.dtype, self.span.export(), -self.start, self.strides)


cdef object import_tensor(
    DLTensor* tensor, object owner, bint readonly, StreamCore user, DeviceCore pinned_by, int use,
):
    """`pinned_by` is the GPU of memory that was announced as pinned, as its tensor may call it the CPU's."""
    cdef HostLayout layout
    cdef uint64_t pointer = <uint64_t>tensor.data + tensor.byte_offset
    cdef DeviceCore device = None
    if tensor.device_type == DL_CPU:
        device = pinned_by if pinned_by is not None else exporting_gpu(pointer, user)
    cdef bint pinned = device is not None or tensor.device_type == DL_CUDA_HOST
    if device is None:
        device = device_for(tensor.device_type, tensor.device_id, user)
    planned = plan_tensor(tensor, use, pinned or device.traits & RT_HOST_DEVICE)
    if type(planned) is not HostLayout:
        return borrow(<Buffer>planned, device, address_of(tensor, <Buffer>planned), owner, pinned, readonly)
    layout = <HostLayout>planned
    borrow(layout.span, device, pointer + layout.start, owner, pinned, readonly)
    return layout.as_array()


cdef inline bint runs_on_host(StreamCore user) noexcept:
    return user is not None and user.device.traits & RT_HOST_DEVICE


cdef DeviceCore exporting_gpu(uint64_t address, StreamCore user):
    """The GPU to use host memory with, if rtcore pinned it and then exported it."""
    if pinned_exports.empty() or runs_on_host(user):
        return None
    cdef DeviceCore device = device_that_pinned(address)
    return None if device is None else some_gpu(user, device.index)


cdef object import_capsule(object capsule, StreamCore user, DeviceCore pinned_by, int use):
    """A capsule that is refused stays unconsumed, so its own destructor calls the deleter."""
    cdef ImportedTensor consumed = ImportedTensor.__new__(ImportedTensor)
    cdef DLManagedTensorVersioned* versioned = NULL
    cdef DLManagedTensor* plain = NULL
    cdef DLTensor* tensor
    cdef const char* name = "dltensor"
    if PyCapsule_IsValid(capsule, "dltensor_versioned"):
        name = "dltensor_versioned"
        versioned = <DLManagedTensorVersioned*>PyCapsule_GetPointer(capsule, name)
        check_version(versioned)
        tensor = &versioned.tensor
    elif PyCapsule_IsValid(capsule, name):
        plain = <DLManagedTensor*>PyCapsule_GetPointer(capsule, name)
        tensor = &plain.tensor
    else:
        raise TypeError(f"expected a DLPack capsule that has not been used yet, not {capsule!r:.80}")
    # Claimed first, or another thread could take the same tensor while Python code runs below.
    if versioned != NULL:
        PyCapsule_SetName(capsule, "used_dltensor_versioned")
    else:
        PyCapsule_SetName(capsule, "used_dltensor")
    try:
        imported = import_tensor(
            tensor, consumed, versioned != NULL and versioned.flags & DL_READ_ONLY, user, pinned_by, use)
    except BaseException:
        PyCapsule_SetName(capsule, name)
        raise
    consumed.versioned, consumed.plain = versioned, plain
    return imported


cdef int check_version(DLManagedTensorVersioned* tensor) except -1:
    if tensor.major != 1:
        raise BufferError(f"the tensor is DLPack {tensor.major}.{tensor.minor}; rtcore reads 1.x")
    return 0


def from_capsule(capsule):
    return import_capsule(capsule, None, None, FOR_KEEPING)
