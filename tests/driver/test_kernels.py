"""Loading code, and the limits of a launch."""

import ctypes

import pytest
from cuda.bindings import driver as cu
from cuda.bindings import nvrtc
from cuda.pathfinder import find_nvidia_header_directory

from driver.support import LEGACY, Gpu, compile_cuda, launch, ok, on_thread, own_process, raw, read, status

Attribute = cu.CUfunction_attribute
DYNAMIC_SHARED = Attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
PTX = b"""
.version 8.0
.target sm_75
.address_size 64
.visible .entry seven(.param .u64 out) {
    .reg .u64 %address;
    .reg .u32 %value;
    ld.param.u64 %address, [out];
    mov.u32 %value, 7;
    st.u32 [%address], %value;
    ret;
}
\0"""


def test_launch_copies_its_arguments_during_the_call(gpu):
    stream, data, add, amount = gpu.stream(), gpu.zeros(64), gpu.kernel("add"), ctypes.c_int(3)
    gate = gpu.gate(stream)
    ok(launch(add, stream, data, amount, grid=(2, 1, 1), block=(32, 1, 1)))
    amount.value = 100
    gate.open()
    ok(cu.cuStreamSynchronize(stream))
    assert read(data, 64) == [3] * 64


def test_parameter_layout_is_the_kernels_own(gpu):
    mixed, data = gpu.kernel("mixed"), gpu.zeros()
    assert [ok(cu.cuFuncGetParamInfo(mixed, i)) for i in range(4)] == [(0, 1), (8, 8), (16, 2), (24, 8)]
    assert status(cu.cuFuncGetParamInfo(mixed, 4)) == "INVALID_VALUE"
    surplus = 99
    ok(launch(mixed, LEGACY, ctypes.c_byte(1), ctypes.c_double(20), ctypes.c_short(300), data, surplus))
    assert read(data) == [321]


def test_device_limits(gpu):
    assert [gpu.attribute(f"MAX_GRID_DIM_{axis}") for axis in "XYZ"] == [2**31 - 1, 65535, 65535]
    assert [gpu.attribute(f"MAX_BLOCK_DIM_{axis}") for axis in "XYZ"] == [1024, 1024, 64]
    assert gpu.attribute("MAX_THREADS_PER_BLOCK") == 1024


@pytest.mark.unconfirmed
@pytest.mark.parametrize(
    "shape",
    [
        {"grid": (0, 1, 1)}, {"grid": (2**31, 1, 1)}, {"grid": (1, 65536, 1)}, {"grid": (1, 1, 65536)},
        {"block": (1, 0, 1)}, {"block": (1025, 1, 1)}, {"block": (1, 1, 65)}, {"block": (33, 32, 1)},
    ],
    ids=str,
)  # fmt: skip
def test_zero_or_excess_dimension_is_refused(gpu, shape):
    assert status(launch(gpu.kernel("bump"), LEGACY, **shape)) == "INVALID_VALUE"


def test_launch_bounds_limit_the_block(gpu):
    narrow = gpu.kernel("narrow")
    assert ok(cu.cuFuncGetAttribute(Attribute.CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK, narrow)) == 64
    assert status(launch(narrow, LEGACY, block=(65, 1, 1))) != "SUCCESS"
    ok(launch(narrow, LEGACY, block=(64, 1, 1)))


def test_too_many_threads_for_the_registers(gpu):
    source = """extern "C" __global__ void hungry(volatile int* data) {
        int held[100];
        _Pragma("unroll") for (int i = 0; i < 100; ++i) held[i] = data[i];
        _Pragma("unroll") for (int i = 0; i < 100; ++i) data[i] = held[99 - i];
    }"""
    module = gpu.own(cu.cuModuleLoadData(compile_cuda(source, f"sm_{gpu.architecture}")), cu.cuModuleUnload)
    hungry = ok(cu.cuModuleGetFunction(module, b"hungry"))
    assert ok(cu.cuFuncGetAttribute(Attribute.CU_FUNC_ATTRIBUTE_NUM_REGS, hungry)) > 64
    assert status(launch(hungry, LEGACY, gpu.zeros(100), block=(1024, 1, 1))) == "LAUNCH_OUT_OF_RESOURCES"


