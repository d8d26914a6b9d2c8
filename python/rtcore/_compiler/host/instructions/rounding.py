"""Floats of 16 bits, and rounding in a given direction."""

from collections.abc import Callable

from rtcore._compiler.host.abi import Service
from rtcore._compiler.host.emitter import Emitter
from rtcore._compiler.host.ir import Value
from rtcore._compiler.host.syntax import Operand

MODES = ("rn", "rz", "rm", "rp")
_SERVICE_OPERATIONS = ("add", "mul", "fma", "div", "sqrt", "signed", "unsigned")


def is_small(type: str) -> bool:
    return "f16" in type


def halves(e: Emitter, operand: Operand, type: str) -> list[Value]:
    """An operand's one or two numbers. Those of 16 bits are given as their bits."""
    value = e.read(operand, type)
    return [value.resize(16), (value >> 16).resize(16)] if type.endswith("x2") else [value]


def paired(parts: list[Value]) -> Value:
    return parts[0] if len(parts) == 1 else parts[0].resize(32) | parts[1].resize(32) << 16


def widen(value: Value, type: str) -> Value:
    """A float of 16 bits becomes one of 32, and others stay."""
    if not is_small(type):
        return value
    return (
        (value.resize(32) << 16).view("float")
        if type[0] == "b"
        else value.view("half").cast("fpext", "float")
    )


def narrow(value: Value, type: str, mode: str = "rn") -> Value:
    """To f32, or to the bits of a 16-bit float."""
    if type == "f32":
        nearest = value.cast("fptrunc", "float")
        return _directed(
            value, nearest.bits, lambda bits: bits.view("float").cast("fpext", "double"), mode
        ).view("float")
    if value.type == "double":
        value = to_odd(
            narrow(value, "f32", "rz"), narrow(value, "f32").cast("fpext", "double").compare("one", value)
        )
    if type[0] == "b":
        bits = value.bits
        nearest = (
            value.compare("uno", value).select(0x7FFF, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16).resize(16)
        )
    else:
        nearest = value.compare("uno", value).select(0x7FFF, value.cast("fptrunc", "half").bits)
    return _directed(value, nearest, lambda bits: widen(bits, type), mode)


def to_odd(truncated: Value, inexact: Value) -> Value:
    """With its last bit set, an inexact result can be rounded a second time and still be right."""
    return (truncated.bits | inexact.resize(truncated.width)).view(truncated.type)


def _directed(exact: Value, nearest: Value, widened: Callable[[Value], Value], mode: str) -> Value:
    if mode == "rn":
        return nearest
    rounded = widened(nearest)
    if mode == "rz":
        return nearest - rounded.apply("fabs").compare("ogt", exact.apply("fabs")).resize(nearest.width)
    step = nearest.compare("slt", 0).select(nearest - 1, nearest + 1) - nearest
    if mode == "rp":
        return rounded.compare("olt", exact).select(nearest + step, nearest)
    return rounded.compare("ogt", exact).select(nearest - step, nearest)


def rounded(e: Emitter, operation: str, mode: str, type: str, *operands: Value) -> Value:
    """The backend computes it with the processor set to that mode. `type` is "float" or "double"."""
    code = _SERVICE_OPERATIONS.index(operation) | MODES.index(mode) << 4 | (type == "double") << 8
    return e.compute(Service.ROUNDED, code, operands, 64 if type == "double" else 32).view(type)


def clamp_to_unit(value: Value) -> Value:
    """NaN becomes 0."""
    positive = value.compare("ogt", 0).select(value, 0)
    return positive.compare("olt", 1).select(positive, 1)


def rectify(value: Value) -> Value:
    return value.compare("ole", 0).select(0, value)
