"""Cluster, cooperative and programmatic dependent launches: what runs, what is refused, and captures."""

import contextlib
import functools
import pickle
import re
from pathlib import Path

import numpy as np
import pytest

import rtcore as rt
import simcuda
from conformance.support import isolated, kernels, needs_simulator, replay

SOURCE = Path(__file__).with_name("kernels") / "launch_options.cu"
MANUAL = Path(__file__).parents[2] / "docs/launch-options.md"


@functools.cache
def option_kernels(gpu):
    module = gpu.compile(SOURCE)
    return {name: module[name] for name in module}


@pytest.fixture
def kernel(cuda):
    return option_kernels(cuda)


@pytest.fixture
def hopper(cuda):
    if cuda.attributes.compute_version < (9, 0):
        pytest.skip("needs a GPU of compute capability 9.0")


@pytest.fixture
def stream(cuda):
    with contextlib.closing(cuda.stream()) as made:
        yield made
        made.synchronize()


@pytest.fixture(params=["eager", "captured"])
def queued(request, stream):
    """A block whose work has been done once by its end, directly or as a graph."""

    @contextlib.contextmanager
    def block():
        with stream.capture() if request.param == "captured" else contextlib.nullcontext() as graph:
            yield stream
        if graph is not None:
            replay(graph, stream)
        stream.synchronize()

    return block


@contextlib.contextmanager
def refused(error, message):
    """Nothing may reach the driver."""
    counting = simcuda.counting_calls() if simcuda.active() else contextlib.nullcontext({})
    with counting as calls, pytest.raises(error, match=message):
        yield
    assert not [name for name in calls if "Launch" in name]


def test_blocks_know_their_place_in_a_cluster(cuda, kernel, hopper, queued):
    out = cuda.zeros((2, 4), "int32")
    with queued() as s:
        s.launch(kernel["place"], (4, 2), 1, out, cluster=(2, 2))
    assert out.numpy().tolist() == [[400, 401, 400, 401], [402, 403, 402, 403]]


@pytest.mark.parametrize("cluster", [None, 2, (2, 1, 1)])
def test_a_compiled_cluster_applies(cuda, kernel, hopper, queued, cluster):
    out = cuda.zeros(4, "int32")
    with queued() as s:
        s.launch(kernel["paired"], 4, 1, out, cluster=cluster)
    assert out.numpy().tolist() == [200, 201, 200, 201]


def test_a_foreign_binarys_cluster_comes_from_the_driver(cuda, hopper, stream):
    paired, out = cuda.load(cuda.compiler.compile(SOURCE).binary)["paired"], cuda.zeros(4, "int32")
    with refused(ValueError, "multiple of the cluster"):
        stream.launch(paired, 3, 1, out)


@needs_simulator
def test_a_cluster_of_sixteen_is_allowed_where_it_fits(cuda, kernel, queued):
    out = cuda.zeros(16, "int32")
    with queued() as s:
        s.launch(kernel["place"], 16, 1, out, cluster=16)
    assert out.numpy().tolist() == list(range(1600, 1616))


def test_a_cooperative_grid_meets(cuda, kernel, queued):
    data = cuda.zeros(8, "int32")
    with queued() as s:
        s.launch(kernel["meet"], 4, 64, data, cooperative=True)
    assert data.numpy().tolist() == [1, 2, 3, 4, 4, 3, 2, 1]


def test_a_dependent_launch_follows_a_kernel_or_any_other_work(cuda, kernel, hopper, queued):
    data, add = cuda.zeros(1, "int32"), kernels(cuda)["add"]
    with queued() as s:
        s.fill(data, 1)
        s.launch(kernel["twice_after"], 1, 1, data, pdl=True)
        s.launch(add, 1, 1, data, 3)
        s.launch(kernel["twice_after"], 1, 1, data, pdl=True)
    assert data.numpy().tolist() == [10]


def test_a_graph_with_a_programmatic_edge_is_listed_copied_and_updated(cuda, kernel, hopper, stream):
    data, add = cuda.zeros(1, "int32"), kernels(cuda)["add"]

    def capture(amount):
        with stream.capture() as graph:
            stream.launch(add, 1, 1, data, amount)
            stream.launch(kernel["twice_after"], 1, 1, data, pdl=True)
        return graph

    graph, other = capture(1), capture(5)
    copy = rt.Graph.adopt(cuda, other.handle, keep=[other])
    assert [(len(each.nodes), each.to_dot().count("->")) for each in (graph, copy)] == [(2, 1)] * 2
    executable = graph.instantiate()
    executable.update(copy)
    executable.launch(stream)
    stream.synchronize()
    assert data.numpy().tolist() == [10]


