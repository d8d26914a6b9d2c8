"""The steps from CUDA C to a shared object: analyse, preprocess, rewrite, compile, edit, link."""

import errno
import os
import re
import tempfile
from collections.abc import Callable
from dataclasses import replace

from rtcore import _shortage
from rtcore._compiler.analysis import analyze
from rtcore._compiler.diagnostics import compile_error
from rtcore._compiler.host import (
    argument_order,
    assembly,
    casts,
    exports,
    flags,
    kernel_traits,
    machine,
    shifts,
    toolchain,
    workspace,
)
from rtcore._compiler.host.rewrite import PTX_SYMBOL, Place, Source, rewrite
from rtcore._compiler.host.subset import Refusals
from rtcore._compiler.includes import scan
from rtcore._compiler.program import Program
from rtcore._compiler.request import Request
from rtcore._errors import CompileError
from rtcore._native._base import reraise_interrupt

_OWN_INCLUDE_CHAIN = re.compile(rf"^(?:In file included| +) from {workspace.MAIN}:.*\n", re.M)


def build_program(request: Request) -> Program:
    toolchain.command()  # a missing compiler is reported before any work is done
    build = _Build(replace(request, options=("-D__RTCORE_CPU__=1", *request.options)))
    try:
        with tempfile.TemporaryDirectory(prefix="rtcore-") as folder:
            binary = build.run(os.path.abspath(folder))
    except OSError as error:
        reraise_interrupt(error)
        _shortage.reraise(f"Cannot compile {request.filename}", error)
        if error.errno in (errno.EMFILE, errno.ENFILE):
            raise
        raise CompileError(
            f"Cannot compile {request.filename}: its temporary files cannot be written ({error}). "
            "Set TMPDIR to a folder with free space."
        ) from error
    return Program(
        binary=binary,
        arch=request.arch,
        name=request.name,
        kernels=build.exports.kernels,
        variables=build.exports.variables,
        log=build.analysis.log,
        target=machine.target(),
    )


class _Build:
    def __init__(self, request: Request) -> None:
        self._request = request
        self._includes = scan(request)
        self.analysis = analyze(request, self._includes)
        traits = kernel_traits.read(self.analysis.ptx)
        self.exports = exports.describe(self.analysis, traits, request.filename)
        self._kernel_code = [trait.code for trait in traits.values()]
        self._lockstep = any(trait.uses_volatile for trait in traits.values())
        self._refusals = Refusals({request.filename: self._includes.text, **self._includes.headers})

    def run(self, folder: str) -> bytes:
        prelude, _, rest = self._preprocess(folder).partition(workspace.USER_START)
        user_text, _, table = rest.rpartition(workspace.USER_END)
        source = Source(user_text, workspace.library_folders())
        if refusals := self._refusals.of_instructions(self._kernel_code, source):
            raise compile_error(self._request.filename, refusals)
        clang = "CompiledByClang" in prelude
        # These know no types. If the compiler rejects their work, they are dropped from the first on.
        edits: list[Callable[[Source], None]] = [] if clang else [argument_order.sequence]
        checks = []
        if shifts.needed(self._kernel_code):
            edits.append(shifts.clamp)
            checks.append("shift-exponent")
        if casts.needed(self._kernel_code):
            edits.append(casts.saturate)
            checks.append("float-cast-overflow")
        failures: dict[str, CompileError] = {}
        for first in range(len(edits) + 1):
            source.undo()
            for edit in edits[first:]:
                edit(source)
            inline_ptx = rewrite(source)
            text = (
                "".join(f'extern "C" void {PTX_SYMBOL}{n}();' for n in range(len(inline_ptx))) + source.text()
            )
            if text in failures:
                continue
            try:
                self._compile(folder, prelude + text + table, clang, checks)
            except CompileError as error:
                failures[text] = error
            else:
                return self._link(folder, source, inline_ptx)
        raise failures[text]

    def _preprocess(self, folder: str) -> str:
        prologue = "#include <rtcore_cpu/lockstep.h>" if self._lockstep else ""
        search_path = workspace.lay_out(
            folder, self._request, self._includes, self.analysis, prologue, self.exports.text
        )
        self._call(
            folder,
            [*flags.preprocess(self._request.options), *search_path, workspace.MAIN, "-o", "module.ii"],
        )
        return workspace.requote_line_markers(workspace.read(os.path.join(folder, "module.ii")))

    def _compile(self, folder: str, text: str, clang: bool, checks: list[str]) -> None:
        stem = os.path.join(folder, "module")
        workspace.write(f"{stem}.ii", text)
        arguments = flags.compile_to_assembly(
            self._request.options, clang=clang, lockstep=self._lockstep, checks=checks
        )
        self._call(folder, [*arguments, "module.ii", "-o", "module.s"])
        # Clang writes no report for a module without functions.
        frame_bytes = assembly.frame_bytes(
            workspace.read(f"{stem}.su") if os.path.exists(f"{stem}.su") else ""
        )
        workspace.write(
            f"{stem}.s", assembly.finish(workspace.read(f"{stem}.s"), machine.architecture(), frame_bytes)
        )

    def _link(self, folder: str, source: Source, inline_ptx: list[Place]) -> bytes:
        succeeded, log = toolchain.run([*flags.LINK, "module.s", "-o", "module.so", *flags.LIBRARIES], folder)
        if not succeeded:
            raise compile_error(self._request.filename, self._refusals.of_linker(log, source, inline_ptx))
        with open(os.path.join(folder, "module.so"), "rb") as file:
            return file.read()

    def _call(self, folder: str, arguments: list[str]) -> None:
        succeeded, log = toolchain.run(arguments, folder)
        if not succeeded:
            raise compile_error(
                self._request.filename, self._refusals.of_compiler(_OWN_INCLUDE_CHAIN.sub("", log))
            )
