"""Which parameters and variables an address may have been computed from. The checker holds it to those."""

import re
from collections import defaultdict
from collections.abc import Container, Sequence
from typing import NamedTuple

from rtcore._compiler.host.abi import Origin
from rtcore._compiler.host.divergence import Divergence
from rtcore._compiler.host.layout import Layout, lay_out
from rtcore._compiler.host.syntax import (
    WIDTHS,
    Address,
    Function,
    Group,
    Instruction,
    Operand,
    Register,
    Symbol,
    Variable,
    items_of,
    symbols_in,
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
_EVERY_OFFSET = -1


class Origins:
    """For one kernel and the functions that it reaches. A function has the origins of all its calls."""

    def __init__(
        self, analyses: Sequence[Divergence], called_by_address: Container[Function], layout: Layout
    ) -> None:
        """The kernel comes first."""
        self._layout, self._parameters = layout, lay_out(analyses[0].flow.body.function.parameters)[0]
        self._sources: dict[Register, frozenset[Source]] = {}
        # What the variables that carry arguments and results hold, by offset.
        self._passed: dict[Variable, dict[int, frozenset[Source]]] = defaultdict(dict)
        self._readers: dict[Register | Variable, list[Instruction]] = defaultdict(list)
        self._pending = [each for analysis in analyses for each in analysis.flow.instructions][::-1]
        for instruction in self._pending:
            for register in instruction.reads:
                self._readers[register].append(instruction)
            for variable in _variables_read(instruction):
                self._readers[variable].append(instruction)
        for function in (analysis.flow.body.function for analysis in analyses):
            for formal in function.parameters if function in called_by_address else ():
                self._passed[formal][_EVERY_OFFSET] = _UNKNOWN
        while self._pending:
            self._follow(self._pending.pop())

    def _follow(self, instruction: Instruction) -> None:
        if instruction.opcode == "call":
            for source, target in _copies(instruction):
                held = self._passed[source] if source else {_EVERY_OFFSET: _UNKNOWN}
                for offset, sources in list(held.items()):
                    self._pass(target, offset, sources)
        elif instruction.opcode == "st" and (place := _parameter_at(instruction.operands[0])):
            size = WIDTHS[instruction.type] // 8
            for index, value in enumerate(items_of(instruction.operands[1])):
                sources = self.of(value) if size == 8 else _UNKNOWN  # it may be part of a pointer
                self._pass(place[0], (place[1] + index * size) & -8, sources)
        for index, register in enumerate(items_of(instruction.operands[0]) if instruction.writes else ()):
            if isinstance(register, Register):
                new = _union(self.of(register), self._of_result(instruction, index))
                if new != self.of(register):
                    self._sources[register] = new
                    self._pending += self._readers[register]

    def _pass(self, variable: Variable, offset: int, sources: frozenset[Source]) -> None:
        old = self._passed[variable].get(offset, frozenset())
        if (new := _union(old, sources)) != old:
            self._passed[variable][offset] = new
            self._pending += self._readers[variable]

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
        if not (place := _parameter_at(operands[1])):
            return _UNKNOWN if instruction.space == "param" else frozenset([Source(Origin.LOADED)])
        variable, offset = place[0], place[1] + 8 * index
        if variable in self._parameters:
            return frozenset([Source(Origin.PARAMETER, (self._parameters[variable] + offset) & 0xFFFFFFFF)])
        held = self._passed[variable]
        return held.get(_EVERY_OFFSET) or held.get(offset, frozenset())


def _union(first: frozenset[Source], second: frozenset[Source]) -> frozenset[Source]:
    both = first | second
    return _UNKNOWN if len(both) > _MAX_SOURCES or both >= _UNKNOWN else both


def _variables(operand: Operand) -> list[Variable]:
    return [each.target for each in symbols_in(operand) if isinstance(each.target, Variable)]


def _parameter_at(address: Operand) -> tuple[Variable, int] | None:
    """The parameter variable and the offset in it that an address names."""
    assert isinstance(address, Address)
    return next(((each, address.offset) for each in _variables(address) if each.space == "param"), None)


def _copies(call: Instruction) -> list[tuple[Variable | None, Variable]]:
    """From where to where a call copies. Results come from None if the callee is not known."""
    results, callee, arguments = call.operands
    function = callee.target if isinstance(callee, Symbol) else None
    if not isinstance(function, Function) or not function.tokens:
        return [(None, each) for each in _variables(results)]
    return [
        *zip(_variables(arguments), function.parameters, strict=False),
        *zip(function.results, _variables(results), strict=False),
    ]


def _variables_read(instruction: Instruction) -> list[Variable]:
    if instruction.opcode == "call":
        return [source for source, _ in _copies(instruction) if source]
    return _variables(instruction.operands[1]) if instruction.opcode == "ld" else []
