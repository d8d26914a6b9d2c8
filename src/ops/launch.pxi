"""The checked launch. The usual one is packed on the C stack here, and any other is a `PreparedLaunch`."""

from cpython.float cimport PyFloat_AS_DOUBLE
from cpython.tuple cimport PyTuple_GET_ITEM, PyTuple_GET_SIZE
from libc.float cimport FLT_MAX
from libc.string cimport memcpy, memset

from rtcore._native._backend cimport RT_OK, rt_launch
from rtcore._native._base cimport (
    DeviceCore, StreamCore, Timeline, begin_operation, cold_path, end_operation, hooks, read_small_int,
    timeline_of, use,
)
from rtcore._native._memory cimport Buffer, Memory, is_buffer
from rtcore._native._interop cimport Importer, is_tensor_with_table, new_importer

from numpy import generic

cdef extern from "Python.h":
    PyObject** PySequence_Fast_ITEMS(object sequence)

cdef enum:
    UNUSUAL = 2
    # What the C stack has room for. Larger launches are prepared.
    USUAL_WORDS = 512
    USUAL_ARGUMENTS = 256

cdef enum Outcome:
    NEEDS_PREPARING
    NEEDS_IMPORTER
    QUEUED


cdef inline int launch(
    StreamCore stream, object kernel, object grid, object block, PyObject** arguments, Py_ssize_t count,
    PyObject* shared,
) except -1:
    """`shared` is NULL if it was not given."""
    cdef int outcome = NEEDS_PREPARING
    if not wants_record(stream):
        outcome = queue_launch(stream, kernel, grid, block, arguments, count, shared, None)
        if outcome == NEEDS_IMPORTER:
            outcome = launch_with_tensors(stream, kernel, grid, block, arguments, count, shared)
    if outcome == QUEUED:
        return 0
    return launch_prepared(stream, kernel, grid, block, arguments, count, shared, None, False, False)


cdef int launch_with_tensors(
    StreamCore stream, object kernel, object grid, object block, PyObject** arguments, Py_ssize_t count,
    PyObject* shared,
) except -1:
    cdef Importer importer = new_importer(stream)
    cdef int outcome = NEEDS_PREPARING
    try:
        outcome = queue_launch(stream, kernel, grid, block, arguments, count, shared, importer)
    finally:
        importer.finish(outcome == QUEUED)
    return outcome


cdef inline int pack_usual(PyObject* parameter, PyObject* value, char* into, DeviceCore device) noexcept:
    """`Parameter.pack` without a call, for the commonest arguments. Any other is UNUSUAL.

    `into` has eight bytes to spare, and later arguments are packed after earlier ones.
    """
    cdef long long integer = 0
    cdef float narrow
    if (<Parameter>parameter).form == POINTER:
        if (
            <void*>value.ob_type == <void*>hooks.buffer and (<Buffer>value).device is device
            and (<Buffer>value).element is (<Parameter>parameter).pointee and not (<Buffer>value).read_only
            and (<Buffer>value).byte_strides is None
        ):
            return 1
    elif (<Parameter>parameter).form == INTEGER:
        if read_small_int(<object>value, &integer) and <uint64_t>integer <= (<Parameter>parameter).highest:
            if integer >= 0 and not integer & (<Parameter>parameter).misalignment_mask:
                memcpy(into, &integer, 8)
                return 0
    elif (<Parameter>parameter).form == FLOAT32 and type(<object>value) is float:
        if -FLT_MAX <= PyFloat_AS_DOUBLE(<object>value) <= FLT_MAX:
            narrow = <float>PyFloat_AS_DOUBLE(<object>value)
            memcpy(into, &narrow, 4)
            return 0
    cold_path()
    return UNUSUAL


cdef inline bint pack_tensor(Importer importer, Parameter parameter, object value, char* into) except -1:
    cdef uint64_t address = importer.take_usual(value, parameter.pointee, parameter.writes)
    memcpy(into, &address, 8)
    return address and not address & parameter.misalignment_mask


cdef bint needs_preparing(Parameter parameter, object value) except -1:
    if is_buffer(value):
        return (<Buffer>value).byte_strides is not None or is_table(<Buffer>value)
    if value is None or isinstance(value, (int, float, bytes, generic)):
        return False
    return parameter.takes_arrays() or isinstance(value, (dict, MarkedArgument, GraphParameter, TensorMap))


