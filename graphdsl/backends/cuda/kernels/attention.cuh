// Fused attention, after FlashAttention-2. A block stages a tile of queries once, and takes it through
// its keys a step at a time. Scores and weights never leave the registers.
//
//     the keys arrive | fetch the values    | the values arrive | fetch the next keys
//                     | products = Q K^T    |                   | scores, weights, sums += weights V
//
// So each of the two buffers fills while the other is multiplied. At the end the warps' states pass
// through shared memory, to be merged and to reach the epilogue in whole vectors.

template <class Hooks, class Blocking, template <class> class Products>
struct Attention {
  using T = AttentionTiling<Hooks, Blocking>;
  using Index = typename Hooks::Index;
  using Pair = Vector<float, 2>;
  // In shared memory, a row's sums are followed by its largest score and its total.
  static constexpr int SUMS_PITCH = Hooks::SUMS_PITCH, SLICE_SIZE = T::BLOCK_ROWS * SUMS_PITCH;

  const Hooks& hooks;
  const AttentionTile<Hooks>& tile;

  // A row past the tile's last repeats that one, so no score needs to test its row.
  INLINE Index row_at(int offset) const {
    return Hooks::FILLS_ROWS ? tile.first_row + offset : minimum<Index>(tile.first_row + offset, tile.end_row - 1);
  }

  // Turns this warp's products with the keys from `first` into scores.
  INLINE void apply_formula(typename T::Scores& scores, Index first) const {
    const Index first_key = first + T::first_key(), last_key = first_key + (T::KEYS - 1);
    const Index first_row = row_at(T::first_row()), last_row = row_at(T::first_row() + 16 * T::DOWN - 1);
    if (last_key < tile.end && hooks.sees_all(tile.outer, first_row, last_row, first_key, last_key)) {
#pragma unroll
      for (int i = 0; i < T::OWN_ROWS * T::OWN_PAIRS; ++i) {
        const int r = i % T::OWN_ROWS, pair = i / T::OWN_ROWS;
        float &even = scores.at(r, 2 * pair), &odd = scores.at(r, 2 * pair + 1);
        const Index key = first + T::own_pair(pair);
        const Pair both = hooks.visible_scores(tile.outer, row_at(T::own_row(r)), key, Pair{{even, odd}});
        even = both[0], odd = both[1];
      }
    } else {
      const int keys = minimum<Index>(tile.end - first, T::BLOCK_KEYS);
#pragma unroll
      for (int i = 0; i < T::OWN_ROWS * 2 * T::OWN_PAIRS; ++i) {
        const int r = i % T::OWN_ROWS, place = i / T::OWN_ROWS, key = T::own_pair(place / 2) + place % 2;
        float& score = scores.at(r, place);
        score = key < keys ? hooks.score(tile.outer, row_at(T::own_row(r)), first + key, score) : minus_infinity();
      }
    }
  }

  INLINE void visit_keys(OnlineSoftmax<T>& softmax) const {
    const typename T::Queries queries{hooks, tile.outer, 0};
    const typename T::Keys keys{hooks, tile.outer, 0};
    const typename T::Values values{hooks, tile.outer, tile.column_block * T::Values::PACKETS};
    const bool has_rows = Hooks::FILLS_ROWS || T::WARPS_DOWN == 1 || tile.first_row + T::first_row() < tile.end_row;
    constexpr unsigned RUN_STEPS = Hooks::RUN_KEYS / T::KEYS;
    SoftmaxTotals<T> totals;
    unsigned steps = 0;

    queries.fetch(tile.first_row, tile.end_row);
    keys.fetch(tile.begin, tile.end);
    queries.complete(tile.first_row, tile.end_row);
#pragma unroll 1
    for (Index first = tile.begin; first < tile.end; first += T::BLOCK_KEYS, ++steps) {
      if constexpr (RUN_STEPS > 0) {
        if (steps > 0 && steps % RUN_STEPS == 0) {
          if (steps == RUN_STEPS) totals.clear();
          totals.take(softmax);
        }
      }
      typename T::Scores scores;
      keys.complete(first, tile.end);
      __syncthreads();  // The keys have arrived, and no warp still reads the previous values.
      values.fetch(first, tile.end);
      if (has_rows) Products<T>::score(scores);

      values.complete(first, tile.end);
      __syncthreads();  // The values have arrived, and no warp still reads the keys.
      if (first + T::BLOCK_KEYS < tile.end) keys.fetch(first + T::BLOCK_KEYS, tile.end);
      if (has_rows) {
        apply_formula(scores, first);
        softmax.weigh(scores);
        Products<T>::add_values(softmax.sums, scores);
      }
    }
    if (RUN_STEPS > 0 && steps > RUN_STEPS) totals.give_back(softmax);
  }

