from rtcore._backend cimport rt_backend


cdef void add_module_slots(rt_backend* table) noexcept
