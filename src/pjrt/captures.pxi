"""What a PJRT call may do inside a stream callback or a capture."""

from libc.stdint cimport uint64_t

from rtcore._native._base cimport StreamCore, Timeline, check_caller, in_callback, process
from rtcore._native._memory cimport Memory
from rtcore._native._rt cimport OwnCapture

from rtcore._errors import CaptureError
from rtcore._native._base import innermost_device, stream_on


cdef inline int check_caller_of(Device device) except -1:
    """A CPU plugin calls no driver and waits for no stream, so a stream callback may use it."""
    if process.unusual and (process.forked or device is None or not device.on_host):
        check_caller()
    return 0


def check_usable(Device device not None) -> None:
    check_caller_of(device)


def is_in_callback() -> bool:
    return in_callback()


def is_capture_open() -> bool:
    return process.captures > 0


def note_origin(Array array not None, uint64_t start, uint64_t stop) -> None:
    array.origin_start, array.origin_stop = start, stop


cdef int refuse_captured_inputs(tuple lists) except -1:
    """A program runs now, and never again when the current stream's graph is launched."""
    device = innermost_device()
    stream = None if device is None else stream_on(device)
    cdef Timeline timeline = None if stream is None else <Timeline>(<StreamCore?>stream).resource
    if timeline is None or timeline.capture is None or timeline.capture.foreign:
        return 0
    written = [
        ((<Memory>access.memory).pointer + access.start, (<Memory>access.memory).pointer + access.stop)
        for entry in (<OwnCapture>timeline.capture).log.entries for access in entry[3]
        if access.writes and isinstance(access.memory, Memory)
    ]
    for arrays in lists:
        for position, array in enumerate(arrays):
            for start, stop in written if isinstance(array, Array) else ():
                if start < (<Array>array).origin_stop and (<Array>array).origin_start < stop:
                    raise CaptureError(
                        f"Argument {position} comes from memory that the current capture writes. A PJRT "
                        "program is not captured, so this one result would be frozen into the graph. On the "
                        "CPU device, run the program inside stream.call()."
                    )
    return 0
