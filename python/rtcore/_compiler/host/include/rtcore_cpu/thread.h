// What a running thread knows about itself, and how it ends the launch.
#pragma once

// Dynamic TLS, because the static kind runs out after a few dozen modules. Their addresses never escape,
// so in a loop over threads the compiler keeps them in registers. dim3's constructor would count as an escape.
static __thread uint3 threadIdx, blockIdx, blockDim, gridDim;
constexpr int warpSize = 32;

namespace rtcore_cpu {

// Field by field, because a compiler takes a reference or a copy of the whole for an escape.
RTCORE_INLINE void set_thread(uint3 index) { threadIdx.x = index.x, threadIdx.y = index.y, threadIdx.z = index.z; }
RTCORE_INLINE void set_block(uint3 index) { blockIdx.x = index.x, blockIdx.y = index.y, blockIdx.z = index.z; }
RTCORE_INLINE uint3 block_extent() { return {blockDim.x, blockDim.y, blockDim.z}; }
RTCORE_INLINE uint3 grid_extent() { return {gridDim.x, gridDim.y, gridDim.z}; }

constexpr int assertion_failed = 710;
constexpr int launch_failed = 719;

// One call of rt_cpu_kernel::run.
struct Run {
    libc::JumpBuffer on_fault;
    char* message;
    u32 message_capacity;
    int status;
};

static __thread Run* current_run;

// Abandons the blocks of this call. As on a GPU, no destructor runs.
[[noreturn]] RTCORE_INTERNAL __attribute__((cold)) inline void fail(int status, const char* format, ...) {
    char cause[1024];
    __builtin_va_list arguments;
    __builtin_va_start(arguments, format);
    libc::format_list(cause, sizeof cause, format, arguments);
    __builtin_va_end(arguments);

    Run& run = *current_run;
    libc::format(run.message, run.message_capacity, "block (%u, %u, %u), thread (%u, %u, %u): %s", blockIdx.x,
                 blockIdx.y, blockIdx.z, threadIdx.x, threadIdx.y, threadIdx.z, cause);
    run.status = status;
    libc::long_jump(run.on_fault, 1);
}

RTCORE_INLINE void compiler_barrier() { asm volatile("" ::: "memory"); }

// Every `extern __shared__` array is rewritten as a reference that is bound to this.
struct DynamicShared {
    template <class = void>
    static void* bytes() {
        // The loader does not honour a large alignment on every version of glibc.
        static __thread char storage[RT_CPU_MAX_SHARED_BYTES + 1024];
        return storage + -reinterpret_cast<size_t>(storage) % 1024;
    }
    template <class Reference>
    static Reference as() {
        return reinterpret_cast<Reference>(*static_cast<char*>(bytes()));
    }
};

}  // namespace rtcore_cpu
