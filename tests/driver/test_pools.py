"""Stream-ordered allocation and memory pools."""

import pytest
from cuda.bindings import driver as cu

from driver.support import Gpu, copy, ok, own_process, poll, pool_figure, read, status

MIB = 1 << 20
THRESHOLD = cu.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD


def allocate_and_free(pool, stream):
    ok(cu.cuMemFreeAsync(ok(cu.cuMemAllocFromPoolAsync(MIB, pool, stream)), stream))


@pytest.mark.unconfirmed
def test_allocating_nothing_gives_null(gpu):
    assert int(ok(cu.cuMemAllocAsync(0, gpu.stream()))) == 0


def test_pointer_comes_at_once_and_serves_streams_ordered_after_it(gpu):
    first, second, pool, host = gpu.stream(), gpu.stream(), gpu.pool(), gpu.pinned(0)
    ok(cu.cuMemPoolSetAttribute(pool, THRESHOLD, cu.cuuint64_t(2**63)))
    allocate_and_free(pool, first)
    gate = gpu.gate(first)
    data = ok(cu.cuMemAllocFromPoolAsync(4, pool, first))
    ok(cu.cuMemsetD32Async(data, 4, 1, first))
    ok(cu.cuStreamWaitEvent(second, gpu.event(first), 0))
    ok(copy(host, data, 1, second))
    ok(cu.cuMemFreeAsync(data, second))
    gate.open()
    ok(cu.cuStreamSynchronize(second))
    assert host[0] == 4


def test_allocation_draws_on_the_current_pool(gpu):
    stream, pool = gpu.stream(), gpu.pool()
    ok(cu.cuDeviceSetMemPool(0, pool))
    data = ok(cu.cuMemAllocAsync(MIB, stream))
    ok(cu.cuDeviceSetMemPool(0, ok(cu.cuDeviceGetDefaultMemPool(0))))
    assert pool_figure(pool, "USED_MEM_CURRENT") == MIB
    ok(cu.cuMemFreeAsync(data, stream))


def test_allocation_is_on_the_streams_device(two_gpus, gpu):
    stream = gpu.stream()
    with Gpu(1):
        data = ok(cu.cuMemAllocAsync(4, stream))
    ok(cu.cuStreamSynchronize(stream))
    assert ok(cu.cuPointerGetAttribute(cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, data)) == 0
    ok(cu.cuMemFreeAsync(data, stream))


def test_plain_free_of_pool_memory_waits_for_nothing(gpu):
    stream = gpu.stream()
    data = ok(cu.cuMemAllocAsync(4, stream))
    ok(cu.cuStreamSynchronize(stream))
    gate = gpu.gate(stream)
    ok(cu.cuMemFree(data))
    gate.open()


@pytest.mark.parametrize("sync", ["stream", "event", "context"])
def test_new_pool_reuses_across_streams_and_shrinks_at_a_sync(gpu, sync):
    stream, pool = gpu.stream(), gpu.pool()
    assert pool_figure(pool, "RELEASE_THRESHOLD") == 0
    assert pool_figure(pool, "REUSE_ALLOW_INTERNAL_DEPENDENCIES") == 1
    allocate_and_free(pool, stream)
    assert pool_figure(pool, "RESERVED_MEM_HIGH") >= MIB
    if sync == "event":
        ok(cu.cuEventSynchronize(gpu.event(stream)))
    else:
        ok(cu.cuStreamSynchronize(stream) if sync == "stream" else cu.cuCtxSynchronize())
    assert pool_figure(pool, "RESERVED_MEM_CURRENT") == 0


def test_threshold_keeps_memory_until_a_trim(gpu):
    stream, pool = gpu.stream(), gpu.pool()
    ok(cu.cuMemPoolSetAttribute(pool, THRESHOLD, cu.cuuint64_t(2**63)))
    allocate_and_free(pool, stream)
    ok(cu.cuStreamSynchronize(stream))
    assert pool_figure(pool, "RESERVED_MEM_CURRENT") >= MIB
    ok(cu.cuMemPoolTrimTo(pool, 0))
    assert pool_figure(pool, "RESERVED_MEM_CURRENT") == 0


def test_trim_skips_a_free_that_has_not_finished(gpu):
    stream, pool = gpu.stream(), gpu.pool()
    data = ok(cu.cuMemAllocFromPoolAsync(MIB, pool, stream))
    gpu.gate(stream)
    ok(cu.cuMemFreeAsync(data, stream))
    ok(cu.cuMemPoolTrimTo(pool, 0))
    assert pool_figure(pool, "RESERVED_MEM_CURRENT") >= MIB


