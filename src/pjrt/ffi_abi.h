// The two PJRT extensions that register custom calls, and the part of XLA's FFI that says why one was
// refused. ffi::Name stands for XLA_FFI_Name, which tests/pjrt/test_abi.py checks against jaxlib's header.
// No package ships the extensions' headers; the tests register through both, on real plugins.
#pragma once

#include "pjrt_abi.h"

namespace pjrt {

struct Gpu_Register_Custom_Call {
    size_t struct_size = sizeof(Gpu_Register_Custom_Call);
    const char* function_name{};
    size_t function_name_size{};
    int api_version{};  // 0: untyped; 1: an FFI handler
    void* handler_instantiate{};
    void* handler_prepare{};
    void* handler_initialize{};
    void* handler_execute{};
};

struct Gpu_Custom_Call {
    Extension_Base base;
    void* (*custom_call)(Gpu_Register_Custom_Call*);
};

// As it is from API 0.81 on. Earlier, an int came before the handler.
struct FFI_Register_Handler {
    size_t struct_size = offsetof(FFI_Register_Handler, traits) + sizeof(traits);
    const char* target_name{};
    size_t target_name_size{};
    void* handler{};
    const char* platform_name{};
    size_t platform_name_size{};
    uint32_t traits{};
};

struct FFI_Extension {
    Extension_Base base;
    void* type_register;
    void* user_data_add;
    void* (*register_handler)(FFI_Register_Handler*);
};

}  // namespace pjrt

namespace ffi {

constexpr int Extension_Metadata = 1;

struct Extension_Base {
    size_t struct_size;
    int type;
    Extension_Base* next;
};

struct Api_Version {
    RT_PJRT_STRUCT(Api_Version, minor_version);
    int major_version{};
    int minor_version{};
};

struct Metadata {
    size_t struct_size;
    Api_Version api_version;
};

struct Metadata_Extension {
    Extension_Base extension_base;
    Metadata* metadata;
};

struct ByteSpan {
    const char* ptr{};
    size_t len{};
};

struct Handler_Bundle {
    void* instantiate{};
    void* prepare{};
    void* initialize{};
    void* execute{};
};

struct Handler_Register_Args {
    RT_PJRT_STRUCT(Handler_Register_Args, traits);
    ByteSpan name{};
    ByteSpan platform{};
    Handler_Bundle bundle{};
    uint32_t traits{};
};

struct Error_GetMessage_Args {
    RT_PJRT_STRUCT(Error_GetMessage_Args, message);
    void* error{};
    const char* message{};
};

struct Error_Destroy_Args {
    RT_PJRT_STRUCT(Error_Destroy_Args, error);
    void* error{};
};

struct Api {
    size_t struct_size;
    Extension_Base* extension_start;
    Api_Version api_version;
    void* internal_api;
    void* XLA_FFI_Error_Create;
    void (*XLA_FFI_Error_GetMessage)(Error_GetMessage_Args*);
    void (*XLA_FFI_Error_Destroy)(Error_Destroy_Args*);
    void* (*XLA_FFI_Handler_Register)(Handler_Register_Args*);
};

struct CallFrame {
    size_t struct_size;
    Extension_Base* extension_start;
    const Api* api;
};

}  // namespace ffi
