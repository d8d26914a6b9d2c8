// Device, pinned, registered and managed memory.
#include "memory.h"

#include <cstdio>
#include <fstream>

#include "capture.h"

namespace simcuda {
namespace {

uint64_t pinned_bytes = 0;  // with managed memory, which here never leaves the host

uint64_t cost_of(size_t size) { return round_up(size, 512); }

const char* kind_name(Origin origin) {
    constexpr const char* names[] = {"device_memory", "pool_memory",       "graph_memory",  nullptr,
                                     "pinned_memory", "registered_memory", "managed_memory"};
    return names[int(origin)];
}

template <class Measure>
std::map<std::string, uint64_t> total_by_kind(Measure measure) {
    std::map<std::string, uint64_t> totals;
    for (auto& [address, allocation] : allocations()) {
        const char* kind = kind_name(allocation->origin);
        const bool live =
            allocation->origin == Origin::graph ? allocation->outstanding : !allocation->freed_by;
        if (kind && live) totals[kind] += measure(*allocation);
    }
    return totals;
}

Ref<Allocation> allocate(Origin origin, size_t size, unsigned flags = 0, CUdeviceptr address = 0) {
    auto context = current_context();
    forbid_unsafe_call();
    require(size > 0);
    const uint64_t room = origin == Origin::device
                              ? settings().device_memory - device_at(context->device).bytes_taken
                              : settings().pinned_memory - pinned_bytes;
    require(size <= room && cost_of(size) <= room, CUDA_ERROR_OUT_OF_MEMORY);
    auto allocation = new_allocation(origin, size, context->device, address);
    allocation->flags = flags;
    allocation->context_id = context->id;
    allocation->context = context->as<CUcontext>();
    if (origin == Origin::device)
        take_device_bytes(context->device, cost_of(size));
    else
        pinned_bytes += cost_of(size);
    return allocation;
}

// These frees may wait for the device, or may not. So they block, and yet protect no queued work.
void free_and_wait(Ref<Allocation> allocation) {
    check_uses_precede(*allocation, {});
    allocation->freed_by = this_thread().call;
    ++memory_epoch();
    drain(find<Context>(allocation->context));
    if (!allocation->storage) return;  // its context went meanwhile
    refund(*allocation);
    release(*allocation);
}

void* host_allocate(size_t size, unsigned flags) {
    require(flags <= (CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP | CU_MEMHOSTALLOC_WRITECOMBINED));
    current_context();
    return size ? reinterpret_cast<void*>(allocate(Origin::pinned, size, flags)->address) : nullptr;
}

Ref<Allocation> host_allocation_at(const void* pointer) {
    current_context();
    auto allocation = live_allocation_at(CUdeviceptr(pointer));
    require(allocation && allocation->on_host());
    return allocation;
}

// Whether the process may read, and if asked write, every page of the range.
bool host_may_access(CUdeviceptr start, size_t size, bool write) {
    std::ifstream maps("/proc/self/maps");
    const CUdeviceptr end = start + size;
    for (std::string line; start < end && std::getline(maps, line);) {
        CUdeviceptr low, high;
        char rights[5];
        if (sscanf(line.c_str(), "%llx-%llx %4s", &low, &high, rights) != 3 || high <= start) continue;
        if (low > start || rights[0] != 'r' || (write && rights[1] != 'w')) return false;
        start = high;
    }
    return start >= end;
}

}  // namespace

void take_device_bytes(int device, uint64_t bytes) {
    uint64_t& taken = device_at(device).bytes_taken;
    require(bytes <= settings().device_memory - taken, CUDA_ERROR_OUT_OF_MEMORY);
    taken += bytes;
}

void give_device_bytes(int device, uint64_t bytes) { device_at(device).bytes_taken -= bytes; }

void refund(const Allocation& allocation) {
    if (allocation.origin == Origin::device) give_device_bytes(allocation.device, cost_of(allocation.size));
    if (allocation.on_host() || allocation.origin == Origin::managed) pinned_bytes -= cost_of(allocation.size);
}

void free_memory_of(uint64_t context_id) {
    for (auto& [address, allocation] : std::map(allocations())) {
        if (allocation->context_id != context_id) continue;
        allocation->freed_by = this_thread().call;
        refund(*allocation);
        release(*allocation);
    }
}

std::map<std::string, uint64_t> live_allocations() {
    return total_by_kind([](const Allocation&) { return 1; });
}

std::map<std::string, uint64_t> live_bytes() {
    return total_by_kind([](const Allocation& allocation) { return allocation.size; });
}

OFFER(cuMemGetInfo, 3020, health, (size_t* free, size_t* total)) {
    set_optional(free, settings().device_memory - device_at(current_context()->device).bytes_taken);
    set_optional(total, settings().device_memory);
}

OFFER(cuMemAlloc, 3020, health, (CUdeviceptr* pointer, size_t size)) {
    require(pointer != nullptr);
    *pointer = allocate(Origin::device, size)->address;
}

OFFER(cuMemAllocPitch, 3020, health,
      (CUdeviceptr* pointer, size_t* pitch, size_t width, size_t height, unsigned element)) {
    require(pointer && pitch && width > 0 && height > 0 && (element == 4 || element == 8 || element == 16));
    require(width <= limits::pitch && height <= SIZE_MAX / round_up(width, 512), CUDA_ERROR_OUT_OF_MEMORY);
    *pointer = allocate(Origin::device, round_up(width, 512) * height)->address;
    *pitch = round_up(width, 512);
}

OFFER(cuMemAllocManaged, 6000, health, (CUdeviceptr* pointer, size_t size, unsigned flags)) {
    require(pointer && (flags == CU_MEM_ATTACH_GLOBAL || flags == CU_MEM_ATTACH_HOST));
    *pointer = allocate(Origin::managed, size, flags)->address;
}

OFFER(cuMemPrefetchAsync, 12020, health,
      (CUdeviceptr pointer, size_t size, CUmemLocation location, unsigned flags, CUstream handle)) {
    auto stream = working_stream(handle);
    if (stream->capture) not_simulated("capturing a prefetch");
    auto allocation = live_allocation_at(pointer);
    require(allocation && allocation->origin == Origin::managed && allocation->holds(pointer, size));
    require(size > 0 && flags == 0 && location.type != CU_MEM_LOCATION_TYPE_INVALID);
    if (location.type == CU_MEM_LOCATION_TYPE_DEVICE) device_at(location.id);
    submit(*stream, std::make_shared<Work>());
}

OFFER(cuMemFree, 3020, health, (CUdeviceptr pointer)) {
    current_context();
    if (!pointer) return;
    forbid_unsafe_call();
    auto allocation = live_allocation_at(pointer);
    require(allocation && allocation->address == pointer);
    if (allocation->origin == Origin::graph) return free_graph_memory_now(*allocation);
    if (allocation->origin == Origin::device || allocation->origin == Origin::managed)
        return free_and_wait(allocation);
    require(allocation->origin == Origin::pool);
    check_uses_precede(*allocation, {});
    allocation->freed_by = this_thread().call;
    return_to_pool(*allocation, nullptr);
    release(*allocation);
}

OFFER(cuMemAllocHost, 3020, health, (void** pointer, size_t size)) {
    require(pointer != nullptr);
    *pointer = host_allocate(size, 0);
}

OFFER(cuMemHostAlloc, 2020, health, (void** pointer, size_t size, unsigned flags)) {
    require(pointer != nullptr);
    *pointer = host_allocate(size, flags);
}

OFFER(cuMemFreeHost, 2000, health, (void* pointer)) {
    current_context();
    if (!pointer) return;
    forbid_unsafe_call();
    auto allocation = host_allocation_at(pointer);
    require(allocation->origin == Origin::pinned && allocation->address == CUdeviceptr(pointer));
    free_and_wait(allocation);
}

OFFER(cuMemHostRegister, 6050, health, (void* pointer, size_t size, unsigned flags)) {
    current_context();
    const auto address = CUdeviceptr(pointer);
    require(pointer && size > 0 && size <= SIZE_MAX - address && flags < 2 * CU_MEMHOSTREGISTER_READ_ONLY);
    require(!(flags & CU_MEMHOSTREGISTER_IOMEMORY), CUDA_ERROR_NOT_SUPPORTED);
    auto existing = live_allocation_at(address);
    require(!existing || existing->origin == Origin::registered);
    require(!overlaps_allocation(address, size), CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED);
    const bool read_only = flags & CU_MEMHOSTREGISTER_READ_ONLY;
    require(host_may_access(address, size, !read_only));
    allocate(Origin::registered, size, flags, address)->read_only = read_only;
}

OFFER(cuMemHostUnregister, 4000, health, (void* pointer)) {
    current_context();
    forbid_unsafe_call();
    auto allocation = allocation_at(CUdeviceptr(pointer));
    require(allocation && allocation->origin == Origin::registered &&
                allocation->address == CUdeviceptr(pointer) && !allocation->freed_by,
            CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED);
    if (!host_may_access(allocation->address, allocation->size, false))
        violation(format("%s was unmapped before it was unregistered", allocation->describe().c_str()));
    free_and_wait(allocation);
}

OFFER(cuMemHostGetDevicePointer, 3020, health,
      (CUdeviceptr* device_pointer, void* pointer, unsigned flags)) {
    host_allocation_at(pointer);
    require(flags == 0);
    out(device_pointer) = CUdeviceptr(pointer);
}

OFFER(cuMemHostGetFlags, 2030, health, (unsigned* flags, void* pointer)) {
    out(flags) = host_allocation_at(pointer)->flags | CU_MEMHOSTALLOC_DEVICEMAP;
}

}  // namespace simcuda
