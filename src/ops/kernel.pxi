"""Loaded modules, their kernels, and the checked launch."""

cimport cython
from cpython.float cimport PyFloat_AS_DOUBLE
from cpython.tuple cimport PyTuple_GET_ITEM, PyTuple_GET_SIZE
from libc.float cimport FLT_MAX
from libc.stdint cimport uint64_t, uintptr_t
from libc.string cimport memcpy

from rtcore._native._backend cimport RT_HOST_DEVICE, RT_NOT_FOUND, RT_OK, RT_TEXT_SIZE, rt_launch
from rtcore._native._memory cimport Buffer, is_foreign_array, plan_buffer
from rtcore._native._base cimport (
    call_backend, hooks, enter, finish, hold, new, read_small_int, to_index, use,
)

from rtcore._errors import ClosedError

cdef extern from "<alloca.h>":
    void* alloca(size_t)

cdef enum:
    UNUSUAL = 2


@cython.no_gc
cdef class LoadedModule(Memory):
    """Also the memory of its variables, at address zero: a launch of any of its kernels is a use of them."""

    cdef int destroy(self) except -1:
        cdef int status
        with nogil:
            status = self.device.table.module_unload(self.device.native, self.native)
        return status


cdef Module load_module(DeviceCore device, object program, bytes image):
    cdef char[RT_TEXT_SIZE] log
    cdef const char* start = image
    cdef uint64_t size = len(image)
    cdef int status
    cdef Module module = <Module>new(hooks.module)
    cdef LoadedModule loaded = LoadedModule.__new__(LoadedModule)
    device.check_usable()
    log[0] = 0
    with nogil:
        status = device.table.module_load(device.native, start, size, &loaded.native, log)
    if status != RT_OK:
        error = device.error(status, "load a module")
        error.log = log.decode("utf-8", "replace")
        raise error
    loaded.device, loaded.on_host, loaded.kernel_names = device, device.traits & RT_HOST_DEVICE, {}
    module.own(loaded)
    module.device, module._program = device, program
    return module


cdef int add_symbol(void* symbols, const char* symbol) except -1 with gil:
    (<list>symbols).append(symbol.decode())
    return RT_OK


cdef class Module(Owner):

    cdef LoadedModule loaded(self):
        if self.resource is None:
            raise ClosedError("The module is closed.")
        return <LoadedModule>self.resource

    @property
    def handle(self) -> int:
        """On CUDA, the CUmodule."""
        return <uintptr_t>self.loaded().native

    @property
    def closed(self) -> bool:
        """Whether `close` has been called."""
        return self.resource is None

    def close(self) -> None:
        """Lets go of the module, which is unloaded once no kernel, variable, graph or work uses it."""
        self.disown()

    def _describe_as(self, program) -> None:
        self._program = program

    def _symbols(self) -> list:
        cdef LoadedModule loaded = self.loaded()
        cdef DeviceCore device = loaded.device
        device.check_usable()
        symbols = []
        _held = hold(loaded, None)
        device.check(
            call_backend(device, device.table.module_symbols, loaded.native, <void*>symbols, add_symbol),
            "list a module's kernels",
        )
        return symbols

    def _kernel(self, str name not None, bytes symbol not None, signature, untyped):
        """`untyped(size)` makes a parameter's type, where there is no signature."""
        cdef Kernel kernel = <Kernel>new(hooks.kernel)
        cdef LoadedModule loaded = self.loaded()
        cdef DeviceCore device = loaded.device
        cdef const char* text = symbol
        cdef uint64_t size = 0
        cdef int status
        device.check_usable()
        kernel.own(loaded)
        with nogil:
            status = device.table.module_function(
                device.native, loaded.native, text, &kernel.native, &kernel.info)
        device.check(status, f"find kernel {name!r}")
        if signature is None:
            signature = []
            while True:
                status = call_backend(
                    device, device.table.function_parameter, kernel.native, len(signature), &size)
                if status == RT_NOT_FOUND:
                    break
                device.check(status, f"read the parameters of kernel {name!r}")
                signature.append(untyped(size))
        kernel.parameters, kernel.params_size = plan_parameters(name, signature)
        kernel.device, kernel.name, kernel.module, kernel.signature = device, name, self, tuple(signature)
        loaded.kernel_names[<uintptr_t>kernel.native] = name
        return kernel

    def _variable(self, str name not None, bytes symbol not None, bint read_only):
        cdef Buffer buffer
        cdef LoadedModule loaded = self.loaded()
        cdef DeviceCore device = loaded.device
        cdef const char* text = symbol
        cdef uint64_t pointer = 0, size = 0
        cdef int status
        device.check_usable()
        loaded.owners += 1
        try:
            with nogil:
                status = device.table.module_variable(device.native, loaded.native, text, &pointer, &size)
            device.check(status, f"find variable {name!r}")
            buffer = plan_buffer(size, "uint8")
            buffer.read_only = read_only
            return buffer.attach(loaded, pointer)
        finally:
            loaded.drop()


