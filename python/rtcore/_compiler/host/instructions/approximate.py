"""The functions that a GPU approximates in hardware. These are at least as exact."""

import math
from collections.abc import Callable, Sequence

from rtcore._compiler.host.emitter import Emitter
from rtcore._compiler.host.instructions import rounding
from rtcore._compiler.host.instructions.registry import SMALL_FLOAT, handles
from rtcore._compiler.host.ir import Value
from rtcore._compiler.host.syntax import Instruction

# 2**x from 0 to 1: (2**x - 1) / x, interpolated at six Chebyshev points.
_POWER = (1.0, 0.693147171, 0.240227204, 0.0554960236, 0.00965219506, 0.00126921661, 0.00020817915)
_LOGARITHM = [2 / math.log(2) / (2 * term + 1) for term in range(5)]
_SINE = [(-1) ** term / math.factorial(2 * term + 1) for term in range(7)]
_PI_HIGH = 3.1415927410125732  # the nearest float
_SQRT_HALF_BITS = 0x3F3504F3


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    total = x.builder.constant(x.type, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.apply("fmuladd", x, coefficient)
    return total


def _whole(x: Value) -> Value:
    """Any integer, if it does not fit."""
    converted = x.cast("fptosi", "i32")
    return x.builder.pure(f"freeze {converted}", "i32", x.lanes)


def _power_of_two(exponent: Value) -> Value:
    return (exponent + 127 << 23).view("float")


def _exp2(x: Value, flushes: bool = True) -> Value:
    lowest = -127 if flushes else -151
    x = x.compare("olt", lowest).select(lowest, x)
    x = x.compare("ogt", 128).select(128, x)
    floor = x.apply("floor")
    power, exponent = _polynomial(x - floor, _POWER), _whole(floor)
    if flushes:
        return power * _power_of_two(exponent)
    # A product that underflows is slow, so one that would be zero anyway is made so beforehand.
    half = x.builder.binary("ashr", exponent, 1)
    return power * _power_of_two(half) * x.compare("oeq", lowest).select(0, _power_of_two(exponent - half))


def _log2(x: Value) -> Value:
    tiny = x.compare("olt", 2.0**-126)
    bits = tiny.select(x * 2.0**24, x).bits
    exponent = x.builder.binary("ashr", bits - _SQRT_HALF_BITS, 23)
    mantissa = (bits - (exponent << 23)).view("float")
    ratio = (mantissa - 1) / (mantissa + 1)
    whole = (exponent - tiny.select(24, 0)).cast("sitofp", "float")
    result = ratio.apply("fmuladd", _polynomial(ratio * ratio, _LOGARITHM), whole)
    result = x.compare("oeq", 0).select(-math.inf, x.compare("oeq", math.inf).select(x, result))
    return x.compare("ult", 0).select(math.nan, result)


def _sine(x: Value, phase: float) -> Value:
    """sin(x + phase * pi)."""
    turns = x.apply("fmuladd", 1 / math.pi, phase).apply("roundeven")
    multiple = turns - phase
    rest = multiple.apply("fma", _PI_HIGH - math.pi, multiple.apply("fma", -_PI_HIGH, x))
    # The reduction of a huge angle means nothing, but its sine must still be at most 1.
    rest = rest.apply("fabs").compare("ogt", 1.6).select(0, rest)
    return ((rest * _polynomial(rest * rest, _SINE)).bits ^ _whole(turns) << 31).view("float")


def _tanh(x: Value) -> Value:
    size = x.apply("fabs")
    large = (1 - 2 / (_exp2(size * (2 / math.log(2))) + 1)).apply("copysign", x)
    return size.compare("olt", 0.125).select(x * _polynomial(x * x, (1, -1 / 3, 2 / 15)), large)


@handles("ex2 tanh", f"f32|{SMALL_FLOAT}", "approx|ftz", "ds")
@handles("lg2", "f32", "approx|ftz", "ds")
@handles("sin cos", "f32", "approx|ftz|2pi", "ds")
@handles("rsqrt", "f32|f64", "approx|ftz", "ds")
def _function(e: Emitter, instruction: Instruction) -> None:
    def angle(x: Value) -> Value:
        return (x - x.apply("roundeven")) * math.tau if instruction.has("2pi") else x

    functions: dict[str, Callable[[Value], Value]] = {
        "ex2": lambda x: _exp2(x, instruction.has("ftz")),
        "tanh": _tanh,
        "lg2": _log2,
        "sin": lambda x: _sine(angle(x), 0),
        "cos": lambda x: _sine(angle(x), 0.5),
        "rsqrt": lambda x: 1 / x.apply("sqrt"),
    }
    type, results = instruction.type, []
    for part in rounding.halves(e, instruction.operands[1], type):
        result = functions[instruction.opcode](rounding.widen(part, type))
        results.append(rounding.narrow(result, type) if rounding.is_small(type) else result)
    e.write(instruction.operands[0], rounding.paired(results))
