// CUDA's qualifiers, and the few type utilities that the other headers share.
#pragma once

// Kernels are flattened into their callers, so the inlining hints have nothing left to do.
// __shared__ and __noinline__ are rewritten after preprocessing.
#define __global__
#define __device__
#define __host__
#define __constant__
#define __managed__
#define __grid_constant__
#define __forceinline__
#define __inline_hint__
#define __launch_bounds__(...)
#define __maxnreg__(count)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __builtin_align__(bytes) __align__(bytes)

#ifdef __clang__
// Clang would keep what such a pointer leads to in a register across a barrier.
#define __restrict__
#define __restrict
#else
#define __builtin_assume(condition) ((void)0)
#endif
#define __assume(condition) ((void)0)

#define NULL 0
#define offsetof(type, member) __builtin_offsetof(type, member)

typedef __SIZE_TYPE__ size_t;
typedef __PTRDIFF_TYPE__ ptrdiff_t;
typedef long clock_t;

// The checks in gpu_arithmetic.h are for the user's code.
#define RTCORE_INLINE inline __attribute__((always_inline, no_sanitize("shift", "float-cast-overflow")))
// As a template, an overload gives way to the C++ library's or the user's own without a clash.
#define RTCORE_OVERLOAD template <class = void> RTCORE_INLINE
// The scheduler's own memory accesses must not be reported to it (see lockstep.h).
#define RTCORE_INTERNAL __attribute__((noinline, no_sanitize("thread")))

namespace rtcore_cpu {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

using int32_t = __INT32_TYPE__;
using uint32_t = __UINT32_TYPE__;
using uint64_t = __UINT64_TYPE__;
#include "../rtcore/cpu_kernel.h"

#ifdef __clang__
struct CompiledByClang;  // the build looks for this in the preprocessor's output
#endif

template <class To, class From>
RTCORE_INLINE To bit_cast(const From& from) {
    static_assert(sizeof(To) == sizeof(From));
    To to;
    __builtin_memcpy(static_cast<void*>(&to), &from, sizeof to);
    return to;
}

template <bool Condition, class Result>
struct EnableIf {};
template <class Result>
struct EnableIf<true, Result> {
    using type = Result;
};

// A parameter of this type takes no part in deduction.
template <class Type>
using Exactly = typename EnableIf<true, Type>::type;

// Declared under other names, so that user code may use these for itself.
namespace libc {
struct Time {
    long seconds, nanoseconds;
};
using JumpBuffer = u64[64];

int set_jump(JumpBuffer) noexcept asm("_setjmp") __attribute__((returns_twice));
[[noreturn]] void long_jump(JumpBuffer, int) noexcept asm("_longjmp");
int format(char*, size_t, const char*, ...) noexcept asm("snprintf");
int format_list(char*, size_t, const char*, __builtin_va_list) noexcept asm("vsnprintf");
int print_list(int, const char*, __builtin_va_list) noexcept asm("vdprintf");
void* map(void*, size_t, int, int, int, long) noexcept asm("mmap");
int unmap(void*, size_t) noexcept asm("munmap");
int protect(void*, size_t, int) noexcept asm("mprotect");
int advise(void*, size_t, int) noexcept asm("madvise");
int read_clock(int, Time*) noexcept asm("clock_gettime");
int sleep(const Time*, Time*) noexcept asm("nanosleep");
}  // namespace libc

}  // namespace rtcore_cpu
