// Addresses and storage.
//
// Device and pinned addresses come from two reserved, inaccessible stretches of address space, and are
// not used again until the stretch wraps round. So the host faults on device memory, and an address
// in a stretch but in no allocation is known to be stale.
#include <sys/mman.h>
#include <unistd.h>

#include <cstdlib>

#include "memory.h"

namespace simcuda {
namespace {

constexpr int fresh_byte = 0xCD;
constexpr size_t largest_filled = 256 << 10;
constexpr size_t pattern_size = 8 << 20;
constexpr size_t frees_remembered = 4096;

struct Arena {
    CUdeviceptr begin = 0, end = 0, next = 0, high = 0;
};

struct Freed {
    CUdeviceptr address;
    size_t size;
    Origin origin;
    const char* by;
};

struct Addresses {
    Arena device, pinned;
    std::map<CUdeviceptr, Ref<Allocation>> live;
    std::deque<Freed> freed;
    std::atomic<uint64_t> epoch{0};
};
Addresses& addresses() { return immortal<Addresses>(); }

size_t page_size() { return size_t(sysconf(_SC_PAGESIZE)); }

void* reserve(void* where, size_t size) {
    return mmap(where, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (where ? MAP_FIXED : 0),
                -1, 0);
}

void open_arena(Arena& arena) {
    for (size_t size = size_t(1) << 42; size >= pattern_size; size /= 2) {
        void* start = reserve(nullptr, size);
        if (start == MAP_FAILED) continue;
        arena.begin = arena.next = arena.high = CUdeviceptr(start);
        arena.end = arena.begin + size;
        return;
    }
    fail(CUDA_ERROR_OUT_OF_MEMORY);
}

// Leaves a gap after each allocation, so that running off its end never lands in the next.
CUdeviceptr place(Arena& arena, size_t size, size_t alignment) {
    if (!arena.begin) open_arena(arena);
    const size_t span = round_up(size, alignment) + alignment;
    auto& live = addresses().live;
    for (int wraps = 0; wraps < 2;) {
        if (span > arena.end - arena.next) {
            arena.next = arena.begin;
            ++wraps;
            continue;
        }
        const CUdeviceptr start = arena.next;
        auto obstacle = live.lower_bound(start);
        if (obstacle != live.end() && obstacle->first < start + span) {
            arena.next = obstacle->first + round_up(obstacle->second->size, alignment) + alignment;
            continue;
        }
        arena.next += span;
        arena.high = std::max(arena.high, arena.next);
        return start;
    }
    fail(CUDA_ERROR_OUT_OF_MEMORY);
}

// A file of junk, mapped copy-on-write again and again, makes gigabytes non-zero at no cost.
int pattern_file() {
    static const int file = [] {
        const int created = memfd_create("simcuda-fresh-memory", MFD_CLOEXEC);
        const std::string junk(pattern_size, char(fresh_byte));
        require(created >= 0 && write(created, junk.data(), junk.size()) == ssize_t(junk.size()),
                CUDA_ERROR_OPERATING_SYSTEM);
        return created;
    }();
    return file;
}

struct HeapStorage : Storage {
    explicit HeapStorage(size_t size) {
        bytes = static_cast<std::byte*>(malloc(size));
        require(bytes != nullptr, CUDA_ERROR_OUT_OF_MEMORY);
        memset(bytes, fresh_byte, size);
    }
    ~HeapStorage() override { free(bytes); }
};

struct MappedStorage : Storage {
    size_t length = 0;
    bool in_arena = false;

