"""StableHLO programs, and the small C libraries that the tests build."""

import contextlib
import ctypes
import importlib.util
import subprocess
import threading
from pathlib import Path

import numpy as np
import pytest

from conformance.support import PATIENCE

MLIR_TYPES = {
    "bool": "i1",
    **{f"int{bits}": f"i{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"ui{bits}" for bits in (8, 16, 32, 64)},
    **{f"float{bits}": f"f{bits}" for bits in (16, 32, 64)},
    "bfloat16": "bf16",
    "complex64": "complex<f32>",
    "complex128": "complex<f64>",
}
VECTOR, MATRIX = "tensor<4xf32>", "tensor<2x3xf32>"
# Enough arithmetic for the CPU plugin to run a program on its own thread, and not in the caller.
LONG = 4096


def folder_of(package):
    """Without importing it."""
    try:
        spec = importlib.util.find_spec(package)
    except ModuleNotFoundError:
        spec = None
    if spec is None:
        pytest.skip(f"needs the package {package}")
    return Path(next(iter(spec.submodule_search_locations)))


def build_library(source, folder, *include_folders):
    library = folder / f"{source.stem} é.so"
    compiler = "gcc" if source.suffix == ".c" else "g++"
    includes = [f"-isystem{path}" for path in include_folders]
    subprocess.run([compiler, "-shared", "-fPIC", *includes, source, "-o", library, "-ldl"], check=True)
    return library


def tensor(shape, dtype="float32"):
    return f"tensor<{''.join(f'{size}x' for size in shape)}{MLIR_TYPES[dtype]}>"


def layout(minor_to_major):
    return f'{{mhlo.layout_mode = "{{{",".join(map(str, minor_to_major))}}}"}}'


def unary(kind, body="", *, takes="", gives=""):
    """A program from %x to %y; with no body, the identity. `takes` and `gives` are attributes."""
    return f"""func.func @main(%x: {kind} {takes}) -> ({kind} {gives}) {{
      {body}
      return {"%y" if body else "%x"} : {kind}
    }}"""


def doubling(kind=VECTOR, **attributes):
    return unary(kind, f"%y = stablehlo.add %x, %x : {kind}", **attributes)


def custom_call(name, kind=VECTOR):
    """Computes 2 * name(x)."""
    call = f"stablehlo.custom_call @{name}(%x) {{api_version = 4 : i32}} : ({kind}) -> {kind}"
    return unary(kind, f"%called = {call}\n%y = stablehlo.add %called, %called : {kind}")


def all_reduce(*groups):
    return unary(
        VECTOR,
        f"""%y = "stablehlo.all_reduce"(%x) ({{
          ^bb0(%a: tensor<f32>, %b: tensor<f32>):
            %sum = stablehlo.add %a, %b : tensor<f32>
            stablehlo.return %sum : tensor<f32>
        }}) {{replica_groups = dense<{list(groups)}> : tensor<{len(groups)}x{len(groups[0])}xi64>}}
          : ({VECTOR}) -> {VECTOR}""",
    )


ADD_AND_SUBTRACT = f"""func.func @main(%a: {MATRIX}, %b: {MATRIX}) -> ({MATRIX}, {MATRIX}) {{
  %sum = stablehlo.add %a, %b : {MATRIX}
  %difference = stablehlo.subtract %a, %b : {MATRIX}
  return %sum, %difference : {MATRIX}, {MATRIX}
}}"""


def to_bytecode(text, version="1.9.0"):
    stablehlo = pytest.importorskip("jaxlib.mlir.dialects.stablehlo")
    return stablehlo.serialize_portable_artifact_str(text, version or stablehlo.get_current_version())


def ramp(*shape):
    """0, 1, 2 and so on, aligned so that the plugin can share it. Its `base` owns the memory."""
    count = int(np.prod(shape))
    room = np.empty(count + 16, "float32")
    start = -room.ctypes.data % 64 // 4
    room[start : start + count] = np.arange(count)
    return room[start : start + count].reshape(shape)


@contextlib.contextmanager
def shut_gate(handlers):
    """Holds up the gated custom calls. It gives a function that lets them go early."""
    flag = ctypes.c_int.in_dll(ctypes.CDLL(handlers), "gate_open")

    def open_gate():
        flag.value = 1

    watchdog = threading.Timer(PATIENCE, open_gate)
    watchdog.daemon = True
    watchdog.start()
    flag.value = 0
    try:
        yield open_gate
    finally:
        watchdog.cancel()
        open_gate()


class Relay:
    """The library of relay.c, in front of the real plugin."""

    def __init__(self, path, real, version=(0, 81), minimal=False):
        self.path, self._library = path, ctypes.CDLL(path)
        self._library.relay_to(bytes(real), *version, minimal)

    def alive(self):
        """The counts that are not zero."""
        names = ("clients", "executables", "buffers", "events", "references", "outlived_client")
        counts = {name: ctypes.c_long.in_dll(self._library, name).value for name in names}
        return {name: count for name, count in counts.items() if count}
