// Checks each access of one launch: its bounds, its alignment, and its order against other threads' accesses.
#pragma once

#include <optional>

#include "bounds.h"
#include "fault.h"
#include "shadow.h"

namespace rtcore::cpu {

// A finding's text starts with this, which also separates its fields. rtcore._core.status reads them.
constexpr char FINDING_SEPARATOR = '\x1f';

class Checker {
public:
    Checker(const Kernel& kernel, const RunContext& context) : kernel_(kernel), context_(context), bounds_(kernel, context) {}

    void begin_launch(const std::vector<rt_region>& regions);
    void begin_block(uint64_t number);
    // These two throw a Fault if a thread has read shared memory that nothing wrote.
    void end_block();
    void warps_met(uint32_t warps, bool is_all);
    void lanes_met(uint32_t warp, uint32_t lanes, bool is_all);
    void release();
    // The lanes that have written to global or shared memory since their bits were cleared.
    uint32_t& writers(uint32_t warp) { return writers_[warp]; }
    void allocated(uint64_t address, uint64_t nbytes) { bounds_.allocated(address, nbytes); }
    bool free(uint64_t address) { return bounds_.free(address); }

    // If not, `finding` says why. It is called from generated code, so it throws nothing.
    bool allows(uint32_t site, uint32_t mask, const Row* rows, bool is_strided) noexcept;
    // The same for a strided access. It decides the usual cases for many lanes at once.
    bool allows_strided(uint32_t site, uint32_t mask, const Row* rows) noexcept;
    // Throws a Fault if what a built-in function is about to read is out of bounds. It takes what a ReadCheck does.
    void check_read(uint32_t site, uint32_t thread, const char* start, size_t nbytes, bool is_string);
    const Fault& finding() const { return *finding_; }
    Fault describe(const char* kind, const Site& site, uint32_t thread, const std::string& text) const;

private:
    struct BlockRecord {
        Stamp start, released;
    };
    struct Access {
        const Site& site;
        const Range& range;
        Stamp stamp;
        uint64_t address, size;
        const char* value;
    };

    struct DeferredRead {
        uint64_t low;
        const Range* range;
        uint64_t high;
        Stamp stamp;
        uint32_t site, mask;
    };

    Stamp stamp_of(uint32_t site, uint32_t lane) const {
        return now_ | (site & SITE_BITS) << SITE_SHIFT | (context_.warp->index * WARP + lane);
    }
    void pass_barrier();
    bool find_values(const Range& array, uint64_t end);
    void follow_deferred_reads();
    bool follow_halves(uint32_t number, uint32_t mask, const Row* rows, bool in_shared) noexcept;
    bool allows_lane(uint32_t number, uint32_t lane, uint64_t address, uint64_t size, const char* value);
    bool follow(const Access& access);
    bool follows_plain_write(const Access& access);
    bool follow_read(const Access& access, Shadow::Page& page, size_t cell);
    bool follow_write(const Access& access, Shadow::Page& page, size_t cell);
    bool is_ordered(Stamp earlier, Stamp later, bool in_shared) const;
    bool report_race(const Access& access, Stamp earlier, const char* verb);
    std::string name_thread(uint32_t thread, uint64_t block) const;
    const BlockRecord* block_of(Stamp stamp) const;
    Stamp tick() { return now_ += Stamp{1} << TIME_SHIFT; }

    const Kernel& kernel_;
    const RunContext& context_;
    Bounds bounds_;
    Shadow shadow_;
    uint32_t writers_[MAX_WARPS] = {};
    std::optional<Fault> finding_;
    std::optional<Fault> uninitialized_;  // held back until the next barrier, as it may turn out to be a race

    // Reads of shared memory matter only if something writes to it before the next barrier, so they wait here.
    std::unique_ptr<DeferredRead[]> deferred_;
    size_t deferred_count_ = 0;
    bool wrote_shared_ = false;  // since the barrier

    // Time advances whenever threads wait for each other. An access is ordered before a later meeting.
    Stamp now_ = 0;
    Stamp barrier_ = 0;                   // of the whole block
    Stamp acquired_ = 0;                  // the block's latest atomic read
    Stamp published_ = 0;                 // its latest fence before that read
    bool has_finer_order_ = false;        // whether there has been a fence, or a meeting of only some
    Stamp whole_warp_met_[MAX_WARPS] = {};
    std::vector<Stamp> warps_met_, lanes_met_;  // for each pair; empty until only some meet
    std::vector<BlockRecord> blocks_;           // up to the current one
    uint64_t first_block_ = 0;
};

}  // namespace rtcore::cpu
