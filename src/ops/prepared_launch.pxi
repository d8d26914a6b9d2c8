"""A launch that is checked and packed first, and queued afterwards.

It serves all that the usual launch leaves: arrays other than PyTorch's plainest, tables, dicts, options,
captures and observers.
"""

cimport cython
from cpython.object cimport PyObject
from cpython.ref cimport Py_INCREF, Py_XDECREF
from libc.stdint cimport uint32_t, uint64_t
from libc.string cimport memcpy, memset
from libcpp.vector cimport vector

from rtcore._native._backend cimport (
    RT_HOST_DEVICE, RT_LAUNCH_COOPERATIVE, RT_LAUNCH_PDL, RT_NOT_SUPPORTED, RT_OK, RT_REGION_RACES_UNCHECKED,
    RT_REGION_READ_ONLY, RT_TENSOR_MAP_BYTES, rt_launch, rt_launch_options, rt_region,
)
from rtcore._native._base cimport (
    DeviceCore, Operation, StreamCore, Timeline, begin_operation, end_operation, hold, hooks, perform,
    process, timeline_of, use,
)
from rtcore._native._memory cimport Buffer, Memory, plan_buffer, span_of, to_alignment
from rtcore._native._interop cimport FOR_KERNEL, WRITES, Importer, new_importer

from rtcore._errors import UnsupportedError


cdef struct Binding:
    # A buffer that the kernel is given. The launch keeps both objects alive.
    PyObject* buffer
    PyObject* parameter
    uint32_t offset    # of its address in the packed arguments
    uint32_t argument  # counted from 1; 0 for a hidden one
    int marks


