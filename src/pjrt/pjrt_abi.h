// The part of the PJRT C API, version 0.81, that rtcore uses. pjrt::Name stands for PJRT_Name, or for a
// function's PJRT_Name_Args. tests/pjrt/test_abi.py checks every number here against the plugin's header.
#pragma once

#include <cstddef>
#include <cstdint>

namespace pjrt {

constexpr int API_MAJOR = 0;
constexpr int Extension_Type_Gpu_Custom_Call = 0;
constexpr int Extension_Type_FFI = 5;
constexpr int Error_Code_UNKNOWN = 2;
constexpr int Error_Code_UNIMPLEMENTED = 12;
constexpr int NamedValue_kString = 0;
constexpr int NamedValue_kInt64 = 1;
constexpr int NamedValue_kInt64List = 2;
constexpr int NamedValue_kFloat = 3;
constexpr int NamedValue_kBool = 4;
constexpr int HostBufferSemantics_kImmutableOnlyDuringCall = 0;
constexpr int Buffer_MemoryLayout_Type_Tiled = 0;

using Callback = void (*)(void*, void*);
using Deleter = void (*)(void*);

// A struct begins with its size up to the end of its last field, and the rest starts as zeros.
#define RT_PJRT_STRUCT(Name, last)                                  \
    size_t struct_size = offsetof(Name, last) + sizeof(Name::last); \
    void* extension_start{}

#define RT_PJRT_FUNCTION(Name, index, last)            \
    static constexpr size_t slot = index;              \
    static constexpr const char* call = "PJRT_" #Name; \
    RT_PJRT_STRUCT(Name, last)

struct Extension_Base {
    size_t struct_size;
    int type;
    const Extension_Base* next;
};

struct Api_Version {
    RT_PJRT_STRUCT(Api_Version, minor_version);
    int major_version{};
    int minor_version{};
};

// The functions follow it.
struct Api {
    size_t struct_size;
    const Extension_Base* extension_start;
    Api_Version pjrt_api_version;
};

struct NamedValue {
    RT_PJRT_STRUCT(NamedValue, value_size);
    const char* name{};
    size_t name_size{};
    int type{};
    union {
        const char* string_value{};
        int64_t int64_value;
        const int64_t* int64_array_value;
        float float_value;
        bool bool_value;
    };
    size_t value_size{};
};

struct Program {
    RT_PJRT_STRUCT(Program, format_size);
    char* code{};
    size_t code_size{};
    const char* format{};
    size_t format_size{};
};

struct Buffer_MemoryLayout_Tiled {
    RT_PJRT_STRUCT(Buffer_MemoryLayout_Tiled, num_tiles);
    const int64_t* minor_to_major{};
    size_t minor_to_major_size{};
    const int64_t* tile_dims{};
    const size_t* tile_dim_sizes{};
    size_t num_tiles{};
};

struct Buffer_MemoryLayout {
    RT_PJRT_STRUCT(Buffer_MemoryLayout, type);
    Buffer_MemoryLayout_Tiled tiled{};
    int type{};
};

struct ExecuteOptions {
    RT_PJRT_STRUCT(ExecuteOptions, incarnation_ids);
    void* send_callbacks{};
    void* recv_callbacks{};
    size_t num_send_ops{};
    size_t num_recv_ops{};
    int launch_id{};
    const int64_t* non_donatable_input_indices{};
    size_t num_non_donatable_input_indices{};
    void* context{};
    const char* call_location{};
    size_t num_tasks{};
    int* task_ids{};
    int64_t* incarnation_ids{};
};

struct Error_Destroy {
    RT_PJRT_FUNCTION(Error_Destroy, 0, error);
    void* error{};
};

struct Error_Message {
    RT_PJRT_FUNCTION(Error_Message, 1, message_size);
    void* error{};
    const char* message{};
    size_t message_size{};
};

struct Error_GetCode {
    RT_PJRT_FUNCTION(Error_GetCode, 2, code);
    void* error{};
    int code{};
};

struct Plugin_Initialize {
    RT_PJRT_FUNCTION(Plugin_Initialize, 3, extension_start);
};

struct Plugin_Attributes {
    RT_PJRT_FUNCTION(Plugin_Attributes, 4, num_attributes);
    const NamedValue* attributes{};
    size_t num_attributes{};
};

struct Event_Destroy {
    RT_PJRT_FUNCTION(Event_Destroy, 5, event);
    void* event{};
};

struct Event_IsReady {
    RT_PJRT_FUNCTION(Event_IsReady, 6, is_ready);
    void* event{};
    bool is_ready{};
};

struct Event_Error {
    RT_PJRT_FUNCTION(Event_Error, 7, event);
    void* event{};
};

struct Event_OnReady {
    RT_PJRT_FUNCTION(Event_OnReady, 9, user_arg);
    void* event{};
    Callback callback{};
    void* user_arg{};
};

struct Client_Create {
    RT_PJRT_FUNCTION(Client_Create, 10, kv_try_get_user_arg);
    const NamedValue* create_options{};
    size_t num_options{};
    void* kv_get_callback{};
    void* kv_get_user_arg{};
    void* kv_put_callback{};
    void* kv_put_user_arg{};
    void* client{};
    void* kv_try_get_callback{};
    void* kv_try_get_user_arg{};
};

struct Client_Destroy {
    RT_PJRT_FUNCTION(Client_Destroy, 11, client);
    void* client{};
};

struct Client_PlatformName {
    RT_PJRT_FUNCTION(Client_PlatformName, 12, platform_name_size);
    void* client{};
    const char* platform_name{};
    size_t platform_name_size{};
};

struct Client_PlatformVersion {
    RT_PJRT_FUNCTION(Client_PlatformVersion, 14, platform_version_size);
    void* client{};
    const char* platform_version{};
    size_t platform_version_size{};
};

struct Client_AddressableDevices {
    RT_PJRT_FUNCTION(Client_AddressableDevices, 16, num_addressable_devices);
    void* client{};
    void** addressable_devices{};
    size_t num_addressable_devices{};
};

struct Client_Compile {
    RT_PJRT_FUNCTION(Client_Compile, 20, executable);
    void* client{};
    const Program* program{};
    const char* compile_options{};
    size_t compile_options_size{};
    void* executable{};
};

struct Client_BufferFromHostBuffer {
    RT_PJRT_FUNCTION(Client_BufferFromHostBuffer, 22, buffer);
    void* client{};
    const void* data{};
    int type{};
    const int64_t* dims{};
    size_t num_dims{};
    const int64_t* byte_strides{};
    size_t num_byte_strides{};
    int host_buffer_semantics{};
    void* device{};
    void* memory{};
    void* device_layout{};
    void* done_with_host_buffer{};
    void* buffer{};
};

struct Client_CreateViewOfDeviceBuffer {
    RT_PJRT_FUNCTION(Client_CreateViewOfDeviceBuffer, 93, memory);
    void* client{};
    void* device_buffer_ptr{};
    const int64_t* dims{};
    size_t num_dims{};
    int element_type{};
    Buffer_MemoryLayout* layout{};
    void* device{};
    Callback on_delete_callback{};
    void* on_delete_callback_arg{};
    intptr_t stream{};
    void* buffer{};
    void* memory{};
};

struct Device_GetDescription {
    RT_PJRT_FUNCTION(Device_GetDescription, 29, device_description);
    void* device{};
    void* device_description{};
};

struct Device_LocalHardwareId {
    RT_PJRT_FUNCTION(Device_LocalHardwareId, 31, local_hardware_id);
    void* device{};
    int local_hardware_id{};
};

struct Device_DefaultMemory {
    RT_PJRT_FUNCTION(Device_DefaultMemory, 33, memory);
    void* device{};
    void* memory{};
};

struct DeviceDescription_Id {
    RT_PJRT_FUNCTION(DeviceDescription_Id, 23, id);
    void* device_description{};
    int id{};
};

struct DeviceDescription_Kind {
    RT_PJRT_FUNCTION(DeviceDescription_Kind, 26, device_kind_size);
    void* device_description{};
    const char* device_kind{};
    size_t device_kind_size{};
};

struct Executable_Destroy {
    RT_PJRT_FUNCTION(Executable_Destroy, 40, executable);
    void* executable{};
};

struct Executable_NumOutputs {
    RT_PJRT_FUNCTION(Executable_NumOutputs, 44, num_outputs);
    void* executable{};
    size_t num_outputs{};
};

struct Executable_OptimizedProgram {
    RT_PJRT_FUNCTION(Executable_OptimizedProgram, 48, program);
    void* executable{};
    Program* program{};
};

struct Executable_Serialize {
    RT_PJRT_FUNCTION(Executable_Serialize, 49, serialized_executable_deleter);
    void* executable{};
    const char* serialized_bytes{};
    size_t serialized_bytes_size{};
    void* serialized_executable{};
    Deleter serialized_executable_deleter{};
};

struct Executable_DeserializeAndLoad {
    RT_PJRT_FUNCTION(Executable_DeserializeAndLoad, 56, overridden_serialized_compile_options_size);
    void* client{};
    const char* serialized_executable{};
    size_t serialized_executable_size{};
    void* loaded_executable{};
    const char* overridden_serialized_compile_options{};
    size_t overridden_serialized_compile_options_size{};
};

struct LoadedExecutable_Destroy {
    RT_PJRT_FUNCTION(LoadedExecutable_Destroy, 50, executable);
    void* executable{};
};

struct LoadedExecutable_GetExecutable {
    RT_PJRT_FUNCTION(LoadedExecutable_GetExecutable, 51, executable);
    void* loaded_executable{};
    void* executable{};
};

struct LoadedExecutable_AddressableDevices {
    RT_PJRT_FUNCTION(LoadedExecutable_AddressableDevices, 52, num_addressable_devices);
    void* executable{};
    void** addressable_devices{};
    size_t num_addressable_devices{};
};

struct LoadedExecutable_Execute {
    RT_PJRT_FUNCTION(LoadedExecutable_Execute, 55, execute_device);
    void* executable{};
    ExecuteOptions* options{};
    void*** argument_lists{};
    size_t num_devices{};
    size_t num_args{};
    void*** output_lists{};
    void** device_complete_events{};
    void* execute_device{};
};

struct Buffer_Destroy {
    RT_PJRT_FUNCTION(Buffer_Destroy, 58, buffer);
    void* buffer{};
};

struct Buffer_OnDeviceSizeInBytes {
    RT_PJRT_FUNCTION(Buffer_OnDeviceSizeInBytes, 64, on_device_size_in_bytes);
    void* buffer{};
    size_t on_device_size_in_bytes{};
};

struct Buffer_CopyToDevice {
    RT_PJRT_FUNCTION(Buffer_CopyToDevice, 69, dst_buffer);
    void* buffer{};
    void* dst_device{};
    void* dst_buffer{};
};

struct Buffer_ToHostBuffer {
    RT_PJRT_FUNCTION(Buffer_ToHostBuffer, 70, event);
    void* src{};
    Buffer_MemoryLayout* host_layout{};
    void* dst{};
    size_t dst_size{};
    void* event{};
};

struct Buffer_ReadyEvent {
    RT_PJRT_FUNCTION(Buffer_ReadyEvent, 72, event);
    void* buffer{};
    void* event{};
};

struct Buffer_IncreaseExternalReferenceCount {
    RT_PJRT_FUNCTION(Buffer_IncreaseExternalReferenceCount, 74, buffer);
    void* buffer{};
};

struct Buffer_DecreaseExternalReferenceCount {
    RT_PJRT_FUNCTION(Buffer_DecreaseExternalReferenceCount, 75, buffer);
    void* buffer{};
};

struct Buffer_OpaqueDeviceMemoryDataPointer {
    RT_PJRT_FUNCTION(Buffer_OpaqueDeviceMemoryDataPointer, 76, device_memory_ptr);
    void* buffer{};
    void* device_memory_ptr{};
};

// The error from a function that the plugin's table lacks.
static void* const NO_SUCH_FUNCTION = reinterpret_cast<void*>(1);

template <class Result, class Args>
auto find(const Api* api) {
    using Function = Result (*)(Args*);
    const bool listed = sizeof(Api) + (Args::slot + 1) * sizeof(Function) <= api->struct_size;
    return listed ? reinterpret_cast<const Function*>(api + 1)[Args::slot] : nullptr;
}

// Returns an error, which the caller owns, or null.
template <class Args>
void* invoke(const Api* api, Args* args) {
    const auto function = find<void*, Args>(api);
    return function ? function(args) : NO_SUCH_FUNCTION;
}

template <class Args>
void invoke_infallible(const Api* api, Args* args) {
    if (const auto function = find<void, Args>(api)) function(args);
}

}  // namespace pjrt
