"""One small request, as each library would have it written for speed.

Each copies a NumPy row into pinned memory, replays a graph of the same ten kernels, waits, and copies the
answer out. With `copies` the graph also uploads and downloads. Without, its first kernel reads the pinned
input and its last writes the pinned output.
"""

import asyncio
import ctypes
import functools
import itertools
import os
import shlex
import subprocess
import tempfile
from collections.abc import Awaitable, Callable, Iterator, Sequence
from pathlib import Path
from time import perf_counter_ns
from typing import Any

import numpy as np
from cuda.pathfinder import find_nvidia_header_directory

import rtcore as rt

WIDTH, LAYERS = 256, 10
NBYTES = 4 * WIDTH
SOURCE = """
extern "C" __global__ void layer(const float* x, float* y, float bias) {
    y[threadIdx.x] = 2 * x[(threadIdx.x + 1) % blockDim.x] + bias;
}
"""

# Makes one request for each row of its argument, and gives their nanoseconds and their answers.
Turn = Callable[[np.ndarray], tuple[Any, Any]]


class UnavailableError(Exception):
    """The library is not there, or cannot use this driver."""


def expected(rows: np.ndarray) -> np.ndarray:
    """Exact for small whole numbers."""
    for bias in range(LAYERS):
        rows = 2 * np.roll(rows, -1, axis=-1) + bias
    return rows


def _layers(first: Any, hidden: Sequence[Any], last: Any) -> Iterator[tuple[Any, Any, np.float32]]:
    """Each kernel's arguments. The two hidden buffers take turns."""
    buffers = [first, *(hidden[index % 2] for index in range(1, LAYERS)), last]
    return ((x, y, np.float32(bias)) for bias, (x, y) in enumerate(itertools.pairwise(buffers)))


def _timed(request: Callable[[np.ndarray], np.ndarray]) -> Turn:
    def turn(rows: np.ndarray) -> tuple[Any, Any]:
        times, answers = [], []
        for row in rows:
            start = perf_counter_ns()
            answer = request(row)
            times.append(perf_counter_ns() - start)
            answers.append(answer)
        return times, answers

    return turn


def _timed_in_a_task(request: Callable[[np.ndarray], Awaitable[np.ndarray]]) -> Turn:
    async def turn(rows: np.ndarray) -> tuple[Any, Any]:
        times, answers = [], []
        for row in rows:
            start = perf_counter_ns()
            answer = await request(row)
            times.append(perf_counter_ns() - start)
            answers.append(answer)
        return times, answers

    return lambda rows: _loop().run_until_complete(turn(rows))


@functools.cache
def _loop() -> asyncio.AbstractEventLoop:
    return asyncio.new_event_loop()


@functools.cache
def _cubin() -> bytes:
    return rt.device("cuda:0").compiler.compile(SOURCE).binary


@functools.cache
def _cpp_library() -> ctypes.CDLL:
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    headers = find_nvidia_header_directory("cudart") or "/usr/local/cuda/include"
    flags = ["-std=c++17", "-O2", "-fPIC", "-shared", "-Wall", "-Wextra", "-isystem", headers]
    with tempfile.TemporaryDirectory() as folder:
        source, output = Path(__file__).with_name("request.cpp"), f"{folder}/request.so"
        subprocess.run([*compiler, *flags, source, "-o", output, "-ldl"], check=True)
        library = ctypes.CDLL(output)
    library.request_prepare.restype = library.request_run.restype = ctypes.c_char_p
    return library


def cpp(copies: bool) -> Turn:
    library, request = _cpp_library(), ctypes.c_void_p()
    if error := library.request_prepare(ctypes.byref(request), _cubin(), WIDTH, LAYERS, int(copies)):
        raise RuntimeError(error.decode())

    def turn(rows: np.ndarray) -> tuple[Any, Any]:
        times, answers = np.zeros(len(rows), np.int64), np.full_like(rows, -1)
        if error := library.request_run(request, len(rows), rows.ctypes, answers.ctypes, times.ctypes):
            raise RuntimeError(error.decode())
        return times, answers

    return turn


def _pipeline() -> rt.Pipeline:
    device, row = rt.device("cuda:0"), rt.Row(WIDTH, "float32")
    kernel = device.compile(SOURCE)["layer"]

    def forward(stream: rt.Stream, n: int, x: rt.Buffer, y: rt.Buffer) -> None:
        for arguments in _layers(x, [stream.empty(WIDTH, "float32") for _ in range(2)], y):
            stream.launch(kernel, 1, WIDTH, *arguments)

    return rt.Pipeline(device, forward, inputs={"x": row}, outputs={"y": row}, buckets=(1,))


def pipe_run() -> Turn:
    run = _pipeline().run
    turn = _timed(lambda batch: run(x=batch)["y"])
    return lambda rows: turn(rows[:, None])


