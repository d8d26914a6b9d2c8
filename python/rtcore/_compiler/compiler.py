"""The public compiler."""

import os
from collections.abc import Iterable, Mapping

from rtcore import _shortage
from rtcore._compiler import arch as architectures
from rtcore._compiler import cache, toolkit
from rtcore._compiler.program import Program
from rtcore._compiler.request import Request, make_request
from rtcore._compiler.text import encode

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
    ) -> Program:
        """Compiles text or a file, or finds the result in the disk cache.

        `kernels` lists template instances such as "axpy<float>", `headers` maps names to text, and
        `options` are NVRTC's.
        """
        request = make_request(
            source,
            self._arch,
            name=name,
            kernels=kernels,
            headers=headers,
            options=options,
            include_dirs=include_dirs,
        )
        try:
            return cache.fetch(_cache_key(request)) or _compile_and_store(request)
        except (OSError, ImportError, MemoryError) as error:
            _shortage.reraise(f"Cannot compile {request.filename}", error)
            raise

    def __repr__(self) -> str:
        return f"rtcore.Compiler(arch={self._arch!r})"

    def __reduce__(self) -> tuple[type["Compiler"], tuple[str]]:
        return type(self), (self._arch,)


def _cache_key(request: Request) -> str:
    if request.arch != architectures.CPU:
        return cache.key_for(request, "")
    from rtcore._compiler import host

    return cache.key_for(request, host.fingerprint())


def _compile_and_store(request: Request) -> Program:
    _shortage.require(f"Cannot compile {request.filename}", descriptors=_SPARE_DESCRIPTORS)
    # A cache hit needs none of these.
    from rtcore._compiler.analysis import analyze
    from rtcore._compiler.includes import scan

    includes = scan(request)
    host_files: Iterable[str] = ()
    if request.arch == architectures.CPU:
        from rtcore._compiler import host

        program, host_files = host.build(request)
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
    if dependencies is not None and library is not None:
        dependencies.stamps.update([library])
        dependencies.stamps.update(
            (path, toolkit.stamp(path)) for path in host_files if path not in dependencies.digests
        )
        # A file saved during the compile may have been read in either state.
        if dependencies.up_to_date():
            cache.store(_cache_key(request), program, dependencies)
    return program
