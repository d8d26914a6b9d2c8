"""Wakes a task when an event is reached: through the backend, or from a thread that polls for it."""

cimport cython

from rtcore._native._backend cimport RT_OK, RT_PYTHON_ERROR, RT_SCHEDULE_BLOCKING, rt_backend, rt_notification

from rtcore import _shortage
from rtcore._errors import ClosedError

cdef extern from "poller.h" nogil:
    ctypedef struct PolledEvent "rtcore::Poller::Watch":
        void* event
        uint64_t sequence, order
        int schedule
        rt_notification notify
        void* argument

    cppclass NativePoller "rtcore::Poller":
        NativePoller(const rt_backend* table, void* device) except +
        void add(const PolledEvent& watch) except +
        void stop(double seconds)

cdef dict pollers = {}  # by device


@cython.final
@cython.no_gc
cdef class Poller:
    cdef NativePoller* native  # never deleted, like its device


cdef Poller poller_of(DeviceCore device):
    cdef Poller poller
    if device not in pollers:
        _shortage.require("The thread that wakes tasks cannot be started", nbytes=_shortage.thread_bytes())
    if process.exiting:
        raise ClosedError("The interpreter is exiting, and no longer wakes tasks.")
    if device not in pollers:  # other threads may have run
        poller = Poller.__new__(Poller)
        poller.native = new NativePoller(device.table, device.native)
        pollers[device] = poller
    return pollers[device]


cdef int wake_when_reached(
    DeviceCore device, void* event, Timeline timeline, uint64_t count, bint blocking, Wakeup wakeup,
) except -1:
    """Returns the status. The event is behind `count` operations of `timeline`, which may be unknown.

    Unless the backend `notifies`, the wakeup's payload must keep the event alive, and as it is.
    """
    cdef uint64_t sequence = 0 if timeline is None else <uintptr_t><void*>timeline
    cdef int status = RT_PYTHON_ERROR
    cdef void* token
    cdef PolledEvent polled
    cdef Poller poller
    if not device.notifies:
        poller = poller_of(device)
        polled.event, polled.sequence, polled.order = event, sequence or <uint64_t>event, count
        polled.schedule = RT_SCHEDULE_BLOCKING if blocking else device.wait_schedule
        polled.notify, polled.argument = wake_up, wakeup.arm()
        poller.native.add(polled)
        return RT_OK
    acquire(device.internal.lock)
    try:
        token = wakeup.arm()
        try:
            with nogil:
                status = device.table.event_notify(device.native, event, sequence, count, wake_up, token)
        finally:
            if status != RT_OK:
                wakeup.disarm()
    finally:
        release(device.internal.lock)
    return status


cdef int stop_pollers() except -1:
    cdef Poller poller
    for poller in list(pollers.values()):
        with nogil:
            poller.native.stop(EXIT_GRACE_SECONDS)
    return 0
