"""Writes the C++ that exports a module's kernels and variables, as cpu_kernel.h describes them."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from rtcore._compiler.analysis import Analysis
from rtcore._compiler.diagnostics import compile_error
from rtcore._compiler.host.kernel_traits import Traits
from rtcore._compiler.host.workspace import quote
from rtcore._compiler.signature import KernelInfo, VariableInfo


class Exports(NamedTuple):
    text: str
    kernels: list[KernelInfo]
    variables: list[VariableInfo]


def describe(analysis: Analysis, traits: Mapping[str, Traits], filename: str) -> Exports:
    lines = ['#line 1 "(kernel table)"']
    kernels: list[KernelInfo] = []
    for kernel in analysis.kernels:
        expression = analysis.expressions.get(kernel.symbol)
        if expression is None or kernel.parameters is None:
            raise compile_error(
                filename,
                f"{filename}: error: the CPU device cannot launch {kernel.name}, because code at the end of "
                "the file cannot name it or its parameter types. Declare them at namespace scope.",
            )
        # The GPU's symbol stays a way to ask for the kernel, which tells overloads apart.
        exported = replace(
            kernel, symbol=f"rtcore_kernel_{len(kernels)}", aliases=(*kernel.aliases, kernel.symbol)
        )
        kernels.append(exported)
        layout = ", ".join(f"{parameter.size}, {parameter.alignment}" for parameter in kernel.parameters)
        mismatch = f"the parameters of {kernel.name} have another size or alignment on the CPU than on a GPU"
        # The cast picks the kernel from among device functions of the same name.
        pointer = f"decltype(rtcore_cpu::rtcore_kernel_pointer({expression}))"
        trait = traits[kernel.symbol]
        index = f", {trait.index_type}" if trait.schedule == "vector" else ""
        lines += [
            f"static_assert(rtcore_cpu::has_layout<{pointer}>({{{layout}}}), {quote(mismatch)});",
            f"RTCORE_EXPORT const rtcore_cpu::rt_cpu_kernel {exported.symbol} = {{"
            f"RT_CPU_KERNEL_ABI, {trait.max_threads_per_block}, {trait.static_shared_bytes}, "
            f"rtcore_cpu::rtcore_run_{trait.schedule}<static_cast<{pointer}>({expression}){index}>}};",
        ]

    variables: list[VariableInfo] = []
    for variable in analysis.variables:
        if expression := analysis.expressions.get(variable.symbol):
            variables.append(replace(variable, symbol=f"rtcore_variable_{len(variables)}"))
            lines.append(
                f"RTCORE_EXPORT const rtcore_cpu::rt_cpu_variable {variables[-1].symbol} = "
                f"{{(void*)({expression}), sizeof(*({expression}))}};"
            )
    return Exports("\n".join(lines), kernels, variables)
