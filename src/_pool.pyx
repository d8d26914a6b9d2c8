"""The stream-aware pool.

A freed block that one stream may still be using waits in that stream's lane. The same stream can have it
at once; others get it when that work is done, or behind an event when the pool cannot grow.
"""

cimport cython
from libc.stdint cimport UINT64_MAX

from rtcore._allocator cimport Tags, to_size
from rtcore._arena cimport Chunk, memory_under
from rtcore._backend cimport RT_OK
from rtcore._device cimport DeviceCore
from rtcore._lifetime cimport Owner
from rtcore._memory cimport Memory, align_up, describe_size, wait_for_parked
from rtcore._process cimport process
from rtcore._timeline cimport Fence
from rtcore._waiting cimport Patience, begin_wait

from rtcore._errors import CaptureError, ClosedError, Error, OutOfMemoryError

cdef enum:
    DEFAULT_BLOCK_SIZE = 16 << 20
    SMALLEST_BLOCK_SIZE = 4096
    # Under a low limit, blocks shrink so that there are this many, and some can be given back.
    BLOCKS_IN_LIMIT = 16
    # Past this, what a stream did not allocate itself is parked on it, which holds back its producer.
    MAX_LANE_BYTES = 256 << 20
    QUICK_SEARCH_TRIES = 64


@cython.final
@cython.no_gc
cdef class Lane:
    pass


@cython.final
@cython.no_gc
cdef class Pooled(Piece):

    cdef int recycle(self) except -1:
        cdef Pool pool = <Pool>self.arena
        if not self.pending_on_one_stream() or self.shelter is not None:
            return self.settle()
        if self.progress is not self.home and (
            self.pinned or self.progress.device is not self.device
            or pool.lane_of(<Timeline>self.progress).bins.bytes + self.nbytes > MAX_LANE_BYTES
        ):
            return self.settle()
        pool.used -= self.block.size
        pool.put_busy(self.vacate(), <Timeline>self.progress, self.count)
        self.arena = None
        return 0

    cdef int dispose(self) except -1:
        cdef Pool pool = <Pool>self.arena
        pool.used -= self.block.size
        pool.put_idle(self.vacate())
        self.arena = self.shelter = None
        return 0


