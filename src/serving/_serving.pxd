cimport cython
from cpython.object cimport PyObject
from cpython.pythread cimport PyThread_type_lock
from libc.stdint cimport uint64_t
from libcpp.vector cimport vector

from rtcore._native._base cimport Deadline


# request.pxi

@cython.final
cdef class Field:
    cdef str name
    cdef object dtype
    cdef tuple shape
    cdef vector[Py_ssize_t] extents
    cdef size_t row_bytes
    cdef bytes pad

    cdef object accept(self, object value, bint single)
    cdef object allocate(self, Py_ssize_t rows, bint single)
    cdef object convert(self, object value)
    cdef object convert_python(self, object value)
    cdef int refuse_shape(self, object array, bint single) except -1


cdef enum:
    # A request with no more arrays than this has no memory to free after its wait.
    INLINE_ARRAYS = 8


cdef struct Array:
    PyObject* owner
    char* data


@cython.final
cdef class Request:
    cdef dict results
    cdef Array* arrays          # the inputs, then the results
    cdef size_t array_count
    cdef Array[INLINE_ARRAYS] inline_arrays
    cdef Py_ssize_t rows
    cdef Py_ssize_t taken       # rows that slots have taken
    cdef Py_ssize_t answered
    cdef bint single            # one row, which may share a batch
    cdef bint queued
    cdef bint done
    cdef uint64_t arrived
    cdef object error
    cdef void* token           # wakes the task that awaits it
    cdef PyThread_type_lock waiter_lock  # wakes the thread that waits for it
    cdef Request previous
    cdef Request next

    cdef int reserve(self, size_t count) except -1
    cdef void add(self, object array) noexcept
    cdef int copy_inputs(self, size_t count) except -1
    cdef void finish(self, object error) noexcept
    cdef bint wait(self, Deadline* deadline) except -1
    cdef dict outcome(self)


@cython.final
cdef class RequestQueue:
    cdef Request first
    cdef Request last
    cdef Py_ssize_t length

    cdef void append(self, Request request) noexcept
    cdef void remove(self, Request request) noexcept


cdef Request make_request(tuple inputs, tuple outputs, dict given, bint single)
