// Switching between stacks. swapcontext makes a system call and costs hundreds of times as much.
#pragma once

// Saves the callee-saved registers, stores the stack pointer in *from and resumes the stack `to`.
extern "C" __attribute__((visibility("hidden"))) void rtcore_switch_stack(void** from, void* to) noexcept;

#if defined(__x86_64__)
#define RTCORE_SWITCH_STACK                                                                  \
    "push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15\n"                     \
    "mov %rsp, (%rdi); mov %rsi, %rsp\n"                                                     \
    "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp\n"                           \
    /* A return would be predicted to go to the barrier that the last thread has reached. */ \
    "pop %rax; jmp *%rax\n"
#elif defined(__aarch64__)
#define RTCORE_SWITCH_STACK                                                          \
    "sub sp, sp, #160\n"                                                             \
    "stp x19, x20, [sp]\n stp x21, x22, [sp, #16]\n stp x23, x24, [sp, #32]\n"       \
    "stp x25, x26, [sp, #48]\n stp x27, x28, [sp, #64]\n stp x29, x30, [sp, #80]\n"  \
    "stp d8, d9, [sp, #96]\n stp d10, d11, [sp, #112]\n"                             \
    "stp d12, d13, [sp, #128]\n stp d14, d15, [sp, #144]\n"                          \
    "mov x9, sp\n str x9, [x0]\n mov sp, x1\n"                                       \
    "ldp x19, x20, [sp]\n ldp x21, x22, [sp, #16]\n ldp x23, x24, [sp, #32]\n"       \
    "ldp x25, x26, [sp, #48]\n ldp x27, x28, [sp, #64]\n ldp x29, x30, [sp, #80]\n"  \
    "ldp d8, d9, [sp, #96]\n ldp d10, d11, [sp, #112]\n"                             \
    "ldp d12, d13, [sp, #128]\n ldp d14, d15, [sp, #144]\n"                          \
    "add sp, sp, #160\n ret\n"
#else
#error "CUDA C on the CPU needs x86-64 or aarch64"
#endif

asm(".pushsection .text.rtcore_switch_stack, \"ax\", %progbits\n"
    ".p2align 4\n"
    ".globl rtcore_switch_stack\n"
    ".hidden rtcore_switch_stack\n"
    ".type rtcore_switch_stack, %function\n"
    "rtcore_switch_stack:\n" RTCORE_SWITCH_STACK
    ".size rtcore_switch_stack, . - rtcore_switch_stack\n"
    ".popsection\n");
#undef RTCORE_SWITCH_STACK

namespace rtcore_cpu {

// Returns a stack pointer that, once switched to, calls `entry`, which must not return.
RTCORE_INLINE void* prepare_stack(char* top, void (*entry)()) {
#if defined(__x86_64__)
    constexpr int frame_words = 8, resume_word = 6;  // the last word stands for entry's return address
#else
    constexpr int frame_words = 20, resume_word = 11;
#endif
    void** frame = reinterpret_cast<void**>(top) - frame_words;
    frame[resume_word - 1] = nullptr;  // the frame pointer
    frame[resume_word] = reinterpret_cast<void*>(entry);
    frame[resume_word + 1] = nullptr;
    return frame;
}

}  // namespace rtcore_cpu
