cimport cython

from rtcore._handoff cimport rt_link


@cython.final
cdef class Mailbox:
    cdef readonly int fd
    cdef rt_link* fired


@cython.final
cdef class Signal:
    cdef rt_link link
    cdef Mailbox mailbox
    cdef object future
    cdef object payload  # kept until it has fired
    cdef int status
    cdef bint armed

    cdef void* arm(self) except NULL
    cdef void disarm(self) noexcept


cdef void fire(void* ticket, int status) noexcept nogil
