"""A small model for the pipeline's tests, which can be held up on the device."""

import asyncio
import functools
import time
from contextlib import contextmanager

import numpy as np

import rtcore as rt
from conformance.support import PATIENCE

WIDTH = 3
CRASH = -13

SOURCE = """
extern "C" __global__ void hold(volatile int* shut, int* arrivals) {
    if (*shut) atomicAdd(arrivals, 1);
    while (*shut) __nanosleep(1000000);
}
extern "C" __global__ void affine(const int* x, int* y) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (x[i] == -13) __trap();
    y[i] = 2 * x[i] + 1;
}
// Every row gets the sum of its whole bucket, so it shows what the other rows held.
extern "C" __global__ void total(const int* x, int count, int* y) {
    y[blockIdx.x] = 0;
    for (int i = 0; i < count; ++i) y[blockIdx.x] += x[i];
}
extern "C" __global__ void copy_positive(const int* x, int* y) {
    if (x[blockIdx.x] > 0) y[blockIdx.x] = x[blockIdx.x];
}
"""


@functools.cache
def kernels(dev):
    module = dev.compile(SOURCE, name="pipeline_model")
    return {name: module[name] for name in module}


@functools.cache
def _flags(dev):
    # Never freed, as freeing pinned memory may wait for a model that is being held.
    return dev.pinned((2, 1), "int32", semantic="concurrent")


def rows(count, first=0):
    return np.arange(first * WIDTH, (first + count) * WIDTH, dtype="int32").reshape(count, WIDTH)


def row(number):
    return rows(1, number)[0]


def is_answer(result, x):
    return list(result) == ["y"] and result["y"].dtype == "int32" and np.array_equal(result["y"], 2 * x + 1)


def make(dev, *, after=None, **options):
    """y = 2x + 1, through a temporary. `after(stream)` adds to the end of `forward`."""
    flags, launchable = _flags(dev), kernels(dev)
    flags.array[:] = 0

    def forward(stream, n, x, y):
        between = stream.empty((n, WIDTH), "int32")
        stream.launch(launchable["affine"], n, WIDTH, x, between)
        stream.launch(launchable["hold"], 1, 1, flags[0], flags[1])
        stream.copy(y, between)
        if after is not None:
            after(stream)

    layout = rt.Row(WIDTH, "int32")
    return rt.Pipeline(
        dev, forward, inputs={"x": layout}, outputs={"y": layout}, **{"buckets": (1, 4), **options}
    )


@contextmanager
def held(dev):
    """Batches stop halfway through the model. Gives a function that counts those that have got there."""
    flags = _flags(dev).array
    flags[:] = [[1], [0]]
    try:
        yield lambda: int(flags[1, 0])
    finally:
        flags[0] = 0


async def start(*calls):
    """Tasks for the calls, each of which has been accepted or refused."""
    tasks = [asyncio.ensure_future(call) for call in calls]
    await asyncio.sleep(0)
    return tasks


async def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        await asyncio.sleep(0.002)


def counts(pipe, *names):
    stats = pipe.stats()
    return tuple(stats[name] for name in names)
