"""Strided views, checked against NumPy."""

import copy
import pickle
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

import rtcore as rt
import simcuda
from conformance.peers import Consumer, InterfaceArray
from conformance.support import Gate, kernels, needs_simulator, replay

SHAPES = npst.array_shapes(min_dims=1, max_dims=4, max_side=5)


def forwards(key):
    items = key if isinstance(key, tuple) else (key,)
    return tuple(
        slice(each.start, each.stop, abs(each.step or 1)) if isinstance(each, slice) else each
        for each in items
    )


def draw_view(data, shape):
    """A function that takes the same view of an array and of a buffer."""
    key = forwards(data.draw(npst.basic_indices(shape, allow_newaxis=True)))
    key += () if any(each is ... for each in key) else (...,)  # so that NumPy never gives a scalar
    axes = data.draw(st.permutations(range(np.empty(shape)[key].ndim)))
    return lambda whole: whole[key].transpose(axes)


def numbered(shape, dtype="int32"):
    return np.arange(np.prod(shape, dtype=int)).astype(dtype).reshape(shape)


@settings(max_examples=120)
@given(shape=SHAPES, dtype=st.sampled_from(["uint8", "int32", "complex128"]), data=st.data())
def test_a_view_is_numpys(dev, shape, dtype, data):
    array, view_of = numbered(shape, dtype), draw_view(data, shape)
    whole = dev.upload(array)
    view, expected = view_of(whole), view_of(array)
    assert (view.shape, view.nbytes) == (expected.shape, expected.nbytes)
    assert view.contiguous == expected.flags.c_contiguous
    np.testing.assert_array_equal(view.numpy(), expected, strict=True)
    if expected.size:
        assert view.ptr - whole.ptr == expected.ctypes.data - array.ctypes.data
        assert all(
            a == b or n == 1 for n, a, b in zip(view.shape, view.strides, expected.strides, strict=True)
        )


@settings(max_examples=80)
@given(
    shape=SHAPES, captured=st.booleans(), side=st.sampled_from(["flat", "host", "strided"]), data=st.data()
)
def test_copies_and_fills_touch_exactly_the_views_elements(dev, s, shape, captured, side, data):
    expected, view_of = np.zeros((2, *shape), "int32"), draw_view(data, shape)
    whole, values = dev.upload(expected), 1 + view_of(numbered(shape))
    source = {
        "flat": lambda: dev.upload(values.ravel()),
        "host": lambda: np.array(values, order="C"),
        "strided": lambda: dev.upload(np.stack([values, -values], -1))[..., 0],
    }[side]()

    def queue():
        s.copy(view_of(whole[0]), source)
        s.fill(view_of(whole[1]), -2)

    if captured:
        with s.capture() as graph:
            queue()
        replay(graph, s)
    else:
        queue()
    view_of(expected[0])[...], view_of(expected[1])[...] = values, -2
    np.testing.assert_array_equal(whole.numpy(), expected)


@settings(max_examples=60)
@given(starts=st.tuples(*[st.integers(0, 3)] * 4), steps=st.tuples(*[st.integers(1, 2)] * 4))
def test_a_copy_within_a_buffer_is_refused_exactly_if_it_overlaps(dev, s, starts, steps):
    array = numbered((8, 8))
    whole, slices = (
        dev.upload(array),
        [slice(a, a + 2 * b + 1, b) for a, b in zip(starts, steps, strict=True)],
    )
    target, source = tuple(slices[:2]), tuple(slices[2:])
    if np.shares_memory(array[target], array[source]):
        with pytest.raises(ValueError, match="overlap"):
            s.copy(whole[target], whole[source])
    else:
        s.copy(whole[target], whole[source])
        array[target] = array[source]
    np.testing.assert_array_equal(whole.numpy(), array)


def test_a_strided_numpy_array_is_either_side_in_a_capture_too(dev, s):
    source, target, buffer = numbered((4, 6)), np.zeros((4, 6), "int32"), dev.empty(8, "int32")
    with s.capture() as graph:
        s.copy(buffer, source[:, 1:3])
        s.copy(target.T[::3], buffer)
    source += 1
    replay(graph, s)
    assert target.T[::3].ravel().tolist() == source[:, 1:3].ravel().tolist()
    assert np.count_nonzero(target) == 8


@needs_simulator
@pytest.mark.parametrize("key", [np.s_[0, :, 2:6], np.s_[1:3, 1:4, 2:6], np.s_[::2, 0]])
def test_a_copy_that_fits_the_drivers_pitches_is_one_call(cuda, key):
    view, s = cuda.zeros((4, 5, 8), "float32")[key], cuda.stream()
    packed = cuda.empty(view.shape, "float32")
    with simcuda.counting_calls() as calls:
        s.copy(packed, view)
    assert sum(count for name, count in calls.items() if "Memcpy" in name or "Launch" in name) == 1


