"""The control module, the environment switches and the scheduling of work."""

import ctypes
import os
import resource
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from cuda.bindings import driver as cu
from driver.support import (
    LEGACY,
    Gpu,
    Semaphore,
    copy,
    eventually,
    host_function,
    launch,
    ok,
    on_thread,
    own_process,
    read,
    run_alone,
    status,
)

import simcuda

MIB = 1 << 20


@pytest.fixture
def gpu():
    with Gpu() as first:
        yield first


def test_there_are_two_devices_that_say_they_are_simulated(gpu):
    assert ok(cu.cuDeviceGetCount()) == 2
    assert ok(cu.cuDeviceGetName(64, 1)).startswith(b"Simulated CUDA device 1 (not a GPU)")
    assert gpu.architecture == 90


def test_calls_are_counted_by_name(gpu):
    data = gpu.zeros()
    with simcuda.counting_calls() as calls:
        for _ in range(3):
            ok(cu.cuMemsetD16(data, 0, 1))
    assert calls["cuMemsetD16"] == 3


@own_process
def test_live_handles_and_bytes():
    with Gpu() as gpu:
        stream = gpu.stream()
        gpu.instantiate(gpu.capture(stream, lambda: None))
        gpu.event(), gpu.kernel("add"), gpu.zeros(25), gpu.pinned(1, 2)
        gpu.own(cu.cuMemAllocFromPoolAsync(7, gpu.pool(), stream), cu.cuMemFree)
        assert simcuda.live_bytes() == {"device_memory": 100, "pinned_memory": 8, "pool_memory": 7}
        kinds = ["stream", "graph", "executable", "event", "module", "pool", *simcuda.live_bytes()]
        assert simcuda.live_handles() == dict.fromkeys(kinds, 1)
    assert not simcuda.live_handles()


def test_named_call_fails_at_its_nth_use_and_does_nothing(gpu):
    data = gpu.zeros()
    with simcuda.fail_call("cuMemsetD32", "OUT_OF_MEMORY", nth=2, times=2) as injection:
        assert injection.hit is None
        outcomes = [status(cu.cuMemsetD32(data, value, 1)) for value in (1, 2, 3)]
        assert read(data) == [1]
        ok(cu.cuMemsetD32(data, 4, 1))
    assert outcomes == ["SUCCESS", "OUT_OF_MEMORY", "OUT_OF_MEMORY"]
    assert injection.hit == "cuMemsetD32"


def test_any_call_can_fail_on_one_thread(gpu):
    with simcuda.fail_call(nth=2, times=None, this_thread=True) as injection:
        outcomes = [status(cu.cuDeviceGetCount()), on_thread(lambda: status(cu.cuDeviceGetCount()))]
        outcomes.append(status(cu.cuMemGetInfo()))
    assert outcomes == ["SUCCESS", "SUCCESS", "UNKNOWN"]
    assert injection.hit == "cuMemGetInfo"
    ok(cu.cuMemGetInfo())


def test_mistyped_injections_are_refused():
    with pytest.raises(ValueError, match="cuMemAlloc_v2"):
        simcuda.fail_call("cuMemAlloc_v2")
    with pytest.raises(ValueError, match="NO_SUCH"):
        simcuda.fail_call("cuMemAlloc", "NO_SUCH")
    with pytest.raises(ValueError, match="not a device fault"):
        simcuda.inject_fault("OUT_OF_MEMORY")


@own_process
def test_injected_fault_ends_a_wait_behind_a_stalled_stream():
    gpu = Gpu()
    stream = gpu.stream()
    gpu.gate(stream)
    threading.Timer(0.02, simcuda.inject_fault).start()
    assert status(cu.cuStreamSynchronize(stream)) == status(cu.cuMemAlloc(4)) == "ILLEGAL_ADDRESS"


@own_process
def test_fault_can_wait_for_the_next_kernel():
    gpu = Gpu()
    simcuda.inject_fault("LAUNCH_FAILED", in_next_kernel=True)
    assert read(gpu.zeros()) == [0]
    ok(launch(gpu.kernel("bump"), LEGACY))
    assert status(cu.cuCtxSynchronize()) == "LAUNCH_FAILED"


