"""The descriptions of a model's inputs and outputs."""

from __future__ import annotations

import math
import operator
import re
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from rtcore._native._base import reraise_interrupt
from rtcore._native._memory import as_dtype
from rtcore._native._serving import convert_numbers

if TYPE_CHECKING:
    from numpy.typing import DTypeLike, NDArray

MAX_DIMENSIONS = 31  # NumPy 1 has 32, and a batch adds one
MAX_ROW_BYTES = 1 << 40


def to_count(value: Any, what: str, low: int, high: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{what} must be an integer, not {type(value).__name__}")
    count = operator.index(value)
    if not low <= count <= high:
        raise ValueError(f"{what} must be {low} to {high}, not {count}")
    return count


def to_counts(values: Any, what: str, each: str, most: int, high: int) -> tuple[int, ...]:
    """One positive integer, or up to `most` of them."""
    counts = []
    for value in values if np.iterable(values) else (values,):
        counts.append(to_count(value, each, 1, high))
        if len(counts) > most:
            raise ValueError(f"there can be at most {most} {what}")
    return tuple(counts)


def _to_dtype(spec: DTypeLike) -> np.dtype[Any]:
    """NumPy knows the names of bfloat16 and its kin only once ml_dtypes has been imported."""
    if type(spec).__module__ == "torch":
        return as_dtype(spec)
    try:
        return np.dtype(spec)
    except TypeError as error:
        reraise_interrupt(error)
        name = re.search(r"\b(?:bfloat16|float[468]_\w+|u?int[124]|b?complex32)\b", repr(spec))
        if name is None:
            raise
    try:
        import ml_dtypes  # noqa: F401
    except ModuleNotFoundError:
        raise TypeError(f"dtype {name[0]!r} needs the ml_dtypes package: pip install ml_dtypes") from None
    return np.dtype(spec)


def _convert_pad(pad: Any, dtype: np.dtype[Any], what: str) -> NDArray[Any]:
    """A structured dtype takes a tuple with a value for each field."""
    if type(pad) is int and pad == 0:
        return np.zeros((), dtype)
    if dtype.names is None or not isinstance(pad, tuple):
        return convert_numbers(pad, dtype, what)
    if len(pad) != len(dtype.names):
        raise ValueError(f"{what} must have a value for each of {len(dtype.names)} fields, not {len(pad)}")
    record = np.zeros((), dtype)
    for name, value in zip(dtype.names, pad, strict=True):
        field, place = dtype[name], f"field {name!r} of {what}"
        if field.base.names is not None and isinstance(value, list):
            array = np.array([_convert_pad(each, field.base, place) for each in value])
        else:
            array = _convert_pad(value, field.base, place)
        if array.shape not in ((), field.shape):
            raise ValueError(f"{place} must have the shape {field.shape}, not {array.shape}")
        record[name] = array
    return record


def _to_pad(pad: object, dtype: np.dtype[Any]) -> Any:
    element = _convert_pad(pad, dtype, "pad")
    if element.shape:
        raise ValueError(f"pad must be one value, not an array of shape {element.shape}")
    return element[()]


class Description:
    """What `Row` and `Ragged` have in common."""

    __slots__ = ("_dtype", "_pad", "_shape")

    def __init__(self, shape: int | Iterable[int], dtype: DTypeLike, *, pad: Any = 0) -> None:
        self._shape = to_counts(shape, "dimensions", "a row's extent", MAX_DIMENSIONS, MAX_ROW_BYTES)
        if dtype is None:
            raise TypeError("a row needs a dtype, not None")
        given = _to_dtype(dtype)
        self._dtype = given if given.isnative else given.newbyteorder("=")
        if self._dtype.hasobject or self._dtype.subdtype or not self._dtype.itemsize:
            raise TypeError(f"a row's elements must be plain data of a fixed size, not {self._dtype}")
        if self.nbytes > MAX_ROW_BYTES:
            raise ValueError(f"a row can have at most {MAX_ROW_BYTES} bytes, not {self.nbytes}")
        self._pad = _to_pad(pad, self._dtype)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape, without the first axis."""
        return self._shape

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of the elements."""
        return self._dtype

    @property
    def pad(self) -> Any:
        """The padding value, as a NumPy scalar."""
        return self._pad

    @property
    def nbytes(self) -> int:
        """The size of one item of that shape."""
        return math.prod(self._shape) * self._dtype.itemsize

    def _pad_bytes(self) -> bytes:
        element = np.zeros((), self._dtype)  # so that the gaps between fields are equal too
        element[...] = self._pad
        return element.tobytes()

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Description) or isinstance(other, Ragged) != isinstance(self, Ragged):
            return NotImplemented
        return (self._shape, self._dtype, self._pad_bytes()) == (
            other._shape,
            other._dtype,
            other._pad_bytes(),
        )

    def __hash__(self) -> int:
        return hash((self._shape, self._dtype, self._pad_bytes()))

    def __repr__(self) -> str:
        dtype = repr(str(self._dtype)) if self._dtype.names is None else str(self._dtype)
        name = "Ragged" if isinstance(self, Ragged) else "Row"
        return f"rtcore.{name}({self._shape}, {dtype}, pad={self._pad!s})"


class Row(Description):
    """The shape and dtype of one row of an input or output of a pipeline or a graph runner.

    `pad` fills the rows of an input that a batch leaves over in its bucket. It also fills a whole output
    before `forward` runs.
    """

    __module__ = "rtcore"
    __slots__ = ()


class Ragged(Description):
    """The shape and dtype of one element of a pipeline's input or output whose requests differ in length.

    A batch's requests are packed end to end. `pad` is as for a `Row`.
    """

    __module__ = "rtcore"
    __slots__ = ()
