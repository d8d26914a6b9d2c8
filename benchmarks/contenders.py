"""The same hot operations, as rtcore and each of its peers would have them written for speed.

Every statement raises if its call fails. Whatever a library lets a user prepare is prepared beforehand:
streams, events, buffers, bound methods, and the peers' launch shapes and kernel arguments.
Where a library has several idioms all are timed, and its fastest counts.
"""

import ctypes
import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

import rtcore as rt

LAUNCH = "launch, 4 arguments"
COPY = "copy, device to device"
UPLOAD = "copy, pinned to device"
GRAPH_LAUNCH = "graph launch"
RECORD = "event record"
ELAPSED = "elapsed time"
ALLOCATE = "stream-ordered alloc and free"
INSTANTIATE = "instantiate and destroy"

SAXPY = """
extern "C" __global__ void saxpy(float a, const float* x, float* y, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] += a * x[i];
}
"""
N = 32
NBYTES = 4 * N


@dataclass(frozen=True)
class Contender:
    """`idioms` maps each operation to statements, which can use `names`."""

    version: str
    idioms: dict[str, list[str]]
    names: dict[str, Any]
    synchronize: Callable[[], object]


def _cubin() -> bytes:
    return rt.device("cuda").compiler.compile(SAXPY).binary


def rtcore() -> Contender:
    # Reading the stream's handle would make each operation check for another library's capture.
    device = rt.device("cuda")
    stream, kernel = device.stream(), device.compile(SAXPY)["saxpy"]
    x, y, pinned = device.zeros(N, "float32"), device.zeros(N, "float32"), device.pinned(N, "float32")
    pinned.array[:] = 0
    with stream.capture() as graph:
        stream.launch(kernel, 1, N, 2.0, x, y, N)
    event, start, end = device.event(), stream.record(), stream.record()
    launch, copy, record, empty = stream.launch, stream.copy, stream.record, stream.empty
    replay, instantiate, elapsed = graph.instantiate().launch, graph.instantiate, start.elapsed_time
    idioms = {
        LAUNCH: [f"launch(kernel, 1, {N}, 2.0, x, y, {N})"],
        COPY: ["copy(y, x)"],
        UPLOAD: ["copy(y, pinned)"],
        GRAPH_LAUNCH: ["replay(stream)"],
        RECORD: ["record(event)"],
        ELAPSED: ["elapsed(end)"],
        ALLOCATE: [f"empty({NBYTES})", f"empty({NBYTES}).close()"],
        INSTANTIATE: ["instantiate()"],
    }
    return Contender(str(rt.versions()["rtcore"]), idioms, locals(), device.synchronize)


def cuda_core() -> Contender:
    from cuda import core

    device = core.Device(0)
    device.set_current()
    stream, kernel = device.create_stream(), core.ObjectCode.from_cubin(_cubin()).get_kernel("saxpy")
    x, y = device.allocate(NBYTES, stream=stream), device.allocate(NBYTES, stream=stream)
    pinned = core.LegacyPinnedMemoryResource().allocate(NBYTES)
    ctypes.memset(int(pinned.handle), 0, NBYTES)
    for buffer in (x, y):
        buffer.copy_from(pinned, stream=stream)
    # A Python float would be passed as a double, and an int in 64 bits.
    launch, shape, float32, int32 = core.launch, core.LaunchConfig(grid=1, block=N), np.float32, np.int32
    a, n, c_a, c_n = float32(2), int32(N), ctypes.c_float(2), ctypes.c_int(N)
    x_address, y_address = int(x.handle), int(y.handle)
    builder = device.create_graph_builder().begin_building()
    launch(builder, shape, kernel, a, x, y, n)
    instantiate = builder.end_building().complete
    timing = "timing_enabled" if hasattr(core.EventOptions(), "timing_enabled") else "enable_timing"
    event, start, end = (stream.record(options={timing: True}) for _ in range(3))
    replay, record, allocate = instantiate().launch, stream.record, device.memory_resource.allocate
    copy_from, copy_to, upload_to = y.copy_from, x.copy_to, pinned.copy_to
    idioms = {
        LAUNCH: [
            "launch(stream, shape, kernel, a, x, y, n)",
            "launch(stream, shape, kernel, c_a, x, y, c_n)",
            "launch(stream, shape, kernel, a, x_address, y_address, n)",
        ],
        COPY: ["copy_from(x, stream=stream)", "copy_to(y, stream=stream)"],
        UPLOAD: ["copy_from(pinned, stream=stream)", "upload_to(y, stream=stream)"],
        GRAPH_LAUNCH: ["replay(stream)"],
        RECORD: ["record(event)"],
        ELAPSED: ["end - start"],
        ALLOCATE: [f"allocate({NBYTES}, stream=stream)", f"allocate({NBYTES}, stream=stream).close()"],
        INSTANTIATE: ["instantiate()"],
    }
    return Contender(core.__version__, idioms, locals(), device.sync)


