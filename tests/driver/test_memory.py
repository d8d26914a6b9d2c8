"""Allocation, copies and memsets."""

import mmap

import numpy as np
import pytest
from cuda.bindings import driver as cu

from driver.support import LEGACY, copy, ok, read, status

Order = cu.CUmemcpySrcAccessOrder
HOST, DEVICE = cu.CUmemorytype.CU_MEMORYTYPE_HOST, cu.CUmemorytype.CU_MEMORYTYPE_DEVICE


def test_allocation_rejects_zero_and_survives_running_out(gpu):
    assert status(cu.cuMemAlloc(0)) == "INVALID_VALUE"
    free, total = ok(cu.cuMemGetInfo())
    assert 0 < free <= total
    assert status(cu.cuMemAlloc(2 * total)) == "OUT_OF_MEMORY"
    assert int(gpu.zeros()) % 256 == 0


def test_offsets_past_four_gibibytes(gpu):
    size = (4 << 30) + 4096
    if ok(cu.cuMemGetInfo())[0] < 2 * size:
        pytest.skip("needs a GPU with 8 GiB free")
    base = int(gpu.own(cu.cuMemAlloc(size), cu.cuMemFree))
    ok(cu.cuMemsetD32(base, 1, 1))
    ok(cu.cuMemsetD32(base + (4 << 30), 2, 1))
    assert read(base) + read(base + (4 << 30)) == [1, 2]


def test_pinned_copy_touches_memory_when_the_stream_gets_there(gpu):
    stream, data, source, target = gpu.stream(), gpu.zeros(), gpu.pinned(1), gpu.pinned(0)
    gate = gpu.gate(stream)
    ok(cu.cuMemcpyHtoDAsync(data, source.ctypes.data, 4, stream))
    ok(cu.cuMemcpyDtoHAsync(target.ctypes.data, data, 4, stream))
    source[0] = 2
    assert target[0] == 0
    gate.open()
    ok(cu.cuStreamSynchronize(stream))
    assert target[0] == 2


@pytest.mark.unconfirmed
@pytest.mark.parametrize("upload", [True, False])
def test_pageable_async_copy_blocks(gpu, upload):
    count = 1 << 22
    stream, data, host = gpu.stream(), gpu.zeros(count), np.ones(count, np.int32)
    ends = (data, host) if upload else (host, data)
    assert gpu.gate(stream).holds_up(lambda: copy(*ends, count, stream))


def test_host_to_host_copy_always_blocks(gpu):
    stream, source, target = gpu.stream(), gpu.pinned(1), gpu.pinned(0)
    assert gpu.gate(stream).holds_up(lambda: copy(target, source, 1, stream))
    assert target[0] == 1


def test_plain_upload_has_read_its_pageable_source_when_it_returns(gpu):
    data, source = gpu.zeros(4), np.arange(4, dtype=np.int32)
    ok(cu.cuMemcpyHtoD(data, source.ctypes.data, 16))
    source[:] = -1
    assert read(data, 4) == [0, 1, 2, 3]


def test_plain_device_copy_and_memset_do_not_wait(gpu):
    source, target = gpu.zeros(), gpu.zeros()
    gate = gpu.gate(LEGACY)
    ok(cu.cuMemsetD8(source, 1, 4))
    ok(cu.cuMemcpyDtoD(target, source, 4))
    gate.open()
    assert read(target) == [0x01010101]


def test_plain_memset_of_pinned_memory_waits(gpu):
    host = gpu.pinned(0)
    assert gpu.gate(LEGACY).holds_up(lambda: cu.cuMemsetD8(host.ctypes.data, 1, 4))
    assert host[0] == 0x01010101


@pytest.mark.unconfirmed
@pytest.mark.parametrize(
    ("allocate", "free"), [("cuMemAlloc", "cuMemFree"), ("cuMemAllocHost", "cuMemFreeHost")]
)
def test_free_waits_for_the_device(gpu, allocate, free):
    pointer = ok(getattr(cu, allocate)(4))
    assert gpu.gate(gpu.stream()).holds_up(lambda: getattr(cu, free)(pointer))