def test_a_new_grid_keeps_the_options_and_is_checked_against_them(cuda, kernel, hopper, stream):
    places, met = cuda.zeros(4, "int32"), cuda.zeros(6, "int32")
    clusters, blocks = rt.Parameter(2), rt.Parameter(1)
    with stream.capture() as graph:
        stream.launch(kernel["place"], clusters, 1, places, cluster=2)
        stream.launch(kernel["meet"], blocks, 32, met, cooperative=True)
    executable = graph.instantiate()
    executable.set(clusters, 4)
    executable.set(blocks, 3)
    with refused(ValueError, "multiple of the cluster"):
        executable.set(clusters, 3)
    with refused(ValueError, "resident"):
        executable.set(blocks, 1 << 20)
    executable.launch(stream)
    stream.synchronize()
    assert (places.numpy().tolist(), met.numpy().tolist()) == ([200, 201] * 2, [1, 2, 3, 3, 2, 1])


REFUSALS = {
    "ragged grid": ("place", 3, {"cluster": 2}, ValueError, r"\(3, 1, 1\).*multiple of the cluster"),
    "ragged in y": ("place", (2, 3), {"cluster": (2, 2)}, ValueError, "multiple of the cluster"),
    "ragged for the compiled one": ("paired", 3, {}, ValueError, "multiple of the cluster"),
    "not the compiled one": ("paired", 4, {"cluster": 4}, ValueError, r"compiled for a cluster of \(2"),
    "huge cluster": ("place", 64, {"cluster": 64}, ValueError, "not even one cluster"),
    "over the launch bounds": ("bounded", 4, {"cluster": 4}, ValueError, "not even one cluster"),
    "empty cluster": ("place", 2, {"cluster": 0}, ValueError, "cluster"),
    "four axes": ("place", 2, {"cluster": (1, 1, 1, 1)}, ValueError, "cluster"),
    "float cluster": ("place", 2, {"cluster": 2.0}, TypeError, "cluster"),
    "huge cooperative grid": ("meet", 1 << 20, {"cooperative": True}, ValueError, "resident"),
    "barrier in a plain launch": ("meet", 2, {}, ValueError, "cooperative=True"),
    "text for a flag": ("place", 2, {"pdl": "no"}, TypeError, "pdl"),
}


def test_refusals_leave_the_stream_and_its_capture_usable(cuda, kernel, hopper, queued):
    out = cuda.zeros(2, "int32")
    with queued() as s:
        for name, grid, options, error, message in REFUSALS.values():
            with refused(error, message):
                s.launch(kernel[name], grid, 1, *[out] * len(kernel[name].signature), **options)
        s.launch(kernel["place"], 0, 1, out, cluster=2, cooperative=True)
        s.launch(kernel["place"], 2, 1, out, cluster=2)
    assert out.numpy().tolist() == [200, 201]


@needs_simulator
def test_the_largest_cooperative_grid_depends_on_the_block_and_its_shared_memory(cuda, kernel, stream):
    count = cuda.attributes.multiprocessor_count
    for each, block, shared in ((2, 1024, 0), (1, 32, 200 << 10)):
        with refused(ValueError, f"holds {each * count} blocks"):
            stream.launch(kernel["plain"], each * count + 1, block, shared=shared, cooperative=True)
        stream.launch(kernel["plain"], each * count, block, shared=shared, cooperative=True)


@isolated
def test_the_fault_of_a_barrier_that_only_some_paths_reach_suggests_a_cooperative_launch(cuda):
    s, meet_if = cuda.stream(), option_kernels(cuda)["meet_if"]
    s.launch(meet_if, 2, 32, 0)
    s.launch(meet_if, 2, 32, 1, cooperative=True)
    s.synchronize()
    s.launch(meet_if, 2, 32, 1)
    with pytest.raises(rt.DeviceFaultError, match=r"cooperative=True.*meet_if"):
        s.synchronize()


def check_lacks_clusters_and_tensor_maps(dev, s, data):
    with refused(rt.UnsupportedError, "cluster"):
        s.launch(kernels(dev)["add"], 2, 1, data, 1, cluster=2)
    with refused(rt.UnsupportedError, "tensor"):
        dev.tensor_map(data, 4)


@needs_simulator
@isolated(SIMCUDA_ARCH=86)
def test_an_older_gpu_has_cooperative_launches_alone(cuda):
    s, data, add = cuda.stream(), cuda.zeros(4, "int32"), kernels(cuda)["add"]
    check_lacks_clusters_and_tensor_maps(cuda, s, data)
    with refused(rt.UnsupportedError, "programmatic"):
        s.launch(add, 1, 1, data, 1, pdl=True)
    s.launch(add, 4, 1, data, 1, cooperative=True)
    assert data.numpy().tolist() == [1] * 4


