// A persistent kernel: each block takes one slice of a loop through all of its steps.
//
// Slices share nothing that the loop writes, so a block waits only for its own threads. They all go
// round the same loops, whose bounds are sizes, and so reach every barrier. Nothing can deadlock,
// however many blocks there are and in whatever order they run.

// Runs one kernel of the loop's body. This block stands in for each block of its grid in turn.
template <class Stage, class Hooks>
INLINE void run_stage(const Hooks& hooks) {
  const Stage stage{hooks};
#pragma unroll 1
  for (typename Hooks::Index block = 0; block < stage.blocks(); ++block) {
    if constexpr (Stage::REDUCES) run_reduce(stage, block);
    else run_map(stage, block);
    if constexpr (Stage::USES_SHARED_MEMORY) __syncthreads();
  }
  // This also shows each thread's stores in global memory to the rest of the block.
  __syncthreads();
}

template <class... Stages, class Hooks>
INLINE void run_loop(Hooks hooks) {
  hooks.slice = blockIdx.x;
#pragma unroll 1
  for (hooks.iteration = 0; hooks.iteration < hooks.iterations(); ++hooks.iteration) (run_stage<Stages>(hooks), ...);
}
