"""Finding devices by name, and the ones that are current."""

import os
import re
import warnings
from collections.abc import Callable
from functools import partial
from typing import Literal, overload

from rtcore._core import backends
from rtcore._core.device import Device
from rtcore._core.stream import Stream
from rtcore._errors import DeviceUnavailableError, Error
from rtcore._native import _base, _rt
from rtcore._native._base import Guard, check_usable, is_forked

_SPEC = re.compile(rf"({backends.KIND.pattern})(?::([0-9]{{1,9}}))?")
_opened: dict[tuple[str, int], Device] = {}
# These have their threads already, so one whose set-up was interrupted is taken up again.
_partly_opened: dict[tuple[str, int], Device] = {}
_warned_of_fallback = False
# Higher layers add what must happen before any work can be queued. After an interrupt it runs again.
before_first_device: list[Callable[[], None]] = []


@overload
def device(spec: str | Device | None = None, *, allow_missing: Literal[False] = False) -> Device: ...
@overload
def device(spec: str | Device | None = None, *, allow_missing: bool) -> Device | None: ...
def device(spec: str | Device | None = None, *, allow_missing: bool = False) -> Device | None:
    """The device named "cuda", "cuda:1" or "cpu"; the same object each time.

    With no name: RTCORE_DEVICE, else cuda:0, else, where there is no driver or no GPU, cpu:0.
    """
    try:
        if is_forked():
            check_usable()
        if isinstance(spec, Device):
            return spec
        if spec is not None:
            return _open(*_parse(spec, "a device's name"))
        if chosen := os.environ.get("RTCORE_DEVICE", "").strip():
            return _open(*_parse(chosen, "RTCORE_DEVICE"))
        return _open_default()
    except DeviceUnavailableError:
        if allow_missing:
            return None
        raise


def _parse(spec: object, what: str) -> tuple[str, int]:
    if not isinstance(spec, str):
        raise TypeError(f"{what} must be a string such as 'cuda:0' or 'cpu', not {type(spec).__name__}")
    match = _SPEC.fullmatch(spec.strip().lower())
    if match is None:
        raise ValueError(f"{what} must look like 'cuda', 'cuda:1' or 'cpu', not {spec[:80]!r}")
    return match[1], int(match[2] or 0)


def _open_default() -> Device:
    global _warned_of_fallback
    if ("cuda", 0) in _opened:
        return _opened["cuda", 0]
    if _warned_of_fallback:
        return _open("cpu", 0)
    cuda = backends.start("cuda")
    if cuda.devices:
        return _open("cuda", 0)
    _warned_of_fallback = True
    warnings.warn(
        f"rtcore is using the CPU device, as there is no CUDA device: {cuda.missing_reason}. "
        "Set RTCORE_DEVICE=cpu, or ask for rt.device('cpu'), to choose it without this warning.",
        RuntimeWarning,
        stacklevel=3,
    )
    return _open("cpu", 0)


def _open(kind: str, index: int) -> Device:
    if found := _opened.get((kind, index)):
        return found
    backend, count, missing_reason = backends.start(kind)
    if backend is None or index >= count:
        cause = missing_reason or f"this machine has {count} {kind} device(s), numbered from 0"
        raise DeviceUnavailableError(f"There is no {kind}:{index}: {cause}. rt.devices() lists the devices.")
    key = kind, index
    with backends.lock:
        if key not in _opened:
            for prepare in tuple(before_first_device):
                prepare()
            before_first_device.clear()
            try:
                found = _rt.Device.__new__(Device)
                if key not in _partly_opened:
                    with Guard(
                        partial(found._open, backend, index), partial(_partly_opened.setdefault, key, found)
                    ):
                        pass
                found = _partly_opened[key]
                found._set_up()
            except Error as error:
                _partly_opened.pop(key, None)
                raise backends.unavailable(f"{kind}:{index} is present, but cannot be used", error) from error
            _opened[key] = found
        return _opened[key]


def init() -> None:
    """Starts the backends now. One that is absent is passed over, and one that is broken raises."""
    for kind in backends.kinds():
        backends.start(kind)


def device_counts() -> dict[str, int]:
    """How many devices each backend has. A broken backend counts none, with a warning that says why."""
    check_usable()
    counts = {}
    for kind in backends.kinds():
        try:
            counts[kind] = backends.start(kind).devices
        except DeviceUnavailableError as error:
            warnings.warn(str(error), RuntimeWarning, stacklevel=2)
            counts[kind] = 0
    return counts


def devices(kind: str | None = None) -> list[Device]:
    """All devices, or those of one kind."""
    if kind is None:
        counts = device_counts()
    elif isinstance(kind, str):
        counts = {kind.lower(): backends.start(kind.lower()).devices}
    else:
        raise TypeError(f"kind must be a string such as 'cuda', not {type(kind).__name__}")
    return [_open(name, index) for name, count in counts.items() for index in range(count)]


def current_device() -> Device:
    """The device of this thread's or task's innermost `with device:` or `with stream:`, else `device()`."""
    return _base.innermost_device() or device()


def current_stream() -> Stream:
    """The stream that blocking calls use on the current device: at first, its default stream."""
    return _base.stream_on(current_device())
