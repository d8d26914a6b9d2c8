"""Comparisons, and choosing between two values."""

from rtcore._compiler.host.emitter import Emitter
from rtcore._compiler.host.instructions import rounding
from rtcore._compiler.host.instructions.registry import ANY, SMALL_FLOAT, handles, required
from rtcore._compiler.host.ir import Value
from rtcore._compiler.host.linear import Linear, is_below
from rtcore._compiler.host.strides import MAX_STRIDE
from rtcore._compiler.host.syntax import WIDTHS, Instruction, PtxError, items_of

_ORDERS = ("lt", "le", "gt", "ge")
_UNSIGNED = {"eq": "eq", "ne": "ne", "lo": "ult", "ls": "ule", "hi": "ugt", "hs": "uge"}
_UNSIGNED |= {order: "u" + order for order in _ORDERS}
_SIGNED = _UNSIGNED | {order: "s" + order for order in _ORDERS}
_FLOAT = {
    "num": "ord",
    "nan": "uno",
    **{relation: "o" + relation for relation in ("eq", "ne", *_ORDERS)},
    **{relation + "u": "u" + relation for relation in ("eq", "ne", *_ORDERS)},
}
_MODIFIERS = "|".join([*_UNSIGNED, *_FLOAT, "and", "or", "xor", "ftz"])
_TYPES = f"{ANY}|{SMALL_FLOAT}"
_ONES = {"f32": 0x3F800000, "f16": 0x3C00, "bf16": 0x3F80}


def _compare(e: Emitter, instruction: Instruction) -> list[Value]:
    """One result, or two for a pair of floats."""
    type = instruction.type
    relations = _FLOAT if "f" in type else _SIGNED if type[0] == "s" else _UNSIGNED
    relation = relations[required(instruction, *relations)]
    if bound_check := _bound_check(e, instruction, relation):
        return [bound_check]
    pairs = zip(*(rounding.halves(e, operand, type) for operand in instruction.operands[1:3]), strict=True)
    return [rounding.widen(a, type).compare(relation, rounding.widen(b, type)) for a, b in pairs]


def _bound_check(e: Emitter, instruction: Instruction, relation: str) -> Value | None:
    """The result, if it compares an index with a scalar. Small kernels gain by not using vectors for that."""
    type, (index, bound) = instruction.type, instruction.operands[1:3]
    if not e.whole_warps or type not in ("s32", "u32", "s64", "u64") or relation[1:] not in ("lt", "ge"):
        return None
    if index not in e.strides.addressing:
        return None
    value, limit = e.read_integer(index, type), e.read_integer(bound, type)
    if not isinstance(value, Linear) or isinstance(limit, Linear) or limit.lanes:
        return None
    if not 0 < value.part.stride <= MAX_STRIDE:
        return None
    below = is_below(value, limit, relation[0] == "s")
    return below if relation[1:] == "lt" else ~below


def _combine(e: Emitter, instruction: Instruction, results: list[Value]) -> list[Value]:
    operation = instruction.choice("and", "or", "xor")
    if bool(operation) != (len(instruction.operands) == 4):
        raise PtxError(f"{instruction.name} has the wrong number of operands")
    if not operation:
        return results
    other = e.read(instruction.operands[3], "pred")
    return [e.builder.binary(operation, result, other) for result in results]


@handles("setp", _TYPES, _MODIFIERS, "Dsss?")
def _set_predicate(e: Emitter, instruction: Instruction) -> None:
    targets, results = items_of(instruction.operands[0]), _compare(e, instruction)
    if not 1 <= len(targets) <= 2:
        raise PtxError("setp has one or two results")
    if len(results) < len(targets):
        results.append(~results[0])
    for target, result in zip(targets, _combine(e, instruction, results), strict=False):
        e.write(target, result)


@handles("set", rf"([su](16|32)|f32|{SMALL_FLOAT})\.({_TYPES})", _MODIFIERS, "dsss?")
def _set(e: Emitter, instruction: Instruction) -> None:
    results, to = _combine(e, instruction, _compare(e, instruction)), instruction.types[0]
    if len(results) == 2 and WIDTHS[to] != 32:
        raise PtxError(f"{instruction.name} needs a result of 32 bits")
    true = e.builder.constant(f"i{WIDTHS[to] // len(results)}", _ONES.get(to.removesuffix("x2"), -1))
    e.write(instruction.operands[0], rounding.paired([result.select(true, 0) for result in results]))


@handles("selp", ANY, "", "dsss")
def _select(e: Emitter, instruction: Instruction) -> None:
    target, a, b, condition = instruction.operands
    e.write(
        target, e.read(condition, "pred").select(e.read(a, instruction.type), e.read(b, instruction.type))
    )


@handles("slct", rf"({ANY})\.[sf]32", "ftz", "dsss")
def _select_by_sign(e: Emitter, instruction: Instruction) -> None:
    (target, a, b, c), (type, tested) = instruction.operands, instruction.types
    condition = e.read(c, tested).compare("oge" if tested == "f32" else "sge", 0)
    e.write(target, condition.select(e.read(a, type), e.read(b, type)))
