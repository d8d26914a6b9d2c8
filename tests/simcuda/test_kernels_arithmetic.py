"""The simulator's arithmetic against NumPy and Python's exact numbers.

Each table pairs CUDA C expressions of `a`, `b` and `c` with what they should give.
"""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

from simcuda.kernels.harness import Module

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

C_TYPES = {
    np.uint32: "unsigned",
    np.uint64: "unsigned long long",
    np.int64: "long long",
    np.float32: "float",
    np.float64: "double",
    np.float16: "__half",
    ml_dtypes.bfloat16: "__nv_bfloat16",
}
COUNT = 300  # the last warp is not full


def evaluate(expressions, operands, result_type=None, prelude="", options=()):
    operand_type = operands.dtype.type
    result_type = result_type or operand_type
    count = operands.shape[1]
    lines = "\n".join(f"out[{row} * n + i] = {text};" for row, text in enumerate(expressions))
    source = f"""{prelude}
    typedef {C_TYPES[operand_type]} T;
    extern "C" __global__ void table(const T* in, {C_TYPES[result_type]}* out, int n) {{
        int i = blockIdx.x * blockDim.x + threadIdx.x;
        if (i >= n) return;
        T a = in[i], b = in[n + i], c = in[2 * n + i];
        {lines}
    }}"""
    out = np.zeros((len(expressions), count), result_type)
    Module.compile(source, *options).run("table", -(-count // 128), 128, operands, out, count)
    return dict(zip(expressions, out, strict=True))


def operands_from(edges, random):
    """Every pair of edge values, then the random ones."""
    a, b = np.meshgrid(edges, edges)
    return np.concatenate([np.stack([a.ravel(), b.ravel(), np.roll(a.ravel(), 3)]), random], axis=1)


def random_bits(dtype):
    data = np.random.default_rng(0).bytes(3 * COUNT * np.dtype(dtype).itemsize)
    return np.frombuffer(data, dtype).reshape(3, COUNT)


def integers(dtype):
    top = np.iinfo(dtype).max
    return operands_from(np.array([0, 1, 31, 32, 33, top // 2, top // 2 + 1, top], dtype), random_bits(dtype))


def floats(dtype):
    info = ml_dtypes.finfo(dtype)
    edges = [0.0, -0.0, 1, -1, 0.5, 2.5, -3.5, info.max, info.smallest_subnormal, np.inf, -np.inf, np.nan]
    ordinary = np.random.default_rng(1).normal(0, 30, (3, COUNT)).astype(dtype)
    return operands_from(
        np.array(edges).astype(dtype), np.concatenate([ordinary, random_bits(dtype)], axis=1)
    )


def signed(value, bits=32):
    return (value + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1)


def check_integers(table, dtype, **how):
    operands = integers(dtype)
    for text, got in evaluate(table, operands, **how).items():
        expected = [table[text](*row) % 2 ** (8 * got.itemsize) for row in operands.T.tolist()]
        assert got.tolist() == expected, text


def check_floats(table, operands, result_type=None, ulps=0, **how):
    for text, got in evaluate(table, operands, result_type, **how).items():
        expected = np.asarray(table[text](*operands.astype(np.float64))).astype(got.dtype)
        info = ml_dtypes.finfo(got.dtype)
        np.testing.assert_allclose(
            got.astype(np.float64),
            expected.astype(np.float64),
            rtol=ulps * float(info.eps),
            atol=ulps * float(info.smallest_subnormal),
            err_msg=text,
        )


def byte(word, index):
    return word >> 8 * index & 0xFF


def test_32_bit_integers():
    check_integers(
        {
            "a * b + c - (a ^ ~b | c & a)": lambda a, b, c: a * b + c - (a ^ ~b | c & a),
            "b ? a / b + a % b : 0": lambda a, b, c: sum(divmod(a, b)) if b else 0,
            "int(a) / -7": lambda a, b, c: int(signed(a) / -7),
            "int(a) % int(b / 2 + 2)": lambda a, b, c: int(math.fmod(signed(a), signed(b // 2 + 2))),
            "int(a) >> b % 32": lambda a, b, c: signed(a) >> b % 32,
            "(a << b % 32) + (a >> c % 32)": lambda a, b, c: (a << b % 32) + (a >> c % 32),
            "min(a, b) + max(int(a), int(c))": lambda a, b, c: min(a, b) + max(signed(a), signed(c)),
            "abs(int(a))": lambda a, b, c: abs(signed(a)),
            "int(a) <= int(b) && a != c": lambda a, b, c: signed(a) <= signed(b) and a != c,
            "short(a) * (signed char)b": lambda a, b, c: signed(a, 16) * signed(b, 8),
            "__mulhi(a, b)": lambda a, b, c: signed(a) * signed(b) >> 32,
            "__umulhi(a, b)": lambda a, b, c: a * b >> 32,
            "__mul24(a, b)": lambda a, b, c: signed(a, 24) * signed(b, 24),
            "__umul24(a, b)": lambda a, b, c: a % 2**24 * (b % 2**24),
            "__sad(a, b, c)": lambda a, b, c: abs(signed(a) - signed(b)) + c,
            "__hadd(int(a), int(b))": lambda a, b, c: signed(a) + signed(b) >> 1,
            "__popc(a)": lambda a, b, c: a.bit_count(),
            "__clz(a)": lambda a, b, c: 32 - a.bit_length(),
            "__ffs(a)": lambda a, b, c: (a & -a).bit_length(),
            "__fns(a, 0, 2)": lambda a, b, c: (a & a - 1 & -(a & a - 1)).bit_length() - 1,
            "__brev(a)": lambda a, b, c: int(f"{a:032b}"[::-1], 2),
            "__funnelshift_l(a, b, c)": lambda a, b, c: (b << 32 | a) << c % 32 >> 32,
            "__funnelshift_rc(a, b, c)": lambda a, b, c: (b << 32 | a) >> min(c, 32),
            "__byte_perm(a, b, c)": lambda a, b, c: sum(
                byte(b << 32 | a, c >> 4 * i & 7) << 8 * i for i in range(4)
            ),
            "__dp4a(int(a), int(b), int(c))": lambda a, b, c: (
                c + sum(signed(byte(a, i), 8) * signed(byte(b, i), 8) for i in range(4))
            ),
            "__dp2a_hi(a, b, c)": lambda a, b, c: c + a % 2**16 * byte(b, 2) + (a >> 16) * byte(b, 3),
            "__vabsdiffu4(a, b)": lambda a, b, c: sum(
                abs(byte(a, i) - byte(b, i)) << 8 * i for i in range(4)
            ),
            "__vsadu2(a, b)": lambda a, b, c: abs(a % 2**16 - b % 2**16) + abs((a >> 16) - (b >> 16)),
            "__vadd2(a, b)": lambda a, b, c: (a + b) % 2**16 + ((a >> 16) + (b >> 16) << 16),
            "__vimax_s16x2_relu(a, b)": lambda a, b, c: sum(
                max(signed(a >> shift, 16), signed(b >> shift, 16), 0) << shift for shift in (0, 16)
            ),
            'PTX("bfe.s32 %0, %1, 5, 9;")': lambda a, b, c: signed(a >> 5, 9),
            'PTX("bfe.u32 %0, %1, 28, 9;")': lambda a, b, c: a >> 28,
            'PTX("bfi.b32 %0, %1, %2, 8, 4;")': lambda a, b, c: b & ~0xF00 | a % 16 << 8,
            'PTX("lop3.b32 %0, %1, %2, %3, 0xCA;")': lambda a, b, c: a & b | ~a & c,
            'PTX("shl.b32 %0, %1, %2;")': lambda a, b, c: a << min(b, 32),
            'PTX("szext.wrap.s32 %0, %1, 7;")': lambda a, b, c: signed(a, 7),
            'PTX("bmsk.clamp.b32 %0, %1, %2;")': lambda a, b, c: 2 ** min(b, 32) - 1 << min(a, 32),
            'PTX("slct.u32.s32 %0, %1, %2, %3;")': lambda a, b, c: a if signed(c) >= 0 else b,
            'PTX("set.lo.u32.u32 %0, %1, %2;")': lambda a, b, c: -(a < b),
            'PTX("cvt.sat.s8.s32 %0, %1;")': lambda a, b, c: min(max(signed(a), -128), 127),
            'PTX("add.sat.s32 %0, %1, %2;")': lambda a, b, c: min(
                max(signed(a) + signed(b), -(2**31)), 2**31 - 1
            ),
            'PTX("{.reg .b32 t; mad.lo.cc.u32 t, %1, %2, %3; madc.hi.u32 %0, %1, %2, 0;}")': (
                lambda a, b, c: a * b + c >> 32
            ),
            'PTX("{.reg .b32 t; sub.cc.u32 t, %1, %2; subc.u32 %0, %3, 0;}")': lambda a, b, c: c - (a < b),
            'PTX("{.reg .pred p, q; setp.lt.u32 p|q, %1, %2; selp.u32 %0, 5, 6, q; @!q mov.u32 %0, 15;}")': (
                lambda a, b, c: 15 if a < b else 5
            ),
        },
        np.uint32,
        prelude='#define PTX(s) [&] { T d; asm(s : "=r"(d) : "r"(a), "r"(b), "r"(c)); return d; }()',
    )


def test_64_bit_integers():
    check_integers(
        {
            "a * b - c": lambda a, b, c: a * b - c,
            "b ? a / b ^ a % b : 0": lambda a, b, c: a // b ^ a % b if b else 0,
            "(long long)a >> b % 64": lambda a, b, c: signed(a, 64) >> b % 64,
            "(long long)int(a) * int(b)": lambda a, b, c: signed(a) * signed(b),
            "__mul64hi(a, b)": lambda a, b, c: signed(a, 64) * signed(b, 64) >> 64,
            "__umul64hi(a, b)": lambda a, b, c: a * b >> 64,
            "__popcll(a) + 100 * __clzll(b)": lambda a, b, c: a.bit_count() + 100 * (64 - b.bit_length()),
            "__brevll(a)": lambda a, b, c: int(f"{a:064b}"[::-1], 2),
            "llmin(a, b)": lambda a, b, c: min(signed(a, 64), signed(b, 64)),
            "((unsigned __int128)a << 64 | b) / (c | 1)": lambda a, b, c: (a << 64 | b) // (c | 1),
            "((unsigned __int128)a << 64 | b) % (c | 1)": lambda a, b, c: (a << 64 | b) % (c | 1),
            "((__int128)a * b - c) >> 60": lambda a, b, c: a * b - c >> 60,
        },
        np.uint64,
        options=["--device-int128"],
    )


def exactly_rounded(operation, mode, dtype):
    """Rounds the exact result of `operation` as the suffix `mode` of an intrinsic says."""

    def one(*operands):
        exact = operation(*map(Fraction, operands))
        nearest = dtype(float(exact))
        if mode == "rn" or Fraction(float(nearest)) == exact:
            return nearest
        upward = mode == "ru" or (mode == "rz" and exact < 0)
        on_that_side = (Fraction(float(nearest)) > exact) == upward
        return nearest if on_that_side else np.nextafter(nearest, dtype(np.inf if upward else -np.inf))

    return lambda *columns: [one(*row) for row in zip(*columns, strict=True)]


@pytest.mark.parametrize(("dtype", "letter"), [(np.float32, "f"), (np.float64, "d")])
def test_rounding_modes(dtype, letter):
    operations = {
        f"__{letter}add_MODE(a, b)": lambda a, b, c: a + b,
        f"__{letter}mul_MODE(a, b)": lambda a, b, c: a * b,
        f"__{letter}div_MODE(a, b)": lambda a, b, c: a / b,
        f"__{letter}rcp_MODE(a)": lambda a, b, c: 1 / a,
        f"__fma{letter.strip('d')}_MODE(a, b, c)": lambda a, b, c: a * b + c,
    }
    table = {}
    for mode in ("rn", "rz", "ru", "rd"):
        for text, operation in operations.items():
            table[text.replace("MODE", mode)] = exactly_rounded(operation, mode, dtype)
        table[f"__double2float_{mode}(a)"] = exactly_rounded(lambda a, b, c: a, mode, np.float32)
        table[f"__ll2float_{mode}((long long)a * 1234567)"] = exactly_rounded(
            lambda a, b, c: int(a) * 1234567, mode, np.float32
        )
    check_floats(table, np.random.default_rng(2).normal(0, 100, (3, 100)).astype(dtype))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_exact_float_operations(dtype):
    table = {
        "a - b": lambda a, b, c: a - b,
        "a / b": lambda a, b, c: a / b,
        "sqrt(a)": lambda a, b, c: np.sqrt(a),
        "-fabs(a)": lambda a, b, c: -abs(a),
        "fmin(a, b)": lambda a, b, c: np.fmin(a * 1, b * 1),  # the product makes a signalling NaN quiet
        "fmax(a, b)": lambda a, b, c: np.fmax(a * 1, b * 1),
        "copysign(a, b)": lambda a, b, c: np.copysign(a, b),
        "fmod(a, b)": lambda a, b, c: np.fmod(a, b),
        "floor(a)": lambda a, b, c: np.floor(a),
        "ceil(a)": lambda a, b, c: np.ceil(a),
        "rint(a)": lambda a, b, c: np.rint(a),
        "trunc(a)": lambda a, b, c: np.trunc(a),
        "a < b ? a : c": lambda a, b, c: np.where(a < b, a, c),
        "!(a >= b) + 2 * (a != b)": lambda a, b, c: ~(a >= b) + 2 * (a != b),
        "isnan(a) + 2 * isinf(b)": lambda a, b, c: np.isnan(a) + 2 * np.isinf(b),
        "__saturatef(a)": lambda a, b, c: np.clip(np.nan_to_num(a), 0, 1).astype(np.float32),
    }
    check_floats(table, floats(dtype))


def test_floats_saturate_when_converted_to_integers():
    cases = {
        "__float2int_rz(a)": (np.trunc, -(2**31), 2**31 - 1, 0),
        "__float2int_rn(a)": (np.rint, -(2**31), 2**31 - 1, 0),
        "__float2uint_ru(a)": (np.ceil, 0, 2**32 - 1, 0),
        "__float2ll_rd(a)": (np.floor, -(2**63), 2**63 - 1, -(2**63)),
        "__double2int_rz(a)": (np.trunc, -(2**31), 2**31 - 1, -(2**31)),
    }
    operands = floats(np.float32)
    for text, got in evaluate(cases, operands, np.int64).items():
        rounded, least, most, for_nan = cases[text]
        expected = [
            int(min(max(a, least), most)) if a == a else for_nan for a in rounded(operands[0]).tolist()
        ]
        assert got.tolist() == expected, text


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_math_library(dtype):
    same_in_numpy = ["exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sin", "cos", "tan"]
    same_in_numpy += ["sinh", "cosh", "tanh", "cbrt"]
    table = {f"{name}(a)": lambda a, b, c, name=name: getattr(np, name)(a) for name in same_in_numpy}
    table |= {
        "asin(a)": lambda a, b, c: np.arcsin(a),
        "atan2(a, b)": lambda a, b, c: np.arctan2(a, b),
        "pow(a, b)": lambda a, b, c: np.power(a * 1, b * 1),
        "hypot(a / 4, b / 4)": lambda a, b, c: np.hypot(a / 4, b / 4),  # an ulp above the maximum is inf
        "rsqrt(a)": lambda a, b, c: 1 / np.sqrt(a),
        "erf(a)": lambda a, b, c: [math.erf(x) for x in a],
        "erfc(a)": lambda a, b, c: [math.erfc(x) for x in a],
    }
    check_floats(table, floats(dtype), ulps=5)


def test_fast_math_flushes_subnormals():
    table = {
        "expf(a) / b": lambda a, b, c: np.exp(a) / b,
        "logf(b + 2) * sinf(a) + sqrtf(b)": lambda a, b, c: np.log(b + 2) * np.sin(a) + np.sqrt(b),
        "c * 1e-20f * (b * 1e-19f)": lambda a, b, c: 0 * a,
    }
    operands = np.random.default_rng(3).uniform(0.5, 2, (3, COUNT)).astype(np.float32)
    check_floats(table, operands, ulps=8, options=["--use_fast_math"])


@pytest.mark.parametrize(
    ("dtype", "header", "name"),
    [(np.float16, "cuda_fp16.h", "half"), (ml_dtypes.bfloat16, "cuda_bf16.h", "bfloat16")],
)
def test_16_bit_floats(dtype, header, name):
    def rounded_down(a):
        nearest = a.astype(dtype)
        return np.where(nearest.astype(np.float64) > a, np.nextafter(nearest, dtype(-np.inf)), nearest)

    def times(a, factor):
        return (a.astype(np.float32) * np.float32(factor)).astype(np.float64)

    pair = "__halves2half2" if name == "half" else "__halves2bfloat162"
    table = {
        "a + b": lambda a, b, c: a + b,
        "a * b": lambda a, b, c: a * b,
        "-__habs(a)": lambda a, b, c: -abs(a),
        "__hfma(a, b, c)": lambda a, b, c: a * b + c,
        "__hfma_relu(a, b, c)": lambda a, b, c: np.maximum(a * b + c, 0),
        "__hmax(a, b)": lambda a, b, c: np.fmax(a * 1, b * 1),
        "__hmin_nan(a, b)": lambda a, b, c: np.minimum(a, b),
        "a <= b ? a : c": lambda a, b, c: np.where(a <= b, a, c),
        "hfloor(a)": lambda a, b, c: np.floor(a),
        "T(float(a) * 1.37f)": lambda a, b, c: times(a, 1.37),
        f"__float2{name}_rd(float(a) * 1.37f)": lambda a, b, c: rounded_down(times(a, 1.37)),
        "T(i * 37 - 5000)": lambda a, b, c: np.arange(len(a)) * 37.0 - 5000,
        f"({pair}(a, b) * {pair}(b, c)).x": lambda a, b, c: a * b,
        f"({pair}(a, b) - {pair}(b, c)).y": lambda a, b, c: b - c,
        f"__hgt2({pair}(a, b), {pair}(b, c)).y": lambda a, b, c: 1.0 * (b > c),
        f"__floats2{pair.removeprefix('__halves2')}_rn(a, b).y": lambda a, b, c: b,
    }
    approximate = {
        "a / b": lambda a, b, c: a / b,
        "hexp(a)": lambda a, b, c: np.exp(a),
        "hsqrt(a)": lambda a, b, c: np.sqrt(a),
    }
    check_floats(table, floats(dtype), prelude=f"#include <{header}>")
    check_floats(approximate, floats(dtype), ulps=1, prelude=f"#include <{header}>")


def test_8_bit_floats():
    def through(dtype):
        most = float(ml_dtypes.finfo(dtype).max)
        return lambda a, b, c: np.clip(a, -most, most).astype(np.float32).astype(dtype)

    table = {
        "float(__nv_fp8_e4m3(a))": through(ml_dtypes.float8_e4m3fn),
        "float(__nv_fp8_e5m2(a))": through(ml_dtypes.float8_e5m2),
    }
    check_floats(table, floats(np.float32), prelude="#include <cuda_fp8.h>")
