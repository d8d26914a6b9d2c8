"""The simulator reports what hardware leaves undefined, and nothing else."""

import ctypes
import itertools
import signal
import time

import numpy as np
import pytest
from cuda.bindings import driver as cu
from driver.support import (
    LEGACY,
    RELAXED,
    Gpu,
    Semaphore,
    StreamCallback,
    add_callback,
    compile_cuda,
    copy,
    eventually,
    host_function,
    launch,
    nodes_of,
    ok,
    raw,
    read,
    run_alone,
    status,
)

import simcuda
from simcuda import expect_violations


@pytest.fixture
def gpu():
    with Gpu() as first:
        yield first
    assert simcuda.take_violations() == []


@pytest.fixture(params=["copy", "memset", "kernel"])
def use(request, gpu):
    """Queues one kind of work that touches a pointer."""
    add, other = gpu.kernel("add"), gpu.zeros()
    return {
        "copy": lambda pointer, stream: ok(copy(other, pointer, 1, stream)),
        "memset": lambda pointer, stream: ok(cu.cuMemsetD32Async(pointer, 0, 1, stream)),
        "kernel": lambda pointer, stream: ok(launch(add, stream, cu.CUdeviceptr(int(pointer)), 1)),
    }[request.param]


@pytest.fixture(params=["device", "pinned", "managed"])
def plain(request):
    if request.param == "pinned":
        return ok(cu.cuMemAllocHost(4)), cu.cuMemFreeHost
    return ok(cu.cuMemAlloc(4) if request.param == "device" else cu.cuMemAllocManaged(4, 1)), cu.cuMemFree


def test_free_under_queued_work(gpu, use, plain):
    (pointer, free), stream = plain, gpu.stream()
    gate = gpu.gate(stream)
    use(pointer, stream)
    with expect_violations("freed by cuMemFree"):
        gate.holds_up(lambda: free(pointer))


def test_free_after_work_that_only_happens_to_be_over(gpu, use, plain):
    pointer, free = plain
    use(pointer, gpu.stream())
    time.sleep(0.02)
    with expect_violations("no ordering"):
        ok(free(pointer))


@pytest.mark.parametrize("proof", ["query", "event", "other stream", "context", "host function"])
def test_free_after_any_proof_of_completion_is_clean(gpu, use, proof):
    pointer, stream, other = ok(cu.cuMemAlloc(4)), gpu.stream(), gpu.stream()
    use(pointer, stream)
    if proof == "query":
        eventually(lambda: status(cu.cuStreamQuery(stream)) == "SUCCESS")
    elif proof == "event":
        ok(cu.cuEventSynchronize(gpu.event(stream)))
    elif proof == "other stream":
        ok(cu.cuStreamWaitEvent(other, gpu.event(stream), 0))
        ok(cu.cuStreamSynchronize(other))
    elif proof == "context":
        ok(cu.cuCtxSynchronize())
    else:
        called = Semaphore()
        host_function(stream, Semaphore.POST, called.address)
        eventually(lambda: called.value)
    ok(cu.cuMemFree(pointer))
    assert simcuda.take_violations() == []


def test_free_after_plain_calls_is_clean(gpu):
    pointer, source = ok(cu.cuMemAlloc(4)), np.zeros(1, np.int32)
    ok(cu.cuMemcpyHtoD(pointer, source.ctypes.data, 4))
    ok(cu.cuMemsetD8(pointer, 0, 4))
    ok(cu.cuMemFree(pointer))
    assert simcuda.take_violations() == []


def test_calls_that_name_freed_memory(gpu, plain):
    pointer, free = plain
    ok(free(pointer))
    for call in (lambda: copy(gpu.zeros(), pointer, 1, LEGACY), lambda: free(pointer)):
        with expect_violations("which was freed by cuMemFree"):
            assert status(call()) == "INVALID_VALUE"


def test_kernel_that_touches_freed_memory_or_runs_off_the_end(gpu, plain):
    pointer, free = plain
    with expect_violations("past the end"):
        ok(launch(gpu.kernel("add"), LEGACY, cu.CUdeviceptr(int(pointer)), 1, block=(2, 1, 1)))
        ok(cu.cuCtxSynchronize())
    ok(free(pointer))
    with expect_violations("kernel add reads"):
        ok(launch(gpu.kernel("add"), LEGACY, cu.CUdeviceptr(int(pointer)), 1))
        ok(cu.cuCtxSynchronize())


