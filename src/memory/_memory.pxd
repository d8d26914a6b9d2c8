cimport cython
from cpython.object cimport PyObject
from libc.stdint cimport uint64_t

from rtcore._native._base cimport (
    AddressOwner, Capture, DeviceCore, FairLock, Hold, Owner, Resource, StreamCore, Timeline, hooks, own,
)


# allocation.pxi

cdef class Accounting:
    cdef void credit(self, uint64_t nbytes) noexcept


cdef class Memory(Resource):
    cdef uint64_t pointer
    cdef bint on_host    # the CPU can address it
    cdef bint pinned
    cdef bint movable
    cdef bint moving
    cdef bint foreign    # another library allocated it, so other objects may stand for the same bytes
    cdef bint in_cycles  # it refers to a user's object, which may refer to one of its buffers
    cdef Py_ssize_t locks
    cdef object semantic
    cdef Accounting accounting
    cdef Timeline allocated_on  # the stream in whose order it was allocated

    cdef int recycle(self) except -1
    cdef int wait_for_move(self) except -1


cdef class ExternalMemory(Memory):
    pass


cdef Memory allocate(DeviceCore device, uint64_t nbytes, uint64_t alignment, bint pinned)
cdef Memory allocate_ordered(Timeline timeline, uint64_t nbytes, uint64_t alignment)
cdef uint64_t to_alignment(object alignment) except? 0
cdef tuple memory_info(DeviceCore device)
cdef int wait_for_deferred(DeviceCore device) except -1
cdef str describe_size(uint64_t nbytes)


cdef inline uint64_t align_up(uint64_t pointer, uint64_t alignment) noexcept:
    return (pointer + alignment - 1) & ~(alignment - 1) if alignment else pointer


# allocator.pxi

@cython.final
cdef class Tags:
    cdef object semantic, key, subkey


cdef class Allocator:
    cdef DeviceCore device  # None until it is known
    cdef bint pinned
    cdef bint user_defined    # a subclass has its own `allocate` or `free`
    cdef dict raw_allocations        # what `allocate` gave out, by address
    cdef int depth        # how many allocators are under it; -1 while it still needs an upstream
    cdef Py_ssize_t pending_frees  # allocations that are let go of, and that its `free` has yet to get

    cdef Memory obtain(
        self, DeviceCore device, uint64_t nbytes, uint64_t alignment, StreamCore stream, Tags tags)
    cdef Memory obtain_builtin(
        self, DeviceCore device, uint64_t nbytes, uint64_t alignment, StreamCore stream, Tags tags)
    cdef int bind(self, DeviceCore device) except -1
    cdef int set_upstream(self, object upstream) except -1


@cython.final
cdef class DeviceAllocator(Allocator):
    pass


cdef class AllocatingDevice(DeviceCore):
    cdef Allocator memory_source, pinned_source
    cdef Memory spare           # the object of the latest stream-ordered free, for the next allocation
    cdef void* spare_freed_on   # that free's timeline, only to compare

    cdef int set_up_allocators(self) except -1


cdef inline Allocator allocator_of(DeviceCore device):
    return (<AllocatingDevice>device).memory_source


cdef Tags to_tags(object semantic, object key, object subkey)
cdef uint64_t to_size(object nbytes, str what) except? 0


# function_allocator.pxi

ctypedef uint64_t (*Allocate)(void* context, uint64_t nbytes, uint64_t alignment) noexcept nogil
ctypedef void (*Free)(void* context, uint64_t pointer, uint64_t nbytes) noexcept nogil


cdef object from_functions(DeviceCore device, Allocate allocate, Free free, void* context, object owner)


# arena.pxi

cdef extern from "memory/blocks.h" namespace "rtcore" nogil:
    cppclass Bins

    cppclass Block:
        uint64_t start, size, count
        void* chunk
        void* occupant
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
        void move_to(Bins& other, uint64_t reached, uint64_t count)
        Block* widen(Bins& idle, uint64_t size, uint64_t alignment, uint64_t tries) except +

    Block* new_chunk_block(uint64_t start, uint64_t size, void* chunk) except +


@cython.final
cdef class Chunk(AddressOwner):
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


cdef class Suballocation(Memory):
    cdef Arena arena
    cdef Block* block

    cdef void occupy(self, Arena arena, Block* block, uint64_t nbytes) noexcept
    cdef Block* vacate(self) noexcept


cdef inline Memory memory_under(Block* block):
    return <Memory>(<Chunk>block.chunk).resource


# pool.pxi

cdef enum:
    # Each small size has a class of its own. The first is for one piece of any larger size.
    SIZE_CLASSES = 128
    SIZE_CLASS_DEPTH = 63


cdef struct SizeClass:
    Py_ssize_t count
    PyObject* pieces[SIZE_CLASS_DEPTH]


@cython.final
cdef class StreamFreeList:
    cdef Timeline timeline
    cdef Bins bins
    cdef uint64_t latest  # no block has a higher count
    cdef uint64_t swept   # nor one this low


