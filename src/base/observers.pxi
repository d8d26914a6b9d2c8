"""Lets a tracer or a checker stand round each call that queues or waits, at one test's cost when none does.

An observer is called as `observer(name, target, arguments, options, proceed)`, where `name` is like
"Stream.launch", and returns `proceed()`. A method offers itself with

    if process.observed and intercepting(self):
        return intercept("Class.method", self, arguments, options)
"""

cimport cython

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


@cython.final
cdef class SharedObserver:
    """Keeps one observer from `make()` in place for as long as any `with` block is open, on any thread."""

    cdef object make, observer
    cdef Py_ssize_t users

    def __init__(self, make):
        self.make = make

    def __enter__(self) -> None:
        fresh = None if self.users else self.make()  # other threads may enter meanwhile
        self.users += 1
        if self.users == 1:
            self.observer = fresh
            add_observer(fresh)

    def __exit__(self, *exception) -> None:
        self.users -= 1
        if not self.users:
            observer, self.observer = self.observer, None
            remove_observer(observer)


def is_observed() -> bool:
    return process.observed


def observe(str name, target, tuple arguments, dict options, proceed):
    for observer in observers:
        proceed = partial(observer, name, target, arguments, options, proceed)
    return proceed()


def _pass_through(str name, target, tuple arguments, dict options, list results):
    global passing_through
    method = getattr(target, name.partition(".")[2])
    passing_through = <void*>target
    try:
        results.append(method(*arguments, **options))
        return results[-1]
    finally:
        passing_through = NULL


cdef bint intercepting(object target) noexcept:
    global passing_through
    if passing_through != <void*>target:
        return True
    passing_through = NULL
    return False


cdef object intercept(str name, object target, tuple arguments, dict options):
    cdef list results = []
    options = options or {}
    proceed = partial(_pass_through, name, target, arguments, options, results)
    try:
        return observe(name, target, arguments, options, proceed)
    except BaseException:
        # A signal handler can raise anywhere in an observer, and that must leave no capture open.
        if name == "OpenCapture.abandon":
            proceed()
        elif name == "Stream._begin_capture" and results:
            _pass_through("OpenCapture.abandon", results[0], (), {}, [])
        raise
