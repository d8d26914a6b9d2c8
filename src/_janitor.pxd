from libc.stdint cimport uint64_t

from rtcore._waiting cimport Patience, sem_t


cdef class Janitor:
    cdef sem_t bell
    cdef bint rung, stopped
    cdef bint started, running
    cdef uint64_t delay_ns
    cdef str name
    cdef object chore

    cdef int start(self) except -1
    cdef void ring(self) noexcept
    cdef void stop(self) noexcept
    cdef int join(self, Patience* patience) except -1
