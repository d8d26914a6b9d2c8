// Contexts, and each thread's stack of them.
#include "capture.h"
#include "memory.h"
#include "module.h"

namespace simcuda {
namespace {

void check_flags(unsigned flags) {
    const unsigned scheduling = flags & CU_CTX_SCHED_MASK;
    require((flags & ~CU_CTX_FLAGS_MASK) == 0 && (scheduling & (scheduling - 1)) == 0);
}

void activate(const Ref<Context>& context) {
    context->active = true;
    context->id = unique_id();
    context->callback_running = std::make_shared<bool>(false);
    context->hardware_tails.clear();
    for (uint64_t i = 0; i < settings().hardware_queues; ++i)
        context->hardware_tails.push_back(std::make_shared<Point>());
    context->legacy = open_stream(context, CU_STREAM_DEFAULT);
    context->legacy->is_legacy = true;
    context->legacy->queue->blocking = false;
}

// Destroys all that the context owns. Pool memory belongs to no context.
void deactivate(Ref<Context> context) {
    if (!process().fault) drain(context);
    if (!context->active) return;
    flush(*context->printed);
    for (auto& queue : context->queues)
        if (queue->tail().point.completed()) observe(queue->tail());
    for (auto& object : objects_of(Kind::stream))
        if (object->context_id == context->id) close_stream(static_cast<Stream&>(*object));
    for (auto& object : objects_of(Kind::event)) {
        if (object->context_id != context->id) continue;
        static_cast<Event&>(*object).destroyed = true;
        retire(*object);
    }
    unload_modules_of(context->id);
    free_memory_of(context->id);
    settle_frees_of(context->id, unique_id());
    context->legacy.reset();
    context->queues.clear();
    context->active = false;
    if (context->primary) device_at(context->device).peers = 0;
}

Ref<Context> given_or_current(CUcontext handle) {
    return handle ? usable_context(handle) : current_context();
}

std::vector<Mark> tails_of(const Context& context) {
    std::vector<Mark> tails;
    for (auto& queue : context.queues) tails.push_back(queue->tail());
    return tails;
}

void wait_for_all(const std::vector<Mark>& marks) {
    for (const Mark& mark : marks) poll(mark.point);
    for (const Mark& mark : marks) wait(mark.point);
}

void synchronize(Ref<Context> context) {
    forbid_while_capturing(*context);
    const FlushOnReturn flushing{context->printed};
    const std::vector<Mark> tails = tails_of(*context);
    const uint64_t began = unique_id();
    wait_for_all(tails);
    for (const Mark& tail : tails) observe(tail);
    settle_frees_of(context->id, began);
}

Ref<Context> in_effect(const Ref<Context>& context) {
    require(context->active, CUDA_ERROR_CONTEXT_IS_DESTROYED);
    return context->green.expired() ? context : device_at(context->device).primary;
}

}  // namespace

Ref<Context> current_context() {
    auto& stack = this_thread().contexts;
    require(!stack.empty(), CUDA_ERROR_INVALID_CONTEXT);
    return in_effect(stack.back());
}

Ref<Context> usable_context(CUcontext handle) {
    return in_effect(find<Context>(handle, CUDA_ERROR_INVALID_CONTEXT));
}

void drain(Ref<Context> context) { wait_for_all(tails_of(*context)); }

void drain_for_load(Ref<Context> context) {
    const ContextLock lock(context->id);
    drain(context);
}

void retain_primary(Device& device) {
    if (!device.primary->active) activate(device.primary);
    ++device.retains;
}

void release_primary(Device& device) {
    require(device.retains > 0, CUDA_ERROR_INVALID_CONTEXT);
    if (device.retains == 1 && !process().fault) drain(device.primary);
    if (--device.retains == 0) deactivate(device.primary);
}

OFFER(cuDevicePrimaryCtxRetain, 7000, health, (CUcontext* handle, CUdevice ordinal)) {
    Device& device = device_at(ordinal);
    out(handle) = device.primary->as<CUcontext>();
    retain_primary(device);
}

OFFER(cuDevicePrimaryCtxRelease, 11000, init, (CUdevice ordinal)) { release_primary(device_at(ordinal)); }

OFFER(cuDevicePrimaryCtxReset, 11000, init, (CUdevice ordinal)) { deactivate(device_at(ordinal).primary); }

OFFER(cuDevicePrimaryCtxSetFlags, 11000, init, (CUdevice ordinal, unsigned flags)) {
    Device& device = device_at(ordinal);
    check_flags(flags);
    device.primary->flags = flags;
}

OFFER(cuDevicePrimaryCtxGetState, 7000, init, (CUdevice ordinal, unsigned* flags, int* active)) {
    const Context& context = *device_at(ordinal).primary;
    out(flags) = context.flags;
    out(active) = context.active;
}

OFFER(cuCtxCreate, 12050, health,
      (CUcontext* handle, CUctxCreateParams* extras, unsigned flags, CUdevice ordinal)) {
    device_at(ordinal);
    require(handle != nullptr);
    check_flags(flags);
    if (extras && (extras->numExecAffinityParams || extras->cigParams)) not_simulated("CUctxCreateParams");
    auto context = create<Context>();
    context->device = ordinal;
    context->flags = flags;
    activate(context);
    this_thread().contexts.push_back(context);
    *handle = context->as<CUcontext>();
}

OFFER(cuCtxDestroy, 4000, init, (CUcontext handle)) {
    require(handle != nullptr);
    auto context = find<Context>(handle, CUDA_ERROR_INVALID_CONTEXT);
    require(!context->primary && context->green.expired(), CUDA_ERROR_INVALID_CONTEXT);
    deactivate(context);
    retire(*context);
    auto& stack = this_thread().contexts;
    if (!stack.empty() && stack.back() == context) stack.pop_back();
}

OFFER(cuCtxGetCurrent, 4000, init, (CUcontext* handle)) {
    auto& stack = this_thread().contexts;
    out(handle) = stack.empty() ? nullptr : stack.back()->as<CUcontext>();
}

OFFER(cuCtxSetCurrent, 4000, init, (CUcontext handle)) {
    auto context = handle ? find<Context>(handle, CUDA_ERROR_INVALID_CONTEXT) : nullptr;
    auto& stack = this_thread().contexts;
    if (!stack.empty()) stack.pop_back();
    if (context) stack.push_back(context);
}

OFFER(cuCtxPushCurrent, 4000, init, (CUcontext handle)) {
    require(handle != nullptr);
    this_thread().contexts.push_back(find<Context>(handle, CUDA_ERROR_INVALID_CONTEXT));
}

OFFER(cuCtxPopCurrent, 4000, init, (CUcontext* handle)) {
    auto& stack = this_thread().contexts;
    require(!stack.empty(), CUDA_ERROR_INVALID_CONTEXT);
    set_optional(handle, stack.back()->as<CUcontext>());
    stack.pop_back();
}

OFFER(cuCtxGetDevice, 2000, init, (CUdevice* device)) { out(device) = current_context()->device; }

OFFER(cuCtxGetDevice, 13000, init, (CUdevice* device, CUcontext handle)) {
    out(device) = given_or_current(handle)->device;
}

OFFER(cuCtxGetFlags, 7000, init, (unsigned* flags)) { out(flags) = current_context()->flags; }

OFFER(cuCtxGetId, 12000, init, (CUcontext handle, unsigned long long* id)) {
    out(id) = given_or_current(handle)->id;
}

OFFER(cuCtxGetApiVersion, 3020, init, (CUcontext handle, unsigned* version)) {
    given_or_current(handle);
    out(version) = 3020;
}

OFFER(cuCtxSynchronize, 2000, health, ()) { synchronize(current_context()); }

OFFER(cuCtxSynchronize, 13000, health, (CUcontext handle)) { synchronize(given_or_current(handle)); }

OFFER(cuCtxGetStreamPriorityRange, 5050, health, (int* least, int* greatest)) {
    current_context();
    set_optional(least, 0);
    set_optional(greatest, limits::greatest_priority);
}

OFFER(cuCtxEnablePeerAccess, 4000, health, (CUcontext peer, unsigned flags)) {
    const int here = current_context()->device, there = usable_context(peer)->device;
    require(flags == 0);
    require(can_be_peers(here, there), CUDA_ERROR_PEER_ACCESS_UNSUPPORTED);
    uint32_t& peers = device_at(here).peers;
    require(!(peers >> there & 1), CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED);
    peers |= 1u << there;
}

OFFER(cuCtxDisablePeerAccess, 4000, health, (CUcontext peer)) {
    uint32_t& peers = device_at(current_context()->device).peers;
    const int there = usable_context(peer)->device;
    require(peers >> there & 1, CUDA_ERROR_PEER_ACCESS_NOT_ENABLED);
    peers &= ~(1u << there);
}

}  // namespace simcuda