cdef class Kernel(Owner):

    cdef int check_open(self) except -1:
        if self.resource is None:
            raise ClosedError("The kernel is closed.")
        return 0

    cdef uint32_t allow_shared(self, object shared) except? 0:
        """Checks a size of dynamic shared memory, and opts in to it where the device needs that."""
        cdef DeviceCore device = self.device
        cdef uint32_t most = device.info.max_shared_memory_per_block - self.info.static_shared_bytes
        shared = to_index(shared, "shared")
        if not 0 <= shared <= most:
            raise ValueError(
                f"kernel {self.name!r} can have 0 to {most} bytes of dynamic shared memory, not {shared}"
            )
        if shared > self.info.max_dynamic_shared_bytes:
            self.check_open()
            device.check_usable()
            _held = hold(self.resource, None)
            device.check(
                call_backend(device, device.table.function_allow_shared, self.native, most),
                "allow more shared memory",
            )
            self.info.max_dynamic_shared_bytes = most
        return shared

    @property
    def handle(self) -> int:
        """On CUDA, the CUfunction."""
        self.check_open()
        return <uintptr_t>self.native

    @property
    def closed(self) -> bool:
        """Whether `close` has been called."""
        return self.resource is None

    def close(self) -> None:
        """Lets go of the kernel's module."""
        self.disown()

    def _attributes(self) -> dict:
        self.check_open()
        attributes = <dict>self.info
        attributes["max_dynamic_shared_bytes"] = (
            self.device.info.max_shared_memory_per_block - self.info.static_shared_bytes)
        return attributes

    def _occupancy(self, shared, limit) -> tuple:
        cdef uint32_t block = 0, min_grid = 0, shared_bytes, most = self.info.max_threads_per_block
        self.check_open()
        shared_bytes = self.allow_shared(shared)
        if limit is not None:
            limit = to_index(limit, "limit")
            if limit < 1:
                raise ValueError(f"limit must be at least 1, not {limit}")
            most = min(limit, most)
        self.check_open()
        self.device.check_usable()
        _held = hold(self.resource, None)
        self.device.check(
            call_backend(
                self.device, self.device.table.function_block_size, self.native, shared_bytes, most, &block,
                &min_grid,
            ),
            "suggest a block size",
        )
        return block, min_grid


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
        value = tuple(value) if isinstance(value, (tuple, list)) else (value,)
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


cdef int launch_kernel(
    Timeline timeline, object function, object grid, object block, PyObject** arguments, Py_ssize_t count,
    object shared,
) except -1:
    """`shared` is None for none. Returns 0, or the position from 1 of a foreign array to import first."""
    cdef DeviceCore device = timeline.device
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
    shape.shared_bytes = 0 if shared is None else kernel.allow_shared(shared)
    if count != PyTuple_GET_SIZE(kernel.parameters):
        raise wrong_count(kernel, count)

    cdef char* params = <char*>alloca(kernel.params_size + 8)
    cdef void** starts = <void**>alloca(count * sizeof(void*))
    cdef Py_ssize_t* buffer_positions = <Py_ssize_t*>alloca(count * sizeof(Py_ssize_t))
    cdef PyObject* parameter
    cdef PyObject* buffer
    for position in range(count):
        parameter = PyTuple_GET_ITEM(kernel.parameters, position)
        starts[position] = params + (<Parameter>parameter).offset
        packed = pack_usual(parameter, arguments[position], <char*>starts[position], device)
        if packed == UNUSUAL:
            if (<Parameter>parameter).form == POINTER or (<Parameter>parameter).form == UNTYPED:
                if is_foreign_array(<object>arguments[position]):
                    return position + 1
            packed = (<Parameter>parameter).pack(<object>arguments[position], <char*>starts[position], device)
        if packed:
            buffer_positions[buffer_count] = position
            buffer_count += 1
    shape.params, shape.params_size, shape.arguments = params, kernel.params_size, starts

    # Converting an argument, or waiting for the turn, may have run code that closed something.
    enter(timeline)
    try:
        if kernel.resource is None:
            kernel.check_open()
        for index in range(buffer_count):
            position = buffer_positions[index]
            parameter, buffer = PyTuple_GET_ITEM(kernel.parameters, position), arguments[position]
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
    except BaseException:
        timeline.leave()
        raise
    return finish(timeline, status, "launch a kernel")
