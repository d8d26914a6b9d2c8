"""Emptying a device's cache of a benchmark's data."""

import os
from pathlib import Path

import numpy as np

import rtcore as rt
from rtcore._native._base import suppress

CPU_FOLDER = Path("/sys/devices/system/cpu")

_UNKNOWN_CACHE_BYTES = 128 << 20
# Caches do not evict strictly the oldest line, so one pass of their own size leaves much behind.
_OVERSIZE = 2
_WORD_BYTES = 8
_LINE_WORDS = 8


def cpu_cache_bytes() -> int:
    """All the caches, at every level, of the cores that this process may use; zero if Linux does not say."""
    caches = {}
    for core in os.sched_getaffinity(0):
        for cache in CPU_FOLDER.glob(f"cpu{core}/cache/index*"):
            with suppress(OSError, ValueError):
                kibibytes = int((cache / "size").read_text().strip().removesuffix("K"))
                caches[cache.name, (cache / "shared_cpu_list").read_text()] = kibibytes << 10
    return sum(caches.values())


def flush_bytes(device: rt.Device) -> int:
    cache = cpu_cache_bytes() if device.kind == "cpu" else device.attributes.l2_cache_size
    return _OVERSIZE * (cache or _UNKNOWN_CACHE_BYTES)


class Flusher:
    """Memory larger than the cache, to be passed through it."""

    def __init__(self, device: rt.Device) -> None:
        self._words = flush_bytes(device) // _WORD_BYTES
        # Pages that were never written all share one frame, and reading them would evict nothing.
        self._memory = np.ones(self._words, np.uint64) if device.kind == "cpu" else None
        self._buffer = None if device.kind == "cpu" else device.empty(self._words * _WORD_BYTES)

    def flush(self, stream: rt.Stream) -> None:
        if self._buffer is not None:
            stream.fill(self._buffer, 0)
        elif self._memory is not None:
            # A large memset bypasses a CPU's cache, so read instead, and on every core for its own caches.
            shares = np.array_split(
                self._memory[::_LINE_WORDS], stream.device.attributes.multiprocessor_count
            )
            stream.parallel(lambda index, _thread: shares[index].sum(), len(shares))
