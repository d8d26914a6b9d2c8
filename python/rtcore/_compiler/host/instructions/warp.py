"""Operations among the lanes of a warp."""

from rtcore._compiler.host import abi
from rtcore._compiler.host.abi import Service, Site, Stop
from rtcore._compiler.host.emitter import Emitter
from rtcore._compiler.host.instructions.registry import handles, required
from rtcore._compiler.host.ir import WARP, Value
from rtcore._compiler.host.syntax import Instruction, PtxError, items_of

# In the order of the backend's table.
_COLLECTIONS = ("any", "add", "and", "or", "xor", "min.u32", "max.u32", "min.s32", "max.s32")


def _exchange(e: Emitter, instruction: Instruction, value: Value) -> tuple[Value, Value]:
    """Waits for the lanes that the instruction names. Gives their values, and a mask of those that came."""
    present = e.mask
    if not e.converged:
        builder, context = e.builder, e.runtime.context
        builder.store(context.at(abi.CONTEXT_EXCHANGE), value.bits.resize(64).spread(), 64)
        builder.store(context.at(abi.CONTEXT_MEMBERS), e.read(instruction.operands[-1], "b32").spread(), 64)
        e.suspend(Site(Stop.WARP, e.place))
        exchanged = builder.load(context.at(abi.CONTEXT_EXCHANGE), "i64", WARP, 64)
        value, present = exchanged.resize(value.width).view(value.type), e.runtime.get("present")
    else:
        e.check_order(0, e.read(instruction.operands[-1], "b32"))
    return value, present


@handles("bar", "", "warp|sync", "s")
def _synchronize(e: Emitter, instruction: Instruction) -> None:
    required(instruction, "warp")
    _exchange(e, instruction, e.builder.constant("i32", 0))


@handles("activemask", "b32", "", "d")
def _active_mask(e: Emitter, instruction: Instruction) -> None:
    e.write(instruction.operands[0], e.mask)


@handles("vote", "pred|b32", "sync|all|any|uni|ballot", "dss")
def _vote(e: Emitter, instruction: Instruction) -> None:
    votes, present = _exchange(e, instruction, e.read(instruction.operands[1], "pred"))
    voters = e.read(instruction.operands[2], "b32") & present
    ballot = voters & votes.spread().view("i32", 0)
    nobody, everybody = ballot.compare("eq", 0), ballot.compare("eq", voters)
    results = {"ballot": ballot, "any": ~nobody, "all": everybody, "uni": nobody | everybody}
    e.write(instruction.operands[0], results[required(instruction, *results)])


@handles("match", "b32|b64", "sync|any|all", "Dss")
@handles("redux", "[bsu]32", "sync|add|min|max|and|or|xor", "Dss")
def _collect(e: Emitter, instruction: Instruction) -> None:
    targets = items_of(instruction.operands[0])
    operation = "any"
    if instruction.opcode == "redux":
        operation = required(instruction, "add", "and", "or", "xor", "min", "max")
        operation += f".{instruction.type.replace('b', 'u')}" if operation in ("min", "max") else ""
    values, present = _exchange(e, instruction, e.read(instruction.operands[1], instruction.type))
    named = e.read(instruction.operands[2], "b32") & present
    e.runtime.call(Service.COLLECT, _COLLECTIONS.index(operation), e.mask, [values, named])
    results = [e.runtime.row(1, 32)]
    if instruction.has("all"):
        same = results[0].compare("eq", named)
        results = [same.select(named, 0), same]
    if not 1 <= len(targets) <= len(results):
        raise PtxError(f"{instruction.name} has the wrong number of results")
    for target, result in zip(targets, results, strict=False):
        e.write(target, result)


@handles("shfl", "b32", "sync|up|down|bfly|idx", "Dssss")
def _shuffle(e: Emitter, instruction: Instruction) -> None:
    targets, mode = items_of(instruction.operands[0]), required(instruction, "up", "down", "bfly", "idx")
    if not 1 <= len(targets) <= 2:
        raise PtxError("shfl has one or two results")
    values, present = _exchange(e, instruction, e.read(instruction.operands[1], "b32"))
    values = present.view("i1", WARP).select(values, 0)
    amount, limits = (e.read(operand, "b32") for operand in instruction.operands[2:4])
    if e.divergence.is_broadcast(instruction):
        result, valid = values.lane(amount & 31), e.builder.constant("i1", 1)
    elif amount.constant is not None and limits.constant is not None:
        sources = [
            _constant_source(mode, lane, amount.constant & 31, limits.constant) for lane in range(WARP)
        ]
        result = values.shuffle([lane if source is None else source for lane, source in enumerate(sources)])
        valid = e.builder.vector("i1", [int(source is not None) for source in sources])
    else:
        lane, amount, segment = e.runtime.lane_numbers(), amount & 31, limits >> 8 & 31
        bound = lane & segment | limits & 31 & ~segment
        wanted = {"up": lane - amount, "down": lane + amount, "bfly": lane ^ amount}.get(mode)
        wanted = wanted or lane & segment | amount & ~segment
        valid = wanted.compare("sge" if mode == "up" else "sle", bound)
        result = _permute(e, values, valid.select(wanted, lane))
    for target, value in zip(targets, (result, valid), strict=False):
        e.write(target, value)


def _constant_source(mode: str, lane: int, amount: int, limits: int) -> int | None:
    segment = limits >> 8 & 31
    bound = lane & segment | limits & 31 & ~segment
    sources = {"up": lane - amount, "down": lane + amount, "bfly": lane ^ amount}
    source = sources.get(mode, lane & segment | amount & ~segment)
    return source if (source >= bound if mode == "up" else source <= bound) else None


def _permute(e: Emitter, values: Value, sources: Value) -> Value:
    """LLVM has no portable form of a shuffle by indices that are not constant."""
    builder, features = e.builder, e.layout.features
    if "avx512f" in features:
        low, high = values.part(0, 16), values.part(16, 16)
        first, second = (
            builder.intrinsic("x86.avx512.vpermi2var.d.512", "i32", 16, low, sources.part(start, 16), high)
            for start in (0, 16)
        )
        return first.join(second)
    if "avx2" in features:
        quarters = []
        for start in range(0, WARP, 8):
            wanted = sources.part(start, 8)
            a, b, c, d = (
                builder.intrinsic("x86.avx2.permd", "i32", 8, values.part(each, 8), wanted)
                for each in range(0, WARP, 8)
            )
            odd = (wanted << 28).compare("slt", 0)
            quarters.append((wanted << 27).compare("slt", 0).select(odd.select(d, c), odd.select(b, a)))
        return quarters[0].join(quarters[1]).join(quarters[2].join(quarters[3]))
    table, indices = e.runtime.rows, e.runtime.rows.at(abi.ROW_BYTES)
    builder.store(table, values, 64)
    builder.store(indices, sources, 64)

    def fetch(lane: Value) -> None:
        source = builder.load(indices.at(lane * 4), "i32")
        builder.store(indices.at(lane * 4), builder.load(table.at(source.resize(64) * 4), "i32"))

    builder.for_each_lane(e.mask, fetch)
    return builder.load(indices, "i32", WARP, 64)
