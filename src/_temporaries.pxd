cimport cython
from libc.stdint cimport uint64_t

from rtcore._allocator cimport Tags
from rtcore._arena cimport Arena, Bins
from rtcore._memory cimport Memory
from rtcore._timeline cimport Capture, Timeline


@cython.final
cdef class GraphArena(Arena):
    cdef Capture capture
    cdef dict shelves      # by stream: freed in this capture, behind all that the stream records next
    cdef Bins in_branches  # freed in this capture, where another branch may be using them

    cdef int serve(self, Capture capture, Timeline origin) except -1
    cdef Memory take(self, Timeline timeline, uint64_t nbytes, uint64_t alignment, Tags tags)


cdef class Temporaries:
    cdef GraphArena arena

    cdef GraphArena open(self)
