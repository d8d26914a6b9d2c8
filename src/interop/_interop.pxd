cimport cython
from cpython.object cimport PyObject
from libc.stdint cimport int32_t, int64_t, uint16_t, uint32_t, uint64_t, uint8_t

from rtcore._native._base cimport DeviceCore, StreamCore
from rtcore._native._memory cimport Buffer, ElementType, Memory


# foreign.pxi

cdef Buffer borrow(
    Buffer buffer, DeviceCore device, uint64_t pointer, object owner, bint pinned, bint readonly)


# producers.pxi

cdef bint is_tensor_with_table(object value) except -1


# importer.pxi

cdef enum:
    MAX_HELD = 24

cdef enum:
    # What an operation does with an array.
    WRITES = 1
    FOR_COPY = 2      # host memory that no buffer can describe may come as a NumPy array
    FOR_KERNEL = 4    # a contiguous array needs no shape
    FOR_KEEPING = 8   # the buffer is the user's from then on
    OUTSIDE_STREAM = 16  # no stream is ordered for it


@cython.final
cdef class Importer:
    cdef StreamCore stream
    cdef list written    # PyTorch's tensors
    cdef list producers  # their streams
    cdef PyObject* held[MAX_HELD]  # memories that it owns
    cdef int held_count

    cdef object take(self, object value, int use)
    cdef uint64_t take_usual(self, object value, ElementType element, bint writes) except? 0
    cdef int wait_for_producers(self) except -1
    cdef int finish(self, bint queued) except -1


cdef Importer new_importer(StreamCore stream)


# pinning.pxi

cdef Memory pinned_range(uint64_t start, uint64_t stop, bint written)


# dlpack.pxi and export.pxi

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
