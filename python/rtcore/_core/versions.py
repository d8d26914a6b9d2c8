"""The versions of rtcore and of the CUDA libraries under it."""

from collections.abc import Callable

from rtcore._core import backends
from rtcore._core.status import check
from rtcore._native._base import reraise_interrupt


def versions() -> dict[str, str | None]:
    """The versions of "rtcore", the "driver", the CUDA "runtime" and "nvrtc"; None for what is absent.

    The driver's is the newest CUDA that it supports. Nothing is started.
    """
    from importlib.metadata import version

    return {
        "rtcore": version("rtcore"),
        "driver": _if_present(backends.driver_version),
        "runtime": _if_present(_runtime_version),
        "nvrtc": _if_present(_nvrtc_version),
    }


def _if_present(read: Callable[[], int]) -> str | None:
    try:
        number = read()
    except Exception as error:  # each library has its own way to say that it is missing
        reraise_interrupt(error)
        return None
    return f"{number // 1000}.{number % 1000 // 10}" if number else None


def _runtime_version() -> int:
    from cuda.bindings import runtime

    return int(check(runtime.getLocalRuntimeVersion()))


def _nvrtc_version() -> int:
    from cuda.bindings import nvrtc

    major, minor = check(nvrtc.nvrtcVersion())
    return int(major * 1000 + minor * 10)
