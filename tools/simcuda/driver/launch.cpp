// Kernel launches, and the checks on the memory that a running kernel touches.
#include <cstdio>

#include "module.h"

namespace simcuda {
namespace {

class CheckedMemory : public kernels::Memory {
public:
    CheckedMemory(const Operation& operation, int device) : operation_(operation), device_(device) {}

    // Hardware need not fault on memory that is gone, so the kernel stops and the device stays usable.
    bool stopped_by_violation = false;

    bool resolve(uint64_t address, size_t size, bool write, kernels::Range& range,
                 std::string& why) override {
        std::lock_guard lock(driver_mutex());
        auto allocation = allocation_at(address);
        if (!allocation || !allocation->holds(address, size)) {
            why = allocation ? "bytes past the end of " + allocation->describe() : describe_stale(address);
            stopped_by_violation = !why.empty();
            if (stopped_by_violation)
                violation(format("%s %s %s", operation_.work->describe().c_str(), write ? "writes" : "reads",
                                 why.c_str()));
            else
                why = "no device can reach that address";
            return false;
        }
        if (!allocation->reachable_from(device_, write)) {
            why = format("device %d may not %s %s", device_, write ? "write" : "read",
                         allocation->describe().c_str());
            return false;
        }
        Ref<Storage> storage = touch(*allocation, operation_);
        stopped_by_violation = !storage;
        if (!storage) return false;
        range = {allocation->address, allocation->address + allocation->size, storage->bytes,
                 allocation->reachable_from(device_, true), storage};
        return true;
    }

