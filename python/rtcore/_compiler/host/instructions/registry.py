"""Finds the handler for an instruction, and checks the instruction's form."""

import functools
import re
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

from rtcore._compiler.host.emitter import Emitter
from rtcore._compiler.host.syntax import (
    WIDTHS,
    Address,
    Group,
    Instruction,
    Label,
    Operand,
    PtxError,
    Register,
    UnsupportedPtxError,
    registers_in,
)

Handler = Callable[[Emitter, Instruction], None]

BRANCHES = ("bra", "brx", "ret")
INTEGER = "[su](16|32|64)"
BITS = "b(16|32|64)"
SMALL_FLOAT = "b?f16(x2)?"
ANY = f"{INTEGER}|{BITS}|f32|f64"

# What each letter of a form stands for, in the letters of `_kind`.
_OPERANDS = {"d": "[r_]", "D": "[r_G]", "s": "[ri]", "S": "[riGg]", "a": "a", "l": "l", "c": "[Gg]", "?": "?"}
_FEATURES = {
    r"(wmma|wgmma|tcgen05|mma|stmatrix|movmatrix|ldmatrix)\b.*": "this use of tensor cores",
    r"(tex|tld4|txq)\b.*": "textures",
    r"(suld|sust|sured|suq)\b.*": "surfaces",
    r"(cp\.(reduce\.)?async\.bulk|tensormap|prefetch\.tensormap)\b.*": "bulk and tensor copies (TMA)",
    r"(mbarrier|cp\.async\.mbarrier)\b.*": "asynchronous barriers",
    r"(mapa|getctarank|barrier\.cluster)\b.*|.*shared::cluster.*": "thread block clusters",
    r"v(add|sub|avrg|absdiff|min|max|set|shl|shr|mad)[24]?\b.*": "these SIMD intrinsics",
    r"cvt\..*e\dm\d.*": "the hardware's conversions of floats with fewer than 16 bits",
}


class _Form(NamedTuple):
    types: str
    modifiers: str
    operands: str
    handler: Handler


_forms: dict[str, list[_Form]] = defaultdict(list)


def handles(opcodes: str, types: str, modifiers: str, operands: str) -> Callable[[Handler], Handler]:
    """`types` is a pattern for the types, joined by dots, and `modifiers` one for each other part of a name.

    `operands` has a letter for each: d for a destination, s for a source, a for an address, l for a label,
    and c for a list. A capital may also be a vector or a pair, and ? makes the letter before it optional.
    """

    def register(handler: Handler) -> Handler:
        for opcode in opcodes.split():
            _forms[opcode].append(_Form(types, modifiers, operands, handler))
        return handler

    return register


@functools.lru_cache(maxsize=4096)
def _find(opcode: str, modifiers: tuple[str, ...]) -> _Form | None:
    types = ".".join(each for each in modifiers if each in WIDTHS)
    rest = [each for each in modifiers if each not in WIDTHS]
    for form in _forms.get(opcode, ()):
        if re.fullmatch(form.types, types) and all(re.fullmatch(form.modifiers, each) for each in rest):
            return form
    return None


def _kind(operand: Operand) -> str:
    if isinstance(operand, Group):
        kinds = set(map(_kind, operand.items))
        return "G" if kinds <= {"r", "_"} else "g" if kinds <= {"r", "i"} else "x"
    kinds_by_class = ((Register, "r"), (Address, "a"), (Label, "l"), (type(None), "_"))
    return next((kind for cls, kind in kinds_by_class if isinstance(operand, cls)), "i")


def unsupported(instruction: Instruction) -> UnsupportedPtxError:
    name = instruction.name[:200]
    feature = next((text for pattern, text in _FEATURES.items() if re.fullmatch(pattern, name)), None)
    return UnsupportedPtxError(
        f"{feature} (the instruction {name})" if feature else f"the instruction {name}"
    )


def prepare(instruction: Instruction, carry: Register) -> None:
    """Checks its form, and notes the registers that it reads and writes."""
    form = _find(instruction.opcode, instruction.modifiers)
    if form is None:
        raise unsupported(instruction)
    operands = instruction.operands
    pattern = "".join(_OPERANDS[letter] for letter in form.operands)
    if not re.fullmatch(pattern, "".join(map(_kind, operands))):
        raise PtxError(f"{instruction.name} has the wrong number or kind of operands")
    results = int(form.operands[:1] in ("d", "D"))
    reads = [register for operand in operands[results:] for register in registers_in(operand)]
    writes = [register for operand in operands[:results] for register in registers_in(operand)]
    instruction.reads = (*reads, *[carry] * (instruction.opcode in ("addc", "subc", "madc")))
    instruction.writes = (*writes, *[carry] * instruction.has("cc"))


def emit(emitter: Emitter, instruction: Instruction) -> None:
    form = _find(instruction.opcode, instruction.modifiers)
    assert form is not None
    form.handler(emitter, instruction)


def required(instruction: Instruction, *options: str) -> str:
    """The one of these modifiers that it has."""
    if not (found := instruction.choice(*options)):
        raise PtxError(f"{instruction.name} needs one of {', '.join(options)}")
    return found


def listed(operand: Operand, count: int) -> tuple[Operand, ...]:
    items = operand.items if isinstance(operand, Group) else (operand,)
    if len(items) != count:
        raise PtxError(f"an operand has {len(items)} parts where {count} are needed")
    return items
