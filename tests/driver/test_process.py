"""Initialisation, fork, device faults and the lookup of functions."""

import ctypes
import faulthandler
import os
import sys
import time

import pytest
from cuda.bindings import driver as cu
from cuda.bindings import nvrtc

from driver.support import (
    LEGACY,
    PER_THREAD,
    Gpu,
    Semaphore,
    StreamCallback,
    add_callback,
    compile_cuda,
    eventually,
    host_function,
    launch,
    ok,
    own_process,
    run_alone,
    status,
)

Found = cu.CUdriverProcAddressQueryResult


def in_fork(check):
    child = os.fork()
    if child == 0:
        os._exit(0 if check() else 1)
    return os.waitpid(child, 0)[1] == 0


@own_process
def test_calls_need_init():
    assert ok(cu.cuDriverGetVersion()) >= 13000
    assert status(cu.cuDeviceGetCount()) == "NOT_INITIALIZED"
    assert status(cu.cuCtxGetCurrent()) == "NOT_INITIALIZED"
    assert status(cu.cuInit(1)) == "INVALID_VALUE"
    ok(cu.cuInit(0))
    assert ok(cu.cuDeviceGetCount()) > 0


@pytest.mark.unconfirmed
@own_process
def test_child_forked_after_init_cannot_use_the_driver():
    with Gpu() as gpu:
        assert in_fork(lambda: status(cu.cuInit(0)) == status(cu.cuMemAlloc(4)) == "NOT_INITIALIZED")
        gpu.zeros()


@own_process
def test_nvrtc_without_its_cache_leaves_the_driver_alone():
    compile_cuda("__global__ void nothing() {}", "sm_90")
    assert status(cu.cuDeviceGetCount()) == "NOT_INITIALIZED"
    assert in_fork(lambda: status(cu.cuInit(0)) == "SUCCESS")


@pytest.mark.unconfirmed
@own_process
def test_nvrtc_with_its_cache_starts_the_driver():
    program = ok(nvrtc.nvrtcCreateProgram(b"__global__ void nothing() {}", b"k.cu", 0, [], []))
    ok(nvrtc.nvrtcCompileProgram(program, 1, [b"-arch=sm_90"]))
    assert status(cu.cuDeviceGetCount()) == "SUCCESS"


@own_process
def test_fault_is_sticky_and_stops_host_functions_but_not_callbacks():
    gpu = Gpu()
    stream, other, add = gpu.stream(), gpu.stream(), gpu.kernel("add")
    called, statuses = Semaphore(), []
    callback = StreamCallback(lambda _stream, code, _data: statuses.append(status(code)))

    gate = gpu.gate(stream)
    ok(launch(add, stream, cu.CUdeviceptr(16), 1))
    assert host_function(stream, Semaphore.POST, called.address) == "SUCCESS"
    assert add_callback(stream, callback) == "SUCCESS"
    event = gpu.event(stream)
    ok(cu.cuStreamWaitEvent(other, event, 0))
    assert add_callback(other, callback) == "SUCCESS"
    gate.open()

    eventually(lambda: len(statuses) == 2)  # with nobody waiting
    assert status(cu.cuStreamSynchronize(stream)) == "ILLEGAL_ADDRESS"
    assert status(cu.cuEventSynchronize(event)) == "ILLEGAL_ADDRESS"
    assert status(cu.cuCtxSynchronize()) == "ILLEGAL_ADDRESS"
    assert status(cu.cuMemAlloc(4)) == "ILLEGAL_ADDRESS"
    assert status(launch(add, other, cu.CUdeviceptr(16), 1)) == "ILLEGAL_ADDRESS"
    time.sleep(0.05)
    assert statuses == ["ILLEGAL_ADDRESS"] * 2
    assert called.value == 0


@own_process
def test_failed_assertion_kills_the_context():
    gpu = Gpu()
    ok(launch(gpu.kernel("insist"), gpu.stream(), 0))
    assert status(cu.cuCtxSynchronize()) == "ASSERT"
    assert status(cu.cuMemAlloc(4)) == "ASSERT"


@own_process
def test_misaligned_access_is_a_fault():
    gpu = Gpu()
    ok(launch(gpu.kernel("add"), gpu.stream(), cu.CUdeviceptr(int(gpu.zeros(33)) + 1), 1, block=(32, 1, 1)))
    assert status(cu.cuCtxSynchronize()) == "MISALIGNED_ADDRESS"


