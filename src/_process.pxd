from libc.stdint cimport int64_t, uint64_t

cdef extern from * nogil:
    """
    struct rt_flag {
        int value;
        rt_flag() = default;
        rt_flag(int initial) : value(initial) {}
        operator int() const { return __atomic_load_n(&value, __ATOMIC_RELAXED); }
        void operator=(int wanted) { __atomic_store_n(&value, wanted, __ATOMIC_RELAXED); }
    };
    """
    # Set under the GIL, and also read without it. It costs what a plain load or store does.
    ctypedef bint Flag "rt_flag"


cdef struct Process:
    # Nonzero while `check_caller` might refuse, so that hot paths test one word.
    int unusual
    # After a fork, and at exit, destructors leak rather than call a backend.
    bint forked
    Flag exiting
    # Captures that rtcore has begun and not ended, on all devices.
    int captures
    # Streams that another library is known to be capturing.
    int foreign_captures
    # Reasons not to hold the GIL across a driver call: each Python callback that has been queued on a
    # driver, which may wait for it under a lock of its own, and each of rtcore's threads that is at work.
    int64_t gil_hazards
    # A tracer or a checker wants to see each call.
    bint observed


cdef Process process

cdef int check_caller() except -1
cdef bint in_callback() noexcept
cdef void enter_callback() noexcept
cdef void leave_callback() noexcept
cdef int note_backend_started() except -1
cdef uint64_t now_ns() noexcept nogil
cdef void sleep_ns(uint64_t duration) noexcept nogil


cdef inline bint capture_is_open() noexcept:
    """Whether a release could break a capture, by rtcore or by another library."""
    return process.captures or process.foreign_captures
