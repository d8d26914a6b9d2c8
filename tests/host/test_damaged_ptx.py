"""PTX that is damaged or too large gets an error that says where, and never anything worse.

RTCORE_TEST_MUTANTS sets how many damaged copies are tried.
"""

import os
import random
import re
from pathlib import Path

import llvmlite.binding as llvm
import pytest

import rtcore as rt
from rtcore._compiler.host import codegen, flow, parser, tokens, translation

SAMPLE = Path(__file__).with_name("sample.ptx").read_text()
HEAD, *KERNELS = re.split(r"(?=\.visible)", SAMPLE)
TOKEN = re.compile(r'//.*|"[^"]*"|[.%]?[\w:]+(?<!:)|\S|\n')
WORDS = [
    *dict.fromkeys(TOKEN.findall(SAMPLE)),
    *["99999999999999999999", "é", "\x00", '"', "/*", ".b128", ".v4", ".b8", ".u8", "%clock64"],
]


def mutant(seed):
    """Most changes keep a word's kind, so that the result gets past the parser."""
    rng = random.Random(seed)
    head, words = TOKEN.findall(HEAD), TOKEN.findall(rng.choice(KERNELS))
    for _ in range(rng.choice((1, 1, 2))):
        part = rng.choice((head, words, words, words, words))
        at = rng.choice([at for at, word in enumerate(part) if word not in ",;\n"])
        kin = [word for word in WORDS if word[0] == part[at][0] or (word[0] + part[at][0]).isalnum()]
        changes = [[], [rng.choice(WORDS)], [part[at], rng.choice(WORDS)], *[[rng.choice(kin or WORDS)]] * 6]
        part[at : at + 1] = rng.choice(changes)
    return " ".join(head + words)


def test_the_sample_loads(cpu):
    assert list(cpu.load(SAMPLE)) == ["control", "integers", "floats", "warps"]


@pytest.mark.timeout(3000)
def test_random_damage(cpu, monkeypatch):
    monkeypatch.setenv("RTCORE_CACHE_SIZE", "0")
    count, refused = int(os.environ.get("RTCORE_TEST_MUTANTS", 400)), 0
    stand_in = codegen.compile_object("@nothing = constant i32 0")
    for seed in range(count):
        with monkeypatch.context() as patch:
            if seed % 20:  # LLVM's verifier is far quicker than its code generator
                patch.setattr(
                    codegen, "compile_object", lambda text: llvm.parse_assembly(text).verify() or stand_in
                )
            try:
                translation.translate(translation.Source(mutant(seed), "k.ptx", {}, {}))
            except rt.CompileError as error:
                assert re.search(r"(k\.ptx|sample\.cu):\d+: error: the CPU device", str(error)), seed
                refused += 1
            except Exception as error:
                raise AssertionError(f"seed {seed}: {mutant(seed)}") from error
    assert count / 2 < refused < count


def test_each_truncation_is_refused_or_whole(cpu):
    for end in range(0, len(HEAD) + len(KERNELS[0]) - 3, 23):
        try:
            assert not list(cpu.load("\n" + SAMPLE[:end]))
        except (rt.UnsupportedError, rt.CompileError):
            continue


def kernel(body):
    return f"{HEAD}.visible .entry k() {{ .reg .pred %p; .reg .b32 %r<100>; {body} }}"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (kernel("{" * 70 + "}" * 70), "braces are nested deeper than the limit of 64"),
        (
            kernel(f"mov.u32 %r0, {'(' * 9999}1{')' * 9999};"),
            "constant is nested deeper than the limit of 64",
        ),
        (kernel(f"mov.u32 %r0, {'{' * 9999}{'}' * 9999};"), "operand is nested too deeply"),
        (kernel(f".global .b8 x[1] = {'{' * 9999}{'}' * 9999};"), "nested deeper than the limit of 64"),
        (
            kernel(
                "".join(f"l{i}: membar.gl;" for i in range(70))
                + "".join(f"@%p bra l{69 - i}; membar.gl;" for i in range(70))
            ),
            "loops are nested deeper than the limit of 64",
        ),
        (kernel(".global .b32 x[1048576][1048577];"), "limit of 1 TiB"),
        (kernel(".global .b32 x[1000000000000];"), "limit of 1 TiB"),
        (kernel("cvt.rn.rz.f32.s32 %r0, %r0;"), "cannot be both"),
        (
            f"{HEAD}.entry k(.param .u32 p) {{ .reg .b32 %r; ld.param.u32 %r, [p+400]; st.u32 [0], %r; }}",
            "outside",
        ),
        (kernel(".global .u64 x = nowhere;"), "names nowhere, which the module does not declare"),
        (kernel(".local .b8 x[600000]; st.local.u8 [x], 1;"), "local memory, and the limit is 524288"),
        (kernel(".shared .b8 x[300000]; st.shared.u8 [x], 1;"), "shared memory, and the limit is 232448"),
    ],
    ids=range(12),
)
def test_limits(cpu, text, message):
    with pytest.raises(rt.CompileError, match=message):
        cpu.load(text)


@pytest.mark.parametrize(
    ("module", "limit"),
    [
        (tokens, "MAX_CHARACTERS"),
        (parser, "MAX_INSTRUCTIONS"),
        (parser, "MAX_REGISTERS"),
        (flow, "MAX_BLOCKS"),
    ],
)
def test_limits_of_size(cpu, monkeypatch, module, limit):
    monkeypatch.setattr(module, limit, 50)
    with pytest.raises(rt.CompileError, match="limit of"):
        cpu.load(kernel("".join(f"@%p mov.u32 %r{i}, 1; membar.gl;" for i in range(60))))
