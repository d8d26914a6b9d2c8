"""One benchmark, taken a sample at a time so that a suite can interleave many."""

import collections
import contextlib
import dataclasses
import inspect
import math
import random
import statistics
import time
from collections.abc import Callable, Iterator
from itertools import repeat
from time import perf_counter
from typing import Any

import numpy as np

import rtcore as rt
from rtcore._native._base import CollectorPause, contextmanager, reraise_interrupt
from rtcore._native._instrument import count_operations, is_shared, timeline_behind
from rtcore.bench import _flags, _libraries
from rtcore.bench._errors import CheckError, ThrottledError
from rtcore.bench._gating import MAX_HELD_BYTES, SampleGate
from rtcore.bench._options import Options
from rtcore.bench._resources import DeviceResources
from rtcore.bench._result import Stop, noise_of
from rtcore.bench._strays import StrayWatch
from rtcore.bench._verifier import Verifier
from rtcore.bench._warmup import SampleWarmup, max_warmup_calls

Function = Callable[[rt.Stream], object]

# A batch lasts long enough to hide its timer, yet fits a launch queue when it is behind the gate.
_GRAPH_SECONDS, _GRAPH_CALLS, _GRAPH_OPERATIONS = 2e-3, (10, 1000), 10_000
_HOST_SECONDS, _HOST_CALLS, _HOST_OPERATIONS = 200e-6, (1, 256), 256
_GATE_MARGIN = 4
_RECOVERY_SECONDS = (0.005, 0.5)
# A plain launch of a tiny kernel is bound by the host too, and is no news.
_HOST_BOUND_RATIO, _HOST_BOUND_MS = 10, 0.02
_WATCHED_SHARE = 0.25
_RECENT = 200


