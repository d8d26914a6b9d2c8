"""Requests: their arrays, the queue they wait in, and waking their callers."""

cimport cython
from cpython.exc cimport PyErr_CheckSignals
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from cpython.object cimport PyObject
from cpython.pythread cimport (
    NOWAIT_LOCK, PyThread_acquire_lock, PyThread_allocate_lock, PyThread_free_lock, PyThread_release_lock,
    PyThread_type_lock,
)
from cpython.ref cimport Py_DECREF, Py_INCREF, Py_XDECREF
from libc.stdint cimport uint64_t
from libc.string cimport memcpy
from libcpp.vector cimport vector

from rtcore._native._base cimport SLICE_NS, Deadline, expired, now_ns, process, wake_up
from rtcore._native._interop cimport Importer, new_importer
from rtcore._native._memory cimport Buffer
from rtcore._native._rt cimport Stream

import copy

from rtcore._errors import ClosedError, Error

cdef extern from "pythread.h" nogil:
    int PyThread_acquire_lock_timed(PyThread_type_lock lock, long long microseconds, int interruptible)

cdef enum:
    # A request with no more arrays than this has no memory to free after its wait.
    INLINE_ARRAYS = 8


cdef struct Array:
    PyObject* owner
    char* data  # NULL for a buffer, which is not staged


cdef Request make_request(Layout layout, dict given, bint single, Stream stream):
    """Checks the arrays and makes room for the results. `given` becomes their dict, to save making one.

    With a `stream` it is a runner's step. Buffers and device tensors are then taken too, for that stream to
    copy, and there is no room for results, which nobody may want.
    """
    cdef Request request = Request.__new__(Request)
    cdef Field field
    cdef Py_ssize_t rows
    request.single = single
    request.reserve(len(layout.inputs) + len(layout.outputs))
    if len(given) != len(layout.inputs):
        layout.refuse_names(given)
    for field in layout.inputs:
        value = given.get(field.name)
        if value is None and field.name not in given:
            layout.refuse_names(given)
        if stream is not None and type(value) is not ndarray and is_read_in_order(value):
            request.importer = request.importer or new_importer(stream)
            array = field.accept_buffer(value, request.importer)
            rows = len(array)
        elif field.ragged:
            parts = [field.accept(value, False)] if single else accept_parts(field, value)
            rows = len(parts)
        else:
            array = field.accept(value, single)
            rows = 1 if single else fields_of(array).shape[0]
        if request.array_count and rows != request.rows:
            first = (<Field>layout.inputs[0]).name
            raise ValueError(
                f"input {field.name!r} has {rows} rows and {first!r} has {request.rows}: all inputs must "
                "have the same number"
            )
        request.rows = rows
        request.add(pack(request, layout, field, parts) if field.ragged else array)
    request.elements = request.start_of(request.rows)
    if stream is not None:
        return request
    request.results = given
    for field in layout.inputs:
        del given[field.name]
    for field in layout.outputs:
        if field.ragged:
            array = field.allocate(request.elements, False)
            given[field.name] = array if single else cut(array, request)
        else:
            given[field.name] = array = field.allocate(request.rows, single)
        request.add(array)
    return request


cdef list accept_parts(Field field, object value):
    if not (isinstance(value, (list, tuple)) or getattr(value, "shape", None)):
        raise TypeError(f"input {field.name!r} must be a list of arrays, not {type(value).__name__}")
    return [field.accept(part, False) for part in value]


cdef object pack(Request request, Layout layout, Field field, list parts):
    """The rows of a ragged input, end to end. The first such input sets the request's lengths."""
    cdef size_t row, length
    cdef bint first = request.starts.empty()
    if first:
        request.starts.push_back(0)
    for row in range(<size_t>len(parts)):
        length = fields_of(parts[row]).shape[0]
        if first:
            request.starts.push_back(request.starts.back() + length)
        if length > layout.largest or length != request.starts[row + 1] - request.starts[row]:
            refuse_length(request, layout, field, row, length)
    if len(parts) == 1:
        return parts[0]
    packed = field.allocate(request.starts.back(), False)
    for row in range(<size_t>len(parts)):
        memcpy(
            fields_of(packed).data + request.starts[row] * field.row_bytes, fields_of(parts[row]).data,
            (request.starts[row + 1] - request.starts[row]) * field.row_bytes,
        )
    return packed


cdef int refuse_length(Request request, Layout layout, Field field, size_t row, size_t length) except -1:
    found = f"input {field.name!r} has {length} elements" + ("" if request.single else f" in row {row}")
    expected = request.starts[row + 1] - request.starts[row]
    if length == expected:
        raise ValueError(f"{found}, and the largest bucket holds {layout.largest}")
    first = [(<Field>each).name for each in layout.inputs if (<Field>each).ragged][0]
    raise ValueError(f"{found} and {first!r} has {expected}: ragged inputs must agree in length")


cdef list cut(object packed, Request request):
    cdef Py_ssize_t row
    return [packed[request.starts[row]:request.starts[row + 1]] for row in range(request.rows)]


