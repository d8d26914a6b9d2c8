"""The CUDA backend's copies.

The driver refuses an ordinary copy of another GPU's pool memory unless the pool gives access. Where it
cannot, cuMemcpyPeerAsync serves, but that takes no host memory and cannot be captured. One driver also
loses its writes into a pool that has given access to any GPU.
"""

from libc.stdint cimport uint32_t, uint64_t
from libc.stdlib cimport free, malloc
from libc.string cimport memset

cimport cuda.bindings.cydriver as cu

from rtcore._native._backend cimport (
    RT_INVALID_VALUE, RT_NOT_SUPPORTED, RT_OK, RT_OUT_OF_MEMORY, RT_SOURCE_REMOTE, RT_TARGET_REMOTE,
    rt_backend,
)

# A copy node's width may not exceed the device's largest pitch.
cdef uint64_t NODE_BYTES = 1 << 30


cdef struct Box:
    uint64_t width, height, depth  # the width is in bytes


cdef struct Endpoint:
    uint64_t address
    uint64_t pitch, plane_height  # unused for a box of one row
    bint pageable  # known to be so
    Gpu* owner  # NULL for host memory, and until `locate`
    cu.CUmemoryPool pool  # NULL unless it is from one


cdef inline bint is_one_row(Box box) noexcept nogil:
    return box.height == 1 and box.depth == 1


cdef inline uint64_t bytes_in(Box box) noexcept nogil:
    return box.width * box.height * box.depth


cdef inline Endpoint packed(uint64_t address, Box box, Gpu* owner) noexcept nogil:
    return Endpoint(address, box.width, box.height, False, owner, NULL)


cdef int locate(Endpoint* endpoint) except? -1 nogil:
    cdef unsigned int memory_type = 0
    cdef int ordinal = -1
    cdef cu.CUpointer_attribute[3] wanted = [
        cu.CU_POINTER_ATTRIBUTE_MEMORY_TYPE, cu.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
        cu.CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE,
    ]
    cdef (void*)[3] values = [<void*>&memory_type, <void*>&ordinal, <void*>&endpoint.pool]
    cdef int status = checked(
        cu.cuPointerGetAttributes(3, wanted, values, endpoint.address), "cuPointerGetAttributes")
    if memory_type == cu.CU_MEMORYTYPE_DEVICE:
        endpoint.owner = open_gpus()
        while endpoint.owner != NULL and <int>endpoint.owner.device != ordinal:
            endpoint.owner = endpoint.owner.next
    if endpoint.owner == NULL:
        endpoint.pool = NULL
    return status


ctypedef fused Shape:
    cu.CUDA_MEMCPY3D
    cu.CUDA_MEMCPY3D_PEER


cdef void describe_box(
    Shape* shape, Endpoint* target, Endpoint* source, Box box, cu.CUmemorytype other_type,
) noexcept nogil:
    """`other_type` is the memory type of a side that is not pageable."""
    memset(shape, 0, sizeof(shape[0]))
    shape.WidthInBytes, shape.Height, shape.Depth = box.width, box.height, box.depth
    shape.dstMemoryType = cu.CU_MEMORYTYPE_HOST if target.pageable else other_type
    shape.dstDevice, shape.dstHost = target.address, <void*>target.address
    shape.dstPitch, shape.dstHeight = target.pitch, target.plane_height
    shape.srcMemoryType = cu.CU_MEMORYTYPE_HOST if source.pageable else other_type
    shape.srcDevice, shape.srcHost = source.address, <void*>source.address
    shape.srcPitch, shape.srcHeight = source.pitch, source.plane_height


cdef int copy_direct(cu.CUstream stream, uint64_t target, uint64_t source, uint64_t nbytes) except? -1 nogil:
    return checked(cu.cuMemcpyAsync(target, source, nbytes, stream), "cuMemcpyAsync")


cdef int copy_box(cu.CUstream stream, Endpoint* target, Endpoint* source, Box box) except? -1 nogil:
    # Within a GPU, cuMemcpy2DAsync may refuse a pitch that cuMemAllocPitch did not choose. This call may not.
    cdef cu.CUDA_MEMCPY3D shape
    if is_one_row(box):
        return copy_direct(stream, target.address, source.address, box.width)
    describe_box(&shape, target, source, box, cu.CU_MEMORYTYPE_UNIFIED)
    return checked(cu.cuMemcpy3DAsync(&shape, stream), "cuMemcpy3DAsync")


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


