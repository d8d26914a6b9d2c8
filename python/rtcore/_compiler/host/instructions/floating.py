"""Floating-point arithmetic. Subnormal numbers are kept even where an instruction allows flushing them."""

import struct

from rtcore._compiler.host.emitter import Emitter
from rtcore._compiler.host.instructions import rounding
from rtcore._compiler.host.instructions.registry import SMALL_FLOAT, handles, required
from rtcore._compiler.host.ir import Value
from rtcore._compiler.host.syntax import WIDTHS, Immediate, Instruction, Operand, Register

_FLOAT = "f32|f64"
_ROUNDING = "r[nzmp]|ftz"


def _finish(e: Emitter, instruction: Instruction, result: Value) -> None:
    e.write(instruction.operands[0], rounding.clamp_to_unit(result) if instruction.has("sat") else result)


@handles("add sub mul", _FLOAT, _ROUNDING + "|sat", "dss")
@handles("div", _FLOAT, _ROUNDING + "|approx|full", "dss")
@handles("fma mad", _FLOAT, _ROUNDING + "|sat", "dsss")
@handles("rcp sqrt", _FLOAT, _ROUNDING + "|approx", "ds")
def _arithmetic(e: Emitter, instruction: Instruction) -> None:
    operation, mode = instruction.opcode.replace("mad", "fma"), instruction.choice(*rounding.MODES[1:])
    a, *rest = (e.read(operand, instruction.type) for operand in instruction.operands[1:])
    if operation == "rcp":
        operation, a, rest = "div", e.builder.constant(a.type, 1), [a]
    if not mode:
        exact = operation in ("fma", "sqrt")
        result = a.apply(operation, *rest) if exact else e.builder.binary("f" + operation, a, rest[0])
    elif (operation, mode, instruction.type) == ("fma", "rm", "f32") and _stays_near_addend(e, instruction):
        nearest = a.apply("fma", *rest)
        error = a.apply("fma", rest[0], rest[1] - nearest)
        result = (nearest.bits - error.compare("olt", 0).resize(32)).view("float")
    elif operation == "sub":
        result = rounding.rounded(e, "add", mode, a.type, a, -rest[0])
    else:
        result = rounding.rounded(e, operation, mode, a.type, a, *rest)
    _finish(e, instruction, result)


def _stays_near_addend(e: Emitter, instruction: Instruction) -> bool:
    """Whether an fma's result is positive and differs from the addend by an exact number, as in expf."""

    def writer(operand: Operand) -> Instruction | None:
        writers = e.divergence.writers[operand] if isinstance(operand, Register) else []
        return writers[0] if len(writers) == 1 else None

    def constant(operand: Operand) -> float:
        if (move := writer(operand)) and move.opcode == "mov":
            operand = move.operands[1]
        if not isinstance(operand, Immediate) or operand.type != "f32":
            return float("nan")
        return float(struct.unpack("<f", operand.value.to_bytes(4, "little"))[0])

    _, a, b, c = instruction.operands
    clamped = writer(a)
    if clamped is None or not clamped.has("sat") or clamped.types[0] != "f32":
        return False
    return 1 <= constant(b) <= constant(c) / 2 and constant(c) < 1 << 24 and constant(b).is_integer()


@handles("add sub mul", SMALL_FLOAT, "rn|ftz|sat", "dss")
@handles("fma", SMALL_FLOAT, "rn|ftz|sat|relu", "dsss")
def _small_arithmetic(e: Emitter, instruction: Instruction) -> None:
    type, results = instruction.type, []
    for parts in zip(*(rounding.halves(e, each, type) for each in instruction.operands[1:]), strict=True):
        a, b, *addend = (rounding.widen(part, type) for part in parts)
        # A float has so many more bits that rounding a sum or a product twice does no harm.
        result = _fma_to_odd(a, b, addend[0]) if addend else e.builder.binary("f" + instruction.opcode, a, b)
        if instruction.has("sat", "relu"):
            result = rounding.clamp_to_unit(result) if instruction.has("sat") else rounding.rectify(result)
        results.append(rounding.narrow(result, type))
    e.write(instruction.operands[0], rounding.paired(results))


def _fma_to_odd(a: Value, b: Value, c: Value) -> Value:
    """For factors whose product is exact. The error of the sum comes from Knuth's two-sum."""
    product, total = a * b, a.apply("fma", b, c)
    share = total - product
    error = (product - (total - share)) + (c - share)
    inexact = error.compare("one", 0)
    too_far = inexact & (error.bits ^ total.bits).compare("slt", 0)
    return rounding.to_odd((total.bits - too_far.resize(32)).view("float"), inexact)


@handles("abs neg", f"{_FLOAT}|{SMALL_FLOAT}", "ftz", "ds")
def _sign(e: Emitter, instruction: Instruction) -> None:
    value, absolute = e.read(instruction.operands[1], instruction.type), instruction.opcode == "abs"
    if rounding.is_small(instruction.type):
        signs = 0x80008000 & ((1 << WIDTHS[instruction.type]) - 1)
        return e.write(instruction.operands[0], value & ~signs if absolute else value ^ signs)
    e.write(instruction.operands[0], value.apply("fabs") if absolute else -value)


@handles("copysign", _FLOAT, "", "dss")
def _copy_sign(e: Emitter, instruction: Instruction) -> None:
    sign, size = (e.read(operand, instruction.type) for operand in instruction.operands[1:])
    e.write(instruction.operands[0], size.apply("copysign", sign))


@handles("min max", f"{_FLOAT}|{SMALL_FLOAT}", "ftz|NaN", "dsss?")
def _extreme(e: Emitter, instruction: Instruction) -> None:
    type, least, results = instruction.type, instruction.opcode == "min", []
    for parts in zip(*(rounding.halves(e, each, type) for each in instruction.operands[1:]), strict=True):
        result, *others = (rounding.widen(part, type) for part in parts)
        for other in others:
            ordered = result.compare("olt" if least else "ogt", other).select(result, other)
            # Of two zeros, the negative one is the smaller.
            tie = (result.bits | other.bits if least else result.bits & other.bits).view(other.type)
            ordered = result.compare("oeq", other).select(tie, ordered)
            missing = result if instruction.has("NaN") else other
            result = missing.compare("uno", missing).select(result, ordered)
        results.append(rounding.narrow(result, type) if rounding.is_small(type) else result)
    e.write(instruction.operands[0], rounding.paired(results))


@handles("testp", _FLOAT, "finite|infinite|number|notanumber|normal|subnormal", "ds")
def _classify(e: Emitter, instruction: Instruction) -> None:
    size = e.read(instruction.operands[1], instruction.type).apply("fabs")
    tiny = size.compare("olt", 2.0**-126 if size.type == "float" else 2.0**-1022) & size.compare("one", 0)
    finite = size.compare("olt", float("inf"))
    classes = {
        "finite": finite,
        "infinite": size.compare("oeq", float("inf")),
        "number": size.compare("ord", size),
        "notanumber": size.compare("uno", size),
        "normal": finite & ~tiny,  # PTX counts zero as normal
        "subnormal": tiny,
    }
    e.write(instruction.operands[0], classes[required(instruction, *classes)])
