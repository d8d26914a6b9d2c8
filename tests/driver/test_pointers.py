"""What the driver says about an address, and managed memory."""

import ctypes

import numpy as np
import pytest
from cuda.bindings import driver as cu

from driver.support import LEGACY, Gpu, launch, ok, on_thread, raw, status

HOST, DEVICE = 1, 2
ATTACH_GLOBAL = 1


def code_of(name):
    return int(getattr(cu.CUpointer_attribute, f"CU_POINTER_ATTRIBUTE_{name}"))


def attribute(name, address):
    """The value as a number, or the status of a failure. Bindings differ in the types that they give."""
    value = ctypes.c_uint64()
    ask = raw("cuPointerGetAttribute", 4000, ctypes.c_void_p, ctypes.c_int, ctypes.c_uint64)
    result = ask(ctypes.byref(value), code_of(name), int(address))
    return status(result) if result else value.value


def attributes(names, address):
    values = [ctypes.c_uint64() for _ in names]
    codes = (ctypes.c_int * len(names))(*map(code_of, names))
    places = (ctypes.c_void_p * len(names))(*map(ctypes.addressof, values))
    ask = raw("cuPointerGetAttributes", 7000, ctypes.c_uint, *[ctypes.c_void_p] * 2, ctypes.c_uint64)
    assert status(ask(len(names), codes, places, int(address))) == "SUCCESS"
    return [value.value for value in values]


def managed(gpu, count):
    pointer = gpu.own(cu.cuMemAllocManaged(4 * count, ATTACH_GLOBAL), cu.cuMemFree)
    return np.ctypeslib.as_array((ctypes.c_int32 * count).from_address(int(pointer)))


def test_device_memory(gpu):
    base = int(gpu.zeros(64))
    expected = {
        "CONTEXT": int(gpu.context),
        "MEMORY_TYPE": DEVICE,
        "DEVICE_POINTER": base + 8,
        "DEVICE_ORDINAL": 0,
        "IS_MANAGED": 0,
        "RANGE_START_ADDR": base,
        "RANGE_SIZE": 256,
    }
    assert {name: attribute(name, base + 8) for name in expected} == expected
    assert attributes(expected, base + 8) == list(expected.values())
    assert attribute("HOST_POINTER", base) == "INVALID_VALUE"
    assert [int(figure) for figure in ok(cu.cuMemGetAddressRange(base + 8))] == [base, 256]


def test_pinned_memory_has_one_address_for_host_and_device(gpu):
    address = gpu.pinned(0).ctypes.data
    assert attributes(["MEMORY_TYPE", "HOST_POINTER", "DEVICE_POINTER"], address) == [HOST, address, address]
    assert int(ok(cu.cuMemHostGetDevicePointer(address, 0))) == address


def test_pageable_memory_fails_one_query_and_gets_defaults_from_the_other(gpu):
    pageable = np.zeros(1)
    assert attribute("MEMORY_TYPE", pageable.ctypes.data) == "INVALID_VALUE"
    assert attributes(["MEMORY_TYPE", "CONTEXT", "IS_MANAGED"], pageable.ctypes.data) == [0, 0, 0]


def test_pool_memory_names_its_pool(gpu):
    stream, pool = gpu.stream(), gpu.pool()
    pointer = gpu.own(cu.cuMemAllocFromPoolAsync(4, pool, stream), cu.cuMemFree)
    ok(cu.cuStreamSynchronize(stream))
    assert attributes(["MEMORY_TYPE", "MEMPOOL_HANDLE"], pointer) == [DEVICE, int(pool)]


@pytest.mark.unconfirmed
def test_pool_memory_has_no_context(gpu):
    stream = gpu.stream()
    pointer = gpu.own(cu.cuMemAllocAsync(4, stream), cu.cuMemFree)
    ok(cu.cuStreamSynchronize(stream))
    assert attribute("CONTEXT", pointer) == 0


def test_buffer_ids_never_come_back(gpu):
    ids = set()
    for _ in range(10):
        pointer = ok(cu.cuMemAlloc(4))
        ids.add(attribute("BUFFER_ID", pointer))
        ok(cu.cuMemFree(pointer))
    assert len(ids) == 10


def test_device_pointer_needs_a_current_context(gpu):
    pointer = gpu.zeros()
    assert on_thread(lambda: attribute("DEVICE_POINTER", pointer)) == "INVALID_CONTEXT"


def test_another_devices_memory_has_an_ordinal_but_no_device_pointer(two_gpus, gpu):
    pointer = gpu.zeros()
    with Gpu(1):
        assert attribute("DEVICE_ORDINAL", pointer) == 0
        # A copy in an earlier test may have enabled peer access.
        was_enabled = status(cu.cuCtxDisablePeerAccess(gpu.context)) == "SUCCESS"
        found = attribute("DEVICE_POINTER", pointer)
        if was_enabled:
            ok(cu.cuCtxEnablePeerAccess(gpu.context, 0))
        assert found == "INVALID_VALUE"


def test_managed_memory_serves_host_and_device(gpu):
    assert status(cu.cuMemAllocManaged(0, ATTACH_GLOBAL)) == "INVALID_VALUE"
    assert status(cu.cuMemAllocManaged(4, 0)) == "INVALID_VALUE"
    stream, values = gpu.stream(), managed(gpu, 2)
    address = values.ctypes.data
    assert attributes(["IS_MANAGED", "HOST_POINTER", "DEVICE_POINTER"], address) == [1, address, address]
    values[:] = 1, 2
    device = cu.CUmemLocation()
    device.type, device.id = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE, 0
    ok(cu.cuMemPrefetchAsync(address, 8, device, 0, stream))
    ok(launch(gpu.kernel("add"), stream, values, 10, block=(2, 1, 1)))
    ok(cu.cuStreamSynchronize(stream))
    assert values.tolist() == [11, 12]


def test_plain_memset_of_managed_memory_waits(gpu):
    values = managed(gpu, 1)
    assert gpu.gate(LEGACY).holds_up(lambda: cu.cuMemsetD32(values.ctypes.data, 7, 1))
    assert values[0] == 7