@own_process
def test_fault_injected_at_a_call_sticks():
    Gpu()
    simcuda.fail_call("cuMemAlloc", "MISALIGNED_ADDRESS")
    assert status(cu.cuMemAlloc(4)) == status(cu.cuCtxSynchronize()) == "MISALIGNED_ADDRESS"


@own_process
def test_kernel_faults_on_another_devices_memory_without_peer_access():
    far = Gpu(1)
    data, gpu = far.zeros(), Gpu(0)
    ok(cu.cuCtxEnablePeerAccess(far.context, 0))
    ok(launch(gpu.kernel("add"), LEGACY, data, 1))
    assert read(data) == [1]
    ok(cu.cuCtxDisablePeerAccess(far.context))
    ok(launch(gpu.kernel("add"), LEGACY, data, 1))
    assert status(cu.cuCtxSynchronize()) == "ILLEGAL_ADDRESS"


def print_init_status():
    print(status(cu.cuInit(0)), status(cu.cuDeviceGetCount()))


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"SIMCUDA_INIT": "no-device"}, "NO_DEVICE"),
        ({"SIMCUDA_INIT": "stub-library"}, "STUB_LIBRARY"),
        ({"SIMCUDA_INIT": "driver-mismatch"}, "SYSTEM_DRIVER_MISMATCH"),
        ({"SIMCUDA_DEVICES": "0"}, "NO_DEVICE"),
    ],
)
def test_init_can_be_made_to_fail(variables, expected):
    assert run_alone(print_init_status, {**os.environ, **variables}).stdout.split() == [
        expected,
        "NOT_INITIALIZED",
    ]


def test_mistyped_switch_is_named():
    result = run_alone(print_init_status, {**os.environ, "SIMCUDA_MEMORY": "lots"})
    assert result.returncode != 0
    assert "SIMCUDA_MEMORY=lots" in result.stderr


@own_process(SIMCUDA_DEVICES="3", SIMCUDA_MEMORY="64M", SIMCUDA_PINNED_MEMORY="1M")
def test_memory_runs_out_and_comes_back():
    with Gpu(2) as gpu:
        stream = gpu.stream()
        assert ok(cu.cuMemGetInfo()) == (64 * MIB, 64 * MIB)
        for _ in range(3):
            ok(cu.cuMemFreeAsync(ok(cu.cuMemAllocAsync(48 * MIB, stream)), stream))
        assert status(cu.cuMemAlloc(48 * MIB)) == status(cu.cuMemAllocHost(2 * MIB)) == "OUT_OF_MEMORY"
        ok(cu.cuStreamSynchronize(stream))
        gpu.own(cu.cuMemAlloc(48 * MIB), cu.cuMemFree)
        assert status(cu.cuMemAllocAsync(48 * MIB, stream)) == "OUT_OF_MEMORY"
        assert ok(cu.cuMemGetInfo())[0] == 16 * MIB


@own_process(SIMCUDA_DELAY_MS="600000")
def test_work_runs_only_as_far_as_it_is_asked_for():
    with Gpu() as gpu:
        stream, host = gpu.stream(), gpu.pinned(0, 0)
        ok(cu.cuMemsetD32Async(host.ctypes.data, 1, 1, stream))
        event = gpu.event(stream)
        ok(cu.cuMemsetD32Async(host.ctypes.data + 4, 1, 1, stream))
        time.sleep(0.02)
        assert host.tolist() == [0, 0]
        assert status(cu.cuEventQuery(event)) == "NOT_READY"
        eventually(lambda: status(cu.cuEventQuery(event)) == "SUCCESS")
        assert host.tolist() == [1, 0]


def test_endless_kernel_and_stalled_host_function_hold_up_nothing_else(gpu):
    spinning, stalled, free = gpu.stream(), gpu.stream(), gpu.stream()
    flag, data, add = gpu.pinned(0), gpu.zeros(), gpu.kernel("add")
    ok(launch(gpu.kernel("spin"), spinning, flag))
    gpu.gate(stalled)
    try:
        assert status(cu.cuStreamQuery(spinning)) == status(cu.cuStreamQuery(stalled)) == "NOT_READY"
        time.sleep(0.01)
        ok(cu.cuStreamDestroy(ok(cu.cuStreamCreate(0))))
        ok(launch(add, free, data, 1))
        ok(copy(flag, data, 1, free))
        eventually(lambda: status(cu.cuStreamQuery(spinning)) == "SUCCESS")
    finally:
        flag[0] = 1
    assert status(cu.cuStreamQuery(stalled)) == "NOT_READY"


