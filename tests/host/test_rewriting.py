"""The edits to preprocessed source: where they apply, and that no text breaks them."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rtcore._compiler.host import argument_order, casts, shifts
from rtcore._compiler.host.rewrite import Source, rewrite

EDITS = (argument_order.sequence, shifts.clamp, casts.saturate)


def edited(text, *edits):
    source = Source(f'# 1 "k.cu"\n{text}', ("/library/",))
    for edit in edits:
        edit(source)
    return source.text().partition("\n")[2]


@pytest.mark.parametrize(
    "text",
    [
        "void f() { Box<Box<int>> x; A<B<C<int>>> y; g<Box<int>>(x); }",
        "template <class A, class B = Box<A>> struct S; template <class T, int N = sizeof(T)> void f();",
        "template <class... A> auto f(A... a) { return (... << a); }",
        "Log& operator<<(Log&, int); void f() { log << x; }",
        "void f() { x = 0; p = nullptr; y = 1.5f; x <<= 1; }",
        'void f() { auto x = g(); char s[] = "a" "b"; int a[2] = {x, x}; S t = {.x = y}; }',
        "namespace n { namespace cg = groups; using T = U; enum E { a = b, c = d }; }",
        "struct S { S() = default; S& operator=(S&) = delete; virtual void f() = 0; };",
        "void f(int a = g(), int b = h()) { if (a == b || a <= b) a += b; }",
        "void f() { int* p = q; int& r = x; void (*h)(int) = g; y = pick<a, b>(x); }",
        "void f() { g(h(a), h(b)); o.g(h(a), h(a)); if (h(a), h(a)) return; }",
        "struct S { S(int x) : a(g(x), g(x)), b(g(x), g(x)) {} }; constexpr auto n = m(g(x), g(x));",
        "int* f() { return p; } auto g() { return x; } int h() { apply([](int) { return x; }); return 0; }",
        "uchar2 make_uchar2(float a, float b);",
        'void f() { printf("(int)x << n, f(a), f(a)"); }',
        '# 1 "/library/x.h"\nvoid f() { x = (int)y << g(h(a), h(a)); }',
    ],
)
def test_what_is_left_alone(text):
    assert edited(text, *EDITS) == text


@pytest.mark.parametrize(
    "target", ["x", "a[i + 1]", "*p", "p->q.r[2]", "at(i, j).x", "((int*)p)[i]", "(*p).x", "m[i][j]"]
)
def test_an_assignment_converts_to_the_type_of_its_whole_target(target):
    converted = f"{target} =(::rtcore_cpu::To<decltype({target})>(), y * 2);"
    assert converted in edited(f"void f() {{ z(); {target} = y * 2; }}", casts.saturate)


TOKENS = [
    *"(){}[]<>=,;*&.-+:?",
    *("<<", ">>", "->", "::", "++", "\n", "1", '"s"', '""', "x", "f", "T", "f(x)", "(int)", "(T)"),
    *("int", "class", "typedef", "using", "static_cast", "enum", "return", "else", "new", "make_int2"),
    *("extern", "__shared__", "asm", "volatile", "__noinline__"),
]


@settings(max_examples=500)
@given(st.lists(st.sampled_from(TOKENS), max_size=30))
def test_no_line_moves_whatever_the_tokens(tokens):
    text = " ".join(tokens)
    assert edited(text, *EDITS, rewrite).count("\n") == text.count("\n")
