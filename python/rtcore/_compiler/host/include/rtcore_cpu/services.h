// printf, assert, traps, the clock and the heap.
#pragma once

extern "C" {

void* malloc(size_t) noexcept;
void free(void*) noexcept;
void* memcpy(void*, const void*, size_t) noexcept;
void* memset(void*, int, size_t) noexcept;

// Unbuffered, and one write for each call, so that lines from two blocks do not mix.
RTCORE_INTERNAL inline int printf(const char* format, ...) {
    __builtin_va_list arguments;
    __builtin_va_start(arguments, format);
    int written = rtcore_cpu::libc::print_list(1, format, arguments);
    __builtin_va_end(arguments);
    return written;
}

// -fsanitize=return calls this where the compiler would otherwise run on into whatever code comes next.
RTCORE_INTERNAL __attribute__((used)) inline void __ubsan_handle_missing_return(void* location) {
    struct Location {
        const char* file;
        unsigned line;
    };
    auto& function = *static_cast<Location*>(location);
    rtcore_cpu::fail(rtcore_cpu::launch_failed, "%s:%u: the function ended without returning a value",
                     function.file, function.line);
}

}  // extern "C"

[[noreturn]] RTCORE_INLINE void __trap() { rtcore_cpu::fail(rtcore_cpu::launch_failed, "__trap() was called"); }
[[noreturn]] RTCORE_INLINE void __brkpt() { rtcore_cpu::fail(rtcore_cpu::launch_failed, "__brkpt() was called"); }
#define __builtin_trap __trap

namespace rtcore_cpu {

[[noreturn]] RTCORE_INLINE void fail_assertion(const char* condition, const char* file, int line) {
    fail(assertion_failed, "%s:%d: assertion `%s` failed", file, line, condition);
}

RTCORE_INLINE long long nanoseconds() {
    constexpr int monotonic = 1;
    libc::Time now;
    libc::read_clock(monotonic, &now);
    return now.seconds * 1000000000ll + now.nanoseconds;
}

}  // namespace rtcore_cpu

// The clock ticks once a nanosecond.
RTCORE_OVERLOAD long long clock64() { return rtcore_cpu::nanoseconds(); }
extern "C" RTCORE_INLINE clock_t clock() noexcept { return unsigned(rtcore_cpu::nanoseconds()); }

// The threads of a block sleep at the same time, and as on a GPU for at most a millisecond.
RTCORE_OVERLOAD void __nanosleep(unsigned duration) {
    using namespace rtcore_cpu;
    constexpr long longest = 1000000, timer_slack = 50000;
    long long end = nanoseconds() + (duration < longest ? duration : longest);
    rtcore_cpu::pause();
    for (long left; (left = end - nanoseconds()) > 0;) {
        libc::Time time{0, left};
        if (left > timer_slack) libc::sleep(&time, nullptr);
    }
}
