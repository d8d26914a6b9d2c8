"""Where a warp's lanes may part, and which registers may then differ between them.

A warp runs the earliest block that any of its lanes has reached. The other lanes wait at later blocks, so
lanes that part at a branch meet again by themselves.
"""

from collections import defaultdict

from rtcore._compiler.host.flow import Block, Flow, bits_of, members
from rtcore._compiler.host.syntax import (
    Immediate,
    Instruction,
    Operand,
    Register,
    Special,
    Symbol,
    Variable,
    items_of,
    symbols_in,
)

WARP_OPERATIONS = ("shfl", "vote", "match", "redux")
MATRIX_OPERATIONS = ("ldmatrix", "mma", "movmatrix")
_PER_LANE_RESULTS = ("shfl", "match", "redux", "atom", *MATRIX_OPERATIONS)
_PER_LANE_SPECIALS = ("%tid", "%lane")
_POLLING_LOADS = ("volatile", "relaxed", "acquire", "cv", "mmio")


def is_barrier(instruction: Instruction) -> bool:
    return instruction.opcode in ("bar", "barrier") and not instruction.has("warp")


def is_warp_operation(instruction: Instruction) -> bool:
    """Whether it waits for the lanes that its last operand names."""
    return instruction.opcode in WARP_OPERATIONS or (instruction.opcode == "bar" and instruction.has("warp"))


def always_suspends(instruction: Instruction) -> bool:
    return instruction.opcode == "call" or _waits(instruction)


def _waits(instruction: Instruction) -> bool:
    return instruction.opcode == "nanosleep" or is_barrier(instruction)