def cuda_bindings() -> Contender:
    from cuda import bindings
    from cuda.bindings import driver as cu

    check = rt.check
    check(cu.cuInit(0))
    check(cu.cuCtxSetCurrent(check(cu.cuDevicePrimaryCtxRetain(0))))
    stream = check(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING))
    kernel = check(cu.cuModuleGetFunction(check(cu.cuModuleLoadData(_cubin())), b"saxpy"))
    x, y, pinned = (
        check(cu.cuMemAlloc(NBYTES)),
        check(cu.cuMemAlloc(NBYTES)),
        check(cu.cuMemAllocHost(NBYTES)),
    )
    ctypes.memset(pinned, 0, NBYTES)
    for buffer in (x, y):
        check(cu.cuMemcpyHtoDAsync(buffer, pinned, NBYTES, stream))
    x_address, y_address, pinned_pointer = int(x), int(y), cu.CUdeviceptr(pinned)

    types = (ctypes.c_float, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int)
    # The other way to pass arguments: write them into one block, and give the addresses of its fields.
    pack, block = struct.Struct("fPPi").pack_into, np.zeros(4, np.uint64)
    fields = np.uint64(block.ctypes.data) + np.arange(0, 32, 8, dtype=np.uint64)
    fields_address = fields.ctypes.data
    pack(block, 0, 2.0, x_address, y_address, N)
    check(cu.cuStreamBeginCapture(stream, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL))
    check(cu.cuLaunchKernel(kernel, 1, 1, 1, N, 1, 1, 0, stream, fields_address, 0))
    graph = check(cu.cuStreamEndCapture(stream))
    executable = check(cu.cuGraphInstantiate(graph, 0))
    event, start, end = (check(cu.cuEventCreate(0)) for _ in range(3))
    for marker in (start, end):
        check(cu.cuEventRecord(marker, stream))

    def checked(call: str) -> str:
        return f"if {call}[0]: raise RuntimeError"

    def checked_into(name: str, call: str) -> str:
        return f"status, {name} = {call}\nif status: raise RuntimeError\n"

    def launch_with(arguments: str) -> str:
        return checked(f"cuLaunchKernel(kernel, 1, 1, 1, {N}, 1, 1, 0, stream, {arguments}, 0)")

    idioms = {
        LAUNCH: [
            launch_with(f"((2.0, x_address, y_address, {N}), types)"),
            f"pack(block, 0, 2.0, x_address, y_address, {N})\n" + launch_with("fields_address"),
            launch_with("fields_address"),  # packed beforehand
        ],
        COPY: [
            checked(f"cuMemcpyDtoDAsync(y, x, {NBYTES}, stream)"),
            checked(f"cuMemcpyAsync(y_address, x_address, {NBYTES}, stream)"),
        ],
        UPLOAD: [
            checked(f"cuMemcpyHtoDAsync(y, pinned, {NBYTES}, stream)"),
            checked(f"cuMemcpyAsync(y, pinned_pointer, {NBYTES}, stream)"),
        ],
        GRAPH_LAUNCH: [checked("cuGraphLaunch(executable, stream)")],
        RECORD: [checked("cuEventRecord(event, stream)")],
        ELAPSED: [checked_into("milliseconds", "cuEventElapsedTime(start, end)")],
        ALLOCATE: [
            checked_into("pointer", f"cuMemAllocAsync({NBYTES}, stream)")
            + checked("cuMemFreeAsync(pointer, stream)")
        ],
        INSTANTIATE: [
            checked_into("made", "cuGraphInstantiate(graph, 0)") + checked("cuGraphExecDestroy(made)")
        ],
    }
    return Contender(bindings.__version__, idioms, vars(cu) | locals(), lambda: check(cu.cuCtxSynchronize()))


def cupy() -> Contender:
    import cupy as cp

    stream = cp.cuda.Stream(non_blocking=True)
    stream.use()
    kernel, a, n = cp.RawKernel(SAXPY, "saxpy"), np.float32(2), np.int32(N)
    kernel.compile()
    x, y, pinned = cp.zeros(N, "float32"), cp.zeros(N, "float32"), cp.cuda.alloc_pinned_memory(NBYTES)
    source, pinned_address = x.data, pinned.ptr
    ctypes.memset(pinned_address, 0, NBYTES)
    stream.begin_capture()
    kernel((1,), (N,), (a, x, y, n))
    replay = stream.end_capture().launch  # it instantiates as it ends the capture, so that is not timed
    record, start, end = cp.cuda.Event().record, stream.record(), stream.record()
    copy, upload = y.data.copy_from_device_async, y.data.copy_from_host_async
    elapsed, allocate = cp.cuda.get_elapsed_time, cp.get_default_memory_pool().malloc
    idioms = {
        LAUNCH: [f"kernel((1,), ({N},), (a, x, y, n))"],
        COPY: [f"copy(source, {NBYTES}, stream)"],
        UPLOAD: [f"upload(pinned_address, {NBYTES}, stream)"],
        GRAPH_LAUNCH: ["replay(stream)"],
        RECORD: ["record(stream)"],
        ELAPSED: ["elapsed(start, end)"],
        ALLOCATE: [f"allocate({NBYTES})"],
    }
    return Contender(cp.__version__, idioms, locals(), stream.synchronize)


def pytorch() -> Contender:
    import torch

    device, stream = torch.device("cuda", 0), torch.cuda.Stream()
    torch.cuda.set_stream(stream)
    x, y, pinned = torch.zeros(N, device=device), torch.zeros(N, device=device), torch.zeros(N).pin_memory()
    add, copy, empty, graph = y.add_, y.copy_, torch.empty, torch.cuda.CUDAGraph()
    add(x, alpha=2.0)
    with torch.cuda.graph(graph, stream=stream):
        add(x, alpha=2.0)
    event, start, end = (stream.record_event(torch.cuda.Event(enable_timing=True)) for _ in range(3))
    replay, record, elapsed = graph.replay, event.record, start.elapsed_time
    idioms = {
        LAUNCH: ["add(x, alpha=2.0)"],  # its own saxpy: it has no public way to launch a user's kernel
        COPY: ["copy(x, True)"],
        UPLOAD: ["copy(pinned, True)"],
        GRAPH_LAUNCH: ["replay()"],
        RECORD: ["record(stream)"],
        ELAPSED: ["elapsed(end)"],
        ALLOCATE: [f"empty({N}, device=device)"],
    }
    return Contender(torch.__version__, idioms, locals(), stream.synchronize)
