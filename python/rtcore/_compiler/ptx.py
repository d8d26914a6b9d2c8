"""Reads the declarations of a PTX module."""

import re
from collections.abc import Iterator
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
_FUNCTION = re.compile(
    r"(?:\.(?:visible|weak|extern)\s+)?\.(entry|func)\s*(?:\.attribute\s*\((?:[^()]|\([^()]*\))*+\)\s*)?"
    r"(?:\([^()]*+\)\s*)?([\w$%]+)\s*(?:\(([^()]*+)\))?((?:\.pragma[^;]*+;|[^{;])*+)([{;]?)"
)
_BRACE = re.compile(r"[{}]")
_PROBED_CHARACTERS = 1 << 16


@dataclass(frozen=True)
class Module:
    version: tuple[int, int]
    target: GpuArch | None
    kernels: dict[str, tuple[int, ...]]  # the size of each parameter, by symbol
    variables: tuple[str, ...]
    complete: bool  # every brace is closed, and the text does not stop inside a statement


@dataclass(frozen=True)
class Function:
    """A definition or a declaration, without its comments."""

    symbol: str
    is_kernel: bool
    parameters: tuple[tuple[str, int], ...]  # names and sizes
    directives: str  # those between the parameters and the body
    body: str | None
    span: tuple[int, int]  # where it lies in the text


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


def file_name(name: str) -> str:
    """A name for a source that its line information can hold. The compilers do not escape these."""
    return name.replace('"', "'").replace("\n", " ").replace("\r", " ")


def functions(text: str) -> Iterator[Function]:
    code = _COMMENT_OR_STRING.sub(lambda match: " " * len(match[0]), text)
    end = 0
    while match := _FUNCTION.search(code, end):
        end, body = match.end(), None
        if match[5] == "{":
            end = _after_block(code, end)
            body = code[match.end() : end - 1]
        declared = filter(None, map(str.strip, (match[3] or "").split(",")))
        parameters = tuple((_name(parameter), _size(parameter)) for parameter in declared)
        yield Function(match[2], match[1] == "entry", parameters, match[4], body, (match.start(), end))


def _after_block(code: str, inside: int) -> int:
    depth = 1
    for brace in _BRACE.finditer(code, inside):
        depth += 1 if brace[0] == "{" else -1
        if not depth:
            return brace.end()
    return len(code)


def _name(parameter: str) -> str:
    return parameter.partition("[")[0].rsplit(maxsplit=1)[-1] if parameter[0] != "[" else ""


def _size(parameter: str) -> int:
    match = _PARAMETER.search(parameter)
    return int(match[1]) // 8 * int(match[2] or 1) if match else 0
