"""What a kernel's PTX says about launching it: what it requires, writes and waits for."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from rtcore._compiler import ptx
from rtcore._compiler.signature import GridBarrier, KernelInfo

_STATEMENT = re.compile(
    r"\.loc\b[^\n]*|\.[^;]*+|(?P<label>[\w$%]++)\s*+:(?!:)"
    r"|(?:@(?P<negated>!?)(?P<guard>[\w$%]++)\s*+)?(?P<opcode>[\w$%][\w.:]*+)(?P<operands>[^;]*+)"
)
_FIRST_OPERAND = re.compile(r"\s*(?:\{[^}]*\}|[^,]*)")
_IDENTIFIER = re.compile(r"(?<![\w.$%])[A-Za-z_$%][\w$]*")
_CALLEE = re.compile(r"\s*+(?:\([^()]*+\)\s*+,\s*+)?([\w$%]+)")
_LITERAL = re.compile(r"(?<![\w$%])\d")
_READS_ONLY = re.compile(
    r"(?:ld|ldu|ldmatrix|prefetchu?|tex|tld4|txq|suld|suq|wmma\.load|multimem\.ld_reduce|applypriority|fence"
    r"|createpolicy)\.|cp\.async\.[\w.:]*(?:shared[\w:]*\.global|prefetch)"
)
_GIVES_PREDICATE = ("setp.", "set.", "testp.", "isspacep.")
_COMPARISON = re.compile(r"setp\.(eq|ne)\.[bsu]\d+")
# A cooperative launch puts the address of the grid's barrier in these. Any other leaves them zero.
_BARRIER_ADDRESS = ("%envreg1", "%envreg2")


class _Instruction(NamedTuple):
    opcode: str
    operands: str
    first: list[str]  # the names in its first operand
    others: list[str]
    guard: str | None
    negated: bool


class Code:
    """The functions that a PTX module defines."""

    def __init__(self, text: str) -> None:
        self.functions = {each.symbol: each for each in ptx.functions(text) if each.body is not None}

    def with_requirements(self, kernel: KernelInfo) -> KernelInfo:
        function = self.functions[kernel.symbol]
        kernel = replace(kernel, grid_barrier=self.grid_barrier(function))
        if ".blocksareclusters" in function.directives:  # the driver then gives the grid another meaning
            return kernel
        block, cluster = (_extents(name, function.directives) for name in ("reqntid", "reqnctapercluster"))
        return replace(kernel, block=block, cluster=cluster)

    def written(self, symbol: str) -> list[bool]:
        """For each parameter, whether the kernel may write through it. What cannot be followed counts."""
        function = self.functions[symbol]
        return _reach_a_write([name for name, _ in function.parameters], _parse(function)[0])

    def grid_barrier(self, kernel: ptx.Function) -> GridBarrier:
        functions = list(self._with_callees(kernel))
        waiting = [function.symbol for function in functions if _has_barrier(function)]
        if not waiting:
            return "none"
        parsed = {function.symbol: _parse(function) for function in functions}
        callers = defaultdict(set)
        for symbol, (instructions, _) in parsed.items():
            for callee in filter(None, map(_callee, instructions)):
                callers[callee].add(symbol)
        exits = [name for name, (code, _) in parsed.items() if any(each.opcode == "exit" for each in code)]
        exiting = _with_callers(exits, callers, lambda symbol, found: True)

        def always_traps(symbol: str, found: set[str]) -> bool:
            return not _can_end_without_barrier(*parsed[symbol], found, exiting)

        always = _with_callers(waiting, callers, always_traps)
        return "always" if kernel.symbol in always else "some"

    def _with_callees(self, kernel: ptx.Function) -> Iterator[ptx.Function]:
        seen, waiting = {kernel.symbol}, [kernel]
        while waiting:
            function = waiting.pop()
            yield function
            if function.body and "call" in function.body:
                called = self.functions.keys() & set(_IDENTIFIER.findall(function.body)) - seen
                seen |= called
                waiting += (self.functions[name] for name in called if not self.functions[name].is_kernel)


def _extents(directive: str, text: str) -> tuple[int, int, int] | None:
    number = r"\s*([1-9]\d{0,8})"
    match = re.search(rf"\.{directive}{number}(?:\s*,{number})?(?:\s*,{number})?", text)
    return (int(match[1]), int(match[2] or 1), int(match[3] or 1)) if match else None


def _parse(function: ptx.Function) -> tuple[list[_Instruction], dict[str, list[int]]]:
    """Gives the instructions, and where each label stands. Inline assembly can repeat a label."""
    instructions: list[_Instruction] = []
    labels = defaultdict(list)
    for match in _STATEMENT.finditer(function.body or ""):
        if match["label"]:
            labels[match["label"]].append(len(instructions))
        elif match["opcode"]:
            operands = match["operands"]
            others = _FIRST_OPERAND.sub("", operands, count=1)
            first = operands[: len(operands) - len(others)]
            names = _IDENTIFIER.findall(first), _IDENTIFIER.findall(others)
            instructions.append(
                _Instruction(match["opcode"], operands, *names, match["guard"], bool(match["negated"]))
            )
    return instructions, labels


def _reach_a_write(sources: Sequence[str], instructions: Sequence[_Instruction]) -> list[bool]:
    """Whether anything computed from each source is written through, stored, or passed to a function.

    A source is a name, and for a parameter that stands for its address. So each has two bits, one for
    the name and one for what is loaded from there. What is loaded through the latter is mere data.
    """
    count = len(sources)
    edges: dict[str, list[tuple[list[str], bool]]] = defaultdict(list)
    escaping: set[str] = set()
    for opcode, operands, first, others, *_ in instructions:
        is_load = bool(_READS_ONLY.match(opcode))
        if not is_load and ("[" in operands or opcode.startswith("call")):
            escaping.update(first, others)
        elif not opcode.startswith(_GIVES_PREDICATE) and not operands.lstrip().startswith("["):
            for name in others:
                edges[name].append((first, is_load))

    bits = defaultdict(int, {name: 1 << index for index, name in enumerate(sources)})
    waiting = list(sources)
    while waiting:
        name = waiting.pop()
        for results, is_load in edges[name]:
            passed = bits[name] % (1 << count) << count if is_load else bits[name]
            for result in results:
                if passed & ~bits[result]:
                    bits[result] |= passed
                    waiting.append(result)
    escaped = 0
    for name in escaping & bits.keys():
        escaped |= bits[name]
    return [bool((escaped | escaped >> count) >> index & 1) for index in range(count)]


def _has_barrier(function: ptx.Function) -> bool:
    """`this_grid()` reads the barrier's address too, but only a barrier writes there."""
    return "%envreg" in (function.body or "") and any(_reach_a_write(_BARRIER_ADDRESS, _parse(function)[0]))


