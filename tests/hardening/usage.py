"""What the process holds, measured once everything that was let go of is released."""

import gc
import os
import sys
from collections import Counter
from pathlib import Path

import simcuda
from conformance.support import eventually
from rtcore._native._instrument import count_kept_events


def settle(devices):
    gc.collect()
    for dev in devices:
        dev.synchronize()
        dev.pinned_allocator.trim()
        dev.synchronize()


def driver_objects(devices):
    """The simulator's live handles and allocations, by kind. No other driver counts them."""
    settle(devices)
    return +simcuda.live_handles() if simcuda.active() else Counter()


def objects_in_use(devices):
    """Without the events that long-lived streams keep for reuse, whose number depends on timing."""
    objects = driver_objects(devices)
    return objects - Counter(event=sum(count_kept_events(dev) for dev in devices if dev.kind == "cuda"))


def check_for_leaks(devices, before, allowed=0, count=driver_objects):
    def leaked():
        return count(devices) - before

    try:
        eventually(lambda: leaked().total() <= allowed)
    except AssertionError:
        raise AssertionError(f"leaked: {leaked()}") from None


def process_usage(devices):
    objects = driver_objects(devices)
    return {
        "driver objects": objects.total(),
        "file descriptors": len(os.listdir("/proc/self/fd")),
        "threads": len(os.listdir("/proc/self/task")),
        "Python blocks": sys.getallocatedblocks(),
        "resident KiB": int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        >> 10,
    }
