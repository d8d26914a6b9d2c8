"""The order between an operation and the streams of its arrays' producers."""

import numpy as np
import pytest
from cuda.bindings import driver as cu

import rtcore as rt
import simcuda
from conformance.peers import (
    DriverStream,
    InterfaceArray,
    Producer,
    counting,
    on_gpu_with_a_peer,
    stays_false,
    table_producer,
)
from conformance.support import Gate, eventually, isolated, kernels, needs_simulator

peer = pytest.fixture(on_gpu_with_a_peer, name="peer")


def with_both_protocols(buffer, handle, **fields):
    """As CuPy's arrays are."""
    array = Producer(buffer, **fields)
    array.__cuda_array_interface__ = InterfaceArray(buffer, stream=handle or 1).__cuda_array_interface__
    return array


KINDS = {
    "table": lambda buffer, handle: table_producer(handle)(buffer),
    "interface": lambda buffer, handle: InterfaceArray(buffer, stream=handle or 1),
    "both": with_both_protocols,
}
READS = {
    "launch": lambda s, out, x: s.launch(kernels(s.device)["twice"], 1, 4, x, out),
    "copy": lambda s, out, x: s.copy(out, x),
    "copy_many": lambda s, out, x: s.copy_many([(out, x)]),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("legacy", [False, True])
@pytest.mark.parametrize("read", READS)
def test_an_operation_runs_between_the_producers_earlier_and_later_work(cuda, peer, kind, legacy, read):
    producer, s, out = DriverStream(cuda, 1) if legacy else peer, cuda.stream(), counting(cuda)
    array = KINDS[kind](counting(cuda), None if legacy else peer.handle)
    with Gate(s):
        with producer.stalled():
            producer.fill(array.memory.ptr, 3, 4)
            READS[read](s, out, array)
            producer.fill(array.memory.ptr, 100, 4)
        assert producer.is_held_up()
    producer.synchronize()
    assert out.numpy().tolist() == [6 if read == "launch" else 3] * 4


@needs_simulator
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("own_stream", "events"), [(True, 0), (False, 2)])
def test_a_launch_is_ordered_once_and_not_at_all_on_the_producers_stream(
    cuda, peer, kind, own_stream, events
):
    s, twice = cuda.wrap_stream(peer) if own_stream else cuda.stream(), kernels(cuda)["twice"]
    x, y = (KINDS[kind](counting(cuda), peer.handle) for _ in range(2))
    with simcuda.counting_calls() as calls:
        s.launch(twice, 1, 4, x, y)
    s.close()
    assert calls["cuStreamWaitEvent"] == events
    assert not getattr(x, "requests", None)


def test_an_imported_table_array_waits_once_and_then_orders_nothing(cuda, peer):
    array, s = table_producer(peer.handle)(counting(cuda)), cuda.stream()
    with peer.stalled():
        peer.fill(array.memory.ptr, 3, 4)
        buffer = rt.from_dlpack(array)
        assert stays_false(buffer.query)
    assert buffer.numpy().tolist() == [3] * 4
    with Gate(s):
        s.fill(buffer, 1)
        eventually(lambda: not peer.is_held_up())
    buffer.close()
    eventually(lambda: len(array.deletions) == 1)


def test_a_bad_launch_orders_nothing(cuda, peer):
    array, s = table_producer(peer.handle)(counting(cuda)), cuda.stream()
    with peer.stalled():
        with pytest.raises(TypeError, match="argument 2"):
            s.launch(kernels(cuda)["add"], 1, 4, array, "one")
        eventually(s.query)


def test_the_race_checker_knows_that_the_producers_stream_orders_two_launches(cuda, peer):
    array = table_producer(peer.handle)(counting(cuda))
    with rt.check_races():
        for stream in (cuda.stream(), cuda.stream()):
            stream.launch(kernels(cuda)["add"], 1, 4, array, 1)
    peer.synchronize()
    assert array.memory.numpy().tolist() == [2, 3, 4, 5]


def test_a_producers_capture_takes_the_launches_in_and_gets_them_back(cuda, peer):
    array, s, add = table_producer(peer.handle)(counting(cuda)), cuda.stream(), kernels(cuda)["add"]
    with peer.capture() as graphs:
        peer.fill(array.memory.ptr, 1, 4)
        s.launch(add, 1, 4, array, 2)
        s.launch(add, 1, 4, array, 3)
    peer.replay(graphs[0])
    assert array.memory.numpy().tolist() == [6] * 4
    rt.check(cu.cuGraphDestroy(graphs[0]))


def test_an_interface_with_no_stream_comes_after_the_legacy_stream(cuda, peer):
    array, legacy = InterfaceArray(counting(cuda), stream=None), DriverStream(cuda, 1)
    with legacy.stalled():
        legacy.fill(array.memory.ptr, 3, 4)
        buffer = rt.from_dlpack(array)
        assert stays_false(buffer.query)
    assert buffer.numpy().tolist() == [3] * 4


@isolated
def test_numbas_arrays_arrive_whole(cuda):
    numba_cuda = pytest.importorskip("numba.cuda")
    for size in range(1000, 1020):
        host = np.arange(size, dtype="float32")
        np.testing.assert_array_equal(rt.from_dlpack(numba_cuda.to_device(host)).numpy(), host)


def test_an_array_works_if_any_of_its_protocols_can_carry_it(cuda):
    class Fussy(InterfaceArray):
        def __dlpack_device__(self):
            return 2, 0

        def __dlpack__(self, **options):
            raise BufferError("no structs")

    records = cuda.upload(np.array([(1, 2.0)], "i4,f4"))
    array = Fussy(records, **records.__cuda_array_interface__)
    assert rt.from_dlpack(array).numpy().tolist() == cuda.upload(array).numpy().tolist() == [(1, 2.0)]
    array.__cuda_array_interface__ = {}
    with pytest.raises(BufferError, match="no structs"):
        rt.from_dlpack(array)
    # The interface has only raw bytes for bfloat16.
    halves = with_both_protocols(cuda.zeros(2, "bfloat16"), 1, code=4, bits=16)
    halves.__cuda_array_interface__["typestr"] = "|V2"
    cuda.default_stream.fill(halves, 1.5)
    cuda.synchronize()
    assert halves.memory.numpy().tolist() == [1.5, 1.5]
