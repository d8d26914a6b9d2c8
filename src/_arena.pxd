cimport cython
from libc.stdint cimport uint64_t

from rtcore._device cimport DeviceCore
from rtcore._lifetime cimport Anchor
from rtcore._memory cimport Memory

cdef extern from "blocks.h" namespace "rtcore" nogil:
    cppclass Bins

    cppclass Block:
        uint64_t start, size, count
        void* chunk
        void* tenant
        Block* before
        Block* after
        Bins* bins
        uint64_t padding(uint64_t alignment)
        bint fits(uint64_t size, uint64_t alignment)
        bint is_whole_chunk()

    cppclass Bins:
        uint64_t bytes
        Block* put(Block* block, uint64_t count)
        void remove(Block* block)
        Block* find(uint64_t size, uint64_t alignment)
        Block* search(uint64_t size, uint64_t alignment)
        Block* carve(Block* block, uint64_t size, uint64_t alignment) except +
        Block* large()
        void hand_over(Bins& other, uint64_t reached, uint64_t count)
        Block* widen(Bins& idle, uint64_t size, uint64_t alignment, uint64_t tries) except +

    Block* new_chunk_block(uint64_t start, uint64_t size, void* chunk) except +


@cython.final
cdef class Chunk(Anchor):
    cdef Block* first
    cdef uint64_t size


cdef class Arena:
    cdef DeviceCore device
    cdef Bins idle  # blocks that no work can be using
    cdef dict chunks  # as an ordered set
    cdef uint64_t reserved

    cdef Block* add_chunk(self, Memory memory) except NULL
    cdef Chunk detach(self, Block* block)
    cdef list detach_free_chunks(self, Bins* bins)


cdef class Piece(Memory):
    cdef Arena arena
    cdef Block* block

    cdef void occupy(self, Arena arena, Block* block, uint64_t nbytes) noexcept
    cdef Block* vacate(self) noexcept


cdef inline Memory memory_under(Block* block):
    return <Memory>(<Chunk>block.chunk).resource
