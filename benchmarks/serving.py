"""What serving costs on the host: one request, waking a task, and a pipeline under load.

The request and the load run on the null driver, and the wake-up and a second load on the CPU device.
Nothing here runs on a GPU. Exits with status 1 if a target is missed.
"""

import argparse
import asyncio
import ctypes
import json
import statistics
import sys
import time
from collections.abc import Awaitable, Callable
from typing import Any

import interleaved
import null_driver
import numpy as np

import rtcore as rt

KERNELS, INPUTS, OUTPUTS, ROWS = 10, 768, 10, 4
CALLS_TARGET, EAGER_TARGET, GRAPH_TARGET, WAKE_TARGET = 3, 1 / 5, 1, 1 / 2
CLIENTS = (1, 64)
BUSY_NS = 200_000

SOURCE = """
extern "C" __global__ void step(const float* x, float* y, int count) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < count) y[i] = 0.5f * x[i] + 1;
}"""

# For the CPU device only, whose clock is CLOCK_MONOTONIC: see `check_clock`.
TIMER_SOURCE = """
extern "C" __global__ void work(long long nanoseconds, long long* ended) {
    const long long end = clock64() + nanoseconds;
    while ((*ended = clock64()) < end) {}
}"""


def plan(n: int, x: Any, y: Any, temporaries: list[Any]) -> list[tuple[Any, Any, int]]:
    """Each kernel's source, target and element count."""
    chain = [x, *(temporaries[index % 2] for index in range(KERNELS - 1)), y]
    return [(chain[i], chain[i + 1], n * (INPUTS if i < KERNELS - 1 else OUTPUTS)) for i in range(KERNELS)]


