"""The CUDA backend: backend.h over the driver API and each device's primary context."""

from cpython.pycapsule cimport PyCapsule_New
from libc.stdint cimport uint8_t, uint16_t, uint32_t, uint64_t
from libc.stdio cimport snprintf
from libc.stdlib cimport calloc, free, malloc
from libc.string cimport memcpy, memset
from libcpp.vector cimport vector

cimport cuda.bindings.cydriver as cu

from rtcore._backend cimport (
    RT_BACKEND_ABI, RT_BACKEND_CAPSULE, RT_EVENT_BLOCKING, RT_EVENT_TIMING, RT_FAULT_ENDS_DEVICE,
    RT_INVALID_VALUE, RT_NODE_KERNEL, RT_NOT_FOUND, RT_OK, RT_OUT_OF_MEMORY, RT_TEXT_SIZE, rt_backend,
    rt_device_info, rt_failure, rt_function_info, rt_graph_refusal, rt_graph_visitor, rt_host_function,
    rt_launch, rt_notification, rt_pointer_info, rt_stream_options,
)

cdef extern from *:
    """
    static thread_local const char* failed_call = "";
    #define atomic_add(counter, amount) __atomic_add_fetch(counter, amount, __ATOMIC_ACQ_REL)
    """
    const char* failed_call
    int atomic_add(int* counter, int amount) nogil

# Freed stream-ordered memory that the pool keeps across a synchronise. The driver's default of zero
# would map it anew for every request.
cdef uint64_t POOL_RETAINED_BYTES = 256 << 20


# A stream that only waits for events and reports them, so that a callback never stalls users' work.
cdef struct Courier:
    cu.CUstream stream
    uint64_t lane, order  # of its latest errand
    int errands
    Courier* next


cdef struct Errand:
    Courier* courier
    rt_notification notify
    void* argument


cdef struct Gpu:
    cu.CUdevice device
    cu.CUcontext context
    cu.CUmemoryPool pool
    Courier* couriers


cdef struct Scope:
    bint pushed
    bint relaxed
    cu.CUstreamCaptureMode mode


cdef inline int named(int status, const char* call) noexcept nogil:
    global failed_call
    if status != RT_OK:
        failed_call = call
    return status


cdef inline int enter(void* gpu, Scope* scope) except? -1 nogil:
    """Makes the context current. A thread with none keeps ours; any other is put back by `leave`."""
    cdef cu.CUcontext current = NULL, ours = (<Gpu*>gpu).context
    cdef int status = named(cu.cuCtxGetCurrent(&current), "cuCtxGetCurrent")
    scope.pushed = scope.relaxed = False
    if status != RT_OK or current == ours:
        return status
    if current == NULL:
        return named(cu.cuCtxSetCurrent(ours), "cuCtxSetCurrent")
    status = named(cu.cuCtxPushCurrent(ours), "cuCtxPushCurrent")
    scope.pushed = status == RT_OK
    return status


cdef inline int enter_relaxed(void* gpu, Scope* scope) except? -1 nogil:
    """As `enter`, for calls that would otherwise invalidate a capture on this or another thread."""
    cdef int status = enter(gpu, scope)
    if status != RT_OK:
        return status
    scope.mode = cu.CU_STREAM_CAPTURE_MODE_RELAXED
    status = cu.cuThreadExchangeStreamCaptureMode(&scope.mode)
    if status != RT_OK:
        return leave(scope, status, "cuThreadExchangeStreamCaptureMode")
    scope.relaxed = True
    return RT_OK


cdef inline int leave(Scope* scope, int status, const char* call) except? -1 nogil:
    # The call's own status is what counts: it may have queued work or made a handle.
    cdef cu.CUcontext popped
    if scope.relaxed:
        cu.cuThreadExchangeStreamCaptureMode(&scope.mode)
    if scope.pushed:
        cu.cuCtxPopCurrent(&popped)
    return status if call == NULL else named(status, call)


cdef void explain(int status, rt_failure* failure) noexcept nogil:
    cdef const char* text = NULL
    if cu.cuGetErrorName(<cu.CUresult>status, &text) == cu.CUDA_SUCCESS and text != NULL:
        snprintf(failure.name, sizeof(failure.name), "%s", text)
    if cu.cuGetErrorString(<cu.CUresult>status, &text) == cu.CUDA_SUCCESS and text != NULL:
        snprintf(failure.text, sizeof(failure.text), "%s", text)
    snprintf(failure.call, sizeof(failure.call), "%s", failed_call)


# Devices

cdef int device_count(int* count) except? -1 nogil:
    return named(cu.cuInit(0), "cuInit") or named(cu.cuDeviceGetCount(count), "cuDeviceGetCount")


cdef int attribute(cu.CUdevice device, cu.CUdevice_attribute which, uint32_t* value) except? -1 nogil:
    return named(cu.cuDeviceGetAttribute(<int*>value, which, device), "cuDeviceGetAttribute")


