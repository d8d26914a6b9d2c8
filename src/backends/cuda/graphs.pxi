"""The CUDA backend's captures, graphs and executables."""

from libc.stdint cimport uint64_t
from libc.string cimport memset
from libcpp.vector cimport vector

cimport cuda.bindings.cydriver as cu

from rtcore._native._backend cimport (
    RT_NODE_KERNEL, RT_OK, rt_backend, rt_graph_refusal, rt_graph_visitor, rt_host_function,
)

# While this is zero, no stream that rtcore queues on is capturing, and the driver need not be asked.
# It counts rtcore's own captures. Nothing tells when another library's ends, so one of those stays counted.
cdef uint64_t possible_captures = 0


cdef int capture_begin(void* gpu, void* stream, int mode) except? -1 nogil:
    cdef ContextScope scope
    cdef int status = enter(gpu, &scope) or leave(
        &scope,
        cu.cuStreamBeginCapture(<cu.CUstream>stream, <cu.CUstreamCaptureMode>mode),
        "cuStreamBeginCapture",
    )
    if status == RT_OK:
        add_number(&possible_captures, 1)
    return status


cdef int capture_end(void* gpu, void* stream, void** graph) except? -1 nogil:
    cdef ContextScope scope
    cdef int status = enter(gpu, &scope) or leave(
        &scope, cu.cuStreamEndCapture(<cu.CUstream>stream, <cu.CUgraph*>graph), "cuStreamEndCapture")
    if status in (RT_OK, cu.CUDA_ERROR_STREAM_CAPTURE_INVALIDATED, cu.CUDA_ERROR_STREAM_CAPTURE_UNJOINED):
        add_number(&possible_captures, -1)
    return status


cdef int capture_info(void* gpu, void* stream, int* state, uint64_t* id, cu.CUgraph* graph) except? -1 nogil:
    cdef ContextScope scope
    cdef cu.CUstreamCaptureStatus found = cu.CU_STREAM_CAPTURE_STATUS_NONE
    cdef int status = enter(gpu, &scope) or leave(
        &scope,
        cu.cuStreamGetCaptureInfo(<cu.CUstream>stream, &found, <cu.cuuint64_t*>id, graph, NULL, NULL, NULL),
        "cuStreamGetCaptureInfo",
    )
    state[0] = found
    return status


cdef int capture_find(void* gpu, void* stream, int* active, uint64_t* id) except? -1 nogil:
    cdef int status = capture_info(gpu, stream, active, id, NULL)
    if active[0]:
        set_bits(&possible_captures, <uint64_t>1 << 62)
    return status


cdef int is_capturing(void* gpu, cu.CUstream stream, bint* capturing) except? -1 nogil:
    """Fails if the stream's capture is invalidated."""
    cdef int state = cu.CU_STREAM_CAPTURE_STATUS_NONE, status = RT_OK
    if load_number(&possible_captures):
        status = capture_info(gpu, stream, &state, NULL, NULL)
    capturing[0] = state != cu.CU_STREAM_CAPTURE_STATUS_NONE
    if status == RT_OK and state == cu.CU_STREAM_CAPTURE_STATUS_INVALIDATED:
        return checked(cu.CUDA_ERROR_STREAM_CAPTURE_INVALIDATED, "cuStreamGetCaptureInfo")
    return status


cdef int capture_attach(void* gpu, void* stream, rt_host_function release, void* argument) except? -1 nogil:
    cdef ContextScope scope
    cdef int state
    cdef cu.CUgraph graph = NULL
    cdef cu.CUuserObject token
    cdef int status = capture_info(gpu, stream, &state, NULL, &graph)
    if status == RT_OK and state != cu.CU_STREAM_CAPTURE_STATUS_ACTIVE:
        status = checked(cu.CUDA_ERROR_STREAM_CAPTURE_INVALIDATED, "cuStreamGetCaptureInfo")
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
    cdef ContextScope scope
    return enter_relaxed(gpu, &scope) or leave(&scope, cu.cuGraphDestroy(<cu.CUgraph>graph), "cuGraphDestroy")


