// Copies and memsets as queued work.
#pragma once

#include "memory.h"

namespace simcuda {

// Planes of rows of bytes in one allocation, or in pageable memory if that is null.
struct Region {
    Region() = default;
    Region(CUdeviceptr address, size_t pitch, size_t width, size_t height, size_t plane_pitch = 0,
           size_t depth = 1);

    Ref<Allocation> allocation;
    CUdeviceptr address = 0;
    size_t pitch = 0, plane_pitch = 0, rows_per_plane = 1;

    size_t offset_of(size_t row) const {
        return row / rows_per_plane * plane_pitch + row % rows_per_plane * pitch;
    }
    bool managed() const { return allocation && allocation->origin == Origin::managed; }
    bool pageable() const { return !allocation; }
    bool on_device() const { return allocation && !allocation->on_host(); }
    bool writable() const { return pageable() || !(allocation->on_host() && allocation->read_only); }
    bool same_kind_as(const Region& other) const;

    // Where running work finds it; null if it is gone.
    std::byte* open(const Operation& operation, Ref<Storage>& hold) const;
};

struct CopyWork : Work {
    Region to, from;
    size_t width = 0, rows = 1;  // of all planes together
    std::vector<std::byte> staged;  // if not empty, the source as it was during the call

    CUgraphNodeType type() const override { return CU_GRAPH_NODE_TYPE_MEMCPY; }
    std::string describe() const override { return "a copy"; }
    void run(const Operation& operation) const override;
    bool can_become(const Work& other) const override;
};

struct MemsetWork : Work {
    Region to;
    size_t width = 0, height = 1;  // the width counts elements
    unsigned value = 0, element_size = 1;

    CUgraphNodeType type() const override { return CU_GRAPH_NODE_TYPE_MEMSET; }
    std::string describe() const override { return "a memset"; }
    void run(const Operation& operation) const override;
    bool can_become(const Work& other) const override;
};

// Small transfers are quicker done under the lock than round it.
template <class Body>
void run_transfer(const Operation& operation, size_t bytes, Body body) {
    if (bytes > 16 << 10) {
        Running running(operation, Running::on_device);
        body();
    } else {
        body();
        operation.queue->progress->device_time += 100;
    }
}

}  // namespace simcuda
