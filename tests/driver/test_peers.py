"""Copies to and from another device's pool."""

import numpy as np
import pytest
from cuda.bindings import driver as cu

from driver.support import THREAD_LOCAL, Gpu, copy, ok, status


class Remote:
    """A value in a pool on device 1, and a stream on device 0 with memory that holds 7."""

    def __init__(self, gpu, other):
        self.gpu, self.other, self.pool, self.owner = gpu, other, other.pool(), other.stream()
        self.data = other.own(cu.cuMemAllocFromPoolAsync(4, self.pool, self.owner), cu.cuMemFree)
        ok(cu.cuMemsetD32Async(self.data, 0, 1, self.owner))
        ok(cu.cuStreamSynchronize(self.owner))
        self.host = other.pinned(-1)
        ok(cu.cuCtxPushCurrent(gpu.context))
        self.stream, self.seven = gpu.stream(), gpu.zeros()
        ok(cu.cuMemsetD32Async(self.seven, 7, 1, self.stream))

    def need_peer_access(self):
        if not ok(cu.cuDeviceCanAccessPeer(0, 1)):
            pytest.skip("needs two GPUs with peer access")

    def grant(self):
        self.need_peer_access()
        access = cu.CUmemAccessDesc()
        access.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        access.location.id = 0
        access.flags = cu.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        ok(cu.cuMemPoolSetAccess(self.pool, [access], 1))

    def write(self):
        return copy(self.data, self.seven, 1, self.stream)

    def write_as_peer(self):
        return cu.cuMemcpyPeerAsync(
            self.data, self.other.context, self.seven, self.gpu.context, 4, self.stream
        )

    def value(self):
        ok(cu.cuStreamSynchronize(self.stream))
        ok(copy(self.host, self.data, 1, self.owner))
        ok(cu.cuStreamSynchronize(self.owner))
        return self.host[0]


@pytest.fixture
def remote(two_gpus, gpu):
    with Gpu(1) as other:
        made = Remote(gpu, other)
        yield made
        ok(cu.cuCtxSynchronize())
        ok(cu.cuCtxPopCurrent())


def test_a_three_dimensional_peer_copy_needs_no_access(remote):
    shape = cu.CUDA_MEMCPY3D_PEER()
    shape.srcMemoryType = shape.dstMemoryType = cu.CUmemorytype.CU_MEMORYTYPE_DEVICE
    shape.srcDevice, shape.srcContext, shape.srcPitch = remote.seven, remote.gpu.context, 1
    shape.dstDevice, shape.dstContext, shape.dstPitch = int(remote.data) + 1, remote.other.context, 2
    shape.WidthInBytes, shape.Height, shape.Depth = 1, 2, 1
    ok(cu.cuMemcpy3DPeerAsync(shape, remote.stream))
    assert remote.value() == 7 << 8


def test_plain_copy_needs_access_to_the_pool(remote):
    remote.need_peer_access()
    assert status(remote.write()) == "INVALID_VALUE"
    assert status(copy(remote.seven, remote.data, 1, remote.stream)) == "INVALID_VALUE"
    remote.grant()
    ok(remote.write())
    assert remote.value() == 7


@pytest.mark.unconfirmed
def test_peer_access_between_contexts_does_not_cover_pools(remote):
    remote.need_peer_access()
    enabled = status(cu.cuCtxEnablePeerAccess(remote.other.context, 0))
    assert enabled in ("SUCCESS", "PEER_ACCESS_ALREADY_ENABLED")
    assert status(cu.cuCtxEnablePeerAccess(remote.other.context, 0)) == "PEER_ACCESS_ALREADY_ENABLED"
    written = status(remote.write())
    if enabled == "SUCCESS":
        ok(cu.cuCtxDisablePeerAccess(remote.other.context))
    assert written == "INVALID_VALUE"


@pytest.mark.unconfirmed
def test_captured_copy_needs_access_to_the_pool(remote):
    remote.need_peer_access()
    ok(cu.cuStreamBeginCapture(remote.stream, THREAD_LOCAL))
    written, ended = status(remote.write()), cu.cuStreamEndCapture(remote.stream)
    if status(ended) == "SUCCESS":
        ok(cu.cuGraphDestroy(ended[1]))
    assert written == "INVALID_VALUE"


def test_captured_copy_reaches_a_pool_that_gives_access(remote):
    remote.grant()
    graph = remote.gpu.capture(remote.stream, lambda: ok(remote.write()))
    ok(cu.cuGraphLaunch(remote.gpu.instantiate(graph), remote.stream))
    assert remote.value() == 7


def test_peer_copy_needs_no_access(remote):
    ok(remote.write_as_peer())
    assert remote.value() == 7


@pytest.mark.unconfirmed
def test_peer_copy_still_writes_once_the_pool_gives_access(remote):
    """One driver is known to fail this. The simulator does with SIMCUDA_LOST_PEER_WRITES=1."""
    remote.grant()
    ok(remote.write_as_peer())
    assert remote.value() == 7


@pytest.mark.unconfirmed
def test_peer_copy_cannot_be_captured(remote):
    ok(cu.cuStreamBeginCapture(remote.stream, THREAD_LOCAL))
    written, ended = status(remote.write_as_peer()), cu.cuStreamEndCapture(remote.stream)
    if status(ended) == "SUCCESS":
        ok(cu.cuGraphDestroy(ended[1]))
    assert written == "STREAM_CAPTURE_UNSUPPORTED"


@pytest.mark.unconfirmed
def test_copy_node_in_the_owners_context_needs_no_access(remote):
    host = np.array([9], np.int32)
    shape = cu.CUDA_MEMCPY3D()
    shape.srcMemoryType, shape.srcHost = cu.CUmemorytype.CU_MEMORYTYPE_HOST, host.ctypes.data
    shape.dstMemoryType, shape.dstDevice = cu.CUmemorytype.CU_MEMORYTYPE_DEVICE, remote.data
    shape.WidthInBytes = shape.srcPitch = shape.dstPitch = 4
    shape.Height = shape.Depth = shape.srcHeight = shape.dstHeight = 1
    graph = remote.gpu.own(cu.cuGraphCreate(0), cu.cuGraphDestroy)
    ok(cu.cuGraphAddMemcpyNode(graph, None, 0, shape, remote.other.context))
    ok(cu.cuGraphLaunch(remote.gpu.instantiate(graph), remote.stream))
    assert remote.value() == 9
