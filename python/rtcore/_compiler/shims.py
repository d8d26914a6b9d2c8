"""Shims for the standard headers that GPU code includes and NVRTC lacks.

NVRTC already declares the math functions, printf, assert, malloc and memcpy, so the C headers need
only types and constants. The C++ headers forward to CCCL, which is slow to compile and so is kept out
of the C ones.
"""

_STDDEF = """
#ifndef NULL
#define NULL 0
#endif
#ifndef offsetof
#define offsetof(type, member) ((size_t)__INTADDR__(&((type*)0)->member))
#endif
"""

# These must be the types that the toolkit's headers choose under NVRTC, which are not glibc's.
_STDINT = """
typedef signed char int8_t;
typedef short int16_t;
typedef int int32_t;
typedef long long int64_t;
typedef unsigned char uint8_t;
typedef unsigned short uint16_t;
typedef unsigned int uint32_t;
typedef unsigned long long uint64_t;
typedef int64_t intptr_t;
typedef uint64_t uintptr_t;
typedef int64_t intmax_t;
typedef uint64_t uintmax_t;
"""
_WIDTHS = (8, 16, 32, 64)
_STDINT += "".join(
    f"typedef {u}int{n}_t {u}int_least{n}_t, {u}int_fast{n}_t;\n" for u in ("", "u") for n in _WIDTHS
)
_STDINT_TYPES = [
    *(f"{u}int{kind}{n}_t" for u in ("", "u") for kind in ("", "_least", "_fast") for n in _WIDTHS),
    *("intptr_t", "uintptr_t", "intmax_t", "uintmax_t"),
]

_SYS_TYPES = """
typedef unsigned short ushort;
typedef unsigned int uint;
typedef unsigned long ulong;
typedef long ssize_t;
"""

_STDINT_MACROS = {
    "INT8_MIN": "(-128)",
    "INT8_MAX": "127",
    "UINT8_MAX": "255",
    "INT16_MIN": "(-32768)",
    "INT16_MAX": "32767",
    "UINT16_MAX": "65535",
    "INT32_MIN": "(-2147483647 - 1)",
    "INT32_MAX": "2147483647",
    "UINT32_MAX": "4294967295U",
    "INT64_MIN": "(-9223372036854775807LL - 1)",
    "INT64_MAX": "9223372036854775807LL",
    "UINT64_MAX": "18446744073709551615ULL",
    **dict.fromkeys(("INTPTR_MIN", "INTMAX_MIN"), "INT64_MIN"),
    **dict.fromkeys(("INTPTR_MAX", "INTMAX_MAX"), "INT64_MAX"),
    **dict.fromkeys(("UINTPTR_MAX", "UINTMAX_MAX"), "UINT64_MAX"),
    "PTRDIFF_MIN": "(-9223372036854775807L - 1)",
    "PTRDIFF_MAX": "9223372036854775807L",
    "SIZE_MAX": "18446744073709551615UL",
    **dict.fromkeys(("INT8_C(x)", "INT16_C(x)", "INT32_C(x)", "UINT8_C(x)", "UINT16_C(x)"), "x"),
    "UINT32_C(x)": "x##U",
    **dict.fromkeys(("INT64_C(x)", "INTMAX_C(x)"), "x##LL"),
    **dict.fromkeys(("UINT64_C(x)", "UINTMAX_C(x)"), "x##ULL"),
}

_PRINT_MACROS = {
    f"PRI{letter}{n}": f'"{"ll" if n == 64 else ""}{letter}"' for letter in "diouxX" for n in _WIDTHS
}

