// Fibres: stacks that take turns on one operating-system thread.
#pragma once

#include <stddef.h>

#if defined(__x86_64__) && defined(__ELF__) && !defined(GRAPHDSL_PORTABLE_FIBRES)

// swapcontext makes a system call for the signal mask, and a tensor-core instruction needs 32
// switches. This one saves only the registers that a callee must preserve. It leaves by a jump,
// because a return into a new fibre is always mispredicted.
extern "C" __attribute__((visibility("hidden"))) void swap_stacks(void*** save, void** resume);
asm(R"(
  .pushsection .text
swap_stacks:
  .irp saved, rbp, rbx, r12, r13, r14, r15
  push %\saved
  .endr
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  .irp saved, r15, r14, r13, r12, rbx, rbp
  pop %\saved
  .endr
  pop %rax
  jmp *%rax
  .popsection
)");

class Fibre {
 public:
  // The next switch to this fibre calls `body`, which must never return.
  void prepare(char* stack, size_t bytes, void (*body)()) {
    constexpr int SAVED_REGISTERS = 6;
    void** top = reinterpret_cast<void**>(stack + bytes);
    top[-1] = nullptr;  // The place of a return address, which aligns the stack as a call would.
    top[-2] = reinterpret_cast<void*>(body);
    stack_pointer = top - 2 - SAVED_REGISTERS;
  }

  void switch_to(Fibre& next) { swap_stacks(&stack_pointer, next.stack_pointer); }

 private:
  void** stack_pointer;
};

#else

#include <ucontext.h>

class Fibre {
 public:
  void prepare(char* stack, size_t bytes, void (*body)()) {
    getcontext(&context);
    context.uc_stack.ss_sp = stack;
    context.uc_stack.ss_size = bytes;
    context.uc_link = nullptr;
    makecontext(&context, body, 0);
  }

  void switch_to(Fibre& next) { swapcontext(&context, &next.context); }

 private:
  ucontext_t context;
};

#endif
