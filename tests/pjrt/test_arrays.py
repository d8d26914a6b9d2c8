"""Arrays reach any device and come back exactly."""

import asyncio
import itertools

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pjrt.support import MATRIX, MLIR_TYPES, doubling, layout, ramp, tensor, unary

import rtcore as rt
from rtcore import pjrt
from rtcore.pjrt import _elements


def random_bits(shape, dtype, seed=0):
    """With NaN payloads and subnormals, which any arithmetic on the way would change."""
    dtype = np.dtype(getattr(ml_dtypes, dtype, dtype))
    size = int(np.prod(shape)) * dtype.itemsize
    data = np.random.default_rng(seed).integers(0, 2 if dtype.kind == "b" else 256, size, "uint8")
    return data.view(dtype).reshape(shape)


def assert_identical(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert actual.tobytes() == expected.tobytes()
    assert actual.flags.c_contiguous
    assert actual.flags.writeable


@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 2), (5,), (2, 3, 4), (600, 500)], ids=str)
@pytest.mark.parametrize("dtype", MLIR_TYPES)
def test_round_trip(client, dtype, shape):
    host, device = random_bits(shape, dtype), client.devices[len(shape)]
    array = client.upload(host, device)
    assert (array.shape, array.dtype, array.nbytes, array.device) == (shape, host.dtype, host.nbytes, device)
    assert_identical(array.numpy(), host)
    assert_identical(asyncio.run(array.numpy_async()), host)


def test_every_type_passes_through_a_program(client):
    assert len(MLIR_TYPES) == 15
    kinds = {(name, shape): tensor(shape, name) for name in MLIR_TYPES for shape in [(), (0, 2), (2, 3)]}
    for element in _elements.ELEMENTS:
        kinds[element.numpy, (7,)] = f"tensor<7x{element.mlir}>"
    names, types = [f"%x{i}" for i in range(len(kinds))], ", ".join(kinds.values())
    parameters = ", ".join(map("{}: {}".format, names, kinds.values()))
    program = client.compile(
        f"func.func @main({parameters}) -> ({types}) {{ return {', '.join(names)} : {types} }}"
    )
    hosts = [random_bits(shape, name) for name, shape in kinds]
    for result, host in zip(program(*map(client.upload, hosts)), hosts, strict=True):
        assert_identical(result.numpy(), host)


@settings(max_examples=150)
@given(st.data(), st.sampled_from(sorted(MLIR_TYPES)), st.lists(st.integers(0, 5), max_size=4))
def test_any_view_arrives_with_its_values(client, data, dtype, shape):
    view = random_bits(shape, dtype)[(*(data.draw(st.slices(size)) for size in shape), ...)]
    view = view.transpose(data.draw(st.permutations(range(len(shape)))))
    if data.draw(st.booleans()):
        view = np.broadcast_to(view, (2, *view.shape))
    for make in (client.upload, client.from_dlpack):
        assert_identical(make(view).numpy(), np.array(view, order="C"))


def test_other_sources(client, dev):
    unaligned = np.frombuffer(b"\0" + ramp(4).tobytes(), "float32", offset=1)
    elsewhere = pjrt.Client(cpu_device_count=1).upload(ramp(4))
    for source in (ramp(4).astype(">f4"), unaligned, list(ramp(4)), dev.upload(ramp(4)), elsewhere):
        assert_identical(client.upload(source).numpy(), ramp(4))
    assert_identical(client.upload(2.5).numpy(), np.array(2.5))


@pytest.mark.parametrize("count", [16, 1 << 20])
def test_the_source_and_the_result_are_the_callers_own(client, count):
    host = ramp(count)
    array = client.upload(host)
    host[:] = -1
    array.numpy()[:] = -2
    assert_identical(np.asarray(array), ramp(count))


def test_arrays_move_between_devices(client):
    original = client.upload(ramp(300, 400), client.devices[1])
    for device in client.devices:
        with client.upload(original, device) as moved:
            assert moved.device is device
            assert_identical(moved.numpy(), ramp(300, 400))
    assert repr(original) == "<rtcore.pjrt.Array float32[300, 400] on cpu:1>"


@pytest.mark.parametrize(
    ("shape", "order"),
    [((300, 400), (0, 1)), *(((2, 3, 4), order) for order in itertools.permutations(range(3)))],
    ids=str,
)
def test_outputs_in_any_layout_are_right_everywhere(client, shape, order):
    program = client.compile(doubling(tensor(shape), gives=layout(order)))
    (result,), expected = program(client.upload(ramp(*shape))), 2 * ramp(*shape)
    assert tuple(np.argsort(np.from_dlpack(result).strides)) == order
    assert_identical(result.numpy(), expected)
    assert_identical(asyncio.run(result.numpy_async()), expected)
    np.testing.assert_array_equal(np.from_dlpack(result), expected)
    assert_identical(client.upload(result, client.devices[2]).numpy(), expected)
    assert_identical(program(result)[0].numpy(), 2 * expected)


def test_a_column_major_parameter_takes_an_ordinary_array(client):
    program = client.compile(unary(MATRIX, takes=layout([0, 1])))
    for device in client.devices[:2]:
        assert_identical(program(client.upload(ramp(2, 3), device), device=device)[0].numpy(), ramp(2, 3))


@pytest.mark.parametrize(
    "dtype", ["object", "U3", "S2", "datetime64[s]", "longdouble", "i4,f4", "V2", ml_dtypes.int4]
)
def test_other_dtypes_are_refused(client, dtype):
    for make in (client.upload, client.from_dlpack):
        with pytest.raises(TypeError, match="cannot have dtype"):
            make(np.zeros(2, dtype))


def test_a_bad_device_is_refused(client):
    for device in (0, "cpu", rt.device("cpu")):
        with pytest.raises(TypeError, match=r"client\.devices"):
            client.upload(ramp(4), device)
    with pytest.raises(ValueError, match="another client"):
        client.upload(ramp(4), pjrt.Client(cpu_device_count=1).devices[0])


def test_an_array_is_true_as_its_contents_are(client):
    assert [bool(client.upload(value)) for value in (False, True, [0.0])] == [False, True, False]
    with pytest.raises(ValueError, match="ambiguous"):
        bool(client.upload(ramp(4)))
