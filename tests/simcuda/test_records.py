"""What the simulator tells of launches, tensor maps and registered memory, and its other architectures."""

import mmap

import numpy as np
import pytest
from cuda.bindings import driver as cu
from driver.support import Gpu, copy, launch_ex, ok, own_process, status

import simcuda


@pytest.fixture
def gpu():
    with Gpu() as first:
        yield first
    assert simcuda.take_violations() == []


def test_launches_are_recorded_each_time_that_they_are_queued(gpu):
    stream, data, add = gpu.stream(), gpu.zeros(8), gpu.kernel("add")
    options = {"block": 2, "shared": 16, "cluster": (2,), "cooperative": True, "pdl": True}
    with simcuda.recording_launches() as launches:
        ok(launch_ex(add, stream, (1,), data, 1))
        executable = gpu.instantiate(
            gpu.capture(stream, lambda: launch_ex(add, stream, (4,), data, 2, **options))
        )
        with simcuda.recording_launches() as replays:
            ok(cu.cuGraphLaunch(executable, stream))
    address = np.uint64(int(data)).tobytes()
    assert launches == [
        ("add", (1, 1, 1), (1, 1, 1), None, 0, False, False, (address, b"\1\0\0\0")),
        ("add", (4, 1, 1), (2, 1, 1), (2, 1, 1), 16, True, True, (address, b"\2\0\0\0")),
    ]
    assert replays == launches[1:]


def test_other_bytes_are_no_tensor_map():
    with pytest.raises(ValueError, match="not a tensor map"):
        simcuda.tensor_map_fields(bytes(128))


def test_unregistering_under_queued_work_is_a_violation(gpu):
    values, stream, data = np.zeros(16, np.int32), gpu.stream(), gpu.zeros()
    ok(cu.cuMemHostRegister(values.ctypes.data, values.nbytes, 0))
    ok(copy(data, values, 1, stream))
    with simcuda.expect_violations("registered memory"):
        ok(cu.cuMemHostUnregister(values.ctypes.data))


def test_registered_memory_must_outlive_its_registration(gpu):
    pages = mmap.mmap(-1, mmap.PAGESIZE)
    address = np.frombuffer(pages, np.uint8).ctypes.data
    ok(cu.cuMemHostRegister(address, mmap.PAGESIZE, 0))
    pages.close()
    with simcuda.expect_violations("unmapped"):
        ok(cu.cuMemHostUnregister(address))


@own_process(SIMCUDA_ARCH="86")
def test_an_older_architecture_has_cooperative_launches_alone():
    with Gpu() as gpu:
        features = ["COOPERATIVE_LAUNCH", "CLUSTER_LAUNCH", "TENSOR_MAP_ACCESS_SUPPORTED"]
        assert (gpu.architecture, *map(gpu.attribute, features)) == (86, 1, 0, 0)
        stream, data, add = gpu.stream(), gpu.zeros(2), gpu.kernel("add")
        ok(launch_ex(add, stream, (2,), data, 1, cooperative=True))
        assert status(launch_ex(add, stream, (2,), data, 1, cluster=(2,))) == "NOT_SUPPORTED"
