"""The dtypes that buffers can have."""

cimport cython

import sys

import numpy as np

cdef enum:
    MAX_CACHED_ELEMENTS = 1024

cdef dict elements = {}


@cython.final
@cython.no_gc
cdef class ElementType:
    """A dtype that a buffer can have. Equal ones are nearly always one object."""

    cdef bint equals(self, ElementType other) except -1:
        return self is other or self.dtype == other.dtype


cdef tuple ML_DTYPES = (
    "bfloat", "float4_", "float6_", "float8_", "int1", "int2", "int4", "uint1", "uint2", "uint4", "complex32",
    "bcomplex32",
)


cdef bint is_torch_dtype(object spec) except -1:
    return type(spec) is getattr(sys.modules.get("torch"), "dtype", None)


cdef object to_dtype(object spec):
    if is_torch_dtype(spec):
        name = str(spec).removeprefix("torch.")
        if name.startswith(("q", "bits")) or name.endswith("_x2"):
            raise TypeError(f"{spec} is quantized or packed, and has no NumPy dtype. Use one for its bytes.")
        spec = name
    if spec is None:
        raise TypeError("dtype must name a type, not None")
    if isinstance(spec, str) and spec.startswith(ML_DTYPES) and spec not in np.sctypeDict:
        try:
            __import__("ml_dtypes")
        except ImportError:
            raise TypeError(f"dtype {spec!r} needs the ml_dtypes package: pip install ml_dtypes") from None
    dtype = np.dtype(spec)
    if dtype.hasobject:
        raise TypeError(f"dtype {dtype} holds Python objects, which a device cannot")
    if not dtype.isnative:
        raise TypeError(f"dtype {dtype} is byte-swapped; buffers hold values in native byte order")
    if dtype.itemsize == 0 or dtype.subdtype is not None:
        raise TypeError(f"dtype {dtype} is not one element of a fixed size; put extents in the shape")
    return dtype


cdef ElementType to_element(object spec):
    cdef ElementType element
    cdef bint hashable = True
    try:
        found = elements.get(spec)
        if found is not None:
            return <ElementType>found
    except TypeError:
        hashable = False
    dtype = to_dtype(spec)
    element = elements.get(dtype)
    if element is None:
        element = ElementType.__new__(ElementType)
        element.dtype, element.size, element.alignment = dtype, dtype.itemsize, dtype.alignment
    if len(elements) < MAX_CACHED_ELEMENTS:
        elements[dtype] = element
        if hashable and (isinstance(spec, (str, type)) or is_torch_dtype(spec)):
            elements[spec] = element
    return element


cdef object DEFAULT_DTYPE = "uint8"
cdef ElementType BYTE = to_element(DEFAULT_DTYPE)


def as_dtype(spec):
    """The NumPy dtype for any `dtype` argument."""
    return to_element(spec).dtype