def pipe_infer() -> Turn:
    infer = _pipeline().infer

    async def request(row: np.ndarray) -> np.ndarray:
        return (await infer(x=row))["y"]

    return _timed_in_a_task(request)


def rtcore_graph(copies: bool, awaited: bool) -> Turn:
    device = rt.device("cuda:0")
    stream, kernel = device.stream(), device.compile(SOURCE)["layer"]
    source, target = (device.pinned(WIDTH, "float32") for _ in range(2))
    hidden = [device.empty(WIDTH, "float32") for _ in range(2)]
    first, last = (hidden[0], hidden[LAYERS % 2]) if copies else (source, target)
    with stream.capture() as graph:
        if copies:
            stream.copy(first, source)
        for arguments in _layers(first, hidden, last):
            stream.launch(kernel, 1, WIDTH, *arguments)
        if copies:
            stream.copy(target, last)
    launch, wait, staged, answer = graph.instantiate().launch, stream.synchronize, source.array, target.array

    def request(row: np.ndarray) -> np.ndarray:
        staged[:] = row
        launch(stream)
        wait()
        return answer.copy()

    async def request_in_a_task(row: np.ndarray) -> np.ndarray:
        staged[:] = row
        launch(stream)
        await stream
        return answer.copy()

    return _timed_in_a_task(request_in_a_task) if awaited else _timed(request)


# A peer's graph does not own its buffers and kernels.
_kept_alive: list[object] = []


def cuda_core(copies: bool) -> Turn:
    try:
        from cuda import core
    except ImportError as error:
        raise UnavailableError(error) from None

    device = core.Device(0)
    device.set_current()
    stream, kernel = device.create_stream(), core.ObjectCode.from_cubin(_cubin()).get_kernel("layer")
    source, target = (core.LegacyPinnedMemoryResource().allocate(NBYTES) for _ in range(2))
    hidden = [device.allocate(NBYTES, stream=stream) for _ in range(2)]
    first, last = (hidden[0], hidden[LAYERS % 2]) if copies else (source, target)
    stream.sync()
    # A relaxed capture that an exception leaves open forbids nothing to the other contenders.
    builder, shape = device.create_graph_builder(), core.LaunchConfig(grid=1, block=WIDTH)
    _kept_alive.append((kernel, source, target, hidden, builder))
    builder.begin_building(mode="relaxed")
    if copies:
        first.copy_from(source, stream=builder.stream)
    for arguments in _layers(first, hidden, last):
        core.launch(builder.stream, shape, kernel, *arguments)
    if copies:
        target.copy_from(last, stream=builder.stream)
    launch, wait = builder.end_building().complete().launch, stream.sync
    staged, answer = (
        np.ctypeslib.as_array((ctypes.c_float * WIDTH).from_address(int(buffer.handle)))
        for buffer in (source, target)
    )

    def request(row: np.ndarray) -> np.ndarray:
        staged[:] = row
        launch(stream)
        wait()
        return answer.copy()

    return _timed(request)


def pytorch(copies: bool) -> Turn:
    try:
        import torch
    except ImportError as error:
        raise UnavailableError(error) from None
    from cuda.bindings import driver as cu

    if not torch.cuda.is_available():
        raise UnavailableError("PyTorch finds no CUDA device")
    stream, graph = torch.cuda.Stream(0), torch.cuda.CUDAGraph()
    source, target = (torch.zeros(WIDTH, dtype=torch.float32, pin_memory=True) for _ in range(2))
    hidden = [torch.zeros(WIDTH, dtype=torch.float32, device="cuda:0") for _ in range(2)]
    first, last = (hidden[0], hidden[LAYERS % 2]) if copies else (source, target)
    _kept_alive.append((source, target, hidden))
    torch.cuda.synchronize()
    # PyTorch has no public way to launch a user's kernel, so cuda.bindings does that during the capture.
    kernel = rt.check(cu.cuModuleGetFunction(rt.check(cu.cuModuleLoadData(_cubin())), b"layer"))
    handle, types = cu.CUstream(stream.cuda_stream), (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_float)

    def queue() -> None:
        if copies:
            first.copy_(source, non_blocking=True)
        for x, y, bias in _layers(first, hidden, last):
            values = (x.data_ptr(), y.data_ptr(), float(bias))
            rt.check(cu.cuLaunchKernel(kernel, 1, 1, 1, WIDTH, 1, 1, 0, handle, (values, types), 0))
        if copies:
            target.copy_(last, non_blocking=True)

    with torch.cuda.stream(stream):
        queue()
    stream.synchronize()
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="relaxed"):
        queue()
    launch, wait, staged, answer = graph.replay, stream.synchronize, source.numpy(), target.numpy()

    def request(row: np.ndarray) -> np.ndarray:
        staged[:] = row
        launch()
        wait()
        return answer.copy()

    def turn(rows: np.ndarray) -> tuple[Any, Any]:
        with torch.cuda.stream(stream):  # a graph is replayed on the current stream
            return _timed(request)(rows)

    return turn
