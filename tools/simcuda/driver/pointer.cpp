// Questions about pointers.
#include "memory.h"

namespace simcuda {
namespace {

// Asking about a freed pointer is allowed, except after cuMemFreeAsync.
Ref<Allocation> queried_allocation(CUdeviceptr pointer) {
    auto allocation = allocation_at(pointer);
    if (!allocation || !allocation->freed_by) return allocation;
    return allocation->freed_at.point.progress ? live_allocation_at(pointer) : nullptr;
}

unsigned memory_type(const Allocation& allocation) {
    return allocation.on_host() ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE;
}

bool host_reaches(const Allocation* allocation) {
    return allocation && (allocation->on_host() || allocation->origin == Origin::managed);
}

bool current_context_reaches(const Allocation* allocation) {
    auto& contexts = this_thread().contexts;
    return allocation && !contexts.empty() && allocation->reachable_from(contexts.back()->device, false);
}

template <class T>
void store(void* data, T value) {
    memcpy(data, &value, sizeof value);
}

// `a` is null for memory that is not the driver's, which gets the defaults.
void read_attribute(void* data, CUpointer_attribute attribute, const Allocation* a, CUdeviceptr pointer) {
    require(data != nullptr);
#define IS(name) case CU_POINTER_ATTRIBUTE_##name
    switch (attribute) {
        IS(CONTEXT): return store(data, a ? a->context : nullptr);  // pool memory has none
        IS(MEMORY_TYPE): return store<unsigned>(data, a ? memory_type(*a) : 0);
        IS(DEVICE_POINTER): return store<CUdeviceptr>(data, current_context_reaches(a) ? pointer : 0);
        IS(HOST_POINTER): return store<CUdeviceptr>(data, host_reaches(a) ? pointer : 0);
        IS(BUFFER_ID): return store<uint64_t>(data, a ? a->id : 0);
        IS(DEVICE_ORDINAL): return store<int>(data, a ? a->device : CU_DEVICE_INVALID);
        IS(RANGE_START_ADDR): return store<CUdeviceptr>(data, a ? a->address : 0);
        IS(RANGE_SIZE): return store<size_t>(data, a ? a->size : 0);
        IS(MEMPOOL_HANDLE): return store(data, a && a->pool ? a->pool->as<CUmemoryPool>() : nullptr);
        IS(MAPPED): return store<bool>(data, a != nullptr);
        IS(IS_MANAGED): return store<unsigned>(data, a && a->origin == Origin::managed);
        IS(ALLOWED_HANDLE_TYPES): return store<unsigned>(data, CU_MEM_HANDLE_TYPE_NONE);
        IS(SYNC_MEMOPS):
        IS(IS_LEGACY_CUDA_IPC_CAPABLE):
        IS(IS_GPU_DIRECT_RDMA_CAPABLE):
        IS(IS_HW_DECOMPRESS_CAPABLE): return store<bool>(data, false);
        default: not_simulated(format("pointer attribute %d", attribute));
    }
#undef IS
}

}  // namespace

OFFER(cuMemGetAddressRange, 3020, health, (CUdeviceptr* base, size_t* size, CUdeviceptr pointer)) {
    current_context();
    auto allocation = allocation_at(pointer);
    require(allocation && !allocation->freed_by, CUDA_ERROR_NOT_FOUND);
    set_optional(base, allocation->address);
    set_optional(size, allocation->size);
}

OFFER(cuPointerGetAttribute, 4000, health, (void* data, CUpointer_attribute attribute, CUdeviceptr pointer)) {
    auto allocation = queried_allocation(pointer);
    if (attribute == CU_POINTER_ATTRIBUTE_DEVICE_POINTER) {
        current_context();
        require(current_context_reaches(allocation.get()));
    }
    require(allocation && (attribute != CU_POINTER_ATTRIBUTE_HOST_POINTER || host_reaches(allocation.get())));
    read_attribute(data, attribute, allocation.get(), pointer);
}

OFFER(cuPointerGetAttributes, 7000, health,
      (unsigned count, CUpointer_attribute* attributes, void** data, CUdeviceptr pointer)) {
    require(count > 0 && attributes && data);
    auto allocation = queried_allocation(pointer);
    for (unsigned i = 0; i < count; ++i) read_attribute(data[i], attributes[i], allocation.get(), pointer);
}

}  // namespace simcuda
