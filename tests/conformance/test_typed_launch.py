"""Arguments are converted to a kernel's C++ types, or refused before anything is queued."""

import ctypes
import enum
import functools
import re
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import rtcore as rt
from conformance.kernels import FOLDER

INTEGERS = {
    "signed char": "int8",
    "unsigned char": "uint8",
    "short": "int16",
    "unsigned short": "uint16",
    "int": "int32",
    "unsigned int": "uint32",
    "long": "int64",
    "long long": "int64",
    "unsigned long long": "uint64",
    "Plain": "int32",
    "Narrow": "uint8",
}
REALS = {"float": "float32", "double": "float64", "__half": "float16", "__nv_bfloat16": ml_dtypes.bfloat16}
VECTORS = {
    "uchar3": ("uint8", 3),
    "short2": ("int16", 2),
    "dim3": ("uint32", 3),
    "float2": ("float32", 2),
    "float3": ("float32", 3),
    "float4": ("float32", 4),
    "double2": ("float64", 2),
    "double4_32a": ("float64", 4),
    "__half2": ("float16", 2),
    "__nv_bfloat162": (ml_dtypes.bfloat16, 2),
}
PADDED = np.dtype([("tag", "i1"), ("scale", "f8"), ("ids", "i2", 3)], align=True)
FOUR_FLOATS, FOUR_INTS = (np.dtype([(lane, code) for lane in "xyzw"]) for code in ("f4", "i4"))
# The dtypes that each takes, and some that it refuses.
POINTERS = {
    "float*": (["float32"], ["float64", "int32", "uint8", "complex64"]),
    "const float*": (["float32"], ["float16"]),
    "unsigned int*": (["uint32"], ["int32"]),
    "long long*": (["int64"], ["uint64"]),
    "bool*": (["bool"], ["uint8"]),
    "const char*": (["int8", "uint8", "S1"], ["int16", "bool"]),
    "__half*": (["float16"], [ml_dtypes.bfloat16, "uint16"]),
    "__nv_bfloat16*": ([ml_dtypes.bfloat16], ["float16"]),
    "Narrow*": (["uint8"], ["int32"]),
    "float2*": (["float32", "complex64"], ["float64", "complex128"]),
    "float4*": (["float32", FOUR_FLOATS], ["int32", FOUR_INTS, "complex128"]),
    "Padded*": ([PADDED, "uint8"], ["float64", FOUR_FLOATS]),
    "float**": (["uint64", "int64"], ["float32", "float64"]),
    "void*": (["float32", "uint8", PADDED], []),
}
OTHERS = ("bool", "__int128", "unsigned __int128", "Padded", "Aligned")


@functools.cache
def program_for(arch):
    instances = [f"echo<{ctype}>" for ctype in (*INTEGERS, *REALS, *VECTORS, *POINTERS, *OTHERS)]
    return rt.Compiler(arch).compile(FOLDER / "arguments.cu", kernels=instances, options=["--device-int128"])


@pytest.fixture(scope="module")
def module(dev):
    return dev.load(program_for(dev.compiler.arch))


def echo(module, ctype, value):
    """The bytes that the kernel was given."""
    kernel = module[f"echo<{ctype}>"]
    out = module.device.zeros(2 + kernel.signature[1].size)
    module.device.default_stream.launch(kernel, 1, 1, 11, value, 22, out)
    received = out.numpy().tobytes()
    assert received[:2] == bytes([11, 22])
    return received[2:]


def refuses(module, ctype, value, given, error=TypeError):
    """The message has the kernel, the position and both types."""
    with pytest.raises(error) as caught:
        echo(module, ctype, value)
    place, _, rest = str(caught.value).partition(", argument 2: ")
    assert place == f"kernel 'echo<{ctype}>'"
    assert ctype in rest and given in rest, rest


@pytest.mark.parametrize(("ctype", "dtype"), INTEGERS.items())
def test_integers_and_enums(module, ctype, dtype):
    limits = np.iinfo(dtype)
    colour = enum.IntEnum("Colour", "red green")
    for value in (limits.min, limits.max, True, np.True_, np.uint64(7), np.int8(7), colour.green):
        assert echo(module, ctype, value) == np.array(int(value), dtype).tobytes()
    for value in (limits.min - 1, limits.max + 1, 10**5000):
        refuses(module, ctype, value, "int", OverflowError)


@pytest.mark.parametrize(
    ("value", "given"),
    [
        (2.0, "float"),
        (np.float32(2), "numpy.float32"),
        (ml_dtypes.bfloat16(2), "bfloat16"),
        (2j, "complex"),
        ("2", "str"),
        (None, "None"),
        (b"\2\0\0\0", "bytes"),
        (np.array([2]), "NumPy array of int64"),
        (np.timedelta64(2, "s"), "timedelta64"),
    ],
)
def test_what_is_no_integer(module, value, given):
    refuses(module, "int", value, given)


def test_bool(module):
    assert [echo(module, "bool", value) for value in (False, True, np.True_, 1)] == [b"\0", *[b"\1"] * 3]
    refuses(module, "bool", 2, "int", OverflowError)
    refuses(module, "bool", 1.0, "float")


