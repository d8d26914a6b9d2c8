"""The CUDA backend's copies.

The driver refuses an ordinary copy of another GPU's pool memory unless the pool gives access. Where it
cannot, cuMemcpyPeerAsync serves, but that takes no host memory and cannot be captured. One driver also
loses its writes into a pool that has given access to any GPU.
"""

from libc.stdint cimport uint64_t
from libc.stdlib cimport free, malloc
from libc.string cimport memset

cimport cuda.bindings.cydriver as cu

from rtcore._native._backend cimport RT_OK, RT_OUT_OF_MEMORY, rt_backend

# A copy node's width may not exceed the device's largest pitch.
cdef uint64_t NODE_BYTES = 1 << 30


cdef struct Endpoint:
    uint64_t address
    Gpu* owner  # NULL for host memory
    cu.CUmemoryPool pool  # NULL unless it is from one


cdef int locate(uint64_t address, Endpoint* endpoint) except? -1 nogil:
    cdef unsigned int memory_type = 0
    cdef int ordinal = -1
    endpoint[0] = Endpoint(address, NULL, NULL)
    cdef cu.CUpointer_attribute[3] wanted = [
        cu.CU_POINTER_ATTRIBUTE_MEMORY_TYPE, cu.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
        cu.CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE,
    ]
    cdef (void*)[3] values = [<void*>&memory_type, <void*>&ordinal, <void*>&endpoint.pool]
    cdef int status = checked(cu.cuPointerGetAttributes(3, wanted, values, address), "cuPointerGetAttributes")
    if memory_type == cu.CU_MEMORYTYPE_DEVICE:
        endpoint.owner = open_gpus()
        while endpoint.owner != NULL and <int>endpoint.owner.device != ordinal:
            endpoint.owner = endpoint.owner.next
    if endpoint.owner == NULL:
        endpoint.pool = NULL
    return status


# Access

cdef int enable_peer_access(Gpu* accessor, Gpu* owner) except? -1 nogil:
    """For memory that is not from a pool. Without it copies still work, but go through the host."""
    cdef ContextScope scope
    cdef int possible = 0
    if accessor == NULL or owner == NULL or accessor == owner:
        return RT_OK
    cdef uint64_t bit = <uint64_t>1 << <int>owner.device if <int>owner.device < 64 else 0
    if load_number(&accessor.peers_tried) & bit:
        return RT_OK
    cdef int status = checked(
        cu.cuDeviceCanAccessPeer(&possible, accessor.device, owner.device), "cuDeviceCanAccessPeer")
    if status == RT_OK and possible:
        # Another library may have enabled it already, or used up the peers that a device can have.
        status = enter(accessor, &scope) or only_if_fatal(
            leave(&scope, cu.cuCtxEnablePeerAccess(owner.context, 0), "cuCtxEnablePeerAccess"))
    if status == RT_OK:
        set_bits(&accessor.peers_tried, bit)
    return status


cdef int share_pool(Endpoint* endpoint, Gpu* accessor, bint* reachable) except? -1 nogil:
    """Gives the accessor access to the endpoint's pool, or else clears `reachable`."""
    cdef cu.CUmemAccessDesc access
    cdef int possible = 0
    if not reachable[0] or endpoint.pool == NULL or accessor == NULL or accessor == endpoint.owner:
        return RT_OK
    memset(&access, 0, sizeof(access))
    access.location.type = cu.CU_MEM_LOCATION_TYPE_DEVICE
    access.location.id = accessor.device
    cdef int status = checked(
        cu.cuMemPoolGetAccess(&access.flags, endpoint.pool, &access.location), "cuMemPoolGetAccess")
    if status == RT_OK and access.flags == cu.CU_MEM_ACCESS_FLAGS_PROT_READWRITE:
        return RT_OK
    reachable[0] = False
    # Another library's pool is not ours to change.
    if status != RT_OK or endpoint.pool != pool_of(endpoint.owner):
        return only_if_fatal(status)
    status = checked(
        cu.cuDeviceCanAccessPeer(&possible, accessor.device, endpoint.owner.device), "cuDeviceCanAccessPeer")
    if status != RT_OK or not possible:
        return status
    store_flag(&endpoint.owner.pool_is_shared, True)
    access.flags = cu.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
    status = checked(cu.cuMemPoolSetAccess(endpoint.pool, &access, 1), "cuMemPoolSetAccess")
    reachable[0] = status == RT_OK
    return only_if_fatal(status)


