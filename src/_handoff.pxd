cdef extern from "handoff.h" nogil:
    cdef struct rt_link:
        rt_link* next
        void* owner

    bint rt_hand_in(rt_link** first, rt_link* link)
    rt_link* rt_take_all(rt_link** first)
