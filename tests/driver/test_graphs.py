"""Executable graphs, their memory nodes and their user objects."""

import ctypes
import threading
import time

import pytest
from cuda.bindings import driver as cu

from driver.support import (
    PATIENCE,
    RELAXED,
    Arguments,
    Semaphore,
    copy,
    eventually,
    host_function,
    launch,
    nodes_of,
    ok,
    raw,
    read,
    status,
)

Update = cu.CUgraphExecUpdateResult
AUTO_FREE = int(cu.CUgraphInstantiate_flags.CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH)
NO_DESTRUCTOR_SYNC = MOVE = 1
DESTRUCTORS = []  # kept for good, since nothing says when the driver has left one


def run(executable, stream):
    ok(cu.cuGraphLaunch(executable, stream))
    ok(cu.cuStreamSynchronize(stream))


def adding(gpu, stream, data, *amounts):
    add = gpu.kernel("add")
    return gpu.capture(stream, lambda: [ok(launch(add, stream, data, amount)) for amount in amounts])


def update(executable, graph):
    """cuGraphExecUpdate's status and reason; its binding gives no reason with a failure."""
    info = cu.CUgraphExecUpdateResultInfo()
    code = raw("cuGraphExecUpdate", 12000, *[ctypes.c_void_p] * 3)(int(executable), int(graph), info.getPtr())
    return status(code), info.result


def create_user_object(destroyed, flags=NO_DESTRUCTOR_SYNC):
    handle = ctypes.c_void_p()
    create = raw("cuUserObjectCreate", 11030, *[ctypes.c_void_p] * 3, ctypes.c_uint, ctypes.c_uint)
    return status(create(ctypes.byref(handle), destroyed.address, Semaphore.POST, 1, flags)), handle.value


def attach_user_object(graph):
    destroyed = Semaphore()
    created, handle = create_user_object(destroyed)
    assert created == "SUCCESS"
    ok(cu.cuGraphRetainUserObject(graph, cu.CUuserObject(handle), 1, MOVE))
    return destroyed


def survives(destroyed):
    time.sleep(0.02)
    return destroyed.value == 0


def test_instantiate_upload_and_replay(gpu):
    stream, data, called = gpu.stream(), gpu.zeros(), Semaphore()
    add = gpu.kernel("add")
    graph = gpu.capture(
        stream,
        lambda: (ok(launch(add, stream, data, 2)), host_function(stream, Semaphore.POST, called.address)),
    )
    kinds = sorted(ok(cu.cuGraphNodeGetType(node)).name for node in nodes_of(graph))
    assert kinds == ["CU_GRAPH_NODE_TYPE_HOST", "CU_GRAPH_NODE_TYPE_KERNEL"]
    options = cu.CUDA_GRAPH_INSTANTIATE_PARAMS()
    executable = gpu.own(cu.cuGraphInstantiateWithParams(graph, options), cu.cuGraphExecDestroy)
    ok(cu.cuGraphUpload(executable, stream))
    for _ in range(3):
        run(executable, stream)
    assert (read(data), called.value) == ([6], 3)


def test_launches_of_one_executable_are_serialised_across_streams(gpu):
    first, second, data = gpu.stream(), gpu.stream(), gpu.zeros()
    executable = gpu.instantiate(adding(gpu, first, data, 1))
    run(executable, first)
    gate = gpu.gate(first)
    ok(cu.cuGraphLaunch(executable, first))
    ok(cu.cuGraphLaunch(executable, second))
    assert gate.holds_up(lambda: cu.cuStreamSynchronize(second))
    assert read(data) == [3]


def test_destroyed_executable_finishes_its_launch(gpu):
    stream, data = gpu.stream(), gpu.zeros()
    executable = ok(cu.cuGraphInstantiate(adding(gpu, stream, data, 1), 0))
    ok(cu.cuGraphLaunch(executable, stream))
    ok(cu.cuGraphExecDestroy(executable))
    ok(cu.cuStreamSynchronize(stream))
    assert read(data) == [1]


def test_update_affects_only_later_launches(gpu):
    stream, data = gpu.stream(), gpu.zeros()
    executable, newer = gpu.instantiate(adding(gpu, stream, data, 1)), adding(gpu, stream, data, 10)
    ok(cu.cuGraphLaunch(executable, stream))
    assert update(executable, newer) == ("SUCCESS", Update.CU_GRAPH_EXEC_UPDATE_SUCCESS)
    run(executable, stream)
    assert read(data) == [11]


