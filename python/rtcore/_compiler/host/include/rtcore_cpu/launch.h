// Turns a kernel into the `run` function of its rt_cpu_kernel.
#pragma once

#include "stacks.h"

namespace rtcore_cpu {

enum class Schedule {
    vector,  // threads are independent, so the loop over them may be vectorised
    serial,  // one thread after another
    fibers,  // threads wait for each other
};

template <size_t... Index>
struct Indices {};

#ifdef __clang__
template <class, size_t... Index>
struct Sequence {
    using type = Indices<Index...>;
};
template <size_t Count>
using IndicesBelow = typename __make_integer_seq<Sequence, size_t, Count>::type;
#else
template <size_t Count>
using IndicesBelow = Indices<__integer_pack(Count)...>;
#endif

template <class Function>
struct Parameters;

template <class... Types>
struct Parameters<void (*)(Types...)> {
    static constexpr size_t count = sizeof...(Types);
    static constexpr size_t sizes[count + 1] = {sizeof(Types)..., 0};
    static constexpr size_t alignments[count + 1] = {alignof(Types)..., 1};

    static constexpr size_t offset(size_t index) {
        size_t end = 0;
        for (size_t i = 0; i <= index; ++i) {
            end = (end + alignments[i] - 1) / alignments[i] * alignments[i];
            if (i < index) end += sizes[i];
        }
        return end;
    }

    // The arguments, copied to where they are aligned.
    struct alignas(64) alignas(Types...) Packed {
        char bytes[offset(count) + 1];
    };

    template <size_t Offset, class Type>
    static RTCORE_INLINE Type& at(const char* packed) {
        return *reinterpret_cast<Type*>(const_cast<char*>(packed) + Offset);
    }

    template <class Callable, size_t... Index>
    static RTCORE_INLINE void apply(Callable callable, const char* packed, Indices<Index...>) {
        callable(at<offset(Index), Types>(packed)...);
    }
};

RTCORE_INLINE uint3 block_at(u64 linear, dim3 grid) {
    u64 row = linear / grid.x;
    return {u32(linear % grid.x), u32(row % grid.y), u32(row / grid.y)};
}

RTCORE_INLINE void step(uint3& index, dim3 extent) {
    if (++index.x < extent.x) return;
    index.x = 0;
    if (++index.y < extent.y) return;
    index.y = 0;
    ++index.z;
}

RTCORE_INTERNAL inline void run_fibers(Block& block, void (*entry)(), u64 first, u64 count) {
    const dim3 grid = grid_extent(), extent = block_extent();
    block.threads = extent.x * extent.y * extent.z;
    uint3 thread{0, 0, 0};
    for (u32 rank = 0; rank < block.threads; ++rank, step(thread, extent)) {
        Fiber& fiber = block.fibers[rank];
        fiber.stack_pointer = prepare_stack(Stacks::top(&block, rank), entry);
        fiber.index = thread;
        fiber.rank = rank;
    }
    for (uint3 index = block_at(first, grid); count; --count, step(index, grid)) {
        set_block(index);
        rtcore_switch_stack(&block.host.stack_pointer, block.begin());
    }
}

// Calls `blocks`, and returns the status of the fault that ended it, if any.
RTCORE_INTERNAL inline int guard(void (*blocks)(const char*, u64, u64), const char* arguments,
                                 const rt_cpu_launch& launch, u64 first, u64 count, char* fault, u32 capacity) {
    Run run;
    run.message = fault;
    run.message_capacity = capacity;
    run.status = 0;
    current_run = &run;
    gridDim.x = launch.grid[0], gridDim.y = launch.grid[1], gridDim.z = launch.grid[2];
    blockDim.x = launch.block[0], blockDim.y = launch.block[1], blockDim.z = launch.block[2];
    if (!libc::set_jump(run.on_fault)) blocks(arguments, first, count);
    return current_run->status;
}

template <auto Kernel, Schedule schedule, class Index = int>
struct Launcher {
    using Layout = Parameters<decltype(Kernel)>;
    using EachArgument = IndicesBelow<Layout::count>;

    static RTCORE_INLINE void run_thread(const char* arguments) {
        Layout::apply([](auto&... values) { Kernel(values...); }, arguments, EachArgument());
    }

    // A fiber is the same thread of one block after another.
    __attribute__((flatten)) static void fiber_main() {
        for (;;) {
            run_thread(current_block->arguments);
            suspend([](Block& block) { return block.retire(); });
        }
    }

    RTCORE_INTERNAL static void as_fibers(const char* arguments, u64 first, u64 count) {
        current_block = stacks<>.acquire();
        if (!current_block)
            fail(launch_failed, "out of memory for the stacks of a block's threads, which take %zu bytes",
                 Stacks::stack_bytes());
        current_block->arguments = arguments;
        run_fibers(*current_block, fiber_main, first, count);
    }