@cython.final
@cython.no_gc
@cython.freelist(8)
cdef class Request:
    """It keeps its arrays for as long as it lives, since a slot may still copy them after it has failed."""

    cdef dict results
    cdef Array* arrays          # the inputs, then the results
    cdef size_t array_count
    cdef Array[INLINE_ARRAYS] inline_arrays
    cdef Importer importer      # None if all inputs are host arrays
    cdef Py_ssize_t rows
    cdef size_t elements
    cdef vector[size_t] starts  # of each ragged row, and then the end
    cdef Py_ssize_t taken       # rows that slots have taken
    cdef Py_ssize_t answered
    cdef bint single            # one row, which may share a batch
    cdef bint queued
    cdef bint done
    cdef uint64_t arrived
    cdef uint64_t started       # when a slot took its first rows
    cdef object error
    cdef bint owes_error        # a step has taken it over from its stream, and has yet to raise it
    cdef void* token            # wakes the task that awaits it
    cdef PyThread_type_lock waiter_lock  # wakes the thread that waits for it
    cdef Request previous
    cdef Request next

    def __dealloc__(self):
        cdef size_t index
        if self.waiter_lock != NULL:
            PyThread_free_lock(self.waiter_lock)
        for index in range(self.array_count):
            Py_XDECREF(self.arrays[index].owner)
        if self.arrays != self.inline_arrays:
            PyMem_Free(self.arrays)

    cdef inline int reserve(self, size_t count) except -1:
        if count <= INLINE_ARRAYS:
            self.arrays = self.inline_arrays
        else:
            self.arrays = <Array*>PyMem_Malloc(count * sizeof(Array))
        if self.arrays == NULL:
            raise MemoryError()
        return 0

    cdef inline void add(self, object array) noexcept:
        cdef bint staged = type(array) is ndarray or not isinstance(array, Buffer)
        Py_INCREF(array)
        self.arrays[self.array_count].owner = <PyObject*>array
        self.arrays[self.array_count].data = fields_of(array).data if staged else NULL
        self.array_count += 1

    cdef inline size_t start_of(self, size_t row) noexcept:
        """How many elements come before that row."""
        return row if self.starts.empty() else self.starts[row]

    cdef inline void drop_inputs(self, size_t count) noexcept:
        cdef size_t index
        cdef PyObject* owner
        self.importer = None
        for index in range(count):
            owner = self.arrays[index].owner
            self.arrays[index].owner = NULL
            Py_XDECREF(owner)

    cdef int copy_inputs(self, size_t count) except -1:
        """For a caller that goes on running, and may change its arrays, before they are staged."""
        cdef size_t index
        for index in range(count):
            original = <object>self.arrays[index].owner
            array = original.copy()
            Py_INCREF(array)
            self.arrays[index] = Array(<PyObject*>array, fields_of(array).data)
            Py_DECREF(original)
        return 0

    cdef inline void finish(self, object error) noexcept:
        """Wakes the caller. It runs no Python code."""
        self.done, self.error = True, error
        if self.token != NULL:
            wake_up(self.token, 0)
            self.token = NULL
        if self.waiter_lock != NULL:
            PyThread_release_lock(self.waiter_lock)

    cdef bint wait(self, Deadline* deadline) except -1:
        """Blocks until it is done. False if time ran out first."""
        cdef uint64_t now, end
        self.waiter_lock = PyThread_allocate_lock()
        if self.waiter_lock == NULL:
            raise MemoryError()
        PyThread_acquire_lock(self.waiter_lock, NOWAIT_LOCK)
        while not self.done:
            PyErr_CheckSignals()
            if self.done:
                break
            if expired(deadline):
                return False
            if process.exiting:
                raise ClosedError("The interpreter is exiting, and no longer runs a pipeline's requests.")
            now = now_ns()
            end = min(now + SLICE_NS, deadline.expires) if deadline.expires else now + SLICE_NS
            with nogil:
                PyThread_acquire_lock_timed(self.waiter_lock, (max(end, now) - now) // 1000 + 1, True)
        return True

    cdef inline dict outcome(self):
        if self.error is None:
            return self.results
        error, self.error = self.error, None
        if isinstance(error, Error):  # a whole batch may have got this one, in several threads
            error = copy.copy(error).with_traceback(error.__traceback__)
        try:
            raise error
        finally:
            error = None


@cython.final
@cython.no_gc
cdef class RequestQueue:
    """Requests in order of arrival. Any can leave at once, and no step runs Python code."""

    cdef Request first
    cdef Request last
    cdef Py_ssize_t length
    cdef size_t elements

    cdef void append(self, Request request) noexcept:
        request.previous, request.queued = self.last, True
        if self.last is None:
            self.first = request
        else:
            self.last.next = request
        self.last = request
        self.length += 1
        self.elements += request.elements

    cdef void remove(self, Request request) noexcept:
        if request.previous is None:
            self.first = request.next
        else:
            request.previous.next = request.next
        if request.next is None:
            self.last = request.previous
        else:
            request.next.previous = request.previous
        request.previous = request.next = None
        request.queued = False
        self.length -= 1
        self.elements -= request.elements
