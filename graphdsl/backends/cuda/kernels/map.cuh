// A kernel with no anchor. Each thread computes one vector.

template <class Hooks>
INLINE void run_map(const Hooks& hooks) {
  using Index = typename Hooks::Index;
  const Index item = Index(blockIdx.x) * Hooks::THREADS + Index(threadIdx.x);
  if (item < hooks.items()) hooks.compute(item);
}
