"""A function's basic blocks, in the order in which a warp runs them, and the registers live in each."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from rtcore._compiler.host.syntax import (
    Body,
    Immediate,
    Instruction,
    Label,
    Negated,
    Place,
    PtxError,
    Register,
    registers_in,
)
from rtcore._compiler.host.tokens import MAX_NESTING

MAX_BLOCKS = 20_000


@dataclass(eq=False, slots=True)
class Block:
    instructions: list[Instruction] = field(default_factory=list)
    condition: Register | None = None
    # With a condition, where the lanes go for which it is true, and then the rest. None ends the function.
    targets: "list[Block | None]" = field(default_factory=list)
    place: Place | None = None  # of the branch on that condition
    index: int = 0
    live_in: int = 0
    live_out: int = 0
    written: int = 0

    @property
    def successors(self) -> "list[Block]":
        return [target for target in self.targets if target]


@dataclass(eq=False, slots=True)
class Loop:
    blocks: list[Block]  # the last is the only one that jumps back, so that lanes meet on each turn


def members(bits: int) -> Iterator[int]:
    """The positions of an integer's set bits, rising."""
    while bits:
        lowest = bits & -bits
        yield lowest.bit_length() - 1
        bits ^= lowest


def bits_of(registers: Iterable[Register]) -> int:
    bits = 0
    for register in registers:
        bits |= register.bit
    return bits


class Flow:
    """Blocks come after those that jump to them, loops aside, and a loop's blocks are together.

    No instruction has a guard any more: a guarded one is a block that the other lanes jump past.
    """

    def __init__(self, body: Body, ends_thread: Iterable[Instruction]) -> None:
        self.body = body
        self.loops: list[Loop] = []
        entry = _Splitter(body, set(ends_thread)).entry
        self.blocks = self._order(_reachable(entry), 0)
        for index, block in enumerate(self.blocks):
            block.index = index

    @property
    def instructions(self) -> Iterator[Instruction]:
        return (instruction for block in self.blocks for instruction in block.instructions)

    def find_live_registers(self, ignored: int) -> None:
        exposed = {}
        for block in self.blocks:
            live = block.condition.bit if block.condition else 0
            for instruction in reversed(block.instructions):
                written = bits_of(instruction.writes)
                block.written |= written & ~ignored
                live = live & ~written | bits_of(instruction.reads)
            exposed[block] = live & ~ignored
        changed = True
        while changed:
            changed = False
            for block in reversed(self.blocks):
                for successor in block.successors:
                    block.live_out |= successor.live_in
                live = exposed[block] | block.live_out & ~block.written
                changed |= live != block.live_in
                block.live_in = live

    def _order(self, blocks: list[Block], depth: int, header: Block | None = None) -> list[Block]:
        """`blocks` are sorted as in the text. Jumps to `header` do not count."""
        if depth > MAX_NESTING:
            raise PtxError(f"loops are nested deeper than the limit of {MAX_NESTING}")
        inside = set(blocks)
        edges = {
            block: [to for to in block.successors if to in inside and to is not header] for block in blocks
        }
        ordered: list[Block] = []
        for component in _sorted_components(header or blocks[0], edges):
            if len(component) == 1 and component[0] not in edges[component[0]]:
                ordered += component
                continue
            first, latch = component[0], Block()
            for block in component:
                block.targets = [latch if target is first else target for target in block.targets]
            latch.targets = [first]
            loop = Loop([*self._order(component, depth + 1, first), latch])
            self.loops.append(loop)
            ordered += loop.blocks
        return ordered


def _sorted_components(entry: Block, edges: dict[Block, list[Block]]) -> list[list[Block]]:
    """The strongly connected components in topological order, each beginning with a block that enters it."""
    components = _strong_components(entry, edges)
    number = {block: index for index, component in enumerate(components) for block in component}
    following: list[list[int]] = []
    heights: list[int] = []
    unmet = [0] * len(components)
    for index, component in enumerate(components):
        following.append(sorted({number[to] for block in component for to in edges[block]} - {index}))
        heights.append(1 + max((heights[each] for each in following[index]), default=0))
        for each in following[index]:
            unmet[each] += 1
    # Taking the shortest way first keeps few groups of lanes waiting, as in a long chain of else-ifs.
    ready, ordered = [number[entry]], []
    while ready:
        index = ready.pop()
        ordered.append(components[index])
        for each in sorted(following[index], key=lambda each: -heights[each]):
            unmet[each] -= 1
            if not unmet[each]:
                ready.append(each)
    return ordered


