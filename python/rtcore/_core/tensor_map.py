"""The rules of a tiled tensor map, as cuda.h gives them for cuTensorMapEncodeTiled.

The driver answers any broken rule with one status, so they are checked here, where each can be named.
"""

from __future__ import annotations

import operator
from collections.abc import Iterable
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple, SupportsIndex

import numpy as np

if TYPE_CHECKING:
    from rtcore._core.buffer import Buffer

_MAX_RANK, _MAX_EXTENT, _STRIDE_LIMIT, _MAX_BOX, _MAX_ELEMENT_STRIDE = 5, 2**31, 2**40, 256, 8
# The values of CUtensorMapDataType. Any other type is moved as an unsigned integer of its size.
_FLOAT_TYPES = {"float16": 6, "float32": 7, "float64": 8, "bfloat16": 9}
_SIGNED_TYPES = {"int32": 3, "int64": 5}
_UNSIGNED_TYPES = {1: 0, 2: 1, 4: 2, 8: 4}
# Each mode's size in bytes, at the position that is its value in cuda.h.
_SWIZZLES, _INTERLEAVES, _PROMOTIONS = (0, 32, 64, 128), (0, 16, 32), (0, 64, 128, 256)

Extents = SupportsIndex | Iterable[SupportsIndex]


class Description(NamedTuple):
    """The fields of rt_tensor_map, less the address. The innermost dimension comes first."""

    data_type: int
    extents: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]
    element_strides: tuple[int, ...]
    interleave: int
    swizzle: int
    l2_promotion: int
    fill: int


def describe(
    buffer: Buffer,
    box: Extents,
    *,
    swizzle: int | None = None,
    interleave: int | None = None,
    element_strides: Extents | None = None,
    l2_promotion: int | None = None,
    fill_nan: bool = False,
) -> Description:
    """Checks a request, whose axes are in the buffer's order, and puts it in the driver's terms."""
    swizzle = _mode_bytes("swizzle", swizzle, _SWIZZLES)
    interleave = _mode_bytes("interleave", interleave, _INTERLEAVES)
    l2_promotion = _mode_bytes("l2_promotion", l2_promotion, _PROMOTIONS)
    if interleave == 32 and swizzle != 32:
        raise ValueError("a tensor map with interleave=32 needs swizzle=32")
    data_type = _data_type(buffer.dtype, fill_nan)
    strides = _checked_strides(buffer, interleave)
    rank = len(buffer.shape)
    tile = _per_axis("box", box, rank, _MAX_BOX)
    steps = (1,) * rank
    if element_strides is not None:
        steps = _per_axis("element_strides", element_strides, rank, _MAX_ELEMENT_STRIDE)
    if not interleave:
        _check_row(tile[-1] * buffer.dtype.itemsize, steps[-1], swizzle)
    return Description(
        data_type,
        buffer.shape[::-1],
        strides,
        tile[::-1],
        steps[::-1],
        _INTERLEAVES.index(interleave),
        _SWIZZLES.index(swizzle),
        _PROMOTIONS.index(l2_promotion),
        int(fill_nan),
    )


def _integer(value: Any, expected: str) -> int:
    if isinstance(value, bool) or not isinstance(value, SupportsIndex):
        raise TypeError(f"{expected}, got {type(value).__name__}")
    return operator.index(value)


def _mode_bytes(name: str, value: object, sizes: tuple[int, ...]) -> int:
    expected = f"{name} must be None or a number of bytes, one of {', '.join(map(str, sizes[1:]))}"
    size = 0 if value is None else _integer(value, expected)
    if size not in sizes:
        raise ValueError(f"{expected}, got {size}")
    return size


