"""A pipeline's requests: the checks of their arrays, the line they stand in, and waking their callers."""

cimport cython
from cpython.buffer cimport PyBUF_STRIDES, PyBuffer_IsContiguous, PyBuffer_Release, PyObject_GetBuffer
from cpython.exc cimport PyErr_CheckSignals
from cpython.pythread cimport (
    NOWAIT_LOCK, PyThread_acquire_lock, PyThread_allocate_lock, PyThread_free_lock, PyThread_release_lock,
)

from rtcore._buffer cimport Buffer
from rtcore._process cimport now_ns, process
from rtcore._signal cimport fire
from rtcore._waiting cimport expired

import copy

import numpy as np

from rtcore._errors import ClosedError, Error

cdef extern from "pythread.h" nogil:
    int PyThread_acquire_lock_timed(PyThread_type_lock lock, long long microseconds, int interruptible)

cdef enum:
    # How long a wait stays away from signal handlers.
    SLICE_NS = 20_000_000
    MAX_NESTING = 32

cdef object ndarray = np.ndarray
cdef object empty = np.empty


cdef inline char* start_of(object array) except? NULL:
    """It stays valid for as long as the array is referred to, since NumPy then refuses to resize it."""
    cdef Py_buffer view
    PyObject_GetBuffer(array, &view, PyBUF_STRIDES)
    cdef char* start = <char*>view.buf
    PyBuffer_Release(&view)
    return start


cdef str kind_of(object dtype):
    """NumPy's kind, with ml_dtypes' types counted as the floats and integers that they are."""
    if dtype.kind == "V" and dtype.type is not np.void:
        return "f" if "float" in dtype.name else "i"
    return dtype.kind


cdef object to_array(object value, str what):
    try:
        return np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{what} is not a regular array: {error}") from None


def convert_numbers(value, dtype, str what):
    """Python's numbers have no dtype, so they take any that can hold them."""
    given, kind = to_array(value, what), kind_of(dtype)
    if given.dtype == dtype or not given.size:
        return given.astype(dtype)
    if given.dtype.kind == "O" and all([type(item) is int for item in given.flat]):
        raise OverflowError(f"{what} has an integer that is too large to convert to {dtype}")
    if given.dtype.kind not in {"i": "biu", "u": "biu", "f": "biuf", "c": "biufc"}.get(kind, ""):
        found = type(given.flat[0]).__name__ if given.dtype.kind == "O" else given.dtype.name
        raise TypeError(f"{what} must be {dtype}, not {found}")
    with np.errstate(all="ignore"):
        array = given.astype(dtype)
        lost = array != given if kind in "iu" else np.isfinite(given) & ~np.isfinite(array)
    if lost.any():
        raise OverflowError(f"{what} has the value {given[lost].flat[0]}, which is out of range for {dtype}")
    return array


@cython.final
cdef class Field:
    """An input or output of a pipeline. `pad` is the bytes of one element."""

    def __cinit__(self, str name not None, dtype, tuple shape not None, bytes pad not None):
        self.name, self.dtype, self.shape, self.pad = name, np.dtype(dtype), shape, pad
        self.extents, self.row_bytes, self.batch_rows = shape, self.dtype.itemsize, -1
        for extent in shape:
            self.row_bytes *= extent

    cdef object accept(self, object value, bint single, Py_ssize_t* rows, char** data):
        """The value as a packed array of this field's rows, with their number and address."""
        cdef Py_buffer view
        cdef size_t axis, leading = not single
        if type(value) is not ndarray or value.dtype is not self.dtype:
            value = self.convert(value)
        PyObject_GetBuffer(value, &view, PyBUF_STRIDES)
        cdef bint fits = <size_t>view.ndim == leading + self.extents.size()
        cdef bint packed = PyBuffer_IsContiguous(&view, b"C")
        if fits:
            for axis in range(self.extents.size()):
                fits &= view.shape[leading + axis] == self.extents[axis]
            rows[0], data[0] = 1 if single else view.shape[0], <char*>view.buf
        PyBuffer_Release(&view)
        if not fits:
            self.refuse_shape(value, single)
        if not packed:
            value = value.copy()
            data[0] = start_of(value)
        return value

    cdef object convert(self, object value):
        if isinstance(value, Buffer):
            raise TypeError(f"input {self.name!r} must be a host array, not a buffer. Pass its .numpy().")
        if isinstance(value, (list, tuple, int, float, complex)) and not isinstance(value, np.generic):
            return self.convert_python(value)
        array = np.asarray(memoryview(value) if isinstance(value, bytes) else value)
        if array.dtype == self.dtype:
            return array
        if array.dtype.newbyteorder("=") == self.dtype:
            return array.astype(self.dtype)
        if array.dtype.kind in "OU" and not isinstance(value, ndarray):
            found = type(value).__name__
            raise TypeError(f"input {self.name!r} must be an array of {self.dtype}, not {found}")
        raise TypeError(f"input {self.name!r} must be {self.dtype}, not {array.dtype}. Use astype().")

    cdef object convert_python(self, object value):
        first, depth = value, 0
        while isinstance(first, (list, tuple)) and len(first):
            first, depth = first[0], depth + 1
            if depth > MAX_NESTING:
                raise ValueError(f"input {self.name!r} is not a regular array: it is nested too deeply")
        if isinstance(first, ndarray):  # a list of rows, which do have a dtype
            return self.convert(to_array(value, f"input {self.name!r}"))
        array = convert_numbers(value, self.dtype, f"input {self.name!r}")
        return array.reshape(self.shape_of(0)) if array.shape == (0,) else array

    cdef int refuse_shape(self, object array, bint single) except -1:
        wanted = str(self.shape) if single else str(("rows", *self.shape)).replace("'", "")
        advice = ""
        if single and array.ndim and array.shape[1:] == self.shape:
            advice = ". infer takes one row; run and run_async take a batch"
        elif not single and array.shape == self.shape:
            advice = ". Add a first axis to one row, or pass it to infer"
        raise ValueError(f"input {self.name!r} must have the shape {wanted}, not {array.shape}{advice}")

    cdef tuple shape_of(self, Py_ssize_t rows):
        cdef tuple shape = self.batch_shape
        if rows != self.batch_rows:
            shape = (rows, *self.shape)
            self.batch_shape, self.batch_rows = shape, rows
        return shape


