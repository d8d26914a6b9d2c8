from rtcore._timeline cimport Timeline

cdef int copy(Timeline timeline, object target, object source) except -1
cdef int fill(Timeline timeline, object target, object value) except -1