def test_registering_host_memory(gpu):
    pages = np.frombuffer(mmap.mmap(-1, 2 * mmap.PAGESIZE), np.int32)
    address, stream, data = pages.ctypes.data, gpu.stream(), gpu.zeros()
    assert status(cu.cuMemHostUnregister(address)) == "HOST_MEMORY_NOT_REGISTERED"
    ok(cu.cuMemHostRegister(address, pages.nbytes, 0))
    assert status(cu.cuMemHostRegister(address, mmap.PAGESIZE, 0)) == "HOST_MEMORY_ALREADY_REGISTERED"
    assert status(cu.cuMemHostUnregister(address + mmap.PAGESIZE)) != "SUCCESS"
    gate = gpu.gate(stream)
    ok(copy(data, pages, 1, stream))
    pages[0] = 6
    gate.open()
    ok(cu.cuStreamSynchronize(stream))
    ok(cu.cuMemHostUnregister(address))
    assert read(data) == [6]


def test_read_only_pages_are_registered_only_as_such(gpu):
    if gpu.attribute("PAGEABLE_MEMORY_ACCESS_USES_HOST_PAGE_TABLES"):
        pytest.skip("needs a GPU that locks the pages that it registers")
    pages = np.frombuffer(mmap.mmap(-1, mmap.PAGESIZE, prot=mmap.PROT_READ), np.int32)
    address, stream, data = pages.ctypes.data, gpu.stream(), gpu.zeros()
    assert status(cu.cuMemHostRegister(address, pages.nbytes, 0)) != "SUCCESS"
    result = cu.cuMemHostRegister(address, pages.nbytes, cu.CU_MEMHOSTREGISTER_READ_ONLY)
    if not gpu.attribute("READ_ONLY_HOST_REGISTER_SUPPORTED"):
        assert status(result) == "NOT_SUPPORTED"
        return
    ok(result)
    ok(cu.cuMemsetD32Async(data, 5, 1, stream))
    ok(copy(data, pages, 1, stream))
    ok(cu.cuStreamSynchronize(stream))
    ok(cu.cuMemHostUnregister(address))
    assert read(data) == [0]


@pytest.mark.unconfirmed
def test_a_copy_stays_on_one_side_of_a_registered_ranges_ends(gpu):
    values, stream, data = np.zeros(64, np.int32), gpu.stream(), gpu.zeros(64)
    ok(cu.cuMemHostRegister(values[16:].ctypes.data, 64, 0))
    outcomes = [status(copy(data, values[start:], 16, stream)) for start in (0, 8, 16, 24, 32)]
    ok(cu.cuStreamSynchronize(stream))
    ok(cu.cuMemHostUnregister(values[16:].ctypes.data))
    assert outcomes == ["SUCCESS", "INVALID_VALUE", "SUCCESS", "INVALID_VALUE", "SUCCESS"]


@pytest.mark.unconfirmed
def test_a_copy_into_memory_that_was_registered_read_only_is_refused(gpu):
    values, data = np.zeros(16, np.int32), gpu.zeros()
    ok(cu.cuMemHostRegister(values.ctypes.data, values.nbytes, cu.CU_MEMHOSTREGISTER_READ_ONLY))
    outcome = status(copy(values, data, 1, gpu.stream()))
    ok(cu.cuMemHostUnregister(values.ctypes.data))
    assert outcome == "INVALID_VALUE"


def test_two_dimensional_copies_follow_the_pitch(gpu):
    data, pitch = ok(cu.cuMemAllocPitch(16, 3, 4))
    source, target = np.arange(12, dtype=np.int32).reshape(3, 4), np.zeros((2, 2), np.int32)
    up, down = cu.CUDA_MEMCPY2D(), cu.CUDA_MEMCPY2D()
    up.srcMemoryType, up.srcHost, up.srcPitch = HOST, source.ctypes.data, 16
    up.dstMemoryType, up.dstDevice, up.dstPitch = DEVICE, data, pitch
    up.WidthInBytes, up.Height = 16, 3
    down.srcMemoryType, down.srcDevice, down.srcPitch = DEVICE, data, pitch
    down.dstMemoryType, down.dstHost, down.dstPitch = HOST, target.ctypes.data, 8
    down.srcXInBytes, down.srcY, down.WidthInBytes, down.Height = 4, 1, 8, 2
    ok(cu.cuMemcpy2DAsync(up, LEGACY))
    ok(cu.cuMemcpy2D(down))
    down.dstPitch = 4
    assert status(cu.cuMemcpy2D(down)) == "INVALID_VALUE"
    ok(cu.cuMemFree(data))
    assert target.tolist() == [[5, 6], [9, 10]]


