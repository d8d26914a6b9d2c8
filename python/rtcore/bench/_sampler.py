"""One benchmark, taken a sample at a time so that a suite can interleave many."""

import contextlib
import inspect
import math
import time
from collections.abc import Callable, Mapping
from itertools import repeat
from time import perf_counter

import numpy as np

import rtcore as rt
from rtcore._native._base import CollectorPause, reraise_interrupt
from rtcore._native._instrument import count_operations, is_shared, timeline_behind
from rtcore.bench._errors import CheckError, ThrottledError
from rtcore.bench._gating import MAX_HELD_BYTES, SampleGate
from rtcore.bench._options import Options
from rtcore.bench._resources import DeviceResources
from rtcore.bench._result import Parameter, Result, Stop, noise_of
from rtcore.bench._strays import StrayWatch
from rtcore.bench._warmup import SampleWarmup, max_warmup_calls

Function = Callable[[rt.Stream], object]

# A batch lasts long enough to hide its timer, yet fits a launch queue when it is behind the gate.
_GRAPH_SECONDS, _GRAPH_CALLS, _GRAPH_OPERATIONS = 2e-3, (10, 1000), 10_000
_HOST_SECONDS, _HOST_CALLS, _HOST_OPERATIONS = 200e-6, (1, 256), 256
_GATE_MARGIN = 4
_RECOVERY_SECONDS = (0.005, 0.5)


