from libc.stdint cimport int64_t, uint64_t

from rtcore._backend cimport rt_backend, rt_device_info

cdef extern from "small_int.h":
    bint read_small_int "rt_read_small_int"(object value, long long* into)


cdef class Classes:
    cdef type buffer, stream, event, graph, executable, module, kernel
    cdef object translate
    cdef object import_array, current_device


# The public subclasses, and the error translator, that the Python layer hands down.
cdef Classes classes

cdef object new(type cls)
cdef object to_index(object value, str what)


cdef class Backend:
    cdef rt_backend table
    cdef readonly str kind
    cdef object capsule

    cdef object error(self, int status, str label, str doing)


cdef class DeviceCore:
    cdef rt_backend* table
    cdef void* native
    cdef rt_device_info info
    cdef Backend backend
    cdef readonly str kind
    """The name of its backend, such as "cuda" or "cpu"."""
    cdef readonly int index
    """Its number among the devices of its kind."""
    cdef str label
    cdef uint64_t traits
    cdef int wait_schedule
    cdef const int64_t* gil_hazards  # the process's count, or zero for a device with no driver
    cdef bint notifies  # its backend has `event_notify`
    cdef object poller
    cdef object fault
    # Kept here for _lifetime, which gives them their meaning.
    cdef set timelines
    cdef object orphans
    cdef object disposer
    cdef object service
    cdef object handover
    cdef int synchronizing
    cdef unsigned long paused_by  # a thread that moves memory, and that other threads' work waits for
    cdef object memory_source, pinned_source  # its allocators

    cdef int open(self, Backend backend, int index) except -1
    cdef object error(self, int status, str doing)
    cdef int check(self, int status, str doing) except -1
    cdef int check_usable(self) except -1
    cdef int flush_output(self, bint foreign_work) except -1


cdef extern from "backend_call.h":
    # Calls `slot(device.native, ...)`. Other threads may run meanwhile, so own what the call names.
    int call_backend "rt_call_backend"(DeviceCore device, ...) except? -1
