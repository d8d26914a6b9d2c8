"""Making another library queue its work on the harness's stream."""

import contextlib
import sys
from collections.abc import Callable

import rtcore as rt
from rtcore.bench._options import Options

Scope = Callable[[], contextlib.AbstractContextManager[object]]


def is_timed_by_host(options: Options, device: rt.Device) -> bool:
    """On the CPU, PyTorch has no streams, and its work is done when the call returns."""
    return options.clock == "host" or (options.library == "torch" and device.kind == "cpu")


def stream_scope(options: Options, stream: rt.Stream) -> Scope:
    """Makes context managers, inside which `stream` is the library's current one."""
    if options.library is None or stream.device.kind == "cpu":
        return contextlib.nullcontext
    torch = sys.modules.get("torch")
    if torch is None:
        raise ValueError("library='torch' is for a program that has imported torch")
    if stream.device.kind != "cuda" or not torch.cuda.is_available():
        raise rt.UnsupportedError(
            f"This PyTorch cannot use {stream.device}. For its work on the CPU, pass clock='host'."
        )
    external = torch.cuda.ExternalStream(stream.handle, device=stream.device.index)
    return lambda: torch.cuda.stream(external)
