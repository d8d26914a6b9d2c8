"""Wakes an event loop from any thread, without the GIL."""

cimport cython
from cpython.exc cimport PyErr_SetFromErrno
from cpython.ref cimport Py_DECREF, Py_INCREF
from libc.stdint cimport uint64_t

from rtcore._handoff cimport rt_hand_in, rt_take_all

cdef extern from "<sys/eventfd.h>" nogil:
    enum:
        EFD_CLOEXEC, EFD_NONBLOCK
    int eventfd(unsigned int initial, int flags)
    int eventfd_read(int fd, uint64_t* value)
    int eventfd_write(int fd, uint64_t value)


@cython.final
@cython.no_gc
cdef class Mailbox:
    """Where one loop's signals arrive. It is reused and never closed, as a late signal may still ring it."""

    def __cinit__(self):
        self.fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)
        if self.fd < 0:
            PyErr_SetFromErrno(OSError)
        Py_INCREF(self)

    def deliver(self) -> None:
        """Gives each fired signal's status to its future."""
        cdef uint64_t rings
        cdef Signal signal
        eventfd_read(self.fd, &rings)
        cdef rt_link* link = rt_take_all(&self.fired)
        while link != NULL:
            signal, link = <Signal>link.owner, link.next
            Py_DECREF(signal)
            future, signal.future, signal.payload = signal.future, None, None
            if not future.done() and not future.get_loop().is_closed():
                future.set_result(signal.status)


@cython.final
@cython.no_gc
cdef class Signal:
    """One wake-up: `fire(signal.arm(), status)` completes the future."""

    def __cinit__(self, Mailbox mailbox not None, future):
        self.mailbox, self.future = mailbox, future

    cdef void* arm(self) except NULL:
        if self.armed:
            raise RuntimeError("a signal fires only once")
        self.armed, self.link.owner = True, <void*>self
        Py_INCREF(self)
        return <void*>self

    cdef void disarm(self) noexcept:
        """For a ticket that nobody will fire."""
        self.armed = False
        Py_DECREF(self)


cdef void fire(void* ticket, int status) noexcept nogil:
    cdef int fd = (<Signal>ticket).mailbox.fd
    (<Signal>ticket).status = status
    if rt_hand_in(&(<Signal>ticket).mailbox.fired, &(<Signal>ticket).link):
        eventfd_write(fd, 1)
