"""Moves a pool's movable buffers together.

Every copy goes to memory apart from its source, and a buffer's address changes only once its copy is
known to be whole and nobody has used the original meanwhile. So a failure at any point loses nothing.
"""

cimport cython
from libc.stdint cimport UINT64_MAX, uint64_t

from rtcore._native._backend cimport RT_OK
from rtcore._native._base cimport (
    OWNED, Deadline, DeviceCore, Hold, Timeline, acquire, add_owner, begin_operation, capture_is_open,
    check_deadline, current_thread_id, drop_owner, end_operation, hold, raise_if_faulted, release,
    sleep_or_raise, start_deadline, use,
)

from bisect import bisect_right

from rtcore._errors import CaptureError, Error

cdef enum:
    # A buffer that other threads keep queuing work on stays where it is after this many waits.
    ATTEMPTS = 3
    # Chunks are cut down until at most this share of what is in use, plus one block, is spare.
    SPARE_SHARE = 16


cdef bint can_move(PoolMemory piece) noexcept:
    return piece.movable and piece.owners and not (piece.retired or piece.locks or piece.address_owners)


cdef list occupants(Chunk chunk):
    cdef list found = []
    cdef Block* block = chunk.first
    while block != NULL:
        if block.occupant != NULL:
            found.append(<PoolMemory>block.occupant)
        block = block.after
    return found


cdef uint64_t bytes_of(list pieces) noexcept:
    cdef uint64_t total = 0
    for piece in pieces:
        if (<PoolMemory>piece).block != NULL:
            total += (<PoolMemory>piece).block.size
    return total


cdef bint all_can_move(list pieces) noexcept:
    for piece in pieces:
        if not can_move(<PoolMemory>piece):
            return False
    return True


