from libc.stdint cimport int32_t, int64_t, uint16_t, uint32_t, uint64_t, uint8_t

from rtcore._native._base cimport DeviceCore, StreamCore
from rtcore._native._memory cimport Buffer


# foreign.pxi

cdef Buffer borrow(
    Buffer buffer, DeviceCore device, uint64_t pointer, object owner, bint pinned, bint readonly)
cdef object import_if_foreign(object value, StreamCore stream, bint for_copy)


# dlpack.pxi

# The structures of DLPack 1.x.

cdef enum:
    DL_CPU = 1
    DL_CUDA = 2
    DL_CUDA_HOST = 3
    DL_CUDA_MANAGED = 13

cdef enum:
    DL_READ_ONLY = 1
    DL_IS_COPIED = 2


cdef struct DLTensor:
    void* data
    int32_t device_type
    int32_t device_id
    int32_t ndim
    uint8_t code
    uint8_t bits
    uint16_t lanes
    int64_t* shape
    int64_t* strides  # in elements; NULL for C order
    uint64_t byte_offset


cdef struct DLManagedTensor:
    DLTensor tensor
    void* context
    void (*deleter)(DLManagedTensor*) noexcept nogil


cdef struct DLManagedTensorVersioned:
    uint32_t major
    uint32_t minor
    void* context
    void (*deleter)(DLManagedTensorVersioned*) noexcept nogil
    uint64_t flags
    DLTensor tensor


# A capsule of memory that `owner` keeps alive. `strides` is in elements, or None for C order.
cdef object to_capsule(
    object owner, uint64_t pointer, tuple shape, tuple strides, object dtype, int device_type, int device_id,
    bint versioned, uint64_t flags,
)
