# rtcore's promised Cython interface; docs/extending.md describes it. It shows no class's layout and only
# grows, so a module built against it, as C or as C++, keeps working with later releases.
from libc.stdint cimport uint32_t, uint64_t

cdef extern from * nogil:
    """
    #include <stdint.h>
    typedef struct rtcore_batch rtcore_batch;
    typedef struct rtcore_function rtcore_function;
    typedef struct { uint64_t pointer, nbytes; } rtcore_span;
    typedef struct { uint32_t x, y, z; } rtcore_extents;
    typedef struct { const void* value; uint64_t nbytes; } rtcore_argument;
    """
    ctypedef struct Batch "rtcore_batch"
    ctypedef struct Function "rtcore_function"

    ctypedef struct Span "rtcore_span":
        uint64_t pointer
        uint64_t nbytes

    ctypedef struct Extents "rtcore_extents":
        uint32_t x
        uint32_t y
        uint32_t z

    ctypedef struct Argument "rtcore_argument":
        const void* value
        uint64_t nbytes


# With the GIL. From `begin` to `end` the stream is this thread's alone.
cdef Batch* begin(object stream) except NULL
cdef int borrow_buffer(Batch* batch, object buffer, Span* span) except -1
cdef Function* borrow_kernel(Batch* batch, object kernel) except NULL
cdef int end(Batch* batch) except -1

# With or without the GIL.
cdef int copy(Batch* batch, uint64_t target, uint64_t source, uint64_t nbytes) except -1 nogil
cdef int fill(
    Batch* batch, uint64_t target, const void* pattern, uint32_t width, uint64_t count,
) except -1 nogil
cdef int launch(
    Batch* batch, Function* function, Extents grid, Extents block, uint32_t shared_bytes,
    const Argument* arguments, uint32_t count,
) except -1 nogil
cdef void* native_stream(Batch* batch) noexcept nogil

# With the GIL. The two functions are called without it, on any thread; `allocate` gives 0 if it cannot.
cdef object get_allocator(object device)
cdef int set_allocator(object device, object allocator) except -1
cdef object make_allocator(
    object device,
    uint64_t (*allocate)(void* context, uint64_t nbytes, uint64_t alignment) noexcept nogil,
    void (*free)(void* context, uint64_t pointer, uint64_t nbytes) noexcept nogil,
    void* context,
    object owner,
)