@cython.final
@cython.no_gc
@cython.freelist(4)
cdef class PreparedLaunch:
    cdef Kernel kernel
    cdef StreamCore stream
    cdef Importer importer
    cdef int array_use  # how it takes other libraries' arrays
    cdef rt_launch shape
    cdef rt_launch_options options
    cdef vector[char] params
    cdef vector[void*] starts
    cdef vector[Binding] bindings
    cdef vector[rt_region] regions
    cdef list mapped  # holds on the buffers of its tensor maps
    cdef bint reports_regions
    cdef VariableNode variable  # None unless it is being captured with an rt.Parameter

    def __dealloc__(self):
        cdef Binding binding
        for binding in self.bindings:
            Py_XDECREF(binding.buffer)
            Py_XDECREF(binding.parameter)

    cdef int set_up(self, Kernel kernel, StreamCore stream) except -1:
        cdef Py_ssize_t position, count = len(kernel.parameters)
        self.kernel, self.stream = kernel, stream
        self.importer, self.array_use = new_importer(stream), FOR_KERNEL
        self.options.size = sizeof(rt_launch_options)
        self.params.resize(kernel.params_size + 1)
        self.starts.resize(count + kernel.hidden + 1)
        self.bindings.reserve(8)
        for position in range(count):
            self.starts[position] = self.params.data() + (<Parameter>kernel.parameters[position]).offset
        point_to_hidden(kernel, self.params.data(), self.starts.data() + count)
        self.shape.params, self.shape.params_size = self.params.data(), kernel.params_size
        self.shape.arguments = self.starts.data()
        return 0

    cdef int bind(
        self, Buffer buffer, Parameter parameter, uint32_t offset, uint32_t argument, int marks,
    ) except -1:
        self.bindings.push_back(Binding(<PyObject*>buffer, <PyObject*>parameter, offset, argument, marks))
        Py_INCREF(buffer)
        Py_INCREF(parameter)
        return 0

    cdef int pack_argument(self, uint32_t argument, object value, int marks) except -1:
        cdef Parameter parameter = <Parameter>self.kernel.parameters[argument - 1]
        if type(value) is MarkedArgument:
            value, marks = (<MarkedArgument>value).value, (<MarkedArgument>value).marks | marks
        if isinstance(value, GraphParameter):
            marks |= note_variable(self, <GraphParameter>value, argument, marks)
            value = (<GraphParameter>value).initial
        return self.pack(parameter, value, parameter.offset, argument, marks)

    cdef int pack(
        self, Parameter parameter, object value, uint32_t offset, uint32_t argument, int marks,
    ) except -1:
        cdef DeviceCore device = self.kernel.device
        cdef char* into = self.params.data() + offset
        if type(value) is MarkedArgument:
            value, marks = (<MarkedArgument>value).value, (<MarkedArgument>value).marks | marks
        if isinstance(value, GraphParameter):
            raise TypeError(f"{parameter.place}: an rt.Parameter must be a whole argument, and not a field.")
        if parameter.form == STRUCT or parameter.form == UNTYPED:
            if type(value) is TensorMap:
                return self.pack_tensor_map(parameter, <TensorMap>value, offset, argument, marks)
            if parameter.form == STRUCT and isinstance(value, dict):
                return self.pack_fields(parameter, dict(value), offset, argument, marks)
        if parameter.takes_arrays() and type(value) is not hooks.buffer:
            try:
                value = self.importer.take(value, self.array_use | (WRITES if parameter.writes else 0))
            except (TypeError, ValueError, BufferError) as error:
                error.add_note(f"That is {parameter.place}.")
                raise
        if not parameter.pack(value, into, device):
            return 0
        if (<Buffer>value).byte_strides is not None and not marks & STRIDED:
            raise ValueError(
                f"{parameter.place}: the array is not contiguous, and a kernel gets only its address. Pass "
                "rt.strided(x) if the kernel knows the strides, or else a contiguous copy."
            )
        if is_table(<Buffer>value):
            check_table(parameter, <Buffer>value, device)
            try:
                take_targets(self.importer, parameter, <Buffer>value, self.array_use)
            except (TypeError, ValueError, BufferError) as error:
                error.add_note(f"That is {parameter.place}, in its table.")
                raise
        return self.bind(<Buffer>value, parameter, offset, argument, marks)

    cdef int pack_fields(
        self, Parameter record, dict given, uint32_t offset, uint32_t argument, int marks,
    ) except -1:
        cdef Parameter field
        memset(self.params.data() + offset, 0, record.size)
        for name, (field, shape) in fields_of(record, given).items():
            if field.offset + field.size * product(shape) > record.size:
                raise UnsupportedError(f"{field.place} lies outside its struct, so the program is damaged.")
            self.pack_array(field, shape, given[name], offset + field.offset, argument, marks)
        return 0

    cdef int pack_array(
        self, Parameter field, tuple shape, object values, uint32_t offset, uint32_t argument, int marks,
    ) except -1:
        if not shape:
            return self.pack(field, values, offset, argument, marks)
        for value in elements_of(field, values, shape[0]):
            self.pack_array(field, shape[1:], value, offset, argument, marks)
            offset += field.size * product(shape[1:])
        return 0

    cdef int pack_tensor_map(
        self, Parameter parameter, TensorMap value, uint32_t offset, uint32_t argument, int marks,
    ) except -1:
        cdef Buffer view = value.open()
        if not is_tensor_map(parameter.ctype):
            raise parameter.mismatch(value, "")
        if view.device is not self.kernel.device:
            raise parameter.mismatch(value, f"It describes memory of {view.device.label}.")
        if view.read_only and parameter.ctype.written:
            raise parameter.mismatch(value, "Its buffer is read-only, and the kernel stores through it.")
        memcpy(self.params.data() + offset, <const char*>value.encoded, RT_TENSOR_MAP_BYTES)
        self.mapped = (self.mapped or []) + [hold(view.resource)]  # its address must not change
        return self.bind(view, parameter, offset, argument, marks | DESCRIBED)

    cdef int supply_scratch(self) except -1:
        """Memory in the stream's order, for Triton's hidden parameters."""
        cdef Buffer scratch
        cdef Parameter hidden = Parameter.__new__(Parameter)
        hidden.writes = True
        programs = count_blocks(&self.shape) // self.kernel._info.triton.num_ctas
        for index, (size, alignment) in enumerate(self.kernel._info.triton.scratch):
            if size and programs:
                if self.variable is not None and self.variable.has_variable_grid():
                    raise UnsupportedError(
                        f"Kernel {self.kernel.name!r} needs scratch memory for each "
                        "program, so its grid cannot be "
                        "a Parameter."
                    )
                scratch = plan_buffer(size * programs, "uint8")
                empty_on(self.stream, scratch, to_alignment(alignment or None), None)
                self.bind(scratch, hidden, self.kernel.hidden_offset + 8 * index, 0, UNCHECKED)
        return 0

    cdef int fill_in_addresses(self) except -1:
        """The caller sees that the buffers cannot move from here on."""
        cdef Binding binding
        cdef uint64_t address
        for binding in self.bindings:
            if binding.marks & DESCRIBED:
                continue
            address = address_for(binding.parameter, binding.buffer, self.kernel.device)
            memcpy(self.params.data() + binding.offset, &address, 8)
            if self.reports_regions:
                self.add_region(<Buffer>binding.buffer, &binding, binding.offset)
        self.options.regions, self.options.region_count = self.regions.data(), self.regions.size()
        return 0

    cdef int add_region(self, Buffer buffer, Binding* binding, int offset) except -1:
        cdef uint32_t flags = RT_REGION_READ_ONLY if buffer.read_only else 0
        if binding.marks & UNCHECKED or (<Memory>buffer.resource).semantic == "concurrent":
            flags |= RT_REGION_RACES_UNCHECKED
        self.regions.push_back(rt_region(
            (<Memory>buffer.resource).pointer + buffer.offset, span_of(buffer), buffer.element.size,
            binding.argument, offset, flags,
        ))
        for target in targets_of(buffer) if is_table(buffer) else ():
            if target is not None:
                self.add_region(<Buffer>target, binding, -1)
        return 0

    cdef list accesses(self):
        cdef Binding binding
        cdef bint runs = self.shape.grid[0] and self.shape.grid[1] and self.shape.grid[2]
        accesses = []
        for binding in self.bindings:
            describe_argument(
                accesses, self.kernel, <Buffer>binding.buffer, <Parameter>binding.parameter, binding.argument,
                runs and not binding.marks & UNCHECKED,
            )
        return accesses

    def queue(self) -> None:
        self.queue_now()

    cdef int queue_now(self) except -1:
        cdef Timeline timeline = timeline_of(self.stream)
        cdef DeviceCore device = timeline.device
        cdef Binding binding
        cdef int status = RT_OK
        cdef bint has_options = self.options.flags or self.options.cluster[0]
        begin_operation(timeline)
        try:
            self.kernel.check_open()
            self.fill_in_addresses()
            if self.variable is not None:
                self.options.node = self.variable.join(timeline)
            for binding in self.bindings:
                if binding.marks & VARIABLE:
                    self.variable.hold_argument(binding.argument, (<Buffer>binding.buffer).resource)
                else:
                    use(timeline, <void*>(<Buffer>binding.buffer).resource)
            use(timeline, <void*>self.kernel.resource)
            if self.shape.grid[0] and self.shape.grid[1] and self.shape.grid[2]:
                has_options = has_options or self.variable is not None
                with nogil:
                    status = RT_NOT_SUPPORTED
                    if has_options or self.reports_regions:
                        status = device.table.launch_with(
                            device.native, timeline.native, self.kernel.native, &self.shape, &self.options)
                    if status == RT_NOT_SUPPORTED and not has_options:
                        status = device.table.launch(
                            device.native, timeline.native, self.kernel.native, &self.shape)
            if self.variable is not None and status == RT_OK:
                self.variable.add_to_capture(self)
        finally:
            end_operation(timeline, status, "launch a kernel")
        return 0


