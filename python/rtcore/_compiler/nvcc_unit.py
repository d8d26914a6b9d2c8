"""A whole .cu file, compiled by nvcc so that it answers the questions that NVRTC does."""

import codecs
import os
import re
from collections.abc import Collection, Sequence
from dataclasses import replace

from rtcore._compiler import cxxtypes, names, nvcc, options, packages, ptx, toolkit
from rtcore._compiler.arch import GpuArch
from rtcore._compiler.includes import Includes
from rtcore._compiler.nvrtc import Output
from rtcore._compiler.request import Request
from rtcore._errors import CompileError
from rtcore._native._base import reraise_interrupt

# It lies alone in its folder, where quoted includes are sought first.
_SOURCE = "rtcore-source/rtcore-main.cu"
_PREPROCESSED, _PTX, _CUBIN = "rtcore-main.cpp1.ii", "program.ptx", "program.cubin"
_EARLY, _LATE, _PROBES, _HOST_OPTIONS = "rtcore-early.h", "rtcore-late.h", "rtcore-probes.h", "rtcore-options"
_ANSWER = re.compile(r"^[^\n]*?\b__rt_answer(\d+) = ([\w$]+);\n", re.M)
_KERNEL_HEAD = re.compile(r"\b__global__\b[^{;]*")
_ENTERED_FILE = re.compile(rb'^# 1 "(.+)" 1\b', re.M)
_HOST_PLACE = re.compile(r"^(\S.*?):(\d+):\d+: (?=(?:fatal )?error|warning)", re.M)
_HOST_MISSING = re.compile(r"fatal error: (?:(.+): No such file or directory|'(.+)' file not found)")


