// Stream-ordered allocation and memory pools.
//
// Freed bytes count as reusable at once, as they are on hardware in stream order, but each allocation
// gets a new address so that a stale pointer is caught.
#include "capture.h"
#include "memory.h"

namespace simcuda {
namespace {

constexpr uint64_t granule = 2 << 20;

uint64_t pool_cost_of(size_t size) { return round_up(size, 512); }

// The pools that hold device memory, destroyed ones included.
std::vector<Ref<Pool>>& stocked_pools() { return immortal<std::vector<Ref<Pool>>>(); }

Ref<Pool> find_pool(CUmemoryPool handle) { return find<Pool>(handle, CUDA_ERROR_INVALID_VALUE); }

void set_reserved(const Ref<Pool>& pool, uint64_t bytes) {
    if (bytes > pool->reserved)
        take_device_bytes(pool->device, bytes - pool->reserved);
    else
        give_device_bytes(pool->device, pool->reserved - bytes);
    if (bytes == pool->reserved) return;
    const bool grows = bytes > pool->reserved;
    ++memory_traffic()[grows ? "maps" : "unmaps"];
    memory_traffic()[grows ? "mapped_bytes" : "unmapped_bytes"] +=
        grows ? bytes - pool->reserved : pool->reserved - bytes;
    auto& stocked = stocked_pools();
    if (bytes && !pool->reserved) stocked.push_back(pool);
    if (!bytes && pool->reserved) stocked.erase(std::find(stocked.begin(), stocked.end(), pool));
    pool->reserved = bytes;
    pool->reserved_high = std::max(pool->reserved_high, bytes);
}

void trim(const Ref<Pool>& pool, uint64_t keep) {
    if (pool->reserved <= keep) return;
    const uint64_t needed = pool->used + pool->outstanding;
    set_reserved(pool, std::min(pool->reserved, round_up(std::max(needed, keep), granule)));
}

// An allocation takes its own stream's latest frees first, and others' only if the pool has nothing else.
void reuse_frees(Pool& pool, uint64_t bytes, const Stream& stream) {
    const auto take = [&](OutstandingFree& free, uint64_t wanted) {
        const uint64_t taken = std::min(free.bytes, wanted);
        free.bytes -= taken;
        pool.outstanding -= taken;
        return taken;
    };
    auto& frees = pool.frees;
    while (bytes && !frees.empty() && frees.back().when.progress == stream.queue->progress) {
        bytes -= take(frees.back(), bytes);
        if (!frees.back().bytes) frees.pop_back();
    }
    while (pool.used + pool.outstanding > pool.reserved) {
        take(frees.front(), pool.used + pool.outstanding - pool.reserved);
        if (!frees.front().bytes) frees.pop_front();
    }
}

template <class Predicate>
void settle_where(Predicate finished) {
    for (auto& pool : std::vector(stocked_pools())) {
        const auto settle = [&](const OutstandingFree& free) {
            if (!finished(free)) return false;
            pool->outstanding -= free.bytes;
            return true;
        };
        pool->frees.erase(std::remove_if(pool->frees.begin(), pool->frees.end(), settle), pool->frees.end());
        trim(pool, pool->destroyed ? 0 : pool->threshold);
    }
}

struct FreeWork : Work {
    Ref<Allocation> allocation;
    void run(const Operation&) const override { release(*allocation); }
};

void allocate(CUdeviceptr* pointer, size_t size, const Ref<Pool>& pool, Stream& stream) {
    out(pointer) = 0;
    if (!stream.capture) forbid_unsafe_call();
    if (size == 0) return;
    require(size <= settings().device_memory, CUDA_ERROR_OUT_OF_MEMORY);
    if (stream.capture) {
        auto work = graph_allocation(size, pool->device);
        *pointer = work->allocation->address;
        return submit(stream, work);
    }
    const uint64_t used = pool->used + pool_cost_of(size);
    require(!pool->max_size || used <= round_up(pool->max_size, granule), CUDA_ERROR_OUT_OF_MEMORY);
    if (used > pool->reserved) set_reserved(pool, round_up(used, granule));
    auto allocation = new_allocation(Origin::pool, size, pool->device);
    pool->used = used;
    reuse_frees(*pool, pool_cost_of(size), stream);
    pool->used_high = std::max(pool->used_high, used);
    allocation->pool = pool;

    enqueue(stream, std::make_shared<Work>());
    const Point point = stream.queue->tail().point;
    allocation->allocated_at = point;
    point.progress->watchers[point.count] = &allocation->allocation_observed;
    *pointer = allocation->address;
    stream.queue->take_slot();
}

bool is_reuse_policy(CUmemPool_attribute attribute) {
    return attribute == CU_MEMPOOL_ATTR_REUSE_FOLLOW_EVENT_DEPENDENCIES ||
           attribute == CU_MEMPOOL_ATTR_REUSE_ALLOW_OPPORTUNISTIC ||
           attribute == CU_MEMPOOL_ATTR_REUSE_ALLOW_INTERNAL_DEPENDENCIES;
}

uint64_t& figure_of(Pool& pool, CUmemPool_attribute attribute) {
    switch (attribute) {
        case CU_MEMPOOL_ATTR_RELEASE_THRESHOLD: return pool.threshold;
        case CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT: return pool.reserved;
        case CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH: return pool.reserved_high;
        case CU_MEMPOOL_ATTR_USED_MEM_CURRENT: return pool.used;
        case CU_MEMPOOL_ATTR_USED_MEM_HIGH: return pool.used_high;
        default: fail(CUDA_ERROR_INVALID_VALUE);
    }
}

int device_of(const CUmemLocation& location) {
    require(location.type != CU_MEM_LOCATION_TYPE_INVALID);
    if (location.type != CU_MEM_LOCATION_TYPE_DEVICE) not_simulated("a pool location other than a device");
    require(location.id >= 0 && location.id < settings().device_count);
    return location.id;
}

Device& device_with_pools(const CUmemLocation* location, CUmemAllocationType type) {
    require(location != nullptr);
    if (type != CU_MEM_ALLOCATION_TYPE_PINNED) not_simulated("a pool of managed memory");
    return device_at(device_of(*location));
}

}  // namespace

void settle_frees(const std::vector<Mark>& reached) {
    settle_where([&](const OutstandingFree& free) {
        return std::any_of(reached.begin(), reached.end(),
                           [&](const Mark& mark) { return mark.follows(free.when); });
    });
}

void settle_frees_of(uint64_t context_id, uint64_t queued_before) {
    settle_where(
        [&](const OutstandingFree& free) { return free.context_id == context_id && free.id < queued_before; });
}

void return_to_pool(Allocation& allocation, const Stream* stream) {
    Pool& pool = *allocation.pool;
    const uint64_t bytes = pool_cost_of(allocation.size);
    pool.used -= bytes;
    if (stream) {
        pool.frees.push_back({stream->queue->tail().point, stream->context_id, unique_id(), bytes});
        pool.outstanding += bytes;
    }
    if (pool.destroyed) trim(allocation.pool, 0);
}

OFFER(cuMemAllocAsync, 11020, health, (CUdeviceptr* pointer, size_t size, CUstream handle)) {
    auto stream = working_stream(handle);
    allocate(pointer, size, Ref<Pool>(device_at(stream->context->device).current_pool), *stream);
}

OFFER(cuMemAllocFromPoolAsync, 11020, health,
      (CUdeviceptr* pointer, size_t size, CUmemoryPool pool, CUstream handle)) {
    auto stream = working_stream(handle);
    allocate(pointer, size, find_pool(pool), *stream);
}

OFFER(cuMemFreeAsync, 11020, health, (CUdeviceptr pointer, CUstream handle)) {
    auto stream = working_stream(handle);
    if (!stream->capture) forbid_unsafe_call();
    if (!pointer) return;
    auto allocation = live_allocation_at(pointer);
    require(allocation && allocation->address == pointer);
    if (allocation->origin == Origin::graph) {
        require(stream->capture || allocation->outstanding);
        return submit(*stream, graph_free(allocation));
    }
    require(!stream->capture && (allocation->origin == Origin::pool || allocation->origin == Origin::device));

    auto work = std::make_shared<FreeWork>();
    work->allocation = allocation;
    enqueue(*stream, work);
    const Mark mark = stream->queue->tail();
    if (!allocation->allocated_at.observed() && !mark.follows(allocation->allocated_at))
        violation(format("cuMemFreeAsync: %s is freed on a stream that is not ordered after the allocation",
                         allocation->describe().c_str()));
    check_uses_precede(*allocation, mark);
    allocation->freed_by = this_thread().call;
    allocation->freed_at = mark;
    ++memory_epoch();
    if (allocation->pool) {
        return_to_pool(*allocation, stream.get());
    } else {
        refund(*allocation);
        allocation->context_id = 0;  // so that the context's end does not refund it again
    }
    stream->queue->take_slot();
}

OFFER(cuMemPoolCreate, 11020, health, (CUmemoryPool* handle, const CUmemPoolProps* properties)) {
    require(handle && properties && properties->allocType != CU_MEM_ALLOCATION_TYPE_INVALID);
    require(!properties->win32SecurityAttributes);
    for (unsigned char byte : properties->reserved) require(byte == 0);
    device_with_pools(&properties->location, properties->allocType);
    require(properties->handleTypes == CU_MEM_HANDLE_TYPE_NONE, CUDA_ERROR_NOT_SUPPORTED);
    // Each pool reserves address space, which runs out.
    require(objects_of(Kind::pool).size() - settings().device_count < settings().most_pools,
            CUDA_ERROR_OUT_OF_MEMORY);
    auto pool = create<Pool>();
    pool->device = properties->location.id;
    pool->max_size = properties->maxSize;
    *handle = pool->as<CUmemoryPool>();
}

OFFER(cuMemPoolDestroy, 11020, health, (CUmemoryPool handle)) {
    auto pool = find_pool(handle);
    Device& device = device_at(pool->device);
    require(pool != device.default_pool);
    forbid_unsafe_call();
    if (pool == device.current_pool) device.current_pool = device.default_pool;
    pool->destroyed = true;
    trim(pool, 0);
    retire(*pool);
}

OFFER(cuMemPoolTrimTo, 11020, health, (CUmemoryPool handle, size_t keep)) {
    auto pool = find_pool(handle);
    forbid_unsafe_call();
    trim(pool, keep);
}

OFFER(cuMemPoolSetAttribute, 11020, health,
      (CUmemoryPool handle, CUmemPool_attribute attribute, void* value)) {
    auto pool = find_pool(handle);
    forbid_unsafe_call();
    require(value != nullptr);
    if (is_reuse_policy(attribute)) {
        pool->reuse[attribute] = *static_cast<int*>(value) != 0;
        return;
    }
    uint64_t& figure = figure_of(*pool, attribute);
    const uint64_t given = *static_cast<cuuint64_t*>(value);
    if (&figure == &pool->threshold) {
        figure = given;
        return;
    }
    require(given == 0 && (&figure == &pool->used_high || &figure == &pool->reserved_high));
    figure = &figure == &pool->used_high ? pool->used : pool->reserved;
}

OFFER(cuMemPoolGetAttribute, 11020, health,
      (CUmemoryPool handle, CUmemPool_attribute attribute, void* value)) {
    auto pool = find_pool(handle);
    forbid_unsafe_call();
    if (is_reuse_policy(attribute))
        out(static_cast<int*>(value)) = pool->reuse.emplace(attribute, 1).first->second;
    else
        out(static_cast<cuuint64_t*>(value)) = figure_of(*pool, attribute);
}

OFFER(cuMemPoolSetAccess, 11020, health,
      (CUmemoryPool handle, const CUmemAccessDesc* changes, size_t count)) {
    auto pool = find_pool(handle);
    require(changes || count == 0);
    for (size_t i = 0; i < count; ++i) {
        const int device = device_of(changes[i].location);
        const bool writes = changes[i].flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
        require(device != pool->device || writes, CUDA_ERROR_INVALID_DEVICE);
        require(device == pool->device || !changes[i].flags || can_be_peers(device, pool->device),
                CUDA_ERROR_INVALID_DEVICE);
        const uint32_t bit = 1u << device;
        pool->readers = changes[i].flags ? pool->readers | bit : pool->readers & ~bit;
        pool->writers = writes ? pool->writers | bit : pool->writers & ~bit;
    }
}

OFFER(cuMemPoolGetAccess, 11020, health,
      (CUmemAccess_flags* flags, CUmemoryPool handle, CUmemLocation* location)) {
    auto pool = find_pool(handle);
    const int device = device_of(out(location));
    out(flags) = device == pool->device || pool->writers >> device & 1 ? CU_MEM_ACCESS_FLAGS_PROT_READWRITE
                 : pool->readers >> device & 1                         ? CU_MEM_ACCESS_FLAGS_PROT_READ
                                                                       : CU_MEM_ACCESS_FLAGS_PROT_NONE;
}

OFFER(cuDeviceGetDefaultMemPool, 11020, health, (CUmemoryPool* pool, CUdevice device)) {
    out(pool) = device_at(device).default_pool->as<CUmemoryPool>();
}

OFFER(cuDeviceGetMemPool, 11020, health, (CUmemoryPool* pool, CUdevice device)) {
    out(pool) = device_at(device).current_pool->as<CUmemoryPool>();
}

OFFER(cuDeviceSetMemPool, 11020, health, (CUdevice device, CUmemoryPool handle)) {
    auto pool = find_pool(handle);
    require(pool->device == device);
    device_at(device).current_pool = pool;
}

OFFER(cuMemGetDefaultMemPool, 13000, health,
      (CUmemoryPool* pool, CUmemLocation* location, CUmemAllocationType type)) {
    out(pool) = device_with_pools(location, type).default_pool->as<CUmemoryPool>();
}

OFFER(cuMemGetMemPool, 13000, health,
      (CUmemoryPool* pool, CUmemLocation* location, CUmemAllocationType type)) {
    out(pool) = device_with_pools(location, type).current_pool->as<CUmemoryPool>();
}

}  // namespace simcuda
