"""rtcore.capi, through a Cython package that is built against the installed rtcore."""

import ctypes
import gc
import importlib
import re
import struct
import sys
import weakref

import numpy as np
import pytest
from cuda.bindings import driver

import rtcore as rt
import simcuda
from conformance.support import Background, Gate, eventually, let_releases_happen, needs_simulator
from project.support import CHECKOUT, build_outside

SOURCE = """
extern "C" __global__ void scale(float* x, float factor, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) x[i] *= factor;
}
extern "C" __global__ void last_shared(float* x, int n) {
    extern __shared__ float memory[];
    memory[n - 1] = n;
    if (x) *x = memory[n - 1];
}
__device__ const float table[2] = {1, 2};
extern "C" __global__ void first(float* y, const float* x) { *y = *x + table[threadIdx.x]; }
"""
ONE = (1, 1, 1)
VALUES = np.arange(100, dtype="float32")


@pytest.fixture(scope="session")
def client(tmp_path_factory):
    site = str(build_outside("cython_client", tmp_path_factory.mktemp("client")))
    sys.path.append(site)
    yield importlib.import_module("cython_client")
    sys.path.remove(site)


@pytest.fixture(scope="module")
def module(dev):
    return dev.compile(SOURCE)


@pytest.fixture
def buffers(dev):
    request, response = dev.pinned(100, "float32"), dev.pinned(100, "float32")
    request.array[:], response.array[:] = VALUES, 0
    return [request, dev.empty(100, "float32"), response]


def address(pointer):
    return struct.pack("Q", pointer)


def test_a_request_is_queued_while_another_thread_holds_the_gil(client, dev, module, buffers):
    stream = dev.stream()
    client.scale(stream, module["scale"], *buffers, 1.0)  # cuda.bindings finds its functions at first use
    hog = Background(client.hog_the_gil)
    client.scale(stream, module["scale"], *buffers, 3.0, hogged=True)
    assert hog.result()
    assert buffers[2].numpy().tolist() == (3 * VALUES).tolist()


def test_queued_work_owns_what_it_borrowed(client, dev, module, buffers):
    stream, loaded = dev.stream(), dev.compile(SOURCE)
    kernel, response = loaded["scale"], buffers[2]
    with Gate(stream):
        client.scale(stream, kernel, *buffers, 2.0)
        assert not response.query()
        for owner in (*buffers[:2], kernel, loaded, stream):
            owner.close()
        let_releases_happen()
        reused = dev.pinned(100, "float32")
        reused.array[:] = -1
    assert response.numpy().tolist() == (2 * VALUES).tolist()


def test_what_is_closed_inside_a_batch_lasts_until_its_work_is_done(client, dev, buffers):
    stream, (request, work, response) = dev.stream(), buffers
    with client.Batch(stream) as batch:
        source, middle, target = map(batch.borrow_buffer, buffers)
        for owner in (request, work, stream):
            Background(owner.close).result()
        let_releases_happen()
        batch.copy(middle, source, 400)
        batch.copy(target, middle, 400)
    assert response.numpy().tolist() == VALUES.tolist()


def test_a_graph_owns_what_a_captured_batch_borrowed(client, dev, module, buffers):
    stream, response = dev.stream(), buffers[2]
    with stream.capture() as graph:
        client.scale(stream, module["scale"], *buffers, 4.0)
    buffers.clear()
    gc.collect()
    assert [node.kind for node in graph.nodes].count("kernel") == 1
    assert not response.numpy().any()
    graph.instantiate().launch(stream)
    assert response.numpy().tolist() == (4 * VALUES).tolist()


def test_other_threads_queue_behind_a_batch(client, dev):
    stream, buffer = dev.stream(), dev.zeros(4)
    with client.Batch(stream) as batch:
        later = Background(stream.fill, buffer[2:], 9)
        let_releases_happen()
        batch.fill(batch.borrow_buffer(buffer), b"\1\2", 2)
    later.result()
    assert buffer.numpy().tolist() == [1, 2, 9, 9]


def test_the_same_thread_cannot_use_the_stream_inside_a_batch(client, dev):
    stream, buffer = dev.stream(), dev.zeros(4)
    with client.Batch(stream), pytest.raises(rt.Error, match="in the middle of"):
        stream.fill(buffer, 1)
    assert not buffer.numpy().any()


def test_the_native_stream_is_the_streams_handle(client, dev):
    stream = dev.stream()
    with client.Batch(stream) as batch:
        native = batch.native_stream()
    assert native == stream.handle


