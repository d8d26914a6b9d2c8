cimport cython

from rtcore._pjrt_lifetime cimport Handle
from rtcore._pjrt_plugin cimport Table


@cython.final
cdef class Compiled:
    cdef Table table
    cdef Handle handle
    cdef Handle description
