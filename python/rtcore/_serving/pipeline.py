"""The public pipeline."""

from __future__ import annotations

import numbers
import sys
import time
from collections.abc import Iterable, Mapping
from typing import Any, Self, TypedDict, cast

import numpy as np

import rtcore as rt
from rtcore._core.awaiting import expect
from rtcore._native._base import Closing
from rtcore._native._serving import PipelineCore, unfinished_buffers
from rtcore._serving.graphs import record
from rtcore._serving.model import Forward, Model
from rtcore._serving.row import Ragged, Row, to_count

MAX_DEPTH = 64
MAX_DELAY_SECONDS = 3600

_PERCENTILES = {"p50": 50, "p90": 90, "p99": 99, "max": 100}


class Histogram(TypedDict):
    """Seconds. `buckets` maps each upper bound to the number of requests that took no longer."""

    buckets: dict[float, int]
    sum: float
    count: int


class Stats(TypedDict):
    """What `Pipeline.stats` returns."""

    requests: int
    completed: int
    failed: int
    cancelled: int
    timed_out: int
    rejected: int
    queued: int
    in_flight: int
    batches: int
    batches_by_bucket: dict[int, int]
    rows: int
    padded_rows: int
    latency_ms: dict[str, float | None]
    histograms: dict[str, Histogram]


def _to_delay(seconds: Any) -> float:
    if isinstance(seconds, bool) or not isinstance(seconds, numbers.Real):
        raise TypeError(f"max_delay must be a number of seconds, not {type(seconds).__name__}")
    if not 0 <= float(seconds) <= MAX_DELAY_SECONDS:
        raise ValueError(f"max_delay must be 0 to {MAX_DELAY_SECONDS} seconds, not {seconds}")
    return float(seconds)


async def _wait_for_buffers(buffers: list[rt.Buffer], timeout: float | None) -> float | None:
    """Returns what is left of the timeout."""
    import asyncio

    started = time.monotonic()
    async with asyncio.timeout(None if timeout is None else min(timeout, 1e9)):
        for buffer in buffers:
            await buffer
    return None if timeout is None else max(min(timeout, 1e9) - (time.monotonic() - started), 0)


