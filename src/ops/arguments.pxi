"""Checks kernel arguments against their C++ types, and packs them."""

cimport cython
from cpython.float cimport PyFloat_AS_DOUBLE
from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.number cimport PyIndex_Check, PyNumber_Index
from libc.math cimport fabs, isfinite, isinf, isnan
from libc.stdint cimport uint16_t
from libc.string cimport memcpy, memset

from rtcore._native._base cimport DeviceCore
from rtcore._native._memory cimport BYTE, Buffer, ElementType, to_element

import numbers
import sys

import numpy as np

from rtcore._errors import ClosedError, UnsupportedError
from rtcore._native._base import reraise_interrupt

cdef extern from "Python.h":
    int PyFloat_Pack2(double value, char* into, int little_endian) except -1

cdef enum:
    MAX_PARAMETERS = 4096
    MAX_PARAMETER_BYTES = 32764

cdef dict REAL_FORMS = {"float32": FLOAT32, "float64": FLOAT64, "float16": FLOAT16, "bfloat16": BFLOAT16}
# NumPy has no dtype for these, so signatures call them structs.
cdef dict WIDE_INTEGERS = {"__int128": "int128", "unsigned __int128": "uint128"}


cdef str describe(object value):
    if isinstance(value, Buffer):
        return "a table of pointers" if is_table(<Buffer>value) else f"a {value.dtype} buffer"
    if isinstance(value, np.ndarray):
        return f"a NumPy array of {value.dtype}"
    if isinstance(value, np.generic):
        return f"numpy.{type(value).__name__}"
    return "None" if value is None else type(value).__name__


cdef bint is_real(object value) except -1:
    if isinstance(value, np.generic):
        # ml_dtypes' scalars have kind "V" without being np.void.
        return value.dtype.kind in "biuf" or (value.dtype.kind == "V" and not isinstance(value, np.void))
    return isinstance(value, numbers.Real)


cdef bint is_record(object value) except -1:
    return isinstance(value, (np.void, np.ndarray)) and value.shape == () and value.dtype.names is not None


cdef bint holds_only(object dtype, str lane) except -1:
    """Whether every field of a structured dtype is of a vector's lane type."""
    dtype = dtype.base
    if dtype.names is None:
        return dtype.name == lane
    for name in dtype.names:
        if not holds_only(dtype[name], lane):
            return False
    return True


