"""The code for each PTX instruction. Importing a module of this package registers its instructions."""

from rtcore._compiler.host.instructions import (
    approximate,
    bitwise,
    control,
    conversion,
    floating,
    integer,
    matrix,
    memory,
    selection,
    warp,
)
from rtcore._compiler.host.instructions.registry import BRANCHES, emit, prepare

__all__ = [
    "BRANCHES",
    "approximate",
    "bitwise",
    "control",
    "conversion",
    "emit",
    "floating",
    "integer",
    "matrix",
    "memory",
    "prepare",
    "selection",
    "warp",
]