class Pipeline(PipelineCore, Closing):
    """Serves a model: stages requests, pads them to a bucket, replays a graph and hands back the results.

    `forward(stream, n, *inputs, *outputs)` queues the model's work on device buffers of `n` rows. It runs
    only here, twice per bucket and slot: to warm up, and to be captured. Up to `depth` batches are in flight,
    and up to `max_queue` more requests wait. Any number of threads and event loops can share a pipeline.

    It holds `forward` and `keep`, and its streams have the given `priority`. A part-filled batch may wait
    `max_delay` seconds for more rows. With `Ragged` inputs, `buckets` and `n` count elements, and a batch
    has up to `max_rows` requests.
    """

    __module__ = "rtcore"
    __slots__ = ("__weakref__", "_buckets", "_depth", "_device", "_inputs", "_max_queue", "_outputs")

    def __init__(
        self,
        device: rt.Device,
        forward: Forward,
        *,
        inputs: Mapping[str, Row | Ragged],
        outputs: Mapping[str, Row | Ragged],
        buckets: Iterable[int] = (1, 4, 16),
        depth: int = 2,
        max_queue: int = 1024,
        keep: Iterable[object] = (),
        priority: int = 0,
        max_delay: float = 0.0,
        max_rows: int | None = None,
    ) -> None:
        if hasattr(self, "_device"):
            raise TypeError("a pipeline is set up only once")
        if not isinstance(device, rt.Device):
            raise TypeError(f"device must come from rt.device(), not be a {type(device).__name__}")
        model = Model("pipeline", forward, inputs, outputs, buckets, keep, max_rows)
        depth = to_count(depth, "depth", 1, MAX_DEPTH)
        max_queue, max_delay = to_count(max_queue, "max_queue", 0, sys.maxsize), _to_delay(max_delay)
        streams = [device.stream(priority=priority) for _ in range(depth)]
        slots = [(stream, record(model, stream, 1).stagings[0]) for stream in streams]
        try:
            self._set_up(device, model.layout, max_queue, max_delay, slots, model.kept)
            self._inputs, self._outputs = model.inputs, model.outputs
        except BaseException:
            self._drain(None)  # the traceback would keep the threads
            raise
        self._device, self._buckets, self._depth, self._max_queue = device, model.buckets, depth, max_queue

    def _require_initialized(self) -> Self:
        if not hasattr(self, "_device"):
            raise rt.ClosedError("The pipeline was never set up.")
        return self

    @property
    def device(self) -> rt.Device:
        """The device that runs the model."""
        return self._require_initialized()._device

    @property
    def inputs(self) -> Mapping[str, Row | Ragged]:
        """The inputs' rows, by name."""
        return self._require_initialized()._inputs

    @property
    def outputs(self) -> Mapping[str, Row | Ragged]:
        """The outputs' rows, by name."""
        return self._require_initialized()._outputs

    @property
    def buckets(self) -> tuple[int, ...]:
        """The batch sizes that have a graph, in ascending order."""
        return self._require_initialized()._buckets

    @property
    def depth(self) -> int:
        """How many batches can be in flight."""
        return self._require_initialized()._depth

    @property
    def max_queue(self) -> int:
        """How many requests can wait for a slot."""
        return self._require_initialized()._max_queue

    async def run_async(self, /, *, timeout: float | None = None, **inputs: Any) -> dict[str, Any]:
        """`run` for a task. Cancelling it drops the request."""
        return await self._submit_and_wait(inputs, False, timeout)

    async def infer(self, /, *, timeout: float | None = None, **inputs: Any) -> dict[str, Any]:
        """Runs one row, in a batch with any others that wait."""
        return await self._submit_and_wait(inputs, True, timeout)

    async def _submit_and_wait(
        self, inputs: dict[str, Any], single: bool, timeout: float | None
    ) -> dict[str, Any]:
        if buffers := unfinished_buffers(inputs):
            timeout = await _wait_for_buffers(buffers, timeout)
        wakeup, finished = expect()
        request = self._submit(inputs, single, timeout, wakeup)
        timer = None
        try:
            if timeout is not None:
                seconds = float(min(timeout, 1e9))
                timer = finished.get_loop().call_later(seconds, self._expire, request, seconds)
            await finished
        except BaseException:
            self._cancel(request)
            raise
        finally:
            if timer is not None:
                timer.cancel()
        return self._resume(request, finished)

    def stats(self) -> Stats:
        """Counts since the start, and percentiles of the latency of the latest 4096 completed requests."""
        counts, batches, latencies, histograms = self._snapshot()
        latency_ms: dict[str, float | None] = dict.fromkeys(_PERCENTILES)
        if latencies:
            found = np.percentile(latencies, list(_PERCENTILES.values()), method="inverted_cdf") / 1e6
            latency_ms.update(zip(_PERCENTILES, found.tolist(), strict=True))
        by_bucket = dict(zip(self._buckets, batches, strict=True))
        stats = dict(counts, batches=sum(batches), batches_by_bucket=by_bucket)
        return cast(Stats, dict(stats, latency_ms=latency_ms, histograms=histograms))

    def close(self, timeout: float | None = None) -> None:
        """Refuses new requests, waits for the accepted ones, and lets go of the slots.

        After a timeout or Ctrl-C the accepted requests still finish, and it can be called again.
        """
        self._drain(timeout)

    async def aclose(self) -> None:
        """`close` for a task: the event loop runs meanwhile."""
        if hasattr(self, "_device"):
            wakeup, drained = expect()
            self._shut(wakeup)
            await drained

    def __enter__(self) -> Self:
        if self.closed:
            raise rt.ClosedError("The pipeline is closed.")
        return self

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    def __repr__(self) -> str:
        if not hasattr(self, "_device"):
            return "<rtcore.Pipeline, not set up>"
        inputs, outputs = ", ".join(self._inputs), ", ".join(self._outputs)
        return (
            f"<rtcore.Pipeline on {self._device} ({inputs}) -> ({outputs}), buckets {self._buckets}, "
            f"depth {self._depth}{', closed' if self.closed else ''}>"
        )
