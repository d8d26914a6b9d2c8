"""Tensor maps: their rules, what the driver is given, and the buffer that they own."""

import ctypes
import weakref
from pathlib import Path
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
from driver.support import raw
from hypothesis import given, settings
from hypothesis import strategies as st

import rtcore as rt
import simcuda
from conformance.support import Gate, eventually, isolated, let_releases_happen, needs_simulator, replay
from rtcore._core.tensor_map import describe

SOURCE = Path(__file__).with_name("kernels") / "launch_options.cu"


@pytest.fixture(scope="module")
def gpu(cuda):
    if cuda.attributes.compute_version < (9, 0):
        pytest.skip("needs a GPU of compute capability 9.0")
    return cuda


@pytest.fixture(scope="module")
def take_map(gpu):
    return gpu.compile(SOURCE)["take_map"]


def fields(tensor_map):
    return simcuda.tensor_map_fields(bytes(tensor_map))


def whole(buffer):
    return buffer


# Each is a change to a valid request: a box of (1, 2, 8) in float32 of shape (2, 4, 64).
BROKEN_RULES = {
    "no axes": (lambda b: b[0, 0, :1].view(shape=()), {"box": ()}, "1 to 5 axes"),
    "six axes": (lambda b: b.view(shape=(2, 2, 2, 2, 2, 16)), {"box": (1,) * 5 + (4,)}, "1 to 5 axes"),
    "two interleaved axes": (lambda b: b[0], {"box": (2, 8), "interleave": 16}, "3 to 5 axes"),
    "empty": (lambda b: b[:, :0], {}, "axis 1 has 0"),
    "address": (lambda b: b[..., 1:], {}, "aligned to 16 bytes"),
    "interleaved address": (lambda b: b[..., 4:], {"interleave": 32, "swizzle": 32}, "aligned to 32 bytes"),
    "stride": (lambda b: b.view(shape=(2, 128, 2)), {}, "multiples of 16 bytes.*axis 1 is 8"),
    "interleaved stride": (
        lambda b: b.view(shape=(2, 64, 4)),
        {"interleave": 32, "swizzle": 32},
        "of 32 bytes",
    ),
    "gaps in a row": (lambda b: b[..., ::2], {}, "last axis must be contiguous"),
    "rising strides": (lambda b: b.transpose(1, 0, 2), {}, "must cover the axes after it"),
    "short box": (whole, {"box": (2, 8)}, "box must have a value for each of the buffer's 3 axes"),
    "empty box": (whole, {"box": (1, 0, 8)}, r"box\[1\] must be from 1 to 256"),
    "large box": (whole, {"box": (257, 2, 8)}, r"box\[0\] must be from 1 to 256"),
    "box row": (whole, {"box": (1, 2, 6)}, "multiple of 16 bytes, but takes 24"),
    "box row over the swizzle": (whole, {"box": (1, 2, 32), "swizzle": 64}, "at most 64 bytes"),
    "few steps": (whole, {"element_strides": 1}, "element_strides must have a value for each"),
    "no step": (whole, {"element_strides": (0, 1, 1)}, r"element_strides\[0\] must be from 1 to 8"),
    "long step": (whole, {"element_strides": (1, 9, 1)}, r"element_strides\[1\] must be from 1 to 8"),
    "ignored step": (whole, {"element_strides": (1, 1, 2)}, "ignores the last of element_strides"),
    "interleave without its swizzle": (whole, {"interleave": 32}, "needs swizzle=32"),
    "swizzle": (whole, {"swizzle": 16}, "swizzle must be .* 32, 64, 128"),
    "interleave": (whole, {"interleave": 64}, "interleave must be .* 16, 32"),
    "promotion": (whole, {"l2_promotion": 32}, "l2_promotion must be .* 64, 128, 256"),
    "NaN for integers": (lambda b: b.view("int32"), {"fill_nan": True}, "fill_nan needs .* int32"),
}


@pytest.mark.parametrize("rule", BROKEN_RULES)
def test_a_broken_rule_is_named(gpu, rule):
    view, changes, message = BROKEN_RULES[rule]
    buffer = view(gpu.empty((2, 4, 64), "float32"))
    with pytest.raises(ValueError, match=message):
        gpu.tensor_map(buffer, **{"box": (1, 2, 8)} | changes)