cdef int describe(cu.CUdevice device, rt_device_info* info) except? -1 nogil:
    cdef size_t total = 0
    cdef uint32_t l2_size = 0
    cdef int status = (
        named(cu.cuDeviceGetName(info.name, sizeof(info.name), device), "cuDeviceGetName")
        or named(cu.cuDeviceTotalMem(&total, device), "cuDeviceTotalMem")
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


cdef int create_pool(Gpu* gpu) except? -1 nogil:
    # The default pool's settings belong to every library in the process, so rtcore has its own.
    cdef Scope scope
    cdef cu.CUmemPoolProps properties
    cdef uint64_t threshold = POOL_RETAINED_BYTES
    memset(&properties, 0, sizeof(properties))
    properties.allocType = cu.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.location.type = cu.CU_MEM_LOCATION_TYPE_DEVICE
    properties.location.id = gpu.device
    cdef int status = enter_relaxed(gpu, &scope)
    if status != RT_OK:
        return status
    status = cu.cuMemPoolCreate(&gpu.pool, &properties)
    if status != RT_OK:
        return leave(&scope, status, "cuMemPoolCreate")
    status = cu.cuMemPoolSetAttribute(gpu.pool, cu.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &threshold)
    if status != RT_OK:
        cu.cuMemPoolDestroy(gpu.pool)
    return leave(&scope, status, "cuMemPoolSetAttribute")


cdef int device_open(int index, void** device, rt_device_info* info) except? -1 nogil:
    cdef Gpu gpu
    memset(&gpu, 0, sizeof(gpu))
    cdef int status = (
        named(cu.cuDeviceGet(&gpu.device, index), "cuDeviceGet")
        or describe(gpu.device, info)
        or named(cu.cuDevicePrimaryCtxRetain(&gpu.context, gpu.device), "cuDevicePrimaryCtxRetain")
    )
    # The context is not released on failure: this thread may have it current already.
    if status == RT_OK and info.has_ordered_allocation:
        status = create_pool(&gpu)
    if status != RT_OK:
        return status
    device[0] = calloc(1, sizeof(Gpu))
    if device[0] == NULL:
        return named(RT_OUT_OF_MEMORY, "calloc")
    (<Gpu*>device[0])[0] = gpu
    info.context = <uint64_t>gpu.context
    return RT_OK


cdef int device_memory(void* gpu, uint64_t* free_bytes, uint64_t* total_bytes) except? -1 nogil:
    cdef Scope scope
    return enter_relaxed(gpu, &scope) or leave(
        &scope, cu.cuMemGetInfo(<size_t*>free_bytes, <size_t*>total_bytes), "cuMemGetInfo")


cdef int device_get_flags(void* gpu, uint32_t* flags) except? -1 nogil:
    cdef int active
    return named(
        cu.cuDevicePrimaryCtxGetState((<Gpu*>gpu).device, flags, &active), "cuDevicePrimaryCtxGetState")


cdef int device_set_flags(void* gpu, uint32_t flags) except? -1 nogil:
    # MAP_HOST is always on, and reported, but may not be set.
    flags &= ~(<uint32_t>cu.CU_CTX_MAP_HOST)
    return named(cu.cuDevicePrimaryCtxSetFlags((<Gpu*>gpu).device, flags), "cuDevicePrimaryCtxSetFlags")


cdef int device_push(void* gpu) except? -1 nogil:
    return named(cu.cuCtxPushCurrent((<Gpu*>gpu).context), "cuCtxPushCurrent")


cdef int device_pop(void* gpu) except? -1 nogil:
    cdef cu.CUcontext popped
    return named(cu.cuCtxPopCurrent(&popped), "cuCtxPopCurrent")


cdef int device_synchronize(void* gpu) except? -1 nogil:
    cdef Scope scope
    return enter_relaxed(gpu, &scope) or leave(&scope, cu.cuCtxSynchronize(), "cuCtxSynchronize")


cdef int device_adopt_thread(void* gpu) except? -1 nogil:
    cdef cu.CUstreamCaptureMode mode = cu.CU_STREAM_CAPTURE_MODE_RELAXED
    return named(cu.cuThreadExchangeStreamCaptureMode(&mode), "cuThreadExchangeStreamCaptureMode")


# Memory

cdef int allocate(void* gpu, uint64_t nbytes, uint64_t* pointer) except? -1 nogil:
    cdef Scope scope
    return enter_relaxed(gpu, &scope) or leave(
        &scope, cu.cuMemAlloc(<cu.CUdeviceptr*>pointer, nbytes), "cuMemAlloc")


cdef int free_device(void* gpu, uint64_t pointer) except? -1 nogil:
    cdef Scope scope
    return enter_relaxed(gpu, &scope) or leave(&scope, cu.cuMemFree(pointer), "cuMemFree")


cdef int allocate_pinned(void* gpu, uint64_t nbytes, uint64_t* pointer) except? -1 nogil:
    # With unified addressing, kernels reach this memory through the host pointer.
    cdef Scope scope
    cdef unsigned int flags = cu.CU_MEMHOSTALLOC_PORTABLE | cu.CU_MEMHOSTALLOC_DEVICEMAP
    return enter_relaxed(gpu, &scope) or leave(
        &scope, cu.cuMemHostAlloc(<void**>pointer, nbytes, flags), "cuMemHostAlloc")


cdef int free_pinned(void* gpu, uint64_t pointer) except? -1 nogil:
    cdef Scope scope
    return enter_relaxed(gpu, &scope) or leave(&scope, cu.cuMemFreeHost(<void*>pointer), "cuMemFreeHost")


cdef int allocate_ordered(void* gpu, void* stream, uint64_t nbytes, uint64_t* pointer) except? -1 nogil:
    cdef Scope scope
    return enter_relaxed(gpu, &scope) or leave(
        &scope,
        cu.cuMemAllocFromPoolAsync(<cu.CUdeviceptr*>pointer, nbytes, (<Gpu*>gpu).pool, <cu.CUstream>stream),
        "cuMemAllocFromPoolAsync",
    )


cdef int free_ordered(void* gpu, void* stream, uint64_t pointer) except? -1 nogil:
    cdef Scope scope
    return enter_relaxed(gpu, &scope) or leave(
        &scope, cu.cuMemFreeAsync(pointer, <cu.CUstream>stream), "cuMemFreeAsync")


cdef int trim_ordered(void* gpu) except? -1 nogil:
    cdef Scope scope
    return enter_relaxed(gpu, &scope) or leave(
        &scope, cu.cuMemPoolTrimTo((<Gpu*>gpu).pool, 0), "cuMemPoolTrimTo")


# Streams and events

cdef int stream_create(void* gpu, rt_stream_options* options, void** stream) except? -1 nogil:
    cdef Scope scope
    cdef int least = 0, greatest = 0
    cdef int status = enter_relaxed(gpu, &scope)
    if status != RT_OK:
        return status
    if options.priority != 0:
        status = cu.cuCtxGetStreamPriorityRange(&least, &greatest)
        if status != RT_OK:
            return leave(&scope, status, "cuCtxGetStreamPriorityRange")
        options.priority = max(greatest, min(least, options.priority))
    status = cu.cuStreamCreateWithPriority(<cu.CUstream*>stream, cu.CU_STREAM_NON_BLOCKING, options.priority)
    return leave(&scope, status, "cuStreamCreateWithPriority")


cdef int stream_destroy(void* gpu, void* stream) except? -1 nogil:
    cdef Scope scope
    return enter_relaxed(gpu, &scope) or leave(
        &scope, cu.cuStreamDestroy(<cu.CUstream>stream), "cuStreamDestroy")


cdef int stream_query(void* gpu, void* stream, uint64_t patience_ns) except? -1 nogil:
    cdef Scope scope
    return enter_relaxed(gpu, &scope) or leave(&scope, cu.cuStreamQuery(<cu.CUstream>stream), "cuStreamQuery")


cdef int stream_wait(void* gpu, void* stream, void* event) except? -1 nogil:
    cdef Scope scope
    return enter(gpu, &scope) or leave(
        &scope, cu.cuStreamWaitEvent(<cu.CUstream>stream, <cu.CUevent>event, 0), "cuStreamWaitEvent")


cdef int event_create(void* gpu, uint32_t flags, void** event) except? -1 nogil:
    cdef Scope scope
    cdef unsigned int driver_flags = 0
    if not flags & RT_EVENT_TIMING:
        driver_flags |= cu.CU_EVENT_DISABLE_TIMING
    if flags & RT_EVENT_BLOCKING:
        driver_flags |= cu.CU_EVENT_BLOCKING_SYNC
    return enter_relaxed(gpu, &scope) or leave(
        &scope, cu.cuEventCreate(<cu.CUevent*>event, driver_flags), "cuEventCreate")


cdef int event_destroy(void* gpu, void* event) except? -1 nogil:
    cdef Scope scope
    return enter_relaxed(gpu, &scope) or leave(&scope, cu.cuEventDestroy(<cu.CUevent>event), "cuEventDestroy")


cdef int event_record(void* gpu, void* stream, void* event) except? -1 nogil:
    cdef Scope scope
    return enter(gpu, &scope) or leave(
        &scope, cu.cuEventRecord(<cu.CUevent>event, <cu.CUstream>stream), "cuEventRecord")


cdef int event_query(void* gpu, void* event, uint64_t patience_ns) except? -1 nogil:
    cdef Scope scope
    return enter_relaxed(gpu, &scope) or leave(&scope, cu.cuEventQuery(<cu.CUevent>event), "cuEventQuery")


cdef int event_elapsed(void* gpu, void* start, void* end, double* milliseconds) except? -1 nogil:
    cdef Scope scope
    cdef float elapsed = 0
    cdef int status = enter_relaxed(gpu, &scope) or leave(
        &scope, cu.cuEventElapsedTime(&elapsed, <cu.CUevent>start, <cu.CUevent>end), "cuEventElapsedTime")
    milliseconds[0] = elapsed
    return status


cdef int find_courier(Gpu* gpu, uint64_t lane, uint64_t order, Courier** found) except? -1 nogil:
    """One on which the errand cannot be held up by work that it does not depend on."""
    cdef Courier* courier = gpu.couriers
    while courier != NULL:
        if (lane and courier.lane == lane and courier.order <= order) or not atomic_add(&courier.errands, 0):
            found[0] = courier
            return RT_OK
        courier = courier.next
    courier = <Courier*>calloc(1, sizeof(Courier))
    if courier == NULL:
        return named(RT_OUT_OF_MEMORY, "calloc")
    cdef int status = named(cu.cuStreamCreate(&courier.stream, cu.CU_STREAM_NON_BLOCKING), "cuStreamCreate")
    if status != RT_OK:
        free(courier)
        return status
    courier.next = gpu.couriers
    gpu.couriers = found[0] = courier
    return RT_OK


cdef void deliver(cu.CUstream stream, cu.CUresult status, void* argument) noexcept nogil:
    cdef Errand errand = (<Errand*>argument)[0]
    free(argument)
    atomic_add(&errand.courier.errands, -1)
    errand.notify(errand.argument, status)


cdef int send_errand(Courier* courier, void* event, rt_notification notify, void* argument) except? -1 nogil:
    cdef Errand* errand = <Errand*>malloc(sizeof(Errand))
    if errand == NULL:
        return named(RT_OUT_OF_MEMORY, "malloc")
    errand[0] = Errand(courier, notify, argument)
    atomic_add(&courier.errands, 1)
    # Unlike a host function, this kind of callback also runs after a fault, so nothing has to poll for one.
    cdef int status = (
        named(cu.cuStreamWaitEvent(courier.stream, <cu.CUevent>event, 0), "cuStreamWaitEvent")
        or named(
            cu.cuStreamAddCallback(courier.stream, <cu.CUstreamCallback>deliver, errand, 0),
            "cuStreamAddCallback",
        )
    )
    if status != RT_OK:
        atomic_add(&courier.errands, -1)
        free(errand)
    return status


cdef int event_notify(
    void* gpu, void* event, uint64_t lane, uint64_t order, rt_notification notify, void* argument,
) except? -1 nogil:
    cdef Scope scope
    cdef Courier* courier = NULL
    cdef int status = enter_relaxed(gpu, &scope)
    if status != RT_OK:
        return status
    status = find_courier(<Gpu*>gpu, lane, order, &courier)
    if status == RT_OK:
        courier.lane, courier.order = lane, order
        status = send_errand(courier, event, notify, argument)
    return leave(&scope, status, NULL)


# Other libraries' objects

cdef int stream_inspect(void* gpu, void* stream, int* priority, uint32_t* flags) except? -1 nogil:
    cdef Scope scope
    cdef cu.CUcontext context = NULL
    cdef int status = enter_relaxed(gpu, &scope) or leave(
        &scope,
        named(cu.cuStreamGetCtx(<cu.CUstream>stream, &context), "cuStreamGetCtx")
        or named(cu.cuStreamGetPriority(<cu.CUstream>stream, priority), "cuStreamGetPriority")
        or named(cu.cuStreamGetFlags(<cu.CUstream>stream, flags), "cuStreamGetFlags"),
        NULL,
    )
    return RT_NOT_FOUND if status == RT_OK and context != (<Gpu*>gpu).context else status


cdef int pointer_inspect(void* gpu, uint64_t pointer, rt_pointer_info* info) except? -1 nogil:
    cdef Scope scope
    cdef unsigned int memory_type = 0
    cdef cu.CUpointer_attribute[2] wanted = [
        cu.CU_POINTER_ATTRIBUTE_MEMORY_TYPE, cu.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL]
    cdef (void*)[2] values = [<void*>&memory_type, <void*>&info.device_index]
    cdef int status = enter_relaxed(gpu, &scope) or leave(
        &scope, cu.cuPointerGetAttributes(2, wanted, values, pointer), "cuPointerGetAttributes")
    info.on_host = memory_type == cu.CU_MEMORYTYPE_HOST
    return RT_NOT_FOUND if status == RT_OK and memory_type == 0 else status


cdef int graph_clone(void* gpu, void* graph, void** clone) except? -1 nogil:
    cdef Scope scope
    return enter_relaxed(gpu, &scope) or leave(
        &scope, cu.cuGraphClone(<cu.CUgraph*>clone, <cu.CUgraph>graph), "cuGraphClone")


# Work

cdef int copy(void* gpu, void* stream, uint64_t target, uint64_t source, uint64_t nbytes) except? -1 nogil:
    cdef Scope scope
    return enter(gpu, &scope) or leave(
        &scope, cu.cuMemcpyAsync(target, source, nbytes, <cu.CUstream>stream), "cuMemcpyAsync")


cdef int copy_peer(
    void* gpu, void* stream, void* target_gpu, uint64_t target, void* source_gpu, uint64_t source,
    uint64_t nbytes,
) except? -1 nogil:
    # The peer form reaches pool memory without peer access, but only the plain form can be captured.
    cdef Scope scope
    cdef int capturing = 0
    cdef uint64_t capture_id
    cdef int status = capture_find(gpu, stream, &capturing, &capture_id)
    if status != RT_OK or capturing:
        return status or copy(gpu, stream, target, source, nbytes)
    return enter(gpu, &scope) or leave(
        &scope,
        cu.cuMemcpyPeerAsync(
            target, (<Gpu*>target_gpu).context, source, (<Gpu*>source_gpu).context, nbytes,
            <cu.CUstream>stream,
        ),
        "cuMemcpyPeerAsync",
    )


cdef int fill_lanes(
    cu.CUstream stream, uint64_t target, const uint8_t* pattern, uint32_t size, uint64_t count,
) except? -1 nogil:
    """The driver's widest pattern has four bytes, so a wider one is set a column at a time."""
    cdef uint32_t word, lane = 0
    cdef int status = RT_OK
    cdef bint by_words = (size | target) % 4 == 0
    while lane < size and status == RT_OK:
        if by_words:
            memcpy(&word, pattern + lane, 4)
            status = named(
                cu.cuMemsetD2D32Async(target + lane, size, word, 1, count, stream), "cuMemsetD2D32Async")
        else:
            status = named(
                cu.cuMemsetD2D8Async(target + lane, size, pattern[lane], 1, count, stream),
                "cuMemsetD2D8Async",
            )
        lane += 4 if by_words else 1
    return status


cdef int fill(
    void* gpu, void* stream, uint64_t target, const void* pattern, uint32_t size, uint64_t count,
) except? -1 nogil:
    cdef Scope scope
    cdef uint16_t half
    cdef uint32_t word
    cdef cu.CUstream queue = <cu.CUstream>stream
    cdef int status = enter(gpu, &scope)
    if status != RT_OK:
        return status
    if size == 1:
        status = cu.cuMemsetD8Async(target, (<const uint8_t*>pattern)[0], count, queue)
        return leave(&scope, status, "cuMemsetD8Async")
    if size == 2 and target % 2 == 0:
        memcpy(&half, pattern, 2)
        return leave(&scope, cu.cuMemsetD16Async(target, half, count, queue), "cuMemsetD16Async")
    if size == 4 and target % 4 == 0:
        memcpy(&word, pattern, 4)
        return leave(&scope, cu.cuMemsetD32Async(target, word, count, queue), "cuMemsetD32Async")
    status = fill_lanes(queue, target, <const uint8_t*>pattern, size, count)
    return leave(&scope, status, NULL)


cdef int call(void* gpu, void* stream, rt_host_function function, void* argument) except? -1 nogil:
    cdef Scope scope
    return enter(gpu, &scope) or leave(
        &scope, cu.cuLaunchHostFunc(<cu.CUstream>stream, <cu.CUhostFn>function, argument), "cuLaunchHostFunc")


cdef int launch(void* gpu, void* stream, void* function, const rt_launch* shape) except? -1 nogil:
    cdef Scope scope
    return enter(gpu, &scope) or leave(
        &scope,
        cu.cuLaunchKernel(
            <cu.CUfunction>function, shape.grid[0], shape.grid[1], shape.grid[2], shape.block[0],
            shape.block[1], shape.block[2], shape.shared_bytes, <cu.CUstream>stream, shape.arguments, NULL,
        ),
        "cuLaunchKernel",
    )


# Modules

cdef int module_load(
    void* gpu, const void* image, uint64_t nbytes, void** module, char* log,
) except? -1 nogil:
    cdef Scope scope
    cdef cu.CUjit_option[2] options = [cu.CU_JIT_ERROR_LOG_BUFFER, cu.CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES]
    cdef (void*)[2] values = [<void*>log, <void*><size_t>RT_TEXT_SIZE]
    return enter_relaxed(gpu, &scope) or leave(
        &scope, cu.cuModuleLoadDataEx(<cu.CUmodule*>module, image, 2, options, values), "cuModuleLoadDataEx")


cdef int module_unload(void* gpu, void* module) except? -1 nogil:
    cdef Scope scope
    return enter_relaxed(gpu, &scope) or leave(
        &scope, cu.cuModuleUnload(<cu.CUmodule>module), "cuModuleUnload")


cdef int module_symbols(
    void* gpu, void* module, void* visitor, int (*visit)(void*, const char*) except? -1 nogil,
) except? -1 nogil:
    cdef Scope scope
    cdef unsigned int index, count = 0
    cdef vector[cu.CUfunction] functions
    cdef vector[const char*] symbols
    cdef int status = enter_relaxed(gpu, &scope)
    if status != RT_OK:
        return status
    status = named(cu.cuModuleGetFunctionCount(&count, <cu.CUmodule>module), "cuModuleGetFunctionCount")
    functions.resize(count)
    symbols.resize(count)
    if status == RT_OK and count:
        status = named(
            cu.cuModuleEnumerateFunctions(functions.data(), count, <cu.CUmodule>module),
            "cuModuleEnumerateFunctions",
        )
    for index in range(count):
        status = status or named(cu.cuFuncGetName(&symbols[index], functions[index]), "cuFuncGetName")
    leave(&scope, status, NULL)
    for index in range(count):
        status = status or visit(visitor, symbols[index])
    return status


cdef int function_attribute(void* function, cu.CUfunction_attribute which, uint32_t* value) except? -1 nogil:
    return named(cu.cuFuncGetAttribute(<int*>value, which, <cu.CUfunction>function), "cuFuncGetAttribute")


cdef int module_function(
    void* gpu, void* module, const char* symbol, void** function, rt_function_info* info,
) except? -1 nogil:
    # Loading is lazy, and a load inside the first launch could wait behind blocked work.
    cdef Scope scope
    cdef int status = enter_relaxed(gpu, &scope)
    if status != RT_OK:
        return status
    status = (
        named(
            cu.cuModuleGetFunction(<cu.CUfunction*>function, <cu.CUmodule>module, symbol),
            "cuModuleGetFunction",
        )
        or named(cu.cuFuncLoad(<cu.CUfunction>function[0]), "cuFuncLoad")
        or function_attribute(
            function[0], cu.CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK, &info.max_threads_per_block)
        or function_attribute(function[0], cu.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, &info.static_shared_bytes)
        or function_attribute(
            function[0], cu.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, &info.max_dynamic_shared_bytes)
        or function_attribute(function[0], cu.CU_FUNC_ATTRIBUTE_NUM_REGS, &info.registers)
        or function_attribute(function[0], cu.CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES, &info.local_bytes)
        or function_attribute(function[0], cu.CU_FUNC_ATTRIBUTE_CONST_SIZE_BYTES, &info.constant_bytes)
    )
    return leave(&scope, status, NULL)


cdef int module_variable(
    void* gpu, void* module, const char* symbol, uint64_t* pointer, uint64_t* nbytes,
) except? -1 nogil:
    cdef Scope scope
    return enter_relaxed(gpu, &scope) or leave(
        &scope,
        cu.cuModuleGetGlobal(<cu.CUdeviceptr*>pointer, <size_t*>nbytes, <cu.CUmodule>module, symbol),
        "cuModuleGetGlobal",
    )


cdef int function_parameter(void* gpu, void* function, uint32_t index, uint64_t* nbytes) except? -1 nogil:
    # Before CUDA 13.2 the only way to learn the count is to ask past the end.
    cdef Scope scope
    cdef size_t offset
    cdef int status = enter_relaxed(gpu, &scope) or leave(
        &scope,
        cu.cuFuncGetParamInfo(<cu.CUfunction>function, index, &offset, <size_t*>nbytes),
        "cuFuncGetParamInfo",
    )
    return RT_NOT_FOUND if status == RT_INVALID_VALUE else status


cdef int function_allow_shared(void* gpu, void* function, uint32_t nbytes) except? -1 nogil:
    cdef Scope scope
    return enter_relaxed(gpu, &scope) or leave(
        &scope,
        cu.cuFuncSetAttribute(
            <cu.CUfunction>function, cu.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, nbytes),
        "cuFuncSetAttribute",
    )


cdef int function_block_size(
    void* gpu, void* function, uint32_t shared_bytes, uint32_t limit, uint32_t* block, uint32_t* min_grid,
) except? -1 nogil:
    cdef Scope scope
    return enter_relaxed(gpu, &scope) or leave(
        &scope,
        cu.cuOccupancyMaxPotentialBlockSize(
            <int*>min_grid, <int*>block, <cu.CUfunction>function, NULL, shared_bytes, limit),
        "cuOccupancyMaxPotentialBlockSize",
    )


# Graphs

cdef int capture_begin(void* gpu, void* stream, int mode) except? -1 nogil:
    cdef Scope scope
    return enter(gpu, &scope) or leave(
        &scope,
        cu.cuStreamBeginCapture(<cu.CUstream>stream, <cu.CUstreamCaptureMode>mode),
        "cuStreamBeginCapture",
    )


cdef int capture_end(void* gpu, void* stream, void** graph) except? -1 nogil:
    cdef Scope scope
    return enter(gpu, &scope) or leave(
        &scope, cu.cuStreamEndCapture(<cu.CUstream>stream, <cu.CUgraph*>graph), "cuStreamEndCapture")


cdef int capture_info(void* gpu, void* stream, int* state, uint64_t* id, cu.CUgraph* graph) except? -1 nogil:
    cdef Scope scope
    cdef cu.CUstreamCaptureStatus found = cu.CU_STREAM_CAPTURE_STATUS_NONE
    cdef int status = enter(gpu, &scope) or leave(
        &scope,
        cu.cuStreamGetCaptureInfo(<cu.CUstream>stream, &found, <cu.cuuint64_t*>id, graph, NULL, NULL, NULL),
        "cuStreamGetCaptureInfo",
    )
    state[0] = found
    return status


cdef int capture_find(void* gpu, void* stream, int* active, uint64_t* id) except? -1 nogil:
    return capture_info(gpu, stream, active, id, NULL)


cdef int capture_attach(void* gpu, void* stream, rt_host_function release, void* argument) except? -1 nogil:
    cdef Scope scope
    cdef int state
    cdef cu.CUgraph graph = NULL
    cdef cu.CUuserObject token
    cdef int status = capture_info(gpu, stream, &state, NULL, &graph)
    if status == RT_OK and state != cu.CU_STREAM_CAPTURE_STATUS_ACTIVE:
        status = named(cu.CUDA_ERROR_STREAM_CAPTURE_INVALIDATED, "cuStreamGetCaptureInfo")
    status = status or enter_relaxed(gpu, &scope)
    if status != RT_OK:
        release(argument)
        return status
    status = cu.cuUserObjectCreate(
        &token, argument, <cu.CUhostFn>release, 1, cu.CU_USER_OBJECT_NO_DESTRUCTOR_SYNC)
    if status != RT_OK:
        release(argument)
        return leave(&scope, status, "cuUserObjectCreate")
    status = cu.cuGraphRetainUserObject(graph, token, 1, cu.CU_GRAPH_USER_OBJECT_MOVE)
    if status != RT_OK:
        cu.cuUserObjectRelease(token, 1)
    return leave(&scope, status, "cuGraphRetainUserObject")


cdef int graph_destroy(void* gpu, void* graph) except? -1 nogil:
    cdef Scope scope
    return enter_relaxed(gpu, &scope) or leave(&scope, cu.cuGraphDestroy(<cu.CUgraph>graph), "cuGraphDestroy")


cdef int visit_nodes(cu.CUgraph graph, const rt_graph_visitor* visitor) except? -1 nogil:
    cdef size_t index, count = 0
    cdef vector[cu.CUgraphNode] nodes
    cdef cu.CUgraphNodeType kind = cu.CU_GRAPH_NODE_TYPE_EMPTY
    cdef cu.CUDA_KERNEL_NODE_PARAMS kernel
    cdef int status = named(cu.cuGraphGetNodes(graph, NULL, &count), "cuGraphGetNodes")
    if status != RT_OK or count == 0:
        return status
    nodes.resize(count)
    status = named(cu.cuGraphGetNodes(graph, nodes.data(), &count), "cuGraphGetNodes")
    for index in range(count):
        memset(&kernel, 0, sizeof(kernel))
        status = status or named(cu.cuGraphNodeGetType(nodes[index], &kind), "cuGraphNodeGetType")
        if status == RT_OK and <int>kind == RT_NODE_KERNEL:
            status = named(cu.cuGraphKernelNodeGetParams(nodes[index], &kernel), "cuGraphKernelNodeGetParams")
        status = status or visitor.node(visitor.self, nodes[index], kind, kernel.func)
    return status


cdef int visit_edges(cu.CUgraph graph, const rt_graph_visitor* visitor) except? -1 nogil:
    cdef size_t index, count = 0
    cdef vector[cu.CUgraphNode] sources, targets
    cdef vector[cu.CUgraphEdgeData] details
    cdef int status = named(cu.cuGraphGetEdges(graph, NULL, NULL, NULL, &count), "cuGraphGetEdges")
    if status != RT_OK or count == 0:
        return status
    sources.resize(count)
    targets.resize(count)
    details.resize(count)
    status = named(
        cu.cuGraphGetEdges(graph, sources.data(), targets.data(), details.data(), &count), "cuGraphGetEdges")
    for index in range(count):
        status = status or visitor.edge(visitor.self, sources[index], targets[index])
    return status


cdef int graph_visit(void* gpu, void* graph, const rt_graph_visitor* visitor) except? -1 nogil:
    cdef Scope scope
    cdef int status = enter_relaxed(gpu, &scope)
    if status != RT_OK:
        return status
    try:
        return visit_nodes(<cu.CUgraph>graph, visitor) or visit_edges(<cu.CUgraph>graph, visitor)
    finally:
        leave(&scope, RT_OK, "")


cdef const char* instantiate_reason(cu.CUgraphInstantiateResult result) noexcept nogil:
    if result == cu.CUDA_GRAPH_INSTANTIATE_INVALID_STRUCTURE:
        return "the graph's structure is invalid, as with a cycle"
    if result == cu.CUDA_GRAPH_INSTANTIATE_NODE_OPERATION_NOT_SUPPORTED:
        return "a node's operation is not supported"
    if result == cu.CUDA_GRAPH_INSTANTIATE_MULTIPLE_CTXS_NOT_SUPPORTED:
        return "the nodes belong to different contexts"
    return NULL


cdef int graph_instantiate(
    void* gpu, void* graph, void** executable, rt_graph_refusal* refusal,
) except? -1 nogil:
    cdef Scope scope
    cdef cu.CUDA_GRAPH_INSTANTIATE_PARAMS options
    memset(&options, 0, sizeof(options))
    cdef int status = enter_relaxed(gpu, &scope) or leave(
        &scope,
        cu.cuGraphInstantiateWithParams(<cu.CUgraphExec*>executable, <cu.CUgraph>graph, &options),
        "cuGraphInstantiateWithParams",
    )
    refusal.node = options.hErrNode_out
    refusal.reason = instantiate_reason(options.result_out)
    return status


cdef int executable_destroy(void* gpu, void* executable) except? -1 nogil:
    cdef Scope scope
    return enter_relaxed(gpu, &scope) or leave(
        &scope, cu.cuGraphExecDestroy(<cu.CUgraphExec>executable), "cuGraphExecDestroy")


cdef const char* update_reason(cu.CUgraphExecUpdateResult result) noexcept nogil:
    if result == cu.CU_GRAPH_EXEC_UPDATE_ERROR_TOPOLOGY_CHANGED:
        return "the topology changed"
    if result == cu.CU_GRAPH_EXEC_UPDATE_ERROR_NODE_TYPE_CHANGED:
        return "a node's kind changed"
    if result in (
        cu.CU_GRAPH_EXEC_UPDATE_ERROR_FUNCTION_CHANGED,
        cu.CU_GRAPH_EXEC_UPDATE_ERROR_UNSUPPORTED_FUNCTION_CHANGE,
    ):
        return "a node's kernel changed in a way that cannot be applied"
    if result == cu.CU_GRAPH_EXEC_UPDATE_ERROR_PARAMETERS_CHANGED:
        return "a node's parameters changed in a way that cannot be applied"
    if result == cu.CU_GRAPH_EXEC_UPDATE_ERROR_ATTRIBUTES_CHANGED:
        return "a node's attributes changed in a way that cannot be applied"
    if result == cu.CU_GRAPH_EXEC_UPDATE_ERROR_NOT_SUPPORTED:
        return "a node cannot be updated"
    return NULL


cdef int executable_update(
    void* gpu, void* executable, void* graph, rt_graph_refusal* refusal,
) except? -1 nogil:
    cdef Scope scope
    cdef cu.CUgraphExecUpdateResultInfo outcome
    memset(&outcome, 0, sizeof(outcome))
    cdef int status = enter_relaxed(gpu, &scope) or leave(
        &scope,
        cu.cuGraphExecUpdate(<cu.CUgraphExec>executable, <cu.CUgraph>graph, &outcome),
        "cuGraphExecUpdate",
    )
    refusal.node = outcome.errorNode
    refusal.reason = update_reason(outcome.result)
    return status


cdef int executable_upload(void* gpu, void* stream, void* executable) except? -1 nogil:
    cdef Scope scope
    return enter_relaxed(gpu, &scope) or leave(
        &scope, cu.cuGraphUpload(<cu.CUgraphExec>executable, <cu.CUstream>stream), "cuGraphUpload")


cdef int executable_launch(void* gpu, void* stream, void* executable) except? -1 nogil:
    cdef Scope scope
    return enter(gpu, &scope) or leave(
        &scope, cu.cuGraphLaunch(<cu.CUgraphExec>executable, <cu.CUstream>stream), "cuGraphLaunch")


cdef rt_backend table = rt_backend(
    size=sizeof(rt_backend), abi=RT_BACKEND_ABI, traits=RT_FAULT_ENDS_DEVICE, explain=explain,
    device_count=device_count, device_open=device_open, device_memory=device_memory,
    device_get_flags=device_get_flags, device_set_flags=device_set_flags, device_push=device_push,
    device_pop=device_pop, device_synchronize=device_synchronize, device_adopt_thread=device_adopt_thread,
    allocate=allocate, free=free_device, allocate_pinned=allocate_pinned, free_pinned=free_pinned,
    allocate_ordered=allocate_ordered, free_ordered=free_ordered, trim_ordered=trim_ordered,
    stream_create=stream_create, stream_destroy=stream_destroy, stream_query=stream_query,
    stream_wait=stream_wait, stream_recover=NULL,
    event_create=event_create, event_destroy=event_destroy, event_record=event_record,
    event_query=event_query, event_elapsed=event_elapsed,
    copy=copy, copy_peer=copy_peer, fill=fill, call=call, parallel=NULL,
    module_load=module_load, module_unload=module_unload, module_symbols=module_symbols,
    module_function=module_function, module_variable=module_variable, function_parameter=function_parameter,
    function_allow_shared=function_allow_shared, function_block_size=function_block_size, launch=launch,
    capture_begin=capture_begin, capture_end=capture_end, capture_find=capture_find,
    capture_attach=capture_attach, graph_destroy=graph_destroy, graph_visit=graph_visit,
    graph_instantiate=graph_instantiate, executable_destroy=executable_destroy,
    executable_update=executable_update, executable_upload=executable_upload,
    executable_launch=executable_launch,
    event_notify=event_notify, stream_inspect=stream_inspect, pointer_inspect=pointer_inspect,
    graph_clone=graph_clone,
)


def backend() -> object:
    """The capsule of this backend's table."""
    return PyCapsule_New(&table, RT_BACKEND_CAPSULE, NULL)
