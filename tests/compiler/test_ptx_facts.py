"""What a kernel's PTX, or its cubin, says about launching it."""

import ctypes
import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st

import rtcore as rt
from rtcore._compiler import fatbin, flow, foreign, loading, nvrtc

WRITES = """
__device__ float* kept;
__device__ __noinline__ void callee(float* x) { *x = 0; }
struct Wide { float* a; float* b; };
extern "C" {
__global__ void plain(float* in, float* out, int n) { for (int i = 0; i < n; i++) out[i] = in[i]; }
__global__ void chosen(float* a, float* b, float* in) { (in[0] > 0 ? a : b)[1] = in[1]; }
__global__ void atomic(int* in, int* counts) { atomicAdd(counts + *in, 1); }
__global__ void compared(float* a, float* b, int* out) { *out = a == b; }
__global__ void stored(float* escapes, float* in) { kept = escapes + int(*in); }
__global__ void passed(float* x, float* unused) { callee(x); }
__global__ void table(float** rows) { rows[0][0] = 1; }
__global__ void shuffled(float* x) { *(float*)__shfl_xor_sync(~0u, (size_t)(x + threadIdx.x), 1) = 1; }
__global__ void indexed(const __grid_constant__ Wide w, int* in) { (&w.a)[*in][0] = 1; }
__global__ void copied(float* in, float* out) {
    __shared__ float s[4];
    unsigned to = __cvta_generic_to_shared(s);
    asm volatile("cp.async.ca.shared.global [%0], [%1], 16;" :: "r"(to), "l"(in));
    asm volatile("prefetch.global.L2 [%0];" :: "l"(in));
    asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], 16;" :: "l"(out), "r"(to));
}
__global__ void __cluster_dims__(2, 3) clustered(float* x) {}
}"""
WRITTEN = {
    "plain": [False, True],
    "chosen": [True, True, False],
    "atomic": [False, True],
    "compared": [False, False, True],
    "stored": [True, False],
    "passed": [True, False],
    "table": [False],
    "shuffled": [True],
    "indexed": [True, False],
    "copied": [False, True],
}
BARRIERS = """
#include <cooperative_groups.h>
namespace cg = cooperative_groups;
__device__ __noinline__ void callee() { cg::this_grid().sync(); }
__global__ void always(int* x, int n) { if (threadIdx.x < n) *x = 1; cg::this_grid().sync(); x[1] = 2; }
__global__ void always_both(int* x) {
    auto g = cg::this_grid();
    if (*x) { x[2] = 1; g.sync(); } else { g.sync(); *x = 3; }
}
__device__ __noinline__ int outer(int* x) { callee(); return *x; }
__device__ __noinline__ void maybe(int* x) { if (*x) callee(); }
__global__ void always_call(int* x) { x[1] = outer(x); }
__global__ void some_deep(int* x) { maybe(x); }
__global__ void some_branch(int* x) { if (*x) cg::this_grid().sync(); }
__global__ void some_loop(int n) { auto g = cg::this_grid(); for (int i = 0; i < n; i++) g.sync(); }
__global__ void some_valid() { auto g = cg::this_grid(); if (g.is_valid()) g.sync(); }
__global__ void some_call(int* x) { if (*x) callee(); }
__device__ __noinline__ void leave() { asm volatile("exit;"); }
__device__ __noinline__ void leave_if(int* x) { if (*x) leave(); }
__global__ void some_exit(int* x) { leave_if(x); cg::this_grid().sync(); }
__global__ void none_rank(int* x) { x[cg::this_grid().thread_rank()] = 1; }
__global__ void none_block() { cg::this_thread_block().sync(); __trap(); }
"""


def described(binary, name):
    program = loading.read_program(binary, "sm_90")
    return foreign.describe(program, program._kernel(name))


def written(kernel):
    return [parameter.written for parameter in kernel.parameters if parameter.size >= 8]


@pytest.fixture(scope="module")
def output():
    return nvrtc.run(WRITES, "writes.cu", {}, ["--gpu-architecture=sm_90"], [])


@pytest.mark.parametrize("name", WRITTEN)
def test_writes_are_found_in_ptx(output, name):
    assert written(described(output.ptx.encode(), name)) == WRITTEN[name]


def test_a_cubin_tells_its_writes_only_with_line_information(output):
    assert described(output.cubin, "plain").parameters is None
    cubin = nvrtc.run(WRITES, "writes.cu", {}, ["--gpu-architecture=sm_90", "-lineinfo"], []).cubin
    assert {name: written(described(cubin, name)) for name in WRITTEN} == WRITTEN


