"""Where a function's registers are kept between blocks, and while the function is suspended."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from rtcore._compiler.host import abi, linear
from rtcore._compiler.host.divergence import Divergence
from rtcore._compiler.host.flow import members
from rtcore._compiler.host.ir import BITS, WARP, Builder, Value, full_type
from rtcore._compiler.host.linear import Integer, Linear, Part
from rtcore._compiler.host.strides import Strides
from rtcore._compiler.host.syntax import WIDTHS, Register

_FEW_REGISTERS = 64


def llvm_type(type: str) -> str:
    """Floats of 16 bits are kept as integers."""
    return {"f32": "float", "f64": "double"}.get(type) or f"i{WIDTHS[type]}"


@dataclass
class Slot:
    type: str
    lanes: int
    home: Value | None  # None: its place in the frame is its only one
    is_mask: bool = False  # one bit for each lane
    offset: int | None = None  # in the frame

    @property
    def nbytes(self) -> int:
        return max(BITS[self.type] // 8, 1) * max(self.lanes, 1)


class Frame:
    """The memory that outlasts a suspension."""

    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self._pointer = Value(builder, "%frame", "ptr")
        self._free_scalars = range(0)
        self.nbytes = 0
        self.private: list[Slot] = []  # the slots that LLVM may keep in machine registers

    def slot(self, type: str, lanes: int = 0, *, resident: bool = False, is_mask: bool = False) -> Slot:
        slot = Slot(
            type, lanes, None if resident else self._builder.allocate(full_type(type, lanes)), is_mask
        )
        if not resident:
            self.private.append(slot)
        return slot

    def offset(self, slot: Slot) -> int:
        if slot.offset is None:
            if slot.lanes or not self._free_scalars:
                start = self.nbytes
                self.nbytes += max(slot.nbytes, 64)
                if slot.lanes:
                    slot.offset = start
                    return start
                self._free_scalars = range(start, self.nbytes, 8)
            slot.offset, self._free_scalars = self._free_scalars[0], self._free_scalars[1:]
        return slot.offset

    def load(self, slot: Slot, from_frame: bool = False) -> Value:
        pointer = self._pointer.at(self.offset(slot)) if from_frame or not slot.home else slot.home
        return self._builder.load(pointer, slot.type, slot.lanes, min(slot.nbytes, 64))

    def store(self, slot: Slot, value: Value, to_frame: bool = False) -> None:
        pointer = self._pointer.at(self.offset(slot)) if to_frame or not slot.home else slot.home
        self._builder.store(pointer, value, min(slot.nbytes, 64))

    def describe(self, slot: Slot) -> tuple[int, int]:
        """As the backend needs it to merge two frames."""
        kind = (
            slot.nbytes // WARP
            if slot.lanes
            else abi.SLOT_MASK
            if slot.is_mask
            else abi.SLOT_SCALAR + slot.nbytes
        )
        return self.offset(slot), kind


class Registers:
    """Inside a block a register is just its latest value, which is valid in the active lanes."""

    def __init__(self, frame: Frame, divergence: Divergence, strides: Strides) -> None:
        self._frame, self._divergence, self._strides = frame, divergence, strides
        self._all = divergence.flow.body.registers
        self._slots: dict[Register, list[Slot]] = {}
        self.values: dict[Register, Integer] = {}
        self._written = 0
        self._loaded_parts: dict[Register, Part] = {}
        self._saved = 0  # those whose copy in the frame is current
        self._overwritten: dict[Register, Integer | None] | None = None

    def read(self, register: Register) -> Integer:
        if (value := self.values.get(register)) is None:
            value = self.values[register] = self._load(register)
        return value

    def write(self, register: Register, value: Integer) -> None:
        if self._overwritten is not None:
            self._overwritten.setdefault(register, self.values.get(register))
        self.values[register] = value
        self._written |= register.bit

    @contextmanager
    def undoing_writes(self) -> Iterator[None]:
        """What is loaded meanwhile stays loaded."""
        written, self._overwritten = self._written, {}
        yield
        for register, value in self._overwritten.items():
            if value is None:
                del self.values[register]
            else:
                self.values[register] = value
        self._written, self._overwritten = written, None

    @contextmanager
    def side_path(self) -> Iterator[None]:
        """For code that the code after it does not follow."""
        before = dict(self.values), dict(self._loaded_parts), self._written, self._saved
        yield
        self.values, self._loaded_parts, self._written, self._saved = before

    def flush(self, live: int, needed_by_waiting: int, mask: Value) -> None:
        """Stores what has changed and is live, and forgets the values."""
        stores = []
        for index in members(self._written & live):
            register = self._all[index]
            stores += self._stores(register, mask if register.bit & needed_by_waiting else None)
        # Only now, as computing one value may have read another's old one.
        for slot, value in stores:
            self._frame.store(slot, value)
        self._saved &= ~self._written
        self._written = 0
        self.values.clear()
        self._loaded_parts.clear()

    def save(self, registers: int) -> None:
        for slot in self.slots(registers & ~self._saved):
            if slot.home:
                self._frame.store(slot, self._frame.load(slot), to_frame=True)

    def restore(self, registers: int) -> None:
        for slot in self.slots(registers):
            if slot.home:
                self._frame.store(slot, self._frame.load(slot, from_frame=True))
        self._saved = registers

    def paths_meet(self) -> None:
        self._saved = 0

    def slots(self, registers: int) -> list[Slot]:
        return [slot for index in members(registers) for slot in self._slots_of(self._all[index])]

    def _slots_of(self, register: Register) -> list[Slot]:
        if register not in self._slots:
            frame, type = self._frame, llvm_type(register.type)
            resident = bool(register.bit & self._divergence.resident)
            if register in self._strides.addressing:
                # Its vector is seldom needed, so that stays in memory unless there are registers to spare.
                scalars = (frame.slot(each, resident=resident) for each in (type, type, type, "i1"))
                slots = [
                    *scalars,
                    frame.slot(type, WARP, resident=resident or len(self._all) > _FEW_REGISTERS),
                ]
            elif not self._divergence.is_varying(register):
                slots = [frame.slot(type, resident=resident)]
            elif type == "i1":
                slots = [frame.slot("i32", resident=resident, is_mask=True)]
            else:
                slots = [frame.slot(type, WARP, resident=resident)]
            self._slots[register] = slots
        return self._slots[register]

    def _load(self, register: Register) -> Integer:
        frame, slots = self._frame, self._slots_of(register)
        if len(slots) == 1:
            return frame.load(slots[0]).view("i1", WARP) if slots[0].is_mask else frame.load(slots[0])
        base, low, high, regular = map(frame.load, slots[:4])
        part = Part(lambda: frame.load(slots[4]), self._strides.of(register) or 0, low, high, regular)
        self._loaded_parts[register] = part
        return Linear(base, part)

    def _stores(self, register: Register, only: Value | None) -> list[tuple[Slot, Value]]:
        """`only` is the mask of the lanes to change, if the others must keep their values."""
        slots = self._slots_of(register)
        if len(slots) > 1:
            split = linear.with_stride(self.values[register], self._strides.of(register) or 0)
            part = split.part
            if part is self._loaded_parts.get(register):
                return [(slots[0], split.base)]
            return list(
                zip(slots, (split.base, part.low, part.high, part.regular, part.vector()), strict=True)
            )
        [slot], value = slots, linear.plain(self.values[register])
        if slot.is_mask:
            value = value.spread().view("i32", 0) if value.lanes else value.select(-1, 0)
            return [(slot, value & only | self._frame.load(slot) & ~only if only else value)]
        assert slot.lanes or not value.lanes, f"{register.name} was taken for uniform"
        value = value.view(slot.type).spread(slot.lanes)
        return [(slot, only.view("i1", WARP).select(value, self._frame.load(slot)) if only else value)]