def test_graph_that_replays_over_freed_memory(gpu, use, plain):
    (pointer, free), stream = plain, gpu.stream()
    executable = gpu.instantiate(gpu.capture(stream, lambda: use(pointer, stream)))
    ok(free(pointer))
    with expect_violations("freed by cuMemFree"):
        ok(cu.cuGraphLaunch(executable, stream))
        ok(cu.cuStreamSynchronize(stream))


@pytest.mark.parametrize("pause", [0, 0.02])
def test_use_not_ordered_after_a_stream_ordered_allocation(gpu, use, pause):
    first, second = gpu.stream(), gpu.stream()
    pointer = gpu.own(cu.cuMemAllocAsync(4, first), cu.cuMemFree)
    time.sleep(pause)
    with expect_violations("not ordered after the allocation"):
        use(pointer, second)
        ok(cu.cuStreamSynchronize(first))
        ok(cu.cuStreamSynchronize(second))


@pytest.mark.parametrize("pause", [0, 0.02])
def test_stream_ordered_free_not_ordered_after_a_use(gpu, use, pause):
    first, second = gpu.stream(), gpu.stream()
    pointer = ok(cu.cuMemAllocAsync(4, first))
    ok(cu.cuStreamSynchronize(first))
    with expect_violations("freed"):
        use(pointer, second)
        time.sleep(pause)
        ok(cu.cuMemFreeAsync(pointer, first))
        ok(cu.cuCtxSynchronize())


def test_order_carries_through_a_chain_of_streams(gpu, use):
    streams = [gpu.stream() for _ in range(100)]
    pointer = ok(cu.cuMemAllocAsync(4, streams[0]))
    for earlier, later in itertools.pairwise(streams):
        use(pointer, earlier)
        ok(cu.cuStreamWaitEvent(later, gpu.event(earlier), 0))
    ok(cu.cuMemFreeAsync(pointer, streams[-1]))
    ok(cu.cuCtxSynchronize())
    assert simcuda.take_violations() == []


def test_graph_allocation_is_unusable_before_a_launch(gpu, use):
    stream, pointers = gpu.stream(), []
    gpu.capture(stream, lambda: pointers.append(ok(cu.cuMemAllocAsync(4, stream))))
    with expect_violations("not yet allocated"):
        use(pointers[0], stream)
        ok(cu.cuStreamSynchronize(stream))


@pytest.mark.parametrize("pause", [0, 0.02])
def test_unloading_a_module_under_its_kernel(gpu, pause):
    module = ok(cu.cuModuleLoadData(gpu.cubin))
    bump = ok(cu.cuModuleGetFunction(module, b"bump"))
    ok(launch(bump, gpu.stream()))
    time.sleep(pause)
    with expect_violations("unloaded"):
        ok(cu.cuModuleUnload(module))
    with expect_violations("destroyed function"):
        assert status(launch(bump, LEGACY)) == "INVALID_HANDLE"


def test_destroyed_handles(gpu):
    stream, event, graph = ok(cu.cuStreamCreate(1)), ok(cu.cuEventCreate(0)), ok(cu.cuGraphCreate(0))
    executable = ok(cu.cuGraphInstantiate(graph, 0))
    for kind, handle, destroy in [
        ("stream", stream, cu.cuStreamDestroy),
        ("event", event, cu.cuEventDestroy),
        ("graph", graph, cu.cuGraphDestroy),
        ("executable", executable, cu.cuGraphExecDestroy),
    ]:
        ok(destroy(handle))
        with expect_violations(f"use of destroyed {kind}"):
            assert status(destroy(handle)) != "SUCCESS"


def test_destroying_the_graph_of_a_capture(gpu):
    stream = gpu.stream()
    ok(cu.cuStreamBeginCapture(stream, RELAXED))
    with expect_violations("still belongs to its capture"):
        cu.cuGraphDestroy(ok(cu.cuStreamGetCaptureInfo(stream))[2])


def test_overlapping_copy_is_rejected_and_one_past_the_end_refused(gpu):
    data = int(gpu.zeros(4))
    with expect_violations("overlap"):
        assert status(copy(data + 4, data, 2, LEGACY)) == "INVALID_VALUE"
    ok(copy(data + 8, data, 2, LEGACY))
    assert status(copy(data, gpu.zeros(8), 5, LEGACY)) == "INVALID_VALUE"


def test_host_function_that_calls_the_driver(gpu):
    stream, query = gpu.stream(), raw("cuStreamQuery", 2000, ctypes.c_void_p)
    with expect_violations("cuStreamQuery: called from a host function"):
        host_function(stream, query, int(stream))
        ok(cu.cuStreamSynchronize(stream))


