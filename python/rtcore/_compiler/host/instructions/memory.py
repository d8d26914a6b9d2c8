"""Loads, stores, atomics, fences and address spaces."""

from rtcore._compiler.host import abi, linear
from rtcore._compiler.host.abi import AccessFlag, Service
from rtcore._compiler.host.emitter import Emitter
from rtcore._compiler.host.instructions.access import Access, window
from rtcore._compiler.host.instructions.integer import is_signed
from rtcore._compiler.host.instructions.registry import SMALL_FLOAT, handles, listed, required, unsupported
from rtcore._compiler.host.registers import llvm_type
from rtcore._compiler.host.syntax import WIDTHS, Address, Instruction, PtxError, Register, Symbol

_TYPES = f"[bsu](8|16|32|64)|f32|f64|{SMALL_FLOAT}"
_SPACES = "global|shared|shared::cta|local|const|param"
_ORDERS = "weak|volatile|relaxed|acquire|release|acq_rel|mmio|cta|cluster|gpu|sys"
_HINTS = r"ca|cg|cs|lu|cv|nc|wb|wt|L[12]::\w+"
_MODIFIERS = f"{_SPACES}|{_ORDERS}|{_HINTS}|v2|v4"
# In the order of the backend's tables.
_ATOMIC_OPERATIONS = ("add", "min", "max", "and", "or", "xor", "exch", "cas", "inc", "dec")
_ATOMIC_TYPES = ("u16", "u32", "u64", "s32", "s64", "f32", "f64", "f16", "bf16", "f16x2", "bf16x2")


def _count(instruction: Instruction) -> int:
    return int(instruction.choice("v2", "v4")[1:] or 1)


def _is_strong(instruction: Instruction) -> bool:
    """Whether other threads may be using the memory at the same time."""
    return instruction.has("volatile", "relaxed", "acquire", "release", "mmio", "cv")


def _fence(e: Emitter, ordering: str, needed: bool) -> None:
    """A block runs on one host thread, so within it only the compiler has to keep the order."""
    e.builder.emit(f"fence {ordering}" if needed else 'fence syncscope("singlethread") seq_cst')


def access_of(e: Emitter, instruction: Instruction, flags: int = 0) -> Access:
    """Of a load or a store."""
    address = instruction.operands[instruction.opcode != "st"]
    return Access.at(e, address, instruction.space, llvm_type(instruction.type), _count(instruction), flags)


@handles("ld ldu", _TYPES, _MODIFIERS, "Das?")
def _load(e: Emitter, instruction: Instruction) -> None:
    target, address = instruction.operands[:2]
    type, targets = llvm_type(instruction.type), listed(target, _count(instruction))
    assert isinstance(address, Address)
    if isinstance(address.base, Symbol) and address.base.target in e.kernel_parameters:
        start = e.kernel_parameters[address.base.target] + address.offset
        if not 0 <= start <= e.kernel_parameter_bytes:
            raise PtxError(f"{instruction.name} reads outside the kernel's parameters")
        first, step = e.runtime.fixed("params").at(start), WIDTHS[instruction.type] // 8
        values = [e.builder.load_fixed(first.at(index * step), type) for index in range(len(targets))]
    else:
        flags = AccessFlag.ATOMIC | AccessFlag.ACQUIRES if _is_strong(instruction) else 0
        access = access_of(e, instruction, flags)
        unused = [not isinstance(each, Register) or not e.divergence.readers[each] for each in targets]
        if access.site and len(targets) > 1 and any(unused):
            # Compilers widen a load to elements that the source never reads, and those are no mistake.
            if not unused[0]:
                access.check_alignment()
            values = [
                e.builder.zero(type) if skips else access.element(i).load()[0]
                for i, skips in enumerate(unused)
            ]
        else:
            values = access.load()
        if flags:
            _fence(e, "acquire", instruction.has("acquire"))
    for register, value in zip(targets, values, strict=True):
        e.write(register, value, is_signed(instruction.type))


@handles("st", _TYPES, _MODIFIERS, "aSs?")
def _store(e: Emitter, instruction: Instruction) -> None:
    values = [e.read(each, instruction.type) for each in listed(instruction.operands[1], _count(instruction))]
    flags = AccessFlag.WRITES
    if _is_strong(instruction):
        flags |= AccessFlag.ATOMIC | (AccessFlag.RELEASES if instruction.has("release") else 0)
        _fence(e, "release", instruction.has("release"))
    access_of(e, instruction, flags).store(values)


_ATOMIC_MODIFIERS = "|".join([_SPACES, _ORDERS, _HINTS, "noftz", *_ATOMIC_OPERATIONS])


