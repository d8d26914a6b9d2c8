"""Asks the C++ compiler about types.

`__rt_probe<...>` is a kernel template that is never compiled to code. NVRTC gives the mangled name of
any instance, and so whatever the templates below computed as its arguments: for each level of a type,
from the outside in, its category, size, alignment and constness, and then the innermost type itself.
"""

import re
from dataclasses import replace

from rtcore._compiler.names import demangle
from rtcore._compiler.signature import CType

_OPAQUE, _VOID, _BOOL, _SIGNED, _UNSIGNED, _FLOAT, _POINTER, _ARRAY = range(8)
_FACTS_PER_LEVEL = 4

# It goes in front of the user's source, where their macros cannot reach it.
PROBE_HEADER = f"""
template <unsigned long...> struct __rt_facts {{}};
template <class, class> struct __rt_found {{}};
template <class> __global__ void __rt_probe() {{}}

template <class T, bool = __is_enum(T)> struct __rt_category {{ enum {{ value = {_OPAQUE} }}; }};
template <class T> struct __rt_category<T, true> : __rt_category<__underlying_type(T)> {{}};
#define __RT_CATEGORY(T, category) template <> struct __rt_category<T> {{ enum {{ value = category }}; }};
#define __RT_INTEGER(T) __RT_CATEGORY(T, ((T)-1 < (T)1 ? {_SIGNED} : {_UNSIGNED}))
__RT_CATEGORY(void, {_VOID}) __RT_CATEGORY(bool, {_BOOL})
__RT_CATEGORY(float, {_FLOAT}) __RT_CATEGORY(double, {_FLOAT})
__RT_INTEGER(char) __RT_INTEGER(signed char) __RT_INTEGER(unsigned char)
__RT_INTEGER(short) __RT_INTEGER(unsigned short) __RT_INTEGER(int) __RT_INTEGER(unsigned)
__RT_INTEGER(long) __RT_INTEGER(unsigned long) __RT_INTEGER(long long) __RT_INTEGER(unsigned long long)
__RT_INTEGER(wchar_t) __RT_INTEGER(char16_t) __RT_INTEGER(char32_t)
#ifdef __cpp_char8_t
__RT_INTEGER(char8_t)
#endif

template <class T, class = char> struct __rt_layout {{
    static const unsigned long size = 0, alignment = 1;
}};
template <class T> struct __rt_layout<T, decltype(char(sizeof(T)))> {{
    static const unsigned long size = sizeof(T), alignment = alignof(T);
}};
template <> struct __rt_layout<void> {{ static const unsigned long size = 0, alignment = 1; }};

template <class T> struct __rt_plain {{ typedef T type; enum {{ is_const = 0 }}; }};
template <class T> struct __rt_plain<volatile T> {{ typedef T type; enum {{ is_const = 0 }}; }};
template <class T> struct __rt_plain<const T> {{ typedef T type; enum {{ is_const = 1 }}; }};
template <class T> struct __rt_plain<const volatile T> {{ typedef T type; enum {{ is_const = 1 }}; }};

template <class T, bool C, unsigned long... F> struct __rt_level {{
    typedef __rt_layout<T> L;
    typedef __rt_found<__rt_facts<F..., __rt_category<T>::value, L::size, L::alignment, C>, T> type;
}};
template <class T, unsigned long... F>
struct __rt_walk : __rt_level<typename __rt_plain<T>::type, __rt_plain<T>::is_const, F...> {{}};
template <class T, bool C, unsigned long... F>
struct __rt_level<T*, C, F...> : __rt_walk<T, F..., {_POINTER}, sizeof(T*), alignof(T*), C> {{}};
template <class T, bool C, unsigned long... F>
struct __rt_level<T* __restrict__, C, F...> : __rt_level<T*, C, F...> {{}};
template <class T, bool C, unsigned long... F> struct __rt_level<T&, C, F...> : __rt_level<T*, C, F...> {{}};
template <class T, unsigned long N, bool C, unsigned long... F>
struct __rt_level<T[N], C, F...> : __rt_walk<T, F..., {_ARRAY}, N, 1, C> {{}};

// From an overload set, this chooses the one function that returns void.
template <class... A> __device__ auto __rt_function(void (*)(A...)) -> void (*)(A...);
template <class T> __device__ T& __rt_object(T*);
template <class T> struct __rt_variable;
template <class T> struct __rt_variable<T&> : __rt_walk<T> {{}};

// A variable of this type has a T in it, and runs none of T's constructors.
template <class T, bool = __is_abstract(T)> union __rt_holder {{
    char none;
    T value;
    __device__ __rt_holder() {{}}
    __device__ ~__rt_holder() {{}}
}};
template <class T> union __rt_holder<T, true> {{ char none; }};
template <class T> struct __rt_target {{ typedef __rt_holder<typename __rt_plain<T>::type> type; }};
template <class T> struct __rt_target<T*> : __rt_target<T> {{}};
template <class T> struct __rt_target<T* __restrict__> : __rt_target<T> {{}};
template <class T> struct __rt_target<T&> : __rt_target<T> {{}};
"""