class Divergence:
    """Sets of registers and of blocks are integers, with one bit for each."""

    def __init__(self, flow: Flow, ends_thread: set[Instruction]) -> None:
        self.flow = flow
        self._is_kernel = flow.body.function.is_kernel
        self.readers: dict[Register, list[Instruction]] = defaultdict(list)
        self.writers: dict[Register, list[Instruction]] = defaultdict(list)
        for instruction in flow.instructions:
            for register in instruction.reads:
                self.readers[register].append(instruction)
            for register in instruction.writes:
                self.writers[register].append(instruction)
        # Registers that never change and cost nothing to compute again are not kept between blocks.
        self.recomputed: dict[Register, Instruction] = {}
        self._find_recomputed()
        flow.find_live_registers(bits_of(self.recomputed))

        self.varying = 0
        self.blended = 0  # written by some lanes while others still need the old value
        self.waiting = [0] * len(flow.blocks)  # for each block, where other lanes may wait while it runs
        self.needed_by_waiting = [0] * len(flow.blocks)
        self._find_varying()

        self.polling = {loop.blocks[-1] for loop in flow.loops if self._polls(loop.blocks, ends_thread)}
        self.resident = self._find_resident(ends_thread)
        # Whether some lanes of a warp may have to run on without the others.
        self.may_split = not self._is_kernel or any(self._splits(block, ends_thread) for block in flow.blocks)

    def is_varying(self, register: Register) -> bool:
        return bool(self.varying & register.bit)

    def is_per_thread(self, symbol: Symbol) -> bool:
        """Whether each thread has its own copy of what a symbol names."""
        target = symbol.target
        if not isinstance(target, Variable) or target.space not in ("local", "param"):
            return False
        return not (self._is_kernel and target in self.flow.body.function.parameters)

    def _find_recomputed(self) -> None:
        depths: dict[Register, int] = {}
        for instruction in self.flow.instructions:
            target = instruction.operands[0] if instruction.operands else None
            if not isinstance(target, Register) or self.writers[target] != [instruction]:
                continue
            source = instruction.operands[-1]
            if instruction.opcode == "ld":
                symbols = symbols_in(source)
                fixed = instruction.space == "param" and bool(symbols) and not self.is_per_thread(symbols[0])
            else:
                fixed = instruction.opcode in ("mov", "cvta") and not _is_clock(source)
            depth = 1 + max((depths.get(register, 99) for register in instruction.reads), default=0)
            if fixed and depth <= 4:
                depths[target], self.recomputed[target] = depth, instruction

    def constant(self, operand: Operand) -> int | None:
        """The integer that an operand always is, if there is one."""
        while isinstance(operand, Register) and (writer := self.recomputed.get(operand)):
            if writer.opcode != "mov":
                return None
            operand = writer.operands[1]
        return operand.value if isinstance(operand, Immediate) and operand.type == "s64" else None

    def is_broadcast(self, instruction: Instruction) -> bool:
        """Whether it is a shuffle in which the whole warp reads one fixed lane."""
        if instruction.opcode != "shfl" or not instruction.has("idx"):
            return False
        lane, limits, named = map(self.constant, instruction.operands[2:])
        return lane is not None and limits == 31 and named in (-1, 0xFFFFFFFF)

    def _differs_by_itself(self, instruction: Instruction) -> bool:
        if instruction.opcode in _PER_LANE_RESULTS:
            return not self.is_broadcast(instruction)
        if instruction.opcode == "ld" and instruction.space == "local":
            return True
        return any(
            (isinstance(operand, Special) and operand.name.startswith(_PER_LANE_SPECIALS))
            or any(map(self.is_per_thread, symbols_in(operand)))
            for whole in instruction.operands
            for operand in items_of(whole)
        ) or (instruction.opcode == "ld" and instruction.space == "param" and not self._is_kernel)

    def _spread(self, registers: list[Register]) -> None:
        while registers:
            register = registers.pop()
            if self.varying & register.bit:
                continue
            self.varying |= register.bit
            for reader in self.readers[register]:
                if is_barrier(reader) or self.is_broadcast(reader):
                    continue
                # A vote gives all lanes one answer, unless they name different masks.
                if reader.opcode != "vote" or reader.operands[-1] is register:
                    registers += reader.writes

    def _find_varying(self) -> None:
        blocks, registers = self.flow.blocks, self.flow.body.registers
        sources = filter(self._differs_by_itself, self.flow.instructions)
        self._spread([register for instruction in sources for register in instruction.writes])
        while True:
            self._find_waiting()
            for block in blocks:
                for index in members(self.waiting[block.index]):
                    self.needed_by_waiting[block.index] |= blocks[index].live_in
                self.blended |= block.written & self.needed_by_waiting[block.index]
            if not self.blended & ~self.varying:
                return
            self._spread([registers[index] for index in members(self.blended & ~self.varying)])

    def _find_waiting(self) -> None:
        changed = True
        while changed:
            changed = False
            for block in self.flow.blocks:
                targets = [1 << target.index for target in block.successors]
                if block.condition and self.is_varying(block.condition):
                    targets = [sum(targets)]
                for reached in targets or [0]:
                    pending = self.waiting[block.index] | reached
                    for index in members(pending):
                        later = pending >> (index + 1) << (index + 1)
                        if later & ~self.waiting[index]:
                            self.waiting[index] |= later
                            changed |= index <= block.index

    def _polls(self, blocks: list[Block], ends_thread: set[Instruction]) -> bool:
        """Whether a loop may be waiting for another thread of the block."""
        conditions = {block.condition for block in blocks}
        body = [each for block in blocks for each in block.instructions]
        changed = bits_of(register for each in body for register in each.writes) & ~bits_of(self.recomputed)
        stores = any(each.opcode in ("st", "atom", "red") for each in body)

        def reads_again(load: Instruction) -> bool:
            """A compiler hoists such a load, unless it was told not to or a store may alias."""
            mutable = load.space in ("", "global", "shared") and not load.has("nc")
            return mutable and not bits_of(load.reads) & changed and (load.has("cg") or not stores)

        return any(
            (each.opcode == "ld" and (each.has(*_POLLING_LOADS) or reads_again(each)))
            or each.opcode in ("membar", "fence", "nanosleep")
            or (each.opcode == "atom" and any(self.readers[r] or r in conditions for r in each.writes))
            or (each.opcode == "call" and each not in ends_thread)
            for each in body
        )

    def _splits(self, block: Block, ends_thread: set[Instruction]) -> bool:
        if any(each.opcode == "call" and each not in ends_thread for each in block.instructions):
            return True
        waits = any(_waits(each) or is_warp_operation(each) for each in block.instructions)
        return bool(self.waiting[block.index]) and (waits or block in self.polling)

    def _find_resident(self, ends_thread: set[Instruction]) -> int:
        """The registers that live in the frame, since saving them at each barrier would cost more."""
        crossing, suspending = 0, set()
        for block in self.flow.blocks:
            live = block.live_out | (block.condition.bit if block.condition else 0)
            for instruction in reversed(block.instructions):
                if always_suspends(instruction) and instruction not in ends_thread:
                    crossing |= live
                    suspending.add(block)
                live = live & ~bits_of(instruction.writes) | bits_of(instruction.reads)
        for loop in self.flow.loops:
            if suspending.isdisjoint(loop.blocks):
                for block in loop.blocks:
                    crossing &= ~block.written
        return crossing


def _is_clock(operand: Operand) -> bool:
    return isinstance(operand, Special) and operand.name.startswith(("%clock", "%globaltimer"))
