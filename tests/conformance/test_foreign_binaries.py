"""Cubins, fatbins and PTX carry no types, so only the count and sizes of arguments are checked."""

import numpy as np
import pytest
from fatbins import make_fatbin

import rtcore as rt

SOURCE = """
struct Affine { float gain; short shift; };
__constant__ float bias[2];
extern "C" __global__ void scale(char sign, Affine by, double* x, int n) {
    if (threadIdx.x < n) x[threadIdx.x] = sign * by.gain * x[threadIdx.x] + by.shift + bias[1];
}
namespace ops { __global__ void nothing() {} }
"""
AFFINE = np.array((2, 10), np.dtype([("gain", "f4"), ("shift", "i2")], align=True))[()]


def as_old_ptx(ptx):
    """NVRTC may be newer than the driver, and this source needs nothing that is."""
    before, _, after = ptx.partition(b"\n.version ")
    return before + b"\n.version 9.0\n" + after.partition(b"\n")[2]


@pytest.fixture(scope="module")
def binaries(cuda):
    cubin = cuda.compiler.compile(SOURCE).binary
    ptx = as_old_ptx(rt.Compiler("compute_75").compile(SOURCE).binary)
    return {"cubin": cubin, "ptx": ptx}


def check_scale(module):
    assert sorted(module) == ["ops::nothing", "scale"]
    assert [ctype.size for ctype in module["scale"].signature] == [1, 8, 8, 4]
    rt.copy(module.variable("bias"), np.array([0, 100], "float32"))
    x, stream = module.device.upload(np.arange(4.0)), module.device.default_stream
    stream.launch(module["ops::nothing"], 1, 1)
    stream.launch(module["scale"], 1, 4, np.int8(1), AFFINE, None, np.int32(0))
    stream.launch(module["scale"], 1, 4, np.int8(3), AFFINE, x, np.int32(3))
    assert list(x.numpy()) == [110, 116, 122, 3]


@pytest.mark.parametrize("kind", ["cubin", "ptx"])
def test_a_bare_binary_runs(cuda, binaries, kind):
    check_scale(cuda.load(binaries[kind]))


def test_a_fatbin_runs(cuda, binaries):
    check_scale(cuda.load(make_fatbin([(cuda.compiler.arch, binaries["cubin"])])))


@pytest.mark.parametrize(
    ("position", "value", "message"),
    [
        (4, 3, "got int. .*NumPy scalar"),
        (3, 3.0, "got float. .*NumPy scalar"),
        (4, np.int64(3), "4 bytes, got numpy.int64"),
        (2, bytes(6), "8 bytes, got bytes"),
        (3, np.zeros(1), "got a NumPy array"),
        (4, None, "4 bytes, got None"),
    ],
)
def test_sizes_are_checked(cuda, binaries, position, value, message):
    arguments = [np.int8(1), AFFINE, None, np.int32(0)]
    arguments[position - 1] = value
    with pytest.raises(TypeError, match=f"'scale', argument {position}: .*{message}"):
        cuda.default_stream.launch(cuda.load(binaries["cubin"])["scale"], 1, 1, *arguments)


def test_the_count_and_the_place_of_buffers_are_checked(cuda, cpu, binaries):
    scale, stream = cuda.load(binaries["cubin"])["scale"], cuda.default_stream
    with pytest.raises(TypeError, match=r"takes 4 arguments .* not 1"):
        stream.launch(scale, 1, 1, np.int8(1))
    with pytest.raises(TypeError, match=r"argument 4: .*4 bytes, got a uint8 buffer"):
        stream.launch(scale, 1, 1, np.int8(1), AFFINE, None, cuda.empty(4))
    with pytest.raises(TypeError, match=r"argument 3: .*cpu:0"):
        stream.launch(scale, 1, 1, np.int8(1), AFFINE, cpu.empty(8), np.int32(0))


def test_ptx_that_is_too_new_names_both_versions(cuda, binaries):
    with pytest.raises(rt.Error, match=r"PTX 9\.99 .*driver supports only CUDA 13"):
        cuda.load(binaries["ptx"].replace(b".version 9.0", b".version 9.99"))
    check_scale(cuda.load(binaries["cubin"]))


