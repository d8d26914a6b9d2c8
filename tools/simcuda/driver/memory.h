// Allocations, the addresses they are known by, and the checks on every access to them.
#pragma once

#include "context.h"

namespace simcuda {

// The host memory behind an allocation. Running work holds it, so even a violation cannot crash.
struct Storage {
    virtual ~Storage() = default;
    std::byte* bytes = nullptr;
};

enum class Origin { device, pool, graph, variable, pinned, registered, managed };

// A stream-ordered free that no synchronise call has seen finish.
struct OutstandingFree {
    Point when;
    uint64_t context_id;
    uint64_t id;  // a unique_id(), taken when it was queued
    uint64_t bytes;
};

struct Pool : Object {
    static constexpr Kind kind = Kind::pool;
    int device = 0;
    uint32_t readers = 0, writers = 0;  // a bit for each other device with access
    uint64_t max_size = 0;
    uint64_t threshold = 0;
    uint64_t used = 0, reserved = 0, used_high = 0, reserved_high = 0;
    std::map<CUmemPool_attribute, int> reuse;
    std::deque<OutstandingFree> frees;
    uint64_t outstanding = 0;  // their bytes
    bool destroyed = false;
};

struct Allocation {
    CUdeviceptr address = 0;
    size_t size = 0;
    Origin origin = Origin::device;
    int device = 0;
    unsigned flags = 0;
    uint64_t id = 0;
    uint64_t context_id = 0;
    CUcontext context = nullptr;
    bool read_only = false;
    Ref<Storage> storage;
    const char* freed_by = nullptr;  // the call that freed it, or queued its free

    // Stream order, for memory that is allocated or freed in it.
    Ref<Pool> pool;
    Point allocated_at;
    uint64_t allocation_observed = 0;  // a unique_id(), from when the host saw allocated_at
    Mark freed_at;
    Uses uses;

    // Graph memory lives from each launch to its free, always at the same address.
    bool outstanding = false;
    bool node_alive = false;
    bool charged = false;

    bool on_host() const { return origin == Origin::pinned || origin == Origin::registered; }
    bool reachable_from(int accessor, bool write) const;  // by that device's kernels
    bool holds(CUdeviceptr start, size_t length) const {
        return start >= address && start - address <= size && length <= size - (start - address);
    }
    std::string describe() const;
};

// addresses.cpp

constexpr uint64_t round_up(uint64_t value, uint64_t step) { return (value + step - 1) / step * step; }

// Gives it an address and, unless it is graph memory, storage. `address` is for registered memory.
Ref<Allocation> new_allocation(Origin origin, size_t size, int device, CUdeviceptr address = 0);
Ref<Storage> new_device_storage(size_t size);

// Takes away its address and storage.
void release(Allocation& allocation);
void drop_storage(Allocation& allocation);

const std::map<CUdeviceptr, Ref<Allocation>>& allocations();
Ref<Allocation> allocation_at(CUdeviceptr address);
bool overlaps_allocation(CUdeviceptr address, size_t size);

// For an address in no allocation: what it once was, or "" if it was never the driver's.
std::string describe_stale(CUdeviceptr address);

// The allocation that a call may name by this address; null for memory that is not the driver's.
Ref<Allocation> live_allocation_at(CUdeviceptr address);

// Changes whenever an allocation stops being valid.
std::atomic<uint64_t>& memory_epoch();

// Checks and notes a use by running work. Returns null if there is nothing left to touch.
Ref<Storage> touch(Allocation& allocation, const Operation& operation);

// Reports the finished uses that a free at `mark` is not ordered after.
void check_uses_precede(const Allocation& allocation, const Mark& mark);

// memory.cpp

void take_device_bytes(int device, uint64_t bytes);
void give_device_bytes(int device, uint64_t bytes);

// Ends the accounting for memory from cuMemAlloc and its host counterparts.
void refund(const Allocation& allocation);

void free_memory_of(uint64_t context_id);
std::map<std::string, uint64_t> live_allocations();
std::map<std::string, uint64_t> live_bytes();

// pool.cpp

// For a synchronise call: the frees that it waited for now count, and pools shrink to their thresholds.
void settle_frees(const std::vector<Mark>& reached);
void settle_frees_of(uint64_t context_id, uint64_t queued_before);

// `stream` is null for a free that is not stream-ordered.
void return_to_pool(Allocation& allocation, const Stream* stream);

// graph_memory.cpp

struct GraphMemoryWork : Work {
    Ref<Allocation> allocation;
    bool can_become(const Work& other) const override {
        return static_cast<const GraphMemoryWork&>(other).allocation->size == allocation->size;
    }
};

Ref<GraphMemoryWork> graph_allocation(size_t size, int device);
Ref<GraphMemoryWork> graph_free(Ref<Allocation> allocation);
void charge_graph_memory(Allocation& allocation);
void refund_graph_memory(Allocation& allocation);  // for a launch that failed after the charge
void free_graph_memory_now(Allocation& allocation);

}  // namespace simcuda
