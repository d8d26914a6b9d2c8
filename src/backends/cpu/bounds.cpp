#include "bounds.h"

#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cinttypes>
#include <cstdlib>
#include <cstring>
#include <unordered_set>

#include "fault.h"

namespace rtcore::cpu {
namespace {

using Kind = Range::Kind;

constexpr uint64_t PAGE = 4096, ADDRESS_BITS = 57;
constexpr size_t MAX_REMEMBERED_PAGES = 1 << 18;
constexpr uint64_t MAX_FREED_BYTES = 16 << 20, BYTES_FOR_EACH_BLOCK = 128;
// An address of unknown origin is described by a range that is at most this far away.
constexpr uint64_t NEAR_BYTES = 1 << 20;

uint64_t address_of(const void* pointer) { return reinterpret_cast<uint64_t>(pointer); }

uint64_t distance(const Range& range, uint64_t address) {
    if (address < range.start) return range.start - address;
    return address - range.start < range.nbytes ? 0 : address - range.start - range.nbytes;
}

}  // namespace

std::string Range::describe(uint64_t address) const {
    const int64_t offset = address - start, item = item_size;
    const int64_t index = offset / item - (offset % item < 0);
    switch (kind) {
    case Kind::argument: return format("element %" PRId64 " of argument %u", index, argument);
    case Kind::target: return format("element %" PRId64 " of a buffer in argument %u", index, argument);
    case Kind::variable: return format("byte %" PRId64 " of the variable %.100s", offset, name);
    case Kind::shared:
        return format(*name ? "byte %" PRId64 " of the shared array %.100s" : "byte %" PRId64 " of shared memory%s", offset, name);
    case Kind::local: return format("byte %" PRId64 " of its local memory", offset);
    case Kind::parameters: return format("byte %" PRId64 " of the kernel's parameters", offset);
    case Kind::heap: return format("byte %" PRId64 " of a block from malloc", offset);
    case Kind::freed: return format("byte %" PRId64 " of a freed block from malloc", offset);
    default: return format("the address 0x%" PRIx64, address);
    }
}

std::string Range::describe_overrun(uint64_t address) const {
    return format("%s, which has %" PRIu64, describe(address).c_str(), nbytes / item_size);
}

void Bounds::begin_launch(const std::vector<rt_region>& regions) {
    const Program& program = *kernel_.program;
    for (const rt_region& region : regions) {
        const bool in_table = region.params_offset < 0;
        ranges_.push_back({in_table ? Kind::target : Kind::argument, region.pointer, region.nbytes, std::max(region.item_size, 1u),
                           region.argument, region.params_offset, "", bool(region.flags & RT_REGION_READ_ONLY)});
    }
    first_variable_ = ranges_.size();
    for (uint32_t index = 0; index < program.variable_count; ++index) {
        const VariableInfo& info = program.variable_infos[index];
        ranges_.push_back({Kind::variable, address_of(context_.variables[index]), info.nbytes, 1, 0, -1, info.name, bool(info.is_constant)});
    }
    const uint32_t shared_bytes = context_.dynamic_bytes ? context_.dynamic_offset + context_.dynamic_bytes : kernel_.head.static_shared_bytes;
    shared_ = {Kind::shared, address_of(context_.shared), shared_bytes, 1, 0, -1, "", false, true};
    const uint32_t* last = kernel_.parameters + 2 * kernel_.parameter_count;
    parameters_ = {Kind::parameters, address_of(context_.params), kernel_.parameter_count ? last[-2] + last[-1] : 0, 1, 0, -1, "", true};
    for (uint32_t offset = 0; offset + 8 <= parameters_.nbytes; offset += 8) has_raw_pointers_ |= holds_raw_pointer(offset);

    std::unordered_set<const Range*> written;
    bool writes_any = false;
    for (uint32_t index = 0; index < program.site_count; ++index) {
        const Site& site = program.sites[index];
        sites_.push_back(site.kind == Stop::access ? reach_of(site) : Reach{{}, true, false, site.kind == Stop::call});
        has_untraced_ |= sites_.back().is_untraced;
        if (site.kind != Stop::access || (site.flags & (WRITES | ATOMIC | IN_SHARED | IN_LOCAL)) != WRITES) continue;
        writes_any |= sites_.back().any_range;
        written.insert(sites_.back().ranges.begin(), sites_.back().ranges.end());
    }
    // Memory that is only read cannot race, so its reads need no record.
    for (size_t index = 0; index < ranges_.size(); ++index) {
        Range& range = ranges_[index];
        if (index < first_variable_ && regions[index].flags & RT_REGION_RACES_UNCHECKED) continue;
        range.can_race = writes_any || std::any_of(written.begin(), written.end(), [&](const Range* other) {
            return other->start < range.start + range.nbytes && range.start < other->start + other->nbytes;
        });
    }
}

// Whether eight bytes of the parameters are an address for which there is no region.
bool Bounds::holds_raw_pointer(uint32_t offset) {
    if (uint64_t(offset) + 8 > parameters_.nbytes) return false;
    for (size_t index = 0; index < first_variable_; ++index)
        if (ranges_[index].params_offset == int32_t(offset)) return false;
    uint64_t value;
    std::memcpy(&value, static_cast<const char*>(context_.params) + offset, sizeof value);
    return is_mapped(value);
}

const Range* Bounds::shared_array(uint32_t offset, uint32_t nbytes, const char* name) {
    for (const Range& array : shared_arrays_)
        if (array.start == shared_.start + offset && array.nbytes == nbytes && array.name == name) return &array;
    Range& array = shared_arrays_.emplace_back(shared_);
    array.start += offset, array.nbytes = nbytes, array.name = name;
    return &array;
}

Bounds::Reach Bounds::reach_of(const Site& site) {
    Reach reach;
    const bool may_be_shared = !(site.flags & (IN_GLOBAL | IN_LOCAL)), may_be_global = !(site.flags & (IN_SHARED | IN_LOCAL));
    for (const uint32_t* source = site.details; source != site.details + site.detail_count; source += 3) {
        switch (const Origin origin = Origin(source[0])) {
        case Origin::parameter:
            if (!may_be_global) break;
            for (size_t index = 0; index < first_variable_; ++index)
                if (ranges_[index].params_offset == int32_t(source[1])) reach.ranges.push_back(&ranges_[index]);
            reach.anywhere |= holds_raw_pointer(source[1]);
            break;
        case Origin::variable:
            if (may_be_global) reach.ranges.push_back(&ranges_[first_variable_ + source[1]]);
            break;
        case Origin::shared:
        case Origin::dynamic_shared:
            if (!may_be_shared) break;
            reach.ranges.push_back(origin == Origin::shared ? shared_array(source[1], source[2], site.name)
                                                            : shared_array(context_.dynamic_offset, context_.dynamic_bytes, site.name));
            break;
        default: reach.is_untraced = true;
        }
    }
    reach.is_untraced |= !site.detail_count;
    reach.any_range = reach.anywhere || reach.is_untraced || reach.ranges.empty();
    reach.is_untraced &= may_be_global;
    return reach;
}

void Bounds::examine_pointers(uint64_t address, uint64_t size) {
    for (uint64_t offset = 0; offset + 8 <= size; offset += 8) {
        uint64_t value;
        std::memcpy(&value, reinterpret_cast<const char*>(address) + offset, sizeof value);
        const auto holds = [=](const Range& range) { return value == range.start || range.holds(value, 1); };
        if (std::any_of(ranges_.begin(), ranges_.end(), holds) || holds(parameters_) || is_in_workspace(value)) continue;
        has_raw_pointers_ |= !heap_block_at(value) && is_mapped(value);
    }
}

// In the block's shared memory or its threads' stacks.
bool Bounds::is_in_workspace(uint64_t address) const {
    const uint64_t threads = uint64_t(context_.block[0]) * context_.block[1] * context_.block[2];
    return address - shared_.start < context_.local - context_.shared + threads * context_.local_stride;
}

bool Bounds::is_mapped(uint64_t address) {
    if (address < PAGE || address >> ADDRESS_BITS) return false;
    if (const auto known = pages_.find(address / PAGE); known != pages_.end()) return known->second;
    char byte;
    const iovec own{&byte, 1}, other{reinterpret_cast<void*>(address), 1};
    // Where a sandbox forbids the call, nothing is known against the address.
    const bool mapped = process_vm_readv(getpid(), &own, 1, &other, 1, 0) >= 0 || errno != EFAULT;
    if (pages_.size() == MAX_REMEMBERED_PAGES) pages_.clear();
    return pages_[address / PAGE] = mapped;
}

void Bounds::allocated(uint64_t address, uint64_t nbytes) {
    if (address) heap_.insert_or_assign(address, Range{Kind::heap, address, nbytes});
}

bool Bounds::free(uint64_t address) {
    const auto found = heap_.find(address);
    if (found == heap_.end()) {
        const auto holds = [=](const Range& range) { return range.holds(address, 1); };
        if (heap_block_at(address) || holds(shared_) || std::any_of(ranges_.begin(), ranges_.end(), holds)) return false;
        std::free(reinterpret_cast<void*>(address));  // an earlier launch may have allocated it
        return true;
    }
    if (found->second.kind == Kind::freed) return false;
    freed_.push_back(address);
    found->second.kind = Kind::freed;
    freed_bytes_ += found->second.nbytes + BYTES_FOR_EACH_BLOCK;
    release_freed(MAX_FREED_BYTES);
    return true;
}

void Bounds::release_freed(uint64_t kept_bytes) {
    for (; freed_bytes_ > kept_bytes; freed_.pop_front()) {
        freed_bytes_ -= heap_.extract(freed_.front()).mapped().nbytes + BYTES_FOR_EACH_BLOCK;
        std::free(reinterpret_cast<void*>(freed_.front()));
    }
}

// Also finds a block that the address is just past. malloc puts nothing of its user's there.
const Range* Bounds::heap_block_at(uint64_t address) const {
    auto after = heap_.upper_bound(address);
    return after != heap_.begin() && distance((--after)->second, address) < 8 ? &after->second : nullptr;
}

Range Bounds::stack_of(uint32_t thread) const {
    return {Kind::local, address_of(context_.local) + uint64_t(thread) * context_.local_stride, context_.local_end};
}

const Range* Bounds::find(uint32_t number, uint32_t thread, uint64_t address, uint64_t size) {
    Reach& reach = sites_[number];
    const uint32_t flags = kernel_.program->sites[number].flags;
    for (const Range* range : reach.ranges)
        if (range->holds(address, size)) return reach.recent = range;
    if (!(flags & (IN_SHARED | IN_GLOBAL)) && (found_ = stack_of(thread)).holds(address, size)) return &found_;
    if (flags & IN_LOCAL) return nullptr;
    if (!(flags & IN_SHARED) && parameters_.holds(address, size)) return &parameters_;
    if (!reach.any_range) return nullptr;
    if (!(flags & IN_GLOBAL) && shared_.holds(address, size)) return reach.recent = &shared_;
    if (flags & IN_SHARED) return nullptr;
    const Range* best = nullptr;
    for (const Range& range : ranges_)
        if (range.holds(address, size) && (!best || best->is_read_only)) best = &range;
    if (best) return reach.recent = best;
    if (const Range* block = heap_block_at(address)) return block->kind == Kind::heap && block->holds(address, size) ? block : nullptr;
    const bool anywhere = reach.anywhere || (reach.is_untraced && has_raw_pointers_);
    if (!anywhere || is_in_workspace(address) || !is_mapped(address)) return nullptr;
    return &(found_ = {Kind::elsewhere, address, size, 1, 0, -1, "", false, true});
}

std::string Bounds::describe_miss(uint32_t number, uint32_t thread, uint64_t address, uint64_t size) const {
    const Reach& reach = sites_[number];
    const uint32_t flags = kernel_.program->sites[number].flags;
    const Range stack = stack_of(thread), *nearest = flags & IN_LOCAL ? &stack : nullptr;
    const auto consider = [&](const Range* range, uint64_t limit) {
        if (range && distance(*range, address) <= limit && (!nearest || distance(*range, address) < distance(*nearest, address)))
            nearest = range;
    };
    for (const Range* range : reach.ranges) consider(range, reach.any_range ? NEAR_BYTES : UINT64_MAX);
    if (reach.any_range && !(flags & IN_LOCAL)) {
        consider(&shared_, flags & IN_SHARED ? UINT64_MAX : flags & IN_GLOBAL ? 0 : PAGE);
        if (!(flags & IN_SHARED)) {
            for (const Range& range : ranges_) consider(&range, NEAR_BYTES);
            consider(heap_block_at(address), NEAR_BYTES);
            if (!(flags & IN_GLOBAL) && stack.nbytes) consider(&stack, NEAR_BYTES);
        }
    }
    if (!nearest) return format("the address 0x%" PRIx64 ", which is in no memory that the kernel was given", address);
    // An access that only ends outside is named by its first byte there.
    if (distance(*nearest, address) == 0 && size > 1 && nearest->kind != Kind::freed) address = std::max(address, nearest->start + nearest->nbytes);
    return nearest->describe_overrun(address);
}

}  // namespace rtcore::cpu
