"""From backends' statuses to exceptions. It runs only on failure."""

import operator
import re
from typing import Any

from rtcore import _shortage
from rtcore._errors import (
    CaptureError,
    CompileError,
    DeviceFaultError,
    DeviceUnavailableError,
    Error,
    GraphError,
    KernelError,
    OutOfMemoryError,
    UnsupportedError,
)
from rtcore._native._base import reraise_interrupt

# The driver, the CUDA runtime and backend.h number these alike.
OUT_OF_MEMORY = 2
NO_DEVICE = 100
_OPERATING_SYSTEM = 304
NOT_FOUND = 500
_CAPTURE_RULE = "The capture is lost: end it, and capture again without that call."
_DRIVER_INSTALL = "Repair or upgrade the NVIDIA driver; nvidia-smi shows whether it works."
_KINDS: dict[int, tuple[type[Error], str]] = {
    1: (Error, "Check the arguments, above all any raw handle or pointer."),
    OUT_OF_MEMORY: (OutOfMemoryError, "Close buffers that are no longer needed, or ask for less."),
    3: (DeviceUnavailableError, "Call rt.init() first; a forked child cannot use its parent's CUDA."),
    4: (DeviceUnavailableError, "The driver is shutting down, so finish device work before exit."),
    34: (DeviceUnavailableError, "The libcuda.so.1 found is a stub: take it off LD_LIBRARY_PATH."),
    35: (DeviceUnavailableError, _DRIVER_INSTALL),
    46: (DeviceUnavailableError, "Another process may hold the GPU in exclusive mode."),
    NO_DEVICE: (DeviceUnavailableError, "Check CUDA_VISIBLE_DEVICES, or use rt.device('cpu')."),
    101: (DeviceUnavailableError, "rt.devices() lists the devices."),
    600: (Error, "Wait for the work first."),
    701: (Error, "Use a smaller block, or less shared memory."),
    801: (UnsupportedError, "Use another device, or a newer driver."),
    **dict.fromkeys((802, 803, 804), (DeviceUnavailableError, _DRIVER_INSTALL)),
    **dict.fromkeys(range(900, 909), (CaptureError, _CAPTURE_RULE)),
    904: (CaptureError, "Join each forked stream with origin.wait(fork) before the capture ends."),
    910: (GraphError, "Instantiate the new graph instead."),
    912: (Error, "If the kernel must run in clusters, pass a cluster= that it accepts."),
}
_DEFAULT_KIND = (Error, "If it happens again, check the system's limits, its log and the driver.")
_DEVICE_LOST = (
    "Queued work crashed, and this device can do nothing more until the process restarts. "
    "compute-sanitizer finds the kernel at fault."
)
_STREAM_LOST = "The work behind it on that stream was dropped. Fix the kernel, and use a new stream."
_FINDING_SEPARATOR = "\x1f"  # as in the CPU backend's checker.h


def translate(
    *, code: int, name: str, text: str, call: str, doing: str, fatal: bool, ends_device: bool
) -> Error:
    if text.startswith(_FINDING_SEPARATOR):
        return _finding(text, code=code, name=name, call=call, fatal=fatal)
    kind, advice = _KINDS.get(code, _DEFAULT_KIND)
    if fatal:
        kind, advice = DeviceFaultError, _DEVICE_LOST if ends_device else _STREAM_LOST
        advice += _barrier_advice(doing)
    if shortage := _diagnose_shortage(code, text, doing):
        if fatal:
            advice = f"{shortage} The work behind it on that stream was dropped, so use a new stream."
        else:
            # A shortage that is only possible leaves the usual class and advice standing.
            certain = "has run out" in shortage
            kind = OutOfMemoryError if "has run out of address space" in shortage else kind
            advice = shortage if certain else f"{advice} {shortage}"
    name = name or ("NOT_SUPPORTED" if kind is UnsupportedError else f"STATUS_{code}")
    source = "" if call in doing else f" from {call}"
    cause = f"{text.rstrip('.')} ({name}{source})" if text else name + source
    return kind(f"{doing}: {cause}. {advice}", code=code, name=name, call=call, fatal=fatal)


