"""Cluster, cooperative and programmatic dependent launches, and the graphs that they make."""

import functools

import pytest
from cuda.bindings import driver as cu

from driver.support import (
    THREAD_LOCAL,
    Arguments,
    compile_cuda,
    configure,
    launch_ex,
    nodes_of,
    ok,
    read,
    status,
)

SOURCE = r"""
extern "C" __global__ void add(int* data, int n) { atomicAdd(data, n); }
extern "C" __global__ void meet(volatile int* data) {
    data[blockIdx.x] = blockIdx.x + 1;
    int opposite;
    while (!(opposite = data[gridDim.x - 1 - blockIdx.x])) {}
    data[gridDim.x + blockIdx.x] = opposite;
}
#if __CUDA_ARCH__ >= 900
extern "C" __global__ void rank(int* out) {
    out[blockIdx.y * gridDim.x + blockIdx.x] = 10 * __clusterSizeInBlocks() + __clusterRelativeBlockRank();
}
extern "C" __global__ void __cluster_dims__(2) paired() {}
extern "C" __global__ void __launch_bounds__(32, 1, 2) bounded() {}
extern "C" __global__ void twice(int* data) {
    asm volatile("griddepcontrol.wait;" ::: "memory");
    *data *= 2;
}
#endif
"""
FUNCTION = cu.CUfunction_attribute


@pytest.fixture
def kernel(gpu):
    cubin = compile_cuda(SOURCE, f"sm_{gpu.architecture}")
    module = gpu.own(cu.cuModuleLoadData(cubin), cu.cuModuleUnload)
    return functools.cache(lambda name: ok(cu.cuModuleGetFunction(module, name.encode())))


@pytest.fixture
def hopper(gpu):
    if gpu.architecture < 90:
        pytest.skip("needs a GPU of compute capability 9.0")


def finish(stream, data, count=1):
    ok(cu.cuStreamSynchronize(stream))
    return read(data, count)


def test_clusters_and_tensor_maps_come_with_compute_capability_9(gpu):
    assert gpu.attribute("CLUSTER_LAUNCH") == (gpu.architecture >= 90)
    assert gpu.attribute("TENSOR_MAP_ACCESS_SUPPORTED") == (gpu.architecture >= 90)


def test_the_grid_counts_blocks_and_is_a_multiple_of_the_cluster(gpu, kernel, hopper):
    stream, out = gpu.stream(), gpu.zeros(8)
    assert status(launch_ex(kernel("rank"), stream, (3, 2), out, cluster=(2, 2))) != "SUCCESS"
    ok(launch_ex(kernel("rank"), stream, (4, 2), out, cluster=(2, 2)))
    assert finish(stream, out, 8) == [40, 41, 40, 41, 42, 43, 42, 43]


def test_a_compiled_cluster_shows_in_the_attributes_and_binds_the_launch(gpu, kernel, hopper):
    def required(name):
        axes = ("WIDTH", "HEIGHT", "DEPTH")
        which = [getattr(FUNCTION, f"CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_{axis}") for axis in axes]
        return [ok(cu.cuFuncGetAttribute(attribute, kernel(name))) for attribute in which]

    stream = gpu.stream()
    assert (required("paired"), required("add")) == ([2, 1, 1], [0, 0, 0])
    ok(launch_ex(kernel("paired"), stream, (4,)))
    ok(launch_ex(kernel("paired"), stream, (4,), cluster=(2,)))
    assert status(launch_ex(kernel("paired"), stream, (3,))) != "SUCCESS"
    assert status(launch_ex(kernel("paired"), stream, (4,), cluster=(4,))) != "SUCCESS"
    assert status(launch_ex(kernel("bounded"), stream, (4,), cluster=(4,))) != "SUCCESS"


def clusters_that_fit(function, blocks, **options):
    return cu.cuOccupancyMaxActiveClusters(function, configure(0, (blocks,), cluster=(blocks,), **options))


def test_the_occupancy_of_clusters_needs_a_cluster(kernel, hopper):
    assert ok(clusters_that_fit(kernel("add"), 2)) > ok(clusters_that_fit(kernel("add"), 8)) > 0
    assert ok(cu.cuOccupancyMaxActiveClusters(kernel("paired"), configure(0, (2,)))) > 0
    assert status(cu.cuOccupancyMaxActiveClusters(kernel("add"), configure(0, (2,)))) != "SUCCESS"