def test_bad_strided_operations_are_refused(dev, s):
    whole = dev.zeros((4, 6), "int32")
    for call, error, message in [
        (
            lambda: s.copy(whole[:, :2], dev.empty((4, 6), "int32")[:2, :4]),
            ValueError,
            "shapes must be equal",
        ),
        (lambda: s.launch(kernels(dev)["add"], 1, 1, whole[:, 0], 1), ValueError, r"rt\.strided"),
        (lambda: whole[:, :2].view("uint8"), ValueError, "not contiguous"),
        (lambda: whole[0, 6], IndexError, "axis 1"),
        (lambda: whole[0, 0, 0], IndexError, "2 dimensions"),
        (lambda: whole[..., 0, ...], IndexError, "ellipsis"),
        (lambda: whole[(None,) * 31], ValueError, "at most 32"),
        (lambda: whole.transpose(0, 0), ValueError, "once"),
        (lambda: whole.transpose(0, 2), ValueError, "out of range"),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert not whole.numpy().any()


def test_a_kernel_that_knows_the_strides_gets_the_first_elements_address(dev, s):
    whole = dev.zeros((3, 4), "int32")
    s.launch(kernels(dev)["add"], 1, 1, rt.strided(whole[1:, 2]), 5)
    assert np.flatnonzero(whole.numpy()).tolist() == [6]


def test_views_are_exported_and_imported_with_their_strides(dev):
    array = numbered((4, 6))
    view = dev.upload(array)[1:, ::2].transpose()
    with Consumer(view.__dlpack__(max_version=(1, 0))) as taken:
        assert (taken.address, taken.shape, taken.strides) == (view.ptr, (3, 3), (2, 6))
    back = [rt.from_dlpack(view.__dlpack__())]
    if dev.kind == "cuda":
        back.append(rt.from_dlpack(InterfaceArray(view, **view.__cuda_array_interface__)))
    else:
        back += [rt.from_dlpack(np.from_dlpack(view)), rt.from_dlpack(np.asarray(view))]
    for each in back:
        assert (each.strides, each.numpy().tolist()) == ((8, 24), array[1:, ::2].T.tolist())


def test_disjoint_columns_are_no_race_and_crossing_views_are(dev):
    whole, one, two = dev.zeros((4, 6), "int32"), dev.stream(), dev.stream()
    with two.capture() as graph:
        two.fill(whole[:, 2], 3)
    with rt.check_races():
        one.fill(whole[:, :3], 1)
        two.fill(whole[:, 3:], 2)
        two.fill(whole[1, 4:], 2)
        for crossing in (lambda: two.fill(whole[1], 0), lambda: graph.instantiate().launch(two)):
            with pytest.raises(rt.RaceError):
                crossing()
        two.launch(kernels(dev)["add"], 1, 1, rt.unchecked(whole[0]), 0)
        with pytest.raises(TypeError, match="float32"):
            two.launch(kernels(dev)["add"], 1, 1, rt.unchecked(whole.view("float32")), 0)
    dev.synchronize()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_a_buffer_is_duplicated_by_value_after_its_work(dev, s, duplicate):
    whole, pinned, gate, twins = dev.zeros((2, 4), "bfloat16"), dev.pinned(2, "int8"), Gate(s), []
    s.fill(whole, 3)
    assert gate.holds_up(lambda: twins.extend(duplicate([whole[:, ::2], pinned])))
    s.fill(whole, 0)
    s.synchronize()
    assert (twins[0].device, twins[0].dtype, twins[0].contiguous) == (dev, whole.dtype, True)
    assert twins[0].numpy().tolist() == [[3, 3], [3, 3]]
    assert twins[1]._pinned and twins[1].ptr != pinned.ptr
    whole.close()
    with pytest.raises(rt.ClosedError):
        duplicate(whole)
    with pytest.raises(TypeError, match="table"):
        duplicate(dev.pointers([pinned]))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_kernels_go_by_their_program_with_variables_as_compiled(dev, s, duplicate):
    source = "__device__ int n = 5; __global__ void up() { ++n; } __global__ void get(int* o) { *o = n; }"
    module, out = dev.compile(source), dev.zeros(2, "int32")
    up, get = module["up"], module["get"]
    s.launch(up, 1, 1)
    twin_up, twin_get = duplicate((up, get))
    module.close()
    for _ in range(3):
        s.launch(twin_up, 1, 1)
    s.launch(twin_get, 1, 1, out[0])
    s.launch(duplicate(get), 1, 1, out[1])
    assert out.numpy().tolist() == [8, 5]


def test_a_pickled_buffer_of_version_1_loads(cpu):
    stored = (Path(__file__).parent / "data/buffer-version-1.pickle").read_bytes()
    buffer = pickle.loads(stored)
    assert (buffer.device, buffer.dtype, buffer.numpy().tolist()) == (cpu, "int16", [[0, 1, 2], [3, 4, 5]])


@pytest.mark.parametrize(
    "value", [0, 1.5, -1, 255, 256, 2**31, 2**53 + 1, 2**64 - 1, 2**70, 7e4, 1e39, float("inf"), 1j, "1"]
)
def test_upload_converts_as_fill_does(cpu, value):
    def outcome(call):
        try:
            return call().numpy().tobytes()
        except (TypeError, OverflowError) as error:
            return type(error)

    def filled(dtype):
        cpu.default_stream.fill(buffer := cpu.empty(1, dtype), value)
        return buffer

    for dtype in ("bool", "uint8", "int32", "int64", "uint64", "float16", "float32", "complex64"):
        assert outcome(lambda dtype=dtype: cpu.upload([value], dtype=dtype)) == outcome(
            lambda dtype=dtype: filled(dtype)
        ), dtype


def test_upload_converts_arrays_and_buffers(dev):
    halves = dev.upload(np.arange(6.0).reshape(2, 3).T, dtype="bfloat16")
    assert (halves.dtype, halves.shape) == (ml_dtypes.bfloat16, (3, 2))
    assert dev.upload(halves, dtype="int8").numpy().tolist() == [[0, 3], [1, 4], [2, 5]]
    assert dev.upload([2**63 + 1, 1.0], dtype="uint64").numpy().tolist() == [2**63 + 1, 1]
    with pytest.raises(ValueError, match="NaN"):
        dev.upload([1.0, np.nan], dtype="int32")


def test_transpose_takes_its_axes_as_an_array(dev):
    assert dev.empty((2, 3, 4)).transpose(np.argsort([2, 0, 1])).shape == (3, 4, 2)
