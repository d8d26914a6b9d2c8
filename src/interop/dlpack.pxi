"""DLPack capsules, both ways."""

cimport cython
from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_IsValid, PyCapsule_New, PyCapsule_SetName
from libc.stdlib cimport calloc, free

from rtcore._native._base cimport keep_until_called, process, stop_keeping, stop_keeping_now
from rtcore._native._memory cimport Buffer, Export, Memory, plan_buffer

from numpy import ndarray

cdef extern from "Python.h":
    int PyGILState_Check() nogil

cdef enum:
    MAX_DIMENSIONS = 32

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


cdef struct ExportedTensor:
    DLManagedTensorVersioned versioned
    DLManagedTensor plain
    void* token
    int64_t shape[MAX_DIMENSIONS]
    int64_t strides[MAX_DIMENSIONS]


cdef void discard(ExportedTensor* exported) noexcept nogil:
    # A consumer may call from any thread, where taking the GIL could deadlock.
    cdef void* token = exported.token
    free(exported)
    if process.exiting:
        return
    if PyGILState_Check():
        with gil:
            stop_keeping_now(token)
    else:
        stop_keeping(token)


cdef void delete_versioned(DLManagedTensorVersioned* tensor) noexcept nogil:
    discard(<ExportedTensor*>tensor.context)


cdef void delete_plain(DLManagedTensor* tensor) noexcept nogil:
    discard(<ExportedTensor*>tensor.context)


cdef void destroy_capsule(object capsule) noexcept:
    # A consumer renames the capsule, and then calls the deleter itself.
    if PyCapsule_IsValid(capsule, "dltensor_versioned"):
        delete_versioned(<DLManagedTensorVersioned*>PyCapsule_GetPointer(capsule, "dltensor_versioned"))
    elif PyCapsule_IsValid(capsule, "dltensor"):
        delete_plain(<DLManagedTensor*>PyCapsule_GetPointer(capsule, "dltensor"))


cdef object to_capsule(
    object owner, uint64_t pointer, tuple shape, tuple strides, object dtype, int device_type, int device_id,
    bint versioned, uint64_t flags,
):
    cdef DLTensor tensor
    cdef int axis
    cdef int64_t step = 1
    if dtype.name not in CODES:
        raise BufferError(f"DLPack has no {dtype}. Export a view() of the bytes instead.")
    if len(shape) > MAX_DIMENSIONS:
        raise BufferError(f"an export has at most {<int>MAX_DIMENSIONS} dimensions, not {len(shape)}")
    if flags & DL_READ_ONLY and not versioned:
        raise BufferError(
            "the memory is read-only, which a consumer older than DLPack 1.0 cannot be told. Give it a copy."
        )
    tensor.code, tensor.bits = CODES[dtype.name]
    cdef ExportedTensor* exported = <ExportedTensor*>calloc(1, sizeof(ExportedTensor))
    if exported == NULL:
        raise MemoryError()
    try:
        for axis in reversed(range(len(shape))):
            exported.shape[axis] = shape[axis]
            exported.strides[axis] = step if strides is None else strides[axis]
            step *= max(exported.shape[axis], <int64_t>1)
        exported.token = keep_until_called(owner)
    except BaseException:
        free(exported)
        raise
    tensor.data, tensor.byte_offset, tensor.lanes = <void*>pointer, 0, 1
    tensor.device_type, tensor.device_id = device_type, device_id
    tensor.ndim, tensor.shape, tensor.strides = len(shape), exported.shape, exported.strides
    if versioned:
        exported.versioned = DLManagedTensorVersioned(1, 1, exported, delete_versioned, flags, tensor)
        return PyCapsule_New(&exported.versioned, "dltensor_versioned", destroy_capsule)
    exported.plain = DLManagedTensor(tensor, exported, delete_plain)
    return PyCapsule_New(&exported.plain, "dltensor", destroy_capsule)


def export_buffer(Buffer buffer not None, int device_type, int device_id, bint versioned, bint copied):
    cdef Export export = buffer.export()
    cdef uint64_t pointer = (<Memory>export.resource).pointer + export.offset if export.size else 0
    cdef uint64_t flags = (DL_READ_ONLY if buffer.read_only else 0) | (DL_IS_COPIED if copied else 0)
    return to_capsule(
        export, pointer, buffer.shape, None, buffer.dtype, device_type, device_id, versioned, flags)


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


