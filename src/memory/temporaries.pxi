"""Memory that captured graphs take turns with. A graph holds the chunks, not the pieces that it used."""

cimport cython
from libc.stdint cimport UINT64_MAX

from rtcore._native._base cimport OWNED, Capture, Timeline, is_mine

from rtcore._errors import CaptureError, ClosedError


@cython.final
@cython.no_gc
cdef class FreeList:
    cdef Bins bins


@cython.final
@cython.no_gc
cdef class Temporary(Suballocation):
    cdef Capture capture
    cdef Timeline timeline
    cdef FreeList free_list  # its maker's; None once another branch has used it

    cdef Resource held_by_capture(self, Capture capture):
        # In a later capture it carries data from one graph to another, and must stay its own.
        if capture is not self.capture:
            return self
        for member in self.capture.members:
            if member is not self.timeline and is_mine((<Timeline>member).lock):
                self.free_list = None  # that stream is the one recording this use
        return memory_under(self.block)

    cdef bint may_have_unseen_uses(self) noexcept:
        for member in self.capture.members:
            if member is not self.timeline and (<Timeline>member).origin != OWNED:
                return True
        return False

    cdef list uses(self):
        own = Suballocation.uses(self)
        return own if self.block == NULL else own + memory_under(self.block).uses()

    cdef int dispose(self) except -1:
        cdef GraphArena arena = <GraphArena>self.arena
        if self.capture.ended:
            arena.idle.put(self.vacate(), 0)
        elif self.free_list is None or self.may_have_unseen_uses():
            arena.in_branches.put(self.vacate(), 0)
        else:
            self.free_list.bins.put(self.vacate(), 0)
        self.arena = self.capture = self.timeline = self.free_list = None
        return 0


@cython.final
@cython.no_gc
cdef class GraphArena(Arena):

    def __cinit__(self):
        self.free_lists = {}

    cdef int serve(self, Capture capture, Timeline origin) except -1:
        if self.device is not None and self.device is not origin.device:
            raise ValueError(
                f"temporaries of {self.device.label} cannot serve a capture on {origin.device.label}")
        if self.capture is not None and not self.capture.ended:
            raise CaptureError("Another capture is using these temporaries. Capture one graph at a time.")
        for free_list in self.free_lists.values():
            (<FreeList>free_list).bins.move_to(self.idle, UINT64_MAX, 0)
        self.in_branches.move_to(self.idle, UINT64_MAX, 0)
        self.device, self.capture = origin.device, capture
        self.free_lists.clear()
        return 0

    cdef Memory take(self, Timeline timeline, uint64_t nbytes, uint64_t alignment, Tags tags):
        cdef Temporary temporary = Temporary.__new__(Temporary)
        cdef Capture capture = self.capture
        cdef uint64_t size = align_up(nbytes, self.device.info.alignment)
        cdef Allocator source = allocator_of(self.device)
        cdef FreeList free_list = self.free_lists.get(timeline)
        if free_list is None:
            free_list = self.free_lists[timeline] = FreeList.__new__(FreeList)
        alignment = max(alignment, <uint64_t>self.device.info.alignment)
        cdef Block* block = free_list.bins.search(size, alignment)
        if block == NULL:
            block = self.idle.search(size, alignment)
        if block == NULL:
            block = free_list.bins.widen(self.idle, size, alignment, UINT64_MAX)
        if block == NULL:
            block = self.add_chunk(source.obtain(self.device, size, alignment, None, tags))
            block = self.idle.put(block, 0)
        temporary.occupy(self, block.bins.carve(block, size, alignment), nbytes)
        temporary.capture, temporary.timeline, temporary.free_list = capture, timeline, free_list
        return temporary


cdef class Temporaries:

    def __cinit__(self):
        self.arena = GraphArena.__new__(GraphArena)

    cdef GraphArena open(self):
        if self.arena is None:
            raise ClosedError("The temporaries are closed.")
        return self.arena

    @property
    def reserved_bytes(self) -> int:
        """What all its captures need together."""
        return self.open().reserved

    @property
    def closed(self) -> bool:
        """Whether `close` has been called."""
        return self.arena is None

    def close(self) -> None:
        """Lets go of the memory, which lasts as long as the graphs that use it."""
        self.arena = None
