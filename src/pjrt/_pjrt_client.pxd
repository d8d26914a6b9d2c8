from rtcore._pjrt_completion cimport Completion
from rtcore._pjrt_lifetime cimport Handle
from rtcore._pjrt_plugin cimport Table


cdef class Device:
    cdef Table table
    cdef Handle client
    cdef void* native
    cdef readonly int id
    """Its number among the plugin's devices."""
    cdef readonly str kind
    """Its model, in the vendor's words."""
    cdef readonly str platform
    """Its family, such as "cpu" or "cuda"."""
    cdef readonly int _hardware_id
    cdef bint on_host
    cdef list executions

    cdef int make_room(self) except -1
    cdef int note_execution(self, Completion completion) except -1
    cdef Device sibling(self, object device)