cdef int visit_nodes(void* gpu, cu.CUgraph graph, const rt_graph_visitor* visitor) except? -1 nogil:
    cdef size_t index, count = 0
    cdef vector[cu.CUgraphNode] nodes
    cdef cu.CUgraphNodeType kind = cu.CU_GRAPH_NODE_TYPE_EMPTY
    cdef cu.CUDA_KERNEL_NODE_PARAMS kernel
    cdef StridedKernels* own = strided_kernels_of(gpu)
    cdef int status = checked(cu.cuGraphGetNodes(graph, NULL, &count), "cuGraphGetNodes")
    if status != RT_OK or count == 0:
        return status
    nodes.resize(count)
    status = checked(cu.cuGraphGetNodes(graph, nodes.data(), &count), "cuGraphGetNodes")
    for index in range(count):
        memset(&kernel, 0, sizeof(kernel))
        status = status or checked(cu.cuGraphNodeGetType(nodes[index], &kind), "cuGraphNodeGetType")
        if status == RT_OK and <int>kind == RT_NODE_KERNEL:
            status = checked(
                cu.cuGraphKernelNodeGetParams(nodes[index], &kernel), "cuGraphKernelNodeGetParams")
        if own != NULL and kernel.func != NULL and kernel.func in (own.copy, own.fill):
            kind = cu.CU_GRAPH_NODE_TYPE_MEMCPY if kernel.func == own.copy else cu.CU_GRAPH_NODE_TYPE_MEMSET
            kernel.func = NULL
        status = status or visitor.node(visitor.self, nodes[index], kind, kernel.func)
    return status


cdef int visit_edges(cu.CUgraph graph, const rt_graph_visitor* visitor) except? -1 nogil:
    cdef size_t index, count = 0
    cdef vector[cu.CUgraphNode] sources, targets
    cdef vector[cu.CUgraphEdgeData] details
    cdef int status = checked(cu.cuGraphGetEdges(graph, NULL, NULL, NULL, &count), "cuGraphGetEdges")
    if status != RT_OK or count == 0:
        return status
    sources.resize(count)
    targets.resize(count)
    details.resize(count)
    status = checked(
        cu.cuGraphGetEdges(graph, sources.data(), targets.data(), details.data(), &count), "cuGraphGetEdges")
    for index in range(count):
        status = status or visitor.edge(visitor.self, sources[index], targets[index])
    return status


cdef int graph_visit(void* gpu, void* graph, const rt_graph_visitor* visitor) except? -1 nogil:
    cdef ContextScope scope
    cdef int status = enter_relaxed(gpu, &scope)
    if status != RT_OK:
        return status
    try:
        return visit_nodes(gpu, <cu.CUgraph>graph, visitor) or visit_edges(<cu.CUgraph>graph, visitor)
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
    cdef ContextScope scope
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
    cdef ContextScope scope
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
    cdef ContextScope scope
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
    cdef ContextScope scope
    return enter_relaxed(gpu, &scope) or leave(
        &scope, cu.cuGraphUpload(<cu.CUgraphExec>executable, <cu.CUstream>stream), "cuGraphUpload")


cdef int executable_launch(void* gpu, void* stream, void* executable) except? -1 nogil:
    cdef ContextScope scope
    return enter(gpu, &scope) or leave(
        &scope, cu.cuGraphLaunch(<cu.CUgraphExec>executable, <cu.CUstream>stream), "cuGraphLaunch")


cdef int graph_clone(void* gpu, void* graph, void** clone) except? -1 nogil:
    cdef ContextScope scope
    store_flag(&(<Gpu*>gpu).may_print, True)  # its kernels are another library's
    return enter_relaxed(gpu, &scope) or leave(
        &scope, cu.cuGraphClone(<cu.CUgraph*>clone, <cu.CUgraph>graph), "cuGraphClone")


cdef void add_graph_slots(rt_backend* table) noexcept:
    table.capture_begin = capture_begin
    table.capture_end = capture_end
    table.capture_find = capture_find
    table.capture_attach = capture_attach
    table.graph_destroy = graph_destroy
    table.graph_visit = graph_visit
    table.graph_instantiate = graph_instantiate
    table.executable_destroy = executable_destroy
    table.executable_update = executable_update
    table.executable_upload = executable_upload
    table.executable_launch = executable_launch
    table.graph_clone = graph_clone
