// Modules, libraries and launches of their kernels.
#pragma once

#include <array>

#include "../kernels/image.h"
#include "memory.h"

namespace simcuda {

struct Function;

// An image as loaded into one context.
struct Module : Object {
    static constexpr Kind kind = Kind::module;
    Ref<const kernels::Image> image;
    std::vector<Ref<Allocation>> variables;
    std::vector<uint64_t> variable_addresses;
    std::vector<Ref<Function>> functions;
    Ref<Context> context;
    Uses launches;
    const char* unloaded_by = nullptr;
};

struct Function : Object {
    static constexpr Kind kind = Kind::function;
    Ref<Module> module;
    size_t index = 0;
    bool loaded = false;
    int max_dynamic_shared = 0;
    int carveout = -1;
    bool non_portable_cluster = false;

    const kernels::Kernel& kernel() const { return module->image->kernels()[index]; }
};

// Takes a CUfunction, or a CUkernel to be resolved in `context` (by default the current one).
Ref<Function> find_function(CUfunction handle, Ref<Context> context = nullptr);

Ref<Function> function_of_kernel(CUkernel handle, const Ref<Context>& context);

Ref<const kernels::Image> load_image(const void* data, unsigned option_count, CUjit_option* options,
                                     void** values);
Ref<const kernels::Image> load_image_file(const char* path, unsigned option_count, CUjit_option* options,
                                          void** values);
Ref<Module> load_module(Ref<const kernels::Image> image, Ref<Context> context);
// Loading is lazy, so a function's first use may wait for the whole context. Here it does.
void load_function(Function& function);
void unload(Module& module);
void unload_modules_of(uint64_t context_id);

size_t kernel_named(const kernels::Image& image, const char* name);
void locate_variable(const Module& module, const char* name, CUdeviceptr* address, size_t* size);
void locate_parameter(const kernels::Kernel& kernel, size_t index, size_t* offset, size_t* size);
int attribute_of(const Function& function, CUfunction_attribute attribute);
void set_attribute(Function& function, CUfunction_attribute attribute, int value);

using Extents = std::array<unsigned, 3>;

struct LaunchAttributes {
    Extents cluster{};  // as given; all zero for none
    bool cooperative = false;
    bool programmatic = false;  // it may overlap the kernel before it, though here it never does
};

// In occupancy.cpp. The check fails unless the cluster is valid, and a cooperative grid fits the device.
// It gives the cluster that the kernel runs with.
LaunchAttributes attributes_of(const CUlaunchConfig& config);
Extents check_residency(const Function& function, const CUDA_KERNEL_NODE_PARAMS& shape,
                        const LaunchAttributes& attributes);

struct KernelWork : Work {
    Ref<Function> function;
    CUDA_KERNEL_NODE_PARAMS shape{};  // as given, with kernelParams pointing at our copies
    LaunchAttributes attributes;
    Extents cluster{};
    std::vector<std::byte> parameters;
    std::vector<void*> parameter_addresses;

    CUgraphNodeType type() const override { return CU_GRAPH_NODE_TYPE_KERNEL; }
    std::string describe() const override { return "kernel " + function->kernel().name; }
    bool is_programmatic() const override { return attributes.programmatic; }
    void submit(Stream& stream) const override;
    void run(const Operation& operation) const override;
    bool can_become(const Work& other) const override;
};

// Checks the launch and copies its arguments.
Ref<KernelWork> plan_launch(Ref<Function> function, const CUDA_KERNEL_NODE_PARAMS& shape,
                            const LaunchAttributes& attributes);
// A node that is given new parameters keeps the attributes of the work that it had.
Ref<KernelWork> plan_kernel_node(const CUDA_KERNEL_NODE_PARAMS* shape, const Work* replaced = nullptr);

// In control.cpp, for simcuda.recording_launches.
void note_launch(const KernelWork& work);

}  // namespace simcuda
