"""Builds a pipeline's slots: their memory, and a warmed-up executable per bucket."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

import rtcore as rt
from rtcore._native._base import CollectorPause, reraise_interrupt, suppress
from rtcore._native._serving import uses_elsewhere

if TYPE_CHECKING:
    from rtcore._serving.row import Row

Forward = Callable[..., object]


class SlotParts(NamedTuple):
    stream: rt.Stream
    staging: tuple[rt.Buffer, ...]  # pinned: the inputs, then the outputs
    executables: tuple[rt.Executable, ...]  # by ascending bucket


def adapt(forward: Forward, names: Sequence[str]) -> Forward:
    """`forward` as a function of the stream, the row count and the buffers in the order of `names`."""
    if not callable(forward):
        raise TypeError(f"forward must be a function, not {type(forward).__name__}")
    try:
        signature = inspect.signature(forward)
    except (TypeError, ValueError) as error:
        reraise_interrupt(error)
        return forward
    parameters = list(signature.parameters.values())
    if not any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters):
        try:
            signature.bind(None, 0, **dict.fromkeys(names))
        except TypeError as error:
            reraise_interrupt(error)
        else:
            return lambda stream, n, *buffers: forward(stream, n, **dict(zip(names, buffers, strict=True)))
    expected = f"forward must take (stream, n, {', '.join(names)})"
    try:
        signature.bind(None, 0, *names)
    except TypeError as error:
        reraise_interrupt(error)
        raise TypeError(f"{expected}: {error}") from None
    for parameter, name in zip(parameters[2:], names, strict=False):
        if parameter.kind is parameter.VAR_POSITIONAL:
            break
        if parameter.name != name and parameter.name in names:
            raise TypeError(f"{expected}, but has {parameter.name} in the place of {name}")
    return forward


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


def build_slot(
    device: rt.Device,
    forward: Forward,
    inputs: Mapping[str, Row],
    outputs: Mapping[str, Row],
    buckets: Sequence[int],
) -> SlotParts:
    rows = [*inputs.values(), *outputs.values()]
    stream = device.stream()
    staging = [device.pinned((buckets[-1], *row.shape), row.dtype) for row in rows]
    resident = [device.empty((buckets[-1], *row.shape), row.dtype) for row in rows]
    for pinned, row in zip(staging, rows, strict=True):
        pinned.array[...] = row.pad

    def queue_batch(n: int, phase: str) -> None:
        buffers = [buffer[:n] for buffer in resident]
        for index, row in enumerate(rows):
            if index < len(inputs):
                stream.copy(buffers[index], staging[index][:n])
            else:
                # Otherwise whatever `forward` leaves unwritten would be an earlier request's answer.
                stream.fill(buffers[index], np.array(row.pad, row.dtype))
        try:
            with stream:
                returned = forward(stream, n, *buffers)
        except Exception as error:
            error.add_note(f"It came from forward with n={n}, during the {phase}.")
            raise
        _check_returned(returned, resident[len(inputs) :])
        for index in range(len(inputs), len(rows)):
            stream.copy(staging[index][:n], resident[index][:n])

    def stray_work() -> set[object]:
        return {use for buffer in resident for use in uses_elsewhere(buffer, stream)}

    temporaries = rt.Temporaries()
    executables = []
    for n in reversed(buckets):
        # Libraries set themselves up on the first use of a stream or a size, in ways that a capture forbids.
        queue_batch(n, "warm-up")
        stream.synchronize()
        before = stray_work()
        # Another library's finalizer could break the capture.
        with CollectorPause(), stream.capture(temporaries=temporaries) as graph:
            queue_batch(n, "capture")
        if stray_work() - before:
            raise rt.CaptureError(
                "forward queued work on a stream outside the capture, and requests would not run it. Use the "
                "stream that it is given, or make the other wait for that one first."
            )
        executables.append(graph.instantiate())
        executables[-1].upload(stream)
    stream.synchronize()
    return SlotParts(stream, tuple(staging), tuple(reversed(executables)))