cdef int copy_as_peer(cu.CUstream stream, Endpoint* target, Endpoint* source, Box box) except? -1 nogil:
    cdef cu.CUDA_MEMCPY3D_PEER shape
    cdef cu.CUcontext to_context = target.owner.context, from_context = source.owner.context
    if is_one_row(box):
        return checked(
            cu.cuMemcpyPeerAsync(target.address, to_context, source.address, from_context, box.width, stream),
            "cuMemcpyPeerAsync",
        )
    describe_box(&shape, target, source, box, cu.CU_MEMORYTYPE_DEVICE)
    shape.dstContext, shape.srcContext = to_context, from_context
    return checked(cu.cuMemcpy3DPeerAsync(&shape, stream), "cuMemcpy3DPeerAsync")


cdef int copy_through_temporary(
    cu.CUstream stream, Endpoint* target, Endpoint* source, Box box,
) except? -1 nogil:
    """Keeps cuMemcpyPeerAsync from writing into a shared pool. The stream is on the target's GPU."""
    cdef Endpoint temporary = packed(0, box, target.owner)
    cdef int status = checked(
        cu.cuMemAllocAsync(<cu.CUdeviceptr*>&temporary.address, bytes_in(box), stream), "cuMemAllocAsync")
    if status != RT_OK:
        return status
    status = copy_as_peer(stream, &temporary, source, box) or copy_box(stream, target, &temporary, box)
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
    Gpu* gpu, cu.CUstream stream, Endpoint* target, Endpoint* source, Box box,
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
            status = copy_through_temporary(fork, target, source, box)
        else:
            status = copy_box(fork, target, source, box)
        status = status or order_after(gpu, stream, owner, fork)
        if status != RT_OK:
            cu.cuStreamSynchronize(fork)  # nothing else would keep the memory alive for what was queued
    if fork != NULL:
        cu.cuStreamDestroy(fork)
    return leave(&scope, status, NULL)


cdef int add_copy_node(cu.CUstream stream, Endpoint* target, Endpoint* source, Box box) except? -1 nogil:
    """Adds to the stream's capture a copy that runs on the one GPU that it involves."""
    cdef cu.CUDA_MEMCPY3D shape
    cdef cu.CUstreamCaptureStatus state
    cdef cu.CUgraph graph = NULL
    cdef cu.CUgraphNode node = NULL
    cdef const cu.CUgraphNode* tail = NULL
    cdef const cu.CUgraphEdgeData* edges = NULL
    cdef size_t count = 0
    cdef Gpu* owner = target.owner if target.owner != NULL else source.owner
    describe_box(&shape, target, source, box, cu.CU_MEMORYTYPE_DEVICE)
    if target.owner == NULL:
        shape.dstMemoryType = cu.CU_MEMORYTYPE_HOST
    if source.owner == NULL:
        shape.srcMemoryType = cu.CU_MEMORYTYPE_HOST
    return (
        checked(
            cu.cuStreamGetCaptureInfo(stream, &state, NULL, &graph, &tail, &edges, &count),
            "cuStreamGetCaptureInfo",
        )
        or checked(
            cu.cuGraphAddMemcpyNode(&node, graph, tail, count, &shape, owner.context), "cuGraphAddMemcpyNode")
        or checked(
            cu.cuStreamUpdateCaptureDependencies(
                stream, &node, NULL, 1, cu.CU_STREAM_SET_CAPTURE_DEPENDENCIES),
            "cuStreamUpdateCaptureDependencies",
        )
    )


cdef int add_copy_nodes(cu.CUstream stream, Endpoint* target, Endpoint* source, Box box) except? -1 nogil:
    cdef Endpoint to, start
    cdef Box part
    cdef uint64_t done = 0
    cdef int status = RT_OK
    if not is_one_row(box):
        return add_copy_node(stream, target, source, box)
    while done < box.width and status == RT_OK:
        part = Box(min(box.width - done, NODE_BYTES), 1, 1)
        to = packed(target.address + done, part, target.owner)
        start = packed(source.address + done, part, source.owner)
        status = add_copy_node(stream, &to, &start, part)
        done += part.width
    return status


cdef void free_staging(void* staging) noexcept nogil:
    free(staging)


