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
# A GPU's L2 cache is filled in sectors of 32 bytes. The memory is all zeros, so nothing is ever written.
_SECTOR_WORDS = 4
_READER = f"""
extern "C" __global__ void read_sectors(unsigned long long* words, unsigned long long count) {{
    const unsigned long long stride = {_SECTOR_WORDS}ull * gridDim.x * blockDim.x;
    unsigned long long seen = 0;
    for (auto at = {_SECTOR_WORDS}ull * (blockIdx.x * blockDim.x + threadIdx.x); at < count; at += stride)
        seen |= words[at];
    if (seen) words[0] = seen;
}}
"""
_READER_THREADS, _READER_BLOCKS_PER_MULTIPROCESSOR = 256, 8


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
    """Memory larger than the cache, to be read through it.

    Writing it would leave dirty lines, and the benchmark would pay for their write-back.
    """

    def __init__(self, device: rt.Device) -> None:
        self._words = flush_bytes(device) // _WORD_BYTES
        # Pages that were never written all share one frame, and reading them would evict nothing.
        self._memory = np.ones(self._words, np.uint64) if device.kind == "cpu" else None
        self._buffer = None if device.kind == "cpu" else device.zeros(self._words, "uint64")
        self._reader = None
        if device.kind == "cuda":
            with suppress(rt.UnsupportedError):  # a machine that only loads programs has no compiler
                self._reader = device.compile(_READER)["read_sectors"]

    @property
    def writes(self) -> bool:
        return self._memory is None and self._reader is None

    def flush(self, stream: rt.Stream) -> None:
        cores = stream.device.attributes.multiprocessor_count
        if self._memory is not None:
            # On every core, for its own caches.
            shares = np.array_split(self._memory[::_LINE_WORDS], cores)
            stream.parallel(lambda index, _thread: shares[index].sum(), len(shares))
        elif self._reader is not None:
            blocks = cores * _READER_BLOCKS_PER_MULTIPROCESSOR
            stream.launch(self._reader, blocks, _READER_THREADS, self._buffer, self._words)
        elif self._buffer is not None:
            stream.fill(self._buffer, 0)