@cython.final
@cython.no_gc
cdef class Pool(Arena):

    cdef Lane lane_of(self, Timeline timeline):
        cdef Lane lane = self.recent
        if lane is None or lane.timeline is not timeline:
            lane = self.lanes.get(timeline)
            if lane is None:
                lane = self.lanes[timeline] = Lane.__new__(Lane)
                lane.timeline = timeline
            self.recent = lane
        return lane

    cdef int put_idle(self, Block* block) except -1:
        block = self.idle.put(block, 0)
        if self.idle.bytes > self.max_idle and block.is_whole_chunk():
            self.detach(block)
        return 0

    cdef int put_busy(self, Block* block, Timeline timeline, uint64_t count) except -1:
        cdef Lane lane = self.lane_of(timeline)
        memory_under(block).note(timeline, count)  # in case the pool dies first
        lane.latest = max(lane.latest, count)
        lane.bins.put(block, count)
        return 0

    cdef Block* find(self, Timeline timeline, uint64_t size, uint64_t alignment) except? NULL:
        cdef Block* block = NULL
        cdef Lane lane = self.recent
        if timeline is not None:
            if lane is None or lane.timeline is not timeline:
                lane = self.lanes.get(timeline)
            if lane is not None:
                block = lane.bins.find(size, alignment)
        return self.idle.find(size, alignment) if block == NULL else block

    cdef Block* search(self, Timeline timeline, uint64_t size, uint64_t alignment, uint64_t tries) except? NULL:
        cdef Lane lane = self.lanes.get(timeline)
        cdef Block* block = self.find(timeline, size, alignment)
        if block == NULL and tries > QUICK_SEARCH_TRIES:
            block = self.idle.search(size, alignment)
        if block == NULL and lane is not None:
            block = lane.bins.widen(self.idle, size, alignment, tries)
        return block

    cdef Block* make_room(self, Timeline timeline, uint64_t size, uint64_t alignment) except NULL:
        """After a miss. Each step costs more than the one before."""
        cdef Block* block
        cdef list failures = []
        if size > self.limit:
            raise self.exhausted(size)
        self.sweep()
        block = self.search(timeline, size, alignment, QUICK_SEARCH_TRIES)
        if block == NULL:
            block = self.grow_for(size, alignment, failures)
        if block == NULL and size <= self.device.info.total_memory:
            block = self.search(timeline, size, alignment, UINT64_MAX)
            if block == NULL and self.trim():
                block = self.grow_for(size, alignment, failures)
            if block == NULL and timeline is not None:
                self.take_over_lanes(timeline)
                block = self.search(timeline, size, alignment, UINT64_MAX)
            if block == NULL:
                self.gather()
                block = self.search(timeline, size, alignment, UINT64_MAX)
            if block == NULL:
                self.trim()
                block = self.grow_for(size, alignment, failures)
        if block != NULL:
            return block
        cause = failures.pop() if failures else None
        failures.clear()
        error = self.exhausted(size)
        if isinstance(cause, Error):
            error.args = (f"{error} Its upstream said: {cause}",)
            error.code, error.name, error.call = cause.code, cause.name, cause.call
            error.free = getattr(cause, "free", error.free)
        try:
            raise error from cause
        finally:
            error = cause = None

    cdef Block* grow(self, uint64_t size, uint64_t alignment) except? NULL:
        """A new idle chunk of exactly this size, or NULL if the limit forbids it."""
        if size > self.limit or self.reserved + self.growing > self.limit - size:
            return NULL
        self.growing += size
        try:
            return self.idle.put(self.add_chunk(self.upstream.obtain(self.device, size, alignment, None, None)), 0)
        finally:
            self.growing -= size

    cdef Block* grow_for(self, uint64_t size, uint64_t alignment, list failures) except? NULL:
        """A large request gets a chunk to itself, rounded up so that it suits slightly larger ones later."""
        cdef Block* block = NULL
        cdef uint64_t step = self.device.info.alignment
        while step * 64 <= size:
            step *= 2
        cdef uint64_t roomy = align_up(size, step)
        if size <= self.block_size // 2:
            roomy = align_up(self.block_size, self.device.info.alignment)
        for wanted in sorted({roomy, size}, reverse=True):
            try:
                block = self.grow(wanted, alignment)
            except MemoryError as error:
                failures.append(error)
            if block != NULL:
                break
        return block

    cdef int sweep(self) except -1:
        """Makes idle what finished work has let go of, without waiting."""
        cdef Lane lane
        cdef Timeline timeline
        for lane in list(self.lanes.values()):
            timeline = lane.timeline
            if lane.bins.bytes:
                timeline.reached(lane.latest)
                timeline.collect()
            if timeline.completed > lane.swept or timeline.completed >= lane.latest:
                lane.bins.hand_over(self.idle, timeline.completed, 0)
                lane.swept = timeline.completed
            if not lane.bins.bytes and self.lanes.get(timeline) is lane:
                del self.lanes[timeline]
                self.recent = None
        return 0

    cdef int take_over_lanes(self, Timeline timeline) except -1:
        """Orders this stream behind the last use of every other lane's blocks, and gives them to it."""
        cdef Lane lane, own
        cdef Fence fence
        cdef uint64_t count
        cdef int status = RT_OK
        if timeline.runs_inline:
            return 0
        for lane in list(self.lanes.values()):
            if lane.timeline is timeline or not lane.bins.bytes:
                continue
            count = lane.latest
            try:
                fence = lane.timeline.mark(count)
            except (CaptureError, ClosedError):
                continue
            timeline.enter()
            if timeline.capture is not None:
                timeline.leave()
                break
            if fence is not None:
                with nogil:
                    status = self.device.table.stream_wait(self.device.native, timeline.native, fence.event)
            if status == RT_OK:
                own = self.lane_of(timeline)
                own.latest = max(own.latest, timeline.current)
                lane.bins.hand_over(own.bins, count, timeline.current)
            timeline.finish(status, "reuse another stream's memory")
        return 0

    cdef int gather(self) except -1:
        """Waits for the work on all that users have let go of."""
        cdef Patience patience
        cdef Lane lane
        wait_for_parked(self.device)
        begin_wait(&patience, None)
        for lane in list(self.lanes.values()):
            try:
                if lane.bins.bytes:
                    lane.timeline.wait(lane.latest, &patience)
            except CaptureError:
                pass  # another library is capturing it
        return self.sweep()

    cdef uint64_t trim(self) except? 0:
        return sum([(<Chunk>chunk).size for chunk in self.detach_free_chunks(&self.idle)])

    cdef object exhausted(self, uint64_t size):
        limit = "" if self.limit == UINT64_MAX else f", under a limit of {describe_size(self.limit)}"
        advice = " Its compact() may join the free parts." if self.reserved - self.used >= size else ""
        error = OutOfMemoryError(
            f"The pool on {self.device.label} could not allocate {describe_size(size)}. It has "
            f"{describe_size(self.reserved - self.used)} free and {describe_size(self.used)} in use{limit}.{advice}"
        )
        error.requested = size
        error.free = max(self.reserved, 0 if self.limit == UINT64_MAX else self.limit) - self.used
        return error


