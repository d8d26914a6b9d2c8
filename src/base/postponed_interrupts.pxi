"""Carries Ctrl-C, or a signal handler's exception, out of a destructor, where Python would drop it."""

from cpython.exc cimport PyErr_CheckSignals


cdef extern from "Python.h":
    """
    #include <sys/syscall.h>
    #include <unistd.h>
    #define rt_on_main_thread() (getpid() == syscall(SYS_gettid))
    """
    bint on_main_thread "rt_on_main_thread"()
    int Py_AddPendingCall(int (*function)(void*) except -1, void* argument)

cdef object postponed = None
cdef int holds = 0


cdef bint postpone_interrupt(object error) except -1:
    """If a signal handler raised it, has it raised again later, and returns True."""
    if not (on_main_thread() and is_interrupt(error)):
        return False
    raise_later(error)
    return True


cdef int raise_postponed(void* unused) except -1:
    global postponed
    if postponed is None or holds:
        return 0
    error, postponed = postponed, None
    raise error


cdef void raise_later(object error) noexcept:
    """Has the main thread raise it at its next line of Python."""
    global postponed
    postponed = error
    Py_AddPendingCall(raise_postponed, NULL)


cdef void hold_interrupts() noexcept:
    """Until `resume_interrupts`, those that have arrived so far do not cut Python code short."""
    global holds
    if not on_main_thread():
        return
    holds += 1
    try:
        PyErr_CheckSignals()
    except BaseException as error:
        raise_later(error)


cdef void resume_interrupts() noexcept:
    global holds
    if on_main_thread():
        holds -= 1
        if postponed is not None:
            raise_later(postponed)
