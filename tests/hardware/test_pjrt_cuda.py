"""The PJRT client on JAX's CUDA plugin. It needs the CUDA runtime, which refuses the simulated driver."""

import asyncio
import ctypes
from pathlib import Path

import numpy as np
import pytest
from pjrt.support import (
    ADD_AND_SUBTRACT,
    MATRIX,
    MLIR_TYPES,
    all_reduce,
    build_library,
    custom_call,
    doubling,
    folder_of,
    layout,
    ramp,
)

import rtcore as rt
import simcuda
from rtcore import pjrt

TRIPLE = (
    'extern "C" __global__ void triple(const float* x, float* y) { y[threadIdx.x] = 3 * x[threadIdx.x]; }'
)


@pytest.fixture(scope="module")
def gpu():
    if simcuda.active() or not rt.devices("cuda"):
        pytest.skip("needs a real GPU")
    return rt.device("cuda")


@pytest.fixture(scope="module")
def client(gpu):
    folder_of("jax_plugins.xla_cuda13")
    return pjrt.Client("cuda")


@pytest.fixture(scope="module")
def library(gpu, tmp_path_factory):
    source = Path(__file__).with_name("pjrt_triple.cpp")
    path = build_library(source, tmp_path_factory.mktemp("handler"), folder_of("jaxlib") / "include")
    kernel, loaded = gpu.compile(TRIPLE)["triple"], ctypes.CDLL(path)
    launch = ctypes.cast(ctypes.CDLL("libcuda.so.1").cuLaunchKernel, ctypes.c_void_p)
    ctypes.c_void_p.in_dll(loaded, "launch_kernel").value = launch.value
    ctypes.c_void_p.in_dll(loaded, "kernel").value = kernel.handle
    yield path


def test_devices(client, gpu):
    assert (client.devices[0].kind, client.devices[0].platform) == (gpu.attributes.name, "cuda")


@pytest.mark.parametrize("name", MLIR_TYPES)
def test_round_trip(client, name):
    dtype = getattr(pytest.importorskip("ml_dtypes"), name, name)
    for host in (ramp(4, 6).astype(dtype)[::2, ::-3], ramp().astype(dtype), ramp(0, 2).astype(dtype)):
        array = client.upload(host)
        assert array.numpy().tobytes() == asyncio.run(array.numpy_async()).tobytes() == host.tobytes()


def test_execution_and_reloading(client):
    program = client.compile(ADD_AND_SUBTRACT)
    for runner in (program, client.load(program.serialize())):
        for device in client.devices:
            a, b = client.upload(3 * ramp(2, 3), device), client.upload(ramp(2, 3), device)
            results = [result.numpy() for result in runner(a, b, device=device)]
            np.testing.assert_array_equal(results, [4 * ramp(2, 3), 2 * ramp(2, 3)])
        with pytest.raises(TypeError, match="int32"):
            runner(*[client.upload(ramp(2, 3).astype("int32"))] * 2)


def test_column_major_results(client):
    program = client.compile(doubling(MATRIX, gives=layout([0, 1])))
    np.testing.assert_array_equal(program(*program(client.upload(ramp(2, 3))))[0].numpy(), 4 * ramp(2, 3))


def test_a_custom_call_through_the_gpu_extension(client, library):
    client.register_custom_call("by_gpu", library, "triple_typed")
    assert client.compile(custom_call("by_gpu"))(client.upload(ramp(4)))[0].numpy().tolist() == [0, 6, 12, 18]


def test_a_custom_call_through_the_ffi_extension(client, library):
    client.plugin.register_custom_call("by_ffi", library, "triple_typed", platform="CUDA")
    assert client.compile(custom_call("by_ffi"))(client.upload(ramp(4)))[0].numpy().tolist() == [0, 6, 12, 18]


def test_gpu_memory_is_shared_both_ways(client, gpu):
    stream, buffer = gpu.stream(), gpu.empty(4, "float32")
    stream.fill(buffer, 5)
    x = client.from_dlpack(buffer, copy=False)
    assert rt.from_dlpack(x).ptr == buffer.ptr
    (y,) = client.compile(doubling())(x)
    assert rt.from_dlpack(y).numpy().tolist() == np.from_dlpack(y, device="cpu").tolist() == [10] * 4


def test_all_reduce(client):
    if len(client.devices) < 2:
        pytest.skip("needs two GPUs")
    program = client.compile(all_reduce([0, 1]), num_replicas=2)
    results = program.replicated([[client.upload(ramp(4), device)] for device in program.devices])
    assert [result.numpy().tolist() for (result,) in results] == [[0, 2, 4, 6]] * 2
