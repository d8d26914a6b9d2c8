"""The CUDA backend's launches, with their options, and tensor maps."""

from libc.stdint cimport uint32_t, uint64_t
from libc.string cimport memcpy, memset

cimport cuda.bindings.cydriver as cu

from rtcore._native._backend cimport (
    RT_LAUNCH_COOPERATIVE, RT_LAUNCH_PDL, RT_OK, RT_TENSOR_MAP_BYTES, rt_backend, rt_launch,
    rt_launch_options, rt_tensor_map,
)

cdef uint64_t PORTABLE_CLUSTER_BLOCKS = 8
cdef uint64_t SMALL_TENSOR_BYTES = 128 << 10
cdef uint32_t LAST_BLACKWELL_MAJOR = 12
# For each CUtensorMapDataType that is not packed.
cdef uint64_t[13] TENSOR_ELEMENT_BYTES = [1, 2, 4, 4, 8, 8, 2, 4, 8, 2, 4, 4, 4]


# Launch configurations

cdef struct Configuration:
    cu.CUlaunchConfig config
    cu.CUlaunchAttribute attributes[3]


cdef void configure(Configuration* result, const uint32_t* grid, const rt_launch* shape) noexcept nogil:
    cdef cu.CUlaunchConfig* config = &result.config
    memset(result, 0, sizeof(Configuration))
    config.gridDimX, config.gridDimY, config.gridDimZ = grid[0], grid[1], grid[2]
    config.blockDimX, config.blockDimY, config.blockDimZ = shape.block[0], shape.block[1], shape.block[2]
    config.sharedMemBytes, config.attrs = shape.shared_bytes, result.attributes


cdef cu.CUlaunchAttribute* add_attribute(Configuration* result, cu.CUlaunchAttributeID which) noexcept nogil:
    cdef cu.CUlaunchAttribute* added = &result.attributes[result.config.numAttrs]
    result.config.numAttrs += 1
    added.id = which
    return added


cdef inline uint64_t volume(const uint32_t* extents) noexcept nogil:
    return <uint64_t>extents[0] * extents[1] * extents[2]


cdef int add_cluster(Configuration* result, void* function, const uint32_t* cluster) except? -1 nogil:
    cdef cu.CUlaunchAttribute* added = add_attribute(result, cu.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION)
    added.value.clusterDim.x = cluster[0]
    added.value.clusterDim.y = cluster[1]
    added.value.clusterDim.z = cluster[2]
    if volume(cluster) <= PORTABLE_CLUSTER_BLOCKS:
        return RT_OK
    # Whether this GPU takes a larger one is then the occupancy calculator's to say.
    return checked(
        cu.cuFuncSetAttribute(
            <cu.CUfunction>function, cu.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1),
        "cuFuncSetAttribute",
    )


# What fits

cdef int required_cluster(void* function, uint32_t* cluster) except? -1 nogil:
    return (
        function_attribute(function, cu.CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_WIDTH, &cluster[0])
        or function_attribute(function, cu.CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_HEIGHT, &cluster[1])
        or function_attribute(function, cu.CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_DEPTH, &cluster[2])
    )


cdef int function_cluster(void* gpu, void* function, uint32_t* cluster) except? -1 nogil:
    cdef ContextScope scope
    return enter_relaxed(gpu, &scope) or leave(&scope, required_cluster(function, cluster), NULL)


cdef int count_resident(
    Gpu* gpu, void* function, const rt_launch* shape, const rt_launch_options* options, uint64_t* blocks,
) except? -1 nogil:
    cdef Configuration one_cluster
    cdef uint32_t[3] cluster = [0, 0, 0]
    cdef int count = 0, status = RT_OK
    if options != NULL and options.cluster[0]:
        memcpy(cluster, options.cluster, sizeof(cluster))
    else:
        status = required_cluster(function, cluster)
    if cluster[0] == 0:
        status = status or checked(
            cu.cuOccupancyMaxActiveBlocksPerMultiprocessor(
                &count, <cu.CUfunction>function, volume(shape.block), shape.shared_bytes),
            "cuOccupancyMaxActiveBlocksPerMultiprocessor",
        )
        blocks[0] = <uint64_t>count * gpu.multiprocessors
        return status
    configure(&one_cluster, cluster, shape)
    status = status or add_cluster(&one_cluster, function, cluster) or checked(
        cu.cuOccupancyMaxActiveClusters(&count, <cu.CUfunction>function, &one_cluster.config),
        "cuOccupancyMaxActiveClusters",
    )
    blocks[0] = count * volume(cluster) if status == RT_OK else 0
    return RT_OK if status == cu.CUDA_ERROR_INVALID_CLUSTER_SIZE else status


cdef int function_capacity(
    void* gpu, void* function, const rt_launch* shape, const rt_launch_options* options, uint64_t* blocks,
) except? -1 nogil:
    cdef ContextScope scope
    return enter_relaxed(gpu, &scope) or leave(
        &scope, count_resident(<Gpu*>gpu, function, shape, options, blocks), NULL)


# Launches

cdef int launch(void* gpu, void* stream, void* function, const rt_launch* shape) except? -1 nogil:
    cdef ContextScope scope
    return enter(gpu, &scope) or leave(
        &scope,
        cu.cuLaunchKernel(
            <cu.CUfunction>function, shape.grid[0], shape.grid[1], shape.grid[2], shape.block[0],
            shape.block[1], shape.block[2], shape.shared_bytes, <cu.CUstream>stream, shape.arguments, NULL,
        ),
        "cuLaunchKernel",
    )


