from libc.stdint cimport uint64_t

from rtcore._device cimport DeviceCore
from rtcore._signal cimport Signal


cdef int poll_event(
    DeviceCore device, void* event, uint64_t lane, uint64_t order, bint blocking, Signal signal) except -1
