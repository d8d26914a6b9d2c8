"""Makes a program of a kernel that Triton compiled. Triton itself is never imported."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from rtcore._compiler import cxxtypes, flow, names, ptx
from rtcore._compiler.signature import CType, KernelInfo, TritonInfo
from rtcore._errors import UnsupportedError

_WARP = 32
# A type's spelling in C++, its dtype, its size, and its names in Triton.
_SCALARS = [
    ("bool", "bool", 1, "i1 u1 int1 B"),
    *((f"int{n}_t", f"int{n}", n // 8, f"i{n}") for n in (8, 16, 32, 64)),
    *((f"uint{n}_t", f"uint{n}", n // 8, f"u{n}") for n in (8, 16, 32, 64)),
    ("__nv_fp8_e4m3", "float8_e4m3fn", 1, "fp8e4nv f8E4M3FN"),
    ("__nv_fp8_e5m2", "float8_e5m2", 1, "fp8e5 f8E5M2"),
    ("__half", "float16", 2, "fp16 f16"),
    ("__nv_bfloat16", "bfloat16", 2, "bf16"),
    ("float", "float32", 4, "fp32 f32"),
    ("double", "float64", 8, "fp64 f64"),
]
_TYPES = {
    name: CType(spelling, "scalar", size, size, dtype)
    for spelling, dtype, size, triton_names in _SCALARS
    for name in triton_names.split()
}
_SCRATCH = ("global_scratch", "profile_scratch")  # in the order of their hidden parameters
_IR_HEADER = re.compile(r"^\s*tt\.func public @(.*)", re.M)
_IR_ARGUMENT = re.compile(r"%[\w.$-]+: ")
_DIVISIBILITY = re.compile(r"tt\.divisibility = (?:dense<)?(\d+)")
_UNWRAP = " Compile the @triton.jit function inside it, which .fn leads to, with one choice of its constants."
# For what is passed in place of a compiled kernel, by the name of its class.
_ADVICE = {
    "Autotuner": _UNWRAP,
    "Heuristics": _UNWRAP,
    "list": " An autotuned kernel's warmup gives one for each configuration, so choose one.",
}


def read(compiled: Any) -> tuple[bytes, str, str, KernelInfo]:
    """Gives the cubin, its architecture, its PTX and its kernel."""
    if not all(hasattr(compiled, name) for name in ("asm", "metadata", "src")):
        raise TypeError(
            "from_triton takes a CompiledKernel, which triton.compile(...), kernel.warmup(...) and a launch "
            f"return, not {type(compiled).__name__}.{_ADVICE.get(type(compiled).__name__, '')}"
        )
    metadata, stages = compiled.metadata, compiled.asm
    origin = (
        f"The kernel {metadata.name!r} from Triton {getattr(metadata, 'triton_version', '(release unknown)')}"
    )
    if metadata.target.backend != "cuda":
        raise UnsupportedError(
            f"{origin} was compiled for {metadata.target.backend}, and rtcore runs only CUDA's"
        )
    if not all(stage in stages for stage in ("cubin", "ptx", "ttgir")):
        raise UnsupportedError(
            f"{origin} lacks its PTX or its IR. Compile it without TRITON_STORE_BINARY_ONLY."
        )

    types = [_ctype(spelling, name, origin) for name, spelling in _arguments(compiled.src)]
    hidden = [name for name in _SCRATCH if hasattr(metadata, f"{name}_size")]
    code, target = flow.Code(stages["ptx"]), ptx.parse(stages["ptx"]).target
    if metadata.name not in code.functions or target is None:
        raise _other_layout(origin, "its PTX does not define it")
    expected = [*(ctype.size for ctype in types), *[8] * len(hidden)]
    found = [size for _, size in code.functions[metadata.name].parameters]
    if found != expected:
        raise _other_layout(origin, f"its parameters have {found} bytes, where {expected} were expected")
    promises = _promises(stages["ttgir"])
    if len(promises) != len(types):
        raise _other_layout(
            origin, f"its IR has {len(promises)} parameters, where {len(types)} were expected"
        )

    kernel = code.with_requirements(names.name_kernels([metadata.name])[0])
    blocks = metadata.num_ctas
    block, cluster = (_WARP * metadata.num_warps, 1, 1), (blocks, 1, 1)
    clusters = {kernel.cluster or cluster, tuple(getattr(metadata, "cluster_dims", cluster))}
    if kernel.block not in (None, block) or clusters != {cluster}:
        raise _other_layout(origin, f"it does not take blocks of {block} in clusters of {cluster}")
    scratch = [
        (getattr(metadata, f"{name}_size") * blocks, getattr(metadata, f"{name}_align")) for name in hidden
    ]
    kernel = replace(
        kernel,
        parameters=tuple(map(_with_facts, types, promises, code.written(metadata.name))),
        block=block,
        cluster=cluster if blocks > 1 else None,
        shared=metadata.shared,
        cooperative=bool(getattr(metadata, "launch_cooperative_grid", False)),
        pdl=bool(getattr(metadata, "launch_pdl", False)),
        triton=TritonInfo(blocks, tuple(scratch)),
    )
    return stages["cubin"], str(replace(target, virtual=False)), stages["ptx"], kernel


def _arguments(source: Any) -> Iterator[tuple[str, str]]:
    """The name and type of each argument that is left at run time, with tuples flattened."""
    constants = getattr(source, "constants", {})

    def flatten(name: str, path: tuple[int, ...], spelling: object) -> Iterator[tuple[str, str]]:
        if path in constants or spelling == "constexpr":
            return
        if isinstance(spelling, tuple):
            for index, part in enumerate(spelling):
                yield from flatten(f"{name}[{index}]", (*path, index), part)
        else:
            yield name, str(spelling)

    # A kernel that was compiled from IR has no function, and numbers for names.
    for position, name in enumerate(source.fn.arg_names if hasattr(source, "fn") else source.signature):
        yield from flatten(str(name), (position,), source.signature.get(name, "constexpr"))


def _ctype(spelling: str, name: str, origin: str) -> CType:
    element = spelling[1:].removeprefix("k") if spelling.startswith("*") else spelling
    if element not in _TYPES:
        advice = " Make the descriptor in the kernel, with tl.make_tensor_descriptor." * (
            "desc" in spelling.lower()
        )
        raise UnsupportedError(f"{origin} takes {name} as {spelling}, which rtcore cannot pass.{advice}")
    return cxxtypes.pointer_to(_TYPES[element]) if spelling.startswith("*") else _TYPES[element]


def _promises(ir: str) -> list[int]:
    """What each argument must be a multiple of, in the IR that the code was made from."""
    header = _IR_HEADER.search(ir)
    arguments = _IR_ARGUMENT.split(header[1])[1:] if header else []
    return [max([1, *map(int, _DIVISIBILITY.findall(argument))]) for argument in arguments]


def _with_facts(ctype: CType, multiple_of: int, written: bool) -> CType:
    if ctype.pointee and not written:
        ctype = cxxtypes.pointer_to(cxxtypes.as_const(ctype.pointee))
    is_integer = ctype.dtype is not None and "int" in ctype.dtype
    return replace(ctype, multiple_of=multiple_of) if ctype.pointee or is_integer else ctype


def _other_layout(origin: str, why: str) -> UnsupportedError:
    return UnsupportedError(
        f"{origin} is not laid out as rtcore expects: {why}. "
        "Upgrade rtcore, or compile it with another release of Triton and without instrumentation."
    )