def freed_and_polled(gpu):
    """A pool that keeps its memory, and the stream on which a query has seen all of that freed."""
    stream, pool = gpu.stream(), gpu.pool()
    ok(cu.cuMemPoolSetAttribute(pool, THRESHOLD, cu.cuuint64_t(2**64 - 1)))
    allocate_and_free(pool, stream)
    poll(stream)
    return pool, stream


def left_by_trim(pool):
    ok(cu.cuMemPoolTrimTo(pool, 0))
    return pool_figure(pool, "RESERVED_MEM_CURRENT")


@pytest.mark.unconfirmed
def test_trim_skips_a_free_that_only_a_query_has_seen(gpu):
    pool, _ = freed_and_polled(gpu)
    assert left_by_trim(pool) >= MIB
    ok(cu.cuStreamSynchronize(gpu.stream()))
    assert left_by_trim(pool) >= MIB


@pytest.mark.parametrize("sync", ["stream", "event", "context"])
def test_synchronising_finished_work_makes_its_frees_count(gpu, sync):
    pool, stream = freed_and_polled(gpu)
    if sync == "event":
        event = gpu.event(stream, cu.CUevent_flags.CU_EVENT_DISABLE_TIMING)
        poll(stream)
        ok(cu.cuEventSynchronize(event))
    else:
        ok(cu.cuStreamSynchronize(stream) if sync == "stream" else cu.cuCtxSynchronize())
    assert left_by_trim(pool) == 0


def test_stream_reuses_its_own_frees_without_a_synchronise(gpu):
    pool, stream = freed_and_polled(gpu)
    reserved = pool_figure(pool, "RESERVED_MEM_CURRENT")
    for _ in range(200):
        allocate_and_free(pool, stream)
    assert pool_figure(pool, "RESERVED_MEM_HIGH") == reserved


@pytest.mark.unconfirmed
def test_resetting_the_high_water_mark_keeps_what_is_in_use(gpu):
    stream, pool = gpu.stream(), gpu.pool()
    data = ok(cu.cuMemAllocFromPoolAsync(MIB, pool, stream))
    allocate_and_free(pool, stream)
    ok(cu.cuStreamSynchronize(stream))
    assert pool_figure(pool, "USED_MEM_HIGH") == 2 * MIB
    ok(cu.cuMemPoolSetAttribute(pool, cu.CUmemPool_attribute.CU_MEMPOOL_ATTR_USED_MEM_HIGH, cu.cuuint64_t(0)))
    high = pool_figure(pool, "USED_MEM_HIGH")
    ok(cu.cuMemFreeAsync(data, stream))
    assert high == MIB


@pytest.mark.unconfirmed
@own_process
def test_pools_run_out_on_a_device_that_stays_usable():
    with Gpu() as gpu:
        data = gpu.zeros()
        for _ in range(4096):
            result = cu.cuMemPoolCreate(gpu.pool_properties())
            if status(result) != "SUCCESS":
                break
            gpu.own(result, cu.cuMemPoolDestroy)
        assert status(result) == "OUT_OF_MEMORY"
        ok(cu.cuMemsetD32(data, 3, 1))
        assert read(data) == [3]


def test_destroyed_pool_lasts_as_long_as_its_allocations(gpu):
    stream, pool = gpu.stream(), ok(cu.cuMemPoolCreate(gpu.pool_properties()))
    data = ok(cu.cuMemAllocFromPoolAsync(4, pool, stream))
    ok(cu.cuMemPoolDestroy(pool))
    ok(cu.cuMemsetD32Async(data, 2, 1, stream))
    ok(cu.cuStreamSynchronize(stream))
    assert read(data) == [2]
    ok(cu.cuMemFreeAsync(data, stream))


def test_default_pool_cannot_be_destroyed(gpu):
    assert status(cu.cuMemPoolDestroy(ok(cu.cuDeviceGetDefaultMemPool(0)))) == "INVALID_VALUE"


def test_running_out_leaves_the_stream_usable(gpu):
    stream = gpu.stream()
    assert status(cu.cuMemAllocAsync(2 * ok(cu.cuMemGetInfo())[1], stream)) == "OUT_OF_MEMORY"
    allocate_and_free(gpu.pool(), stream)
    ok(cu.cuStreamSynchronize(stream))
