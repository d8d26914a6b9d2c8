"""The kernel checker: has the CPU device run each launch with code that checks every access."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from typing import Any

from rtcore._compiler import host
from rtcore._core import backends
from rtcore._native import _base
from rtcore._native._base import Operation, contextmanager
from rtcore._observe.naming import CallSite, call_site


def _checked_code(source: bytes, symbol: str) -> bytes | None:
    if source:
        return host.checked_code(source, symbol)
    (place,) = call_site(1) or (CallSite(__file__, 0, ""),)
    warnings.warn_explicit(
        "A kernel from a program of version 1 runs unchecked, as it carries no PTX. Compile it again.",
        RuntimeWarning,
        place.file,
        place.line,
        registry=globals().setdefault("__warningregistry__", {}),
    )
    return None


def _observe(operation: Operation[Any], proceed: Callable[[], Any]) -> Any:
    """Being observed also makes a launch tell the backend which memory it was given."""
    if operation.kind in ("work", "graph"):
        return backends.call_checked(_checked_code, proceed)
    return proceed()


_checking = _base.SharedObserver(lambda: _observe)


@contextmanager
def check_kernels() -> Iterator[None]:
    """Kernels that are launched on the CPU device inside the block, on any thread, are checked as they run.

    A bad access, a race or a barrier that part of a warp misses raises `KernelError` from the next wait for
    that stream. Kernels and graphs may have been made at any time. Other devices run as usual.
    """
    with _checking:
        yield


def check_kernels_from_now_on() -> None:
    """Switches the checker on for the rest of the process, as RTCORE_CHECK_KERNELS=1 asks."""
    _checking.__enter__()