    RTCORE_INTERNAL __attribute__((flatten)) static void serially(const char* arguments, u64 first, u64 count) {
        const dim3 grid = grid_extent(), block = block_extent();
        for (uint3 index = block_at(first, grid); count; --count, step(index, grid)) {
            set_block(index);
            for (uint3 thread{0, 0, 0}; thread.z < block.z; step(thread, block)) {
                set_thread(thread);
                run_thread(arguments);
            }
        }
    }

    // Below this, blockIdx.x * blockDim.x + threadIdx.x fits an int.
    static constexpr u32 vector_grid_limit = 2000000;

    // Counts in the kernel's own global index, so that g++ can turn `if (i < n)` into a bound of the loop.
    // The alternative is a masked store, which some processors do more slowly than scalar code.
    template <class... Types>
    static RTCORE_INLINE void vector_row(u32 base, u32 width, Types&... values) {
        constexpr Index limit = (vector_grid_limit + 1) * max_block_threads;
        Index index = base, end = base + width;
        asm("" : "+r"(end));  // or g++ would test with !=, and it splits no such loop
        end = end < limit ? end : limit;
        // No ivdep: it would let g++ reorder one thread's accesses to buffers that overlap.
        do {
            const u32 x = u32(index) - base;
            if (x >= max_block_threads) __builtin_unreachable();
            threadIdx.x = x;
            Kernel(values...);
        } while (++index < end);
    }

    // The clamps change no value. They prove that an index cannot wrap, without which nothing is vectorised.
    template <class... Types>
    RTCORE_INTERNAL __attribute__((flatten)) static void vector_loop(u64 first, u64 count, Types... values) {
        const dim3 grid = grid_extent();
        const dim3 block((blockDim.x - 1) % max_block_threads + 1, blockDim.y, blockDim.z);
        for (uint3 index = block_at(first, grid); count; --count, step(index, grid))
            for (u32 z = 0; z < block.z; ++z)
                for (u32 y = 0; y < block.y; ++y) {
                    // g++ would forget that proof if it could hoist the product out of the outer loops.
                    asm volatile("" : "+r"(index.x));
                    blockDim.x = block.x;
                    set_block({min(index.x, vector_grid_limit), index.y, index.z});
                    threadIdx.y = y;
                    threadIdx.z = z;
                    vector_row(blockIdx.x * block.x, block.x, values...);
                }
    }

    RTCORE_INTERNAL static void vectorised(const char* arguments, u64 first, u64 count) {
        if (gridDim.x > vector_grid_limit) return serially(arguments, first, count);
        Layout::apply([=](auto&... values) { vector_loop(first, count, values...); }, arguments, EachArgument());
    }

    RTCORE_INTERNAL static int run(const rt_cpu_launch* launch, uint64_t first, uint64_t count, char* fault,
                                   uint32_t capacity) {
        typename Layout::Packed packed;
        constexpr size_t nbytes = Layout::offset(Layout::count);
        if constexpr (nbytes > 0) __builtin_memcpy(packed.bytes, launch->params, nbytes);

        if constexpr (schedule == Schedule::vector) {
            return guard(vectorised, packed.bytes, *launch, first, count, fault, capacity);
        } else if constexpr (schedule == Schedule::serial) {
            return guard(serially, packed.bytes, *launch, first, count, fault, capacity);
        } else {
            int status = guard(as_fibers, packed.bytes, *launch, first, count, fault, capacity);
            if (current_block) stacks<>.release(current_block);
            current_block = nullptr;
            return status;
        }
    }
};

// The kernel table comes after the user's macros, so it uses only names that none of them is likely to be.
template <class... Types>
auto rtcore_kernel_pointer(void (*)(Types...)) -> void (*)(Types...);
template <auto Kernel, class Index>
constexpr auto rtcore_run_vector = Launcher<Kernel, Schedule::vector, Index>::run;
template <auto Kernel>
constexpr auto rtcore_run_serial = Launcher<Kernel, Schedule::serial>::run;
template <auto Kernel>
constexpr auto rtcore_run_fibers = Launcher<Kernel, Schedule::fibers>::run;

// Whether the host lays out a kernel's parameters as the GPU does, given each one's size and alignment there.
template <class Function>
constexpr bool has_layout(std::initializer_list<size_t> expected) {
    using Layout = Parameters<Function>;
    if (expected.size() != 2 * Layout::count) return false;
    for (size_t i = 0; i < Layout::count; ++i)
        if (Layout::sizes[i] != expected.begin()[2 * i] || Layout::alignments[i] != expected.begin()[2 * i + 1])
            return false;
    return true;
}

}  // namespace rtcore_cpu

#ifdef __clang__
#define RTCORE_EXPORT extern "C" __attribute__((visibility("default")))
#else
#define RTCORE_EXPORT extern "C" __attribute__((externally_visible, visibility("default")))
#endif
