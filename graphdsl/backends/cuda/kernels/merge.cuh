// Merges reducers' states between the threads of a block, always in the same order.

template <class State>
INLINE State shuffle_state(const State& state, int mask) {
  constexpr int WORDS = (sizeof(State) + 3) / 4;
  union {
    unsigned words[WORDS];
    State state;
  } moved = {};
  moved.state = state;
#pragma unroll
  for (int i = 0; i < WORDS; ++i) moved.words[i] = shuffle_xor(moved.words[i], mask);
  return moved.state;
}

// For teams of neighbouring threads: within a warp in registers, and then once through shared memory.
template <class Hooks, int MEMBERS>
INLINE void merge_neighbours(typename Hooks::State& state) {
  const int thread = threadIdx.x;
#pragma unroll
  for (int mask = 1; mask < MEMBERS && mask < 32; mask *= 2) {
    const auto other = shuffle_state(state, mask);
    // Both of a pair merge in one order, so that they agree to the bit.
    const bool is_first = (thread & mask) == 0;
    state = Hooks::merge(is_first ? state : other, is_first ? other : state);
  }
  if constexpr (MEMBERS > 32) {
    auto* const slots = reinterpret_cast<typename Hooks::State*>(shared_memory());
    if (thread % 32 == 0) slots[thread / 32] = state;
    __syncthreads();
    const int first = thread / MEMBERS * (MEMBERS / 32);
    state = slots[first];
    for (int warp = 1; warp < MEMBERS / 32; ++warp) state = Hooks::merge(state, slots[first + warp]);
  }
}

// Where `merge_interleaved` keeps a thread's i-th state. The padding spreads the i over the banks.
template <class Hooks>
INLINE int merged_slot(int i, int thread) { return i * (Hooks::THREADS + 1) + thread; }

// Merges LIVE threads' states in shared memory down to SPACING, by a tree whose nodes take FAN_IN.
// Each level's merges are dealt to all the threads.
template <class Hooks, int SPACING, int COUNT, int LIVE>
INLINE void merge_levels(typename Hooks::State* slots) {
  if constexpr (LIVE > SPACING) {
    constexpr int LEFT = LIVE / Hooks::FAN_IN > SPACING ? LIVE / Hooks::FAN_IN : SPACING, TAKEN = LIVE / LEFT;
#pragma unroll 1
    for (unsigned i = threadIdx.x % Hooks::THREADS; i < COUNT * LEFT; i += Hooks::THREADS) {
      auto* const first = slots + merged_slot<Hooks>(i / LEFT, i % LEFT);
      typename Hooks::State taken[TAKEN];
#pragma unroll
      for (int j = 0; j < TAKEN; ++j) taken[j] = first[j * LEFT];
      if constexpr (TAKEN == 2) *first = Hooks::merge(taken[0], taken[1]);
      else *first = Hooks::merge(taken);
    }
    __syncthreads();
    merge_levels<Hooks, SPACING, COUNT, LEFT>(slots);
  }
}

// For teams that interleave, whose members lie SPACING apart. Returns the slots in which each team's
// first thread has the team's states.
template <class Hooks, int SPACING, int COUNT>
INLINE const typename Hooks::State* merge_interleaved(const typename Hooks::State (&states)[COUNT]) {
  auto* const slots = reinterpret_cast<typename Hooks::State*>(shared_memory());
#pragma unroll
  for (int i = 0; i < COUNT; ++i) slots[merged_slot<Hooks>(i, threadIdx.x)] = states[i];
  __syncthreads();
  merge_levels<Hooks, SPACING, COUNT, Hooks::THREADS>(slots);
  return slots;
}

// A team is MEMBERS threads that lie SPACING apart, and every thread of the block is in one. Each
// is left with its team's merged states. Shared memory must be free for this to use.
template <class Hooks, int MEMBERS, int SPACING, int COUNT>
INLINE void merge_team(typename Hooks::State (&states)[COUNT]) {
  constexpr bool IS_ONE_WIDE_TREE = MEMBERS == Hooks::THREADS && Hooks::FAN_IN > 2;
  if constexpr (MEMBERS > 1 && SPACING == 1 && COUNT == 1 && !IS_ONE_WIDE_TREE) {
    merge_neighbours<Hooks, MEMBERS>(states[0]);
  } else if constexpr (MEMBERS > 1) {
    static_assert(MEMBERS * SPACING == Hooks::THREADS, "interleaved teams span the block");
    const auto* const slots = merge_interleaved<Hooks, SPACING>(states);
#pragma unroll
    for (int i = 0; i < COUNT; ++i) states[i] = slots[merged_slot<Hooks>(i, threadIdx.x % SPACING)];
  }
}