def _callee(instruction: _Instruction) -> str | None:
    match = _CALLEE.match(instruction.operands) if instruction.opcode.startswith("call") else None
    return match[1] if match else None


def _with_callers(
    symbols: Iterable[str], callers: Mapping[str, set[str]], accept: Callable[[str, set[str]], bool]
) -> set[str]:
    """Goes up the call graph through the functions that `accept` takes, given those found so far."""
    found: set[str] = set()
    waiting = list(symbols)
    while waiting:
        if (symbol := waiting.pop()) not in found and accept(symbol, found):
            found.add(symbol)
            waiting += callers[symbol]
    return found


def _can_end_without_barrier(
    instructions: Sequence[_Instruction],
    labels: Mapping[str, list[int]],
    trapping: Container[str | None],
    exiting: Container[str | None],
) -> bool:
    """Follows a launch that is not cooperative, in which a barrier finds no address and traps.

    `trapping` has the functions that are known to end so, and `exiting` those that may end the thread.
    """
    known = _predicates_without_barrier(instructions)
    seen, waiting, trapped = set(), [0], False
    while waiting:
        if (position := waiting.pop()) in seen:
            continue
        seen.add(position)
        if position == len(instructions):
            return True
        opcode, _, first, _, guard, negated = instructions[position]
        callee = _callee(instructions[position])
        operation = opcode.partition(".")[0]
        # With CG_DEBUG, a barrier fails an assertion in place of its trap.
        if callee in trapping or callee == "__assertfail":
            operation = "trap"
        elif callee in exiting:
            operation = "exit"
        runs = True if guard is None else known[guard] != negated if guard in known else None
        if runs is not True or operation not in ("bra", "trap"):
            waiting.append(position + 1)
        if runs is False:
            continue
        if operation in ("ret", "exit", "brx"):
            return True
        trapped = trapped or operation == "trap"
        if operation == "bra":
            waiting += (target for name in first for target in labels.get(name, ()))
    return not trapped


def _predicates_without_barrier(instructions: Sequence[_Instruction]) -> dict[str, bool]:
    assignments = Counter(
        name for each in instructions if "[" not in each.operands.partition(",")[0] for name in each.first
    )
    zero, known = set(_BARRIER_ADDRESS), {}
    for opcode, operands, first, others, guard, _ in instructions:
        if (
            guard
            or len(first) != 1
            or assignments[first[0]] != 1
            or not others
            or not zero.issuperset(others)
        ):
            continue
        operation = opcode.partition(".")[0]
        if (comparison := _COMPARISON.fullmatch(opcode)) and operands.split(",")[-1].strip() == "0":
            known[first[0]] = comparison[1] == "eq"
        elif (operation, len(others)) in (("bfi", 2), ("shl", 1)) or (
            operation in ("mov", "cvt", "cvta", "or") and not _LITERAL.search(operands)
        ):
            zero.add(first[0])
    return known
