"""CUDA devices and their primary contexts. The .pxd has the guards that go round every driver call."""

from libc.stdint cimport uint32_t, uint64_t
from libc.stdio cimport snprintf
from libc.stdlib cimport calloc
from libc.string cimport memset

cimport cuda.bindings.cydriver as cu

from rtcore._native._backend cimport (
    RT_HAS_CLUSTERS, RT_HAS_COOPERATIVE, RT_HAS_PDL, RT_HAS_TENSOR_MAPS, RT_OK, RT_OUT_OF_MEMORY, rt_backend,
    rt_device_info, rt_failure,
)

cdef extern from *:
    """
    static thread_local const char* failed_call = "";
    """
    const char* failed_call

cdef void* last_opened = NULL


cdef Gpu* open_gpus() noexcept nogil:
    """The head of their list."""
    return <Gpu*>load_handle(&last_opened)


cdef void record_failed_call(const char* call) noexcept nogil:
    global failed_call
    failed_call = call


cdef void explain(int status, rt_failure* failure) noexcept nogil:
    cdef const char* text = NULL
    if cu.cuGetErrorName(<cu.CUresult>status, &text) == cu.CUDA_SUCCESS and text != NULL:
        snprintf(failure.name, sizeof(failure.name), "%s", text)
    if cu.cuGetErrorString(<cu.CUresult>status, &text) == cu.CUDA_SUCCESS and text != NULL:
        snprintf(failure.text, sizeof(failure.text), "%s", text)
    snprintf(failure.call, sizeof(failure.call), "%s", failed_call)


cdef int device_count(int* count) except? -1 nogil:
    return checked(cu.cuInit(0), "cuInit") or checked(cu.cuDeviceGetCount(count), "cuDeviceGetCount")


cdef int attribute(cu.CUdevice device, cu.CUdevice_attribute which, uint32_t* value) except? -1 nogil:
    return checked(cu.cuDeviceGetAttribute(<int*>value, which, device), "cuDeviceGetAttribute")


cdef int describe(cu.CUdevice device, rt_device_info* info) except? -1 nogil:
    cdef size_t total = 0
    cdef uint32_t l2_size = 0
    cdef int status = (
        checked(cu.cuDeviceGetName(info.name, sizeof(info.name), device), "cuDeviceGetName")
        or checked(cu.cuDeviceTotalMem(&total, device), "cuDeviceTotalMem")
        or attribute(device, cu.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, &info.compute_major)
        or attribute(device, cu.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, &info.compute_minor)
        or attribute(device, cu.CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK, &info.max_threads_per_block)
        or attribute(device, cu.CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X, &info.max_block[0])
        or attribute(device, cu.CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y, &info.max_block[1])
        or attribute(device, cu.CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z, &info.max_block[2])
        or attribute(device, cu.CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X, &info.max_grid[0])
        or attribute(device, cu.CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y, &info.max_grid[1])
        or attribute(device, cu.CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z, &info.max_grid[2])
        or attribute(
            device, cu.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN,
            &info.max_shared_memory_per_block,
        )
        or attribute(device, cu.CU_DEVICE_ATTRIBUTE_WARP_SIZE, &info.warp_size)
        or attribute(device, cu.CU_DEVICE_ATTRIBUTE_CLOCK_RATE, &info.clock_rate_khz)
        or attribute(device, cu.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, &info.multiprocessor_count)
        or attribute(device, cu.CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE, &l2_size)
        or attribute(device, cu.CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED, &info.has_ordered_allocation)
    )
    snprintf(info.arch, sizeof(info.arch), "sm_%u%u", info.compute_major, info.compute_minor)
    info.handle = <uint64_t>device
    info.total_memory = total
    info.l2_cache_size = l2_size
    info.alignment = 256
    return status


