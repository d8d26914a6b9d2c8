"""A user of rtcore's Cython interface, built as C."""

from libc.stdint cimport uint32_t, uint64_t, uintptr_t
from libc.stdlib cimport free
from posix.stdlib cimport posix_memalign
from posix.unistd cimport usleep

from rtcore cimport capi

cdef extern from * nogil:
    """
    #include <stdatomic.h>
    static atomic_int stage;
    #define get_stage() atomic_load(&stage)
    #define set_stage(value) atomic_store(&stage, value)
    """
    int get_stage()
    void set_stage(int value)

cdef enum:
    IDLE, GIL_RELEASED, GIL_TAKEN, QUEUED


cdef bint reach(int stage) noexcept nogil:
    cdef int _tries
    for _tries in range(20000):
        if get_stage() == stage:
            return True
        usleep(1000)
    return False


def hog_the_gil():
    """Holds the GIL while another thread's `scale(..., hogged=True)` queues. False if that got stuck."""
    with nogil:
        reach(GIL_RELEASED)
    set_stage(GIL_TAKEN)
    return reach(QUEUED)


def scale(stream, kernel, request, work, response, float factor, bint hogged=False):
    """Queues response = request * factor, by way of `work`."""
    cdef capi.Span source, middle, target
    cdef capi.Argument arguments[3]
    cdef capi.Function* function
    cdef float zero = 0
    cdef int n = len(work)
    cdef capi.Extents grid = capi.Extents((n + 63) // 64, 1, 1)
    cdef capi.Batch* batch = capi.begin(stream)
    try:
        function = capi.borrow_kernel(batch, kernel)
        capi.borrow_buffer(batch, request, &source)
        capi.borrow_buffer(batch, work, &middle)
        capi.borrow_buffer(batch, response, &target)
        with nogil:
            if hogged:
                set_stage(GIL_RELEASED)
                reach(GIL_TAKEN)
            arguments[0] = capi.Argument(&middle.pointer, sizeof(middle.pointer))
            arguments[1] = capi.Argument(&factor, sizeof(factor))
            arguments[2] = capi.Argument(&n, sizeof(n))
            capi.fill(batch, middle.pointer, &zero, sizeof(zero), n)
            capi.copy(batch, middle.pointer, source.pointer, source.nbytes)
            capi.launch(batch, function, grid, capi.Extents(64, 1, 1), 0, arguments, 3)
            capi.copy(batch, target.pointer, middle.pointer, target.nbytes)
            set_stage(QUEUED)
    finally:
        capi.end(batch)


cdef class Batch:
    """Each call by itself, so that tests can combine them, and misuse them."""

    cdef capi.Batch* batch

    def __init__(self, stream):
        self.batch = capi.begin(stream)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        capi.end(self.batch)

    def borrow_buffer(self, buffer):
        cdef capi.Span span
        capi.borrow_buffer(self.batch, buffer, &span)
        return span.pointer

    def borrow_kernel(self, kernel):
        return <uintptr_t>capi.borrow_kernel(self.batch, kernel)

    def native_stream(self):
        return <uintptr_t>capi.native_stream(self.batch)

    def copy(self, uint64_t target, uint64_t source, uint64_t nbytes):
        with nogil:
            capi.copy(self.batch, target, source, nbytes)

    def fill(self, uint64_t target, bytes pattern, uint64_t count):
        cdef const char* start = pattern
        cdef uint32_t width = len(pattern)
        with nogil:
            capi.fill(self.batch, target, start, width, count)

    def launch(self, uintptr_t function, grid, block, list values, uint32_t shared=0):
        cdef capi.Argument arguments[8]
        cdef capi.Extents blocks = capi.Extents(grid[0], grid[1], grid[2])
        cdef capi.Extents threads = capi.Extents(block[0], block[1], block[2])
        cdef uint32_t count = len(values)
        for position, value in enumerate(values):
            arguments[position] = capi.Argument(<const char*>value, len(value))
        with nogil:
            capi.launch(self.batch, <capi.Function*>function, blocks, threads, shared, arguments, count)


cdef struct Account:
    uint64_t limit
    uint64_t skew
    uint64_t live_bytes


cdef uint64_t heap_allocate(void* context, uint64_t nbytes, uint64_t alignment) noexcept nogil:
    cdef Account* account = <Account*>context
    cdef void* block
    if nbytes > account.limit - account.live_bytes:
        return 0
    if posix_memalign(&block, alignment, nbytes + account.skew):
        return 0
    account.live_bytes += nbytes
    return <uintptr_t>block + account.skew


cdef void heap_free(void* context, uint64_t pointer, uint64_t nbytes) noexcept nogil:
    free(<void*><uintptr_t>(pointer - (<Account*>context).skew))
    (<Account*>context).live_bytes -= nbytes


cdef class Heap:
    """The C library's heap, as an allocator for the CPU device. `skew` misaligns what it gives."""

    cdef readonly Account account
    cdef object __weakref__

    def __init__(self, limit=1 << 30, skew=0):
        self.account = Account(limit, skew, 0)

    def allocator(self, device):
        return capi.make_allocator(device, heap_allocate, heap_free, &self.account, self)


ctypedef int (*DriverAllocate)(uint64_t*, size_t) noexcept nogil
ctypedef int (*DriverFree)(uint64_t) noexcept nogil
cdef DriverAllocate cu_mem_alloc
cdef DriverFree cu_mem_free


cdef uint64_t driver_allocate(void* context, uint64_t nbytes, uint64_t alignment) noexcept nogil:
    cdef uint64_t pointer
    return 0 if cu_mem_alloc(&pointer, nbytes) else pointer


cdef void driver_free(void* context, uint64_t pointer, uint64_t nbytes) noexcept nogil:
    cu_mem_free(pointer)


def driver_allocator(device, uintptr_t allocate_address, uintptr_t free_address):
    global cu_mem_alloc, cu_mem_free
    cu_mem_alloc, cu_mem_free = <DriverAllocate>allocate_address, <DriverFree>free_address
    return capi.make_allocator(device, driver_allocate, driver_free, NULL, None)


def swap_allocator(device, allocator):
    previous = capi.get_allocator(device)
    capi.set_allocator(device, allocator)
    return previous
