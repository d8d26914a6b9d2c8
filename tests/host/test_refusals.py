"""What the CPU device lacks is a CompileError that names the feature and the user's line."""

import numpy as np
import pytest

import rtcore as rt

# The second line of each is the one at fault.
UNSUPPORTED = {
    "inline PTX": '__global__ void k(int* x) {\nasm volatile("mov.u32 %0, %%laneid;" : "=r"(*x)); }',
    "tensor cores": """#include <mma.h>
        using namespace nvcuda::wmma;
        __global__ void k(float* x) { fragment<accumulator, 16, 16, 16, float> c; fill_fragment(c, 0);
        store_matrix_sync(x, c, 16, mem_row_major); }""",
    "textures": "__global__ void k(cudaTextureObject_t t, float* x) {\n*x = tex2D<float>(t, 0.f, 0.f); }",
    "surfaces": "__global__ void k(cudaSurfaceObject_t s) {\nsurf2Dwrite(1.f, s, 0, 0); }",
    "grid-wide barriers": """#include <cooperative_groups.h>
        __global__ void k() { cooperative_groups::this_grid().sync(); }""",
    "asynchronous copies": """#include <cuda_pipeline_primitives.h>
        __global__ void k(int* x) { __shared__ int s; __pipeline_memcpy_async(&s, x, 4);
        __pipeline_commit(); __pipeline_wait_prior(0); x[1] = s; }""",
    "SIMD intrinsics": "__global__ void k(unsigned* x) {\n*x = __vadd4(x[1], x[2]); }",
    "address space queries": "__global__ void k(int* x) {\n*x = __isGlobal(x); }",
    "8-bit floating point": "\n#include <cuda_fp8.h>\n__global__ void k(__nv_fp8_e4m3* x) {}",
}


@pytest.mark.parametrize("feature", UNSUPPORTED)
def test_a_feature_outside_the_subset(cpu, feature):
    with pytest.raises(rt.CompileError, match=rf"mine\.cu:[12]: error: .*not support .*{feature}") as caught:
        cpu.compile(UNSUPPORTED[feature], name="mine")
    assert "#ifndef __RTCORE_CPU__" in str(caught.value)


def test_inline_ptx_in_a_header_is_reported_there(cpu, tmp_path):
    (tmp_path / "lane é.h").write_text(
        '\n\n__device__ int lane() { int n; asm("mov.u32 %0, 1;" : "=r"(n)); return n; }'
    )
    (tmp_path / "k.cu").write_text('#include "lane é.h"\n__global__ void k(int* x) { *x = lane(); }')
    with pytest.raises(rt.CompileError, match=r"lane é\.h:3: error: .*inline PTX"):
        cpu.compile(tmp_path / "k.cu")


def test_what_no_kernel_reaches_is_not_refused(cpu):
    module = cpu.compile("""
        __device__ inline void unused() { asm("exit;"); }
        __global__ void k(int* x) {
            asm volatile("" ::: "memory");
        #ifndef __RTCORE_CPU__
            asm("mov.u32 %0, 1;" : "=r"(*x));
        #else
            *x = sizeof "asm(__shared__)";
        #endif
        }""")
    x = cpu.zeros(1, "int32")
    cpu.default_stream.launch(module["k"], 1, 1, x)
    assert np.array_equal(x.numpy(), [16])


def test_what_only_the_host_compiler_rejects_shows_the_users_line(cpu):
    source = (
        "struct S { int x; };\n\n__global__ void k(float* x) { int i = *x; __device_builtin__ S s; *x = i; }"
    )
    with pytest.raises(rt.CompileError, match=r"mine\.cu:3") as caught:
        cpu.compile(source, name="mine")
    assert "rtcore_cpu::To" not in caught.value.log


@pytest.mark.parametrize("name", ['q"uo\\te', "tab\t", "\udce9 not utf-8"])
def test_any_folder_name_compiles(cpu, tmp_path, name):
    (tmp_path / name).mkdir()
    (tmp_path / name / "k.cu").write_text("__global__ void k(int* x) { assert(x); }")
    assert list(cpu.compile(tmp_path / name / "k.cu")) == ["k"]