def test_three_dimensional_copies_follow_pitch_and_height(gpu):
    source, target = np.arange(60, dtype=np.int32).reshape(3, 4, 5), np.zeros((2, 2, 3), np.int32)
    data, up, down = gpu.zeros(3 * 6 * 8), cu.CUDA_MEMCPY3D(), cu.CUDA_MEMCPY3D()
    up.srcMemoryType, up.srcHost, up.srcPitch, up.srcHeight = HOST, source.ctypes.data, 20, 4
    up.dstMemoryType, up.dstDevice, up.dstPitch, up.dstHeight = DEVICE, data, 32, 6
    up.WidthInBytes, up.Height, up.Depth = 20, 4, 3
    down.srcMemoryType, down.srcDevice, down.srcPitch, down.srcHeight = DEVICE, data, 32, 6
    down.dstMemoryType, down.dstHost, down.dstPitch, down.dstHeight = HOST, target.ctypes.data, 12, 2
    down.srcXInBytes, down.srcY, down.srcZ = 8, 2, 1
    down.WidthInBytes, down.Height, down.Depth = 12, 2, 2
    ok(cu.cuMemcpy3DAsync(up, LEGACY))
    ok(cu.cuMemcpy3D(down))
    np.testing.assert_array_equal(target, source[1:, 2:, 2:])
    down.dstHeight = 1
    assert status(cu.cuMemcpy3D(down)) == "INVALID_VALUE"


def batch(targets, sources, order, stream):
    attributes = cu.CUmemcpyAttributes()
    attributes.srcAccessOrder = order
    targets, sources = ([cu.CUdeviceptr(int(address)) for address in ends] for ends in (targets, sources))
    return cu.cuMemcpyBatchAsync(
        targets, sources, [4] * len(targets), len(targets), [attributes], [0], 1, stream
    )


def test_batch_needs_a_source_access_order(gpu):
    stream, data, host = gpu.stream(), int(gpu.zeros(2)), gpu.pinned(1, 2)
    ends = [data + 4, data], [host.ctypes.data, host.ctypes.data + 4]
    assert status(batch(*ends, Order.CU_MEMCPY_SRC_ACCESS_ORDER_INVALID, stream)) == "INVALID_VALUE"
    ok(batch(*ends, Order.CU_MEMCPY_SRC_ACCESS_ORDER_STREAM, stream))
    ok(cu.cuStreamSynchronize(stream))
    assert read(data, 2) == [2, 1]


def test_batch_can_read_its_source_during_the_call(gpu):
    stream, data, host = gpu.stream(), gpu.zeros(), np.array([8], np.int32)
    ok(batch([data], [host.ctypes.data], Order.CU_MEMCPY_SRC_ACCESS_ORDER_DURING_API_CALL, stream))
    host[0] = 0
    ok(cu.cuStreamSynchronize(stream))
    assert read(data) == [8]


@pytest.mark.parametrize("suffix", ["", "Async"])
@pytest.mark.parametrize(("bits", "value"), [(8, 0x5A), (16, 0x1234), (32, 0x12345678)])
def test_memsets_count_elements(gpu, bits, value, suffix):
    data, stream = gpu.zeros(16), [LEGACY] if suffix else []
    ok(getattr(cu, f"cuMemsetD{bits}{suffix}")(data, value, 3, *stream))
    ok(getattr(cu, f"cuMemsetD2D{bits}{suffix}")(int(data) + 32, 16, value, 3, 2, *stream))
    expected = np.zeros((4, 128 // bits), f"u{bits // 8}")
    expected[[0, 2, 3], :3] = value
    assert read(data, 16) == expected.view(np.int32).ravel().tolist()


@pytest.mark.unconfirmed
@pytest.mark.parametrize(("function", "offset"), [("cuMemsetD16Async", 1), ("cuMemsetD32Async", 2)])
def test_misaligned_memset_is_refused(gpu, function, offset):
    assert status(getattr(cu, function)(int(gpu.zeros(4)) + offset, 0, 1, LEGACY)) == "INVALID_VALUE"
