"""What a compiler knows about the kernels and variables in a program."""

from dataclasses import dataclass
from typing import Literal

Kind = Literal["scalar", "vector", "struct", "pointer", "void", "untyped"]


@dataclass(frozen=True)
class CType:
    """A C++ type, reduced to what checking and packing an argument needs.

    Enums are scalars of their underlying type. A complex number is one scalar. "untyped" is a
    parameter of a foreign binary, of which only the size is known.
    """

    name: str
    kind: Kind
    size: int  # 0 for void and incomplete types
    alignment: int
    dtype: str | None = None  # the NumPy or ml_dtypes name of a scalar, or of a vector's lanes
    lanes: int = 1
    const: bool = False
    pointee: "CType | None" = None

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class KernelInfo:
    name: str  # as the user asks for it: "saxpy", "ns::axpy<float>"
    symbol: str  # as the binary exports it
    parameters: tuple[CType, ...] | None  # None: ask the device for their count and sizes
    aliases: tuple[str, ...] = ()  # other spellings; overloads share their bare name


@dataclass(frozen=True)
class VariableInfo:
    name: str
    symbol: str
    element: CType | None = None  # None: plain bytes
    shape: tuple[int, ...] = ()  # array extents
