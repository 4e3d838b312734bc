// A convolution or a matrix product. A block computes a tile of pixels for a block of channels.
//
// For each block of K, the input under the tile, with its halo, is staged in shared memory (staging.cuh).
// Every tap of the filter then reads it from there, so the prologue runs once for each element. A step
// multiplies one column of taps, while the operands of the next few steps are on their way. `Microkernel`
// does the arithmetic, and its sums pass through shared memory to reach the epilogue in whole vectors
// (epilogue.cuh).

// Compensated summation, which keeps a long sum's error from growing with its length. After each run
// of steps the sums are added to totals, and the rounding error of that starts the next run.
template <class Microkernel>
struct KahanSum {
  using Sum = typename Microkernel::Sum;
  static constexpr int ACROSS = Microkernel::ACROSS, LANES = 16 / sizeof(Sum);
  static constexpr int COUNT = sizeof(Microkernel::sums) / sizeof(Sum);
  // Volatile, so that they lie in local memory and leave the registers to the sums.
  volatile Sum totals[COUNT];
  bool is_used = false;

  template <class Action>
  static INLINE void each_sum(Microkernel& microkernel, Action action) {
#pragma unroll
    for (int i = 0; i < COUNT; ++i) action(i, microkernel.sums[i / LANES / ACROSS][i / LANES % ACROSS][i % LANES]);
  }

  INLINE void take(Microkernel& microkernel) {
    each_sum(microkernel, [&](int i, Sum& sum) {
      const Sum before = is_used ? totals[i] : Sum(0), after = before + sum, rest = (before - after) + sum;
      totals[i] = after;
      sum = rest - rest == 0 ? rest : 0;  // Once a total is infinite, the rest is not a number to keep.
    });
    is_used = true;
  }

  INLINE void give_back(Microkernel& microkernel) const {
    if (is_used) each_sum(microkernel, [&](int i, Sum& sum) { sum += totals[i]; });
  }
};

template <class Hooks, class Microkernel>
INLINE void multiply(const Staging<Hooks>& staging, Microkernel& microkernel) {
  constexpr int COLUMNS = Hooks::WINDOW_COLUMNS, LEAD = Hooks::STAGES - 1;
  const auto depth_blocks = staging.hooks.depth_blocks();
  Step<Hooks> ahead, step;
  QuantizedFilter<Hooks> codes(staging);
  KahanSum<Microkernel> kahan;
  int steps_in_run = 0;
#pragma unroll(Hooks::COPIES || LEAD <= COLUMNS ? LEAD : 1)
  for (int stage = 0; stage < LEAD; ++stage) {
    staging.fetch(ahead, stage % COLUMNS, stage % COLUMNS == 0);
    codes.fetch(ahead, stage % COLUMNS);
    ahead.advance_from(stage % COLUMNS);
  }
  // If the steps above have started on every block of K, the loop needs no code to fetch an input.
  const bool has_more_input = depth_blocks > (LEAD + COLUMNS - 1) / COLUMNS;
  // A prologue may be long, so its code is not repeated.
#pragma unroll(Hooks::TRANSFORMS ? 1 : Hooks::UNROLLED_BLOCKS)
  for (typename Hooks::Index block = 0; block < depth_blocks; ++block) {
#pragma unroll(Hooks::UNROLLS_COLUMNS ? COLUMNS : 1)
    for (int column = 0; column < COLUMNS; ++column) {
      codes.widen(step, column);
      wait_for_copies<Hooks::STAGES - 2>();
      if (column == 0) staging.apply_prologue(step);
      // This step's operands have arrived, and no thread still reads the previous step's buffers.
      __syncthreads();
      const int later = column + LEAD % COLUMNS, column_ahead = later < COLUMNS ? later : later - COLUMNS;
      staging.fetch(ahead, column_ahead, has_more_input && column_ahead == 0);
      codes.fetch(ahead, column_ahead);
      ahead.advance_from(column_ahead);
      const int shift = Tiling<Hooks>::column_offset(column * Hooks::DILATION_ACROSS);
      microkernel.add_taps(step.input() + shift, step.filter(), staging.taps, column);
      step.advance_from(column);
      if (Hooks::RUN_STEPS > 0 && ++steps_in_run == Hooks::RUN_STEPS) {
        kahan.take(microkernel);
        steps_in_run = 0;
      }
    }
  }
  kahan.give_back(microkernel);
}

// Leaves the tile's sums in shared memory, where `Tiling::total` finds them.
template <class Microkernel, class Hooks>
INLINE void sum_tile(const Hooks& hooks, const Tile<Hooks>& tile) {
  using T = Tiling<Hooks>;
  const Staging<Hooks> staging(hooks, tile);
  Microkernel microkernel;
  multiply(staging, microkernel);
  __syncthreads();
  microkernel.write_sums(reinterpret_cast<typename T::Sum*>(shared_memory()) + T::slice() * T::SUMS_SIZE);
  __syncthreads();
}

template <class Microkernel, class Hooks>
INLINE void run_contract(const Hooks& hooks) {
  const Tile<Hooks> tile(hooks);
  sum_tile<Microkernel>(hooks, tile);
  Epilogue<Hooks>{hooks, tile}.run();
}
