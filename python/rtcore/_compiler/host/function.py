"""Translates one function into LLVM IR that runs a warp: a register is a vector, or a scalar if it can be."""

from typing import NamedTuple

from rtcore._compiler.host import abi, instructions, speculation
from rtcore._compiler.host.abi import Site, Stop
from rtcore._compiler.host.divergence import MATRIX_OPERATIONS, Divergence, always_suspends, is_warp_operation
from rtcore._compiler.host.emitter import Emitter
from rtcore._compiler.host.flow import Block, Flow, bits_of, members
from rtcore._compiler.host.ir import WARP, Value
from rtcore._compiler.host.layout import Layout
from rtcore._compiler.host.origins import Origins
from rtcore._compiler.host.syntax import Body, Immediate, Instruction, PtxError, Register, Symbol

# A loop that may be waiting for another thread lets the others run after this many turns. A loop around
# atomicCAS takes at most 32 if only the warp's own lanes compete, and those should stay together.
_TURNS_BEFORE_YIELD = 48
_SHORT_KERNEL = 100  # instructions


class Routine(NamedTuple):
    text: str
    frame_bytes: int
    local_bytes: int
    formals: tuple[int, ...]  # the offset and size in local memory of each result and parameter


def analyze(body: Body) -> Divergence:
    """Refuses any instruction that can be reached and is not supported."""
    carry = body.add_register("the carry flag", "pred")
    problems = {}
    for instruction in body.instructions:
        try:
            instructions.prepare(instruction, carry)
        except PtxError as error:
            error.place = instruction.place
            problems[instruction] = error
    for instruction, problem in problems.items():
        if instruction.opcode in instructions.BRANCHES:
            raise problem
    ends_thread = set(filter(_ends_thread, set(body.instructions) - problems.keys()))
    flow = Flow(body, ends_thread)
    reached = set(flow.instructions)
    for instruction, problem in problems.items():
        if instruction in reached:
            raise problem
    return Divergence(flow, ends_thread)


def _ends_thread(instruction: Instruction) -> bool:
    if instruction.opcode == "call":
        callee = instruction.operands[1]
        return isinstance(callee, Symbol) and callee.target.name == "__assertfail"
    return instruction.opcode in ("trap", "brkpt", "exit")


def translate(divergence: Divergence, layout: Layout, origins: Origins | None, name: str) -> Routine:
    general = _Translator(divergence, layout, origins, whole_warps=False)
    general.write_blocks()
    function, frame_bytes = general.function, general.frame.nbytes
    if _is_worth_specializing(general):
        special, symbol = _Translator(divergence, layout, origins, whole_warps=True), f"{name}.whole_warps"
        special.write_blocks()
        text = special.definition(symbol) + "\n" + general.definition(name, for_whole_warps=symbol)
        frame_bytes = max(frame_bytes, special.frame.nbytes)
    else:
        text = general.definition(name)
    formals = [] if function.is_kernel else [*function.results, *function.parameters]
    places = tuple(number for each in formals for number in (general.locals[each], each.size))
    return Routine(text, frame_bytes, general.local_bytes, places)


def _is_worth_specializing(general: Emitter) -> bool:
    """A short kernel spends much of its time on indices, which are simpler if a block's rows are whole warps.

    It must never be suspended, since the backend knows one layout of its frame.
    """
    is_short = sum(1 for _ in general.divergence.flow.instructions) <= _SHORT_KERNEL
    can_be = general.function.is_kernel and not general.resumptions and not general.layout.checked
    return can_be and is_short and bool(general.strides.addressing)


