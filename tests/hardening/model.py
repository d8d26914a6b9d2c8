"""A device made of NumPy arrays, which does each operation at once and frees nothing."""

import contextlib

import numpy as np


class Inert:
    def _nothing(self):
        pass

    close = query = synchronize = trim = compact = _nothing


class Buffer(Inert):
    def __init__(self, values):
        self.values = values

    def __getitem__(self, rows):
        return Buffer(self.values[rows])

    def numpy(self):
        return self.values.copy()


class Graph(Inert):
    def __init__(self):
        self.operations, self.streams = [], []

    def instantiate(self):
        return self

    def launch(self, stream):
        for operation in self.operations:
            operation()


def empty(size, dtype, **options):
    return Buffer(np.zeros(size, dtype))


def mix(target, source, count, factor):
    target.values[:] = target.values * np.uint32(factor) + source.values + np.arange(count, dtype="uint32")


def pause():
    pass


class Stream(Inert):
    graph = None
    empty = staticmethod(empty)

    def _do(self, operation):
        if self.graph:
            self.graph.operations.append(operation)
        else:
            operation()

    def scratch(self, size, dtype):
        return contextlib.nullcontext(empty(size, dtype))

    def fill(self, buffer, value):
        self._do(lambda: buffer.values.fill(value))

    def copy(self, target, source):
        self._do(lambda: np.copyto(target.values, getattr(source, "values", source)))

    def launch(self, kernel, grid, block, *arguments):
        self._do(lambda: kernel(*arguments))

    def record(self):
        return self

    def wait(self, other):
        if other.graph:
            self.graph = other.graph
            self.graph.streams.append(self)

    @contextlib.contextmanager
    def capture(self, mode):
        self.graph = graph = Graph()
        yield graph
        for stream in (self, *graph.streams):
            stream.graph = None


class Device(Inert):
    empty = zeros = pinned = staticmethod(empty)

    def stream(self, priority):
        return Stream()
