"""Kernels, variables and their types, as the compiler reports them."""

import platform

import pytest

import rtcore as rt

PLAIN_CHAR = "uint8" if platform.machine() == "aarch64" else "int8"

# C++ type: kind, size, alignment, dtype, lanes
BY_VALUE = {
    "bool": ("scalar", 1, 1, "bool", 1),
    "char": ("scalar", 1, 1, PLAIN_CHAR, 1),
    "signed char": ("scalar", 1, 1, "int8", 1),
    "unsigned char": ("scalar", 1, 1, "uint8", 1),
    "short": ("scalar", 2, 2, "int16", 1),
    "unsigned short": ("scalar", 2, 2, "uint16", 1),
    "int": ("scalar", 4, 4, "int32", 1),
    "const unsigned": ("scalar", 4, 4, "uint32", 1),
    "long": ("scalar", 8, 8, "int64", 1),
    "long long": ("scalar", 8, 8, "int64", 1),
    "unsigned long long": ("scalar", 8, 8, "uint64", 1),
    "size_t": ("scalar", 8, 8, "uint64", 1),
    "std::int16_t": ("scalar", 2, 2, "int16", 1),
    "char16_t": ("scalar", 2, 2, "uint16", 1),
    "float": ("scalar", 4, 4, "float32", 1),
    "double": ("scalar", 8, 8, "float64", 1),
    "half": ("scalar", 2, 2, "float16", 1),
    "__nv_bfloat16": ("scalar", 2, 2, "bfloat16", 1),
    "__nv_fp8_e4m3": ("scalar", 1, 1, "float8_e4m3fn", 1),
    "__nv_fp8_e5m2": ("scalar", 1, 1, "float8_e5m2", 1),
    "cuda::std::complex<float>": ("scalar", 8, 8, "complex64", 1),
    "cuda::std::complex<double>": ("scalar", 16, 16, "complex128", 1),
    "Signed": ("scalar", 4, 4, "int32", 1),
    "Narrow": ("scalar", 1, 1, "uint8", 1),
    "Wide": ("scalar", 8, 8, "int64", 1),
    "cuComplex": ("vector", 8, 8, "float32", 2),
    "half2": ("vector", 4, 4, "float16", 2),
    "__nv_bfloat162": ("vector", 4, 4, "bfloat16", 2),
    "__nv_fp8x4_e4m3": ("vector", 4, 4, "float8_e4m3fn", 4),
    "char3": ("vector", 3, 1, "int8", 3),
    "uchar4": ("vector", 4, 4, "uint8", 4),
    "ushort2": ("vector", 4, 4, "uint16", 2),
    "int1": ("vector", 4, 4, "int32", 1),
    "float3": ("vector", 12, 4, "float32", 3),
    "float4": ("vector", 16, 16, "float32", 4),
    "ulonglong2": ("vector", 16, 16, "uint64", 2),
    "double4_32a": ("vector", 32, 32, "float64", 4),
    "dim3": ("vector", 12, 4, "uint32", 3),
    "Padded": ("struct", 24, 8, None, 1),
    "Aligned": ("struct", 64, 64, None, 1),
    "Empty": ("struct", 1, 1, None, 1),
    "Either": ("struct", 8, 8, None, 1),
    "Box<short, 5>": ("struct", 10, 2, None, 1),
    "mine::float4": ("struct", 16, 8, None, 1),
}

# C++ type: its name, and the pointee's kind, size, dtype, lanes, const
POINTERS = {
    "float*": ("float*", "scalar", 4, "float32", 1, False),
    "const float* __restrict__": ("const float*", "scalar", 4, "float32", 1, True),
    "float* const": ("float*", "scalar", 4, "float32", 1, False),
    "volatile int*": ("int*", "scalar", 4, "int32", 1, False),
    "const volatile int*": ("const int*", "scalar", 4, "int32", 1, True),
    "const half*": ("const __half*", "scalar", 2, "float16", 1, True),
    "Narrow*": ("Narrow*", "scalar", 1, "uint8", 1, False),
    "void*": ("void*", "void", 0, None, 1, False),
    "const void*": ("const void*", "void", 0, None, 1, True),
    "const float4*": ("const float4*", "vector", 16, "float32", 4, True),
    "Padded*": ("Padded*", "struct", 24, None, 1, False),
    "Box<short, 5>*": ("Box<short, 5>*", "struct", 10, None, 1, False),
    "const Incomplete*": ("const Incomplete*", "struct", 0, None, 1, True),
    "float**": ("float**", "pointer", 8, None, 1, False),
    "const float* const*": ("const float* const*", "pointer", 8, None, 1, True),
    "float* __restrict__*": ("float**", "pointer", 8, None, 1, False),
    "const Rows*": ("const float (*)[2][3]", "vector", 24, "float32", 6, True),
    "Callback": ("int (*)(float)", "struct", 0, None, 1, False),
}