@handles("atom", _TYPES, _ATOMIC_MODIFIERS, "dass?s?")
@handles("red", _TYPES, _ATOMIC_MODIFIERS, "ass?")
def _atomic(e: Emitter, instruction: Instruction) -> None:
    operation, type = required(instruction, *_ATOMIC_OPERATIONS), instruction.type
    address, *sources = instruction.operands[instruction.opcode == "atom" :]
    if len(sources) != 1 + (operation == "cas") + instruction.has("L2::cache_hint"):
        raise PtxError(f"{instruction.name} has the wrong number of operands")
    kind = type if "f" in type else type.replace("b", "u")
    if kind not in _ATOMIC_TYPES or ("f" in kind and operation not in ("add", "exch")):
        raise unsupported(instruction)
    # Cooperative groups give their barriers a first value by clearing one bit at a time.
    flags = (
        AccessFlag.WRITES | AccessFlag.ATOMIC | (0 if operation in ("exch", "and") else AccessFlag.UPDATES)
    )
    # Adding zero is the usual way to read a flag.
    if operation in ("add", "min", "max", "inc", "dec") and e.divergence.constant(sources[0]) != 0:
        flags |= AccessFlag.ACCUMULATES
    flags |= AccessFlag.ACQUIRES if instruction.opcode == "atom" else 0
    flags |= AccessFlag.RELEASES if instruction.has("release", "acq_rel") else 0
    access = Access.at(e, address, instruction.space, llvm_type(type), 1, flags)
    values = [e.read(source, type) for source in sources[: 1 + (operation == "cas")]]
    access.check()
    code = (
        _ATOMIC_OPERATIONS.index(operation)
        | _ATOMIC_TYPES.index(kind) << 4
        | (instruction.space == "shared") << 8
    )
    e.runtime.call(Service.ATOMIC, code, e.mask, [access.addresses(), *values])
    if instruction.opcode == "atom":
        e.write(instruction.operands[0], e.runtime.row(1, WIDTHS[type]))


@handles(
    "membar fence",
    "",
    r"cta|gl|gpu|cluster|sys|sc|acq_rel|acquire|release|proxy|alias|async|global|shared::cta",
    "",
)
def _memory_barrier(e: Emitter, instruction: Instruction) -> None:
    _fence(e, "seq_cst", not instruction.has("cta", "proxy"))
    e.check_order(AccessFlag.RELEASES, e.mask)


@handles("cvta", "u32|u64", f"to|{_SPACES}", "ds")
def _convert_address(e: Emitter, instruction: Instruction) -> None:
    target, source = instruction.operands
    if instruction.type == "u32" and not instruction.has("to"):
        raise unsupported(instruction)
    address = e.read_integer(source, instruction.type, instruction)
    space = instruction.space
    if space == "param" and not e.function.is_kernel:
        space = "local"
    if start := window(e, space):
        address = linear.add(address, (-start if instruction.has("to") else start).resize(address.width))
    e.write(target, address)


@handles("isspacep", "", _SPACES, "ds")
def _is_in_space(e: Emitter, instruction: Instruction) -> None:
    address, fixed = e.read(instruction.operands[1], "u64"), e.runtime.fixed
    sizes = {
        "shared": fixed("dynamic_offset") + fixed("dynamic_bytes"),
        "local": fixed("local_stride") * fixed("ntid.x") * fixed("ntid.y") * fixed("ntid.z"),
    }
    inside = {
        space: (address - fixed(space).cast("ptrtoint", "i64")).compare("ult", size.resize(64))
        for space, size in sizes.items()
    }
    inside["global"] = ~(inside["shared"] | inside["local"])
    if instruction.space not in inside:
        raise unsupported(instruction)
    e.write(instruction.operands[0], inside[instruction.space])


@handles("cp", "", "async|commit_group|wait_group|wait_all", "s?")
@handles("griddepcontrol", "", "launch_dependents|wait", "")
@handles("prefetch prefetchu applypriority discard", "", rf"{_SPACES}|L[12](::\w+)?", "as?")
@handles("pmevent", "", "mask", "s")
def _nothing(e: Emitter, instruction: Instruction) -> None:
    """A copy is complete when it has been issued, and a launch starts when the one before it has ended."""


@handles("createpolicy", "b64", r"fractional|L2::\w+", "ds?")
def _create_policy(e: Emitter, instruction: Instruction) -> None:
    e.write(instruction.operands[0], e.builder.constant("i64", 0))


@handles("cp", "", r"async|ca|cg|shared|shared::cta|global|L2::\w+", "aass?s?")
def _copy(e: Emitter, instruction: Instruction) -> None:
    target, source, *rest = instruction.operands
    if instruction.has("L2::cache_hint"):
        rest.pop()
    size = e.divergence.constant(rest[0]) if rest else None
    if size not in (4, 8, 16):
        raise PtxError("cp.async copies 4, 8 or 16 bytes")
    if len(rest) > 1 and getattr(rest[1], "type", "pred") == "pred":
        sizes = e.read(rest[1], "pred").select(0, size)
    else:
        sizes = e.read(rest[-1], "u32").apply("umin", size)
    reading = Access.at(e, source, "global", "i32", size // 4, AccessFlag.SIZED)
    writing = Access.at(e, target, "shared", "i32", size // 4, AccessFlag.WRITES)
    reading.check(sizes.resize(64).spread())
    if not e.layout.checked:
        e.runtime.call(Service.COPY, size, e.mask, [writing.addresses(), reading.addresses(), sizes])
        return
    # The checker has to see the values before they are written, so they go by way of the last rows.
    staged = e.runtime.rows.at(4 * abi.ROW_BYTES)
    places = (e.runtime.lane_numbers() * size).resize(64) + staged.cast("ptrtoint", "i64")
    e.runtime.call(Service.COPY, size, e.mask, [places, reading.addresses(), sizes])
    packed = e.builder.load(staged, "i32", 8 * size, 64)
    writing.store([packed.shuffle(range(first, packed.lanes, size // 4)) for first in range(size // 4)])
