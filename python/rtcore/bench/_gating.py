"""Holding a stream while a sample is queued, and explaining a function that blocks meanwhile."""

import _thread
import os
import sys
import threading
import traceback
from collections.abc import Iterator
from functools import partial
from itertools import takewhile
from operator import methodcaller
from types import FrameType

import rtcore as rt
from rtcore._native._base import Guard, contextmanager, reraise_interrupt
from rtcore._native._instrument import Gate, count_held_bytes, count_operations
from rtcore.bench._errors import BlockedError, users_frame

# A driver's launch queue holds about 1024 operations, and rtcore lets a producer run 4096 ahead.
_FULL_QUEUE = 1000
# It also makes a producer wait once the stream holds this much.
MAX_HELD_BYTES = 256 << 20
_WATCHER_GRACE_SECONDS = 1.0


class SampleGate:
    """Gates one benchmark's samples.

    A sample whose gate timed out is dropped. Once may be a stall of the machine; after that a
    second thread watches for where the function blocks, and the next time is an error.
    """

    def __init__(self, stream: rt.Stream, timeout: float) -> None:
        self.timeout = timeout
        self.timeouts = 0
        self.held_bytes = 0  # by the latest sample
        self._stream = stream
        self._gate: Gate | None = None
        self._forced: Gate | None = None
        self._operations = 0
        self._location = ""

    @contextmanager
    def holding(self) -> Iterator[None]:
        """The block begins when earlier work is done, and what it queues starts when it ends."""
        timeout = self.timeout + self.timeouts * _WATCHER_GRACE_SECONDS
        inside = threading.Lock()
        with Guard(partial(Gate, self._stream, timeout), methodcaller("open")) as gate, inside:
            self._gate = gate
            # A stream that has faulted never gets to the gate, and the query raises.
            while not (self._stream.query() or gate.reached()):
                pass
            if self.timeouts:
                # A signal handler can leave a threading.Thread half started.
                _thread.start_new_thread(self._watch, (inside, gate, threading.get_ident()))
            before = count_operations(self._stream)
            try:
                yield
            except TimeoutError as error:
                reraise_interrupt(error)
                error.add_note("The benchmark's stream was held at a gate. To time a wait, pass gate=False.")
                raise
            if gate is not self._forced:
                self.held_bytes = count_held_bytes(self._stream)
            self._operations = count_operations(self._stream) - before

    def timed_out(self) -> bool:
        """Whether the latest sample, now finished, must be dropped."""
        if self._gate is None or not (self._gate.escaped or self._gate is self._forced):
            return False
        self.timeouts += 1
        if self.timeouts > 1:
            raise BlockedError(self._explanation())
        return True

    def _watch(self, inside: _thread.LockType, gate: Gate, thread: int) -> None:
        if inside.acquire(timeout=min(self.timeout, threading.TIMEOUT_MAX)):
            return
        if not gate.escaped:  # otherwise it blocked with the GIL held, and has moved on since
            self._record_location(sys._current_frames().get(thread))
        self._forced, self.held_bytes = gate, count_held_bytes(self._stream)
        gate.open()

    def _record_location(self, frame: FrameType | None) -> None:
        stack = reversed(traceback.extract_stack(frame) if frame else [])
        # Past the sampler's frames come those of the harness's caller.
        sampler = os.path.join(os.path.dirname(__file__), "_sampler.py")
        if call := users_frame(takewhile(lambda call: call.filename != sampler, stack)):
            self._location = f" at {call.filename}:{call.lineno}" + (f" ({call.line})" if call.line else "")

    def _explanation(self) -> str:
        if os.environ.get("CUDA_LAUNCH_BLOCKING") == "1" and self._stream.device.kind == "cuda":
            cause = "CUDA_LAUNCH_BLOCKING=1 makes every launch wait: unset it."
        elif self._operations >= _FULL_QUEUE:
            cause = (
                f"One sample has {self._operations:,} operations, and a full launch queue blocks. "
                "Queue fewer, or use mode='graph'."
            )
        elif self.held_bytes > MAX_HELD_BYTES:
            cause = (
                f"One sample holds {self.held_bytes >> 20:,} MiB of temporaries and host arrays, and a "
                f"stream blocks past {MAX_HELD_BYTES >> 20}. Use buffers that are allocated beforehand."
            )
        else:
            cause = (
                "The usual causes are a wait (synchronize, numpy, upload, zeros), a copy with pageable "
                "memory, and a full launch queue. Move waits into reset or check, and copy with dev.pinned "
                "memory."
            )
        return (
            f"The function blocked for {self.timeout:.3g} s{self._location} while its stream was held at the "
            f"gate, which keeps Python out of the time. {cause} Or pass gate=False to time it as it is, "
            "Python included. If it is only slow at times, raise gate_timeout."
        )
