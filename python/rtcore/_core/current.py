"""The stack of devices and streams that this thread or asyncio task has made current."""

from __future__ import annotations

import threading
from contextvars import ContextVar
from typing import TYPE_CHECKING, NamedTuple

from rtcore._errors import CaptureError, Error

if TYPE_CHECKING:
    from rtcore._core.device import Device
    from rtcore._core.stream import Stream


class _Entry(NamedTuple):
    device: Device
    stream: Stream | None  # None: the device itself was made current
    thread: int
    below: _Entry | None


_top: ContextVar[_Entry | None] = ContextVar("rtcore.current", default=None)


def push(device: Device, stream: Stream | None) -> None:
    _top.set(_Entry(device, stream, threading.get_ident(), _top.get()))


def pop(device: Device, stream: Stream | None) -> None:
    top = _top.get()
    if top is None or top.device is not device or top.stream is not stream:
        raise Error(
            f"{device if stream is None else stream!r} is not the innermost device or stream made current "
            "here. Leave them in the reverse of the order in which they were entered."
        )
    if stream is None and top.thread != threading.get_ident():
        raise Error(f"{device!r} was activated on another thread, and must be deactivated there.")
    _top.set(top.below)


def device() -> Device | None:
    top = _top.get()
    return None if top is None else top.device


def stream_on(device: Device) -> Stream:
    entry = _top.get()
    while entry is not None:
        if entry.stream is not None and entry.device is device:
            return entry.stream
        entry = entry.below
    return device.default_stream


def blocking_stream(device: Device) -> Stream:
    """The stream for a call that queues work and waits for it."""
    stream = stream_on(device)
    if stream.capturing:
        raise CaptureError(
            "A blocking call waits on the current stream, which is capturing. Make the call before the "
            "capture, or queue the work with the stream's own methods."
        )
    return stream
