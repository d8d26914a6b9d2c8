"""What the code for an instruction can use: operands, the mask of active lanes, services and suspension."""

from collections.abc import Sequence

from rtcore._compiler.host import abi, linear, special_registers
from rtcore._compiler.host.abi import Service, Site, Stop
from rtcore._compiler.host.divergence import Divergence
from rtcore._compiler.host.flow import Block, members
from rtcore._compiler.host.ir import WARP, Builder, Value
from rtcore._compiler.host.layout import Layout, aligned, lay_out
from rtcore._compiler.host.linear import Integer
from rtcore._compiler.host.origins import Origins
from rtcore._compiler.host.registers import Frame, Registers, llvm_type
from rtcore._compiler.host.runtime import Runtime
from rtcore._compiler.host.strides import Strides
from rtcore._compiler.host.syntax import (
    WIDTHS,
    Function,
    Immediate,
    Instruction,
    Negated,
    Operand,
    Place,
    PtxError,
    Register,
    Special,
    Symbol,
    UnsupportedPtxError,
    Variable,
)
from rtcore._compiler.host.tokens import bits_of


class Emitter:
    """The state of one function's translation. A subclass drives it."""

    def __init__(
        self, divergence: Divergence, layout: Layout, origins: Origins | None, whole_warps: bool
    ) -> None:
        self.divergence, self.layout = divergence, layout
        self.whole_warps = whole_warps  # if the code is only for blocks whose width is a multiple of a warp
        self.origins = origins  # if the code is checked
        self.body = divergence.flow.body
        self.function = self.body.function
        self.builder = Builder(layout.declarations)
        self.strides = Strides(divergence)
        self.frame = Frame(self.builder)
        self.runtime = Runtime(self.builder)
        self.registers = Registers(self.frame, divergence, self.strides)

        parameters = self.function.parameters if self.function.is_kernel else []
        self.kernel_parameters, self.kernel_parameter_bytes = lay_out(parameters)
        formals = [] if self.function.is_kernel else [*self.function.results, *self.function.parameters]
        own = [variable for variable in self.body.variables if variable.space in ("local", "param")]
        self.locals, self.local_bytes = lay_out(formals + [each for each in own if not _is_realigned(each)])
        for variable in filter(_is_realigned, own):
            self.locals[variable] = aligned(self.local_bytes, abi.STACK_ALIGNMENT)
            self.local_bytes = (
                self.locals[variable] + variable.alignment - abi.STACK_ALIGNMENT + variable.size
            )

        self.block: Block = divergence.flow.blocks[0]
        self.place = Place("", 0)
        self.live = 0  # the registers that are live before the current instruction, if it may suspend
        self.mask = self.builder.constant("i32", 0)  # of the active lanes; never zero when the code runs
        self.converged = True  # whether all the lanes that a warp operation names are active
        self.assumed: set[str] = set()  # the conditions that are known to hold, in a whole warp
        self.resumptions: dict[int, str] = {}  # the label for each site
        self._waiting = {index: self.frame.slot("i32") for index in members(_union(divergence.waiting))}

    def emit(self, instruction: Instruction) -> None:
        raise NotImplementedError

    def dispatch(self, candidates: int) -> str:
        """The label of code that runs the earliest of these blocks at which any lane waits."""
        raise NotImplementedError

    # Operands

    def read(self, operand: Operand, type: str) -> Value:
        value = linear.plain(self._read(operand, type))
        if value.width != WIDTHS[type]:
            value = value.bits.resize(WIDTHS[type])
        return value.view(llvm_type(type))

    def read_integer(self, operand: Operand, type: str, instruction: Instruction | None = None) -> Integer:
        """Keeps the stride, if there is no instruction or its result is part of an address."""
        if instruction and instruction.operands[0] not in self.strides.addressing:
            return self.read(operand, type)
        value, stride = self._read(operand, type), self.strides.of(operand)
        if isinstance(value, Value):
            value = linear.with_stride(value, stride) if value.lanes and stride is not None else value.bits
        return linear.resize(value, WIDTHS[type], False)

    def _read(self, operand: Operand, type: str) -> Integer:
        if isinstance(operand, Immediate):
            return self.builder.from_bits(llvm_type(type), bits_of(operand, type))
        if isinstance(operand, Negated) and type == "pred":
            return ~self.read(operand.register, type)
        if isinstance(operand, Special) and type != "pred":
            return special_registers.read(self.runtime, operand.name, self.whole_warps)
        if isinstance(operand, Symbol) and WIDTHS[type] >= 32:
            return self._address_of(operand, WIDTHS[type]) + operand.offset
        if not isinstance(operand, Register):
            raise PtxError(f"an operand is not of the type {type}")
        if operand.width < WIDTHS[type] or (operand.type == "pred") != (type == "pred"):
            raise PtxError(f"{operand.name} is of the type {operand.type}, and cannot be read as {type}")
        if operand not in self.registers.values and (writer := self.divergence.recomputed.get(operand)):
            self.emit(writer)
        return self.registers.read(operand)

    def _address_of(self, symbol: Symbol, width: int) -> Value:
        """In the symbol's own state space."""
        target, runtime, type = symbol.target, self.runtime, f"i{width}"
        if isinstance(target, Function):
            if target.is_kernel:
                raise UnsupportedPtxError("dynamic parallelism")
            return self.builder.constant(type, self.layout.functions[target])
        if target.space == "shared":
            if target.external:
                return runtime.fixed("dynamic_offset").resize(width)
            return self.builder.constant(type, self.layout.shared[target])
        if target in self.locals:
            thread = runtime.lane_numbers() + (runtime.warp_field(abi.WARP_INDEX) << 5)
            offset = runtime.fixed("local_offset") + self.locals[target]
            address = thread * runtime.fixed("local_stride") + offset
            if _is_realigned(target):
                address = (address + (target.alignment - 1)) & -target.alignment
            return address.resize(width)
        if width != 64:
            raise UnsupportedPtxError(f"a 32-bit address of the {target.space} variable {target.name}")
        if target in self.kernel_parameters:
            return runtime.fixed("params").cast("ptrtoint", type) + self.kernel_parameters[target]
        if target not in self.layout.variables:
            raise UnsupportedPtxError(f"the variable {target.name}, which the module does not define")
        return self.builder.load_fixed(runtime.fixed("variables").at(8 * self.layout.variables[target]), type)

    def write(self, operand: Operand, value: Integer, is_signed: bool = False) -> None:
        """A wider register gets the value extended."""
        if operand is None:
            return
        if not isinstance(operand, Register):
            raise PtxError("a result must go to a register")
        if operand.width < value.width or (operand.width == 1) != (value.width == 1):
            raise PtxError(f"{operand.name} is of the type {operand.type}, and cannot hold the result")
        if operand.width != value.width:
            value = linear.plain(value).bits.resize(operand.width, is_signed)
        self.registers.write(operand, value)

    # Lanes

    @property
    def active(self) -> Value:
        """The mask as a vector."""
        return self.mask.view("i1", WARP)

    def first_lane(self, value: Value) -> Value:
        """What the first active lane has."""
        if not value.lanes:
            return value
        return value.lane(
            self.builder.intrinsic("cttz.i32", "i32", 0, self.mask, self.builder.constant("i1", 1))
        )

    def waiting_at(self, blocks: int) -> Value:
        total = self.builder.constant("i32", 0)
        for index in members(blocks):
            total |= self.frame.load(self._waiting[index])
        return total

    def set_waiting(self, index: int, mask: Value) -> None:
        if index not in self._waiting:
            self._waiting[index] = self.frame.slot("i32")
        self.frame.store(self._waiting[index], mask)

    def absent_lanes(self) -> Value:
        """Those of the warp that have not ended, and are not active."""
        others = self.runtime.fixed("others")
        if self.function.is_kernel:
            return others | self.waiting_at(self.divergence.waiting[self.block.index])
        return others | self.runtime.fixed("lanes") & ~self.mask

    def compute(self, service: Service, operation: int, operands: Sequence[Value], width: int) -> Value:
        """A result that depends only on each lane's own operands."""
        is_uniform = not any(operand.lanes for operand in operands)
        mask = self.builder.constant("i32", 1) if is_uniform else self.mask
        self.runtime.call(service, operation, mask, operands)
        return self.runtime.row(0, width, 0 if is_uniform else WARP)

    # Returning to the backend

    def flush(self, live: int) -> None:
        self.registers.flush(live, self.divergence.needed_by_waiting[self.block.index], self.mask)

    def fail(self, site: Site) -> None:
        """Ends the current block of the IR."""
        self.runtime.leave(self.layout.add_site(site), self.mask)

    def suspend(self, site: Site) -> None:
        """Returns to the backend, which later resumes the function here with some or all of its lanes."""
        builder, runtime, frame = self.builder, self.runtime, self.frame
        waiting = self.divergence.waiting[self.block.index]
        needed = self.live | self.divergence.needed_by_waiting[self.block.index]
        self.flush(self.live)
        self.registers.save(needed)
        if site.kind in (Stop.WARP, Stop.CALL) or (site.kind == Stop.BARRIER and self.divergence.may_split):
            # With these the backend can merge the parts of a warp that wait here, or in a call from here.
            slots = tuple(n for slot in self.registers.slots(self.live) for n in frame.describe(slot))
            site.details, site.stride = site.details + slots, len(slots) if site.kind == Stop.CALL else 0
        for index in members(waiting):
            frame.store(self._waiting[index], frame.load(self._waiting[index]), to_frame=True)
        runtime.set("waiting", self.waiting_at(waiting))
        number = self.layout.add_site(site)
        runtime.leave(number, self.mask)

        self.resumptions[number] = builder.name("resume")
        builder.begin(self.resumptions[number])
        self.registers.restore(needed)
        for index in members(waiting):
            self.set_waiting(
                index, frame.load(self._waiting[index], from_frame=True) & runtime.get("waiting")
            )
        self.mask = runtime.get("active")
        if waiting or not self.function.is_kernel:
            resumed = builder.name("resumed")
            builder.branch(self.mask.compare("ne", 0), resumed, self.dispatch(waiting), likely=True)
            builder.go_on(resumed)

    def check_order(self, flags: int, lanes: Value) -> None:
        """Tells the checker of a fence, or with no flags of the lanes that each active one has waited for."""
        if self.layout.checked and lanes.lanes:
            self.runtime.call(Service.CHECK_ORDER, abi.AccessFlag.SIZED, self.mask, [lanes])
        elif self.layout.checked:
            self.runtime.call(Service.CHECK_ORDER, flags, lanes & self.mask, ())


def _is_realigned(variable: Variable) -> bool:
    """Whether it needs more alignment than a thread's stack has, so that its address is rounded up."""
    return variable.space == "local" and variable.alignment > abi.STACK_ALIGNMENT


def _union(sets: Sequence[int]) -> int:
    total = 0
    for each in sets:
        total |= each
    return total
