cimport cython
from libc.stdint cimport int64_t, uint64_t
from libcpp.vector cimport vector

from rtcore._native._pjrt_abi cimport Api, Extension_Base
from rtcore._native._base cimport Deadline


# plugin.pxi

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


# lifetime.pxi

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
cdef void* keep_for_plugin(object kept) except NULL
cdef void release_later(void* token) noexcept nogil
cdef void collect() noexcept
cdef void begin_work() noexcept nogil
cdef void end_work() noexcept nogil
cdef int note_client_started() except -1


# completion.pxi

cdef extern from "pjrt_outcome.h" namespace "pjrt" nogil:
    cppclass Outcome:
        Outcome(const Api* api, size_t parts) except +
        const Api* api
        void* token
        bint done()
        bint all_ended()
        void* error()
        void* leave()
        bint end_part(void* error, void (*wake)(void*, int) noexcept nogil)
        bint sleep(uint64_t nanoseconds)
        bint subscribe(void* token) except +


@cython.final
cdef class Completion:
    cdef Outcome* outcome
    cdef Table table
    cdef vector[void*] events
    cdef const char* call
    cdef object kept

    cdef void release_inputs(self) noexcept
    cdef int wait_ignoring_errors(self, Deadline* deadline) except -1
    cdef int wait(self, Deadline* deadline) except -1
    cdef bint query(self) except -1


cdef Completion watch(Table table, void** events, size_t count, const char* call, object kept)


# client.pxi

cdef class Device:
    cdef Table table
    cdef Handle client
    cdef void* native
    cdef readonly int id
    """Its number among the plugin's devices."""
    cdef readonly str kind
    """Its model, in the vendor's words."""
    cdef readonly str platform
    """Its family, such as "cpu" or "cuda"."""
    cdef readonly int _hardware_id
    cdef bint on_host
    cdef list executions

    cdef int make_room(self) except -1
    cdef int note_execution(self, Completion completion) except -1
    cdef Device sibling(self, object device)


# compiler.pxi

@cython.final
cdef class Compiled:
    cdef Table table
    cdef Handle handle
    cdef Handle description


# array.pxi

@cython.final
cdef class Form:
    cdef readonly int code
    cdef readonly object dtype
    cdef readonly tuple shape
    cdef readonly tuple minor_to_major
    cdef readonly tuple strides
    cdef readonly bint row_major
    cdef size_t nbytes
    cdef vector[int64_t] dims
    cdef vector[int64_t] order


cdef class Array:
    cdef Handle handle  # None once closed
    cdef Device home
    cdef Form form
    cdef Completion completion  # None once it is known to have succeeded
    cdef bint frozen  # it shares memory that must not be written
    cdef uint64_t origin_start, origin_stop  # the memory that it shares, or was copied from in a capture

    cdef Handle open(self)
    cdef Handle ready(self, object timeout)


cdef Array new_array(Device device, Form form, Handle handle, Completion completion)


# transfer.pxi

cdef Handle pin(Table table, Handle buffer, void** address)
