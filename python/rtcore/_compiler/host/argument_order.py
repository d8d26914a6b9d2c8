"""Makes g++ evaluate a call's arguments from left to right, as NVIDIA's compiler and Clang do.

C++ leaves the order open, but `make_float2(random(state), random(state))` is common GPU code. Only calls
whose arguments repeat a call or an increment are changed: they are put in braces, which fix the order.
"""

import itertools

from rtcore._compiler.host.rewrite import REACH, Source, is_name

_BEFORE_CALL = (*"=+-*/%?:[({},;&|^!<)", "return", "else")
_FORWARDED = "(static_cast<decltype(rtcore_values)&&>(rtcore_values)...); }, "


def sequence(source: Source) -> None:
    braces_keep_meaning = source.find("initializer_list") is None
    for opener in source.users_tokens():
        if (
            source[opener] != "("
            or not is_name(source[opener - 1])
            or not _has_related_effects(source, opener)
        ):
            continue
        callee, closer = opener - 1, source.closer(opener)
        while source[callee - 1] == "::" and is_name(source[callee - 2]):
            callee -= 2
        before = source[callee - 1]
        statement = source.statement_before(callee)
        initialises_member = ":" in statement and "?" not in statement and source[closer + 1] in ("{", ",")
        if initialises_member or "constexpr" in statement:
            continue
        if before in _BEFORE_CALL:
            source.prepend(
                callee, "::rtcore_cpu::InOrder{[&](auto&&... rtcore_values) -> decltype(auto) { return "
            )
            source.replace(opener, _FORWARDED)
            source.replace(closer, "}()")
        elif braces_keep_meaning and (is_name(before) or before == "new") and source[closer + 1] == ";":
            # These are a constructor's arguments.
            source.replace(opener, "{")
            source.replace(closer, "}")


def _has_related_effects(source: Source, opener: int) -> bool:
    bounds, index, closer = [opener], opener + 1, source.closer(opener)
    if closer - opener > REACH:
        return False
    while index < closer:
        if source[index] == ",":
            bounds.append(index)
        index = source.skip(index)
    if len(bounds) == 1:
        return False
    seen: set[tuple[str, str]] = set()
    for before, end in itertools.pairwise([*bounds, closer]):
        effects = _effects(source, before + 1, end)
        if not seen.isdisjoint(effects):
            return True
        seen |= effects
    return False


def _effects(source: Source, start: int, end: int) -> set[tuple[str, str]]:
    """What may change state: each function with each name that it is given, and each stepped variable."""
    effects = set()
    for index in range(start, end):
        token = source[index]
        if token in "+-" and source[index + 1] == token:
            effects |= {("step", name) for name in (source[index - 1], source[index + 2]) if is_name(name)}
        elif source[index + 1] == "(" and is_name(token) and not token.startswith("__"):
            names = list(filter(is_name, source.tokens[index + 2 : source.closer(index + 1)]))
            effects |= {(token, name) for name in names or [""]}
    return effects
