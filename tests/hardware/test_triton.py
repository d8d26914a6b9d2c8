"""Triton's kernels on a GPU, with the tensor cores, clusters and TMA that the simulator lacks."""

import numpy as np
import pytest

import rtcore as rt
import simcuda


@pytest.fixture(scope="module")
def gpu():
    if simcuda.active() or not rt.devices("cuda"):
        pytest.skip("needs a real GPU")
    return rt.device("cuda:0")


@pytest.fixture(scope="module")
def kernels(gpu):
    pytest.importorskip("triton", reason="needs Triton, and a GPU for it")
    import triton_kernels

    return triton_kernels


@pytest.fixture(scope="module")
def hopper(gpu, kernels):
    if kernels.capability(gpu, "add") < 90:
        pytest.skip("needs a GPU of compute capability 9.0 or later")
    return gpu


@pytest.mark.parametrize("name", ["add", "softmax", "layer_norm", "matmul"])
def test_it_agrees_with_numpy(gpu, kernels, name):
    getattr(kernels, f"check_{name}")(gpu)


@pytest.mark.parametrize(
    "option", [{"num_ctas": 2}, {"launch_pdl": True}, {"launch_cooperative_grid": True}], ids=str
)
def test_launch_settings_are_applied(hopper, kernels, option):
    kernels.check_add(hopper, **option)


def test_scratch_memory_is_supplied(hopper, kernels):
    kernels.check_tiled_copy(hopper)


def test_what_a_triton_launch_returns_is_taken(gpu, kernels):
    torch = pytest.importorskip("torch", reason="needs PyTorch, and a GPU for it")
    if not torch.cuda.is_available():
        pytest.skip("needs a PyTorch that can use the GPU")
    x, theirs = torch.arange(1024.0, device="cuda"), torch.empty(1024, device="cuda")
    program = rt.Program.from_triton(kernels.add[(2,)](x, x, theirs, 0.5, 1024, BLOCK=512))
    add, ours = gpu.load(program)["add"], gpu.zeros(1024, "float32")
    gpu.default_stream.launch(add, 2, None, x, x, ours, 0.5, 1024)
    np.testing.assert_array_equal(ours.numpy(), theirs.cpu().numpy())
    with pytest.raises(ValueError, match="multiple of 16"):
        gpu.default_stream.launch(add, 2, None, x, x, ours, 0.5, 1023)