_LIMITS_MACROS = {
    "CHAR_BIT": "8",
    "SCHAR_MIN": "(-128)",
    "SCHAR_MAX": "127",
    "UCHAR_MAX": "255",
    "CHAR_MIN": r"('\xff' < 0 ? -128 : 0)",
    "CHAR_MAX": r"('\xff' < 0 ? 127 : 255)",
    "SHRT_MIN": "(-32768)",
    "SHRT_MAX": "32767",
    "USHRT_MAX": "65535",
    "INT_MIN": "(-2147483647 - 1)",
    "INT_MAX": "2147483647",
    "UINT_MAX": "4294967295U",
    "LONG_MIN": "(-9223372036854775807L - 1)",
    "LONG_MAX": "9223372036854775807L",
    "ULONG_MAX": "18446744073709551615UL",
    "LLONG_MIN": "(-9223372036854775807LL - 1)",
    "LLONG_MAX": "9223372036854775807LL",
    "ULLONG_MAX": "18446744073709551615ULL",
}

_FLOAT_MACROS = {
    "FLT_RADIX": "2",
    "FLT_MANT_DIG": "24",
    "FLT_DIG": "6",
    "FLT_MIN_EXP": "(-125)",
    "FLT_MAX_EXP": "128",
    "FLT_MIN_10_EXP": "(-37)",
    "FLT_MAX_10_EXP": "38",
    "FLT_EPSILON": "1.1920928955078125e-7f",
    "FLT_MIN": "1.1754943508222875e-38f",
    "FLT_TRUE_MIN": "1.401298464324817e-45f",
    "FLT_MAX": "3.4028234663852886e+38f",
    "DBL_MANT_DIG": "53",
    "DBL_DIG": "15",
    "DBL_MIN_EXP": "(-1021)",
    "DBL_MAX_EXP": "1024",
    "DBL_MIN_10_EXP": "(-307)",
    "DBL_MAX_10_EXP": "308",
    "DBL_EPSILON": "2.220446049250313e-16",
    "DBL_MIN": "2.2250738585072014e-308",
    "DBL_TRUE_MIN": "4.9406564584124654e-324",
    "DBL_MAX": "1.7976931348623157e+308",
}

_MATH_MACROS = {
    "INFINITY": "(__builtin_bit_cast(float, 0x7f800000))",
    "HUGE_VALF": "(__builtin_bit_cast(float, 0x7f800000))",
    "HUGE_VAL": "(__builtin_bit_cast(double, 0x7ff0000000000000LL))",
    "NAN": "(__builtin_bit_cast(float, 0x7fc00000))",
    "M_E": "2.718281828459045",
    "M_LOG2E": "1.4426950408889634",
    "M_LOG10E": "0.4342944819032518",
    "M_LN2": "0.6931471805599453",
    "M_LN10": "2.302585092994046",
    "M_PI": "3.141592653589793",
    "M_PI_2": "1.5707963267948966",
    "M_PI_4": "0.7853981633974483",
    "M_1_PI": "0.3183098861837907",
    "M_2_PI": "0.6366197723675814",
    "M_2_SQRTPI": "1.1283791670955126",
    "M_SQRT2": "1.4142135623730951",
    "M_SQRT1_2": "0.7071067811865476",
}

_MATH_FUNCTIONS = """
    acos acosh asin asinh atan atan2 atanh cbrt ceil copysign cos cosh erf erfc exp exp2 expm1 fabs fdim
    floor fma fmax fmin fmod frexp hypot ilogb ldexp lgamma llrint llround log log10 log1p log2 logb lrint
    lround modf nearbyint nextafter pow remainder remquo rint round scalbln scalbn sin sinh sqrt tan tanh
    tgamma trunc
"""
_MATH_NAMES = [
    *(name + suffix for name in _MATH_FUNCTIONS.split() for suffix in ("", "f")),
    *("abs", "isfinite", "isinf", "isnan", "signbit"),
]

_FROM_CCCL = (
    "algorithm",
    "array",
    "bit",
    "complex",
    "functional",
    "limits",
    "tuple",
    "type_traits",
    "utility",
)


def _macros(macros: dict[str, str]) -> str:
    # CCCL defines many of these again, with equal values in other words, which would draw warning 47.
    return "#pragma nv_diag_suppress 47\n" + "".join(
        f"#ifndef {name.partition('(')[0]}\n#define {name} {value}\n#endif\n"
        for name, value in macros.items()
    )


