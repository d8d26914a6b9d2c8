"""A parsed PTX module."""

from dataclasses import dataclass, field
from typing import NamedTuple

# The bits of each type.
WIDTHS = {
    "pred": 1,
    **{f"{kind}{bits}": bits for kind in "bsu" for bits in (8, 16, 32, 64)},
    **dict.fromkeys(("f16", "bf16"), 16),
    **dict.fromkeys(("f16x2", "bf16x2", "tf32", "f32"), 32),
    "f64": 64,
    "b128": 128,
}


class Place(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


class PtxError(Exception):
    """The PTX is damaged, or passes a limit. Whoever knows the place adds it."""

    def __init__(self, message: str, place: Place | None = None) -> None:
        super().__init__(message)
        self.place = place


class UnsupportedPtxError(PtxError):
    """The PTX may be valid, but the CPU device lacks what the message names."""


@dataclass(eq=False, slots=True)
class Register:
    name: str
    type: str
    bit: int  # sets of registers are integers, and this one's bit is set in those that hold it

    @property
    def width(self) -> int:
        return WIDTHS[self.type]


@dataclass(eq=False, slots=True)
class Variable:
    name: str
    space: str  # "global", "const", "shared", "local" or "param"
    size: int
    alignment: int
    external: bool = False
    content: bytes = b""  # the bytes that it starts with; the rest are zero
    # The addresses in its content: an offset there, a symbol, and what is added to the symbol's address.
    addresses: list[tuple[int, str, int]] = field(default_factory=list)


class Immediate(NamedTuple):
    value: int  # of a float, its bits
    type: str = "s64"


class Special(NamedTuple):
    """A special register, such as %tid.x."""

    name: str


class Negated(NamedTuple):
    register: Register


class Symbol(NamedTuple):
    """The address of a variable or a function."""

    target: "Variable | Function"
    offset: int = 0


class Address(NamedTuple):
    base: "Register | Symbol | Immediate"
    offset: int


class Group(NamedTuple):
    """Operands in braces, in brackets, or on both sides of a bar."""

    items: "tuple[Operand, ...]"


@dataclass(eq=False, slots=True)
class Label:
    name: str
    targets: "tuple[Operand, ...]" = ()  # of a .branchtargets list


# None is the sink, "_".
Operand = Register | Immediate | Special | Negated | Symbol | Address | Group | Label | None


@dataclass(eq=False, slots=True)
class Instruction:
    opcode: str
    modifiers: tuple[str, ...]
    operands: tuple[Operand, ...]
    place: Place
    guard: Register | Negated | None = None
    reads: tuple[Register, ...] = ()  # the guard is not among them
    writes: tuple[Register, ...] = ()

    @property
    def name(self) -> str:
        return ".".join((self.opcode, *self.modifiers))

    @property
    def types(self) -> list[str]:
        return [modifier for modifier in self.modifiers if modifier in WIDTHS]

    @property
    def type(self) -> str:
        return self.types[-1]

    @property
    def space(self) -> str:
        """The first state space that it names, or "" for a generic address."""
        spaces = ("global", "shared", "shared::cta", "local", "const", "param")
        return next((modifier for modifier in self.modifiers if modifier in spaces), "").partition(":")[0]

    def has(self, *modifiers: str) -> bool:
        return any(modifier in self.modifiers for modifier in modifiers)

    def choice(self, *options: str) -> str:
        found = [modifier for modifier in self.modifiers if modifier in options]
        if len(found) > 1:
            raise PtxError(f"{self.name[:200]} cannot be both {found[0]} and {found[1]}")
        return found[0] if found else ""


@dataclass(eq=False, slots=True)
class Function:
    name: str
    is_kernel: bool
    parameters: list[Variable]
    results: list[Variable]
    # The parameters and results that were declared as registers, with their types.
    register_types: dict[str, str] = field(default_factory=dict)
    directives: dict[str, tuple[int, ...]] = field(default_factory=dict)  # such as "maxntid"
    tokens: range | None = None  # of its body, which is parsed only if a kernel reaches it


@dataclass(eq=False, slots=True)
class Body:
    function: Function
    statements: list[Instruction | Label] = field(default_factory=list)
    variables: list[Variable] = field(default_factory=list)
    registers: list[Register] = field(default_factory=list)

    def add_register(self, name: str, type: str) -> Register:
        self.registers.append(Register(name, type, 1 << len(self.registers)))
        return self.registers[-1]

    @property
    def instructions(self) -> list[Instruction]:
        return [statement for statement in self.statements if isinstance(statement, Instruction)]


def items_of(operand: Operand) -> tuple[Operand, ...]:
    return operand.items if isinstance(operand, Group) else (operand,)


def registers_in(operand: Operand) -> list[Register]:
    if isinstance(operand, Register):
        return [operand]
    if isinstance(operand, Negated):
        return [operand.register]
    if isinstance(operand, Address):
        return registers_in(operand.base)
    if isinstance(operand, Group):
        return [register for item in operand.items for register in registers_in(item)]
    return []


def symbols_in(operand: Operand) -> list[Symbol]:
    if isinstance(operand, Address):
        return symbols_in(operand.base)
    if isinstance(operand, Group):
        return [symbol for item in operand.items for symbol in symbols_in(item)]
    return [operand] if isinstance(operand, Symbol) else []


def signed(value: int, width: int) -> int:
    value &= (1 << width) - 1
    return value - (value >> (width - 1) << width)
