"""The public graph runner."""

from __future__ import annotations

import types
from collections.abc import Generator, Iterable, Mapping
from typing import Any, Self

import rtcore as rt
from rtcore._native._base import Closing
from rtcore._native._serving import RunnerCore
from rtcore._serving.graphs import record
from rtcore._serving.model import Forward, Model
from rtcore._serving.row import Row, to_count

MAX_AHEAD = 64


@types.coroutine
def _awaitable(waiting: Generator[Any, None, None]) -> Generator[Any, None, None]:
    yield from waiting


class GraphRunner(RunnerCore, Closing):
    """Runs a model step by step on your stream: stages the inputs, pads them to a bucket and replays a graph.

    `forward(stream, n, *inputs, *outputs)` is as for a `Pipeline`, and may also write state such as a KV
    cache. It runs only here: for each bucket once on `pad` rows, to warm up, and `ahead` + 1 times to be
    captured. Up to `ahead` steps can be unfinished. The runner holds `forward` and `keep`.
    """

    __module__ = "rtcore"
    __slots__ = ("__weakref__", "_ahead", "_buckets", "_inputs", "_outputs", "_own_stream")

    def __init__(
        self,
        stream: rt.Stream,
        forward: Forward,
        *,
        inputs: Mapping[str, Row],
        outputs: Mapping[str, Row],
        buckets: Iterable[int] = (1, 2, 4, 8),
        ahead: int = 2,
        keep: Iterable[object] = (),
    ) -> None:
        if hasattr(self, "_own_stream"):
            raise TypeError("a runner is set up only once")
        if not isinstance(stream, rt.Stream):
            raise TypeError(f"stream must be an rt.Stream, not {type(stream).__name__}")
        model = Model("runner", forward, inputs, outputs, buckets, keep, None)
        ahead = to_count(ahead, "ahead", 1, MAX_AHEAD)
        if stream.capturing:
            raise rt.CaptureError("A runner cannot be built on a stream that is capturing.")
        graphs = record(model, stream, ahead, bare=True)
        self._set_up(stream, model.layout, graphs.stagings, graphs.resident, graphs.bare, model.kept)
        self._inputs, self._outputs, self._buckets = model.inputs, model.outputs, model.buckets
        self._ahead, self._own_stream = ahead, stream

    def _require_initialized(self) -> Self:
        if not hasattr(self, "_own_stream"):
            raise rt.ClosedError("The runner was never set up.")
        return self

    @property
    def stream(self) -> rt.Stream:
        """The stream that the steps are queued on."""
        return self._require_initialized()._own_stream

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
        """The numbers of rows that have a graph, in ascending order."""
        return self._require_initialized()._buckets

    @property
    def ahead(self) -> int:
        """How many steps can be unfinished."""
        return self._require_initialized()._ahead

    async def ready(self) -> None:
        """Waits until `submit` would not."""
        await _awaitable(self._await_room())

    def __enter__(self) -> Self:
        if self.closed:
            raise rt.ClosedError("The runner is closed.")
        return self

    def __repr__(self) -> str:
        if not hasattr(self, "_own_stream"):
            return "<rtcore.GraphRunner, not set up>"
        inputs, outputs = ", ".join(self._inputs), ", ".join(self._outputs)
        return (
            f"<rtcore.GraphRunner on {self._own_stream.device} ({inputs}) -> ({outputs}), "
            f"buckets {self._buckets}, ahead {self._ahead}{', closed' if self.closed else ''}>"
        )
