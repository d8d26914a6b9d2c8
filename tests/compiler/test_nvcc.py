"""Whole .cu files, which go through nvcc."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import rtcore as rt
from rtcore._compiler import nvcc, nvcc_unit, toolkit

HOST_ONLY = "#include <iosfwd>\n__global__ void k(int* o) { *o = 1; }\n"
WHOLE_FILE = """
#include <complex>
#include <cstdlib>
#include <c10/util/Half.h>
#include "beside.h"
#include "../above.h"
#include <listed.h>
#include "given.h"
#define NAMED "named.h"
#include NAMED
struct Params { float gain; const int* data; };
__constant__ short table[3];
#include "vendored.h"
namespace at::native { template <class T> __global__ void __launch_bounds__(64) mine(T) {} }
template <class T> __global__ void launched(T* out) { *out = 1; }
template <class F> __global__ void apply(F f) { f(); }
template <class T> __global__ void listed(T) {}
namespace { __global__ void hidden(Params, std::complex<float>*, const c10::Half*) {} }
extern "C" __global__ void k(char* text) {
    const char macro[] = TEXT;
    *text = macro[threadIdx.x] + BESIDE + ABOVE + LISTED + GIVEN + NAMED_VALUE + FIRST;
}
static int ran = std::system("touch %s");
int main() {
    launched<<<1, 1>>>((double*)0);
    hidden<<<1, 1>>>({}, 0, 0);
    cub::library<<<1, 1>>>(1);
    at::native::mine<<<1, 1>>>(1);
    apply<<<1, 1>>>([] __device__ {});
}
"""


@pytest.fixture
def runs(monkeypatch):
    """The arguments of each run of nvcc."""
    seen, run = [], nvcc.Workspace.run
    monkeypatch.setattr(nvcc.Workspace, "run", lambda self, words: seen.append(words) or run(self, words))
    return seen


@pytest.fixture
def without_nvcc(monkeypatch):
    monkeypatch.setattr(toolkit, "find_nvcc", lambda: None)


def test_a_whole_file_among_names_that_a_shell_would_run(tmp_path, monkeypatch, runs):
    marker = tmp_path / "executed"
    monkeypatch.setenv("HOME", str(tmp_path))
    code = "$(cd; touch executed) `cd; touch executed` é \"q\" 's' \\ ;,:"
    root = tmp_path / code
    files = {
        "src/beside.h": "BESIDE",
        "above.h": "ABOVE",
        "inc/listed.h": "LISTED",
        "inc/named.h": "NAMED_VALUE",
    }
    for name, macro in {**files, "first.h": "FIRST"}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(f"\ufeff#define {macro} 0\r\n".encode())
    (root / "src/vendored.h").write_text("namespace cub { template <class T> __global__ void library(T) {} }")
    source = root / "src" / f"{code}.cu"
    source.write_text(WHOLE_FILE % marker)
    (root / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(root / "tmp"))
    (root / "cuda").symlink_to(Path(toolkit.find_nvcc()).parent)
    (root / "host").symlink_to(Path(shutil.which("g++")).parent)
    monkeypatch.setattr(toolkit, "find_nvcc", lambda: str(root / "cuda/nvcc"))
    monkeypatch.setenv("CXX", str(root / "host/g++"))
    monkeypatch.setenv("NVCC_APPEND_FLAGS", "-DX=$(cd;touch${IFS}executed)")
    text = "$(cd; touch executed) `cd; touch executed` 'a, b'"
    settings = {
        "kernels": ["listed<char>"],
        "headers": {"given.h": '#include "../up.h"', "../up.h": "#define GIVEN 0"},
        "options": [f'-DTEXT="{text}"', "-include", str(root / "first.h"), "-lineinfo", "-O3", "-g"],
        "include_dirs": [root / "inc"],
    }
    program = rt.Compiler("compute_90").compile(source, **settings)

    assert not marker.exists()
    assert not [word for words in runs for word in words if "touch" in word]
    found = {kernel.name.partition("<main")[0]: kernel.parameters for kernel in program._kernel_infos}
    assert sorted(found) == [
        "apply",
        "at::native::mine<int>",
        "hidden",
        "k",
        "launched<double>",
        "listed<char>",
    ]
    assert [each.name for each in found["launched<double>"] + found["listed<char>"]] == ["double*", "char"]
    params, numbers, halves = found["hidden"]
    assert [field.name for field in params.fields] == ["gain", "data"]
    assert (numbers.pointee.dtype, halves.pointee.dtype) == ("complex64", "float16")
    assert program._variable("table").shape == (3,) and program.variables == ("table",)
    assert b"__rt_" not in program.binary and b"library" not in program.binary.replace(
        b".globl\t_ZN3cub7library", b""
    )

    runs.clear()
    assert rt.Compiler("compute_90").compile(source, **settings) == program and not runs
    # Only the preprocessor knows of this header.
    (root / "inc/named.h").write_text("\n\nint broken = ;\n#define NAMED_VALUE 0\n")
    with pytest.raises(rt.CompileError) as caught:
        rt.Compiler("compute_90").compile(source, **settings)
    assert f"{root}/inc/named.h(3): error" in str(caught.value) and caught.value.call == "nvcc"
    assert not marker.exists()


def test_errors_have_the_users_lines_and_name_a_missing_package():
    source = "#include <vector>\n#include <cute/tensor.hpp>\n"
    with pytest.raises(rt.CompileError, match=r"(?s)net\.cu\(2\): .*tensor\.hpp.*pip install nvidia-cutlass"):
        rt.Compiler().compile(source, name="net")


def test_headers_of_installed_packages_are_found(tmp_path, monkeypatch):
    for name, text in {
        "nvidia/made_up/include/cublas_made_up.h": "typedef short Library;",
        "cupy/_core/include/cupy/made_up.cuh": "typedef double Arrays;",
        "cupy/__init__.py": "raise AssertionError('it must not be imported')",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "cupy", raising=False)
    source = "#include <cublas_made_up.h>\n#include <cupy/made_up.cuh>\n__global__ void k(Library, Arrays) {}"
    parameters = rt.Compiler("compute_90").compile(source)._kernel("k").parameters
    assert [each.dtype for each in parameters] == ["int16", "float64"]


def test_an_error_that_pytorchs_macros_cause_names_the_options_that_mend_it():
    source = (
        "#include <c10/macros/Export.h>\n#include <cuda_fp16.h>\n__global__ void k(half* x) { *x += x[1]; }"
    )
    with pytest.raises(rt.CompileError, match="-U__CUDA_NO_HALF_OPERATORS__") as caught:
        rt.Compiler("compute_90").compile(source, frontend="nvcc")
    options = str(caught.value).rpartition("pass the options")[2].split()
    program = rt.Compiler("compute_90").compile(source, options=options, frontend="nvcc")
    assert program.kernels == ("k",)


def test_a_mistake_in_a_plain_kernel_is_reported_by_nvrtc():
    with pytest.raises(rt.CompileError, match=r"module\.cu\(1\): error: identifier \"x\"") as caught:
        rt.Compiler().compile("__global__ void k() { x = 1; }")
    assert caught.value.call == "nvrtcCompileProgram" and "nvcc" not in str(caught.value)


def test_nvrtc_alone_never_starts_nvcc(runs):
    with pytest.raises(rt.CompileError, match="need nvcc"):
        rt.Compiler().compile(HOST_ONLY, frontend="nvrtc")
    assert rt.Compiler("compute_90").compile("__global__ void k() {}").kernels == ("k",)
    assert not runs


@pytest.mark.parametrize("frontend", ["auto", "nvcc"])
def test_a_source_that_needs_nvcc_says_how_to_get_it(without_nvcc, frontend):
    with pytest.raises(rt.CompileError, match=r'nvcc is not installed.*pip install "rtcore\[nvcc\]"'):
        rt.Compiler().compile(HOST_ONLY, frontend=frontend)


def test_a_missing_host_compiler_is_named(monkeypatch):
    for name in ("PATH", "CXX", "NVCC_CCBIN"):
        monkeypatch.setenv(name, "")
    with pytest.raises(rt.CompileError, match=r"nvcc needs a C\+\+ compiler"):
        rt.Compiler().compile(HOST_ONLY, frontend="nvcc")


@pytest.mark.parametrize(
    "option",
    [
        "--run",
        "-Xcompiler=-fplugin=x.so",
        "-ccbin=/bin/sh",
        "-Xptxas=-v;id",
        "-std=c++17$(id)",
        "--options-file=x",
    ],
)
def test_only_listed_options_reach_nvcc(option, runs):
    with pytest.raises(ValueError, match="cannot be given to nvcc"):
        rt.Compiler().compile(HOST_ONLY, options=[option], frontend="nvcc")
    assert not runs


@given(st.from_regex(nvcc._ALLOWED, fullmatch=True))
def test_no_allowed_option_means_anything_to_a_shell(option):
    assert option.isascii() and all(each.isalnum() or each in "-_=+," for each in option)


@pytest.mark.parametrize("headers", [{"/abs.h": ""}, {"a": "", "a/b.h": ""}])
def test_a_header_must_have_a_name_that_can_be_staged(headers):
    with pytest.raises(rt.CompileError, match="in headers="):
        rt.Compiler().compile(HOST_ONLY, headers=headers, frontend="nvcc")


def test_the_front_end_is_one_of_three():
    with pytest.raises(ValueError, match='"auto", "nvrtc" or "nvcc"'):
        rt.Compiler().compile("", frontend="clang")
    with pytest.raises(TypeError, match="frontend must be a string"):
        rt.Compiler().compile("", frontend=None)


@pytest.mark.parametrize(
    "options",
    [
        "-std c++17 --restrict -rdc true --allow-unsupported-compiler --use_fast_math --maxrregcount 64 -G "
        "--dopt on --resource-usage -Werror all-warnings -Wno-deprecated-gpu-targets --diag-suppress 177 "
        "--diag-warn 550 --diag-error 549 -Xptxas -v,-O1,-dlcm=cg,-dscm=wb,--warn-on-spills "
        "--Werror reorder -Xptxas --warn-on-double-precision-use,--warn-on-local-memory-usage,-warn-spills",
        "--ftz true --prec-div false --prec-sqrt false --fmad false --Ofast-compile min -lineinfo -w -O0 "
        "-m64 --extra-device-vectorization -Xptxas --opt-level=1,--maxrregcount=64,--register-usage-level=5",
    ],
    ids=["debug", "fast"],
)
def test_nvcc_takes_the_options_that_the_manual_lists(build, options):
    source = """static __device__ int table[2];
        static __global__ void k(float* x) { *x = table[(int)*x]++; }
        void launch() { k<<<1, 1>>>(0); }"""
    program = build(source, frontend="nvcc", options=options.split())
    assert (program.kernels, program.variables) == (("k",), ("table",))
    assert [parameter.name for parameter in program._kernel("k").parameters] == ["float*"]


def test_werror_makes_a_warning_an_error(build):
    with pytest.raises(rt.CompileError, match='"unused" was declared but never referenced'):
        build("__global__ void k() { int unused; }", frontend="nvcc", options=["-Werror", "all-warnings"])


def test_a_library_kernel_that_is_referred_to_stays():
    kept, dropped = "_ZN3cub4keptEv", "_ZN3cub7droppedEv"
    text = f".entry {kept}() {{ ret; }}\n.entry {dropped}() {{ {{ ret; }} }}\n.global .u64 p = {kept};\n"
    assert nvcc_unit._without_library_kernels(text, [], "") == text.replace(
        f".entry {dropped}() {{ {{ ret; }} }}", ""
    )
    assert nvcc_unit._without_library_kernels(text, [dropped], "") == text


def test_ctrl_c_ends_the_compiler(tmp_path):
    """The preprocessor is stuck in a header that is a pipe, and closes it only by ending."""
    os.mkfifo(tmp_path / "pipe.h")
    (tmp_path / "tmp").mkdir()
    script = (
        "import signal, sys, rtcore as rt\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "rt.Compiler().compile('#include <pipe.h>', include_dirs=[sys.argv[1]], frontend='nvcc')"
    )
    environment = {**os.environ, "TMPDIR": str(tmp_path / "tmp")}
    command = [sys.executable, "-c", script, tmp_path]
    with (
        subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as process,
        open(tmp_path / "pipe.h", "wb", buffering=0) as pipe,
    ):
        process.send_signal(signal.SIGINT)
        assert "KeyboardInterrupt" in process.communicate(timeout=60)[1]
        with pytest.raises(BrokenPipeError):
            for _ in range(1000):
                pipe.write(b" ")
                time.sleep(0.01)
    assert not list((tmp_path / "tmp").iterdir())
