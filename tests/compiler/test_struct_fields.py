"""The fields of struct parameters, as the compiler reports them."""

import pytest

import rtcore as rt
from rtcore._compiler import fields, nvrtc

SOURCE = """
#include <cuda_fp16.h>
namespace ns {
struct Inner { short table[2][3]; enum E : unsigned char { top = 200 } narrow; enum { minus = -1 } sign; };
}
namespace mine { struct float4 { double x, y; }; }
namespace c10 { template <class T> struct alignas(2 * sizeof(T)) complex { T re, im; }; }
typedef float real;
struct Empty {};
struct Base { int first; };
struct Incomplete;
struct Bits { int a : 3; int b; };
union Either { int i; float f; };
struct Anonymous { int a; union { int i; float f; }; };
struct Virtual { virtual __device__ void f() {} int v; };
struct Abstract { virtual __device__ void f() = 0; };
struct Hiding : Base { int first; };
struct Built { __device__ Built(int) : fixed(1) {} __device__ ~Built() { __trap(); } const int fixed; };
template <class T> struct Params : Empty, Base {
    real gain;
    const T* __restrict__ data;
    ns::Inner inner[2];
    float4 vector;
    __half half;
    bool flag;
    c10::complex<float> phase;
    mine::float4 own;
    Bits bits;
    Params* next;
    Incomplete* handle;
    const void* raw;
    const int4* quads;
    float* const* table;
    float (*rows)[4];
    int (*callback)(int);
    static const int constant = 1;
  private:
    unsigned long long hidden;
};
extern "C" __global__ void k(Params<double>, const Params<char>* __restrict__, Built, Empty, Base**) {}
__global__ void opaque(Bits, Either, Anonymous, Virtual*, Abstract*, Hiding, Incomplete*, CUtensorMap) {}
namespace { template <class T> __global__ void instance(const T) {} }
"""


@pytest.fixture(scope="module")
def program(build):
    return build(SOURCE, "compute_90", kernels=["instance<Base>"])


def summary(ctype):
    return {
        field.name: (field.offset, field.type.name, field.type.dtype, field.shape) for field in ctype.fields
    }


def test_fields_have_names_offsets_and_types(program):
    params = program._kernel("k").parameters[0]
    assert summary(params) == {
        "first": (0, "int", "int32", ()),
        "gain": (4, "float", "float32", ()),
        "data": (8, "const double*", None, ()),
        "inner": (16, "Inner", None, (2,)),
        "vector": (64, "float4", "float32", ()),
        "half": (80, "__half", "float16", ()),
        "flag": (82, "bool", "bool", ()),
        "phase": (88, "complex<float>", "complex64", ()),
        "own": (96, "float4", None, ()),
        "bits": (112, "Bits", None, ()),
        "next": (120, "Params<double>*", None, ()),
        "handle": (128, "Incomplete*", None, ()),
        "raw": (136, "const void*", None, ()),
        "quads": (144, "const int4*", None, ()),
        "table": (152, "float* const*", None, ()),
        "rows": (160, "float (*)[4]", None, ()),
        "callback": (168, "function*", None, ()),
        "hidden": (176, "unsigned long long", "uint64", ()),
    }
    types = {field.name: field.type for field in params.fields}
    inner = [(field.offset, field.type.dtype, field.shape) for field in types["inner"].fields]
    assert inner == [(0, "int16", (2, 3)), (12, "uint8", ()), (16, "int32", ())]
    assert list(summary(types["own"])) == ["x", "y"]
    quad = types["quads"].pointee
    assert (quad.dtype, quad.lanes, quad.size, quad.alignment, quad.const) == ("int32", 4, 16, 16, True)
    assert types["bits"].fields is None and types["next"].pointee.fields is None
    assert "-G" not in program.log


def test_a_pointee_has_fields_one_level_down(program):
    _, pointer, built, empty, table = program._kernel("k").parameters
    assert summary(pointer.pointee)["data"] == (8, "const char*", None, ()) and pointer.pointee.const
    assert summary(built) == {"fixed": (0, "const int", "int32", ())}
    assert empty.fields == () and table.pointee.pointee.fields is None
    assert list(summary(program._kernel("instance<Base>").parameters[0])) == ["first"]


def test_what_names_and_offsets_cannot_describe_has_no_fields(program):
    parameters = program._kernel("opaque").parameters
    assert [(ctype.pointee or ctype).fields for ctype in parameters] == [None] * 8
    tensor_map = parameters[-1]
    assert (tensor_map.name, tensor_map.size, tensor_map.alignment) == ("CUtensorMap", 128, 128)


def test_fields_are_saved(program, tmp_path):
    program.save(tmp_path / "p.rtc")
    assert rt.Program.load(tmp_path / "p.rtc")._kernel_infos == program._kernel_infos


def test_only_a_struct_parameter_costs_another_compile(monkeypatch):
    runs, run = [], nvrtc.run
    monkeypatch.setattr(nvrtc, "run", lambda *arguments: runs.append(1) or run(*arguments))
    source = "struct P { int n; }; __device__ P p; __global__ void k(float4*, %s) {}"
    counts = []
    for parameter in ("int", "P", "P"):
        program = rt.Compiler("compute_90").compile(source % parameter, options=["-lineinfo", "--dopt=on"])
        counts.append(len(runs))
    assert counts == [2, 5, 5]
    assert list(summary(program._kernel("k").parameters[1])) == ["n"]


def test_a_struct_that_doubles_at_each_level_is_cut_short():
    levels = "".join(f"struct S{n + 1} {{ S{n} a, b; }};" for n in range(20))
    program = rt.Compiler("compute_90").compile(
        f"struct S0 {{ char c; }}; {levels} __global__ void k(S20*) {{}}"
    )
    assert program._kernel("k").parameters[0].pointee.fields is None and fields.MAX_FIELDS < 2**20


def test_a_source_that_a_debug_build_changes_is_checked_by_size():
    source = "struct P { int n;\n#ifdef __CUDACC_DEBUG__\n%s\n#endif\n}; __global__ void k(P) {}"
    for member, warns in [("int more;", False), ("#error no", True)]:
        program = rt.Compiler("compute_90").compile(source % member)
        assert program._kernel("k").parameters[0].fields is None
        assert ("checked only by their size" in program.log) == warns
