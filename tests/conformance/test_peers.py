"""Copies that involve another GPU, whatever peer access the machine has."""

import itertools

import numpy as np
import pytest
from cuda.bindings import driver as cu
from driver.support import Gpu, ok, status
from numpy.testing import assert_array_equal

import rtcore as rt
import simcuda
from conformance.support import Gate, isolated, needs_simulator, replay, run_test, second_gpu

COUNT = 16
KINDS = ("pool", "plain", "pinned")


def make(stream, kind, values):
    dev = stream.device
    allocate = {"pool": stream.empty, "plain": dev.empty, "pinned": dev.pinned}[kind]
    buffer = allocate(COUNT, "int32")
    write(stream, buffer, values)
    return buffer


def write(stream, buffer, values):
    stream.copy(buffer, values)
    stream.synchronize()


def copy_everywhere(captured):
    """Each GPU's stream copies between every two kinds of memory on every two GPUs."""
    streams = [dev.stream() for dev in rt.devices("cuda")[:3]]
    ends = list(itertools.product(streams, KINDS))
    values = np.arange(COUNT, dtype="int32")
    for stream, to, start in itertools.product(streams, ends, ends):
        values += 1
        target, source = make(*to, -values), make(*start, values)
        if captured:
            with stream.capture("global") as graph:
                stream.copy(target, source)
            values += 1
            write(start[0], source, values)
            replay(graph, stream)
        else:
            stream.copy(target, source)
            stream.synchronize()
        assert_array_equal(target.numpy(), values, err_msg=str((stream, to, start)))


@pytest.mark.parametrize("captured", [False, True])
def test_any_stream_copies_any_memory(cuda, captured):
    second_gpu()
    copy_everywhere(captured)


@needs_simulator
@pytest.mark.parametrize("captured", [False, True])
@pytest.mark.parametrize("peers", [0, 2, 3])
def test_three_gpus_with_some_peer_access_on_a_driver_that_loses_writes(peers, captured):
    env = {"SIMCUDA_DEVICES": 3, "SIMCUDA_PEERS": peers, "SIMCUDA_LOST_PEER_WRITES": 1}
    run_test(copy_everywhere, {"captured": captured}, env=env)


@needs_simulator
@isolated
def test_copies_go_direct_also_from_a_pool_that_is_made_later(cuda):
    here, there = cuda.stream(), second_gpu().stream()
    values = np.arange(COUNT, dtype="int32")
    for kind in ("plain", "pool"):
        for stream, to, start in itertools.product((here, there), repeat=3):
            target, source = make(to, kind, -values), make(start, kind, values)
            with simcuda.counting_memory_traffic() as traffic:
                stream.copy(target, source)
            stream.synchronize()
            assert traffic == ({} if to is start else {"direct_copies": 1})
            assert_array_equal(target.numpy(), values)
    calls = simcuda.call_counts()
    assert calls["cuCtxEnablePeerAccess"] == calls["cuMemPoolSetAccess"] == 2


@needs_simulator
@pytest.mark.parametrize("captured", [False, True])
@isolated(SIMCUDA_PEERS=0)
def test_copy_of_a_pool_that_is_out_of_reach_keeps_its_place_in_the_stream(cuda, captured):
    stream, values = cuda.stream(), np.arange(COUNT, dtype="int32")
    remote = make(second_gpu().stream(), "pool", -values)
    first, last, host = (make(stream, kind, -values) for kind in ("pool", "pool", "pinned"))

    def round_trip():
        stream.fill(first, 5)
        stream.copy(remote, first)
        stream.copy(host, remote)
        stream.copy(last, host)

    if captured:
        with stream.capture() as graph:
            round_trip()
        executable = graph.instantiate()
        graph.close()
    with Gate(stream):
        executable.launch(stream) if captured else round_trip()
    stream.synchronize()
    assert last.numpy().tolist() == [5] * COUNT


@isolated
def test_peer_access_that_another_library_has_enabled(cuda):
    other = second_gpu()
    with Gpu(1) as there, Gpu(0):
        assert status(cu.cuCtxEnablePeerAccess(there.context, 0)) in ("SUCCESS", "PEER_ACCESS_UNSUPPORTED")
    values = np.arange(COUNT, dtype="int32")
    target = cuda.zeros(COUNT, "int32")
    rt.copy(target, other.upload(values))
    assert_array_equal(target.numpy(), values)


@needs_simulator
@pytest.mark.parametrize(
    ("call", "refusal"),
    [("cuCtxEnablePeerAccess", "TOO_MANY_PEERS"), ("cuMemPoolSetAccess", "OUT_OF_MEMORY")],
)
@isolated
def test_copy_works_when_access_is_refused(cuda, call, refusal):
    stream, values = cuda.stream(), np.arange(COUNT, dtype="int32")
    target, source = make(stream, "pool", -values), make(second_gpu().stream(), "pool", values)
    with simcuda.fail_call(call, refusal, times=None) as injection:
        write(stream, target, source)
    assert injection.hit
    assert_array_equal(target.numpy(), values)


@needs_simulator
@isolated
def test_another_librarys_pool_is_copied_but_not_changed(cuda):
    stream, values = cuda.stream(), np.arange(COUNT, dtype="int32")
    other = second_gpu()
    with Gpu(1) as there:
        theirs = there.stream()
        address = there.own(cu.cuMemAllocAsync(values.nbytes, theirs), cu.cuMemFree)
        ok(cu.cuStreamSynchronize(theirs))
        remote = other.wrap(int(address), COUNT, "int32")
        target = cuda.zeros(COUNT, "int32")
        write(stream, remote, cuda.upload(values))
        write(stream, target, remote)
        assert_array_equal(target.numpy(), values)
        assert simcuda.call_counts()["cuMemPoolSetAccess"] == 0
