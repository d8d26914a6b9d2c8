"""The checked launch."""

from cpython.float cimport PyFloat_AS_DOUBLE
from cpython.tuple cimport PyTuple_GET_ITEM, PyTuple_GET_SIZE
from libc.float cimport FLT_MAX
from libc.string cimport memcpy

from rtcore._native._backend cimport RT_OK, rt_launch
from rtcore._native._base cimport (
    DeviceCore, Operation, StreamCore, Timeline, begin_operation, end_operation, hooks, read_small_int,
    timeline_of, to_index, use,
)
from rtcore._native._memory cimport Buffer, Memory, is_foreign_array
from rtcore._native._interop cimport import_if_foreign

from operator import index as to_int

import numpy as np

cdef extern from "<alloca.h>":
    void* alloca(size_t)

cdef extern from "Python.h":
    PyObject** PySequence_Fast_ITEMS(object sequence)

cdef enum:
    UNUSUAL = 2


cdef inline int launch(
    StreamCore stream, object kernel, object grid, object block, PyObject** arguments, Py_ssize_t count,
    PyObject* shared,
) except -1:
    """`shared` is NULL if it was not given."""
    if wants_record(stream):
        return perform_work(describe_launch(
            stream, kernel, grid, block, [<object>arguments[position] for position in range(count)],
            0 if shared == NULL else <object>shared,
        ))
    return queue_launch(stream, kernel, grid, block, arguments, count, shared)


cdef Operation describe_launch(
    StreamCore stream, object kernel, object grid, object block, list arguments, object shared,
):
    cdef Parameter parameter
    cdef tuple parameters = (<Kernel>kernel).parameters if isinstance(kernel, Kernel) else None
    cdef bint runs = not any([isinstance(each, (int, np.integer)) and each == 0 for each in as_extents(grid)])
    accesses = []
    if parameters is not None and len(parameters) == len(arguments):
        accesses.append(describe_access(kernel, None, ""))
        for position, parameter in enumerate(parameters):
            if parameter.takes_arrays():
                arguments[position] = import_if_foreign(arguments[position], stream, False)
            if isinstance(arguments[position], Buffer):
                # With no type to go by, all that is certain is a read.
                writes = parameter.form == POINTER and parameter.writes
                role = f"argument {position + 1}, {parameter.ctype.name}"
                accesses.append(describe_access(arguments[position], bool(writes) if runs else None, role))
    return Operation(
        "work", "Stream.launch",
        lambda: queue_launch(
            stream, kernel, grid, block, PySequence_Fast_ITEMS(arguments), len(arguments), <PyObject*>shared),
        stream=stream, label="launch" if parameters is None else (<Kernel>kernel).name, node="kernel",
        accesses=accesses,
        details=lambda: {
            "grid": list(map(to_int, as_extents(grid))),
            "block": list(map(to_int, as_extents(block))),
            "shared": to_int(shared),
        },
    )


cdef tuple as_extents(object value):
    return tuple(value) if isinstance(value, (tuple, list)) else (value,)


cdef inline bint read_plain_extent(object value, uint32_t* into, uint32_t lowest, uint32_t highest) noexcept:
    cdef long long extent = 0
    if not read_small_int(value, &extent):
        return False
    into[0] = <uint32_t>extent
    return lowest <= extent <= highest


cdef inline int read_extents(
    object value, uint32_t* into, uint32_t lowest, uint32_t* highest, str what,
) except -1:
    into[1] = into[2] = 1
    if read_plain_extent(value, into, lowest, highest[0]):
        return 0
    return read_any_extents(value, into, lowest, highest, what)


cdef int read_any_extents(
    object value, uint32_t* into, uint32_t lowest, uint32_t* highest, str what,
) except -1:
    cdef Py_ssize_t axis
    if type(value) is not tuple:
        value = as_extents(value)
    if not 1 <= PyTuple_GET_SIZE(value) <= 3:
        raise ValueError(f"{what} must have one to three extents, not {len(value)}")
    for axis in range(PyTuple_GET_SIZE(value)):
        if read_plain_extent(<object>PyTuple_GET_ITEM(value, axis), into + axis, lowest, highest[axis]):
            continue
        extent = to_index(value[axis], f"each extent of {what}")
        if not lowest <= extent <= highest[axis]:
            raise ValueError(
                f"{what}'s {'xyz'[axis]} extent must be {lowest} to {highest[axis]} on this device, "
                f"not {extent}"
            )
        into[axis] = extent
    return 0


