cimport cython
from libc.stdint cimport int64_t
from libcpp.vector cimport vector

from rtcore._pjrt_client cimport Device
from rtcore._pjrt_completion cimport Completion
from rtcore._pjrt_lifetime cimport Handle


@cython.final
cdef class Form:
    cdef readonly int code
    cdef readonly object dtype
    cdef readonly tuple shape
    cdef readonly tuple minor_to_major
    cdef readonly tuple strides
    cdef readonly bint row_major
    cdef size_t nbytes
    cdef vector[int64_t] dims
    cdef vector[int64_t] order


cdef class Array:
    cdef Handle handle  # None once closed
    cdef Device home
    cdef Form form
    cdef Completion completion  # None once it is known to have succeeded
    cdef bint frozen  # it shares memory that must not be written

    cdef Handle open(self)
    cdef Handle ready(self, object timeout)


cdef Array new_array(Device device, Form form, Handle handle, Completion completion)
