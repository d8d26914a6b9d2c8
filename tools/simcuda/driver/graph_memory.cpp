// Allocations that belong to a graph: a fixed address, with storage from each launch to its free.
#include "memory.h"

namespace simcuda {
namespace {

struct GraphMemory {
    uint64_t reserved = 0;  // cached until cuDeviceGraphMemTrim
    uint64_t used = 0;
};

GraphMemory& graph_memory(int device) { return immortal<std::map<int, GraphMemory>>()[device]; }

uint64_t graph_cost_of(const Allocation& allocation) { return round_up(allocation.size, 2 << 20); }

void mark_freed(Allocation& allocation) {
    allocation.outstanding = false;
    if (std::exchange(allocation.charged, false)) graph_memory(allocation.device).used -= graph_cost_of(allocation);
}

void drop_contents(Allocation& allocation) {
    if (allocation.node_alive || allocation.outstanding)
        drop_storage(allocation);
    else
        release(allocation);
}

struct AllocationNode : GraphMemoryWork {
    ~AllocationNode() override {
        allocation->node_alive = false;
        if (!allocation->outstanding && !allocation->storage) release(*allocation);
    }
    CUgraphNodeType type() const override { return CU_GRAPH_NODE_TYPE_MEM_ALLOC; }
    void submit(Stream& stream) const override {
        allocation->outstanding = true;
        Work::submit(stream);
    }
    void run(const Operation&) const override {
        try {
            allocation->storage = new_device_storage(allocation->size);
        } catch (const Failure&) {
            violation("the host has no room for " + allocation->describe());
        }
    }
};

struct FreeNode : GraphMemoryWork {
    CUgraphNodeType type() const override { return CU_GRAPH_NODE_TYPE_MEM_FREE; }
    std::string describe() const override { return "a free"; }
    void submit(Stream& stream) const override {
        mark_freed(*allocation);
        Work::submit(stream);
    }
    void run(const Operation& operation) const override {
        touch(*allocation, operation);
        drop_contents(*allocation);
    }
};

}  // namespace

Ref<GraphMemoryWork> graph_allocation(size_t size, int device) {
    auto allocation = new_allocation(Origin::graph, size, device);
    allocation->node_alive = true;
    auto work = std::make_shared<AllocationNode>();
    work->allocation = allocation;
    return work;
}

Ref<GraphMemoryWork> graph_free(Ref<Allocation> allocation) {
    auto work = std::make_shared<FreeNode>();
    work->allocation = std::move(allocation);
    return work;
}

void charge_graph_memory(Allocation& allocation) {
    if (allocation.charged) return;
    GraphMemory& memory = graph_memory(allocation.device);
    const uint64_t used = memory.used + graph_cost_of(allocation);
    if (used > memory.reserved) {
        take_device_bytes(allocation.device, used - memory.reserved);
        memory.reserved = used;
    }
    memory.used = used;
    allocation.charged = true;
}

void refund_graph_memory(Allocation& allocation) {
    if (!allocation.outstanding) mark_freed(allocation);
}

void free_graph_memory_now(Allocation& allocation) {
    require(allocation.outstanding);
    mark_freed(allocation);
    drop_contents(allocation);
}

OFFER(cuDeviceGraphMemTrim, 11040, health, (CUdevice device)) {
    GraphMemory& memory = graph_memory(device);
    give_device_bytes(device, memory.reserved - memory.used);
    memory.reserved = memory.used;
}

OFFER(cuDeviceGetGraphMemAttribute, 11040, health,
      (CUdevice device, CUgraphMem_attribute attribute, void* value)) {
    device_at(device);
    if (attribute != CU_GRAPH_MEM_ATTR_USED_MEM_CURRENT &&
        attribute != CU_GRAPH_MEM_ATTR_RESERVED_MEM_CURRENT)
        not_simulated("a high watermark of graph memory");
    const GraphMemory& memory = graph_memory(device);
    out(static_cast<cuuint64_t*>(value)) =
        attribute == CU_GRAPH_MEM_ATTR_USED_MEM_CURRENT ? memory.used : memory.reserved;
}

}  // namespace simcuda