@cython.final
@cython.no_gc
cdef class Compactor:
    """Carries out single moves."""

    cdef Pool pool
    cdef DeviceCore device
    cdef Timeline internal
    cdef Hold staging

    cdef bint wait_until_idle(self, PoolMemory piece) except -1:
        cdef Deadline deadline
        cdef Timeline timeline
        start_deadline(&deadline, None)
        for _ in range(ATTEMPTS):
            if not can_move(piece):
                return False
            address_shared, piece.address_shared = piece.address_shared, False
            try:
                uses = piece.uses()
                for timeline in list(self.device.timelines) if address_shared else ():
                    if timeline.origin != OWNED:
                        uses.append((timeline, timeline.count_so_far()))
                for timeline, count in uses:
                    timeline.wait(count, &deadline)
                address_shared = False
            except CaptureError:
                return False
            finally:
                piece.address_shared |= address_shared
            while self.device.paused_by:  # by another pool's move
                self.device.check_usable()
                sleep_or_raise(&deadline)
            if piece.is_idle() and not piece.address_shared:
                return can_move(piece)
        return False

    cdef bint begin(self, PoolMemory piece) except -1:
        """Waits for a buffer's work. Until `end`, locks and exports wait, and new work calls a move off."""
        cdef Deadline deadline
        if piece.host_spill is None:
            start_deadline(&deadline, None)
            check_deadline(&deadline)
        if not self.wait_until_idle(piece):
            return False
        add_owner(piece)
        piece.moving = True
        return True

    cdef void end(self, PoolMemory piece) noexcept:
        piece.moving = False
        drop_owner(piece)

    cdef bint copy(self, PoolMemory piece, uint64_t target, Memory also_used) except -1:
        """Copies a buffer's bytes to `target`. True if nobody used it meanwhile, so that it may follow."""
        cdef Deadline deadline
        cdef int status = RT_OK
        cdef uint64_t source = piece.pointer, size = piece.nbytes, last_count = piece.count, count
        cdef Timeline last_user = piece.used_on
        if not piece.is_idle():
            return False
        begin_operation(self.internal)
        count = self.internal.current
        try:
            try:
                if also_used is not None:
                    use(self.internal, <void*>also_used)
                with nogil:
                    status = self.device.table.copy(
                        self.device.native, self.internal.native, target, source, size)
            finally:
                end_operation(self.internal, status, "move a buffer")
            start_deadline(&deadline, None)
            self.internal.wait(count, &deadline)
            raise_if_faulted(self.internal)
        except BaseException:
            piece.note_use(self.internal, count)
            raise
        if piece.address_owners or not piece.moving:
            return False
        return piece.used_on is last_user and piece.count == last_count

    cdef bint move_into(self, PoolMemory piece, Bins* bins, Block* hole) except -1:
        """Between `begin` and `end`: moves a buffer to the start of a free block that it fits."""
        cdef Block* target = bins.carve(hole, piece.block.size, piece.alignment)
        cdef Block* old = piece.block
        try:
            moved = self.copy(piece, target.start, None)
        except BaseException:
            self.pool.put_busy(target, self.internal, self.internal.submitted)
            raise
        if not moved:
            self.pool.idle.put(target, 0)
            return False
        piece.occupy(self.pool, target, piece.nbytes)
        self.pool.idle.put(old, 0)
        piece.host_spill = None
        return True

    cdef int slide(self, PoolMemory piece) except -1:
        """Moves a buffer down into the free block below it, by way of the host if its places overlap."""
        if can_move(piece) and has_room_below(self.pool, piece):
            if piece.host_spill is not None or fits_below(piece) or self.stage(piece.nbytes, piece.alignment):
                if self.begin(piece):
                    try:
                        self.move_down(piece)
                    finally:
                        self.end(piece)
        return self.restore_from_host(piece)

    cdef int move_down(self, PoolMemory piece) except -1:
        cdef uint64_t size = piece.block.size
        if not has_room_below(self.pool, piece):
            return 0
        if fits_below(piece):
            self.move_into(piece, &self.pool.idle, piece.block.before)
        elif piece.host_spill is not None or (
            self.can_stage(piece.nbytes, piece.alignment) and self.spill(piece, 0)
        ):
            piece.block = self.pool.idle.carve(self.pool.idle.put(piece.block, 0), size, piece.alignment)
            piece.block.occupant = <void*>piece
        return 0

    cdef bint can_stage(self, uint64_t size, uint64_t alignment) noexcept:
        if self.staging is None or self.staging.resource.owners > 1 or self.staging.resource.nbytes < size:
            return False
        return (<Memory>self.staging.resource).pointer % alignment == 0

    cdef bint stage(self, uint64_t size, uint64_t alignment) except -1:
        """Gets pinned memory that holds no spilled buffer. Not inside a move, as it may wait for any work."""
        if not self.can_stage(size, alignment):
            self.staging = None
            try:
                self.staging = hold(allocate(self.device, size, alignment, True))
            except MemoryError:
                return False
        return True

    cdef bint spill(self, PoolMemory piece, uint64_t offset) except -1:
        """Moves a buffer to pinned host memory, where it stays usable."""
        cdef Memory staging = <Memory>self.staging.resource
        if not self.copy(piece, staging.pointer + offset, staging):
            return False
        piece.pointer, piece.host_spill = staging.pointer + offset, hold(staging)
        return True

    cdef int restore_from_host(self, PoolMemory piece) except -1:
        """Holds back other threads' work meanwhile, as it would leave the buffer on the host."""
        for _ in range(ATTEMPTS):
            if piece.host_spill is None or not self.begin(piece):
                break
            try:
                self.device.pause()
                if self.copy(piece, piece.block.start, None):
                    piece.pointer = piece.block.start
                    piece.host_spill = None
            finally:
                self.device.resume()
                self.end(piece)
        return 0

    cdef int fill(self, Chunk chunk, list sizes, list candidates, set finished) except -1:
        """Moves the largest candidates that fit into a chunk's holes. Both lists are sorted by size."""
        cdef Bins holes
        cdef PoolMemory piece
        cdef Block* hole = chunk.first
        while hole != NULL:
            if hole.bins == &self.pool.idle:
                self.pool.idle.remove(hole)
                hole = holes.put(hole, 0)
            hole = hole.after
        try:
            while candidates and holes.bytes:
                hole = holes.large()
                index = bisect_right(sizes, hole.size) - 1
                if index < 0:
                    holes.remove(hole)
                    self.pool.idle.put(hole, 0)
                    continue
                del sizes[index]
                piece = candidates.pop(index)
                if piece.block == NULL or <Chunk>piece.block.chunk in finished:
                    continue
                if hole.fits(piece.block.size, piece.alignment) and self.begin(piece):
                    try:
                        self.move_into(piece, &holes, hole)
                    finally:
                        self.end(piece)
        finally:
            holes.move_to(self.pool.idle, UINT64_MAX, 0)
        return 0

    cdef int cut_down(self, Chunk chunk) except -1:
        """Moves a chunk's buffers to a new one of just their size, if that can be had."""
        cdef Bins holes
        cdef PoolMemory piece
        cdef Block* block
        cdef uint64_t size = 0, alignment = 1
        pieces = occupants(chunk)
        if not (pieces and all_can_move(pieces)):
            return 0
        for piece in pieces:
            size = align_up(size, piece.alignment) + piece.block.size
            alignment = max(alignment, piece.alignment)
        if size >= chunk.size:
            return 0
        if not self.pool.may_grow(size):
            return self.replace(chunk, pieces, size, alignment)
        try:
            block = self.pool.grow(size, alignment)
        except MemoryError:
            return 0
        self.pool.idle.remove(block)
        holes.put(block, 0)
        try:
            for piece in pieces:
                if self.begin(piece):
                    try:
                        block = holes.search(piece.block.size, piece.alignment)
                        if block != NULL:
                            self.move_into(piece, &holes, block)
                    finally:
                        self.end(piece)
        finally:
            holes.move_to(self.pool.idle, UINT64_MAX, 0)
        return 0

    cdef int replace(self, Chunk chunk, list pieces, uint64_t size, uint64_t alignment) except -1:
        """Where the limit has no room for both chunks, the buffers wait on the host between them."""
        cdef Pool pool = self.pool
        cdef PoolMemory piece
        cdef uint64_t offset = 0
        # During a capture the old chunk would not really be freed.
        if capture_is_open() or pool.reserved - chunk.size + size > pool.limit:
            return 0
        if not self.stage(size, alignment):
            return 0
        for piece in pieces:
            if piece.host_spill is not None or not self.begin(piece):
                continue
            try:
                offset = align_up(offset, piece.alignment)
                self.spill(piece, offset)
                offset += piece.block.size
            finally:
                self.end(piece)
        if chunk not in pool.chunks or not is_evacuated(pool, chunk):
            for piece in pieces:
                self.restore_from_host(piece)
            return 0
        for piece in pieces:
            if piece.block != NULL:
                pool.evicted.add(piece)
                pool.used -= piece.block.size
                pool.idle.put(piece.vacate(), 0)
        pool.growing += size  # keeps other threads from using up the limit
        try:
            pool.detach(chunk.first)
            chunk.disown()
        finally:
            pool.growing -= size
        try:
            pool.grow(size, alignment)
        except MemoryError:
            pass  # they may fit elsewhere, and if not that raises
        return self.reallocate(pieces)

    cdef int reallocate(self, list pieces) except -1:
        cdef PoolMemory piece
        cdef Block* block
        cdef uint64_t size
        for piece in pieces:
            if piece in self.pool.evicted:
                size = align_up(piece.nbytes, self.device.info.alignment)
                block = self.pool.make_room(None, size, piece.alignment)
                if piece not in self.pool.evicted:
                    self.pool.idle.put(block, 0)
                    continue
                self.pool.evicted.remove(piece)
                self.pool.used += size
                piece.block, block.occupant = block, <void*>piece
        for piece in pieces:
            self.restore_from_host(piece)
        return 0