cdef uint16_t to_bfloat16(double value) noexcept:
    cdef float narrow = <float>value
    cdef uint32_t bits
    if isnan(value):
        return 0x7FC0
    memcpy(&bits, &narrow, 4)
    # Rounding to odd on the way makes the second rounding give the result of a single one.
    if narrow != value:
        bits = (bits - (fabs(narrow) > fabs(value))) | 1
    return (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16


@cython.final
@cython.no_gc
cdef class Parameter:

    cdef bint takes_arrays(self) noexcept:
        return self.form == POINTER or self.form == UNTYPED

    cdef int pack(self, object value, char* into, DeviceCore device) except -1:
        """Returns 1 for a buffer, whose address the launch fills in once it has the stream's lock."""
        cdef int overflow
        cdef int64_t integer
        cdef double wide
        cdef float narrow
        if self.form == POINTER:
            if isinstance(value, Buffer):
                if not (
                    (<Buffer>value).element is self.pointee and (<Buffer>value).device is device
                    and not (<Buffer>value).read_only
                ):
                    self.check_buffer(<Buffer>value, device)
                return 1
        elif self.form == INTEGER:
            if type(value) is int:
                integer = PyLong_AsLongLongAndOverflow(value, &overflow)
                if not overflow and self.lowest <= integer and (
                    integer < 0 or <uint64_t>integer <= self.highest
                ) and not integer & self.misalignment_mask:
                    memcpy(into, &integer, self.size)
                    return 0
        elif type(value) is float:
            wide = PyFloat_AS_DOUBLE(value)
            narrow = <float>wide
            if self.form == FLOAT32 and not isinf(narrow):
                memcpy(into, &narrow, 4)
                return 0
            if self.form == FLOAT64:
                memcpy(into, &wide, 8)
                return 0
        return self.pack_other(value, into, device)

    cdef int pack_other(self, object value, char* into, DeviceCore device) except -1:
        if self.form == POINTER or (self.form == UNTYPED and self.size == 8):
            if value is None:
                memset(into, 0, 8)
                return 0
            if isinstance(value, Buffer):
                self.check_buffer(<Buffer>value, device)
                return 1
        if self.form == POINTER:
            if isinstance(value, np.ndarray):
                raise self.mismatch(value, "Kernels cannot read it: use dev.upload() or dev.pinned().")
            raise self.mismatch(value, "A pointer takes a buffer, a tensor or None.")
        if self.form == INTEGER:
            return self.pack_integer(value, into)
        if self.form == COMPLEX:
            if not (isinstance(value, numbers.Complex) or is_real(value)):
                raise self.mismatch(value, "")
            return self.pack_vector(value if isinstance(value, numbers.Complex) else float(value), into)
        if self.form == VECTOR:
            return self.pack_vector(value, into)
        if self.form == STRUCT or self.form == UNTYPED:
            return self.pack_bytes(value, into)
        return self.pack_real(value, into)

    cdef int pack_integer(self, object value, char* into) except -1:
        if isinstance(value, np.bool_):
            value = bool(value)
        if not PyIndex_Check(value) or isinstance(value, (np.ndarray, np.timedelta64)):
            raise self.mismatch(value, "Convert it with int() if that is meant." if is_real(value) else "")
        try:
            integer = PyNumber_Index(value)
        except TypeError as error:  # every tensor has __index__, which works only for one integer
            reraise_interrupt(error)
            raise self.mismatch(value, "") from error
        if not self.bounds[0] <= integer <= self.bounds[1]:
            raise self.out_of_range(value)
        if integer % self.ctype.multiple_of:
            raise ValueError(
                f"{self.place}: the kernel was compiled for a multiple of {self.ctype.multiple_of}, and "
                f"{integer} is not one."
            )
        cdef bytes packed = integer.to_bytes(self.size, "little", signed=integer < 0)
        memcpy(into, <const char*>packed, self.size)
        return 0

    cdef int pack_real(self, object value, char* into) except -1:
        cdef double wide
        cdef float narrow
        cdef uint16_t bits
        cdef bint infinite = False
        cdef bytes packed
        if not is_real(value):
            raise self.mismatch(value, "")
        try:
            wide = float(value)
            if self.form == FLOAT16:
                PyFloat_Pack2(wide, into, True)
        except OverflowError:
            raise self.out_of_range(value) from None
        if self.form == FLOAT64:
            memcpy(into, &wide, 8)
        elif self.form == FLOAT32:
            narrow = <float>wide
            infinite = isinf(narrow)
            memcpy(into, &narrow, 4)
        elif self.form == BFLOAT16:
            bits = to_bfloat16(wide)
            infinite = bits & 0x7FFF == 0x7F80
            memcpy(into, &bits, 2)
        elif self.form == SMALL_FLOAT:
            with np.errstate(over="ignore"):
                small = np.array(wide).astype(to_element(self.ctype.dtype).dtype)
            infinite, packed = not np.isfinite(small), small.tobytes()
            memcpy(into, <const char*>packed, self.size)
        if infinite and isfinite(wide):
            raise self.out_of_range(value)
        return 0

    cdef int pack_vector(self, object value, char* into) except -1:
        cdef Py_ssize_t index, lanes = 2 if self.form == COMPLEX else self.ctype.lanes
        cdef bint pair_of_reals = lanes == 2 and self.lane.form in (FLOAT32, FLOAT64)
        if self.form == COMPLEX or (pair_of_reals and isinstance(value, (complex, np.complexfloating))):
            values = (value.real, value.imag)
        elif isinstance(value, (tuple, list)) or (
            isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype.names is None
        ):
            values = tuple(value[:lanes + 1])
        else:
            return self.pack_bytes(value, into)
        if len(values) != lanes:
            raise self.mismatch(value, f"It takes exactly {lanes} values.")
        memset(into, 0, self.size)
        for index in range(lanes):
            self.lane.pack_other(values[index], into + index * self.lane.size, None)
        return 0

    cdef int pack_bytes(self, object value, char* into) except -1:
        cdef bytes packed
        ctypes = sys.modules.get("ctypes")
        if is_record(value) or (self.form == UNTYPED and isinstance(value, np.generic)):
            dtype = value.dtype
            if dtype.hasobject:
                raise self.mismatch(value, "It holds Python objects.")
            if self.form == VECTOR and not holds_only(dtype, self.ctype.dtype):
                raise self.mismatch(value, f"Its fields must be {self.ctype.dtype}.")
            if self.form == STRUCT:
                check_layout(self, self.ctype, dtype, value)
            # isnative overlooks the fields that are arrays.
            native = dtype.newbyteorder("=")
            packed = (value if dtype == native else np.asarray(value).astype(native)).tobytes()
        elif isinstance(value, (bytes, bytearray)):
            packed = bytes(memoryview(value))
        elif ctypes is not None and isinstance(value, (ctypes.Structure, ctypes.Union)):
            if self.form == STRUCT:
                check_layout(self, self.ctype, type(value), value)
            packed = ctypes.string_at(ctypes.addressof(value), ctypes.sizeof(value))
        elif self.form == UNTYPED:
            raise self.mismatch(
                value, "This binary has no types, so a scalar must be a NumPy scalar, such as np.int32(1).")
        elif self.form == VECTOR:
            raise self.mismatch(value, f"It takes a tuple of {self.ctype.lanes} values.")
        else:
            raise self.mismatch(value, f"It takes {ways_to_give(self.ctype)}.")
        if len(packed) != self.size:
            raise self.mismatch(value, f"It must have {self.size} bytes, not {len(packed)}.")
        memcpy(into, <const char*>packed, self.size)
        return 0

    cdef int check_buffer(self, Buffer buffer, DeviceCore device) except -1:
        if buffer.resource is None:
            raise ClosedError(f"{self.place}: the buffer is closed.")
        if buffer.device is not device:
            raise self.mismatch(
                buffer,
                f"It is memory of {buffer.device.label}, and the kernel runs on {device.label}.",
            )
        if self.form == POINTER and not self.points_to(buffer.element):
            raise self.mismatch(buffer, "Use view() if the bytes are meant as that type.")
        if self.form == POINTER and buffer.element.dtype.names is not None:
            check_layout(self, self.ctype.pointee, buffer.element.dtype, buffer)
        # A table's addresses are fixed, but `T**` is how most kernels spell one that they only read.
        if buffer.read_only and self.writes and not (self.target is not None and is_table(buffer)):
            raise self.mismatch(buffer, "It is read-only, and the pointee is not const.")
        return 0

    cdef bint points_to(self, ElementType element) except -1:
        pointee, dtype = self.ctype.pointee, element.dtype
        if pointee.kind == "void" or pointee.size == 0:
            return True
        if pointee.kind == "pointer":
            return dtype.kind in "iu" and element.size == 8
        if self.pointee is not None and self.pointee.equals(element):
            return True
        if pointee.kind == "scalar":
            # Plain char has no fixed sign, and is how C spells raw bytes.
            return pointee.name in ("char", "const char") and element.size == 1 and dtype.kind in "iuS"
        if dtype.type is np.void:
            return element.size == pointee.size and (
                pointee.kind == "struct" or dtype.names is None or holds_only(dtype, pointee.dtype))
        if pointee.kind == "vector":
            return pointee.lanes == 2 and dtype.kind == "c" and dtype.itemsize == pointee.size and (
                pointee.dtype.startswith("float"))
        return element is BYTE

    cdef object misaligned(self):
        if self.misalignment_mask < self.ctype.multiple_of:
            return ValueError(
                f"{self.place}: the kernel was compiled for an address that is a multiple of "
                f"{self.ctype.multiple_of}, and this one is not."
            )
        return ValueError(
            f"{self.place}: {self.ctype} needs {self.misalignment_mask + 1}-byte alignment, which this "
            "view lacks."
        )

    cdef object mismatch(self, object value, str hint):
        expected = f"a value of {self.size} bytes" if self.form == UNTYPED else self.ctype.name
        return TypeError(f"{self.place}: expected {expected}, got {describe(value)}. {hint}".rstrip())

    cdef object out_of_range(self, object value):
        shown = "the value" if isinstance(value, int) and value.bit_length() > 256 else repr(value)
        return OverflowError(
            f"{self.place}: {shown} ({describe(value)}) is out of range for {self.ctype.name}.")


cdef uint64_t mask_for(object multiple) except? 0:
    """The bits that a multiple lacks. For no power of two they are all set, and a slower test decides."""
    return <uint64_t>-1 if multiple & (multiple - 1) else <uint64_t>(multiple - 1)


cdef Parameter plan_scalar(str dtype, uint32_t size, object ctype, str place):
    cdef Parameter parameter = Parameter.__new__(Parameter)
    parameter.size, parameter.ctype, parameter.place = size, ctype, place
    if dtype == "bool" or dtype.startswith(("int", "uint")):
        span = 2 if dtype == "bool" else <object>1 << 8 * size
        lowest = -span // 2 if dtype.startswith("int") else 0
        parameter.form, parameter.bounds = INTEGER, (lowest, lowest + span - 1)
        parameter.lowest, parameter.highest = parameter.bounds if size <= 8 else (1, 0)
        parameter.misalignment_mask = mask_for(ctype.multiple_of)
    elif dtype.startswith("complex"):
        parameter.form, parameter.lane = COMPLEX, plan_scalar(f"float{4 * size}", size // 2, ctype, place)
    else:
        parameter.form = REAL_FORMS.get(dtype, SMALL_FLOAT)
    return parameter


cdef ElementType installed_element(object dtype):
    try:
        return None if dtype is None else to_element(dtype)
    except TypeError:
        return None  # without ml_dtypes, no buffer has that dtype


cdef Parameter plan(object ctype, str place):
    if ctype.kind == "scalar":
        return plan_scalar(ctype.dtype, ctype.size, ctype, place)
    if ctype.name in WIDE_INTEGERS and ctype.size == 16:
        return plan_scalar(WIDE_INTEGERS[ctype.name], 16, ctype, place)
    cdef Parameter parameter = Parameter.__new__(Parameter)
    parameter.size, parameter.ctype, parameter.place = ctype.size, ctype, place
    parameter.form = {"pointer": POINTER, "vector": VECTOR, "struct": STRUCT}.get(ctype.kind, UNTYPED)
    parameter.writes = ctype.written is not False
    if parameter.form == VECTOR:
        lane_size = 2 if ctype.dtype == "bfloat16" else to_element(ctype.dtype).dtype.itemsize
        parameter.lane = plan_scalar(ctype.dtype, lane_size, ctype, place)
    elif parameter.form == POINTER:
        parameter.pointee = installed_element(ctype.pointee.dtype)
        parameter.misalignment_mask = max(ctype.pointee.alignment, ctype.multiple_of & -ctype.multiple_of) - 1
        parameter.writes = not ctype.pointee.const
        if ctype.pointee.kind == "pointer":
            parameter.target = plan(ctype.pointee, f"{place}, in its table")
    return parameter


cdef tuple plan_parameters(str kernel_name, object ctypes):
    """The parameters, each at the next multiple of its alignment, and their total size."""
    cdef Parameter parameter
    end, planned = 0, []
    for position, ctype in enumerate(ctypes, 1):
        offset = -(-end // ctype.alignment) * ctype.alignment
        end = offset + ctype.size
        if position > MAX_PARAMETERS or end > MAX_PARAMETER_BYTES:
            raise UnsupportedError(
                f"Kernel {kernel_name!r} has more than {<int>MAX_PARAMETERS} parameters or "
                f"{<int>MAX_PARAMETER_BYTES} bytes of them. Pass the data in a buffer."
            )
        parameter = plan(ctype, f"kernel {kernel_name!r}, argument {position}")
        parameter.offset = offset
        planned.append(parameter)
    return tuple(planned), end
