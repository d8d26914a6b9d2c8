"""What the benchmarks of one run share."""

import functools
from typing import Self

import rtcore as rt
from rtcore.bench._cache import Flusher
from rtcore.bench._clocks import Clock, ClockUnavailableError, peak_bandwidth


class DeviceResources:
    """A device, with its cache flusher and its clock, each made when first wanted."""

    def __init__(self, device: rt.Device) -> None:
        self.device = device
        self.clock_error = ""
        # Which benchmark last wrote to each checked array, by the array's address.
        self.writers: dict[int, object] = {}
        self._clock: Clock | None = None
        self._flusher: Flusher | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._flusher = None
        if self._clock is not None:
            self._clock.close()

    @functools.cached_property
    def peak_bytes_per_s(self) -> float | None:
        return peak_bandwidth(self.device) if self.device.kind == "cuda" else None

    def make_flusher(self) -> Flusher:
        if self._flusher is None:
            self._flusher = Flusher(self.device)
        return self._flusher

    def flush(self, stream: rt.Stream) -> None:
        self.make_flusher().flush(stream)

    def is_throttled(self, min_clock: float) -> bool:
        """False too if the clock cannot be read, and `clock_error` then says why."""
        if self.clock_error:
            return False
        try:
            if self._clock is None:
                self._clock = Clock(self.device)
            return self._clock.is_throttled(min_clock)
        except ClockUnavailableError as error:
            self.clock_error = str(error)
            return False