_FACTS = re.compile(r"__rt_factsIJ((?:Lm\d+E)+)")
_INNERMOST = re.compile(r"__rt_facts<[^>]*>, (.*?) ?> ?>\(\)")
_VERSIONED_SCOPE = re.compile(
    r"(?:(?<=\bstd::)|(?<=\bcuda::))__\d+::|(?<=\bthrust::)(?:THRUST_\w+_NS|_V_\w+)::"
)
VECTOR = re.compile(r"(u?)(char|short|int|long|longlong|float|double)([1-4])(?:_(16|32)a)?")
_LANE_BITS = {"char": 8, "short": 16, "int": 32, "long": 64, "longlong": 64, "float": 32, "double": 64}
_FLOAT8 = {"e4m3": "float8_e4m3fn", "e5m2": "float8_e5m2", "e8m0": "float8_e8m0fnu"}

TENSOR_MAP = "CUtensorMap"

# Classes that stand for numbers: the dtype, the lanes, and the size that the real class has.
_NUMBER_CLASSES = {
    "__half": ("float16", 1, 2),
    "__half2": ("float16", 2, 4),
    "__nv_bfloat16": ("bfloat16", 1, 2),
    "__nv_bfloat162": ("bfloat16", 2, 4),
    "dim3": ("uint32", 3, 12),
    **{f"__nv_fp8_{name}": (dtype, 1, 1) for name, dtype in _FLOAT8.items()},
    **{f"__nv_fp8x{n}_{name}": (dtype, n, n) for name, dtype in _FLOAT8.items() for n in (2, 4)},
    **dict.fromkeys(("c10::Half", "cutlass::half_t", "Eigen::half"), ("float16", 1, 2)),
    **dict.fromkeys(("c10::BFloat16", "cutlass::bfloat16_t", "Eigen::bfloat16"), ("bfloat16", 1, 2)),
    **{
        f"c10::{dtype.capitalize()}": (dtype, 1, 1)
        for dtype in (*_FLOAT8.values(), "float8_e4m3fnuz", "float8_e5m2fnuz")
    },
    **{f"cutlass::float_{name}_t": (_FLOAT8[name], 1, 1) for name in ("e4m3", "e5m2")},
    "cutlass::float_ue8m0_t": (_FLOAT8["e8m0"], 1, 1),
    **{
        f"{library}::complex<{part}>": facts
        for library in ("std", "cuda::std", "cuda", "thrust", "c10", "cutlass")
        for part, facts in {
            "float": ("complex64", 1, 8),
            "double": ("complex128", 1, 16),
            **dict.fromkeys(("__half", "c10::Half", "cutlass::half_t"), ("float16", 2, 4)),
            **dict.fromkeys(("__nv_bfloat16", "c10::BFloat16", "cutlass::bfloat16_t"), ("bfloat16", 2, 4)),
        }.items()
    },
}
_SCOPE = re.compile(r"\w+::")
_BARE_NUMBER_CLASSES = {_SCOPE.sub("", name): facts for name, facts in _NUMBER_CLASSES.items()}


def kernel_probes(address: str, parameter_count: int, number: int) -> tuple[str, list[str]]:
    """Gives one line of declarations, and name expressions: the kernel's own, then one per parameter."""
    pointer, split = f"__rt_pointer{number}", f"__rt_split{number}"
    types = [f"__rt_type{index}" for index in range(parameter_count)]
    members = "".join(f"typedef {name} {name}_is; " for name in types)
    declarations = (
        f"typedef decltype(__rt_function({address})) {pointer}; template <class> struct {split}; "
        f"template <{', '.join(f'class {name}' for name in types)}> "
        f"struct {split}<void (*)({', '.join(types)})> {{ {members}}}; "
        f'static_assert(sizeof({split}<{pointer}>) > 0, "");'
    )
    probes = (f"&__rt_probe<__rt_walk<{split}<{pointer}>::{name}_is>::type>" for name in types)
    return declarations, [f"static_cast<{pointer}>({address})", *probes]


def struct_variable(name: str, number: int, index: int) -> str:
    """Declares a variable that holds a parameter's struct. It follows the kernel's `kernel_probes`."""
    return f"__rt_target<__rt_split{number}<__rt_pointer{number}>::__rt_type{index}_is>::type {name};"