cdef bint is_evacuated(Pool pool, Chunk chunk) noexcept:
    """Whether all its buffers are on the host, and no work touches the rest."""
    cdef Block* block = chunk.first
    while block != NULL:
        if block.bins != &pool.idle:
            if block.occupant == NULL or (<PoolMemory>block.occupant).host_spill is None:
                return False
            if not (<PoolMemory>block.occupant).is_idle():
                return False
        block = block.after
    return True


cdef bint has_room_below(Pool pool, PoolMemory piece) noexcept:
    if piece.block == NULL or piece.block.before == NULL:
        return False
    cdef Block* hole = piece.block.before
    return hole.bins == &pool.idle and hole.padding(piece.alignment) < hole.size


cdef inline bint fits_below(PoolMemory piece) noexcept:
    return piece.block.before.fits(piece.block.size, piece.alignment)


cdef int pack(Compactor compactor, Pool pool) except -1:
    """Fills the chunks that must stay, and then the fullest, from the others. It needs no new chunk."""
    cdef Chunk chunk
    cdef PoolMemory piece
    ranked, candidates = [], []
    for position, chunk in enumerate(list(pool.chunks)):
        pieces = occupants(chunk)
        loose = all_can_move(pieces)
        ranked.append((loose, -<double>bytes_of(pieces) / chunk.size, position, chunk))
        for piece in pieces if loose else ():
            if piece.block != NULL:
                candidates.append((piece.block.size, len(candidates), piece))
    ranked.sort(reverse=True)
    candidates.sort()
    sizes, finished = [entry[0] for entry in candidates], set()
    candidates = [entry[2] for entry in candidates]
    while ranked:
        chunk = ranked.pop()[3]
        pieces = occupants(chunk)
        if not pieces or chunk not in pool.chunks:
            continue
        finished.add(chunk)
        for piece in pieces:
            compactor.slide(piece)
        if chunk in pool.chunks:
            compactor.fill(chunk, sizes, candidates, finished)
    return 0


cdef int shrink(Compactor compactor, Pool pool) except -1:
    cdef Chunk chunk
    spare = sorted([
        (chunk.size - bytes_of(occupants(chunk)), position, chunk)
        for position, chunk in enumerate(list(pool.chunks))
    ])
    while spare and pool.reserved - pool.used > pool.used // SPARE_SHARE + pool.block_size:
        compactor.cut_down(spare.pop()[2])
        pool.trim()
    return 0


def compact(PoolAllocator allocator not None) -> int:
    cdef Pool pool = allocator.open()
    cdef Compactor compactor = Compactor.__new__(Compactor)
    if pool.device is None:
        return 0
    pool.device.check_usable()
    compactor.pool, compactor.device, compactor.internal = pool, pool.device, pool.device.internal
    if pool.device.paused_by == current_thread_id():
        raise Error("A finalizer or signal handler called compact() in the middle of another.")
    acquire(pool.compacting)
    cdef uint64_t before = pool.reserved
    try:
        pool.wait_for_freed()
        pool.trim()
        pack(compactor, pool)
        pool.trim()
        compactor.reallocate(list(pool.evicted))
        shrink(compactor, pool)
        pool.sweep()
        pool.trim()
    finally:
        release(pool.compacting)
    return before - min(before, pool.reserved)
