cimport cython
from libc.stdint cimport uint64_t

from rtcore._arena cimport Arena
from rtcore._lifetime cimport Owner
from rtcore._memory cimport Memory


@cython.final
cdef class Stack(Arena):
    cdef Memory take(self, Owner stream, uint64_t nbytes, uint64_t alignment)
