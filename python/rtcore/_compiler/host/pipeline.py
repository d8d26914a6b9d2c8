"""The steps from CUDA C to a shared object: analyse, preprocess, rewrite, compile, edit, link."""

import os
import re
import tempfile
from collections.abc import Mapping
from dataclasses import replace

from rtcore._compiler.analysis import analyze
from rtcore._compiler.diagnostics import compile_error
from rtcore._compiler.host import (
    assembly,
    exports,
    flags,
    kernel_traits,
    machine,
    subset,
    toolchain,
    workspace,
)
from rtcore._compiler.host.kernel_traits import Traits
from rtcore._compiler.host.rewrite import PTX_SYMBOL, Place, Source, rewrite
from rtcore._compiler.includes import scan
from rtcore._compiler.program import Program
from rtcore._compiler.request import Request
from rtcore._errors import CompileError

_UNDEFINED_PTX = re.compile(rf"undefined[^\n]*{PTX_SYMBOL}(\d+)")
_OWN_INCLUDE_CHAIN = re.compile(rf"^(?:In file included| +) from {workspace.MAIN}:.*\n", re.M)


def build_program(request: Request) -> Program:
    toolchain.command()  # a missing compiler is reported before any work is done
    request = replace(request, options=("-D__RTCORE_CPU__=1", *request.options))
    includes = scan(request)
    analysis = analyze(request, includes)
    traits = kernel_traits.read(analysis.ptx)
    table = exports.describe(analysis, traits, request.filename)
    try:
        with tempfile.TemporaryDirectory(prefix="rtcore-") as folder:
            build = _Build(request, traits, folder)
            prologue = "#include <rtcore_cpu/lockstep.h>" if build.lockstep else ""
            binary = build.run(
                workspace.lay_out(folder, request, includes, analysis.ptx, prologue, table.text)
            )
    except OSError as error:
        raise CompileError(
            f"Cannot compile {request.filename}: its temporary files cannot be written ({error}). "
            "Set TMPDIR to a folder with free space."
        ) from error
    return Program(
        binary=binary,
        arch=request.arch,
        name=request.name,
        kernels=table.kernels,
        variables=table.variables,
        log=analysis.log,
        target=machine.target(),
    )


class _Build:
    def __init__(self, request: Request, traits: Mapping[str, Traits], folder: str) -> None:
        self._request = request
        self._traits = traits
        self._folder = folder
        self.lockstep = any(trait.uses_volatile for trait in traits.values())

    def run(self, search_path: list[str]) -> bytes:
        self._call(
            [*flags.preprocess(self._request.options), *search_path, workspace.MAIN, "-o", "module.ii"]
        )
        prelude, _, rest = self._read("module.ii").partition(workspace.USER_START)
        user_text, _, table = rest.rpartition(workspace.USER_END)
        source = Source(user_text)
        code = (trait.code for trait in self._traits.values())
        refusals = subset.check_instructions(code, source, self._request.filename)
        if refusals:
            raise compile_error(self._request.filename, refusals)
        inline_ptx = rewrite(source)
        declarations = "".join(f'extern "C" void {PTX_SYMBOL}{n}();' for n in range(len(inline_ptx)))
        self._write("module.ii", prelude + declarations + source.text() + table)
        self._compile(clang="CompiledByClang" in prelude)
        return self._link(inline_ptx)

    def _compile(self, *, clang: bool) -> None:
        arguments = flags.compile_to_assembly(self._request.options, clang=clang, lockstep=self.lockstep)
        self._call([*arguments, "module.ii", "-o", "module.s"])
        # Clang writes no report for a module without functions.
        has_report = os.path.exists(os.path.join(self._folder, "module.su"))
        frame_bytes = assembly.frame_bytes(self._read("module.su") if has_report else "")
        self._write("module.s", assembly.finish(self._read("module.s"), machine.architecture(), frame_bytes))

    def _link(self, inline_ptx: list[Place]) -> bytes:
        arguments = [*flags.LINK, "module.s", "-o", "module.so", *flags.LIBRARIES]
        succeeded, log = toolchain.run(arguments, self._folder)
        if not succeeded:
            reached = sorted(set(map(int, _UNDEFINED_PTX.findall(log))))
            refusals = "".join(subset.refusal(inline_ptx[number], "inline PTX") for number in reached)
            raise compile_error(self._request.filename, refusals or log)
        with open(os.path.join(self._folder, "module.so"), "rb") as file:
            return file.read()

    def _call(self, arguments: list[str]) -> None:
        succeeded, log = toolchain.run(arguments, self._folder)
        if not succeeded:
            raise compile_error(self._request.filename, subset.explain(_OWN_INCLUDE_CHAIN.sub("", log)))

    def _read(self, name: str) -> str:
        return workspace.read(os.path.join(self._folder, name))

    def _write(self, name: str, text: str) -> None:
        workspace.write(os.path.join(self._folder, name), text)
