"""Kernels that come without types: what their binary says of them, and types that a user gives them."""

import re
import struct
import weakref
from dataclasses import replace

from rtcore._compiler import cxxtypes, elf, fatbin, flow
from rtcore._compiler.arch import GpuArch
from rtcore._compiler.compiler import Compiler
from rtcore._compiler.program import Program
from rtcore._compiler.signature import CType, KernelInfo

_EMBEDDED_PTX = ".nv_debug_ptx_txt"  # a cubin with line information has it, with NULs for line ends
_ATTRIBUTE = struct.Struct("<BBH")
_SIZED, _REQUIRED_BLOCK, _REQUIRED_CLUSTER = 4, 0x10, 0x3D
_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.S)
# Each is slow to compile, so it is included only for a type that needs it.
_HEADERS = {
    "cuda_fp16.h": r"\b(?:__|nv_|__nv_)?half2?\b",
    "cuda_bf16.h": r"nv_bfloat16",
    "cuda_fp8.h": r"\b__nv_fp8",
    "cuComplex.h": r"\bcu(?:Float|Double)?Complex\b",
    "complex": r"\bstd::complex\b",
    "cstddef": r"\bstd::(?:size|ptrdiff)_t\b",
    "cstdint": r"int\w+_t\b",
}

_contents: "weakref.WeakKeyDictionary[Program, tuple[flow.Code, bytes]]" = weakref.WeakKeyDictionary()


def _untyped(size: int, written: bool) -> CType:
    return CType(f"{size} bytes", "untyped", size, 1, written=written)


def describe(program: Program, kernel: KernelInfo) -> KernelInfo:
    """Adds what the program's PTX says of the kernel, or failing that, what its cubin says."""
    if (contents := _contents.get(program)) is None:
        contents = _contents[program] = _read(program)
    code, cubin = contents
    if kernel.symbol not in code.functions:
        return _with_attributes(kernel, cubin, program.name) if cubin else kernel
    sizes = [size for _, size in code.functions[kernel.symbol].parameters]
    parameters = tuple(map(_untyped, sizes, code.written(kernel.symbol))) if all(sizes) else None
    return replace(code.with_requirements(kernel), parameters=parameters)


def retype(name: str, old: tuple[CType, ...], text: str) -> tuple[CType, ...]:
    """Has the compiler read a parameter list, which declarations that end in ";" may precede."""
    if not isinstance(text, str):
        raise TypeError(f'typed() takes C++ such as "const float*, int", not {type(text).__name__}')
    declarations, semicolon, parameters = _COMMENT.sub(" ", text).rpartition(";")
    includes = "".join(f"#include <{header}>\n" for header, use in _HEADERS.items() if re.search(use, text))
    if semicolon and not parameters.strip():
        raise ValueError(f"typed() takes a parameter list, which does not end in a semicolon, not {text!r}")
    # After an unknown first name the compiler would take the whole for a variable, and say only that.
    parameters = "int" if parameters.strip() in ("", "void") else f"int,\n#line 1\n{parameters}"
    kernel = f'extern "C" __global__ void __rt_typed({parameters}\n) {{}}'
    source = f"{includes}#line 1\n{declarations}{semicolon} {kernel}"
    program = Compiler("compute_90").compile(source, name="typed", frontend="nvrtc")
    new = program._kernel("__rt_typed").parameters
    if new is None:
        raise ValueError(f"The compiler cannot tell the types in {text!r}")
    new = new[1:]
    if len(new) != len(old):
        sizes = [each.size for each in old]
        raise ValueError(f"Kernel {name!r} has {len(old)} parameters, of {sizes} bytes, not {len(new)}")
    for position, (given, present) in enumerate(zip(new, old, strict=True), 1):
        if given.size != present.size:
            raise ValueError(
                f"Parameter {position} of kernel {name!r} has {present.size} bytes, "
                f"and {given} has {given.size}"
            )
    return tuple(map(_with_facts, new, old))


def _with_facts(given: CType, present: CType) -> CType:
    """Keeps what is known of a parameter, and no type can say."""
    written = present.written if cxxtypes.is_tensor_map(given) else None
    return replace(given, multiple_of=present.multiple_of, written=written)


def _read(program: Program) -> tuple[flow.Code, bytes]:
    """Gives the PTX of the code that runs, and its cubin. Either may be empty."""
    arch = GpuArch.parse(program.arch)
    if program._ptx is not None or arch is None:
        return flow.Code(program._ptx or ""), b""
    text, cubin = (program.binary, b"") if arch.virtual else (b"", program.binary)
    if program.binary.startswith(fatbin.MAGIC):
        # PTX for another architecture may have been compiled from other lines of the source.
        images = {image.arch: image for image in reversed(fatbin.read_images(program.binary, program.name))}
        text, cubin = (
            (each in images and fatbin.unpack(images[each])) or b""
            for each in (replace(arch, virtual=True), None if arch.virtual else arch)
        )
    if cubin and not text:
        text = elf.read_section(cubin, _EMBEDDED_PTX, program.name)
    return flow.Code(text.decode("latin-1").replace("\0", "\n")), cubin


def _with_attributes(kernel: KernelInfo, cubin: bytes, origin: str) -> KernelInfo:
    data = elf.read_section(cubin, f".nv.info.{kernel.symbol}", origin)
    extents, position = {}, 0
    while position + _ATTRIBUTE.size <= len(data):
        form, attribute, size = _ATTRIBUTE.unpack_from(data, position)
        position += _ATTRIBUTE.size
        if form == _SIZED:
            value, position = data[position : position + size], position + size
            if len(value) == 12 and min(numbers := struct.unpack("<3i", value)) > 0:
                extents[attribute] = numbers
    return replace(kernel, block=extents.get(_REQUIRED_BLOCK), cluster=extents.get(_REQUIRED_CLUSTER))
