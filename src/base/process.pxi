"""When this process and thread may call a backend: not after a fork, nor inside a stream callback."""

from libc.stdint cimport uint64_t
from posix.time cimport CLOCK_MONOTONIC, clock_gettime, nanosleep, timespec

from rtcore._errors import DeviceUnavailableError, Error

cdef extern from "<pthread.h>" nogil:
    """
    static thread_local int callback_depth = 0;
    """
    int callback_depth
    int pthread_atfork(void (*)() noexcept, void (*)() noexcept, void (*)() noexcept)

cdef Process process
cdef bint watching_forks = False


cdef void after_fork_in_child() noexcept nogil:
    process.forked = True
    process.unusual += 1


cdef int note_backend_started() except -1:
    global watching_forks
    if not watching_forks and pthread_atfork(NULL, NULL, after_fork_in_child) != 0:
        raise MemoryError()
    watching_forks = True
    return 0


cdef int check_caller() except -1:
    if process.forked:
        raise DeviceUnavailableError(
            "This process was forked after rtcore had started, and neither a CUDA context nor a stream's "
            "threads survive a fork. Use multiprocessing's 'spawn' or 'forkserver' start method, or fork "
            "before the first use of rtcore."
        )
    if callback_depth:
        raise Error(
            "A stream callback may not queue work, wait or allocate through rtcore: its stream is stalled "
            "until it returns. Hand the work to another thread."
        )
    return 0


cdef bint in_callback() noexcept:
    return callback_depth != 0


cdef void enter_callback() noexcept:
    global callback_depth
    callback_depth += 1
    process.unusual += 1


cdef void leave_callback() noexcept:
    global callback_depth
    callback_depth -= 1
    process.unusual -= 1


cdef uint64_t now_ns() noexcept nogil:
    cdef timespec now
    clock_gettime(CLOCK_MONOTONIC, &now)
    return <uint64_t>now.tv_sec * 1000000000 + now.tv_nsec


cdef void sleep_ns(uint64_t duration) noexcept nogil:
    cdef timespec span
    span.tv_sec = duration // 1000000000
    span.tv_nsec = duration % 1000000000
    nanosleep(&span, NULL)


def check_usable() -> None:
    """Raises in a forked child and inside a stream callback."""
    check_caller()


def is_forked() -> bool:
    return process.forked


def begin_exit() -> None:
    process.exiting = True
