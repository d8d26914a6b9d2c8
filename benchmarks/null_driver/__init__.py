"""A CUDA driver whose every call succeeds at once and is counted, to show what its callers cost.

    import null_driver

    null_driver.enter()  # before anything uses CUDA; starts this script again on the null driver
    with null_driver.counting() as calls:
        ...
    print(null_driver.charged(calls))

It has one device, "cuda:0". No bytes move and no kernel runs, so results are garbage. Device addresses
are distinct but have no memory behind them; pinned memory is real. Host functions run in the caller.
Inside `work_takes`, launches take a set time.
"""

import contextlib
import ctypes
import functools
import hashlib
import os
import shlex
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

__all__ = [
    "UNCHARGED",
    "active",
    "build",
    "call_counts",
    "charged",
    "counting",
    "enter",
    "environment",
    "work_end",
    "work_takes",
]

# These only read or swap a thread's own state. They guard other libraries' contexts and captures.
UNCHARGED = frozenset({"cuCtxGetCurrent", "cuThreadExchangeStreamCaptureMode"})

_SOURCE = Path(__file__).resolve().with_name("driver.cpp")
_BUILDS = _SOURCE.parents[2] / "build/null_driver"
_FLAGS = ["-std=c++17", "-O2", "-fPIC", "-shared", "-pthread", "-fvisibility=hidden", "-Wall", "-Wextra"]
_FLAGS += ["-Wl,-soname,libcuda.so.1", "-Wl,-z,nodelete"]
_MARK = "NULL_DRIVER_FOLDER"


def build() -> Path:
    """Compiles the driver if need be, and returns the folder that holds its libcuda.so.1."""
    from cuda.pathfinder import find_nvidia_header_directory

    headers = find_nvidia_header_directory("cudart")
    if headers is None:
        raise RuntimeError("the null driver needs cuda.h; install 'cuda-toolkit[cudart]>=13,<14'")
    inputs = _SOURCE.read_bytes() + Path(headers, "cuda.h").read_bytes() + repr(_FLAGS).encode()
    library = _BUILDS / hashlib.sha256(inputs).hexdigest()[:16] / "libcuda.so.1"
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        compiler = shlex.split(os.environ.get("CXX") or "c++")
        with tempfile.TemporaryDirectory(dir=library.parent) as scratch:
            output = Path(scratch, library.name)
            subprocess.run([*compiler, *_FLAGS, "-isystem", headers, _SOURCE, "-o", output], check=True)
            output.replace(library)
    return library.parent


def environment() -> dict[str, str]:
    """The environment in which a new process gets the null driver, whatever else is installed."""
    folder = str(build())
    if ":" in folder:
        raise RuntimeError(f"LD_LIBRARY_PATH cannot hold {folder}, because of the colon")
    search_path = ":".join(filter(None, [folder, os.environ.get("LD_LIBRARY_PATH")]))
    return {**os.environ, "LD_LIBRARY_PATH": search_path, _MARK: folder}


def active() -> bool:
    """Whether this process gets the null driver when it loads libcuda.so.1."""
    return os.environ.get("LD_LIBRARY_PATH", "").split(":")[0] == os.environ.get(_MARK)


def enter() -> None:
    """Replaces this process with the same command on the null driver, unless it is on it already."""
    if not active():
        sys.stdout.flush()
        sys.stderr.flush()
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], environment())
    _library()  # fails if some other driver was loaded first


@functools.cache
def _library() -> ctypes.CDLL:
    if not active():
        raise RuntimeError("the null driver is not in use; call null_driver.enter() first")
    library = ctypes.CDLL("libcuda.so.1")
    library.null_driver_call_counts.restype = ctypes.c_char_p
    library.null_driver_set_work_duration.argtypes = [ctypes.c_int64]
    library.null_driver_work_end.restype = ctypes.c_int64
    return library


@contextlib.contextmanager
def work_takes(seconds: float) -> Iterator[None]:
    """Each kernel or graph that is launched inside the block keeps its stream busy for this long.

    Until then queries answer "not ready", and the driver's waits spin, or sleep if their flags ask for it.
    """
    _library().null_driver_set_work_duration(round(seconds * 1e9))
    try:
        yield
    finally:
        _library().null_driver_set_work_duration(0)


def work_end() -> int:
    """When all work that was launched inside `work_takes` ends, on the clock of `time.monotonic_ns`."""
    return _library().null_driver_work_end()


def call_counts() -> Counter[str]:
    """All threads' calls so far, by function name without any _v2."""
    lines = _library().null_driver_call_counts().decode().splitlines()
    return Counter({name: int(count) for name, count in map(str.split, lines)})


@contextlib.contextmanager
def counting() -> Iterator[Counter[str]]:
    """Gives a Counter that, once the block ends, holds the calls that all threads made during it."""
    calls: Counter[str] = Counter()
    before = call_counts()
    try:
        yield calls
    finally:
        calls.update(call_counts() - before)


def charged(calls: Counter[str]) -> int:
    """The number of calls, leaving out the UNCHARGED ones."""
    return sum(count for name, count in calls.items() if name not in UNCHARGED)