def test_callback_and_destructor_that_call_the_driver(gpu):
    stream, query, answers = gpu.stream(), raw("cuStreamQuery", 2000, ctypes.c_void_p), []
    callback = StreamCallback(lambda handle, *_: answers.append(status(query(handle))))
    with expect_violations("called from a host function"):
        add_callback(stream, callback)
        ok(cu.cuStreamSynchronize(stream))
    assert answers == ["NOT_PERMITTED"]

    handle, create = ctypes.c_void_p(), raw("cuUserObjectCreate", 11030, *[ctypes.c_void_p] * 5)
    assert create(ctypes.byref(handle), int(stream), query, 1, 1) == 0
    ok(cu.cuUserObjectRelease(cu.CUuserObject(handle.value), 1))
    eventually(lambda: any("or destructor" in violation for violation in simcuda.take_violations()))


def test_copies_in_a_batch_that_depend_on_each_other(gpu):
    first, second, third = (gpu.zeros() for _ in range(3))
    attributes = cu.CUmemcpyAttributes()
    attributes.srcAccessOrder = cu.CUmemcpySrcAccessOrder.CU_MEMCPY_SRC_ACCESS_ORDER_STREAM
    with expect_violations("depend on each other"):
        cu.cuMemcpyBatchAsync([second, third], [first, second], [4, 4], 2, [attributes], [0], 1, gpu.stream())


def test_asking_about_a_pointer_whose_free_is_queued(gpu):
    stream = gpu.stream()
    pointer = ok(cu.cuMemAllocAsync(4, stream))
    gpu.gate(stream)
    ok(cu.cuMemFreeAsync(pointer, stream))
    with expect_violations("freed by cuMemFreeAsync"):
        cu.cuPointerGetAttribute(cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE, pointer)


def test_updating_a_node_that_has_left_its_graph(gpu):
    stream, bump = gpu.stream(), gpu.kernel("bump")
    graph = gpu.capture(stream, lambda: ok(launch(bump, stream)))
    executable, [node] = gpu.instantiate(graph), nodes_of(graph)
    shape = ok(cu.cuGraphKernelNodeGetParams(node))
    ok(cu.cuGraphDestroyNode(node))
    with expect_violations("use of destroyed node"):
        assert status(cu.cuGraphExecKernelNodeSetParams(executable, node, shape)) == "INVALID_VALUE"


@pytest.mark.parametrize("stray", [0, 17, 31])
@pytest.mark.parametrize("index", [-1, 32])
def test_one_stray_lane_of_a_whole_warp(gpu, stray, index):
    source = """extern "C" __global__ void k(int* data, int stray, int index) {
        data[threadIdx.x == stray ? index : int(threadIdx.x)] = 1;
    }"""
    module = gpu.own(cu.cuModuleLoadData(compile_cuda(source, "sm_90")), cu.cuModuleUnload)
    with expect_violations("kernel k writes"):
        ok(
            launch(
                ok(cu.cuModuleGetFunction(module, b"k")),
                LEGACY,
                gpu.zeros(32),
                stray,
                index,
                block=(32, 1, 1),
            )
        )
        ok(cu.cuCtxSynchronize())


def test_any_other_call_fails_by_name(gpu):
    with expect_violations("cuMemAddressReserve"):
        assert status(cu.cuMemAddressReserve(1 << 21, 0, 0, 0)) == "NOT_SUPPORTED"


@pytest.mark.parametrize("size", [4, 1 << 20, 5 << 30])
def test_fresh_memory_is_not_zero(gpu, size):
    device = gpu.own(cu.cuMemAlloc(size), cu.cuMemFree)
    pinned = gpu.own(cu.cuMemAllocHost(size), cu.cuMemFreeHost)
    assert read(int(device) + size - 4) != [0]
    assert ctypes.c_int.from_address(pinned + size - 4).value != 0


def read_device_memory():
    ctypes.string_at(int(Gpu().zeros()), 4)


def read_freed_pinned_memory():
    Gpu()
    address = ok(cu.cuMemAllocHost(4))
    ok(cu.cuMemFreeHost(address))
    ctypes.string_at(address, 4)


@pytest.mark.parametrize("program", [read_device_memory, read_freed_pinned_memory])
def test_host_faults_on_memory_that_is_not_its_own(program):
    assert run_alone(program).returncode == -signal.SIGSEGV
