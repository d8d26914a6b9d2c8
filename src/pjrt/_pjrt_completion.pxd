cimport cython
from libc.stdint cimport uint64_t

from rtcore._pjrt_plugin cimport Table
from rtcore._waiting cimport Patience


cdef extern from "pjrt_outcome.h" namespace "pjrt" nogil:
    cppclass Outcome:
        void* loan
        bint done()
        void* error()
        void finish(void* error, void (*wake)(void*, int) noexcept nogil)
        bint sleep(uint64_t nanoseconds)
        bint subscribe(void* ticket) except +


@cython.final
cdef class Completion:
    cdef Outcome* outcome
    cdef Table table
    cdef void* event
    cdef const char* call
    cdef object kept

    cdef void settle(self) noexcept
    cdef int outlast(self, Patience* patience) except -1
    cdef int wait(self, Patience* patience) except -1
    cdef bint query(self) except -1


cdef Completion watch(Table table, void* event, const char* call, object kept)
