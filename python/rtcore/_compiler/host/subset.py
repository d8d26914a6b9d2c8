"""Names the CUDA features that the CPU device lacks."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from rtcore._compiler.host.rewrite import Place, Source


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
_UNDECLARED = re.compile(
    r"^(?P<place>.+?:\d+):\d+: error: (?:'(?P<gcc>[\w:]+)' (?:was not declared|has not been declared|does not "
    r"name a type|is not a member|in namespace)|(?:use of undeclared identifier|unknown type name|"
    r"no (?:member|type|template) named) '(?P<clang>\w+)')",
    re.M,
)


def refusal(place: Place | str, feature: str) -> str:
    return f"{place}: error: the CPU device does not support {feature}. {_ADVICE}\n"


def check_instructions(code: Iterable[str], source: Source, filename: str) -> str:
    """The errors for what the kernels' PTX needs and the CPU lacks."""
    text = "\n".join(code)
    errors = ""
    for feature in _FEATURES:
        if re.search(feature.ptx, text):
            spelling = re.compile(feature.identifiers)
            index = next((i for i, token in enumerate(source.tokens) if spelling.fullmatch(token)), None)
            errors += refusal(filename if index is None else source.place(index), feature.name)
    return errors


def explain(log: str) -> str:
    """Puts a line that names the missing feature before the host compiler's own errors.

    NVRTC has accepted the source, so what the host compiler cannot find is a part of CUDA.
    """
    if match := _MISSING_HEADER.search(log):
        header = match["gcc"] or match["clang"]
        known = (f"{f.name} (<{header}>)" for f in _FEATURES if re.fullmatch(f.headers, header))
        return refusal(match["place"], next(known, f"<{header}>"))
    if match := _UNDECLARED.search(log):
        name = match["gcc"] or match["clang"]
        known = (f"{f.name} ({name})" for f in _FEATURES if re.fullmatch(f.identifiers, name))
        return refusal(match["place"], next(known, name)) + log
    return log
