"""A user of rtcore's Cython interface, built as C."""

from libc.stdint cimport uint32_t, uint64_t, uintptr_t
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
