"""Wakes an event loop from any thread, without the GIL."""

cimport cython
from cpython.exc cimport PyErr_SetFromErrno
from cpython.ref cimport Py_DECREF, Py_INCREF
from libc.stdint cimport uint64_t


cdef extern from "<sys/eventfd.h>" nogil:
    enum:
        EFD_CLOEXEC, EFD_NONBLOCK
    int eventfd(unsigned int initial, int flags)
    int eventfd_read(int fd, uint64_t* value)
    int eventfd_write(int fd, uint64_t value)


@cython.final
@cython.no_gc
cdef class WakeupQueue:
    """Where one loop's wakeups arrive. It is reused and never closed, as a late one may still come."""

    def __cinit__(self):
        self.fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)
        if self.fd < 0:
            PyErr_SetFromErrno(OSError)
        Py_INCREF(self)

    def deliver(self) -> None:
        """Gives each wakeup's status to its future, or to all that share it."""
        cdef uint64_t count
        cdef Wakeup wakeup
        eventfd_read(self.fd, &count)
        cdef rt_link* link = rt_take_all(&self.fired)
        try:
            while link != NULL:
                wakeup = <Wakeup>link.owner
                if type(wakeup.future) is SharedWait:
                    (<SharedWait>wakeup.future).end(wakeup.status)
                else:
                    complete(wakeup.future, wakeup.status)
                link = link.next
                Py_DECREF(wakeup)
                wakeup.future = wakeup.payload = None
        finally:
            while link != NULL:  # after Ctrl-C the loop may go on, and must still get the rest
                wakeup, link = <Wakeup>link.owner, link.next
                wake_up(<void*>wakeup, wakeup.status)


cdef int complete(object future, int status) except -1:
    if not future.done() and not future.get_loop().is_closed():
        future.set_result(status)
    return 0


@cython.final
cdef class SharedWait:
    """The futures that share a wakeup. It takes itself out of `watches` when that is delivered."""

    cdef dict watches
    cdef object point
    cdef readonly dict futures  # as keys: a set that keeps its order

    def __cinit__(self, dict watches not None, point):
        self.watches, self.point, self.futures = watches, point, {}

    cdef int end(self, int status) except -1:
        if self.watches.get(self.point) is self:
            del self.watches[self.point]
        for future in list(self.futures):
            complete(future, status)
        return 0


@cython.final
@cython.no_gc
cdef class Wakeup:
    """One wake-up: `wake_up(wakeup.arm(), status)` completes the future."""

    def __cinit__(self, WakeupQueue wakeups not None, future):
        self.wakeups, self.future = wakeups, future

    cdef void* arm(self) except NULL:
        if self.armed:
            raise RuntimeError("a wakeup is sent only once")
        self.armed, self.link.owner = True, <void*>self
        Py_INCREF(self)
        return <void*>self

    cdef void disarm(self) noexcept:
        """For a token that nobody will use."""
        self.armed = False
        Py_DECREF(self)


cdef void wake_up(void* token, int status) noexcept nogil:
    cdef int fd = (<Wakeup>token).wakeups.fd
    (<Wakeup>token).status = status
    if rt_push(&(<Wakeup>token).wakeups.fired, &(<Wakeup>token).link):
        eventfd_write(fd, 1)
