// Turns a kernel's crash into a report, and leaves the process running.
#pragma once

#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>

#include "interface.h"

namespace simulator {

// Mirrored by _Report in launcher.py.
struct Report {
  unsigned block, thread;
  const void* address;  // Null if the fault concerns none.
  char message[256];    // Empty if there was no fault.
};

static Report* report;
static sigjmp_buf abandon_launch;

// Blames the running thread and abandons the launch. Kernels own nothing that needs unwinding.
[[noreturn]] __attribute__((format(printf, 2, 3)))
static void fault(const void* address, const char* format, ...) {
  *report = {block_index.x, thread_index.x, address, {}};
  va_list values;
  va_start(values, format);
  vsnprintf(report->message, sizeof report->message, format, values);
  va_end(values);
  siglongjmp(abandon_launch, 1);
}

// Catches this thread's crashes while it exists. Whoever handles them otherwise, such as Python's
// faulthandler, still gets those of other threads, and gets everything back afterwards.
class CrashCatcher {
 public:
  CrashCatcher() {
    owner = pthread_self();
    // A fibre that has overflowed its stack has no room left for a handler.
    stack_t stack = {};
    stack.ss_sp = handler_stack;
    stack.ss_size = sizeof handler_stack;
    sigaltstack(&stack, &previous_stack);
    struct sigaction action = {};
    action.sa_sigaction = handle;
    action.sa_flags = SA_SIGINFO | SA_ONSTACK;
    for (int number : SIGNALS) sigaction(number, &action, &previous_actions[number]);
  }

  ~CrashCatcher() {
    for (int number : SIGNALS) sigaction(number, &previous_actions[number], nullptr);
    sigaltstack(&previous_stack, nullptr);
  }

 private:
  static void handle(int number, siginfo_t* details, void*) {
    if (!pthread_equal(pthread_self(), owner)) {
      sigaction(number, &previous_actions[number], nullptr);
      raise(number);
      return;
    }
    if (number == SIGFPE) fault(nullptr, "an integer division by zero, or one that overflows");
    if (number == SIGILL || number == SIGTRAP) fault(nullptr, "undefined behaviour");
    if (!details->si_addr) fault(nullptr, "an access through a null or poisoned pointer");
    fault(details->si_addr, "an out-of-bounds access");
  }

  static constexpr int SIGNALS[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGTRAP};
  static inline pthread_t owner;
  static inline struct sigaction previous_actions[NSIG];
  static inline char handler_stack[1 << 18];
  stack_t previous_stack;
};

// How the data of every -fsanitize check begins.
struct Location {
  const char* file;
  unsigned line, column;
};

}  // namespace simulator

// Kernels' sanitizer checks call these instead of the sanitizer's own library, which would exit.
#pragma GCC visibility push(default)
extern "C" void __ubsan_handle_type_mismatch_v1_abort(simulator::Location* at, void* address) {
  simulator::fault(address, "a misaligned access on line %u", at->line);
}

extern "C" void __ubsan_handle_out_of_bounds_abort(simulator::Location* at, void*) {
  simulator::fault(nullptr, "an array index out of bounds on line %u", at->line);
}
#pragma GCC visibility pop