def _finding(text: str, **status: Any) -> KernelError:
    _, kind, kernel, file, line, who, what = text.split(_FINDING_SEPARATOR, 6)
    error = KernelError(f"{file}:{line}: {who} {what}", **status)
    error.add_note(f"The kernel is {kernel}. {_STREAM_LOST}")
    x, y, z, block_x, block_y, block_z = map(int, re.findall(r"\d+", who))
    error.kind, error.kernel, error.file, error.line = kind, kernel, file, int(line)
    error.thread, error.block = (x, y, z), (block_x, block_y, block_z)
    return error


def _barrier_advice(doing: str) -> str:
    """`doing` begins with the device's name."""
    from rtcore._native._rt import barrier_suspects

    kernels = barrier_suspects.get(doing.partition(" ")[0])
    if not kernels:
        return ""
    return (
        f" These kernels can reach a grid-wide barrier, and were launched without cooperative=True: "
        f"{', '.join(kernels)}."
    )


def _diagnose_shortage(code: int, text: str, doing: str) -> str:
    """A failure that wanted memory gives the size in its words, where that is known."""
    if code not in (OUT_OF_MEMORY, _OPERATING_SYSTEM) and "out of memory for " not in text:
        return ""
    if code == _OPERATING_SYSTEM and (advice := _shortage.of_descriptors_now()):
        return advice
    size = re.search(r"(\d+) bytes", f"{doing} {text}")
    return _shortage.of_descriptors(text) or _shortage.of_address_space(int(size[1]) if size else None)


def error_name(code: int) -> str:
    """The name of a driver status, such as "CUDA_ERROR_OUT_OF_MEMORY" for 2. It needs no driver."""
    from cuda.bindings import driver

    code = operator.index(code)
    try:
        return str(driver.CUresult(code).name)
    except (ValueError, OverflowError) as error:
        reraise_interrupt(error)
        return f"STATUS_{code}"


def check(result: Any) -> Any:
    """Takes what a `cuda.bindings` driver, runtime or NVRTC call returned, and raises if it failed.

    Otherwise gives its values: None, the one value, or a tuple of several.
    """
    status, *values = result if isinstance(result, tuple) and result else (result,)
    library = {"CUresult": "driver", "cudaError_t": "runtime", "nvrtcResult": "NVRTC"}.get(
        type(status).__name__
    )
    if library is None:
        raise TypeError(
            f"check takes the result of a cuda.bindings call, which starts with a status, not with "
            f"{type(status).__name__}"
        )
    if status != 0:
        raise _nvrtc_error(status) if library == "NVRTC" else _cuda_error(status, library)
    return tuple(values) if len(values) > 1 else values[0] if values else None


def _cuda_error(status: Any, library: str) -> Error:
    from cuda.bindings import driver, runtime

    from rtcore._native._base import is_fatal

    describe = driver.cuGetErrorString if library == "driver" else runtime.cudaGetErrorString
    try:
        text = describe(status)[1] or b""
    except Exception as error:  # with no driver installed, the name must do
        reraise_interrupt(error)
        text = b""
    return translate(
        code=int(status),
        name=status.name,
        text=text.decode(errors="replace"),
        call=f"CUDA {library}",
        doing=f"A CUDA {library} call failed",
        fatal=is_fatal(int(status)),
        ends_device=True,
    )


def _nvrtc_error(status: Any) -> Error:
    kind = OutOfMemoryError if status.name == "NVRTC_ERROR_OUT_OF_MEMORY" else CompileError
    return kind(
        f"An NVRTC call failed: {status.name}. nvrtcGetProgramLog gives the compiler's messages.",
        code=int(status),
        name=status.name,
        call="NVRTC",
    )
