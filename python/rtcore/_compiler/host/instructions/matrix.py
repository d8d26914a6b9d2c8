"""The tensor cores' instructions of compute capability 8.0."""

import re

from rtcore._compiler.host.abi import Service, Site, Stop
from rtcore._compiler.host.emitter import Emitter
from rtcore._compiler.host.instructions.access import Access
from rtcore._compiler.host.instructions.registry import handles, listed, required, unsupported
from rtcore._compiler.host.ir import WARP, Value
from rtcore._compiler.host.syntax import WIDTHS, Instruction

# In the order of the backend's table.
_ELEMENTS = ("f16", "bf16", "tf32", "s8", "u8", "f32", "s32")
_FORMS = r"(f32|f16)\.f16\.f16\.(f32|f16)|f32\.(bf16\.bf16|tf32\.tf32)\.f32|s32\.[su]8\.[su]8\.s32"


def _require_whole_warp(e: Emitter) -> None:
    builder = e.builder
    whole, partial = builder.name("whole"), builder.name("partial")
    builder.branch(e.mask.compare("eq", -1), whole, partial, likely=True)
    with builder.side_path(partial):
        e.fail(Site(Stop.PART_OF_WARP, e.place))
    builder.go_on(whole)
    e.check_order(0, e.mask)


def _transposed(matrix: Value) -> Value:
    """Of 8 by 8 elements of 16 bits, two to a lane."""
    return (
        matrix.view("i16", 2 * WARP)
        .shuffle([index % 8 * 8 + index // 8 for index in range(64)])
        .view("i32", WARP)
    )


@handles("ldmatrix", "b16", "sync|aligned|m8n8|x[124]|trans|shared|shared::cta", "Da")
def _load_matrices(e: Emitter, instruction: Instruction) -> None:
    count = int(required(instruction, "x1", "x2", "x4")[1])
    targets = listed(instruction.operands[0], count)
    _require_whole_warp(e)
    # Eight lanes name the rows of each matrix.
    access = Access.at(e, instruction.operands[1], instruction.space, "i32", 4)
    access.mask = e.builder.constant("i32", (1 << 8 * count) - 1)
    rows = access.load_packed()
    for index, target in enumerate(targets):
        matrix = rows.part(index * WARP, WARP)
        e.write(target, _transposed(matrix) if instruction.has("trans") else matrix)


@handles("movmatrix", "b16", "sync|aligned|m8n8|trans", "ds")
def _transpose(e: Emitter, instruction: Instruction) -> None:
    _require_whole_warp(e)
    e.write(instruction.operands[0], _transposed(e.read(instruction.operands[1], "b32").spread()))


@handles("mma", _FORMS, r"sync|aligned|row|col|satfinite|m16n8k(4|8|16|32)", "DSSS")
def _multiply(e: Emitter, instruction: Instruction) -> None:
    types = instruction.types  # of d, a, b and c
    shape = re.search(r"\.m16n8k(\d+)\..*row\.col", instruction.name)
    depth = int(shape[1]) if shape else 0
    steps = depth * WIDTHS[types[1]] // 128  # a register of B covers 128 bits of each column
    if steps not in (1, 2) or (instruction.has("satfinite") and types[0] != "s32"):
        raise unsupported(instruction)
    counts = (WIDTHS[types[0]] // 8, 2 * steps, steps, WIDTHS[types[3]] // 8)
    targets, *inputs = (
        listed(operand, count) for operand, count in zip(instruction.operands, counts, strict=True)
    )
    _require_whole_warp(e)
    operation = steps << 16 | sum(_ELEMENTS.index(type) << 4 * index for index, type in enumerate(types))
    operation |= instruction.has("satfinite") << 20
    e.runtime.call(
        Service.MULTIPLY, operation, e.mask, [e.read(each, "b32") for group in inputs for each in group]
    )
    for index, target in enumerate(targets):
        e.write(target, e.runtime.row(index, 32))