@pytest.mark.unconfirmed
@own_process
def test_what_still_works_after_a_fault():
    gpu = Gpu()
    stream, pointer = gpu.stream(), gpu.zeros()
    ok(launch(gpu.kernel("crash"), stream))
    fault = status(cu.cuStreamSynchronize(stream))
    assert fault in ("LAUNCH_FAILED", "ILLEGAL_INSTRUCTION")
    assert ok(cu.cuCtxGetCurrent()) == gpu.context
    assert gpu.attribute("WARP_SIZE") == 32
    assert status(cu.cuStreamQuery(stream)) == fault
    assert status(cu.cuMemFree(pointer)) == fault
    assert add_callback(stream, StreamCallback(lambda *_: None)) == fault
    assert status(cu.cuStreamDestroy(stream)) == fault


def wait_for_a_python_function_with_the_gil():
    gpu = Gpu()
    stream, function = gpu.stream(), ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: None)
    addresses = (
        ok(cu.cuGetProcAddress(name, 10000, 0))[0] for name in (b"cuLaunchHostFunc", b"cuStreamSynchronize")
    )
    queue, wait = (ctypes.PYFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 3)(int(at)) for at in addresses)
    sys.setswitchinterval(1000)
    faulthandler.dump_traceback_later(0.2, exit=True)
    queue(int(stream), function, None)
    wait(int(stream), None, None)
    faulthandler.cancel_dump_traceback_later()


def test_callback_that_takes_the_gil_deadlocks_with_a_waiter_that_holds_it():
    assert "Timeout (0:00:00.2" in run_alone(wait_for_a_python_function_with_the_gil).stderr


def call_the_driver_after_its_exit_handler():
    libc = ctypes.CDLL(None)
    handler = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_void_p)(
        lambda *_: print(status(cu.cuMemAlloc(4)), flush=True)
    )
    libc.on_exit(handler, None)  # before the driver is loaded, so it runs after the driver's own
    Gpu().zeros()
    libc.exit(0)


@pytest.mark.unconfirmed
def test_calls_during_shutdown_give_deinitialized():
    assert run_alone(call_the_driver_after_its_exit_handler).stdout == "DEINITIALIZED\n"


def test_statuses_have_names_and_descriptions():
    assert ok(cu.cuGetErrorName(cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY)) == b"CUDA_ERROR_OUT_OF_MEMORY"
    assert ok(cu.cuGetErrorString(cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY)) == b"out of memory"


def test_lookup_of_an_unknown_name_succeeds_with_null():
    address, found = ok(cu.cuGetProcAddress(b"cuNoSuchFunction", 13000, 0))
    assert (int(address), found) == (0, Found.CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND)


def test_lookup_before_a_function_existed_succeeds_with_null():
    address, found = ok(cu.cuGetProcAddress(b"cuMemAllocAsync", 11000, 0))
    assert (int(address), found) == (0, Found.CU_GET_PROC_ADDRESS_VERSION_NOT_SUFFICIENT)


def test_lookup_refuses_a_version_above_the_drivers():
    assert status(cu.cuGetProcAddress(b"cuInit", ok(cu.cuDriverGetVersion()) + 1000, 0)) == "INVALID_VALUE"


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        (b"cuCtxGetDevice", 2000, 13000),
        (b"cuCtxSynchronize", 2000, 13000),
        (b"cuStreamGetCtx", 9020, 12050),
        (b"cuStreamGetCaptureInfo", 11030, 12030),
        (b"cuGraphExecUpdate", 10020, 12000),
        (b"cuCtxCreate", 11040, 12050),
        (b"cuMemcpyBatchAsync", 12080, 13000),
    ],
)
def test_lookup_picks_the_abi_from_the_version(name, old, new):
    first, last_before, second = (int(ok(cu.cuGetProcAddress(name, v, 0))[0]) for v in (old, new - 10, new))
    assert first == last_before != second


def test_cuda_13_0_cannot_count_a_kernels_parameters():
    assert int(ok(cu.cuGetProcAddress(b"cuKernelGetParamCount", 13000, 0))[0]) == 0


def test_per_thread_variant_takes_null_for_the_per_thread_stream(gpu):
    address, _ = ok(cu.cuGetProcAddress(b"cuStreamGetId", 12000, 2))
    found = ctypes.c_ulonglong()
    assert (
        ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 2)(int(address))(None, ctypes.byref(found)) == 0
    )
    assert found.value == ok(cu.cuStreamGetId(PER_THREAD)) != ok(cu.cuStreamGetId(LEGACY))


def test_success_is_described_as_no_error():
    assert ok(cu.cuGetErrorString(cu.CUresult.CUDA_SUCCESS)) == b"no error"
