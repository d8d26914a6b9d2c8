"""Allocation, views and fills."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import rtcore as rt
from conformance.support import Gate, kernels

RECORD = np.dtype([("id", "u1"), ("score", "f4")])


@pytest.fixture(params=["empty", "zeros", "pinned", "ordered"])
def make(dev, s, request):
    return s.empty if request.param == "ordered" else getattr(dev, request.param)


@pytest.mark.parametrize(
    ("shape", "expected"),
    [(5, (5,)), ((), ()), ([2, 3], (2, 3)), (np.int8(3), (3,)), ((4, 0), (4, 0)), (0, (0,))],
)
def test_a_buffer_has_the_shape_and_dtype_it_was_asked_for(dev, make, shape, expected):
    for dtype in ("float32", np.int16, np.dtype("complex128"), bool, "bfloat16", "float8_e4m3fn", RECORD):
        buffer, like = make(shape, dtype), np.empty(expected, dtype)
        assert (buffer.shape, buffer.dtype, buffer.nbytes) == (like.shape, like.dtype, like.nbytes)
        assert (buffer.device, buffer.semantic, buffer.ptr % 64) == (dev, None, 0)
        assert (buffer.numpy().shape, buffer.numpy().dtype) == (like.shape, like.dtype)
    assert make(shape).dtype == np.uint8


def test_bad_shapes_and_dtypes_are_refused(make):
    for shape, kind in [
        (-1, ValueError),
        ((2, -2), ValueError),
        ((1,) * 33, ValueError),
        (2.0, TypeError),
        ((2, None), TypeError),
        ("4", TypeError),
        (None, TypeError),
        (2**63, OverflowError),
        ((2**32, 2**32), OverflowError),
        ((0, 10**30), OverflowError),
    ]:
        with pytest.raises(kind, match=r"shape|dimensions"):
            make(shape)
    for dtype in (object, "float33", None, ">f4", "U", ("f4", 3), [("name", object)], 4):
        with pytest.raises(TypeError, match="type"):
            make(4, dtype)


@pytest.mark.parametrize("how", ["empty", "zeros", "upload", "ordered"])
def test_alignment_and_semantic(dev, s, how):
    def allocate(**options):
        if how == "upload":
            return dev.upload(np.zeros(100, "uint8"), **options)
        return (s.empty if how == "ordered" else getattr(dev, how))(100, **options)

    for alignment in (1, 64, 512, 1 << 16):
        buffer = allocate(alignment=alignment, semantic="weights")
        assert buffer.ptr % max(alignment, 64) == 0
        assert buffer.semantic == buffer[1:].semantic == "weights"
        s.fill(buffer, 1)
        assert buffer.numpy().sum() == 100
    for alignment, kind in [
        (0, ValueError),
        (48, ValueError),
        (-64, ValueError),
        (2**70, ValueError),
        (64.0, TypeError),
    ]:
        with pytest.raises(kind, match="alignment"):
            allocate(alignment=alignment)
    with pytest.raises(TypeError, match="semantic"):
        allocate(semantic=3)


def test_zeros_and_uploads_are_ready_for_any_stream(dev, s):
    result = dev.pinned((2, 256), "int32")
    for _ in range(5):
        s.fill(dev.empty(256, "int32"), -1)
        s.synchronize()
        s.copy(result[0], dev.zeros(256, "int32"))
        s.copy(result[1], dev.upload(np.arange(256, dtype="int32")))
        s.synchronize()
        assert result.array.tolist() == [[0] * 256, list(range(256))]


def test_upload_takes_what_numpy_does_and_bytes_and_buffers(dev):
    for source in (
        [[1, 2], [3, 4]],
        2.5,
        np.float16(3),
        range(3),
        [],
        np.array(["a", "bc"]),
        np.zeros(2, RECORD),
    ):
        assert_array_equal(dev.upload(source).numpy(), np.asarray(source), strict=True)
    assert_array_equal(dev.upload(b"\1\2").numpy(), np.array([1, 2], "uint8"), strict=True)
    original = dev.upload([1, 2])
    duplicate = dev.upload(original)
    assert duplicate.ptr != original.ptr
    assert duplicate.numpy().tolist() == [1, 2]
    for source in (None, [object()], {"a": 1}):
        with pytest.raises(TypeError, match="objects"):
            dev.upload(source)


def test_upload_and_numpy_copy(dev):
    source = np.arange(4)
    buffer = dev.upload(source)
    source[:] = -1
    buffer.numpy()[:] = -2
    assert buffer.numpy().tolist() == [0, 1, 2, 3]


def test_pinned_memory_is_shared_with_its_array_and_with_kernels(dev, s):
    pinned = dev.pinned((2, 16), "int32")
    pinned.array[:] = 1
    assert (pinned.array.shape, pinned.array.dtype, pinned.array.ctypes.data) == (
        (2, 16),
        np.int32,
        pinned.ptr,
    )
    s.launch(kernels(dev)["add"], 1, 16, pinned[1], 2)
    pinned.synchronize()
    assert pinned.array.tolist() == [[1] * 16, [3] * 16]
    assert pinned[1].array.tolist() == [3] * 16


def test_gpu_memory_has_no_array(cuda):
    with pytest.raises(AttributeError, match="numpy"):
        _ = cuda.empty(4).array


def test_a_stream_ordered_allocation_does_not_wait_and_is_freed_behind_its_work(dev, s):
    results = dev.pinned((20, 64), "int32")
    s.fill(s.empty(64, "int32"), 0)
    with Gate(s):
        for index in range(20):
            temporary = s.empty(64, "int32")
            s.fill(temporary, index)
            s.copy(results[index], temporary)
            del temporary
    s.synchronize()
    assert results.array.tolist() == [[index] * 64 for index in range(20)]


def test_empty_buffers_can_be_copied_filled_viewed_and_passed(dev, s, make):
    for buffer in (make(0, "float32"), make((3, 0), "float32"), make(4, "float32")[4:]):
        host = np.empty(buffer.shape, "float32")
        for _ in range(2):
            s.fill(buffer, 1.5)
            s.copy(buffer, host)
            s.copy(host, buffer)
            s.copy(buffer, buffer)
            s.copy(buffer.view("uint8"), b"")
            s.launch(kernels(dev)["saxpy"], 1, 1, 1.0, buffer, buffer, 0)
            if not s.capturing:
                s.begin_capture()
        s.end_capture().instantiate().launch(s)
        rt.copy(host, buffer)
        assert buffer.numpy().shape == dev.upload(host).shape == buffer.shape


# Views

INDICES = st.integers(-7, 7)
KEYS = INDICES | st.builds(slice, st.none() | INDICES, st.none() | INDICES)
DTYPES = st.sampled_from(["uint8", "int16", "int32", "uint64"])


@settings(max_examples=120)
@given(
    shape=st.lists(st.integers(0, 5), max_size=3), dtype=DTYPES, keys=st.lists(KEYS, min_size=1, max_size=3)
)
def test_indexing_agrees_with_numpy(dev, shape, dtype, keys):
    whole = expected = np.arange(np.prod(shape, dtype=int), dtype=dtype).reshape(shape)
    buffer = view = dev.upload(whole)
    for key in keys:
        try:
            expected = expected[key, ...]
        except IndexError:
            with pytest.raises(IndexError):
                view[key]
            return
        view = view[key]
    assert_array_equal(view.numpy(), expected, strict=True)
    assert view.nbytes == expected.nbytes
    dev.default_stream.fill(view, 200)
    expected[...] = 200
    assert_array_equal(buffer.numpy(), whole)


@settings(max_examples=150)
@given(
    start=st.sampled_from([0, 0, 1, 4, 8]),
    dtype=DTYPES,
    shape=st.none() | st.lists(st.integers(0, 4), max_size=2).map(tuple),
    offset=st.sampled_from([0, 8, 16, 32]) | st.integers(-2, 50),
)
def test_a_view_is_the_same_bytes_or_is_refused(dev, start, dtype, shape, offset):
    data = np.arange(48, dtype="uint8")
    buffer, size, room = dev.upload(data)[start:], np.dtype(dtype).itemsize, 48 - start - offset
    nbytes = room if shape is None else size * np.prod(shape, dtype=int)
    if offset < 0 or not 0 <= nbytes <= room or nbytes % size or (start + offset) % size:
        with pytest.raises(ValueError, match=r"offset|whole number"):
            buffer.view(dtype, shape, offset)
    else:
        view = buffer.view(dtype, shape, offset)
        assert view.ptr == buffer.ptr + offset
        expected = data[start + offset :][:nbytes].view(dtype).reshape(-1 if shape is None else shape)
        assert_array_equal(view.numpy(), expected, strict=True)


def test_a_view_keeps_the_shape_or_infers_an_extent(dev):
    buffer = dev.upload(np.ones((2, 6), "float32"))
    assert buffer.view().shape == buffer.view("int32").shape == (2, 6)
    assert buffer.view("int32").numpy()[0, 0] == 0x3F800000
    assert buffer.view(shape=(-1, 4)).shape == (3, 4)
    assert (len(buffer), [row.shape for row in buffer]) == (2, [(6,), (6,)])
    for shape in [(-1, 5), (-1, -1), (0, -1), (-2, 6), 13]:
        with pytest.raises(ValueError, match=r"shape|fit"):
            buffer.view(shape=shape)


def test_what_is_not_basic_indexing_with_a_positive_step_is_refused(dev):
    buffer = dev.empty((4, 4))
    with pytest.raises(ValueError, match="positive"):
        buffer[::-1]
    for key in ([0], (0, [1]), 1.0, "a", True):
        with pytest.raises(TypeError, match="index"):
            buffer[key]
    with pytest.raises(IndexError):
        buffer[2**70]


@pytest.mark.parametrize("boundary", [2**31, 2**32])
def test_sizes_and_offsets_are_64_bit(dev, s, boundary):
    """Only the pages round the boundary are touched; test_copies.py checks the sizes that are sent."""
    try:
        buffer = dev.empty(boundary + 64)
    except rt.OutOfMemoryError:
        pytest.skip("this GPU or machine has too little memory")
    words = buffer.view("int32")
    assert (buffer.nbytes, words.shape) == (boundary + 64, (boundary // 4 + 16,))
    assert (
        buffer[boundary:].ptr == words[-16].ptr == buffer.view(offset=boundary).ptr == buffer.ptr + boundary
    )
    s.fill(buffer[:64], 0)
    s.fill(buffer[boundary - 8 :], 1)
    s.copy(buffer[boundary + 8 : boundary + 10], b"\2\3")
    assert buffer[boundary - 2 : boundary + 11].numpy().tolist() == [1] * 10 + [2, 3, 1]
    assert not buffer[:64].numpy().any()
    with pytest.raises(ValueError, match=str(boundary + 64)):
        s.copy(buffer, bytes(64))


# Fills


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        ("uint8", 255),
        ("int8", -2),
        ("bool", True),
        ("int16", -300),
        ("float16", 1.5),
        (ml_dtypes.bfloat16, -2.5),
        (ml_dtypes.float8_e5m2, 0.25),
        ("float32", 3),
        ("float32", -0.0),
        ("float32", float("nan")),
        ("float32", float("-inf")),
        ("float32", np.float64(0.1)),
        ("float32", ml_dtypes.bfloat16(1.5)),
        ("int32", np.uint8(7)),
        ("int32", np.array(7)),
        ("int32", 7.0),
        ("int32", -1),
        ("int64", -(2**63)),
        ("uint64", 2**64 - 2),
        ("float64", np.pi),
        ("complex64", 1 - 2j),
        ("complex128", 3),
        ("datetime64[s]", np.datetime64("2020-02-29")),
        ("S3", b"ab"),
        (RECORD, (9, 0.5)),
    ],
    ids=str,
)
def test_fill_converts_its_value_and_stays_inside_its_view(dev, s, dtype, value):
    expected = np.zeros(41, dtype)
    expected[1:38] = value
    for buffer in (dev.zeros(41, dtype), dev.pinned(41, dtype)):
        s.fill(buffer.view("uint8"), 0)
        s.fill(buffer[1:38], value)
        assert buffer.numpy().tobytes() == expected.tobytes()


@pytest.mark.parametrize(
    "dtype", ["?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8", "c8"]
)
def test_a_python_number_fills_as_the_numpy_scalar_of_its_value_does(cpu, dtype):
    def outcome(value):
        buffer = cpu.zeros(2, dtype)
        try:
            cpu.default_stream.fill(buffer, value)
        except (OverflowError, ValueError) as error:
            return type(error)
        return buffer.numpy().tobytes()

    for value in (0, 1, -1, 127, 128, 255, 256, -129, 32768, 65536, 2**24 + 1, 2**40):
        assert outcome(value) == outcome(np.array(value, object)), value
    for value in (0.0, -0.0, 0.1, 1e-46, 3.5e38, 1e300, float("inf"), float("nan")):
        assert outcome(value) == outcome(np.array(value, object)), value


def test_a_large_fill_reaches_the_end(dev, s):
    buffer = dev.empty(100_003, "float64")
    s.fill(buffer, 1.25)
    assert (buffer.numpy() == 1.25).all()


@pytest.mark.parametrize(
    ("dtype", "value", "kind"),
    [
        ("uint8", 256, OverflowError),
        ("uint8", -1, OverflowError),
        ("uint8", np.int32(256), OverflowError),
        ("int64", 2**63, OverflowError),
        ("int32", float("inf"), OverflowError),
        ("int32", float("nan"), ValueError),
        ("float16", 1e6, OverflowError),
        ("float32", 10**400, OverflowError),
        ("bfloat16", 1e300, OverflowError),
        ("float32", "1.5", TypeError),
        ("float32", None, TypeError),
        ("float32", 1j, TypeError),
        ("float32", [1.0], TypeError),
        ("float32", np.ones(4, "float32"), TypeError),
    ],
    ids=lambda value: str(value)[:12],
)
def test_fill_refuses_a_value_that_does_not_fit(dev, s, dtype, value, kind):
    buffer = dev.zeros(4, dtype)
    with pytest.raises(kind):
        s.fill(buffer, value)
    assert not buffer.view("uint8").numpy().any()
