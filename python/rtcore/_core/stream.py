"""The public streams, events and timers."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn, Self

from rtcore._core import awaiting
from rtcore._core.graph import owners_in
from rtcore._errors import CaptureError, Error
from rtcore._native import _base, _rt
from rtcore._native._base import Guard, contextmanager

if TYPE_CHECKING:
    from rtcore._core.allocators import Temporaries
    from rtcore._core.graph import Graph

_CAPTURE_MODES = {"global": 0, "thread_local": 1, "relaxed": 2}


def _capture_options(mode: str, keep: Iterable[object]) -> tuple[int, tuple[object, ...]]:
    if not isinstance(mode, str):
        raise TypeError(f"mode must be a string, not {type(mode).__name__}")
    if mode not in _CAPTURE_MODES:
        raise ValueError(f"mode must be one of {', '.join(_CAPTURE_MODES)}, not {mode!r}")
    return _CAPTURE_MODES[mode], owners_in(keep)


class Stream(_rt.Stream, _base.StreamContext):
    """A queue of work that runs in order. Streams are not ordered against each other but by `wait`."""

    __module__ = "rtcore"
    __slots__ = ("__weakref__",)

    def close(self) -> None:
        """Lets go of the stream. Its queued work still runs."""
        self._close()

    def __await__(self) -> Generator[Any, None, None]:
        return awaiting.wait_for("await Stream", self, _rt.of_stream)

    @property
    def __cuda_stream__(self) -> Callable[[], tuple[int, int]]:
        if self.device is None or self.device.kind != "cuda":
            raise AttributeError(f"a stream of {self.device} has no __cuda_stream__")
        return lambda: (0, self.handle)

    def timer(self) -> Timer:
        """Times the work queued inside a `with` block, on the device."""
        return Timer(self)

    def begin_capture(
        self,
        mode: str = "thread_local",
        *,
        keep: Iterable[object] = (),
        temporaries: Temporaries | None = None,
    ) -> None:
        """From now until `end_capture`, work is recorded into a graph instead of run."""
        self._begin_capture(*_capture_options(mode, keep), True, temporaries)

    @contextmanager
    def capture(
        self,
        mode: str = "thread_local",
        *,
        keep: Iterable[object] = (),
        temporaries: Temporaries | None = None,
    ) -> Iterator[Graph]:
        """Records the work queued inside a `with` block. The graph is ready after it, and holds `keep`."""
        begin = partial(self._begin_capture, *_capture_options(mode, keep), False, temporaries)
        with Guard(begin, _rt.CaptureGuard.abandon) as recording:
            yield recording.graph
            recording.finish()

    def __repr__(self) -> str:
        state = ", closed" if self.closed else ""
        return f"<rtcore.Stream on {self.device}, priority {self.priority}{state} at {id(self):#x}>"


class DefaultStream(Stream):
    __slots__ = ()

    @property
    def close(self) -> NoReturn:
        raise AttributeError("a device's default stream cannot be closed")

    def __repr__(self) -> str:
        return f"<rtcore.Stream on {self.device}, default>"


class Event(_rt.Event):
    """A point in a stream, to wait for or to time."""

    __module__ = "rtcore"
    __slots__ = ("__weakref__",)

    def __await__(self) -> Generator[Any, None, None]:
        return awaiting.wait_for("await Event", self, _rt.of_event)

    def __repr__(self) -> str:
        state = ", closed" if self.closed else ""
        return f"<rtcore.Event on {self.device}, timing={self.timing}{state} at {id(self):#x}>"


class Timer:
    """The device time between the start and the end of a `with` block. Get one from `stream.timer()`."""

    __module__ = "rtcore"
    __slots__ = ("_end", "_start", "_stream")

    def __init__(self, stream: Stream) -> None:
        if not isinstance(stream, Stream):
            raise TypeError(f"a timer takes a stream, not {type(stream).__name__}")
        self._stream = stream
        self._start: Event | None = None
        self._end: Event | None = None
        self._refuse_capture()

    def _refuse_capture(self) -> None:
        if self._stream.capturing:
            raise CaptureError("A capturing stream cannot be timed. Time the graph's launch instead.")

    def __enter__(self) -> Self:
        self._refuse_capture()
        self._start, self._end = self._stream.record(), None
        return self

    def __exit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        if kind is None:
            self._refuse_capture()
            self._end = self._stream.record()

    @property
    def ms(self) -> float:
        """Waits for the work, and gives its time in milliseconds."""
        if self._start is None or self._end is None:
            raise Error("A timer has a time only after its `with` block has ended without an exception.")
        self._end.synchronize()
        return self._start.elapsed_time(self._end)

    def __repr__(self) -> str:
        state = "not started" if self._start is None else "running" if self._end is None else "stopped"
        return f"<rtcore.Timer on {self._stream.device}, {state}>"
