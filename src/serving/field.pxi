"""A model's inputs and outputs, and the checks of the arrays that are given for them."""

cimport cython
from cpython.object cimport PyObject
from cpython.pycapsule cimport PyCapsule_GetPointer
from libcpp.vector cimport vector

from rtcore._native._interop cimport DL_CPU, DL_CUDA_HOST, FOR_COPY, Importer, new_importer
from rtcore._native._memory cimport Buffer

import sys

import numpy as np

from rtcore._native._base import reraise_interrupt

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
    raise ImportError(f"rtcore serves models with NumPy 1 and 2, and NumPy {np.__version__} has another ABI.")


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


cdef bint is_foreign_array(object value) except -1:
    """Whether it is another library's array. NumPy's are host arrays instead."""
    if isinstance(value, (Buffer, ndarray, list, tuple, bytes)):
        return False
    return hasattr(type(value), "__dlpack__") or hasattr(value, "__cuda_array_interface__")


cdef object host_array(object value, str name):
    """A NumPy array of a pinned buffer, another library's host tensor, or whatever NumPy takes."""
    if not isinstance(value, Buffer):
        try:
            return np.asarray(memoryview(value) if isinstance(value, bytes) else value)
        except TypeError as error:  # PyTorch gives NumPy neither bfloat16 nor float8
            reraise_interrupt(error)
            if not is_foreign_array(value):
                raise
        value = new_importer(None).take(value, FOR_COPY)
        if not isinstance(value, Buffer):
            return value
        if (<Buffer>value).memory().on_host:
            return value._settled_array()
    elif (<Buffer>value).memory().pinned:
        return value._settled_array()
    raise TypeError(
        f"input {name!r} must be a host array or a pinned buffer, not device memory. Pass its .numpy(), or "
        "use an rt.GraphRunner."
    )


cdef bint is_read_in_order(object value) except -1:
    """Whether a runner's stream copies it, rather than `submit` itself."""
    if not is_foreign_array(value):
        return isinstance(value, Buffer)
    place = getattr(value, "__dlpack_device__", None)
    return place is None or place()[0] not in (DL_CPU, DL_CUDA_HOST)


def unfinished_buffers(dict inputs not None) -> list:
    """The pinned buffers among a request's inputs that queued work still uses."""
    found = []
    for value in inputs.values():
        if type(value) is ndarray:
            continue
        listed = isinstance(value, (list, tuple)) and len(value) and not isinstance(value[0], (int, float))
        for each in value if listed else (value,):
            if isinstance(each, Buffer) and (<Buffer>each).memory().pinned and not each.query():
                found.append(each)
    return found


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
    """An input or output. `pad` is the bytes of one value. A ragged field's rows here are its elements."""

    cdef str name
    cdef object dtype
    cdef tuple shape
    cdef vector[Py_ssize_t] extents
    cdef size_t row_bytes
    cdef bytes pad
    cdef bint ragged

    def __cinit__(self, str name not None, dtype, tuple shape not None, bytes pad not None, bint ragged):
        self.name, self.dtype, self.shape, self.pad, self.ragged = name, np.dtype(dtype), shape, pad, ragged
        self.extents, self.row_bytes = shape, self.dtype.itemsize
        if len(shape) >= MAX_DIMENSIONS:
            raise ValueError("a row has too many dimensions")
        for extent in shape:
            self.row_bytes *= extent

    cdef inline object accept(self, object value, bint single):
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

    cdef Buffer accept_buffer(self, object value, Importer importer):
        """A buffer or a device tensor, as a buffer of this field's rows."""
        value = importer.take(value, FOR_COPY)
        (<Buffer?>value).memory()
        if value.dtype != self.dtype:
            raise TypeError(f"input {self.name!r} must be {self.dtype}, not {value.dtype}")
        if not value.shape or value.shape[1:] != self.shape:
            self.refuse_shape(value, False)
        return value

    cdef inline object allocate(self, Py_ssize_t rows, bint single):
        cdef Py_ssize_t[MAX_DIMENSIONS] shape
        cdef size_t axis
        shape[0] = rows
        for axis in range(self.extents.size()):
            shape[1 + axis] = self.extents[axis]
        return rt_numpy_empty(numpy_api, self.dtype, 1 + self.extents.size() - single, &shape[single])

    cdef object convert(self, object value):
        if isinstance(value, (list, tuple, int, float, complex)) and not isinstance(value, np.generic):
            return self.convert_python(value)
        array = host_array(value, self.name)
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
        if isinstance(first, Buffer) or (depth == 1 and is_foreign_array(first) and np.ndim(first)):
            value = [host_array(each, self.name) for each in (value if depth == 1 else [first])]
            if depth > 1:
                raise TypeError(f"input {self.name!r} has a buffer in a nested list")
            first = value[0]
        if isinstance(first, ndarray):  # a list of rows, which do have a dtype
            return self.convert(to_array(value, f"input {self.name!r}"))
        return convert_numbers(value, self.dtype, f"input {self.name!r}")

    cdef int refuse_shape(self, object array, bint single) except -1:
        axis = "length" if self.ragged else "rows"
        wanted = str(self.shape) if single else str((axis, *self.shape)).replace("'", "")
        advice = ""
        if self.ragged:
            advice = ". infer takes one such array, and run and run_async a list of them"
        elif single and array.ndim and array.shape[1:] == self.shape:
            advice = ". infer takes one row; run and run_async take a batch"
        elif not single and array.shape == self.shape:
            advice = ". Add a first axis to one row"
        raise ValueError(f"input {self.name!r} must have the shape {wanted}, not {array.shape}{advice}")


@cython.final
cdef class Layout:
    """What a model takes and gives, and its buckets. Those count elements, which are rows unless ragged."""

    cdef str owner  # "pipeline" or "runner"
    cdef tuple inputs, outputs
    cdef vector[size_t] buckets  # ascending
    cdef size_t largest, max_rows
    cdef bint ragged

    def __cinit__(self, str owner not None, tuple inputs not None, tuple outputs not None, buckets, max_rows):
        self.owner, self.inputs, self.outputs, self.buckets = owner, inputs, outputs, buckets
        self.largest, self.ragged = buckets[-1], max_rows is not None
        self.max_rows = max_rows if self.ragged else self.largest

    cdef inline size_t choose(self, size_t elements) noexcept:
        """The index of the smallest bucket that holds them. There must be one."""
        cdef size_t choice = 0
        while self.buckets[choice] < elements:
            choice += 1
        return choice

    cdef inline bint can_hold(self, size_t rows, size_t elements) noexcept:
        return rows <= self.max_rows and elements <= self.largest

    cdef inline bint is_full(self, size_t rows, size_t elements) noexcept:
        return rows >= self.max_rows or elements >= self.largest

    cdef int refuse_names(self, dict given) except -1:
        names = [(<Field>field).name for field in self.inputs]
        unknown = [name for name in given if name not in names]
        missing = [name for name in names if name not in given]
        flaw = f"there is no input {unknown[0]!r}" if unknown else f"the input {missing[0]!r} is missing"
        raise TypeError(f"{flaw}; this {self.owner} takes {', '.join(map(repr, names))}")
