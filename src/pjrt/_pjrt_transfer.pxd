from rtcore._pjrt_lifetime cimport Handle
from rtcore._pjrt_plugin cimport Table


cdef Handle pin(Table table, Handle buffer, void** address)
