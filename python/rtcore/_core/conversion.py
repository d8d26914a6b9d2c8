"""Arrays on the host: as another dtype for `upload`, and as they are for `pin`."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from rtcore._core.buffer import Buffer, from_dlpack
from rtcore._native import _rt


def _is_number(dtype: np.dtype[Any]) -> bool:
    """ml_dtypes' types have kind "V" without being np.void."""
    return dtype.kind in "biufc" or (dtype.kind == "V" and dtype.type is not np.void)


def _exact_array(values: object) -> NDArray[Any]:
    array = _rt.as_array(values)
    # NumPy makes floats of a list whose integers have no common type, or that mixes them with floats.
    if isinstance(values, list | tuple) and array.dtype.kind == "f" and (abs(array) >= 2**53).any():
        return np.asarray(values, object)
    return array


def converted(values: object, dtype: np.dtype[Any]) -> object:
    """Each element as `fill` would convert it: nothing overflows, and no imaginary part is dropped."""
    if isinstance(values, Buffer):
        return values if values.dtype == dtype else converted(values.numpy(), dtype)
    if not _is_number(dtype):
        return np.asarray(values, dtype)
    array = _exact_array(values)
    if array.dtype == dtype:
        return array
    if array.dtype.hasobject:
        packed = b"".join(_rt.to_fill_pattern(value, dtype) for value in array.flat)
        return np.frombuffer(packed, dtype).reshape(array.shape)
    if not _is_number(array.dtype) or (array.dtype.kind == "c" and dtype.kind != "c"):
        raise TypeError(f"cannot convert {array.dtype} to {dtype}")
    if array.dtype.type.__module__ != "numpy":
        array = array.astype(np.float32)  # which holds each of ml_dtypes' values exactly
    with np.errstate(over="ignore", invalid="ignore"):
        if dtype.kind in "iu" and array.size:
            for extreme in (array.min(), array.max()):
                _rt.to_fill_pattern(extreme, dtype)
        result = array.astype(dtype)
        overflowed = np.isfinite(array) & ~np.isfinite(result)
    if overflowed.any():
        raise OverflowError(f"{array[overflowed][0].item()!r} is out of range for {dtype}")
    return result


def host_view(array: object) -> NDArray[Any]:
    """The same memory, as a NumPy array that keeps it alive and in place."""
    if isinstance(array, np.ndarray):
        return np.asarray(array).view()
    if hasattr(array, "__dlpack__"):
        buffer = array if isinstance(array, Buffer) else from_dlpack(array)
        if not buffer._on_host:
            raise TypeError(f"only host memory can be pinned, and this is memory of {buffer.device}")
        return buffer._settled_array()
    try:
        return _rt.as_array(memoryview(array))  # type: ignore[arg-type]
    except TypeError:
        raise TypeError(f"pin takes an array, a tensor or bytes, not {type(array).__name__}") from None
