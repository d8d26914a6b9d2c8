"""Triton kernels, and their checks against NumPy. Triton compiles them with no GPU."""

import functools
import os
import tempfile
import warnings
from unittest import mock

import numpy as np
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

import rtcore as rt


@triton.jit
def add(x, y, out, scale, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = at < n
    tl.store(out + at, tl.load(x + at, inside) + scale * tl.load(y + at, inside), inside)


@triton.jit
def softmax(x, out, columns, BLOCK: tl.constexpr):
    column = tl.arange(0, BLOCK)
    at = tl.program_id(0) * columns + column
    row = tl.load(x + at, column < columns, other=-float("inf"))
    powers = tl.exp(row - tl.max(row, 0))
    tl.store(out + at, powers / tl.sum(powers, 0), column < columns)


@triton.jit
def layer_norm(x, weight, bias, out, columns, epsilon, BLOCK: tl.constexpr):
    column = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0) * columns + column, column < columns
    row = tl.load(x + at, inside, other=0).to(tl.float32)
    centred = tl.where(inside, row - tl.sum(row, 0) / columns, 0)
    normal = centred / tl.sqrt(tl.sum(centred * centred, 0) / columns + epsilon)
    tl.store(out + at, normal * tl.load(weight + column, inside) + tl.load(bias + column, inside), inside)


@triton.jit
def matmul(a, b, out, n, k, TILE: tl.constexpr):
    steps = tl.arange(0, TILE)
    rows, columns = tl.program_id(0) * TILE + steps[:, None], tl.program_id(1) * TILE + steps[None, :]
    total = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, k, TILE):
        left = tl.load(a + rows * k + start + steps[None, :])
        total += tl.dot(left, tl.load(b + (start + steps[:, None]) * n + columns))
    tl.store(out + rows * n + columns, total)


@triton.jit
def tiled_copy(x, out, rows, columns, TILE: tl.constexpr):
    """Its descriptors lie in scratch memory."""
    source = tl.make_tensor_descriptor(x, [rows, columns], [columns, 1], [TILE, TILE])
    target = tl.make_tensor_descriptor(out, [rows, columns], [columns, 1], [TILE, TILE])
    at = [tl.program_id(0) * TILE, tl.program_id(1) * TILE]
    target.store(at, source.load(at))


def compile_for(capability, function, types, constants, aligned=(), **options):
    """`aligned` names the arguments that are multiples of 16."""
    types = types.split() if isinstance(types, str) else types
    signature = dict(zip(function.arg_names, [*types, *["constexpr"] * len(constants)], strict=False))
    promises = {(function.arg_names.index(name),): [["tt.divisibility", 16]] for name in aligned}
    with (
        tempfile.TemporaryDirectory() as cache,
        mock.patch.dict(os.environ, TRITON_CACHE_DIR=cache),
        warnings.catch_warnings(action="ignore"),
    ):
        source = ASTSource(function, signature, constants, promises)
        return triton.compile(source, target=GPUTarget("cuda", capability, 32), options=options)


KERNELS = {
    "add": (add, "*fp32 *fp32 *fp32 fp32 i32", {"BLOCK": 512}, ("x", "y", "out", "n")),
    "softmax": (softmax, "*fp32 *fp32 i32", {"BLOCK": 256}),
    "layer_norm": (layer_norm, "*fp16 *fp16 *fp16 *fp16 i32 fp32", {"BLOCK": 256}),
    "matmul": (matmul, "*fp16 *fp16 *fp32 i32 i32", {"TILE": 32}, ("a", "b", "out", "n", "k")),
    "tiled_copy": (tiled_copy, "*fp32 *fp32 i32 i32", {"TILE": 32}, ("x", "out", "columns")),
}


@functools.cache
def _compiled(name, capability, **options):
    return compile_for(capability, *KERNELS[name], **options)


def compiled(name, capability=90, **options):
    return _compiled(name, capability, **options)


def capability(dev, name):
    """The CPU device has the tensor-core instructions of sm_80, and not Hopper's."""
    arch = dev.compiler.arch
    return int(arch.removeprefix("sm_")) if arch != "cpu" else 80 if name == "matmul" else 90


def load(dev, name, **options):
    return dev.load(rt.Program.from_triton(compiled(name, capability(dev, name), **options)))[name]


def random(*shape, dtype="float32"):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def check_add(dev, **options):
    x, y, out = random(1040), random(1040)[::-1].copy(), dev.zeros(1040, "float32")
    dev.default_stream.launch(
        load(dev, "add", **options), 3, None, dev.upload(x), dev.upload(y), out, 2, 1040
    )
    np.testing.assert_array_equal(out.numpy(), x + 2 * y)


def check_softmax(dev):
    x, out = random(5, 200), dev.zeros((5, 200), "float32")
    dev.default_stream.launch(load(dev, "softmax"), 5, None, dev.upload(x), out, 200)
    np.testing.assert_allclose(out.numpy(), np.exp(x) / np.exp(x).sum(1, keepdims=True), rtol=1e-5)


def check_layer_norm(dev):
    x, (weight, bias) = random(5, 200, dtype="float16"), random(2, 200, dtype="float16")
    out = dev.zeros(x.shape, "float16")
    inputs = map(dev.upload, (x, weight, bias))
    dev.default_stream.launch(load(dev, "layer_norm"), 5, None, *inputs, out, 200, 1e-5)
    x = x.astype("float64")
    normal = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)
    np.testing.assert_allclose(out.numpy(), normal * weight + bias, rtol=1e-3, atol=1e-4)


def check_matmul(dev):
    a, b = random(64, 128, dtype="float16"), random(128, 96, dtype="float16")
    out = dev.zeros((64, 96), "float32")
    dev.default_stream.launch(load(dev, "matmul"), (2, 3), None, dev.upload(a), dev.upload(b), out, 96, 128)
    np.testing.assert_allclose(out.numpy(), a.astype("float64") @ b.astype("float64"), atol=1e-3)


def check_tiled_copy(dev):
    x, out = random(64, 96), dev.zeros((64, 96), "float32")
    dev.default_stream.launch(load(dev, "tiled_copy"), (2, 3), None, dev.upload(x), out, 64, 96)
    np.testing.assert_array_equal(out.numpy(), x)
