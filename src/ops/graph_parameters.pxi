"""Captured launches that have an `rt.Parameter`, and changing its value in an executable."""

cimport cython
from libc.stdint cimport uint32_t, uintptr_t
from libc.string cimport memcpy
from libcpp.vector cimport vector

from rtcore._native._backend cimport RT_HOST_DEVICE, RT_OK, rt_launch, rt_launch_options, rt_region
from rtcore._native._base cimport (
    Hold, Operation, Resource, Timeline, check_caller, hold, lock_resource, perform, process,
    timeline_of, unlock_resource,
)
from rtcore._native._memory cimport Buffer
from rtcore._native._interop cimport OUTSIDE_STREAM

from rtcore._errors import CaptureError, GraphError

cdef enum:
    GRID = 0  # in place of an argument's number


@cython.final
@cython.no_gc
cdef class VariableNode:
    """A kernel node as it is now. A graph has one for each such launch, and each executable its own copy."""

    cdef Kernel kernel
    cdef void* node
    cdef rt_launch shape
    cdef rt_launch_options options
    cdef vector[char] params
    cdef vector[rt_region] regions
    cdef dict uses   # (argument, marks) for each place that a parameter has, by its key
    cdef dict holds  # of those arguments' buffers, by argument. They are among the graph's holds too.
    cdef Py_ssize_t entry  # in the capture's log
    cdef OwnCapture capture  # until the launch is in it

    def __cinit__(self):
        self.uses, self.holds, self.entry = {}, {}, -1

    cdef bint has_variable_grid(self) except -1:
        return any([argument == GRID for places in self.uses.values() for argument, _ in places])

    cdef void** join(self, Timeline timeline) except NULL:
        """Inside the launch's operation. Gives the place for its node."""
        if timeline.capture is not self.capture:
            raise CaptureError("The capture ended on another thread during this launch.")
        return &self.node

    cdef int hold_argument(self, uint32_t argument, Resource resource) except -1:
        """A hold that is not shared with other work, so that `set` can drop it."""
        cdef Hold held = hold(resource.held_by_capture(self.capture))
        self.capture.holds[held] = held
        self.holds.setdefault(argument, []).append(held)
        return 0

    cdef int add_to_capture(self, PreparedLaunch prepared) except -1:
        self.remember(prepared)
        if self.capture.variables is None:
            self.capture.variables = []
        self.capture.variables.append(self)
        self.capture = None
        return 0

    cdef int remember(self, PreparedLaunch prepared) except -1:
        self.kernel, self.shape, self.options = prepared.kernel, prepared.shape, prepared.options
        self.params, self.regions = prepared.params, prepared.regions
        return 0

    cdef PreparedLaunch recall(self):
        cdef PreparedLaunch prepared = PreparedLaunch.__new__(PreparedLaunch)
        prepared.set_up(self.kernel, self.kernel.device._default_stream)
        prepared.array_use |= OUTSIDE_STREAM
        prepared.reports_regions = self.kernel.device.traits & RT_HOST_DEVICE
        prepared.shape.grid, prepared.shape.block = self.shape.grid, self.shape.block
        prepared.shape.shared_bytes, prepared.options = self.shape.shared_bytes, self.options
        prepared.options.node = NULL
        memcpy(prepared.params.data(), self.params.data(), self.params.size())
        return prepared


cdef int note_variable(
    PreparedLaunch prepared, GraphParameter parameter, uint32_t argument, int marks,
) except -1:
    """Gives the mark for its value. Outside rtcore's own captures, a parameter is only that value."""
    cdef Timeline timeline = timeline_of(prepared.stream)
    if timeline.capture is None or timeline.capture.foreign:
        return 0
    if prepared.variable is None:
        prepared.variable = VariableNode()
        prepared.variable.capture = <OwnCapture>timeline.capture
    if type(parameter.initial) is MarkedArgument:
        marks |= (<MarkedArgument>parameter.initial).marks
    prepared.variable.uses.setdefault(parameter.key, []).append((argument, marks))
    return VARIABLE


cdef int check_has_node(PreparedLaunch prepared) except -1:
    if not count_blocks(&prepared.shape):
        raise ValueError(
            f"kernel {prepared.kernel.name!r}: a graph has no node for an empty "
            "grid, so a captured launch with "
            "a Parameter cannot have one"
        )
    return 0


cdef int adopt_variables(Executable executable, list variables, list holds, dict own_nodes) except -1:
    """Follows `adopt_contents`. After an update, `own_nodes` gives the executable's node for the graph's."""
    cdef VariableNode given, own
    executable.variables = None
    if variables is None:
        return 0
    own_holds, by_key = dict(zip(holds, executable.holds)), {}
    for given in variables:
        own = VariableNode()
        own.kernel, own.shape, own.options, own.node = given.kernel, given.shape, given.options, given.node
        own.params, own.regions, own.uses, own.entry = given.params, given.regions, given.uses, given.entry
        if own_nodes is not None:
            own.node = <void*><uintptr_t>own_nodes.get(<uintptr_t>given.node, 0)
        own.holds = {argument: [own_holds[held] for held in each] for argument, each in given.holds.items()}
        for key in given.uses:
            by_key.setdefault(key, []).append(own)
    executable.variables = by_key
    return 0


cdef dict pair_nodes(Executable executable, Graph graph):
    """For an update. It is empty unless the graphs were built in the same order, which leaves no doubt."""
    if graph.variables is None or executable.first_graph is None:
        return {}
    first, first_edges = numbered(<GraphHandle>executable.first_graph.resource)
    second, second_edges = numbered(graph.open())
    return dict(zip(second, first)) if len(first) == len(second) and first_edges == second_edges else {}


