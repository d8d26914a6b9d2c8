"""Source text, headers, options and errors."""

import codecs
import os
import pickle
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rtcore as rt
from rtcore._compiler import shims, text

KERNEL = 'extern "C" __global__ void k(int* x) { *x = VALUE; }\n'

SAVED_AS = {
    "bom": lambda source: codecs.BOM_UTF8 + source.encode(),
    "crlf": lambda source: source.replace("\n", "\r\n").encode(),
    "cr": lambda source: source.replace("\n", "\r").encode(),
    "latin-1": lambda source: source.encode("latin-1"),
    "utf-16": lambda source: source.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": lambda source: codecs.BOM_UTF16_BE + source.encode("utf-16-be"),
    "utf-16-unmarked": lambda source: source.encode("utf-16-le"),
    "utf-32": lambda source: source.encode("utf-32"),
    "ctrl-z": lambda source: source.encode() + b"\x1a",
}


def ptx(source, **arguments):
    return rt.Compiler("compute_90").compile(source, **arguments).binary.decode()


def stores(value, code):
    """Whether KERNEL was compiled with this VALUE."""
    return f", {value};" in code


@pytest.mark.parametrize("form", SAVED_AS)
def test_files_compile_like_clean_ones(tmp_path, form):
    folder = tmp_path / "mes données"
    folder.mkdir()
    source = '// é\n#include "en tête.h"\n' + KERNEL
    header = '#define VALUE \\\n (4000 + sizeof("größe"))\n'
    (folder / "noyau é.cu").write_bytes(SAVED_AS[form](source))
    (folder / "en tête.h").write_bytes(SAVED_AS[form](header))
    program = rt.Compiler("compute_90").compile(folder / "noyau é.cu")
    assert program.name == "noyau é"
    assert stores(4008, program.binary.decode())


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(
    st.text(st.characters(min_codepoint=32, max_codepoint=0x2FFF)),
    st.sampled_from(["utf-8-sig", "utf-16", "utf-32"]),
)
def test_decoding_gives_the_text_back(line, encoding):
    assert text.decode(f"// {line}\r\nint x;\r\n".encode(encoding), "a.cu") == f"// {line}\nint x;\n"


def test_a_path_that_is_not_utf8(tmp_path):
    folder = tmp_path / "caf\udce9"
    folder.mkdir()
    (folder / "value.h").write_text("#define VALUE 4321")
    (folder / "k.cu").write_text('#include "value.h"\n' + KERNEL)
    assert stores(4321, ptx(folder / "k.cu"))


def test_headers_in_memory_include_each_other():
    headers = {
        "lib/a.h": '#pragma once\n#include "b.h"\n#include "../c.h"\nstruct Once {};',
        "lib/b.h": "#define B 4000",
        "c.h": b"\xef\xbb\xbf#define VALUE (B + 2)",
    }
    assert stores(4002, ptx('#include <lib/a.h>\n#include "./lib/a.h"\n' + KERNEL, headers=headers))


def test_the_order_in_which_headers_are_sought(tmp_path):
    for folder, value in [("src", 1001), ("first", 1002), ("second", 1003)]:
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "math.h").write_text(f"#define VALUE {value}")
    quoted, angled = tmp_path / "src/quoted.cu", tmp_path / "src/angled.cu"
    quoted.write_text('#include "math.h"\n' + KERNEL)
    angled.write_text("#include <math.h>\n" + KERNEL)
    folders = [tmp_path / "first", tmp_path / "second"]
    assert stores(1000, ptx(quoted, include_dirs=folders, headers={"math.h": "#define VALUE 1000"}))
    assert stores(1001, ptx(quoted, include_dirs=folders))
    assert stores(1002, ptx(angled, include_dirs=folders))
    assert stores(1003, ptx(angled, options=["-I", str(folders[1]), f"-I{folders[0]}"]))
    assert stores(1003, ptx(angled, options=["-isystem", str(folders[1])]))


@pytest.mark.parametrize("frontend", ["nvrtc", "nvcc"])
def test_an_arithmetic_option_may_have_its_value_in_the_next_word(frontend):
    source = "__global__ void k(float* x) { *x = x[1] / x[2]; }"
    assert "div.full.ftz" in ptx(source, options=["-ftz", "true", "--prec-div", "false"], frontend=frontend)


