"""Whether a GPU's clock is throttled, according to NVML, and what its memory's clock allows.

NVML comes with the driver. It is called through ctypes because cuda.bindings 13.0 does not wrap it.
"""

import ctypes

import rtcore as rt
from rtcore._native._base import reraise_interrupt, suppress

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
            # nvbench goes by the driver's "typical" clock. For a T4 that is the peak, and only NVML knows
            # the base clock. A GeForce has no such setting.
            self.normal_mhz = device.attributes.clock_rate_khz // 1000 or self.top_mhz
            with suppress(ClockUnavailableError):
                base_mhz = self._megahertz("nvmlDeviceGetDefaultApplicationsClock")
                self.normal_mhz = min(self.normal_mhz, base_mhz or self.normal_mhz)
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
        return self._megahertz("nvmlDeviceGetClockInfo") < min_clock * self.normal_mhz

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


def peak_bandwidth(device: rt.Device) -> float | None:
    """The bytes a second that a GPU's memory bus can carry, at two transfers a cycle."""
    from cuda.bindings import driver

    names = driver.CUdevice_attribute
    with suppress(rt.Error):
        kilohertz, bits = (
            rt.check(driver.cuDeviceGetAttribute(name, device.handle))
            for name in (
                names.CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE,
                names.CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH,
            )
        )
        return float(2 * kilohertz * 1000 * bits / 8) or None
    return None


def _bus_id(device: rt.Device) -> bytes:
    from cuda.bindings import driver

    try:
        padded = rt.check(driver.cuDeviceGetPCIBusId(32, device.handle))
    except rt.Error as error:
        raise ClockUnavailableError(f"the GPU's place on the PCI bus is unknown ({error.name})") from None
    return bytes(padded).partition(b"\0")[0]
