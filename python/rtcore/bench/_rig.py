"""What the benchmarks of one run share."""

from typing import Self

import rtcore as rt
from rtcore.bench._cache import Flusher
from rtcore.bench._clocks import Clock, ClockUnavailableError


class Rig:
    """A device, with its cache flusher and its clock, each made when first wanted."""

    def __init__(self, device: rt.Device) -> None:
        self.device = device
        self.why_no_clock = ""
        self._clock: Clock | None = None
        self._flusher: Flusher | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._flusher = None
        if self._clock is not None:
            self._clock.close()

    def make_flusher(self) -> Flusher:
        if self._flusher is None:
            self._flusher = Flusher(self.device)
        return self._flusher

    def flush(self, stream: rt.Stream) -> None:
        self.make_flusher().flush(stream)

    def is_throttled(self, min_clock: float) -> bool:
        """False too if the clock cannot be read, and `why_no_clock` then says why."""
        if self.why_no_clock:
            return False
        try:
            if self._clock is None:
                self._clock = Clock(self.device)
            return self._clock.is_throttled(min_clock)
        except ClockUnavailableError as error:
            self.why_no_clock = str(error)
            return False
