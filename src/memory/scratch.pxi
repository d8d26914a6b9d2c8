"""Workspace for one thread on one stream. That stream's order makes every free block safe to reuse."""

cimport cython

from rtcore._native._base cimport StreamCore, Timeline, set_first_use

cdef uint64_t SMALLEST_CHUNK = 64 << 10
cdef Tags WORKSPACE = to_tags("workspace", None, None)


@cython.final
@cython.no_gc
cdef class ScratchMemory(Suballocation):

    cdef int recycle(self) except -1:
        if self.pending_on_one_stream() and self.used_on is self.allocated_on:
            memory_under(self.block).note_use(self.allocated_on, self.count)
            self.arena.idle.put(self.vacate(), self.count)
            self.arena = None
            return 0
        return self.dispose_when_idle()

    cdef int dispose(self) except -1:
        self.arena.idle.put(self.vacate(), 0)
        self.arena = None
        return 0


@cython.final
@cython.no_gc
cdef class ScratchArena(Arena):
    """It grows to a step's high-water mark. A hole left by a release out of order is used again."""

    cdef Memory take(self, StreamCore stream, uint64_t nbytes, uint64_t alignment):
        cdef Timeline timeline = <Timeline>stream.resource
        cdef ScratchMemory scratch = ScratchMemory.__new__(ScratchMemory)
        self.device = timeline.device
        self.device.check_usable()
        cdef uint64_t size = align_up(nbytes, self.device.info.alignment)
        alignment = max(alignment, <uint64_t>self.device.info.alignment)
        cdef Block* block = self.idle.search(size, alignment)
        if block == NULL:
            block = self.idle.put(self.add_chunk(obtain_chunk(self, size, alignment)), 0)
        block = self.idle.carve(block, size, alignment)
        scratch.occupy(self, block, nbytes)
        scratch.allocated_on = timeline
        set_first_use(scratch, timeline, block.count)
        scratch.semantic = WORKSPACE.semantic
        return scratch


cdef Memory obtain_chunk(ScratchArena stack, uint64_t size, uint64_t alignment):
    """It also takes the place of the chunks that are free and too small.

    The allocator is not told the stream: it might keep it, and the stream keeps the stack.
    """
    cdef Allocator source = allocator_of(stack.device)
    cdef uint64_t outgrown = sum([(<Chunk>chunk).size for chunk in stack.detach_free_chunks(&stack.idle)])
    cdef uint64_t rounded = max(outgrown, SMALLEST_CHUNK)
    if rounded > size:
        try:
            return source.obtain(stack.device, rounded, alignment, None, WORKSPACE)
        except MemoryError:
            pass
    return source.obtain(stack.device, size, alignment, None, WORKSPACE)
