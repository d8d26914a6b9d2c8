"""Translates a module into LLVM IR: its functions, its variables, and the tables that the backend reads."""

import math
from collections.abc import Mapping, Sequence

from rtcore._compiler.host import abi, function, ir, machine
from rtcore._compiler.host.callgraph import CallGraph
from rtcore._compiler.host.layout import Layout, aligned, lay_out
from rtcore._compiler.host.origins import Origins
from rtcore._compiler.host.syntax import (
    Function,
    Place,
    PtxError,
    UnsupportedPtxError,
    Variable,
    signed,
)
from rtcore._compiler.names import demangle

MAX_LOCAL_BYTES = 512 << 10  # for each thread, as on a GPU
RECURSION_BYTES = 256 << 10
MAX_PARAMETER_BYTES = 32 << 10

_ATTRIBUTES = 'attributes #0 = { nounwind "min-legal-vector-width"="512" "prefer-vector-width"="512" }'
_SITE = "{ i32, i32, i32, i32, i32, i32, ptr, ptr, ptr }"
_ROUTINE = "{ ptr, ptr, i32, i32, i32, i32 }"
_VARIABLE = "{ i64, ptr, i64 }"
_ESCAPES = [
    chr(byte) if chr(byte).isascii() and chr(byte).isalnum() else f"\\{byte:02X}" for byte in range(256)
]


def translate(graph: CallGraph, features: frozenset[str], names: Mapping[str, str], source: bytes) -> str:
    """`names` are the kernels' by symbol. The backend hands `source` back to get a kernel's checked code."""
    return _Writer(graph, features, False, frozenset()).text(graph.kernels, names, source)


def translate_checked(
    graph: CallGraph,
    features: frozenset[str],
    names: Mapping[str, str],
    symbol: str,
    returns: frozenset[Place],
) -> str:
    """One kernel that shows each access to the checker. It uses the variables of the ordinary code."""
    return _Writer(graph, features, True, returns).text([graph.module.functions[symbol]], names, b"")