DECLARATIONS = """
#include <cstdint>
#include <cuComplex.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
#include <cuda/std/complex>
enum Signed { minus = -1 };
enum class Narrow : unsigned char { a };
enum Wide : long long { b };
struct Padded { char a; double b; int c; };
struct alignas(64) Aligned { float x; };
struct Empty {};
union Either { char c; double d; };
template <class T, int N> struct Box { T values[N]; };
namespace mine { struct float4 { double x, y; }; }
struct Incomplete;
typedef float Rows[2][3];
typedef int (*Callback)(float);
"""


@pytest.fixture(scope="module")
def parameters(build):
    types = [*BY_VALUE, *POINTERS]
    program = build(f'{DECLARATIONS} extern "C" __global__ void k({", ".join(types)}) {{}}', "compute_90")
    assert program.variables == (), "library objects are not the user's variables"
    return dict(zip(types, program._kernel("k").parameters, strict=True))


@pytest.mark.parametrize("spelling", BY_VALUE)
def test_value_types(parameters, spelling):
    found = parameters[spelling]
    assert (found.kind, found.size, found.alignment, found.dtype, found.lanes) == BY_VALUE[spelling]


@pytest.mark.parametrize("spelling", POINTERS)
def test_pointer_types(parameters, spelling):
    found = parameters[spelling]
    to = found.pointee
    assert (found.kind, found.size, found.alignment) == ("pointer", 8, 8)
    assert (found.name, to.kind, to.size, to.dtype, to.lanes, to.const) == POINTERS[spelling]


NAMES = r"""
// __global__ void in_comment(int) {}
/* __global__ void in_block(int) {} */
__device__ const char* text() { return "__global__ void in_string(int) {}"; }
#if 0
__global__ void disabled(int) {}
#endif
#define T 7
#define A B
#define KERNEL(type) __global__ void made_##type(type) {}
KERNEL(double)
extern "C" __global__ void c_name(int) {}
static __global__ void file_local(short) {}
namespace { __global__ void hidden(char*) {} }
namespace outer { namespace inner {
    __global__ void nested(long) {}
    extern "C" __global__ void c_nested(bool) {}
} }
namespace outer { inline namespace v2 { __global__ void versioned(int2) {} } }
__global__ void __launch_bounds__(128) no_parameters() {}
__global__ void twice(float*) {}
__global__ void twice(const double*, int) {}
__device__ void shadowed(int, int) {}
__global__ void shadowed(unsigned) {}
__global__ void max(float*, int) {}
template <class U, unsigned N = 2> __global__ void axpy(U, U*) {}
template <class U> __global__ void never_listed(U) {}
template <class U> __global__ void spelled_out(U) {}
template __global__ void spelled_out<float>(float);
template <class... U> __global__ void packed(U...) {}
template <class U> struct Void { typedef void type; };
template <class U> __global__ typename Void<U>::type returns(U) {}
"""

SIGNATURES = {
    "made_double": ["double"],
    "c_name": ["int"],
    "file_local": ["short"],
    "hidden": ["char*"],
    "outer::inner::nested": ["long"],
    "c_nested": ["bool"],
    "outer::v2::versioned": ["int2"],
    "no_parameters": [],
    "twice(float*)": ["float*"],
    "twice(double const*, int)": ["const double*", "int"],
    "shadowed": ["unsigned int"],
    "max": ["float*", "int"],
    "axpy<float>": ["float", "float*"],
    "axpy<size_t, T>": ["unsigned long", "unsigned long*"],
    "spelled_out<float>": ["float"],
    "packed<int, char>": ["int", "char"],
    "returns<int>": ["int"],
}


@pytest.fixture(scope="module")
def named(build):
    instances = ["axpy<float>", "axpy<float, 2>", "axpy<size_t, T>", "packed<int, char>", "returns<int>"]
    return build(NAMES, name="named", kernels=instances)


def test_every_way_to_declare_a_kernel(named):
    found = {name: [p.name for p in named._kernel(name).parameters] for name in named.kernels}
    assert found == SIGNATURES
    assert all(named._kernel(name).symbol.encode() in named.binary for name in named.kernels)


@pytest.mark.parametrize(
    ("asked", "name"),
    [
        (" axpy < float > ", "axpy<float>"),
        ("axpy<float,2>", "axpy<float>"),
        ("axpy<unsigned  long, 7u>", "axpy<size_t, T>"),
        ("::outer::inner::nested", "outer::inner::nested"),
        ("_ZN5outer5inner6nestedEl", "outer::inner::nested"),
        ("twice(float *)", "twice(float*)"),
    ],
)
def test_other_spellings_find_the_same_kernel(named, asked, name):
    assert named._kernel(asked).name == name


