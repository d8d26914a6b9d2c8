"""What Python code needs to stay right when a signal handler raises, as the one for Ctrl-C does.

The interpreter runs handlers on entry to a Python function, after a call and in loops, but never in compiled
code. So only a compiled `__enter__` and `__exit__` are sure to run as a pair.
"""

cimport cython

import functools
import gc
import sys
import weakref

from rtcore._native.entering import uninterrupted

cdef extern from "Python.h":
    enum:
        CO_OPTIMIZED


@cython.final
cdef class Guard:
    """Calls `acquire()` before a `with` block, and `release` after it, with the result if there was one.

    Both must be compiled, or partials of compiled functions.
    """

    cdef object acquire, release, acquired

    def __init__(self, acquire, release):
        self.acquire, self.release = acquire, release

    @uninterrupted
    def __enter__(self):
        self.acquired = self.acquire()
        return self.acquired

    def __exit__(self, *exception) -> None:
        acquired, self.acquired = self.acquired, None
        if acquired is None:
            self.release()
        else:
            self.release(acquired)


@cython.final
cdef class GeneratorContext:
    cdef object start, generator
    cdef bint entered
    cdef object __weakref__

    def __init__(self, start):
        self.start, self.generator = start, start()

    @uninterrupted
    def __enter__(self):
        if self.entered:
            raise RuntimeError("this context manager has been used: make a new one for each `with` block")
        self.entered, self.start = True, None
        return next(self.generator)

    def __exit__(self, kind, error, traceback) -> bool:
        if kind is None:
            next(self.generator, None)
            return False
        if error is None:
            error = kind()
        try:
            self.generator.throw(error)
        except BaseException as raised:
            if raised is not error and isinstance(raised, StopIteration):
                return True
            # A generator turns a StopIteration that passes through it into a RuntimeError.
            if raised is not error and not (isinstance(error, StopIteration) and raised.__cause__ is error):
                raise
        error.__traceback__ = traceback
        return False

    def __call__(self, function):
        start = self.start

        @functools.wraps(function)
        def decorated(*arguments, **options):
            with GeneratorContext(start):
                return function(*arguments, **options)

        return decorated


def contextmanager(function):
    """As in contextlib, but a generator that has yielded is always resumed. It keeps its state in guards."""

    @functools.wraps(function)
    def make(*arguments, **options):
        return GeneratorContext(functools.partial(function, *arguments, **options))

    return make


class Closing:
    """Gives a class with `close` and `closed` its `__exit__`."""

    __slots__ = ()

    def __exit__(self, *exception) -> None:
        try:
            self.close()
        except BaseException as error:
            if is_interrupt(error) and not self.closed:  # `close` is Python, and had not begun
                self.close()
            raise


cdef Py_ssize_t pauses = 0
cdef bint collector_was_enabled = False


@cython.final
cdef class CollectorPause:
    """Keeps the cycle collector off until the last such block, on any thread, has ended."""

    @uninterrupted
    def __enter__(self) -> None:
        global pauses, collector_was_enabled
        if not pauses:
            collector_was_enabled = gc.isenabled()
        pauses += 1
        gc.disable()

    def __exit__(self, *exception) -> None:
        global pauses
        pauses -= 1
        if collector_was_enabled and not pauses:
            gc.enable()


cdef bint is_handler(frame) except -1:
    """A handler is known by its arguments: a signal's number, and then the frame that it interrupted."""
    cdef list values = []
    if not frame.f_code.co_flags & CO_OPTIMIZED:  # a module or a class
        return False
    for value in tuple(frame.f_locals.values()):
        values.extend(value[-2:] if type(value) is tuple else (value,))
    return frame.f_back is not None and any([
        type(number) is int and value is frame.f_back for number, value in zip(values, values[1:])
    ])


def is_interrupt(error) -> bool:
    """Whether an exception came from a signal handler, and so says nothing about the code that it stopped."""
    if isinstance(error, KeyboardInterrupt):
        return True
    # Reading a running frame's locals would keep them, and with them the exception, in a cycle.
    running, frame = set(), sys._getframe()
    while frame is not None:
        running.add(frame)
        frame = frame.f_back
    entry = error.__traceback__
    while entry is not None:
        if entry.tb_frame not in running and is_handler(entry.tb_frame):
            return True
        entry = entry.tb_next
    return False


def reraise_interrupt(error) -> None:
    """The first line of an `except` clause that would hide or rename a signal handler's exception."""
    if is_interrupt(error):
        raise error


@cython.final
cdef class suppress:
    """As in contextlib, but a signal handler's exception passes."""

    cdef tuple kinds

    def __init__(self, *kinds):
        self.kinds = kinds

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind, error, traceback) -> bool:
        return isinstance(error, self.kinds) and not is_interrupt(error)


def _forget(owner, key):
    cdef WeakKeyDictionary dictionary = owner()
    if dictionary is not None:
        dictionary.entries.pop(key, None)


@cython.final
cdef class WeakKeyDictionary:
    """The one in weakref has a Python callback, in which a handler's exception is printed and dropped."""

    cdef dict entries
    cdef object forget
    cdef object __weakref__

    def __cinit__(self):
        self.entries, self.forget = {}, functools.partial(_forget, weakref.ref(self))

    def __contains__(self, key):
        return weakref.ref(key) in self.entries

    def __getitem__(self, key):
        return self.entries[weakref.ref(key)]

    def __setitem__(self, key, value):
        self.entries[weakref.ref(key, self.forget)] = value

    def get(self, key, default=None):
        return self.entries.get(weakref.ref(key), default)

    def pop(self, key, default=None):
        return self.entries.pop(weakref.ref(key), default)