    const std::atomic<uint64_t>& epoch() const override { return memory_epoch(); }

private:
    const Operation& operation_;
    int device_;
};

void check_shape(const Function& function, const CUDA_KERNEL_NODE_PARAMS& shape) {
    const kernels::Kernel& kernel = function.kernel();
    const unsigned grid[] = {shape.gridDimX, shape.gridDimY, shape.gridDimZ};
    const unsigned block[] = {shape.blockDimX, shape.blockDimY, shape.blockDimZ};
    for (int axis = 0; axis < 3; ++axis) {
        require(grid[axis] > 0 && grid[axis] <= limits::grid[axis]);
        require(block[axis] > 0 && block[axis] <= limits::block[axis]);
        require(!kernel.required_block[axis] || kernel.required_block[axis] == block[axis]);
    }
    const unsigned threads = block[0] * block[1] * block[2];
    require(threads <= limits::threads_per_block);
    const uint64_t registers = round_up(kernel.registers * 32, 256) * round_up((threads + 31) / 32, 4);
    require(registers <= limits::registers, CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES);
    require(threads <= kernel.max_threads);
    require(shape.sharedMemBytes <= unsigned(function.max_dynamic_shared));
}

void copy_packed_arguments(std::vector<std::byte>& parameters, void** extra) {
    const void* buffer = nullptr;
    const size_t* size = nullptr;
    for (; *extra != CU_LAUNCH_PARAM_END; extra += 2) {
        require(*extra == CU_LAUNCH_PARAM_BUFFER_POINTER || *extra == CU_LAUNCH_PARAM_BUFFER_SIZE);
        if (*extra == CU_LAUNCH_PARAM_BUFFER_POINTER)
            buffer = extra[1];
        else
            size = static_cast<const size_t*>(extra[1]);
    }
    if (parameters.empty()) return;
    require(buffer && size);
    require(*size <= round_up(parameters.size(), 16), CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES);
    if (*size < parameters.size())
        violate(CUDA_ERROR_INVALID_VALUE, "the argument buffer is shorter than the parameters");
    memcpy(parameters.data(), buffer, parameters.size());
}

void launch(CUstream handle, const CUDA_KERNEL_NODE_PARAMS& shape, const LaunchAttributes& attributes = {}) {
    const bool context_free = is_kind(Kind::kernel, shape.func);
    if (!context_free) current_context();
    auto stream = working_stream(handle);
    auto function = find_function(shape.func, stream->context);
    require(function->module->context == stream->context, CUDA_ERROR_INVALID_HANDLE);
    require(context_free || stream->context == current_context(), CUDA_ERROR_INVALID_HANDLE);
    auto work = plan_launch(function, shape, attributes);
    if (stream->capture) {
        function->loaded = true;
    } else {
        load_function(*function);
        flush(*stream->context->printed);
    }
    submit(*stream, work);
}

}  // namespace

Ref<KernelWork> plan_launch(Ref<Function> function, const CUDA_KERNEL_NODE_PARAMS& shape,
                            const LaunchAttributes& attributes) {
    const kernels::Kernel& kernel = function->kernel();
    check_shape(*function, shape);
    const Extents cluster = check_residency(*function, shape, attributes);
    require(!(shape.kernelParams && shape.extra));
    require(shape.kernelParams || shape.extra || kernel.parameters.empty());
    if (!kernel.cannot_run.empty())
        violate(CUDA_ERROR_NOT_SUPPORTED,
                format("kernel %s cannot run: %s", kernel.name.c_str(), kernel.cannot_run.c_str()));

    auto work = std::make_shared<KernelWork>();
    work->parameters.resize(kernel.parameter_bytes);
    work->parameter_addresses.reserve(kernel.parameters.size());
    if (shape.extra) copy_packed_arguments(work->parameters, shape.extra);
    for (size_t i = 0; i < kernel.parameters.size(); ++i) {
        std::byte* slot = work->parameters.data() + kernel.parameters[i].offset;
        work->parameter_addresses.push_back(slot);
        if (!shape.kernelParams) continue;
        require(shape.kernelParams[i] != nullptr);
        memcpy(slot, shape.kernelParams[i], kernel.parameters[i].size);
    }
    work->attributes = attributes;
    work->cluster = cluster;
    work->shape = shape;
    work->shape.func = function->as<CUfunction>();
    work->shape.ctx = function->module->context->as<CUcontext>();
    work->shape.kernelParams = work->parameter_addresses.data();
    work->shape.extra = nullptr;
    work->function = std::move(function);
    return work;
}

Ref<KernelWork> plan_kernel_node(const CUDA_KERNEL_NODE_PARAMS* given, const Work* replaced) {
    const CUDA_KERNEL_NODE_PARAMS& shape = out(given);
    const CUfunction handle = shape.func ? shape.func : reinterpret_cast<CUfunction>(shape.kern);
    return plan_launch(find_function(handle, !shape.func && shape.ctx ? usable_context(shape.ctx) : nullptr),
                       shape, replaced ? static_cast<const KernelWork*>(replaced)->attributes : LaunchAttributes{});
}

void KernelWork::submit(Stream& stream) const {
    note_launch(*this);
    Work::submit(stream);
}

void KernelWork::run(const Operation& operation) const {
    Module& module = *function->module;
    if (module.unloaded_by)
        return violation(
            format("%s runs after %s unloaded its module", describe().c_str(), module.unloaded_by));
    if (process().next_kernel_fault) return raise_fault(process().next_kernel_fault);

    module.launches.add(operation.mark.point);
    CheckedMemory memory(operation, module.context->device);
    const kernels::Launch launch{
        {shape.gridDimX, shape.gridDimY, shape.gridDimZ},
        {shape.blockDimX, shape.blockDimY, shape.blockDimZ},
        shape.sharedMemBytes,
        parameters.data(),
        module.variable_addresses.data(),
        &memory,
        &kernels_cancelled(),
        {cluster[0], cluster[1], cluster[2]},
        attributes.cooperative,
    };
    kernels::Outcome outcome;
    {
        Running running(operation, Running::on_device);
        outcome = module.image->run(function->index, launch);
    }
    *operation.queue->printed += outcome.printed;
    if (process().exiting || process().fault) return;
    if (outcome.ok() || memory.stopped_by_violation) return;
    if (outcome.status == kernels::Status::not_supported) {
        violation(format("%s cannot run: %s", describe().c_str(), outcome.message.c_str()));
        return raise_fault(CUDA_ERROR_LAUNCH_FAILED);
    }
    if (settings().trace)
        fprintf(stderr, "simcuda: device fault in %s: %s\n", describe().c_str(), outcome.message.c_str());
    raise_fault(CUresult(outcome.status));
}

bool KernelWork::can_become(const Work& other) const {
    return static_cast<const KernelWork&>(other).function->module->context == function->module->context;
}

OFFER(cuLaunchKernel, 4000, health,
      (CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
       unsigned block_y, unsigned block_z, unsigned shared, CUstream stream, void** arguments,
       void** extra)) {
    launch(stream, {function, grid_x, grid_y, grid_z, block_x, block_y, block_z, shared, arguments, extra,
                    nullptr, nullptr});
}

OFFER(cuLaunchKernelEx, 11060, health,
      (const CUlaunchConfig* config, CUfunction function, void** arguments, void** extra)) {
    const CUlaunchConfig& c = out(config);
    launch(c.hStream,
           {function, c.gridDimX, c.gridDimY, c.gridDimZ, c.blockDimX, c.blockDimY, c.blockDimZ, c.sharedMemBytes,
            arguments, extra, nullptr, nullptr},
           attributes_of(c));
}

OFFER(cuLaunchCooperativeKernel, 9000, health,
      (CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
       unsigned block_y, unsigned block_z, unsigned shared, CUstream stream, void** arguments)) {
    launch(stream,
           {function, grid_x, grid_y, grid_z, block_x, block_y, block_z, shared, arguments, nullptr, nullptr, nullptr},
           {{}, true, false});
}

}  // namespace simcuda