cdef inline uint64_t address_for(PyObject* parameter, PyObject* buffer, DeviceCore device) except? 1:
    """Inside an operation. Packing, or waiting for the lock, may have run code that closed the buffer."""
    if (<Buffer>buffer).resource is None:
        (<Parameter>parameter).check_buffer(<Buffer>buffer, device)
    cdef uint64_t address = (<Memory>(<Buffer>buffer).resource).pointer + (<Buffer>buffer).offset
    if address & (<Parameter>parameter).misalignment_mask and (<Buffer>buffer).size:
        raise (<Parameter>parameter).misaligned()
    return address


cdef inline void point_to_hidden(Kernel kernel, char* params, void** starts) noexcept:
    """Triton's scratch pointers follow the parameters. They are null where it asks for no bytes."""
    cdef uint32_t index
    for index in range(kernel.hidden):
        starts[index] = memset(params + kernel.hidden_offset + 8 * index, 0, 8)


cdef inline int queue_launch(
    StreamCore stream, object function, object grid, object block, PyObject** arguments, Py_ssize_t count,
    PyObject* shared, Importer importer,
) except -1:
    """Gives an `Outcome`. The first try has no importer, so that buffers pay nothing for tensors."""
    cdef Timeline timeline = timeline_of(stream)
    cdef DeviceCore device = timeline.device
    cdef rt_launch shape
    cdef Py_ssize_t position, index, buffer_count = 0
    cdef uint64_t address
    cdef int packed, status = RT_OK
    if type(function) is not hooks.kernel:
        return NEEDS_PREPARING
    cdef Kernel kernel = <Kernel>function
    if kernel.device is not device or kernel.needs_options or count != PyTuple_GET_SIZE(kernel.parameters):
        return NEEDS_PREPARING
    if kernel.params_size > 8 * USUAL_WORDS or count + kernel.hidden > USUAL_ARGUMENTS:
        return NEEDS_PREPARING
    if type(grid) is not int and isinstance(grid, GraphParameter):
        return NEEDS_PREPARING
    read_extents(grid, shape.grid, 0, device.info.max_grid, "grid")
    read_block(kernel, block, shared, &shape)

    cdef uint64_t[USUAL_WORDS + 1] words
    cdef char* params = <char*>words
    cdef void* starts[USUAL_ARGUMENTS]
    cdef Py_ssize_t[USUAL_ARGUMENTS] buffer_positions
    cdef PyObject* parameter
    for position in range(count):
        parameter = PyTuple_GET_ITEM(kernel.parameters, position)
        starts[position] = params + (<Parameter>parameter).offset
        packed = pack_usual(parameter, arguments[position], <char*>starts[position], device)
        if packed == UNUSUAL:
            if (<Parameter>parameter).form == POINTER and is_tensor_with_table(<object>arguments[position]):
                if importer is None:
                    return NEEDS_IMPORTER
                if pack_tensor(
                    importer, <Parameter>parameter, <object>arguments[position], <char*>starts[position]
                ):
                    continue
                return NEEDS_PREPARING
            if needs_preparing(<Parameter>parameter, <object>arguments[position]):
                return NEEDS_PREPARING
            packed = (<Parameter>parameter).pack(<object>arguments[position], <char*>starts[position], device)
        if packed:
            buffer_positions[buffer_count] = position
            buffer_count += 1
    point_to_hidden(kernel, params, starts + count)
    shape.params, shape.params_size, shape.arguments = params, kernel.params_size, starts

    if importer is not None:
        importer.wait_for_producers()
    begin_operation(timeline)
    try:
        if kernel.resource is None:
            kernel.check_open()
        for index in range(buffer_count):
            position = buffer_positions[index]
            address = address_for(PyTuple_GET_ITEM(kernel.parameters, position), arguments[position], device)
            memcpy(starts[position], &address, 8)
            use(timeline, <void*>(<Buffer>arguments[position]).resource)
        if importer is not None:
            for index in range(importer.held_count):
                use(timeline, importer.held[index])
        use(timeline, <void*>kernel.resource)
        if shape.grid[0] and shape.grid[1] and shape.grid[2]:
            with nogil:
                status = device.table.launch(device.native, timeline.native, kernel.native, &shape)
    finally:
        end_operation(timeline, status, "launch a kernel")
    return QUEUED
