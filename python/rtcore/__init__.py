"""A low-overhead device runtime: streams, events, kernels and graphs, on CUDA and on the CPU.

Importing it starts nothing. Begin with `rtcore.device()`.
"""

import typing as _typing

from rtcore._core import registry as _registry
from rtcore._core import wiring as _wiring
from rtcore._core.allocators import Allocator, PoolAllocator, Temporaries, TrackingAllocator
from rtcore._core.backends import register_backend
from rtcore._core.buffer import Buffer, copy, from_dlpack
from rtcore._core.device import Device
from rtcore._core.dispatchers import Dispatcher, InlineDispatcher, ThreadDispatcher
from rtcore._core.graph import Executable, Graph, Parameter
from rtcore._core.include import get_include
from rtcore._core.module import Kernel, Module
from rtcore._core.registry import current_device, current_stream, device, device_counts, devices, init
from rtcore._core.status import check, error_name
from rtcore._core.stream import Event, Stream, Timer
from rtcore._core.versions import versions
from rtcore._errors import (
    CaptureError,
    ClosedError,
    CompileError,
    DeviceFaultError,
    DeviceUnavailableError,
    Error,
    GraphError,
    KernelError,
    OutOfMemoryError,
    OverloadedError,
    RaceError,
    UnsupportedError,
)
from rtcore._native._rt import strided, unchecked

if _typing.TYPE_CHECKING:
    from rtcore._compiler.compiler import Compiler
    from rtcore._compiler.program import Program
    from rtcore._observe.kernels import check_kernels
    from rtcore._observe.races import check_races
    from rtcore._observe.tracing import trace
    from rtcore._serving import GraphRunner, Pipeline, Ragged, Row

__all__ = [
    "Allocator",
    "Buffer",
    "CaptureError",
    "ClosedError",
    "CompileError",
    "Compiler",
    "Device",
    "DeviceFaultError",
    "DeviceUnavailableError",
    "Dispatcher",
    "Error",
    "Event",
    "Executable",
    "Graph",
    "GraphError",
    "GraphRunner",
    "InlineDispatcher",
    "Kernel",
    "KernelError",
    "Module",
    "OutOfMemoryError",
    "OverloadedError",
    "Parameter",
    "Pipeline",
    "PoolAllocator",
    "Program",
    "RaceError",
    "Ragged",
    "Row",
    "Stream",
    "Temporaries",
    "ThreadDispatcher",
    "Timer",
    "TrackingAllocator",
    "UnsupportedError",
    "check",
    "check_kernels",
    "check_races",
    "copy",
    "current_device",
    "current_stream",
    "device",
    "device_counts",
    "devices",
    "error_name",
    "from_dlpack",
    "get_include",
    "init",
    "register_backend",
    "strided",
    "trace",
    "unchecked",
    "versions",
]

# Imported on first use, to keep `import rtcore` light.
_LAZY = {
    "Compiler": "rtcore._compiler.compiler",
    "GraphRunner": "rtcore._serving",
    "Pipeline": "rtcore._serving",
    "Program": "rtcore._compiler.program",
    "Ragged": "rtcore._serving",
    "Row": "rtcore._serving",
    "check_kernels": "rtcore._observe.kernels",
    "check_races": "rtcore._observe.races",
    "trace": "rtcore._observe.tracing",
}

if not _typing.TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _LAZY:
            raise AttributeError(f"module 'rtcore' has no attribute {name!r}")
        from rtcore import _shortage

        globals()[name] = value = getattr(_shortage.import_late(_LAZY[name], f"rtcore.{name}"), name)
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


def _check_if_asked() -> None:
    from importlib import import_module
    from os import environ

    if environ.get("RTCORE_CHECK_RACES", "").strip() not in ("", "0"):
        import_module("rtcore._observe.races").check_races_from_now_on()
    if environ.get("RTCORE_CHECK_KERNELS", "").strip() not in ("", "0"):
        import_module("rtcore._observe.kernels").check_kernels_from_now_on()


_wiring.connect()
_registry.before_first_device.append(_check_if_asked)
