"""mma, ldmatrix and cp.async against NumPy, with the layouts that the PTX manual gives."""

import numpy as np
import pytest
from ml_dtypes import bfloat16
from numpy.testing import assert_array_equal

import rtcore as rt
from conformance.kernels import Kernels

RNG = np.random.default_rng(0)
DTYPES = {"f16": "float16", "bf16": bfloat16, "tf32": "float32", "s8": "int8", "u8": "uint8"}
DTYPES |= {"f32": "float32", "s32": "int32"}


def run(cpu, body, *arrays, block=32):
    """The kernel has %a, %b and so on, which point to each array's row for the thread."""
    names = "abcd"[: len(arrays)]
    text = f""".version 8.0
        .target sm_80
        .address_size 64
        .visible .entry k({", ".join(f".param .u64 {name}" for name in names)}) {{
            .reg .b32 %t, %s, %r<16>; .reg .b64 %a, %b, %c, %d; .shared .align 16 .b8 tile[512];
            mov.u32 %t, %tid.x; mov.u32 %s, tile; mad.lo.u32 %s, %t, 16, %s;"""
    for name, array in zip(names, arrays, strict=True):
        text += f"ld.param.u64 %{name}, [{name}]; mad.wide.u32 %{name}, %t, {array[0].nbytes}, %{name};\n"
    Kernels(cpu, cpu.load(f"{text}{body} ret; }}")).run("k", 1, block, *arrays)


def registers(first, count):
    return "{" + ", ".join(f"%r{first + index}" for index in range(count)) + "}"


def fragments(matrix, per_lane):
    """Four lanes share a row of each block of 8 rows. The blocks go down before they go across."""
    blocks = matrix.reshape(-1, 8, matrix.shape[1] // (4 * per_lane), 4, per_lane)
    return np.ascontiguousarray(blocks.transpose(1, 3, 2, 0, 4)).reshape(32, -1)


@pytest.mark.parametrize(
    ("depth", "given", "summed"),
    [
        (16, "f16", "f32"),
        (8, "f16", "f32"),
        (16, "f16", "f16"),
        (16, "bf16", "f32"),
        (8, "tf32", "f32"),
        (32, "s8", "s32"),
        (16, "u8", "s32"),
    ],
)
def test_mma(cpu, depth, given, summed):
    a, b, c = (
        RNG.integers(0 if given == "u8" else -7, 8, shape) for shape in ((16, depth), (depth, 8), (16, 8))
    )
    operands = [each.astype(DTYPES[given]) for each in (a, b.T)]
    parts = [
        *(fragments(each, 4 // each.itemsize) for each in operands),
        fragments(c.astype(DTYPES[summed]), 2),
    ]
    a_list, b_list, c_list = (registers(4 * index, part[0].nbytes // 4) for index, part in enumerate(parts))
    body = "".join(
        f"ld.global.b32 %r{4 * index + word}, [%{'abc'[index]}+{4 * word}];"
        for index, part in enumerate(parts)
        for word in range(part[0].nbytes // 4)
    )
    body += f"mma.sync.aligned.m16n8k{depth}.row.col.{summed}.{given}.{given}.{summed} "
    body += (
        f"{c_list}, {a_list}, {b_list}, {c_list}; st.global.v{parts[2][0].nbytes // 4}.b32 [%c], {c_list};"
    )
    run(cpu, body, *parts)
    assert_array_equal(parts[2], fragments(a @ b + c, 2))


@pytest.mark.parametrize(("count", "transposed"), [(1, False), (2, True), (4, False), (4, True)])
def test_ldmatrix_after_cp_async(cpu, count, transposed):
    rows, out = RNG.integers(0, 1 << 16, (32, 8), "uint16"), np.zeros((32, count, 2), "uint16")
    body = f"""cp.async.cg.shared.global [%s], [%a], 16; cp.async.commit_group;
        cp.async.wait_group 0; bar.sync 0;
        ldmatrix.sync.aligned.m8n8.x{count}{".trans" * transposed}.shared.b16 {registers(0, count)}, [%s];"""
    run(cpu, body + "".join(f"st.global.b32 [%b+{4 * i}], %r{i};" for i in range(count)), rows, out)
    for index, matrix in enumerate(rows.reshape(4, 8, 8)[:count]):
        assert_array_equal(out[:, index], (matrix.T if transposed else matrix).reshape(32, 2))


def test_cp_async_reads_only_its_source_size_and_fills_with_zeros(cpu):
    source, out = RNG.integers(1, 256, (32, 16), "uint8"), np.ones((32, 16), "uint8")
    body = f"""rem.u32 %r4, %t, 17; cp.async.ca.shared.global [%s], [%a], 16, %r4; cp.async.wait_all;
        ld.shared.v4.b32 {registers(0, 4)}, [%s]; st.global.v4.b32 [%b], {registers(0, 4)};"""
    expected = source * (np.arange(16) < np.arange(32)[:, None] % 17)
    run(cpu, body, source, out)
    assert_array_equal(out, expected)
    with rt.check_kernels():
        run(cpu, body, source, out)
    assert_array_equal(out, expected)


def test_part_of_a_warp_is_a_fault(cpu):
    with pytest.raises(rt.DeviceFaultError, match="needs a whole warp"):
        run(cpu, "ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%r0}, [%s];", np.zeros((32, 1)), block=20)


@pytest.mark.parametrize(("modifier", "expected"), [("", -(1 << 31) + 15), (".satfinite", (1 << 31) - 1)])
def test_an_integer_sum_wraps_or_saturates(cpu, modifier, expected):
    sums = np.full((32, 4), (1 << 31) - 1, "int32")
    four = registers(0, 4)
    body = f"""ld.global.v4.b32 {four}, [%a]; mov.b32 %r4, 0x01010101;
        mma.sync.aligned.m16n8k16.row.col{modifier}.s32.s8.s8.s32 {four}, {{%r4, %r4}}, {{%r4}}, {four};
        st.global.v4.b32 [%a], {four};"""
    run(cpu, body, sums)
    assert (sums == expected).all()


AFTER_A_SPIN = """
__device__ __noinline__ int spin(bool waits) {
    __shared__ volatile int flag;
    if (threadIdx.x == 0) flag = 0;
    __syncthreads();
    if (threadIdx.x == 32) flag = 1;
    if (threadIdx.x == 0) while (!flag) {}
    if (waits) __syncthreads();
    return 3 * threadIdx.x;
}
__device__ float multiply() {
    float a = 0, b = 0, c = 0, d = 0;
    asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3},{%4,%4},{%4},{%0,%1,%2,%3};"
                 : "+f"(a), "+f"(b), "+f"(c), "+f"(d) : "r"(0x3c003c00));
    return a;
}
__device__ __noinline__ int both(int kept, bool waits) { return spin(waits) + multiply() + kept; }
__global__ void k(int* x, bool in_call, bool waits) {
    int kept = x[threadIdx.x];
    x[threadIdx.x] = kept + (in_call ? both(kept, waits) : spin(waits) + multiply() + kept);
}"""


@pytest.mark.parametrize("waits", [True, False])
@pytest.mark.parametrize("in_call", [True, False])
def test_a_warp_that_has_spun_apart_meets_again(cpu, in_call, waits):
    x = np.arange(64, dtype="int32") * 50
    Kernels(cpu, cpu.compile(AFTER_A_SPIN)).run("k", 1, 64, x, in_call, waits)
    assert_array_equal(x, np.arange(64) * 103 + 8)