    ~MappedStorage() override {
        if (in_arena)
            reserve(bytes, length);
        else if (bytes)
            munmap(bytes, length);
    }
};

Ref<Storage> map_storage(void* where, size_t size) {
    auto storage = std::make_shared<MappedStorage>();
    storage->length = round_up(size, page_size());
    storage->in_arena = where != nullptr;
    if (!where) where = reserve(nullptr, storage->length);
    require(where != MAP_FAILED, CUDA_ERROR_OUT_OF_MEMORY);
    storage->bytes = static_cast<std::byte*>(where);

    constexpr int access = PROT_READ | PROT_WRITE;
    if (size <= largest_filled) {
        require(mprotect(where, storage->length, access) == 0, CUDA_ERROR_OUT_OF_MEMORY);
        memset(where, fresh_byte, size);
        return storage;
    }
    for (size_t offset = 0; offset < storage->length; offset += pattern_size) {
        const void* mapped = mmap(storage->bytes + offset, std::min(pattern_size, storage->length - offset),
                                  access, MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE, pattern_file(), 0);
        require(mapped != MAP_FAILED, CUDA_ERROR_OUT_OF_MEMORY);
    }
    return storage;
}

std::string describe(Origin origin, CUdeviceptr address, size_t size) {
    constexpr const char* names[] = {"device", "stream-ordered", "graph",  "module",
                                     "pinned", "registered",     "managed"};
    return format("%s memory at 0x%llx (%zu bytes)", names[int(origin)], address, size);
}

// Empty if the operation is guaranteed to fall inside the allocation's life.
std::string fault_in_order(const Allocation& allocation, const Operation& operation) {
    if (allocation.origin == Origin::graph)
        return allocation.storage ? "" : "which is freed or not yet allocated";
    if (allocation.freed_by && !allocation.freed_at.follows(operation.mark.point))
        return format("which was freed by %s with no ordering after this use", allocation.freed_by);
    const bool seen = allocation.allocation_observed && allocation.allocation_observed < operation.id;
    if (allocation.origin == Origin::pool && !seen && !operation.mark.follows(allocation.allocated_at))
        return "on a stream that is not ordered after the allocation";
    return "";
}

}  // namespace

std::string Allocation::describe() const { return simcuda::describe(origin, address, size); }

bool Allocation::reachable_from(int accessor, bool write) const {
    if (write && read_only) return false;
    if (on_host() || origin == Origin::managed || device == accessor) return true;
    if (pool) return (write ? pool->writers : pool->readers) >> accessor & 1;
    return origin != Origin::graph && device_at(accessor).peers >> device & 1;
}

const std::map<CUdeviceptr, Ref<Allocation>>& allocations() { return addresses().live; }

std::atomic<uint64_t>& memory_epoch() { return addresses().epoch; }

Ref<Storage> new_device_storage(size_t size) {
    return size <= largest_filled ? std::make_shared<HeapStorage>(size) : map_storage(nullptr, size);
}

Ref<Allocation> new_allocation(Origin origin, size_t size, int device, CUdeviceptr address) {
    auto allocation = std::make_shared<Allocation>();
    if (origin == Origin::registered) {
        allocation->storage = std::make_shared<Storage>();
        allocation->storage->bytes = reinterpret_cast<std::byte*>(address);
    } else if (origin == Origin::pinned || origin == Origin::managed) {
        address = place(addresses().pinned, size, page_size());
        allocation->storage = map_storage(reinterpret_cast<void*>(address), size);
    } else {
        address = place(addresses().device, size, 512);
        if (origin != Origin::graph) allocation->storage = new_device_storage(size);
    }
    allocation->address = address;
    allocation->size = size;
    allocation->origin = origin;
    allocation->device = device;
    allocation->id = unique_id();
    addresses().live[address] = allocation;
    return allocation;
}

void drop_storage(Allocation& allocation) {
    allocation.storage.reset();
    ++memory_epoch();
}

void release(Allocation& allocation) {
    drop_storage(allocation);
    if (allocation.allocated_at.progress)
        allocation.allocated_at.progress->watchers.erase(allocation.allocated_at.count);
    auto found = addresses().live.find(allocation.address);
    if (found == addresses().live.end() || found->second.get() != &allocation) return;
    auto& freed = addresses().freed;
    freed.push_front({allocation.address, allocation.size, allocation.origin, allocation.freed_by});
    if (freed.size() > frees_remembered) freed.pop_back();
    addresses().live.erase(found);
}

Ref<Allocation> allocation_at(CUdeviceptr address) {
    auto next = allocations().upper_bound(address);
    if (next == allocations().begin()) return nullptr;
    const Ref<Allocation>& candidate = std::prev(next)->second;
    return candidate->holds(address, 1) ? candidate : nullptr;
}

bool overlaps_allocation(CUdeviceptr address, size_t size) {
    auto next = allocations().lower_bound(address);
    return allocation_at(address) || (next != allocations().end() && next->first - address < size);
}

std::string describe_stale(CUdeviceptr address) {
    const auto issued = [&](const Arena& arena) { return address >= arena.begin && address < arena.high; };
    if (!issued(addresses().device) && !issued(addresses().pinned)) return "";
    for (const Freed& freed : addresses().freed)
        if (address - freed.address < freed.size)
            return format("%s, which was freed by %s",
                          describe(freed.origin, freed.address, freed.size).c_str(),
                          freed.by ? freed.by : "its graph");
    return format("0x%llx, which is past the end of an allocation or was freed long ago", address);
}

Ref<Allocation> live_allocation_at(CUdeviceptr address) {
    auto allocation = allocation_at(address);
    if (allocation && allocation->freed_by)
        violate(CUDA_ERROR_INVALID_VALUE, format("use of %s, which was freed by %s",
                                                 allocation->describe().c_str(), allocation->freed_by));
    if (allocation) return allocation;
    const std::string stale = describe_stale(address);
    if (!stale.empty()) violate(CUDA_ERROR_INVALID_VALUE, "use of " + stale);
    return nullptr;
}

Ref<Storage> touch(Allocation& allocation, const Operation& operation) {
    // A call that looks synchronous is safe to follow with cuMemFree, which has not yet taken the storage.
    if (operation.work->from_plain_call && allocation.origin == Origin::device && allocation.storage)
        return allocation.storage;
    const std::string fault = fault_in_order(allocation, operation);
    if (!fault.empty())
        violation(format("%s uses %s, %s", operation.work->describe().c_str(), allocation.describe().c_str(),
                         fault.c_str()));
    if (!allocation.freed_by && allocation.origin != Origin::graph) allocation.uses.add(operation.mark.point);
    // Memory that is no longer registered may be gone altogether.
    return allocation.origin == Origin::registered && allocation.freed_by ? nullptr : allocation.storage;
}

void check_uses_precede(const Allocation& allocation, const Mark& mark) {
    if (allocation.uses.precede(mark)) return;
    violation(format("%s: %s is freed with no ordering after work that uses it", this_thread().call,
                     allocation.describe().c_str()));
}

}  // namespace simcuda
