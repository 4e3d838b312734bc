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
  Index next = has_item ? member : hooks.steps();
  if constexpr (Hooks::WINDOW > 0) {
    // Unrolled, a small window needs no division to find its taps, and loads them all at once.
#pragma unroll
    for (int step = 0; step < Hooks::WINDOW; ++step) {
      if (has_item) hooks.accumulate(item, step, lanes);
    }
  } else if constexpr (Hooks::RUN_LENGTH == 0) {
#pragma unroll 2
    for (; next < hooks.steps(); next += TEAM) hooks.accumulate(item, next, lanes);
  }
  while (Hooks::RUN_LENGTH > 0 && next < hooks.steps()) {
    State run[WIDTH];
#pragma unroll
    for (int lane = 0; lane < WIDTH; ++lane) run[lane] = Hooks::start();
    const Index end = minimum<Index>(next + Hooks::RUN_LENGTH * TEAM, hooks.steps());
    for (; next < end; next += TEAM) hooks.accumulate(item, next, run);
#pragma unroll
    for (int lane = 0; lane < WIDTH; ++lane) lanes[lane] = Hooks::merge(lanes[lane], run[lane]);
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