cdef int capture_on_owners(
    Gpu* gpu, cu.CUstream stream, Endpoint* target, Endpoint* source, Box box,
) except? -1 nogil:
    if not spans_two_gpus(target, source):
        return add_copy_nodes(stream, target, source, box)
    # It is pageable because the graph frees it where no driver call is allowed.
    cdef Endpoint staging = packed(<uint64_t>malloc(bytes_in(box)), box, NULL)
    if staging.address == 0:
        return checked(RT_OUT_OF_MEMORY, "malloc")
    return (
        capture_attach(gpu, stream, free_staging, <void*>staging.address)
        or add_copy_nodes(stream, &staging, source, box)
        or add_copy_nodes(stream, target, &staging, box)
    )


cdef int route(Gpu* gpu, cu.CUstream stream, Endpoint target, Endpoint source, Box box) except? -1 nogil:
    cdef bint reachable = True, capturing = False
    cdef int status = (
        locate(&target) or locate(&source)
        or open_access(gpu, &source, target.owner, &reachable)
        or open_access(gpu, &target, source.owner, &reachable)
    )
    if status != RT_OK or reachable:
        return status or copy_box(stream, &target, &source, box)
    status = is_capturing(gpu, stream, &capturing)
    if status != RT_OK or capturing:
        return status or capture_on_owners(gpu, stream, &target, &source, box)
    if spans_two_gpus(&target, &source) and not (
        target.pool == pool_of(target.owner) and load_flag(&target.owner.pool_is_shared)
    ):
        return copy_as_peer(stream, &target, &source, box)
    return copy_on_owner(gpu, stream, &target, &source, box)


cdef int copy_remote(
    void* gpu, void* stream, uint64_t target, uint64_t source, uint64_t nbytes,
) except? -1 nogil:
    cdef ContextScope scope
    cdef Box row = Box(nbytes, 1, 1)
    return enter_relaxed(gpu, &scope) or leave(
        &scope,
        route(<Gpu*>gpu, <cu.CUstream>stream, packed(target, row, NULL), packed(source, row, NULL), row),
        NULL,
    )


cdef int copy_peer(
    void* gpu, void* stream, void* target_gpu, uint64_t target, void* source_gpu, uint64_t source,
    uint64_t nbytes,
) except? -1 nogil:
    return copy_remote(gpu, stream, target, source, nbytes)


cdef int copy(void* gpu, void* stream, uint64_t target, uint64_t source, uint64_t nbytes) except? -1 nogil:
    cdef ContextScope scope
    return enter(gpu, &scope) or leave(
        &scope, copy_direct(<cu.CUstream>stream, target, source, nbytes), NULL)


cdef int copy_at_once(
    void* gpu, cu.CUstream stream, const uint64_t* targets, const uint64_t* sources, const uint64_t* sizes,
    uint64_t count,
) except? -1 nogil:
    cdef ContextScope scope
    cdef cu.CUmemcpyAttributes attributes
    cdef size_t first = 0
    memset(&attributes, 0, sizeof(attributes))
    attributes.srcAccessOrder = cu.CU_MEMCPY_SRC_ACCESS_ORDER_STREAM
    return enter(gpu, &scope) or leave(
        &scope,
        cu.cuMemcpyBatchAsync(
            <cu.CUdeviceptr*>targets, <cu.CUdeviceptr*>sources, <size_t*>sizes, count, &attributes, &first, 1,
            stream,
        ),
        "cuMemcpyBatchAsync",
    )


cdef int copy_batch(
    void* gpu, void* stream, const uint64_t* targets, const uint64_t* sources, const uint64_t* sizes,
    uint64_t count, uint32_t flags,
) except? -1 nogil:
    # The driver's batch takes neither the legacy stream nor a capture, and reaches no other GPU's pool.
    cdef bint remote = flags & (RT_TARGET_REMOTE | RT_SOURCE_REMOTE), capturing = False
    cdef uint64_t at
    cdef int status = is_capturing(gpu, <cu.CUstream>stream, &capturing)
    if status == RT_OK and not (remote or capturing or <size_t>stream <= <size_t>cu.CU_STREAM_LEGACY):
        status = copy_at_once(gpu, <cu.CUstream>stream, targets, sources, sizes, count)
        if status != RT_INVALID_VALUE and status != RT_NOT_SUPPORTED:
            return status
        status = RT_OK
    for at in range(count):
        if remote:
            status = status or copy_remote(gpu, stream, targets[at], sources[at], sizes[at])
        else:
            status = status or copy(gpu, stream, targets[at], sources[at], sizes[at])
    return status


cdef void add_copy_slots(rt_backend* table) noexcept:
    table.copy = copy
    table.copy_peer = copy_peer
    table.copy_remote = copy_remote
    table.copy_batch = copy_batch