def test_one_file_under_two_names_is_included_once(tmp_path):
    (tmp_path / "sub").mkdir()
    (tmp_path / "once.h").write_text("#pragma once\nenum { VALUE = 1234 };")
    (tmp_path / "link.h").symlink_to("once.h")
    source = "#include <once.h>\n#include <sub/../once.h>\n#include <link.h>\n" + KERNEL
    assert stores(1234, ptx(source, include_dirs=[tmp_path]))


def test_text_does_not_include_from_the_current_directory(tmp_path, monkeypatch):
    (tmp_path / "value.h").write_text("#define VALUE 1234")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(rt.CompileError, match=r"(?s)value\.h.*include_dirs="):
        ptx('#include "value.h"\n' + KERNEL)
    assert stores(1234, ptx('#include "value.h"\n' + KERNEL, include_dirs=["."]))
    assert stores(1234, ptx(KERNEL, options=["-include", "value.h"]))


def test_only_real_directives_are_followed(tmp_path):
    (tmp_path / "a.h").write_text("#define BASE 1000")
    (tmp_path / "binary.h").write_bytes(b"\x01\x00\x00\x02\x03")
    source = """
        /* a */ #  include /* b */ "a.h" // it's here
        #if 0
        #include "binary.h"
        #include "absent.h"
        #endif
        #if !__has_include("a.h") || __has_include(<absent.h>)
        #error wrong
        #endif
        #define VALUE (BASE + 1'000 + length)
        enum { length = sizeof(R"x(\n#include "a.h"\n)x") };
    """
    assert stores(2017, ptx(source + KERNEL, include_dirs=[tmp_path]))


@pytest.mark.parametrize(
    "options",
    [
        ["-DVALUE=1234"],
        ["-D", "VALUE=1234"],
        ["--define-macro=VALUE=1234", "-O3"],
        ["-DVALUE=1", "-UVALUE", "-DT=1234", "-DVALUE=T"],
    ],
)
def test_macro_options(options):
    assert stores(1234, ptx(KERNEL, options=options))


def test_options_reach_the_compiler():
    source = "__global__ void k(float* x) { assert(x); *x = sinf(*x); }"
    plain, tuned = ptx(source), ptx(source, options=["--use_fast_math", "-DNDEBUG"])
    assert "sin.approx" not in plain and "__assertfail" in plain
    assert "sin.approx" in tuned and "__assertfail" not in tuned
    assert "__assertfail" not in ptx("#define NDEBUG\n#include <cassert>\n" + source)


