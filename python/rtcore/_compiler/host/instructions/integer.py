"""Integer arithmetic."""

from rtcore._compiler.host import abi, linear
from rtcore._compiler.host.emitter import Emitter
from rtcore._compiler.host.instructions.registry import INTEGER, handles, required
from rtcore._compiler.host.ir import WARP, Value
from rtcore._compiler.host.linear import Integer
from rtcore._compiler.host.syntax import WIDTHS, Instruction, PtxError


def is_signed(type: str) -> bool:
    return type[0] == "s"


def sources(e: Emitter, instruction: Instruction, count: int | None = None) -> list[Value]:
    return [e.read(operand, instruction.type) for operand in instruction.operands[1:][:count]]


def saturate(value: Value, is_signed: bool, type: str) -> Value:
    """Clamps an integer to the range of a type, and gives it that type's width."""
    width, target_signed = WIDTHS[type], type[0] == "s"
    if is_signed and (not target_signed or width < value.width):
        value = value.apply("smax", -(1 << (width - 1)) if target_signed else 0)
    if width - target_signed < value.width - is_signed:
        value = value.apply("smin" if is_signed else "umin", (1 << (width - target_signed)) - 1)
    return value.resize(width, is_signed)


def high_product(a: Value, b: Value, is_signed: bool) -> Value:
    width = a.width
    if width < 64:
        return (a.resize(2 * width, is_signed) * b.resize(2 * width, is_signed) >> width).resize(width)
    low = 0xFFFFFFFF
    cross = (a >> 32) * (b & low) + ((a & low) * (b & low) >> 32)
    high = (a >> 32) * (b >> 32) + (cross >> 32) + (((cross & low) + (a & low) * (b >> 32)) >> 32)
    if is_signed:
        high = high - a.compare("slt", 0).select(b, 0) - b.compare("slt", 0).select(a, 0)
    return high


@handles("add sub", INTEGER, "", "dss")
def _add(e: Emitter, instruction: Instruction) -> None:
    a, b = (e.read_integer(each, instruction.type, instruction) for each in instruction.operands[1:])
    if instruction.opcode == "add":
        result = linear.add(a, b)
    elif isinstance(a, Value) and isinstance(b, Value):
        result = a - b
    else:
        result = linear.add(a, linear.multiply(b, e.builder.constant(f"i{b.width}", -1)))
    e.write(instruction.operands[0], result)


@handles("add sub", "s32", "sat", "dss")
def _add_saturating(e: Emitter, instruction: Instruction) -> None:
    a, b = sources(e, instruction)
    e.write(instruction.operands[0], a.apply(f"s{instruction.opcode}.sat", b))


@handles("add sub addc subc", "[su](32|64)", "cc", "dss")
@handles("mad madc", "[su](32|64)", "cc|lo|hi", "dsss")
def _with_carry(e: Emitter, instruction: Instruction) -> None:
    """A subtraction sets the flag if it does not borrow. NVIDIA's division reads it so, with addc."""
    takes_carry, subtracts = instruction.opcode.endswith("c"), instruction.opcode.startswith("sub")
    if not takes_carry and not instruction.has("cc"):
        return _multiply(e, instruction)
    *factors, b = sources(e, instruction)
    a = factors[0]
    if len(factors) == 2:
        a = (
            high_product(a, factors[1], is_signed(instruction.type))
            if instruction.has("hi")
            else a * factors[1]
        )
    result = a - b if subtracts else a + b
    carry = a.compare("ult", b) if subtracts else result.compare("ult", a)
    if takes_carry:
        incoming = e.read(instruction.reads[-1], "pred") ^ int(subtracts)
        carry |= incoming & result.compare("eq", 0 if subtracts else -1)
        result = result - incoming.resize(a.width) if subtracts else result + incoming.resize(a.width)
    e.write(instruction.operands[0], result)
    if instruction.has("cc"):
        e.write(instruction.writes[-1], carry ^ int(subtracts))


@handles("mul", INTEGER, "lo|hi|wide", "dss")
@handles("mad", INTEGER, "lo|hi|wide|sat", "dsss")
def _multiply(e: Emitter, instruction: Instruction) -> None:
    type, operands = instruction.type, instruction.operands
    half = required(instruction, "lo", "hi", "wide")
    a, b = (e.read_integer(each, type, instruction) for each in operands[1:3])
    if half == "wide":
        if a.width == 64:
            raise PtxError(f"{instruction.name} would be wider than 64 bits")
        a, b = (linear.resize(each, 2 * a.width, is_signed(type)) for each in (a, b))
    result: Integer
    if half == "hi":
        result = high_product(linear.plain(a), linear.plain(b), is_signed(type))
    else:
        result = linear.multiply(a, b)
    if len(operands) == 4:
        addend = e.read_integer(operands[3], f"b{result.width}", instruction)
        if instruction.has("sat"):
            result = linear.plain(result).apply("sadd.sat", linear.plain(addend))
        else:
            result = linear.add(result, addend)
    e.write(operands[0], result)


