from rtcore._device cimport DeviceCore
from rtcore._lifetime cimport Owner
from rtcore._timeline cimport Timeline


cdef class Device(DeviceCore):
    pass


cdef class Stream(Owner):
    cdef readonly object device
    """The device that it belongs to."""
    cdef readonly int priority
    """The priority that it was granted. A lower number goes first."""
    cdef readonly object dispatcher
    """What runs a CPU stream's work; otherwise None."""
    cdef unsigned int native_flags
    cdef bint wraps     # it counts among its timeline's wrappers
    cdef object lender  # of a wrapped stream
    cdef object recording
    cdef object stacks  # of scratch, by thread

    cdef Timeline timeline(self)
