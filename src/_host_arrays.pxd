from libc.stdint cimport uint64_t

from rtcore._device cimport DeviceCore
from rtcore._lifetime cimport Keep


cdef Keep keep_arrays(DeviceCore device, object arrays, uint64_t nbytes, object payload)
cdef object root_of(object array)
cdef uint64_t held_bytes(object root) except? 0
cdef bint is_plain(object array) except -1
