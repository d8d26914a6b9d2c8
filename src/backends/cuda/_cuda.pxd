cimport cuda.bindings.cydriver as cu
from libc.stdint cimport uint32_t, uint64_t

from rtcore._native._backend cimport RT_DEINITIALIZED, RT_OK, rt_backend, rt_host_function, rt_status_is_fatal


# devices.pxi

# Callers may hold the GIL, so shared state is kept with atomics, and no lock is held across a driver call.
cdef extern from * nogil:
    """
    #define rt_load(place) __atomic_load_n(place, __ATOMIC_ACQUIRE)
    #define rt_store(place, value) __atomic_store_n(place, value, __ATOMIC_RELEASE)
    #define rt_set_bits(place, bits) __atomic_fetch_or(place, bits, __ATOMIC_ACQ_REL)
    #define rt_add(place, amount) __atomic_fetch_add(place, amount, __ATOMIC_ACQ_REL)
    #define rt_compare_and_swap(place, expected, value) __sync_bool_compare_and_swap(place, expected, value)
    """
    bint load_flag "rt_load"(bint* place)
    uint64_t load_number "rt_load"(uint64_t* place)
    void* load_handle "rt_load"(void* place)
    void store_flag "rt_store"(bint* place, bint value)
    void store_number "rt_store"(uint64_t* place, uint64_t value)
    void set_bits "rt_set_bits"(uint64_t* place, uint64_t bits)
    void add_number "rt_add"(uint64_t* place, long amount)
    bint compare_and_swap "rt_compare_and_swap"(uint64_t* place, uint64_t expected, uint64_t value)
    bint compare_and_swap_handle "rt_compare_and_swap"(void** place, void* expected, void* value)


cdef struct StridedKernels:
    cu.CUfunction copy, fill  # NULL if the driver would not load them


cdef struct Gpu:
    cu.CUdevice device
    cu.CUcontext context
    uint32_t multiprocessors, max_pitch, features
    StridedKernels* strided_kernels  # NULL until their first use
    cu.CUmemoryPool pool  # NULL until its first use
    bint pool_is_shared  # another GPU may have been given access to it
    uint64_t next_trim_ns, trim_period_ns
    uint64_t trimmed_to  # what the last periodic trim left; 0 if it gave nothing back
    uint64_t peers_tried  # a bit for each GPU to which access has been asked for
    bint may_print
    cu.CUstream idle_stream  # never gets work; NULL until its first use
    Gpu* next


cdef struct ContextScope:
    bint pushed
    bint relaxed
    cu.CUstreamCaptureMode mode


cdef void add_device_slots(rt_backend* table) noexcept
cdef void record_failed_call(const char* call) noexcept nogil
cdef Gpu* open_gpus() noexcept nogil


cdef inline cu.CUmemoryPool pool_of(void* gpu) noexcept nogil:
    return <cu.CUmemoryPool>load_handle(&(<Gpu*>gpu).pool)


cdef inline StridedKernels* strided_kernels_of(void* gpu) noexcept nogil:
    return <StridedKernels*>load_handle(&(<Gpu*>gpu).strided_kernels)


cdef inline int only_if_fatal(int status) noexcept nogil:
    """For a call that rtcore can do without: its status if no later call could succeed, or else RT_OK."""
    return status if status == RT_DEINITIALIZED or rt_status_is_fatal(status) else RT_OK


cdef inline int checked(int status, const char* call) noexcept nogil:
    if status != RT_OK:
        record_failed_call(call)
    return status


cdef inline int enter(void* gpu, ContextScope* scope) except? -1 nogil:
    """Makes the context current. A thread with none keeps ours; any other is put back by `leave`."""
    cdef cu.CUcontext current = NULL, ours = (<Gpu*>gpu).context
    cdef int status = checked(cu.cuCtxGetCurrent(&current), "cuCtxGetCurrent")
    scope.pushed = scope.relaxed = False
    if status != RT_OK or current == ours:
        return status
    if current == NULL:
        return checked(cu.cuCtxSetCurrent(ours), "cuCtxSetCurrent")
    status = checked(cu.cuCtxPushCurrent(ours), "cuCtxPushCurrent")
    scope.pushed = status == RT_OK
    return status


cdef inline int enter_relaxed(void* gpu, ContextScope* scope) except? -1 nogil:
    """As `enter`, for calls that would otherwise invalidate a capture on this or another thread."""
    return enter(gpu, scope) or relax(scope)


cdef inline int relax(ContextScope* scope) except? -1 nogil:
    scope.mode = cu.CU_STREAM_CAPTURE_MODE_RELAXED
    cdef int status = cu.cuThreadExchangeStreamCaptureMode(&scope.mode)
    if status != RT_OK:
        return leave(scope, status, "cuThreadExchangeStreamCaptureMode")
    scope.relaxed = True
    return RT_OK


cdef inline int leave(ContextScope* scope, int status, const char* call) except? -1 nogil:
    # The call's own status is what counts: it may have queued work or made a handle.
    cdef cu.CUcontext popped
    if scope.relaxed:
        cu.cuThreadExchangeStreamCaptureMode(&scope.mode)
    if scope.pushed:
        cu.cuCtxPopCurrent(&popped)
    return status if call == NULL else checked(status, call)


# copies.pxi

cdef void add_copy_slots(rt_backend* table) noexcept


# graphs.pxi

cdef void add_graph_slots(rt_backend* table) noexcept
cdef int is_capturing(void* gpu, cu.CUstream stream, bint* capturing) except? -1 nogil
cdef int capture_attach(void* gpu, void* stream, rt_host_function release, void* argument) except? -1 nogil


# launches.pxi

cdef void add_launch_slots(rt_backend* table) noexcept


# modules.pxi

cdef void add_module_slots(rt_backend* table) noexcept


# pool.pxi

cdef void add_pool_slots(rt_backend* table) noexcept
cdef int trim_unused(Gpu* gpu) except? -1 nogil


# strided.pxi

cdef void add_strided_slots(rt_backend* table) noexcept