def model(device: rt.Device) -> Callable[..., None]:
    step = device.compile(SOURCE)["step"]

    def forward(stream: rt.Stream, n: int, x: rt.Buffer, y: rt.Buffer) -> None:
        temporaries = [stream.empty((n, INPUTS), "float32") for _ in range(2)]
        for source, target, count in plan(n, x, y, temporaries):
            stream.launch(step, -(-count // 256), 256, source, target, count)

    return forward


def pipeline(device: rt.Device, buckets: tuple[int, ...]) -> rt.Pipeline:
    inputs, outputs = {"x": rt.Row(INPUTS, "float32")}, {"y": rt.Row(OUTPUTS, "float32")}
    return rt.Pipeline(device, model(device), inputs=inputs, outputs=outputs, buckets=buckets)


def cuda_core_requests() -> tuple[dict[str, str], dict[str, Any]]:
    """The same request by hand: all is prepared beforehand, nothing is checked, and no function wraps it."""
    from cuda import core

    device = core.Device(0)
    device.set_current()
    stream, launch = device.create_stream(), core.launch
    kernel = core.ObjectCode.from_cubin(rt.device("cuda").compiler.compile(SOURCE).binary).get_kernel("step")

    def pinned(width: int) -> tuple[Any, Any]:
        buffer = core.LegacyPinnedMemoryResource().allocate(4 * ROWS * width)
        memory = (ctypes.c_float * (ROWS * width)).from_address(int(buffer.handle))
        return buffer, np.ctypeslib.as_array(memory).reshape(ROWS, width)

    (host_x, staged_x), (host_y, staged_y) = pinned(INPUTS), pinned(OUTPUTS)
    x, y, *temporaries = (
        device.allocate(4 * ROWS * n, stream=stream) for n in (INPUTS, OUTPUTS, INPUTS, INPUTS)
    )
    launches = [
        (core.LaunchConfig(grid=-(-count // 256), block=256), source, target, np.int32(count))
        for source, target, count in plan(ROWS, x, y, temporaries)
    ]
    upload, download, sync, result = x.copy_from, y.copy_to, stream.sync, staged_y.copy
    builder = device.create_graph_builder().begin_building()
    upload(host_x, stream=builder)
    for shape, source, target, count in launches:
        launch(builder, shape, kernel, source, target, count)
    download(host_y, stream=builder)
    replay = builder.end_building().complete().launch
    statements = {
        "eager": "staged_x[...] = batch; upload(host_x, stream=stream)\n"
        "for shape, a, b, n in launches: launch(stream, shape, kernel, a, b, n)\n"
        "download(host_y, stream=stream); sync(); result()",
        "graph": "staged_x[...] = batch; replay(stream); sync(); result()",
    }
    return statements, locals()


def one_request(seconds: float) -> dict[str, Any]:
    batch = np.ones((ROWS, INPUTS), "float32")
    with pipeline(rt.device("cuda"), (1, 4, 16)) as pipe:
        statements, names = cuda_core_requests()
        statements["rtcore"] = "run(x=batch)['y']"
        names = {**names, "run": pipe.run, "batch": batch}
        timers = {key: interleaved.repeated(statement, names) for key, statement in statements.items()}
        samples = interleaved.sample(
            {key: lambda timer=timer: timer(200) for key, timer in timers.items()}, seconds
        )
        with null_driver.counting() as calls:
            timers["rtcore"](1000)
    found = {
        "ns": {key: statistics.median(times) for key, times in samples.items()},
        "driver_calls": null_driver.charged(calls) / 1000,
        "allocations": sum(count for name, count in calls.items() if "Alloc" in name),
        "share_of_eager": interleaved.share(samples["rtcore"], samples["eager"]),
        "share_of_graph": interleaved.share(samples["rtcore"], samples["graph"]),
    }
    targets = {"driver_calls": CALLS_TARGET, "allocations": 0, "share_of_eager": EAGER_TARGET}
    return {**found, "targets": {**targets, "share_of_graph": GRAPH_TARGET}}


def percentiles_us(nanoseconds: list[int]) -> dict[str, float]:
    return {f"p{rank}_us": float(np.percentile(nanoseconds, rank)) / 1e3 for rank in (50, 99)}


async def wake_up(seconds: float) -> dict[str, Any]:
    """The time from the end of a kernel, by its own clock, until the task that waits for it runs."""
    device = rt.device("cpu")
    stream, work, stamp = device.stream(), device.compile(TIMER_SOURCE)["work"], device.pinned(1, "int64")
    ended = stamp.array
    ways: dict[str, Callable[[], Awaitable[object]]] = {
        "await": lambda: stream,
        "to_thread": lambda: asyncio.to_thread(stream.synchronize),
    }
    delays: dict[str, list[int]] = {name: [] for name in ways}
    deadline = time.monotonic() + seconds
    while len(delays["await"]) < 100 or time.monotonic() < deadline:
        for name, wait in ways.items():
            for _ in range(20):
                launched = time.monotonic_ns()
                stream.launch(work, 1, 1, BUSY_NS, stamp)
                await wait()
                now = time.monotonic_ns()
                if not launched + BUSY_NS <= ended[0] <= now:
                    raise RuntimeError("clock64() on the CPU device is not the host's monotonic clock")
                delays[name].append(now - int(ended[0]))
    found = {name: percentiles_us(times) for name, times in delays.items()}
    share = found["await"]["p50_us"] / found["to_thread"]["p50_us"]
    return {**found, "share_of_to_thread": share, "targets": {"share_of_to_thread": WAKE_TARGET}}


async def under_load(pipe: rt.Pipeline, clients: int, seconds: float) -> dict[str, Any]:
    """Each client sends its next row as soon as it has the answer to the last."""
    row, latencies, started = np.ones(INPUTS, "float32"), [], time.perf_counter_ns()

    async def client() -> None:
        now = time.perf_counter_ns()
        while True:
            await pipe.infer(x=row)
            sent, now = now, time.perf_counter_ns()
            latencies.append(now - sent)
            if now > started + seconds * 1e9:
                return

    await asyncio.gather(*(client() for _ in range(clients)))
    rate = len(latencies) / (time.perf_counter_ns() - started) * 1e9
    stats = pipe.stats()
    return {
        "per_second": rate,
        **percentiles_us(latencies),
        "rows_per_batch": stats["rows"] / stats["batches"],
    }


def loads(seconds: float) -> list[dict[str, Any]]:
    rows = []
    for kind, label in (("cuda", "null driver"), ("cpu", "CPU device")):
        for clients in CLIENTS:
            for batching in (False, True):
                with pipeline(rt.device(kind), (1, 4, 16) if batching else (1,)) as pipe:
                    found = asyncio.run(under_load(pipe, clients, seconds))
                rows.append({"device": label, "clients": clients, "batching": batching, **found})
    return rows


def print_targets(section: dict[str, Any]) -> None:
    for name, target in section["targets"].items():
        verdict = "met" if section[name] <= target else "MISSED"
        print(f"  {name.replace('_', ' '):44}{section[name]:10.3f}   at most {target:<5g}{verdict}")


def print_report(report: dict[str, Any]) -> None:
    request, wake = report["request"], report["wake_up"]
    print(f"{report['machine']}; no GPU\n")
    print(f"One request of {ROWS} x {INPUTS} floats through {KERNELS} kernels, on the null driver")
    labels = {
        "rtcore": "pipe.run",
        "eager": "cuda.core, eager",
        "graph": "cuda.core, a graph with its copies",
    }
    for key, label in labels.items():
        print(f"  {label:44}{request['ns'][key] / 1e3:10.3f} us")
    print_targets(request)
    print("\nFrom a kernel's end until its task runs, on the CPU device with asyncio's loop")
    for key, label in (("await", "await stream"), ("to_thread", "asyncio.to_thread(stream.synchronize)")):
        print(f"  {label:44}{wake[key]['p50_us']:10.1f} us p50{wake[key]['p99_us']:10.1f} us p99")
    print_targets(wake)
    print("\ninfer under load, from tasks of one loop that each keep one request outstanding")
    line = "  {:14}{:>8}{:>10}{:>12}{:>10}{:>10}{:>12}".format
    print(line("", "clients", "batching", "requests/s", "p50 us", "p99 us", "rows/batch"))
    for row in report["load"]:
        figures = [round(row[key]) for key in ("per_second", "p50_us", "p99_us")]
        batching = "on" if row["batching"] else "off"
        print(line(row["device"], row["clients"], batching, *figures, f"{row['rows_per_batch']:.1f}"))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="print JSON instead of tables")
    parser.add_argument("--seconds", type=float, default=15, help="time to spend measuring")
    arguments = parser.parse_args()
    null_driver.enter()
    report = {
        "version": 1,
        "machine": interleaved.machine(),
        "request": one_request(arguments.seconds / 5),
        "wake_up": asyncio.run(wake_up(arguments.seconds / 5)),
        "load": loads(arguments.seconds * 3 / 5 / 8),
    }
    if arguments.json:
        print(json.dumps(report, indent=2))
    else:
        print_report(report)
    sections = report["request"], report["wake_up"]
    return int(any(part[name] > target for part in sections for name, target in part["targets"].items()))


if __name__ == "__main__":
    sys.exit(main())
