"""Compiling, saving and loading programs, and asking what the plugin made of them."""

cimport cython
from cpython.bytearray cimport PyByteArray_AS_STRING

from rtcore._native cimport _pjrt_abi as abi
from rtcore._native._pjrt_abi cimport invoke
from rtcore._native._base cimport check_caller


@cython.final
@cython.no_gc
cdef class Compiled:
    """A program that is loaded on a client."""

    def __init__(self, *args, **kwargs):
        raise TypeError("use compile or deserialize")

    def num_outputs(self):
        cdef abi.Executable_NumOutputs args
        args.executable = self.description.native
        check(self.table, invoke(self.table.api, &args), args.call)
        return args.num_outputs

    def optimized_program(self):
        """The name of its format, and its bytes."""
        cdef abi.Executable_OptimizedProgram args
        cdef abi.Program program
        cdef void* error
        args.executable, args.program = self.description.native, &program
        with nogil:
            error = invoke(self.table.api, &args)
        check(self.table, error, args.call)
        code = bytearray(program.code_size)
        program.code = PyByteArray_AS_STRING(code)
        with nogil:
            error = invoke(self.table.api, &args)
        check(self.table, error, args.call)
        return to_text(program.format, program.format_size), code

    def placement(self, tuple devices not None):
        """Those of the client's devices that the replicas run on, in their order."""
        cdef abi.LoadedExecutable_AddressableDevices args
        args.executable = self.handle.native
        check(self.table, invoke(self.table.api, &args), args.call)
        known = {<size_t>(<Device?>device).native: device for device in devices}
        count = args.num_addressable_devices
        return tuple([known[<size_t>args.addressable_devices[i]] for i in range(count)])

    def serialize(self):
        cdef abi.Executable_Serialize args
        cdef void* error
        check_caller()
        args.executable = self.description.native
        with nogil:
            error = invoke(self.table.api, &args)
        check(self.table, error, args.call)
        try:
            return args.serialized_bytes[:args.serialized_bytes_size]
        finally:
            args.serialized_executable_deleter(args.serialized_executable)


cdef Compiled adopt(Device device, void* native):
    cdef abi.LoadedExecutable_GetExecutable args
    cdef Compiled compiled = Compiled.__new__(Compiled)
    compiled.table, compiled.handle = device.table, device.client.child(EXECUTABLE, native)
    args.loaded_executable = native
    check(device.table, invoke(device.table.api, &args), args.call)
    compiled.description = compiled.handle.child(EXECUTABLE_DESCRIPTION, args.executable)
    return compiled


def compile(Device device not None, bytes code not None, bytes options not None):
    """Compiles MLIR for the client of `device`. `options` is a serialised CompileOptionsProto."""
    cdef abi.Client_Compile args
    cdef abi.Program program
    cdef void* error
    check_caller()
    program.code, program.code_size = code, len(code)
    program.format, program.format_size = "mlir", 4
    args.client, args.program = device.client.native, &program
    args.compile_options, args.compile_options_size = options, len(options)
    with nogil:
        begin_work()
        error = invoke(device.table.api, &args)
        end_work()
    check(device.table, error, args.call)
    return adopt(device, args.executable)


def deserialize(Device device not None, bytes code not None):
    cdef abi.Executable_DeserializeAndLoad args
    cdef void* error
    check_caller()
    args.client = device.client.native
    args.serialized_executable, args.serialized_executable_size = code, len(code)
    with nogil:
        begin_work()
        error = invoke(device.table.api, &args)
        end_work()
    check(device.table, error, args.call)
    return adopt(device, args.loaded_executable)
