from libc.stdint cimport uint64_t

from rtcore._buffer cimport Buffer
from rtcore._device cimport DeviceCore


cdef Buffer borrow(
    Buffer buffer, DeviceCore device, uint64_t pointer, object owner, bint pinned, bint readonly)
