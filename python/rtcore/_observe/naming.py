"""How streams, operations and places in the user's code are named in traces and errors."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from collections.abc import Iterator
from types import FrameType
from typing import NamedTuple

from rtcore._native import _instrument

MAX_NAME_LENGTH = 1024
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_PLUMBING = (contextlib.__file__, threading.__file__)


class CallSite(NamedTuple):
    file: str
    line: int
    function: str


def user_frames() -> Iterator[FrameType]:
    """This thread's frames outside rtcore, from the innermost."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        file = frame.f_code.co_filename
        if not file.startswith(_PACKAGE) and file not in _PLUMBING:
            yield frame
        frame = frame.f_back


def call_site(depth: int) -> tuple[CallSite, ...]:
    """Where the user's code called rtcore, then its callers. It keeps no frame, and so no buffer, alive."""
    return tuple(
        CallSite(frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name)
        for _, frame in zip(range(depth), user_frames(), strict=False)
    )


def as_text(name: str) -> str:
    """A user's name, bounded and with nothing that UTF-8 or a C string cannot hold."""
    return name[:MAX_NAME_LENGTH].encode("utf-8", "backslashreplace").decode().replace("\0", "\\x00")


def stream_name(timeline: object, number: int) -> str:
    kind = (
        "default"
        if _instrument.is_default(timeline)
        else "legacy"
        if _instrument.is_legacy(timeline)
        else None
    )
    return f"{_instrument.device_of(timeline)} " + (f"stream {number}" if kind is None else f"{kind} stream")
