// A reduction. A team of threads shares the steps of each item, which is one vector of results, or
// one result if the vectors run along the reduction.

// Takes a thread's steps from `next` up to `end`. Above level 0 they are cut into runs, each with a
// state of its own, so that no sum is long.
template <int LEVEL, class Hooks, class Index>
INLINE void accumulate_runs(const Hooks& hooks, Index item, Index& next, Index end, typename Hooks::State* lanes) {
  if constexpr (LEVEL == 0) {
#pragma unroll 2
    for (; next < end; next += Hooks::TEAM) hooks.accumulate(item, next, lanes);
  } else {
    constexpr Index SPAN = Hooks::TEAM * Hooks::RUN_LENGTH * (LEVEL == 2 ? Hooks::RUN_LENGTH : 1);
    while (next < end) {
      typename Hooks::State run[Hooks::WIDTH];
#pragma unroll
      for (int lane = 0; lane < Hooks::WIDTH; ++lane) run[lane] = Hooks::start();
      accumulate_runs<LEVEL - 1>(hooks, item, next, next + minimum(SPAN, end - next), run);
#pragma unroll
      for (int lane = 0; lane < Hooks::WIDTH; ++lane) lanes[lane] = Hooks::merge(lanes[lane], run[lane]);
    }
  }
}

// Takes a thread's steps from `next` with a state for each lane, and merges those that share a result.
template <class Hooks, class Index, int RESULTS>
INLINE void accumulate_lanes(const Hooks& hooks, Index item, bool has_item, Index next,
                             typename Hooks::State (&results)[RESULTS]) {
  typename Hooks::State lanes[Hooks::WIDTH];
#pragma unroll
  for (int lane = 0; lane < Hooks::WIDTH; ++lane) lanes[lane] = Hooks::start();
  if constexpr (Hooks::WINDOW > 0) {
    // Unrolled, a small window needs no division to find its taps, and loads them all at once.
#pragma unroll
    for (int step = 0; step < Hooks::WINDOW; ++step) {
      if (has_item) hooks.accumulate(item, step, lanes);
    }
  } else {
    accumulate_runs<Hooks::RUN_LEVELS>(hooks, item, next, hooks.steps(), lanes);
  }
#pragma unroll
  for (int lane = 0; lane < Hooks::WIDTH; ++lane) {
    results[lane % RESULTS] = lane < RESULTS ? lanes[lane] : Hooks::merge(results[0], lanes[lane]);
  }
}

// Takes all the lanes of a thread's few steps as one short run, which leaves it nothing to merge.
template <class Hooks, class Index>
INLINE typename Hooks::State accumulate_short(const Hooks& hooks, Index item, Index first) {
  typename Hooks::Run run = Hooks::start_run();
#pragma unroll
  for (int i = 0; i < Hooks::SHORT_STEPS; ++i) {
    if (first + i * Hooks::TEAM < hooks.steps()) hooks.accumulate(item, first + i * Hooks::TEAM, run);
  }
  return Hooks::end_run(run);
}

template <class Hooks>
INLINE void run_reduce(const Hooks& hooks, typename Hooks::Index block = blockIdx.x) {
  using Index = typename Hooks::Index;
  using State = typename Hooks::State;
  constexpr int TEAM = Hooks::TEAM, TEAMS = Hooks::THREADS / TEAM;
  // Neighbouring threads take whichever lie together in memory: the steps, or the items.
  constexpr int SPACING = Hooks::ALONG_REDUCTION ? 1 : TEAMS;
  constexpr int RESULTS = Hooks::ALONG_REDUCTION ? 1 : Hooks::WIDTH;
  const int thread = threadIdx.x, member = thread / SPACING % TEAM;
  const int team = Hooks::ALONG_REDUCTION ? thread / TEAM : thread % TEAMS;
  const Index item = block * TEAMS + team;
  const bool has_item = item < hooks.items();

  State results[RESULTS];
  const Index first = has_item ? member : hooks.steps();
  if constexpr (Hooks::SHORT_STEPS > 0) results[0] = accumulate_short(hooks, item, first);
  else accumulate_lanes(hooks, item, has_item, first, results);
  merge_team<Hooks, TEAM, SPACING>(results);

  if (!has_item) return;
  if (member == 0) hooks.finish(item, results);
  if constexpr (Hooks::BROADCASTS) {
    for (Index step = member; step < hooks.steps(); step += TEAM) hooks.broadcast(item, step, results);
  }
}
