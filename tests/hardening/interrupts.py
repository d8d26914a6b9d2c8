"""Runs a signal handler at a chosen moment of a call, and looks for what that leaves behind."""

import _thread
import gc
import os
import random
import signal
import sys
import threading
import time
import traceback
from pathlib import Path

import rtcore as rt
from conformance.support import eventually
from rtcore._native import _base

PACKAGE = str(Path(rt.__file__).parent)


class _Pending:
    """`_pending[number]` makes a signal pending. After a call, its handler would run at once."""

    __getitem__ = staticmethod(_thread.interrupt_main)


_pending = _Pending()


def run_with_handler(call, handle, *, point=None, delay=None):
    """Gives the exception of `call()`, and at how many points the interpreter looked for signals.

    The handler calls `handle()` at one of those points, or when a real timer rings after `delay` seconds.
    """
    passed, active = 0, True

    def handler(number, frame):
        nonlocal passed
        if active:
            passed += 1
            if delay is not None or passed - 1 == point:
                handle()
            else:
                _pending[number]

    signal.signal(signal.SIGALRM, handler)
    try:
        try:
            if delay is None:
                _pending[signal.SIGALRM]
            else:
                signal.setitimer(signal.ITIMER_REAL, delay)
            call()
        finally:
            active = False
    except BaseException as error:
        return error, passed
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
    return None, passed


def some_points(count, most, seed):
    """Most effects are near the two ends of a call."""
    if count <= most:
        return range(count)
    edge = most // 4
    middle = random.Random(seed).sample(range(edge, count - edge), most - 2 * edge)
    return [*range(edge), *sorted(middle), *range(count - edge, count)]


def _context_stack(dev):
    if dev.kind != "cuda":
        return []
    from cuda.bindings import driver

    contexts = []
    while int(rt.check(driver.cuCtxGetCurrent())):
        contexts.append(rt.check(driver.cuCtxPopCurrent()))
    for context in reversed(contexts):
        rt.check(driver.cuCtxPushCurrent(context))
    return list(map(int, contexts))


def _state(dev):
    return {
        "current device": rt.current_device(),
        "current stream": rt.current_stream(),
        "CUDA contexts": _context_stack(dev),
        "tracer or checker": _base.is_observed(),
        "cycle collector": gc.isenabled(),
        "environment": dict(os.environ),
    }


def _place(error):
    frames = traceback.extract_tb(error.__traceback__)[:-2]
    return " > ".join(f"{Path(frame.filename).name}:{frame.lineno}" for frame in frames[-5:])


def _is_caught_by_another_library(error):
    """The standard library takes a TimeoutError for a failure of its own, as in `os.path.exists`."""
    catcher = error.__traceback__.tb_frame.f_code.co_filename
    is_ours = catcher.startswith((PACKAGE, str(Path(__file__).parent))) or catcher.endswith((".pyx", ".pxi"))
    return isinstance(error, OSError) and not is_ours


class Interrupter:
    """Collects `findings`. A case prepares, yields the call, and then checks its own objects."""

    def __init__(self, dev):
        self.dev, self.findings, self.interrupts = dev, {}, 0
        self._unraisable = []
        sys.unraisablehook = self._unraisable.append
        gc.set_threshold(0)  # so that no earlier case's finalizer runs in this one

    def attempt(self, name, case, kind, **when):
        """Gives the number of points that the call passed."""
        raised = []

        def handle():
            raised.append(kind())
            raise raised[0]

        steps = case()
        call = next(steps)
        before = _state(self.dev)
        error, passed = run_with_handler(call, handle, **when)
        if not raised and error is not None:
            raise error
        problems = [f"unraisable {each.exc_value!r} in {each.object!r}" for each in self._unraisable]
        self._unraisable.clear()
        if raised and error is not raised[0] and not _is_caught_by_another_library(raised[0]):
            problems.append(f"{kind.__name__} became {error!r}")
        # The traceback is still alive here, as it is in an `except` clause or at a prompt.
        problems += [f"left its {key}" for key, value in _state(self.dev).items() if value != before[key]]
        try:
            self.dev.synchronize()  # which refuses during a capture
            next(steps, None)
        except (AssertionError, rt.Error) as failure:
            problems.append(repr(failure))
        for problem in problems:
            self.findings.setdefault(f"{name}: {problem}", _place(raised[0]) if raised else "no interrupt")
        self.interrupts += len(raised)
        raised.clear()
        return passed

    def at_each_point(self, name, case, most):
        self.attempt(name, case, None)  # fills the caches
        count = self.attempt(name, case, None)
        for point in some_points(count, most, name):
            for kind in (KeyboardInterrupt, TimeoutError):
                self.attempt(name, case, kind, point=point)
        gc.collect(0)

    def at_random_moments(self, name, case, times):
        steps, chance = case(), random.Random(name)
        call, began = next(steps), time.perf_counter()
        call()
        seconds = time.perf_counter() - began
        next(steps, None)
        for _ in range(times):
            self.attempt(name, case, KeyboardInterrupt, delay=1e-6 + chance.uniform(0, seconds))

    def check(self):
        assert not self.findings, "".join(
            f"\n{what}\n    at {place}" for what, place in self.findings.items()
        )
        gc.collect()
        eventually(lambda: not serving_threads())
        assert all(thread.is_alive() for thread in threading.enumerate()), "a thread is half started"


def serving_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("rtcore-pipeline")]
