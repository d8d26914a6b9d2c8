"""A source with its headers and options, as each run of NVRTC gets it."""

import re
from collections.abc import Sequence
from dataclasses import replace

from rtcore._compiler import cxxtypes, nvrtc, ptx, shims, toolkit
from rtcore._compiler.arch import GpuArch
from rtcore._compiler.includes import Includes
from rtcore._compiler.options import PRE_INCLUDE, for_debugging, for_probes, split_macros
from rtcore._compiler.request import Request
from rtcore._errors import CompileError

_PROBE_HEADER, _MACRO_HEADER = "__rt_probe.h", "command-line"
_IMPLICIT_HEADER, _TENSOR_MAP_HEADER = "__rt_implicit.h", "__rt_tensor_map.h"
# Each is added for a source that turns out to lack one of its names.
_ON_DEMAND = {_IMPLICIT_HEADER: shims.IMPLICIT_NAMES, _TENSOR_MAP_HEADER: frozenset([cxxtypes.TENSOR_MAP])}
_MISSING_NAME = re.compile(r'identifier "(\w+)" is undefined|namespace "std" has no member "(\w+)"')


class Unit:
    call = "nvrtcCompileProgram"

    def __init__(self, request: Request, includes: Includes, target: GpuArch, extra: Sequence[str]) -> None:
        _check_supported(target)
        self.implicit_header = False
        self._text = includes.text
        self._filename = ptx.file_name(request.filename)
        self._target = target
        options, macros = split_macros([*includes.options, *extra])
        self._headers = {
            **shims.SHIMS,
            **includes.headers,
            _PROBE_HEADER: cxxtypes.PROBE_HEADER,
            _IMPLICIT_HEADER: shims.IMPLICIT_HEADER,
            _TENSOR_MAP_HEADER: shims.TENSOR_MAP_HEADER,
            _MACRO_HEADER: macros,
        }
        folders = (*request.include_dirs, *toolkit.include_dirs())
        self._options = [PRE_INCLUDE + _MACRO_HEADER, *options, *(f"-I{folder}" for folder in folders)]

    def close(self) -> None:
        pass

    def compile(self, expressions: Sequence[str]) -> nvrtc.Output:
        output = self._run("\n", [f"--gpu-architecture={self._target}", *self._options], expressions)
        missing = {first or second for first, second in _MISSING_NAME.findall(output.log)}
        needed = {PRE_INCLUDE + header for header, names in _ON_DEMAND.items() if missing & names}
        if output.succeeded or needed.issubset(self._options):
            return output
        self._options[1:1] = sorted(needed.difference(self._options))
        self.implicit_header = PRE_INCLUDE + _IMPLICIT_HEADER in self._options
        return self.compile(expressions)

    def probe(self, appendix: str, expressions: Sequence[str]) -> nvrtc.Output:
        return self._ask(appendix, ["--fdevice-syntax-only", *for_probes(self._options)], expressions)

    def debug(self, appendix: str) -> nvrtc.Output:
        return self._ask(appendix, for_debugging(self._options), ())

    def _ask(self, appendix: str, options: Sequence[str], expressions: Sequence[str]) -> nvrtc.Output:
        target = f"--gpu-architecture={replace(self._target, virtual=True)}"
        return self._run(appendix, [target, PRE_INCLUDE + _PROBE_HEADER, *options], expressions)

    def _run(self, appendix: str, options: Sequence[str], expressions: Sequence[str]) -> nvrtc.Output:
        return nvrtc.run(self._text + appendix, self._filename, self._headers, options, expressions)


def _check_supported(target: GpuArch) -> None:
    supported = nvrtc.supported_archs()
    if target.number not in supported:
        major, minor = nvrtc.version()
        choices = ", ".join(f"sm_{number}" for number in supported)
        raise CompileError(f"NVRTC {major}.{minor} cannot compile for {target}. It knows {choices}.")
