// Counts memory traffic. Lanes run one at a time, so each leaves a trace of its basic blocks and
// accesses, and the warp's traces are then replayed in step to find the lanes of each request.
#pragma once

#include <tuple>
#include <vector>

#include "requests.h"

namespace simulator {

// Mirrored by _Counting in counting.py.
struct Counting {
  const unsigned* blocks;
  const uintptr_t (*regions)[2];  // Starts and sizes: shared memory, then each allocation.
  unsigned block_count, region_count;
  void (*deliver)(bool is_shared, int access, const void* const* calls, int depth, const Traffic*);
};

// As on x86-64 and AArch64. Kernels are built unoptimised for counting, so every call has one.
struct Frame {
  const Frame* caller;
  const void* return_address;
};

class Counter {
 public:
  const Counting* counting = nullptr;
  const Frame* roots[1024];  // For each thread, the frame from which the kernel was called.

  void start(const Counting* request) {
    counting = request;
    sites.clear();
    for (auto& trace : traces) trace.clear();
  }

  void start_block() { cached.clear(); }

  void record_branch(Frame hook) { record(hook, nullptr, 0, 0); }

  void record_access(Frame hook, Access access, const void* pointer, unsigned bytes) {
    for (unsigned region = 0; region < counting->region_count; ++region) {
      const uint64_t offset = uintptr_t(pointer) - counting->regions[region][0];
      if (offset >= counting->regions[region][1]) continue;
      Site& site = find_site(&hook, region == 0, access);
      // A card aligns each allocation to a sector, which the simulator does not.
      return record(hook, &site, uint64_t(region) << 48 | offset, bytes);
    }
  }

  // Unoptimised code lies in the order of its source. So if the lanes that are furthest behind always
  // go first, the others wait for them at the end of each branch and loop, as on a GPU.
  void replay_warp() {
    const Event *next[LANES], *ends[LANES];
    for (int lane = 0; lane < LANES; ++lane) {
      next[lane] = traces[lane].data();
      ends[lane] = next[lane] + traces[lane].size();
    }
    while (true) {
      const Event* first = nullptr;
      for (int lane = 0; lane < LANES; ++lane) {
        if (next[lane] != ends[lane] && (!first || next[lane]->precedes(*first))) first = next[lane];
      }
      if (!first) break;
      Request request;
      for (int lane = 0; lane < LANES; ++lane) {
        if (next[lane] == ends[lane] || first->precedes(*next[lane])) continue;
        const Event& event = *next[lane]++;
        if (!event.site) continue;
        request.active |= 1u << lane;
        request.addresses[lane] = event.address;
        site_of[lane] = event.site;
        request.bytes = event.bytes;
      }
      count(request);
    }
    for (auto& trace : traces) trace.clear();
  }

  void deliver() const {
    for (const auto& [key, traffic] : sites) {
      counting->deliver(key.is_shared, key.access, key.calls.data(), key.calls.size(), &traffic);
    }
  }

 private:
  struct Key {
    bool is_shared;
    Access access;
    std::vector<const void*> calls;  // Return addresses, innermost first.
    bool operator<(const Key& other) const {
      return std::tie(is_shared, access, calls) < std::tie(other.is_shared, other.access, other.calls);
    }
  };
  using Site = std::pair<const Key, Traffic>;

  struct Event {
    const void* instruction;
    unsigned depth, bytes;
    Site* site;  // Null at the start of a basic block.
    uint64_t address;

    bool precedes(const Event& other) const {
      return depth != other.depth ? depth > other.depth : instruction < other.instruction;
    }
  };

  void record(Frame hook, Site* site, uint64_t address, unsigned bytes) {
    const unsigned depth = uintptr_t(roots[thread_index.x]) - uintptr_t(hook.caller);
    traces[thread_index.x % LANES].push_back({hook.return_address, depth, bytes, site, address});
  }

  Site& find_site(const Frame* frame, bool is_shared, Access access) {
    scratch.is_shared = is_shared;
    scratch.access = access;
    scratch.calls.clear();
    for (; frame->caller != roots[thread_index.x]; frame = frame->caller) {
      scratch.calls.push_back(frame->return_address);
    }
    return *sites.try_emplace(scratch).first;
  }

  // One instruction may reach shared memory in some lanes and global memory in others.
  void count(Request request) {
    for (uint32_t left = request.active; left; left &= ~request.active) {
      Site* const site = site_of[__builtin_ctz(left)];
      request.access = site->first.access;
      request.active = 0;
      for (int lane = 0; lane < LANES; ++lane) {
        if (left >> lane & 1 && site_of[lane] == site) request.active |= 1u << lane;
      }
      ++site->second.requests;
      if (site->first.is_shared) count_shared(request, site->second);
      else count_global(request, cached, site->second);
    }
  }

  std::map<Key, Traffic> sites;
  std::vector<Event> traces[LANES];
  Site* site_of[LANES];
  Sectors cached;
  Key scratch;
};

static Counter counter;

// A wide vector moves in packets of 16 bytes, and any other structure in words if it can.
static void record_pieces(Frame hook, Access access, const char* address, size_t bytes) {
  const size_t piece = bytes > 16 && bytes % 16 == 0 ? 16 : std::min<size_t>(bytes & -bytes, 4);
  for (size_t at = 0; at < bytes; at += piece) counter.record_access(hook, access, address + at, piece);
}

// A copy, because a tail call would overwrite the hook's own frame.
#define HOOK (*static_cast<const simulator::Frame*>(__builtin_frame_address(0)))

void count_access(Access access, const void* address) { counter.record_access(HOOK, access, address, 16); }

}  // namespace simulator

// What -fsanitize=kernel-address and -fsanitize-coverage=trace-pc make a kernel call.
#define EXPORTED extern "C" __attribute__((visibility("default")))
#define FIXED(name, access, bytes)                                     \
  EXPORTED void __asan_##name##bytes##_noabort(void* address) {        \
    simulator::counter.record_access(HOOK, access, address, bytes);    \
  }
#define EVERY_SIZE(name, access)                                       \
  FIXED(name, access, 1) FIXED(name, access, 2) FIXED(name, access, 4) \
  FIXED(name, access, 8) FIXED(name, access, 16)                       \
  EXPORTED void __asan_##name##N_noabort(char* address, long bytes) {  \
    simulator::record_pieces(HOOK, access, address, bytes);            \
  }
EXPORTED void __sanitizer_cov_trace_pc() { simulator::counter.record_branch(HOOK); }
EXPORTED void __asan_handle_no_return() {}
EVERY_SIZE(load, simulator::LOAD)
EVERY_SIZE(store, simulator::STORE)
#undef EXPORTED
#undef EVERY_SIZE
#undef FIXED
#undef HOOK
