cimport cython
from libc.stdint cimport int64_t, uint32_t, uint64_t

from rtcore._buffer cimport Buffer, Element
from rtcore._device cimport DeviceCore


cdef enum Form:
    INTEGER, FLOAT32, FLOAT64, FLOAT16, BFLOAT16, SMALL_FLOAT, COMPLEX, POINTER, VECTOR, STRUCT, UNTYPED


@cython.final
cdef class Parameter:
    cdef Form form
    cdef uint32_t offset
    cdef uint32_t size
    cdef int64_t lowest     # of the integers that the fast path takes
    cdef uint64_t highest
    cdef tuple bounds       # of all of them
    cdef object ctype
    cdef str place          # "kernel 'saxpy', argument 2"
    cdef Parameter lane     # of a vector or a complex number
    cdef Element pointee    # the usual dtype of a pointer's buffer, if there is one
    cdef uint64_t misalignment_mask
    cdef bint writes

    cdef int pack(self, object value, char* into, DeviceCore device) except -1
    cdef int pack_other(self, object value, char* into, DeviceCore device) except -1
    cdef int pack_integer(self, object value, char* into) except -1
    cdef int pack_real(self, object value, char* into) except -1
    cdef int pack_vector(self, object value, char* into) except -1
    cdef int pack_bytes(self, object value, char* into) except -1
    cdef int check_buffer(self, Buffer buffer, DeviceCore device) except -1
    cdef bint points_to(self, Element element) except -1
    cdef object mismatch(self, object value, str hint)
    cdef object out_of_range(self, object value)


cdef tuple plan_parameters(str kernel_name, object ctypes)
