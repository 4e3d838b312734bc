// Runs a grid one block at a time, with a fibre for each thread. A warp runs as far ahead as it
// can before the next one starts, so a missing barrier has the greatest possible effect.
#ifdef __APPLE__
#define _XOPEN_SOURCE 700  // For ucontext.
#define _DARWIN_C_SOURCE
#endif

#include <stdint.h>
#include <string.h>
#include <sys/mman.h>

#include <vector>

#include "collectives.h"
#include "counter.h"
#include "faults.h"
#include "fibre.h"
#include "interface.h"

namespace simulator {

Coordinate thread_index, block_index, block_size, grid_size;
unsigned char* shared_start;

// Mirrored by _Grid in launcher.py.
struct Grid {
  void (*kernel)(const long long* arguments);
  const long long* arguments;
  unsigned char* shared;
  const unsigned char* watched;  // If not null, the report names the last thread to change it.
  const Counting* counting;      // Null, unless the kernel was built for counting.
  unsigned blocks, threads, shared_bytes, reverse;
};

namespace {

constexpr int MAX_THREADS = 1024, POISON = 0xff, VECTOR_BYTES = 16;
constexpr size_t STACK_BYTES = 1 << 19, STACK_GUARD_BYTES = 1 << 16;

enum State { RUNNABLE, EXITED, BARRIER, SHUFFLE, LOAD_MATRICES, MULTIPLY_ADD, MULTIPLY_ADD_BYTES };
const char* const STATE_NAMES[] = {"the start",   "the end",       "__syncthreads",
                                   "shuffle_xor", "load_matrices", "multiply_add", "multiply_add"};

struct Position {
  State state;
  int line;
  bool operator!=(Position other) const { return state != other.state || line != other.line; }
};

struct PendingCopy {
  void* destination;
  unsigned char bytes[VECTOR_BYTES];
  long long group;
};

struct Thread {
  Position position;
  Fibre fibre;
  char* stack;
  long long committed_groups;
  std::vector<PendingCopy> copies;
};

Grid grid;
Thread threads[MAX_THREADS];
Operands operands[LANES];
Fibre scheduler;
unsigned char watched_value;

unsigned in_order(unsigned step, unsigned count) { return grid.reverse ? count - 1 - step : step; }

// Continues with the first live lane of `warp` from `step` on, or else with the scheduler. Going
// from lane to lane directly halves the number of switches.
void hand_over(Fibre& from, unsigned warp, unsigned step) {
  for (; step < LANES; ++step) {
    unsigned index = warp * LANES + in_order(step, LANES);
    if (threads[index].position.state == EXITED) continue;
    thread_index.x = index;
    return from.switch_to(threads[index].fibre);
  }
  if (&from != &scheduler) from.switch_to(scheduler);
}

void park(State state, int line) {
  unsigned index = thread_index.x;
  if (grid.watched && *grid.watched != watched_value) {
    watched_value = *grid.watched;
    report->block = block_index.x;
    report->thread = index;
  }
  threads[index].position = {state, line};
  hand_over(threads[index].fibre, index / LANES, in_order(index % LANES, LANES) + 1);
}

void run_thread() {
  counter.roots[thread_index.x] = static_cast<const Frame*>(__builtin_frame_address(0));
  grid.kernel(grid.arguments);
  park(EXITED, 0);
}

char* allocate_stack() {
  void* start = mmap(nullptr, STACK_GUARD_BYTES + STACK_BYTES, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) fault(nullptr, "the host has no memory left for a thread's stack");
  mprotect(start, STACK_GUARD_BYTES, PROT_NONE);
  return static_cast<char*>(start) + STACK_GUARD_BYTES;
}

void start_thread(unsigned index) {
  Thread& thread = threads[index];
  if (!thread.stack) thread.stack = allocate_stack();
  // Stacks that began at the same offset in a page would evict one another from the cache.
  size_t stagger = index % LANES * 128;
  thread.fibre.prepare(thread.stack, STACK_BYTES - stagger, run_thread);
  thread.position = {RUNNABLE, 0};
  thread.committed_groups = 0;
  thread.copies.clear();
}

void expect_together(unsigned waiting, unsigned other) {
  Position here = threads[waiting].position, there = threads[other].position;
  if (!(here != there)) return;
  thread_index.x = waiting;
  if (there.state == EXITED) {
    fault(nullptr, "a deadlock: it waits at %s on line %d, but thread %u has exited",
          STATE_NAMES[here.state], here.line, other);
  }
  fault(nullptr, "a deadlock: it waits at %s on line %d, but thread %u waits at %s on line %d",
        STATE_NAMES[here.state], here.line, other, STATE_NAMES[there.state], there.line);
}

// Returns once every lane has exited or reached a barrier.
void run_warp(unsigned warp) {
  unsigned first = warp * LANES, end = first + LANES;
  while (true) {
    hand_over(scheduler, warp, 0);
    if (grid.counting) counter.replay_warp();
    unsigned waiting = first;
    while (waiting < end && threads[waiting].position.state <= BARRIER) ++waiting;
    if (waiting == end) return;
    for (unsigned other = first; other < end; ++other) expect_together(waiting, other);
    switch (threads[waiting].position.state) {
      case SHUFFLE: shuffle_warp(operands); break;
      case LOAD_MATRICES: load_warp(operands); break;
      case MULTIPLY_ADD_BYTES: multiply_bytes_warp(operands); break;
      default: multiply_warp(operands);
    }
  }
}

// Whether any thread is left. Those that have exited count as arrived, as on hardware.
bool meet_at_barrier() {
  int waiting = -1;
  for (unsigned index = 0; index < grid.threads; ++index) {
    if (threads[index].position.state == EXITED) continue;
    if (waiting < 0) waiting = index;
    expect_together(waiting, index);
  }
  return waiting >= 0;
}

void run_block() {
  memset(shared_start, POISON, grid.shared_bytes);
  for (unsigned index = 0; index < grid.threads; ++index) start_thread(index);
  unsigned warps = grid.threads / LANES;
  do {
    for (unsigned step = 0; step < warps; ++step) run_warp(in_order(step, warps));
  } while (meet_at_barrier());
}

void count_blocks() {
  counter.start(grid.counting);
  for (unsigned step = 0; step < grid.counting->block_count; ++step) {
    block_index.x = grid.counting->blocks[step];
    counter.start_block();
    run_block();
  }
  counter.deliver();
}

// Huge for an address before the start, so that one comparison checks both ends.
uintptr_t shared_offset(const void* address) {
  return uintptr_t(address) - uintptr_t(shared_start);
}

void expect_aligned(const void* address, const char* operation, int line) {
  if (uintptr_t(address) % VECTOR_BYTES) {
    fault(address, "a misaligned %s on line %d", operation, line);
  }
}

void expect_shared_vector(const void* address, const char* operation, int line) {
  expect_aligned(address, operation, line);
  if (shared_offset(address) >= grid.shared_bytes / VECTOR_BYTES * VECTOR_BYTES) {
    fault(address, "a %s outside shared memory on line %d", operation, line);
  }
}

}  // namespace

void barrier(int line) { park(BARRIER, line); }

unsigned long long shuffle_xor(unsigned long long value, int mask, int line) {
  unsigned long long result;
  operands[thread_index.x % LANES].shuffle = {value, &result, mask};
  park(SHUFFLE, line);
  return result;
}

void load_matrices(unsigned* fragment, int count, bool transposes, const void* row, int line) {
  expect_shared_vector(row, "load_matrices", line);
  operands[thread_index.x % LANES].load = {fragment, static_cast<const unsigned*>(row), count, transposes};
  park(LOAD_MATRICES, line);
}

void multiply_add(float* c, const unsigned* a, const unsigned* b, bool half, int packets, int line) {
  operands[thread_index.x % LANES].product = {c, a, b, half, packets};
  park(MULTIPLY_ADD, line);
}

void multiply_add_bytes(unsigned* c, const unsigned* a, const unsigned* b, bool is_a_signed, bool is_b_signed,
                        int packets, int line) {
  operands[thread_index.x % LANES].byte_product = {c, a, b, is_a_signed, is_b_signed, packets};
  park(MULTIPLY_ADD_BYTES, line);
}

// Hardware may write the destination at any time up to the wait. Poisoning it at once and filling
// it at the last moment stands for both extremes.
void copy_async(void* shared, const void* global, bool reads, int line) {
  expect_shared_vector(shared, "copy_async", line);
  expect_aligned(global, "copy_async", line);
  if (reads && shared_offset(global) < grid.shared_bytes) {
    fault(global, "a copy_async from shared memory on line %d", line);
  }
  Thread& thread = threads[thread_index.x];
  PendingCopy copy = {shared, {}, thread.committed_groups};
  if (reads) memcpy(copy.bytes, global, VECTOR_BYTES);
  memset(shared, POISON, VECTOR_BYTES);
  thread.copies.push_back(copy);
}

void commit_copies() { ++threads[thread_index.x].committed_groups; }

void wait_for_copies(int pending) {
  Thread& thread = threads[thread_index.x];
  auto copy = thread.copies.begin();
  for (; copy != thread.copies.end() && copy->group < thread.committed_groups - pending; ++copy) {
    memcpy(copy->destination, copy->bytes, VECTOR_BYTES);
  }
  thread.copies.erase(thread.copies.begin(), copy);
}

extern "C" __attribute__((visibility("default")))
void graphdsl_run_grid(const Grid* request, Report* outcome) {
  grid = *request;
  report = outcome;
  grid_size.x = grid.blocks;
  block_size.x = grid.threads;
  shared_start = grid.shared;
  if (grid.watched) watched_value = *grid.watched;
  CrashCatcher catcher;
  if (sigsetjmp(abandon_launch, /* restore the signal mask */ 1)) return;
  if (grid.counting) return count_blocks();
  for (unsigned step = 0; step < grid.blocks; ++step) {
    block_index.x = in_order(step, grid.blocks);
    run_block();
  }
}

}  // namespace simulator
