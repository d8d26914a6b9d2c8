"""Chunks from an upstream allocator, cut into pieces: the ground of the pool, scratch and temporaries.

The GIL guards all of it. A free block's address is good only until Python code may next run.
"""

cimport cython

from rtcore._native._base cimport AddressOwner


@cython.final
@cython.no_gc
cdef class Chunk(AddressOwner):
    """One upstream allocation. It goes back when this object dies and its work is done."""

    def __dealloc__(self):
        cdef Block* block = self.first
        cdef Block* following
        while block != NULL:
            following = block.after
            del block
            block = following


@cython.no_gc
cdef class Arena:

    def __cinit__(self):
        self.chunks = {}

    cdef Block* add_chunk(self, Memory memory) except NULL:
        """Returns its one block, for the caller to put in some bins."""
        cdef Chunk chunk = Chunk.__new__(Chunk)
        chunk.own_address(memory)
        chunk.first, chunk.size = new_chunk_block(memory.pointer, memory.nbytes, <void*>chunk), memory.nbytes
        self.chunks[chunk] = None
        self.reserved += chunk.size
        return chunk.first

    cdef Chunk detach(self, Block* block):
        """Takes out the chunk that a free block spans. Dropping the result may run an upstream's code."""
        cdef Chunk chunk = <Chunk>block.chunk
        block.bins.remove(block)
        del self.chunks[chunk]
        self.reserved -= chunk.size
        return chunk

    cdef list detach_free_chunks(self, Bins* bins):
        cdef Chunk chunk
        cdef list detached = []
        for chunk in list(self.chunks):
            if chunk.first.bins == bins and chunk.first.is_whole_chunk():
                detached.append(self.detach(chunk.first))
        return detached


@cython.no_gc
cdef class Suballocation(Memory):
    """A block in use. It keeps its arena, and so its chunk."""

    def __dealloc__(self):
        if self.block != NULL:  # it never got an owner
            self.block.occupant = NULL

    cdef void occupy(self, Arena arena, Block* block, uint64_t nbytes) noexcept:
        self.arena, self.block, self.device = arena, block, arena.device
        self.pointer, self.nbytes = block.start, nbytes
        self.on_host = (<Memory>(<Chunk>block.chunk).resource).on_host
        self.pinned = (<Memory>(<Chunk>block.chunk).resource).pinned
        block.occupant = <void*>self

    cdef Block* vacate(self) noexcept:
        """The caller frees the block, and then lets go of `arena`."""
        cdef Block* block = self.block
        self.block = NULL
        return block
