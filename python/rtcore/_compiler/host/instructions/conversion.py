"""Moves and conversions."""

from rtcore._compiler.host import linear
from rtcore._compiler.host.emitter import Emitter
from rtcore._compiler.host.instructions import rounding
from rtcore._compiler.host.instructions.integer import is_signed, saturate
from rtcore._compiler.host.instructions.registry import ANY, SMALL_FLOAT, handles, required
from rtcore._compiler.host.ir import Value
from rtcore._compiler.host.registers import llvm_type
from rtcore._compiler.host.syntax import WIDTHS, Group, Instruction, PtxError

_INTEGER = "[su](8|16|32|64)"
_FLOAT = "b?f16|f32|f64"
_TO_WHOLE = {"rni": "roundeven", "rzi": "trunc", "rmi": "floor", "rpi": "ceil"}
_LARGEST = {"f": 0x7BFF, "b": 0x7F7F}  # finite f16 and bf16


@handles("mov", f"pred|{ANY}|{SMALL_FLOAT}", "", "DS")
def _move(e: Emitter, instruction: Instruction) -> None:
    (target, source), type = instruction.operands, instruction.type
    group = source if isinstance(source, Group) else target
    if not isinstance(group, Group):
        is_integer = type[0] in "bsu" and WIDTHS[type] >= 32
        return e.write(
            target, e.read_integer(source, type, instruction) if is_integer else e.read(source, type)
        )
    if len(group.items) not in (1, 2, 4) or (width := WIDTHS[type] // len(group.items)) < 8:
        raise PtxError(f"{instruction.name} cannot have {len(group.items)} parts")
    if group is source:
        whole = e.builder.constant(f"i{WIDTHS[type]}", 0)
        for index, item in enumerate(group.items):
            whole |= e.read(item, f"b{width}").resize(whole.width) << index * width
        return e.write(target, whole)
    whole = e.read(source, type).bits
    for index, item in enumerate(group.items):
        e.write(item, (whole >> index * width).resize(width))


@handles("cvt", rf"{_INTEGER}\.{_INTEGER}", "sat", "ds")
def _between_integers(e: Emitter, instruction: Instruction) -> None:
    (target, source), (to, given) = instruction.operands, instruction.types
    if instruction.has("sat"):
        return e.write(target, saturate(e.read(source, given), is_signed(given), to), is_signed(to))
    keeps_stride = min(WIDTHS[to], WIDTHS[given]) >= 32
    value = e.read_integer(source, given, instruction) if keeps_stride else e.read(source, given)
    e.write(target, linear.resize(value, WIDTHS[to], is_signed(given)), is_signed(to))


@handles("cvt", r"[su](8|16)\.s32(\.b32)?", "pack|sat", "dsss?")
def _pack_integers(e: Emitter, instruction: Instruction) -> None:
    to = instruction.types[0]
    high, low, *rest = (e.read(operand, "s32") for operand in instruction.operands[1:])
    result = saturate(low, True, to).resize(32) | saturate(high, True, to).resize(32) << WIDTHS[to]
    e.write(instruction.operands[0], result | rest[0] << 16 if rest and WIDTHS[to] == 8 else result)


@handles("cvt", rf"{_INTEGER}\.({_FLOAT})", "r[nzmp]i|ftz|sat", "ds")
def _to_integer(e: Emitter, instruction: Instruction) -> None:
    to, given = instruction.types
    width, signed = WIDTHS[to], is_signed(to)
    value = rounding.widen(e.read(instruction.operands[1], given), given)
    if (mode := required(instruction, *_TO_WHOLE)) != "rzi":
        value = value.apply(_TO_WHOLE[mode])
    lowest, end = -(1 << (width - 1)) if signed else 0, 1 << (width - signed)
    result = value.cast("fptoui" if not signed and width >= 32 else "fptosi", f"i{max(width, 32)}").resize(
        width
    )
    result = value.compare("oge", end).select(end - 1, value.compare("ole", lowest).select(lowest, result))
    of_nan = 1 << (width - 1) if given == "f64" or width == 64 else 0
    e.write(instruction.operands[0], value.compare("uno", value).select(of_nan, result), signed)


@handles("cvt", rf"({_FLOAT})\.{_INTEGER}", "r[nzmp]|ftz|sat", "ds")
def _from_integer(e: Emitter, instruction: Instruction) -> None:
    to, given = instruction.types
    value, signed = e.read(instruction.operands[1], given), is_signed(given)
    mode, cast = instruction.choice(*rounding.MODES) or "rn", "sitofp" if signed else "uitofp"
    if mode == "rn" and not rounding.is_small(to):
        result = value.cast(cast, llvm_type(to))
    elif value.width < 64:
        result = value.cast(cast, "double")
    else:
        operation = "signed" if signed else "unsigned"
        result = rounding.rounded(
            e, operation, "rz" if rounding.is_small(to) else mode, "double" if to == "f64" else "float", value
        )
        if rounding.is_small(to):
            result = rounding.to_odd(
                result, result.cast("fptosi" if signed else "fptoui", "i64").compare("ne", value)
            )
    e.write(instruction.operands[0], _as_float(instruction, result, to))


def _as_float(instruction: Instruction, value: Value, type: str) -> Value:
    if instruction.has("sat", "relu"):
        value = rounding.clamp_to_unit(value) if instruction.has("sat") else rounding.rectify(value)
    if value.type == llvm_type(type):
        return value
    if type == "f64":
        return value.cast("fpext", "double")
    result = rounding.narrow(value, type, instruction.choice(*rounding.MODES) or "rn")
    if instruction.has("satfinite") and rounding.is_small(type):
        result -= (result & 0x7FFF).compare("eq", _LARGEST[type[0]] + 1).resize(16)
    return result


@handles("cvt", rf"({_FLOAT})\.({_FLOAT})", "r[nzmp]i?|ftz|sat|relu|satfinite", "ds")
def _between_floats(e: Emitter, instruction: Instruction) -> None:
    to, given = instruction.types
    value = rounding.widen(e.read(instruction.operands[1], given), given)
    if mode := instruction.choice(*_TO_WHOLE):
        value = value.apply(_TO_WHOLE[mode])
    e.write(instruction.operands[0], _as_float(instruction, value, to))


@handles("cvt", r"b?f16x2\.f32", "r[nz]|relu|satfinite", "dss")
def _to_pair(e: Emitter, instruction: Instruction) -> None:
    low_first = (e.read(operand, "f32") for operand in instruction.operands[:0:-1])
    parts = [_as_float(instruction, value, instruction.types[0]) for value in low_first]
    e.write(instruction.operands[0], rounding.paired(parts))


@handles("cvt", r"tf32\.f32", "rna|rn|rz", "ds")
def _to_tensor_float(e: Emitter, instruction: Instruction) -> None:
    value = e.read(instruction.operands[1], "f32")
    bits, mode = value.bits, required(instruction, "rna", "rn", "rz")
    if mode != "rz":
        bits += 0x1000 if mode == "rna" else (bits >> 13 & 1) + 0xFFF
    e.write(instruction.operands[0], value.compare("uno", value).select(0x7FFFFFFF, bits) & ~0x1FFF)