cdef int find_features(cu.CUdevice device, uint32_t* features) except? -1 nogil:
    cdef uint32_t clusters = 0, cooperative = 0, tensor_maps = 0, major = 0
    cdef int status = (
        attribute(device, cu.CU_DEVICE_ATTRIBUTE_CLUSTER_LAUNCH, &clusters)
        or attribute(device, cu.CU_DEVICE_ATTRIBUTE_COOPERATIVE_LAUNCH, &cooperative)
        or attribute(device, cu.CU_DEVICE_ATTRIBUTE_TENSOR_MAP_ACCESS_SUPPORTED, &tensor_maps)
        or attribute(device, cu.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, &major)
    )
    # No attribute tells of programmatic dependent launch. It came with compute capability 9.0.
    features[0] = (
        (RT_HAS_CLUSTERS if clusters else 0) | (RT_HAS_COOPERATIVE if cooperative else 0)
        | (RT_HAS_TENSOR_MAPS if tensor_maps else 0) | (RT_HAS_PDL if major >= 9 else 0)
    )
    return status


cdef int device_open(int index, void** device, rt_device_info* info) except? -1 nogil:
    cdef Gpu gpu
    memset(&gpu, 0, sizeof(gpu))
    cdef int status = (
        checked(cu.cuDeviceGet(&gpu.device, index), "cuDeviceGet")
        or describe(gpu.device, info)
        or attribute(gpu.device, cu.CU_DEVICE_ATTRIBUTE_MAX_PITCH, &gpu.max_pitch)
        or find_features(gpu.device, &gpu.features)
        or checked(cu.cuDevicePrimaryCtxRetain(&gpu.context, gpu.device), "cuDevicePrimaryCtxRetain")
    )
    # The context is not released on failure: this thread may have it current already.
    if status != RT_OK:
        return status
    gpu.multiprocessors = info.multiprocessor_count
    device[0] = calloc(1, sizeof(Gpu))
    if device[0] == NULL:
        return checked(RT_OUT_OF_MEMORY, "calloc")
    (<Gpu*>device[0])[0] = gpu
    cdef Gpu* opened = <Gpu*>device[0]
    while not compare_and_swap_handle(&last_opened, opened.next, opened):
        opened.next = open_gpus()
    info.context = <uint64_t>gpu.context
    return RT_OK


cdef int device_features(void* gpu, uint32_t* features) except? -1 nogil:
    features[0] = (<Gpu*>gpu).features
    return RT_OK


cdef int device_memory(void* gpu, uint64_t* free_bytes, uint64_t* total_bytes) except? -1 nogil:
    cdef ContextScope scope
    return enter_relaxed(gpu, &scope) or leave(
        &scope, cu.cuMemGetInfo(<size_t*>free_bytes, <size_t*>total_bytes), "cuMemGetInfo")


cdef int device_get_flags(void* gpu, uint32_t* flags) except? -1 nogil:
    cdef int active
    return checked(
        cu.cuDevicePrimaryCtxGetState((<Gpu*>gpu).device, flags, &active), "cuDevicePrimaryCtxGetState")


cdef int device_set_flags(void* gpu, uint32_t flags) except? -1 nogil:
    # MAP_HOST is always on, and reported, but may not be set.
    flags &= ~(<uint32_t>cu.CU_CTX_MAP_HOST)
    return checked(cu.cuDevicePrimaryCtxSetFlags((<Gpu*>gpu).device, flags), "cuDevicePrimaryCtxSetFlags")


cdef int device_push(void* gpu) except? -1 nogil:
    return checked(cu.cuCtxPushCurrent((<Gpu*>gpu).context), "cuCtxPushCurrent")


cdef int device_pop(void* gpu) except? -1 nogil:
    cdef cu.CUcontext popped
    return checked(cu.cuCtxPopCurrent(&popped), "cuCtxPopCurrent")


cdef int device_adopt_thread(void* gpu) except? -1 nogil:
    cdef cu.CUstreamCaptureMode mode = cu.CU_STREAM_CAPTURE_MODE_RELAXED
    return checked(cu.cuThreadExchangeStreamCaptureMode(&mode), "cuThreadExchangeStreamCaptureMode")


cdef void add_device_slots(rt_backend* table) noexcept:
    table.explain = explain
    table.device_count = device_count
    table.device_open = device_open
    table.device_features = device_features
    table.device_memory = device_memory
    table.device_get_flags = device_get_flags
    table.device_set_flags = device_set_flags
    table.device_push = device_push
    table.device_pop = device_pop
    table.device_adopt_thread = device_adopt_thread
