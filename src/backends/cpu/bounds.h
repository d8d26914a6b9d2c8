// The memory that a checked kernel may touch.
#pragma once

#include <deque>
#include <map>
#include <string>
#include <unordered_map>
#include <vector>

#include "rtcore/backend.h"
#include "services.h"

namespace rtcore::cpu {

struct Range {
    enum class Kind { argument, target, variable, shared, local, parameters, heap, freed, elsewhere };
    Kind kind;
    uint64_t start, nbytes;
    uint32_t item_size = 1, argument = 0;
    int32_t params_offset = -1;
    const char* name = "";
    bool is_read_only = false;
    bool can_race = false;  // whether the launch may write to it, and its races count
    // Of shared memory: the block that started at `block_start` is known to have written the first so many bytes.
    mutable uint64_t written_bytes = 0, block_start = 0;

    bool holds(uint64_t address, uint64_t size) const { return address - start <= nbytes && size <= nbytes - (address - start); }
    // As in "element 3 of argument 2".
    std::string describe(uint64_t address) const;
    // As in "element 3 of argument 2, which has 3".
    std::string describe_overrun(uint64_t address) const;
};

class Bounds {
public:
    Bounds(const Kernel& kernel, const RunContext& context) : kernel_(kernel), context_(context) {}
    ~Bounds() { release_freed(0); }
    void begin_launch(const std::vector<rt_region>& regions);
    void allocated(uint64_t address, uint64_t nbytes);
    // False if the address is known not to be that of a live block from malloc.
    bool free(uint64_t address);

    // A pointer that was loaded must stay in the launch's memory, until one is loaded that leads elsewhere.
    bool examines_pointers() const { return has_untraced_ && !has_raw_pointers_; }
    void examine_pointers(uint64_t address, uint64_t size);

    // The range that a site used last, if any thread may use it.
    const Range* recent(uint32_t site) const { return sites_[site].recent; }
    // Null if the access is out of bounds. The result is valid until the next call.
    const Range* find(uint32_t site, uint32_t thread, uint64_t address, uint64_t size);
    std::string describe_miss(uint32_t site, uint32_t thread, uint64_t address, uint64_t size) const;

private:
    struct Reach {
        std::vector<const Range*> ranges;  // those that the address was computed from
        bool any_range = false;            // whether it may also be in any other
        bool anywhere = false;             // or in any memory of the process
        bool is_untraced = false;          // whether that is so once the launch has come by any raw pointer
        const Range* recent = nullptr;
    };

    const Range* shared_array(uint32_t offset, uint32_t nbytes, const char* name);
    void release_freed(uint64_t kept_bytes);
    Reach reach_of(const Site& site);
    bool holds_raw_pointer(uint32_t offset);
    bool is_in_workspace(uint64_t address) const;
    bool is_mapped(uint64_t address);
    Range stack_of(uint32_t thread) const;
    const Range* heap_block_at(uint64_t address) const;

    const Kernel& kernel_;
    const RunContext& context_;
    std::deque<Range> ranges_;  // of global memory: the regions, then the variables
    std::deque<Range> shared_arrays_;
    std::map<uint64_t, Range> heap_;
    std::deque<uint64_t> freed_;  // blocks that are kept for a while, so that a use of one is seen
    uint64_t freed_bytes_ = 0;
    size_t first_variable_ = 0;
    Range shared_, parameters_, found_;
    bool has_untraced_ = false, has_raw_pointers_ = false;
    std::vector<Reach> sites_;
    std::unordered_map<uint64_t, bool> pages_;  // whether each is mapped
};

}  // namespace rtcore::cpu
