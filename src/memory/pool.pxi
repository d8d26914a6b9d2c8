"""The stream-aware pool.

A freed block that one stream may still be using waits in that stream's free list. The same stream can have
it at once; others get it when that work is done, or behind an event when the pool cannot grow.

The latest pieces of each small size are cached whole, so that the next request of that size neither splits
a block nor makes an object. The cache is flushed before the pool grows, so it costs no memory.
"""

cimport cython
from cpython.object cimport PyObject
from cpython.ref cimport Py_DECREF, Py_INCREF
from libc.stdint cimport UINT64_MAX

from rtcore._native._backend cimport RT_OK, RT_OUT_OF_MEMORY
from rtcore._native._base cimport (
    Deadline, DeviceCore, FairLock, Fence, StreamCore, Timeline, begin_operation, current_thread_id,
    end_operation, forget_last_use, is_mine, order_after, process, reuse, set_first_use, sleep_or_raise,
    start_deadline, timelines_with_deferred,
)

from rtcore._errors import CaptureError, ClosedError, Error, OutOfMemoryError

cdef extern from *:
    int trailing_zeros "__builtin_ctz"(unsigned int)

cdef enum:
    DEFAULT_BLOCK_SIZE = 16 << 20
    SMALLEST_BLOCK_SIZE = 4096
    # Under a low limit, blocks shrink so that there are this many, and some can be given back.
    BLOCKS_IN_LIMIT = 16
    # Past this, what a stream did not allocate itself waits for its work, which holds back its producer.
    MAX_FREE_LIST_BYTES = 256 << 20
    QUICK_SEARCH_TRIES = 64
    # Other threads may take what one has waited for. It starts over this many times.
    ROUNDS = 16


@cython.final
@cython.no_gc
cdef class StreamFreeList:
    pass


@cython.final
@cython.no_gc
cdef class PoolMemory(Suballocation):

    cdef int recycle(self) except -1:
        cdef Pool pool = <Pool>self.arena
        cdef bint idle = (self.used_on is None and self.other_uses.empty()) or not self.pending()
        if (idle or self.used_on is self.allocated_on) and put_in_cache(self, pool, idle):
            return 0
        if idle:
            return self.dispose()
        if not suits_a_free_list(self, pool):
            pool.releasing.add(self)
            return self.dispose_when_idle()
        pool.used -= self.block.size
        pool.put_busy(self.vacate(), self.used_on, self.count)
        self.arena = None
        return 0

    cdef int dispose(self) except -1:
        cdef Pool pool = <Pool>self.arena
        if pool.releasing:
            pool.releasing.discard(self)
        if self.block == NULL:
            pool.evicted.discard(self)
        else:
            pool.used -= self.block.size
            pool.put_idle(self.vacate())
        self.arena = self.host_spill = None
        return 0

    cdef int wait_for_move(self) except -1:
        if self.moving and is_mine((<Pool>self.arena).compacting):
            self.moving = False  # a finalizer or signal handler inside the move, which is called off
        Suballocation.wait_for_move(self)
        self.address_shared = True
        return 0


cdef inline bint suits_a_free_list(PoolMemory piece, Pool pool) except -1:
    if not piece.pending_on_one_stream() or piece.host_spill is not None:
        return False
    return piece.used_on is piece.allocated_on or (
        not piece.pinned and piece.used_on.device is piece.device
        and pool.free_list_of(piece.used_on).bins.bytes + piece.nbytes <= MAX_FREE_LIST_BYTES
    )


cdef inline SizeClass* size_class_of(Pool pool, uint64_t size) noexcept:
    cdef uint64_t index = size >> trailing_zeros(pool.device.info.alignment)
    return &pool.size_classes[index if index < SIZE_CLASSES else 0]


cdef inline bint put_in_cache(PoolMemory piece, Pool pool, bint idle) noexcept:
    cdef uint64_t size = align_up(piece.nbytes, pool.device.info.alignment)
    cdef SizeClass* size_class = size_class_of(pool, size)
    if size_class.count == (1 if size_class == pool.size_classes else SIZE_CLASS_DEPTH):
        return False
    if piece.remembered or not piece.other_uses.empty():
        return False
    if pool.max_idle != UINT64_MAX or pool.compacting.holder or piece.host_spill is not None:
        return False
    Py_INCREF(piece)
    size_class.pieces[size_class.count] = <PyObject*>piece
    size_class.count += 1
    pool.cached += 1
    pool.used -= size
    piece.arena = None
    if idle:
        forget_last_use(piece)
    else:
        memory_under(piece.block).note_use(piece.used_on, piece.count)  # in case the pool dies first
    return True