class _Translator(Emitter):
    def __init__(
        self, divergence: Divergence, layout: Layout, origins: Origins | None, whole_warps: bool
    ) -> None:
        super().__init__(divergence, layout, origins, whole_warps)
        self._mask = self.frame.slot("i32")
        self._turns = self.frame.slot("i32", resident=True)  # a call in the loop suspends the function
        self._dispatchers: dict[tuple[int, bool], str] = {}
        self._unwritten: list[tuple[int, bool]] = []

    def write_blocks(self) -> None:
        for block in self.divergence.flow.blocks:
            self._block(block)
        while self._unwritten:
            self._dispatcher(*self._unwritten.pop())
        self._finish()
        self._start()

    def definition(self, name: str, for_whole_warps: str = "") -> str:
        """`for_whole_warps` names a version to call instead where it applies."""
        builder = self.builder
        rest, builder.lines = builder.lines, []
        self._entry(for_whole_warps)
        extent = f" dereferenceable({self.frame.nbytes})" if self.frame.nbytes else ""
        head = (
            f'define internal i32 @"{name}"('
            f"ptr noalias align 64 dereferenceable({abi.CONTEXT_BYTES}) %context, "
            f"ptr noalias align 64{extent} %frame, i32 %site) #0 {{"
        )
        return "\n".join([head, builder.lines[0], *builder.allocations, *builder.lines[1:], *rest, "}"])

    def emit(self, instruction: Instruction) -> None:
        outer, self.place = self.place, instruction.place
        try:
            instructions.emit(self, instruction)
        except PtxError as error:
            error.place = error.place or instruction.place
            raise
        if instruction.writes and instruction.writes[0] in self.divergence.recomputed:
            self.place = outer

    # The ends of the function

    def _clear_slots(self) -> None:
        for slot in self.frame.private:
            self.frame.store(slot, self.builder.zero(slot.type, slot.lanes))

    def _entry(self, for_whole_warps: str) -> None:
        builder = self.builder
        builder.begin("entry")
        if for_whole_warps:
            builder.branch((self.runtime.get("ntid.x") & (WARP - 1)).compare("eq", 0), "delegate", "go_on")
            with builder.side_path("delegate"):
                site = builder.emit(
                    f'tail call i32 @"{for_whole_warps}"(ptr %context, ptr %frame, i32 0)', "i32"
                )
                builder.emit(f"ret {site}")
            builder.go_on("go_on")
        self._clear_slots()
        self.runtime.move_to(self.runtime.get("warp"), self.runtime.get("ctaid.x"))
        cases = " ".join(f"i32 {site}, label %{label}" for site, label in self.resumptions.items())
        builder.emit(f"switch i32 %site, label %start [{cases}]")

    def _start(self) -> None:
        self.builder.begin("start")
        self._clear_slots()
        if self.divergence.polling:
            self.frame.store(self._turns, self.builder.constant("i32", 0))
        if self.whole_warps:
            self._enter(0, self.builder.constant("i32", -1))
        elif self.function.is_kernel:
            self._enter(0, self.runtime.warp_field(abi.WARP_LANES))
        else:
            self._enter(0, self.runtime.get("active"))

    def _finish(self) -> None:
        builder, runtime = self.builder, self.runtime
        builder.begin("finish")
        if self.function.is_kernel:
            warp, block_x = runtime.fixed("warp"), runtime.fixed("ctaid.x")
            builder.branch(warp.compare("ne", runtime.fixed("last_warp")), "next_warp", "block_done")
            with builder.side_path("next_warp"):
                runtime.move_to(warp.at(abi.WARP_BYTES), block_x)
                builder.jump("start")
            builder.go_on("block_done")
            builder.branch(block_x.compare("ne", runtime.fixed("last_x")), "next_block", "all_done")
            with builder.side_path("next_block"):
                runtime.move_to(runtime.fixed("first_warp"), block_x + 1)
                builder.jump("start")
            builder.go_on("all_done")
        builder.emit("ret i32 0")
        builder.begin("stopped")
        builder.emit(f"ret i32 {abi.STOPPED}")

    # Blocks

    def _begin(self, label: str) -> None:
        self.builder.begin(label)
        self.registers.paths_meet()
        self.mask = self.frame.load(self._mask)

    def _jump(self, label: str, live: int) -> None:
        self.flush(live)
        self.frame.store(self._mask, self.mask)
        self.builder.jump(label)

    def _block(self, block: Block) -> None:
        self.block = block
        self._begin(f"block{block.index}")
        recomputed = self.divergence.recomputed
        body = [each for each in block.instructions if not (each.writes and each.writes[0] in recomputed)]
        if self.divergence.may_split:
            body = _with_wait_for_matrices(body)
        # The registers that are live before each instruction, and after the last.
        lives = [
            block.live_out
            | (block.condition.bit if block.condition and block.condition not in recomputed else 0)
        ]
        for instruction in reversed(body):
            reads = bits_of(each for each in instruction.reads if each not in recomputed)
            lives.append(lives[-1] & ~bits_of(instruction.writes) | reads)
        lives.reverse()
        position = 0
        while position < len(body):
            if self._may_have_to_wait(body[position]):
                end = _end_of_warp_operations(body, position)
                self._warp_operations(body[position:end], lives[position : end + 1])
            elif self._may_leave(body[position]):
                end = position + 1
                self._run(body[position:end], lives[position:end])
            else:
                end = next((at for at in range(position, len(body)) if self._may_leave(body[at])), len(body))
                self._stretch(body[position:end], lives[position : end + 1])
            position = end
        if block in self.divergence.polling:
            self._yield_sometimes(block.live_out)
        self._leave(block)

    def _run(self, body: list[Instruction], lives: list[int]) -> None:
        for instruction, self.live in zip(body, lives, strict=False):
            self.emit(instruction)

    def _stretch(self, body: list[Instruction], lives: list[int]) -> None:
        builder, mask = self.builder, self.mask
        try:
            conditions = speculation.conditions(self, body)
        except PtxError as error:
            error.place = error.place or self.place
            raise
        if not conditions:
            return self._run(body, lives)
        holds = mask.compare("eq", -1)
        for condition in conditions:
            holds &= condition
        usual, general, after = builder.name("usual"), builder.name("general"), builder.name("after")
        builder.branch(holds, usual, general, likely=True)
        for label, self.mask, self.assumed in (
            (usual, builder.constant("i32", -1), {condition.text for condition in conditions}),
            (general, mask, set()),
        ):
            with builder.side_path(label), self.registers.side_path():
                self._run(body, lives)
                self._jump(after, lives[-1])
        self.registers.flush(0, 0, mask)
        self._begin(after)

    def _may_leave(self, instruction: Instruction) -> bool:
        return (
            always_suspends(instruction) or _ends_thread(instruction) or self._may_have_to_wait(instruction)
        )

    def _may_have_to_wait(self, instruction: Instruction) -> bool:
        if not is_warp_operation(instruction):
            return False
        named = self.divergence.constant(instruction.operands[-1])
        return self.divergence.may_split or named is None or named & 0xFFFFFFFF != 0xFFFFFFFF

    def _warp_operations(self, body: list[Instruction], lives: list[int]) -> None:
        """Writes the instructions twice: for when all the lanes they name are here, and for when not."""
        builder = self.builder
        self.place = body[0].place
        named = self.read(body[0].operands[-1], "b32")
        if named.lanes:
            wrong = named & self.absent_lanes() | ~named & self.runtime.lane_bits()
            wrong = wrong.compare("ne", 0).view("i32", 0) & self.mask
        else:
            wrong = named & self.absent_lanes() | ~named & self.mask
        self.flush(lives[0])
        self.frame.store(self._mask, self.mask)
        together, apart, after = builder.name("together"), builder.name("apart"), builder.name("after")
        builder.branch(wrong.compare("eq", 0), together, apart, likely=True)
        for label, self.converged in ((apart, False), (together, True)):
            self._begin(label)
            self._run(body, lives)
            self._jump(after, lives[-1])
        self._begin(after)

    def _yield_sometimes(self, live: int) -> None:
        builder = self.builder
        turns = self.frame.load(self._turns) + 1
        self.frame.store(self._turns, turns)
        pause, after = builder.name("pause"), builder.name("after")
        builder.branch(turns.compare("ult", _TURNS_BEFORE_YIELD), after, pause, likely=True)
        self._begin(pause)
        self.live = live
        self.frame.store(self._turns, builder.constant("i32", 0))
        self.suspend(Site(Stop.YIELD, self.place))
        self._jump(after, live)
        self._begin(after)

    # From one block to the next

    def _leave(self, block: Block) -> None:
        builder, waiting = self.builder, self.divergence.waiting[block.index]
        condition = self.read(block.condition, "pred") if block.condition else None
        self.flush(block.live_out)
        if condition is None or block.condition is None:
            self._go_to(block.targets[0] if block.targets else None)
        elif not self.divergence.is_varying(block.condition):
            labels = builder.name("then"), builder.name("else")
            builder.branch(condition, *labels)
            for label, target in zip(labels, block.targets, strict=True):
                with builder.side_path(label):
                    self._go_to(target)
        else:
            taken = condition.spread().view("i32", 0)
            for target, lanes in zip(block.targets, (taken, ~taken), strict=True):
                if target:
                    self._park(target, self.mask & lanes)
            pending = waiting | sum(1 << target.index for target in block.successors)
            if None in block.targets:
                builder.jump(self.dispatch(pending))
            else:
                last = max(target.index for target in block.successors)
                builder.jump(self.dispatch(pending & ((2 << last) - 1), certain=True))

    def _park(self, target: Block, lanes: Value) -> None:
        already = self.divergence.waiting[self.block.index] & 1 << target.index
        self.set_waiting(target.index, lanes | self.waiting_at(already))

    def _go_to(self, target: Block | None) -> None:
        """With all the active lanes."""
        waiting = self.divergence.waiting[self.block.index]
        if target is None:
            self.builder.jump(self.dispatch(waiting))
        elif earlier := waiting & ((1 << target.index) - 1):
            self._park(target, self.mask)
            self.builder.jump(self.dispatch(earlier | 1 << target.index, certain=True))
        elif waiting & 1 << target.index:
            self._park(target, self.mask)
            self.builder.jump(self.dispatch(1 << target.index, certain=True))
        else:
            self._enter(target.index, self.mask)

    def _enter(self, index: int, mask: Value) -> None:
        self.frame.store(self._mask, mask)
        self.builder.jump(f"block{index}")

    def dispatch(self, candidates: int, certain: bool = False) -> str:
        """`certain` says that lanes wait at one of them."""
        if not candidates:
            return "finish"
        if (candidates, certain) not in self._dispatchers:
            self._dispatchers[candidates, certain] = self.builder.name("dispatch")
            self._unwritten.append((candidates, certain))
        return self._dispatchers[candidates, certain]

    def _dispatcher(self, candidates: int, certain: bool) -> None:
        builder, index = self.builder, next(members(candidates))
        builder.begin(self._dispatchers[candidates, certain])
        mask, rest = self.waiting_at(1 << index), candidates ^ 1 << index
        self.set_waiting(index, builder.constant("i32", 0))
        if certain and not rest:
            return self._enter(index, mask)
        self.frame.store(self._mask, mask)
        builder.branch(mask.compare("ne", 0), f"block{index}", self.dispatch(rest, certain))


def _with_wait_for_matrices(body: list[Instruction]) -> list[Instruction]:
    """A matrix instruction needs its whole warp, so parts that may have been running apart meet before it."""
    result, has_met = [], False
    for instruction in body:
        if instruction.opcode in MATRIX_OPERATIONS and not has_met:
            result.append(Instruction("bar", ("warp", "sync"), (Immediate(-1),), instruction.place))
            has_met = True
        has_met &= not always_suspends(instruction)
        result.append(instruction)
    return result


def _end_of_warp_operations(body: list[Instruction], start: int) -> int:
    """The position after the last of the warp operations that follow closely and name the same lanes."""
    named, end = body[start].operands[-1], start + 1
    for position in range(start, len(body)):
        instruction = body[position]
        if is_warp_operation(instruction):
            if instruction.operands[-1] != named:
                break
            end = position + 1
        elif position > end + 8 or instruction.opcode in (
            "bar",
            "barrier",
            "call",
            "ld",
            "st",
            "atom",
            "exit",
        ):
            break
        if isinstance(named, Register) and named in instruction.writes:
            break
    return end
