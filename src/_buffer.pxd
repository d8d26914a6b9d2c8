cimport cython
from libc.stdint cimport uint64_t

from rtcore._device cimport classes
from rtcore._lifetime cimport Anchor, Owner
from rtcore._memory cimport Memory


@cython.final
cdef class Element:
    cdef object dtype
    cdef uint64_t size
    cdef uint64_t alignment

    cdef bint equals(self, Element other) except -1


cdef class Buffer(Owner):
    cdef object home  # its device, still known after close()
    cdef Element element
    cdef tuple extents  # None: one dimension
    cdef uint64_t offset
    cdef uint64_t size
    cdef bint frozen

    cdef Memory memory(self)
    cdef Export export(self)
    cdef int lay_out(self, object shape, Element element) except -1
    cdef Buffer attach(self, Memory memory, uint64_t offset)
    cdef Buffer part(self, object shape, Element element, uint64_t offset)


@cython.final
cdef class Export(Anchor):
    cdef uint64_t offset, size
    cdef bint frozen


cdef Element BYTE

cdef Element to_element(object dtype)
cdef Buffer plan_buffer(object shape, object dtype)
cdef Memory memory_behind(object array)
cdef bint is_foreign_array(object value) except -1


cdef inline bint is_buffer(object value) noexcept:
    return type(value) is classes.buffer or isinstance(value, Buffer)