cdef int refuse_names(tuple inputs, dict given) except -1:
    names = [(<Field>field).name for field in inputs]
    unknown = [name for name in given if name not in names]
    missing = [name for name in names if name not in given]
    flaw = f"there is no input {unknown[0]!r}" if unknown else f"the input {missing[0]!r} is missing"
    raise TypeError(f"{flaw}; this pipeline takes {', '.join(map(repr, names))}")


cdef Request make_request(tuple inputs, tuple outputs, dict given, bint single):
    """Checks the arrays and makes room for the results. It takes `given` for its own."""
    cdef Request request = Request.__new__(Request)
    cdef Field field
    cdef Py_ssize_t rows = 0
    cdef char* data = NULL
    request.arrived, request.single, request.inputs, request.results = now_ns(), single, given, {}
    request.data.reserve(len(inputs) + len(outputs))
    if len(given) != len(inputs):
        refuse_names(inputs, given)
    for field in inputs:
        value = given.get(field.name)
        if value is None and field.name not in given:
            refuse_names(inputs, given)
        array = field.accept(value, single, &rows, &data)
        if array is not value:
            given[field.name] = array
        if request.data.size() and rows != request.rows:
            raise ValueError(
                f"input {field.name!r} has {rows} rows and {(<Field>inputs[0]).name!r} has {request.rows}: "
                "all inputs must have the same number"
            )
        request.rows = rows
        request.data.push_back(data)
    for field in outputs:
        array = empty(field.shape if single else field.shape_of(rows), field.dtype)
        request.results[field.name] = array
        request.data.push_back(start_of(array))
    return request


@cython.final
@cython.no_gc
cdef class Request:
    """It keeps its arrays for as long as it lives, since a slot may still copy them after it has failed."""

    def __dealloc__(self):
        if self.bell != NULL:
            PyThread_free_lock(self.bell)

    cdef int copy_inputs(self, tuple fields) except -1:
        """For a caller that goes on running, and may change its arrays, before they are staged."""
        cdef Py_ssize_t index
        for index in range(len(fields)):
            name = (<Field>fields[index]).name
            self.inputs[name] = array = self.inputs[name].copy()
            self.data[index] = start_of(array)
        return 0

    cdef void finish(self, object error) noexcept:
        """Wakes the caller. It runs no Python code."""
        self.done, self.error = True, error
        if self.ticket != NULL:
            fire(self.ticket, 0)
            self.ticket = NULL
        if self.bell != NULL:
            PyThread_release_lock(self.bell)

    cdef bint wait(self, Patience* patience) except -1:
        """Blocks until it is done. False if time ran out first."""
        cdef uint64_t now, end
        self.bell = PyThread_allocate_lock()
        if self.bell == NULL:
            raise MemoryError()
        PyThread_acquire_lock(self.bell, NOWAIT_LOCK)
        while not self.done:
            PyErr_CheckSignals()
            if self.done:
                break
            if expired(patience):
                return False
            if process.exiting:
                raise ClosedError("The interpreter is exiting, and no longer runs a pipeline's requests.")
            now = now_ns()
            end = min(now + SLICE_NS, patience.deadline) if patience.deadline else now + SLICE_NS
            with nogil:
                PyThread_acquire_lock_timed(self.bell, (max(end, now) - now) // 1000 + 1, True)
        return True

    cdef dict outcome(self):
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
cdef class Line:
    """Requests in order of arrival. Any can leave at once, and no step runs Python code."""

    cdef void append(self, Request request) noexcept:
        request.previous, request.queued = self.last, True
        if self.last is None:
            self.first = request
        else:
            self.last.next = request
        self.last = request
        self.length += 1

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
