"""The CUDA backend: backend.h over the driver API. Memory, streams, events and work are here."""

from cpython.pycapsule cimport PyCapsule_New
from libc.stdint cimport uint8_t, uint16_t, uint32_t, uint64_t
from libc.stdio cimport fflush, stdout
from libc.string cimport memcpy

cimport cuda.bindings.cydriver as cu

from rtcore._native._backend cimport (
    RT_BACKEND_ABI, RT_BACKEND_CAPSULE, RT_EVENT_BLOCKING, RT_EVENT_TIMING, RT_FAULT_ENDS_DEVICE,
    RT_NOT_FOUND, RT_NOT_READY, RT_NOT_SUPPORTED, RT_OK, rt_backend, rt_host_function, rt_pointer_info,
    rt_stream_options,
)

include "devices.pxi"
include "copies.pxi"
include "graphs.pxi"
include "modules.pxi"
include "launches.pxi"
include "strided.pxi"
include "pool.pxi"


# Memory

cdef int allocate(void* gpu, uint64_t nbytes, uint64_t* pointer) except? -1 nogil:
    cdef ContextScope scope
    return enter_relaxed(gpu, &scope) or leave(
        &scope, cu.cuMemAlloc(<cu.CUdeviceptr*>pointer, nbytes), "cuMemAlloc")


cdef int free_device(void* gpu, uint64_t pointer) except? -1 nogil:
    cdef ContextScope scope
    return enter_relaxed(gpu, &scope) or leave(&scope, cu.cuMemFree(pointer), "cuMemFree")


cdef int allocate_pinned(void* gpu, uint64_t nbytes, uint64_t* pointer) except? -1 nogil:
    # With unified addressing, kernels reach this memory through the host pointer.
    cdef ContextScope scope
    cdef unsigned int flags = cu.CU_MEMHOSTALLOC_PORTABLE | cu.CU_MEMHOSTALLOC_DEVICEMAP
    return enter_relaxed(gpu, &scope) or leave(
        &scope, cu.cuMemHostAlloc(<void**>pointer, nbytes, flags), "cuMemHostAlloc")


cdef int free_pinned(void* gpu, uint64_t pointer) except? -1 nogil:
    cdef ContextScope scope
    return enter_relaxed(gpu, &scope) or leave(&scope, cu.cuMemFreeHost(<void*>pointer), "cuMemFreeHost")


cdef int register_at_same_address(Gpu* gpu, void* pointer, uint64_t nbytes, bint read_only) except? -1 nogil:
    cdef unsigned int flags = cu.CU_MEMHOSTREGISTER_PORTABLE | cu.CU_MEMHOSTREGISTER_DEVICEMAP
    cdef uint32_t has_flag = 0
    cdef cu.CUdeviceptr mapped = 0
    cdef int status = RT_OK
    if read_only:
        # A GPU that lacks the flag can still lock pages that the process may write.
        status = attribute(gpu.device, cu.CU_DEVICE_ATTRIBUTE_READ_ONLY_HOST_REGISTER_SUPPORTED, &has_flag)
        flags |= cu.CU_MEMHOSTREGISTER_READ_ONLY if has_flag else 0
    status = status or checked(cu.cuMemHostRegister(pointer, nbytes, flags), "cuMemHostRegister")
    if status != RT_OK:
        return status
    status = cu.cuMemHostGetDevicePointer(&mapped, pointer, 0)
    if status == RT_OK and mapped != <cu.CUdeviceptr>pointer:
        status = RT_NOT_SUPPORTED
    if status != RT_OK:
        cu.cuMemHostUnregister(pointer)
    return checked(status, "cuMemHostGetDevicePointer")


cdef int host_register(void* gpu, uint64_t pointer, uint64_t nbytes, int read_only) except? -1 nogil:
    cdef ContextScope scope
    return enter_relaxed(gpu, &scope) or leave(
        &scope, register_at_same_address(<Gpu*>gpu, <void*>pointer, nbytes, read_only), NULL)


cdef int host_unregister(void* gpu, uint64_t pointer) except? -1 nogil:
    cdef ContextScope scope
    return enter_relaxed(gpu, &scope) or leave(
        &scope, cu.cuMemHostUnregister(<void*>pointer), "cuMemHostUnregister")


# Streams and events

cdef int stream_create(void* gpu, rt_stream_options* options, void** stream) except? -1 nogil:
    cdef ContextScope scope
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
    cdef ContextScope scope
    cdef int status = enter_relaxed(gpu, &scope)
    if status != RT_OK:
        return status
    # The pool can trim what was freed on this stream only after a synchronise has seen it.
    if pool_of(gpu) != NULL:
        status = checked(cu.cuStreamQuery(<cu.CUstream>stream), "cuStreamQuery")
        status = status or checked(cu.cuStreamSynchronize(<cu.CUstream>stream), "cuStreamSynchronize")
    if status == RT_NOT_READY:
        status = RT_OK
    return leave(&scope, checked(cu.cuStreamDestroy(<cu.CUstream>stream), "cuStreamDestroy") or status, NULL)


