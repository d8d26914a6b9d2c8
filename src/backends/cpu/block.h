// Runs a block's warps in turn, and lets them wait for each other at barriers and warp operations.
#pragma once

#include <memory>
#include <vector>

#include "fault.h"
#include "services.h"

namespace rtcore::cpu {

// A call of a routine that has not ended.
struct Activation {
    const Routine* routine;
    uint32_t frame, local;  // where its registers and its variables start
    uint32_t site;
    uint32_t active, waiting;
    uint32_t uncalled;  // at a call: the lanes whose function has not been called yet
    uint32_t called;
    uint32_t bypassed = 0;  // at a call, if checked: the lanes that have jumped past it
};

// The lanes of a warp that run together. That is all of them, unless some have had to wait for the others.
struct Fragment {
    enum class State { ready, asleep, at_barrier, at_warp_operation, ended };
    struct alignas(64) Line { char bytes[64]; };

    State state;
    const Warp* warp;
    uint32_t lanes;
    uint32_t barrier, present;
    uint64_t wakes_at;
    uint32_t bypassed, returned;  // at a barrier, if checked: the lanes that jumped past it, and that left its function
    std::vector<Activation> calls;
    std::vector<Line> frames;
    std::vector<Row> callees;  // for each call
    Row exchange;
    uint32_t members[WARP];

    char* frame(uint32_t offset) { return reinterpret_cast<char*>(frames.data()) + offset; }
    void reserve(uint32_t nbytes) {
        if (frames.size() * sizeof(Line) <= nbytes) frames.resize(2 * (nbytes / sizeof(Line)) + 1);
    }
};

class Block {
public:
    explicit Block(RunContext& context) : context_(context) {}

    // The frame to start a kernel with.
    void* first_frame(const Kernel& kernel) {
        if (fragments_.empty()) add_fragment();
        fragments_[0]->reserve(kernel.routine.frame_bytes);
        return fragments_[0]->frame(0);
    }
    // Runs the rest of the context's block. Its warp has stopped at `site`, or with 0 has not started.
    // It throws a Fault if the kernel fails.
    void finish(const Kernel& kernel, const Warp* end, uint32_t site);

private:
    struct Barrier {
        uint32_t arrived[MAX_WARPS];
        uint32_t expected, votes;
    };
    static constexpr uint32_t BARRIERS = 16;

    Fragment& add_fragment();
    void run_in_step(uint32_t site);
    void run(Fragment& fragment);
    bool go_on_from(Fragment& fragment, uint32_t site);
    void end_lanes(Fragment& fragment, uint32_t lanes);
    Fragment* split(Fragment& fragment, uint32_t kept);

    void call(Fragment& fragment);
    void call_built_in(Fragment& fragment, uint32_t function, uint32_t lanes);
    void return_from_call(Fragment& fragment);

    void arrive(Fragment& fragment, const Site& site);
    void note_absent_lanes(Fragment& fragment);
    bool release_barrier(uint32_t number);
    void check_barrier(uint32_t number);
    bool merge(Fragment& into, Fragment& other);
    bool release_warp_operations(const Warp* warp);

    const Site& site_of(const Fragment& fragment) const { return sites_[fragment.calls.back().site]; }
    char* stack_of(const Fragment& fragment, uint32_t lane) const;
    [[noreturn]] void fail(const Fragment& fragment, uint32_t lanes, rt_status status, const std::string& text) const;
    [[noreturn]] void fail_to_meet(const Fragment& fragment, uint32_t lanes, const std::string& text) const;
    [[noreturn]] void deadlock() const;

    RunContext& context_;
    const Kernel* kernel_ = nullptr;
    const Site* sites_ = nullptr;
    std::vector<std::unique_ptr<Fragment>> fragments_;  // the first `count_` are in use
    uint32_t count_ = 0, warps_ = 0;
    bool has_split_ = false;
    uint32_t alive_[MAX_WARPS];
    Barrier barriers_[BARRIERS];
    uint32_t barriers_in_use_ = 0, warps_in_operations_ = 0;  // a bit for each
};

}  // namespace rtcore::cpu
