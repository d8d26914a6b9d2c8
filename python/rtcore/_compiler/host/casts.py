"""Makes conversions from floating point to an integer saturate, as they do on a GPU.

x86 gives INT_MIN for any value out of range, which turns a clamped index into a wild one. What is put into
the source here (see gpu_arithmetic.h) passes every other type through, so no types need be known. Tokens
that might mean something else are left alone; a conversion that is missed faults when it overflows.
"""

import re
from collections.abc import Iterable

from rtcore._compiler.host.rewrite import Source, is_name

_CONVERSION = re.compile(r"\bcvt\.rzi\.(?:\w+\.)*[su]\d+\.f")
_INTEGER_WORD = re.compile(r"unsigned|signed|char|short|int|long|u?int(?:8|16|32|64)_t|size_t|uint")
_MAKE_VECTOR = re.compile(r"make_(u?(?:char|short|int|long|longlong)[1-4])")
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
_BEFORE_EXPRESSION = ("return", "else", "case", "do")
_BEFORE_FUNCTIONAL_CAST = (*"=+-*/%?:[(,&|^!", "return")
# In a statement with one of these, what stands left of `=` has no type to ask for.
_NO_ASSIGNMENT = frozenset(["auto", "using", "template", "namespace", "operator", "concept"])


def needed(code: Iterable[str]) -> bool:
    """Whether any of this PTX converts to an integer."""
    return any(map(_CONVERSION.search, code))


def saturate(source: Source) -> None:
    aliases = _type_aliases(source)
    for index in source.users_tokens():
        token = source[index]
        if _INTEGER_WORD.fullmatch(token):
            _saturate_integer_cast(source, index)
        elif token in aliases:
            _saturate_alias_cast(source, index)
        elif token == "=":
            _saturate_assignment(source, index)
        elif token == "return":
            _saturate_result(source, index)
        elif vector := _MAKE_VECTOR.fullmatch(token):
            _saturate_lanes(source, index, vector[1])


def _saturate_integer_cast(source: Source, first: int) -> None:
    if _INTEGER_WORD.fullmatch(source[first - 1]):
        return
    end = first + 1
    while _INTEGER_WORD.fullmatch(source[end]):
        end += 1
    start = first - 2 if (source[first - 2], source[first - 1]) == ("std", "::") else first
    inner_cast = f"(::rtcore_cpu::Saturating<{source.spelling(start, end)}>)"
    if _is_c_cast(source, start, end):
        source.append(end, inner_cast)
    elif opener := _operand_of_named_cast(source, start, end):
        source.append(opener, f"{inner_cast}(")
        source.prepend(source.closer(opener), ")")


def _type_aliases(source: Source) -> set[str]:
    """Template parameters and typedefs, any of which may be an integer."""
    names = set()
    for index in source.users_tokens():
        keyword, name, after = source[index], source[index + 1], source[index + 2]
        if (keyword in ("class", "typename") and after in (",", ">", "=")) or (keyword, after) == (
            "using",
            "=",
        ):
            names.add(name)
        elif keyword == "typedef":
            while source[index + 1].isidentifier():
                index += 1
            if source[index + 1] == ";":
                names.add(source[index])
    return set(filter(is_name, names))


def _saturate_alias_cast(source: Source, name: int) -> None:
    if _is_c_cast(source, name, name + 1):
        end = _end_of_postfix_expression(source, name + 2)
        if end > name + 2 and source[end] in (";", ",", ")", "]", "}", ":", "*", "/"):
            _convert(source, source[name], name + 2, end)
    elif opener := _operand_of_named_cast(source, name, name + 1):
        end = source.closer(opener)
        if _end_of_operand(source, opener + 1) == end:
            _convert(source, source[name], opener + 1, end)


def _end_of_postfix_expression(source: Source, start: int) -> int:
    if source[start] == "(":
        end = source.closer(start) + 1
        if source[end] == "*":  # as in (T)(U)*p
            return start
    elif is_name(source[start]):
        end = start + 1
    else:
        return start
    while True:
        if source[end] in ("(", "["):
            end = source.closer(end) + 1
        elif source[end] in (".", "::"):
            end += 2
        elif (source[end], source[end + 1]) == ("-", ">"):
            end += 3
        else:
            return end


def _saturate_assignment(source: Source, equals: int) -> None:
    """An initialiser counts too: decltype can name a variable in its own."""
    start = _start_of_target(source, equals)
    if start is None or source[equals + 1] in ("=", "{", "default", "delete"):
        return
    body = source.enclosing(equals)
    if body is None or source[body] != "{" or "enum" in source.statement_before(body):
        return
    end = _end_of_operand(source, equals + 1)
    if end is not None and source[end] != "}" and _NO_ASSIGNMENT.isdisjoint(source.statement_before(equals)):
        _convert(source, f"decltype({source.spelling(start, equals)})", equals + 1, end)


def _saturate_result(source: Source, keyword: int) -> None:
    body, end = source.enclosing(keyword), _end_of_operand(source, keyword + 1)
    while body is not None and _is_inner_block(source, body):
        body = source.enclosing(body)
    if body is None or end is None or end == keyword + 1 or source[end] != ";" or source[keyword + 1] == "{":
        return
    parameters = body - 1 - (source[body - 1] == "const")
    start = name = source.opener(parameters) - 1
    while _INTEGER_WORD.fullmatch(source[start - 1]):
        start -= 1
    if source[parameters] == ")" and is_name(source[name]) and start < name and source[start - 1] != "::":
        _convert(source, source.spelling(start, name), keyword + 1, end)


def _is_inner_block(source: Source, brace: int) -> bool:
    if source[brace - 1] == ")":
        return source[source.opener(brace - 1) - 1] in ("if", "constexpr", "for", "while", "switch")
    return source[brace - 1] in ("else", "do", ";", ":", "{", "}")


def _saturate_lanes(source: Source, function: int, vector: str) -> None:
    if source[function + 1] != "(" or source[function - 1] not in (*_BEFORE_FUNCTIONAL_CAST, "{"):
        return
    start = function + 2
    while source[start] != ")" and (end := _end_of_operand(source, start)) is not None:
        _convert(source, f"decltype(::{vector}::x)", start, end)
        if source[end] != ",":
            break
        start = end + 1


def _start_of_target(source: Source, equals: int) -> int | None:
    start = equals - 1
    while True:
        if source[start] == "]":
            start = source.opener(start) - 1
            continue
        if source[start] == ")":
            start = source.opener(start)
            if is_name(source[start - 1]):
                start -= 1
            elif source[start - 1] not in (";", "{", "}"):
                return None
        elif not is_name(source[start]):
            return None
        if source[start - 1] == ".":
            start -= 2
        elif (source[start - 2], source[start - 1]) == ("-", ">"):
            start -= 3
        elif source[start - 1] == "*" and source[start - 2] in (";", "{", "}", ")", "else"):
            return start - 1
        else:
            return None if source[start - 1] in ("*", "&", "::") else start


def _end_of_operand(source: Source, start: int) -> int | None:
    """None where a comma may be one of a template's arguments."""
    end, compares = start, False
    while source[end] not in (";", ",", ")", "]", "}", ""):
        compares |= source[end] == "<"
        end = source.skip(end)
    return None if compares and source[end] == "," else end


def _convert(source: Source, target: str, start: int, end: int) -> None:
    # After a comma, 0 is no null pointer and a string no initialiser of an array.
    is_literal = source[start].endswith('"') or (end == start + 1 and not is_name(source[start]))
    if not is_literal:
        source.append(start - 1, f"(::rtcore_cpu::To<{target}>(),")
        source.prepend(end, ")")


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
