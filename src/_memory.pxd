from libc.stdint cimport uint64_t

from rtcore._device cimport DeviceCore
from rtcore._lifetime cimport Resource
from rtcore._timeline cimport Timeline


cdef class Ledger:
    cdef void credit(self, uint64_t nbytes) noexcept


cdef class Memory(Resource):
    cdef uint64_t pointer
    cdef bint on_host    # the CPU can address it
    cdef bint pinned
    cdef bint movable
    cdef bint moving
    cdef bint in_cycles  # it refers to a user's object, which may refer to one of its buffers
    cdef Py_ssize_t locks
    cdef object semantic
    cdef Ledger ledger
    cdef Timeline home   # the stream in whose order it was allocated

    cdef int recycle(self) except -1
    cdef int stand_still(self) except -1


cdef class Loan(Memory):
    pass


cdef Memory allocate(DeviceCore device, uint64_t nbytes, uint64_t alignment, bint pinned)
cdef Memory allocate_ordered(Timeline timeline, uint64_t nbytes, uint64_t alignment)
cdef uint64_t to_alignment(object alignment) except? 0
cdef tuple memory_info(DeviceCore device)
cdef int wait_for_parked(DeviceCore device) except -1
cdef str describe_size(uint64_t nbytes)


cdef inline uint64_t align_up(uint64_t pointer, uint64_t alignment) noexcept:
    return (pointer + alignment - 1) & ~(alignment - 1) if alignment else pointer