cdef tuple read_layout(DLTensor* tensor):
    """The shape, and the strides or None."""
    cdef int axis
    if not 0 <= tensor.ndim <= MAX_DIMENSIONS:
        raise ValueError(f"a buffer has at most {<int>MAX_DIMENSIONS} dimensions, not {tensor.ndim}")
    if tensor.ndim and tensor.shape == NULL:
        raise ValueError(f"the DLPack tensor has {tensor.ndim} dimensions and no shape")
    shape = tuple([tensor.shape[axis] for axis in range(tensor.ndim)])
    if tensor.strides == NULL:
        return shape, None
    return shape, tuple([tensor.strides[axis] for axis in range(tensor.ndim)])


cdef bint is_contiguous(tuple shape, tuple strides, object step) except -1:
    if strides is None or 0 in shape:
        return True
    if len(strides) != len(shape):
        return False
    for extent, stride in zip(reversed(shape), reversed(strides)):
        if extent != 1 and stride != step:
            return False
        step *= extent
    return True


def check_contiguous(tuple shape not None, tuple strides, step) -> None:
    """`step` is the stride of neighbouring elements."""
    if not is_contiguous(shape, strides, step):
        raise ValueError(
            f"a buffer is contiguous in C order, and an array of shape {shape} with strides {strides} is "
            "not. Make a contiguous copy first."
        )


cdef object view_on_host(Buffer planned, tuple strides, device, uint64_t pointer, owner, pinned, readonly):
    """A NumPy array, which unlike a buffer can be strided or misaligned."""
    low, high = 0, planned.size
    if strides is not None:
        strides = tuple([stride * planned.element.size for stride in strides])
        reaches = [(extent - 1) * stride for extent, stride in zip(planned.shape, strides)]
        low = sum([reach for reach in reaches if reach < 0])
        high = sum([reach for reach in reaches if reach > 0]) + planned.element.size
    cdef Buffer span = plan_buffer(high - low, "uint8")
    borrow(span, device, pointer + low, owner, pinned, readonly)
    return ndarray(planned.shape, planned.dtype, span.export(), -low, strides)


def import_capsule(capsule, place_of, bint for_copy):
    """A buffer, or `for_copy` a NumPy array if it is host memory that a buffer cannot describe.

    `place_of(device_type, device_id)` gives the device, and whether that is its pinned memory. A capsule
    that is refused stays unconsumed, so its own destructor calls the deleter.
    """
    cdef ImportedTensor consumed = ImportedTensor.__new__(ImportedTensor)
    cdef DLManagedTensorVersioned* versioned = NULL
    cdef DLManagedTensor* plain = NULL
    cdef DLTensor* tensor
    cdef const char* name = "dltensor"
    if PyCapsule_IsValid(capsule, "dltensor_versioned"):
        name = "dltensor_versioned"
        versioned = <DLManagedTensorVersioned*>PyCapsule_GetPointer(capsule, name)
        if versioned.major != 1:
            raise BufferError(f"the tensor is DLPack {versioned.major}.{versioned.minor}; rtcore reads 1.x")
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
            tensor, place_of, consumed, versioned != NULL and versioned.flags & DL_READ_ONLY, for_copy)
    except BaseException:
        PyCapsule_SetName(capsule, name)
        raise
    consumed.versioned, consumed.plain = versioned, plain
    return imported


cdef object import_tensor(
    DLTensor* tensor, object place_of, ImportedTensor owner, bint readonly, bint for_copy,
):
    dtype = DTYPES.get((tensor.code, tensor.bits))
    if dtype is None or tensor.lanes != 1:
        raise TypeError(
            f"no dtype is DLPack type {tensor.code} with {tensor.bits} bits and {tensor.lanes} lanes")
    shape, strides = read_layout(tensor)
    cdef Buffer buffer = plan_buffer(shape, dtype)
    cdef uint64_t pointer = <uint64_t>tensor.data + tensor.byte_offset if buffer.size else 0
    if buffer.size and (tensor.data == NULL or pointer < tensor.byte_offset):
        raise ValueError(f"the DLPack tensor has {buffer.size} bytes and no valid address")
    device, pinned = place_of(tensor.device_type, tensor.device_id)
    if for_copy and (pinned or device._is_host):
        if pointer % buffer.element.alignment or not is_contiguous(shape, strides, 1):
            return view_on_host(buffer, strides, device, pointer, owner, pinned, readonly)
    check_contiguous(shape, strides, 1)
    return borrow(buffer, device, pointer, owner, pinned, readonly)
