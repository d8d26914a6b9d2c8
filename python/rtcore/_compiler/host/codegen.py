"""Compiles LLVM IR to an object file for this processor. It is the only module that uses llvmlite."""

import functools
from types import ModuleType
from typing import NamedTuple

from rtcore import _shortage
from rtcore._compiler.host import machine
from rtcore._errors import CompileError

_LIBRARY_BYTES = 200 << 20
# LLVM ends the process when it runs out of memory.
_BYTES_TO_COMPILE, _BYTES_FOR_EACH_CHARACTER = 64 << 20, 100


class Processor(NamedTuple):
    name: str
    features: frozenset[str]
    flags: str  # the features as LLVM takes them, with those that are absent


@functools.cache
def _llvm() -> ModuleType:
    _shortage.require("LLVM cannot be loaded", nbytes=_LIBRARY_BYTES, descriptors=2)
    try:
        llvm = _shortage.import_late("llvmlite.binding", "LLVM")
    except ModuleNotFoundError as error:
        raise CompileError(
            "llvmlite is not installed, and the CPU device needs it. Run: pip install llvmlite"
        ) from error
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm


@functools.cache
def processor() -> Processor:
    if not machine.features():
        return Processor("", frozenset(), "")
    features = _llvm().get_host_cpu_features()
    return Processor(
        _llvm().get_host_cpu_name(), frozenset(filter(features.get, features)), features.flatten()
    )


def compile_object(text: str) -> bytes:
    llvm, host = _llvm(), processor()
    _shortage.require("LLVM cannot run", nbytes=_BYTES_TO_COMPILE + _BYTES_FOR_EACH_CHARACTER * len(text))
    triple = llvm.get_process_triple()
    target = llvm.Target.from_triple(triple)
    with (
        llvm.create_context() as context,
        target.create_target_machine(
            host.name, host.flags, opt=2, reloc="pic", codemodel="small"
        ) as generator,
    ):
        head = f'target triple = "{triple}"\ntarget datalayout = "{generator.target_data}"\n'
        with llvm.parse_assembly(head + text, context) as module:
            module.verify()
            with (
                llvm.create_pipeline_tuning_options(speed_level=2) as options,
                llvm.create_pass_builder(generator, options) as builder,
                llvm.create_new_module_pass_manager() as passes,
            ):
                # NVIDIA's compiler has optimised the code already. This only tidies up after the translation.
                passes.add_sroa_pass()
                passes.add_sccp_pass()
                passes.add_instruction_combine_pass()
                passes.add_simplify_cfg_pass()
                passes.add_aggressive_dce_pass()
                passes.run(module, builder)
            return bytes(generator.emit_object(module))
