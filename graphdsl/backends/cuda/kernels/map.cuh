// A map or an update. Each thread computes one item: a vector of a map, or every step of an update.

template <class Hooks>
INLINE void run_map(const Hooks& hooks, typename Hooks::Index block = blockIdx.x) {
  using Index = typename Hooks::Index;
  const Index item = block * Hooks::THREADS + Index(threadIdx.x);
  if (item < hooks.items()) hooks.compute(item);
}
