"""The steps from PTX to a shared object: parse, translate to LLVM IR, compile and link."""

import functools
import json
import os
import re
import zlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

from rtcore._compiler.diagnostics import compile_error
from rtcore._compiler.host import codegen, linker, module
from rtcore._compiler.host.callgraph import CallGraph
from rtcore._compiler.host.parser import Module
from rtcore._compiler.host.syntax import Place, PtxError, UnsupportedPtxError

_ADVICE = " Keep it for GPUs with #ifndef __RTCORE_CPU__, and give the CPU another way."
_LIBRARY_FILE = re.compile(
    r"/(?:(?:site|dist)-packages/(?:nvidia|triton|numba\w*)|cuda[^/]*/(?:targets/[^/]+/)?include|include/c\+\+)/"
    r"|(^|/)(__nv_nvrtc_builtin_header|__rt_\w+)\.h$"
)


class Source(NamedTuple):
    ptx: str
    filename: str  # what to call the PTX, where it has no line information
    kernels: dict[str, str]  # names by symbol
    # For each path in the PTX that is not to be shown as it is, the name to show. An empty one hides a file.
    files: dict[str, str]
    returns: Sequence[tuple[str, int]] = ()  # the file and line of each return statement

    def name_file(self, path: str) -> str | None:
        return self.files.get(path, None if _LIBRARY_FILE.search(path) else os.path.normpath(path)) or None

    def parse(self) -> CallGraph:
        return CallGraph(Module(self.ptx, self.filename, self.name_file))


def translate(source: Source) -> bytes:
    stored = zlib.compress(json.dumps(source).encode(), 1)
    return _build(source, lambda features: module.translate(source.parse(), features, source.kernels, stored))


def translate_checked(stored: bytes, symbol: str) -> bytes:
    """`stored` is what `translate` put into its result."""
    source, graph = _unpack(stored)
    returns = frozenset(Place(*each) for each in source.returns)
    return _build(
        source, lambda features: module.translate_checked(graph, features, source.kernels, symbol, returns)
    )


@functools.lru_cache(maxsize=1)  # a module's kernels are usually checked one after another
def _unpack(stored: bytes) -> tuple[Source, CallGraph]:
    source = Source(*json.loads(zlib.decompress(stored)))
    return source, source.parse()


def _build(source: Source, write: Callable[[frozenset[str]], str]) -> bytes:
    try:
        text = write(codegen.processor().features)
    except UnsupportedPtxError as error:
        advice = _ADVICE if source.files else ""  # PTX that was loaded may never have had a preprocessor
        log = f"{error.place or source.filename}: error: the CPU device does not support {error}.{advice}\n"
    except PtxError as error:
        log = f"{error.place or source.filename}: error: the CPU device cannot take this PTX: {error}\n"
    else:
        return linker.link(codegen.compile_object(text))
    raise compile_error(source.filename, log)
