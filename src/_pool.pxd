cimport cython
from cpython.object cimport PyObject
from libc.stdint cimport uint64_t

from rtcore._allocator cimport Allocator
from rtcore._arena cimport Arena, Bins, Block, Piece
from rtcore._lifetime cimport Hold
from rtcore._timeline cimport Timeline
from rtcore._waiting cimport Turn

cdef enum:
    # Each small size has a rack of its own. The first is for one piece of any larger size.
    RACKS = 128
    RACK_DEPTH = 63


cdef struct Rack:
    Py_ssize_t count
    PyObject* pieces[RACK_DEPTH]


@cython.final
cdef class Lane:
    cdef Timeline timeline
    cdef Bins bins
    cdef uint64_t latest  # no block has a higher count
    cdef uint64_t swept   # nor one this low


@cython.final
cdef class Pool(Arena):
    cdef Allocator upstream
    cdef uint64_t limit, block_size, max_idle
    cdef uint64_t used, growing
    cdef dict lanes
    cdef Lane recent
    cdef set leaving   # pieces that are let go of, and parked until their work is done
    cdef set homeless  # pieces that have only a shelter, as their chunk is being replaced
    cdef list growers  # the threads that are asking upstream
    cdef Turn compacting
    cdef Rack racks[RACKS]
    cdef Py_ssize_t racked

    cdef int clear_racks(self, int count) except -1
    cdef Lane lane_of(self, Timeline timeline)
    cdef int put_idle(self, Block* block) except -1
    cdef int put_busy(self, Block* block, Timeline timeline, uint64_t count) except -1
    cdef Block* find(self, Timeline timeline, uint64_t size, uint64_t alignment) except? NULL
    cdef Block* claim(self, Timeline timeline, uint64_t size, uint64_t alignment, size_t tries) except? NULL
    cdef Block* make_room(self, Timeline timeline, uint64_t size, uint64_t alignment) except NULL
    cdef Block* squeeze(self, Timeline timeline, uint64_t size, uint64_t alignment, list errors) except? NULL
    cdef bint wait_for_rivals(self) except -1
    cdef bint may_grow(self, uint64_t size) noexcept
    cdef Block* grow(self, uint64_t size, uint64_t alignment) except? NULL
    cdef Block* grow_for(self, uint64_t size, uint64_t alignment, list errors) except? NULL
    cdef int sweep(self) except -1
    cdef int take_over_lanes(self, Timeline timeline) except -1
    cdef int gather(self) except -1
    cdef uint64_t trim(self) except? 0
    cdef object exhausted(self, uint64_t size, object cause)


@cython.final
cdef class Pooled(Piece):
    cdef uint64_t alignment
    cdef Hold shelter  # host memory that has its contents, if a move failed half-way
    cdef bint revealed  # its address was given out, so other libraries may have queued work on it


cdef class PoolAllocator(Allocator):
    cdef Pool pool

    cdef Pool open(self)
