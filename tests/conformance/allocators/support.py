"""An upstream allocator that keeps books and fails on request, for the allocators' tests."""

import itertools

import numpy as np

import rtcore as rt
from conformance.support import eventually

KIB, MIB = 1 << 10, 1 << 20


class Upstream(rt.Allocator):
    """Passes requests on. `fail` maps the number of an `allocate` call, from 1, to what it raises."""

    def __init__(self, upstream, capacity=None):
        self.upstream, self.capacity = upstream, capacity
        self.live, self.calls, self.fail = {}, [], {}

    @property
    def bytes(self):
        return sum(list(self.live.values()))

    def allocate(self, nbytes, alignment, stream, **tags):
        self.calls.append((nbytes, alignment, stream, tags))
        if len(self.calls) in self.fail:
            raise self.fail[len(self.calls)]("injected")
        if self.capacity is not None and self.bytes + nbytes > self.capacity:
            raise MemoryError("full")
        pointer = self.upstream.allocate(nbytes, alignment, stream, **tags)
        self.live[pointer] = nbytes
        return pointer

    def free(self, ptr, nbytes, stream):
        assert self.live.pop(ptr) == nbytes
        self.upstream.free(ptr, nbytes, stream)

    def holds(self, buffer):
        return any(0 <= address(buffer) - start < size for start, size in list(self.live.items()))

    def gets_everything_back(self):
        eventually(lambda: not self.live)


def use_pool(dev, upstream, **options):
    pool = dev.allocator = rt.PoolAllocator(upstream, **options)
    return pool


def pattern(nbytes, seed):
    return np.random.default_rng(seed).integers(0, 256, nbytes, dtype=np.uint8)


def address(buffer):
    with buffer.locked():
        return buffer.ptr


def assert_apart(buffers):
    spans = sorted((address(buffer), buffer.nbytes) for buffer in buffers if buffer.nbytes)
    assert all(start + size <= following for (start, size), (following, _) in itertools.pairwise(spans))


def scattered(dev, sizes):
    """Movable buffers by their seeds. A negative size leaves a hole."""
    buffers = [dev.upload(pattern(abs(size), seed), movable=True) for seed, size in enumerate(sizes)]
    return {seed: buffer for seed, buffer in enumerate(buffers) if sizes[seed] > 0}


def assert_whole(buffers):
    assert_apart(buffers.values())
    for seed, buffer in buffers.items():
        assert np.array_equal(buffer.numpy(), pattern(buffer.nbytes, seed))
