"""Has a plugin read a program in a throwaway process. It is an extension apart, to import nothing."""

from posix.dlfcn cimport RTLD_LAZY, dlopen, dlsym
from posix.resource cimport RLIMIT_CORE, rlimit, setrlimit
from posix.unistd cimport _exit, write

from rtcore._native cimport _pjrt_abi as abi
from rtcore._native._pjrt_abi cimport Api, invoke

ctypedef const Api* (*GetApi)() noexcept nogil


def read_and_exit(bytes plugin not None, bytes code not None, bytes options not None):
    """Prints a line once all that can still go wrong is the program's doing."""
    cdef abi.Plugin_Initialize initialize
    cdef abi.NamedValue one_device
    cdef abi.Client_Create create
    cdef abi.Program program
    cdef abi.Client_Compile args
    cdef rlimit no_core = rlimit(0, 0)
    setrlimit(RLIMIT_CORE, &no_core)
    cdef void* library = dlopen(plugin, RTLD_LAZY)
    cdef void* entry = dlsym(library, "GetPjrtApi") if library != NULL else NULL
    cdef const Api* api = (<GetApi>entry)() if entry != NULL else NULL
    one_device.name, one_device.name_size = "cpu_device_count", len("cpu_device_count")
    one_device.type, one_device.int64_value, one_device.value_size = abi.NamedValue_kInt64, 1, 1
    create.create_options, create.num_options = &one_device, 1
    if api == NULL or invoke(api, &initialize) != NULL or invoke(api, &create) != NULL:
        _exit(1)
    program.code, program.code_size = code, len(code)
    program.format, program.format_size = "mlir", len("mlir")
    args.client, args.program = create.client, &program
    args.compile_options, args.compile_options_size = options, len(options)
    if write(1, b"reading\n", 8) == 8:
        invoke(api, &args)
    _exit(0)
