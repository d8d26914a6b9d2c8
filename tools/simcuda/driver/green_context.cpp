// Green contexts, as far as it takes to make a stream in one. Their share of the device limits nothing.
#include "context.h"

namespace simcuda {
namespace {

constexpr unsigned partition_step = 8;

// Descriptors last as long as the process, and a handle is a position here, counted from 1.
size_t descriptors_made = 0;

CUdevResource multiprocessors(unsigned count) {
    CUdevResource resource{};
    resource.type = count ? CU_DEV_RESOURCE_TYPE_SM : CU_DEV_RESOURCE_TYPE_INVALID;
    resource.sm.smCount = count;
    resource.sm.minSmPartitionSize = resource.sm.smCoscheduledAlignment = partition_step;
    return resource;
}

Ref<GreenContext> find_green(CUgreenCtx handle) {
    return find<GreenContext>(handle, CUDA_ERROR_INVALID_CONTEXT);
}

}  // namespace

OFFER(cuDeviceGetDevResource, 12040, health,
      (CUdevice device, CUdevResource* resource, CUdevResourceType type)) {
    device_at(device);
    require(type != CU_DEV_RESOURCE_TYPE_INVALID, CUDA_ERROR_INVALID_RESOURCE_TYPE);
    if (type != CU_DEV_RESOURCE_TYPE_SM) not_simulated("a resource other than multiprocessors");
    out(resource) = multiprocessors(limits::multiprocessors);
}

OFFER(cuDevSmResourceSplitByCount, 12040, health,
      (CUdevResource* groups, unsigned* count, const CUdevResource* input, CUdevResource* rest, unsigned flags,
       unsigned least)) {
    require(out(input).type == CU_DEV_RESOURCE_TYPE_SM, CUDA_ERROR_INVALID_RESOURCE_TYPE);
    const unsigned total = input->sm.smCount;
    require(count && least <= total);
    if (flags) not_simulated("a flag for splitting multiprocessors");
    const unsigned size = std::max(1u, (least + partition_step - 1) / partition_step) * partition_step;
    *count = groups ? std::min(*count, total / size) : total / size;
    if (groups) std::fill_n(groups, *count, multiprocessors(size));
    set_optional(rest, multiprocessors(total - *count * size));
}

OFFER(cuDevResourceGenerateDesc, 12040, health,
      (CUdevResourceDesc* descriptor, CUdevResource* resources, unsigned count)) {
    require(descriptor && resources && count > 0);
    for (unsigned i = 0; i < count; ++i)
        require(resources[i].type == CU_DEV_RESOURCE_TYPE_SM, CUDA_ERROR_INVALID_RESOURCE_TYPE);
    *descriptor = reinterpret_cast<CUdevResourceDesc>(++descriptors_made);
}

OFFER(cuGreenCtxCreate, 12040, health,
      (CUgreenCtx* handle, CUdevResourceDesc descriptor, CUdevice ordinal, unsigned flags)) {
    Device& device = device_at(ordinal);
    require(handle && descriptor && reinterpret_cast<size_t>(descriptor) <= descriptors_made);
    require(flags <= CU_GREEN_CTX_DEFAULT_STREAM);
    retain_primary(device);
    auto green = create<GreenContext>();
    auto context = green->as_context = create<Context>();
    context->callers_to_destroy = false;
    context->device = ordinal;
    context->active = true;
    context->id = device.primary->id;
    context->green = green;
    *handle = green->as<CUgreenCtx>();
}

OFFER(cuGreenCtxDestroy, 12040, init, (CUgreenCtx handle)) {
    auto green = find_green(handle);
    green->destroyed = true;
    green->as_context->active = false;
    retire(*green->as_context);
    retire(*green);
    release_primary(device_at(green->as_context->device));
}

OFFER(cuCtxFromGreenCtx, 12040, health, (CUcontext* context, CUgreenCtx handle)) {
    out(context) = find_green(handle)->as_context->as<CUcontext>();
}

OFFER(cuGreenCtxStreamCreate, 12050, health,
      (CUstream* handle, CUgreenCtx green_handle, unsigned flags, int priority)) {
    auto green = find_green(green_handle);
    require(handle && flags == CU_STREAM_NON_BLOCKING);
    auto stream = create_stream(device_at(green->as_context->device).primary, flags, priority);
    stream->green = green;
    *handle = stream->as<CUstream>();
}

OFFER(cuStreamGetGreenCtx, 12040, health, (CUstream handle, CUgreenCtx* green)) {
    auto stream = find_stream(handle);
    out(green) = stream->green ? stream->green->as<CUgreenCtx>() : nullptr;
}

}  // namespace simcuda