def test_update_needs_the_same_topology_and_node_types(gpu):
    stream, data = gpu.stream(), gpu.zeros()
    executable = gpu.instantiate(adding(gpu, stream, data, 1))
    memset = gpu.capture(stream, lambda: ok(cu.cuMemsetD32Async(data, 0, 1, stream)))
    failure = "GRAPH_EXEC_UPDATE_FAILURE"
    longer = adding(gpu, stream, data, 1, 1)
    assert update(executable, longer) == (failure, Update.CU_GRAPH_EXEC_UPDATE_ERROR_TOPOLOGY_CHANGED)
    assert update(executable, memset) == (failure, Update.CU_GRAPH_EXEC_UPDATE_ERROR_NODE_TYPE_CHANGED)
    run(executable, stream)
    assert read(data) == [1]


def test_update_needs_the_same_order_of_edges(gpu):
    def join(step):
        graph = gpu.own(cu.cuGraphCreate(0), cu.cuGraphDestroy)
        roots = [ok(cu.cuGraphAddEmptyNode(graph, None, 0)) for _ in range(2)]
        ok(cu.cuGraphAddEmptyNode(graph, roots[::step], 2))
        return graph

    executable = gpu.instantiate(join(1))
    assert update(executable, join(1))[0] == "SUCCESS"
    assert update(executable, join(-1))[1] == Update.CU_GRAPH_EXEC_UPDATE_ERROR_TOPOLOGY_CHANGED


def test_update_needs_the_same_kinds_of_memory(gpu):
    stream, target, device, host = gpu.stream(), gpu.zeros(), gpu.zeros(), gpu.pinned(0)
    executable = gpu.instantiate(gpu.capture(stream, lambda: ok(copy(target, device, 1, stream))))
    from_host = gpu.capture(stream, lambda: ok(copy(target, host, 1, stream)))
    assert update(executable, from_host)[0] == "GRAPH_EXEC_UPDATE_FAILURE"


def test_update_needs_memory_from_the_same_context(gpu):
    stream, target, own = gpu.stream(), gpu.zeros(), gpu.zeros()
    gpu.own(cu.cuCtxCreate(None, 0, 0), cu.cuCtxDestroy)
    foreign = ok(cu.cuMemAlloc(4))
    ok(cu.cuCtxPopCurrent())
    executable = gpu.instantiate(gpu.capture(stream, lambda: ok(copy(target, own, 1, stream))))
    from_foreign = gpu.capture(stream, lambda: ok(copy(target, foreign, 1, stream)))
    assert update(executable, from_foreign)[0] == "GRAPH_EXEC_UPDATE_FAILURE"


@pytest.mark.unconfirmed
def test_update_cannot_resize_a_memset(gpu):
    stream, data = gpu.stream(), gpu.zeros(1 << 20)
    executable = gpu.instantiate(gpu.capture(stream, lambda: ok(cu.cuMemsetD8Async(data, 0, 4, stream))))
    larger = gpu.capture(stream, lambda: ok(cu.cuMemsetD8Async(data, 0, (4 << 20) - 1, stream)))
    assert update(executable, larger)[0] == "GRAPH_EXEC_UPDATE_FAILURE"


def test_kernel_node_parameters_change_only_for_later_launches(gpu):
    stream, old, new = gpu.stream(), gpu.zeros(), gpu.zeros()
    graph = adding(gpu, stream, old, 1)
    [node], executable = nodes_of(graph), gpu.instantiate(graph)
    shape = ok(cu.cuGraphKernelNodeGetParams(node))
    assert (int(shape.func), shape.gridDimX) == (int(gpu.kernel("add")), 1)
    ok(cu.cuGraphLaunch(executable, stream))
    arguments = Arguments(new, 5)
    shape.kernelParams = arguments.address
    ok(cu.cuGraphExecKernelNodeSetParams(executable, node, shape))
    run(executable, stream)
    assert read(old) + read(new) == [1, 5]


def allocating(gpu, stream):
    pointers = []

    def work():
        pointers.append(ok(cu.cuMemAllocAsync(4, stream)))
        ok(cu.cuMemsetD32Async(pointers[0], 9, 1, stream))

    return gpu.capture(stream, work), pointers[0]


def test_graph_allocation_must_be_freed_before_a_relaunch(gpu):
    stream = gpu.stream()
    graph, data = allocating(gpu, stream)
    executable = gpu.instantiate(graph)
    for free in (cu.cuMemFree, lambda pointer: cu.cuMemFreeAsync(pointer, stream)):
        run(executable, stream)
        assert read(data) == [9]
        assert status(cu.cuGraphLaunch(executable, stream)) == "INVALID_VALUE"
        ok(free(data))


