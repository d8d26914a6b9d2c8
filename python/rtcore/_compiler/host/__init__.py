"""Compiles for the CPU device: translates PTX to native code, with a warp as a vector."""

import functools
import hashlib
import json
import os
import re
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import TYPE_CHECKING

from rtcore import _shortage
from rtcore._compiler import cache, ptx, toolkit
from rtcore._compiler.arch import CPU
from rtcore._compiler.host import machine
from rtcore._compiler.program import Program
from rtcore._compiler.request import Request
from rtcore._compiler.signature import KernelInfo

if TYPE_CHECKING:
    from rtcore._compiler.includes import Includes

_HAS_LINE_INFORMATION = ("-G", "--device-debug", "-lineinfo", "--generate-line-info")
_FILE = re.compile(r'\.file\s+\d+\s+("(?:[^"\\\n]|\\.)*")')


def build(request: Request, includes: "Includes") -> Program:
    # A cache hit needs none of these.
    from rtcore._compiler.analysis import analyze
    from rtcore._compiler.host.bypassing import find_returns
    from rtcore._compiler.host.parser import unquote
    from rtcore._compiler.shims import SHIMS

    lines = () if any(option in _HAS_LINE_INFORMATION for option in request.options) else ("-lineinfo",)
    analysis = analyze(request, includes, ("-D__RTCORE_CPU__=1", *lines))
    # The compilers make each name an absolute path, even that of text which lies in no file.
    shown = {os.path.abspath(ptx.file_name(name)): name for name in (*includes.headers, request.filename)}
    shown = {os.path.abspath(name): "" for name in SHIMS} | shown
    files = {}
    for path in map(unquote, _FILE.findall(analysis.ptx)):
        if path.startswith(toolkit.include_dirs()):
            files[path] = ""
        elif (name := shown.get(os.path.abspath(path))) is not None:
            files[path] = name
    returns = find_returns({**includes.headers, request.filename: includes.text})
    return Program(
        binary=_translate(analysis.ptx, request.filename, analysis.kernels, files, returns),
        arch=request.arch,
        name=request.name,
        kernels=analysis.kernels,
        variables=analysis.variables,
        log=analysis.log,
        target=machine.target(),
        ptx=analysis.ptx,
    )


def from_ptx(program: Program, code: str) -> Program:
    """The same program for this processor, given its PTX."""
    filename = f"{program.name}.ptx"
    binary = _cached(
        [code, filename, program.kernels], lambda: _translate(code, filename, program._kernel_infos, {}, [])
    )
    return Program(
        binary=binary,
        arch=CPU,
        name=program.name,
        kernels=program._kernel_infos,
        variables=program._variable_infos,
        log=program.log,
        target=machine.target(),
        ptx=code,
    )


def checked_code(source: bytes, symbol: str) -> bytes:
    """One kernel for the checker, from the `source` that its ordinary code carries."""
    parts = [hashlib.sha256(source).hexdigest(), symbol]
    return _cached(parts, lambda: bytes(_translation().translate_checked(source, symbol)))


def _cached(parts: Iterable[object], make: Callable[[], bytes]) -> bytes:
    key = hashlib.sha256(json.dumps([*parts, fingerprint()]).encode()).hexdigest()
    if program := cache.fetch(key, by_nvrtc=False):
        return program.binary
    binary = make()
    cache.store(key, Program(binary=binary, arch=CPU, name="translated"), cache.Dependencies())
    return binary


def _translation() -> ModuleType:
    return _shortage.import_late("rtcore._compiler.host.translation", "The translator of PTX")


def _translate(
    code: str,
    filename: str,
    kernels: Iterable[KernelInfo],
    files: dict[str, str],
    returns: list[tuple[str, int]],
) -> bytes:
    translation, names = _translation(), {kernel.symbol: kernel.name for kernel in kernels}
    return bytes(translation.translate(translation.Source(code, filename, names, files, returns)))


def fingerprint() -> str:
    """Everything outside the request that can change the output. Any version of LLVM gives valid code."""
    return "\n".join([machine.identity(), _own_files()])


@functools.cache
def _own_files() -> str:
    stamps = []
    _shortage.require("The compiler's own files cannot be listed", descriptors=1)  # walk would find none
    for folder, subfolders, files in os.walk(os.path.dirname(__file__)):
        subfolders[:] = sorted(set(subfolders) - {"__pycache__"})
        stamps += [toolkit.stamp(os.path.join(folder, name)) for name in sorted(files)]
    return " ".join(stamps)
