// Takes a tile's sums from shared memory through the epilogue, and starts the side reductions.

template <class Hooks>
struct Epilogue {
  using T = Tiling<Hooks>;
  using Index = typename Hooks::Index;
  using State = typename Hooks::State;
  static constexpr int WIDTH = Hooks::WIDTH, THREADS = Hooks::THREADS;
  // A pixel's sums are so many vectors of channels for each part. Their places are numbered up to a
  // power of two, so that they divide the threads.
  static constexpr int VECTORS = Hooks::CHANNELS / WIDTH, PLACES = VECTORS * Hooks::PADDED_PARTS;
  // Neighbouring threads follow the output in memory. With side reductions that is along the
  // channels, so each thread keeps to one vector of them, and its states stay in registers.
  static constexpr int PIXELS_AT_ONCE =
      !Hooks::STORES_ALONG_PIXELS ? THREADS / PLACES : T::PIXELS < THREADS ? T::PIXELS : THREADS;
  static constexpr int PLACES_AT_ONCE = THREADS / PIXELS_AT_ONCE;

  const Hooks& hooks;
  const Tile<Hooks>& tile;

  INLINE Index vector_at(unsigned place) const { return tile.channel_block * VECTORS + int(place % VECTORS); }

  INLINE bool has_channels(unsigned place) const {
    return place < VECTORS * Hooks::PARTS && (Hooks::FILLS_CHANNELS || vector_at(place) < hooks.channel_vectors());
  }

  // Finishes this thread's pixels at one place. In an interior tile they all exist and are all stored.
  template <bool IS_INTERIOR>
  INLINE void finish_pixels(unsigned first_pixel, unsigned place, State* states) const {
    constexpr int COLUMNS = Hooks::TILE_COLUMNS, ROUNDS = (T::PIXELS + PIXELS_AT_ONCE - 1) / PIXELS_AT_ONCE;
    const Index part = place / VECTORS, vector = vector_at(place);
    typename Hooks::Run runs[WIDTH];
#pragma unroll
    for (int lane = 0; lane < WIDTH; ++lane) runs[lane] = Hooks::start_run();
#pragma unroll(IS_INTERIOR && Hooks::UNROLLS_EPILOGUE ? ROUNDS : 1)
    for (unsigned passed = 0; passed < T::PIXELS; passed += PIXELS_AT_ONCE) {
      const Index row = tile.first_row() + int(first_pixel / COLUMNS) + int(passed / COLUMNS);
      const Index column = tile.first_column() + int(first_pixel % COLUMNS) + int(passed % COLUMNS);
      if (IS_INTERIOR || (row < hooks.rows() && column < hooks.columns())) {
        const auto sums = T::template total<WIDTH>(first_pixel + passed, place);
        hooks.epilogue(tile.outer, part, row, column, vector, IS_INTERIOR, sums);
        if constexpr (Hooks::REDUCES) hooks.accumulate(tile.outer, part, row, column, vector, IS_INTERIOR, sums, runs);
      }
    }
#pragma unroll
    for (int lane = 0; lane < WIDTH; ++lane) states[lane] = Hooks::end_run(runs[lane]);
  }

  template <bool IS_INTERIOR>
  INLINE void finish(State* states) const {
    constexpr int ROUNDS = (PLACES + PLACES_AT_ONCE - 1) / PLACES_AT_ONCE;
    const unsigned thread = T::thread();
    const unsigned first_pixel = Hooks::STORES_ALONG_PIXELS ? thread % PIXELS_AT_ONCE : thread / PLACES;
    const unsigned first_place = Hooks::STORES_ALONG_PIXELS ? thread / PIXELS_AT_ONCE : thread % PLACES;
    if (first_pixel >= T::PIXELS) return;
#pragma unroll(IS_INTERIOR && Hooks::UNROLLS_EPILOGUE ? ROUNDS : 1)
    for (int round = 0; round < ROUNDS; ++round) {
      const unsigned place = first_place + round * PLACES_AT_ONCE;
      if (has_channels(place)) finish_pixels<IS_INTERIOR>(first_pixel, place, states);
    }
  }

  // Merges the threads' states, and stores one for each channel.
  INLINE void reduce(const State (&states)[WIDTH]) const {
    __syncthreads();
    const State* const merged = merge_interleaved<Hooks, PLACES>(states);
#pragma unroll
    for (int first = 0; first < PLACES * WIDTH; first += THREADS) {
      const unsigned i = first + T::thread(), place = i / WIDTH, lane = i % WIDTH;
      if (has_channels(place)) {
        const Index channel = vector_at(place) * WIDTH + int(lane);
        const State state = merged[merged_slot<Hooks>(lane, place)];
        hooks.store_partials(tile.outer, place / VECTORS, tile.number, channel, state);
      }
    }
  }

  INLINE void run() const {
    State states[WIDTH];
#pragma unroll
    for (int lane = 0; lane < WIDTH; ++lane) states[lane] = Hooks::start();
    if (hooks.has_interior_output(tile.outer, tile.down, tile.across)) finish<true>(states);
    else finish<false>(states);
    if constexpr (Hooks::REDUCES) reduce(states);
  }
};
