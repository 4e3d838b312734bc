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

// For teams that interleave: a tree in shared memory, with each level's merges dealt to all threads.
template <class Hooks, int SPACING, int COUNT>
INLINE void merge_interleaved(typename Hooks::State (&states)[COUNT]) {
  auto* const slots = reinterpret_cast<typename Hooks::State*>(shared_memory());
  const int thread = threadIdx.x, team = thread % SPACING;
#pragma unroll
  for (int i = 0; i < COUNT; ++i) slots[(thread - team) * COUNT + i * SPACING + team] = states[i];
  __syncthreads();
  for (int half = Hooks::THREADS * COUNT / 2; half >= SPACING * COUNT; half /= 2) {
    for (int i = thread; i < half; i += Hooks::THREADS) {
      const auto first = slots[i], second = slots[i + half];
      slots[i] = Hooks::merge(first, second);
    }
    __syncthreads();
  }
#pragma unroll
  for (int i = 0; i < COUNT; ++i) states[i] = slots[i * SPACING + team];
}

// A team is MEMBERS threads that lie SPACING apart, and every thread of the block is in one. Each
// is left with its team's merged states. Shared memory must be free for this to use.
template <class Hooks, int MEMBERS, int SPACING, int COUNT>
INLINE void merge_team(typename Hooks::State (&states)[COUNT]) {
  if constexpr (MEMBERS > 1 && SPACING == 1 && COUNT == 1) {
    merge_neighbours<Hooks, MEMBERS>(states[0]);
  } else if constexpr (MEMBERS > 1) {
    static_assert(MEMBERS * SPACING == Hooks::THREADS, "interleaved teams span the block");
    merge_interleaved<Hooks, SPACING>(states);
  }
}
