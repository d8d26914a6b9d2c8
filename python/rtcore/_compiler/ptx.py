"""Reads the declarations of a PTX module."""

import re
from dataclasses import dataclass

from rtcore._compiler.arch import GpuArch

_COMMENT_OR_STRING = re.compile(r'//[^\n]*|/\*.*?(?:\*/|\Z)|"[^"\n]*"', re.S)
_VERSION = re.compile(r"\s*\.version\s+(\d{1,3})\.(\d{1,3})\b")
_TARGET = re.compile(r"\.target\s+(?:\w+\s*,\s*)*(?:sm|compute)_(\w+)")
_ENTRY = re.compile(r"(\.extern\s+)?\.entry\s+([\w$%]+)\s*(?:\(([^()]*)\))?")
_PARAMETER = re.compile(r"\.[a-z](8|16|32|64|128)\b[^\[]*(?:\[(\d{1,9})\])?")
_VARIABLE = re.compile(
    r"^[ \t]*(?:\.(?:visible|weak|common)\s+)?\.(?:global|const)\s+"
    r"(?:\.align\s+\d+\s+|\.attribute\([^()]*\)\s+|\.\w+\s+)+([\w$%]+)",
    re.M,
)
_PROBED_CHARACTERS = 1 << 16


@dataclass(frozen=True)
class Module:
    version: tuple[int, int]
    target: GpuArch | None
    kernels: dict[str, tuple[int, ...]]  # the size of each parameter, by symbol
    variables: tuple[str, ...]
    complete: bool  # every brace is closed, and the text does not stop inside a statement


def version(text: str) -> tuple[int, int] | None:
    """The ISA version, or None if the text is not PTX."""
    match = _VERSION.match(_COMMENT_OR_STRING.sub(" ", text[:_PROBED_CHARACTERS]))
    return (int(match[1]), int(match[2])) if match else None


def parse(text: str) -> Module:
    code = _COMMENT_OR_STRING.sub(" ", text)
    target = _TARGET.search(code)
    kernels = {
        symbol: tuple(map(_size, filter(str.strip, parameters.split(","))))
        for external, symbol, parameters in _ENTRY.findall(code)
        if not external
    }
    last_line = code.rstrip().rpartition("\n")[2].strip()
    ends_well = last_line.endswith(("}", ";")) or last_line.startswith((".file", ".address_size", ".target"))
    return Module(
        version=version(text) or (0, 0),
        target=GpuArch.parse(f"compute_{target[1]}") if target else None,
        kernels=kernels,
        variables=tuple(_VARIABLE.findall(code)),
        complete=ends_well and code.count("{") == code.count("}"),
    )


def _size(parameter: str) -> int:
    match = _PARAMETER.search(parameter)
    return int(match[1]) // 8 * int(match[2] or 1) if match else 0
