"""The lock that keeps two threads' calls on one stream, event or graph apart."""

cimport cython
from posix.time cimport CLOCK_MONOTONIC, timespec

import sys

from rtcore._errors import ClosedError, Error

cdef extern from * nogil:
    """
    #include <semaphore.h>
    #if __GLIBC_PREREQ(2, 30)
    #define rt_sem_wait_until(semaphore, clock, until) sem_clockwait(semaphore, clock, until)
    #else
    static int rt_sem_wait_until(sem_t* semaphore, clockid_t clock, const timespec* until) {
        timespec now, wall;
        clock_gettime(clock, &now);
        clock_gettime(CLOCK_REALTIME, &wall);
        long long ns = wall.tv_nsec + (until->tv_sec - now.tv_sec) * 1000000000LL;
        ns += until->tv_nsec - now.tv_nsec;
        if (ns < 0) ns = 0;
        wall.tv_sec += ns / 1000000000;
        wall.tv_nsec = ns % 1000000000;
        return sem_timedwait(semaphore, &wall);
    }
    #endif
    """
    int rt_sem_wait_until(sem_t*, int, const timespec*)


@cython.final
@cython.no_gc
cdef class FairLock:
    """It lives under the GIL, and so costs two stores when nobody else wants it.

    It passes straight to the next waiter. Otherwise a thread in a loop, which lets go of the GIL only
    while it has the lock, would starve the others.
    """

    cdef int wait_and_acquire(self) except -1:
        cdef Deadline endless
        start_deadline(&endless, None)
        while not self.try_acquire(&endless):
            check_deadline(&endless)
        return 0

    cdef int try_acquire(self, Deadline* deadline) except -1:
        """Queues for one slice. It leaves the queue before signal handlers run, as they may want the lock."""
        cdef Waiter me
        cdef timespec until
        cdef uint64_t end
        me.thread = current_thread_id()
        if not self.holder:
            self.holder = me.thread
            return True
        if self.holder == me.thread:
            raise Error(
                "A finalizer or signal handler used an object in the middle of a call on that object.")
        if process.exiting and sys.is_finalizing():
            raise ClosedError("The interpreter is exiting, and has stopped a thread that used this object.")
        end = slice_end(deadline, now_ns())
        until.tv_sec, until.tv_nsec = end // 1000000000, end % 1000000000
        sem_init(&me.granted, 0, 0)
        self.waiters.push_back(&me)
        self.contended = True
        with nogil:
            rt_sem_wait_until(&me.granted, CLOCK_MONOTONIC, &until)
        position = self.waiters.begin()
        while position != self.waiters.end() and cython.operator.dereference(position) != &me:
            cython.operator.preincrement(position)
        if position != self.waiters.end():
            self.waiters.erase(position)
        self.contended = not self.waiters.empty()
        sem_destroy(&me.granted)
        return self.holder == me.thread

    cdef void pass_on(self) noexcept:
        cdef Waiter* waiter = self.waiters.front()
        self.waiters.pop_front()
        self.contended = not self.waiters.empty()
        self.holder = waiter.thread
        sem_post(&waiter.granted)
