cimport cython
from libc.stdint cimport uint64_t

from rtcore._device cimport DeviceCore
from rtcore._lifetime cimport Owner
from rtcore._memory cimport Memory


@cython.final
cdef class Tags:
    cdef object semantic, key, subkey


cdef class Allocator:
    cdef DeviceCore home  # None until it is known
    cdef bint pinned
    cdef bint scripted    # a subclass has its own `allocate` or `free`
    cdef dict lent        # what `allocate` gave out, by address
    cdef int depth        # how many allocators are under it; -1 while it still needs an upstream
    cdef Py_ssize_t unreturned  # allocations that are let go of, and that its `free` has yet to get

    cdef Memory obtain(self, DeviceCore device, uint64_t nbytes, uint64_t alignment, Owner stream, Tags tags)
    cdef Memory take(self, DeviceCore device, uint64_t nbytes, uint64_t alignment, Owner stream, Tags tags)
    cdef int bind(self, DeviceCore device) except -1
    cdef int stack_on(self, object upstream) except -1


@cython.final
cdef class DeviceAllocator(Allocator):
    pass


cdef DeviceAllocator backend_allocator(DeviceCore device, bint pinned)
cdef Tags to_tags(object semantic, object key, object subkey)
cdef uint64_t to_size(object nbytes, str what) except? 0
