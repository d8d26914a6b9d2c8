"""The Cython interface for other packages. Use it with `cimport`; it has no Python names."""

# A batch is one long operation of a stream's timeline: it holds the lock, and all that it borrows counts as
# used by it. Its copies and launches then need no bookkeeping, and so no GIL.

cimport cython
from cpython.object cimport PyObject
from cpython.ref cimport Py_DECREF, Py_INCREF
from libc.string cimport memcpy
from libcpp.vector cimport vector

from rtcore._native._backend cimport RT_OK, rt_backend, rt_device_info, rt_launch
from rtcore._native._base cimport Resource, Timeline, begin_operation, end_operation, hold, use
from rtcore._native._memory cimport Buffer, Memory, from_functions
from rtcore._native._rt cimport POINTER, Device, Kernel, Parameter, Stream

cdef extern from "<alloca.h>" nogil:
    void* alloca(size_t size)

cdef extern from "Python.h" nogil:
    PyObject* PyTuple_GET_ITEM(PyObject* items, Py_ssize_t index)
    Py_ssize_t PyTuple_GET_SIZE(PyObject* items)

cdef enum:
    MAX_PATTERN_BYTES = 256


cdef struct Borrowed:
    uint64_t pointer
    uint64_t nbytes
    bint read_only


@cython.final
@cython.no_gc
@cython.internal
cdef class OpenBatch:
    cdef Timeline timeline
    cdef const rt_backend* table
    cdef const rt_device_info* limits
    cdef void* device
    cdef void* stream
    cdef list held
    cdef vector[Borrowed] borrowed
    cdef vector[Function*] functions

    cdef int borrow(self, Resource resource) except -1:
        self.held.append(hold(resource))
        return use(self.timeline, <void*>resource)

    cdef bint covers(self, uint64_t pointer, uint64_t nbytes, bint written) noexcept nogil:
        cdef Borrowed each
        for each in self.borrowed:
            if pointer - each.pointer <= each.nbytes and nbytes <= each.nbytes - (pointer - each.pointer):
                if not (written and each.read_only):
                    return True
        return False

    cdef bint has_function(self, Function* function) noexcept nogil:
        cdef Function* each
        for each in self.functions:
            if each == function:
                return True
        return False

    cdef int fail(self, int status, const char* doing) except -1 with gil:
        raise self.timeline.device.error(status, doing.decode())


cdef int refuse(const char* reason) except -1 with gil:
    raise ValueError(reason.decode())


cdef Batch* begin(object stream) except NULL:
    if not isinstance(stream, Stream):
        raise TypeError(f"begin takes a stream, not {type(stream).__name__}")
    cdef Timeline timeline = (<Stream>stream).timeline()
    cdef OpenBatch state = OpenBatch.__new__(OpenBatch)
    state.held = [hold(timeline)]
    state.timeline, state.stream, state.device = timeline, timeline.native, timeline.device.native
    state.table, state.limits = timeline.device.table, &timeline.device.info
    begin_operation(timeline)
    Py_INCREF(state)
    return <Batch*><PyObject*>state


cdef int borrow_buffer(Batch* batch, object buffer, Span* span) except -1:
    if not isinstance(buffer, Buffer):
        raise TypeError(f"borrow_buffer takes a buffer, not {type(buffer).__name__}")
    cdef OpenBatch state = <OpenBatch><PyObject*>batch
    cdef Buffer view = <Buffer>buffer
    cdef Memory memory = view.memory()
    if memory.device is not state.timeline.device:
        raise TypeError(
            f"a stream of {state.timeline.device.label} cannot borrow memory of {memory.device.label}"
        )
    if view.byte_strides is not None:
        raise ValueError("borrow_buffer takes a contiguous buffer, and this view is strided")
    state.borrow(memory)
    span[0] = Span(memory.pointer + view.offset, view.size)
    state.borrowed.push_back(Borrowed(span.pointer, span.nbytes, view.read_only))
    return 0


cdef Function* borrow_kernel(Batch* batch, object kernel) except NULL:
    if not isinstance(kernel, Kernel):
        raise TypeError(f"borrow_kernel takes a kernel, not {type(kernel).__name__}")
    cdef OpenBatch state = <OpenBatch><PyObject*>batch
    cdef Kernel loaded = <Kernel>kernel
    loaded.check_open()
    if loaded.device is not state.timeline.device:
        raise TypeError(
            f"kernel {loaded.name!r} is loaded on {loaded.device.label}, not on {state.timeline.device.label}"
        )
    if loaded._info.triton is not None:
        raise TypeError(f"kernel {loaded.name!r} is Triton's, and only Stream.launch supplies what it needs")
    if loaded._info.grid_barrier == "always":
        raise TypeError(f"kernel {loaded.name!r} has a grid-wide barrier, so it needs a cooperative launch")
    state.borrow(loaded.resource)
    state.held.append(loaded)
    state.functions.push_back(<Function*><PyObject*>loaded)
    return state.functions.back()


cdef int end(Batch* batch) except -1:
    cdef OpenBatch state = <OpenBatch><PyObject*>batch
    Py_DECREF(state)
    return end_operation(state.timeline, RT_OK, "")


cdef void* native_stream(Batch* batch) noexcept nogil:
    return (<OpenBatch><PyObject*>batch).stream


cdef int copy(Batch* batch, uint64_t target, uint64_t source, uint64_t nbytes) except -1 nogil:
    cdef PyObject* state = <PyObject*>batch
    if not nbytes:
        return 0
    if not (<OpenBatch>state).covers(target, nbytes, True):
        return refuse("the destination of a copy must lie inside one writable buffer that the batch borrowed")
    if not (<OpenBatch>state).covers(source, nbytes, False):
        return refuse("the source of a copy must lie inside one buffer that the batch borrowed")
    if target < source + nbytes and source < target + nbytes:
        return refuse("the source and the destination of a copy overlap")
    cdef int status = (<OpenBatch>state).table.copy(
        (<OpenBatch>state).device, (<OpenBatch>state).stream, target, source, nbytes)
    return 0 if status == RT_OK else (<OpenBatch>state).fail(status, "queue a copy")


