"""The stack of devices and streams that this thread or asyncio task has made current.

It is compiled so that no signal handler runs in the middle of a change.
"""

cimport cython

from contextvars import ContextVar
from threading import get_ident

from rtcore._errors import CaptureError, ClosedError, Error
from rtcore._native.entering import uninterrupted

cdef object top = ContextVar("rtcore.current", default=None)


@cython.final
@cython.trashcan(True)
cdef class Entry:
    cdef object device
    cdef object stream  # None: the device itself was made current
    cdef object thread
    cdef Entry below


cdef int push(object device, object stream) except -1:
    cdef Entry entry = Entry.__new__(Entry)
    entry.device, entry.stream, entry.thread, entry.below = device, stream, get_ident(), top.get()
    top.set(entry)
    return 0


cdef int pop(object device, object stream) except -1:
    cdef Entry entry = top.get()
    if entry is None or entry.device is not device or entry.stream is not stream:
        raise Error(
            f"{device if stream is None else stream!r} is not the innermost device or stream made current "
            "here. Leave them in the reverse of the order in which they were entered."
        )
    if stream is None and entry.thread != get_ident():
        raise Error(f"{device!r} was activated on another thread, and must be deactivated there.")
    top.set(entry.below)
    return 0


class DeviceContext:
    __slots__ = ()

    def activate(self) -> None:
        """Makes this the current device, also for CUDA runtime users on this thread. Calls nest."""
        self._push()
        push(self, None)

    def deactivate(self) -> None:
        """Undoes the latest `activate`."""
        pop(self, None)
        self._pop()

    @uninterrupted
    def __enter__(self):
        self.activate()
        return self

    def __exit__(self, *exception) -> None:
        self.deactivate()


class StreamContext:
    __slots__ = ()

    @uninterrupted
    def __enter__(self):
        if self.closed:
            raise ClosedError("The stream is closed.")
        push(self.device, self)
        return self

    def __exit__(self, *exception) -> None:
        pop(self.device, self)


def innermost_device():
    cdef Entry entry = top.get()
    return None if entry is None else entry.device


def stream_on(device):
    cdef Entry entry = top.get()
    while entry is not None:
        if entry.stream is not None and entry.device is device:
            return entry.stream
        entry = entry.below
    return device._default_stream


def blocking_stream(device):
    """The stream for a call that queues work and waits for it."""
    stream = stream_on(device)
    if stream.capturing:
        raise CaptureError(
            "A blocking call waits on the current stream, which is capturing. Make the call before the "
            "capture, or queue the work with the stream's own methods."
        )
    return stream