@pytest.mark.parametrize(
    ("shape", "strides", "message"),
    [((2**31 + 1,), (1,), r"1 to 2\*\*31 elements"), ((2, 16), (2**40, 1), r"below 2\*\*40")],
)
def test_the_limits_that_no_test_can_allocate(shape, strides, message):
    buffer = SimpleNamespace(ptr=256, shape=shape, strides=strides, dtype=np.dtype("uint8"))
    with pytest.raises(ValueError, match=message):
        describe(buffer, (16,) * len(shape))


def test_wrong_types(gpu, cpu):
    buffer = gpu.empty(64, "float32")
    for arguments, message in [
        ({"box": 8.0}, "box must hold ints"),
        ({"box": "8"}, "box must hold ints"),
        ({"box": None}, "box must hold ints"),
        ({"swizzle": "128B"}, "number of bytes"),
        ({"swizzle": True}, "number of bytes"),
        ({"fill_nan": "no"}, "fill_nan must be a bool"),
        ({"buffer": buffer.view("complex128")}, "1, 2, 4 or 8 bytes"),
        ({"buffer": np.zeros(64, "float32")}, None),
        ({"buffer": cpu.empty(64, "float32")}, None),
    ]:
        with pytest.raises(TypeError, match=message):
            gpu.tensor_map(**{"buffer": buffer, "box": 8} | arguments)


@settings(max_examples=150)
@given(st.data())
def test_whatever_passes_the_checks_passes_the_driver(gpu, data):
    def pick(*choices):
        return data.draw(st.sampled_from(choices))

    shape = [pick(1, 2, 3) for _ in range(pick(2, 0, 1, 3, 4))] + [pick(32, 16, 8, 5)]
    buffer = gpu.empty(shape, pick("float32", "uint8", "float16", "int64"))[..., pick(0, 0, 4) :]
    box = [pick(1, 2, 256) for _ in shape[1:]] + [pick(16, 32, 4)]
    options = {
        "swizzle": pick(None, 32, 64, 128),
        "interleave": pick(None, None, 16, 32),
        "element_strides": pick(None, [8] * len(shape), [2] * (len(shape) - 1) + [1]),
    }
    try:
        expected = describe(buffer, box, **options)
    except ValueError:
        return
    if np.prod(box) * buffer.dtype.itemsize > 48 << 10:
        return  # a GPU refuses a box that its shared memory cannot hold
    made = gpu.tensor_map(buffer, box, **options)
    if simcuda.active():
        assert fields(made)[:4] == (buffer.ptr, buffer.shape[::-1], expected.strides, tuple(box[::-1]))


@needs_simulator
def test_types_that_tma_lacks_move_as_unsigned_integers(gpu):
    buffer = gpu.empty(64, "float32")
    for dtype, data_type in [("int8", 0), (ml_dtypes.float8_e4m3fn, 0), ("int16", 1), ("complex64", 4)]:
        assert fields(gpu.tensor_map(buffer.view(dtype), 16)).data_type == data_type


@needs_simulator
def test_a_single_row_may_have_any_length(gpu):
    assert fields(gpu.tensor_map(gpu.empty((1, 5), "float32"), (1, 4))).strides == (32,)


