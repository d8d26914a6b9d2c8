"""The CUDA backend's modules and kernels."""

from libc.stdint cimport uint32_t, uint64_t
from libc.string cimport memchr, memcmp
from libcpp.vector cimport vector

cimport cuda.bindings.cydriver as cu

from rtcore._native._backend cimport (
    RT_INVALID_VALUE, RT_NOT_FOUND, RT_OK, RT_TEXT_SIZE, rt_backend, rt_function_info,
)

cdef extern from "<string.h>" nogil:
    const void* memmem(const void* text, size_t size, const char* wanted, size_t wanted_size)


cdef bint may_print(const void* image, uint64_t nbytes) noexcept nogil:
    """A cubin or PTX that prints names vprintf. Anything else, such as a fatbin, may be compressed."""
    cdef const char* start = <const char*>image
    cdef bint readable = nbytes >= 4 and (
        memcmp(start, <const char*>b"\x7fELF", 4) == 0
        or (memchr(start, 0, nbytes - 1) == NULL and memmem(start, nbytes, ".version", 8) != NULL)
    )
    return not readable or memmem(start, nbytes, "vprintf", 7) != NULL


cdef int module_load(
    void* gpu, const void* image, uint64_t nbytes, void** module, char* log,
) except? -1 nogil:
    cdef ContextScope scope
    cdef cu.CUjit_option[2] options = [cu.CU_JIT_ERROR_LOG_BUFFER, cu.CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES]
    cdef (void*)[2] values = [<void*>log, <void*><size_t>RT_TEXT_SIZE]
    if may_print(image, nbytes):
        store_flag(&(<Gpu*>gpu).may_print, True)
    return enter_relaxed(gpu, &scope) or leave(
        &scope, cu.cuModuleLoadDataEx(<cu.CUmodule*>module, image, 2, options, values), "cuModuleLoadDataEx")


cdef int module_unload(void* gpu, void* module) except? -1 nogil:
    cdef ContextScope scope
    return enter_relaxed(gpu, &scope) or leave(
        &scope, cu.cuModuleUnload(<cu.CUmodule>module), "cuModuleUnload")


cdef int module_symbols(
    void* gpu, void* module, void* visitor, int (*visit)(void*, const char*) except? -1 nogil,
) except? -1 nogil:
    cdef ContextScope scope
    cdef unsigned int index, count = 0
    cdef vector[cu.CUfunction] functions
    cdef vector[const char*] symbols
    cdef int status = enter_relaxed(gpu, &scope)
    if status != RT_OK:
        return status
    status = checked(cu.cuModuleGetFunctionCount(&count, <cu.CUmodule>module), "cuModuleGetFunctionCount")
    functions.resize(count)
    symbols.resize(count)
    if status == RT_OK and count:
        status = checked(
            cu.cuModuleEnumerateFunctions(functions.data(), count, <cu.CUmodule>module),
            "cuModuleEnumerateFunctions",
        )
    for index in range(count):
        status = status or checked(cu.cuFuncGetName(&symbols[index], functions[index]), "cuFuncGetName")
    leave(&scope, status, NULL)
    for index in range(count):
        status = status or visit(visitor, symbols[index])
    return status


cdef int function_attribute(void* function, cu.CUfunction_attribute which, uint32_t* value) except? -1 nogil:
    return checked(cu.cuFuncGetAttribute(<int*>value, which, <cu.CUfunction>function), "cuFuncGetAttribute")


cdef int load_function(cu.CUmodule module, const char* symbol, cu.CUfunction* function) except? -1 nogil:
    # Loading is lazy, and a load inside the first launch could wait behind blocked work.
    return (
        checked(cu.cuModuleGetFunction(function, module, symbol), "cuModuleGetFunction")
        or checked(cu.cuFuncLoad(function[0]), "cuFuncLoad")
    )


cdef int module_function(
    void* gpu, void* module, const char* symbol, void** function, rt_function_info* info,
) except? -1 nogil:
    cdef ContextScope scope
    cdef int status = enter_relaxed(gpu, &scope)
    if status != RT_OK:
        return status
    status = (
        load_function(<cu.CUmodule>module, symbol, <cu.CUfunction*>function)
        or function_attribute(
            function[0], cu.CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK, &info.max_threads_per_block)
        or function_attribute(function[0], cu.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, &info.static_shared_bytes)
        or function_attribute(
            function[0], cu.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, &info.max_dynamic_shared_bytes)
        or function_attribute(function[0], cu.CU_FUNC_ATTRIBUTE_NUM_REGS, &info.registers)
        or function_attribute(function[0], cu.CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES, &info.local_bytes)
        or function_attribute(function[0], cu.CU_FUNC_ATTRIBUTE_CONST_SIZE_BYTES, &info.constant_bytes)
    )
    return leave(&scope, status, NULL)


cdef int module_variable(
    void* gpu, void* module, const char* symbol, uint64_t* pointer, uint64_t* nbytes,
) except? -1 nogil:
    cdef ContextScope scope
    return enter_relaxed(gpu, &scope) or leave(
        &scope,
        cu.cuModuleGetGlobal(<cu.CUdeviceptr*>pointer, <size_t*>nbytes, <cu.CUmodule>module, symbol),
        "cuModuleGetGlobal",
    )


cdef int function_parameter(void* gpu, void* function, uint32_t index, uint64_t* nbytes) except? -1 nogil:
    # Before CUDA 13.2 the only way to learn the count is to ask past the end.
    cdef ContextScope scope
    cdef size_t offset
    cdef int status = enter_relaxed(gpu, &scope) or leave(
        &scope,
        cu.cuFuncGetParamInfo(<cu.CUfunction>function, index, &offset, <size_t*>nbytes),
        "cuFuncGetParamInfo",
    )
    return RT_NOT_FOUND if status == RT_INVALID_VALUE else status


cdef int function_allow_shared(void* gpu, void* function, uint32_t nbytes) except? -1 nogil:
    cdef ContextScope scope
    return enter_relaxed(gpu, &scope) or leave(
        &scope,
        cu.cuFuncSetAttribute(
            <cu.CUfunction>function, cu.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, nbytes),
        "cuFuncSetAttribute",
    )


cdef int function_block_size(
    void* gpu, void* function, uint32_t shared_bytes, uint32_t limit, uint32_t* block, uint32_t* min_grid,
) except? -1 nogil:
    cdef ContextScope scope
    return enter_relaxed(gpu, &scope) or leave(
        &scope,
        cu.cuOccupancyMaxPotentialBlockSize(
            <int*>min_grid, <int*>block, <cu.CUfunction>function, NULL, shared_bytes, limit),
        "cuOccupancyMaxPotentialBlockSize",
    )


cdef void add_module_slots(rt_backend* table) noexcept:
    table.module_load = module_load
    table.module_unload = module_unload
    table.module_symbols = module_symbols
    table.module_function = module_function
    table.module_variable = module_variable
    table.function_parameter = function_parameter
    table.function_allow_shared = function_allow_shared
    table.function_block_size = function_block_size