cdef int open_access(Gpu* gpu, Endpoint* endpoint, Gpu* other, bint* reachable) except? -1 nogil:
    """The driver may run the copy on the stream's GPU or on the other endpoint's."""
    return (
        enable_peer_access(gpu, endpoint.owner) or enable_peer_access(other, endpoint.owner)
        or share_pool(endpoint, gpu, reachable) or share_pool(endpoint, other, reachable)
    )


# Copies of pool memory that is out of reach

cdef inline bint spans_two_gpus(Endpoint* target, Endpoint* source) noexcept nogil:
    return target.owner != NULL and source.owner != NULL and target.owner != source.owner


cdef int copy_as_peer(
    cu.CUstream stream, Endpoint* target, Endpoint* source, uint64_t nbytes
) except? -1 nogil:
    return checked(
        cu.cuMemcpyPeerAsync(
            target.address, target.owner.context, source.address, source.owner.context, nbytes, stream),
        "cuMemcpyPeerAsync",
    )


cdef int copy_direct(cu.CUstream stream, uint64_t target, uint64_t source, uint64_t nbytes) except? -1 nogil:
    return checked(cu.cuMemcpyAsync(target, source, nbytes, stream), "cuMemcpyAsync")


cdef int copy_through_temporary(
    cu.CUstream stream, Endpoint* target, Endpoint* source, uint64_t nbytes,
) except? -1 nogil:
    """Keeps cuMemcpyPeerAsync from writing into a shared pool. The stream is on the target's GPU."""
    cdef Endpoint temporary = Endpoint(0, target.owner, NULL)
    cdef int status = checked(
        cu.cuMemAllocAsync(<cu.CUdeviceptr*>&temporary.address, nbytes, stream), "cuMemAllocAsync")
    if status != RT_OK:
        return status
    status = (
        copy_as_peer(stream, &temporary, source, nbytes)
        or copy_direct(stream, target.address, temporary.address, nbytes)
    )
    cu.cuMemFreeAsync(temporary.address, stream)
    return status


cdef int order_after(
    Gpu* gpu, cu.CUstream stream, Gpu* earlier_gpu, cu.CUstream earlier,
) except? -1 nogil:
    cdef ContextScope scope
    cdef cu.CUevent event = NULL
    cdef int status = enter(earlier_gpu, &scope) or leave(
        &scope,
        checked(cu.cuEventCreate(&event, cu.CU_EVENT_DISABLE_TIMING), "cuEventCreate")
        or checked(cu.cuEventRecord(event, earlier), "cuEventRecord"),
        NULL,
    )
    status = status or enter(gpu, &scope) or leave(
        &scope, cu.cuStreamWaitEvent(stream, event, 0), "cuStreamWaitEvent")
    if event != NULL:
        cu.cuEventDestroy(event)
    return status


cdef int copy_on_owner(
    Gpu* gpu, cu.CUstream stream, Endpoint* target, Endpoint* source, uint64_t nbytes,
) except? -1 nogil:
    """Forks a stream on the GPU that has the memory, and joins it again."""
    cdef ContextScope scope
    cdef cu.CUstream fork = NULL
    cdef Gpu* owner = target.owner if target.owner != NULL else source.owner
    cdef int status = enter(owner, &scope)
    if status != RT_OK:
        return status
    status = (
        checked(cu.cuStreamCreate(&fork, cu.CU_STREAM_NON_BLOCKING), "cuStreamCreate")
        or order_after(owner, fork, gpu, stream)
    )
    if status == RT_OK:
        if spans_two_gpus(target, source):
            status = copy_through_temporary(fork, target, source, nbytes)
        else:
            status = copy_direct(fork, target.address, source.address, nbytes)
        status = status or order_after(gpu, stream, owner, fork)
        if status != RT_OK:
            cu.cuStreamSynchronize(fork)  # nothing else would keep the memory alive for what was queued
    if fork != NULL:
        cu.cuStreamDestroy(fork)
    return leave(&scope, status, NULL)


