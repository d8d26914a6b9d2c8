"""A pipeline's requests: the checks of their arrays, the queue they wait in, and waking their callers."""

cimport cython
from cpython.exc cimport PyErr_CheckSignals
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from cpython.object cimport PyObject
from cpython.pycapsule cimport PyCapsule_GetPointer
from cpython.pythread cimport (
    NOWAIT_LOCK, PyThread_acquire_lock, PyThread_allocate_lock, PyThread_free_lock, PyThread_release_lock,
)
from cpython.ref cimport Py_DECREF, Py_INCREF, Py_XDECREF

from rtcore._native._base cimport SLICE_NS, Deadline, expired, now_ns, process, wake_up
from rtcore._native._memory cimport Buffer
from rtcore._native._rt cimport Stream

import copy
import sys

import numpy as np

from rtcore._errors import ClosedError, Error

cdef extern from "pythread.h" nogil:
    int PyThread_acquire_lock_timed(PyThread_type_lock lock, long long microseconds, int interruptible)

cdef extern from "numpy_abi.h":
    struct rt_ndarray:
        char* data
        int ndim
        Py_ssize_t* shape
        PyObject* dtype
        int flags
    enum:
        RT_NDARRAY_C_CONTIGUOUS, RT_NUMPY_NEWEST_ABI
    unsigned rt_numpy_abi(void** api)
    object rt_numpy_empty(void** api, object dtype, int ndim, const Py_ssize_t* shape)

cdef enum:
    MAX_DIMENSIONS = 32

cdef object ndarray = np.ndarray
multiarray = sys.modules.get("numpy._core._multiarray_umath") or sys.modules["numpy.core._multiarray_umath"]
cdef void** numpy_api = <void**>PyCapsule_GetPointer(multiarray._ARRAY_API, NULL)
if rt_numpy_abi(numpy_api) > <unsigned>RT_NUMPY_NEWEST_ABI:
    raise ImportError(f"rt.Pipeline works with NumPy 1 and 2, and NumPy {np.__version__} has another ABI.")


cdef inline rt_ndarray* fields_of(object array) noexcept:
    """Its data stays where it is while we refer to it, since NumPy then refuses to resize it."""
    return <rt_ndarray*><PyObject*>array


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


def uses_elsewhere(Buffer buffer not None, Stream stream not None) -> set:
    """Marks of other streams' work on the buffer. Work that a capture records leaves none."""
    return {use for use in buffer.memory().uses() if use[0] is not stream.timeline()}


cdef object widest_array(object value, object dtype, str what):
    """For integers past int64, which NumPy by itself turns into floats or objects."""
    items, real = np.array(value, object), kind_of(dtype) in "fc"
    for item in items.flat:
        if not (isinstance(item, (int, np.integer)) or (real and isinstance(item, (float, np.floating)))):
            raise TypeError(f"{what} must be {dtype}, not {type(item).__name__}")
    if real or items.min() >= 0:
        try:
            return items.astype("float64" if real else "uint64")
        except OverflowError:
            pass
    raise OverflowError(f"{what} has an integer that is out of range for {dtype}")


def convert_numbers(value, dtype, str what):
    """Python's numbers have no dtype, so they take any that can hold them."""
    given, kind = to_array(value, what), kind_of(dtype)
    shorter_text = given.dtype.kind == kind and kind in "SU" and given.itemsize < dtype.itemsize
    if given.dtype == dtype or not given.size or shorter_text:
        return given.astype(dtype)
    if given.dtype.kind == "O" or (given.dtype.kind == "f" and kind in "iu"):
        given = widest_array(value, dtype, what)
    if given.dtype.kind not in {"b": "iu", "i": "biu", "u": "biu", "f": "biuf", "c": "biufc"}.get(kind, ""):
        raise TypeError(f"{what} must be {dtype}, not {given.dtype}")
    with np.errstate(all="ignore"):
        array = given.astype(dtype)
        lost = array != given if kind in "biu" else np.isfinite(given) & ~np.isfinite(array)
    if lost.any():
        raise OverflowError(f"{what} has the value {given[lost].flat[0]}, which is out of range for {dtype}")
    return array


