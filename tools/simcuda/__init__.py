"""Controls the simulated CUDA driver from inside a process that runs under scripts/simulate."""

import contextlib
import ctypes
import functools
import os
import struct
from collections import Counter
from typing import NamedTuple

__all__ = [
    "Injection",
    "Launch",
    "TensorMapFields",
    "active",
    "call_counts",
    "calls_holding_gil",
    "counting_calls",
    "counting_memory_traffic",
    "expect_violations",
    "expecting_environment",
    "fail_call",
    "inject_fault",
    "live_bytes",
    "live_handles",
    "recording_launches",
    "take_violations",
    "tensor_map_fields",
]


def active():
    """Whether this process gets the simulator when it loads libcuda.so.1."""
    path = os.environ.get("SIMCUDA_LIBRARY")
    return bool(path) and os.environ.get("LD_LIBRARY_PATH", "").split(":")[0] == os.path.dirname(path)


@functools.cache
def _library():
    if not active():
        raise RuntimeError("the simulated driver is not in use; run this under scripts/simulate")
    library = ctypes.CDLL("libcuda.so.1")
    counters = ("call_counts", "live_handles", "live_bytes", "memory_traffic", "watch_gil")
    for name in (*counters, "watch_launches", "take_violations", "injection_hit"):
        getattr(library, f"simcuda_{name}").restype = ctypes.c_char_p
    u64 = ctypes.c_uint64
    library.simcuda_inject.restype = u64
    library.simcuda_inject.argtypes = [ctypes.c_char_p, ctypes.c_int, u64, u64, ctypes.c_int]
    library.simcuda_injection_hit.argtypes = [u64, ctypes.c_int]
    return library


def _counter(text):
    return Counter({name: int(count) for name, count in map(str.split, text.decode().splitlines())})


def _status(status):
    if not isinstance(status, str):
        return int(status)
    value = _library().simcuda_status_named(f"CUDA_ERROR_{status.removeprefix('CUDA_ERROR_')}".encode())
    if value < 0:
        raise ValueError(f"{status!r} is not the name of a CUresult")
    return value


def call_counts():
    """A Counter of all threads' calls so far, by function name without any _v2."""
    return +_counter(_library().simcuda_call_counts())


@contextlib.contextmanager
def counting_calls():
    """Gives a Counter that, once the block ends, holds the calls made during it."""
    calls, before = Counter(), call_counts()
    try:
        yield calls
    finally:
        calls.update(call_counts() - before)


@contextlib.contextmanager
def calls_holding_gil():
    """As counting_calls, for the calls made with the GIL held, by (function name, native thread id)."""
    calls, before = Counter(), _library().simcuda_watch_gil(1)
    if before is None:
        raise RuntimeError("this interpreter does not export PyGILState_Check")
    try:
        yield calls
    finally:
        for key, count in (_counter(_library().simcuda_watch_gil(-1)) - _counter(before)).items():
            function, thread = key.split(":")
            calls[function, int(thread)] = count


@contextlib.contextmanager
def counting_memory_traffic():
    """Gives a Counter that, once the block ends, holds what the driver did with memory during it.

    Pools count `maps`, `mapped_bytes`, `unmaps` and `unmapped_bytes`. Copies between devices count as
    `direct_copies`, or as `staged_copies` if they go through the host.
    """
    traffic, before = Counter(), _counter(_library().simcuda_memory_traffic())
    try:
        yield traffic
    finally:
        traffic.update(_counter(_library().simcuda_memory_traffic()) - before)


class Launch(NamedTuple):
    """A kernel launch as the driver was given it. `cluster` is None if the launch named none."""

    kernel: str
    grid: tuple[int, ...]
    block: tuple[int, ...]
    cluster: tuple[int, ...] | None
    shared: int
    cooperative: bool
    pdl: bool
    arguments: tuple[bytes, ...]


def _launch(line: str) -> Launch:
    kernel, *words = line.split()
    *extents, shared, cooperative, pdl = map(int, words[:12])
    grid, block, cluster = (tuple(extents[start : start + 3]) for start in (0, 3, 6))
    arguments = tuple(map(bytes.fromhex, words[12:]))
    return Launch(
        kernel,
        grid,
        block,
        cluster if any(cluster) else None,
        shared,
        bool(cooperative),
        bool(pdl),
        arguments,
    )


