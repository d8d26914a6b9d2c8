"""Registering custom calls with a plugin, and finding out whether it kept them."""

from libc.stdint cimport uintptr_t

from rtcore._native cimport _pjrt_abi as abi
from rtcore._native._base cimport check_caller


cdef extern from "ffi_abi.h" namespace "pjrt" nogil:
    cppclass Gpu_Register_Custom_Call:
        const char* function_name
        size_t function_name_size
        int api_version
        void* handler_execute

    cppclass Gpu_Custom_Call:
        void* custom_call(Gpu_Register_Custom_Call*)

    cppclass FFI_Register_Handler:
        const char* target_name
        size_t target_name_size
        void* handler
        const char* platform_name
        size_t platform_name_size

    cppclass FFI_Extension:
        void* register_handler(FFI_Register_Handler*)


cdef extern from "ffi_abi.h" namespace "ffi" nogil:
    const int Extension_Metadata

    cppclass Extension_Base:
        int type

    cppclass Api_Version:
        int major_version, minor_version

    cppclass Metadata:
        Api_Version api_version

    cppclass Metadata_Extension:
        Metadata* metadata

    cppclass ByteSpan:
        const char* ptr
        size_t len

    cppclass Handler_Bundle:
        void* execute

    cppclass Handler_Register_Args:
        ByteSpan name, platform
        Handler_Bundle bundle

    cppclass Error_GetMessage_Args:
        void* error
        const char* message

    cppclass Error_Destroy_Args:
        void* error

    cppclass FfiApi "ffi::Api":
        Api_Version api_version
        void XLA_FFI_Error_GetMessage(Error_GetMessage_Args*)
        void XLA_FFI_Error_Destroy(Error_Destroy_Args*)
        void* XLA_FFI_Handler_Register(Handler_Register_Args*)

    cppclass CallFrame:
        Extension_Base* extension_start
        const FfiApi* api


cdef enum:
    FIRST_MINOR_WITH_THIS_FFI_EXTENSION = 81

# Set by `probe`, under the GIL of the thread that registers it.
cdef const FfiApi* probed = NULL


cdef void* probe(CallFrame* frame) noexcept nogil:
    """A handler that does nothing. XLA asks each new handler for its version, and so shows its FFI table."""
    global probed
    if frame.extension_start != NULL and frame.extension_start.type == Extension_Metadata:
        probed = frame.api
        (<Metadata_Extension*>frame.extension_start).metadata.api_version = frame.api.api_version
    return NULL


cdef Gpu_Custom_Call* gpu_extension(Table table) noexcept:
    return <Gpu_Custom_Call*>table.extension(abi.Extension_Type_Gpu_Custom_Call, sizeof(Gpu_Custom_Call))


cdef FFI_Extension* ffi_extension(Table table) noexcept:
    if table.api.pjrt_api_version.minor_version < FIRST_MINOR_WITH_THIS_FFI_EXTENSION:
        return NULL
    return <FFI_Extension*>table.extension(abi.Extension_Type_FFI, sizeof(FFI_Extension))


def has_gpu_extension(Table table not None):
    return gpu_extension(table) != NULL


def has_ffi_extension(Table table not None):
    return ffi_extension(table) != NULL


def register(Table table not None, bytes name not None, uintptr_t function, bytes platform, bint typed):
    """Through the FFI extension, or with no platform through the GPU's. The plugin must have that one."""
    cdef Gpu_Register_Custom_Call gpu
    cdef FFI_Register_Handler args
    check_caller()
    if platform is None:
        gpu.function_name, gpu.function_name_size = name, len(name)
        gpu.api_version, gpu.handler_execute = typed, <void*>function
        check(table, gpu_extension(table).custom_call(&gpu), "PJRT_Gpu_Register_Custom_Call")
    else:
        args.target_name, args.target_name_size, args.handler = name, len(name), <void*>function
        args.platform_name, args.platform_name_size = platform, len(platform)
        check(table, ffi_extension(table).register_handler(&args), "PJRT_FFI_Register_Handler")


def refusal(Table table not None, bytes name not None, uintptr_t handler, bytes platform):
    """Why XLA does not hold `handler` under `name`, or None if it does, and its FFI version.

    Both extensions drop XLA's answer and report success. So the request is repeated to XLA itself, which
    accepts a handler that it has already. A plugin that is not built on XLA gives no answer, and no version.
    """
    global probed
    cdef Handler_Register_Args args
    cdef Error_GetMessage_Args message
    cdef Error_Destroy_Args release
    probed = NULL
    register(table, b"rtcore.ffi_probe", <uintptr_t>&probe, platform, True)
    cdef const FfiApi* api = probed
    if api == NULL:
        return None, None
    version = api.api_version.major_version, api.api_version.minor_version
    platform = platform or b"gpu"
    args.name.ptr, args.name.len = name, len(name)
    args.platform.ptr, args.platform.len = platform, len(platform)
    args.bundle.execute = <void*>handler
    message.error = release.error = api.XLA_FFI_Handler_Register(&args)
    if message.error == NULL:
        return None, version
    api.XLA_FFI_Error_GetMessage(&message)
    try:
        return message.message.decode("utf-8", "replace"), version
    finally:
        api.XLA_FFI_Error_Destroy(&release)