@handles("mul24", "[su]32", "lo|hi", "dss")
@handles("mad24", "[su]32", "lo|hi|sat", "dsss")
def _multiply_24(e: Emitter, instruction: Instruction) -> None:
    signed = is_signed(instruction.type)
    a, b, *addend = sources(e, instruction)
    a, b = (
        e.builder.binary("ashr" if signed else "lshr", each << 8, 8).resize(64, signed) for each in (a, b)
    )
    result = (a * b >> (16 if instruction.has("hi") else 0)).resize(32)
    if addend:
        result = result.apply("sadd.sat", addend[0]) if instruction.has("sat") else result + addend[0]
    e.write(instruction.operands[0], result)


@handles("div rem", INTEGER, "", "dss")
def _divide(e: Emitter, instruction: Instruction) -> None:
    a, b = sources(e, instruction)
    signed = is_signed(instruction.type)
    operation = "sdiv" if signed else "udiv"
    if b.constant not in (None, 0, -1):
        quotient = e.builder.binary(operation, a, b)
    else:
        # The host would trap on these two, where a GPU gives a result that means nothing.
        by_zero = b.compare("eq", 0)
        overflows = b.compare("eq", -1) & a.compare("eq", 1 << (a.width - 1)) if signed else by_zero
        divisor = (by_zero | overflows).select(1, b)
        if not a.lanes and not divisor.lanes:
            quotient = e.builder.binary(operation, a, divisor)
        elif a.width == 64:
            quotient = _divide_each_lane(e, operation, a, divisor)
        else:
            # Processors divide vectors only of floats. A double holds these quotients exactly enough.
            to_float, to_integer = ("sitofp", "fptosi") if signed else ("uitofp", "fptoui")
            quotient = (a.cast(to_float, "double") / divisor.cast(to_float, "double")).cast(
                to_integer, a.type
            )
        quotient = by_zero.select(-1, quotient)
    e.write(instruction.operands[0], quotient if instruction.opcode == "div" else a - quotient * b)


def _divide_each_lane(e: Emitter, operation: str, a: Value, b: Value) -> Value:
    builder, dividends, divisors = e.builder, e.runtime.rows, e.runtime.rows.at(abi.ROW_BYTES)
    builder.store(dividends, a.spread(), 64)
    builder.store(divisors, b.spread(), 64)

    def divide(lane: Value) -> None:
        dividend, divisor = (builder.load(row.at(lane * 8), "i64") for row in (dividends, divisors))
        builder.store(dividends.at(lane * 8), builder.binary(operation, dividend, divisor))

    builder.for_each_lane(e.mask, divide)
    return builder.load(dividends, "i64", WARP, 64)


@handles("abs neg", "s(16|32|64)", "", "ds")
def _sign(e: Emitter, instruction: Instruction) -> None:
    [a] = sources(e, instruction)
    e.write(instruction.operands[0], -a if instruction.opcode == "neg" else a.apply("smax", -a))


@handles("min max", INTEGER, "relu", "dss")
def _extreme(e: Emitter, instruction: Instruction) -> None:
    a, b = sources(e, instruction)
    result = a.apply(instruction.type[0] + instruction.opcode, b)
    e.write(instruction.operands[0], result.apply("smax", 0) if instruction.has("relu") else result)


@handles("sad", INTEGER, "", "dsss")
def _sum_of_differences(e: Emitter, instruction: Instruction) -> None:
    a, b, c = sources(e, instruction)
    sign = instruction.type[0]
    e.write(instruction.operands[0], a.apply(f"{sign}max", b) - a.apply(f"{sign}min", b) + c)


@handles("vabsdiff2 vabsdiff4", r"u32\.u32\.u32", "add", "dsss")
def _packed_differences(e: Emitter, instruction: Instruction) -> None:
    """The one SIMD intrinsic that compilers do not spell out in other instructions."""
    a, b, c = sources(e, instruction)
    width, adds = 32 // int(instruction.opcode[-1]), instruction.has("add")
    result = c if adds else e.builder.constant("i32", 0)
    for shift in range(0, 32, width):
        x, y = (each >> shift & (1 << width) - 1 for each in (a, b))
        result += x.apply("umax", y) - x.apply("umin", y) << (0 if adds else shift)
    e.write(instruction.operands[0], result)


@handles("dp4a", r"[su]32\.[su]32", "", "dsss")
@handles("dp2a", r"[su]32\.[su]32", "lo|hi", "dsss")
def _dot_product(e: Emitter, instruction: Instruction) -> None:
    def part(word: Value, width: int, index: int, type: str) -> Value:
        shifted = word << (32 - width * (index + 1))
        return e.builder.binary("ashr" if is_signed(type) else "lshr", shifted, 32 - width)

    a, b, total = sources(e, instruction)
    count, first = int(instruction.opcode[2]), 2 * instruction.has("hi")
    for index in range(count):
        total += part(a, 32 // count, index, instruction.types[0]) * part(
            b, 8, first + index, instruction.type
        )
    e.write(instruction.operands[0], total)
