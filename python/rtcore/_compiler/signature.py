"""What a compiler knows about the kernels and variables in a program."""

from dataclasses import dataclass
from typing import Literal

Kind = Literal["scalar", "vector", "struct", "pointer", "void", "untyped"]
GridBarrier = Literal["none", "some", "always"]  # how many paths through a kernel reach one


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
    # A struct's members, those of its bases included. None: it is checked by its size alone.
    fields: "tuple[Field, ...] | None" = None
    multiple_of: int = 1  # the kernel was compiled for an integer, or an address, that is a multiple of this
    # For "untyped" and for tensor maps: whether the kernel may write through it. None: unknown.
    written: bool | None = None

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Field:
    """A member of a struct."""

    name: str
    offset: int
    type: CType
    shape: tuple[int, ...] = ()  # array extents


@dataclass(frozen=True)
class TritonInfo:
    """What a launch of a Triton kernel adds to the user's request."""

    num_ctas: int  # blocks for each program
    # For each hidden pointer after the parameters: its bytes for each program, and their alignment.
    scratch: tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class KernelInfo:
    name: str  # as the user asks for it: "saxpy", "ns::axpy<float>"
    symbol: str  # as the binary exports it
    parameters: tuple[CType, ...] | None  # None: ask the device for their count and sizes
    aliases: tuple[str, ...] = ()  # other spellings; overloads share their bare name
    block: tuple[int, int, int] | None = None  # required
    cluster: tuple[int, int, int] | None = None  # required
    shared: int = 0  # the dynamic shared bytes that each launch needs
    cooperative: bool = False  # always launched so
    pdl: bool = False  # always launched so
    grid_barrier: GridBarrier = "none"
    triton: TritonInfo | None = None


@dataclass(frozen=True)
class VariableInfo:
    name: str
    symbol: str
    element: CType | None = None  # None: plain bytes
    shape: tuple[int, ...] = ()  # array extents