cdef int describe_argument(
    list accesses, Kernel kernel, Buffer buffer, Parameter parameter, int argument, bint checked,
    bint opaque=False,
) except -1:
    """With `opaque`, it is a target of a table that went to `parameter`, which says nothing of targets."""
    writes, role = None, ""
    if checked:
        role = f"argument {argument}, {'through ' if opaque else ''}{parameter.ctype.name}"
        writes = (opaque or parameter.writes) and not buffer.read_only
    cdef OperandAccess access = describe_access(buffer, writes, role)
    if access is None:
        return 0
    if writes and parameter.form == UNTYPED and parameter.ctype.written is None:
        access.writes, access.untyped = False, kernel.name  # all that is certain is a read
    access.argument = argument
    accesses.append(access)
    opaque = parameter.target is None
    cdef Parameter pointee = parameter if opaque else parameter.target
    for target in targets_of(buffer) if is_table(buffer) else ():
        if target is not None:
            describe_argument(accesses, kernel, <Buffer>target, pointee, argument, checked, opaque)
    return 0


cdef Operation describe_launch(PreparedLaunch prepared, object grid, object block):
    details = {
        "grid": as_given(prepared.shape.grid, grid), "block": as_given(prepared.shape.block, block),
        "shared": prepared.shape.shared_bytes,
    }
    if prepared.options.cluster[0]:
        details["cluster"] = as_given(prepared.options.cluster, None)
    for name, flag in (("cooperative", RT_LAUNCH_COOPERATIVE), ("pdl", RT_LAUNCH_PDL)):
        if prepared.options.flags & flag:
            details[name] = True
    return Operation(
        "work", "Stream.launch", prepared.queue, stream=prepared.stream, label=prepared.kernel.name,
        node="kernel", accesses=[describe_access(prepared.kernel, None, "")] + prepared.accesses(),
        details=details.copy,
    )