cdef int stream_query(void* gpu, void* stream, uint64_t timeout_ns) except? -1 nogil:
    cdef ContextScope scope
    return enter_relaxed(gpu, &scope) or leave(&scope, cu.cuStreamQuery(<cu.CUstream>stream), "cuStreamQuery")


cdef int stream_wait(void* gpu, void* stream, void* event) except? -1 nogil:
    cdef ContextScope scope
    return enter(gpu, &scope) or leave(
        &scope, cu.cuStreamWaitEvent(<cu.CUstream>stream, <cu.CUevent>event, 0), "cuStreamWaitEvent")


cdef int event_create(void* gpu, uint32_t flags, void** event) except? -1 nogil:
    cdef ContextScope scope
    cdef unsigned int driver_flags = 0
    if not flags & RT_EVENT_TIMING:
        driver_flags |= cu.CU_EVENT_DISABLE_TIMING
    if flags & RT_EVENT_BLOCKING:
        driver_flags |= cu.CU_EVENT_BLOCKING_SYNC
    return enter_relaxed(gpu, &scope) or leave(
        &scope, cu.cuEventCreate(<cu.CUevent*>event, driver_flags), "cuEventCreate")


cdef int event_destroy(void* gpu, void* event) except? -1 nogil:
    cdef ContextScope scope
    return enter_relaxed(gpu, &scope) or leave(&scope, cu.cuEventDestroy(<cu.CUevent>event), "cuEventDestroy")


cdef int record_in_context(cu.CUstream stream, cu.CUevent event) except? -1 nogil:
    cdef cu.CUgreenCtx green = NULL
    cdef int status = checked(cu.cuEventRecord(event, stream), "cuEventRecord")
    if status != cu.CUDA_ERROR_INVALID_HANDLE:
        return status
    # Only this call, which covers all its streams, is promised to take our event in a green context.
    if cu.cuStreamGetGreenCtx(stream, &green) != cu.CUDA_SUCCESS or green == NULL:
        return status
    return checked(cu.cuGreenCtxRecordEvent(green, event), "cuGreenCtxRecordEvent")


cdef int event_record(void* gpu, void* stream, void* event) except? -1 nogil:
    # Only a special stream is looked up in the current context. A driver that wants one anyway says so.
    cdef ContextScope scope
    cdef int status = cu.CUDA_ERROR_INVALID_CONTEXT
    if <size_t>stream > <size_t>cu.CU_STREAM_PER_THREAD:
        status = cu.cuEventRecord(<cu.CUevent>event, <cu.CUstream>stream)
    if status != cu.CUDA_ERROR_INVALID_CONTEXT and status != cu.CUDA_ERROR_INVALID_HANDLE:
        return checked(status, "cuEventRecord")
    return enter(gpu, &scope) or leave(
        &scope, record_in_context(<cu.CUstream>stream, <cu.CUevent>event), NULL)


cdef int event_query(void* gpu, void* event, uint64_t timeout_ns) except? -1 nogil:
    cdef ContextScope scope
    return enter_relaxed(gpu, &scope) or leave(&scope, cu.cuEventQuery(<cu.CUevent>event), "cuEventQuery")


cdef int event_elapsed(void* gpu, void* start, void* end, double* milliseconds) except? -1 nogil:
    cdef ContextScope scope
    cdef float elapsed = 0
    # The events name their context, so ours is made current only if the driver refuses without it.
    scope.pushed = scope.relaxed = False
    cdef int status = relax(&scope) or leave(
        &scope, cu.cuEventElapsedTime(&elapsed, <cu.CUevent>start, <cu.CUevent>end), "cuEventElapsedTime")
    if status in (
        cu.CUDA_ERROR_INVALID_CONTEXT, cu.CUDA_ERROR_CONTEXT_IS_DESTROYED, cu.CUDA_ERROR_INVALID_HANDLE,
    ):
        status = enter_relaxed(gpu, &scope) or leave(
            &scope, cu.cuEventElapsedTime(&elapsed, <cu.CUevent>start, <cu.CUevent>end), "cuEventElapsedTime")
    milliseconds[0] = elapsed
    return status


# What only a synchronise call does

cdef int device_synchronize(void* gpu) except? -1 nogil:
    cdef ContextScope scope
    return enter_relaxed(gpu, &scope) or leave(
        &scope, checked(cu.cuCtxSynchronize(), "cuCtxSynchronize") or trim_unused(<Gpu*>gpu), NULL)


cdef int event_synchronize(void* gpu, void* event) except? -1 nogil:
    cdef ContextScope scope
    return enter_relaxed(gpu, &scope) or leave(
        &scope, cu.cuEventSynchronize(<cu.CUevent>event), "cuEventSynchronize")


cdef int synchronize_idle_stream(Gpu* gpu) except? -1 nogil:
    cdef cu.CUstream stream = NULL
    cdef int status
    if load_handle(&gpu.idle_stream) == NULL:
        status = checked(cu.cuStreamCreate(&stream, cu.CU_STREAM_NON_BLOCKING), "cuStreamCreate")
        if status != RT_OK:
            return status
        if not compare_and_swap_handle(<void**>&gpu.idle_stream, NULL, stream):
            cu.cuStreamDestroy(stream)
    return checked(cu.cuStreamSynchronize(<cu.CUstream>load_handle(&gpu.idle_stream)), "cuStreamSynchronize")