  static INLINE float* state_of(int row) { return reinterpret_cast<float*>(shared_memory()) + row * SUMS_PITCH; }

  static INLINE void write_states(const OnlineSoftmax<T>& softmax) {
#pragma unroll
    for (int r = 0; r < T::OWN_ROWS; ++r) {
      float* const state = state_of(T::own_row(r)) + T::slice() * SLICE_SIZE;
      float total = softmax.total[r];
      total += shuffle_xor(total, 1);
      total += shuffle_xor(total, 2);
      Products<T>::write_sums(state, softmax.sums, r);
      if (T::lane() % 4 == 0) store(state + T::COLUMNS, Pair{{softmax.largest[r], total}});
    }
  }

  // Merges the slices' states for one vector of a row's columns, in order, and stores the results.
  INLINE void finish_vector(int row, int place, Index vector) const {
    constexpr int WIDTH = Hooks::WIDTH;
    const float* const state = state_of(row);
    Pair statistics[T::SLICES];
    float largest = LOWEST, total;
#pragma unroll
    for (int slice = 0; slice < T::SLICES; ++slice) {
      statistics[slice] = load<2>(state + slice * SLICE_SIZE + T::COLUMNS);
      largest = fmaxf(largest, statistics[slice][0]);
    }
    Vector<float, WIDTH> sums;
#pragma unroll
    for (int slice = 0; slice < T::SLICES; ++slice) {
      const float weight = T::SLICES == 1 ? 1 : weight_of(statistics[slice][0], largest);
      const auto more = load<WIDTH>(state + slice * SLICE_SIZE + place * WIDTH);
      total = slice == 0 ? statistics[slice][1] * weight : total + statistics[slice][1] * weight;
#pragma unroll
      for (int i = 0; i < WIDTH; ++i) sums[i] = slice == 0 ? more[i] * weight : sums[i] + more[i] * weight;
    }
    hooks.epilogue(tile.outer, tile.part, tile.first_row + row, vector, largest, total, sums);
  }

  // Neighbouring threads follow the output in memory.
  INLINE void finish() const {
    constexpr int VECTORS = T::COLUMNS / Hooks::WIDTH, COUNT = T::BLOCK_ROWS * VECTORS;
    const int rows = tile.end_row - tile.first_row;
#pragma unroll 2
    for (unsigned passed = 0; passed < COUNT; passed += Hooks::THREADS) {
      const unsigned i = passed + T::thread();
      const int row = Hooks::STORES_ALONG_ROWS ? i % T::BLOCK_ROWS : i / VECTORS;
      const int place = Hooks::STORES_ALONG_ROWS ? i / T::BLOCK_ROWS : i % VECTORS;
      const int vector = tile.column_block * VECTORS + place;
      const bool exists = (COUNT % Hooks::THREADS == 0 || i < COUNT) && (Hooks::FILLS_ROWS || row < rows);
      if (exists && (Hooks::FILLS_COLUMNS || vector < hooks.vectors())) finish_vector(row, place, vector);
    }
  }

  INLINE void run() const {
    OnlineSoftmax<T> softmax;
    if (tile.begin < tile.end) visit_keys(softmax);
    __syncthreads();
    write_states(softmax);
    __syncthreads();
    finish();
  }
};

// One kernel serves a prompt and then single tokens. With a few rows, its warps divide the keys instead.
template <template <class> class Products, class Hooks>
INLINE void run_attention(const Hooks& hooks) {
  using Many = typename Hooks::ManyRows;
  using Few = typename Hooks::FewRows;
  const AttentionTile<Hooks> tile(hooks);
  if constexpr (Few::BLOCK_ROWS < Many::BLOCK_ROWS) {
    if (hooks.rows() <= Few::BLOCK_ROWS) return Attention<Hooks, Few, Products>{hooks, tile}.run();
  }
  Attention<Hooks, Many, Products>{hooks, tile}.run();
}