cdef int add_copy_node(
    cu.CUstream stream, Endpoint* target, Endpoint* source, uint64_t nbytes
) except? -1 nogil:
    """Adds to the stream's capture a copy that runs on the one GPU that it involves."""
    cdef cu.CUDA_MEMCPY3D shape
    cdef cu.CUstreamCaptureStatus state
    cdef cu.CUgraph graph = NULL
    cdef cu.CUgraphNode node = NULL
    cdef const cu.CUgraphNode* tail = NULL
    cdef const cu.CUgraphEdgeData* edges = NULL
    cdef size_t count = 0
    cdef uint64_t done = 0
    cdef int status = RT_OK
    cdef Gpu* owner = target.owner if target.owner != NULL else source.owner
    memset(&shape, 0, sizeof(shape))
    shape.Height = shape.Depth = shape.dstHeight = shape.srcHeight = 1
    shape.dstMemoryType = cu.CU_MEMORYTYPE_HOST if target.owner == NULL else cu.CU_MEMORYTYPE_DEVICE
    shape.srcMemoryType = cu.CU_MEMORYTYPE_HOST if source.owner == NULL else cu.CU_MEMORYTYPE_DEVICE
    while done < nbytes and status == RT_OK:
        shape.WidthInBytes = shape.dstPitch = shape.srcPitch = min(nbytes - done, NODE_BYTES)
        shape.dstDevice, shape.srcDevice = target.address + done, source.address + done
        shape.dstHost, shape.srcHost = <void*>shape.dstDevice, <void*>shape.srcDevice
        status = (
            checked(
                cu.cuStreamGetCaptureInfo(stream, &state, NULL, &graph, &tail, &edges, &count),
                "cuStreamGetCaptureInfo",
            )
            or checked(
                cu.cuGraphAddMemcpyNode(&node, graph, tail, count, &shape, owner.context),
                "cuGraphAddMemcpyNode",
            )
            or checked(
                cu.cuStreamUpdateCaptureDependencies(
                    stream, &node, NULL, 1, cu.CU_STREAM_SET_CAPTURE_DEPENDENCIES),
                "cuStreamUpdateCaptureDependencies",
            )
        )
        done += shape.WidthInBytes
    return status


cdef void free_staging(void* staging) noexcept nogil:
    free(staging)


cdef int capture_on_owners(
    Gpu* gpu, cu.CUstream stream, Endpoint* target, Endpoint* source, uint64_t nbytes,
) except? -1 nogil:
    if not spans_two_gpus(target, source):
        return add_copy_node(stream, target, source, nbytes)
    # It is pageable because the graph frees it where no driver call is allowed.
    cdef Endpoint staging = Endpoint(<uint64_t>malloc(nbytes), NULL, NULL)
    if staging.address == 0:
        return checked(RT_OUT_OF_MEMORY, "malloc")
    return (
        capture_attach(gpu, stream, free_staging, <void*>staging.address)
        or add_copy_node(stream, &staging, source, nbytes)
        or add_copy_node(stream, target, &staging, nbytes)
    )


cdef int route(Gpu* gpu, cu.CUstream stream, uint64_t to, uint64_t start, uint64_t nbytes) except? -1 nogil:
    cdef Endpoint target, source
    cdef bint reachable = True
    cdef int capturing = 0
    cdef uint64_t capture_id
    cdef int status = (
        locate(to, &target) or locate(start, &source)
        or open_access(gpu, &source, target.owner, &reachable)
        or open_access(gpu, &target, source.owner, &reachable)
    )
    if status != RT_OK or reachable:
        return status or copy_direct(stream, to, start, nbytes)
    status = capture_find(gpu, stream, &capturing, &capture_id)
    if status == RT_OK and capturing == cu.CU_STREAM_CAPTURE_STATUS_INVALIDATED:
        status = checked(cu.CUDA_ERROR_STREAM_CAPTURE_INVALIDATED, "cuStreamGetCaptureInfo")
    if status != RT_OK or capturing:
        return status or capture_on_owners(gpu, stream, &target, &source, nbytes)
    if spans_two_gpus(&target, &source) and not (
        target.pool == pool_of(target.owner) and load_flag(&target.owner.pool_is_shared)
    ):
        return copy_as_peer(stream, &target, &source, nbytes)
    return copy_on_owner(gpu, stream, &target, &source, nbytes)


cdef int copy_remote(
    void* gpu, void* stream, uint64_t target, uint64_t source, uint64_t nbytes,
) except? -1 nogil:
    cdef ContextScope scope
    return enter_relaxed(gpu, &scope) or leave(
        &scope, route(<Gpu*>gpu, <cu.CUstream>stream, target, source, nbytes), NULL)


cdef int copy_peer(
    void* gpu, void* stream, void* target_gpu, uint64_t target, void* source_gpu, uint64_t source,
    uint64_t nbytes,
) except? -1 nogil:
    return copy_remote(gpu, stream, target, source, nbytes)


cdef int copy(void* gpu, void* stream, uint64_t target, uint64_t source, uint64_t nbytes) except? -1 nogil:
    cdef ContextScope scope
    return enter(gpu, &scope) or leave(
        &scope, copy_direct(<cu.CUstream>stream, target, source, nbytes), NULL)


cdef void add_copy_slots(rt_backend* table) noexcept:
    table.copy = copy
    table.copy_peer = copy_peer
    table.copy_remote = copy_remote
