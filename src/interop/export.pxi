"""DLPack capsules of rtcore's memory."""

cimport cython
from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_IsValid, PyCapsule_New
from libc.stdlib cimport calloc, free
from libcpp.unordered_set cimport unordered_set

from rtcore._native._base cimport DeviceCore, keep_until_called, process, stop_keeping, stop_keeping_now
from rtcore._native._memory cimport Buffer, Export, Memory

cdef extern from "Python.h":
    int PyGILState_Check() nogil

cdef unordered_set[void*] pinned_exports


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


@cython.final
@cython.no_gc
cdef class PinnedExport:
    """Pinned memory that went out as the CPU's, which is all that PyTorch takes. It comes back as pinned."""

    cdef Export export
    cdef uint64_t start

    def __dealloc__(self):
        pinned_exports.erase(<void*>self)


cdef DeviceCore device_that_pinned(uint64_t address):
    """Of such an export, or None."""
    cdef void* each
    for each in pinned_exports:
        if address - (<PinnedExport>each).start < (<PinnedExport>each).export.size:
            return (<PinnedExport>each).export.resource.device
    return None


def export_buffer(
    Buffer buffer not None, int device_type, int device_id, bint versioned, bint copied, bint as_cpu,
):
    """With `as_cpu`, the capsule calls pinned memory the CPU's."""
    cdef Export export = buffer.export()
    cdef PinnedExport pinned
    cdef uint64_t pointer = (<Memory>export.resource).pointer + export.offset if export.size else 0
    cdef uint64_t flags = (DL_READ_ONLY if buffer.read_only else 0) | (DL_IS_COPIED if copied else 0)
    strides, item = buffer.byte_strides, buffer.element.size
    if strides is not None:
        if any([stride % item for stride in strides]):
            raise BufferError(f"DLPack cannot describe strides {strides}, which are not whole elements")
        strides = tuple([stride // item for stride in strides])
    cdef object owner = export
    if as_cpu and device_type == DL_CUDA_HOST:
        owner = pinned = PinnedExport.__new__(PinnedExport)
        pinned.export, pinned.start, device_type = export, pointer, DL_CPU
        pinned_exports.insert(<void*>pinned)
    return to_capsule(
        owner, pointer, buffer.shape, strides, buffer.dtype, device_type, device_id, versioned, flags)
