"""A loaded plugin's function table: its version, attributes, extensions and errors."""

cimport cython
from libc.stdint cimport uintptr_t

from rtcore._native cimport _pjrt_abi as abi
from rtcore._native._pjrt_abi cimport invoke, invoke_infallible
from rtcore._native._base cimport check_caller, note_backend_started

ctypedef const Api* (*GetApi)() noexcept nogil

API_MAJOR = abi.API_MAJOR


cdef str to_text(const char* start, size_t size):
    return start[:size].decode("utf-8", "replace") if size else ""


cdef void discard(const Api* api, void* error) noexcept nogil:
    cdef abi.Error_Destroy args
    if error != NULL and error != abi.NO_SUCH_FUNCTION:
        args.error = error
        invoke_infallible(api, &args)


cdef object to_python(const abi.NamedValue* value):
    if value.type == abi.NamedValue_kString:
        return to_text(value.string_value, value.value_size)
    if value.type == abi.NamedValue_kInt64:
        return value.int64_value
    if value.type == abi.NamedValue_kInt64List:
        return tuple([value.int64_array_value[i] for i in range(value.value_size)])
    if value.type == abi.NamedValue_kFloat:
        return value.float_value
    if value.type == abi.NamedValue_kBool:
        return value.bool_value
    return None


@cython.final
@cython.no_gc
cdef class Table:
    """What `GetPjrtApi`, at the address `entry`, returns. `translate(code, message, call)` makes errors."""

    def __cinit__(self, uintptr_t entry, translate):
        check_caller()
        self.api, self.translate = (<GetApi>entry)(), translate
        if self.api == NULL or self.api.struct_size < sizeof(Api):
            raise ValueError("its GetPjrtApi returns no function table")

    @property
    def version(self):
        return self.api.pjrt_api_version.major_version, self.api.pjrt_api_version.minor_version

    def initialize(self):
        cdef abi.Plugin_Initialize args
        cdef void* error
        note_backend_started()
        with nogil:
            error = invoke(self.api, &args)
        check(self, error, args.call)

    def attributes(self):
        cdef abi.Plugin_Attributes args
        check(self, invoke(self.api, &args), args.call)
        return {
            to_text(args.attributes[i].name, args.attributes[i].name_size): to_python(&args.attributes[i])
            for i in range(args.num_attributes)
        }

    cdef object exception(self, void* error, const char* call):
        cdef abi.Error_GetCode code
        cdef abi.Error_Message message
        if error == abi.NO_SUCH_FUNCTION:
            return self.translate(abi.Error_Code_UNIMPLEMENTED, "the plugin lacks it", call.decode())
        code.error = message.error = error
        code.code = abi.Error_Code_UNKNOWN
        discard(self.api, invoke(self.api, &code))
        invoke_infallible(self.api, &message)
        return self.translate(code.code, to_text(message.message, message.message_size), call.decode())

    cdef int fail(self, void* error, const char* call) except -1:
        """Raises an error, and frees it."""
        try:
            raise self.exception(error, call)
        finally:
            discard(self.api, error)

    cdef const Extension_Base* extension(self, int kind, size_t size) noexcept:
        """Null if the plugin has none of this kind, or one from before it grew to `size` bytes."""
        cdef const Extension_Base* found = self.api.extension_start
        while found != NULL and found.type != kind:
            found = found.next
        return found if found != NULL and found.struct_size >= size else NULL
