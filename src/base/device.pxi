"""A backend's table, an open device, and the way from a status to an exception."""

cimport cython
from cpython.number cimport PyIndex_Check, PyNumber_Index
from cpython.object cimport PyTypeObject
from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_IsValid
from libc.stddef cimport size_t
from libc.stdint cimport uint32_t
from libc.string cimport memcpy, memset

from rtcore._native._backend cimport (
    RT_BACKEND_ABI, RT_BACKEND_CAPSULE, RT_FAULT_ENDS_DEVICE, RT_HOST_DEVICE, RT_NOT_SUPPORTED, RT_OK,
    RT_SCHEDULE_MASK, rt_failure, rt_status_is_fatal,
)

import copy
from collections import deque

from rtcore._errors import DeviceUnavailableError

cdef extern from *:
    """
    #define rt_new_instance(cls, arguments) (cls)->tp_new((cls), (arguments), NULL)
    """
    object rt_new_instance(PyTypeObject* cls, tuple arguments)

# Errors of closed streams that are kept for the device's next synchronize.
cdef int MAX_FAILED_TIMELINES = 16
cdef int64_t NO_HAZARDS = 0


@cython.final
cdef class Hooks:
    pass


cdef Hooks hooks = Hooks()


def configure(
    *, buffer, stream, event, graph, executable, module, kernel, translate, import_array, current_device,
) -> None:
    hooks.buffer, hooks.stream, hooks.event = buffer, stream, event
    hooks.graph, hooks.executable = graph, executable
    hooks.module, hooks.kernel = module, kernel
    hooks.translate, hooks.import_array, hooks.current_device = translate, import_array, current_device


def is_fatal(int status) -> bool:
    return rt_status_is_fatal(status)


cdef object new(type cls):
    return rt_new_instance(<PyTypeObject*>cls, ())


cdef object to_index(object value, str what):
    if type(value) is int:
        return value
    if isinstance(value, bool) or not PyIndex_Check(value):
        raise TypeError(f"{what} must be an integer, not {type(value).__name__}")
    return PyNumber_Index(value)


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
        return 0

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

    cdef int flush_output(self, bint foreign_work) except -1:
        """Ends a wait: shows what the finished kernels printed, which a query does not."""
        cdef int status = call_backend(self, self.table.device_flush, foreign_work)
        return 0 if status == RT_NOT_SUPPORTED else self.check(status, "finish queued work")
