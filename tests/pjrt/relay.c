// Passes every call on to the real plugin, and counts the handles that are alive. It can also claim another
// API version or leave out a function, which no installable plugin would let the tests see.
#include <dlfcn.h>
#include <stdatomic.h>

#include "pjrt_c_api.h"

atomic_long clients, executables, buffers, events, references, outlived_client;

static const PJRT_Api* real;
static PJRT_Api relayed;

#define COUNTED(function, on_success)                          \
    static PJRT_Error* function(PJRT_##function##_Args* args) { \
        PJRT_Error* error = real->PJRT_##function(args);       \
        if (!error) on_success;                                \
        return error;                                          \
    }

static void count_execution(PJRT_LoadedExecutable_Execute_Args* args) {
    PJRT_LoadedExecutable_GetExecutable_Args inner = {sizeof inner, NULL, args->executable};
    real->PJRT_LoadedExecutable_GetExecutable(&inner);
    PJRT_Executable_NumOutputs_Args outputs = {sizeof outputs, NULL, inner.executable};
    real->PJRT_Executable_NumOutputs(&outputs);
    PJRT_Executable_Destroy_Args done = {sizeof done, NULL, inner.executable};
    real->PJRT_Executable_Destroy(&done);
    buffers += args->num_devices * outputs.num_outputs;
    events += args->num_devices;
}

#define FUNCTIONS(X)                                                                          \
    X(Client_Create, ++clients)                                                               \
    X(Client_Destroy, outlived_client += --clients ? 0 : executables + buffers + references)  \
    X(Client_Compile, ++executables)                                                          \
    X(Executable_DeserializeAndLoad, ++executables)                                           \
    X(LoadedExecutable_GetExecutable, ++executables)                                          \
    X(LoadedExecutable_Destroy, --executables)                                                \
    X(Executable_Destroy, --executables)                                                      \
    X(LoadedExecutable_Execute, count_execution(args))                                        \
    X(Client_BufferFromHostBuffer, (++buffers, ++events))                                     \
    X(Client_CreateViewOfDeviceBuffer, ++buffers)                                             \
    X(Buffer_CopyToDevice, ++buffers)                                                         \
    X(Buffer_Destroy, --buffers)                                                              \
    X(Buffer_IncreaseExternalReferenceCount, ++references)                                    \
    X(Buffer_DecreaseExternalReferenceCount, --references)                                    \
    X(Buffer_ReadyEvent, ++events)                                                            \
    X(Buffer_ToHostBuffer, ++events)                                                          \
    X(Event_Destroy, --events)

FUNCTIONS(COUNTED)

void relay_to(const char* path, int major, int minor, int minimal) {
    real = ((const PJRT_Api* (*)(void))dlsym(dlopen(path, RTLD_NOW), "GetPjrtApi"))();
    relayed = *real;
#define INSTALL(function, on_success) relayed.PJRT_##function = function;
    FUNCTIONS(INSTALL)
    relayed.pjrt_api_version.major_version = major;
    relayed.pjrt_api_version.minor_version = minor;
    if (minimal) {
        relayed.extension_start = NULL;
        relayed.PJRT_Executable_OptimizedProgram = NULL;
        relayed.PJRT_Executable_Serialize = NULL;
        relayed.struct_size = offsetof(PJRT_Api, PJRT_Client_CreateViewOfDeviceBuffer);
    }
}

const PJRT_Api* GetPjrtApi(void) { return real ? &relayed : NULL; }
