"""Graphs, and the handles that they share with executables."""

cimport cython
from libc.stdint cimport uint64_t, uintptr_t

from rtcore._native._backend cimport RT_NOT_SUPPORTED, RT_OK, rt_graph_refusal, rt_graph_visitor
from rtcore._native._base cimport (
    Capture, DeviceCore, Hold, Operation, Owner, call_backend, hold, hooks, lock_resource, new, own, perform,
    process, to_index, unlock_resource,
)

from rtcore._errors import CaptureError, ClosedError, Error

cdef int LOWEST_HANDLE = 4096


@cython.no_gc
cdef class GraphHandle(DriverHandle):
    """A driver's graph objects are not thread-safe, so each call on one takes its lock."""

    cdef int destroy(self) except -1:
        cdef int status
        if self.borrowed:
            return RT_OK
        with nogil:
            if self.is_executable:
                status = self.device.table.executable_destroy(self.device.native, self.native)
            else:
                status = self.device.table.graph_destroy(self.device.native, self.native)
        return status


cdef GraphHandle wrap_handle(DeviceCore device, void* native, bint is_executable):
    cdef GraphHandle handle = GraphHandle.__new__(GraphHandle)
    handle.device, handle.native, handle.is_executable = device, native, is_executable
    return handle


cdef int keep_owners(Capture capture, tuple owners) except -1:
    """Holds what rtcore's own objects own, so that closing one of them takes nothing from the graph."""
    for owner in owners:
        if isinstance(owner, Owner):
            if (<Owner>owner).resource is None:
                raise ClosedError(f"keep names a closed {type(owner).__name__}.")
            capture.hold((<Owner>owner).resource)
        if isinstance(owner, Graph):
            keep_owners(capture, tuple((<Graph>owner).holds) + (<Graph>owner).objects)
        elif type(owner) is not Hold:
            capture.objects.append(owner)
    return 0


def adopt(DeviceCore device not None, handle, tuple owners not None):
    """A copy of another library's graph; where the backend cannot copy it, the graph itself, borrowed."""
    cdef Capture contents = Capture()
    cdef Graph graph = <Graph>new(hooks.graph)
    cdef void* clone = NULL
    cdef int status
    handle = to_index(handle, "handle")
    if not LOWEST_HANDLE <= handle < 2**64:
        raise ValueError(f"{handle} is not the handle of a graph")
    cdef void* native = <void*><uintptr_t>handle
    device.check_usable()
    keep_owners(contents, owners)
    with nogil:
        status = device.table.graph_clone(device.native, native, &clone)
    if status != RT_NOT_SUPPORTED:
        device.check(status, "adopt a graph")
    own(graph, wrap_handle(device, native if clone == NULL else clone, False))
    (<GraphHandle>graph.resource).borrowed = clone == NULL
    graph.device, graph.holds, graph.objects = device, list(contents.holds.values()), tuple(contents.objects)
    return graph


cdef int add_node(void* found, void* node, int kind, void* function) except -1 with gil:
    (<tuple>found)[0].append((<uintptr_t>node, kind, <uintptr_t>function))
    return RT_OK


cdef int add_edge(void* found, void* source, void* target) except -1 with gil:
    (<tuple>found)[1].append((<uintptr_t>source, <uintptr_t>target))
    return RT_OK


cdef tuple structure_of(GraphHandle handle):
    """Its nodes and its edges."""
    found = ([], [])
    cdef rt_graph_visitor visitor = rt_graph_visitor(<void*>found, add_node, add_edge)
    handle.device.check_usable()
    lock_resource(handle)
    try:
        handle.device.check(
            call_backend(handle.device, handle.device.table.graph_visit, handle.native, &visitor),
            "list a graph's nodes",
        )
    finally:
        unlock_resource(handle)
    return found


cdef object refusal_error(Graph graph, object error, rt_graph_refusal* refusal):
    reason = None if refusal.reason == NULL else refusal.reason.decode("utf-8", "replace")
    try:
        return hooks.explain_graph_error(graph, error, <uintptr_t>refusal.node, reason)
    except Error:
        return error  # the graph could not be read either


cdef class Graph(Owner):

    cdef GraphHandle open(self):
        if self.recording:
            raise CaptureError("The graph is still being captured. Use it after the `with` block.")
        if self.resource is None:
            raise ClosedError("The graph is closed, or its capture failed.")
        return <GraphHandle>self.resource

    @property
    def handle(self) -> int:
        """On CUDA, the CUgraph."""
        return <uintptr_t>self.open().native

    @property
    def closed(self) -> bool:
        """Whether `close` has been called."""
        return self.resource is None and not self.recording

    def close(self) -> None:
        """Lets go of the graph and of what it uses. Its executables stay valid."""
        self.recording = False
        self.disown()
        self.holds = self.objects = self.variables = None

    def _structure(self) -> tuple:
        """(handle, kind, kernel name or None) for each node, and (source, target) for each edge."""
        cdef Hold held
        cdef GraphHandle handle = self.open()
        holds = self.holds
        nodes, edges = structure_of(handle)
        names = {}
        for held in holds:
            if isinstance(held.resource, LoadedModule):
                names.update((<LoadedModule>held.resource).kernel_names)
        return [(node, kind, names.get(function)) for node, kind, function in nodes], edges

    def instantiate(self):
        """An executable, which owns what the graph uses."""
        return instantiate(self)


cdef inline object instantiate(Graph graph):
    return perform(describe_instantiate(graph)) if process.observed else make_executable(graph)


cdef Operation describe_instantiate(Graph graph):
    return Operation("instantiate", "Graph.instantiate", lambda: make_executable(graph), subjects=(graph,))


cdef Executable make_executable(Graph graph):
    cdef Executable executable = <Executable>new(hooks.executable)
    cdef rt_graph_refusal refusal = rt_graph_refusal(NULL, NULL)
    cdef void* native = NULL
    cdef int status
    cdef GraphHandle handle = graph.open()
    cdef DeviceCore device = handle.device
    holds, objects, variables = graph.holds, graph.objects, graph.variables
    first_graph = None if variables is None else hold(handle)
    device.check_usable()
    lock_resource(handle)
    try:
        with nogil:
            status = device.table.graph_instantiate(device.native, handle.native, &native, &refusal)
        error = device.error(status, "instantiate a graph") if status != RT_OK else None
    finally:
        unlock_resource(handle)
    if error is not None:
        raise refusal_error(graph, error, &refusal)
    executable.device, executable._capture_log = device, graph._capture_log
    own(executable, wrap_handle(device, native, True))
    executable.adopt_contents(<GraphHandle>executable.resource, holds, objects)
    if variables is not None:
        executable.first_graph = first_graph
        adopt_variables(executable, variables, holds, None)
    return executable
