cimport cython

from rtcore._pjrt_abi cimport Api, Extension_Base


@cython.final
cdef class Table:
    cdef const Api* api
    cdef object translate

    cdef object exception(self, void* error, const char* call)
    cdef int fail(self, void* error, const char* call) except -1
    cdef const Extension_Base* extension(self, int kind, size_t size) noexcept


cdef str to_text(const char* start, size_t size)
cdef void discard(const Api* api, void* error) noexcept nogil


cdef inline int check(Table table, void* error, const char* call) except -1:
    return 0 if error == NULL else table.fail(error, call)