@needs_simulator
@isolated(SIMCUDA_ARCH=100)
def test_the_bit_that_faults_on_blackwell_is_cleared_below_128_kib(cuda):
    from cuda import core
    from cuda.bindings import driver
    from cuda.core.utils import StridedMemoryView

    matrix = cuda.empty((256, 128), "float32")
    views = [matrix, matrix[:-1], matrix[:, :-1], matrix.view(shape=-1), matrix.view(shape=-1)[:-1]]
    found = [fields(cuda.tensor_map(view, (4,) * len(view.shape))).bit_85 for view in views]
    assert found == [True, False, False, True, False]

    # The case in the driver's release notes: a tensor with gaps, in a small allocation.
    core.Device(cuda.index).set_current()
    pointer = driver.cuMemAlloc(1024)[1]
    gaps = cuda.wrap(int(pointer), (16, 16), "float32")[:, :8]
    room, wide, narrow = ctypes.create_string_buffer(256), ctypes.c_uint64 * 2, ctypes.c_uint32 * 2
    unmended = ctypes.c_void_p(ctypes.addressof(room) + -ctypes.addressof(room) % 128)
    layout = ctypes.c_void_p(gaps.ptr), wide(8, 16), wide(64), narrow(4, 4), narrow(1, 1)
    encode = raw("cuTensorMapEncodeTiled", 12000)
    assert encode(unmended, 7, 2, *layout, 0, 0, 0, 0) == 0
    ours = bytes(cuda.tensor_map(gaps, (4, 4)))
    assert fields(ctypes.string_at(unmended, 128)) == fields(ours)._replace(bit_85=True)
    assert not fields(ours).bit_85

    theirs = core.ObjectCode.from_cubin(cuda.compiler.compile(SOURCE).binary).get_kernel("take_map")
    stream, ran = cuda.stream(), cuda.zeros(1, "int32")
    descriptor = StridedMemoryView.from_dlpack(gaps, -1).as_tensor_map((4, 4))
    cuda.synchronize()
    with simcuda.recording_launches() as launches:
        their_stream = core.Stream.from_handle(stream.handle)
        core.launch(their_stream, core.LaunchConfig(1, block=1), theirs, descriptor, np.uint64(ran.ptr))
    assert launches[0].arguments[0] == ours
    stream.synchronize()
    driver.cuMemFree(pointer)


@needs_simulator
def test_a_kernel_gets_the_descriptor_that_cuda_core_makes(gpu, take_map):
    from cuda import core
    from cuda.core import _tensor_map as modes
    from cuda.core.utils import StridedMemoryView

    stream, ran = gpu.stream(), gpu.zeros(1, "int32")
    core.Device(gpu.index).set_current()
    their_stream = core.Stream.from_handle(stream.handle)
    theirs = core.ObjectCode.from_cubin(gpu.compiler.compile(SOURCE).binary).get_kernel("take_map")
    types = [
        "uint8",
        "uint16",
        "uint32",
        "int32",
        "uint64",
        "int64",
        "float16",
        "float64",
        ml_dtypes.bfloat16,
    ]
    matrix, cube = gpu.empty((16, 128), "float32"), gpu.empty((4, 6, 16), "float16")
    steps = {"element_strides": (2, 1)}
    for buffer, box, ours, options in [
        *[(matrix.view(dtype, (16, -1)), (4, 16), {}, {}) for dtype in types],
        (matrix[0], (64,), {}, {}),
        (gpu.empty((512, 128), "float32"), (8, 8), {}, {}),
        (gpu.empty(1 << 16, "float32"), (64,), {}, {}),
        (matrix[::2, 4:36], (8, 8), steps, steps),
        (matrix.view(shape=(2, 2, 4, 8, 16)), (1, 2, 3, 4, 8), {}, {}),
        (
            matrix,
            (8, 32),
            {"swizzle": 128, "l2_promotion": 256, "fill_nan": True},
            {
                "swizzle": modes.TensorMapSwizzle.SWIZZLE_128B,
                "l2_promotion": modes.TensorMapL2Promotion.L2_256B,
                "oob_fill": modes.TensorMapOOBFill.NAN_REQUEST_ZERO_FMA,
            },
        ),
        (
            cube,
            (2, 3, 16),
            {"interleave": 32, "swizzle": 32},
            {
                "interleave": modes.TensorMapInterleave.INTERLEAVE_32B,
                "swizzle": modes.TensorMapSwizzle.SWIZZLE_32B,
            },
        ),
    ]:
        descriptor = StridedMemoryView.from_dlpack(buffer, -1).as_tensor_map(box, **options)
        with simcuda.recording_launches() as launches:
            stream.launch(take_map, 1, 1, gpu.tensor_map(buffer, box, **ours), ran)
            core.launch(their_stream, core.LaunchConfig(1, block=1), theirs, descriptor, np.uint64(ran.ptr))
        mine, other = (simcuda.tensor_map_fields(launch.arguments[0]) for launch in launches)
        # The driver made no bit 85, which Hopper ignores. cuda.core sets it for some large tensors.
        assert mine == other._replace(bit_85=False)
        assert (mine.address, mine.box) == (buffer.ptr, box[::-1])
    stream.synchronize()


