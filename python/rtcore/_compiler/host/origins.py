"""Which parameters and variables an address may have been computed from. The checker holds it to those."""

import re
from typing import NamedTuple

from rtcore._compiler.host.abi import Origin
from rtcore._compiler.host.divergence import Divergence
from rtcore._compiler.host.layout import Layout
from rtcore._compiler.host.syntax import (
    WIDTHS,
    Address,
    Group,
    Instruction,
    Operand,
    Register,
    Symbol,
    Variable,
    items_of,
)
from rtcore._compiler.names import demangle

_MAX_SOURCES = 16
# For each instruction that can give a pointer, the operands that can be one.
_POINTER_OPERANDS = {
    **dict.fromkeys(("mov", "cvt", "cvta", "sub", "shfl"), (1,)),
    **dict.fromkeys(("add", "and", "or", "xor", "selp", "min", "max"), (1, 2)),
    "mad": (3,),
}


class Source(NamedTuple):
    kind: Origin
    start: int = 0  # a parameter's or a shared variable's offset, or a variable's index
    size: int = 0
    name: str = ""


_UNKNOWN = frozenset([Source(Origin.UNKNOWN)])


class Origins:
    def __init__(self, divergence: Divergence, layout: Layout, parameters: dict[Variable, int]) -> None:
        self._layout, self._parameters = layout, parameters
        self._sources: dict[Register, frozenset[Source]] = {}
        pending = list(divergence.flow.instructions)[::-1]
        while pending:
            instruction = pending.pop()
            for index, register in enumerate(items_of(instruction.operands[0]) if instruction.writes else ()):
                if not isinstance(register, Register):
                    continue
                old = self.of(register)
                new = old | self._of_result(instruction, index)
                if len(new) > _MAX_SOURCES or new >= _UNKNOWN:
                    new = _UNKNOWN
                if new != old:
                    self._sources[register] = new
                    pending += divergence.readers[register]

    def of(self, operand: Operand) -> frozenset[Source]:
        """Empty if it is known to be no pointer, or to point to local memory."""
        if isinstance(operand, Address):
            return self.of(operand.base)
        if isinstance(operand, Register):
            return self._sources.get(operand, frozenset())
        if isinstance(operand, Group):
            return frozenset().union(*map(self.of, operand.items))
        if not isinstance(operand, Symbol) or not isinstance(variable := operand.target, Variable):
            return frozenset()
        if variable in self._layout.variables:
            return frozenset([Source(Origin.VARIABLE, self._layout.variables[variable])])
        if variable.space != "shared":
            return frozenset()
        name = re.sub(r".*::", "", demangle(variable.name))
        if variable.external:
            return frozenset([Source(Origin.DYNAMIC_SHARED, name=name)])
        return frozenset([Source(Origin.SHARED, self._layout.shared[variable], variable.size, name)])

    def _of_result(self, instruction: Instruction, index: int) -> frozenset[Source]:
        operands = instruction.operands
        if instruction.opcode not in ("ld", "ldu", "atom"):
            positions = _POINTER_OPERANDS.get(instruction.opcode, ())
            return frozenset().union(*(self.of(operands[position]) for position in positions))
        if WIDTHS[instruction.type] != 64 or instruction.type == "f64":
            return frozenset()
        address = operands[1]
        assert isinstance(address, Address)
        if instruction.space != "param":
            return frozenset([Source(Origin.LOADED)])
        variable = address.base.target if isinstance(address.base, Symbol) else None
        if isinstance(variable, Variable) and variable in self._parameters:
            offset = self._parameters[variable] + address.offset + 8 * index
            return frozenset([Source(Origin.PARAMETER, offset & 0xFFFFFFFF)])
        return _UNKNOWN
