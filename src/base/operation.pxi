"""The record of an operation, and the observers that read it: the tracer, the race checker and the harness.

An operation builds its record only while something observes or captures. An observer is called as
`observer(operation, proceed)`, and returns `proceed()`.
"""

cimport cython

from functools import partial

from rtcore._native.entering import uninterrupted

cdef tuple observers = ()


@cython.final
cdef class Operation:
    """One call that queues work or waits. It is made before the arguments are checked.

    `kind` says how it bears on order, and is all that an observer switches on. The stub lists the kinds.
    `name` is the public call, and `run()` does it. `stream` is where it is queued, and `subjects` are what
    else it is about, such as the objects that it waits for.

    What is queued has a `label`. Work also has `accesses`, and the kind of `node` that it is in a graph.
    """

    def __cinit__(
        self, str kind not None, str name not None, run, *, stream=None, tuple subjects=(), str label="",
        str node="", accesses=(), details=dict,
    ):
        self.kind, self.name, self.run, self.stream, self.subjects = kind, name, run, stream, subjects
        self.label, self.node, self.describe_details = label, node, details
        self.accesses = [access for access in accesses if access is not None]

    def details(self) -> dict:
        """Sizes and the like, for a trace. It may raise for bad arguments."""
        return self.describe_details()

    def perform(self):
        return perform(self)


cdef object perform(Operation operation):
    """Runs it inside the observers."""
    proceed = operation.run
    if not (process.forked or in_callback()):  # where it is about to be refused
        for observer in observers:
            proceed = partial(observer, operation, proceed)
    return proceed()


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

    @uninterrupted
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