cdef inline bint suits(PoolMemory piece, Timeline timeline, uint64_t size, uint64_t alignment) noexcept:
    return (
        align_up(piece.nbytes, piece.device.info.alignment) == size and not piece.pointer & (alignment - 1)
        and (piece.used_on is None or piece.used_on is timeline)
    )


cdef inline PoolMemory take_from_cache(Pool pool, Timeline timeline, uint64_t size, uint64_t alignment):
    """A piece as good as new, or None."""
    cdef SizeClass* size_class = size_class_of(pool, size)
    if not size_class.count:
        return None
    cdef PyObject* top = size_class.pieces[size_class.count - 1]
    if not suits(<PoolMemory>top, timeline, size, alignment):
        return None
    cdef PoolMemory piece = <PoolMemory>top
    Py_DECREF(piece)
    size_class.count -= 1
    pool.cached -= 1
    reuse(piece)
    piece.movable = piece.address_shared = False
    piece.locks = 0
    piece.arena, piece.semantic = pool, None
    return piece


@cython.final
@cython.no_gc
cdef class Pool(Arena):

    def __dealloc__(self):
        cdef int index, place
        for index in range(SIZE_CLASSES):
            for place in range(self.size_classes[index].count):
                (<PoolMemory>self.size_classes[index].pieces[place]).vacate()
                Py_DECREF(<object>self.size_classes[index].pieces[place])

    cdef int flush_cache(self, int count) except -1:
        """Frees the pieces in the first `count` size classes."""
        cdef PoolMemory piece
        cdef SizeClass* size_class
        cdef int index
        for index in range(count if self.cached else 0):
            size_class = &self.size_classes[index]
            while size_class.count:
                size_class.count -= 1
                self.cached -= 1
                piece = <PoolMemory>size_class.pieces[size_class.count]
                Py_DECREF(piece)
                if piece.pending():
                    self.put_busy(piece.vacate(), piece.used_on, piece.count)
                else:
                    self.put_idle(piece.vacate())
                piece = None
        return 0

    cdef StreamFreeList free_list_of(self, Timeline timeline):
        cdef StreamFreeList free_list = self.recent
        if free_list is None or free_list.timeline is not timeline:
            free_list = self.free_lists.get(timeline)
            if free_list is None:
                free_list = self.free_lists[timeline] = StreamFreeList.__new__(StreamFreeList)
                free_list.timeline = timeline
            self.recent = free_list
        return free_list

    cdef int put_idle(self, Block* block) except -1:
        block = self.idle.put(block, 0)
        if self.idle.bytes > self.max_idle and block.is_whole_chunk():
            self.detach(block)
        return 0

    cdef int put_busy(self, Block* block, Timeline timeline, uint64_t count) except -1:
        memory_under(block).note_use(timeline, count)  # in case the pool dies first
        cdef StreamFreeList free_list = self.free_list_of(timeline)
        free_list.latest = max(free_list.latest, count)
        free_list.bins.put(block, count)
        return 0

    cdef Block* find(self, Timeline timeline, uint64_t size, uint64_t alignment) except? NULL:
        cdef Block* block = NULL
        cdef StreamFreeList free_list = self.recent
        if timeline is not None and self.free_lists:
            if free_list is None or free_list.timeline is not timeline:
                free_list = self.free_lists.get(timeline)
            if free_list is not None:
                block = free_list.bins.find(size, alignment)
        return self.idle.find(size, alignment) if block == NULL else block

    # These return a block that is taken already, which stays good whatever Python code runs next.

    cdef Block* claim(self, Timeline timeline, uint64_t size, uint64_t alignment, size_t tries) except? NULL:
        self.flush_cache(SIZE_CLASSES)
        cdef StreamFreeList free_list = self.free_lists.get(timeline)
        cdef Block* block = self.find(timeline, size, alignment)
        if block == NULL and tries > QUICK_SEARCH_TRIES:
            block = self.idle.search(size, alignment)
        if block == NULL and free_list is not None:
            block = free_list.bins.widen(self.idle, size, alignment, tries)
        return block if block == NULL else block.bins.carve(block, size, alignment)

    cdef Block* make_room(self, Timeline timeline, uint64_t size, uint64_t alignment) except NULL:
        """After a miss."""
        cdef list errors = []
        cdef uint64_t most = UINT64_MAX if self.upstream.pinned else self.device.info.total_memory
        self.sweep()
        cdef Block* block = self.claim(timeline, size, alignment, QUICK_SEARCH_TRIES)
        try:
            if block == NULL:
                block = self.grow_for(size, alignment, errors)
            for _ in range(ROUNDS if block == NULL and size <= min(most, self.limit) else 0):
                block = self.claim_under_pressure(timeline, size, alignment, errors)
                if block != NULL or not self.wait_for_other_threads():
                    break
            if block == NULL:
                raise self.exhausted(size, errors[-1] if errors else None)
        finally:
            errors.clear()
        return block

    cdef Block* claim_under_pressure(
        self, Timeline timeline, uint64_t size, uint64_t alignment, list errors,
    ) except? NULL:
        """When the pool cannot simply grow. Each step costs more than the one before."""
        cdef Block* block = self.claim(timeline, size, alignment, UINT64_MAX)
        if block == NULL and self.trim():
            block = self.grow_for(size, alignment, errors)
        if block == NULL and timeline is not None and self.reserved - self.used >= size:
            self.take_over_free_lists(timeline)
            block = self.claim(timeline, size, alignment, UINT64_MAX)
        if block == NULL:
            self.wait_for_freed()
            block = self.claim(timeline, size, alignment, UINT64_MAX)
        if block == NULL and self.trim():
            block = self.grow_for(size, alignment, errors)
        if block == NULL:
            wait_for_deferred(self.device)  # host arrays, callbacks and other allocators may hold its memory
            self.sweep()
            block = self.claim(timeline, size, alignment, UINT64_MAX)
        if block == NULL:
            self.trim()
            block = self.grow_for(size, alignment, errors)
        return self.claim(timeline, size, alignment, UINT64_MAX) if block == NULL else block

    cdef bint wait_for_other_threads(self) except -1:
        """Whether another try may succeed: other threads hide free blocks while they grow, move or free."""
        cdef Deadline deadline
        if current_thread_id() in self.growers or is_mine(self.compacting):
            return False
        if not (self.growers or self.compacting.holder):
            return len(self.releasing) or any(
                [(<StreamFreeList>each).bins.bytes for each in list(self.free_lists.values())])
        start_deadline(&deadline, None)
        while self.growers or self.compacting.holder:
            self.device.check_usable()
            sleep_or_raise(&deadline)
        return True

    cdef bint may_grow(self, uint64_t size) noexcept:
        return size <= self.limit and self.reserved + self.growing <= self.limit - size

    cdef Block* grow(self, uint64_t size, uint64_t alignment) except? NULL:
        """A new idle chunk of exactly this size, or NULL if the limit forbids it."""
        if not self.may_grow(size):
            return NULL
        self.growers.append(current_thread_id())
        self.growing += size
        try:
            memory = self.upstream.obtain(self.device, size, alignment, None, None)
            return self.idle.put(self.add_chunk(memory), 0)
        finally:
            self.growing -= size
            self.growers.remove(current_thread_id())

    cdef Block* grow_for(self, uint64_t size, uint64_t alignment, list errors) except? NULL:
        """A large request gets a chunk to itself, rounded up so that it suits slightly larger ones later."""
        cdef Block* block = NULL
        cdef uint64_t step = self.device.info.alignment
        while step <= size // 64:
            step *= 2
        cdef uint64_t rounded = align_up(size, step)
        if size <= self.block_size // 2:
            rounded = align_up(self.block_size, self.device.info.alignment)
        for wanted in sorted({rounded, size}, reverse=True):
            try:
                block = self.grow(wanted, alignment)
            except MemoryError as error:
                errors.append(error)
            if block != NULL:
                return self.idle.carve(block, size, alignment)
        return NULL

    cdef int sweep(self) except -1:
        """Makes idle what finished work has let go of, without waiting."""
        cdef StreamFreeList free_list
        cdef Timeline timeline
        for timeline in timelines_with_deferred() if self.releasing else ():
            timeline.check_deferred()
            timeline.collect()
        self.flush_cache(SIZE_CLASSES)
        for free_list in list(self.free_lists.values()):
            timeline = free_list.timeline
            if free_list.bins.bytes:
                timeline.reached(free_list.latest)
                timeline.collect()
            if timeline.completed > free_list.swept or timeline.completed >= free_list.latest:
                free_list.bins.move_to(self.idle, timeline.completed, 0)
                free_list.swept = timeline.completed
            if not free_list.bins.bytes and self.free_lists.get(timeline) is free_list:
                del self.free_lists[timeline]
                self.recent = None
        if self.idle.bytes > self.max_idle:
            for chunk in list(self.chunks):
                if self.idle.bytes > self.max_idle and (<Chunk>chunk).first.bins == &self.idle:
                    if (<Chunk>chunk).first.is_whole_chunk():
                        self.detach((<Chunk>chunk).first)
        return 0

    cdef int take_over_free_lists(self, Timeline timeline) except -1:
        """Orders this stream behind the last use of the other free lists' blocks, and gives them to it."""
        cdef StreamFreeList free_list, own
        cdef Fence fence
        cdef uint64_t count
        cdef int status = RT_OK
        if timeline.runs_inline:
            return 0
        for free_list in list(self.free_lists.values()):
            if free_list.timeline is timeline or not free_list.bins.bytes:
                continue
            count = free_list.latest
            try:
                fence = free_list.timeline.fence_behind(count)
            except (CaptureError, ClosedError):
                continue
            begin_operation(timeline)
            try:
                status = RT_OK if timeline.capture is not None else order_after(timeline, fence)
                if timeline.capture is None and status == RT_OK:
                    own = self.free_list_of(timeline)
                    own.latest = max(own.latest, timeline.current)
                    free_list.bins.move_to(own.bins, count, timeline.current)
            finally:
                end_operation(timeline, status, "reuse another stream's memory")
        return 0

    cdef int wait_for_freed(self) except -1:
        """Waits for the work, on any device, on what users have let go of."""
        cdef Deadline deadline
        cdef Timeline timeline
        self.flush_cache(SIZE_CLASSES)
        uses = [
            ((<StreamFreeList>each).timeline, (<StreamFreeList>each).latest)
            for each in list(self.free_lists.values()) if (<StreamFreeList>each).bins.bytes
        ]
        for piece in list(self.releasing):
            uses += (<PoolMemory>piece).uses()
        start_deadline(&deadline, None)
        for timeline, count in uses:
            try:
                timeline.wait(count, &deadline)
            except CaptureError:
                pass  # another library is capturing it
        return self.sweep()

    cdef uint64_t trim(self) except? 0:
        return sum([(<Chunk>chunk).size for chunk in self.detach_free_chunks(&self.idle)])

    cdef object exhausted(self, uint64_t size, object cause):
        cdef uint64_t spare = self.reserved - self.used
        text = (
            f"The {'pinned ' if self.upstream.pinned else ''}pool on {self.device.label} could not allocate "
            f"{describe_size(size)}. It has {describe_size(self.used)} in use and "
            f"{describe_size(spare)} spare."
        )
        name = self.device.error(RT_OUT_OF_MEMORY, "allocate").name
        error = OutOfMemoryError(code=RT_OUT_OF_MEMORY, name=name, call="PoolAllocator")
        error.requested, error.free, error.__cause__ = size, spare, cause
        if spare >= size:
            text += " Its compact() may join the spare parts."
        if cause is None:
            error.free = max(self.reserved, self.limit) - self.used
            text += (
                f" Its limit of {describe_size(self.limit)} leaves {describe_size(error.free)}: close "
                "buffers or raise the limit."
            )
        else:
            text += f" Its upstream said: {cause if isinstance(cause, Error) else repr(cause)}"
        if isinstance(cause, OutOfMemoryError) and cause.code is not None:
            error.name, error.call, error.free = cause.name, cause.call, cause.free
        error.args = (text,)
        return error