@cython.final
cdef class Field:
    """An input or output of a pipeline. `pad` is the bytes of one element."""

    def __cinit__(self, str name not None, dtype, tuple shape not None, bytes pad not None):
        self.name, self.dtype, self.shape, self.pad = name, np.dtype(dtype), shape, pad
        self.extents, self.row_bytes = shape, self.dtype.itemsize
        if len(shape) >= MAX_DIMENSIONS:
            raise ValueError("a row has too many dimensions")
        for extent in shape:
            self.row_bytes *= extent

    cdef object accept(self, object value, bint single):
        """The value as a packed array of this field's rows."""
        cdef size_t axis, leading = not single
        if type(value) is not ndarray or fields_of(value).dtype != <PyObject*>self.dtype:
            if not single and isinstance(value, (list, tuple)) and not value:
                return self.allocate(0, False)
            value = self.convert(value)
        cdef rt_ndarray* array = fields_of(value)
        if <size_t>array.ndim != leading + self.extents.size():
            self.refuse_shape(value, single)
        for axis in range(self.extents.size()):
            if array.shape[leading + axis] != self.extents[axis]:
                self.refuse_shape(value, single)
        return value if array.flags & RT_NDARRAY_C_CONTIGUOUS else value.copy()

    cdef object allocate(self, Py_ssize_t rows, bint single):
        cdef Py_ssize_t[MAX_DIMENSIONS] shape
        cdef size_t axis
        shape[0] = rows
        for axis in range(self.extents.size()):
            shape[1 + axis] = self.extents[axis]
        return rt_numpy_empty(numpy_api, self.dtype, 1 + self.extents.size() - single, &shape[single])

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
            if depth > MAX_DIMENSIONS:
                raise ValueError(f"input {self.name!r} is not a regular array: it is nested too deeply")
        if isinstance(first, Buffer):
            return self.convert(first)
        if isinstance(first, ndarray):  # a list of rows, which do have a dtype
            return self.convert(to_array(value, f"input {self.name!r}"))
        return convert_numbers(value, self.dtype, f"input {self.name!r}")

    cdef int refuse_shape(self, object array, bint single) except -1:
        wanted = str(self.shape) if single else str(("rows", *self.shape)).replace("'", "")
        advice = ""
        if single and array.ndim and array.shape[1:] == self.shape:
            advice = ". infer takes one row; run and run_async take a batch"
        elif not single and array.shape == self.shape:
            advice = ". Add a first axis to one row, or pass it to infer"
        raise ValueError(f"input {self.name!r} must have the shape {wanted}, not {array.shape}{advice}")


cdef int refuse_names(tuple inputs, dict given) except -1:
    names = [(<Field>field).name for field in inputs]
    unknown = [name for name in given if name not in names]
    missing = [name for name in names if name not in given]
    flaw = f"there is no input {unknown[0]!r}" if unknown else f"the input {missing[0]!r} is missing"
    raise TypeError(f"{flaw}; this pipeline takes {', '.join(map(repr, names))}")


cdef Request make_request(tuple inputs, tuple outputs, dict given, bint single):
    """Checks the arrays and makes room for the results. `given` becomes their dict, to save making one."""
    cdef Request request = Request.__new__(Request)
    cdef Field field
    cdef Py_ssize_t rows
    request.arrived, request.single, request.results = now_ns(), single, given
    request.reserve(len(inputs) + len(outputs))
    if len(given) != len(inputs):
        refuse_names(inputs, given)
    for field in inputs:
        value = given.get(field.name)
        if value is None and field.name not in given:
            refuse_names(inputs, given)
        array = field.accept(value, single)
        rows = 1 if single else fields_of(array).shape[0]
        if request.array_count and rows != request.rows:
            raise ValueError(
                f"input {field.name!r} has {rows} rows and {(<Field>inputs[0]).name!r} has {request.rows}: "
                "all inputs must have the same number"
            )
        request.rows = rows
        request.add(array)
    for field in inputs:
        del given[field.name]
    for field in outputs:
        given[field.name] = array = field.allocate(request.rows, single)
        request.add(array)
    return request


@cython.final
@cython.no_gc
@cython.freelist(8)
cdef class Request:
    """It keeps its arrays for as long as it lives, since a slot may still copy them after it has failed."""

    def __dealloc__(self):
        cdef size_t index
        if self.waiter_lock != NULL:
            PyThread_free_lock(self.waiter_lock)
        for index in range(self.array_count):
            Py_XDECREF(self.arrays[index].owner)
        if self.arrays != self.inline_arrays:
            PyMem_Free(self.arrays)

    cdef int reserve(self, size_t count) except -1:
        if count <= INLINE_ARRAYS:
            self.arrays = self.inline_arrays
        else:
            self.arrays = <Array*>PyMem_Malloc(count * sizeof(Array))
        if self.arrays == NULL:
            raise MemoryError()
        return 0

    cdef void add(self, object array) noexcept:
        Py_INCREF(array)
        self.arrays[self.array_count] = Array(<PyObject*>array, fields_of(array).data)
        self.array_count += 1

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

    cdef void finish(self, object error) noexcept:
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

    def result(self) -> dict:
        """The arrays of a request that is done, or its error."""
        return self.outcome()


@cython.final
@cython.no_gc
cdef class RequestQueue:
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