class _Writer:
    def __init__(
        self, graph: CallGraph, features: frozenset[str], checked: bool, returns: frozenset[Place]
    ) -> None:
        self._module = module = graph.module
        self.graph = graph
        own = (variable for each in graph.analyses for variable in graph.body(each).variables)
        variables = [
            variable
            for variable in (*module.variables.values(), *own)
            if variable.space in ("global", "const") and not variable.external
        ]
        self._functions = [each for each in dict.fromkeys(module.functions.values()) if not each.is_kernel]
        numbers = {each: number for number, each in enumerate(self._functions, 1 + len(abi.BUILT_IN))}
        numbers |= {
            each: 1 + abi.BUILT_IN.index(each.name)
            for each in numbers
            if each.name in abi.BUILT_IN and not each.tokens
        }
        self._layout = Layout(
            features, checked, {each: index for index, each in enumerate(variables)}, numbers, returns
        )
        # A device function has one translation, so its shared variables lie at the same place in each kernel.
        self._common_shared = lay_out(
            self._static_shared([each for each in graph.analyses if not each.is_kernel])
        )[0]
        self._routines: dict[Function, tuple[str, int]] = {}  # each one's descriptor and local bytes
        self._lines: list[str] = []
        self._constants: dict[str, str] = {}

    def text(self, kernels: Sequence[Function], names: Mapping[str, str], source: bytes) -> str:
        for kernel in kernels:
            self._kernel(kernel, names.get(kernel.name, kernel.name))
        layout = self._layout
        if not layout.checked:
            for variable, index in layout.variables.items():
                self._variable(variable, index)
        absent = f"{_ROUTINE} zeroinitializer"
        routines = [absent] * (1 + len(abi.BUILT_IN))
        routines += [
            self._routines[each][0] if each in self._routines else absent for each in self._functions
        ]
        described = [
            _struct(
                f"i64 {each.size}", self._string(demangle(each.name)), f"i64 {int(each.space == 'const')}"
            )
            for each in layout.variables
        ]
        program = _struct(
            self._array(_ROUTINE, routines),
            self._array(_SITE, [f"{_SITE} zeroinitializer", *map(self._site, layout.sites)]),
            self._array(
                "ptr", [] if layout.checked else [f"ptr @variable{i}" for i in layout.variables.values()]
            ),
            self._array(_VARIABLE, described),
            self._constant(_bytes(source)),
            *(
                f"i32 {count}"
                for count in (len(routines), 1 + len(layout.sites), len(described), len(source))
            ),
        )
        self._lines.append(f"@program = private constant {program}")
        return "\n".join([*self._lines, *layout.declarations.values(), _ATTRIBUTES, ir.METADATA])

    # Code

    def _static_shared(self, functions: Sequence[Function]) -> list[Variable]:
        used = dict.fromkeys(variable for each in functions for variable in self.graph.variables[each])
        return [variable for variable in used if variable.space == "shared" and not variable.external]

    def _place_of(self, kernel: Function) -> Place:
        return self.graph.body(kernel).instructions[0].place

    def _kernel(self, kernel: Function, name: str) -> None:
        functions, place = self.graph.reached_from(kernel), self._place_of(kernel)
        if math.prod(kernel.directives.get("reqnctapercluster", ())) > 1:
            raise UnsupportedPtxError("thread block clusters", place)
        if barrier := self.graph.grid_barrier(functions):
            raise UnsupportedPtxError("grid-wide barriers", barrier.place)
        static, common = self._static_shared(functions), self._common_shared
        start = max((common[each] + each.size for each in static if each in common), default=0)
        own, shared_bytes = lay_out([each for each in static if each not in common], start)
        dynamic = (
            v for each in functions for v in self.graph.variables[each] if v.space == "shared" and v.external
        )
        dynamic_offset = aligned(shared_bytes, max([16, *(variable.alignment for variable in dynamic)]))
        self._layout.shared = common | own
        origins = None
        if self._layout.checked:
            analyses = [self.graph.analyses[each] for each in functions]
            origins = Origins(analyses, self.graph.address_taken, self._layout)
        for each in functions:
            if each not in self._routines:
                self._routine(each, origins)
        stack_bytes = sum(aligned(self._routines[each][1], abi.STACK_ALIGNMENT) for each in functions)
        offsets, parameter_bytes = lay_out(kernel.parameters)
        for what, nbytes, limit in (
            ("shared memory", shared_bytes, abi.MAX_SHARED_BYTES),
            ("local memory", stack_bytes, MAX_LOCAL_BYTES),
            ("parameters", parameter_bytes, MAX_PARAMETER_BYTES),
        ):
            if nbytes > limit:
                raise PtxError(f"{name} has {nbytes} bytes of {what}, and the limit is {limit}", place)
        stack_bytes += RECURSION_BYTES * self.graph.is_recursive(functions)
        limits = (
            math.prod(kernel.directives[each]) for each in ("maxntid", "reqntid") if each in kernel.directives
        )
        descriptor = _struct(
            *(
                f"i32 {n}"
                for n in (machine.KERNEL_ABI, min([abi.MAX_THREADS_PER_BLOCK, *limits]), shared_bytes)
            ),
            "ptr null",
            "ptr @program",
            self._routines[kernel][0],
            self._string(name),
            self._numbers([number for each, offset in offsets.items() for number in (offset, each.size)]),
            *(f"i32 {n}" for n in (len(offsets), stack_bytes, dynamic_offset)),
        )
        self._lines.append(f'@"rtcore.kernel.{kernel.name}" = constant {descriptor}')

    def _routine(self, translated: Function, origins: Origins | None) -> None:
        name = f"{translated.name}.code"
        routine = function.translate(self.graph.analyses[translated], self._layout, origins, name)
        self._lines.append(routine.text)
        counts = (
            routine.frame_bytes,
            routine.local_bytes,
            len(translated.results),
            len(routine.formals) // 2,
        )
        fields = (f'ptr @"{name}"', self._numbers(routine.formals), *(f"i32 {signed(n, 32)}" for n in counts))
        self._routines[translated] = _struct(*fields), routine.local_bytes

    # Data

    def _variable(self, variable: Variable, index: int) -> None:
        fields, end = [], 0
        for offset, name, addend in variable.addresses:
            fields += [_bytes(variable.content[end:offset]), self._address(name, addend)]
            end = offset + 8
        content = variable.content[end:].rstrip(b"\0")
        fields += [_bytes(content), f"[{max(variable.size - end - len(content), 1)} x i8] zeroinitializer"]
        if content or end:
            if variable.size > 1 << 30:
                raise PtxError(f"{variable.name} has initial values, and is larger than the limit of 1 GiB")
            value = f"<{{ {', '.join(map(_type_of, fields))} }}> <{{ {', '.join(fields)} }}>"
        else:
            value = fields[-1]
        self._lines.append(f"@variable{index} = internal global {value}, align {max(variable.alignment, 64)}")
        if self._module.variables.get(variable.name) is variable:
            descriptor = _struct(f"ptr @variable{index}", f"i64 {variable.size}")
            self._lines.append(f'@"rtcore.variable.{variable.name}" = constant {descriptor}')

    def _address(self, name: str, addend: int) -> str:
        variable, callee = self._module.variables.get(name), self._module.functions.get(name)
        if not variable and not callee:
            raise PtxError(f"an initial value names {name[:200]}, which the module does not declare")
        if variable and variable in self._layout.variables:
            return f"ptr getelementptr (i8, ptr @variable{self._layout.variables[variable]}, i64 {addend})"
        return f"i64 {self._layout.functions.get(callee, 0) if callee else 0}"

    def _site(self, site: abi.Site) -> str:
        numbers = (site.kind, site.flags, site.size, site.stride, site.place.line, len(site.details))
        texts = self._string(site.place.file), self._string(site.name)
        return _struct(*(f"i32 {signed(int(n), 32)}" for n in numbers), self._numbers(site.details), *texts)

    def _constant(self, value: str) -> str:
        if value not in self._constants:
            self._constants[value] = name = f"@constant{len(self._constants)}"
            self._lines.append(f"{name} = private constant {value}")
        return f"ptr {self._constants[value]}"

    def _array(self, type: str, items: Sequence[str]) -> str:
        return self._constant(f"[{len(items)} x {type}] [{', '.join(items)}]") if items else "ptr null"

    def _numbers(self, numbers: Sequence[int]) -> str:
        return self._array("i32", [f"i32 {signed(int(number), 32)}" for number in numbers])

    def _string(self, text: str) -> str:
        return self._constant(_bytes(text.encode(errors="replace") + b"\0"))


def _bytes(data: bytes) -> str:
    return f'[{len(data)} x i8] c"{"".join(map(_ESCAPES.__getitem__, data))}"'


def _type_of(value: str) -> str:
    end = {"[": "]", "{": "}"}.get(value[0])
    return value[: value.index(end) + 1] if end else value.partition(" ")[0]


def _struct(*fields: str) -> str:
    return f"{{ {', '.join(map(_type_of, fields))} }} {{ {', '.join(fields)} }}"
