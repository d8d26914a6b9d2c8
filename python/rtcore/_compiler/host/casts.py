"""Makes casts from floating point to an integer saturate, as they do on a GPU.

x86 gives INT_MIN for any value out of range, which turns a clamped index into a wild one. A second cast,
to a class that passes every other type through, is put inside the user's own; that needs no parsing of
the operand. Wherever the tokens might be something other than a cast, they are left alone.
"""

import re
from collections.abc import Iterable

from rtcore._compiler.host.rewrite import Source

_CONVERSION = re.compile(r"\bcvt\.rzi\.(?:\w+\.)*[su]\d+\.f")
_INTEGER_WORD = re.compile(r"unsigned|signed|char|short|int|long|u?int(?:8|16|32|64)_t|size_t|uint")
_BEFORE_EXPRESSION = ("return", "else", "case", "do")
_AFTER_PARAMETERS = (
    "const",
    "volatile",
    "noexcept",
    "throw",
    "override",
    "final",
    "requires",
    "__attribute__",
)
_BEFORE_FUNCTIONAL_CAST = (*"=+-*/%?:[(,&|^!", "return")


def needed(code: Iterable[str]) -> bool:
    """Whether any of this PTX converts to an integer."""
    return any(map(_CONVERSION.search, code))


def saturate(source: Source) -> None:
    for first, token in enumerate(source.tokens):
        if not _INTEGER_WORD.fullmatch(token) or _INTEGER_WORD.fullmatch(source[first - 1]):
            continue
        if not source.is_users(first):
            continue
        end = first + 1
        while _INTEGER_WORD.fullmatch(source[end]):
            end += 1
        start = first - 2 if (source[first - 2], source[first - 1]) == ("std", "::") else first
        inner_cast = f"(::rtcore_cpu::Saturating<{' '.join(source.tokens[start:end])}>)"
        if _is_c_cast(source, start, end):
            source.append(end, inner_cast)
        elif opener := _operand_of_named_cast(source, start, end):
            source.append(opener, f"{inner_cast}(")
            source.prepend(source.closer(opener), ")")


def _is_c_cast(source: Source, start: int, end: int) -> bool:
    if (source[start - 1], source[end]) != ("(", ")"):
        return False
    before, after = source[start - 2], source[end + 1]
    if before == "]" or (before.isidentifier() and before not in _BEFORE_EXPRESSION):
        return False
    if after.isidentifier():
        return after not in _AFTER_PARAMETERS
    return after in ("(", "*", "+", "::") or (after == "-" and source[end + 2] != ">")


def _operand_of_named_cast(source: Source, start: int, end: int) -> int | None:
    """The opening bracket in static_cast<int>(x) or int(x)."""
    if (source[start - 2], source[start - 1], source[end], source[end + 1]) == ("static_cast", "<", ">", "("):
        return end + 1
    if source[end] != "(" or source[start - 1] not in _BEFORE_FUNCTIONAL_CAST or source[start - 3] == "using":
        return None
    is_declarator = source[end + 1] in (")", "*", "&") or source[source.closer(end) + 1] in ("(", "[", ">")
    return None if is_declarator else end
