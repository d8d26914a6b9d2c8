// What a shared object of kernels exports, and how its code and this backend call each other.
// python/rtcore/_compiler/host/abi.py and module.py write the other side. A change here needs a new KERNEL_ABI.
// Programs of an older one are then translated again from their PTX, except those of the first, which have none.
#pragma once

#include <cstddef>
#include <cstdint>

namespace rtcore::cpu {

constexpr uint32_t FIRST_ABI = 1, KERNEL_ABI = 2;
constexpr uint32_t MAX_SHARED_BYTES = 227 * 1024;
constexpr uint32_t WARP = 32, MAX_WARPS = 32;

struct Shape {
    uint32_t grid[3];
    uint32_t block[3];
    uint32_t dynamic_shared_bytes;
    const void* params;  // may be unaligned
};

// The start of each kernel's descriptor. In the first version it is all, and its symbol has no prefix.
struct KernelHead {
    uint32_t abi;
    uint32_t max_threads_per_block;
    uint32_t static_shared_bytes;
    // In the first version only: runs `count` blocks from `first`, and gives 0, or a status and its text.
    int32_t (*run)(const Shape* shape, uint64_t first, uint64_t count, char* fault, uint32_t fault_capacity);
};

// Exported as "rtcore.variable." and the symbol.
struct Variable {
    void* address;
    uint64_t nbytes;
};

// One warp of a block. The lanes past the block's end go on counting along x.
struct alignas(64) Warp {
    uint32_t thread_index[3][WARP];
    uint32_t regular[3];  // whether, in each half of the warp, x rises by one from lane to lane, or y or z stays
    uint32_t lanes;
    uint32_t index;
};

// One number for each lane.
struct alignas(64) Row {
    uint64_t lanes[WARP];
    uint64_t& operator[](uint32_t lane) { return lanes[lane]; }
    uint64_t operator[](uint32_t lane) const { return lanes[lane]; }
};

struct Context;
// What generated code calls for what it does not do itself. services.cpp says what each takes.
using Service = uint32_t (*)(Context* context, uint32_t operation, uint32_t mask, Row* rows);

struct Context {
    const void* params;
    char* shared;  // addresses of shared and of local memory are offsets from these
    char* local;
    void* const* variables;
    // A kernel that has finished a warp starts the next by itself, up to `last_warp` of the block `last_x`.
    const Warp* warp;
    const Warp* first_warp;
    const Warp* last_warp;
    const Service* services;
    uint32_t grid[3], block[3], block_index[3];
    uint32_t last_x;
    uint32_t dynamic_offset, dynamic_bytes;  // of the dynamic shared memory
    uint32_t local_stride;                   // between two threads' stacks
    uint32_t local_offset;                   // of the routine's variables in a stack
    uint32_t lanes, others;                  // those that this call runs, and the warp's other live lanes
    uint32_t active, waiting;                // at a site: those that are there, and those at later blocks
    uint32_t bypassed;                       // at a barrier or call, if checked: those that have jumped past it
    uint32_t present;                        // a barrier's votes, then their count; or who came to a warp operation
    uint32_t barrier, expected;              // its number, and how many threads it waits for or zero
    Row exchange;                            // a warp operation's values, the functions to call, or the times to sleep
    uint32_t members[WARP];                  // the lanes that each one waits for
};
static_assert(sizeof(Warp) == 448 && offsetof(Context, exchange) == 192 && sizeof(Context) == 576);

// A kernel or a device function, for one warp. It starts at site 0, and returns 0 when it has ended. Otherwise it
// returns the site where it stopped, with its registers in the frame, and is later called with that site.
struct Routine {
    uint32_t (*code)(Context* context, void* frame, uint32_t site);
    const uint32_t* formals;  // the offset in local memory and the size of each result, then of each parameter
    uint32_t frame_bytes, local_bytes, results, formal_count;
};
constexpr uint32_t STOPPED_BY_CHECKER = UINT32_MAX;

// A function's address is its index among a program's routines. These have no code there.
enum BuiltIn : uint32_t { PRINTF = 1, MALLOC, FREE, ASSERT_FAIL };

enum class Stop : uint32_t { barrier, warp, yield, call, exit, trap, breakpoint, part_of_warp, access, sleep };
enum BarrierFlag : uint32_t { ALIGNED = 1, ARRIVES = 2, VOTES = 4 };
enum AccessFlag : uint32_t {
    WRITES = 1,
    ATOMIC = 2,  // or volatile
    ACQUIRES = 4,
    RELEASES = 8,
    IN_SHARED = 16,
    IN_LOCAL = 32,
    IN_GLOBAL = 64,
    SIZED = 128,  // each lane has a size of its own
    UPDATES = 256,
    POINTERS = 512,  // what it reads may hold some
    ACCUMULATES = 1024
};
enum class Origin : uint32_t { parameter, variable, shared, dynamic_shared, loaded, unknown };
// The kinds of a frame's slots: one bit for each lane, a scalar of so many more bytes, or so many for each lane.
constexpr uint32_t SLOT_MASK = 0, SLOT_SCALAR = 0x100;

struct Site {
    Stop kind;
    uint32_t flags;
    uint32_t size;    // of an access; or a call's number of results
    uint32_t stride;  // of an access, within each half of the warp; or how many of a call's details are of slots
    uint32_t line;
    uint32_t detail_count;
    // Of a wait: the offset and kind of each live slot. Of a call: as a routine's formals, and then as of a wait.
    // Of an access: an Origin, an offset or index, and a size, for each thing that its address may have come from.
    const uint32_t* details;
    const char* file;
    const char* name;  // of the shared array
};

struct VariableInfo {
    uint64_t nbytes;
    const char* name;
    uint64_t is_constant;
};

struct Program {
    const Routine* routines;
    const Site* sites;
    void* const* variables;  // null in checked code, which uses those of the ordinary code
    const VariableInfo* variable_infos;
    const char* source;  // what the translator needs to make checked code
    uint32_t routine_count, site_count, variable_count, source_bytes;
};

// Exported as "rtcore.kernel." and the symbol.
struct Kernel {
    KernelHead head;
    const Program* program;
    Routine routine;
    const char* name;
    const uint32_t* parameters;  // the offset and size of each
    uint32_t parameter_count;
    uint32_t stack_bytes;  // of local memory, for each thread
    uint32_t dynamic_offset;
};

inline uint32_t first_lane(uint32_t mask) { return __builtin_ctz(mask); }

template <class Body>
inline void for_each_lane(uint32_t mask, Body body) {
    for (; mask; mask &= mask - 1) body(first_lane(mask));
}

}  // namespace rtcore::cpu