def _strong_components(entry: Block, edges: dict[Block, list[Block]]) -> list[list[Block]]:
    """Tarjan's algorithm, without recursion. A component comes before those that lead to it."""
    found, lowest, done = {entry: 0}, {entry: 0}, set()
    stack, path, components = [entry], [(entry, iter(edges[entry]), 0)], []
    while path:
        block, successors, start = path[-1]
        if (successor := next(successors, None)) is not None:
            if successor not in found:
                found[successor] = lowest[successor] = len(found)
                path.append((successor, iter(edges[successor]), len(stack)))
                stack.append(successor)
            elif successor not in done:
                lowest[block] = min(lowest[block], found[successor])
            continue
        path.pop()
        if path:
            lowest[path[-1][0]] = min(lowest[path[-1][0]], lowest[block])
        if lowest[block] == found[block]:
            components.append(stack[start:])
            done.update(stack[start:])
            del stack[start:]
    return components


def _reachable(entry: Block) -> list[Block]:
    """Also makes each jump to an empty block go where that one goes."""
    blocks, seen = [entry], {entry}
    for block in blocks:
        block.targets = [_skip_empty(target) for target in block.targets]
        if block.condition and block.targets[0] is block.targets[1]:
            block.condition, block.targets = None, block.targets[:1]
        for successor in block.successors:
            if successor not in seen:
                seen.add(successor)
                blocks.append(successor)
    if len(blocks) > MAX_BLOCKS:
        raise PtxError(f"a function has more than the limit of {MAX_BLOCKS} basic blocks")
    return blocks


def _skip_empty(block: Block | None) -> Block | None:
    for _ in range(16):  # an empty loop never ends
        if block is None or block.instructions or len(block.targets) != 1:
            break
        block = block.targets[0]
    return block


class _Splitter:
    def __init__(self, body: Body, ends_thread: set[Instruction]) -> None:
        self._body = body
        self._labelled = {label: Block() for label in body.statements if isinstance(label, Label)}
        self.entry = self._current = Block()
        # The guard of the current block, and where the lanes wait for which it is false.
        guard: Register | Negated | None = None
        join = Block()
        for statement in body.statements:
            if guard and (isinstance(statement, Label) or statement.guard != guard or self._changed(guard)):
                self._go_on_in(join)
                guard = None
            if isinstance(statement, Label):
                self._go_on_in(self._labelled[statement])
                continue
            if statement.guard and not guard:
                guard, guarded, join = statement.guard, Block(), Block()
                self._current.condition, self._current.place = registers_in(guard)[0], statement.place
                self._current.targets = [join, guarded] if isinstance(guard, Negated) else [guarded, join]
                self._current = guarded
            self._add(statement, statement in ends_thread)

    def _changed(self, guard: Register | Negated) -> bool:
        return any(registers_in(guard)[0] in last.writes for last in self._current.instructions[-1:])

    def _go_on_in(self, block: Block) -> None:
        self._current.targets = [block]
        self._current = block

    def _add(self, instruction: Instruction, ends_thread: bool) -> None:
        opcode, block = instruction.opcode, self._current
        if opcode == "bra":
            block.targets = [self._target(instruction.operands[0], instruction.place)]
        elif opcode == "brx":
            index, table = instruction.operands
            if not isinstance(table, Label) or not table.targets or not isinstance(index, Register):
                raise PtxError("brx.idx needs a register and a list of labels", instruction.place)
            targets = [self._target(label, instruction.place) for label in table.targets]
            block.targets = [self._search(index, targets, 0, instruction.place)]
        elif opcode == "ret" or (opcode == "exit" and self._body.function.is_kernel):
            block.targets = [None]
        else:
            block.instructions.append(instruction)
            if not ends_thread:
                return
        self._current = Block()

    def _target(self, label: object, place: Place) -> Block:
        if not isinstance(label, Label) or label not in self._labelled:
            raise PtxError("a branch must go to the label of an instruction", place)
        return self._labelled[label]

    def _search(self, index: Register, targets: list[Block], first: int, place: Place) -> Block:
        """A jump table as a binary search."""
        if len(set(targets)) == 1:
            return targets[0]
        half, below = len(targets) // 2, self._body.add_register("", "pred")
        test = Instruction("setp", ("lt", "u32"), (below, index, Immediate(first + half)), place)
        test.reads, test.writes = (index,), (below,)
        lower = self._search(index, targets[:half], first, place)
        return Block([test], below, [lower, self._search(index, targets[half:], first + half, place)])