def test_static_and_dynamic_shared_memory_share_the_opt_in_limit(gpu):
    stash, data = gpu.kernel("stash"), gpu.zeros()
    static = ok(cu.cuFuncGetAttribute(Attribute.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, stash))
    assert static == 1024
    room = gpu.attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN") - static
    assert status(cu.cuFuncSetAttribute(stash, DYNAMIC_SHARED, room + 1)) == "INVALID_VALUE"
    ok(cu.cuFuncSetAttribute(stash, DYNAMIC_SHARED, room))
    ok(launch(stash, LEGACY, data, room // 4 - 1, shared=room))
    assert read(data) == [7]


@pytest.mark.unconfirmed
def test_more_than_48_kibibytes_needs_the_opt_in(gpu):
    stash, data = gpu.kernel("stash"), gpu.zeros()
    ok(launch(stash, LEGACY, data, 0, shared=47 << 10))
    assert status(launch(stash, LEGACY, data, 0, shared=(47 << 10) + 1)) == "INVALID_VALUE"


def test_suggested_block_size_respects_the_limits(gpu):
    def suggest(name, limit):
        grid, block = ctypes.c_int(), ctypes.c_int()
        call = raw(
            "cuOccupancyMaxPotentialBlockSize", 6050, *[ctypes.c_void_p] * 4, ctypes.c_size_t, ctypes.c_int
        )
        assert call(ctypes.byref(grid), ctypes.byref(block), int(gpu.kernel(name)), None, 0, limit) == 0
        assert grid.value >= gpu.attribute("MULTIPROCESSOR_COUNT")
        return block.value

    assert suggest("add", 0) >= 512
    assert suggest("add", 128) == 128
    assert suggest("narrow", 0) == 64


def test_module_lists_its_kernels_and_variables(gpu):
    count = ok(cu.cuModuleGetFunctionCount(gpu.module))
    names = {
        ok(cu.cuFuncGetName(function)) for function in ok(cu.cuModuleEnumerateFunctions(count, gpu.module))
    }
    assert names == {b"add", b"mixed", b"bump", b"crash", b"insist", b"spin", b"narrow", b"stash"}
    assert status(cu.cuModuleGetFunction(gpu.module, b"absent")) == "NOT_FOUND"
    assert status(cu.cuModuleGetGlobal(gpu.module, b"absent")) == "NOT_FOUND"
    counter, size = ok(cu.cuModuleGetGlobal(gpu.module, b"counter"))
    ok(launch(gpu.kernel("bump"), LEGACY))
    assert (read(counter), size) == ([42], 4)


def unloaded_function(gpu):
    functions = ok(cu.cuModuleEnumerateFunctions(ok(cu.cuModuleGetFunctionCount(gpu.module)), gpu.module))
    return next(function for function in functions if ok(cu.cuFuncGetName(function)) == b"bump")


@pytest.mark.unconfirmed
def test_first_launch_of_a_lazy_function_waits_for_the_context(gpu):
    bump, stream = unloaded_function(gpu), gpu.stream()
    assert gpu.gate(gpu.stream()).holds_up(lambda: launch(bump, stream))


def test_loaded_function_launches_beside_a_stalled_stream(gpu):
    bump, stream = unloaded_function(gpu), gpu.stream()
    ok(cu.cuFuncLoad(bump))
    assert ok(cu.cuFuncIsLoaded(bump)) == cu.CUfunctionLoadingState.CU_FUNCTION_LOADING_STATE_LOADED
    gate = gpu.gate(gpu.stream())
    ok(launch(bump, stream))
    ok(cu.cuStreamSynchronize(stream))
    gate.open()


def test_ptx_is_compiled_on_load(gpu):
    module, data = gpu.own(cu.cuModuleLoadData(PTX), cu.cuModuleUnload), gpu.zeros()
    ok(launch(ok(cu.cuModuleGetFunction(module, b"seven")), LEGACY, data))
    assert read(data) == [7]


def test_too_new_ptx_is_refused(gpu):
    assert status(cu.cuModuleLoadData(PTX.replace(b"8.0", b"99.0"))) == "UNSUPPORTED_PTX_VERSION"


def test_broken_ptx_is_refused_with_a_log(gpu):
    log = bytearray(4096)
    options = [cu.CUjit_option.CU_JIT_ERROR_LOG_BUFFER, cu.CUjit_option.CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES]
    assert (
        status(cu.cuModuleLoadDataEx(PTX.replace(b"ret;", b"ret ((("), 2, options, [log, len(log)]))
        == "INVALID_PTX"
    )
    assert log.rstrip(b"\0")


def test_cubin_for_another_gpu_is_refused(gpu):
    other = "sm_80" if gpu.architecture // 10 != 8 else "sm_90"
    assert status(cu.cuModuleLoadData(compile_cuda("__global__ void k() {}", other))) == "NO_BINARY_FOR_GPU"


def test_nvrtc_gives_no_cubin_for_a_virtual_target_and_lowers_only_registered_names():
    program = ok(nvrtc.nvrtcCreateProgram(b"template <int> __global__ void k() {}", b"k.cu", 0, [], []))
    ok(nvrtc.nvrtcAddNameExpression(program, b"k<1>"))
    ok(nvrtc.nvrtcCompileProgram(program, 2, [b"-arch=compute_90", b"--no-cache"]))
    assert ok(nvrtc.nvrtcGetCUBINSize(program)) == 0
    assert ok(nvrtc.nvrtcGetLoweredName(program, b"k<1>")) == b"_Z1kILi1EEvv"
    assert nvrtc.nvrtcGetLoweredName(program, b"k< 1 >")[0].name == "NVRTC_ERROR_NAME_EXPRESSION_NOT_VALID"
    ok(nvrtc.nvrtcDestroyProgram(program))


@pytest.mark.parametrize(
    ("architecture", "parameter_bytes", "expected"),
    [
        ("sm_90", 32764, "NVRTC_SUCCESS"),
        ("sm_90", 32765, "NVRTC_ERROR_COMPILATION"),
        ("sm_70", 4, "NVRTC_ERROR_INVALID_OPTION"),
    ],
)
def test_nvrtc_limits_parameters_and_architectures(architecture, parameter_bytes, expected):
    source = f"struct Block {{ char bytes[{parameter_bytes}]; }}; __global__ void k(Block) {{}}"
    program = ok(nvrtc.nvrtcCreateProgram(source.encode(), b"k.cu", 0, [], []))
    (result,) = nvrtc.nvrtcCompileProgram(program, 2, [f"-arch={architecture}".encode(), b"--no-cache"])
    ok(nvrtc.nvrtcDestroyProgram(program))
    assert result.name == expected


def test_parameters_of_a_library_kernel_need_a_current_context(gpu):
    library = gpu.own(cu.cuLibraryLoadData(gpu.cubin, [], [], 0, [], [], 0), cu.cuLibraryUnload)
    kernel = ok(cu.cuLibraryGetKernel(library, b"add"))
    assert on_thread(lambda: status(cu.cuKernelGetParamInfo(kernel, 1))) != "SUCCESS"
    assert ok(cu.cuKernelGetParamInfo(kernel, 1)) == (8, 4)


@own_process
def test_grid_wide_barrier_traps_in_an_ordinary_launch():
    source = """
    #include <cooperative_groups.h>
    extern "C" __global__ void meet() { cooperative_groups::this_grid().sync(); }
    """
    folders = [f"-I{find_nvidia_header_directory(name)}" for name in ("cudart", "cccl")]
    gpu = Gpu()
    module = ok(cu.cuModuleLoadData(compile_cuda(source, f"sm_{gpu.architecture}", *folders)))
    ok(launch(ok(cu.cuModuleGetFunction(module, b"meet")), LEGACY, grid=(2, 1, 1), block=(32, 1, 1)))
    assert status(cu.cuCtxSynchronize()) in ("LAUNCH_FAILED", "ILLEGAL_INSTRUCTION")
