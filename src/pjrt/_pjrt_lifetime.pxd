cimport cython

from rtcore._pjrt_abi cimport Api


cdef enum Kind:
    CLIENT
    EXECUTABLE
    EXECUTABLE_DESCRIPTION
    BUFFER
    EXTERNAL_REFERENCE


@cython.final
cdef class Handle:
    cdef const Api* api
    cdef Kind kind
    cdef void* native
    cdef Handle parent

    cdef Handle child(self, Kind kind, void* native)


cdef Handle own_client(const Api* api, void* native)
cdef void* lend(object kept) except NULL
cdef void give_back(void* loan) noexcept nogil
cdef void collect() noexcept
cdef void begin_work() noexcept nogil
cdef void end_work() noexcept nogil
cdef int note_client_started() except -1
