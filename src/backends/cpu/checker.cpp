#include "checker.h"

#include <algorithm>
#include <cstring>

#include "coarse_order.h"

namespace rtcore::cpu {
namespace {

constexpr uint32_t HALF = WARP / 2;
// Past this, the checker forgets the accesses to global memory so far.
constexpr uint64_t MAX_HISTORY_BYTES = 512 << 20;
constexpr size_t MAX_DEFERRED_READS = 1 << 14;
constexpr rt_status ILLEGAL_ADDRESS = 700, MISALIGNED_ADDRESS = 716;

// A finding has to fit the text of a failure.
const char* tail(const char* text, size_t length) { return text + std::max(std::strlen(text), length) - length; }

const char* verb_of(const Site& site) { return site.flags & WRITES ? "writes" : "reads"; }

// `pairs[one * 32 + other]` is the time before which one's accesses are ordered for the other.
// Those who meet also pass on to each other what they have learnt from earlier meetings.
void note_meeting(Stamp* pairs, uint32_t members, Stamp now) {
    static_assert(MAX_WARPS == WARP);
    for (uint32_t one = 0; one < WARP; ++one) {
        Stamp *const row = pairs + one * WARP, latest = now;
        if (!(members >> one & 1)) {
            latest = 0;
            for_each_lane(members, [&](uint32_t other) { latest = std::max(latest, row[other]); });
        }
        for_each_lane(members, [&](uint32_t other) { row[other] = latest; });
    }
}

}  // namespace

void Checker::begin_launch(const std::vector<rt_region>& regions) {
    bounds_.begin_launch(regions);
    deferred_.reset(new DeferredRead[MAX_DEFERRED_READS]);
}

// Time

void Checker::pass_barrier() {
    barrier_ = tick();
    deferred_count_ = 0;
    wrote_shared_ = false;
}

void Checker::begin_block(uint64_t number) {
    if (blocks_.size() * sizeof(BlockRecord) > MAX_HISTORY_BYTES / 8 || now_ >> 62) {
        shadow_.forget_all_but(0, 0);
        blocks_.clear(), warps_met_.clear(), lanes_met_.clear();
        std::fill_n(whole_warp_met_, MAX_WARPS, now_ = 0);
        first_block_ = number;
    }
    pass_barrier();
    blocks_.push_back({barrier_, 0});
    acquired_ = published_ = 0;
}

void Checker::end_block() {
    if (uninitialized_) throw *uninitialized_;
}

void Checker::warps_met(uint32_t warps, bool is_all) {
    if (is_all) {
        end_block();
        return pass_barrier();
    }
    has_finer_order_ = true;
    warps_met_.resize(MAX_WARPS * MAX_WARPS);
    tick();
    note_meeting(warps_met_.data(), warps, now_);
}

void Checker::lanes_met(uint32_t warp, uint32_t lanes, bool is_all) {
    tick();
    if (is_all) return void(whole_warp_met_[warp] = now_);
    has_finer_order_ = true;
    try {
        lanes_met_.resize(MAX_WARPS * WARP * WARP);
    } catch (const std::bad_alloc&) {
        return void(whole_warp_met_[warp] = now_);
    }
    note_meeting(&lanes_met_[warp * WARP * WARP], lanes, now_);
}

// A fence publishes what its block has done so far, to any thread that later reads with an atomic.
void Checker::release() { blocks_.back().released = tick(), has_finer_order_ = true; }

const Checker::BlockRecord* Checker::block_of(Stamp stamp) const {
    const auto is_later = [](Stamp time, const BlockRecord& block) { return time < block.start; };
    return &std::upper_bound(blocks_.begin(), blocks_.end(), stamp, is_later)[-1];
}

inline bool Checker::is_ordered(Stamp earlier, Stamp later, bool in_shared) const {
    if (earlier < barrier_) {
        // Each block has shared memory of its own.
        if (in_shared || !earlier || earlier >= blocks_.back().start) return true;
        return acquired_ && earlier < block_of(earlier)->released;
    }
    const uint32_t one = earlier & THREAD_BITS, other = later & THREAD_BITS;
    if (one == other || earlier < published_) return true;
    if (one / WARP == other / WARP) {
        if (earlier < whole_warp_met_[one / WARP]) return true;
        if (!lanes_met_.empty() && earlier < lanes_met_[one * WARP + other % WARP]) return true;
    }
    return !warps_met_.empty() && earlier < warps_met_[one / WARP * MAX_WARPS + other / WARP];
}

// Accesses

bool Checker::allows(uint32_t number, uint32_t mask, const Row* rows, bool is_strided) noexcept {
    const Site& site = kernel_.program->sites[number];
    try {
        if (site.flags & RELEASES) release();
        if (site.flags & ACQUIRES) acquired_ = now_, published_ = blocks_.back().released;
        if (shadow_.nbytes() > MAX_HISTORY_BYTES)
            shadow_.forget_all_but(reinterpret_cast<uint64_t>(context_.shared), context_.local - context_.shared);
        const char* values = reinterpret_cast<const char*>(rows + 1);
        for (; mask; mask &= mask - 1) {
            const uint32_t lane = first_lane(mask);
            const uint64_t address = is_strided ? rows[0][lane / HALF] + lane % HALF * site.stride : rows[0][lane];
            const uint64_t size = site.flags & SIZED ? rows[1][lane] : site.size;
            if (size && !allows_lane(number, lane, address, size, values + lane * site.size)) return false;
        }
        return true;
    } catch (const std::bad_alloc&) {
        shadow_.forget_all_but(0, 0);
        finding_ = Fault{RT_LAUNCH_FAILED, "out of memory"};
        return false;
    }
}

bool Checker::allows_strided(uint32_t number, uint32_t mask, const Row* rows) noexcept {
    const Site& site = kernel_.program->sites[number];
    const Range* range = bounds_.recent(number);
    const uint64_t low = rows[0][0], high = rows[0][1], span = (HALF - 1) * site.stride + site.size;
    if (!range || !range->holds(low, span) || !range->holds(high, span) || (low | high) & (site.size - 1) || site.flags & ATOMIC ||
        (site.flags & WRITES && range->is_read_only) || (site.flags & POINTERS && bounds_.examines_pointers()))
        return allows(number, mask, rows, true);
    if (site.flags & WRITES) writers_[context_.warp->index] |= mask;
    if (!range->can_race) return true;
    const bool in_shared = range->kind == Range::Kind::shared;
    if (in_shared && !wrote_shared_ && site.flags & WRITES) {
        if (deferred_count_) return allows(number, mask, rows, true);
        wrote_shared_ = true;
    } else if (in_shared && !wrote_shared_) {
        const uint64_t end = std::max(low, high) + span;
        const bool has_values = range->block_start == blocks_.back().start && end <= range->start + range->written_bytes;
        if (deferred_count_ < MAX_DEFERRED_READS && (has_values || find_values(*range, end))) {
            deferred_[deferred_count_++] = {low, range, high, stamp_of(number, 0), number, mask};
            return true;
        }
    }
    return follow_halves(number, mask, rows, in_shared);
}

void Checker::check_read(uint32_t number, uint32_t thread, const char* start, size_t nbytes, bool is_string) {
    std::optional<Range> range;
    for (size_t index = 0; index < nbytes; ++index) {
        const uint64_t address = reinterpret_cast<uint64_t>(start) + index;
        if (!range || range->kind == Range::Kind::elsewhere) {
            const Range* found = bounds_.find(number, thread, address, 1);
            range = found ? std::optional(*found) : std::nullopt;
        }
        if (!range || !range->holds(address, 1)) {
            const std::string what = range ? range->describe_overrun(address) : bounds_.describe_miss(number, thread, address, 1);
            Fault fault = describe("out-of-bounds", kernel_.program->sites[number], thread, "prints " + what);
            fault.status = ILLEGAL_ADDRESS;
            throw fault;
        }
        if (is_string && !start[index]) return;
    }
}

// Whether this block has written all of a shared array that comes before `end`.
bool Checker::find_values(const Range& array, uint64_t end) {
    const Stamp block_start = blocks_.back().start;
    if (array.block_start != block_start) array.block_start = block_start, array.written_bytes = 0;
    while (array.start + array.written_bytes < end) {
        const uint64_t address = array.start + array.written_bytes;
        const Shadow::Page* page = shadow_.ready_page_at(address, 4, false);
        if (!page || page->writes[address % Shadow::PAGE >> page->shift] < block_start) return false;
        array.written_bytes += (1u << page->shift) - (address & ((1u << page->shift) - 1));
    }
    return true;
}

void Checker::follow_deferred_reads() {
    wrote_shared_ = true;
    for (size_t index = 0; index < deferred_count_; ++index) {
        const DeferredRead& read = deferred_[index];
        const Site& site = kernel_.program->sites[read.site];
        for_each_lane(read.mask, [&](uint32_t lane) {
            follow({site, *read.range, read.stamp + lane, (lane < HALF ? read.low : read.high) + lane % HALF * site.stride, site.size, nullptr});
        });
    }
}

// Each half of the warp that is whole and clearly has no race is done at once, and the rest lane by lane.
bool Checker::follow_halves(uint32_t number, uint32_t mask, const Row* rows, bool in_shared) noexcept {
    const Site& site = kernel_.program->sites[number];
    const bool writes = site.flags & WRITES;
    const CoarseOrder order{blocks_.back().start, barrier_, whole_warp_met_[context_.warp->index], in_shared};
    for (uint32_t first = 0; first < WARP && !has_finer_order_; first += HALF) {
        const uint32_t lanes = 0xffffu << first;
        if (!(mask & lanes)) continue;
        const uint64_t address = rows[0][first / HALF], offset = address % Shadow::PAGE;
        Shadow::Page* page = shadow_.ready_page_at(address, site.size, !writes);
        if (!page || ~mask & lanes || offset + HALF * site.stride > Shadow::PAGE) break;
        const Stamp stamp = stamp_of(number, first);
        const size_t cell = offset >> page->shift, count = site.size >> page->shift;
        bool done = false;
        if (!site.stride) done = !writes && order.read_by_all(*page, cell, count, stamp);
        else if (count == 1) done = order.access<1>(*page, cell, stamp, writes);
        else if (count == 2) done = order.access<2>(*page, cell, stamp, writes);
        else if (count == 4) done = order.access<4>(*page, cell, stamp, writes);
        if (!done) break;
        if (writes) std::memcpy(reinterpret_cast<void*>(address), reinterpret_cast<const char*>(rows + 1) + first * site.size, HALF * site.size);
        mask &= ~lanes;
    }
    return !mask || allows(number, mask, rows, true);
}

inline bool Checker::allows_lane(uint32_t number, uint32_t lane, uint64_t address, uint64_t size, const char* value) {
    const Site& site = kernel_.program->sites[number];
    const uint32_t thread = context_.warp->index * WARP + lane;
    const Range* range = bounds_.recent(number);
    if (!range || !range->holds(address, size)) range = bounds_.find(number, thread, address, size);
    if (!range) {
        finding_ = describe("out-of-bounds", site, thread, format("%s %s", verb_of(site), bounds_.describe_miss(number, thread, address, size).c_str()));
        finding_->status = ILLEGAL_ADDRESS;
    } else if (address & (site.size - 1) && range->kind != Range::Kind::parameters) {
        finding_ = describe("misaligned", site, thread, format("%s %u bytes at %s, whose address is not a multiple of %u", verb_of(site), site.size,
                                                               range->describe(address).c_str(), site.size));
        finding_->status = MISALIGNED_ADDRESS;
    } else if (site.flags & WRITES && range->is_read_only) {
        finding_ = describe("read-only", site, thread, format("writes %s, which is read-only", range->describe(address).c_str()));
        finding_->status = ILLEGAL_ADDRESS;
    } else {
        if (site.flags & WRITES && range->kind != Range::Kind::local) writers_[context_.warp->index] |= 1u << lane;
        if (site.flags & POINTERS && bounds_.examines_pointers()) bounds_.examine_pointers(address, size);
        if (!wrote_shared_ && site.flags & WRITES && range->kind == Range::Kind::shared) follow_deferred_reads();
        return !range->can_race || follow({site, *range, stamp_of(number, lane), address, size, value});
    }
    return false;
}

inline bool Checker::follow(const Access& access) {
    const uint32_t flags = access.site.flags;
    if (flags & ACCUMULATES && !follows_plain_write(access)) return false;
    // Otherwise an atomic races with nothing. In shared memory it still needs, and gives, a first value.
    if (flags & ATOMIC && access.range.kind != Range::Kind::shared) return true;
    const bool reads = !(flags & WRITES) || flags & UPDATES;
    Shadow::Page& page = shadow_.page_at(access.address, access.size, reads);
    const size_t first = access.address % Shadow::PAGE >> page.shift, end = first + (access.size >> page.shift);
    for (size_t cell = first; cell != end; ++cell) {
        if (reads && !follow_read(access, page, cell)) return false;
        if (flags & WRITES && !follow_write(access, page, cell)) return false;
    }
    // The next lane's value is compared with this one's.
    if ((flags & (WRITES | ATOMIC)) == WRITES) std::memcpy(reinterpret_cast<void*>(access.address), access.value, access.size);
    return true;
}

// A counter has to be cleared before any other thread adds to it.
bool Checker::follows_plain_write(const Access& access) {
    const Shadow::Page* page = shadow_.ready_page_at(access.address, access.size, false);
    const Stamp write = page ? page->writes[access.address % Shadow::PAGE >> page->shift] : 0;
    if (write & (BY_ATOMIC | BY_SEVERAL) || is_ordered(write, access.stamp, access.range.kind == Range::Kind::shared)) return true;
    return report_race(access, write, "wrote");
}

inline bool Checker::follow_read(const Access& access, Shadow::Page& page, size_t cell) {
    const bool in_shared = access.range.kind == Range::Kind::shared;
    const Stamp write = page.writes[cell];
    if (in_shared && write < blocks_.back().start) {
        if (!uninitialized_)
            uninitialized_ = describe("uninitialized", access.site, access.stamp & THREAD_BITS,
                                      format("reads %s, which nothing has written", access.range.describe(access.address).c_str()));
    } else if (access.site.flags & ATOMIC) {
        return true;
    } else if (!(write & BY_ATOMIC) && !is_ordered(write, access.stamp, in_shared)) {
        // Of several threads that wrote one value, only the last is known. Its warp has probably all written.
        const bool wrote_too = write & BY_SEVERAL && write >= barrier_ && !((write ^ access.stamp) & THREAD_BITS & ~Stamp{WARP - 1});
        if (!wrote_too) return report_race(access, write, "wrote");
    }
    // A later write races with a read by any other thread, so two different readers are enough to keep.
    Stamp &oldest = page.oldest_reads[cell], &newest = page.newest_reads[cell];
    if (!is_ordered(newest, access.stamp, in_shared) && is_ordered(oldest, access.stamp, in_shared)) oldest = newest;
    newest = access.stamp;
    return true;
}

inline bool Checker::follow_write(const Access& access, Shadow::Page& page, size_t cell) {
    const bool in_shared = access.range.kind == Range::Kind::shared, is_atomic = access.site.flags & ATOMIC;
    Stamp& write = page.writes[cell];
    if (is_atomic && write >= blocks_.back().start) return true;
    if (!(write & BY_ATOMIC) && !is_ordered(write, access.stamp, in_shared)) {
        const uint64_t offset = (cell << page.shift) - access.address % Shadow::PAGE;
        if (std::memcmp(reinterpret_cast<char*>(access.address) + offset, access.value + offset, 1u << page.shift))
            return report_race(access, write, "wrote another value to");
        write = access.stamp | BY_SEVERAL;
        return true;
    }
    if (!page.newest_reads.empty())
        for (const Stamp read : {page.oldest_reads[cell], page.newest_reads[cell]})
            if (!is_ordered(read, access.stamp, in_shared)) return report_race(access, read, "read");
    write = access.stamp | (is_atomic ? BY_ATOMIC : 0);
    return true;
}

// Findings

std::string Checker::name_thread(uint32_t thread, uint64_t block) const {
    const auto& index = context_.first_warp[thread / WARP].thread_index;
    const uint32_t lane = thread % WARP, *grid = context_.grid;
    return format("thread (%u,%u,%u) of block (%u,%u,%u)", index[0][lane], index[1][lane], index[2][lane], uint32_t(block % grid[0]),
                  uint32_t(block / grid[0] % grid[1]), uint32_t(block / grid[0] / grid[1]));
}

__attribute__((cold)) bool Checker::report_race(const Access& access, Stamp earlier, const char* verb) {
    const Site& other = kernel_.program->sites[earlier >> SITE_SHIFT & SITE_BITS];
    const BlockRecord* block = block_of(earlier);
    finding_ = describe("race", access.site, access.stamp & THREAD_BITS,
                        format("%s %s, which %s %s at %s:%u, with %s between the two", verb_of(access.site),
                               access.range.describe(access.address).c_str(),
                               name_thread(earlier & THREAD_BITS, first_block_ + (block - blocks_.data())).c_str(), verb,
                               tail(other.file, 200), other.line, block == &blocks_.back() ? "no barrier" : "no fence and atomic"));
    return false;
}

Fault Checker::describe(const char* kind, const Site& site, uint32_t thread, const std::string& text) const {
    std::string fields;
    for (const std::string& field : {std::string(kind), format("%.160s", kernel_.name), std::string(tail(site.file, 300)), std::to_string(site.line),
                                     name_thread(thread, first_block_ + blocks_.size() - 1), text}) {
        const size_t start = fields.size() + 1;
        fields += FINDING_SEPARATOR + field;
        std::replace(fields.begin() + start, fields.end(), FINDING_SEPARATOR, '?');
    }
    return {RT_LAUNCH_FAILED, fields};
}

}  // namespace rtcore::cpu
