"""Compiles a request with NVRTC, and learns from the compiler what is in the result."""

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from rtcore._compiler import cxxtypes, names, nvrtc, probing, ptx, toolkit
from rtcore._compiler.arch import GpuArch
from rtcore._compiler.diagnostics import compile_error
from rtcore._compiler.includes import Includes, scan
from rtcore._compiler.request import Request
from rtcore._compiler.signature import KernelInfo, VariableInfo
from rtcore._compiler.standins import STAND_INS
from rtcore._errors import CompileError

# What __CUDA_ARCH__ stands for when the target is the CPU.
_CPU_STAND_IN = GpuArch(80, virtual=True)
_PROBE_HEADER_NAME = "__rt_probe.h"
_NAME_EXPRESSION_PLACE = re.compile(r"__nv_name_map\(\d+\)")
_NOT_FOR_PROBES = (
    "--warning-as-error",
    "--diag-error",
    "-diag-error",
    "--time",
    "-time",
    "--fdevice-time-trace",
)


@dataclass(frozen=True)
class Analysis:
    kernels: tuple[KernelInfo, ...]
    variables: tuple[VariableInfo, ...]
    expressions: dict[str, str]  # by symbol: C++ for its address, valid after the end of the source
    ptx: str
    cubin: bytes  # empty unless the target is a real GPU
    log: str


def analyze(request: Request, includes: Includes | None = None) -> Analysis:
    includes = includes or scan(request)
    target = GpuArch.parse(request.arch) or _CPU_STAND_IN
    _check_supported(target)
    folders = [f"-I{folder}" for folder in (*request.include_dirs, *toolkit.include_dirs())]
    headers = {**STAND_INS, **includes.headers}

    instances = [f"&{instance}" for instance in request.instances]
    options = [f"--gpu-architecture={target}", *includes.options, *folders]
    output = nvrtc.run(includes.text + "\n", request.filename, headers, options, instances)
    log = _NAME_EXPRESSION_PLACE.sub("kernels=", output.log).replace("#pragma nv_mangled_name &", "")
    if not output.succeeded:
        status = {"code": output.status, "name": output.status_name, "call": "nvrtcCompileProgram"}
        raise compile_error(request.filename, log or output.status_name, **status)

    module = ptx.parse(output.ptx)
    asked = {instance: output.symbols[f"&{instance}"] for instance in request.instances}
    sources = [includes.text, *includes.headers.values()]
    kernels = names.name_kernels(module.kernels, asked)
    variables = names.name_variables(module.variables)
    subjects = {}
    for symbol, sizes in module.kernels.items():
        spellings = [spelling for spelling, lowered in asked.items() if lowered == symbol]
        subjects[symbol] = probing.Subject(
            symbol, probing.kernel_candidates(symbol, spellings, sources), len(sizes)
        )
    for variable in variables:
        subjects[variable.symbol] = probing.Subject(
            variable.symbol, probing.variable_candidates(variable.symbol, sources)
        )
    probe_options = [*_probe_options(target, includes.options), *folders]
    probing.learn(
        list(subjects.values()),
        functools.partial(_run_probes, includes.text, request.filename, headers, probe_options),
    )

    kernels = [_typed_kernel(k, subjects[k.symbol], module.kernels[k.symbol]) for k in kernels]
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
    )


def _check_supported(target: GpuArch) -> None:
    supported = nvrtc.supported_archs()
    if target.number not in supported:
        major, minor = nvrtc.version()
        choices = ", ".join(f"sm_{number}" for number in supported)
        raise CompileError(f"NVRTC {major}.{minor} cannot compile for {target}. It knows {choices}.")


def _probe_options(target: GpuArch, options: Sequence[str]) -> list[str]:
    kept = [option for option in options if not option.startswith(_NOT_FOR_PROBES)]
    return [
        f"--gpu-architecture={replace(target, virtual=True)}",
        "--fdevice-syntax-only",
        "--disable-warnings",
        f"--pre-include={_PROBE_HEADER_NAME}",
        *("--std=c++11" if option == "--std=c++03" else option for option in kept),
    ]


def _run_probes(
    text: str,
    filename: str,
    headers: dict[str, str],
    options: Sequence[str],
    appendix: str,
    expressions: Sequence[str],
) -> nvrtc.Output:
    headers = {**headers, _PROBE_HEADER_NAME: cxxtypes.PROBE_HEADER}
    return nvrtc.run(text + appendix, filename, headers, options, expressions)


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
