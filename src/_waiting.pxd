from libc.stdint cimport uint64_t
from libcpp.deque cimport deque

from rtcore._backend cimport rt_query
from rtcore._device cimport DeviceCore
from rtcore._process cimport Flag

cdef extern from "<semaphore.h>" nogil:
    ctypedef struct sem_t:
        pass
    int sem_init(sem_t*, int, unsigned int)
    int sem_destroy(sem_t*)
    int sem_post(sem_t*)
    int sem_wait(sem_t*)

cdef extern from "<pthread.h>" nogil:
    unsigned long pthread_self()


cdef struct Patience:
    uint64_t started   # 0 until the first real wait
    uint64_t deadline  # 0: none
    double timeout
    bint sleep_at_once


cdef struct Waiter:
    sem_t granted
    unsigned long thread


cdef class Turn:
    cdef unsigned long holder  # 0: free
    cdef Flag contended
    cdef deque[Waiter*] waiters

    cdef int take(self, Patience* patience) except -1
    cdef int try_take(self, Patience* patience) except -1
    cdef void give(self) noexcept


cdef inline int take_turn(Turn turn) except -1:
    if turn.holder:
        return turn.take(NULL)
    turn.holder = pthread_self()
    return 0


cdef inline void give_turn(Turn turn) noexcept:
    if turn.contended:
        turn.give()
    else:
        turn.holder = 0


cdef int begin_wait(Patience* patience, object timeout) except -1
cdef bint expired(Patience* patience) noexcept
cdef int keep_waiting(Patience* patience) except -1
cdef int nap(Patience* patience) except -1
cdef int nap_until_deadline(Patience* patience) except -1
cdef int poll(DeviceCore device, rt_query query, void* target, Patience* patience, Flag* stop) except -1
cdef int poll_released(
    DeviceCore device, rt_query query, void* target, Patience* patience, Flag* stop) except -1 nogil
