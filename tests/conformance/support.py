"""Helpers for tests that run on every device: holding a stream up, Ctrl-C, and tests in their own process."""

import contextlib
import functools
import gc
import importlib
import itertools
import os
import pickle
import signal
import subprocess
import sys
import textwrap
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import rtcore as rt
import simcuda

PATIENCE = 30  # seconds, after which something that should have happened is taken never to happen
TESTS = Path(__file__).parent.parent
TOOLS = TESTS.parent / "tools"

needs_simulator = pytest.mark.skipif(
    not simcuda.active(), reason="needs the controls of the simulated GPU (scripts/simulate)"
)

SOURCE = """
extern "C" __global__ void nothing() {}
extern "C" __global__ void add(int* data, int n) { data[blockIdx.x * blockDim.x + threadIdx.x] += n; }
extern "C" __global__ void twice(const int* x, int* y) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    y[i] = 2 * x[i];
}
extern "C" __global__ void saxpy(float a, const float* x, float* y, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] += a * x[i];
}
extern "C" __global__ void crash() { __trap(); }
extern "C" __global__ void stall(volatile int* flag) { while (!*flag) __nanosleep(1000000); }
"""


@functools.cache
def program(dev):
    """SOURCE, compiled. `dev.load(program(dev))` gives a module that nothing else holds."""
    return dev.compiler.compile(SOURCE, name="support")


@functools.cache
def kernels(dev):
    """SOURCE's kernels by name. All are loaded now, as a GPU may not load one behind stalled work."""
    module = dev.load(program(dev))
    return {name: module[name] for name in module}


@functools.cache
def _flags(dev):
    # Never freed, as freeing pinned memory may wait for whichever gate is shut at the time.
    flags = dev.pinned((4096, 1), "int32")
    return itertools.cycle([flags[index] for index in range(len(flags))])


class Gate:
    """Stalls a stream until `open()`, or the end of a `with` block.

    If the test blocks behind it, it gives way after PATIENCE and fails the test. A CUDA stream takes only
    about a thousand operations behind a gate before the driver blocks.
    """

    def __init__(self, stream):
        dev = stream.device
        self._opened = threading.Event()
        self._forced = False
        self._flag = np.zeros(1, "int32")
        # ThreadSanitizer cannot see that a kernel waits for the flag.
        if dev.kind == "cuda" or (dev.kind == "cpu" and "TSAN_OPTIONS" not in os.environ):
            # Not a callback: on CUDA that may stall the callbacks of other streams too.
            flag = next(_flags(dev))
            self._flag = flag.array
            self._flag[0] = 0
            stream.launch(kernels(dev)["stall"], 1, 1, flag)
        else:
            stream.call(self._opened.wait)
        self._watchdog = threading.Timer(PATIENCE, self._force)
        self._watchdog.daemon = True
        self._watchdog.start()

    @property
    def is_open(self):
        return self._opened.is_set()

    def _release(self):
        self._opened.set()
        self._flag[0] = 1

    def _force(self):
        self._forced = True
        self._release()

    def open(self):
        self._watchdog.cancel()
        self._release()
        assert not self._forced, "a call blocked behind a stalled stream"

    def holds_up(self, call):
        """Opens the gate a little after `call()` begins, and says whether that returned only then."""
        opener = threading.Timer(0.05, self._release)
        opener.start()
        try:
            call()
            return self.is_open
        finally:
            opener.join()
            self.open()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.open()


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.002)


def let_releases_happen():
    """Gives a release that should not happen every chance to."""
    gc.collect(1)
    time.sleep(0.06)


class Background:
    """Runs `function(*args)` on a new thread, which has no CUDA context."""

    def __init__(self, function, *args):
        self._value = self._error = None
        self._thread = threading.Thread(target=self._run, args=(function, args), daemon=True)
        self._thread.start()

    def _run(self, function, args):
        try:
            self._value = function(*args)
        except BaseException as error:
            self._error = error

    def result(self):
        self._thread.join(4 * PATIENCE)
        assert not self._thread.is_alive(), "the thread is stuck"
        if self._error is not None:
            raise self._error
        return self._value


