"""What the CPU device lacks is a CompileError that names the feature and the user's line."""

import numpy as np
import pytest

import rtcore as rt

# The second line of each is the one at fault.
UNSUPPORTED = {
    "tensor cores": """#include <mma.h>
        using namespace nvcuda::wmma; __global__ void k(float* x) { store_matrix_sync(x, \
        fragment<accumulator, 16, 16, 16, float>(), 16, mem_row_major); }""",
    "textures": "__global__ void k(cudaTextureObject_t t, float* x) {\n*x = tex2D<float>(t, 0.f, 0.f); }",
    "surfaces": "__global__ void k(cudaSurfaceObject_t s) {\nsurf2Dwrite(1.f, s, 0, 0); }",
    "grid-wide barriers": """#include <cooperative_groups.h>
        __global__ void k() { cooperative_groups::this_grid().sync(); }""",
    "asynchronous barriers": """__global__ void k(long* x) {
        asm volatile("mbarrier.init.b64 [%0], 1;" :: "l"(x)); }""",
    "SIMD intrinsics": """__global__ void k(unsigned* x) {
        asm("vadd4.u32.u32.u32 %0, %0, %0, %0;" : "+r"(*x)); }""",
}


@pytest.mark.parametrize("feature", UNSUPPORTED)
def test_a_feature_outside_the_subset(cpu, feature):
    with pytest.raises(rt.CompileError, match=rf"mine\.cu:[12]: error: .*not support .*{feature}") as caught:
        cpu.compile(UNSUPPORTED[feature], name="mine")
    assert "#ifndef __RTCORE_CPU__" in str(caught.value)


def test_an_instruction_in_a_header_is_reported_there(cpu, tmp_path):
    (tmp_path / "lane é.h").write_text(
        '\n\n__device__ int lane() { int n; asm("vadd.u32.u32.u32 %0, 1, 2;" : "=r"(n)); return n; }'
    )
    (tmp_path / "k.cu").write_text('#include "lane é.h"\n__global__ void k(int* x) { *x = lane(); }')
    with pytest.raises(rt.CompileError, match=r"lane é\.h:3: error: .*vadd\.u32"):
        cpu.compile(tmp_path / "k.cu")


def test_what_no_kernel_reaches_is_not_refused(cpu):
    module = cpu.compile(
        """
        __device__ __noinline__ float unused(cudaTextureObject_t t) { return tex1D<float>(t, 0); }
        __global__ void k(int* x) {
            asm volatile("" ::: "memory");
        #ifndef __RTCORE_CPU__
            asm("vadd.u32.u32.u32 %0, 1, 2;" : "=r"(*x));
        #else
            *x = sizeof "asm(__shared__)";
        #endif
        }""",
        options=["-rdc=true"],
    )
    x = cpu.zeros(1, "int32")
    cpu.default_stream.launch(module["k"], 1, 1, x)
    assert np.array_equal(x.numpy(), [16])


@pytest.mark.parametrize("name", ['q"uo\\te', "tab\t", "\udce9 not utf-8"])
def test_any_folder_name_compiles(cpu, tmp_path, name):
    (tmp_path / name).mkdir()
    (tmp_path / name / "k.cu").write_text("__global__ void k(int* x) { assert(x); }")
    assert list(cpu.compile(tmp_path / name / "k.cu")) == ["k"]


def test_loaded_ptx_is_given_no_advice_about_macros(cpu):
    with pytest.raises(rt.CompileError, match=r"module\.ptx:3: error: .*the instruction frobnicate\.u32\.$"):
        cpu.load(".version 8.0\n.target sm_80\n.entry k() { frobnicate.u32; }")


def test_only_the_barrier_of_a_grid_is_refused_in_a_debug_build(cpu):
    source = """#include <cooperative_groups.h>
        __global__ void k(int* x) {{ auto grid = cooperative_groups::this_grid(); {}; }}"""
    x = cpu.zeros(6, "int32")
    count = "if (*(volatile int*)x < 0) __trap(); atomicAdd(x + grid.thread_rank(), grid.size())"
    kernel = cpu.compile(source.format(count), options=["-G"])["k"]
    cpu.default_stream.launch(kernel, 2, 3, x)
    assert x.numpy().tolist() == [6] * 6
    for barrier in ("grid.sync()", "grid.barrier_arrive()"):
        with pytest.raises(rt.CompileError, match="grid-wide barriers"):
            cpu.compile(source.format(barrier), options=["-G"])


@pytest.mark.parametrize("write", ["st.const.u32 [c], 1", "red.add.u32 [c], 1", "st.param.u32 [n], 1"])
def test_ptx_that_writes_to_constants_is_refused(cpu, write):
    with pytest.raises(rt.CompileError, match=r"module\.ptx:4: error: .*cannot be written"):
        cpu.load(f".version 8.0\n.target sm_80\n.const .u32 c;\n.entry k(.param .u32 n) {{ {write}; }}")