cdef uint64_t to_bound(object nbytes, str what) except? 0:
    return UINT64_MAX if nbytes is None else to_size(nbytes, what)


cdef class PoolAllocator(Allocator):

    def __init__(self, upstream, *, limit=None, block_size=None, max_idle=None):
        if self.pool is not None:
            raise TypeError("this pool is set up already")
        cdef Pool pool = Pool.__new__(Pool)
        pool.limit, pool.max_idle = to_bound(limit, "limit"), to_bound(max_idle, "max_idle")
        if block_size is None:
            pool.block_size = min(<uint64_t>DEFAULT_BLOCK_SIZE, pool.limit // BLOCKS_IN_LIMIT)
            pool.block_size = max(<uint64_t>SMALLEST_BLOCK_SIZE, pool.block_size & ~<uint64_t>4095)
        else:
            pool.block_size = to_size(block_size, "block_size")
            if pool.block_size < SMALLEST_BLOCK_SIZE:
                raise ValueError(f"block_size must be at least {<int>SMALLEST_BLOCK_SIZE}, not {block_size}")
        self.stack_on(upstream)
        pool.upstream, pool.lanes, pool.compacting = upstream, {}, Turn.__new__(Turn)
        self.pool = pool

    cdef Pool open(self):
        if self.pool is None:
            raise TypeError(f"{type(self).__name__}.__init__ must call PoolAllocator.__init__")
        return self.pool

    cdef Memory take(self, DeviceCore device, uint64_t nbytes, uint64_t alignment, Owner stream, Tags tags):
        cdef Pool pool = self.pool
        cdef Timeline timeline = None if stream is None or self.pinned else <Timeline>stream.resource
        cdef Pooled piece = Pooled.__new__(Pooled)
        cdef uint64_t size = align_up(nbytes, device.info.alignment)
        if pool is None or pool.device is not device:
            self.bind(device)
            self.open().device = device
        if process.unusual or device.fault is not None:
            device.check_usable()
        alignment = max(alignment, <uint64_t>device.info.alignment)
        cdef Block* block = pool.find(timeline, size, alignment)
        if block == NULL:
            block = pool.make_room(timeline, size, alignment)
        block = block.bins.carve(block, size, alignment)
        piece.occupy(pool, block, nbytes)
        piece.alignment, piece.home = alignment, timeline
        if block.count:
            piece.progress, piece.count = timeline, block.count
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
