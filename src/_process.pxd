from libc.stdint cimport uint64_t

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
    # Python has been queued on a stream, so the device may at any time be waiting for the GIL.
    bint has_callbacks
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
