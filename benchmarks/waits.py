"""How late waits return, and how much of a core they use.

CUDA is the null driver, whose launches take a set time here. A wait's lateness is the time from the end of
the work until its caller runs again. Exits with status 1 if a target is missed.
"""

import asyncio
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import interleaved
import null_driver
import numpy as np
import ratios
import serving
from ratios import Row

import rtcore as rt

WORK_MS = (0.1, 0.5, 2, 5, 10, 20)
LATENESS_TARGET_NS, WAKE_TARGET, BUSY_CORE_TARGET = 10_000, 1.5, 1
BLOCKING_TARGET, IDLE_TARGET = 0.05, 0.001
NOTHING = 'extern "C" __global__ void nothing() {}'


def our_wait(device: rt.Device) -> Callable[[], None]:
    stream, kernel = device.stream(), device.compile(NOTHING)["nothing"]

    def launch_and_wait() -> None:
        stream.launch(kernel, 1, 1)
        stream.synchronize()

    return launch_and_wait


def cuda_core_wait() -> Callable[[], None]:
    from cuda import core

    device = core.Device(0)
    device.set_current()
    stream, shape = device.create_stream(), core.LaunchConfig(grid=1, block=1)
    kernel = core.ObjectCode.from_cubin(rt.device("cuda").compiler.compile(NOTHING).binary).get_kernel(
        "nothing"
    )

    def launch_and_wait() -> None:
        core.launch(stream, shape, kernel)
        stream.sync()

    return launch_and_wait


def late_by(launch_and_wait: Callable[[], object]) -> float:
    _result = launch_and_wait()  # freeing it is no part of the wait
    return not_early(time.monotonic_ns() - null_driver.work_end())


def not_early(lateness: int) -> int:
    if lateness < 0:
        raise RuntimeError(f"a wait returned {-lateness} ns before its work had ended")
    return lateness


def medians(cases: dict[str, Callable[[], float]], milliseconds: float, quick: bool) -> dict[str, float]:
    with null_driver.work_takes(milliseconds / 1e3):
        samples = interleaved.sample(cases, 0 if quick else 1 + milliseconds / 5)
    return {name: statistics.median(values) for name, values in samples.items()}


def blocking_waits(quick: bool) -> Iterator[Row]:
    device, batch = rt.device("cuda"), np.ones((serving.ROWS, serving.INPUTS), "float32")
    with serving.pipeline(device, (serving.ROWS,)) as pipe:
        waits = {
            "synchronize": our_wait(device),
            "pipe.run": lambda: pipe.run(x=batch),
            "peer": cuda_core_wait(),
        }
        for milliseconds in WORK_MS:
            late = medians(
                {name: partial(late_by, wait) for name, wait in waits.items()}, milliseconds, quick
            )
            for name in ("synchronize", "pipe.run"):
                title = f"{name} is late, {milliseconds:g} ms of work"
                yield ratios.row(
                    title, late[name], "cuda.core's wait", late["peer"], plus_ns=LATENESS_TARGET_NS
                )


def awaits(quick: bool) -> Iterator[Row]:
    cuda, cpu = rt.device("cuda"), rt.device("cpu")
    cuda_stream, nothing = cuda.stream(), cuda.compile(NOTHING)["nothing"]
    cpu_stream, work = cpu.stream(), cpu.compile(serving.TIMER_SOURCE)["work"]
    ended = cpu.pinned(1, "int64")
    end = ended.array

    async def on_cuda() -> float:
        cuda_stream.launch(nothing, 1, 1)
        await cuda_stream
        return not_early(time.monotonic_ns() - null_driver.work_end())

    async def on_cpu(milliseconds: float) -> float:
        cpu_stream.launch(work, 1, 1, round(milliseconds * 1e6), ended)
        await cpu_stream
        return not_early(time.monotonic_ns() - int(end[0]))

    with asyncio.Runner() as runner:
        run = runner.get_loop().run_until_complete
        for milliseconds in WORK_MS:
            cases = {"cuda": lambda: run(on_cuda()), "cpu": lambda ms=milliseconds: run(on_cpu(ms))}
            late = medians(cases, milliseconds, quick)
            title = f"await on CUDA is late, {milliseconds:g} ms of work"
            yield ratios.row(title, late["cuda"], "await on the CPU device", late["cpu"], times=WAKE_TARGET)


def cpu_time(function: Callable[[], object]) -> int:
    """Of all the process's threads."""
    start = time.process_time_ns()
    function()
    return time.process_time_ns() - start


def core_use(quick: bool) -> Iterator[Row]:
    seconds, device = 0.1 if quick else 1, rt.device("cuda")
    ours, theirs = our_wait(device), cuda_core_wait()
    with null_driver.work_takes(seconds):
        spinning = cpu_time(theirs)
        device.schedule = "blocking"
        blocking = cpu_time(ours)
        device.schedule = "auto"
    title = f'CPU time of a "blocking" wait of {seconds:g} s'
    yield ratios.row(title, blocking, "cuda.core's spinning wait", spinning, times=BLOCKING_TARGET)

    async def wait_and_idle() -> int:
        streams = [(each.stream(), each.compile(NOTHING)["nothing"]) for each in (device, rt.device("cpu"))]
        with null_driver.work_takes(0.001):
            for stream, kernel in streams * 5:
                stream.launch(kernel, 1, 1)
                stream.synchronize()
                stream.launch(kernel, 1, 1)
                await stream
        await asyncio.sleep(0.1)  # for the last releases
        return cpu_time(partial(time.sleep, seconds))

    title = f"CPU time of {seconds:g} s idle, after waits and awaits"
    yield ratios.row(
        title, asyncio.run(wait_and_idle()), "the time that passed", seconds * 1e9, times=IDLE_TARGET
    )


def print_round_trips(seconds: float) -> None:
    """Prints the means, which unlike medians count each time slice that goes to the other process."""
    ours = interleaved.repeated("wait()", {"wait": our_wait(rt.device("cpu"))})
    with ThreadPoolExecutor(1) as pool:
        theirs = interleaved.repeated("submit(nothing).result()", {"submit": pool.submit, "nothing": int})
        batch = 500 if seconds else 20
        samples = interleaved.sample(
            {"ours": partial(ours, batch), "theirs": partial(theirs, batch)}, seconds
        )
    print(json.dumps([statistics.fmean(samples[name]) for name in ("ours", "theirs")]))


def busy_core(quick: bool) -> Iterator[Row]:
    pin = f"import os; os.sched_setaffinity(0, [{max(os.sched_getaffinity(0))}])\n"
    spin = f"print(flush=True)\nwhile os.getppid() == {os.getpid()}: sum(range(10_000))"
    measure = f"import waits; waits.print_round_trips({0 if quick else 5})"
    with subprocess.Popen([sys.executable, "-c", pin + spin], stdout=subprocess.PIPE) as busy:
        try:
            busy.stdout.readline()
            output = subprocess.check_output([sys.executable, "-c", pin + measure], cwd=Path(__file__).parent)
        finally:
            busy.kill()
    ours, theirs = json.loads(output)
    title = "CPU launch and wait on a busy core, mean"
    yield ratios.row(title, ours, "a ThreadPoolExecutor round trip", theirs, times=BUSY_CORE_TARGET)


if __name__ == "__main__":
    null_driver.enter()
    sections = {"lateness": blocking_waits, "await": awaits, "core-use": core_use, "busy-core": busy_core}
    sys.exit(ratios.main(__doc__, sections))