cdef inline int pack_usual(PyObject* parameter, PyObject* value, char* into, DeviceCore device) noexcept:
    """`Parameter.pack` without a call, for the commonest arguments. Any other is UNUSUAL."""
    cdef long long integer = 0
    cdef float narrow
    if (<Parameter>parameter).form == POINTER:
        if (
            <void*>value.ob_type == <void*>hooks.buffer and (<Buffer>value).device is device
            and (<Buffer>value).element is (<Parameter>parameter).pointee and not (<Buffer>value).read_only
        ):
            return 1
    elif (<Parameter>parameter).form == INTEGER:
        if read_small_int(<object>value, &integer) and <uint64_t>integer <= (<Parameter>parameter).highest:
            if integer >= 0:
                memcpy(into, &integer, 8)
                return 0
    elif (<Parameter>parameter).form == FLOAT32 and type(<object>value) is float:
        if -FLT_MAX <= PyFloat_AS_DOUBLE(<object>value) <= FLT_MAX:
            narrow = <float>PyFloat_AS_DOUBLE(<object>value)
            memcpy(into, &narrow, 4)
            return 0
    return UNUSUAL


cdef object wrong_count(Kernel kernel, Py_ssize_t count):
    types = ", ".join([str(ctype) for ctype in kernel.signature])
    return TypeError(f"kernel {kernel.name!r} takes {len(kernel.signature)} arguments ({types}), not {count}")


cdef int queue_launch(
    StreamCore stream, object function, object grid, object block, PyObject** arguments, Py_ssize_t count,
    PyObject* shared,
) except -1:
    cdef Timeline timeline = timeline_of(stream)
    cdef DeviceCore device = timeline.device
    cdef list imported = None
    cdef rt_launch shape
    cdef Py_ssize_t position, index, buffer_count = 0
    cdef uint64_t address
    cdef int packed, status = RT_OK
    if type(function) is not hooks.kernel and not isinstance(function, Kernel):
        raise TypeError(
            f"launch takes a kernel, as from dev.compile(source)[name], not {type(function).__name__}")
    cdef Kernel kernel = <Kernel>function
    if kernel.device is not device:
        kernel.check_open()
        raise TypeError(f"kernel {kernel.name!r} is loaded on {kernel.device.label}, not on {device.label}")
    read_extents(grid, shape.grid, 0, device.info.max_grid, "grid")
    read_extents(block, shape.block, 1, device.info.max_block, "block")
    if shape.block[0] * shape.block[1] * shape.block[2] > kernel.info.max_threads_per_block:
        raise ValueError(
            f"kernel {kernel.name!r} can have at most {kernel.info.max_threads_per_block} threads in "
            "a block, "
            f"not {shape.block[0] * shape.block[1] * shape.block[2]}"
        )
    shape.shared_bytes = 0 if shared == NULL else kernel.allow_shared(<object>shared)
    if count != PyTuple_GET_SIZE(kernel.parameters):
        raise wrong_count(kernel, count)

    cdef char* params = <char*>alloca(kernel.params_size + 8)
    cdef void** starts = <void**>alloca(count * sizeof(void*))
    cdef PyObject** buffers = <PyObject**>alloca(count * sizeof(PyObject*))
    cdef Py_ssize_t* buffer_positions = <Py_ssize_t*>alloca(count * sizeof(Py_ssize_t))
    cdef PyObject* parameter
    cdef PyObject* buffer
    for position in range(count):
        parameter = PyTuple_GET_ITEM(kernel.parameters, position)
        starts[position] = params + (<Parameter>parameter).offset
        buffers[buffer_count] = arguments[position]
        packed = pack_usual(parameter, arguments[position], <char*>starts[position], device)
        if packed == UNUSUAL:
            argument = <object>arguments[position]
            if (<Parameter>parameter).takes_arrays() and is_foreign_array(argument):
                argument = import_if_foreign(argument, stream, False)
                imported = imported or []
                imported.append(argument)  # alive until the launch uses it
                buffers[buffer_count] = <PyObject*>argument
            packed = (<Parameter>parameter).pack(argument, <char*>starts[position], device)
        if packed:
            buffer_positions[buffer_count] = position
            buffer_count += 1
    shape.params, shape.params_size, shape.arguments = params, kernel.params_size, starts

    # Converting an argument, or waiting for the lock, may have run code that closed something.
    begin_operation(timeline)
    try:
        if kernel.resource is None:
            kernel.check_open()
        for index in range(buffer_count):
            position = buffer_positions[index]
            parameter, buffer = PyTuple_GET_ITEM(kernel.parameters, position), buffers[index]
            if (<Buffer>buffer).resource is None:
                (<Parameter>parameter).check_buffer(<Buffer>buffer, device)
            address = (<Memory>(<Buffer>buffer).resource).pointer + (<Buffer>buffer).offset
            if address & (<Parameter>parameter).misalignment_mask and (<Buffer>buffer).size:
                raise ValueError(
                    f"{(<Parameter>parameter).place}: {(<Parameter>parameter).ctype} needs "
                    f"{(<Parameter>parameter).misalignment_mask + 1}-byte alignment, which this view lacks."
                )
            memcpy(starts[position], &address, 8)
            use(timeline, <void*>(<Buffer>buffer).resource)
        use(timeline, <void*>kernel.resource)
        if shape.grid[0] and shape.grid[1] and shape.grid[2]:
            with nogil:
                status = device.table.launch(device.native, timeline.native, kernel.native, &shape)
    finally:
        end_operation(timeline, status, "launch a kernel")
    return 0