def test_threads_can_share_the_driver(gpu):
    add = gpu.kernel("add")

    def work(amount):
        with Gpu() as own:
            first, second, host = own.stream(), own.stream(), own.pinned(0)
            event = own.event()
            for _ in range(200):
                data = ok(cu.cuMemAllocAsync(4, first))
                ok(cu.cuMemsetD32Async(data, 1, 1, first))
                ok(launch(add, first, data, amount))
                ok(cu.cuEventRecord(event, first))
                ok(cu.cuStreamWaitEvent(second, event, 0))
                ok(copy(host, data, 1, second))
                ok(cu.cuMemFreeAsync(data, second))
            ok(cu.cuStreamSynchronize(second))
            return int(host[0])

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(4))) == [1, 2, 3, 4]
    assert simcuda.take_violations() == []


@own_process
def test_memory_stays_flat_without_a_synchronise():
    with Gpu() as gpu:
        stream, other, event = gpu.stream(), gpu.stream(), gpu.event()

        def resident_after(rounds):
            for _ in range(rounds):
                data = cu.cuMemAllocAsync(64, stream)[1]
                cu.cuMemsetD32Async(data, 0, 16, stream)
                cu.cuEventRecord(event, stream)
                cu.cuStreamWaitEvent(other, event, 0)
                cu.cuMemFreeAsync(data, other)
            return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()

        warm = resident_after(10_000)
        assert resident_after(100_000) - warm < 4 * MIB


def leave_work_behind():
    gpu = Gpu()
    flag, never = gpu.pinned(0), Semaphore()
    spinning, stalled, queued = gpu.stream(), gpu.stream(), gpu.stream()
    ok(launch(gpu.kernel("spin"), spinning, flag))
    host_function(stalled, Semaphore.WAIT, never.address)
    time.sleep(0.03)
    ok(cu.cuMemsetD32Async(flag.ctypes.data, 0, 1, queued))


def test_exit_with_running_blocked_and_queued_work_is_silent():
    result = run_alone(leave_work_behind)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")


def test_leaks_are_reported_on_request():
    result = run_alone(leave_work_behind, simcuda.expecting_environment(SIMCUDA_LEAKS="1"))
    assert result.returncode == 70
    assert "leaked at exit: 1 module, 1 pinned_memory, 3 stream" in result.stderr


@own_process(SIMCUDA_LEAKS="1")
def test_tidy_program_has_no_leaks():
    with Gpu() as gpu:
        ok(launch(gpu.kernel("add"), gpu.stream(), gpu.zeros(), 1))


def test_calls_holding_the_gil_are_told_from_those_that_release_it(gpu):
    address, _ = ok(cu.cuGetProcAddress(b"cuCtxSynchronize", 2000, 0))
    holding, releasing = (kind(ctypes.c_int)(int(address)) for kind in (ctypes.PYFUNCTYPE, ctypes.CFUNCTYPE))
    holding()
    with simcuda.calls_holding_gil() as calls:
        holding()
        releasing()
        holding()
        with ThreadPoolExecutor(1) as pool:
            other = pool.submit(lambda: (holding(), threading.get_native_id())).result()[1]
    assert calls == {("cuCtxSynchronize", threading.get_native_id()): 2, ("cuCtxSynchronize", other): 1}


def test_memory_traffic_counts_a_pools_mapping_and_unmapping(gpu):
    stream, pool = gpu.stream(), gpu.pool()
    with simcuda.counting_memory_traffic() as traffic:
        for _ in range(3):
            ok(cu.cuMemFreeAsync(ok(cu.cuMemAllocFromPoolAsync(4 << 20, pool, stream)), stream))
            ok(cu.cuStreamSynchronize(stream))
    assert traffic == {"maps": 3, "mapped_bytes": 12 << 20, "unmaps": 3, "unmapped_bytes": 12 << 20}
