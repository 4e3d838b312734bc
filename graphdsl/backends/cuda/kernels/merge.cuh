// Merges reducers' states between the threads of a block, always in the same order.

// A team is MEMBERS threads that lie SPACING apart, and every thread of the block is in one. Each
// is left with its team's merged states. Shared memory must be free for this to use.
template <class Hooks, int MEMBERS, int SPACING, int COUNT>
INLINE void merge_team(typename Hooks::State (&states)[COUNT]) {
  if constexpr (MEMBERS > 1) {
    auto* const slots = reinterpret_cast<typename Hooks::State*>(shared_memory());
    const int thread = threadIdx.x, member = thread / SPACING % MEMBERS;
    for (int active = MEMBERS; active >= 1; active /= 2) {
      if (member < active) {
#pragma unroll
        for (int i = 0; i < COUNT; ++i) {
          auto* const own = slots + i * Hooks::THREADS + thread;
          if (active < MEMBERS) states[i] = Hooks::merge(states[i], own[active * SPACING]);
          *own = states[i];
        }
      }
      __syncthreads();
    }
#pragma unroll
    for (int i = 0; i < COUNT; ++i) states[i] = slots[i * Hooks::THREADS + thread - member * SPACING];
  }
}
