"""What other libraries' arrays cost as arguments, with every check on.

PyTorch's tensors are timed on the CPU device beside tvm-ffi's empty call. The order with a producer's stream
is counted on the null driver. It exits with status 1 if a target is missed.
"""

import ctypes
import os
import shlex
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import interleaved
import null_driver
import numpy as np
import ratios
from ratios import Row

import rtcore as rt

SOURCE = """
extern "C" __global__ void add(const float* a, const float* b, float* out) {
    out[threadIdx.x] = a[threadIdx.x] + b[threadIdx.x];
}"""
CALLS = 200  # for each sample. It stays below the number at which a stream records a fence.


def medians(cases: Mapping[str, Callable[[], float]], quick: bool) -> dict[str, float]:
    samples = interleaved.sample(cases, 0 if quick else 3)
    return {name: statistics.median(times) for name, times in samples.items()}


def drained(statement: str, names: dict[str, Any]) -> Callable[[], float]:
    """The time of one call. The stream is waited for between samples, and that wait is not counted."""
    run = interleaved.repeated(statement, names)

    def sample() -> float:
        ns = run(CALLS)
        names["s"].synchronize()
        return ns

    return sample


def pytorch(quick: bool) -> Iterator[Row]:
    # PyTorch's CUDA build tries the null driver, which it has no use for here.
    warnings.filterwarnings("ignore", "CUDA initialization")
    import torch
    import tvm_ffi

    cpu = rt.device("cpu")
    names = {name: torch.ones(1024) for name in ("a", "b", "out")}
    names |= {"add": cpu.compile(SOURCE)["add"], "nop": tvm_ffi.get_global_func("testing.nop")}
    statements = {
        "launch, 3 tensors": "s.launch(add, 1, 1, a, b, out)",
        "copy, 2 tensors": "s.copy(out, a)",
        "fill, 1 tensor": "s.fill(out, 0)",
    }
    streams = {"a stream": cpu.stream(), "the inline stream": cpu.default_stream}
    cases = {
        f"{name}, on {kind}": drained(statement, names | {"s": stream})
        for name, statement in statements.items()
        for kind, stream in streams.items()
    }
    times = medians(cases | {"peer": partial(interleaved.repeated("nop(a, b, out)", names), CALLS)}, quick)
    for name in cases:
        yield ratios.row(name, times[name], "tvm-ffi's empty call, 3 tensors", times["peer"], times=3.5)


class Forwarding:
    """A producer with no table, which costs little more than NumPy's own export."""

    def __init__(self, array: np.ndarray) -> None:
        self._array = array

    def __dlpack__(self, **options: Any) -> Any:
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return 1, 0


def no_table(quick: bool) -> Iterator[Row]:
    cpu = rt.device("cpu")
    names = {name: Forwarding(np.ones(1024, "float32")) for name in ("a", "b", "out")}
    names |= {"add": cpu.compile(SOURCE)["add"], "s": cpu.stream(), "take": np.from_dlpack}
    cases = {
        "ours": drained("s.launch(add, 1, 1, a, b, out)", names),
        "peer": partial(interleaved.repeated("take(a), take(b), take(out)", names), CALLS),
    }
    times = medians(cases, quick)
    yield ratios.row(
        "launch, 3 arrays with no table", times["ours"], "3 of np.from_dlpack", times["peer"], times=3
    )


def build_producer(stream: int) -> type:
    """The class of the arrays of table_producer.c, with this as its current stream."""
    compiler, source = shlex.split(os.environ.get("CC") or "cc"), Path(__file__).with_name("table_producer.c")
    with tempfile.TemporaryDirectory() as folder:
        built = Path(folder, "producer.so")
        flags = ["-O2", "-shared", "-fPIC", "-I", sysconfig.get_paths()["include"]]
        subprocess.run([*compiler, *flags, source, "-o", built], check=True)
        library = ctypes.CDLL(str(built))
    ctypes.c_void_p.in_dll(library, "current_stream").value = stream
    signature = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)
    name, table = b"dlpack_exchange_api", ctypes.addressof(ctypes.c_char.in_dll(library, "table"))
    capsule = signature(("PyCapsule_New", ctypes.pythonapi))(table, name, None)

    class Array:
        __dlpack_c_exchange_api__ = capsule
        kept = name  # a capsule does not own its name

        def __init__(self, buffer: rt.Buffer) -> None:
            self.buffer, self.address = buffer, buffer.ptr

    return Array


def ordering(quick: bool) -> Iterator[Row]:
    gpu = rt.device("cuda")
    theirs, add = gpu.stream(), gpu.compile(SOURCE)["add"]
    array = build_producer(theirs.handle)
    arrays = {name: array(gpu.empty(1024, "float32")) for name in ("a", "b", "out")}
    buffers = {name: each.buffer for name, each in arrays.items()}
    for kind, stream, most in (("its own", theirs, 0), ("another", gpu.stream(), 2)):
        cases = {
            name: drained("s.launch(add, 1, 1, a, b, out)", arguments | {"add": add, "s": stream})
            for name, arguments in (("arrays", arrays), ("buffers", buffers))
        }
        times = medians(cases, quick)
        with null_driver.counting() as calls:
            for _ in range(CALLS):
                stream.launch(add, 1, 1, *arrays.values())
        records, waits = (round(calls[name] / CALLS) for name in ("cuEventRecord", "cuStreamWaitEvent"))
        name = f"C producer, {kind} stream: {records} records, {waits} waits"
        row = ratios.row(name, times["arrays"], "the same with buffers", times["buffers"])
        yield row | {"target": f"{most} each", "met": records == waits == most}


if __name__ == "__main__":
    null_driver.enter()
    sys.exit(ratios.main(__doc__, {"pytorch": pytorch, "no-table": no_table, "ordering": ordering}))
