"""Faults, printing, time, and kernels that run beside the host and each other on the simulator."""

import ctypes
import subprocess
import sys
import time

import numpy as np
import pytest
from cuda.bindings import driver

from simcuda.kernels.harness import Module, check, compile_source, download, upload

SOURCE = r"""
#define KERNEL extern "C" __global__ void
__device__ __noinline__ int descend(volatile int* x) { return descend(x) + *x; }

KERNEL wild(char* x) { *(int*)16 = 1; }
KERNEL misaligned(char* x) { *(int*)(x + 2) = 1; }
KERNEL past_shared(char* x) { extern __shared__ volatile char bytes[]; bytes[*x + 64] = 1; }
KERNEL overflows(int* x) { *x = descend(x); }
KERNEL traps(char* x) { if (threadIdx.x == 0) { printf("before\n"); __trap(); } }
KERNEL asserts(char* x) { assert(threadIdx.x != 33); }
KERNEL wrong_mask(char* x) { *x = __shfl_sync(*x + 1, 1, 0); }
KERNEL deadlocks(char* x) { if (threadIdx.x) __syncthreads(); else __syncwarp(); }
KERNEL spins(volatile int* x) { while (!*x) {} }

KERNEL prints(const char* text) {
    printf("%d|%5.2f|%llx|%s|%.2s|%c|%03hu|%%\n", -(int)threadIdx.x, 1.5f, 1ull << 40, text, "abc", 'z', 7);
}
KERNEL echoes(volatile int* box) {
    box[1] = 1;
    __threadfence_system();
    while (!box[0]) {}
    box[2] = box[0] + 1;
}
KERNEL counts(int* total) { for (int i = 0; i < 500; ++i) atomicAdd(total + i % 2, 1 + threadIdx.x % 2); }
KERNEL waits(long long* out) {
    auto timer = [] { long long t; asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(t)); return t; };
    long long start = clock64();
    while (clock64() - start < 5'000'000) {}
    start = timer();
    for (int i = 0; i < 5; ++i) __nanosleep(1'000'000);
    *out = timer() - start;
}
"""


@pytest.fixture(scope="module")
def module():
    return Module.compile(SOURCE)


def run_in_child(kernel, then, tmp_path):
    """A fault lasts until the process ends, so each gets a process of its own."""
    image = tmp_path / "kernels.cubin"
    image.write_bytes(compile_source(SOURCE)[0])
    script = f"""if True:
        import ctypes, sys, time
        from cuda.bindings import driver

        driver.cuInit(0)
        driver.cuCtxSetCurrent(driver.cuDevicePrimaryCtxRetain(0)[1])
        module = driver.cuModuleLoadData(open(sys.argv[1], "rb").read())[1]
        function, memory = driver.cuModuleGetFunction(module, b"{kernel}")[1], driver.cuMemAlloc(64)[1]
        driver.cuMemsetD8(memory, 0, 64)
        arguments = ((int(memory),), (ctypes.c_void_p,))
        assert driver.cuLaunchKernel(function, 1, 1, 1, 64, 1, 1, 64, 0, arguments, 0) == (0,)
        {then}
    """
    command = [sys.executable, "-c", script, image]
    return subprocess.run(command, capture_output=True, text=True, timeout=60)


@pytest.mark.parametrize(
    ("kernel", "status"),
    [
        ("wild", "ILLEGAL_ADDRESS"),
        ("misaligned", "MISALIGNED_ADDRESS"),
        ("past_shared", "ILLEGAL_ADDRESS"),
        ("overflows", "ILLEGAL_ADDRESS"),
        ("traps", "LAUNCH_FAILED"),
        ("asserts", "ASSERT"),
        ("wrong_mask", "ILLEGAL_INSTRUCTION"),
        ("deadlocks", "LAUNCH_FAILED"),
    ],
)
def test_faults(kernel, status, tmp_path):
    result = run_in_child(kernel, "print(driver.cuCtxSynchronize()[0].name)", tmp_path)
    assert result.stdout == "before\n" * (kernel == "traps") + f"CUDA_ERROR_{status}\n", result.stderr
    if kernel == "asserts":
        assert "block: [0,0,0], thread: [33,0,0] Assertion `threadIdx.x != 33` failed." in result.stderr


@pytest.mark.parametrize(
    ("then", "output"),
    [
        ("pass", ""),
        ("import simcuda; simcuda.inject_fault(); print(driver.cuCtxSynchronize()[0].value)", "700\n"),
    ],
)
def test_a_spinning_kernel_stops_at_exit_or_on_a_fault(then, output, tmp_path):
    result = run_in_child("spins", f"driver.cuStreamQuery(0); time.sleep(0.1); {then}", tmp_path)
    assert (result.returncode, result.stdout) == (0, output), result.stderr


def test_printf(module, capfd):
    module.run("prints", 1, 2, np.array([b"from the host"], "S16"))
    assert capfd.readouterr().out == "".join(
        f"{i}| 1.50|10000000000|from the host|ab|z|007|%\n" for i in (0, -1)
    )


def test_a_kernel_talks_with_the_host_through_pinned_memory(module):
    address = check(driver.cuMemHostAlloc(12, driver.CU_MEMHOSTALLOC_DEVICEMAP))
    box = (ctypes.c_int * 3).from_address(address)
    box[:] = [0, 0, 0]
    module.launch("echoes", 1, 1, np.uint64(address))
    try:
        deadline = time.monotonic() + 30
        while not box[1]:
            assert time.monotonic() < deadline, "the kernel never started"
            time.sleep(0.001)
        assert driver.cuStreamQuery(0) == (driver.CUresult.CUDA_ERROR_NOT_READY,)
    finally:
        box[0] = 41
    check(driver.cuCtxSynchronize())
    assert box[2] == 42
    check(driver.cuMemFreeHost(address))


def test_atomics_hold_across_streams(module):
    total = upload(np.zeros(2, np.int32))
    check(driver.cuCtxSynchronize())
    streams = [check(driver.cuStreamCreate(1)) for _ in range(3)]
    for stream in streams:
        module.launch("counts", 8, 256, total, stream=stream)
    check(driver.cuCtxSynchronize())
    assert download(total, np.zeros(2, np.int32)).tolist() == [3 * 8 * 384 * 250] * 2
    for stream in streams:
        check(driver.cuStreamDestroy(stream))
    check(driver.cuMemFree(int(total)))


def test_clocks_and_sleep_follow_real_time(module):
    slept, start = np.zeros(1, np.int64), time.monotonic_ns()
    module.run("waits", 1, 1, slept)
    assert 5_000_000 <= slept[0] <= time.monotonic_ns() - start - 5_000_000
