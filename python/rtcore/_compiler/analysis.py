"""Compiles a request, and learns from the compiler what is in the result."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Protocol

from rtcore._compiler import cxxtypes, fields, flow, names, nvcc_unit, nvrtc, nvrtc_unit, probing, ptx
from rtcore._compiler.arch import GpuArch
from rtcore._compiler.diagnostics import compile_error
from rtcore._compiler.includes import Includes, scan
from rtcore._compiler.options import is_optimised, optimised
from rtcore._compiler.request import Request
from rtcore._compiler.signature import KernelInfo, VariableInfo

# What __CUDA_ARCH__ stands for when the target is the CPU.
_ARCH_FOR_CPU = GpuArch(80, virtual=True)
_NAME_EXPRESSION_PLACE = re.compile(r"__nv_name_map\(\d+\)")


@dataclass(frozen=True)
class Analysis:
    kernels: tuple[KernelInfo, ...]
    variables: tuple[VariableInfo, ...]
    expressions: dict[str, str]  # by symbol: C++ for its address, valid after the end of the source
    ptx: str
    cubin: bytes  # empty unless the target is a real GPU
    log: str
    implicit_header: bool  # whether the source needed shims.IMPLICIT_HEADER


class _Unit(Protocol):
    """The source with its headers and options, as each run of a compiler gets it."""

    call: str  # what an error says has failed
    implicit_header: bool

    def compile(self, expressions: Sequence[str]) -> nvrtc.Output:
        """The real compile, which comes first. Each expression is an address, whose symbol is wanted."""

    def probe(self, appendix: str, expressions: Sequence[str]) -> nvrtc.Output:
        """Compiles the source and the appendix, only to learn the symbols."""

    def debug(self, appendix: str) -> nvrtc.Output:
        """Compiles the source and the appendix to PTX with debugging information."""

    def close(self) -> None: ...


def analyze(
    request: Request, includes: Includes | None = None, extra_options: Sequence[str] = ()
) -> Analysis:
    """Uses NVRTC unless the request names nvcc. `extra_options` follow the request's own."""
    includes = includes or scan(request)
    target = GpuArch.parse(request.arch) or _ARCH_FOR_CPU
    with _open_unit(request, includes, target, extra_options) as unit:
        analysis = _analyze(request, includes, unit)
    if GpuArch.parse(request.arch) and not is_optimised(request.options):
        return replace(analysis, kernels=_settle_grid_barriers(analysis.kernels, request, includes, target))
    return analysis


def _open_unit(request: Request, includes: Includes, target: GpuArch, extra: Sequence[str]) -> closing[_Unit]:
    make_unit = nvcc_unit.Unit if request.frontend == "nvcc" else nvrtc_unit.Unit
    return closing(make_unit(request, includes, target, extra))


def _compile(request: Request, unit: _Unit) -> nvrtc.Output:
    return unit.compile([f"&{instance}" for instance in request.instances])


def _settle_grid_barriers(
    kernels: tuple[KernelInfo, ...], request: Request, includes: Includes, target: GpuArch
) -> tuple[KernelInfo, ...]:
    """Unoptimised code passes the barrier's address through the stack, where `flow` cannot follow it.

    So this reads the same source optimised. If that does not compile, the kernels stay as they are.
    """
    unsettled = [kernel for kernel in kernels if kernel.grid_barrier == "some"]
    if not unsettled:
        return kernels
    request = replace(request, options=optimised(request.options))
    includes = replace(includes, options=optimised(includes.options))
    with _open_unit(request, includes, replace(target, virtual=True), ()) as unit:
        code = flow.Code(_compile(request, unit).ptx)
    # nvcc gives a kernel with internal linkage another symbol in each run.
    namesakes = defaultdict(list)
    for symbol in code.functions:
        namesakes[names.demangle(symbol)].append(symbol)
    settled = {}
    for kernel in unsettled:
        symbol = kernel.symbol
        found = [symbol] if symbol in code.functions else namesakes[names.demangle(symbol)]
        if len(found) == 1:
            settled[symbol] = replace(kernel, grid_barrier=code.grid_barrier(code.functions[found[0]]))
    return tuple(settled.get(kernel.symbol, kernel) for kernel in kernels)