def _in_std(header: str, names: list[str]) -> str:
    return f"#include <{header}>\nnamespace std {{ {' '.join(f'using ::{name};' for name in names)} }}\n"


def _from_cccl(header: str) -> str:
    return f"#include <cuda/std/{header}>\nnamespace std {{ using namespace ::cuda::std; }}\n"


_BODIES = {
    "assert.h": "#ifdef NDEBUG\n#undef assert\n#define assert(condition) ((void)0)\n#endif\n",
    "float.h": _macros(_FLOAT_MACROS),
    "inttypes.h": "#include <stdint.h>\n" + _macros(_PRINT_MACROS),
    "limits.h": _macros(_LIMITS_MACROS),
    "math.h": _macros(_MATH_MACROS),
    "stdbool.h": "",
    "stddef.h": _STDDEF,
    "stdint.h": _STDINT + _macros(_STDINT_MACROS),
    "stdio.h": "#include <stddef.h>\n",
    "stdlib.h": "#include <stddef.h>\n#include <sys/types.h>\n",
    "sys/types.h": _SYS_TYPES,
    "string.h": "#include <stddef.h>\n",
    "time.h": "#include <stddef.h>\n",
    "cassert": "#include <assert.h>\n",
    "cfloat": "#include <float.h>\n",
    "cinttypes": "#include <cstdint>\n#include <inttypes.h>\n",
    "climits": "#include <limits.h>\n",
    "cmath": _in_std("math.h", _MATH_NAMES),
    "cstddef": _in_std("stddef.h", ["size_t", "ptrdiff_t"]),
    "cstdint": _in_std("stdint.h", _STDINT_TYPES),
    "cstdio": _in_std("stdio.h", ["size_t", "printf"]),
    "cstdlib": _in_std("stdlib.h", ["size_t", "abs", "labs", "llabs", "malloc", "free"]),
    "cstring": _in_std("string.h", ["size_t", "memcpy", "memset"]),
    "ctime": _in_std("time.h", ["size_t", "clock", "clock_t"]),
    "initializer_list": "",
    # nvcc's versions bring the C headers with them, and code relies on that.
    "cuda_runtime.h": "#include <limits.h>\n#include <math.h>\n#include <stdlib.h>\n",
    "cuda.h": "#include <stdint.h>\n#include <stdlib.h>\n"
    + _macros({"CUDA_VERSION": "(__CUDACC_VER_MAJOR__ * 1000 + __CUDACC_VER_MINOR__ * 10)"}),
    "device_launch_parameters.h": "",
    **{header: _from_cccl(header) for header in _FROM_CCCL},
}

SHIMS = {name: f"#pragma once\n{body}" for name, body in _BODIES.items()}
# The real ones are for host code, so these win even where the user lists a toolkit's include folder.
ALWAYS_SHIMMED = ("cuda.h", "cuda_runtime.h")

# What nvcc gives every source unasked. Code written for NVRTC often defines these names itself, so the
# header is added only for a source that turns out to need one of them.
IMPLICIT_HEADER = "#include <cuda_runtime.h>\n#include <cmath>\n#include <cstdint>\n#include <cstdlib>\n"
IMPLICIT_NAMES = frozenset(
    [
        *(name.partition("(")[0] for name in (*_LIMITS_MACROS, *_MATH_MACROS, *_STDINT_MACROS)),
        *_MATH_NAMES,
        *_STDINT_TYPES,
        *("NULL", "offsetof", "size_t", "ssize_t", "uint", "ulong", "ushort"),
    ]
)
# Code written for NVRTC declares this type itself, so it too is added only where it turns out to be missing.
TENSOR_MAP_HEADER = (
    "typedef struct CUtensorMap_st { alignas(128) unsigned long long opaque[16]; } CUtensorMap;\n"
)
