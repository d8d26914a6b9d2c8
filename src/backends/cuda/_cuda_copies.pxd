from rtcore._backend cimport rt_backend


cdef void add_copy_slots(rt_backend* table) noexcept