def image(kind, arch, content, flags=0, full_size=0):
    padded = content.ljust(-(-len(content) // 8) * 8, b"\0")
    packed_size = len(content) if full_size else 0
    header = struct.pack(
        "<H2xIQI4xHHI8xQ8xQ", kind, 64, len(padded), packed_size, 0, 9, arch, flags, full_size
    )
    return header + padded


def compress(flags, data):
    room = ctypes.create_string_buffer(2 * len(data))
    if flags == 0x8000:
        size = ctypes.CDLL("libzstd.so.1").ZSTD_compress(
            room, ctypes.c_size_t(len(room)), data, ctypes.c_size_t(len(data)), 1
        )
    else:
        size = ctypes.CDLL("liblz4.so.1").LZ4_compress_default(data, room, len(data), len(room))
    return room.raw[:size]


@pytest.mark.parametrize("flags", [0, 0x2000, 0x8000])
def test_a_fatbin_tells_its_writes_from_the_ptx_of_the_same_architecture(output, flags):
    def with_ptx(arch, content):
        images = image(2, 90, output.cubin) + image(1, arch, content, flags, len(text) if flags else 0)
        return described(struct.pack("<4sHHQ", fatbin.MAGIC, 1, 16, len(images)) + images, "plain")

    text = output.ptx.encode()
    content = compress(flags, text) if flags else text
    assert written(with_ptx(90, content)) == [False, True]
    assert with_ptx(80, content).parameters is None
    assert with_ptx(90, b"\xff" * 64).parameters is None


def test_a_required_cluster_and_block_are_found(output):
    own = rt.Compiler("compute_90").compile("__global__ void __cluster_dims__(2, 3) k() {}")._kernel("k")
    for kernel in (own, described(output.cubin, "clustered"), described(output.ptx.encode(), "clustered")):
        assert (kernel.block, kernel.cluster) == (None, (2, 3, 1))
    text = ".version 8.0\n.target sm_90\n.entry k() .maxnreg 32 .reqntid 32, 4 { ret; }"
    assert (described(text, "k").block, described(text, "k").cluster) == ((32, 4, 1), None)


@pytest.mark.parametrize("options", ["", "-G", "-Ofc=min", "-G -Ofc=max"])
def test_grid_barriers_are_found(build, options):
    program = build(BARRIERS, "compute_90", options=options.split())
    found = {kernel.name: kernel.grid_barrier for kernel in program._kernel_infos}
    assert found == {name: name.partition("_")[0] for name in found} and len(found) == 11


def test_with_cg_debug_this_grid_is_itself_a_barrier(build):
    program = build(BARRIERS, "compute_90", options=["-G", "-DCG_DEBUG"])
    found = [program._kernel(name).grid_barrier for name in ("none_rank", "some_branch", "none_block")]
    assert found == ["always", "some", "none"]


@pytest.mark.parametrize(
    "frontend, options, waits",
    [
        ("nvrtc", "-G", "debug"),
        ("nvrtc", "-G --dopt=on", "release"),
        ("nvrtc", "-G -U__CUDACC_DEBUG__", "release"),
        ("nvrtc", "-Ofc=max", "release"),
        ("nvcc", "-G -rdc=true", "debug"),
    ],
)
def test_the_barriers_of_an_unoptimised_build_are_those_of_its_own_source(build, frontend, options, waits):
    source = """#include <cooperative_groups.h>
        namespace { template <bool debug> __global__ void k(int* x) {
            auto grid = cooperative_groups::this_grid();
            x[grid.thread_rank()] = 1;
        #ifdef __CUDACC_DEBUG__
            if (debug) grid.sync();
        #else
            if (!debug) grid.sync();
        #endif
        } }
        __global__ void other(int* x) { if (*x) cooperative_groups::this_grid().sync(); }"""
    kernels = {"debug": "k<true>", "release": "k<false>"}
    program = build(source, frontend=frontend, options=options.split(), kernels=list(kernels.values()))
    found = {kind: program._kernel(name).grid_barrier for kind, name in kernels.items()}
    assert found == {"debug": "none", "release": "none", waits: "always"}
    assert program._kernel("other").grid_barrier == "some"


def test_a_kernel_never_takes_the_barriers_of_a_namesake(build):
    source = """#include <cooperative_groups.h>
        static __global__ void k(int* x) { if (*x) cooperative_groups::this_grid().sync(); }
        void first() { k<<<1, 1>>>(0); }
        namespace {
            __global__ void k(int* x) { cooperative_groups::this_grid().sync(); }
            void hidden() { k<<<1, 1>>>(0); }
        }
        void second() { hidden(); }"""
    program = build(source, frontend="nvcc", options=["-G", "-rdc=true"])
    assert [each.grid_barrier for each in program._kernel_infos if each.symbol.endswith("_Z1kPi")] == ["some"]


@pytest.mark.parametrize("public", ["k", "_Z1kv"])
def test_a_public_name_wins_over_a_static_one_that_was_linked_in(public):
    def symbol_of(name, *symbols):
        entries = "".join(f".entry {symbol}() {{ ret; }}\n" for symbol in symbols)
        return described(f".version 8.0\n.target sm_90\n{entries}", name).symbol

    static, lookalike = f"__nv_static_14__0104d998_a_cu_{public}", "__nv_static_1_a_k"
    assert symbol_of("k", static, public) == public
    assert symbol_of(static, static, public) == static
    assert symbol_of("k", static, lookalike) == static


TOKENS = [
    ".entry k",
    ".func",
    ".param .u64 p",
    ".param",
    "ld.param.u64 %r, [p]",
    "st.global.u32 [%r], 0",
    "call k",
]
TOKENS += ["mov.u32 %r, %envreg1", "setp.eq.u32 %p, %r, 0", "bra L", "trap", "ret", "L:", "@%p", ".reqntid 0"]


@given(st.lists(st.sampled_from([*TOKENS, *'(){}[];,"\n', "/*"]), max_size=30))
def test_any_text_can_be_analysed(tokens):
    for text in (" ".join(tokens), f".entry k(.param .u64 p) {{ {'; '.join(tokens)} }}"):
        code = flow.Code(text)
        for symbol, function in code.functions.items():
            assert len(code.written(symbol)) == len(function.parameters)
            kernel = code.with_requirements(flow.KernelInfo(symbol, symbol, None))
            assert kernel.grid_barrier == "none" or "%envreg1" in text


def test_a_compile_that_wants_sm_90a_says_so():
    source = '__global__ void k() { asm volatile("wgmma.fence.sync.aligned;"); }'
    with pytest.raises(rt.CompileError, match=r'dev\.compiler\.arch = "sm_90a"'):
        rt.Compiler("sm_90").compile(source)
    assert rt.Compiler("sm_90a").compile(source).kernels == ("k",)
