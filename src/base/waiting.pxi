"""Waits that release the GIL, answer Ctrl-C and time out."""

cimport cython
from cpython.exc cimport PyErr_CheckSignals
from posix.time cimport CLOCK_MONOTONIC, timespec

from rtcore._native._backend cimport RT_NOT_READY, RT_QUERIES_CAN_SLEEP, RT_SCHEDULE_BLOCKING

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

cdef extern from "schedule.h" namespace "rtcore" nogil:
    uint64_t idle(int schedule, bint backend_wakes, uint64_t now, uint64_t waited)

cdef enum:
    # How long a wait stays away from signal handlers.
    SLICE_NS = 25_000_000
    # How long a backend may sleep while another thread might want the stream.
    STOPPABLE_SLEEP_NS = 1_000_000

cdef double LONGEST_TIMEOUT = 1e9


cdef int start_deadline(Deadline* deadline, object timeout) except -1:
    deadline.started = deadline.expires = 0
    deadline.sleep_at_once = False
    if timeout is None:
        return 0
    try:
        deadline.timeout = min(timeout, LONGEST_TIMEOUT)
    except TypeError:
        raise TypeError(
            f"timeout must be a number of seconds or None, not {type(timeout).__name__}"
        ) from None
    if not deadline.timeout >= 0:
        raise ValueError(f"timeout must be zero or more seconds, not {timeout!r}")
    deadline.started = now_ns()
    deadline.expires = deadline.started + <uint64_t>(deadline.timeout * 1e9)
    return 0


cdef bint expired(Deadline* deadline) noexcept:
    return deadline.expires and now_ns() >= deadline.expires


cdef int check_deadline(Deadline* deadline) except -1:
    PyErr_CheckSignals()
    if expired(deadline):
        raise TimeoutError(
            f"The work did not finish within {deadline.timeout:g} s. It goes on, and can be waited for again."
        )
    return 0


cdef inline uint64_t slice_end(Deadline* deadline, uint64_t now) noexcept nogil:
    if not deadline.started:
        deadline.started = now
    return min(now + SLICE_NS, deadline.expires) if deadline.expires else now + SLICE_NS


cdef int sleep_or_raise(Deadline* deadline) except -1:
    """One step of a wait for a condition that only the GIL's holder can test."""
    check_deadline(deadline)
    return sleep_briefly(deadline)


cdef int sleep_briefly(Deadline* deadline) except -1:
    """`sleep_or_raise` for a caller that tests `expired` itself, so that any TimeoutError is a signal handler's."""
    PyErr_CheckSignals()
    cdef uint64_t now = now_ns()
    slice_end(deadline, now)
    with nogil:
        sleep_ns(idle(RT_SCHEDULE_BLOCKING, False, now, now - deadline.started))
    return 0


cdef int poll(DeviceCore device, rt_query query, void* target, Deadline* deadline, Flag* stop) except -1:
    """Queries for one slice, or until `stop` is set. The driver's own waits could not be interrupted."""
    cdef int status = call_backend(device, query, target, 0)
    if status != RT_NOT_READY:
        return status
    with nogil:
        return poll_released(device, query, target, deadline, stop)


cdef int poll_released(
    DeviceCore device, rt_query query, void* target, Deadline* deadline, Flag* stop,
) except -1 nogil:
    """`poll` for a caller that has let go of the GIL, and knows that the work was not done just now."""
    cdef void* native = device.native
    cdef int status = RT_NOT_READY
    cdef bint backend_sleeps = device.traits & RT_QUERIES_CAN_SLEEP
    cdef int schedule = RT_SCHEDULE_BLOCKING if deadline.sleep_at_once else device.wait_schedule
    cdef uint64_t pause, now = now_ns(), end = slice_end(deadline, now)
    while status == RT_NOT_READY and now < end and not (stop != NULL and stop[0]):
        pause = idle(schedule, backend_sleeps, now, now - deadline.started)
        if pause and backend_sleeps:
            pause = min(end - now, <uint64_t>(SLICE_NS if stop == NULL else STOPPABLE_SLEEP_NS))
        elif pause:
            sleep_ns(min(end - now, pause))
            pause = 0
        status = query(native, target, pause)
        now = now_ns()
    return status


@cython.final
@cython.no_gc
cdef class FairLock:
    """A fair lock that lives under the GIL, and so costs two stores when nobody else wants it.

    It passes straight to the next waiter. Otherwise a thread in a loop, which lets go of the GIL only
    while it has the turn, would starve the others.
    """

    cdef int acquire(self, Deadline* deadline) except -1:
        cdef Deadline endless
        if not self.holder:
            self.holder = pthread_self()
            return 0
        if deadline == NULL:
            deadline = &endless
            start_deadline(deadline, None)
        while not self.try_acquire(deadline):
            check_deadline(deadline)
        return 0

    cdef int try_acquire(self, Deadline* deadline) except -1:
        """Queues for one slice. It leaves the queue before signal handlers run, as they may want a turn."""
        cdef Waiter me
        cdef timespec until
        cdef uint64_t end
        me.thread = pthread_self()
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

    cdef void release(self) noexcept:
        cdef Waiter* waiter
        if not self.contended:
            self.holder = 0
            return
        waiter = self.waiters.front()
        self.waiters.pop_front()
        self.contended = not self.waiters.empty()
        self.holder = waiter.thread
        sem_post(&waiter.granted)
