// Branches, calls, and the ways a thread stops.
#include <algorithm>

#include "decoder.h"
#include "lanewise.h"

namespace simcuda::kernels {
namespace {

constexpr size_t deepest_call = 1024;
constexpr u64 largest_stack = 1 << 20;
constexpr u32 longest_sleep_ns = 1'000'000;

void branch(Warp& warp, const Instruction& instruction) { warp.jump(warp.active, instruction.detail); }

// `offset` is 1 if the branch is taken when its predicate is false.
void branch_if(Warp& warp, const Instruction& instruction) {
    const u64* predicate = warp[instruction.in[0]];
    u64 any = 0, all = 1;
    for (int lane = 0; lane < warp_size; ++lane) {
        any |= predicate[lane];
        all &= predicate[lane];
    }
    Mask holds = all ? all_lanes : 0;
    if ((any & 1) != all) for_each_lane(warp.active, [&](int lane) { holds |= Mask(predicate[lane] & 1) << lane; });
    const Mask taken = warp.active & (instruction.offset ? ~holds : holds);
    if (taken) warp.jump(taken, instruction.detail);
}

void branch_by_index(Warp& warp, const Instruction& instruction) {
    const auto& targets = warp.grid.program.jump_tables[instruction.detail];
    const Mask lanes = warp.active;
    for_each_lane(lanes, [&](int lane) {
        const u32 index = warp[instruction.in[0]][lane];
        if (index >= targets.size()) warp.fault(lane, Status::illegal_instruction, "branch index out of range");
        warp.park(bit(lane), targets[index]);
    });
    if (--warp.patience > 0) return;
    warp.gave_way |= lanes;
    warp.give_way();
}

void copy_values(Warp& warp, int lane, const std::vector<Extent>& to, u64 to_base, const std::vector<Extent>& from,
                 u64 from_base) {
    for (size_t i = 0; i < to.size(); ++i) {
        std::copy_n(warp.local_memory(lane, from_base + from[i].offset), std::min(to[i].size, from[i].size),
                    warp.local_memory(lane, to_base + to[i].offset));
    }
}

void enter(Warp& warp, int lane, u32 call, u64 address) {
    const Program& program = warp.grid.program;
    const u64 index = address - function_window;
    if (index >= program.functions.size() || program.functions[index].is_kernel) {
        warp.fault(lane, Status::illegal_instruction, "call of " + hex(address) + ", which is not a device function");
    }
    const CallSite& site = program.calls[call];
    const Function &caller = program.functions[site.caller], &callee = program.functions[index];
    if (callee.built_in) warp.fault(lane, Status::not_supported, "call of " + callee.name + " through a pointer");
    if (!callee.cannot_run.empty()) warp.fault(lane, Status::not_supported, callee.cannot_run);
    if (site.arguments.size() != callee.parameters.size() || site.results.size() > callee.results.size()) {
        warp.fault(lane, Status::illegal_instruction, "call of " + callee.name + " with the wrong signature");
    }
    const u64 caller_base = warp.lane_register(lane, local_base_slot), base = caller_base + caller.local_bytes;
    if (warp.callers[lane].size() == deepest_call || base + callee.local_bytes > largest_stack) {
        warp.fault(lane, Status::illegal_address, "stack overflow in " + callee.name);
    }
    warp.callers[lane].push_back({warp.pc, warp.frames[lane], call, u32(index)});
    warp.frames[lane] += caller.slots;
    warp.reserve(warp.frames[lane] + callee.slots, base + callee.local_bytes);
    warp.lane_register(lane, local_base_slot) = base;
    copy_values(warp, lane, callee.parameters, base, site.arguments, caller_base);
    warp.park(bit(lane), callee.entry);
}

void call(Warp& warp, const Instruction& instruction) {
    u64 addresses[warp_size];  // a copy, as making room for a frame moves the registers
    std::copy_n(warp[instruction.in[0]], warp_size, addresses);
    for_each_lane(warp.active, [&](int lane) { enter(warp, lane, instruction.detail, addresses[lane]); });
}

void exit_threads(Warp& warp, const Instruction&) {
    warp.live &= ~warp.active;
    warp.active = 0;
    if (warp.gathering) complete_gatherings(warp);
}

void return_to_caller(Warp& warp, const Instruction& instruction) {
    if (warp.callers[first_lane(warp.active)].empty()) return exit_threads(warp, instruction);
    const Program& program = warp.grid.program;
    for_each_lane(warp.active, [&](int lane) {
        const Warp::Caller caller = warp.callers[lane].back();
        warp.callers[lane].pop_back();
        const u64 base = warp.lane_register(lane, local_base_slot);
        warp.frames[lane] = caller.frame;
        copy_values(warp, lane, program.calls[caller.call].results, warp.lane_register(lane, local_base_slot),
                    program.functions[caller.callee].results, base);
        warp.park(bit(lane), caller.return_pc);
    });
}

void trap(Warp& warp, const Instruction&) {
    warp.fault(first_lane(warp.active), Status::launch_failed, "the kernel executed a trap");
}

void sleep(Warp& warp, const Instruction& instruction) {
    const u32 nanoseconds = warp[instruction.in[0]][first_lane(warp.active)];
    warp.wakes_at = Clock::now() + std::chrono::nanoseconds(std::min(nanoseconds, longest_sleep_ns));
    warp.give_way();
}

std::vector<Extent> extents_of(Decoder& d, const Operand& list) {
    std::vector<Extent> extents;
    for (const Operand& item : list.items) {
        const Binding* binding = d.find(item.name);
        if (!binding || binding->kind != Binding::local) d.unsupported("calls with arguments in registers");
        extents.push_back({binding->index, binding->size});
    }
    return extents;
}

// call [(results),] function [, (arguments)] [, prototype]
void call_rule(Decoder& d) {
    d.take("uni");
    CallSite site;
    site.caller = d.function_index();
    size_t position = 0;
    if (d.operand(0).kind == Operand::list) site.results = extents_of(d, d.operand(position++));
    const Operand& target = d.operand(position++);
    if (position < d.operand_count() && d.operand(position).kind == Operand::list) {
        site.arguments = extents_of(d, d.operand(position++));
    }
    if (position < d.operand_count()) d.operand(position);

    const Slot address = d.source(target);
    Handler handler = call;
    if (const Binding* callee = d.find(target.name); callee && callee->kind == Binding::function) {
        d.function().callees.insert(callee->index);
        if (Handler built_in = d.program().functions[callee->index].built_in) handler = built_in;
    } else {
        d.function().calls_indirectly = true;
    }
    d.emit(handler, sink_slot, {address}).detail = d.program().calls.size();
    d.program().calls.push_back(std::move(site));
}

}  // namespace

Handler branch_handler(bool conditional) { return conditional ? branch_if : branch; }
Handler return_handler() { return return_to_caller; }

void add_control_rules(Rules& rules) {
    rules["bra"] = [](Decoder& d) {
        d.take("uni");
        d.emit_branch(true);
        d.aim_at(d.operand(0));
    };
    rules["brx"] = [](Decoder& d) {
        d.take("idx");
        d.take("uni");
        d.emit(branch_by_index, sink_slot, {d.source(0)}).detail = d.jump_table(d.operand(1));
    };
    rules["call"] = call_rule;
    rules["ret"] = [](Decoder& d) {
        d.take("uni");
        d.emit(return_to_caller);
    };
    rules["exit"] = [](Decoder& d) { d.emit(exit_threads); };
    rules["trap"] = rules["brkpt"] = [](Decoder& d) { d.emit(trap); };
    rules["nanosleep"] = [](Decoder& d) {
        d.take_type();
        d.emit(sleep, sink_slot, {d.source(0)});
    };
}

}  // namespace simcuda::kernels
