// Libraries: context-free code, loaded as a module into each context that uses it.
#include "capture.h"
#include "module.h"

namespace simcuda {
namespace {

struct Kernel;

struct Library : Object {
    static constexpr Kind kind = Kind::library;
    Ref<const kernels::Image> image;
    std::vector<Ref<Kernel>> kernels;
    std::map<uint64_t, Ref<Module>> modules;  // by context id

    Ref<Module> module_in(const Ref<Context>& context);
};

struct Kernel : Object {
    static constexpr Kind kind = Kind::kernel;
    Library* library = nullptr;
    size_t index = 0;
    std::map<int, Function> per_device;  // only for the attributes, which its functions inherit

    const kernels::Kernel& kernel() const { return library->image->kernels()[index]; }

    Function& on_device(CUdevice device) {
        device_at(device);
        Function& function = per_device[device];
        if (!function.module) {
            function.module = std::make_shared<Module>();
            function.module->image = library->image;
            function.index = index;
            function.max_dynamic_shared =
                std::max(0, limits::shared_default - int(kernel().static_shared_bytes));
        }
        return function;
    }
};

Ref<Module> Library::module_in(const Ref<Context>& context) {
    auto found = modules.find(context->id);
    if (found != modules.end()) return found->second;
    auto module = modules[context->id] = load_module(image, context);
    module->callers_to_destroy = false;
    for (auto& kernel : kernels) {
        const Function& model = kernel->on_device(context->device);
        module->functions[kernel->index]->max_dynamic_shared = model.max_dynamic_shared;
        module->functions[kernel->index]->carveout = model.carveout;
        module->functions[kernel->index]->non_portable_cluster = model.non_portable_cluster;
    }
    return module;
}

void open_library(CUlibrary* handle, Ref<const kernels::Image> image) {
    require(handle != nullptr);
    auto library = create<Library>();
    library->image = image;
    for (size_t index = 0; index < image->kernels().size(); ++index) {
        auto kernel = create<Kernel>();
        kernel->callers_to_destroy = false;
        kernel->library = library.get();
        kernel->index = index;
        library->kernels.push_back(kernel);
    }
    *handle = library->as<CUlibrary>();
}

}  // namespace

Ref<Function> function_of_kernel(CUkernel handle, const Ref<Context>& context) {
    auto kernel = find<Kernel>(handle);
    return kernel->library->module_in(context)->functions[kernel->index];
}

OFFER(cuLibraryLoadData, 12000, health,
      (CUlibrary* handle, const void* data, CUjit_option* options, void** values, unsigned count,
       CUlibraryOption*, void**, unsigned)) {
    open_library(handle, load_image(data, count, options, values));
}

OFFER(cuLibraryLoadFromFile, 12000, health,
      (CUlibrary* handle, const char* path, CUjit_option* options, void** values, unsigned count,
       CUlibraryOption*, void**, unsigned)) {
    open_library(handle, load_image_file(path, count, options, values));
}

OFFER(cuLibraryUnload, 12000, health, (CUlibrary handle)) {
    auto library = find<Library>(handle, CUDA_ERROR_INVALID_VALUE);
    forbid_unsafe_call();
    retire(*library);
    for (auto& kernel : library->kernels) retire(*kernel);
    for (auto& [context, module] : library->modules) unload(*module);
    for (auto& [context, module] : library->modules) {
        drain(module->context);
        flush(*module->context->printed);
    }
}

OFFER(cuLibraryGetKernel, 12000, health, (CUkernel* kernel, CUlibrary handle, const char* name)) {
    auto library = find<Library>(handle);
    out(kernel) = library->kernels[kernel_named(*library->image, name)]->as<CUkernel>();
}

OFFER(cuLibraryGetKernelCount, 12040, health, (unsigned* count, CUlibrary library)) {
    out(count) = unsigned(find<Library>(library)->kernels.size());
}

OFFER(cuLibraryEnumerateKernels, 12040, health, (CUkernel* handles, unsigned count, CUlibrary handle)) {
    auto library = find<Library>(handle);
    require(handles != nullptr);
    for (size_t i = 0; i < count && i < library->kernels.size(); ++i)
        handles[i] = library->kernels[i]->as<CUkernel>();
}

OFFER(cuLibraryGetModule, 12000, health, (CUmodule* module, CUlibrary library)) {
    out(module) = find<Library>(library)->module_in(current_context())->as<CUmodule>();
}

OFFER(cuLibraryGetGlobal, 12000, health,
      (CUdeviceptr* address, size_t* size, CUlibrary library, const char* name)) {
    locate_variable(*find<Library>(library)->module_in(current_context()), name, address, size);
}

OFFER(cuKernelGetFunction, 12000, health, (CUfunction* handle, CUkernel kernel)) {
    auto function = function_of_kernel(kernel, current_context());
    out(handle) = function->as<CUfunction>();
    load_function(*function);
}

OFFER(cuKernelGetLibrary, 12050, health, (CUlibrary* library, CUkernel kernel)) {
    out(library) = find<Kernel>(kernel)->library->as<CUlibrary>();
}

OFFER(cuKernelGetName, 12030, health, (const char** name, CUkernel kernel)) {
    out(name) = find<Kernel>(kernel, CUDA_ERROR_INVALID_VALUE)->kernel().name.c_str();
}

OFFER(cuKernelGetParamInfo, 12040, health, (CUkernel kernel, size_t index, size_t* offset, size_t* size)) {
    current_context();
    locate_parameter(find<Kernel>(kernel)->kernel(), index, offset, size);
}

OFFER(cuKernelGetAttribute, 12000, health,
      (int* value, CUfunction_attribute attribute, CUkernel kernel, CUdevice device)) {
    out(value) = attribute_of(find<Kernel>(kernel)->on_device(device), attribute);
}

OFFER(cuKernelSetAttribute, 12000, health,
      (CUfunction_attribute attribute, int value, CUkernel handle, CUdevice device)) {
    auto kernel = find<Kernel>(handle);
    set_attribute(kernel->on_device(device), attribute, value);
    for (auto& [context, module] : kernel->library->modules)
        if (!module->unloaded_by && module->context->device == device)
            set_attribute(*module->functions[kernel->index], attribute, value);
}

}  // namespace simcuda
