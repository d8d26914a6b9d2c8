# pjrt_abi.h for Cython, without the fields that stay zero.
from libc.stdint cimport int64_t


cdef extern from "pjrt_abi.h" namespace "pjrt" nogil:
    const int API_MAJOR
    const int Extension_Type_Gpu_Custom_Call, Extension_Type_FFI
    const int Error_Code_UNKNOWN, Error_Code_UNIMPLEMENTED
    const int NamedValue_kString, NamedValue_kInt64, NamedValue_kInt64List
    const int NamedValue_kFloat, NamedValue_kBool
    const int HostBufferSemantics_kImmutableOnlyDuringCall, Buffer_MemoryLayout_Type_Tiled
    void* const NO_SUCH_FUNCTION

    ctypedef void (*Callback)(void*, void*) noexcept nogil
    ctypedef void (*Deleter)(void*) noexcept nogil

    void* invoke[Args](const Api* api, Args* args)
    void invoke_infallible[Args](const Api* api, Args* args)

    cppclass Extension_Base:
        size_t struct_size
        int type
        const Extension_Base* next

    cppclass Api_Version:
        int major_version, minor_version

    cppclass Api:
        size_t struct_size
        const Extension_Base* extension_start
        Api_Version pjrt_api_version

    cppclass NamedValue:
        const char* name
        size_t name_size
        int type
        const char* string_value
        int64_t int64_value
        const int64_t* int64_array_value
        float float_value
        bint bool_value
        size_t value_size

    cppclass Program:
        char* code
        size_t code_size
        const char* format
        size_t format_size

    cppclass Buffer_MemoryLayout_Tiled:
        const int64_t* minor_to_major
        size_t minor_to_major_size

    cppclass Buffer_MemoryLayout:
        Buffer_MemoryLayout_Tiled tiled
        int type

    cppclass ExecuteOptions:
        int launch_id
        const int64_t* non_donatable_input_indices
        size_t num_non_donatable_input_indices

    cppclass Error_Destroy:
        const char* call
        void* error

    cppclass Error_Message:
        const char* call
        void* error
        const char* message
        size_t message_size

    cppclass Error_GetCode:
        const char* call
        void* error
        int code

    cppclass Plugin_Initialize:
        const char* call

    cppclass Plugin_Attributes:
        const char* call
        const NamedValue* attributes
        size_t num_attributes

    cppclass Event_Destroy:
        const char* call
        void* event

    cppclass Event_IsReady:
        const char* call
        void* event
        bint is_ready

    cppclass Event_Error:
        const char* call
        void* event

    cppclass Event_OnReady:
        const char* call
        void* event
        Callback callback
        void* user_arg

    cppclass Client_Create:
        const char* call
        const NamedValue* create_options
        size_t num_options
        void* client

    cppclass Client_Destroy:
        const char* call
        void* client

    cppclass Client_PlatformName:
        const char* call
        void* client
        const char* platform_name
        size_t platform_name_size

    cppclass Client_PlatformVersion:
        const char* call
        void* client
        const char* platform_version
        size_t platform_version_size

    cppclass Client_AddressableDevices:
        const char* call
        void* client
        void** addressable_devices
        size_t num_addressable_devices

    cppclass Client_Compile:
        const char* call
        void* client
        const Program* program
        const char* compile_options
        size_t compile_options_size
        void* executable

    cppclass Client_BufferFromHostBuffer:
        const char* call
        void* client
        const void* data
        int type
        const int64_t* dims
        size_t num_dims
        int host_buffer_semantics
        void* device
        void* done_with_host_buffer
        void* buffer

    cppclass Client_CreateViewOfDeviceBuffer:
        const char* call
        void* client
        void* device_buffer_ptr
        const int64_t* dims
        size_t num_dims
        int element_type
        Buffer_MemoryLayout* layout
        void* device
        Callback on_delete_callback
        void* on_delete_callback_arg
        void* buffer
        void* memory

    cppclass Device_GetDescription:
        const char* call
        void* device
        void* device_description

    cppclass Device_LocalHardwareId:
        const char* call
        void* device
        int local_hardware_id

    cppclass Device_DefaultMemory:
        const char* call
        void* device
        void* memory

    cppclass DeviceDescription_Id:
        const char* call
        void* device_description
        int id

    cppclass DeviceDescription_Kind:
        const char* call
        void* device_description
        const char* device_kind
        size_t device_kind_size

    cppclass Executable_Destroy:
        const char* call
        void* executable

    cppclass Executable_NumOutputs:
        const char* call
        void* executable
        size_t num_outputs

    cppclass Executable_OptimizedProgram:
        const char* call
        void* executable
        Program* program

    cppclass Executable_Serialize:
        const char* call
        void* executable
        const char* serialized_bytes
        size_t serialized_bytes_size
        void* serialized_executable
        Deleter serialized_executable_deleter

    cppclass Executable_DeserializeAndLoad:
        const char* call
        void* client
        const char* serialized_executable
        size_t serialized_executable_size
        void* loaded_executable
        const char* overridden_serialized_compile_options
        size_t overridden_serialized_compile_options_size

    cppclass LoadedExecutable_Destroy:
        const char* call
        void* executable

    cppclass LoadedExecutable_GetExecutable:
        const char* call
        void* loaded_executable
        void* executable

    cppclass LoadedExecutable_AddressableDevices:
        const char* call
        void* executable
        void** addressable_devices
        size_t num_addressable_devices

    cppclass LoadedExecutable_Execute:
        const char* call
        void* executable
        ExecuteOptions* options
        void*** argument_lists
        size_t num_devices
        size_t num_args
        void*** output_lists
        void** device_complete_events
        void* execute_device

    cppclass Buffer_Destroy:
        const char* call
        void* buffer

    cppclass Buffer_OnDeviceSizeInBytes:
        const char* call
        void* buffer
        size_t on_device_size_in_bytes

    cppclass Buffer_CopyToDevice:
        const char* call
        void* buffer
        void* dst_device
        void* dst_buffer

    cppclass Buffer_ToHostBuffer:
        const char* call
        void* src
        Buffer_MemoryLayout* host_layout
        void* dst
        size_t dst_size
        void* event

    cppclass Buffer_ReadyEvent:
        const char* call
        void* buffer
        void* event

    cppclass Buffer_IncreaseExternalReferenceCount:
        const char* call
        void* buffer

    cppclass Buffer_DecreaseExternalReferenceCount:
        const char* call
        void* buffer

    cppclass Buffer_OpaqueDeviceMemoryDataPointer:
        const char* call
        void* buffer
        void* device_memory_ptr
