cdef bint postpone_interrupt(object error) except -1
cdef void hold_interrupts() noexcept
cdef void resume_interrupts() noexcept
