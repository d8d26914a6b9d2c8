"""Signatures as JSON, for the stored format. Keys that version 1 lacks are read with `get`.

A reader raises KeyError, TypeError or ValueError for whatever no compiler would have written.
"""

import math
import re
from typing import Any, TypeVar, get_args

from rtcore._compiler.signature import CType, Field, GridBarrier, KernelInfo, Kind, TritonInfo, VariableInfo

_Value = TypeVar("_Value")

_DTYPE = re.compile(r"bool|float8_\w+|u?int(8|16|32|64)|float(16|32|64)|bfloat(16)|complex(64|128)")


def describe_kernel(kernel: KernelInfo) -> dict[str, Any]:
    parameters = None if kernel.parameters is None else list(map(_describe_type, kernel.parameters))
    return {**vars(kernel), "parameters": parameters, "triton": kernel.triton and vars(kernel.triton)}


def describe_variable(variable: VariableInfo) -> dict[str, Any]:
    return {**vars(variable), "element": _describe_type(variable.element)}


def _describe_type(ctype: CType | None) -> dict[str, Any] | None:
    if ctype is None:
        return None
    fields = ctype.fields and [{**vars(field), "type": _describe_type(field.type)} for field in ctype.fields]
    return {**vars(ctype), "pointee": _describe_type(ctype.pointee), "fields": fields}


def read_kernel(stored: dict[str, Any]) -> KernelInfo:
    parameters, triton = stored["parameters"], stored.get("triton")
    barrier = stored.get("grid_barrier", "none")
    if barrier not in get_args(GridBarrier):
        raise ValueError(barrier)
    return KernelInfo(
        name=typed(stored["name"], str),
        symbol=typed(stored["symbol"], str),
        parameters=None if parameters is None else tuple(map(_read_type, typed(parameters, list))),
        aliases=tuple(typed(alias, str) for alias in typed(stored["aliases"], list)),
        block=_read_extents(stored.get("block")),
        cluster=_read_extents(stored.get("cluster")),
        shared=_count(stored.get("shared", 0), bits=31),
        cooperative=typed(stored.get("cooperative", False), bool),
        pdl=typed(stored.get("pdl", False), bool),
        grid_barrier=barrier,
        triton=None if triton is None else _read_triton(triton),
    )


def read_variable(stored: dict[str, Any]) -> VariableInfo:
    element = stored["element"]
    return VariableInfo(
        name=typed(stored["name"], str),
        symbol=typed(stored["symbol"], str),
        element=None if element is None else _read_type(element),
        shape=tuple(map(_count, typed(stored["shape"], list))),
    )


def typed(value: object, kind: type[_Value]) -> _Value:
    if type(value) is not kind:
        raise TypeError(value)
    return value


def _count(value: object, least: int = 0, bits: int = 63) -> int:
    number = typed(value, int)
    if not least <= number < 1 << bits:
        raise ValueError(number)
    return number


def _alignment(value: object) -> int:
    number = _count(value)
    if number.bit_count() != 1:
        raise ValueError(number)
    return number


def _read_extents(stored: object) -> tuple[int, int, int] | None:
    if stored is None:
        return None
    x, y, z = (_count(extent, 1, 31) for extent in typed(stored, list))
    return x, y, z


def _read_triton(stored: dict[str, Any]) -> TritonInfo:
    scratch = tuple(
        (_count(size), _alignment(alignment)) for size, alignment in typed(stored["scratch"], list)
    )
    return TritonInfo(_count(stored["num_ctas"], 1, 31), scratch)


def _read_type(stored: dict[str, Any]) -> CType:
    kind, dtype, pointee = stored["kind"], stored["dtype"], stored["pointee"]
    fields, written = stored.get("fields"), stored.get("written")
    if kind not in get_args(Kind) or (kind == "pointer") != (pointee is not None):
        raise ValueError(kind)
    ctype = CType(
        name=typed(stored["name"], str),
        kind=kind,
        size=_count(stored["size"]),
        alignment=_alignment(stored["alignment"]),
        dtype=None if dtype is None else typed(dtype, str),
        lanes=_count(stored["lanes"]),
        const=typed(stored["const"], bool),
        pointee=None if pointee is None else _read_type(pointee),
        fields=None if fields is None else tuple(map(_read_field, typed(fields, list))),
        multiple_of=_count(stored.get("multiple_of", 1), 1),
        written=None if written is None else typed(written, bool),
    )
    # A launch writes a number of the dtype's size into room of the type's size.
    if kind in ("scalar", "vector") and ctype.size != ctype.lanes * _dtype_bytes(typed(dtype, str)):
        raise ValueError(dtype)
    if (kind == "pointer" and ctype.size != 8) or (kind == "scalar" and ctype.lanes != 1):
        raise ValueError(kind)
    for field in ctype.fields or ():
        if kind != "struct" or field.offset + field.type.size * math.prod(field.shape) > ctype.size:
            raise ValueError(field.name)
    return ctype


def _read_field(stored: dict[str, Any]) -> Field:
    shape = tuple(map(_count, typed(stored["shape"], list)))
    return Field(typed(stored["name"], str), _count(stored["offset"]), _read_type(stored["type"]), shape)


def _dtype_bytes(dtype: str) -> int:
    if not (match := _DTYPE.fullmatch(dtype)):
        raise ValueError(dtype)
    return int(match[match.lastindex]) // 8 if match.lastindex else 1