class Sampler:
    """Call `prepare`, then `sample` until `stopped_by` is set, then `finish`, all inside `current()`."""

    def __init__(self, fn: Function, options: Options, resources: DeviceResources, stream: rt.Stream) -> None:
        options.check_complete()
        device = resources.device
        self._by_host_clock = _libraries.is_timed_by_host(options, device)
        if self._by_host_clock:
            options = dataclasses.replace(options, clock="host", gate=False)
        self.stream = stream
        self.samples: list[float] = []
        self.stopped_by: Stop | None = None
        self._fn, self._options, self._resources = fn, options, resources
        self._uses_events = options.mode != "host" and not self._by_host_clock
        self._library_scope = _libraries.stream_scope(options, stream)
        self._reset, self._check = _given_stream(options.reset), _given_stream(options.check)
        self._verifier = None
        if options.reference is not None:
            self._verifier = Verifier(options, resources, _then_wait(self._reset, stream))
        self._watches_clock = device.kind == "cuda" and options.mode != "host" and options.min_clock > 0
        self._gate = SampleGate(stream, options.gate_timeout)
        self._strays = StrayWatch(stream, options.gate or options.mode == "graph")
        # On the CPU, a wait that spins would take a core from the work.
        self._start, self._end = device.event(), device.event(blocking=device.kind == "cpu")
        self._calls = 1
        self._warmup = SampleWarmup()
        self._body, self._repeats = fn, 1
        self._one_call = fn
        self._queued_nothing = self._flushes_by_writing = False
        self._host_ms: collections.deque[float] = collections.deque(maxlen=_RECENT)
        self._seconds = self._checking_seconds = 0.0
        self._throttled = 0
        self._recovery = _RECOVERY_SECONDS[0]
        self._next_noise_test = options.min_samples
        self._chance = random.Random()
        self._next_spot_check = self._chance.randint(1, 3)
        self._spot_checks_ms: list[float] = []

    @contextmanager
    def current(self) -> Iterator[None]:
        with self.stream, self._library_scope():
            yield

    def prepare(self) -> None:
        """Checks, warms up and sizes the batch. It is not gated, as first calls load, compile and wait."""
        self._resources.device.synchronize()
        self._check_first_calls()
        options = self._options
        warm_at = perf_counter() + min(options.warmup, options.max_time)
        runs = [self._run_once(self._fn, watched=True)]
        while perf_counter() < warm_at:
            runs.append(self._run_once(self._fn))
        host, total, operations = np.min(runs, axis=0).tolist()
        self._host_ms.append(host * 1e3)
        self._queued_nothing = not (operations or self._is_shared())
        if options.mode == "cold":
            self._flushes_by_writing = self._resources.make_flusher().writes
        self._calls = self._repeats = options.calls or self._batch_size(host, total, int(operations))
        if options.mode == "graph":
            self._body, self._repeats = self._replay_of(self._calls), 1
            self._one_call = self._replay_of(1) if self._verifier and self._calls > 1 else self._body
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
        """Brings back the inputs that another benchmark replaced, and what it pushed out of the caches."""
        began = perf_counter()
        if self._verifier:
            self._verifier.resume()
        if self._options.mode != "cold" and not self._warmup.calls:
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
            self.samples.append(max(0.0, milliseconds))
            self._warmup.update(milliseconds)
            self._recovery = _RECOVERY_SECONDS[0]
        self._seconds += perf_counter() - began
        if not timed_out:
            self.stopped_by = self._reason_to_stop() or self.stopped_by
        if self._verifier and len(self.samples) >= self._next_spot_check:
            self._spot_check(self._verifier)

    def finish(self) -> None:
        options = self._options
        if not self.samples:
            raise ThrottledError(
                f"All {self._throttled} samples were taken at a throttled clock. Let the GPU cool, lock a "
                "clock that it can keep (nvidia-smi -lgc), or lower min_clock; 0 keeps every sample."
            )
        if self._verifier:
            self._check_last_calls(self._verifier)
        # Without a reset, work that updates in place has no known result by now.
        if options.check is not None and options.reset is not None:
            self._run_once(self._replay_of(1) if options.mode == "graph" else self._fn)
            self._verify("a replay" if options.mode == "graph" else "a call after the last sample")

    def describe(self) -> dict[str, Any]:
        """The fields of the `Result` so far, but for its identity and its samples."""
        options, flags = self._options, self._raised_flags()
        notes = [_flags.NOTES[flag] for flag in flags if flag in _flags.NOTES]
        watched = self._watches_clock and not self._resources.clock_error
        if self._watches_clock and not watched:
            flags.append(_flags.THROTTLING_UNCHECKED)
            notes.append(f"Throttling was not checked: {self._resources.clock_error}.")
        # Behind the gate, a host sample ends before any of the work has begun.
        does_work = not (options.mode == "host" and options.gate)
        on_device = self._uses_events and options.bytes is not None
        return {
            "calls": self._calls,
            "stopped_by": self.stopped_by or "time",
            "throttled": self._throttled if watched or self._throttled else None,
            "bytes": options.bytes if does_work else None,
            "flops": options.flops if does_work else None,
            "notes": notes,
            "flags": flags,
            "host_ms": statistics.median(self._host_ms) if self._uses_events else None,
            "peak_bytes_per_s": self._resources.peak_bytes_per_s if on_device else None,
        }

    @property
    def progress(self) -> float:
        """From 0 to 1, by the nearer of the limits on time and count."""
        if self.stopped_by or not self._options.max_time:
            return float(bool(self.stopped_by))
        options = self._options
        return min(1.0, max(self._seconds / options.max_time, len(self.samples) / options.max_samples))

    def _raised_flags(self) -> list[str]:
        options, events = self._options, self._uses_events
        device_ms = statistics.median(self.samples[-_RECENT:] or [math.inf])
        raised = {
            _flags.NO_WORK: events and self._queued_nothing,
            _flags.UNJOINED_STREAM: (events or self._by_host_clock) and self._strays.found,
            _flags.HOST_BOUND: (
                events and min(self._host_ms) > max(_HOST_BOUND_RATIO * device_ms, _HOST_BOUND_MS)
            ),
            _flags.TORCH: options.library == "torch",
            _flags.HOST_CLOCK: self._by_host_clock,
            _flags.SINGLE_CALL_GRAPH: options.mode == "graph" and options.reset and options.calls is None,
            _flags.FLUSHED_BY_WRITING: self._flushes_by_writing,
            _flags.STALLED: self._gate.timeouts,
            _flags.UNGATED: events and not options.gate,
        }
        return [flag for flag, holds in raised.items() if holds]

    # Checks

    def _check_first_calls(self) -> None:
        verifier = self._verifier
        if verifier is None:
            self._run_once(self._fn)
            self._verify("its first call")
            return

        def call() -> float:
            self._fn(self.stream)
            self.stream.synchronize()
            return 0.0

        verifier.check(call, "its first call", new_inputs=True, poison=True)
        self._verify("its first call")
        if verifier.inputs_changed():  # or a sort, say, would be timed on sorted data
            self._reset = lambda _stream: verifier.restore_inputs()
            self._options = dataclasses.replace(self._options, reset=self._reset)
        verifier.check_both_ways(call, "a call")

    def _spot_check(self, verifier: Verifier) -> None:
        """At moments that the function cannot foresee, and ever more rarely, as a reference can be slow."""
        count, began = len(self.samples), perf_counter()
        self._next_spot_check = self._chance.randint(2 * count, 3 * count)
        if len(self._spot_checks_ms) < 2 or self._checking_seconds < self._options.max_time / 2:
            self._spot_checks_ms.append(verifier.check_both_ways(self._time_one_call, "a timed call"))
            self._checking_seconds += perf_counter() - began
            self.rewarm()

    def _check_last_calls(self, verifier: Verifier) -> None:
        self._spot_checks_ms.append(verifier.check_both_ways(self._time_one_call, "the last sample"))
        if min(self._spot_checks_ms) > 2 * statistics.median(self.samples):
            verifier.refuse_caching(self._time_one_call)
        if self._options.reset is None and self._calls > 1:
            verifier.check(self._time_batch, "a batch of calls", new_inputs=True, poison=True)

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

    # Batches

    def _reset_state(self) -> None:
        if self._options.reset is not None:
            _then_wait(self._reset, self.stream)()

    def _run_once(self, body: Function, watched: bool = False) -> tuple[float, float, int]:
        """The seconds to queue, the seconds to finish, and the number of operations."""
        self._reset_state()
        self.stream.synchronize()
        with self._strays.following() if watched else contextlib.nullcontext():
            before, began = count_operations(self.stream), perf_counter()
            body(self.stream)
            queued, operations = perf_counter(), count_operations(self.stream) - before
        self.stream.synchronize()
        return queued - began, perf_counter() - began, operations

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
            with self.stream.capture() as graph, self._strays.following():
                for _ in range(calls):
                    self._fn(self.stream)
        except rt.CaptureError as error:
            error.add_note("Mode 'graph' captures the function, so it can only queue work.")
            raise
        self._queued_nothing |= len(graph.nodes) < calls
        replay: Function = graph.instantiate().launch
        return replay

    def _time_batch(self) -> float:
        return self._time(self._body, self._repeats, self._warmup.calls)

    def _time_one_call(self) -> float:
        milliseconds = self._time(self._one_call, 1, 0)
        self._gate.timed_out()  # which raises if the function keeps blocking
        return milliseconds

    def _time(self, body: Function, repeats: int, warmup_calls: int) -> float:
        stream, gated = self.stream, self._options.gate
        # Watching slows the host, which only the gate keeps out of the time.
        watched = gated and self._options.mode in ("hot", "cold")
        watched = watched and (not self.samples or self._chance.random() < _WATCHED_SHARE)
        if not gated:
            stream.synchronize()
        with CollectorPause(), self._gate.holding() if gated else contextlib.nullcontext():
            if self._uses_events:
                for _ in range(warmup_calls):
                    body(stream)
                stream.record(self._start)
            with self._strays.following() if watched else contextlib.nullcontext():
                seconds = self._queue(body, repeats)
            if self._uses_events:
                stream.record(self._end)
        if not self._uses_events:
            stream.synchronize()
            return seconds * 1e3
        self._end.synchronize()
        stream.synchronize()
        if self._options.mode != "graph" and not watched:
            self._host_ms.append(seconds * 1e3 / repeats)
        return float(self._start.elapsed_time(self._end))

    def _queue(self, body: Function, repeats: int) -> float:
        stream, batch = self.stream, repeat(None, repeats)
        before, began = count_operations(stream), perf_counter()
        for _ in batch:
            body(stream)
        ended = perf_counter()
        if count_operations(stream) == before and not self._is_shared():
            self._queued_nothing = True
        elif self._by_host_clock:  # what it left on the stream is part of its time
            stream.synchronize()
            ended = perf_counter()
        return ended - began

    def _is_shared(self) -> bool:
        """Whether another library may have queued work on the stream, unseen."""
        return is_shared(timeline_behind(self.stream))

    def _is_throttled(self) -> bool:
        return self._watches_clock and self._resources.is_throttled(self._options.min_clock)

    def _reason_to_stop(self) -> Stop | None:
        options, count = self._options, len(self.samples)
        if count >= self._next_noise_test:
            self._next_noise_test = count + 1 + count // 16  # each test sorts them all
            if noise_of(self.samples) < options.noise:
                return "noise"
        if count >= options.max_samples:
            return "count"
        return "time" if self._seconds >= options.max_time else None


def _then_wait(reset: Function, stream: rt.Stream) -> Callable[[], None]:
    def run() -> None:
        reset(stream)
        stream.device.synchronize()  # it may have used another stream, or another library

    return run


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
