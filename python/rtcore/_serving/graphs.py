"""Records a model's graphs: their memory, and a warmed-up executable for each bucket."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

import rtcore as rt
from rtcore._native._base import CollectorPause, suppress
from rtcore._native._serving import Staging, uses_elsewhere

if TYPE_CHECKING:
    from rtcore._serving.model import Model


class Graphs(NamedTuple):
    stagings: list[Staging]
    resident: tuple[rt.Buffer, ...]  # what `forward` works on, in the order of `Model.ports`
    bare: tuple[rt.Executable, ...]  # by ascending bucket, with no copies to or from staging memory


def _address(value: Any) -> int | None:
    """Where an array of any library starts. None for anything else."""
    if isinstance(value, rt.Buffer):
        with suppress(rt.Error):  # it is closed or movable
            return value.ptr
    elif not isinstance(value, np.generic):
        for interface in ("__cuda_array_interface__", "__array_interface__"):
            with suppress(Exception):
                return int(getattr(value, interface)["data"][0])
    return None


def _check_returned(returned: object, outputs: Sequence[rt.Buffer]) -> None:
    """What `forward` returns is not used, so either mistake here would answer every request with padding."""
    if inspect.iscoroutine(returned) or inspect.isgenerator(returned) or inspect.isasyncgen(returned):
        if inspect.iscoroutine(returned):
            returned.close()
        raise TypeError("forward must be a plain function, which queues its work before it returns")
    if isinstance(returned, Mapping):
        returned = list(returned.values())
    for value in returned if isinstance(returned, (list, tuple)) else [returned]:
        start = _address(value)
        if start is not None and not any(0 <= start - output.ptr < output.nbytes for output in outputs):
            raise TypeError("forward must write its results into the output buffers, not return other arrays")


def record(model: Model, stream: rt.Stream, stagings: int, *, bare: bool = False) -> Graphs:
    """Graphs for one stream. They never overlap, so they share the device buffers and the temporaries."""
    device, ports, largest = stream.device, model.ports, model.buckets[-1]
    shapes = [(port.rows or largest, *port.row.shape) for port in ports]
    resident = [device.empty(shape, port.row.dtype) for port, shape in zip(ports, shapes, strict=True)]
    outputs = [buffer for port, buffer in zip(ports, resident, strict=True) if not port.is_input]

    def new_pinned() -> list[rt.Buffer]:
        pinned = [device.pinned(buffer.shape, buffer.dtype) for buffer in resident]
        for port, buffer in zip(ports, pinned, strict=True):
            buffer.array[...] = port.row.pad
        return pinned

    def queue_batch(n: int, pinned: list[rt.Buffer] | None, phase: str) -> None:
        sizes = [port.rows or n for port in ports]
        for index, (port, size) in enumerate(zip(ports, sizes, strict=True)):
            if not port.is_input:
                # Otherwise whatever `forward` leaves unwritten would be an earlier request's answer.
                stream.fill(resident[index][:size], np.array(port.row.pad, port.row.dtype))
            elif pinned is not None:
                stream.copy(resident[index][:size], pinned[index][:size])
        try:
            with stream:
                returned = model.call(
                    stream, n, [each[:size] for each, size in zip(resident, sizes, strict=True)]
                )
        except Exception as error:
            error.add_note(f"It came from forward with n={n}, during the {phase}.")
            raise
        _check_returned(returned, outputs)
        for index, (port, size) in enumerate(zip(ports, sizes, strict=True)):
            if pinned is not None and not port.is_input:
                stream.copy(pinned[index][:size], resident[index][:size])

    def stray_work() -> set[object]:
        return {use for buffer in resident for use in uses_elsewhere(buffer, stream)}

    def capture(n: int, pinned: list[rt.Buffer] | None) -> rt.Executable:
        before = stray_work()
        # Another library's finalizer could break the capture.
        with CollectorPause(), stream.capture(keep=model.held, temporaries=temporaries) as graph:
            queue_batch(n, pinned, "capture")
        if stray_work() - before:
            raise rt.CaptureError(
                "forward queued work on a stream outside the capture, and requests would not run it. Use the "
                "stream that it is given, or make the other wait for that one first."
            )
        executable = graph.instantiate()
        executable.upload(stream)
        return executable

    temporaries = rt.Temporaries()
    staged = [new_pinned() for _ in range(stagings)]
    variants: list[list[rt.Buffer] | None] = [*staged, None] if bare else [*staged]
    by_bucket = []
    for n in reversed(model.buckets):
        # Libraries set themselves up on the first use of a stream or a size, in ways that a capture forbids.
        queue_batch(n, staged[0], "warm-up")
        stream.synchronize()
        by_bucket.append([capture(n, pinned) for pinned in variants])
    stream.synchronize()
    executables = list(zip(*reversed(by_bucket), strict=True))
    return Graphs(
        [Staging(model.layout, tuple(pinned), executables[index]) for index, pinned in enumerate(staged)],
        tuple(resident),
        executables[-1] if bare else (),
    )
