"""rtcore beside PyTorch. That needs the CUDA runtime, which refuses the simulated driver.

Each PyTorch operation runs once before a stream is stalled, as loading its kernel may wait for the device.
"""

import asyncio
import weakref

import numpy as np
import pytest

import rtcore as rt
import simcuda
from conformance.peers import counting, stays_false
from conformance.support import Gate, eventually, kernels, on_thread, program, replay, second_gpu


@pytest.fixture(scope="module")
def torch():
    if simcuda.active() or not rt.devices("cuda"):
        pytest.skip("needs a real GPU")
    module = pytest.importorskip("torch", reason="needs PyTorch, and a GPU for it")
    module.ones(4, dtype=module.int32, device="cuda").add_(1).mul_(2).fill_(0)
    module.cuda.synchronize()
    return module


@pytest.fixture
def gpu(torch):
    return rt.device("cuda:0")


@pytest.fixture
def tensor(torch):
    values = torch.arange(4, dtype=torch.int32, device="cuda")
    torch.cuda.synchronize()
    return values


@pytest.mark.parametrize("dtype", ["bool", "int64", "float16", "bfloat16", "float32", "complex64"])
def test_memory_is_shared_both_ways(torch, gpu, dtype):
    if dtype == "bfloat16":
        pytest.importorskip("ml_dtypes")
    theirs = torch.arange(6, device="cuda").reshape(2, 3).to(getattr(torch, dtype))[1:]
    buffer = rt.from_dlpack(theirs)
    assert (buffer.ptr, buffer.device, buffer.dtype.name) == (theirs.data_ptr(), gpu, dtype)
    np.testing.assert_array_equal(buffer.numpy(), np.array([[3, 4, 5]]).astype(buffer.dtype), strict=True)
    back = torch.from_dlpack(buffer)
    assert back.data_ptr() == buffer.ptr
    assert torch.equal(back, theirs)


def test_empty_tensors_go_both_ways(torch, gpu):
    assert rt.from_dlpack(torch.empty((0, 3), device="cuda")).shape == (0, 3)
    assert torch.from_dlpack(gpu.empty((0, 3), "float32")).shape == (0, 3)


@pytest.mark.parametrize("on_default", [True, False])
def test_pytorchs_stream_waits_for_an_exported_buffer(torch, gpu, on_default):
    buffer, s = counting(gpu), gpu.stream()
    stream = torch.cuda.default_stream() if on_default else torch.cuda.Stream()
    with torch.cuda.stream(stream):
        with Gate(s):
            s.fill(buffer, 5)
            theirs = torch.from_dlpack(buffer).add_(1)
            buffer.close()
            assert stays_false(stream.query)
        assert theirs.tolist() == [6] * 4


@pytest.mark.parametrize("on_default", [True, False])
def test_a_launch_waits_for_a_tensors_work_and_holds_it(torch, gpu, on_default):
    s, result = gpu.stream(), counting(gpu)
    stream = torch.cuda.default_stream() if on_default else torch.cuda.Stream()
    wrapper = gpu.wrap_stream(stream.cuda_stream)
    with torch.cuda.stream(stream):
        source = torch.empty(4, dtype=torch.int32, device="cuda")
        address = source.data_ptr()
        with Gate(wrapper):
            s.launch(kernels(gpu)["twice"], 1, 4, source.fill_(3), result)
            del source
            assert torch.empty(4, dtype=torch.int32, device="cuda").data_ptr() != address
            assert stays_false(s.query)
    wrapper.close()
    assert result.numpy().tolist() == [6] * 4


def test_the_array_interface_gives_a_tensor(torch, gpu):
    buffer = counting(gpu)
    theirs = torch.as_tensor(buffer, device="cuda")
    assert (theirs.data_ptr(), theirs.tolist()) == (buffer.ptr, [0, 1, 2, 3])


def test_host_tensors_as_arguments(torch, gpu):
    s, pinned = gpu.stream(), torch.ones(4, dtype=torch.int32).pin_memory()
    s.launch(kernels(gpu)["add"], 1, 4, pinned, 2)
    s.synchronize()
    assert pinned.tolist() == [3] * 4
    assert gpu.upload(torch.arange(6).reshape(2, 3).T).numpy().tolist() == [[0, 3], [1, 4], [2, 5]]