def test_names_and_options_are_only_text(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    awkward = "a b; $(touch made) `touch made` 'c'"
    program = rt.Compiler("compute_90").compile(
        KERNEL, name=awkward, options=[f'-DVALUE=1000+sizeof("{awkward}")']
    )
    assert program.name == awkward
    assert stores(1001 + len(awkward), program.binary.decode())
    assert not (tmp_path / "made").exists()


def test_standard_headers_give_the_right_values():
    checks = [
        "INFINITY > FLT_MAX",
        "HUGE_VAL > DBL_MAX",
        "offsetof(S, b) == 8",
        "UINT64_C(1) << 63 > INT64_MAX",
    ]
    for prefix, dtype in [("FLT", np.float32), ("DBL", np.float64)]:
        info = np.finfo(dtype)
        limits = {"MAX": info.max, "MIN": info.tiny, "EPSILON": info.eps, "TRUE_MIN": info.smallest_subnormal}
        checks += [f"{prefix}_{name} == {float(value).hex()}" for name, value in limits.items()]
    for bits, name in [(8, "SCHAR"), (16, "SHRT"), (32, "INT"), (64, "LONG"), (64, "LLONG")]:
        checks += [
            f"{name}_MAX == {2 ** (bits - 1) - 1} && {name}_MIN + 1 == -{name}_MAX",
            f"INT{bits}_MAX == {name}_MAX && INT{bits}_MIN == {name}_MIN && UINT{bits}_MAX == {2**bits - 1}U",
            f"U{name.replace('SCHAR', 'CHAR')}_MAX == UINT{bits}_MAX",
            f"sizeof(std::uint{bits}_t) * 8 == {bits}",
        ]
    constants = {
        "PI": np.pi,
        "PI_2": np.pi / 2,
        "E": np.e,
        "LN2": np.log(2),
        "SQRT2": np.sqrt(2),
        "1_PI": 1 / np.pi,
    }
    checks += [f"M_{name} == {float(value).hex()}" for name, value in constants.items()]
    source = "".join(f"#include <{name}>\n" for name, body in shims.SHIMS.items() if "cuda/std" not in body)
    source += "struct S { int a; double b; };\n" + "".join(f"static_assert({check});\n" for check in checks)
    source += "__global__ void k(float* x) { x[0] = std::sqrt(x[1]); x[1] = NAN; }"
    program = rt.Compiler("compute_90").compile(source)
    assert program.log == ""
    assert b"sqrt.rn.f32" in program.binary


def test_standard_headers_agree_with_the_toolkits():
    program = rt.Compiler().compile(
        """#include <cstdint>
        #include <cmath>
        #include <cfloat>
        #include <cuda_runtime.h>
        #include <cooperative_groups.h>
        #include <limits>
        #include <type_traits>
        static_assert(std::is_same<std::int64_t, cuda::std::int64_t>::value);
        __global__ void k(float* x) {
            x[cooperative_groups::this_thread_block().thread_rank()] = std::numeric_limits<float>::max();
        }""",
    )
    assert (program.kernels, program.log) == (("k",), "")


def test_what_nvcc_gives_unasked_is_there_but_can_be_the_users_own():
    assert stores(32767, ptx("#define VALUE (uint)SHRT_MAX + (int)std::floor(1 / M_PI)\n" + KERNEL))
    assert stores(1234, ptx("typedef long int64_t;\nenum { INT_MAX = 1234, VALUE = INT_MAX };\n" + KERNEL))


def test_errors_show_the_users_file_and_line(tmp_path):
    path = tmp_path / "my kernel.cu"
    path.write_bytes('#include "é.h"\r\n\r\n__global__ void k() { oops; }\r\n'.encode("utf-16"))
    (tmp_path / "é.h").write_text("\n__device__ int broken = nothing;\n")
    with pytest.raises(rt.CompileError) as caught:
        rt.Compiler().compile(path, options=["-DA=1"])
    error = pickle.loads(pickle.dumps(caught.value))
    for report in (str(error), error.log):
        assert f'{path}(3): error: identifier "oops" is undefined' in report
        assert f'{tmp_path}/é.h(2): error: identifier "nothing" is undefined' in report
    assert (error.name, error.call) == ("NVRTC_ERROR_COMPILATION", "nvrtcCompileProgram")


def test_the_message_starts_at_the_first_error_however_many_warnings_precede_it():
    source = "".join(f"#warning number {i}\n" for i in range(50)) + "#error the cause\n"
    with pytest.raises(rt.CompileError) as caught:
        rt.Compiler().compile(source, name="noisy")
    assert str(caught.value).splitlines()[1].startswith("noisy.cu(51)")
    assert "number 0" in caught.value.log


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"source": None}, TypeError, "source must be text"),
        ({"source": "kernels/saxpy.cu"}, TypeError, r"pathlib\.Path"),
        ({"source": Path("/no/such/file.cu")}, FileNotFoundError, r"file\.cu"),
        ({"source": "int a;\nint\0b;"}, rt.CompileError, r"module\.cu\(2\): a NUL"),
        ({"source": b"\xff\xfea\x00b"}, rt.CompileError, "damaged UTF-16"),
        ({"source": "(" * 20_000}, rt.CompileError, "limit of 10000 levels"),
        ({"source": "#include <iostream>"}, rt.CompileError, "headers for it such as <vector>, need nvcc"),
        ({"source": "int main() { return 0; }"}, rt.CompileError, "Host code.* need nvcc"),
        (
            {"source": '#include "a.h"', "headers": {"a.h": '#include "a.h"'}},
            rt.CompileError,
            "includes itself",
        ),
        ({"kernels": "axpy<float>"}, TypeError, r"kernels=\['axpy<float>'\]"),
        ({"kernels": ["axpy<float>"]}, rt.CompileError, 'kernels=: error: identifier "axpy" is undefined'),
        ({"kernels": ["a\nb"]}, ValueError, "one line"),
        ({"options": "-DN=1"}, TypeError, "options must be a list"),
        ({"options": [3]}, TypeError, "must be a string"),
        ({"options": ["-D"]}, ValueError, "needs a value"),
        ({"options": ["fast"]}, ValueError, "not an option"),
        ({"options": ["--fastest"]}, rt.CompileError, "unrecognized option --fastest"),
        ({"options": ["-arch=sm_80"]}, ValueError, r"\.arch"),
        ({"options": ["-dlto"]}, ValueError, "nothing that a device can load"),
        ({"headers": ["a.h"]}, TypeError, "map names to text"),
        ({"headers": {"a.h": 1}}, TypeError, "must be text"),
        ({"include_dirs": "include"}, TypeError, "must be a list"),
        ({"name": "a\0b"}, ValueError, "NUL"),
    ],
)
def test_bad_input_names_its_cause(arguments, error, message):
    with pytest.raises(error, match=message):
        rt.Compiler().compile(**{"source": "", "frontend": "nvrtc", **arguments})


