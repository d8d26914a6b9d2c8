from cpython.object cimport PyObject
from libc.stdint cimport uint32_t

from rtcore._backend cimport rt_function_info
from rtcore._device cimport DeviceCore
from rtcore._lifetime cimport Owner
from rtcore._memory cimport Memory
from rtcore._timeline cimport Timeline


cdef class LoadedModule(Memory):
    cdef void* native
    cdef dict kernel_names  # by function handle


cdef class Module(Owner):
    cdef readonly object device
    """The device that it belongs to."""
    cdef readonly object _program

    cdef LoadedModule loaded(self)


cdef class Kernel(Owner):
    cdef DeviceCore home
    cdef void* native
    cdef rt_function_info info
    cdef tuple parameters
    cdef uint32_t params_size
    cdef readonly str name
    """Its name in the source."""
    cdef readonly object module
    """The module that it is in."""
    cdef readonly tuple signature
    """The C++ types of its parameters."""

    cdef int check_open(self) except -1
    cdef uint32_t allow_shared(self, object shared) except? 0


cdef Module load_module(DeviceCore device, object program, bytes image)
cdef int launch(
    Timeline timeline, object kernel, object grid, object block, PyObject** arguments, Py_ssize_t count,
    object shared,
) except -1
