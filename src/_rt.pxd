from rtcore._device cimport DeviceCore
from rtcore._lifetime cimport Owner
from rtcore._timeline cimport Timeline


cdef class Device(DeviceCore):
    pass


cdef class Stream(Owner):
    cdef readonly object device
    cdef readonly int priority
    cdef readonly object dispatcher
    cdef object recording

    cdef Timeline timeline(self)
