// Modules and their functions.
#include "module.h"

#include <cstdio>
#include <fstream>
#include <iterator>

#include "capture.h"

namespace simcuda {
namespace {

void write_log(const std::string& text, CUjit_option buffer_option, CUjit_option size_option, unsigned count,
               const CUjit_option* options, void** values) {
    char* buffer = nullptr;
    void** size = nullptr;
    for (unsigned i = 0; i < count; ++i) {
        if (options[i] == buffer_option) buffer = static_cast<char*>(values[i]);
        if (options[i] == size_option) size = &values[i];
    }
    if (!buffer || !size) return;
    const auto capacity = unsigned(reinterpret_cast<uintptr_t>(*size));
    if (capacity == 0) return;
    snprintf(buffer, capacity, "%s", text.c_str());
    *size = reinterpret_cast<void*>(strlen(buffer));
}

void load_into_current(CUmodule* handle, Ref<const kernels::Image> image) {
    require(handle != nullptr);
    auto context = current_context();
    drain_for_load(context);
    flush(*context->printed);
    *handle = load_module(std::move(image), context)->as<CUmodule>();
}

Ref<Module> find_module(CUmodule handle) {
    current_context();
    return find<Module>(handle);
}

}  // namespace

Ref<const kernels::Image> load_image(const void* data, unsigned count, CUjit_option* options, void** values) {
    require(data && (count == 0 || (options && values)));
    kernels::Outcome outcome;
    Ref<const kernels::Image> image;
    {
        Unlocked unlocked;
        image = kernels::Image::load(data, {settings().architecture, settings().driver_version}, outcome);
    }
    write_log("", CU_JIT_INFO_LOG_BUFFER, CU_JIT_INFO_LOG_BUFFER_SIZE_BYTES, count, options, values);
    write_log(image ? "" : outcome.message, CU_JIT_ERROR_LOG_BUFFER, CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES,
              count, options, values);
    if (outcome.status == kernels::Status::not_supported) violate(CUDA_ERROR_NOT_SUPPORTED, outcome.message);
    require(image != nullptr, CUresult(outcome.status));
    return image;
}

Ref<const kernels::Image> load_image_file(const char* path, unsigned count, CUjit_option* options,
                                          void** values) {
    require(path != nullptr);
    std::ifstream file(path, std::ios::binary);
    require(file.is_open(), CUDA_ERROR_FILE_NOT_FOUND);
    const std::string contents(std::istreambuf_iterator<char>(file), {});
    return load_image(contents.c_str(), count, options, values);
}

Ref<Module> load_module(Ref<const kernels::Image> image, Ref<Context> context) {
    for (const kernels::Variable& variable : image->variables()) {
        if (variable.managed) not_simulated("a __managed__ variable");
        require(variable.size <= settings().device_memory, CUDA_ERROR_OUT_OF_MEMORY);
    }
    auto module = create<Module>();
    module->image = image;
    module->context = context;
    module->context_id = context->id;
    for (const kernels::Variable& variable : image->variables()) {
        auto allocation =
            new_allocation(Origin::variable, std::max<size_t>(variable.size, 1), context->device);
        allocation->context = context->as<CUcontext>();
        allocation->read_only = variable.constant;
        module->variables.push_back(allocation);
        module->variable_addresses.push_back(allocation->address);
    }
    for (size_t i = 0; i < module->variables.size(); ++i)
        image->initialize(i, module->variable_addresses.data(), module->variables[i]->storage->bytes);
    for (const kernels::Kernel& kernel : image->kernels()) {
        auto function = create<Function>();
        function->callers_to_destroy = false;
        function->module = module;
        function->index = module->functions.size();
        function->max_dynamic_shared = std::max(0, limits::shared_default - int(kernel.static_shared_bytes));
        module->functions.push_back(function);
    }
    return module;
}

void load_function(Function& function) {
    if (!function.loaded) drain_for_load(function.module->context);
    function.loaded = true;
}

void unload(Module& module) {
    if (module.unloaded_by) return;
    module.unloaded_by = this_thread().call;
    if (!module.launches.precede({}) && !process().fault)
        violation(
            format("%s: the module is unloaded with no ordering after its kernels", module.unloaded_by));
    for (auto& function : std::exchange(module.functions, {})) retire(*function);
    for (auto& variable : module.variables) {
        variable->freed_by = module.unloaded_by;
        release(*variable);
    }
    retire(module);
}

void unload_modules_of(uint64_t context_id) {
    for (auto& object : objects_of(Kind::module))
        if (object->context_id == context_id) unload(static_cast<Module&>(*object));
}

Ref<Function> find_function(CUfunction handle, Ref<Context> context) {
    if (!is_kind(Kind::kernel, handle)) return find<Function>(handle);
    return function_of_kernel(reinterpret_cast<CUkernel>(handle), context ? context : current_context());
}

size_t kernel_named(const kernels::Image& image, const char* name) {
    require(name != nullptr);
    for (size_t i = 0; i < image.kernels().size(); ++i)
        if (image.kernels()[i].name == name) return i;
    fail(CUDA_ERROR_NOT_FOUND);
}

void locate_variable(const Module& module, const char* name, CUdeviceptr* address, size_t* size) {
    require(name && (address || size));
    const auto& variables = module.image->variables();
    for (size_t i = 0; i < variables.size(); ++i) {
        if (variables[i].name != name) continue;
        set_optional(address, module.variable_addresses[i]);
        return set_optional(size, variables[i].size);
    }
    fail(CUDA_ERROR_NOT_FOUND);
}

void locate_parameter(const kernels::Kernel& kernel, size_t index, size_t* offset, size_t* size) {
    require(index < kernel.parameters.size());
    out(offset) = kernel.parameters[index].offset;
    set_optional(size, kernel.parameters[index].size);
}

int attribute_of(const Function& function, CUfunction_attribute attribute) {
    const kernels::Kernel& kernel = function.kernel();
    switch (attribute) {
        case CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK: return kernel.max_threads;
        case CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES: return kernel.static_shared_bytes;
        case CU_FUNC_ATTRIBUTE_CONST_SIZE_BYTES: return kernel.const_bytes;
        case CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES: return kernel.local_bytes;
        case CU_FUNC_ATTRIBUTE_NUM_REGS: return kernel.registers;
        case CU_FUNC_ATTRIBUTE_PTX_VERSION: return kernel.ptx_version;
        case CU_FUNC_ATTRIBUTE_BINARY_VERSION: return kernel.binary_version;
        case CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES: return function.max_dynamic_shared;
        case CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT: return function.carveout;
        case CU_FUNC_ATTRIBUTE_CLUSTER_SIZE_MUST_BE_SET: return kernel.cluster.is_explicit;
        case CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_WIDTH: return kernel.cluster.extents[0];
        case CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_HEIGHT: return kernel.cluster.extents[1];
        case CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_DEPTH: return kernel.cluster.extents[2];
        case CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED: return function.non_portable_cluster;
        default:
            require(attribute >= 0 && attribute < CU_FUNC_ATTRIBUTE_MAX);
            return 0;  // such as the cache mode
    }
}

void set_attribute(Function& function, CUfunction_attribute attribute, int value) {
    if (attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) {
        require(value >= 0 && value <= limits::shared_opt_in - int(function.kernel().static_shared_bytes));
        function.max_dynamic_shared = value;
    } else if (attribute == CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT) {
        require(value >= -1 && value <= 100);
        function.carveout = value;
    } else if (attribute == CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED) {
        require(value == 0 || value == 1);
        function.non_portable_cluster = value;
    } else {
        require(attribute > CU_FUNC_ATTRIBUTE_CLUSTER_SIZE_MUST_BE_SET && attribute < CU_FUNC_ATTRIBUTE_MAX);
        not_simulated(format("function attribute %d", attribute));
    }
}

OFFER(cuModuleLoad, 2000, health, (CUmodule* handle, const char* path)) {
    current_context();
    load_into_current(handle, load_image_file(path, 0, nullptr, nullptr));
}

OFFER(cuModuleLoadData, 2000, health, (CUmodule* handle, const void* data)) {
    current_context();
    load_into_current(handle, load_image(data, 0, nullptr, nullptr));
}

OFFER(cuModuleLoadFatBinary, 2000, health, (CUmodule* handle, const void* data)) {
    cuModuleLoadData_body2000(handle, data);
}

OFFER(cuModuleLoadDataEx, 2010, health,
      (CUmodule* handle, const void* data, unsigned count, CUjit_option* options, void** values)) {
    current_context();
    load_into_current(handle, load_image(data, count, options, values));
}

// Like the frees, it blocks and yet protects no queued work.
OFFER(cuModuleUnload, 2000, health, (CUmodule handle)) {
    auto module = find_module(handle);
    require(module->callers_to_destroy, CUDA_ERROR_NOT_PERMITTED);
    forbid_unsafe_call();
    unload(*module);
    drain(module->context);
    flush(*module->context->printed);
}

OFFER(cuModuleGetLoadingMode, 11070, init, (CUmoduleLoadingMode* mode)) {
    out(mode) = CU_MODULE_LAZY_LOADING;
}

OFFER(cuModuleGetFunction, 2000, health, (CUfunction* handle, CUmodule module_handle, const char* name)) {
    auto module = find_module(module_handle);
    auto function = module->functions[kernel_named(*module->image, name)];
    out(handle) = function->as<CUfunction>();
    load_function(*function);
}

OFFER(cuModuleGetFunctionCount, 12040, health, (unsigned* count, CUmodule module)) {
    out(count) = unsigned(find_module(module)->functions.size());
}

OFFER(cuModuleEnumerateFunctions, 12040, health,
      (CUfunction* handles, unsigned count, CUmodule module_handle)) {
    auto module = find_module(module_handle);
    require(handles != nullptr);
    for (size_t i = 0; i < count && i < module->functions.size(); ++i)
        handles[i] = module->functions[i]->as<CUfunction>();
}

OFFER(cuModuleGetGlobal, 3020, health,
      (CUdeviceptr* address, size_t* size, CUmodule module, const char* name)) {
    locate_variable(*find_module(module), name, address, size);
}

OFFER(cuFuncGetName, 12030, health, (const char** name, CUfunction function)) {
    out(name) = find<Function>(function, CUDA_ERROR_INVALID_VALUE)->kernel().name.c_str();
}

OFFER(cuFuncGetModule, 11000, health, (CUmodule* module, CUfunction function)) {
    out(module) = find<Function>(function)->module->as<CUmodule>();
}

OFFER(cuFuncLoad, 12040, health, (CUfunction function)) { load_function(*find<Function>(function)); }

OFFER(cuFuncIsLoaded, 12040, health, (CUfunctionLoadingState* state, CUfunction function)) {
    out(state) = find<Function>(function)->loaded ? CU_FUNCTION_LOADING_STATE_LOADED
                                                  : CU_FUNCTION_LOADING_STATE_UNLOADED;
}

OFFER(cuFuncGetParamInfo, 12040, health, (CUfunction function, size_t index, size_t* offset, size_t* size)) {
    locate_parameter(find<Function>(function)->kernel(), index, offset, size);
}

OFFER(cuFuncGetAttribute, 2020, health, (int* value, CUfunction_attribute attribute, CUfunction function)) {
    current_context();
    out(value) = attribute_of(*find<Function>(function), attribute);
}

OFFER(cuFuncSetAttribute, 9000, health, (CUfunction function, CUfunction_attribute attribute, int value)) {
    current_context();
    set_attribute(*find<Function>(function), attribute, value);
}

}  // namespace simcuda