def test_a_launch_may_have_much_shared_memory_a_null_pointer_or_no_blocks(client, dev, module):
    result, nbytes = dev.zeros(1, "float32"), dev.attributes.max_shared_memory_per_block
    with client.Batch(dev.stream()) as batch:
        kernel, pointer = batch.borrow_kernel(module["last_shared"]), batch.borrow_buffer(result)
        batch.launch(kernel, ONE, ONE, [address(pointer), struct.pack("i", nbytes // 4)], nbytes)
        batch.launch(kernel, ONE, ONE, [address(0), struct.pack("i", 1)], 4)
        batch.launch(kernel, (1, 0, 1), ONE, [address(pointer), struct.pack("i", 1)], 4)
    assert result.numpy().tolist() == [nbytes // 4]


def test_only_open_objects_of_the_right_kind_are_taken(client, dev, module):
    closed = [dev.stream(), dev.empty(4), dev.compile(SOURCE)["scale"]]
    for owner in closed:
        owner.close()
    with client.Batch(dev.stream()) as batch:
        for take, owner in zip([client.Batch, batch.borrow_buffer, batch.borrow_kernel], closed, strict=True):
            with pytest.raises(rt.ClosedError):
                take(owner)
            for wrong in (None, 7, np.zeros(4)):
                with pytest.raises(TypeError, match=type(wrong).__name__):
                    take(wrong)


def test_another_devices_objects_are_refused(client, cpu, cuda):
    buffer, kernel = cpu.empty(4), cpu.compile(SOURCE)["scale"]
    with client.Batch(cuda.stream()) as batch:
        with pytest.raises(TypeError, match="memory of cpu:0"):
            batch.borrow_buffer(buffer)
        with pytest.raises(TypeError, match="loaded on cpu:0"):
            batch.borrow_kernel(kernel)


def test_copies_and_fills_stay_inside_borrowed_buffers(client, dev, module):
    whole, table = dev.upload(np.arange(32, dtype="uint8")), module.variable("table")
    with client.Batch(dev.stream()) as batch:
        start, constant = batch.borrow_buffer(whole[8:24]), batch.borrow_buffer(table)
        for target, source, nbytes, reason in [
            (start - 1, start + 8, 4, "destination"),
            (start + 13, start, 4, "destination"),
            (start, start + 8, 2**64 - 1, "destination"),
            (constant, start, 4, "writable"),
            (start, start + 13, 4, "source"),
            (start, start + 3, 4, "overlap"),
        ]:
            with pytest.raises(ValueError, match=reason):
                batch.copy(target, source, nbytes)
        for target, pattern, count in [(start, b"ab", 9), (start, b"ab", 2**63), (constant, b"a", 1)]:
            with pytest.raises(ValueError, match="inside one writable buffer"):
                batch.fill(target, pattern, count)
        with pytest.raises(ValueError, match="1 to 256 bytes"):
            batch.fill(start, b"", 1)
        batch.copy(start + 12, start, 4)
    assert whole.numpy().tolist() == [*range(20), *range(8, 12), *range(24, 32)]


def test_launches_are_checked(client, dev, module):
    result, other, table = dev.zeros(2, "float32"), dev.zeros(4096), module.variable("table")
    with client.Batch(dev.stream()) as batch:
        kernel = batch.borrow_kernel(module["first"])
        pointer, constant = batch.borrow_buffer(result), batch.borrow_buffer(table)
        good = [address(pointer), address(constant)]
        for arguments, reason in [
            (good[:1], "takes 2 arguments, not 1"),
            ([good[0], b"1234"], "argument 2.*another size"),
            ([address(other.ptr + 2048), good[1]], "argument 1.*borrowed buffer"),
            (good[::-1], "argument 1.*writable"),
            ([address(pointer + 1), good[1]], "argument 1.*misaligned"),
        ]:
            with pytest.raises(TypeError, match=reason):
                batch.launch(kernel, ONE, ONE, arguments)
        for function, grid, block, shared, reason in [
            (kernel + 8, ONE, ONE, 0, "borrowed"),
            (kernel, (1, 2**16, 1), ONE, 0, "grid"),
            (kernel, ONE, (0, 1, 1), 0, "block"),
            (kernel, ONE, (64, 64, 1), 0, "more threads"),
            (kernel, ONE, ONE, 2**30, "shared memory"),
        ]:
            with pytest.raises(ValueError, match=reason):
                batch.launch(function, grid, block, good, shared)
        batch.launch(kernel, ONE, ONE, good)
    assert result.numpy().tolist() == [2, 0]


@needs_simulator
def test_a_drivers_failure_is_raised_from_code_without_the_gil(client, cuda):

    buffer = cuda.zeros(4)
    with client.Batch(cuda.stream()) as batch:
        pointer = batch.borrow_buffer(buffer)
        with simcuda.fail_call("cuMemsetD8Async"), pytest.raises(rt.Error, match="CUDA_ERROR_UNKNOWN"):
            batch.fill(pointer, b"\1", 4)
        batch.fill(pointer, b"\2", 4)
    assert buffer.numpy().tolist() == [2] * 4


@pytest.fixture
def use(client):
    """Sets a device's allocator from Cython, for one test."""
    originals = {}
    yield lambda dev, allocator: originals.setdefault(dev, client.swap_allocator(dev, allocator))
    for dev, allocator in originals.items():
        dev.allocator = allocator


def test_an_allocator_is_got_and_set(client, dev, use):
    original, tracker = dev.allocator, rt.TrackingAllocator(dev.allocator)
    assert use(dev, tracker) is original
    with dev.empty(100):
        assert tracker.usage().current_bytes == 100
    for wrong in [(dev, None), (None, tracker), (str(dev), tracker)]:
        with pytest.raises(TypeError):
            client.swap_allocator(*wrong)
    assert dev.allocator is tracker


def test_compaction_moves_a_borrowed_buffer_only_after_the_batch(client, dev, use):
    use(dev, pool := rt.PoolAllocator(dev.allocator))
    hole, buffer = dev.empty(4096), dev.empty(4096, movable=True)
    hole.close()
    with client.Batch(dev.stream()) as batch:
        pointer = batch.borrow_buffer(buffer)
        Background(pool.compact).result()
        batch.fill(pointer, b"\7", 4096)
    pool.compact()
    with buffer.locked():
        assert buffer.ptr != pointer
    assert (buffer.numpy() == 7).all()


def test_c_functions_get_memory_back_only_after_its_work(client, cpu, use):
    heap, stream = client.Heap(), cpu.stream()
    use(cpu, heap.allocator(cpu))
    with Gate(stream):
        buffers = [cpu.empty(1000, alignment=4096), stream.empty(24)]
        assert buffers[0].ptr % 4096 == buffers[1].ptr % 64 == 0
        stream.fill(buffers[0], 1)
        buffers.clear()
        let_releases_happen()
        assert heap.account["live_bytes"] == 1024
    eventually(lambda: heap.account["live_bytes"] == 0)


def test_c_functions_keep_their_owner_while_any_memory_is_out(client, cpu, use):
    heap = client.Heap()
    original = use(cpu, rt.PoolAllocator(heap.allocator(cpu)))
    buffer, alive = cpu.upload(VALUES), weakref.ref(heap)
    use(cpu, original)
    del heap
    gc.collect()
    assert alive().account["live_bytes"] >= 400
    assert buffer.numpy().tolist() == VALUES.tolist()
    buffer.close()
    eventually(lambda: alive() is None)


def test_c_functions_that_fail_give_clear_errors_and_leak_nothing(client, cpu, use):
    small, skewed = client.Heap(limit=100), client.Heap(skew=8)
    use(cpu, small.allocator(cpu))
    with pytest.raises(rt.OutOfMemoryError, match="101 bytes"):
        cpu.empty(101)
    use(cpu, skewed.allocator(cpu))
    with pytest.raises(rt.Error, match="not aligned to 64 bytes"):
        cpu.empty(100)
    assert small.account["live_bytes"] == skewed.account["live_bytes"] == 0
    with pytest.raises(TypeError, match="make_allocator"):
        type(cpu.allocator)()


def test_c_functions_serve_only_their_own_device(client, cpu, cuda):
    with pytest.raises(ValueError, match="cpu:0 cannot serve cuda:0"):
        cuda.allocator = client.Heap().allocator(cpu)


@needs_simulator
def test_c_functions_may_call_the_driver_from_any_thread_and_never_break_a_capture(client, cuda, use):
    stream = cuda.stream()
    addresses = [
        rt.check(driver.cuGetProcAddress(name, 13000, 0))[0] for name in (b"cuMemAlloc", b"cuMemFree")
    ]
    use(cuda, client.driver_allocator(cuda, *addresses))
    kept, dropped = Background(cuda.empty, 4).result(), cuda.empty(4)
    with simcuda.counting_calls() as calls:
        with stream.capture("global") as graph:
            dropped.close()
            stream.fill(kept, 5)
        graph.instantiate().launch(stream)
        cuda.synchronize()
    assert kept.numpy().tolist() == [5] * 4
    assert calls["cuMemFree"] >= 1


def test_the_promised_functions_keep_their_signatures():
    """Cython compares these texts when a module that was built earlier is imported."""
    name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
    exported = importlib.import_module("rtcore.capi").__pyx_capi__
    frozen = (CHECKOUT / "tests/project/frozen/capi.txt").read_text().splitlines()
    assert sorted(f"{name}: {name_of(capsule).decode()}" for name, capsule in exported.items()) == frozen
    manual = (CHECKOUT / "docs/extending.md").read_text()
    assert set(re.findall(r"^\| `(\w+)\(.*\)` \| (?:Yes|No) \|", manual, re.M)) == set(exported)