cdef PoolMemory cut_piece(Pool pool, Timeline timeline, uint64_t size, uint64_t alignment):
    cdef PoolMemory piece = PoolMemory.__new__(PoolMemory)
    pool.flush_cache(1)  # a large block must be merged before a place is chosen
    cdef Block* block = pool.find(timeline, size, alignment)
    if block == NULL:
        block = pool.make_room(timeline, size, alignment)
    else:
        block = block.bins.carve(block, size, alignment)
    piece.occupy(pool, block, size)
    if block.count:
        set_first_use(piece, timeline, block.count)
    return piece


cdef uint64_t to_bound(object nbytes, str what) except? 0:
    return UINT64_MAX if nbytes is None else to_size(nbytes, what)


cdef class PoolAllocator(Allocator):

    def __cinit__(self):
        self.depth = -1

    def __init__(self, upstream, *, limit=None, block_size=None, max_idle=None):
        cdef Pool pool = Pool.__new__(Pool)
        pool.limit, pool.max_idle = to_bound(limit, "limit"), to_bound(max_idle, "max_idle")
        if block_size is None:
            pool.block_size = min(<uint64_t>DEFAULT_BLOCK_SIZE, pool.limit // BLOCKS_IN_LIMIT)
            pool.block_size = max(<uint64_t>SMALLEST_BLOCK_SIZE, pool.block_size & ~<uint64_t>4095)
        else:
            pool.block_size = to_size(block_size, "block_size")
            if pool.block_size < SMALLEST_BLOCK_SIZE:
                raise ValueError(f"block_size must be at least {<int>SMALLEST_BLOCK_SIZE}, not {block_size}")
        if self.pool is not None:
            raise TypeError("this pool is set up already")
        self.set_upstream(upstream)
        pool.upstream, pool.compacting = upstream, FairLock.__new__(FairLock)
        pool.free_lists, pool.releasing, pool.evicted, pool.growers = {}, set(), set(), []
        self.pool = pool

    cdef Pool open(self):
        if self.pool is None:
            raise TypeError(f"{type(self).__name__}.__init__ must call PoolAllocator.__init__")
        return self.pool

    cdef Memory obtain_builtin(
        self, DeviceCore device, uint64_t nbytes, uint64_t alignment, StreamCore stream, Tags tags,
    ):
        cdef Pool pool = self.pool
        cdef Timeline timeline = None if stream is None or self.pinned else <Timeline>stream.resource
        cdef uint64_t size = align_up(nbytes, device.info.alignment)
        if pool is None or pool.device is not device:
            self.bind(device)
            self.open().device = device
        if process.unusual or device.fault is not None:
            device.check_usable()
        alignment = max(alignment, <uint64_t>device.info.alignment)
        cdef PoolMemory piece = take_from_cache(pool, timeline, size, alignment)
        if piece is None:
            piece = cut_piece(pool, timeline, size, alignment)
        piece.nbytes, piece.alignment, piece.allocated_on = nbytes, alignment, timeline
        pool.used += size
        return piece

    @property
    def upstream(self):
        """The allocator that its blocks come from."""
        return self.open().upstream

    @property
    def used_bytes(self) -> int:
        """What buffers, graphs and queued work hold, each rounded up to the device's alignment."""
        return self.open().used

    @property
    def reserved_bytes(self) -> int:
        """What it holds of its upstream."""
        return self.open().reserved

    @property
    def block_size(self) -> int:
        """What it asks its upstream for at a time. A request of over half that gets a block of its own."""
        return self.open().block_size

    @property
    def limit(self):
        """The most that it reserves, or None. Lowering it takes nothing away, and only stops growth."""
        return None if self.open().limit == UINT64_MAX else self.pool.limit

    @limit.setter
    def limit(self, limit) -> None:
        self.open().limit = to_bound(limit, "limit")

    def trim(self) -> int:
        """Gives back the blocks that nothing uses, without waiting for work, and returns their bytes."""
        cdef Pool pool = self.open()
        if pool.device is None:
            return 0
        pool.device.check_usable()
        cdef uint64_t before = pool.reserved
        pool.sweep()
        pool.trim()
        return before - min(before, pool.reserved)
