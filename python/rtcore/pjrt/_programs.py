"""Reading a user's StableHLO, and what to say when a plugin cannot compile it."""

import codecs
import os
import re
from pathlib import Path
from typing import Any

from rtcore._native._pjrt import Form
from rtcore.pjrt import _elements, _protobuf, _stored
from rtcore.pjrt._errors import Code, PjrtCompileError, make_error

Source = str | bytes | bytearray | memoryview | os.PathLike[str]

BYTECODE_MAGIC = b"ML\xefR"

_PRODUCER = re.compile(rb"StableHLO_v(\d+)\.(\d+)\.(\d+)")

# Field numbers, from XLA's compile_options.proto.
_BUILD_OPTIONS, _PORTABLE = 3, 4
_NUM_REPLICAS, _NUM_PARTITIONS = 4, 5


def _refuse(message: str) -> Exception:
    return make_error(PjrtCompileError, Code.INVALID_ARGUMENT, message)


def portable_version(code: bytes) -> tuple[int, ...]:
    """The StableHLO version that bytecode names, or () for other programs."""
    producer = _PRODUCER.search(code, 0, 64) if code.startswith(BYTECODE_MAGIC) else None
    return tuple(map(int, producer.groups())) if producer else ()


def read(program: Source) -> bytes:
    if isinstance(program, str):
        code = program.encode("utf-8", "replace")
    elif isinstance(program, (bytes, bytearray, memoryview)):
        code = bytes(program)
    elif isinstance(program, os.PathLike):
        code = Path(program).read_bytes()
    else:
        hint = "; pass its mlir_module()" if hasattr(program, "mlir_module") else ""
        kind = type(program).__name__
        raise TypeError(f"program must be StableHLO as text, bytes or a Path, not {kind}{hint}")
    if code.startswith(BYTECODE_MAGIC):
        return code
    if code.startswith(_stored.MAGIC):
        raise _refuse("The program is a serialised executable. Pass it to client.load instead.")
    if code.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        code = code.decode("utf-32", "replace").encode()
    elif code.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        code = code.decode("utf-16", "replace").encode()
    code = code.removeprefix(codecs.BOM_UTF8)
    if not code or code.isspace():
        raise _refuse("The program is empty.")
    return code


def options(num_replicas: int) -> bytes:
    """The CPU plugin aborts unless both counts are given. A portable program can run on any device."""
    counts = _protobuf.encode(_NUM_REPLICAS, num_replicas) + _protobuf.encode(_NUM_PARTITIONS, 1)
    return _protobuf.encode(_BUILD_OPTIONS, counts) + _protobuf.encode(_PORTABLE, int(num_replicas == 1))


def advice(code: bytes, failure: str, attributes: dict[str, Any]) -> str:
    """What to do about a failed compilation."""
    if re.fullmatch(rb"(?=.*[./])[^\0\n{}<]{1,4096}", code):
        return "A string is the program's text. To read a file, pass a pathlib.Path."
    if re.match(rb"\s*HloModule\b", code):
        return "The program is HLO. Export it as StableHLO."
    if not code.startswith(BYTECODE_MAGIC) and b"\0" in code[:64] and BYTECODE_MAGIC in code:
        return "The data holds StableHLO in a wrapper. From JAX, pass mlir_module() and not serialize()."
    if re.search(r"tensor<(\d+x)*\?x", failure):
        return "The program has a dynamic shape. Export it with fixed dimensions, once for each size."
    if re.match(r"No .*(xla\.sdy\.|SPMD)", failure):
        return "The program is partitioned by hand, and rtcore runs one partition. Export it for one device."
    if re.match(r"No .* (lapack|cusolver)_", failure):
        return "The program calls JAX's own linear algebra, which no plugin has. Export it without that step."
    if re.match(r"No (FFI handler|registered implementation)", failure):
        return "Register each custom call with client.register_custom_call before compiling."
    if not re.search(r"pars(e|ing)|bytecode|deserializ", failure):
        return "Correct the program, or export it again for this platform."
    newest = attributes.get("stablehlo_current_version")
    limit = f", which reads StableHLO up to {'.'.join(map(str, newest))}" if newest else ""
    if newest and (version := portable_version(code)) > newest:
        return (
            f"The program is StableHLO {'.'.join(map(str, version))}, too new for this plugin{limit}. "
            "Export it as text or for that version, or upgrade the plugin."
        )
    return f"The program does not parse: it is malformed, or too new for this plugin{limit}."


def rearrangement(source: Form, target: Form) -> bytes:
    """A program that copies an array from one layout to another."""
    tensor = f"tensor<{''.join(f'{size}x' for size in source.shape)}{_elements.BY_PJRT[source.code].mlir}>"
    before, after = (
        f'{tensor} {{mhlo.layout_mode = "{{{",".join(map(str, form.minor_to_major))}}}"}}'
        for form in (source, target)
    )
    return f"func.func @main(%x: {before}) -> ({after}) {{ return %x : {tensor} }}".encode()
