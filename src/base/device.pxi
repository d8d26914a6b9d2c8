"""A backend's table, an open device, and the way from a status to an exception."""

cimport cython
from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_IsValid
from libc.stddef cimport size_t
from libc.stdint cimport uint32_t
from libc.string cimport memcpy, memset

from rtcore._native._backend cimport (
    RT_BACKEND_ABI, RT_BACKEND_CAPSULE, RT_FAULT_ENDS_DEVICE, RT_HOST_DEVICE, RT_NOT_READY, RT_NOT_SUPPORTED,
    RT_OK, RT_SCHEDULE_MASK, rt_backend, rt_failure, rt_status_is_fatal, rt_stream_options,
)

import copy
from collections import deque

from rtcore._errors import DeviceUnavailableError

# Errors of closed streams that are kept for the device's next synchronize.
cdef int MAX_FAILED_TIMELINES = 16
cdef int64_t NO_HAZARDS = 0


def is_fatal(int status) -> bool:
    return rt_status_is_fatal(status)


cdef int unsupported() noexcept nogil:
    return RT_NOT_SUPPORTED


@cython.final
cdef class Backend:
    """A checked copy of a backend's table, in which a missing slot answers "not supported"."""

    def __cinit__(self, str kind not None, capsule):
        if not PyCapsule_IsValid(capsule, RT_BACKEND_CAPSULE):
            raise DeviceUnavailableError(
                f"The loader of the {kind!r} backend returned {type(capsule).__name__}, not a capsule named "
                "'rtcore.backend'."
            )
        cdef rt_backend* given = <rt_backend*>PyCapsule_GetPointer(capsule, RT_BACKEND_CAPSULE)
        if given.abi != RT_BACKEND_ABI:
            raise DeviceUnavailableError(
                f"The {kind!r} backend was built for ABI {given.abi}, and this rtcore has ABI "
                f"{<int>RT_BACKEND_ABI}. Rebuild it against this rtcore's backend.h."
            )
        memcpy(&self.table, given, min(<size_t>given.size, sizeof(rt_backend)))
        cdef void** slot = <void**>&self.table.explain
        while slot < <void**>(&self.table + 1):
            if slot[0] == NULL:
                slot[0] = <void*>unsupported
            slot += 1
        self.kind = kind
        self.capsule = capsule

    def count(self) -> int:
        """Starts the backend, and counts its devices."""
        cdef int status, count = 0
        check_caller()
        note_backend_started()
        with nogil:
            status = self.table.device_count(&count)
        if status != RT_OK:
            raise self.error(status, self.kind, "start the backend")
        return count

    cdef object error(self, int status, str label, str doing):
        cdef rt_failure failure
        memset(&failure, 0, sizeof(failure))
        with nogil:
            self.table.explain(status, &failure)
        return hooks.translate(
            code=status,
            name=failure.name.decode("utf-8", "replace"),
            text=failure.text.decode("utf-8", "replace"),
            call=failure.call.decode("utf-8", "replace") or doing,
            doing=f"{label} could not {doing}",
            fatal=rt_status_is_fatal(status),
            ends_device=self.table.traits & RT_FAULT_ENDS_DEVICE != 0,
        )


cdef class DeviceCore:
    """What every layer needs of a device. Devices are never closed."""

    def __cinit__(self):
        self.gil_hazards = &NO_HAZARDS

    cdef int open(self, Backend backend, int index) except -1:
        cdef int status
        cdef uint32_t flags = 0
        cdef rt_stream_options options = rt_stream_options(0, False, NULL)
        check_caller()
        self.backend, self.kind, self.index = backend, backend.kind, index
        self.label = f"{backend.kind}:{index}"
        self.traits = backend.table.traits
        self.notifies = <void*>backend.table.event_notify != <void*>unsupported
        if not self.traits & RT_HOST_DEVICE:
            self.gil_hazards = &process.gil_hazards
        self.timelines = set()
        self.failed_timelines = deque(maxlen=MAX_FAILED_TIMELINES)
        with nogil:
            status = (
                backend.table.device_open(index, &self.native, &self.info)
                or backend.table.device_get_flags(self.native, &flags)
            )
        self.check(status, "open")
        self.wait_schedule = flags & RT_SCHEDULE_MASK
        self.table = &backend.table
        self.internal = open_timeline(self, &options, None)
        add_owner(self.internal)
        return start_threads(self)

    cdef object error(self, int status, str doing):
        """The exception for the status that this thread just got. A fault of the whole device sticks."""
        error = self.backend.error(status, self.label, doing)
        if self.traits & RT_FAULT_ENDS_DEVICE and rt_status_is_fatal(status) and self.fault is None:
            self.fault = copy.copy(error)
            if self.table != NULL:  # what the kernel printed may explain its crash
                call_backend(self, self.table.device_flush, True)
        return error

    cdef int check(self, int status, str doing) except -1:
        if status != RT_OK:
            raise self.error(status, doing)
        return 0

    cdef int check_usable(self) except -1:
        if process.unusual:
            check_caller()
        if self.fault is not None:
            raise copy.copy(self.fault)
        if self.table == NULL:
            raise TypeError("devices come from rt.device()")
        return 0

    cdef int check_for_fault(self) except -1:
        """Raises the device's fault, for a wait that has no work of its own to ask about."""
        cdef int status
        self.check_usable()
        if self.traits & RT_FAULT_ENDS_DEVICE:
            status = call_backend(self, self.table.stream_query, self.internal.native, 0)
            if status != RT_NOT_READY:
                self.check(status, "finish queued work")
        return 0

    cdef int flush_output(self, bint foreign_work) except -1:
        """Ends a wait: shows what the finished kernels printed, which a query does not."""
        if self.waits_for_peers:
            flush_peers(self, foreign_work)
        cdef int status = call_backend(self, self.table.device_flush, foreign_work)
        return 0 if status == RT_NOT_SUPPORTED else self.check(status, "finish queued work")

    cdef void pause(self) noexcept:
        """Until `resume`, other threads wait before they queue work."""
        self.paused_by = current_thread_id()
        for timeline in self.timelines:
            (<Timeline>timeline).slow_reasons |= PAUSED

    cdef void resume(self) noexcept:
        self.paused_by = 0

    @property
    def _is_host(self) -> bool:
        return self.traits & RT_HOST_DEVICE != 0

    def _push(self) -> None:
        self.check_usable()
        cdef int status = call_backend(self, self.table.device_push)
        self.check(RT_OK if status == RT_NOT_SUPPORTED else status, "become current")

    def _pop(self) -> None:
        if process.forked or self.table == NULL:
            return
        cdef int status = call_backend(self, self.table.device_pop)
        if status != RT_NOT_SUPPORTED and not rt_status_is_fatal(status):
            self.check(status, "stop being current")


cdef int flush_peers(DeviceCore device, bint foreign_work) except -1:
    """A failure is left for the other device's own next call."""
    cdef DeviceCore other
    for other in list(devices):
        if other is not device and other.backend is device.backend and other.fault is None:
            call_backend(other, other.table.device_flush, foreign_work)
    return 0
