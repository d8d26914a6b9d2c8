import os
from pathlib import Path

import numpy as np
import pytest

import rtcore as rt
from rtcore._cli.outcome import Status
from rtcore._compiler import toolkit

SOURCE = """#include "offset.h"
template <class T> __global__ void set(T* x) { *x = VALUE + OFFSET + EXTRA; }
"""
PLAIN = 'extern "C" __global__ void put(int* x, int value) { *x = value; }'


def test_a_program_loads_with_no_compiler(rtcore, dev, monkeypatch):
    os.mkdir("my headers")
    Path("my headers/offset.h").write_text("#define OFFSET 20")
    Path("noyau é.cu").write_text(SOURCE, "utf-8-sig", newline="\r\n")
    arch = dev.compiler.arch
    options = ["-k", "set<int>", "-DVALUE=100", "-I", "my headers", "--option=-DEXTRA=3"]
    outcome = rtcore("compile", "noyau é.cu", "--arch", arch, "-o", "out.rtc", *options)
    assert outcome == (0, f"Wrote out.rtc for {arch}. Kernels: set<int>\n", "")
    monkeypatch.delattr(rt.Compiler, "compile")
    x = dev.zeros(1, "int32")
    dev.default_stream.launch(dev.load(Path("out.rtc"))["set<int>"], 1, 1, x)
    assert x.numpy().tolist() == [123]


def test_the_defaults_and_bare_binaries(rtcore, cuda, monkeypatch):
    monkeypatch.setenv("RTCORE_DEVICE", "cuda")
    Path("k.cu").write_text(PLAIN)
    facts = rtcore("compile", "k.cu", "--json").json
    assert (facts["output"], facts["arch"], facts["kernels"]) == ("k.rtc", cuda.compiler.arch, ["put"])
    assert rtcore("compile", "k.cu", "-o", "k.cubin").status == 0
    assert Path("k.cubin").read_bytes() == rt.Program.load("k.rtc").binary
    x = cuda.zeros(1, "int32")
    cuda.default_stream.launch(cuda.load(Path("k.cubin"))["put"], 1, 1, x, np.int32(5))
    assert x.numpy().tolist() == [5]
    assert rtcore("compile", "k.cu", "--arch", "compute_90", "-o", "k.ptx").status == 0
    assert Path("k.ptx").read_text().rstrip().endswith("}")


def test_an_error_shows_the_log_and_keeps_the_older_output(rtcore):
    Path("k.cu").write_text("__global__ void k() {\n  undefined_name();\n}")
    Path("k.rtc").write_text("older")
    outcome = rtcore("compile", "k.cu", "--arch", "sm_90", "--json")
    assert (outcome.status, Path("k.rtc").read_text()) == (1, "older")
    assert all("k.cu(2)" in log and "undefined_name" in log for log in (outcome.err, outcome.json["log"]))
    assert outcome.err.endswith("rtcore: error: k.cu does not compile\n")


def test_the_front_end_can_be_chosen(rtcore, monkeypatch):
    Path("k.cu").write_text(PLAIN + "\nint main() {}")
    outcome = rtcore("compile", "k.cu", "--arch", "sm_90", "--frontend", "nvrtc")
    assert outcome.status == 1 and "rtcore[nvcc]" in outcome.err
    assert rtcore("compile", "k.cu", "--arch", "sm_90", "--frontend", "nvcc", "--json").json["kernels"] == [
        "put"
    ]
    monkeypatch.setattr(toolkit, "find_nvcc", lambda: None)
    outcome = rtcore("compile", "k.cu", "--arch", "sm_90", "--frontend", "nvcc")
    assert outcome.status == Status.UNAVAILABLE and "rtcore[nvcc]" in outcome.err


def test_warnings_are_shown(rtcore):
    Path("k.cu").write_text("__global__ void k() { int never_used; }")
    status, _, err = rtcore("compile", "k.cu", "--arch", "sm_90")
    assert (status, "never_used" in err) == (0, True)


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (["absent.cu"], 2, "absent.cu: No such file"),
        (["folder"], 2, "folder"),
        (["k.cu", "--arch", "hopper"], 2, "not an architecture"),
        (["k.cu", "--arch", "sm_10"], 2, "It knows"),
        (["k.cu", "-o", "k.cu"], 2, "would be overwritten"),
        (["k.cu", "-o", "folder"], 2, "Is a directory"),
        (["k.cu", "-o", "k.ptx"], 2, "needs --arch compute_"),
        (["k.cu", "-o", "k.fatbin"], 2, "use .rtc"),
        (["k.cu", "--option=-arch=sm_80"], 2, "arch"),
        (["k.cu", "--arch", "cpu"], 3, "pip install llvmlite"),
    ],
)
@pytest.mark.usefixtures("without_llvmlite")
def test_bad_arguments(rtcore, words, status, message):
    Path("k.cu").write_text(PLAIN)
    os.mkdir("folder")
    assert rtcore("compile", "--arch", "sm_90", *words).is_error(status, message)
    assert (sorted(os.listdir()), Path("k.cu").read_text()) == (["folder", "k.cu"], PLAIN)
