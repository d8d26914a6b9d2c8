// PTX decoded for the interpreter, which runs each instruction for all 32 lanes of a warp at once.
#pragma once

#include <cstdint>
#include <set>
#include <string>
#include <vector>

#include "syntax.h"

namespace simcuda::kernels {

constexpr int warp_size = 32;
using Mask = uint32_t;  // one bit for each lane
constexpr Mask all_lanes = ~Mask{0};

// One register of every lane. Bits above the register's width mean nothing, so readers truncate.
struct alignas(64) Row {
    uint64_t lanes[warp_size];
};

// Names a Row. Literals and the addresses of variables have rows too, so all operands are alike.
struct Slot {
    enum Bank : uint32_t { frame, literals, symbols };

    uint32_t bank : 2;
    uint32_t index : 30;
};

// Every frame starts with these.
constexpr Slot local_base_slot{Slot::frame, 0};  // where the function's local memory starts
constexpr Slot carry_slot{Slot::frame, 1};
constexpr Slot sink_slot{Slot::frame, 2};  // takes results that nobody reads
constexpr uint32_t fixed_slots = 3;

// Generic addresses of what is not global memory. Constant memory is addressed like global memory.
constexpr uint64_t window_size = uint64_t{1} << 32;
constexpr uint64_t shared_window = 0xFFF1'0000'0000'0000;
constexpr uint64_t local_window = 0xFFF2'0000'0000'0000;
constexpr uint64_t parameter_window = 0xFFF3'0000'0000'0000;
constexpr uint64_t function_window = 0xFFF4'0000'0000'0000;
constexpr uint64_t workspace_window = 0xFFF5'0000'0000'0000;  // of a cooperative launch
constexpr uint32_t first_shared_address = 1024;  // as on sm_90, which reserves what lies below

struct Warp;
struct Instruction;
using Handler = void (*)(Warp&, const Instruction&);

struct Instruction {
    Handler run = nullptr;
    Slot out[4] = {sink_slot, sink_slot, sink_slot, sink_slot};
    Slot in[5] = {};
    uint32_t detail = 0;  // the handler's own: a branch target, an element count, a rounding mode
    int64_t offset = 0;   // added to an address
    Handler inner = nullptr;
    Space space = Space::generic;
    int line = 0;
};

// Bytes of a function's local memory or of a kernel's parameters.
struct Extent {
    uint32_t offset = 0;
    uint32_t size = 0;
};

struct CallSite {
    std::vector<Extent> results;
    std::vector<Extent> arguments;
    uint32_t caller = 0;
};

struct Function {
    std::string name;
    bool is_kernel = false;
    Handler built_in = nullptr;  // vprintf and the like
    uint32_t entry = 0;
    uint32_t slots = fixed_slots;
    uint32_t local_bytes = 0;
    uint32_t parameter_bytes = 0;  // of a kernel
    std::vector<Extent> results;
    std::vector<Extent> parameters;
    std::set<uint32_t> callees;
    std::set<uint32_t> symbols;
    bool calls_indirectly = false;
    std::string cannot_run;
};

// A variable whose address depends on the launch: global and constant ones on where the driver put
// them, shared ones on the kernel.
struct Symbol {
    Declaration declaration;
    uint32_t variable = 0;  // the index in Image::variables(), unless it is shared
};

struct Program {
    std::vector<Instruction> code;
    std::vector<Row> literals;
    std::vector<Symbol> symbols;
    std::vector<Function> functions;
    std::vector<CallSite> calls;
    std::vector<std::vector<uint32_t>> jump_tables;
};

// A kernel with everything that it can reach.
struct LinkedKernel {
    uint32_t function = 0;
    std::vector<uint32_t> variables;                    // symbols in global or constant memory
    std::vector<std::pair<uint32_t, uint32_t>> shared;  // symbols in shared memory, with their addresses
    uint32_t static_shared_bytes = 0;
    uint32_t dynamic_shared_address = first_shared_address;
    std::string cannot_run;
};

Program decode(const ModuleSyntax& module);
LinkedKernel link(const Program& program, uint32_t function);

}  // namespace simcuda::kernels
