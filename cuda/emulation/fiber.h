// Switching between stacks.
#pragma once

#include <cstddef>
#include <cstdint>

#if defined(__x86_64__) && defined(__linux__)

// Pushes the registers that a call must keep, and pops those of the other stack.
extern "C" void emulated_switch_stack(void** from, void* to);
asm(".text\n"
    ".hidden emulated_switch_stack\n"
    ".globl emulated_switch_stack\n"
    "emulated_switch_stack:\n"
    "  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15\n"
    "  mov %rsp, (%rdi)\n"
    "  mov %rsi, %rsp\n"
    "  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp\n"
    "  pop %rax; jmp *%rax\n");

struct Fiber {
    void* top;

    // `stack` is aligned to 16 bytes, and `entry` never returns.
    void start(unsigned char* stack, size_t size, void (*entry)()) {
        void** end = (void**)(stack + size);
        end[-2] = (void*)entry;
        top = end - 8;
    }
    void switch_to(Fiber& other) { emulated_switch_stack(&top, other.top); }
};

#else

// Portable, and many times slower, since each switch is a system call.
#include <ucontext.h>

struct Fiber {
    ucontext_t context;

    void start(unsigned char* stack, size_t size, void (*entry)()) {
        getcontext(&context);
        context.uc_stack.ss_sp = stack;
        context.uc_stack.ss_size = size;
        makecontext(&context, entry, 0);
    }
    void switch_to(Fiber& other) { swapcontext(&context, &other.context); }
};

#endif
