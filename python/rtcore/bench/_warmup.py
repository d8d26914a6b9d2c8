"""Untimed calls that run behind the gate, just ahead of a hot sample on the CPU.

While Python queues, cores doze and their caches and vector units go cold. That can make a short kernel many
times slower, and it takes several calls and a fraction of a millisecond to undo.
"""

import math

from rtcore.bench._options import Options

_MIN_CALLS, _MAX_CALLS, _MAX_OPERATIONS = 6, 128, 1000
_SHORTEST_MS, _LONGEST_MS = 0.2, 5.0
# A call that lasts this long warms everything in its first moments.
_SKIP_ABOVE_MS = 50.0


class SampleWarmup:
    """How many such calls the next sample gets: `calls`, which is never above `max_calls`."""

    def __init__(self, max_calls: int = 0) -> None:
        self.max_calls = max_calls
        self.calls = min(max_calls, 1)
        self._fastest_ms = math.inf

    def update(self, sample_ms: float) -> None:
        """Only a sample tells the device time, as warm-up is not gated."""
        self._fastest_ms = fastest = max(min(self._fastest_ms, sample_ms), 1e-6)
        wanted = min(max(_SHORTEST_MS / fastest, _MIN_CALLS), _LONGEST_MS / fastest)
        self.calls = 0 if fastest > _SKIP_ABOVE_MS else min(math.ceil(wanted), self.max_calls)


def max_warmup_calls(options: Options, host_seconds: float, operations: int) -> int:
    """As many as fit the queue, and leave the time for `min_samples` even if Python is slow."""
    if options.mode != "hot" or not options.gate or options.reset is not None:
        return 0
    affordable = options.max_time / options.min_samples / max(host_seconds, 1e-9)
    return int(min(max(affordable, 1), _MAX_CALLS, _MAX_OPERATIONS / max(operations, 1)))
