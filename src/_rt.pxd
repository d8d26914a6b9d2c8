from rtcore._device cimport DeviceCore
from rtcore._lifetime cimport Owner
from rtcore._timeline cimport Timeline


cdef class Device(DeviceCore):
    pass


cdef class Stream(Owner):
    cdef readonly object device
    cdef readonly int priority
    cdef readonly object dispatcher
    cdef unsigned int native_flags
    cdef object lender  # of a wrapped stream
    cdef object recording
    cdef object stacks  # of scratch, by thread

    cdef Timeline timeline(self)