def variable_probes(address: str, number: int) -> tuple[str, list[str]]:
    declaration = f"typedef __rt_variable<decltype(__rt_object({address}))>::type __rt_variable{number};"
    return declaration, [f"&__rt_probe<__rt_variable{number}>"]


def read_probe(symbol: str) -> tuple[CType, tuple[int, ...]]:
    """Gives the type without its outer array extents, and those extents."""
    facts = _FACTS.search(symbol)
    assert facts, symbol
    numbers = list(map(int, re.findall(r"\d+", facts[1])))
    *outer, innermost = (numbers[i : i + _FACTS_PER_LEVEL] for i in range(0, len(numbers), _FACTS_PER_LEVEL))
    category, size, alignment, _ = innermost
    # An array's constness is its elements'.
    const = bool(innermost[3])
    for level in reversed(outer):
        if level[0] != _ARRAY:
            break
        const = const or bool(level[3])
    name = _INNERMOST.search(demangle(symbol))
    ctype = _innermost(_VERSIONED_SCOPE.sub("", name[1]) if name else "struct", category, size, alignment)
    if const:
        ctype = as_const(ctype)

    shape: tuple[int, ...] = ()
    for category, size, _, is_const in reversed(outer):
        if category == _ARRAY:
            shape = (size, *shape)
        else:
            ctype, shape = pointer_to(ctype, shape, bool(is_const)), ()
    return ctype, shape


def scalar(name: str, family: str, size: int) -> CType:
    """`family` is "bool", "int", "uint" or "float"."""
    return CType(name, "scalar", size, size, family if family == "bool" else f"{family}{size * 8}")


def as_const(ctype: CType) -> CType:
    return replace(ctype, name=f"const {ctype.name}", const=True)


def pointer_to(target: CType, shape: tuple[int, ...] = (), const: bool = False) -> CType:
    """`shape` makes the target an array, and `const` is the pointer's own."""
    extents = "".join(f"[{extent}]" for extent in shape)
    spelling = f"{target.name} (*){extents}" if shape else f"{target.name}*{' const' * const}"
    if target.size == 0 and target.name.endswith(")"):
        spelling = target.name.replace(" (", " (*)(", 1)
    pointee = _array_of(target, shape, extents) if shape else target
    return CType(spelling, "pointer", 8, 8, const=const, pointee=pointee)


def is_tensor_map(ctype: CType) -> bool:
    return ctype.name.endswith(TENSOR_MAP)


def by_bare_name(name: str) -> CType | None:
    """The library's type that has this name, were its namespaces left out."""
    if name in (TENSOR_MAP, f"{TENSOR_MAP}_st"):
        return CType(TENSOR_MAP, "struct", 128, 64)
    if vector := VECTOR.fullmatch(name):
        lane, lanes = _LANE_BITS[vector[2]] // 8, int(vector[3])
        alignment = int(vector[4] or (lane if lanes == 3 else min(lane * lanes, 16)))
        return _innermost(name, _OPAQUE, lane * lanes, alignment)
    if facts := _BARE_NUMBER_CLASSES.get(_SCOPE.sub("", name)):
        dtype, lanes, size = facts
        # The libraries agree on no more than the alignment of a part.
        parts = 2 if dtype.startswith("complex") else lanes
        return CType(name, "scalar" if lanes == 1 else "vector", size, size // parts, dtype, lanes)
    return None


def _array_of(element: CType, shape: tuple[int, ...], extents: str) -> CType:
    """The row that a `float (*)[4]` points to is checked like a vector."""
    count = 1
    for extent in shape:
        count *= extent
    name, size = element.name + extents, element.size * count
    if element.dtype is None:
        return CType(name, "struct", size, element.alignment, const=element.const)
    return replace(element, name=name, kind="vector", size=size, lanes=element.lanes * count)


def _innermost(name: str, category: int, size: int, alignment: int) -> CType:
    if category == _VOID:
        return CType(name, "void", 0, 1)
    if category != _OPAQUE:
        return scalar(
            name, {_BOOL: "bool", _SIGNED: "int", _UNSIGNED: "uint", _FLOAT: "float"}[category], size
        )
    if name == f"{TENSOR_MAP}_st":
        name = TENSOR_MAP
    if vector := VECTOR.fullmatch(name):
        bits, lanes = _LANE_BITS[vector[2]], int(vector[3])
        family = "float" if vector[2] in ("float", "double") else f"{vector[1]}int"
        if size * 8 == bits * lanes:
            return CType(name, "vector", size, alignment, f"{family}{bits}", lanes)
    dtype, lanes, expected_size = _NUMBER_CLASSES.get(name, (None, 1, None))
    if size == expected_size:
        return CType(name, "scalar" if lanes == 1 else "vector", size, alignment, dtype, lanes)
    return CType(name, "struct", size, alignment)
