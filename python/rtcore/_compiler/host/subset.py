"""Names the CUDA features that the CPU device lacks."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from rtcore._compiler.host.rewrite import PTX_SYMBOL, Place, Source


class _Feature(NamedTuple):
    name: str
    ptx: str  # its instructions
    identifiers: str  # how source spells it
    headers: str


_NEVER = r"(?!)"
_FEATURES = (
    _Feature("tensor cores", r"\b(?:wmma|mma|wgmma|tcgen05|ldmatrix)\.", r"wmma", r"mma\.h|crt/mma.*"),
    _Feature(
        "textures",
        r"\b(?:tex|tld4|txq)\.",
        r"tex(?:[123]D|Cubemap)\w*",
        r"texture_indirect_functions\.h",
    ),
    _Feature(
        "surfaces", r"\b(?:suld|sust|sured)\.", r"surf(?:[123]D|Cubemap)\w*", r"surface_indirect_functions\.h"
    ),
    _Feature(
        "dynamic parallelism",
        r"\b(?:__)?cuda(?:CDP2)?(?:Launch|GetParameterBuffer|GraphLaunch)",
        r"cuda(?:Graph)?Launch\w*",
        r"cuda_device_runtime_api\.h",
    ),
    _Feature("grid-wide barriers", r"%envreg", r"this_grid|grid_group", _NEVER),
    _Feature("thread block clusters", _NEVER, r"__cluster\w+|this_cluster", _NEVER),
    _Feature(
        "asynchronous copies and barriers",
        r"\b(?:cp\.async|mbarrier)\.",
        r"memcpy_async|__pipeline_\w+|__mbarrier_\w+",
        r"cuda_(?:pipeline|awbarrier).*|cuda/(?:std/)?(?:pipeline|barrier|latch|semaphore)|.*/memcpy_async\.h",
    ),
    _Feature("SIMD intrinsics", _NEVER, r"__v\w+[24]|__vi\w+", _NEVER),
    _Feature("address space queries", _NEVER, r"__is[A-Z]\w+|__cvta_\w+", _NEVER),
    _Feature("4-, 6- and 8-bit floating point", _NEVER, _NEVER, r"cuda_fp[468]\.h"),
    _Feature("inline PTX", _NEVER, _NEVER, r"cuda/ptx"),
    _Feature("cuda::atomic", _NEVER, _NEVER, r"cuda/(?:std/)?atomic"),
    _Feature("CUB", _NEVER, _NEVER, r"cub/.*"),
    _Feature("Thrust", _NEVER, _NEVER, r"thrust/.*"),
)

_ADVICE = "Keep it for GPUs with #ifndef __RTCORE_CPU__, and give the CPU another way."
_MISSING_HEADER = re.compile(
    r"^(?P<place>.+?:\d+):\d+: fatal error: "
    r"(?:(?P<gcc>.+): No such file or directory|'(?P<clang>.+)' file not found)",
    re.M,
)
_UNDEFINED = re.compile(r"undefined (?:reference to [`']|(?:hidden )?symbol: )([\w:]+)")
_INCLUDE = re.compile(r"#[ \t]*include[ \t]*<([^>\n]+)>")
_UNDECLARED = re.compile(
    r"^(?P<place>.+?:\d+):\d+: error: (?:'(?:::)?(?P<gcc>[\w:]+)' (?:was not declared|has not been declared|"
    r"does not name a type|is not a member|in namespace)|(?:use of undeclared identifier|unknown type name|"
    r"no (?:member|type|template) named) '(?P<clang>\w+)')",
    re.M,
)


class Refusals:
    """Words the errors of one build.

    NVRTC has accepted the source, so what the host's tools cannot find is a part of CUDA.
    """

    def __init__(self, sources: Mapping[str, str]) -> None:
        self._sources = sources  # the user's text by file name, the main file first
        self._main = next(iter(sources))

    def of_instructions(self, code: Iterable[str], source: Source) -> str:
        """For what the kernels' PTX needs and the CPU lacks."""
        text = "\n".join(code)
        return "".join(
            _refusal(source.find(feature.identifiers) or self._main, feature.name)
            for feature in _FEATURES
            if re.search(feature.ptx, text)
        )

    def of_compiler(self, log: str) -> str:
        if match := _MISSING_HEADER.search(log):
            header = match["gcc"] or match["clang"]
            known = (f"{f.name} (<{header}>)" for f in _FEATURES if re.fullmatch(f.headers, header))
            return self._blame(match["place"], next(known, f"<{header}>"))
        if match := _UNDECLARED.search(log):
            return self._blame(match["place"], _describe(match["gcc"] or match["clang"])) + log
        return log

    def of_linker(self, log: str, source: Source, inline_ptx: Sequence[Place]) -> str:
        errors = []
        for symbol in dict.fromkeys(_UNDEFINED.findall(log)):
            if symbol.startswith(PTX_SYMBOL):
                errors.append(self._blame(inline_ptx[int(symbol.removeprefix(PTX_SYMBOL))], "inline PTX"))
            else:
                errors.append(_refusal(source.find(re.escape(symbol)) or self._main, _describe(symbol)))
        return "".join(dict.fromkeys(errors)) or log

    def _blame(self, place: Place | str, what: str) -> str:
        """A fault inside a library is reported at the user's #include of it."""
        if str(place).rpartition(":")[0] not in self._sources:
            for filename, text in self._sources.items():
                for match in _INCLUDE.finditer(text):
                    for feature in _FEATURES:
                        if re.fullmatch(feature.headers, match[1]):
                            line = text.count("\n", 0, match.start()) + 1
                            return _refusal(Place(filename, line), f"{feature.name} (it needs {what})")
        return _refusal(place, what)


def _describe(name: str) -> str:
    return next((f"{f.name} ({name})" for f in _FEATURES if re.fullmatch(f.identifiers, name)), name)


def _refusal(place: Place | str, feature: str) -> str:
    return f"{place}: error: the CPU device does not support {feature}. {_ADVICE}\n"