def on_thread(function, *args):
    return Background(function, *args).result()


@contextlib.contextmanager
def synchronizing_on_another_thread(dev):
    stop = threading.Event()

    def synchronize():
        while not stop.is_set():
            try:
                dev.synchronize()
            except rt.CaptureError as error:
                assert error.code is None, "the driver refused, and so the capture is lost"

    thread = Background(synchronize)
    try:
        yield
    finally:
        stop.set()
        thread.result()


def press_ctrl_c_during(call):
    """Sends SIGINT while `call()` blocks, and gives the seconds until its KeyboardInterrupt."""
    sent = []

    def press():
        sent.append(time.monotonic())
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    finger = threading.Timer(0.03, press)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        try:
            finger.start()
            call()
        except KeyboardInterrupt:
            return time.monotonic() - sent[0]
        finally:
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            finger.cancel()
            finger.join()
    finally:
        signal.signal(signal.SIGINT, previous)
    raise AssertionError("the call returned instead of raising KeyboardInterrupt")


def replay(graph, stream, times=1):
    executable = graph.instantiate()
    for _ in range(times):
        executable.launch(stream)
    stream.synchronize()


def second_gpu():
    gpus = rt.devices("cuda")
    if len(gpus) < 2:
        pytest.skip("needs two GPUs")
    return gpus[1]


def run_python(source, *args, env=None, stdin=b"", check=True):
    """Runs source in a new interpreter. With `check`, it must exit with 0 and write nothing to stderr.

    `env` is added to the environment; a value of None removes the variable.
    """
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(TESTS), str(TOOLS)]))
    variables = {**os.environ, "PYTHONPATH": path, "OPENBLAS_NUM_THREADS": "1", **(env or {})}
    done = subprocess.run(
        [sys.executable, "-X", "faulthandler", "-c", textwrap.dedent(source), *map(str, args)],
        env={name: str(value) for name, value in variables.items() if value is not None},
        input=stdin,
        capture_output=True,
        timeout=8 * PATIENCE,
    )
    done.stdout, done.stderr = done.stdout.decode(errors="replace"), done.stderr.decode(errors="replace")
    if check:
        assert (done.returncode, done.stderr) == (0, ""), (
            f"status {done.returncode}\n{done.stdout}{done.stderr}"
        )
    return done


_SKIPPED = "The test skipped itself: "


class _DeviceName(str):
    pass


def run_test(test, arguments, *, env=None, before="", check=True):
    """Calls a module's function in a new interpreter, after the source `before`. Devices go by name."""
    arguments = {
        name: _DeviceName(value) if isinstance(value, rt.Device) else value
        for name, value in arguments.items()
    }
    module = ".".join(Path(test.__code__.co_filename).relative_to(TESTS).with_suffix("").parts)
    source = f"{before}\nimport conformance.support\nconformance.support._call_from_stdin()"
    done = run_python(source, env=env, stdin=pickle.dumps((module, test.__name__, arguments)), check=check)
    if _SKIPPED in done.stdout:
        pytest.skip(done.stdout.partition(_SKIPPED)[2].strip())
    return done


def _call_from_stdin():
    module, name, arguments = pickle.load(sys.stdin.buffer)
    test = getattr(importlib.import_module(module), name)
    arguments = {
        key: rt.device(value) if type(value) is _DeviceName else value for key, value in arguments.items()
    }
    try:
        getattr(test, "__wrapped__", test)(**arguments)
    except pytest.skip.Exception as skipped:
        print(f"{_SKIPPED}{skipped.msg}")


def isolated(test=None, **env):
    """Runs a test in a process of its own, with these environment variables: for faults, forks and the like.

    Its arguments must be devices or pickle. It must write nothing to stderr.
    """
    if test is None:
        return functools.partial(isolated, **env)

    @functools.wraps(test)
    def in_subprocess(**arguments):
        run_test(test, arguments, env=env)

    return in_subprocess
