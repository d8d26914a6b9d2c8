from libc.stdint cimport uint64_t

from rtcore._device cimport DeviceCore

ctypedef uint64_t (*Allocate)(void* context, uint64_t nbytes, uint64_t alignment) noexcept nogil
ctypedef void (*Free)(void* context, uint64_t pointer, uint64_t nbytes) noexcept nogil


cdef object from_functions(DeviceCore device, Allocate allocate, Free free, void* context, object owner)
