"""Loaded modules and their kernels."""

cimport cython
from libc.stdint cimport uint64_t, uintptr_t

from rtcore._native._backend cimport RT_HOST_DEVICE, RT_NOT_FOUND, RT_OK, RT_TEXT_SIZE
from rtcore._native._base cimport (
    DeviceCore, Owner, add_owner, call_backend, drop_owner, hold, hooks, new, own, to_index,
)
from rtcore._native._memory cimport Buffer, Memory, align_up, plan_buffer

from rtcore._errors import ClosedError, UnsupportedError

cdef enum:
    MAX_HIDDEN = 8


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
    own(module, loaded)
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
        _held = hold(loaded)
        device.check(
            call_backend(device, device.table.module_symbols, loaded.native, <void*>symbols, add_symbol),
            "list a module's kernels",
        )
        return symbols

    def _kernel(self, info, untyped):
        """`untyped(size)` makes a parameter's type, where `info` has none."""
        cdef Kernel kernel = <Kernel>new(hooks.kernel)
        cdef LoadedModule loaded = self.loaded()
        cdef DeviceCore device = loaded.device
        cdef bytes symbol = info.symbol.encode()
        cdef const char* text = symbol
        cdef uint64_t size = 0
        cdef int status
        cdef str name = info.name
        device.check_usable()
        own(kernel, loaded)
        with nogil:
            status = device.table.module_function(
                device.native, loaded.native, text, &kernel.native, &kernel.info)
        device.check(status, f"find kernel {name!r}")
        signature = info.parameters
        if signature is None:
            signature = []
            while True:
                status = call_backend(
                    device, device.table.function_parameter, kernel.native, len(signature), &size)
                if status == RT_NOT_FOUND:
                    break
                device.check(status, f"read the parameters of kernel {name!r}")
                signature.append(untyped(size))
        kernel.module = self
        kernel.describe(device, info, tuple(signature))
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
        add_owner(loaded)
        try:
            with nogil:
                status = device.table.module_variable(device.native, loaded.native, text, &pointer, &size)
            device.check(status, f"find variable {name!r}")
            buffer = plan_buffer(size, "uint8")
            buffer.read_only = read_only
            return buffer.attach(loaded, pointer)
        finally:
            drop_owner(loaded)


cdef class Kernel(Owner):

    cdef int check_open(self) except -1:
        if self.resource is None:
            raise ClosedError("The kernel is closed.")
        return 0

    cdef int describe(self, DeviceCore device, object info, tuple signature) except -1:
        """The last step in making one: a kernel with no device is refused by every launch."""
        self.parameters, self.params_size = plan_parameters(info.name, signature)
        self.name, self.signature, self._info = info.name, signature, info
        if info.triton is not None:
            self.hidden, self.hidden_offset = len(info.triton.scratch), align_up(self.params_size, 8)
            if self.hidden > MAX_HIDDEN:
                raise UnsupportedError(f"Kernel {self.name!r} has {self.hidden} scratch parameters.")
            if self.hidden:
                self.params_size = self.hidden_offset + 8 * self.hidden
        if info.block is not None:
            self.block, self.has_block = list(info.block), True
        self.shared, self.cluster = info.shared, required_cluster(device, self.native, info)
        self.needs_options = needs_options(self)
        self.device = device
        return 0

    def _retyped(self, parameters):
        """The same function, with other types for its parameters."""
        from dataclasses import replace

        cdef Kernel kernel = <Kernel>new(hooks.kernel)
        info = replace(self._info, parameters=tuple(parameters))
        self.check_open()
        own(kernel, self.resource)
        kernel.native, kernel.info, kernel.module = self.native, self.info, self.module
        kernel.describe(self.device, info, info.parameters)
        return kernel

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
            _held = hold(self.resource)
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
        _held = hold(self.resource)
        self.device.check(
            call_backend(
                self.device, self.device.table.function_block_size, self.native, shared_bytes, most, &block,
                &min_grid,
            ),
            "suggest a block size",
        )
        return block, min_grid
