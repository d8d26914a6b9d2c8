"""The CUDA backend's stream-ordered memory, which comes from a pool of its own on each device."""

from libc.stdint cimport UINT64_MAX, uint64_t
from libc.string cimport memset
from posix.time cimport CLOCK_MONOTONIC, clock_gettime, timespec

cimport cuda.bindings.cydriver as cu

from rtcore._native._backend cimport RT_NOT_SUPPORTED, RT_OK, rt_backend

cdef uint64_t ALWAYS_KEPT_BYTES = 256 << 20
cdef uint64_t FIRST_TRIM_PERIOD_NS = 1_000_000_000
cdef uint64_t LONGEST_TRIM_PERIOD_NS = 64 * FIRST_TRIM_PERIOD_NS


cdef uint64_t now_ns() noexcept nogil:
    cdef timespec now
    clock_gettime(CLOCK_MONOTONIC, &now)
    return <uint64_t>now.tv_sec * 1_000_000_000 + now.tv_nsec


cdef int create_pool(Gpu* gpu) except? -1 nogil:
    # The default pool's settings belong to every library in the process, so rtcore has its own.
    cdef cu.CUmemoryPool pool = NULL
    cdef cu.CUmemPoolProps properties
    # With any lower threshold, every synchronise would unmap a working set that is larger.
    cdef uint64_t threshold = UINT64_MAX
    memset(&properties, 0, sizeof(properties))
    properties.allocType = cu.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.location.type = cu.CU_MEM_LOCATION_TYPE_DEVICE
    properties.location.id = gpu.device
    cdef int status = checked(cu.cuMemPoolCreate(&pool, &properties), "cuMemPoolCreate")
    if status != RT_OK:
        return only_if_fatal(status) or RT_NOT_SUPPORTED
    status = checked(
        cu.cuMemPoolSetAttribute(pool, cu.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &threshold),
        "cuMemPoolSetAttribute",
    )
    if status != RT_OK or not compare_and_swap_handle(<void**>&gpu.pool, NULL, pool):
        cu.cuMemPoolDestroy(pool)
        return status
    gpu.trim_period_ns = FIRST_TRIM_PERIOD_NS
    store_number(&gpu.next_trim_ns, now_ns() + FIRST_TRIM_PERIOD_NS)
    return RT_OK


cdef int allocate_ordered(void* gpu, void* stream, uint64_t nbytes, uint64_t* pointer) except? -1 nogil:
    cdef ContextScope scope
    cdef int status = enter_relaxed(gpu, &scope)
    if status != RT_OK:
        return status
    if pool_of(gpu) == NULL:
        status = create_pool(<Gpu*>gpu)
    status = status or checked(
        cu.cuMemAllocFromPoolAsync(<cu.CUdeviceptr*>pointer, nbytes, pool_of(gpu), <cu.CUstream>stream),
        "cuMemAllocFromPoolAsync",
    )
    return leave(&scope, status, NULL)


cdef int free_ordered(void* gpu, void* stream, uint64_t pointer) except? -1 nogil:
    cdef ContextScope scope
    return enter_relaxed(gpu, &scope) or leave(
        &scope, cu.cuMemFreeAsync(pointer, <cu.CUstream>stream), "cuMemFreeAsync")


cdef int trim_ordered(void* gpu) except? -1 nogil:
    cdef ContextScope scope
    if pool_of(gpu) == NULL:
        return RT_OK
    return enter_relaxed(gpu, &scope) or leave(&scope, cu.cuMemPoolTrimTo(pool_of(gpu), 0), "cuMemPoolTrimTo")


cdef int read_attribute(Gpu* gpu, cu.CUmemPool_attribute which, uint64_t* value) except? -1 nogil:
    return checked(cu.cuMemPoolGetAttribute(gpu.pool, which, value), "cuMemPoolGetAttribute")


cdef int trim_to_peak(Gpu* gpu) except? -1 nogil:
    """Keeps a little more than the most that was in use since the last call."""
    cdef uint64_t peak = 0, reserved = 0, left = 0, zero = 0
    cdef int status = (
        read_attribute(gpu, cu.CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT, &reserved)
        or read_attribute(gpu, cu.CU_MEMPOOL_ATTR_USED_MEM_HIGH, &peak)
        or checked(
            cu.cuMemPoolSetAttribute(gpu.pool, cu.CU_MEMPOOL_ATTR_USED_MEM_HIGH, &zero),
            "cuMemPoolSetAttribute",
        )
    )
    if status != RT_OK:
        return status
    if 0 < gpu.trimmed_to < reserved:
        # What was given back was needed again, so the program's cycle is longer than the period.
        gpu.trim_period_ns = min(2 * gpu.trim_period_ns, LONGEST_TRIM_PERIOD_NS)
        gpu.trimmed_to = 0
    cdef uint64_t keep = max(ALWAYS_KEPT_BYTES, peak + peak // 4)
    if reserved <= keep:
        return RT_OK
    status = (
        checked(cu.cuMemPoolTrimTo(gpu.pool, keep), "cuMemPoolTrimTo")
        or read_attribute(gpu, cu.CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT, &left)
    )
    if status == RT_OK and left < reserved:
        gpu.trimmed_to = left
    return status


cdef int trim_unused(Gpu* gpu) except? -1 nogil:
    """Gives back what the pool has not needed for a whole period. The caller has used `enter_relaxed`."""
    # The time is 0 while there is no pool, and while another thread is here.
    cdef uint64_t due = load_number(&gpu.next_trim_ns)
    if due == 0 or now_ns() < due or not compare_and_swap(&gpu.next_trim_ns, due, 0):
        return RT_OK
    cdef int status = trim_to_peak(gpu)
    store_number(&gpu.next_trim_ns, now_ns() + gpu.trim_period_ns)
    return status


cdef void add_pool_slots(rt_backend* table) noexcept:
    table.allocate_ordered = allocate_ordered
    table.free_ordered = free_ordered
    table.trim_ordered = trim_ordered