class Owner(list):
    """A list that takes weak references."""


class Watched:
    """A buffer, and whether its memory has been given back."""

    def __init__(self, gpu):
        owner = Owner([gpu.empty((8, 16), "float32")])
        self.buffer = gpu.wrap(owner[0].ptr, (8, 16), "float32", owner=owner)
        self.owner = weakref.ref(owner)

    def is_freed(self):
        return self.owner() is None

    def stays(self):
        let_releases_happen()
        return not self.is_freed()


def test_the_map_and_then_queued_work_own_the_buffer(gpu, take_map):
    watched, stream, ran = Watched(gpu), gpu.stream(), gpu.zeros(1, "int32")
    tiles = gpu.tensor_map(watched.buffer, (2, 4))
    watched.buffer.close()
    assert watched.stays()
    with Gate(stream):
        stream.launch(take_map, 1, 1, tiles, ran)
        tiles.close()
        assert watched.stays()
        with pytest.raises(rt.ClosedError):
            stream.launch(take_map, 1, 1, tiles, ran)
    assert ran.numpy().tolist() == [1]
    eventually(watched.is_freed)


def test_a_graph_owns_the_buffer(gpu, take_map):
    watched, stream, ran = Watched(gpu), gpu.stream(), gpu.zeros(1, "int32")
    with stream.capture() as graph:
        stream.launch(take_map, 1, 1, gpu.tensor_map(watched.buffer, (2, 4)), ran)
    watched.buffer.close()
    replay(graph, stream, times=2)
    assert watched.stays()
    assert ran.numpy().tolist() == [2]
    graph.close()
    eventually(watched.is_freed)


def test_a_launch_with_a_map_is_a_use_of_its_buffer_for_the_race_checker(gpu, take_map):
    first, second, buffer, ran = gpu.stream(), gpu.stream(), gpu.zeros(4, "int32"), gpu.zeros(1, "int32")
    tiles = gpu.tensor_map(buffer, 4)
    with rt.check_races():
        first.fill(buffer, 1)
        second.launch(take_map, 1, 1, rt.unchecked(tiles), ran)
        with pytest.raises(rt.RaceError):
            second.launch(take_map, 1, 1, tiles, ran)
    gpu.synchronize()


# The simulator has no TMA, so this one keeps the address of `to`, which counts as storing through it.
MOVES = """
#include <cuda.h>
__device__ const void* kept;
extern "C" __global__ void move(
    const __grid_constant__ CUtensorMap from, const __grid_constant__ CUtensorMap to) { kept = &to; }
"""


@pytest.mark.parametrize("foreign", [False, True])
def test_only_a_map_that_is_stored_through_counts_as_written(gpu, foreign):
    program = gpu.compiler.compile(MOVES, options=["-lineinfo"])
    move = gpu.load(program.binary if foreign else program)["move"]
    move = move.typed("CUtensorMap, CUtensorMap") if foreign else move
    first, second = gpu.stream(), gpu.stream()
    source, target, other = (gpu.tensor_map(gpu.zeros(4, "int32"), 4) for _ in range(3))
    gpu.synchronize()
    with rt.check_races():
        first.launch(move, 1, 1, source, target)
        second.launch(move, 1, 1, source, other)
        with pytest.raises(rt.RaceError):
            second.launch(move, 1, 1, target, other)
    gpu.synchronize()


def test_a_map_fits_only_a_map_parameter(gpu, take_map):
    stream, buffer = gpu.stream(), gpu.zeros(4, "int32")
    tiles = gpu.tensor_map(buffer, 4)
    with pytest.raises(TypeError, match="argument 2"):
        stream.launch(take_map, 1, 1, tiles, tiles)
    with pytest.raises(TypeError, match=r"argument 1.*tensor_map"):
        stream.launch(take_map, 1, 1, buffer, buffer)
