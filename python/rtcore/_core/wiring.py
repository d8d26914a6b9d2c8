"""Hands the public classes and a few functions down to the compiled layers, and arranges the exit."""

from __future__ import annotations

import atexit
import copyreg
from typing import Any

from rtcore._core import buffer, registry, status
from rtcore._core.allocators import TrackingAllocator
from rtcore._core.device import Device
from rtcore._core.graph import Executable, Graph
from rtcore._core.module import Kernel, Module
from rtcore._core.stream import Event, Stream
from rtcore._native import _base, _rt


def _shut_down() -> None:
    """From here on, destructors leak and callbacks are skipped. Queued work is not waited for."""
    _base.begin_exit()
    if not _base.is_forked():
        _base.stop_all()


def _load_interop() -> buffer.Interop:
    from rtcore._core import interop  # on first use, to keep `import rtcore` light

    return interop


def _reduce(value: Any) -> Any:
    from rtcore._core import pickling

    return pickling.reduce(value)


def connect() -> None:
    buffer.configure(load_interop=_load_interop, cpu_device=lambda: registry.device("cpu"))
    _base.configure(
        buffer=buffer.Buffer,
        stream=Stream,
        event=Event,
        graph=Graph,
        executable=Executable,
        module=Module,
        kernel=Kernel,
        translate=status.translate,
        explain_graph_error=Graph._explain_error,
        largest_holders=TrackingAllocator._largest_holders,
        new_stream=Device.stream,
        open_device=registry.device,
        current_device=registry.current_device,
    )
    for cls in (buffer.Buffer, Module, Kernel):
        copyreg.pickle(cls, _reduce)
    _rt.install_shortcuts(Device)
    atexit.register(_shut_down)
