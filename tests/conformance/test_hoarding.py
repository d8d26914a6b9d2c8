"""What users have let go of is released: during captures, in long chains and in cycles."""

import gc
import signal
import threading
import time
import weakref

import numpy as np
import pytest
from cuda.bindings import driver as cu

import rtcore as rt
import simcuda
from conformance.support import (
    Gate,
    eventually,
    isolated,
    kernels,
    let_releases_happen,
    needs_simulator,
    program,
)


@pytest.mark.parametrize("way", ["copy", "slice", "call", "import"])
def test_a_capture_does_not_hold_the_arrays_of_other_streams(dev, way):
    capturing, working, target = dev.stream(), dev.stream(), dev.empty(16)
    with capturing.capture():
        array = np.ones(32 if way == "slice" else 16, "u1")
        alive = weakref.ref(array)
        if way == "call":
            working.call(len, array)
        else:
            working.copy(target, rt.from_dlpack(array) if way == "import" else array[:16])
        del array
        working.synchronize()
        eventually(lambda: alive() is None)


@pytest.mark.parametrize("way", ["copy", "memoryview", "call", "import"])
def test_a_slice_counts_as_the_array_that_it_keeps(cpu, way):
    s, target, go, arrays, most = cpu.stream(), cpu.empty(16), threading.Event(), [], 0
    s.call(go.wait, 0.3)
    for _ in range(80):
        array = np.empty(8 << 20, "u1")
        arrays.append(weakref.ref(array))
        part = memoryview(array)[:16] if way == "memoryview" else array[:16]
        if way == "call":
            s.call(len, part)
        else:
            s.copy(target, rt.from_dlpack(part) if way == "import" else part)
        most = max(most, sum(alive() is not None for alive in arrays))
    go.set()
    assert most <= 40


@pytest.mark.parametrize("imported", [False, True])
def test_slices_of_one_large_array_do_not_hold_up_the_producer(cpu, imported):
    s, target, table = cpu.stream(), cpu.empty(16), np.zeros(512 << 20, "u1")
    with Gate(s):
        for start in range(100):
            part = table[start : start + 16]
            s.copy(target, rt.from_dlpack(part) if imported else part)
        assert not s.query()


@isolated
@pytest.mark.parametrize("way", ["dlpack", "wrap"])
def test_a_long_chain_of_imports_is_dropped(cpu, way):
    first = link = np.zeros(4, "f4")
    alive = weakref.ref(first)
    for _ in range(50_000):
        if way == "dlpack":
            link = np.from_dlpack(rt.from_dlpack(link))
        else:
            link = cpu.wrap(first.ctypes.data, 4, "f4", owner=link).array
    del first, link
    assert alive() is None


class Owner:
    def __init__(self, dev):
        self.memory = dev.zeros(4, "int32")
        self.buffer = dev.wrap(self.memory.ptr, 4, "int32", owner=self)
        self.view = self.buffer[1:]


def is_collected(alive):
    gc.collect()
    return alive() is None


def test_a_buffer_that_its_owner_stores_is_collected(dev):
    alive = weakref.ref(Owner(dev))
    assert is_collected(alive)


@pytest.mark.parametrize("user", ["work", "graph", "view", "export"])
def test_an_owner_that_stores_its_buffer_lives_while_that_is_in_use(dev, user):
    s, owner = dev.stream(), Owner(dev)
    alive, held = weakref.ref(owner), None
    with Gate(s):
        if user == "work":
            s.fill(owner.buffer, 1)
        elif user == "graph":
            other = dev.stream()
            with other.capture() as held:
                other.fill(owner.buffer, 1)
        else:
            held = owner.buffer[2:] if user == "view" else owner.buffer.__dlpack__(stream=-1)
        del owner
        assert not is_collected(alive)
        assert not alive().memory.closed
    del held
    s.synchronize()
    eventually(lambda: is_collected(alive))


def test_a_buffer_that_many_streams_share_waits_for_each(dev):
    streams, x = [dev.stream() for _ in range(20)], dev.zeros(20, "int32", semantic="concurrent")
    add = kernels(dev)["add"]
    with Gate(streams[0]):
        for stream in streams[1:]:
            stream.wait(streams[0])
        for _ in range(6):
            for index, stream in enumerate(streams):
                stream.launch(add, 1, 1, x[index:], index)
        assert not x.query()
    assert x.numpy().tolist() == [6 * index for index in range(20)]


@needs_simulator
@isolated
@pytest.mark.parametrize("joined", [False, True])
def test_nothing_is_released_during_another_librarys_capture(cuda, joined):
    add, x, other = kernels(cuda)["add"], cuda.zeros(1, "int32"), cuda.stream()
    doomed = [cuda.empty(64), cuda.load(program(cuda)), cuda.stream()]
    if joined:
        doomed += [other.empty(64), cuda.event()]
    releases = ("cuMemFree", "cuModuleUnload", "cuStreamDestroy", "cuMemFreeAsync", "cuEventDestroy")
    cuda.synchronize()
    with cuda:
        native = rt.check(cu.cuStreamCreate(1))
        s = cuda.wrap_stream(int(native))
        rt.check(cu.cuStreamBeginCapture(native, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL))
        with simcuda.counting_calls() as during:
            if joined:
                s.launch(add, 1, 1, x, 1)
            doomed.clear()
            let_releases_happen()
        before = simcuda.call_counts()
        rt.check(cu.cuStreamEndCapture(native))
    assert not [name for name in releases if during[name]]
    eventually(lambda: all(simcuda.call_counts()[name] > before[name] for name in releases[: 3 + 2 * joined]))


class Stop(Exception):
    pass


@isolated
@pytest.mark.parametrize("kind", [KeyboardInterrupt, Stop])
def test_an_interrupt_inside_a_users_free_arrives_and_other_frees_still_run(cpu, kind):
    upstream, freed = cpu.allocator, []

    class Interrupted(rt.Allocator):
        def allocate(self, nbytes, alignment, stream, **tags):
            return upstream.allocate(nbytes, alignment, stream)

        def free(self, ptr, nbytes, stream):
            upstream.free(ptr, nbytes, stream)
            freed.append(ptr)
            if len(freed) == 1:
                signal.raise_signal(signal.SIGALRM)

    def handler(*_):
        raise kind

    signal.signal(signal.SIGALRM, handler)
    cpu.allocator = Interrupted()
    buffers = [cpu.empty(8) for _ in range(5)]
    with pytest.raises(kind):
        buffers.clear()
        time.sleep(0)
    assert len(freed) == 5


@isolated
def test_a_handlers_timeout_error_is_not_taken_for_the_waits_own(dev):
    upstream, go = dev.allocator, threading.Event()

    class Slow(rt.Allocator):
        def allocate(self, nbytes, alignment, stream, **tags):
            return upstream.allocate(nbytes, alignment, stream)

        def free(self, ptr, nbytes, stream):
            go.wait()
            upstream.free(ptr, nbytes, stream)

    def handler(*_):
        raise TimeoutError("mine")

    signal.signal(signal.SIGALRM, handler)
    dev.allocator = Slow()
    x = dev.empty(4)
    with dev.stream().capture():
        del x
    with pytest.raises(TimeoutError, match="mine"):
        signal.setitimer(signal.ITIMER_REAL, 0.1)
        dev.synchronize()
        time.sleep(1)
    go.set()