cdef int fill(
    Batch* batch, uint64_t target, const void* pattern, uint32_t width, uint64_t count,
) except -1 nogil:
    cdef PyObject* state = <PyObject*>batch
    if pattern == NULL or not 1 <= width <= MAX_PATTERN_BYTES:
        return refuse("a fill repeats a pattern of 1 to 256 bytes")
    if not count:
        return 0
    if count * width // width != count or not (<OpenBatch>state).covers(target, count * width, True):
        return refuse("a fill must lie inside one writable buffer that the batch borrowed")
    cdef int status = (<OpenBatch>state).table.fill(
        (<OpenBatch>state).device, (<OpenBatch>state).stream, target, pattern, width, count)
    return 0 if status == RT_OK else (<OpenBatch>state).fail(status, "queue a fill")


cdef int refuse_argument(PyObject* parameter, const char* reason) except -1 with gil:
    raise TypeError(f"{(<Parameter>parameter).place} ({(<Parameter>parameter).ctype}): {reason.decode()}")


cdef int refuse_count(PyObject* kernel, uint32_t count) except -1 with gil:
    raise TypeError(
        f"kernel {(<Kernel>kernel).name!r} takes {len((<Kernel>kernel).parameters)} arguments, not {count}"
    )


cdef int allow_shared(PyObject* kernel, uint32_t nbytes) except -1 with gil:
    (<Kernel>kernel).allow_shared(nbytes)
    return 0


cdef int check_shape(const rt_launch* shape, const rt_device_info* limits, PyObject* kernel) except -1 nogil:
    cdef int axis
    for axis in range(3):
        if shape.grid[axis] > limits.max_grid[axis]:
            return refuse("the grid is past the device's limit")
        if not 1 <= shape.block[axis] <= limits.max_block[axis]:
            return refuse("the block is empty, or past the device's limit")
    if shape.block[0] * shape.block[1] * shape.block[2] > (<Kernel>kernel).info.max_threads_per_block:
        return refuse("the block has more threads than the kernel can")
    if shape.shared_bytes > (<Kernel>kernel).info.max_dynamic_shared_bytes:
        return allow_shared(kernel, shape.shared_bytes)
    return 0


cdef int pack(PyObject* state, PyObject* parameter, Argument argument, void* into) except -1 nogil:
    cdef uint64_t pointer = 0
    if argument.value == NULL or argument.nbytes != (<Parameter>parameter).size:
        return refuse_argument(parameter, "the value is missing, or has another size")
    memcpy(into, argument.value, argument.nbytes)
    if (<Parameter>parameter).form == POINTER:
        memcpy(&pointer, into, sizeof(pointer))
    if pointer and not (<OpenBatch>state).covers(pointer, 0, (<Parameter>parameter).writes):
        return refuse_argument(parameter, "it must point into a borrowed buffer, writable unless const")
    if pointer & (<Parameter>parameter).misalignment_mask:
        return refuse_argument(parameter, "the pointer is misaligned")
    return 0


cdef int launch(
    Batch* batch, Function* function, Extents grid, Extents block, uint32_t shared_bytes,
    const Argument* arguments, uint32_t count,
) except -1 nogil:
    cdef PyObject* state = <PyObject*>batch
    cdef PyObject* kernel = <PyObject*>function
    cdef rt_launch shape
    cdef uint32_t position
    if not (<OpenBatch>state).has_function(function):
        return refuse("the kernel must be one that the batch borrowed")
    cdef PyObject* parameters = <PyObject*>(<Kernel>kernel).parameters
    if count != PyTuple_GET_SIZE(parameters):
        return refuse_count(kernel, count)
    shape.grid[0], shape.grid[1], shape.grid[2] = grid.x, grid.y, grid.z
    shape.block[0], shape.block[1], shape.block[2] = block.x, block.y, block.z
    shape.shared_bytes, shape.params_size = shared_bytes, (<Kernel>kernel).params_size
    check_shape(&shape, (<OpenBatch>state).limits, kernel)

    cdef PyObject* parameter
    cdef char* params = <char*>alloca(shape.params_size + 8)
    shape.params, shape.arguments = params, <void**>alloca(count * sizeof(void*))
    for position in range(count):
        parameter = PyTuple_GET_ITEM(parameters, position)
        shape.arguments[position] = params + (<Parameter>parameter).offset
        pack(state, parameter, arguments[position], shape.arguments[position])
    if not (grid.x and grid.y and grid.z):
        return 0
    cdef int status = (<OpenBatch>state).table.launch(
        (<OpenBatch>state).device, (<OpenBatch>state).stream, (<Kernel>kernel).native, &shape)
    return 0 if status == RT_OK else (<OpenBatch>state).fail(status, "launch a kernel")


cdef Device to_device(object device):
    if not isinstance(device, Device):
        raise TypeError(f"expected a device, as from rt.device(), not {type(device).__name__}")
    return <Device>device


cdef object get_allocator(object device):
    return to_device(device).allocator


cdef int set_allocator(object device, object allocator) except -1:
    to_device(device).allocator = allocator
    return 0


cdef object make_allocator(
    object device,
    uint64_t (*allocate)(void* context, uint64_t nbytes, uint64_t alignment) noexcept nogil,
    void (*free)(void* context, uint64_t pointer, uint64_t nbytes) noexcept nogil,
    void* context,
    object owner,
):
    return from_functions(to_device(device), allocate, free, context, owner)
