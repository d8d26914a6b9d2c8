"""Whether a GPU's clock is throttled, according to NVML.

NVML comes with the driver. It is called through ctypes because cuda.bindings 13.0 does not wrap it.
"""

import ctypes

import rtcore as rt
from rtcore._native._base import reraise_interrupt

LIBRARY = "libnvidia-ml.so.1"

SM_CLOCK = 1
# The hardware's own brakes cut the clock by half or more, in bursts that the reported clock can miss.
HARDWARE_REASONS = 0x8 | 0x40 | 0x80  # slowdown, thermal slowdown, power brake
# A busy GPU often touches its power cap while it loses next to nothing, so here the clock decides.
SOFTWARE_REASONS = 0x4 | 0x20  # power cap, thermal slowdown


class ClockUnavailableError(Exception):
    """The message says why."""


class Clock:
    """One GPU's multiprocessor clock."""

    def __init__(self, device: rt.Device) -> None:
        try:
            self._library = ctypes.CDLL(LIBRARY)
        except OSError as error:
            reraise_interrupt(error)
            raise ClockUnavailableError(
                f"NVML could not be loaded ({error}). It comes with the NVIDIA driver; a container needs "
                "'utility' in NVIDIA_DRIVER_CAPABILITIES"
            ) from None
        self._handle = ctypes.c_void_p()
        self._call("nvmlInit_v2")
        try:
            # NVML numbers GPUs its own way, and ignores CUDA_VISIBLE_DEVICES.
            self._call("nvmlDeviceGetHandleByPciBusId_v2", _bus_id(device), ctypes.byref(self._handle))
            self.top_mhz = self._megahertz("nvmlDeviceGetMaxClockInfo")
            self._megahertz("nvmlDeviceGetClockInfo")
            self._reasons()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._library.nvmlShutdown()  # NVML counts its users

    def is_throttled(self, min_clock: float) -> bool:
        """A clock that is low because it is locked or idle is not throttled."""
        reasons = self._reasons()
        if reasons & HARDWARE_REASONS:
            return True
        if not reasons & SOFTWARE_REASONS:
            return False
        return self._megahertz("nvmlDeviceGetClockInfo") < min_clock * self.top_mhz

    def _reasons(self) -> int:
        reasons = ctypes.c_ulonglong()
        self._call("nvmlDeviceGetCurrentClocksEventReasons", self._handle, ctypes.byref(reasons))
        return reasons.value

    def _megahertz(self, function: str) -> int:
        megahertz = ctypes.c_uint()
        self._call(function, self._handle, SM_CLOCK, ctypes.byref(megahertz))
        return megahertz.value

    def _call(self, function: str, *arguments: object) -> None:
        if not hasattr(self._library, function):
            raise ClockUnavailableError(f"this NVML has no {function}")
        if status := getattr(self._library, function)(*arguments):
            explain = self._library.nvmlErrorString
            explain.restype = ctypes.c_char_p
            text = (explain(status) or b"").decode(errors="replace")
            raise ClockUnavailableError(f"{function} failed: {text} (NVML status {status})")


def _bus_id(device: rt.Device) -> bytes:
    from cuda.bindings import driver

    try:
        padded = rt.check(driver.cuDeviceGetPCIBusId(32, device.handle))
    except rt.Error as error:
        raise ClockUnavailableError(f"the GPU's place on the PCI bus is unknown ({error.name})") from None
    return bytes(padded).partition(b"\0")[0]
