from libc.stdint cimport uint64_t

from rtcore._backend cimport rt_backend, rt_host_function


cdef void add_graph_slots(rt_backend* table) noexcept
cdef int capture_find(void* gpu, void* stream, int* active, uint64_t* id) except? -1 nogil
cdef int capture_attach(void* gpu, void* stream, rt_host_function release, void* argument) except? -1 nogil
