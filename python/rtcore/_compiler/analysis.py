"""Compiles a request with NVRTC, and learns from the compiler what is in the result."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from rtcore._compiler import cxxtypes, names, nvrtc, probing, ptx, shims, toolkit
from rtcore._compiler.arch import GpuArch
from rtcore._compiler.diagnostics import compile_error
from rtcore._compiler.includes import Includes, scan
from rtcore._compiler.options import PRE_INCLUDE, split_macros
from rtcore._compiler.request import Request
from rtcore._compiler.signature import KernelInfo, VariableInfo
from rtcore._errors import CompileError

# What __CUDA_ARCH__ stands for when the target is the CPU.
_ARCH_FOR_CPU = GpuArch(80, virtual=True)
_PROBE_HEADER, _IMPLICIT_HEADER, _MACRO_HEADER = "__rt_probe.h", "__rt_implicit.h", "command-line"
_NAME_EXPRESSION_PLACE = re.compile(r"__nv_name_map\(\d+\)")
_MISSING_NAME = re.compile(r'identifier "(\w+)" is undefined|namespace "std" has no member "(\w+)"')
_NOT_FOR_PROBES = re.compile(r"--?(?:warning-as-error|diag-error|time|fdevice-time-trace)\b")


@dataclass(frozen=True)
class Analysis:
    kernels: tuple[KernelInfo, ...]
    variables: tuple[VariableInfo, ...]
    expressions: dict[str, str]  # by symbol: C++ for its address, valid after the end of the source
    ptx: str
    cubin: bytes  # empty unless the target is a real GPU
    log: str
    implicit_header: bool  # whether the source needed shims.IMPLICIT_HEADER


class _Unit:
    """The source with its headers and options, as each run of NVRTC gets it."""

    def __init__(self, request: Request, includes: Includes, extra_options: Sequence[str]) -> None:
        self.implicit_header = False
        self._text = includes.text
        self._filename = request.filename
        self._target = GpuArch.parse(request.arch) or _ARCH_FOR_CPU
        _check_supported(self._target)
        options, macros = split_macros([*includes.options, *extra_options])
        self._headers = {
            **shims.SHIMS,
            **includes.headers,
            _PROBE_HEADER: cxxtypes.PROBE_HEADER,
            _IMPLICIT_HEADER: shims.IMPLICIT_HEADER,
            _MACRO_HEADER: macros,
        }
        folders = (*request.include_dirs, *toolkit.include_dirs())
        self._options = [PRE_INCLUDE + _MACRO_HEADER, *options, *(f"-I{folder}" for folder in folders)]

    def compile(self, expressions: Sequence[str]) -> nvrtc.Output:
        output = self._run("\n", [f"--gpu-architecture={self._target}", *self._options], expressions)
        missing = {first or second for first, second in _MISSING_NAME.findall(output.log)}
        if not output.succeeded and missing & shims.IMPLICIT_NAMES and not self.implicit_header:
            self.implicit_header = True
            self._options.insert(1, PRE_INCLUDE + _IMPLICIT_HEADER)
            return self.compile(expressions)
        return output

    def probe(self, appendix: str, expressions: Sequence[str]) -> nvrtc.Output:
        kept = (option for option in self._options if not _NOT_FOR_PROBES.match(option))
        options = [
            f"--gpu-architecture={replace(self._target, virtual=True)}",
            "--fdevice-syntax-only",
            "--disable-warnings",
            PRE_INCLUDE + _PROBE_HEADER,
            *("--std=c++11" if option == "--std=c++03" else option for option in kept),
        ]
        return self._run(appendix, options, expressions)

    def _run(self, appendix: str, options: Sequence[str], expressions: Sequence[str]) -> nvrtc.Output:
        return nvrtc.run(self._text + appendix, self._filename, self._headers, options, expressions)


def analyze(
    request: Request, includes: Includes | None = None, extra_options: Sequence[str] = ()
) -> Analysis:
    """`extra_options` are NVRTC's, in their long form, and follow the request's own."""
    includes = includes or scan(request)
    unit = _Unit(request, includes, extra_options)
    output = unit.compile([f"&{instance}" for instance in request.instances])
    log = _NAME_EXPRESSION_PLACE.sub("kernels=", output.log)
    if not output.succeeded:
        status = {"code": output.status, "name": output.status_name, "call": "nvrtcCompileProgram"}
        raise compile_error(request.filename, log or output.status_name, **status)

    module = ptx.parse(output.ptx)
    asked = {instance: output.symbols[f"&{instance}"] for instance in request.instances}
    variables = names.name_variables(module.variables)
    subjects = _subjects(module, variables, asked, [includes.text, *includes.headers.values()])
    probing.infer_types(list(subjects.values()), unit.probe)

    kernels = [
        _typed_kernel(kernel, subjects[kernel.symbol], module.kernels[kernel.symbol])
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


def _check_supported(target: GpuArch) -> None:
    supported = nvrtc.supported_archs()
    if target.number not in supported:
        major, minor = nvrtc.version()
        choices = ", ".join(f"sm_{number}" for number in supported)
        raise CompileError(f"NVRTC {major}.{minor} cannot compile for {target}. It knows {choices}.")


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


def _typed_kernel(kernel: KernelInfo, subject: probing.Subject, sizes: tuple[int, ...]) -> KernelInfo:
    if subject.types is None:
        return kernel
    parameters = tuple(ctype for ctype, _ in subject.types)
    # Arguments are packed by these types, so they must agree with the code that reads them.
    if tuple(parameter.size for parameter in parameters) != sizes:
        return kernel
    return replace(kernel, parameters=parameters)


def _typed_variable(variable: VariableInfo, subject: probing.Subject) -> VariableInfo:
    if subject.types is None:
        return variable
    [(element, shape)] = subject.types
    return replace(variable, element=element, shape=shape)
