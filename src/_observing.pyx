"""Lets a tracer or a checker stand round each call that queues or waits, at one test's cost when none does.

An observer is called as `observer(name, target, arguments, options, proceed)`, where `name` is like
"Stream.launch", and returns `proceed()`. A method offers itself with

    if process.observed and intercepting(self):
        return intercept("Class.method", self, arguments, options)
"""

from rtcore._process cimport process

from functools import partial

cdef extern from *:
    """
    static thread_local void* passing_through = nullptr;
    """
    void* passing_through

cdef tuple observers = ()


def add_observer(observer) -> None:
    """Later observers stand outside earlier ones."""
    global observers
    observers += (observer,)
    process.observed = True


def remove_observer(observer) -> None:
    global observers
    index = observers.index(observer)
    observers = observers[:index] + observers[index + 1:]
    process.observed = len(observers) > 0


def is_observed() -> bool:
    return process.observed


def observe(str name, target, tuple arguments, dict options, proceed):
    for observer in observers:
        proceed = partial(observer, name, target, arguments, options, proceed)
    return proceed()


def _pass_through(str name, target, tuple arguments, dict options):
    global passing_through
    method = getattr(target, name.partition(".")[2])
    passing_through = <void*>target
    try:
        return method(*arguments, **options)
    finally:
        passing_through = NULL


cdef bint intercepting(object target) noexcept:
    global passing_through
    if passing_through != <void*>target:
        return True
    passing_through = NULL
    return False


cdef object intercept(str name, object target, tuple arguments, dict options):
    options = options or {}
    return observe(name, target, arguments, options, partial(_pass_through, name, target, arguments, options))
