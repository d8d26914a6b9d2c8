"""Which backends there are, and loading each on first use."""

import re
import threading
from collections.abc import Callable
from typing import NamedTuple

from rtcore import _shortage
from rtcore._core import status
from rtcore._errors import DeviceUnavailableError, Error
from rtcore._native._base import Backend, check_usable, reraise_interrupt

KIND = re.compile(r"[a-z][a-z0-9_]{0,31}")
_ENTRY_POINTS = "rtcore.backends"
_OLDEST_DRIVER = 13000
_BINDINGS_BYTES = 32 << 20


class BackendState(NamedTuple):
    backend: Backend | None
    devices: int
    missing_reason: str = ""  # why there are none, on a machine that simply lacks them


class _AbsentError(Exception):
    pass


def _load_cpu() -> object:
    from rtcore._native import _cpu

    return _cpu.backend()


def driver_version() -> int:
    """As cuDriverGetVersion gives it, without starting the driver or paying for cuda.bindings."""
    import ctypes

    version = ctypes.c_int()
    ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    return version.value


def _load_cuda() -> object:
    try:
        version = driver_version()
    except OSError as error:
        if str(error).startswith("libcuda.so.1: cannot open shared object file: No such file"):
            raise _AbsentError("no NVIDIA driver is installed (libcuda.so.1 was not found)") from None
        raise
    if 0 < version < _OLDEST_DRIVER:
        raise DeviceUnavailableError(
            f"The NVIDIA driver supports CUDA {version // 1000}.{version % 1000 // 10}, and rtcore needs "
            "13.0. Upgrade the driver to release 580 or later."
        )
    # An extension module that fails halfway through its import may not import again.
    _shortage.require("cuda.bindings cannot be loaded", nbytes=_BINDINGS_BYTES, descriptors=2)
    from rtcore._native import _cuda

    return _cuda.backend()


lock = threading.RLock()
_loaders: dict[str, Callable[[], object]] = {"cpu": _load_cpu, "cuda": _load_cuda}
_started: dict[str, BackendState] = {}
_searched_entry_points = False


def register_backend(kind: str, loader: Callable[[], object]) -> None:
    """Adds a kind of device. At its first use, `loader()` must return the capsule of a backend.h table."""
    if not isinstance(kind, str):
        raise TypeError(f"kind must be a string, not {type(kind).__name__}")
    if not KIND.fullmatch(kind := kind.lower()):
        raise ValueError(f"kind must be a letter and up to 31 more letters, digits or '_', not {kind!r}")
    if not callable(loader):
        raise TypeError(f"loader must be callable, not {type(loader).__name__}")
    if _loaders.setdefault(kind, loader) is not loader:
        raise ValueError(f"there is a backend named {kind!r} already")


def kinds() -> list[str]:
    global _searched_entry_points
    if not _searched_entry_points:
        # The search passes over what it cannot read.
        _shortage.require("The installed backends cannot be listed", nbytes=1 << 20, descriptors=2)
        from importlib.metadata import entry_points

        for entry in entry_points(group=_ENTRY_POINTS):
            _loaders.setdefault(entry.name.lower(), lambda entry=entry: entry.load()())  # type: ignore[misc]
        _searched_entry_points = True
    return list(_loaders)


def start(kind: str) -> BackendState:
    """Raises DeviceUnavailableError for a backend that is unknown, or present but broken."""
    check_usable()
    if kind not in _loaders and kind not in kinds():
        raise DeviceUnavailableError(
            f"There is no {kind!r} backend. Use one of {', '.join(kinds())}, or install its package."
        )
    with lock:
        if kind not in _started:
            _started[kind] = _start(kind)
        return _started[kind]


def _start(kind: str) -> BackendState:
    try:
        backend = Backend(kind, _loaders[kind]())
        count = backend.count()
    except _AbsentError as missing_reason:
        return BackendState(None, 0, str(missing_reason))
    except Exception as error:
        reraise_interrupt(error)
        if isinstance(error, Error) and error.code == status.NO_DEVICE:
            return BackendState(None, 0, f"its driver finds no device ({error.name})")
        what = f"The {kind} backend cannot be started"
        shortage = _shortage.diagnose(what, error)
        if shortage is not None:
            raise DeviceUnavailableError(getattr(shortage, "strerror", None) or str(shortage)) from error
        if "has run out of" in str(error):
            raise DeviceUnavailableError(f"{what}. {error}") from error
        raise unavailable(f"The {kind} backend is installed, but does not work", error) from error
    return BackendState(backend, count, "" if count else "its driver finds no device")


def unavailable(what: str, cause: Exception) -> DeviceUnavailableError:
    if isinstance(cause, Error):
        return DeviceUnavailableError(
            f"{what}. {cause}", code=cause.code, name=cause.name, call=cause.call, fatal=cause.fatal
        )
    return DeviceUnavailableError(
        f"{what}: {type(cause).__name__}: {cause}. Repair it, or use another device."
    )


def call_checked(translator: Callable[[bytes, str], bytes | None], function: Callable[[], object]) -> object:
    """Calls `function`. The CPU kernels that it queues run the checked code that `translator` gives."""
    from rtcore._native import _cpu

    return _cpu.call_checked(translator, function)