def _per_axis(name: str, given: Extents, rank: int, most: int) -> tuple[int, ...]:
    # An endless iterator is read only far enough to refuse it.
    items = list(islice(given, _MAX_RANK + 1)) if np.iterable(given) else [given]
    if len(items) != rank:
        raise ValueError(f"{name} must have a value for each of the buffer's {rank} axes")
    values = tuple(_integer(item, f"{name} must hold ints") for item in items)
    for axis, value in enumerate(values):
        if not 1 <= value <= most:
            raise ValueError(f"{name}[{axis}] must be from 1 to {most}, got {value}")
    return values


def _data_type(dtype: np.dtype[Any], fill_nan: object) -> int:
    if not isinstance(fill_nan, bool | np.bool_):
        raise TypeError(f"fill_nan must be a bool, got {type(fill_nan).__name__}")
    if dtype.itemsize not in _UNSIGNED_TYPES:
        raise TypeError(f"a tensor map's elements have 1, 2, 4 or 8 bytes, but {dtype} has {dtype.itemsize}")
    name = dtype.name if dtype.isnative else ""
    if fill_nan and name not in _FLOAT_TYPES:
        raise ValueError(f"fill_nan needs one of {', '.join(_FLOAT_TYPES)}, but the buffer is {dtype}")
    return (_FLOAT_TYPES | _SIGNED_TYPES).get(name, _UNSIGNED_TYPES[dtype.itemsize])


def _checked_strides(buffer: Buffer, interleave: int) -> tuple[int, ...]:
    """Checks the buffer's layout, and gives the strides of all axes but the last, innermost first."""
    shape, strides, itemsize = buffer.shape, buffer.strides, buffer.dtype.itemsize
    subject = f"a tensor map with interleave={interleave}" if interleave else "a tensor map"
    fewest, alignment = 3 if interleave else 1, max(interleave, 16)
    if not fewest <= len(shape) <= _MAX_RANK:
        raise ValueError(f"{subject} needs {fewest} to {_MAX_RANK} axes, but the buffer has {len(shape)}")
    for axis, extent in enumerate(shape):
        if not 1 <= extent <= _MAX_EXTENT:
            raise ValueError(f"a tensor map's axes have 1 to 2**31 elements, but axis {axis} has {extent}")
    if offset := buffer.ptr % alignment:
        raise ValueError(
            f"{subject} needs an address that is aligned to {alignment} bytes, "
            f"but the buffer starts {offset} bytes past one"
        )
    if shape[-1] > 1 and strides[-1] != itemsize:
        raise ValueError(
            f"a tensor map's last axis must be contiguous, but its stride is {strides[-1]} bytes "
            f"for elements of {itemsize}"
        )
    result, covered = [], shape[-1] * itemsize
    for axis in reversed(range(len(shape) - 1)):
        stride = strides[axis]
        if shape[axis] == 1 and (stride % alignment or not covered <= stride < _STRIDE_LIMIT):
            stride = covered + -covered % alignment  # the stride of a single row is never used
        if stride % alignment or stride >= _STRIDE_LIMIT:
            raise ValueError(
                f"{subject} needs strides that are multiples of {alignment} bytes and below 2**40, "
                f"but that of axis {axis} is {stride}"
            )
        if stride < covered:
            raise ValueError(
                f"each stride of a tensor map must cover the axes after it, but that of axis {axis} is "
                f"{stride} bytes and they take {covered}. Transpose the buffer so that its strides fall."
            )
        result.append(stride)
        covered = stride * shape[axis]
    return tuple(result)


def _check_row(nbytes: int, step: int, swizzle: int) -> None:
    """The rules for the box's last axis, which hold unless the layout is interleaved."""
    if nbytes % 16:
        raise ValueError(f"the box's last axis must take a multiple of 16 bytes, but takes {nbytes}")
    if swizzle and nbytes > swizzle:
        raise ValueError(
            f"with swizzle={swizzle} the box's last axis may take at most {swizzle} bytes, but takes {nbytes}"
        )
    if step != 1:
        raise ValueError(
            f"without interleave the GPU ignores the last of element_strides, so it must be 1, got {step}"
        )
