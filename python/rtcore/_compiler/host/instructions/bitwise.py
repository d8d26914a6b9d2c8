"""Logic, shifts and bit fields."""

from rtcore._compiler.host import linear
from rtcore._compiler.host.emitter import Emitter
from rtcore._compiler.host.instructions.integer import is_signed, sources
from rtcore._compiler.host.instructions.registry import BITS, INTEGER, handles, required
from rtcore._compiler.host.ir import Value
from rtcore._compiler.host.syntax import Instruction, PtxError

# For each mode of prmt, the usual selector that each of its four selectors stands for.
_PERMUTATIONS = {
    "f4e": (0x3210, 0x4321, 0x5432, 0x6543),
    "b4e": (0x5670, 0x6701, 0x7012, 0x0123),
    "rc8": (0x0000, 0x1111, 0x2222, 0x3333),
    "ecl": (0x3210, 0x3211, 0x3222, 0x3333),
    "ecr": (0x0000, 0x1110, 0x2210, 0x3210),
    "rc16": (0x1010, 0x3232, 0x1010, 0x3232),
}


def shift(operation: str, value: Value, amount: Value) -> Value:
    """By a 32-bit amount. One of the value's width or more shifts every bit out."""
    builder, last = value.builder, value.width - 1
    if amount.constant is not None and 0 <= amount.constant <= last:
        return builder.binary(operation, value, amount.constant)
    if operation == "ashr":
        return builder.binary(operation, value, amount.apply("umin", last).resize(value.width))
    # In two steps, since selecting zero instead can send LLVM 22's x86 code generator into an endless loop.
    whole = amount.apply("umin", value.width).resize(value.width)
    return builder.binary(operation, builder.binary(operation, value, whole >> 1), whole - (whole >> 1))


def _low_bits(count: Value, type: str) -> Value:
    return ~shift("shl", count.builder.constant(type, -1), count)


def _leading_zeros(value: Value) -> Value:
    name = f"ctlz.{f'v{value.lanes}' if value.lanes else ''}{value.type}"
    return value.builder.intrinsic(
        name, value.type, value.lanes, value, value.builder.constant("i1", 0)
    ).resize(32)


@handles("and or xor", f"pred|{BITS}", "", "dss")
def _logic(e: Emitter, instruction: Instruction) -> None:
    e.write(instruction.operands[0], e.builder.binary(instruction.opcode, *sources(e, instruction)))


@handles("not cnot", f"pred|{BITS}", "", "ds")
def _not(e: Emitter, instruction: Instruction) -> None:
    [a] = sources(e, instruction)
    e.write(
        instruction.operands[0], ~a if instruction.opcode == "not" else a.compare("eq", 0).resize(a.width)
    )


