// Instructions that involve other threads: shuffles, votes, matches, reductions and barriers.
//
// Lanes arrive with their operands, possibly from different places in the code. When all the members
// that have not exited are there, the instruction's `inner` handler runs once with `active` set to them.
#include <algorithm>

#include "decoder.h"
#include "lanewise.h"

namespace simcuda::kernels {
namespace {

// in[0] holds the member mask, and the rest the operands.
void gather(Warp& warp, const Instruction& instruction) {
    const u64 *members = warp[instruction.in[0]], *a = warp[instruction.in[1]], *b = warp[instruction.in[2]],
              *c = warp[instruction.in[3]];
    for_each_lane(warp.active, [&](int lane) {
        if (!(members[lane] & bit(lane))) {
            warp.fault(lane, Status::illegal_instruction,
                       "a thread is missing from its own mask " + hex(Mask(members[lane])));
        }
        warp.arrivals[lane] = {&instruction, Mask(members[lane]), {a[lane], b[lane], c[lane]}};
    });
    warp.gathering |= warp.active;
    warp.park(warp.active, warp.pc);
    complete_gatherings(warp);
}

void deliver(Warp& warp, int lane, u64 result, bool predicate = false) {
    const Instruction& instruction = *warp.arrivals[lane].instruction;
    warp.lane_register(lane, instruction.out[0]) = result;
    warp.lane_register(lane, instruction.out[1]) = predicate;
}

template <class Test>
Mask lanes_where(const Warp& warp, Test test) {
    Mask result = 0;
    for_each_lane(warp.active, [&](int lane) { result |= Mask(test(warp.arrivals[lane].values)) << lane; });
    return result;
}

void emit_gathering(Decoder& d, Handler inner, u32 mode, std::pair<Slot, Slot> out, std::initializer_list<Slot> in) {
    Instruction& instruction = d.emit(gather, out.first, in);
    instruction.out[1] = out.second;
    instruction.inner = inner;
    instruction.detail = mode;
}

void shuffle(Warp& warp, const Instruction& instruction) {
    enum { up, down, butterfly, by_index };
    for_each_lane(warp.active, [&](int lane) {
        const u64* values = warp.arrivals[lane].values;
        const int step = values[1] & 31, segment = values[2] >> 8 & 31;
        const int bound = (lane & segment) | (values[2] & 31 & ~segment);
        const int sources[] = {lane - step, lane + step, lane ^ step, (lane & segment) | (step & ~segment)};
        int source = sources[instruction.detail];
        const bool in_range = instruction.detail == up ? source >= bound : source <= bound;
        if (!in_range) source = lane;
        // What comes from a lane that takes no part is undefined.
        deliver(warp, lane, warp.active & bit(source) ? warp.arrivals[source].values[0] : 0, in_range);
    });
}

void shuffle_rule(Decoder& d) {
    d.require_one_of({"sync"});
    d.take_type();
    emit_gathering(d, shuffle, d.require_one_of({"up", "down", "bfly", "idx"}), d.destination_pair(),
                   {d.source(4), d.source(1), d.source(2), d.source(3)});
}

void vote(Warp& warp, const Instruction& instruction) {
    const Mask ayes = lanes_where(warp, [](const u64* values) { return values[0] & 1; });
    const Mask results[] = {ayes == warp.active, ayes != 0, ayes == 0 || ayes == warp.active, ayes};
    for_each_lane(warp.active, [&](int lane) { deliver(warp, lane, results[instruction.detail]); });
}

void vote_rule(Decoder& d) {
    d.require_one_of({"sync"});
    d.take_type();
    emit_gathering(d, vote, d.require_one_of({"all", "any", "uni", "ballot"}), d.destination_pair(),
                   {d.source(2), d.source(1)});
}

void match(Warp& warp, const Instruction& instruction) {
    const bool needs_all = instruction.detail;
    for_each_lane(warp.active, [&](int lane) {
        const u64 own = warp.arrivals[lane].values[0];
        const Mask same = lanes_where(warp, [&](const u64* values) { return values[0] == own; });
        deliver(warp, lane, needs_all && same != warp.active ? 0 : same, same == warp.active);
    });
}

void match_rule(Decoder& d) {
    d.require_one_of({"sync"});
    const Slot value = d.compute(extend(d.take_integer_type()), {d.source(1)});
    emit_gathering(d, match, d.require_one_of({"any", "all"}), d.destination_pair(), {d.source(2), value});
}

void reduce(Warp& warp, const Instruction& instruction) {
    s64 total = warp.arrivals[first_lane(warp.active)].values[0];
    for_each_lane(warp.active & (warp.active - 1), [&](int lane) {
        const s64 value = warp.arrivals[lane].values[0];
        const s64 results[] = {total + value, std::min(total, value), std::max(total, value),
                               total & value, total | value,          total ^ value};
        total = results[instruction.detail];
    });
    for_each_lane(warp.active, [&](int lane) { deliver(warp, lane, total); });
}

void reduce_rule(Decoder& d) {
    d.require_one_of({"sync"});
    const Type type = d.take_integer_type();
    if (type.bits != 32) d.unsupported();
    emit_gathering(d, reduce, d.require_one_of({"add", "min", "max", "and", "or", "xor"}), d.destination_pair(),
                   {d.source(2), d.compute(extend(type), {d.source(1)})});
}

enum BarrierMode : u32 { count_votes, all_votes, any_vote, wait_only, arrive_only };

void release_if_complete(Grid& grid, Barrier& barrier) {
    const u32 expected = barrier.expected_threads ? barrier.expected_threads / warp_size : grid.live_warps;
    if (barrier.arrived_warps == 0 || barrier.arrived_warps < std::min(expected, grid.live_warps)) return;
    const u32 results[] = {barrier.votes, barrier.votes == barrier.threads, barrier.votes != 0};
    for (Warp* warp : barrier.waiting) {
        const u32 mode = warp->arrivals[first_lane(warp->at_barrier)].instruction->detail;
        if (mode < wait_only) for_each_lane(warp->at_barrier, [&](int lane) { deliver(*warp, lane, results[mode]); });
        warp->at_barrier = 0;
    }
    barrier.waiting.clear();
    barrier.arrived_warps = barrier.threads = barrier.votes = 0;
}

// The whole warp is here, with the barrier's number, its thread count and a vote.
void arrive(Warp& warp, const Instruction& instruction) {
    const int lane = first_lane(warp.active);
    const u32 number = warp.arrivals[lane].values[0], threads = warp.arrivals[lane].values[1];
    if (number >= std::size(warp.grid.barriers) || threads % warp_size) {
        warp.fault(lane, Status::illegal_instruction, "invalid barrier number or thread count");
    }
    if (lanes_where(warp, [&](const u64* values) { return u32(values[0]) != number; })) {
        warp.fault(lane, Status::not_supported, "the simulator cannot split one warp between barriers");
    }
    Barrier& barrier = warp.grid.barriers[number];
    ++barrier.arrived_warps;
    barrier.expected_threads = threads;
    barrier.threads += __builtin_popcount(warp.active);
    barrier.votes += __builtin_popcount(lanes_where(warp, [](const u64* values) { return values[2] & 1; }));
    if (instruction.detail != arrive_only) {
        warp.at_barrier = warp.active;
        barrier.waiting.push_back(&warp);
    }
    release_if_complete(warp.grid, barrier);
}

void barrier_rule(Decoder& d) {
    if (d.take("warp")) {
        d.require_one_of({"sync"});
        return emit_gathering(d, [](Warp&, const Instruction&) {}, 0, {sink_slot, sink_slot}, {d.source(0)});
    }
    if (d.take("cluster")) d.unsupported();
    d.take("cta");
    d.take("aligned");
    const bool votes = d.take("red");
    const u32 mode = votes ? d.require_one_of({"popc", "and", "or"}) : wait_only + d.require_one_of({"sync", "arrive"});
    if (votes) d.take_type();
    const Slot number = d.source(votes);
    const Slot threads = d.operand_count() > (votes ? 3u : 1u) ? d.source(votes + 1) : d.literal(0);
    const Slot vote = votes ? d.source(std::clamp<size_t>(d.operand_count(), 3, 4) - 1) : d.literal(0);
    emit_gathering(d, arrive, mode, {votes ? d.destination() : sink_slot, sink_slot},
                   {d.literal(all_lanes), number, threads, vote});
}

void active_mask(Warp& warp, const Instruction& instruction) {
    for_each_lane(warp.active, [&](int lane) { warp[instruction.out[0]][lane] = warp.active; });
}

}  // namespace

void complete_gatherings(Warp& warp) {
    for (Mask unchecked = warp.gathering; unchecked;) {
        const Arrival& first = warp.arrivals[first_lane(unchecked)];
        const Instruction& instruction = *first.instruction;
        Mask alike = 0;
        for_each_lane(unchecked, [&](int lane) {
            const Arrival& other = warp.arrivals[lane];
            if (other.members == first.members && other.instruction->inner == instruction.inner &&
                other.instruction->detail == instruction.detail) {
                alike |= bit(lane);
            }
        });
        unchecked &= ~alike;
        if (alike != (first.members & warp.live)) continue;
        warp.gathering &= ~alike;
        warp.active = alike;
        instruction.inner(warp, instruction);
        warp.active = 0;
    }
}

void complete_barriers(Grid& grid) {
    for (Barrier& barrier : grid.barriers) release_if_complete(grid, barrier);
}

void add_sync_rules(Rules& rules) {
    rules["shfl"] = shuffle_rule;
    rules["vote"] = vote_rule;
    rules["match"] = match_rule;
    rules["redux"] = reduce_rule;
    rules["bar"] = rules["barrier"] = barrier_rule;
    // A dependent launch starts only when the kernel before it has ended, so there is nothing to wait for.
    rules["griddepcontrol"] = [](Decoder& d) { d.require_one_of({"wait", "launch_dependents"}); };
    rules["activemask"] = [](Decoder& d) {
        d.take_type();
        d.emit(active_mask, d.destination());
    };
}

}  // namespace simcuda::kernels
