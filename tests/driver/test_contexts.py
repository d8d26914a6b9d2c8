"""Primary contexts, each thread's stack of contexts, and work that spans two devices."""

import pytest
from cuda.bindings import driver as cu

from driver.support import LEGACY, PER_THREAD, Gpu, copy, launch, ok, on_thread, own_process, read, status


def current():
    return int(ok(cu.cuCtxGetCurrent()))


def is_active():
    return bool(ok(cu.cuDevicePrimaryCtxGetState(0))[1])


@pytest.fixture
def second_context(gpu):
    context = gpu.own(cu.cuCtxCreate(None, 0, 0), cu.cuCtxDestroy)
    ok(cu.cuCtxPopCurrent())
    return context


@own_process
def test_life_of_a_primary_context():
    ok(cu.cuInit(0))
    assert not is_active()
    context = ok(cu.cuDevicePrimaryCtxRetain(0))
    assert is_active()
    assert current() == 0, "retaining does not make it current"
    assert ok(cu.cuDevicePrimaryCtxRetain(0)) == context
    ok(cu.cuCtxPushCurrent(context))
    ok(cu.cuDevicePrimaryCtxRelease(0))
    assert is_active()
    ok(cu.cuDevicePrimaryCtxRelease(0))
    assert not is_active()
    assert current() == int(context), "the last release does not pop it"
    assert status(cu.cuMemAlloc(4)) == "CONTEXT_IS_DESTROYED"
    assert status(cu.cuDevicePrimaryCtxRelease(0)) == "INVALID_CONTEXT"


@own_process
def test_reset_destroys_resources_but_leaves_the_retain():
    pointer = Gpu().zeros()
    ok(cu.cuDevicePrimaryCtxReset(0))
    assert not is_active()
    kind = cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE
    assert status(cu.cuPointerGetAttribute(kind, pointer)) != "SUCCESS"
    ok(cu.cuDevicePrimaryCtxRelease(0))


@own_process
def test_primary_context_keeps_its_flags():
    ok(cu.cuInit(0))
    blocking_sync = int(cu.CUctx_flags.CU_CTX_SCHED_BLOCKING_SYNC)
    ok(cu.cuDevicePrimaryCtxSetFlags(0, blocking_sync))
    with Gpu():
        assert ok(cu.cuDevicePrimaryCtxGetState(0))[0] & blocking_sync


def test_device_ordinal_is_checked():
    assert status(cu.cuDeviceGet(ok(cu.cuDeviceGetCount()))) == "INVALID_DEVICE"


def test_new_thread_has_no_context(gpu):
    assert on_thread(current) == 0
    assert on_thread(lambda: status(cu.cuMemAlloc(4))) == "INVALID_CONTEXT"
    assert on_thread(lambda: status(cu.cuStreamCreate(0))) == "INVALID_CONTEXT"
    assert on_thread(lambda: status(cu.cuCtxPopCurrent())) == "INVALID_CONTEXT"
    assert current() == int(gpu.context)


def test_set_current_overwrites_the_top_and_null_pops(gpu, second_context):
    def juggle():
        ok(cu.cuCtxPushCurrent(gpu.context))
        ok(cu.cuCtxPushCurrent(gpu.context))
        seen = []
        for context in (second_context, 0, 0):
            ok(cu.cuCtxSetCurrent(context))
            seen.append(current())
        return seen

    assert on_thread(juggle) == [int(second_context), int(gpu.context), 0]


@pytest.mark.parametrize("handle", [0, LEGACY, PER_THREAD], ids=["null", "legacy", "per-thread"])
def test_special_streams_resolve_through_the_current_context(gpu, second_context, handle):
    assert ok(cu.cuStreamGetCtx(handle)) == gpu.context
    ok(cu.cuCtxPushCurrent(second_context))
    found = cu.cuStreamGetCtx(handle)
    ok(cu.cuCtxPopCurrent())
    assert ok(found) == second_context
    assert on_thread(lambda: status(cu.cuStreamGetCtx(handle))) == "INVALID_CONTEXT"


def test_event_is_recorded_only_in_its_context_but_awaited_anywhere(gpu, second_context):
    event = gpu.event(gpu.stream())
    ok(cu.cuCtxPushCurrent(second_context))
    outcome = status(cu.cuEventRecord(event, LEGACY)), status(cu.cuStreamWaitEvent(LEGACY, event, 0))
    ok(cu.cuCtxPopCurrent())
    assert outcome == ("INVALID_HANDLE", "SUCCESS")


@pytest.mark.unconfirmed
def test_module_function_runs_only_in_its_context(gpu, second_context):
    bump = gpu.kernel("bump")
    ok(cu.cuCtxPushCurrent(second_context))
    outcome = status(launch(bump, LEGACY))
    ok(cu.cuCtxPopCurrent())
    assert outcome == "INVALID_HANDLE"


def test_wait_and_peer_copy_cross_devices(two_gpus, gpu):
    source, first = gpu.zeros(2), gpu.stream()
    with Gpu(1) as other:
        target, second = other.zeros(2), other.stream()
        ok(cu.cuCtxPushCurrent(gpu.context))
        gate = gpu.gate(first)
        ok(cu.cuMemsetD32Async(source, 7, 2, first))
        event = gpu.event(first)
        ok(cu.cuCtxPopCurrent())

        ok(cu.cuStreamWaitEvent(second, event, 0))
        assert status(cu.cuStreamQuery(second)) == "NOT_READY"
        gate.open()
        ok(cu.cuMemcpyPeerAsync(target, other.context, source, gpu.context, 4, second))
        ok(copy(int(target) + 4, source, 1, second))
        ok(cu.cuStreamSynchronize(second))
        assert read(target, 2) == [7, 7]


def test_library_kernel_runs_in_the_streams_context(two_gpus, gpu):
    library = gpu.own(cu.cuLibraryLoadData(gpu.cubin, [], [], 0, [], [], 0), cu.cuLibraryUnload)
    add = cu.CUfunction(int(ok(cu.cuLibraryGetKernel(library, b"add"))))
    data, stream = gpu.zeros(), gpu.stream()
    with Gpu(1):
        ok(launch(add, stream, data, 5))
    ok(cu.cuStreamSynchronize(stream))
    assert read(data) == [5]
