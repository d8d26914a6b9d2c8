"""Element types, under the names and numbers that NumPy, MLIR, PJRT and HLO give them."""

import functools
from typing import Any, NamedTuple

import numpy as np

from rtcore._native._pjrt import Form

MAX_DIMENSIONS = 32


class Element(NamedTuple):
    numpy: str
    mlir: str
    pjrt: int
    hlo: int


ELEMENTS = (
    Element("bool", "i1", 1, 1),
    Element("int8", "i8", 2, 2),
    Element("int16", "i16", 3, 3),
    Element("int32", "i32", 4, 4),
    Element("int64", "i64", 5, 5),
    Element("uint8", "ui8", 6, 6),
    Element("uint16", "ui16", 7, 7),
    Element("uint32", "ui32", 8, 8),
    Element("uint64", "ui64", 9, 9),
    Element("float16", "f16", 10, 10),
    Element("float32", "f32", 11, 11),
    Element("float64", "f64", 12, 12),
    Element("bfloat16", "bf16", 13, 16),
    Element("complex64", "complex<f32>", 14, 15),
    Element("complex128", "complex<f64>", 15, 18),
    Element("float8_e5m2", "f8E5M2", 16, 19),
    Element("float8_e4m3fn", "f8E4M3FN", 17, 20),
    Element("float8_e4m3b11fnuz", "f8E4M3B11FNUZ", 18, 23),
    Element("float8_e5m2fnuz", "f8E5M2FNUZ", 19, 24),
    Element("float8_e4m3fnuz", "f8E4M3FNUZ", 20, 25),
    Element("float8_e4m3", "f8E4M3", 26, 28),
    Element("float8_e3m4", "f8E3M4", 27, 29),
    Element("float8_e8m0fnu", "f8E8M0FNU", 28, 33),
)
BY_NUMPY = {element.numpy: element for element in ELEMENTS}
BY_MLIR = {element.mlir: element for element in ELEMENTS}
BY_PJRT = {element.pjrt: element for element in ELEMENTS}
BY_HLO = {element.hlo: element for element in ELEMENTS}


@functools.cache
def _dtype(element: Element) -> np.dtype[Any]:
    if not element.numpy.startswith(("bfloat", "float8_")):
        return np.dtype(element.numpy)
    try:
        import ml_dtypes
    except ImportError:
        raise TypeError(f"dtype {element.numpy} needs the ml_dtypes package: pip install ml_dtypes") from None
    dtype: np.dtype[Any] = np.dtype(getattr(ml_dtypes, element.numpy))
    return dtype


@functools.lru_cache(maxsize=1024)
def form(element: Element, shape: tuple[int, ...], minor_to_major: tuple[int, ...] | None = None) -> Form:
    if len(shape) > MAX_DIMENSIONS:
        raise ValueError(f"an array can have {MAX_DIMENSIONS} dimensions, not {len(shape)}")
    return Form(element.pjrt, _dtype(element), shape, minor_to_major)


@functools.lru_cache(maxsize=1024)
def row_major_form(dtype: np.dtype[Any], shape: tuple[int, ...]) -> Form:
    """Refuses what PJRT has no type for, since the CPU plugin aborts on it."""
    if dtype.name not in BY_NUMPY:
        raise TypeError(
            f"PJRT arrays cannot have dtype {dtype}; they hold bool, 8- to 64-bit integers, "
            "float8, float16, bfloat16, float32, float64, complex64 or complex128"
        )
    return form(BY_NUMPY[dtype.name], shape)
