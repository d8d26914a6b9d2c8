"""Integers from which addresses are computed, kept as a scalar plus a part that differs between lanes.

Adding a scalar, as a loop does on each turn, leaves that part alone. What is known about the part is kept in
scalars, so that a regular access needs no vector arithmetic. The vector itself is computed only on demand.
"""

from collections.abc import Callable
from dataclasses import dataclass

from rtcore._compiler.host.ir import WARP, Value
from rtcore._compiler.host.strides import HALF
from rtcore._compiler.host.syntax import signed

_MAX_DEPTH = 12
_HALVES = [lane // HALF * HALF for lane in range(WARP)]


@dataclass(eq=False, frozen=True)
class Part:
    compute: Callable[[], Value]
    # If `regular` holds, lane i has low + stride * i, and lane 16 + i has high + stride * i.
    stride: int
    low: Value
    high: Value
    regular: Value
    depth: int = 0  # of the parts that `compute` needs

    def vector(self) -> Value:
        return self.low.builder.once(self.compute)


@dataclass(eq=False, frozen=True)
class Linear:
    base: Value
    part: Part

    @property
    def width(self) -> int:
        return self.base.width

    def vector(self) -> Value:
        return self.part.vector() + self.base


Integer = Value | Linear


def plain(value: Integer) -> Value:
    return value.vector() if isinstance(value, Linear) else value


def with_stride(value: Integer, stride: int) -> Linear:
    """Generates the test of whether the value has that stride, unless it is known."""
    if isinstance(value, Linear) and value.part.stride == stride:
        return value
    whole = plain(value).bits
    builder = whole.builder
    zero = builder.constant(whole.type, 0)
    if not whole.lanes:
        return Linear(whole, Part(zero.spread, stride, zero, zero, builder.constant("i1", stride == 0)))
    expected = whole.shuffle(_HALVES)
    if stride:
        expected += builder.vector(whole.type, [lane % HALF * stride for lane in range(WARP)])
    regular = whole.compare("eq", expected).view("i32", 0).compare("eq", -1)
    return Linear(zero, Part(lambda: whole, stride, whole.lane(0), whole.lane(HALF), regular))


def _derived(
    compute: Callable[[], Value], stride: int, low: Value, high: Value, regular: Value, *sources: Part
) -> Part:
    depth = 1 + max(source.depth for source in sources)
    if depth <= _MAX_DEPTH:
        return Part(compute, signed(stride, low.width), low, high, regular, depth)
    vector = compute()
    return Part(lambda: vector, signed(stride, low.width), low, high, regular)


def _is_scalar(value: Integer) -> bool:
    return isinstance(value, Value) and not value.lanes


def add(first: Integer, second: Integer) -> Integer:
    if isinstance(first, Linear) and isinstance(second, Linear):
        a, b = first.part, second.part
        low, high, regular = a.low + b.low, a.high + b.high, a.regular & b.regular
        part = _derived(lambda: a.vector() + b.vector(), a.stride + b.stride, low, high, regular, a, b)
        return Linear(first.base + second.base, part)
    for one, other in ((first, second), (second, first)):
        if isinstance(one, Linear) and _is_scalar(other):
            return Linear(one.base + plain(other), one.part)
    return plain(first) + plain(second)


def multiply(first: Integer, second: Integer) -> Integer:
    for one, other in ((first, second), (second, first)):
        if not isinstance(one, Linear) or not isinstance(other, Value) or other.lanes:
            continue
        if other.constant is not None or not one.part.stride:
            return _scaled(one, other)
    return plain(first) * plain(second)


def _scaled(value: Linear, factor: Value) -> Linear:
    part = value.part
    stride, low, high = part.stride * (factor.constant or 0), part.low * factor, part.high * factor
    return Linear(
        value.base * factor, _derived(lambda: part.vector() * factor, stride, low, high, part.regular, part)
    )


def resize(value: Integer, width: int, is_signed: bool, *, may_wrap: bool = True) -> Integer:
    if isinstance(value, Value):
        return value.resize(width, is_signed)
    part = value.part
    if width == value.width:
        return value
    if width < value.width:
        low, high = part.low.resize(width), part.high.resize(width)
        narrow = _derived(lambda: part.vector().resize(width), part.stride, low, high, part.regular, part)
        return Linear(value.base.resize(width), narrow)
    starts, regular = [value.base + part.low, value.base + part.high], part.regular
    extends_sign = is_signed
    # The stride survives only if no half of the warp passes the end of the narrow type's range.
    if may_wrap and (span := part.stride * (HALF - 1)):
        lowest = -(1 << (value.width - 1)) if is_signed else 0
        limit = (lowest + (1 << value.width) - 1 if span > 0 else lowest) - span
        relation = "sge" if is_signed else "uge"
        if abs(span) >> (value.width - 1):
            return value.vector().resize(width, is_signed)
        if span > 0:  # one test for both halves, which a negative number fails needlessly
            regular = regular & (starts[0] | starts[1]).compare("ule", limit)
            extends_sign = False
        else:
            regular = regular & starts[0].compare(relation, limit) & starts[1].compare(relation, limit)
    low, high = (start.resize(width, extends_sign) for start in starts)
    wide = _derived(lambda: value.vector().resize(width, is_signed), part.stride, low, high, regular, part)
    return Linear(low.builder.constant(low.type, 0), wide)


def is_below(value: Linear, bound: Value, is_signed: bool) -> Value:
    """Compares each lane of a rising value with a scalar. Scalars decide, unless the bound is near."""
    part, builder = value.part, bound.builder
    relation, span = "slt" if is_signed else "ult", part.stride * (HALF - 1)
    low, high = value.base + part.low, value.base + part.high
    # These enclose both starts, and cost less than the exact maximum and minimum.
    most, least = low | high, low & high
    rises = part.regular & most.compare("ule", (1 << (value.width - 1)) - 1 - span)

    def lane_by_lane() -> list[Value]:
        return [value.vector().compare(relation, bound).view("i32", 0)]

    def not_all() -> list[Value]:
        none = rises & ~least.compare(relation, bound)
        return builder.choose(none, lambda: [builder.constant("i32", 0)], lane_by_lane)

    every = rises & (most + span).compare(relation, bound)
    return builder.choose(every, lambda: [builder.constant("i32", -1)], not_all)[0].view("i1", WARP)
