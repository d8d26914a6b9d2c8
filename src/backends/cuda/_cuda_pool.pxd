from rtcore._backend cimport rt_backend
from rtcore._cuda_devices cimport Gpu


cdef void add_pool_slots(rt_backend* table) noexcept
cdef int trim_unused(Gpu* gpu) except? -1 nogil