def test_source_past_the_size_limit_is_refused(tmp_path):
    with (tmp_path / "huge.cu").open("wb") as file:
        file.truncate(1 << 36)
    with pytest.raises(rt.CompileError, match="limit of 64 MiB"):
        rt.Compiler().compile(tmp_path / "huge.cu")


def test_the_architecture_is_checked_and_settable():
    compiler = rt.Compiler()
    source = "#define VALUE __CUDA_ARCH__\n" + KERNEL
    compiler.arch = "COMPUTE_86"
    assert repr(pickle.loads(pickle.dumps(compiler))) == "rtcore.Compiler(arch='compute_86')"
    assert stores(860, compiler.compile(source).binary.decode())
    compiler.arch = "sm_90a"
    assert compiler.compile(source).binary.startswith(b"\x7fELF")
    for wrong in ("", "90", "sm90", "sm_9", "sm_90x", "sm_90 -G", "gfx90a"):
        with pytest.raises(ValueError, match="not an architecture"):
            compiler.arch = wrong
    with pytest.raises(TypeError, match="must be a string"):
        compiler.arch = 90
    assert compiler.arch == "sm_90a"
    with pytest.raises(rt.CompileError, match=r"cannot compile for sm_70\. It knows sm_75"):
        rt.Compiler("sm_70").compile(source)


def test_threads_compile_at_once():
    compiler = rt.Compiler("compute_90")
    with ThreadPoolExecutor(4) as pool:
        programs = pool.map(lambda i: compiler.compile(KERNEL, options=[f"-DVALUE={1000 + i % 4}"]), range(8))
    assert all(stores(1000 + i % 4, program.binary.decode()) for i, program in enumerate(programs))
    assert threading.stack_size() == 0


def test_compiling_releases_the_gil(tmp_path):
    """NVRTC blocks opening its timing report, a pipe, until Python code opens the other end."""
    os.mkfifo(tmp_path / "timing")
    options = ["-DVALUE=1234", f"--time={tmp_path / 'timing'}"]
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(ptx, KERNEL, options=options)
        time.sleep(0.3)
        assert not future.done()
        reader = os.open(tmp_path / "timing", os.O_RDWR)
        assert stores(1234, future.result())
    os.close(reader)


def test_deep_nesting_does_not_overflow_a_threads_stack(python):
    script = """
        import threading, rtcore as rt
        source = "__global__ void k(int* x) { *x = " + "~" * 60_000 + "1; }"
        thread = threading.Thread(target=lambda: print(rt.Compiler().compile(source).kernels))
        thread.start()
    """
    assert python(script) == "('k',)"


def test_compiling_does_not_load_the_driver(python):
    script = """
        import rtcore as rt
        rt.Compiler().compile("__global__ void k() {}")
        maps = open("/proc/self/maps").read()
        print("libnvrtc" in maps, "libcuda.so" in maps)
    """
    assert python(script) == "True False"


@pytest.mark.parametrize("receiver", ["MainThread", "rtcore-nvrtc"])
def test_ctrl_c_interrupts_a_compile(python, tmp_path, receiver):
    """The timing report is a pipe, so NVRTC cannot finish until the interrupt has arrived."""
    os.mkfifo(tmp_path / "timing")
    script = """
        import os, signal, sys, threading, time, rtcore as rt
        def threads():
            return {thread.name: thread.ident for thread in threading.enumerate() if thread.ident}
        def interrupt():
            while "rtcore-nvrtc" not in threads():
                time.sleep(0.01)
            time.sleep(0.1)
            signal.pthread_kill(threads()[sys.argv[2]], signal.SIGALRM)
        compiler = rt.Compiler()
        compiler.compile("", name="warm")
        while "rtcore-nvrtc" in threads():
            time.sleep(0.01)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.siginterrupt(signal.SIGALRM, False)
        try:
            threading.Thread(target=interrupt).start()
            compiler.compile("", options=["--time=" + sys.argv[1]])
        except KeyboardInterrupt:
            os.open(sys.argv[1], os.O_RDWR)
            print("interrupted", compiler.compile("__global__ void k() {}").kernels)
    """
    assert python(script, tmp_path / "timing", receiver) == "interrupted ('k',)"