@pytest.mark.unconfirmed
def test_a_cluster_of_more_than_eight_blocks_needs_permission(kernel, hopper):
    add = kernel("add")
    assert status(clusters_that_fit(add, 16)) == "INVALID_CLUSTER_SIZE"
    ok(cu.cuFuncSetAttribute(add, FUNCTION.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1))
    assert ok(clusters_that_fit(add, 16)) > 0
    assert status(clusters_that_fit(add, 32)) == "INVALID_CLUSTER_SIZE"


def test_a_cooperative_grid_meets_and_must_be_resident(gpu, kernel):
    stream, data = gpu.stream(), gpu.zeros(6)
    resident = ok(cu.cuOccupancyMaxActiveBlocksPerMultiprocessor(kernel("meet"), 64, 0))
    too_many = resident * gpu.attribute("MULTIPROCESSOR_COUNT") + 1
    refused = launch_ex(kernel("meet"), stream, (too_many,), data, block=64, cooperative=True)
    assert status(refused) == "COOPERATIVE_LAUNCH_TOO_LARGE"
    ok(launch_ex(kernel("meet"), stream, (3,), data, block=64, cooperative=True))
    assert finish(stream, data, 6) == [1, 2, 3, 3, 2, 1]


def test_a_dependent_launch_is_captured_as_a_programmatic_edge(gpu, kernel, hopper):
    stream, data = gpu.stream(), gpu.zeros()
    add, twice = kernel("add"), kernel("twice")
    ok(cu.cuStreamBeginCapture(stream, THREAD_LOCAL))
    ok(launch_ex(add, stream, (1,), data, 3))
    ok(launch_ex(twice, stream, (1,), data, pdl=True))
    *_, tail, _, count = ok(cu.cuStreamGetCaptureInfo(stream))
    graph = gpu.own(cu.cuStreamEndCapture(stream), cu.cuGraphDestroy)
    clone = gpu.own(cu.cuGraphClone(graph), cu.cuGraphDestroy)
    assert (count, int(tail[0])) == (1, int(ok(cu.cuGraphGetEdges(graph, 1))[1][0]))
    for each in (graph, clone):
        (edge,) = ok(cu.cuGraphGetEdges(each, 1))[2]
        assert (edge.type, edge.from_port) == (1, 1)
    executable = gpu.instantiate(graph)
    ok(cu.cuGraphExecUpdate(executable, clone))
    ok(cu.cuGraphLaunch(executable, stream))
    assert finish(stream, data) == [6]


def test_new_parameters_leave_a_nodes_cluster_as_it_is(gpu, kernel, hopper):
    stream, first, second, rank = gpu.stream(), gpu.zeros(2), gpu.zeros(4), kernel("rank")
    graph = gpu.capture(stream, lambda: ok(launch_ex(rank, stream, (2,), first, cluster=(2,))))
    (node,), executable, arguments = nodes_of(graph), gpu.instantiate(graph), Arguments(second)
    assert (
        ok(
            cu.cuGraphKernelNodeGetAttribute(
                node, cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
            )
        ).clusterDim.x
        == 2
    )
    shape = cu.CUDA_KERNEL_NODE_PARAMS()
    shape.func, shape.kernelParams, shape.gridDimX = rank, arguments.address, 4
    shape.gridDimY = shape.gridDimZ = shape.blockDimX = shape.blockDimY = shape.blockDimZ = 1
    ok(cu.cuGraphExecKernelNodeSetParams(executable, node, shape))
    ok(cu.cuGraphLaunch(executable, stream))
    assert finish(stream, second, 4) == [20, 21, 20, 21]


def test_an_update_cannot_make_a_node_cooperative(gpu, kernel):
    stream, data, add = gpu.stream(), gpu.zeros(), kernel("add")
    plain = gpu.capture(stream, lambda: ok(launch_ex(add, stream, (1,), data, 1)))
    cooperative = gpu.capture(stream, lambda: ok(launch_ex(add, stream, (1,), data, 1, cooperative=True)))
    assert status(cu.cuGraphExecUpdate(gpu.instantiate(plain), cooperative)) == "GRAPH_EXEC_UPDATE_FAILURE"