def test_auto_free_allows_a_relaunch_and_the_allocation_outlives_the_executable(gpu):
    stream = gpu.stream()
    graph, data = allocating(gpu, stream)
    executable = ok(cu.cuGraphInstantiate(graph, AUTO_FREE))
    run(executable, stream)
    run(executable, stream)
    ok(cu.cuGraphExecDestroy(executable))
    assert read(data) == [9]
    ok(cu.cuMemFree(data))


def test_graph_memory_is_cached_until_a_trim(gpu):
    def reserved():
        attribute = cu.CUgraphMem_attribute.CU_GRAPH_MEM_ATTR_RESERVED_MEM_CURRENT
        return int(ok(cu.cuDeviceGetGraphMemAttribute(0, attribute)))

    stream = gpu.stream()
    graph = gpu.capture(
        stream, lambda: ok(cu.cuMemFreeAsync(ok(cu.cuMemAllocAsync(1 << 20, stream)), stream))
    )
    executable = gpu.instantiate(graph)
    run(executable, stream)
    run(executable, stream)
    cached = reserved()
    ok(cu.cuDeviceGraphMemTrim(0))
    assert reserved() < cached


def test_captured_free_takes_only_graph_allocations(gpu):
    stream = gpu.stream()
    data = gpu.own(cu.cuMemAllocAsync(4, stream), cu.cuMemFree)
    ok(cu.cuStreamBeginCapture(stream, RELAXED))
    assert status(cu.cuMemFreeAsync(data, stream)) == "INVALID_VALUE"


def test_graph_with_memory_nodes_is_restricted(gpu):
    graph, _ = allocating(gpu, gpu.stream())
    first = ok(cu.cuGraphInstantiate(graph, 0))
    assert status(cu.cuGraphInstantiate(graph, 0)) != "SUCCESS"
    assert status(cu.cuGraphClone(graph)) != "SUCCESS"
    assert status(cu.cuGraphDestroyNode(nodes_of(graph)[0])) != "SUCCESS"
    ok(cu.cuGraphExecDestroy(first))
    gpu.instantiate(graph)


def test_user_object_needs_its_flag(gpu):
    assert create_user_object(Semaphore(), flags=0)[0] == "INVALID_VALUE"


def test_destructor_runs_on_another_thread_and_no_sync_waits_for_it(gpu):
    threads, leave, left = [], threading.Event(), []

    def destroy(_):
        threads.append(threading.get_ident())
        left.append(leave.wait(PATIENCE))

    DESTRUCTORS.append(ctypes.CFUNCTYPE(None, ctypes.c_void_p)(destroy))
    handle = ctypes.c_void_p()
    create = raw("cuUserObjectCreate", 11030, *[ctypes.c_void_p] * 3, ctypes.c_uint, ctypes.c_uint)
    assert create(ctypes.byref(handle), None, DESTRUCTORS[-1], 1, NO_DESTRUCTOR_SYNC) == 0
    ok(cu.cuUserObjectRelease(cu.CUuserObject(handle.value), 1))
    eventually(lambda: threads)
    ok(cu.cuCtxSynchronize())
    leave.set()
    eventually(lambda: left)
    assert left == [True]
    assert threads != [threading.get_ident()]


def test_clones_executables_and_launches_keep_a_user_object(gpu):
    stream = gpu.stream()
    graph = ok(cu.cuGraphClone(adding(gpu, stream, gpu.zeros(), 1)))
    destroyed = attach_user_object(graph)
    clone = ok(cu.cuGraphClone(graph))
    ok(cu.cuGraphDestroy(graph))
    assert survives(destroyed)
    executable = ok(cu.cuGraphInstantiate(clone, 0))
    ok(cu.cuGraphDestroy(clone))
    assert survives(destroyed)
    run(executable, stream)
    gate = gpu.gate(stream)
    ok(cu.cuGraphLaunch(executable, stream))
    ok(cu.cuGraphExecDestroy(executable))
    assert survives(destroyed)
    gate.open()
    ok(cu.cuCtxSynchronize())
    eventually(lambda: destroyed.value == 1)


def test_update_replaces_user_objects(gpu):
    stream = gpu.stream()
    plain = adding(gpu, stream, gpu.zeros(), 1)
    old, new = ok(cu.cuGraphClone(plain)), ok(cu.cuGraphClone(plain))
    old_destroyed, new_destroyed = attach_user_object(old), attach_user_object(new)
    executable = gpu.instantiate(old)
    assert update(executable, new)[0] == "SUCCESS"
    ok(cu.cuGraphDestroy(old))
    ok(cu.cuGraphDestroy(new))
    run(executable, stream)
    eventually(lambda: old_destroyed.value == 1)
    assert survives(new_destroyed)