def test_128_bit_integers(module):
    for value in (-1, 5, -(2**127), 2**127 - 1):
        assert echo(module, "__int128", value) == value.to_bytes(16, "little", signed=True)
    assert echo(module, "unsigned __int128", 2**128 - 1) == b"\xff" * 16
    refuses(module, "__int128", 2**127, "int", OverflowError)
    refuses(module, "unsigned __int128", -1, "int", OverflowError)


@pytest.mark.parametrize(("ctype", "dtype"), REALS.items())
def test_reals(module, dev, ctype, dtype):
    largest = float(ml_dtypes.finfo(dtype).max)
    values = [0.1, -0.0, 3, True, np.float16(1.5), np.int64(-4), Fraction(1, 3), -np.inf, largest, 1e-7]
    for value in [*values, ml_dtypes.bfloat16(2.5)]:
        assert echo(module, ctype, value) == np.array(float(value)).astype(dtype).tobytes(), value
    assert np.isnan(np.frombuffer(echo(module, ctype, np.nan), dtype))
    refuses(module, ctype, int(largest) * 2, "int", OverflowError)
    if ctype != "double":
        refuses(module, ctype, -2 * largest, "float", OverflowError)
    for value, name in [(1j, "complex"), ("1", "str"), (None, "None"), (dev.empty(1, "float32"), "buffer")]:
        refuses(module, ctype, value, name)


@given(st.integers(0, 0x7F7E), st.sampled_from([-1, 0, 1]))
def test_bfloat16_is_rounded_once(cpu, bits, side):
    """Through float, a value just beside the middle of two neighbours would be taken for a tie."""
    low, high = np.array([bits, bits + 1], "uint16").view(ml_dtypes.bfloat16).astype("float64")
    value = float((low + high) / 2 * (1 + side * 2.0**-40))
    expected = bits + (bits % 2 if side == 0 else side > 0)
    assert echo(cpu.load(program_for("cpu")), "__nv_bfloat16", value) == expected.to_bytes(2, "little")


@pytest.mark.parametrize(("ctype", "layout"), VECTORS.items())
def test_vectors(module, ctype, layout):
    dtype, lanes = layout
    values = list(range(1, lanes + 1))
    array = np.array(values).astype(dtype)
    for value in (tuple(values), values, array, np.array(values), array.tobytes()):
        assert echo(module, ctype, value) == array.tobytes()
    refuses(module, ctype, [*values, 0], "list")
    refuses(module, ctype, array[1:], "")
    refuses(module, ctype, 1, "int")
    refuses(module, ctype, [*values[1:], "1"], "str")


def test_a_vectors_lanes_are_checked_like_scalars(module):
    refuses(module, "uchar3", (1, 2, 256), "int", OverflowError)
    refuses(module, "short2", (1, 2.0), "float")
    assert echo(module, "float4", np.ones((), FOUR_FLOATS)[()]) == np.ones(4, "float32").tobytes()
    refuses(module, "float4", np.ones((), FOUR_INTS)[()], "void")


def test_cucomplex_takes_a_complex_number(module):
    assert echo(module, "float2", 1 - 2j) == np.complex64(1 - 2j).tobytes()
    assert echo(module, "double2", np.complex64(1 - 2j)) == np.complex128(1 - 2j).tobytes()
    refuses(module, "short2", 1 - 2j, "complex")


class Padded(ctypes.Structure):
    _fields_ = (("tag", ctypes.c_int8), ("scale", ctypes.c_double), ("ids", ctypes.c_short * 3))


def test_structs(module):
    record = np.array((7, 1.5, (1, 2, 3)), PADDED)
    one_swapped = np.dtype([("tag", "i1"), ("scale", "f8"), ("ids", ">i2", 3)], align=True)
    swapped = [record.astype(PADDED.newbyteorder())[()], record.astype(one_swapped)[()]]
    for value in (record[()], record, *swapped, record.tobytes(), Padded(7, 1.5, (1, 2, 3))):
        assert np.frombuffer(echo(module, "Padded", value), PADDED)[0] == record
    assert echo(module, "Aligned", bytes(range(64))) == bytes(range(64))

    unpadded = np.zeros((), [("tag", "i1"), ("scale", "f8"), ("ids", "i2", 3)])[()]
    refuses(module, "Padded", unpadded, "24 bytes, not 15")
    refuses(module, "Padded", bytes(25), "bytes")
    refuses(module, "Padded", (7, 1.5, (1, 2, 3)), "tuple")
    refuses(module, "Padded", np.zeros(3), "NumPy array of float64")
    refuses(module, "Padded", np.zeros((), "O,O,O")[()], "Python objects")


def test_parameters_past_four_kibibytes(module, dev):
    out = dev.upload(np.array([4095], "int32"))
    dev.default_stream.launch(module["look_up"], 1, 1, (np.arange(4096, dtype="int32") * 3).tobytes(), out)
    assert out.numpy()[0] == 3 * 4095