cdef tuple numbered(GraphHandle handle):
    nodes, edges = structure_of(handle)
    numbers = {node[0]: number for number, node in enumerate(nodes)}
    return list(numbers), [(numbers[source], numbers[target]) for source, target in edges]


cdef int set_parameter(Executable executable, object parameter, object value) except -1:
    if process.observed:
        perform(describe_set(executable, parameter, value))
        return 0
    return change_parameter(executable, parameter, value)


cdef Operation describe_set(Executable executable, object parameter, object value):
    return Operation(
        "set", "Executable.set", lambda: change_parameter(executable, parameter, value),
        subjects=(executable,),
    )


cdef list nodes_with(Executable executable, object parameter):
    if not isinstance(parameter, GraphParameter):
        raise TypeError(f"set takes an rt.Parameter, not {type(parameter).__name__}")
    nodes = (executable.variables or {}).get((<GraphParameter>parameter).key)
    if nodes is None:
        raise ValueError("none of this executable's launches was captured with that Parameter")
    if (<VariableNode>nodes[0]).node == NULL:
        raise GraphError(
            "This executable was updated from a graph that was built in another order than its first one, or "
            "its first one had no Parameter. Instantiate the new graph to set its parameters."
        )
    return nodes


cdef PreparedLaunch with_value(VariableNode variable, object key, object value):
    """Checks the value, and packs it. The other arguments are filled in later, as they may yet change."""
    cdef PreparedLaunch prepared = variable.recall()
    for argument, marks in variable.uses[key]:
        if argument == GRID:
            read_grid(prepared.kernel, value, &prepared.shape, &prepared.options)
            check_has_node(prepared)
        else:
            prepared.pack_argument(argument, value, marks)
    return prepared


cdef int change_parameter(Executable executable, object parameter, object value) except -1:
    cdef GraphHandle handle = executable.open()
    cdef PreparedLaunch prepared
    cdef VariableNode variable
    cdef Binding binding
    cdef int status = RT_OK
    check_caller()
    handle.device.check_usable()
    nodes = nodes_with(executable, parameter)
    check_is_value(value)
    key = (<GraphParameter>parameter).key
    changes = []
    for variable in nodes:
        prepared, holds = with_value(variable, key, value), {}
        for binding in prepared.bindings:
            (<Buffer>binding.buffer).memory().wait_for_move()
            holds.setdefault(binding.argument, []).append(hold((<Buffer>binding.buffer).memory(), handle))
        prepared.fill_in_addresses()
        changes.append((variable, prepared, holds, prepared.accesses()))
    replaced = []  # it goes once the lock is released, as finalizers may want that
    lock_resource(handle)
    try:
        executable.open()
        if nodes_with(executable, parameter) is not nodes:
            raise GraphError("The executable was updated on another thread during this call.")
        for variable, prepared, holds, accesses in changes:
            status = apply_change(handle, variable, prepared, key)
            if status != RT_OK or executable.resource is None:
                break
            replace_holds(executable, variable, key, holds, replaced)
            replace_accesses(executable, variable, key, accesses)
    finally:
        unlock_resource(handle)
    return handle.device.check(status, "set a graph's parameter")


cdef int apply_change(
    GraphHandle handle, VariableNode variable, PreparedLaunch changed, object key,
) except -1:
    """Puts one parameter's new places into the node as it is now, and returns the status."""
    cdef PreparedLaunch launch = variable.recall()
    cdef Parameter parameter
    cdef rt_region region
    cdef int status
    arguments = [argument for argument, _ in variable.uses[key]]
    for argument in arguments:
        if argument == GRID:
            launch.shape.grid = changed.shape.grid
        else:
            parameter = <Parameter>launch.kernel.parameters[argument - 1]
            memcpy(&launch.params[parameter.offset], &changed.params[parameter.offset], parameter.size)
    launch.regions = changed.regions
    for region in variable.regions:
        if region.argument == GRID or region.argument not in arguments:
            launch.regions.push_back(region)
    launch.options.regions, launch.options.region_count = launch.regions.data(), launch.regions.size()
    with nogil:
        status = handle.device.table.executable_set_launch(
            handle.device.native, handle.native, variable.node, launch.kernel.native, &launch.shape,
            &launch.options,
        )
    if status == RT_OK:
        variable.remember(launch)
    return status


cdef int replace_holds(
    Executable executable, VariableNode variable, object key, dict holds, list replaced,
) except -1:
    """When an old hold dies, it notes the launches so far as uses of its buffer."""
    cdef Py_ssize_t index
    for argument, _ in variable.uses[key]:
        for held in variable.holds.pop(argument, ()):
            index = len(executable.holds) - 1
            while executable.holds[index] is not held:
                index -= 1
            replaced.append(executable.holds.pop(index))
        variable.holds[argument] = holds.get(argument, [])
        executable.holds += variable.holds[argument]
    return 0


cdef int replace_accesses(Executable executable, VariableNode variable, object key, list accesses) except -1:
    cdef CaptureLog log = executable._capture_log
    cdef OperandAccess access
    if variable.entry < 0:
        return 0
    arguments = [argument for argument, _ in variable.uses[key]]
    label, node, site, earlier = log.entries[variable.entry]
    kept = [access for access in earlier if access.argument not in arguments]
    if len(kept) == len(earlier) and not accesses:
        return 0
    if not executable.owns_log:
        log = CaptureLog.__new__(CaptureLog)
        log.entries, executable.owns_log = list(executable._capture_log.entries), True
        executable._capture_log = log
    kept += [as_captured(access, None) for access in accesses if access.writes is not None]
    log.entries[variable.entry], log.accesses = (label, node, site, kept), None
    return 0
