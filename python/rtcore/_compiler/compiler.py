"""The public compiler."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace

from rtcore import _shortage
from rtcore._compiler import arch as architectures
from rtcore._compiler import cache, toolkit
from rtcore._compiler.program import Program
from rtcore._compiler.request import Request, make_request
from rtcore._compiler.text import encode
from rtcore._errors import CompileError
from rtcore._native._base import reraise_interrupt, suppress

# The compilers take a file that they cannot open for one that is missing.
_SPARE_DESCRIPTORS = 16


class Compiler:
    """Compiles CUDA C++ for one architecture. It needs no GPU, and any thread may use it."""

    __module__ = "rtcore"
    __slots__ = ("__weakref__", "_arch")

    def __init__(self, arch: str = "sm_90") -> None:
        self.arch = arch

    @property
    def arch(self) -> str:
        """The target: "sm_90" or the like for a GPU, "compute_90" for PTX, or "cpu"."""
        return self._arch

    @arch.setter
    def arch(self, arch: str) -> None:
        self._arch = architectures.checked(arch)

    def compile(
        self,
        source: str | bytes | os.PathLike[str],
        *,
        name: str | None = None,
        kernels: Iterable[str] = (),
        headers: Mapping[str, str | bytes | os.PathLike[str]] | None = None,
        options: Iterable[str] = (),
        include_dirs: Iterable[str | os.PathLike[str]] = (),
        frontend: str = "auto",
    ) -> Program:
        """Compiles text or a file, or finds the result in the disk cache.

        `kernels` lists template instances such as "axpy<float>", `headers` maps names to text, and
        `options` are NVRTC's. `frontend` is "nvrtc", "nvcc", or "auto" for nvcc where NVRTC fails.
        """
        request = make_request(
            source,
            self._arch,
            name=name,
            kernels=kernels,
            headers=headers,
            options=options,
            include_dirs=include_dirs,
            frontend=frontend,
        )
        try:
            return _with_nvcc(request) if frontend == "nvcc" else _with_nvrtc_first(request)
        except (OSError, ImportError, MemoryError) as error:
            _shortage.reraise(f"Cannot compile {request.filename}", error)
            raise

    def __repr__(self) -> str:
        return f"rtcore.Compiler(arch={self._arch!r})"

    def __reduce__(self) -> tuple[type["Compiler"], tuple[str]]:
        return type(self), (self._arch,)


def _with_nvrtc_first(request: Request) -> Program:
    program = cache.fetch(_cache_key(request))
    if program is None and request.frontend == "auto":
        # Whole files are kept under a key that is slower to make.
        with suppress(CompileError):
            program = cache.fetch(_cache_key(request, by_nvcc=True), by_nvrtc=False)
    if program is not None:
        return program
    try:
        return _compile_and_store(request, by_nvcc=False)
    except CompileError as error:
        # ptxas would refuse nvcc's code too.
        if (
            request.frontend != "auto"
            or error.call != "nvrtcCompileProgram"
            or "\nptxas " in f"\n{error.log}"
        ):
            raise
        rejection = error
    from rtcore._compiler.diagnostics import is_for_nvcc

    try:
        return _compile_and_store(request, by_nvcc=True)
    except (CompileError, ValueError) as error:
        reraise_interrupt(error)
        if is_for_nvcc(rejection.log):
            if isinstance(error, CompileError) and error.log:
                raise
            rejection.args = (f"{rejection}\n{error}",)
    raise rejection


def _with_nvcc(request: Request) -> Program:
    cached = cache.fetch(_cache_key(request, by_nvcc=True), by_nvrtc=False)
    return cached or _compile_and_store(request, by_nvcc=True)


def _cache_key(request: Request, *, by_nvcc: bool = False) -> str:
    tools = ""
    if by_nvcc:
        from rtcore._compiler import nvcc

        tools += nvcc.find_tools().identity()
    if request.arch == architectures.CPU:
        from rtcore._compiler import host

        tools += host.fingerprint()
    return cache.key_for(request, tools)


def _compile_and_store(asked: Request, *, by_nvcc: bool) -> Program:
    request = replace(asked, frontend="nvcc" if by_nvcc else "nvrtc")
    _shortage.require(f"Cannot compile {request.filename}", descriptors=_SPARE_DESCRIPTORS)
    # A cache hit needs none of these.
    from rtcore._compiler.analysis import analyze
    from rtcore._compiler.includes import scan

    includes = scan(request)
    if request.arch == architectures.CPU:
        from rtcore._compiler import host

        program = host.build(request, includes)
    else:
        analysis = analyze(request, includes)
        program = Program(
            binary=analysis.cubin or encode(analysis.ptx) + b"\0",
            arch=request.arch,
            name=request.name,
            kernels=analysis.kernels,
            variables=analysis.variables,
            log=analysis.log,
        )

    dependencies, library = includes.dependencies, toolkit.loaded_library()
    if dependencies is not None and (by_nvcc or library is not None):
        dependencies.stamps.update([library] if library and not by_nvcc else [])
        # A file saved during the compile may have been read in either state.
        if dependencies.up_to_date():
            cache.store(_cache_key(asked, by_nvcc=by_nvcc), program, dependencies)
    return program