TYPES = "struct Affine { float gain; short shift; }; char, Affine, double*, int32_t"


@pytest.mark.parametrize("kind", ["cubin", "ptx"])
def test_typed_gives_a_kernel_every_check(cuda, binaries, kind):
    bare = cuda.load(binaries[kind])["scale"]
    scale, stream, x = bare.typed(TYPES), cuda.default_stream, cuda.upload(np.arange(4.0))
    assert [str(ctype) for ctype in scale.signature] == ["char", "Affine", "double*", "int"]
    assert {ctype.kind for ctype in bare.signature} == {"untyped"}
    stream.launch(scale, 1, 4, 3, {"gain": 2, "shift": 10}, x, 3)
    assert list(x.numpy()) == [10, 16, 22, 3]
    with pytest.raises(TypeError, match=r"argument 3: expected double\*"):
        stream.launch(scale, 1, 4, 3, AFFINE, x.view("int64"), 3)


@pytest.mark.parametrize(
    ("types", "error", "message"),
    [
        ("char, long, double*", ValueError, r"has 4 parameters, of \[1, 8, 8, 4\] bytes, not 3"),
        ("char, long, double*, size_t", ValueError, "Parameter 4 .* has 4 bytes, and unsigned long has 8"),
        ("char, Affine, double*, int", rt.CompileError, '"Affine" is undefined'),
        (
            "chr, long, double*, int",
            rt.CompileError,
            r'^[^\n]*\ntyped.cu\(1\): error: identifier "chr" is undefined',
        ),
        ("char, long, double*, int;", ValueError, "does not end in a semicolon"),
        (["char"], TypeError, "not list"),
    ],
)
def test_types_must_fit_the_binary(cuda, binaries, types, error, message):
    with pytest.raises(error, match=message):
        cuda.load(binaries["cubin"])["scale"].typed(types)


def test_typed_knows_cudas_number_types(cuda, binaries):
    kernel = cuda.load(binaries["cubin"])["scale"].typed(
        "bool sign, const half* __restrict__, uint8_t*, float"
    )
    assert [(ctype.pointee or ctype).dtype for ctype in kernel.signature] == [
        "bool",
        "float16",
        "uint8",
        "float32",
    ]
    assert cuda.load(binaries["cubin"])["ops::nothing"].typed("").signature == ()
    assert cuda.load(binaries["cubin"])["ops::nothing"].typed("void").signature == ()
    kernel = kernel.typed(
        "char, std::ptrdiff_t /* rows; */, cuda::std::complex<float>*, int  // n; at least 1"
    )
    assert [(ctype.pointee or ctype).dtype for ctype in kernel.signature[1:]] == [
        "int64",
        "complex64",
        "int32",
    ]


@pytest.mark.parametrize("kind", ["cubin", "ptx"])
def test_a_write_is_known_from_types_or_from_ptx(cuda, binaries, kind):
    scale = cuda.load(binaries[kind])["scale"]
    scale = scale.typed(TYPES) if kind == "cubin" else scale
    x = cuda.zeros(4, "float64")
    cuda.synchronize()
    with rt.check_races():
        cuda.stream().launch(scale, 1, 4, np.int8(1), AFFINE, x, np.int32(4))
        with pytest.raises(rt.RaceError):
            cuda.stream().launch(scale, 1, 4, np.int8(1), AFFINE, x, np.int32(4))


def test_the_race_checker_warns_once_of_a_kernel_with_neither_types_nor_ptx(cuda):
    cubin = cuda.compiler.compile('extern "C" __global__ void unknown(int* x) { *x = 1; }').binary
    kernel, x = cuda.load(cubin)["unknown"], cuda.zeros(1, "int32")
    cuda.synchronize()
    with rt.check_races(), pytest.warns(RuntimeWarning, match=r"'unknown'.*kernel\.typed") as caught:
        for _ in range(2):
            cuda.default_stream.launch(kernel, 1, 1, x)
    assert len(caught) == 1