cdef list as_given(const uint32_t* extents, object given):
    """With as many extents as the caller gave, or else as are needed."""
    needed = 3 if extents[2] != 1 else 2 if extents[1] != 1 else 1
    return list(as_triple(extents)[:max(needed, len(as_extents(given)))])


cdef Operation describe_refusal(StreamCore stream, object kernel, object error):
    """So that a trace shows a launch that failed its checks."""

    def refuse():
        raise error

    label = (<Kernel>kernel).name if isinstance(kernel, Kernel) else None
    return Operation("work", "Stream.launch", refuse, stream=stream, label=label or "launch", node="kernel")


cdef Kernel to_kernel(object function, DeviceCore device):
    if not isinstance(function, Kernel):
        raise TypeError(
            f"launch takes a kernel, as from dev.compile(source)[name], not {type(function).__name__}")
    cdef Kernel kernel = <Kernel>function
    if kernel.device is not device:
        kernel.check_open()
        raise TypeError(f"kernel {kernel.name!r} is loaded on {kernel.device.label}, not on {device.label}")
    return kernel


cdef object wrong_count(Kernel kernel, Py_ssize_t count):
    types = ", ".join([str(ctype) for ctype in kernel.signature])
    return TypeError(f"kernel {kernel.name!r} takes {len(kernel.signature)} arguments ({types}), not {count}")


cdef PreparedLaunch prepare(
    StreamCore stream, object function, object grid, object block, PyObject** arguments, Py_ssize_t count,
    PyObject* shared, object cluster, object cooperative, object pdl,
):
    cdef Kernel kernel = to_kernel(function, timeline_of(stream).device)
    cdef PreparedLaunch prepared = PreparedLaunch.__new__(PreparedLaunch)
    cdef Py_ssize_t position
    prepared.set_up(kernel, stream)
    read_block(kernel, block, shared, &prepared.shape)
    if kernel.needs_options or cluster is not None or cooperative is not False or pdl is not False:
        read_options(kernel, cluster, cooperative, pdl, &prepared.options)
    if isinstance(grid, GraphParameter):
        note_variable(prepared, <GraphParameter>grid, GRID, 0)
        grid = (<GraphParameter>grid).initial
    read_grid(kernel, grid, &prepared.shape, &prepared.options)
    if count != len(kernel.parameters):
        raise wrong_count(kernel, count)
    for position in range(count):
        prepared.pack_argument(position + 1, <object>arguments[position], 0)
    if prepared.variable is not None:
        check_has_node(prepared)
    if kernel.needs_options:
        if kernel.hidden:
            prepared.supply_scratch()
        if kernel._info.grid_barrier == "some" and not prepared.options.flags & RT_LAUNCH_COOPERATIVE:
            barrier_suspects.setdefault(kernel.device.label, {})[kernel.name] = None
    return prepared


cdef int launch_prepared(
    StreamCore stream, object kernel, object grid, object block, PyObject** arguments, Py_ssize_t count,
    PyObject* shared, object cluster, object cooperative, object pdl,
) except -1:
    cdef PreparedLaunch prepared
    cdef bint queued = False
    try:
        prepared = prepare(stream, kernel, grid, block, arguments, count, shared, cluster, cooperative, pdl)
    except Exception as error:
        if process.observed:
            perform(describe_refusal(stream, kernel, error))
        raise
    try:
        prepared.importer.wait_for_producers()
        if wants_record(stream):
            prepared.reports_regions = prepared.kernel.device.traits & RT_HOST_DEVICE
            entry = perform_work(describe_launch(prepared, grid, block))
            if prepared.variable is not None:
                prepared.variable.entry = entry - 1
        else:
            prepared.queue_now()
        queued = True
    finally:
        prepared.importer.finish(queued)
    return 0