class Sampler:
    """Call `prepare`, then `sample` until `stopped_by` is set, then `finish`, with `stream` current."""

    def __init__(self, fn: Function, options: Options, resources: DeviceResources, stream: rt.Stream) -> None:
        self.stream = stream
        self.stopped_by: Stop | None = None
        self._fn, self._options, self._resources = fn, options, resources
        self._reset, self._check = _given_stream(options.reset), _given_stream(options.check)
        self._watches_clock = (
            resources.device.kind == "cuda" and options.mode != "host" and options.min_clock > 0
        )
        self._gate = SampleGate(stream, options.gate_timeout)
        # On the CPU, a wait that spins would take a core from the work.
        self._start, self._end = (
            resources.device.event(),
            resources.device.event(blocking=resources.device.kind == "cpu"),
        )
        self._calls = 1
        self._warmup = SampleWarmup()
        self._body, self._repeats = fn, 1
        self._samples: list[float] = []
        self._notes: list[str] = []
        self._seconds = 0.0
        self._throttled = 0
        self._recovery = _RECOVERY_SECONDS[0]
        self._next_noise_test = options.min_samples

    def prepare(self) -> None:
        """Checks, warms up and sizes the batch. It is not gated, as first calls load, compile and wait."""
        options = self._options
        self._resources.device.synchronize()
        self._run_once(self._fn)
        self._verify("its first call")
        warm_at = perf_counter() + min(options.warmup, options.max_time)
        strays = StrayWatch(self.stream)
        runs = [self._run_once(self._fn, strays)]
        while perf_counter() < warm_at:
            runs.append(self._run_once(self._fn))
        host, total, operations = np.min(runs, axis=0).tolist()
        if options.mode != "host" and not is_shared(timeline_behind(self.stream)):
            if not operations:
                self._notes.append("The function queued nothing on the stream that it was given.")
            elif strays.found and (options.gate or options.mode == "graph"):
                self._notes.append(
                    "Work on another stream was not timed. Put other.wait(stream) before it, and "
                    "stream.wait(other) after it."
                )
        if options.mode == "graph" and options.reset is not None and options.calls is None:
            self._notes.append(
                "With a reset, a replay has one call and its launch counts. Give calls= for more."
            )
        if options.mode == "cold":
            self._resources.make_flusher()
        self._calls = self._repeats = options.calls or self._batch_size(host, total, int(operations))
        if options.mode == "graph":
            self._body, self._repeats = self._replay_of(self._calls), 1
            host = self._run_once(self._body)[0]
        self._gate.timeout += _GATE_MARGIN * host
        if options.gate and options.mode == "host" and options.calls is None and self._calls > 1:
            self._calls = self._repeats = min(self._calls, self._calls_that_fit_in_memory())
        elif self._resources.device.kind == "cpu" and (
            most := max_warmup_calls(options, host, int(operations))
        ):
            self._warmup = SampleWarmup(max(0, min(most, self._calls_that_fit_in_memory() - self._calls)))
        self._gate.timeout += _GATE_MARGIN * host * (self._repeats - 1 + self._warmup.max_calls)

    def rewarm(self) -> None:
        """Brings back into the caches what another benchmark has pushed out."""
        if self._options.mode != "cold" and not self._warmup.calls:
            began = perf_counter()
            self._run_once(self._body)
            self._seconds += perf_counter() - began

    def sample(self) -> None:
        began = perf_counter()
        self._reset_state()
        if self._options.mode == "cold":
            self._resources.flush(self.stream)
        throttled = self._is_throttled()
        milliseconds = self._time_batch() / self._calls
        throttled = self._is_throttled() or throttled
        timed_out = self._gate.timed_out()
        if throttled:
            self._throttled += 1
            time.sleep(min(self._recovery, max(0.0, self._options.max_time - self._seconds)))
            self._recovery = min(2 * self._recovery, _RECOVERY_SECONDS[1])
        elif not timed_out:
            self._samples.append(max(0.0, milliseconds))
            self._warmup.update(milliseconds)
            self._recovery = _RECOVERY_SECONDS[0]
        self._seconds += perf_counter() - began
        if not timed_out:
            self.stopped_by = self._reason_to_stop()

    def finish(self, name: str, params: Mapping[str, Parameter]) -> Result:
        options = self._options
        if not self._samples:
            raise ThrottledError(
                f"All {self._throttled} samples were taken at a throttled clock. Let the GPU cool, lock a "
                "clock that it can keep (nvidia-smi -lgc), or lower min_clock; 0 keeps every sample."
            )
        # Without a reset, work that updates in place has no known result by now.
        if options.check is not None and options.reset is not None:
            self._run_once(self._replay_of(1) if options.mode == "graph" else self._fn)
            self._verify("a replay" if options.mode == "graph" else "a call after the last sample")
        if self._gate.timeouts:
            self._notes.append("One sample was dropped because the function stalled behind the gate.")
        if not options.gate and options.mode != "host":
            self._notes.append("Not gated: the time includes Python's.")
        watched = self._watches_clock and not self._resources.clock_error
        if self._watches_clock and not watched:
            self._notes.append(f"Throttling was not checked: {self._resources.clock_error}.")
        # Behind the gate, a host sample ends before any of the work has begun.
        does_work = not (options.mode == "host" and options.gate)
        return Result(
            self._samples,
            name=name,
            params=params,
            mode=options.mode,
            calls=self._calls,
            stopped_by=self.stopped_by or "time",
            throttled=self._throttled if watched or self._throttled else None,
            bytes=options.bytes if does_work else None,
            flops=options.flops if does_work else None,
            notes=self._notes,
        )

    @property
    def progress(self) -> float:
        """From 0 to 1, by the nearer of the limits on time and count."""
        if self.stopped_by or not self._options.max_time:
            return float(bool(self.stopped_by))
        options = self._options
        return min(1.0, max(self._seconds / options.max_time, len(self._samples) / options.max_samples))

    def _reset_state(self) -> None:
        if self._options.reset is not None:
            self._reset(self.stream)
            self._resources.device.synchronize()  # it may have used another stream, or another library

    def _run_once(self, body: Function, watch: StrayWatch | None = None) -> tuple[float, float, int]:
        """The seconds to queue, the seconds to finish, and the number of operations."""
        self._reset_state()
        self.stream.synchronize()
        with watch.following() if watch else contextlib.nullcontext():
            before, began = count_operations(self.stream), perf_counter()
            body(self.stream)
            queued, operations = perf_counter(), count_operations(self.stream) - before
        self.stream.synchronize()
        return queued - began, perf_counter() - began, operations

    def _verify(self, when: str) -> None:
        try:
            verdict = self._check(self.stream)
        except AssertionError as error:
            detail = " ".join(str(error).split())[:300] or "an assertion failed"
            raise CheckError(f"The check failed after {when}, so there is no time: {detail}") from error
        self.stream.synchronize()
        if verdict is None:
            return
        passed = np.asarray(verdict)
        # An error norm of 0.7, or an empty comparison, must not pass for being truthy.
        if passed.dtype != bool or not passed.size:
            raise TypeError(f"check must return True, False or None (if it asserts), not {verdict!r:.80}")
        if not passed.all():
            raise CheckError(f"The check failed after {when}, so there is no time.")

    def _batch_size(self, host: float, total: float, operations: int) -> int:
        options = self._options
        if options.mode in ("hot", "cold") or options.reset is not None:
            return 1
        if options.mode == "graph":
            (fewest, most), room = _GRAPH_CALLS, _GRAPH_OPERATIONS
            # A slow function's Python is paid for once, in the capture, and is no part of a replay.
            wanted = _GRAPH_SECONDS / max(total - host, 1e-9)
        else:
            (fewest, most), room = _HOST_CALLS, _HOST_OPERATIONS
            wanted = _HOST_SECONDS / max(host, 1e-9)
        affordable = options.max_time / options.min_samples / max(total, 1e-9)
        calls = min(max(math.ceil(wanted), fewest), most, room / max(operations, 1), affordable)
        return max(int(calls), min(fewest, 2))

    def _calls_that_fit_in_memory(self) -> int:
        """What a call holds shows only behind the gate, where none of it can be let go."""
        with CollectorPause(), self._gate.holding():
            self._fn(self.stream)
        self.stream.synchronize()
        if self._gate.timed_out():
            return 1
        return max(1, MAX_HELD_BYTES // 2 // max(self._gate.held_bytes, 1))

    def _replay_of(self, calls: int) -> Function:
        try:
            with self.stream.capture() as graph:
                for _ in range(calls):
                    self._fn(self.stream)
        except rt.CaptureError as error:
            error.add_note("Mode 'graph' captures the function, so it can only queue work.")
            raise
        replay: Function = graph.instantiate().launch
        return replay

    def _time_batch(self) -> float:
        stream, gated = self.stream, self._options.gate
        if not gated:
            stream.synchronize()
        with CollectorPause(), self._gate.holding() if gated else contextlib.nullcontext():
            if self._options.mode == "host":
                seconds = self._queue()
            else:
                for _ in range(self._warmup.calls):
                    self._body(stream)
                stream.record(self._start)
                self._queue()
                stream.record(self._end)
        if self._options.mode == "host":
            stream.synchronize()
            return seconds * 1e3
        self._end.synchronize()
        stream.synchronize()
        return float(self._start.elapsed_time(self._end))

    def _queue(self) -> float:
        body, stream, batch = self._body, self.stream, repeat(None, self._repeats)
        began = perf_counter()
        for _ in batch:
            body(stream)
        return perf_counter() - began

    def _is_throttled(self) -> bool:
        return self._watches_clock and self._resources.is_throttled(self._options.min_clock)

    def _reason_to_stop(self) -> Stop | None:
        options, count = self._options, len(self._samples)
        if count >= self._next_noise_test:
            self._next_noise_test = count + 1 + count // 16  # each test sorts them all
            if noise_of(self._samples) < options.noise:
                return "noise"
        if count >= options.max_samples:
            return "count"
        return "time" if self._seconds >= options.max_time else None


def _given_stream(hook: Callable[..., object] | None) -> Function:
    """A `reset` or `check` may take the stream or nothing."""
    if hook is None:
        return lambda _stream: None
    try:
        inspect.signature(hook).bind()
    except (TypeError, ValueError) as error:
        reraise_interrupt(error)
        return hook
    return lambda _stream: hook()
