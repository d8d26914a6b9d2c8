"""The public pipeline."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Self, TypedDict, cast

import numpy as np

import rtcore as rt
from rtcore._core.awaiting import expect
from rtcore._native._base import Closing
from rtcore._native._serving import Field, PipelineCore
from rtcore._serving.row import Row, to_count, to_counts
from rtcore._serving.slots import Forward, adapt, build_slot

if TYPE_CHECKING:
    from numpy.typing import NDArray

MAX_DEPTH = 64
MAX_BUCKETS = 1024
MAX_BUCKET_ROWS = 2**31 - 1

_PERCENTILES = {"p50": 50, "p90": 90, "p99": 99, "max": 100}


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


def _check_rows(rows: Mapping[str, Row], what: str) -> dict[str, Row]:
    if not isinstance(rows, Mapping):
        raise TypeError(f"{what}s must map names to rt.Row, not be a {type(rows).__name__}")
    for name, row in rows.items():
        if not isinstance(name, str):
            raise TypeError(f"the name of an {what} must be a string, not {type(name).__name__}")
        if not isinstance(row, Row):
            raise TypeError(f"{what} {name!r} must be an rt.Row, not {type(row).__name__}")
    return {sys.intern(str.__str__(name)): row for name, row in rows.items()}


def _check_names(inputs: Mapping[str, Row], outputs: Mapping[str, Row]) -> None:
    if not inputs:
        raise ValueError("a pipeline needs at least one input")
    for name in inputs:
        if name == "timeout" or name.startswith("_"):
            raise ValueError(
                f"{name!r} cannot be an input: 'timeout' and names that start with '_' are options"
            )
        if name in outputs:
            raise ValueError(f"{name!r} cannot be both an input and an output")


def _fields(rows: Mapping[str, Row]) -> tuple[Field, ...]:
    return tuple(Field(name, row.dtype, row.shape, row._pad_bytes()) for name, row in rows.items())


class Pipeline(PipelineCore, Closing):
    """Serves a model: stages requests, pads them to a bucket, replays a graph and hands back the results.

    `forward(stream, n, *inputs, *outputs)` queues the model's work on device buffers of `n` rows. It runs
    only here, twice per bucket and slot: to warm up, and to be captured. Up to `depth` batches are in flight,
    and up to `max_queue` more requests wait. Any number of threads and event loops can share a pipeline.
    """

    __module__ = "rtcore"
    __slots__ = ("__weakref__", "_buckets", "_depth", "_device", "_inputs", "_max_queue", "_outputs")

    def __init__(
        self,
        device: rt.Device,
        forward: Forward,
        *,
        inputs: Mapping[str, Row],
        outputs: Mapping[str, Row],
        buckets: Iterable[int] = (1, 4, 16),
        depth: int = 2,
        max_queue: int = 1024,
    ) -> None:
        if hasattr(self, "_device"):
            raise TypeError("a pipeline is set up only once")
        if not isinstance(device, rt.Device):
            raise TypeError(f"device must come from rt.device(), not be a {type(device).__name__}")
        inputs, outputs = _check_rows(inputs, "input"), _check_rows(outputs, "output")
        _check_names(inputs, outputs)
        sizes = tuple(sorted(set(to_counts(buckets, "buckets", "a bucket", MAX_BUCKETS, MAX_BUCKET_ROWS))))
        if not sizes:
            raise ValueError("a pipeline needs at least one bucket")
        depth = to_count(depth, "depth", 1, MAX_DEPTH)
        max_queue = to_count(max_queue, "max_queue", 0, sys.maxsize)
        forward = adapt(forward, [*inputs, *outputs])
        slots = [build_slot(device, forward, inputs, outputs, sizes) for _ in range(depth)]
        try:
            self._set_up(device, _fields(inputs), _fields(outputs), sizes, max_queue, slots)
            self._inputs, self._outputs = MappingProxyType(inputs), MappingProxyType(outputs)
        except BaseException:
            self._drain(None)  # the traceback would keep the threads
            raise
        self._device, self._buckets, self._depth, self._max_queue = device, sizes, depth, max_queue

    def _require_initialized(self) -> Self:
        if not hasattr(self, "_device"):
            raise rt.ClosedError("The pipeline was never set up.")
        return self

    @property
    def device(self) -> rt.Device:
        """The device that runs the model."""
        return self._require_initialized()._device

    @property
    def inputs(self) -> Mapping[str, Row]:
        """The inputs' rows, by name."""
        return self._require_initialized()._inputs

    @property
    def outputs(self) -> Mapping[str, Row]:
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

    async def run_async(self, /, *, timeout: float | None = None, **inputs: Any) -> dict[str, NDArray[Any]]:
        """`run` for a task. Cancelling it drops the request."""
        return await self._submit_and_wait(inputs, False, timeout)

    async def infer(self, /, *, timeout: float | None = None, **inputs: Any) -> dict[str, NDArray[Any]]:
        """Runs one row: at once if a slot is free, and otherwise in a batch with the others that wait."""
        return await self._submit_and_wait(inputs, True, timeout)

    async def _submit_and_wait(
        self, inputs: dict[str, Any], single: bool, timeout: float | None
    ) -> dict[str, NDArray[Any]]:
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
        return request.result()

    def stats(self) -> Stats:
        """Counts since the start, and percentiles of the latency of the latest 4096 completed requests."""
        counts, batches, latencies = self._snapshot()
        latency_ms: dict[str, float | None] = dict.fromkeys(_PERCENTILES)
        if latencies:
            found = np.percentile(latencies, list(_PERCENTILES.values()), method="inverted_cdf") / 1e6
            latency_ms.update(zip(_PERCENTILES, found.tolist(), strict=True))
        by_bucket = dict(zip(self._buckets, batches, strict=True))
        return cast(
            Stats, dict(counts, batches=sum(batches), batches_by_bucket=by_bucket, latency_ms=latency_ms)
        )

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
