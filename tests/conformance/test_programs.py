"""From source or a binary to a kernel that runs, on every device."""

import pickle
from pathlib import Path

import numpy as np
import pytest

import rtcore as rt

SOURCE = """
#include <cstdint>
#include "offset.h"
__constant__ float weights[2][2];
namespace stats { __device__ uint32_t calls = 40; }
namespace ops {
template <class T> __global__ void scale(T a, T* x) { x[threadIdx.x] = a * x[threadIdx.x] + OFFSET; }
}
static __global__ void weigh(float* x) {
    x[threadIdx.x] *= weights[threadIdx.x / 2][threadIdx.x % 2];
    if (threadIdx.x == 0) atomicAdd(&stats::calls, STEP);
}
__global__ void put(int* x, int value) { x[threadIdx.x] = value; }
__global__ void put(float* x, float value) { x[threadIdx.x] = -value; }
"""
ARGUMENTS = {
    "name": "demo",
    "kernels": ["ops::scale<float>", "ops::scale<int>"],
    "headers": {"offset.h": "#define OFFSET 1"},
    "options": ["-DSTEP=2u"],
}


@pytest.fixture
def program(dev):
    return dev.compiler.compile(SOURCE, **ARGUMENTS)


def run(dev, kernel, values, *, before=(), after=()):
    x = dev.upload(values)
    dev.default_stream.launch(kernel, 1, len(values), *before, x, *after)
    return x.numpy().tolist()


def test_templates_namespaces_and_overloads(dev):
    module = dev.compile(SOURCE, **ARGUMENTS)
    floats, ints = np.arange(4, dtype="float32"), np.arange(4, dtype="int32")
    assert run(dev, module["ops::scale<float>"], floats, before=[0.5]) == [1, 1.5, 2, 2.5]
    assert run(dev, module["ops::scale< int >"], ints, before=[3]) == [1, 4, 7, 10]
    assert run(dev, module["put(int*, int)"], ints, after=[7]) == [7] * 4
    assert run(dev, module["put(float*, float)"], floats, after=[7.0]) == [-7] * 4
    with pytest.raises(KeyError, match="ambiguous"):
        module["put"]
    with pytest.raises(KeyError, match=r"no kernel named scale.*ops::scale<float>"):
        module["scale"]


def test_variables_are_typed_buffers_and_each_module_has_its_own(dev, program):
    module, other = dev.load(program), dev.load(program)
    weights, calls = module.variable("weights"), module.variable("stats::calls")
    assert (weights.shape, weights.dtype, calls.shape, calls.dtype) == ((2, 2), "float32", (), "uint32")
    rt.copy(weights, np.array([[1, 2], [3, 4]], "float32"))
    assert run(dev, module["weigh"], np.full(4, 10, "float32")) == [10, 20, 30, 40]
    assert calls.numpy() == 42
    assert other.variable("stats::calls").numpy() == 40
    with pytest.raises(KeyError, match="stats::calls"):
        module.variable("count")


def test_a_saved_or_pickled_program_runs_and_keeps_its_signatures(dev, program, tmp_path):
    path = tmp_path / "mon programme é.rtc"
    program.save(path)
    for source in (path, str(path), path.read_bytes(), pickle.loads(pickle.dumps(program))):
        module = dev.load(source)
        assert module.binary == program.binary
        assert run(dev, module["ops::scale<int>"], np.ones(2, "int32"), before=[2]) == [3, 3]
        with pytest.raises(TypeError, match="scale"):
            run(dev, module["ops::scale<int>"], np.ones(2, "float32"), before=[2])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "latin-1", "utf-16"])
def test_files_from_windows(dev, tmp_path, encoding):
    folder = tmp_path / "mes données"
    folder.mkdir()
    (folder / "é.h").write_bytes('#define VALUE sizeof("größe")\r\n'.encode(encoding))
    source = '// é\r\n#include "é.h"\r\n__global__ void k(int* x) { *x = VALUE; }\r\n'
    (folder / "k é.cu").write_bytes(source.encode(encoding))
    assert run(dev, dev.compile(folder / "k é.cu")["k"], np.zeros(1, "int32")) == [8]


def test_an_edited_header_changes_the_result(dev, tmp_path):
    source = "#include <value.h>\n__global__ void k(int* x) { *x = VALUE; }"
    for value in (1, 2):
        (tmp_path / "value.h").write_text(f"#define VALUE {value}")
        module = dev.compile(source, include_dirs=[tmp_path])
        assert run(dev, module["k"], np.zeros(1, "int32")) == [value]


def test_a_compile_error_shows_the_users_file_and_line(dev, tmp_path):
    (tmp_path / "my kernel.cu").write_text("\n\n__global__ void k() { oops; }\n")
    with pytest.raises(rt.CompileError, match=r"my kernel\.cu\(3\).*oops") as caught:
        dev.compile(tmp_path / "my kernel.cu")
    assert "oops" in caught.value.log


def test_bad_programs_name_their_cause_and_leave_the_device_usable(dev, program, tmp_path):
    program.save(tmp_path / "p.rtc")
    other = "sm_80" if dev.compiler.arch == "sm_75" else "sm_75"
    foreign = rt.Compiler(other).compile("__global__ void k() {}")
    cases = [
        ((tmp_path / "p.rtc").read_bytes()[:-100], "truncated program"),
        (foreign.binary[:-100], "truncated"),
        (foreign, f"compiled for {other}.*{dev.compiler.arch}"),
        (foreign.binary, f"compiled for {other}.*{dev.compiler.arch}"),
        (b"not a binary", "not a saved program"),
    ]
    for source, message in cases:
        with pytest.raises(rt.UnsupportedError, match=message):
            dev.load(source)
    assert run(dev, dev.load(program)["ops::scale<int>"], np.ones(1, "int32"), before=[2]) == [3]


def test_pickled_modules_and_kernels_of_version_1_load(cuda):
    stored = Path(__file__).parent / "data/kernels-version-1.pickle"
    module, bare, typed = pickle.loads(stored.read_bytes())
    assert bare.module is module and [str(ctype) for ctype in typed.signature] == ["int*", "int"]
    out = cuda.zeros(2, "int32")
    rt.copy(module.variable("base").view("int32"), np.array([20], "int32"))
    cuda.default_stream.launch(bare, 1, 1, out[:1], np.int32(1))
    cuda.default_stream.launch(typed, 1, 1, out[1:], 2)
    assert out.numpy().tolist() == [21, 7]


def test_a_struct_with_a_bit_field_is_checked_by_size_alone(dev):
    source = (
        "struct B { int low : 4, high : 4; int n; }; __global__ void k(B b, int* o) { *o = b.high + b.n; }"
    )
    kernel, stream, out = dev.compile(source)["k"], dev.default_stream, dev.zeros(1, "int32")
    stream.launch(kernel, 1, 1, np.array((0x30, 100), [("n", "i4"), ("low", "i4")])[()], out)
    assert out.numpy()[0] == 103
    for wrong in (bytes(4), {"low": 0, "high": 3, "n": 100}):
        with pytest.raises(TypeError, match="argument 1"):
            stream.launch(kernel, 1, 1, wrong, out)
