"""One test, ahead of a stretch of instructions, of whether the warp is whole and its addresses are regular.

The stretch is then written a second time with no branch and no mask, so that LLVM can keep its values in
machine registers and fold its loads into arithmetic.
"""

from rtcore._compiler.host.emitter import Emitter
from rtcore._compiler.host.flow import bits_of
from rtcore._compiler.host.instructions import memory
from rtcore._compiler.host.ir import Value
from rtcore._compiler.host.syntax import Address, Instruction, registers_in

# These have no effect, so they can also run early.
_ADDRESS_ARITHMETIC = frozenset(
    "mov cvt cvta add sub mul mad neg min max shl shr and or xor not bfe bfi setp selp".split()  # noqa: SIM905
)
# With fewer accesses than one in so many instructions, the copy gains too little for its time to compile.
_SPARSEST = 16


def conditions(e: Emitter, body: list[Instruction]) -> list[Value]:
    """What the accesses in `body` would test. Empty if a second copy is not worth having."""
    accesses = {each: address for each in body if (address := _predicted_address(e, each))}
    if e.layout.checked or len(accesses) < 2 or len(accesses) * _SPARSEST < len(body):
        return []
    needed, early = 0, set()
    for instruction in reversed(body):
        if needed & (written := bits_of(instruction.writes)) and instruction.opcode in _ADDRESS_ARITHMETIC:
            early.add(instruction)
            needed = needed & ~written | bits_of(instruction.reads)
        elif instruction in accesses:
            needed |= bits_of(registers_in(accesses[instruction]))
    found, unknown = {}, 0
    with e.registers.undoing_writes():
        for instruction in body:
            if instruction in accesses and not unknown & bits_of(registers_in(accesses[instruction])):
                e.place = instruction.place
                if regular := memory.access_of(e, instruction).regular:
                    found[regular.text] = regular
            if instruction in early and not unknown & bits_of(instruction.reads):
                e.emit(instruction)
                unknown &= ~bits_of(instruction.writes)
            else:
                unknown |= bits_of(instruction.writes)
    return list(found.values())


def _predicted_address(e: Emitter, instruction: Instruction) -> Address | None:
    if instruction.opcode not in ("ld", "ldu", "st"):
        return None
    address = instruction.operands[instruction.opcode != "st"]
    assert isinstance(address, Address)
    return address if address.base in e.strides.addressing else None
