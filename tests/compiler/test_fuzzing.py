"""Generated input for the parsers. Changed bytes are tried in test_loading and test_program_format."""

import contextlib
import ctypes

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rtcore as rt
from rtcore._compiler import container, elf, fatbin, names
from rtcore._compiler.loading import read_program

SCALARS = {
    "bool": ctypes.c_bool,
    "unsigned char": ctypes.c_ubyte,
    "short": ctypes.c_short,
    "int": ctypes.c_int,
    "unsigned long long": ctypes.c_ulonglong,
    "float": ctypes.c_float,
    "double": ctypes.c_double,
}
TEMPLATES = """
template <class A, class B> struct Pair { A a; B b; };
template <class A, class B> union Either { A a; B b; };
template <class A, int N> struct Row { A values[N]; };
template <class A> using Pointer = A*;
template <class A> using ToConst = const A* __restrict__;
"""


def record(template, base, first, second):
    layout = type(template, (base,), {"_fields_": [("a", first[1]), ("b", second[1])]})
    return f"{template}<{first[0]}, {second[0]}>", layout


# Each is a C++ spelling, and a ctypes class that has its layout.
cxx_types = st.recursive(
    st.sampled_from(list(SCALARS.items())),
    lambda inner: st.one_of(
        st.builds(record, st.just("Pair"), st.just(ctypes.Structure), inner, inner),
        st.builds(record, st.just("Either"), st.just(ctypes.Union), inner, inner),
        st.builds(lambda of, n: (f"Row<{of[0]}, {n}>", of[1] * n), inner, st.integers(1, 3)),
        st.builds(
            lambda form, to: (f"{form}<{to[0]}>", ctypes.POINTER(to[1])),
            st.sampled_from(["Pointer", "ToConst"]),
            inner,
        ),
    ),
    max_leaves=4,
)


@settings(max_examples=15)
@given(st.lists(cxx_types, min_size=8, max_size=8), st.sampled_from(["", "static", 'extern "C"']))
def test_any_signature_has_the_layout_that_ctypes_gives_it(build, types, linkage):
    parameters = ", ".join(spelling for spelling, _ in types)
    program = build(f"{TEMPLATES}{linkage} __global__ void k({parameters}) {{}}", "compute_80")
    for ctype, (spelling, layout) in zip(program._kernel("k").parameters, types, strict=True):
        assert (ctype.size, ctype.alignment) == (ctypes.sizeof(layout), ctypes.alignment(layout)), spelling
        if spelling.startswith(("Pointer", "ToConst")):
            assert ctype.pointee.size == ctypes.sizeof(layout._type_)
            assert ctype.pointee.const == spelling.startswith("ToConst")
        else:
            assert ctype.kind == ("scalar" if spelling in SCALARS else "struct")


MANGLING = [
    "_Z",
    "N",
    "E",
    "I",
    "1k",
    "2ns",
    "v",
    "i",
    "Pf",
    "PK",
    "T_",
    "S_",
    "Li1E",
    "F",
    "cl",
    "(",
    ")",
    "<",
    "é",
]


@settings(max_examples=300)
@given(st.lists(st.lists(st.sampled_from(MANGLING), max_size=8).map(lambda parts: "_Z" + "".join(parts))))
def test_any_symbol_can_be_asked_for(symbols):
    program = rt.Program(binary=b"", arch="sm_90", name="fuzz", kernels=names.name_kernels(symbols))
    for symbol in symbols:
        assert program._kernel(symbol).symbol == symbol


PTX_WORDS = [
    *(
        ".version 8.0",
        ".target sm_80",
        ".target",
        ".address_size 64",
        ".visible",
        ".extern",
        ".entry",
        ".func",
    ),
    *(".param", ".u32", ".b8", ".align 8", ".global", ".const", "k", "_Z1kv", "[4]", "[99999999999]"),
    *("(", ")", "{", "}", ",", ";", "//", "/*", "*/", '"', "\n", "\0", "é"),
]


@settings(max_examples=300)
@given(st.lists(st.sampled_from(PTX_WORDS), max_size=25), st.booleans())
def test_any_ptx_is_refused_or_ends_in_a_nul(words, has_header):
    text = ".version 8.0\n.target sm_80\n" * has_header + " ".join(words)
    with contextlib.suppress(rt.UnsupportedError):
        binary = read_program(text.encode(), "sm_90").binary
        assert binary.index(b"\0") == len(binary) - 1


@settings(max_examples=300)
@given(
    st.sampled_from([container.MAGIC, elf.MAGIC + b"\2\1", fatbin.MAGIC + b"\1\0\x10\0", b"\xff\xfe", b""]),
    st.lists(st.sampled_from([b"\0", b"\0" * 7, b"\1", b"\2", b"\x40", b"\xbe", b"\xff" * 4]), max_size=60),
    st.sampled_from(["sm_90", "cpu"]),
)
def test_noise_after_a_known_start_is_refused(magic, noise, arch):
    with pytest.raises(rt.UnsupportedError, match="The binary"):
        read_program(magic + b"".join(noise), arch)
