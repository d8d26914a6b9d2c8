#include "block.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <thread>

#include "checker.h"
#include "threading.h"

namespace rtcore::cpu {
namespace {

using State = Fragment::State;

constexpr uint32_t MAX_FRAME_BYTES = 64 << 20;  // of one warp's registers, in all its calls

uint32_t aligned(uint32_t nbytes) { return (nbytes + 63) & ~63u; }

void keep_only(Fragment& fragment, uint32_t lanes) {
    fragment.lanes &= lanes;
    for (Activation& call : fragment.calls)
        call.active &= lanes, call.waiting &= lanes, call.uncalled &= lanes, call.called &= lanes;
}

// Copies `count` variables, given by offset and size, within one thread's stack.
void copy_variables(char* target, const uint32_t* targets, const char* source, const uint32_t* sources, uint32_t count) {
    for (uint32_t index = 0; index < 2 * count; index += 2)
        std::memcpy(target + targets[index], source + sources[index], std::min(targets[index + 1], sources[index + 1]));
}

uint32_t formal_details(const Site& call) { return call.detail_count - call.stride; }

// As on a GPU, a sleep lasts at most a millisecond.
uint64_t longest_sleep(const Row& durations, uint32_t lanes) {
    uint64_t longest = 0;
    for_each_lane(lanes, [&](uint32_t lane) { longest = std::max(longest, durations[lane]); });
    return std::min<uint64_t>(longest, 1'000'000);
}

void sleep_until(uint64_t end) {
    constexpr uint64_t TIMER_SLACK_NS = 50'000;
    if (const uint64_t now = now_ns(); end > now + TIMER_SLACK_NS) std::this_thread::sleep_for(std::chrono::nanoseconds(end - now));
    while (now_ns() < end) continue;
}

}  // namespace

Fragment& Block::add_fragment() {
    if (count_ == fragments_.size()) fragments_.push_back(std::make_unique<Fragment>());
    return *fragments_[count_++];
}

void Block::finish(const Kernel& kernel, const Warp* end, uint32_t site) {
    kernel_ = &kernel, sites_ = kernel.program->sites;
    count_ = barriers_in_use_ = warps_in_operations_ = 0;
    has_split_ = false;
    warps_ = end - context_.first_warp;
    std::fill_n(alive_, context_.warp->index, 0);
    for (const Warp* warp = context_.warp; warp != end; ++warp) {
        Fragment& fragment = add_fragment();
        fragment.state = State::ready, fragment.warp = warp;
        alive_[warp->index] = fragment.lanes = warp->lanes;
        fragment.calls.assign(1, {&kernel.routine, 0, 0, 0, warp->lanes, 0, 0, 0});
        fragment.reserve(kernel.routine.frame_bytes);
    }
    context_.last_x = context_.block_index[0];
    if (site) run_in_step(site);
    for (;;) {
        bool any_ready = false, any_alive = false;
        uint64_t first_to_wake = UINT64_MAX;
        for (uint32_t index = 0; index < count_; ++index) {
            Fragment& fragment = *fragments_[index];
            if (fragment.state == State::asleep) {
                if (now_ns() >= fragment.wakes_at) fragment.state = State::ready;
                else first_to_wake = std::min(first_to_wake, fragment.wakes_at);
            }
            if (fragment.state == State::ready) run(fragment), any_ready = true;
            any_alive |= fragment.state != State::ended;
        }
        if (!any_alive) return;
        for_each_lane(warps_in_operations_, [&](uint32_t warp) { any_ready |= release_warp_operations(context_.first_warp + warp); });
        for_each_lane(barriers_in_use_, [&](uint32_t number) { any_ready |= release_barrier(number); });
        if (any_ready) continue;
        if (first_to_wake == UINT64_MAX) deadlock();
        sleep_until(first_to_wake);
    }
}

// A short cut for as long as whole warps go from one __syncthreads() to the next. The first has stopped at `site`.
void Block::run_in_step(uint32_t site) {
    const auto code = kernel_->routine.code;
    const uint32_t count = count_;
    struct { char* frame; uint32_t site, lanes; } warps[MAX_WARPS];
    for (uint32_t index = 0; index < count; ++index) warps[index] = {fragments_[index]->frame(0), 0, fragments_[index]->lanes};
    const Warp* const first = context_.warp;
    uint32_t index = 0;
    for (uint32_t running = count;; site = code(&context_, warps[index].frame, warps[index].site)) {
        if (!site) {
            warps[index].lanes = 0;
            if (!--running) return void(count_ = 0);
        } else {
            const bool is_plain = sites_[site].kind == Stop::barrier && sites_[site].flags == ALIGNED;
            if (!is_plain || context_.waiting || context_.barrier || context_.expected) break;
            warps[index].site = site, warps[index].lanes = context_.active;
        }
        do index = index + 1 == count ? 0 : index + 1;
        while (!warps[index].lanes);
        context_.warp = context_.last_warp = first + index;
        context_.active = warps[index].lanes;
    }
    // The warps before this one wait at the barrier.
    const uint32_t active = context_.active, barrier = context_.barrier, expected = context_.expected;
    for (uint32_t each = 0; each < count; ++each) {
        fragments_[each]->calls[0].site = warps[each].site;
        end_lanes(*fragments_[each], ~warps[each].lanes);
    }
    context_.barrier = context_.expected = 0;
    for (uint32_t each = 0; each < index; ++each)
        if ((context_.active = warps[each].lanes)) arrive(*fragments_[each], sites_[warps[each].site]);
    context_.active = active, context_.barrier = barrier, context_.expected = expected;
    if (go_on_from(*fragments_[index], site)) run(*fragments_[index]);
}

void Block::run(Fragment& fragment) {
    for (;;) {
        const Activation& top = fragment.calls.back();
        if (top.uncalled) {
            call(fragment);
            continue;
        }
        context_.warp = context_.last_warp = fragment.warp;
        context_.lanes = fragment.lanes;
        context_.others = alive_[fragment.warp->index] & ~fragment.lanes;
        context_.active = top.active, context_.waiting = top.waiting, context_.present = fragment.present;
        context_.local_offset = top.local, context_.local_end = top.local + top.routine->local_bytes;
        if (has_split_ && sites_[top.site].kind == Stop::warp) context_.exchange = fragment.exchange;
        if (!go_on_from(fragment, top.routine->code(&context_, fragment.frame(top.frame), top.site))) return;
    }
}

// Takes in what a routine returned. Gives whether the fragment can run on at once.
bool Block::go_on_from(Fragment& fragment, uint32_t number) {
    if (number == STOPPED_BY_CHECKER) throw context_.checker->finding();
    const bool in_kernel = fragment.calls.size() == 1;
    if (!number) {
        if (in_kernel) end_lanes(fragment, fragment.lanes);
        else return_from_call(fragment);
        return !in_kernel;
    }
    const Site& site = sites_[number];
    const uint32_t active = context_.active;
    Activation& top = fragment.calls.back();
    top.site = number, top.active = active, top.waiting = context_.waiting;
    if (in_kernel && fragment.lanes != (active | top.waiting)) end_lanes(fragment, ~(active | top.waiting));
    switch (site.kind) {
    case Stop::barrier: arrive(fragment, site); return site.flags & ARRIVES;
    case Stop::warp:
        for_each_lane(active, [&](uint32_t lane) {
            if (!(context_.members[lane] >> lane & 1))
                fail_to_meet(fragment, 1u << lane, format("lane %u is not in the mask 0x%08x of its warp operation", lane, context_.members[lane]));
        });
        split(fragment, active);
        has_split_ = true;
        fragment.state = State::at_warp_operation, fragment.exchange = context_.exchange;
        std::copy_n(context_.members, WARP, fragment.members);
        warps_in_operations_ |= 1u << fragment.warp->index;
        return false;
    case Stop::yield: split(fragment, active); return false;
    case Stop::sleep:
        split(fragment, active);
        fragment.state = State::asleep, fragment.wakes_at = now_ns() + longest_sleep(context_.exchange, active);
        return false;
    case Stop::call:
        fragment.callees.resize(fragment.calls.size());
        fragment.callees.back() = context_.exchange;
        top.uncalled = active, top.bypassed = context_.bypassed;
        return true;
    case Stop::exit: end_lanes(fragment, active); return fragment.lanes;
    case Stop::part_of_warp:
        fail_to_meet(fragment, active, format("a matrix instruction needs a whole warp, and only the lanes 0x%08x reach it", active));
    default:
        fail(fragment, active, RT_LAUNCH_FAILED,
             format("%s was called at %s:%u", site.kind == Stop::trap ? "__trap()" : "__brkpt()", site.file, site.line));
    }
}

void Block::end_lanes(Fragment& fragment, uint32_t lanes) {
    alive_[fragment.warp->index] &= ~(fragment.lanes & lanes);
    keep_only(fragment, ~lanes);
    if (!fragment.lanes) fragment.state = State::ended;
}

// Moves the other lanes to a fragment of their own, if there are any.
Fragment* Block::split(Fragment& fragment, uint32_t kept) {
    if (!(fragment.lanes & ~kept)) return nullptr;
    has_split_ = true;
    const auto end = fragments_.begin() + count_;
    const auto unused = std::find_if(fragments_.begin(), end, [](auto& each) { return each->state == State::ended; });
    Fragment& rest = unused == end ? add_fragment() : **unused;
    rest = fragment;
    keep_only(rest, ~kept);
    keep_only(fragment, kept);
    return &rest;
}

// Calls

char* Block::stack_of(const Fragment& fragment, uint32_t lane) const {
    return context_.local + size_t(fragment.warp->index * WARP + lane) * context_.local_stride;
}

// Calls the first lane's function, with all the lanes that want the same one.
void Block::call(Fragment& fragment) {
    Activation& caller = fragment.calls.back();
    const Site& site = sites_[caller.site];
    const Row& callees = fragment.callees[fragment.calls.size() - 1];
    const uint64_t function = callees[first_lane(caller.uncalled)];
    uint32_t lanes = 0;
    for_each_lane(caller.uncalled, [&](uint32_t lane) { lanes |= uint32_t(callees[lane] == function) << lane; });
    caller.uncalled &= ~lanes, caller.called = lanes;
    if (function >= PRINTF && function <= ASSERT_FAIL) return call_built_in(fragment, function, lanes);

    const Program& program = *kernel_->program;
    const Routine* routine = function < program.routine_count ? &program.routines[function] : nullptr;
    if (!routine || !routine->code || routine->results != site.size || 2 * routine->formal_count != formal_details(site))
        fail(fragment, lanes, RT_LAUNCH_FAILED, format("%s:%u: a call through a pointer that is no function of its type", site.file, site.line));
    const uint32_t frame = caller.frame + aligned(caller.routine->frame_bytes + 1);
    const uint32_t local = caller.local + aligned(caller.routine->local_bytes);
    if (local + routine->local_bytes > context_.local_stride || frame > MAX_FRAME_BYTES)
        fail(fragment, lanes, RT_LAUNCH_FAILED,
             format("%s:%u: the stack overflows at a depth of %zu calls", site.file, site.line, fragment.calls.size()));
    const uint32_t first = 2 * routine->results, count = routine->formal_count - routine->results;
    for_each_lane(lanes, [&](uint32_t lane) {
        char* stack = stack_of(fragment, lane);
        copy_variables(stack + local, routine->formals + first, stack + caller.local, site.details + first, count);
    });
    fragment.reserve(frame + routine->frame_bytes);
    fragment.calls.push_back({routine, frame, local, 0, lanes, 0, 0, 0});
}

void Block::return_from_call(Fragment& fragment) {
    const Activation callee = fragment.calls.back();
    fragment.calls.pop_back();
    const Activation& caller = fragment.calls.back();
    for_each_lane(caller.called, [&](uint32_t lane) {
        char* stack = stack_of(fragment, lane);
        copy_variables(stack + caller.local, sites_[caller.site].details, stack + callee.local, callee.routine->formals,
                       callee.routine->results);
    });
}

void Block::call_built_in(Fragment& fragment, uint32_t function, uint32_t lanes) {
    const Site& site = site_of(fragment);
    for_each_lane(lanes, [&](uint32_t lane) {
        char* variables = stack_of(fragment, lane) + fragment.calls.back().local;
        uint64_t arguments[3] = {}, result = 0;
        for (uint32_t index = 0, at = 2 * site.size; index < 3 && at < formal_details(site); ++index, at += 2)
            std::memcpy(&arguments[index], variables + site.details[at], std::min(site.details[at + 1], 8u));
        char *first = reinterpret_cast<char*>(arguments[0]), *second = reinterpret_cast<char*>(arguments[1]);
        const uint32_t thread = fragment.warp->index * WARP + lane;
        const ReadCheck check = [&](const char* start, size_t nbytes, bool is_string) {
            if (context_.checker) context_.checker->check_read(fragment.calls.back().site, thread, start, nbytes, is_string);
        };
        switch (function) {
        case PRINTF: result = print(first, second, check); break;
        case MALLOC:
            result = reinterpret_cast<uint64_t>(std::malloc(arguments[0]));
            if (context_.checker) context_.checker->allocated(result, arguments[0]);
            break;
        case FREE:
            if (!context_.checker) std::free(first);
            else if (first && !context_.checker->free(arguments[0]))
                throw context_.checker->describe("out-of-bounds", site, thread, "frees what is not a live block from malloc");
            break;
        default:
            check(first, SIZE_MAX, true), check(second, SIZE_MAX, true);
            fail(fragment, 1u << lane, RT_ASSERT, format("%s:%u: assertion `%s` failed", second, uint32_t(arguments[2]), first));
        }
        if (site.size) std::memcpy(variables + site.details[0], &result, std::min(site.details[1], 8u));
    });
}

// Barriers

void Block::arrive(Fragment& fragment, const Site& site) {
    const uint32_t number = context_.barrier % BARRIERS, active = context_.active;
    Barrier& barrier = barriers_[number];
    if (!(barriers_in_use_ >> number & 1)) {
        std::fill_n(barrier.arrived, warps_, 0);
        barrier.votes = 0;
        barriers_in_use_ |= 1u << number;
    }
    barrier.arrived[fragment.warp->index] |= active;
    barrier.expected = context_.expected;
    if (site.flags & VOTES) barrier.votes += __builtin_popcount(context_.present);
    if (!(site.flags & ARRIVES)) {
        if (context_.checker) note_absent_lanes(fragment);
        if (fragment.lanes != active) split(fragment, active);
        fragment.state = State::at_barrier, fragment.barrier = number;
    }
    // One that waits for only some warps opens before any more come.
    if (barrier.expected) release_barrier(number);
}

// Lanes may also have skipped a call that leads to the barrier, or have returned from one.
void Block::note_absent_lanes(Fragment& fragment) {
    fragment.bypassed = context_.bypassed, fragment.returned = 0;
    for (size_t depth = 0; depth + 1 < fragment.calls.size(); ++depth) {
        const Activation &caller = fragment.calls[depth], &callee = fragment.calls[depth + 1];
        fragment.bypassed |= caller.bypassed;
        fragment.returned |= caller.called & ~(callee.active | callee.waiting);
    }
    context_.checker->writers(fragment.warp->index) &= ~fragment.returned;
}

bool Block::release_barrier(uint32_t number) {
    Barrier& barrier = barriers_[number];
    uint32_t complete = 0, incomplete = 0;  // a bit for each warp
    for (uint32_t warp = 0; warp < warps_; ++warp) {
        if (alive_[warp] & ~barrier.arrived[warp]) incomplete |= 1u << warp;
        else if (barrier.arrived[warp]) complete |= 1u << warp;
    }
    if (incomplete && (!barrier.expected || __builtin_popcount(complete) * WARP < barrier.expected)) return false;
    if (context_.checker) {
        check_barrier(number);
        context_.checker->warps_met(complete, !incomplete);
    }
    Fragment* first_of_warp[MAX_WARPS];
    if (has_split_) std::fill_n(first_of_warp, warps_, nullptr);
    for (uint32_t index = 0; index < count_; ++index) {
        Fragment& fragment = *fragments_[index];
        if (fragment.state != State::at_barrier || fragment.barrier != number || incomplete >> fragment.warp->index & 1) continue;
        fragment.state = State::ready, fragment.present = barrier.votes;
        if (!has_split_) continue;
        Fragment*& first = first_of_warp[fragment.warp->index];
        if (!first || !merge(*first, fragment)) first = first ? first : &fragment;
    }
    barrier.votes = 0;
    uint32_t remaining = 0;
    for_each_lane(incomplete, [&](uint32_t warp) { remaining |= barrier.arrived[warp]; });
    if (remaining) for_each_lane(complete, [&](uint32_t warp) { barrier.arrived[warp] = 0; });
    else barriers_in_use_ &= ~(1u << number);
    return true;
}

void Block::check_barrier(uint32_t number) {
    const Fragment* first_of_warp[MAX_WARPS] = {};
    for (uint32_t index = 0; index < count_; ++index) {
        const Fragment& fragment = *fragments_[index];
        if (fragment.state != State::at_barrier || fragment.barrier != number) continue;
        const uint32_t warp = fragment.warp->index;
        // A lane that left a call and then ended without writing anything has simply returned.
        if (const uint32_t ended = (fragment.bypassed | (fragment.returned & context_.checker->writers(warp))) & ~alive_[warp])
            fail_to_meet(fragment, fragment.lanes, format("lane %u of its warp goes past this barrier", first_lane(ended)));
        const Fragment*& first = first_of_warp[warp];
        const Site& site = site_of(fragment);
        if (first && &site_of(*first) != &site && site.flags & ALIGNED)
            fail_to_meet(*first, first->lanes, format("lane %u of its warp is at another barrier, at %s:%u", first_lane(fragment.lanes), site.file, site.line));
        first = first ? first : &fragment;
    }
}

// Two fragments at one barrier or warp operation become one again, if they agree on the registers that hold one value for all lanes.
bool Block::merge(Fragment& into, Fragment& other) {
    const auto at_one_site = [](const Activation& one, const Activation& two) { return one.site == two.site; };
    if (!std::equal(into.calls.begin(), into.calls.end(), other.calls.begin(), other.calls.end(), at_one_site)) return false;
    const auto for_each_slot = [&](auto visit) {
        for (const Activation& call : into.calls) {
            const Site& site = sites_[call.site];
            const uint32_t* const end = site.details + site.detail_count;
            for (const uint32_t* slot = site.kind == Stop::call ? end - site.stride : site.details; slot != end; slot += 2)
                visit(into.frame(call.frame + slot[0]), other.frame(call.frame + slot[0]), slot[1]);
        }
    };
    bool agree = true;
    for_each_slot([&](const char* one, const char* two, uint32_t size) { agree &= size <= SLOT_SCALAR || !std::memcmp(one, two, size - SLOT_SCALAR); });
    if (!agree) return false;
    for_each_slot([&](char* target, const char* source, uint32_t size) {
        if (size == SLOT_MASK) {
            auto* kept = reinterpret_cast<uint32_t*>(target);
            *kept = (*kept & ~other.lanes) | (*reinterpret_cast<const uint32_t*>(source) & other.lanes);
        } else if (size < SLOT_SCALAR) {
            for_each_lane(other.lanes, [&](uint32_t lane) { std::memcpy(target + lane * size, source + lane * size, size); });
        }
    });
    into.lanes |= other.lanes;
    for (Activation& call : into.calls) call.active = call.called = into.lanes;
    other.state = State::ended;
    return true;
}

// Warp operations

bool Block::release_warp_operations(const Warp* warp) {
    const auto waits = [=](const Fragment& each) { return each.state == State::at_warp_operation && each.warp == warp; };
    Row values{};
    uint32_t members[WARP], arrived = 0, ready = 0;
    for (uint32_t index = 0; index < count_; ++index) {
        const Fragment& fragment = *fragments_[index];
        if (!waits(fragment)) continue;
        arrived |= fragment.lanes;
        for_each_lane(fragment.lanes, [&](uint32_t lane) { values[lane] = fragment.exchange[lane], members[lane] = fragment.members[lane]; });
    }
    for_each_lane(arrived, [&](uint32_t lane) {
        const uint32_t needed = members[lane] & alive_[warp->index];
        if (ready >> lane & 1 || needed & ~arrived) return;
        bool agree = true;
        for_each_lane(needed, [&](uint32_t other) { agree &= members[other] == members[lane]; });
        if (!agree) return;
        ready |= needed;
        if (context_.checker) context_.checker->lanes_met(warp->index, needed, needed == alive_[warp->index]);
    });
    Fragment* first = nullptr;
    for (uint32_t index = 0; index < count_; ++index) {
        Fragment& fragment = *fragments_[index];
        if (!waits(fragment) || !(fragment.lanes & ready)) continue;
        split(fragment, ready);
        fragment.state = State::ready, fragment.exchange = values, fragment.present = ready;
        if (!first) first = &fragment;
        else merge(*first, fragment);
    }
    if (ready == arrived) warps_in_operations_ &= ~(1u << warp->index);
    return ready;
}

// Faults

void Block::fail(const Fragment& fragment, uint32_t lanes, rt_status status, const std::string& text) const {
    const uint32_t lane = first_lane(lanes), *block = context_.block_index;
    const auto& thread = fragment.warp->thread_index;
    throw Fault{status, format("block (%u, %u, %u), thread (%u, %u, %u): %s", block[0], block[1], block[2], thread[0][lane],
                               thread[1][lane], thread[2][lane], text.c_str())};
}

void Block::fail_to_meet(const Fragment& fragment, uint32_t lanes, const std::string& text) const {
    const Site& site = site_of(fragment);
    if (!context_.checker) fail(fragment, lanes, RT_LAUNCH_FAILED, format("%s:%u: %s", site.file, site.line, text.c_str()));
    throw context_.checker->describe("barrier", site, fragment.warp->index * WARP + first_lane(lanes), "waits, but " + text);
}

void Block::deadlock() const {
    const Fragment* stuck = nullptr;
    for (uint32_t index = 0; index < count_; ++index) {
        const Fragment& fragment = *fragments_[index];
        if (fragment.state == State::at_warp_operation)
            fail_to_meet(fragment, fragment.lanes, format("there is a deadlock: a warp operation with mask 0x%08x names lanes that wait elsewhere",
                                                          fragment.members[first_lane(fragment.lanes)]));
        if (!stuck && fragment.state == State::at_barrier) stuck = &fragment;
    }
    fail_to_meet(*stuck, stuck->lanes, format("there is a deadlock: the threads that barrier %u needs wait elsewhere", stuck->barrier));
}

}  // namespace rtcore::cpu