def _analyze(request: Request, includes: Includes, unit: _Unit) -> Analysis:
    output = _compile(request, unit)
    log = _NAME_EXPRESSION_PLACE.sub("kernels=", output.log)
    if not output.succeeded:
        status = {"code": output.status, "name": output.status_name or None, "call": unit.call}
        raise compile_error(request.filename, log or output.status_name, request.arch, **status)

    module = ptx.parse(output.ptx)
    asked = {instance: output.symbols[f"&{instance}"] for instance in request.instances}
    variables = names.name_variables(module.variables)
    subjects = _subjects(module, variables, asked, [includes.text, *includes.headers.values()])
    probing.infer_types(list(subjects.values()), unit.probe)
    if not fields.add_fields([subjects[symbol] for symbol in module.kernels], unit.debug):
        log += (
            f"{request.filename}: warning: it does not compile with -G, "
            "so struct arguments are checked only by their size\n"
        )

    code = flow.Code(output.ptx)
    kernels = [
        _typed_kernel(code, kernel, subjects[kernel.symbol], module.kernels[kernel.symbol])
        for kernel in names.name_kernels(module.kernels, asked)
    ]
    for kernel in kernels:
        if kernel.parameters is None:
            log += (
                f"{request.filename}: warning: the parameter types of {kernel.name} could not be found, "
                "so only the count and sizes of its arguments are checked\n"
            )
    return Analysis(
        kernels=tuple(kernels),
        variables=tuple(_typed_variable(variable, subjects[variable.symbol]) for variable in variables),
        expressions={
            symbol: subject.expression for symbol, subject in subjects.items() if subject.expression
        },
        ptx=output.ptx,
        cubin=output.cubin,
        log=log,
        implicit_header=unit.implicit_header,
    )


def _subjects(
    module: ptx.Module, variables: Sequence[VariableInfo], asked: Mapping[str, str], sources: Sequence[str]
) -> dict[str, probing.Subject]:
    bare_names = {symbol: names.split_function(symbol)[0] for symbol in module.kernels}
    counts = Counter(bare_names.values())
    subjects = {}
    for symbol, sizes in module.kernels.items():
        spellings = [spelling for spelling, lowered in asked.items() if lowered == symbol]
        candidates = probing.kernel_candidates(symbol, counts[bare_names[symbol]] > 1, spellings, sources)
        subjects[symbol] = probing.Subject(symbol, candidates, len(sizes))
    for variable in variables:
        candidates = probing.variable_candidates(variable.symbol, sources)
        subjects[variable.symbol] = probing.Subject(variable.symbol, candidates)
    return subjects


def _typed_kernel(
    code: flow.Code, kernel: KernelInfo, subject: probing.Subject, sizes: tuple[int, ...]
) -> KernelInfo:
    kernel = code.with_requirements(kernel)
    if subject.types is None:
        return kernel
    parameters = tuple(ctype for ctype, _ in subject.types)
    # Arguments are packed by these types, so they must agree with the code that reads them.
    if tuple(parameter.size for parameter in parameters) != sizes:
        return kernel
    if any(map(cxxtypes.is_tensor_map, parameters)):
        # A map is const even where the kernel stores through it, so only the code can tell.
        parameters = tuple(
            replace(ctype, written=written) if cxxtypes.is_tensor_map(ctype) else ctype
            for ctype, written in zip(parameters, code.written(kernel.symbol), strict=True)
        )
    return replace(kernel, parameters=parameters)


def _typed_variable(variable: VariableInfo, subject: probing.Subject) -> VariableInfo:
    if subject.types is None:
        return variable
    [(element, shape)] = subject.types
    return replace(variable, element=element, shape=shape)