def test_views_and_parameters(torch, gpu):
    matrix = torch.arange(6.0, device="cuda").reshape(2, 3)
    assert rt.from_dlpack(matrix.T).numpy().tolist() == matrix.T.tolist()
    gpu.stream().fill(matrix[:, 1], -1)
    assert matrix.tolist() == [[0, -1, 2], [3, -1, 5]]
    assert rt.from_dlpack(torch.nn.Parameter(matrix)).readonly


@pytest.mark.parametrize("on_default", [True, False])
def test_pytorchs_later_work_waits_for_a_launch_on_its_tensor(torch, gpu, tensor, on_default):
    s, theirs = gpu.stream(), torch.cuda.default_stream() if on_default else torch.cuda.Stream()
    with torch.cuda.stream(theirs), Gate(s):
        tensor.add_(1)
        s.launch(kernels(gpu)["add"], 1, 4, tensor, 10)
        tensor.mul_(2)
        assert stays_false(theirs.query)
    theirs.synchronize()
    assert tensor.tolist() == [22, 24, 26, 28]


def test_a_pinned_buffer_becomes_a_tensor_and_comes_back_pinned(torch, gpu):
    shared = torch.from_dlpack(gpu.pinned(4, "int32"))
    assert shared.is_pinned() and rt.from_dlpack(shared).__dlpack_device__() == (3, 0)


def test_a_tensor_of_another_gpu_is_imported_from_any_thread(torch):
    other = second_gpu()
    buffer = on_thread(rt.from_dlpack, torch.ones(2, device="cuda:1"))
    assert (buffer.device, buffer.numpy().tolist()) == (other, [1, 1])
    with other:
        assert torch.cuda.current_device() == 1


def test_a_stream_is_wrapped_by_its_protocol(torch, gpu):
    stream = torch.cuda.Stream(priority=-1)
    if not hasattr(stream, "__cuda_stream__"):
        pytest.skip("this PyTorch's GPU streams have no __cuda_stream__")
    s = gpu.wrap_stream(stream)
    assert (s.handle, s.priority) == (stream.cuda_stream, -1)
    s.close()


def test_await_covers_pytorchs_work_on_rtcores_stream(torch, gpu, tensor):
    s, result = gpu.stream(), gpu.pinned(4, "int32")

    async def main():
        with torch.cuda.stream(torch.cuda.ExternalStream(s.handle)), Gate(s):
            tensor.add_(1)
            s.launch(kernels(gpu)["twice"], 1, 4, tensor, result)
            tensor.fill_(9)
            task = asyncio.ensure_future(s)
            await asyncio.sleep(0.02)
            assert not task.done()
        await task

    asyncio.run(main())
    assert (result.array.tolist(), tensor.tolist()) == ([2, 4, 6, 8], [9] * 4)


def test_pytorchs_work_in_rtcores_capture(torch, gpu, tensor):
    s = gpu.stream()
    with torch.cuda.stream(torch.cuda.ExternalStream(s.handle)), s.capture(keep=[tensor]) as graph:
        tensor.mul_(2)
        s.launch(kernels(gpu)["add"], 1, 4, tensor, 1)
    assert [node.kind for node in graph.nodes] == ["kernel", "kernel"]
    replay(graph, s, 2)
    assert tensor.tolist() == [3, 7, 11, 15]


def test_pytorchs_graph_owns_rtcores_launch(torch, gpu, tensor):
    s, graph, source = gpu.stream(), torch.cuda.CUDAGraph(), counting(gpu)
    twice, owner = gpu.load(program(gpu))["twice"], {source}
    alive, source = weakref.ref(owner), gpu.wrap(source.ptr, 4, "int32", owner=owner)
    with torch.cuda.graph(graph, stream=torch.cuda.ExternalStream(s.handle)):
        s.launch(twice, 1, 4, source, tensor)
        tensor.add_(1)
        del twice, source, owner
    gpu.synchronize()
    graph.replay()
    assert (tensor.tolist(), alive() is not None) == ([1, 3, 5, 7], True)
    graph.reset()
    eventually(lambda: alive() is None)


def test_pytorchs_graph_is_adopted(torch, gpu, tensor):
    theirs, s = torch.cuda.CUDAGraph(keep_graph=True), gpu.stream()
    with torch.cuda.graph(theirs):
        output = tensor.mul(2).add_(1)
    x, y = rt.from_dlpack(tensor), rt.from_dlpack(output)
    step = rt.Graph.adopt(gpu, theirs.raw_cuda_graph(), keep=[theirs, x, y]).instantiate()
    del theirs, output
    torch.cuda.synchronize()
    s.fill(x, 10)
    step.launch(s)
    assert y.numpy().tolist() == [21] * 4