@pytest.mark.parametrize(("ctype", "dtypes"), POINTERS.items())
def test_pointers(module, dev, ctype, dtypes):
    taken, refused = dtypes
    assert echo(module, ctype, None) == bytes(8)
    for dtype in taken:
        view = dev.empty(64, dtype)[16:]
        assert int.from_bytes(echo(module, ctype, view), "little") == view.ptr
    for dtype in refused:
        refuses(module, ctype, dev.empty(64, dtype), f"{np.dtype(dtype)} buffer")
    buffer = dev.empty(64, taken[0])
    refuses(module, ctype, buffer.ptr, "int")
    refuses(module, ctype, buffer.numpy(), "NumPy array")


def test_only_a_const_pointee_takes_read_only_memory(module, dev):
    table = dev.compile("__constant__ const float table[2] = {1, 2};").variable("table")
    assert int.from_bytes(echo(module, "const float*", table), "little") == table.ptr
    refuses(module, "float*", table, "read-only")
    refuses(module, "void*", table, "read-only")


def test_a_view_must_have_the_pointees_alignment(module, dev):
    refuses(module, "float4*", dev.empty(8, "float32")[1:], "16-byte alignment", ValueError)


def test_another_devices_memory(cpu, cuda):
    for home, other in [(cpu, cuda), (cuda, cpu)]:
        refuses(home.load(program_for(home.compiler.arch)), "float*", other.empty(1, "float32"), str(other))


def test_a_refused_launch_queues_nothing_and_leaves_the_stream_usable(module, dev):
    saxpy, stream = module["saxpy"], dev.stream()
    x, y = dev.upload(np.ones(4, "float32")), dev.zeros(4, "float32")
    assert list(map(str, saxpy.signature)) == ["float", "const float*", "float*", "int"]
    with pytest.raises(TypeError, match=re.escape("4 arguments (float, const float*, float*, int), not 3")):
        stream.launch(saxpy, 1, 4, 2, x, y)
    with pytest.raises(TypeError, match="'saxpy', argument 4: expected int, got float"):
        stream.launch(saxpy, 1, 4, 2, x, y, 4.0)
    stream.launch(saxpy, 1, 4, 2, x, y, 3)
    assert list(y.numpy()) == [2, 2, 2, 0]


def test_attributes(module, dev):
    attributes = module["tiled"].attributes
    assert (attributes.max_threads_per_block, attributes.static_shared_bytes) == (96, 4000)
    assert attributes.max_dynamic_shared_bytes == dev.attributes.max_shared_memory_per_block - 4000
    assert module["saxpy"].attributes[:2] == (1024, 0)
    assert (attributes.registers > 0) == (dev.kind == "cuda")


def test_occupancy(module, dev):
    saxpy = module["saxpy"]
    block, min_grid = saxpy.occupancy()
    assert block % 32 == 0 and 0 < block <= 1024 and min_grid >= dev.attributes.multiprocessor_count
    assert 0 < saxpy.occupancy(limit=64).block_size <= 64
    assert 0 < module["tiled"].occupancy(shared=50_000).block_size <= 96
    for settings in ({"limit": 0}, {"shared": -1}, {"shared": 1 << 20}):
        with pytest.raises(ValueError, match="not"):
            saxpy.occupancy(**settings)
    with pytest.raises(TypeError, match="limit"):
        saxpy.occupancy(limit=64.0)


def test_all_of_shared_memory_needs_no_opting_in(module, dev):
    tiled, out = module["tiled"], dev.zeros(96, "int32")
    most = tiled.attributes.max_dynamic_shared_bytes
    assert most > 48 << 10
    dev.default_stream.launch(tiled, 1, 96, out, most // 4, shared=most)
    assert_array_equal(out.numpy(), 101 * np.arange(96)[::-1])
    with pytest.raises(ValueError, match=f"'tiled'.* {most} bytes"):
        dev.default_stream.launch(tiled, 1, 96, out, 96, shared=most + 1)


@pytest.mark.parametrize("count", [255, 256, 257, 300])
def test_a_kernel_may_have_hundreds_of_parameters(dev, count):
    names = [f"x{index}" for index in range(count - 1)]
    parameters = ", ".join(f"int {name}" for name in names)
    stores = " ".join(f"out[{index}] = {name};" for index, name in enumerate(names))
    kernel = dev.compile(f'extern "C" __global__ void gather({parameters}, int* out) {{ {stores} }}')[
        "gather"
    ]
    out = dev.zeros(len(names), "int32")
    dev.default_stream.launch(kernel, 1, 1, *range(1, count), out)
    assert out.numpy().tolist() == list(range(1, count))


@pytest.mark.parametrize("nbytes", [4092, 4096, 4100])
def test_the_last_of_four_kilobytes_of_parameters_arrives(dev, nbytes):
    count = (nbytes - 12) // 4
    source = f"""
    struct Table {{ int values[{count}]; }};
    extern "C" __global__ void last(int* out, Table table, int tail) {{
        out[0] = table.values[{count - 1}];
        out[1] = tail;
    }}"""
    out = dev.zeros(2, "int32")
    dev.default_stream.launch(
        dev.compile(source)["last"], 1, 1, out, np.arange(count, dtype="int32").tobytes(), 7
    )
    assert out.numpy().tolist() == [count - 1, 7]
