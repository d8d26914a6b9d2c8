"""Loading cubins, fatbins and PTX on the simulator, and finding the PTX that runs a cubin."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from cuda.bindings import driver
from cuda.pathfinder import find_nvidia_binary_utility
from fatbins import make_fatbin

import simcuda
from simcuda.kernels.harness import DriverError, Module, check, compile_source, download
from simcuda.nvrtc_shim import register_ptx

SOURCE = """
struct Big { char bytes[5000]; };
struct __attribute__((packed)) Odd { char tag; const int* target; };
__device__ int numbers[3] = {7, 8};
__device__ Odd odd = {1, numbers + 1};
__constant__ double half = 0.5;

extern "C" __global__ void __launch_bounds__(96) mixed(char a, double b, short c, float4 d, double* out) {
    __shared__ volatile int kept[25];
    kept[a] = c;
    *out = kept[a] + b * half + d.w + *odd.target;
}
extern "C" __global__ void large(int index, Big big, char* out) { *out = big.bytes[index]; }
"""


def cubin():
    return compile_source(SOURCE)[0]


def ptx(version="9.0"):
    return re.sub(rb"\.version \S+", b".version " + version.encode(), compile_source(SOURCE)[1])


def fatbin(*options, cubins=(), ptxs=()):
    images = [(f"sm_{number}", code) for number, code in cubins]
    return make_fatbin(images + [(f"compute_{number}", code) for number, code in ptxs], *options)


def run_mixed(module):
    out, vector = np.zeros(1), np.array([0, 0, 0, 4], np.float32).view("V16")[0]
    module.run("mixed", 1, 1, np.int8(3), np.float64(20), np.int16(-100), vector, out)
    assert out[0] == -100 + 10 + 4 + 8


def read_variable(module, name, dtype):
    address, size = check(driver.cuModuleGetGlobal(module.handle, name.encode()))
    return download(address, np.empty(size // np.dtype(dtype).itemsize, dtype)).tolist()


@pytest.fixture
def empty_store(monkeypatch, tmp_path):
    """Hides the PTX that was recorded, as if the cubin had come from nvcc."""
    cubin()
    monkeypatch.setenv("SIMCUDA_PTX_STORE", str(tmp_path / "store"))


@pytest.mark.parametrize("image", [cubin, ptx])
def test_layouts_attributes_and_variables(image):
    module = Module(image())

    def layout(name, count):
        return [check(driver.cuFuncGetParamInfo(module.function(name), i)) for i in range(count)]

    def attribute(name):
        which = getattr(driver.CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}")
        return check(driver.cuFuncGetAttribute(which, module.function("mixed")))

    assert layout("mixed", 5) == [[0, 1], [8, 8], [16, 2], [32, 16], [48, 8]]
    assert layout("large", 3) == [[0, 4], [4, 5000], [5008, 8]]
    assert attribute("SHARED_SIZE_BYTES") == 100
    assert attribute("MAX_THREADS_PER_BLOCK") == 96
    assert attribute("CONST_SIZE_BYTES") == 8
    assert 0 < attribute("NUM_REGS") <= 32
    assert read_variable(module, "numbers", np.int32) == [7, 8, 0]
    run_mixed(module)
    big, out = np.arange(5000).astype(np.int8), np.zeros(1, np.int8)
    module.run("large", 1, 1, 4999, big.view("V5000")[0], out)
    assert out[0] == big[4999]


@pytest.mark.parametrize("options", [["-compress=false"], ["-compress-all"], ["-compress-mode=speed"]])
def test_a_fatbin_brings_its_own_ptx(empty_store, options):
    other = compile_source(SOURCE, architecture="sm_80")[0]
    run_mixed(Module(fatbin(*options, cubins=[("80", other), ("90", cubin())], ptxs=[("90", ptx("9.9"))])))
    run_mixed(Module(fatbin(*options, cubins=[("80", other)], ptxs=[("90", ptx())])))
    with pytest.raises(DriverError, match="NO_BINARY_FOR_GPU"):
        Module(fatbin(*options, cubins=[("80", other)]))


def test_a_cubin_without_ptx_loads_but_runs_only_once_registered(empty_store):
    module = Module(cubin())
    assert read_variable(module, "half", np.float64) == [0.5]
    with simcuda.expect_violations("register_ptx"), pytest.raises(DriverError, match="NOT_SUPPORTED"):
        module.launch("large", 1, 1, 0, np.zeros(1, "V5000")[0], np.uint64(0))
    register_ptx(cubin(), ptx())
    run_mixed(Module(cubin()))


def test_a_cubin_with_line_information_brings_its_own_ptx(empty_store):
    with_lines = compile_source(SOURCE, "-lineinfo")[0]
    for recorded in Path(os.environ["SIMCUDA_PTX_STORE"]).glob("*.ptx"):
        recorded.unlink()
    run_mixed(Module(with_lines))


@pytest.mark.parametrize("command", [["ptxas"], ["nvcc", "--cubin"]])
def test_the_ptx_of_an_assembler_that_python_runs_is_recorded(empty_store, tmp_path, command):
    program = find_nvidia_binary_utility(command[0])
    (tmp_path / "in.ptx").write_bytes(ptx().rstrip(b"\0"))
    arguments = [*command[1:], "-arch=sm_90", "in.ptx", "-o", "out.cubin"]
    subprocess.run([program, *arguments], cwd=tmp_path, env={"PATH": os.defpath}, check=True)
    run_mixed(Module((tmp_path / "out.cubin").read_bytes()))


@pytest.mark.parametrize(
    ("image", "status"),
    [
        (lambda: ptx("9.9"), "UNSUPPORTED_PTX_VERSION"),
        (lambda: ptx()[:-40] + b"\0", "INVALID_PTX"),
        (lambda: ptx().replace(b"ret;", b"leave;"), "INVALID_PTX"),
        (lambda: ptx().replace(b"ret;", b"mov.u32 %nowhere, 1;"), "INVALID_PTX"),
        (lambda: ptx().replace(b"ret;", b"bra nowhere;"), "INVALID_PTX"),
        (lambda: ptx().replace(b"sm_90", b"sm_100"), "INVALID_PTX"),
        (lambda: b"just some words\0", "INVALID_PTX"),
        (lambda: bytes(range(1, 256)), "INVALID_IMAGE"),
        (lambda: cubin()[:2000].ljust(len(cubin()), b"\0"), "INVALID_IMAGE"),
        (lambda: cubin()[:18] + b"\x3e" + cubin()[19:], "INVALID_IMAGE"),
        (lambda: compile_source(SOURCE, architecture="sm_80")[0], "NO_BINARY_FOR_GPU"),
        (lambda: compile_source(SOURCE, architecture="sm_100")[0], "NO_BINARY_FOR_GPU"),
    ],
)
def test_refused_images(image, status):
    with pytest.raises(DriverError, match=status):
        Module(image())


@pytest.mark.parametrize(
    "instruction", ["movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;", "prmt.b32.f4e %0, %0, %0, %0;"]
)
def test_an_instruction_that_is_not_implemented_is_named(instruction):
    module = Module.compile(f"""
        __device__ __noinline__ int helper(int x) {{ asm volatile("{instruction}" : "+r"(x)); return x; }}
        extern "C" __global__ void uses(int* x) {{ *x = helper(*x); }}
        extern "C" __global__ void plain(int* x) {{ *x = 1; }}""")
    with simcuda.expect_violations(instruction.split()[0]), pytest.raises(DriverError, match="NOT_SUPPORTED"):
        module.launch("uses", 1, 32, np.uint64(0))
    out = np.zeros(1, np.int32)
    module.run("plain", 1, 1, out)
    assert out[0] == 1


def test_the_recorder_waits_for_nvrtc_and_keeps_the_users_sitecustomize(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("owner = 'the user'")
    script = """if True:
        import sitecustomize
        from cuda.bindings import nvrtc

        def loaded():
            maps = open("/proc/self/maps").read()
            return "libnvrtc" in maps, "ptx_recorder" in maps

        print(sitecustomize.owner, loaded())
        nvrtc.nvrtcVersion()
        print(loaded())
    """
    environment = {**os.environ, "PYTHONPATH": f"{os.environ['PYTHONPATH']}:{tmp_path}"}
    result = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert (result.stdout, result.stderr) == ("the user (False, False)\n(True, True)\n", "")
