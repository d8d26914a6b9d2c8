"""Predicts by how much an address grows from one lane to the next.

The generated code tests each prediction before it relies on it, so a wrong one costs only time.
"""

from rtcore._compiler.host.divergence import Divergence, is_barrier
from rtcore._compiler.host.syntax import (
    WIDTHS,
    Address,
    Group,
    Instruction,
    Operand,
    Register,
    Special,
    registers_in,
    signed,
    symbols_in,
)

# Strides hold within each half of a warp, so that blocks that are 16 threads wide have them too.
HALF = 16
MAX_STRIDE = 1 << 16
_SPECIAL_STRIDES = {"%tid.x": 1, "%laneid": 1, "%tid.y": 0, "%tid.z": 0}


def is_linear(instruction: Instruction) -> bool:
    """Whether it is integer arithmetic that keeps a stride."""
    types = instruction.types
    if not types or any(
        type[0] not in "bsu" or WIDTHS[type] not in (32, 64) or "f" in type for type in types
    ):
        return False
    if instruction.has("sat", "cc", "hi", "pack") or not isinstance(instruction.operands[0], Register):
        return False
    return instruction.opcode in ("mov", "add", "sub", "mul", "mad", "shl", "cvt", "cvta")


class Strides:
    def __init__(self, divergence: Divergence) -> None:
        self._divergence = divergence
        self._strides: dict[Register, int | None] = {}
        pending = list(divergence.flow.instructions)[::-1]
        while pending:
            instruction = pending.pop()
            if any(divergence.is_varying(each) and each not in self._strides for each in instruction.reads):
                continue
            for register in filter(divergence.is_varying, instruction.writes):
                stride = self._predict(instruction)
                if stride is not None and (
                    abs(stride) > MAX_STRIDE or self._strides.get(register, stride) != stride
                ):
                    stride = None
                if self._strides.get(register, "unknown") != stride:
                    self._strides[register] = stride
                    pending += divergence.readers[register]
        self.addressing = self._find_addressing()
        # Whether one warp probably goes on in memory where the last one ended.
        self.walks_in_order = not any(
            is_barrier(each) or Special("%tid.y") in each.operands for each in divergence.flow.instructions
        )

    def of(self, operand: Operand) -> int | None:
        if isinstance(operand, Address):
            return self.of(operand.base)
        if isinstance(operand, Special) and operand.name.startswith(("%tid", "%lane")):
            return _SPECIAL_STRIDES.get(operand.name)
        if isinstance(operand, Register):
            return self._strides.get(operand) if self._divergence.is_varying(operand) else 0
        if isinstance(operand, Group):
            return 0 if all(self.of(item) == 0 for item in operand.items) else None
        if any(map(self._divergence.is_per_thread, symbols_in(operand))):
            return None
        return 0 if all(self.of(register) == 0 for register in registers_in(operand)) else None

    def _predict(self, instruction: Instruction) -> int | None:
        opcode, sources = instruction.opcode, instruction.operands[1:]
        strides = [self.of(source) for source in sources]
        if opcode == "shfl":
            return (
                0 if instruction.has("bfly") or (instruction.has("idx") and strides[1] == 0) else strides[0]
            )
        if opcode in ("atom", "match", "ldmatrix", "mma"):
            return None
        if opcode == "redux" or all(stride == 0 for stride in strides):
            return 0
        if opcode == "selp":
            return strides[0] if strides[0] == strides[1] else None
        known = [stride for stride in strides if stride is not None]
        if len(known) < len(strides) or not instruction.types or "f" in "".join(instruction.types):
            return None
        if opcode in ("mov", "cvt", "cvta", "add", "or", "xor", "min", "max"):
            return sum(known)
        if opcode in ("sub", "neg", "not"):
            return sum(known[:-1]) - known[-1]
        constants = [self._divergence.constant(source) for source in sources]
        if opcode in ("mul", "mad", "mul24", "mad24") and not instruction.has("hi"):
            product = 0 if known[:2] == [0, 0] else None
            for stride, factor in ((known[0], constants[1]), (known[1], constants[0])):
                if factor is not None:
                    product = stride * signed(factor, WIDTHS[instruction.type])
            return None if product is None else product + sum(known[2:])
        return _of_bits(opcode, known[0], constants[1]) if len(known) > 1 and known[1] == 0 else None

    def _find_addressing(self) -> set[Register]:
        """The varying registers from which addresses with a stride are computed."""
        accesses = (each for each in self._divergence.flow.instructions if each.opcode in ("ld", "ldu", "st"))
        addresses = (
            operand for each in accesses for operand in each.operands if isinstance(operand, Address)
        )
        pending = [register for address in addresses for register in registers_in(address)]
        found = set()
        while pending:
            register = pending.pop()
            if register in found or self._strides.get(register) is None or register.type not in _INTEGERS:
                continue
            if not register.bit & self._divergence.blended:
                found.add(register)
                for writer in filter(is_linear, self._divergence.writers[register]):
                    pending += writer.reads
        return found


_INTEGERS = ("b32", "s32", "u32", "b64", "s64", "u64")


def _of_bits(opcode: str, stride: int, constant: int | None) -> int | None:
    """Of an operation on a value with this stride, and one that is the same in all lanes."""
    span = abs(stride) * HALF
    if opcode in ("div", "rem") and (constant is None or constant >= span):
        return stride if opcode == "rem" else 0
    if constant is None:
        return stride if opcode == "and" else None
    if opcode == "shl":
        return stride << min(constant & 0xFF, 64)
    if opcode in ("shr", "bfe"):
        divisor = 1 << min(constant & 0xFF, 64)
        return 0 if divisor >= span else None if stride % divisor else stride // divisor
    if opcode == "and":
        changing = (span - 1) & -(stride & -stride)
        return {0: 0, changing: stride}.get(constant & changing)
    return None
