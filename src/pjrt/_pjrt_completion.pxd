cimport cython
from libc.stdint cimport uint64_t
from libcpp.vector cimport vector

from rtcore._pjrt_abi cimport Api
from rtcore._pjrt_plugin cimport Table
from rtcore._waiting cimport Patience


cdef extern from "pjrt_outcome.h" namespace "pjrt" nogil:
    cppclass Outcome:
        Outcome(const Api* api, size_t parts) except +
        const Api* api
        void* loan
        bint done()
        bint all_ended()
        void* error()
        void* leave()
        bint end_part(void* error, void (*wake)(void*, int) noexcept nogil)
        bint sleep(uint64_t nanoseconds)
        bint subscribe(void* ticket) except +


@cython.final
cdef class Completion:
    cdef Outcome* outcome
    cdef Table table
    cdef vector[void*] events
    cdef const char* call
    cdef object kept

    cdef void settle(self) noexcept
    cdef int outlast(self, Patience* patience) except -1
    cdef int wait(self, Patience* patience) except -1
    cdef bint query(self) except -1


cdef Completion watch(Table table, void** events, size_t count, const char* call, object kept)