class Unit:
    """The source with its headers and options, as each run of nvcc gets it."""

    call = "nvcc"
    implicit_header = False

    def __init__(self, request: Request, includes: Includes, target: GpuArch, extra: Sequence[str]) -> None:
        self._request, self._includes, self._target = request, includes, target
        self._tools = nvcc.find_tools()
        given = [*request.options, *extra]
        defaults = packages.default_options([request.text, *includes.headers.values()])
        if any(option.startswith("--std=") for option in given):
            defaults = [option for option in defaults if options.is_macro(option)]
        others, self._late = options.split_macros([*defaults, *given])
        self._early = options.directives(filter(options.is_macro, others))
        forced = [option for option in others if option.startswith(options.PRE_INCLUDE)]
        self._forced = [option.removeprefix(options.PRE_INCLUDE) for option in forced]
        self._options = nvcc.checked_options(o for o in others if o not in forced and not options.is_macro(o))
        self._workspace = nvcc.Workspace(self._tools)

    def close(self) -> None:
        self._workspace.close()

    def compile(self, expressions: Sequence[str]) -> Output:
        self._stage()
        output = self._run("", ["--keep", *self._options], expressions)
        if not output.succeeded:
            return output
        self._note_dependencies()
        text = _ANSWER.sub("", output.ptx)
        if not options.is_debug_build(self._options):  # debugging information names each kernel
            text = _without_library_kernels(text, output.symbols.values(), self._request.text)
        if self._target.virtual:
            return replace(output, ptx=text)
        self._workspace.write(_PTX, text)
        status, log = self._workspace.run(
            ["--cubin", f"-arch={self._target}", *self._options, _PTX, "-o", _CUBIN]
        )
        cubin = b"" if status else self._workspace.read(_CUBIN)
        return replace(output, status=status, log=output.log + log, ptx=text, cubin=cubin)

    def probe(self, appendix: str, expressions: Sequence[str]) -> Output:
        return self._run(appendix, ["-include", _PROBES, *options.for_probes(self._options)], expressions)

    def debug(self, appendix: str) -> Output:
        return self._run(appendix, ["-include", _PROBES, *options.for_debugging(self._options)], ())

    def _stage(self) -> None:
        request, write = self._request, self._workspace.write
        # Deep enough that no "../name.h" leaves the workspace.
        headers = "rtcore-headers" + "/_" * max(
            (name.split("/").count("..") for name in request.headers), default=0
        )
        for name, text in request.headers.items():
            if os.path.isabs(name):
                raise CompileError(f"With nvcc, a name in headers= must be a relative path, not {name!r}")
            try:
                write(os.path.normpath(os.path.join(headers, name)), _from_line_one(name, text))
            except (IsADirectoryError, NotADirectoryError, FileExistsError) as error:
                reraise_interrupt(error)
                raise CompileError(f"With nvcc, {name!r} in headers= must be able to name a file") from None
        write(_EARLY, self._early)
        forced = (
            os.path.join(self._without_quotes(folder), name)
            for folder, name in map(os.path.split, self._forced)
        )
        write(
            _LATE,
            _from_line_one("command-line", self._late + "".join(f'#include "{path}"\n' for path in forced)),
        )
        write(_PROBES, cxxtypes.PROBE_HEADER)
        words = ["-imacros", _EARLY]  # before cuda_runtime.h, which nvcc includes first
        searched: dict[str, Sequence[str | None]] = {
            "-iquote": [headers, request.directory],
            "-I": [headers, *request.include_dirs],
            "-idirafter": self._tools.package_dirs,
        }
        for flag, folders in searched.items():
            words += (word for folder in folders if folder for word in (flag, self._without_quotes(folder)))
        write(_HOST_OPTIONS, nvcc.response_file(words))

    def _without_quotes(self, folder: str) -> str:
        return self._workspace.link(folder) if '"' in folder else folder

    def _run(self, appendix: str, words: Sequence[str], expressions: Sequence[str]) -> Output:
        """A name expression becomes a variable, whose value the PTX gives as a symbol."""
        questions = (
            f"__device__ void* __rt_answer{n} = (void*)({each});" for n, each in enumerate(expressions)
        )
        source = _from_line_one(self._request.filename, f"{self._request.text}\n{appendix}\n")
        self._workspace.write(_SOURCE, source + _from_line_one("__nv_name_map", "\n".join(questions)))
        target = f"-arch={replace(self._target, virtual=True)}"
        always = [
            "--expt-relaxed-constexpr",
            "--extended-lambda",
            "-include",
            _LATE,
            f"-Xcompiler=@{_HOST_OPTIONS}",
        ]
        status, log = self._workspace.run(["--ptx", target, *words, *always, _SOURCE, "-o", _PTX])
        log = _HOST_PLACE.sub(r"\1(\2): ", log).replace(_SOURCE, self._request.filename)
        log = _HOST_MISSING.sub(
            lambda m: f'catastrophic error: cannot open source file "{m[1] or m[2]}"', log
        )
        if status:
            return Output(status, "", log)
        text = self._workspace.read(_PTX).decode(errors="replace").replace(f'"{self._workspace.path}/', '"')
        symbols = {expressions[int(number)]: symbol for number, symbol in _ANSWER.findall(text)}
        if unanswered := [each for each in expressions if each not in symbols]:
            return Output(1, "", f"{log}kernels=: error: {unanswered[0].removeprefix('&')} is not a kernel\n")
        return Output(0, "", log, text, symbols=symbols)

    def _note_dependencies(self) -> None:
        """The preprocessor marks each file that it enters."""
        if (dependencies := self._includes.dependencies) is None:
            return
        for quoted in set(_ENTERED_FILE.findall(self._workspace.read(_PREPROCESSED))):
            path = os.path.join(self._workspace.path, os.fsdecode(codecs.escape_decode(quoted)[0]))
            if path.startswith(self._workspace.path + "/"):
                path = os.path.realpath(path)
            if not path.startswith(self._workspace.path + "/") and path not in dependencies.digests:
                dependencies.stamps[path] = toolkit.stamp(path)


def _from_line_one(filename: str, text: str) -> str:
    quoted = ptx.file_name(filename).replace("\\", "\\\\")
    return f'#line 1 "{quoted}"\n{text}\n'


def _without_library_kernels(text: str, asked: Collection[str], source: str) -> str:
    """Host code that calls Thrust or CUB instantiates their kernels, which nobody could launch from here.

    A source's own kernels stay, as those of a PyTorch operator are often in PyTorch's namespace.
    """
    own = {name for head in _KERNEL_HEAD.findall(source) for name in re.findall(r"(\w+)\s*\(", head)}
    unwanted = [
        function
        for function in ptx.functions(text)
        if function.is_kernel
        and function.symbol not in asked
        and (name := names.split_function(function.symbol)[0]).startswith(names.LIBRARY_SCOPES)
        and name.partition("<")[0].rpartition("::")[2] not in own
    ]

    def without(functions: Sequence[ptx.Function]) -> str:
        edges = [0, *(edge for function in functions for edge in function.span), len(text)]
        return "".join(text[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True))

    rest = re.sub(r"//.*", "", without(unwanted))
    return without([function for function in unwanted if function.symbol not in rest])
