from libc.stdint cimport uint64_t

from rtcore._device cimport DeviceCore
from rtcore._lifetime cimport Resource
from rtcore._timeline cimport Timeline


cdef class Memory(Resource):
    cdef uint64_t pointer
    cdef bint on_host    # the CPU can address it
    cdef bint pinned
    cdef object semantic


cdef Memory allocate(DeviceCore device, uint64_t nbytes, uint64_t alignment, bint pinned)
cdef Memory allocate_ordered(Timeline timeline, uint64_t nbytes, uint64_t alignment)
cdef uint64_t to_alignment(object alignment) except? 0
cdef tuple memory_info(DeviceCore device)