@cython.final
cdef class Pool(Arena):
    cdef Allocator upstream
    cdef uint64_t limit, block_size, max_idle
    cdef uint64_t used, growing
    cdef dict free_lists
    cdef StreamFreeList recent
    cdef set releasing   # pieces that are let go of, and wait for their work
    cdef set evicted     # pieces that are only on the host, as their chunk is being replaced
    cdef list growers  # the threads that are asking upstream
    cdef FairLock compacting
    cdef SizeClass size_classes[SIZE_CLASSES]
    cdef Py_ssize_t cached

    cdef int flush_cache(self, int count) except -1
    cdef StreamFreeList free_list_of(self, Timeline timeline)
    cdef int put_idle(self, Block* block) except -1
    cdef int put_busy(self, Block* block, Timeline timeline, uint64_t count) except -1
    cdef Block* find(self, Timeline timeline, uint64_t size, uint64_t alignment) except? NULL
    cdef Block* claim(self, Timeline timeline, uint64_t size, uint64_t alignment, size_t tries) except? NULL
    cdef Block* make_room(self, Timeline timeline, uint64_t size, uint64_t alignment) except NULL
    cdef Block* claim_under_pressure(
        self, Timeline timeline, uint64_t size, uint64_t alignment, list errors,
    ) except? NULL
    cdef bint wait_for_other_threads(self) except -1
    cdef bint may_grow(self, uint64_t size) noexcept
    cdef Block* grow(self, uint64_t size, uint64_t alignment) except? NULL
    cdef Block* grow_for(self, uint64_t size, uint64_t alignment, list errors) except? NULL
    cdef int sweep(self) except -1
    cdef int take_over_free_lists(self, Timeline timeline) except -1
    cdef int wait_for_freed(self) except -1
    cdef uint64_t trim(self) except? 0
    cdef object exhausted(self, uint64_t size, object cause)


@cython.final
cdef class PoolMemory(Suballocation):
    cdef uint64_t alignment
    cdef Hold host_spill  # host memory that has its contents, if a move failed half-way
    cdef bint address_shared  # its address was given out, so other libraries may have queued work on it


cdef class PoolAllocator(Allocator):
    cdef Pool pool

    cdef Pool open(self)


# scratch.pxi

@cython.final
cdef class ScratchArena(Arena):
    cdef Memory take(self, StreamCore stream, uint64_t nbytes, uint64_t alignment)


# temporaries.pxi

@cython.final
cdef class GraphArena(Arena):
    cdef Capture capture
    cdef dict free_lists      # by stream: freed in this capture, behind all that the stream records next
    cdef Bins in_branches  # freed in this capture, where another branch may be using them

    cdef int serve(self, Capture capture, Timeline origin) except -1
    cdef Memory take(self, Timeline timeline, uint64_t nbytes, uint64_t alignment, Tags tags)


cdef class Temporaries:
    cdef GraphArena arena

    cdef GraphArena open(self)


# dtypes.pxi, layouts.pxi and buffer.pxi

@cython.final
cdef class ElementType:
    cdef object dtype
    cdef uint64_t size
    cdef uint64_t alignment

    cdef bint equals(self, ElementType other) except -1


cdef class Buffer(Owner):
    cdef readonly DeviceCore device
    """The device that it belongs to."""
    cdef ElementType element
    cdef tuple extents  # None: one dimension
    cdef uint64_t offset
    cdef uint64_t size
    cdef bint read_only
    cdef tuple byte_strides  # None: contiguous
    cdef uint64_t span       # of a strided one: the bytes from its first to its last

    cdef Memory memory(self)
    cdef Export export(self)
    cdef int lay_out_extents(self, object shape) except -1
    cdef int set_strides(self, tuple strides) except -1
    cdef Buffer attach(self, Memory memory, uint64_t offset)
    cdef Buffer part(self, object shape, ElementType element, uint64_t offset)
    cdef Buffer strided_part(self, tuple shape, tuple strides, ElementType element, uint64_t offset)


@cython.final
cdef class Export(AddressOwner):
    cdef uint64_t offset, size
    cdef bint read_only


cdef ElementType BYTE

cdef ElementType to_element(object dtype)
cdef Buffer plan_buffer(object shape, object dtype)
cdef Memory memory_behind(object array)
cdef Buffer plan_flat_buffer(uint64_t nbytes, ElementType element)
cdef tuple contiguous_strides(tuple shape, object item)
cdef object to_element_index(object item, str what)
cdef Py_ssize_t to_axis(object axis, Py_ssize_t dimensions) except -1


cdef inline uint64_t span_of(Buffer buffer) noexcept:
    return buffer.size if buffer.byte_strides is None else buffer.span


cdef inline void attach_new(Buffer buffer, Memory memory) noexcept:
    """`Buffer.attach` for all of what an allocator has just given."""
    own(buffer, memory)
    buffer.device = memory.device


cdef inline bint is_buffer(object value) noexcept:
    return type(value) is hooks.buffer or isinstance(value, Buffer)
