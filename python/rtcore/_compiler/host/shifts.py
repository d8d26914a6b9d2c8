"""Makes a shift by a type's width or more shift every bit out, as it does on a GPU.

A CPU uses only the low bits of the amount, so `(1u << 32) - 1` would be zero. `a >> b` becomes
`a << Right() << b`, which groups the same way without the operands being parsed (see gpu_arithmetic.h).
A shift that is missed faults when its amount is too large.
"""

import re
from collections.abc import Iterable

from rtcore._compiler.host.rewrite import Source

_VARIABLE_SHIFT = re.compile(r"\bsh[lr]\.[bsu]\d+\s[^;]*,\s*%\w+\s*;")
_DIRECTIONS = {"<": "::rtcore_cpu::Left()", ">": "::rtcore_cpu::Right()"}


def needed(code: Iterable[str]) -> bool:
    """Whether any of this PTX shifts by an amount that is not a constant."""
    return any(map(_VARIABLE_SHIFT.search, code))


def clamp(source: Source) -> None:
    pairs = [i for i in source.users_tokens() if source[i] in _DIRECTIONS and source[i + 1] == source[i]]
    if any(source[first - 1] == "operator" for first in pairs):
        return  # an overload could take the direction for its operand
    for first in pairs:
        assigns = source[first + 2] == "="
        if _is_plain_number(source, first + 2 + assigns) or "." in (source[first - 1], source[first + 2]):
            continue
        if source[first] == ">" and _may_close_templates(source, first):
            continue
        direction = _DIRECTIONS[source[first]]
        source.replace(first, f"<<= {direction}" if assigns else f"<< {direction} <<")
        source.replace(first + 1, "")


def _is_plain_number(source: Source, index: int) -> bool:
    return source[index][:1].isdigit() and source[index + 1] not in ("+", "-", "*", "/", "%")


def _may_close_templates(source: Source, first: int) -> bool:
    """That takes two open angle brackets, each after a name."""
    tokens = source.statement_before(first)
    opened = 0
    for before, token, after in zip(["", *tokens], tokens, [*tokens[1:], ""], strict=False):
        if token == "<" and before.isidentifier() and after not in ("<", "="):
            opened += 1
        elif token == ">" and before != "-":
            opened = max(opened - 1, 0)
    return opened >= 2 or source[first - 1] == ">"
