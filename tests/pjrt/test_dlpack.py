"""Sharing memory with NumPy and with rtcore's buffers."""

import weakref

import ml_dtypes
import numpy as np
import pytest
from pjrt.support import LONG, MATRIX, MLIR_TYPES, doubling, layout, ramp, shut_gate, tensor, unary

import rtcore as rt
from conformance.support import Gate, eventually
from rtcore import pjrt


class Producer:
    """Another library's array, which offers only DLPack."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def address(array):
    return np.from_dlpack(array).ctypes.data


@pytest.fixture(scope="module")
def program(client):
    return client.compile(doubling(MATRIX))


@pytest.mark.parametrize("wrap", [np.asarray, Producer])
@pytest.mark.parametrize("order", "CF")
def test_numpy_memory_is_shared(client, program, wrap, order):
    host = ramp(2, 3) if order == "C" else ramp(3, 2).T
    array = client.from_dlpack(wrap(host), client.devices[2], copy=False)
    assert (address(array), array.device.id) == (host.ctypes.data, 2)
    host[0, 1] = 50
    np.testing.assert_array_equal(program(array, device=array.device)[0].numpy(), 2 * host)
    np.testing.assert_array_equal(client.upload(array).numpy(), host)


@pytest.mark.parametrize("name", MLIR_TYPES)
def test_rtcore_memory_is_shared_both_ways(client, cpu, name):
    host = ramp(2, 3).astype(getattr(ml_dtypes, name, name))
    buffer = cpu.upload(host)
    array = client.from_dlpack(buffer, copy=False)
    back = rt.from_dlpack(array)
    assert (back.ptr, back.shape, back.dtype, back.readonly) == (buffer.ptr, (2, 3), host.dtype, True)
    buffer.close()
    assert array.numpy().tobytes() == host.tobytes()
    array.close()
    assert back.numpy().tobytes() == host.tobytes()


def test_an_import_waits_for_work_queued_on_the_buffer(client, dev):
    stream, buffer, arrays = dev.stream(), dev.zeros(4, "float32"), []
    gate = Gate(stream)
    stream.fill(buffer, 3)
    assert gate.holds_up(lambda: arrays.append(client.from_dlpack(buffer)))
    assert arrays[0].numpy().tolist() == [3] * 4


def test_pinned_memory_is_shared_and_gpu_memory_is_copied(client, cuda):
    pinned = cuda.pinned(4, "float32")
    assert address(client.from_dlpack(pinned, copy=False)) == pinned.array.ctypes.data
    with pytest.raises(BufferError, match="not in the memory of cpu device 0"):
        client.from_dlpack(cuda.zeros(4), copy=False)


def test_shared_memory_does_not_move(client, cpu):
    buffer = cpu.empty(4, "float32", movable=True)
    rt.copy(buffer, ramp(4))
    array = client.from_dlpack(buffer, copy=False)
    with buffer.locked():
        assert address(array) == buffer.ptr
    assert array.numpy().tolist() == [0, 1, 2, 3]


def test_what_cannot_be_shared_is_copied_unless_that_is_forbidden(client):
    host = ramp(16)
    sources = [
        (host[::2], "gaps"),
        (host[::-1], "gaps"),
        (host[4:], "multiple of 64"),
        (host.astype(">f4"), "swapped"),
    ]
    for source, cause in [*sources, (Producer(host[::2]), "gaps")]:
        expected = host[::2] if isinstance(source, Producer) else source
        np.testing.assert_array_equal(client.from_dlpack(source).numpy(), expected)
        with pytest.raises(BufferError, match=cause):
            client.from_dlpack(source, copy=False)
    assert address(client.from_dlpack(host, copy=True)) != host.ctypes.data
    with pytest.raises(TypeError, match="__dlpack__"):
        client.from_dlpack([1, 2])


def test_an_import_holds_its_source_for_just_as_long_as_it_is_used(client):
    host = ramp(4)
    alive, view = weakref.ref(host.base), np.from_dlpack(client.from_dlpack(host))
    del host
    assert alive() is not None
    assert view.tolist() == [0, 1, 2, 3]
    del view
    eventually(lambda: alive() is None)


def test_an_export_is_read_only_unless_it_is_a_copy(client):
    array = client.upload(ramp(2, 3))
    shared, copied = np.from_dlpack(array), np.from_dlpack(array, copy=True)
    assert (shared.flags.writeable, copied.flags.writeable) == (False, True)
    assert shared.ctypes.data == address(array) == address(client.from_dlpack(array)) != copied.ctypes.data
    array.close()
    np.testing.assert_array_equal([shared, copied], [ramp(2, 3)] * 2)


def test_an_export_waits_for_the_contents(client, gated, handlers):
    with shut_gate(handlers):
        (y,) = gated(client.upload(ramp(LONG)))
    np.testing.assert_array_equal(np.from_dlpack(y), 2 * ramp(LONG))


@pytest.mark.parametrize("shape", [(), (0,), (2, 0)], ids=str)
def test_scalars_and_empty_arrays_are_shared(client, shape):
    host = ramp(*shape)
    np.testing.assert_array_equal(np.from_dlpack(client.from_dlpack(host, copy=False)), host, strict=True)


def test_bad_exports_are_refused(client):
    host = ramp(4)
    host.flags.writeable = False
    array = client.from_dlpack(host, copy=False)
    with pytest.raises(BufferError, match="read-only"):
        array.__dlpack__()
    with pytest.raises(BufferError, match="DLPack device"):
        array.__dlpack__(dl_device=(2, 0))
    with pytest.raises(ValueError, match="stream must be None"):
        array.__dlpack__(stream=5)


@pytest.mark.parametrize("count", [4, 1 << 20])
def test_uploading_a_shared_array_detaches_it_from_its_source(client, count):
    host = ramp(count)
    shared = client.from_dlpack(host, copy=False)
    views = shared, client.from_dlpack(shared), client.from_dlpack(shared, client.devices[1])
    copies = [client.upload(view, device) for view in views for device in client.devices[:2]]
    host[:] = -1
    assert [view.numpy()[-1] for view in views] == [-1] * 3
    assert [copy.numpy()[-1] for copy in copies] == [count - 1] * 6


def test_a_column_major_result_is_shared_with_another_client_in_any_dtype(client):
    host, other = ramp(2, 3).astype(ml_dtypes.bfloat16), pjrt.Client(cpu_device_count=1)
    (result,) = client.compile(unary(tensor([2, 3], "bfloat16"), gives=layout([0, 1])))(client.upload(host))
    imported = [other.from_dlpack(result, copy=False), client.from_dlpack(result, copy=True)]
    try:
        np.from_dlpack(result)
    except (RuntimeError, BufferError):  # another library's strided array comes in through NumPy
        with pytest.raises(ValueError, match="contiguous copy"):
            other.from_dlpack(Producer(result))
    else:
        imported.append(other.from_dlpack(Producer(result)))
    result.close()
    assert [array.numpy().tolist() for array in imported] == [host.tolist()] * len(imported)


def test_copy_decides_whether_a_pjrt_array_is_shared(client):
    array = client.upload(ramp(4))
    for importer in (client, pjrt.Client(cpu_device_count=1)):
        copied, shared = (importer.from_dlpack(array, copy=copy) for copy in (True, False))
        assert address(copied) != address(array) == address(shared)


@pytest.mark.parametrize("never", [0, np.False_])
def test_any_false_value_forbids_a_copy(client, never):
    with pytest.raises(BufferError, match="multiple of 64"):
        client.from_dlpack(ramp(5)[1:], copy=never)
