"""Parses the functions that a module's kernels can reach."""

import graphlib
import re
from collections.abc import Iterable

from rtcore._compiler.host import abi, function
from rtcore._compiler.host.divergence import Divergence
from rtcore._compiler.host.parser import Module
from rtcore._compiler.host.syntax import (
    Body,
    Function,
    Instruction,
    PtxError,
    Special,
    Symbol,
    UnsupportedPtxError,
    Variable,
    symbols_in,
)

_DEVICE_RUNTIME = re.compile(r"_*cuda(CDP2)?[A-Z]")


class CallGraph:
    def __init__(self, module: Module) -> None:
        self.module = module
        self.kernels = [each for each in module.functions.values() if each.is_kernel and each.tokens]
        self.analyses: dict[Function, Divergence] = {}
        self.variables: dict[Function, list[Variable]] = {}  # those that each function names
        self._callees: dict[Function, list[Function]] = {}
        self._calls_by_address: set[Function] = set()
        stored = (name for variable in module.variables.values() for _, name, _ in variable.addresses)
        self.address_taken = dict.fromkeys(self._defined(map(module.functions.get, stored)))
        pending = list(self.kernels)
        while pending:
            for each in pending:
                self._add(each)
            reached = [callee for each in self.analyses for callee in self.callees(each)]
            pending = [each for each in dict.fromkeys(reached) if each not in self.analyses]

    def body(self, function: Function) -> Body:
        return self.analyses[function].flow.body

    def callees(self, function: Function) -> list[Function]:
        by_address = self.address_taken if function in self._calls_by_address else ()
        return [*self._callees[function], *by_address]

    def reached_from(self, kernel: Function) -> list[Function]:
        """The kernel comes first."""
        reached, seen = [kernel], {kernel}
        for each in reached:
            new = [callee for callee in dict.fromkeys(self.callees(each)) if callee not in seen]
            reached += new
            seen.update(new)
        return reached

    def is_recursive(self, functions: list[Function]) -> bool:
        try:
            graphlib.TopologicalSorter({each: self.callees(each) for each in functions}).prepare()
        except graphlib.CycleError:
            return True
        return False

    def grid_barrier(self, functions: list[Function]) -> Instruction | None:
        """Such a barrier reads its address, traps if there is none, and arrives with a releasing atomic.

        Without optimisation, any use of `this_grid()` reads the address. Older toolkits release with a fence.
        """
        code = [each for function in functions for each in self.analyses[function].flow.instructions]
        opcodes = {each.opcode for each in code}
        releases = any(each.opcode == "atom" and "release" in each.modifiers for each in code)
        if "trap" not in opcodes or not (releases or {"membar", "atom"} <= opcodes):
            return None
        return next((each for each in code if Special("%envreg1") in each.operands), None)

    @staticmethod
    def _defined(functions: Iterable[Function | None]) -> list[Function]:
        return [each for each in functions if each and each.tokens and not each.is_kernel]

    def _add(self, added: Function) -> None:
        try:
            self.analyses[added] = analysis = function.analyze(self.module.body(added))
        except PtxError as error:
            error.place = error.place or self.module.tokens.place
            raise
        callees: list[Function] = []
        variables: dict[Variable, None] = {}
        for instruction in analysis.flow.instructions:
            targets = [symbol.target for operand in instruction.operands for symbol in symbols_in(operand)]
            variables.update((target, None) for target in targets if isinstance(target, Variable))
            named = [target for target in targets if isinstance(target, Function)]
            if instruction.opcode != "call":
                self.address_taken.update(dict.fromkeys(self._defined(named)))
            elif isinstance(instruction.operands[1], Symbol):
                _check_defined(named, instruction)
                callees += self._defined(named)
            else:
                self._calls_by_address.add(added)
        self._callees[added], self.variables[added] = callees, list(variables)


def _check_defined(callees: list[Function], call: Instruction) -> None:
    for callee in callees:
        if callee.is_kernel or (not callee.tokens and _DEVICE_RUNTIME.match(callee.name)):
            raise UnsupportedPtxError(f"dynamic parallelism (a call of {callee.name})", call.place)
        if not callee.tokens and callee.name not in abi.BUILT_IN:
            raise UnsupportedPtxError(
                f"a call of {callee.name}, which the module does not define", call.place
            )