HOPPER_CODE = {
    "cluster attribute": "__global__ void __cluster_dims__(2, 1, 1) k() {}",
    "cluster intrinsic": "__global__ void k(int* x) { *x = __clusterRelativeBlockRank(); }",
    "cluster group": "#include <cooperative_groups.h>\n"
    "__global__ void k() { cooperative_groups::this_cluster(); }",
    "cluster barrier": '__global__ void k() { asm volatile("barrier.cluster.arrive;"); }',
    "TMA": '__global__ void k() { asm volatile("cp.async.bulk.commit_group;"); }',
}


@pytest.mark.parametrize("arch", ["cpu", "sm_86"])
@pytest.mark.parametrize("feature", HOPPER_CODE)
def test_code_for_a_missing_feature_is_both_unsupported_and_a_compile_error(arch, feature):
    with pytest.raises(rt.UnsupportedError, match=r"clusters|TMA") as caught:
        rt.Compiler(arch).compile(HOPPER_CODE[feature], frontend="nvrtc")
    copy = pickle.loads(pickle.dumps(caught.value))
    assert isinstance(copy, rt.CompileError) and isinstance(copy, rt.UnsupportedError) and "error" in copy.log


def test_a_whole_file_with_clusters_is_unsupported_on_the_cpu(cpu):
    with pytest.raises(rt.UnsupportedError, match="compiled for the CPU device"):
        cpu.compile(HOPPER_CODE["cluster intrinsic"] + "\nint main() { k<<<2, 1>>>(0); }")


@pytest.mark.parametrize(("arch", "call"), [("sm_90", "__clusterRank"), ("cpu", "rank")])
def test_a_mistake_is_not_called_unsupported(arch, call):
    with pytest.raises(rt.CompileError) as caught:
        rt.Compiler(arch).compile(f"__global__ void k() {{ {call}(); }}", frontend="nvrtc")
    assert not isinstance(caught.value, rt.UnsupportedError)


def test_the_cpu_runs_a_dependent_launch_in_order_and_lacks_the_rest(cpu):
    s, data, add = cpu.stream(), cpu.zeros(4, "int32"), kernels(cpu)["add"]
    check_lacks_clusters_and_tensor_maps(cpu, s, data)
    with refused(rt.UnsupportedError, "cooperative"):
        s.launch(add, 1, 1, data, 1, cooperative=True)
    with s.capture() as graph:
        s.launch(kernels(cpu)["twice"], 1, 2, data[:2], data[2:], pdl=True)
    s.launch(add, 1, 2, data, 3, pdl=True)
    replay(graph, s)
    assert data.numpy().tolist() == [3, 3, 6, 6]


@needs_simulator
def test_options_cost_no_driver_call_but_the_launch(cuda, kernel, stream):
    def calls_of(**options):
        stream.launch(kernel["plain"], 2, 1, **options)
        with simcuda.counting_calls() as calls:
            stream.launch(kernel["plain"], 2, 1, **options)
        return {name for name in calls if re.search("Launch|Occupancy|Attribute", name)}

    assert calls_of() == calls_of(cluster=None, cooperative=False, pdl=False) == {"cuLaunchKernel"}
    assert calls_of(cluster=2, cooperative=True, pdl=True) == {"cuLaunchKernelEx"}


@needs_simulator
def test_the_driver_gets_what_cuda_core_gives_it(cuda, stream):
    from cuda import core

    program, out = cuda.compiler.compile(SOURCE), cuda.zeros(64, "int32")
    ours, theirs = (
        option_kernels(cuda)["place"],
        core.ObjectCode.from_cubin(program.binary).get_kernel("place"),
    )
    core.Device(cuda.index).set_current()
    their_stream = core.Stream.from_handle(stream.handle)
    for cluster, cooperative, pdl in [
        *[(cluster, False, pdl) for cluster in (None, (2, 1, 1), (2, 2, 2)) for pdl in (False, True)],
        (None, True, False),
        (None, True, True),
        ((2, 1, 1), True, False),
    ]:
        # Its grid counts clusters, and ours counts blocks.
        grid = (3, 2, 1)
        blocks = tuple(np.multiply(grid, cluster or 1).tolist())
        config = core.LaunchConfig(grid, cluster, (4, 2), 32, cooperative, pdl)
        with simcuda.recording_launches() as launches:
            stream.launch(
                ours, blocks, (4, 2), out, shared=32, cluster=cluster, cooperative=cooperative, pdl=pdl
            )
            core.launch(their_stream, config, theirs, np.uint64(out.ptr))
        assert launches[0] == launches[1]
        assert launches[0][1:7] == (blocks, (4, 2, 1), cluster, 32, cooperative, pdl)
    stream.synchronize()


def test_the_manuals_examples_run(hopper):
    """They are marked as untested there only because the CPU device cannot run them."""
    blocks = re.findall(
        r"^```python untested\n(.*?)^```", MANUAL.read_text("utf-8"), re.MULTILINE | re.DOTALL
    )
    assert len(blocks) >= 4
    exec("\n".join(blocks), {})
