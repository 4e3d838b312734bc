// A reduction. A team of threads shares the steps of each item, which is one vector of results, or
// one result if the vectors run along the reduction.

template <class Hooks>
INLINE void run_reduce(const Hooks& hooks) {
  using Index = typename Hooks::Index;
  using State = typename Hooks::State;
  constexpr int WIDTH = Hooks::WIDTH, TEAM = Hooks::TEAM, TEAMS = Hooks::THREADS / TEAM;
  // Neighbouring threads take whichever lie together in memory: the steps, or the items.
  constexpr int SPACING = Hooks::ALONG_REDUCTION ? 1 : TEAMS;
  constexpr int RESULTS = Hooks::ALONG_REDUCTION ? 1 : WIDTH;
  const int thread = threadIdx.x, member = thread / SPACING % TEAM;
  const int team = Hooks::ALONG_REDUCTION ? thread / TEAM : thread % TEAMS;
  const Index item = Index(blockIdx.x) * TEAMS + team;
  const bool has_item = item < hooks.items();

  State lanes[WIDTH];
#pragma unroll
  for (int lane = 0; lane < WIDTH; ++lane) lanes[lane] = Hooks::start();
  if (has_item) {
    for (Index step = member; step < hooks.steps(); step += TEAM) hooks.accumulate(item, step, lanes);
  }

  State results[RESULTS];
#pragma unroll
  for (int lane = 0; lane < WIDTH; ++lane) {
    results[lane % RESULTS] = lane < RESULTS ? lanes[lane] : Hooks::merge(results[0], lanes[lane]);
  }
  merge_team<Hooks, TEAM, SPACING>(results);

  if (!has_item) return;
  if (member == 0) hooks.finish(item, results);
  if constexpr (Hooks::SWEEPS) {
    for (Index step = member; step < hooks.steps(); step += TEAM) hooks.sweep(item, step, results);
  }
}