cdef int find_captured_node(cu.CUstream stream, void** node) except? -1 nogil:
    """What a stream has just captured is the one node that its next must follow."""
    cdef cu.CUstreamCaptureStatus state = cu.CU_STREAM_CAPTURE_STATUS_NONE
    cdef const cu.CUgraphNode* tail = NULL
    cdef const cu.CUgraphEdgeData* edges = NULL  # without it, a programmatic edge fails the query
    cdef size_t count = 0
    cdef int status = checked(
        cu.cuStreamGetCaptureInfo(stream, &state, NULL, NULL, &tail, &edges, &count),
        "cuStreamGetCaptureInfo",
    )
    if status == RT_OK and state == cu.CU_STREAM_CAPTURE_STATUS_ACTIVE and count == 1:
        node[0] = tail[0]
    return status


cdef int launch_with(
    void* gpu, void* stream, void* function, const rt_launch* shape, const rt_launch_options* options,
) except? -1 nogil:
    cdef ContextScope scope
    cdef Configuration full
    cdef int status = enter(gpu, &scope)
    if status != RT_OK:
        return status
    configure(&full, shape.grid, shape)
    full.config.hStream = <cu.CUstream>stream
    if options.cluster[0]:
        status = add_cluster(&full, function, options.cluster)
    if options.flags & RT_LAUNCH_COOPERATIVE:
        add_attribute(&full, cu.CU_LAUNCH_ATTRIBUTE_COOPERATIVE).value.cooperative = 1
    if options.flags & RT_LAUNCH_PDL:
        add_attribute(
            &full, cu.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
        ).value.programmaticStreamSerializationAllowed = 1
    status = status or checked(
        cu.cuLaunchKernelEx(&full.config, <cu.CUfunction>function, shape.arguments, NULL), "cuLaunchKernelEx")
    if status == RT_OK and options.node != NULL:
        status = find_captured_node(<cu.CUstream>stream, options.node)
    return leave(&scope, status, NULL)


cdef int executable_set_launch(
    void* gpu, void* executable, void* node, void* function, const rt_launch* shape,
    const rt_launch_options* options,
) except? -1 nogil:
    # The options are attributes of the node and of its edges, which this call leaves as they are.
    cdef ContextScope scope
    cdef cu.CUDA_KERNEL_NODE_PARAMS kernel
    memset(&kernel, 0, sizeof(kernel))
    kernel.func, kernel.kernelParams = <cu.CUfunction>function, shape.arguments
    kernel.gridDimX, kernel.gridDimY, kernel.gridDimZ = shape.grid[0], shape.grid[1], shape.grid[2]
    kernel.blockDimX, kernel.blockDimY, kernel.blockDimZ = shape.block[0], shape.block[1], shape.block[2]
    kernel.sharedMemBytes = shape.shared_bytes
    return enter_relaxed(gpu, &scope) or leave(
        &scope,
        cu.cuGraphExecKernelNodeSetParams(<cu.CUgraphExec>executable, <cu.CUgraphNode>node, &kernel),
        "cuGraphExecKernelNodeSetParams",
    )


cdef bint is_small(const rt_tensor_map* tensor) noexcept nogil:
    if tensor.data_type >= sizeof(TENSOR_ELEMENT_BYTES) // sizeof(uint64_t):
        return False
    cdef uint64_t span = tensor.extents[0] * TENSOR_ELEMENT_BYTES[tensor.data_type]
    cdef uint32_t axis
    for axis in range(1, tensor.rank):
        span += (tensor.extents[axis] - 1) * tensor.strides[axis - 1]
    return span < SMALL_TENSOR_BYTES


cdef int mend_small_tensor_map(Gpu* gpu, uint64_t* words) except? -1 nogil:
    """Some drivers set bit 85 for a small tensor, and Blackwell may then fault on it.

    The remedy in the driver's release notes is to clear it. CCCL and CUTLASS do so on Hopper too, where it
    is reserved. Later GPUs may give the bit another meaning.
    """
    cdef uint32_t major = 0
    cdef int status = attribute(gpu.device, cu.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, &major)
    if status == RT_OK and major <= LAST_BLACKWELL_MAJOR:
        words[1] &= ~(<uint64_t>1 << 21)
    return status


cdef int tensor_map_encode(void* gpu, const rt_tensor_map* tensor, void* result) except? -1 nogil:
    cdef ContextScope scope
    cdef cu.CUtensorMap encoded  # aligned as the driver demands, which `result` need not be
    memset(&encoded, 0, sizeof(encoded))
    cdef int status = enter_relaxed(gpu, &scope) or leave(
        &scope,
        cu.cuTensorMapEncodeTiled(
            &encoded, <cu.CUtensorMapDataType>tensor.data_type, tensor.rank, <void*>tensor.pointer,
            <const cu.cuuint64_t*>tensor.extents, <const cu.cuuint64_t*>tensor.strides, tensor.box,
            tensor.element_strides, <cu.CUtensorMapInterleave>tensor.interleave,
            <cu.CUtensorMapSwizzle>tensor.swizzle, <cu.CUtensorMapL2promotion>tensor.l2_promotion,
            <cu.CUtensorMapFloatOOBfill>tensor.fill,
        ),
        "cuTensorMapEncodeTiled",
    )
    if status == RT_OK and is_small(tensor):
        status = mend_small_tensor_map(<Gpu*>gpu, <uint64_t*>&encoded)
    memcpy(result, &encoded, RT_TENSOR_MAP_BYTES)
    return status


cdef void add_launch_slots(rt_backend* table) noexcept:
    table.function_cluster = function_cluster
    table.function_capacity = function_capacity
    table.launch = launch
    table.launch_with = launch_with
    table.executable_set_launch = executable_set_launch
    table.tensor_map_encode = tensor_map_encode
