"""Fires signals when events are reached, from one native thread for each device that needs it."""

cimport cython

from rtcore._native._backend cimport RT_SCHEDULE_BLOCKING, rt_backend, rt_notification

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

cdef list pollers = []


@cython.final
@cython.no_gc
cdef class Poller:
    cdef NativePoller* native  # never deleted, like its device


cdef int poll_event(
    DeviceCore device, void* event, uint64_t sequence, uint64_t order, bint blocking, Wakeup wakeup,
) except -1:
    """The signal's payload must keep `event` alive, and keep it from being recorded again."""
    if device.poller is None:
        _shortage.require("The thread that wakes tasks cannot be started", nbytes=_shortage.thread_bytes())
    cdef Poller poller = device.poller
    cdef PolledEvent watch
    if process.exiting:
        raise ClosedError("The interpreter is exiting, and no longer wakes tasks.")
    if poller is None:
        poller = Poller.__new__(Poller)
        poller.native = new NativePoller(device.table, device.native)
        device.poller = poller
        pollers.append(poller)
    watch.event, watch.sequence, watch.order = event, sequence or <uint64_t>event, order
    watch.schedule = RT_SCHEDULE_BLOCKING if blocking else device.wait_schedule
    watch.notify, watch.argument = wake_up, wakeup.arm()
    poller.native.add(watch)
    return 0


cdef int stop_pollers() except -1:
    """Called at exit, once `process.exiting` is set."""
    cdef Poller poller
    for poller in pollers:
        with nogil:
            poller.native.stop(EXIT_GRACE_SECONDS)
    return 0