@contextlib.contextmanager
def recording_launches():
    """Gives a list that, once the block ends, holds a Launch for each kernel that was queued during it.

    A captured kernel is queued each time that its graph is launched.
    """
    launches, before = [], _library().simcuda_watch_launches(1)
    try:
        yield launches
    finally:
        launches += map(_launch, _library().simcuda_watch_launches(-1)[len(before) :].decode().splitlines())


class TensorMapFields(NamedTuple):
    """The arguments of cuTensorMapEncodeTiled, numbered as there. The innermost dimension comes first."""

    address: int
    extents: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]
    element_strides: tuple[int, ...]
    data_type: int
    interleave: int
    swizzle: int
    l2_promotion: int
    fill: int
    bit_85: bool  # no argument: on Blackwell it marks a large tensor, and by a driver bug some small ones


def tensor_map_fields(descriptor: bytes) -> TensorMapFields:
    """What a CUtensorMap, such as an argument of a recorded launch, was encoded from."""
    if len(descriptor) != 128 or not descriptor.startswith(b"simcuda\0"):
        raise ValueError("these bytes are not a tensor map of the simulator's")
    flags, address, *rest = struct.unpack_from("8xQQ4Q5I5H5B6B", descriptor)
    *arrays, data_type, rank, interleave, swizzle, l2_promotion, fill = rest
    extents, box, steps = (tuple(arrays[start : start + rank]) for start in (4, 9, 14))
    strides = tuple(arrays[: rank - 1])
    modes = interleave, swizzle, l2_promotion, fill
    return TensorMapFields(address, extents, strides, box, steps, data_type, *modes, bool(flags >> 21 & 1))


def live_handles():
    """A Counter, by kind, of the handles and allocations that the program has yet to destroy."""
    return _counter(_library().simcuda_live_handles())


def live_bytes():
    """A Counter, by kind of memory, of the bytes that the program has yet to free."""
    return _counter(_library().simcuda_live_bytes())


def take_violations():
    """Returns the violations so far and forgets them, so that they no longer fail the run."""
    return _library().simcuda_take_violations().decode(errors="replace").splitlines()


@contextlib.contextmanager
def expect_violations(text=""):
    """Takes the block's violations into a list, and fails unless one of them contains `text`."""
    earlier = take_violations()
    if earlier:
        raise AssertionError(f"there were violations before the block: {earlier}")
    taken = []
    yield taken
    taken += take_violations()
    if not any(text in violation for violation in taken):
        raise AssertionError(f"expected a violation with {text!r}, got {taken}")


def expecting_environment(**variables):
    """The environment for a subprocess whose violations are meant: they fail it, but not this run."""
    return {**os.environ, "SIMCUDA_LEDGER": "", **variables}


class Injection:
    """A failure that is waiting for its call. As a context manager it is withdrawn at the block's end."""

    def __init__(self, number):
        self._number = number
        self._last_hit = None

    @property
    def hit(self):
        """The name of the function that it made fail, or None if it has not come to that."""
        return _library().simcuda_injection_hit(self._number, False).decode() or self._last_hit

    def withdraw(self):
        self._last_hit = _library().simcuda_injection_hit(self._number, True).decode() or self._last_hit

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.withdraw()


def fail_call(function=None, status="UNKNOWN", *, nth=1, times=1, this_thread=False):
    """Makes the nth call from now of `function` (None: of any) do nothing and return `status`.

    `times` calls in a row fail; None means all. A status that is a device fault also sticks.
    """
    if function is not None and function not in _counter(_library().simcuda_call_counts()):
        raise ValueError(f"{function!r} is not a function that the simulator offers")
    if nth < 1 or (times is not None and times < 1):
        raise ValueError("nth and times count from 1")
    if _status(status) == 0:
        raise ValueError("CUDA_SUCCESS is not a failure")
    name = (function or "").encode()
    return Injection(_library().simcuda_inject(name, _status(status), nth, times or 2**64 - 1, this_thread))


def inject_fault(status="ILLEGAL_ADDRESS", *, in_next_kernel=False):
    """Faults the device, now or when the next kernel runs. Like a real fault it lasts until exit."""
    if not _library().simcuda_inject_fault(_status(status), in_next_kernel):
        raise ValueError(f"{status!r} is not a device fault")
