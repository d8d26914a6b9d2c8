cdef bint intercepting(object target) noexcept
cdef object intercept(str name, object target, tuple arguments, dict options)
