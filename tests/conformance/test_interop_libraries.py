"""Real libraries: NumPy and JAX on the CPU, and cuda.core on a GPU or the simulator."""

import importlib.util
import logging
import weakref

import numpy as np
import pytest

import rtcore as rt
from conformance.peers import counting, stays_false
from conformance.support import Gate, eventually, isolated, kernels, program, replay


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint64", "float16", "float32", "complex128"])
def test_numpy_shares_memory_both_ways(cpu, dtype):
    array = np.arange(6).astype(dtype).reshape(2, 3)
    buffer = rt.from_dlpack(array[1:])
    back = np.from_dlpack(buffer)
    assert buffer.ptr == back.ctypes.data == array[1:].ctypes.data
    np.testing.assert_array_equal(back, array[1:], strict=True)
    back[:] = 0
    assert not array[1].any()


def test_a_numpy_array_lives_until_its_work_and_its_exports_end(cpu):
    array, s = np.arange(4, dtype="int32"), cpu.stream()
    alive, buffer, gate, views = weakref.ref(array), rt.from_dlpack(array), Gate(s), []
    del array
    s.launch(kernels(cpu)["add"], 1, 4, buffer, 1)
    assert gate.holds_up(lambda: views.append(np.from_dlpack(buffer)))
    buffer.close()
    assert (views[0].tolist(), alive() is not None) == ([1, 2, 3, 4], True)
    views.clear()
    eventually(lambda: alive() is None)


def test_numpys_read_only_and_strided_arrays(cpu):
    assert rt.from_dlpack(np.frombuffer(b"1234", "uint8")).readonly
    array = np.ones((2, 2))
    alive = weakref.ref(array)
    assert rt.from_dlpack(array.T).strides == array.T.strides
    with pytest.raises(ValueError, match="negative"):
        rt.from_dlpack(array[::-1])
    del array
    assert alive() is None


@pytest.mark.skipif(not importlib.util.find_spec("jax"), reason="needs JAX")
@isolated(JAX_PLATFORMS="cpu")
def test_jax_on_the_cpu(cpu):
    # JAX warns of the CUDA plugin that the PJRT tests install without the rest of its CUDA packages.
    logging.getLogger("jax_plugins").setLevel(logging.ERROR)
    import jax.numpy as jnp

    s, twice = cpu.stream(), kernels(cpu)["twice"]
    theirs, result = jnp.asarray(np.arange(4, dtype="int32")), cpu.zeros(4, "int32")
    imported = rt.from_dlpack(theirs)
    assert (imported.ptr, imported.readonly) == (theirs.unsafe_buffer_pointer(), True)
    with pytest.raises(TypeError, match="read-only"):
        s.launch(twice, 1, 4, result, theirs)

    gate, arrays = Gate(s), []
    s.launch(twice, 1, 4, theirs, result)
    theirs.delete()
    assert gate.holds_up(lambda: arrays.append(jnp.from_dlpack(result)))
    assert arrays[0].unsafe_buffer_pointer() == result.ptr
    result.close()
    cpu.zeros(4, "int32")
    assert (arrays[0] + 1).tolist() == [1, 3, 5, 7]

    for dtype in (jnp.bfloat16, jnp.float8_e4m3fn, jnp.bool_):
        values = np.array([[0, 1, 2]]).astype(dtype)
        for dev in rt.devices():
            np.testing.assert_array_equal(dev.upload(jnp.asarray(values)).numpy(), values, strict=True)
        np.testing.assert_array_equal(np.asarray(jnp.from_dlpack(cpu.upload(values))), values, strict=True)
    assert rt.from_dlpack(jnp.asarray(np.zeros((0, 2), "int32"))).shape == (0, 2)
    assert jnp.from_dlpack(cpu.empty((0, 2), "int32")).shape == (0, 2)


@pytest.fixture
def core(cuda):
    module = pytest.importorskip("cuda.core")
    with cuda:
        module.Device(cuda.index).set_current()
        yield module


def test_cuda_core_and_rtcore_queue_on_each_others_streams(cuda, core):
    device, ours = core.Device(cuda.index), cuda.stream()
    theirs = device.create_stream()
    for s, stream in ((ours, device.create_stream(ours)), (cuda.wrap_stream(theirs), theirs)):
        assert int(stream.handle) == s.handle
        memory = device.allocate(16, stream=stream)
        with Gate(s):
            memory.fill(1, stream=stream)
            with s:
                buffer = rt.from_dlpack(memory).view("int32")
            s.launch(kernels(cuda)["add"], 1, 4, buffer, 1)
        assert (buffer.ptr, buffer.numpy().tolist()) == (int(memory.handle), [0x01010102] * 4)
        buffer.close()
        memory.close(stream)
        s.synchronize()
        s.close()


@pytest.mark.parametrize("protocol", ["from_dlpack", "from_cuda_array_interface"])
def test_cuda_core_views_a_buffer_after_its_work(cuda, core, protocol):
    from cuda.core.utils import StridedMemoryView

    theirs, s, buffer = core.Device(cuda.index).create_stream(), cuda.stream(), cuda.zeros((2, 3), "int32")
    with Gate(s):
        s.fill(buffer, 5)
        view = getattr(StridedMemoryView, protocol)(buffer[1:], int(theirs.handle))
        event = theirs.record()
        assert stays_false(lambda: event.is_done)
    assert (view.ptr, view.shape, view.dtype, view.device_id) == (
        buffer.ptr + 12,
        (1, 3),
        "int32",
        cuda.index,
    )
    theirs.sync()
    assert cuda.upload(view).numpy().tolist() == [[5] * 3]


def test_cuda_cores_memory_as_copy_and_kernel_arguments(cuda, core):
    from cuda.core.utils import StridedMemoryView

    device, s = core.Device(cuda.index), cuda.stream()
    theirs = device.create_stream(s)
    memory, pinned = device.allocate(16, stream=theirs), core.LegacyPinnedMemoryResource().allocate(16)
    source, result = (
        StridedMemoryView.from_buffer(each, (4,), dtype=np.dtype("int32")) for each in (memory, pinned)
    )
    s.copy(source, np.arange(4, dtype="int32"))
    s.launch(kernels(cuda)["twice"], 1, 4, source, result)
    s.synchronize()
    assert np.from_dlpack(pinned).view("int32").tolist() == [0, 2, 4, 6]
    cuda.synchronize()
    memory.close(theirs)


def test_cuda_cores_graph_owns_rtcores_launch_and_can_be_adopted(cuda, core):
    device, result = core.Device(cuda.index), counting(cuda)
    twice, source, theirs = cuda.load(program(cuda))["twice"], counting(cuda), device.create_stream()
    builder = device.create_graph_builder().begin_building("global")
    s = cuda.wrap_stream(builder)
    s.launch(twice, 1, 4, source, result)
    s.close()
    del twice, source
    graph = builder.end_building().complete()
    adopted = rt.Graph.adopt(cuda, int(builder.graph_definition.handle), keep=[result])
    builder.close()
    cuda.synchronize()
    graph.launch(theirs)
    theirs.sync()
    graph.close()
    assert result.numpy().tolist() == [0, 2, 4, 6]
    rt.copy(result, np.zeros(4, "int32"))
    replay(adopted, cuda.stream())
    assert result.numpy().tolist() == [0, 2, 4, 6]
