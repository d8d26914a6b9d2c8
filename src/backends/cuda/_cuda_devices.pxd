from libc.stdint cimport uint64_t

cimport cuda.bindings.cydriver as cu

from rtcore._backend cimport RT_OK, rt_backend


# A stream that only waits for events and reports them, so that a callback never stalls users' work.
cdef struct Courier:
    cu.CUstream stream
    uint64_t lane, order  # of its latest errand
    int errands
    Courier* next


cdef struct Gpu:
    cu.CUdevice device
    cu.CUcontext context
    cu.CUmemoryPool pool
    Courier* couriers


cdef struct Scope:
    bint pushed
    bint relaxed
    cu.CUstreamCaptureMode mode


cdef void add_device_slots(rt_backend* table) noexcept
cdef void note_failure(const char* call) noexcept nogil


cdef inline int named(int status, const char* call) noexcept nogil:
    if status != RT_OK:
        note_failure(call)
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
    return enter(gpu, scope) or relax(scope)


cdef inline int relax(Scope* scope) except? -1 nogil:
    scope.mode = cu.CU_STREAM_CAPTURE_MODE_RELAXED
    cdef int status = cu.cuThreadExchangeStreamCaptureMode(&scope.mode)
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
