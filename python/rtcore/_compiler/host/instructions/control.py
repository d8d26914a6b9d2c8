"""Barriers, calls and the end of a thread."""

from rtcore._compiler.host import abi
from rtcore._compiler.host.abi import BarrierFlag, Site, Stop
from rtcore._compiler.host.bypassing import blocks_past
from rtcore._compiler.host.emitter import Emitter
from rtcore._compiler.host.instructions.registry import handles, required
from rtcore._compiler.host.syntax import Function, Instruction, PtxError, Symbol, Variable, items_of


@handles("bra", "", "uni", "l")
@handles("brx", "", "uni|idx", "sl")
@handles("ret", "", "uni", "")
def _branch(e: Emitter, instruction: Instruction) -> None:
    raise AssertionError("branches become the edges between blocks")


@handles("bar barrier", "", "cta|sync|arrive|aligned", "ss?")
@handles("bar barrier", "u32|pred", "cta|red|popc|and|or|aligned", "dsss?")
def _barrier(e: Emitter, instruction: Instruction) -> None:
    runtime, operands = e.runtime, instruction.operands
    flags = BarrierFlag.ALIGNED if instruction.opcode == "bar" or instruction.has("aligned") else 0
    flags |= BarrierFlag.ARRIVES if instruction.has("arrive") else 0
    reduction = required(instruction, "popc", "and", "or") if instruction.types else ""
    if reduction:
        votes = e.read(operands[-1], "pred").spread().view("i32", 0)
        runtime.set("present", (~votes if reduction == "and" else votes) & e.mask)
        flags, operands = flags | BarrierFlag.VOTES, operands[1:-1]
    numbers = [e.first_lane(e.read(operand, "u32")) for operand in operands]
    runtime.set("barrier", numbers[0])
    runtime.set("expected", numbers[1] if len(numbers) > 1 else e.builder.constant("i32", 0))
    if e.layout.checked:
        _note_bypassed(e)
    e.suspend(Site(Stop.BARRIER, e.place, flags))
    if reduction:
        count = runtime.get("present")
        e.write(
            instruction.operands[0],
            count if reduction == "popc" else count.compare("eq" if reduction == "and" else "ne", 0),
        )


def _note_bypassed(e: Emitter) -> None:
    blocks, waiting = e.divergence.flow.blocks, e.divergence.waiting[e.block.index]
    e.runtime.set("bypassed", e.waiting_at(blocks_past(blocks, e.block, waiting, e.layout.returns)))


@handles("call", "", "uni", "csc")
def _call(e: Emitter, instruction: Instruction) -> None:
    """The backend makes the call, and copies the arguments from one frame in local memory to the other."""
    results, callee, arguments = instruction.operands
    details = []
    for operand in (*items_of(results), *items_of(arguments)):
        if (
            not isinstance(operand, Symbol)
            or not isinstance(operand.target, Variable)
            or operand.target not in e.locals
        ):
            raise PtxError("the arguments of a call must be parameter variables or registers")
        details += [e.locals[operand.target], operand.target.size]
    if isinstance(callee, Symbol):
        if not isinstance(function := callee.target, Function):
            raise PtxError(f"{callee.target.name} is not a function")
        if (len(function.results), len(function.parameters)) != (
            len(items_of(results)),
            len(items_of(arguments)),
        ):
            raise PtxError(f"a call of {function.name} has the wrong number of arguments or results")
    e.builder.store(e.runtime.context.at(abi.CONTEXT_EXCHANGE), e.read(callee, "u64").spread(), 64)
    site = Site(Stop.CALL, e.place, size=len(items_of(results)), details=tuple(details))
    if isinstance(callee, Symbol) and callee.target.name == "__assertfail":
        return _end(e, site)
    if e.layout.checked:  # the function may have a barrier
        _note_bypassed(e)
    e.suspend(site)


def _end(e: Emitter, site: Site) -> None:
    e.runtime.set("waiting", e.builder.constant("i32", 0))
    e.fail(site)
    e.builder.go_on(e.builder.name("unreached"))


@handles("trap brkpt", "", "", "")
def _trap(e: Emitter, instruction: Instruction) -> None:
    _end(e, Site(Stop.TRAP if instruction.opcode == "trap" else Stop.BREAKPOINT, e.place))


@handles("exit", "", "", "")
def _exit(e: Emitter, instruction: Instruction) -> None:
    """In a kernel it is a branch. Here the backend resumes the function without these lanes."""
    e.suspend(Site(Stop.EXIT, e.place))


@handles("nanosleep", "u32", "", "s")
def _sleep(e: Emitter, instruction: Instruction) -> None:
    """The block's other threads run meanwhile."""
    durations = e.read(instruction.operands[0], "u32").resize(64).spread()
    e.builder.store(e.runtime.context.at(abi.CONTEXT_EXCHANGE), durations, 64)
    e.suspend(Site(Stop.SLEEP, e.place))