@handles("lop3", "b32", "", "dssss")
def _table_lookup(e: Emitter, instruction: Instruction) -> None:
    a, b, c, table = sources(e, instruction)
    if table.constant is None:
        raise PtxError("the table of lop3 must be a constant")
    result = e.builder.constant("i32", 0)
    for row in range(8):
        if table.constant >> row & 1:
            result |= (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
    e.write(instruction.operands[0], result)


@handles("shl shr", f"{BITS}|{INTEGER}", "", "dss")
def _shift(e: Emitter, instruction: Instruction) -> None:
    target, source, count = instruction.operands
    amount, type = e.read(count, "u32"), instruction.type
    if instruction.opcode == "shr":
        return e.write(target, shift("ashr" if is_signed(type) else "lshr", e.read(source, type), amount))
    value = e.read_integer(source, type, instruction)
    if isinstance(value, Value) or amount.constant is None or not 0 <= amount.constant < value.width:
        return e.write(target, shift("shl", linear.plain(value), amount))
    e.write(target, linear.multiply(value, e.builder.constant(f"i{value.width}", 1 << amount.constant)))


@handles("shf", "b32", "l|r|wrap|clamp", "dsss")
def _funnel_shift(e: Emitter, instruction: Instruction) -> None:
    low, high, amount = sources(e, instruction)
    left = required(instruction, "l", "r") == "l"
    result = high.apply("fshl" if left else "fshr", low, amount)
    if instruction.has("clamp"):
        result = amount.compare("uge", 32).select(low if left else high, result)
    e.write(instruction.operands[0], result)


@handles("popc clz brev", "b32|b64", "", "ds")
def _count(e: Emitter, instruction: Instruction) -> None:
    [a] = sources(e, instruction)
    if instruction.opcode == "brev":
        return e.write(instruction.operands[0], a.apply("bitreverse"))
    e.write(
        instruction.operands[0],
        _leading_zeros(a) if instruction.opcode == "clz" else a.apply("ctpop").resize(32),
    )


@handles("bfind", "[su](32|64)", "shiftamt", "ds")
def _find_highest(e: Emitter, instruction: Instruction) -> None:
    [a] = sources(e, instruction)
    if is_signed(instruction.type):
        a ^= e.builder.binary("ashr", a, a.width - 1)
    zeros = _leading_zeros(a)
    result = zeros if instruction.has("shiftamt") else a.width - 1 - zeros
    e.write(instruction.operands[0], a.compare("eq", 0).select(-1, result))


@handles("fns", "b32", "", "dsss")
def _find_nth(e: Emitter, instruction: Instruction) -> None:
    mask, base, offset = sources(e, instruction)
    downward, base = offset.compare("slt", 0), base & 31
    # Searching down is searching up in the reversed mask.
    start = downward.select(31 - base, base)
    bits = downward.select(mask.apply("bitreverse"), mask) >> start
    bits = offset.compare("eq", 0).select(bits & 1, bits)
    wanted = offset.apply("smax", -offset).apply("umax", 1)
    position = e.builder.constant("i32", 0)
    for step in (16, 8, 4, 2, 1):
        below = (bits & _low_bits(position + step, "i32")).apply("ctpop")
        position = below.compare("ult", wanted).select(position + step, position)
    found = downward.select(base - position, base + position)
    e.write(instruction.operands[0], bits.apply("ctpop").compare("uge", wanted).select(found, -1))


@handles("bfe", "[su](32|64)", "", "dsss")
def _extract(e: Emitter, instruction: Instruction) -> None:
    [a] = sources(e, instruction, 1)
    position, length = (e.read(each, "u32") & 0xFF for each in instruction.operands[2:])
    signed = is_signed(instruction.type)
    kept = _low_bits(length, a.type)
    result = shift("ashr" if signed else "lshr", a, position) & kept
    if signed:
        negative = (shift("ashr", a, position + length - 1) & 1).compare("ne", 0) & length.compare("ne", 0)
        result |= negative.select(~kept, 0)
    e.write(instruction.operands[0], result)


@handles("bfi", "b32|b64", "", "dssss")
def _insert(e: Emitter, instruction: Instruction) -> None:
    field, whole = sources(e, instruction, 2)
    position, length = (e.read(each, "u32") & 0xFF for each in instruction.operands[3:])
    mask = shift("shl", _low_bits(length, whole.type), position)
    e.write(instruction.operands[0], whole & ~mask | shift("shl", field, position) & mask)


@handles("bmsk", "b32", "wrap|clamp", "dss")
def _mask(e: Emitter, instruction: Instruction) -> None:
    position, length = (each & 31 if instruction.has("wrap") else each for each in sources(e, instruction))
    e.write(instruction.operands[0], shift("shl", _low_bits(length, "i32"), position))


@handles("szext", "[su]32", "wrap|clamp", "dss")
def _extend(e: Emitter, instruction: Instruction) -> None:
    a, length = sources(e, instruction)
    length = length & 31 if instruction.has("wrap") else length.apply("umin", 32)
    operation = "ashr" if is_signed(instruction.type) else "lshr"
    e.write(instruction.operands[0], shift(operation, shift("shl", a, 32 - length), 32 - length))


@handles("prmt", "b32", "|".join(_PERMUTATIONS), "dsss")
def _permute(e: Emitter, instruction: Instruction) -> None:
    a, b, selector = sources(e, instruction)
    if mode := instruction.choice(*_PERMUTATIONS):
        table = sum(each << 16 * index for index, each in enumerate(_PERMUTATIONS[mode]))
        selector = (e.builder.constant("i64", table) >> ((selector & 3) << 4).resize(64)).resize(32)
    result = e.builder.constant("i32", 0)
    for index in range(4):
        nibble = selector >> 4 * index
        byte = (nibble & 4).compare("ne", 0).select(b, a) >> ((nibble & 3) << 3)
        sign = e.builder.binary("ashr", byte << 24, 31)
        result |= ((nibble & 8).compare("ne", 0).select(sign, byte) & 0xFF) << 8 * index
    e.write(instruction.operands[0], result)
