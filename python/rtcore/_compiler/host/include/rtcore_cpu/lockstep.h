// Makes a block's threads take turns at each volatile access.
//
// Older GPU code counts on the lanes of a warp moving together through volatile shared memory, and a spin
// loop needs the thread that it waits for to run. -fsanitize=thread makes the compiler call a function
// before each memory access. These are those functions; no sanitizer library is linked.
#pragma once

#define RTCORE_HOOK extern "C" RTCORE_INTERNAL __attribute__((used))

RTCORE_HOOK void __tsan_init() {}
RTCORE_HOOK void __tsan_vptr_read(void*) {}
RTCORE_HOOK void __tsan_vptr_update(void*, void*) {}
RTCORE_HOOK void __tsan_read_range(void*, size_t) {}
RTCORE_HOOK void __tsan_write_range(void*, size_t) {}
RTCORE_HOOK void __tsan_atomic_thread_fence(int) { __atomic_thread_fence(__ATOMIC_SEQ_CST); }
RTCORE_HOOK void __tsan_atomic_signal_fence(int) {}

#define RTCORE_ACCESS_HOOKS(prefix, nbytes)                                           \
    RTCORE_HOOK void prefix##read##nbytes(void*) {}                                   \
    RTCORE_HOOK void prefix##write##nbytes(void*) {}                                  \
    RTCORE_HOOK void prefix##volatile_read##nbytes(void*) { rtcore_cpu::pause(); }    \
    RTCORE_HOOK void prefix##volatile_write##nbytes(void*) { rtcore_cpu::pause(true); }
#define RTCORE_SIZE_HOOKS(nbytes) RTCORE_ACCESS_HOOKS(__tsan_, nbytes) RTCORE_ACCESS_HOOKS(__tsan_unaligned_, nbytes)
RTCORE_SIZE_HOOKS(1)
RTCORE_SIZE_HOOKS(2)
RTCORE_SIZE_HOOKS(4)
RTCORE_SIZE_HOOKS(8)
RTCORE_SIZE_HOOKS(16)

// Atomic operations are replaced by calls, so these have to do the work.
#define RTCORE_UPDATE_HOOK(prefix, Word, operation, builtin)                            \
    RTCORE_HOOK Word prefix##operation(volatile void* address, Word value, int) {       \
        return builtin(static_cast<volatile Word*>(address), value, __ATOMIC_SEQ_CST);  \
    }
#define RTCORE_ATOMIC_HOOKS(prefix, Word)                                                                       \
    RTCORE_UPDATE_HOOK(prefix, Word, exchange, __atomic_exchange_n)                                             \
    RTCORE_UPDATE_HOOK(prefix, Word, fetch_add, __atomic_fetch_add)                                             \
    RTCORE_UPDATE_HOOK(prefix, Word, fetch_sub, __atomic_fetch_sub)                                             \
    RTCORE_UPDATE_HOOK(prefix, Word, fetch_and, __atomic_fetch_and)                                             \
    RTCORE_UPDATE_HOOK(prefix, Word, fetch_or, __atomic_fetch_or)                                               \
    RTCORE_UPDATE_HOOK(prefix, Word, fetch_xor, __atomic_fetch_xor)                                             \
    RTCORE_HOOK Word prefix##load(const volatile void* address, int) {                                          \
        return __atomic_load_n(static_cast<const volatile Word*>(address), __ATOMIC_SEQ_CST);                   \
    }                                                                                                           \
    RTCORE_HOOK Word prefix##compare_exchange_val(volatile void* address, Word expected, Word value, int, int) { \
        return __sync_val_compare_and_swap(static_cast<volatile Word*>(address), expected, value);              \
    }                                                                                                           \
    RTCORE_HOOK bool prefix##compare_exchange_strong(volatile void* address, void* expected, Word value, int, int) { \
        return __atomic_compare_exchange_n(static_cast<volatile Word*>(address), static_cast<Word*>(expected),  \
                                           value, false, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST);                   \
    }                                                                                                           \
    RTCORE_HOOK bool prefix##compare_exchange_weak(volatile void* address, void* expected, Word value, int, int) { \
        return prefix##compare_exchange_strong(address, expected, value, 0, 0);                                 \
    }
RTCORE_ATOMIC_HOOKS(__tsan_atomic16_, rtcore_cpu::u16)
RTCORE_ATOMIC_HOOKS(__tsan_atomic32_, rtcore_cpu::u32)
RTCORE_ATOMIC_HOOKS(__tsan_atomic64_, rtcore_cpu::uint64_t)

#undef RTCORE_ATOMIC_HOOKS
#undef RTCORE_UPDATE_HOOK
#undef RTCORE_SIZE_HOOKS
#undef RTCORE_ACCESS_HOOKS
#undef RTCORE_HOOK
