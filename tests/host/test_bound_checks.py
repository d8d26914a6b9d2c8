"""Short kernels have a second version for rows of whole warps, which decides bound checks with scalars."""

import itertools
import operator

import numpy as np
import pytest

RELATIONS = {"lt": operator.lt, "ge": operator.ge, "le": operator.le}
GRID = 3
# The index is both compared and, less its start, the address.
KERNEL = """
.version 8.0
.target sm_80
.address_size 64
.visible .entry check(.param .u64 out, .param .{type} start, .param .{type} bound) {{
    .reg .b32 %r<8>;
    .reg .b64 %d<4>;
    .reg .{type} %i, %start, %bound, %offset;
    .reg .pred %p;
    ld.param.u64 %d0, [out];
    ld.param.{type} %start, [start];
    ld.param.{type} %bound, [bound];
    mov.u32 %r0, %ctaid.x;
    mov.u32 %r1, %ntid.y;
    mov.u32 %r2, %tid.y;
    mov.u32 %r3, %ntid.x;
    mov.u32 %r4, %tid.x;
    mad.lo.u32 %r5, %r0, %r1, %r2;
    mad.lo.u32 %r6, %r5, %r3, %r4;
    cvt.{type}.u32 %offset, %r6;
    mad.lo.{type} %i, %offset, {stride}, %start;
    setp.{relation}.{type} %p, %i, %bound;
    @!%p ret;
    sub.{type} %offset, %i, %start;
    cvt.u64.{type} %d1, %offset;
    add.u64 %d2, %d0, %d1;
    st.global.u8 [%d2], 1;
    ret;
}}
"""


@pytest.mark.parametrize(("relation", "stride"), [("lt", 1), ("ge", 1), ("le", 1), ("lt", 3)])
@pytest.mark.parametrize("dtype", ["int32", "uint32", "int64", "uint64"])
def test_each_thread_decides_as_numpy_does_even_where_the_index_wraps(cpu, dtype, relation, stride):
    bits = np.iinfo(dtype).bits
    text = KERNEL.format(type=f"{'u' if dtype[0] == 'u' else 's'}{bits}", relation=relation, stride=stride)
    kernel, random = cpu.load(text)["check"], np.random.default_rng(0)
    edges = [0, 1 << 12, 1 << (bits - 1)]
    near_edges = [
        (start + int(random.integers(-100, 100)), bound + int(random.integers(-100, 100)))
        for start, bound in list(itertools.product(edges, edges)) * 6
    ]
    each_lane = [(1 << 12, (1 << 12) + distance) for distance in range(-1, 34 * stride)]
    for block, numbers in itertools.product([(32, 1), (64, 2), (48, 1), (16, 4)], near_edges + each_lane):
        count = GRID * block[0] * block[1]
        start, bound = np.array([number % (1 << bits) for number in numbers], f"uint{bits}").view(dtype)
        out = cpu.zeros((count, stride), "uint8")
        cpu.default_stream.launch(kernel, GRID, block, out, start, bound)
        expected = np.zeros((count, stride), "uint8")
        expected[:, 0] = RELATIONS[relation](np.arange(count, dtype=dtype) * stride + start, bound)
        assert np.array_equal(out.numpy(), expected), (block, start, bound)