cdef int device_flush(void* gpu, int foreign_work) except? -1 nogil:
    cdef ContextScope scope
    if not (foreign_work or load_flag(&(<Gpu*>gpu).may_print)):
        return RT_OK
    cdef int status = enter_relaxed(gpu, &scope) or leave(&scope, synchronize_idle_stream(<Gpu*>gpu), NULL)
    fflush(stdout)  # the driver prints through the C library's buffer
    return status


# Other libraries' objects

cdef int stream_inspect(void* gpu, void* stream, int* priority, uint32_t* flags) except? -1 nogil:
    cdef ContextScope scope
    # For a green context's stream, this version of the call gives the primary context.
    cdef cu.CUcontext context = NULL
    cdef cu.CUgreenCtx green = NULL
    cdef int status = enter_relaxed(gpu, &scope) or leave(
        &scope,
        checked(cu.cuStreamGetCtx_v2(<cu.CUstream>stream, &context, &green), "cuStreamGetCtx")
        or checked(cu.cuStreamGetPriority(<cu.CUstream>stream, priority), "cuStreamGetPriority")
        or checked(cu.cuStreamGetFlags(<cu.CUstream>stream, flags), "cuStreamGetFlags"),
        NULL,
    )
    return RT_NOT_FOUND if status == RT_OK and context != (<Gpu*>gpu).context else status


cdef int pointer_inspect(void* gpu, uint64_t pointer, rt_pointer_info* info) except? -1 nogil:
    cdef ContextScope scope
    cdef unsigned int memory_type = 0
    cdef cu.CUpointer_attribute[2] wanted = [
        cu.CU_POINTER_ATTRIBUTE_MEMORY_TYPE, cu.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL]
    cdef (void*)[2] values = [<void*>&memory_type, <void*>&info.device_index]
    cdef int status = enter_relaxed(gpu, &scope) or leave(
        &scope, cu.cuPointerGetAttributes(2, wanted, values, pointer), "cuPointerGetAttributes")
    info.on_host = memory_type == cu.CU_MEMORYTYPE_HOST
    return RT_NOT_FOUND if status == RT_OK and memory_type == 0 else status


# Work

cdef int fill_columns(
    cu.CUstream stream, uint64_t target, const uint8_t* pattern, uint32_t size, uint64_t count,
) except? -1 nogil:
    """The driver's widest pattern has four bytes, so a wider one is set a column at a time."""
    cdef uint32_t word, column = 0
    cdef int status = RT_OK
    cdef bint by_words = (size | target) % 4 == 0
    while column < size and status == RT_OK:
        if by_words:
            memcpy(&word, pattern + column, 4)
            status = checked(
                cu.cuMemsetD2D32Async(target + column, size, word, 1, count, stream), "cuMemsetD2D32Async")
        else:
            status = checked(
                cu.cuMemsetD2D8Async(target + column, size, pattern[column], 1, count, stream),
                "cuMemsetD2D8Async",
            )
        column += 4 if by_words else 1
    return status


cdef int fill(
    void* gpu, void* stream, uint64_t target, const void* pattern, uint32_t size, uint64_t count,
) except? -1 nogil:
    cdef ContextScope scope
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
    status = fill_columns(queue, target, <const uint8_t*>pattern, size, count)
    return leave(&scope, status, NULL)


cdef int call(void* gpu, void* stream, rt_host_function function, void* argument) except? -1 nogil:
    cdef ContextScope scope
    return enter(gpu, &scope) or leave(
        &scope, cu.cuLaunchHostFunc(<cu.CUstream>stream, <cu.CUhostFn>function, argument), "cuLaunchHostFunc")


cdef void add_own_slots(rt_backend* table) noexcept:
    table.allocate = allocate
    table.free = free_device
    table.allocate_pinned = allocate_pinned
    table.free_pinned = free_pinned
    table.host_register = host_register
    table.host_unregister = host_unregister
    table.stream_create = stream_create
    table.stream_destroy = stream_destroy
    table.stream_query = stream_query
    table.stream_wait = stream_wait
    table.event_create = event_create
    table.event_destroy = event_destroy
    table.event_record = event_record
    table.event_query = event_query
    table.event_elapsed = event_elapsed
    table.fill = fill
    table.call = call
    table.device_synchronize = device_synchronize
    table.event_synchronize = event_synchronize
    table.device_flush = device_flush
    table.stream_inspect = stream_inspect
    table.pointer_inspect = pointer_inspect


cdef rt_backend table
table.size, table.abi, table.traits = sizeof(rt_backend), RT_BACKEND_ABI, RT_FAULT_ENDS_DEVICE
add_own_slots(&table)
add_device_slots(&table)
add_pool_slots(&table)
add_copy_slots(&table)
add_module_slots(&table)
add_launch_slots(&table)
add_strided_slots(&table)
add_graph_slots(&table)


def backend() -> object:
    """The capsule of this backend's table."""
    return PyCapsule_New(&table, RT_BACKEND_CAPSULE, NULL)