def test_lookups_that_fail_say_what_there_is(named):
    with pytest.raises(KeyError, match=r"named has no kernel named sapxy.*c_name"):
        named._kernel("sapxy")
    with pytest.raises(KeyError, match=r"ambiguous.*twice\(float\*\), twice\(double const\*, int\)"):
        named._kernel("twice")
    with pytest.raises(KeyError, match="kernels="):
        named._kernel("never_listed<int>")
    with pytest.raises(KeyError, match="It has no variables"):
        named._variable("x")
    with pytest.raises(TypeError, match="must be a string"):
        named._kernel(0)


def test_variables():
    program = rt.Compiler().compile("""
        struct Pair { int a; double b; };
        __device__ int counter;
        __constant__ float table[4][3];
        __device__ const short fixed[2] = {1, 2};
        __managed__ double shared_with_host;
        static __device__ float4 corners[8];
        __device__ Pair pair;
        __device__ float* pointers[2];
        namespace { __device__ bool flag; }
        namespace physics { __constant__ double g; extern "C" { __device__ unsigned seed; } }
        __global__ void k(double* x) {
            static int calls;
            __shared__ float tile[32];
            tile[threadIdx.x] = sin(*x);
            printf("%d %f", calls++, tile[0]);
        }""")
    found = {
        v.name: (v.element.name, v.element.size, v.shape) for v in map(program._variable, program.variables)
    }
    assert found == {
        "counter": ("int", 4, ()),
        "table": ("float", 4, (4, 3)),
        "fixed": ("const short", 2, (2,)),
        "shared_with_host": ("double", 8, ()),
        "corners": ("float4", 16, (8,)),
        "pair": ("Pair", 16, ()),
        "pointers": ("float*", 8, (2,)),
        "flag": ("bool", 1, ()),
        "physics::g": ("double", 8, ()),
        "seed": ("unsigned int", 4, ()),
    }


def test_a_kernel_with_hundreds_of_parameters():
    program = rt.Compiler().compile(f"__global__ void k({', '.join(['int, float*'] * 150)}) {{}}")
    assert [p.name for p in program._kernel("k").parameters] == ["int", "float*"] * 150


def test_a_kernel_that_cannot_be_named_is_untyped_and_spares_the_others():
    program = rt.Compiler().compile("""
        #define OPEN(name) namespace name {
        OPEN(secret) extern "C" __global__ void lost(float) {} }
        __global__ void found(int) {}""")
    assert program._kernel("lost").parameters is None
    assert "parameter types of lost could not be found" in program.log
    assert [p.dtype for p in program._kernel("found").parameters] == ["int32"]


def test_a_kernel_does_not_take_the_types_of_its_namesake():
    program = rt.Compiler().compile("""
        namespace a { extern "C" __global__ void k(float) {} }
        __global__ void k(int) {}""")
    assert {k.symbol: k.parameters[0].name for k in program._kernel_infos} == {"k": "float", "_Z1ki": "int"}


@pytest.mark.parametrize(
    "option", ["-std=c++03", "-std=c++20", "-G", "-rdc=true", "--diag-error=177", "-DA="]
)
def test_options_do_not_disturb_signatures(option):
    program = rt.Compiler().compile("__global__ void k(float* x) { *x = 1; }", options=[option])
    assert [p.name for p in program._kernel("k").parameters] == ["float*"]


def test_complex_numbers_are_known_through_each_librarys_inline_namespace(build):
    libraries = ("std", "cuda::std", "cuda", "thrust")
    types = [f"{library}::complex<{part}>*" for library in libraries for part in ("float", "double")]
    includes = """#include <complex>
        #include <cuda/std/complex>
        #include <thrust/complex.h>
        #if __has_include(<cuda/__complex/complex.h>)  // it has no public header, and older releases lack it
        #include <cuda/__complex/complex.h>
        #else
        namespace cuda { inline namespace __4 { template <class T> struct complex { T parts[2]; }; } }
        #endif
    """
    program = build(f"{includes}__global__ void k({', '.join(types)}) {{}}", "compute_90", frontend="nvcc")
    found = program._kernel("k").parameters
    assert [parameter.name for parameter in found] == types
    assert [parameter.pointee.dtype for parameter in found] == ["complex64", "complex128"] * len(libraries)


def test_pytorchs_number_classes_have_their_dtypes(build):
    floats = ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"]
    dtypes = {"Half": "float16", "BFloat16": "bfloat16", **{dtype.capitalize(): dtype for dtype in floats}}
    includes = "".join(f"#include <c10/util/{name}.h>\n" for name in dtypes)
    source = f"{includes}__global__ void k({', '.join(f'c10::{name}*' for name in dtypes)}) {{}}"
    found = build(source, "compute_90", frontend="nvcc")._kernel("k").parameters
    assert [parameter.pointee.dtype for parameter in found] == list(dtypes.values())
