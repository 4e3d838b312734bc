// A depthwise convolution. A block computes a tile of pixels for a block of channels.
//
// The input under the tile, with its halo, is staged in shared memory as floats, and so is the filter.
// A thread then sums a strip of results down one column, for one vector of channels. From one row of
// taps to the next, the strip needs the same inputs but for the last, so those stay in registers.
//
//     halo, one plane for each vector of channels       a thread's strip of 3, under 3 rows of taps
//       . . . . . . . .                                    a
//       . . a . . . . .                                    b a
//       . . b . . . . .                                    c b a      each column is one result
//       . . c . . . . .                                      c b
//       . . . . . . . .                                        c

template <class Hooks>
struct Depthwise {
  using D = typename Hooks::DepthwiseTiling;
  using Index = typename Hooks::Index;
  using Floats = Vector<float, D::WIDTH>;
  static constexpr int FILTER_SIZE = D::WINDOW_ROWS * D::WINDOW_COLUMNS * D::VECTORS;

  const Hooks& hooks;
  Index outer, first_row, first_column, channel_block;

  // `tile` counts the tiles of all the pictures, in row-major order.
  INLINE Depthwise(const Hooks& hooks, Index tile, Index channel_block) : hooks(hooks), channel_block(channel_block) {
    first_column = tile % hooks.result_tiles_across() * D::TILE_COLUMNS;
    first_row = tile / hooks.result_tiles_across() % hooks.result_tiles_down() * D::TILE_ROWS;
    outer = tile / hooks.result_tiles_across() / hooks.result_tiles_down();
  }

  static INLINE Floats* filter() { return reinterpret_cast<Floats*>(shared_memory() + D::FIRST_BYTE); }
  static INLINE Floats* halo() { return filter() + FILTER_SIZE; }

  // Under a stride, a row's columns are dealt into phases, so that neighbouring results read neighbouring banks.
  static INLINE int column_offset(unsigned column) {
    return column % D::STRIDE_ACROSS * D::PHASE_PITCH + column / D::STRIDE_ACROSS;
  }

  // Starts the copy of the filter, as a group of its own.
  INLINE void fetch_filter() const {
    const Floats* const source =
        reinterpret_cast<const Floats*>(hooks.depthwise_filter(outer)) + channel_block * FILTER_SIZE;
    if constexpr (D::VECTORS * D::WIDTH % 4 == 0) {
      for (unsigned i = threadIdx.x * (4 / D::WIDTH); i < FILTER_SIZE; i += Hooks::THREADS * (4 / D::WIDTH)) {
        copy_async(filter() + i, source + i);
      }
    } else {
      for (unsigned i = threadIdx.x; i < FILTER_SIZE; i += Hooks::THREADS) filter()[i] = source[i];
    }
    commit_copies();
  }

  // Fills the halo through the prologue. `sums_at(pixel, vector)` gives the producer's sums, if there is one.
  template <class Sums>
  INLINE void stage(Sums sums_at) const {
    constexpr int PIXELS = D::HALO_ROWS * D::HALO_COLUMNS, COUNT = PIXELS * D::VECTORS;
    constexpr int ROUNDS = (COUNT + Hooks::THREADS - 1) / Hooks::THREADS;
#pragma unroll 1
    for (int first = 0; first < ROUNDS; first += D::BATCH) {
      // A batch's loads are all on their way before the first of its stores has to wait for one.
      Floats batch[D::BATCH];
      int places[D::BATCH];
#pragma unroll
      for (int j = 0; j < D::BATCH; ++j) {
        const unsigned i = (first + j) * Hooks::THREADS + threadIdx.x % Hooks::THREADS;
        const unsigned pixel = D::LOADS_ALONG_PIXELS ? i % PIXELS : i / D::VECTORS;
        const int vector = D::LOADS_ALONG_PIXELS ? i / PIXELS : i % D::VECTORS;
        const int row = pixel / D::HALO_COLUMNS, column = pixel % D::HALO_COLUMNS;
        places[j] = i < COUNT ? vector * D::PLANE_PITCH + row * D::ROW_PITCH + column_offset(column) : -1;
        if (i < COUNT) {
          batch[j] = hooks.depthwise_input(outer, first_row * D::STRIDE_DOWN + row,
                                           first_column * D::STRIDE_ACROSS + column,
                                           channel_block * D::VECTORS + vector, sums_at(pixel, vector));
        }
      }
#pragma unroll
      for (int j = 0; j < D::BATCH; ++j) {
        if (places[j] >= 0) halo()[places[j]] = batch[j];
      }
    }
  }

  // Adds one column of taps to a strip's sums.
  static INLINE void add_taps(Floats (&sums)[D::STRIP], const Floats* input, const Floats* taps) {
    Floats window[D::STRIP];
#pragma unroll
    for (int tap = 0; tap < D::WINDOW_ROWS; ++tap) {
      const Floats weights = taps[tap * D::WINDOW_COLUMNS * D::VECTORS];
#pragma unroll
      for (int i = 0; i < D::STRIP; ++i) {
        if (D::STRIDE_DOWN == D::DILATION_DOWN && tap > 0 && i + 1 < D::STRIP) {
          window[i] = window[(i + 1) % D::STRIP];
        } else {
          window[i] = input[(i * D::STRIDE_DOWN + tap * D::DILATION_DOWN) * D::ROW_PITCH];
        }
#pragma unroll
        for (int lane = 0; lane < D::WIDTH; ++lane) sums[i][lane] += window[i][lane] * weights[lane];
      }
    }
  }

  // Sums the windows and runs the epilogue. Neighbouring threads follow the output in memory.
  INLINE void slide() const {
    constexpr int STRIPS = D::TILE_ROWS / D::STRIP * D::TILE_COLUMNS;
    wait_for_copies<0>();
    __syncthreads();
#pragma unroll 1
    for (unsigned i = threadIdx.x; i < STRIPS * D::VECTORS; i += Hooks::THREADS) {
      const unsigned strip = D::STORES_ALONG_PIXELS ? i % STRIPS : i / D::VECTORS;
      const int place = D::STORES_ALONG_PIXELS ? i / STRIPS : i % D::VECTORS;
      const int top = strip / D::TILE_COLUMNS * D::STRIP, across = strip % D::TILE_COLUMNS;
      const Index row = first_row + top, column = first_column + across, vector = channel_block * D::VECTORS + place;
      if (row >= hooks.result_rows() || column >= hooks.result_columns() || vector >= hooks.result_vectors()) continue;
      const Floats* const input = halo() + place * D::PLANE_PITCH + top * D::STRIDE_DOWN * D::ROW_PITCH + across;
      Floats sums[D::STRIP] = {};
#pragma unroll(D::WINDOW_ROWS * D::WINDOW_COLUMNS <= 9 ? D::WINDOW_COLUMNS : 1)
      for (int tap = 0; tap < D::WINDOW_COLUMNS; ++tap) {
        add_taps(sums, input + column_offset(tap * D::DILATION_ACROSS), filter() + tap * D::VECTORS + place);
      }
#pragma unroll
      for (int j = 0; j < D::STRIP; ++j) {
        if (row + j < hooks.result_rows()) hooks.depthwise_epilogue(outer, row + j, column, vector, sums[j]);
      }
    }
  }
};

template <class Hooks>
INLINE void run_depthwise(const Hooks& hooks) {
  const typename Hooks::Index block = blockIdx.x;
  const Depthwise<Hooks> depthwise(hooks, block / hooks.result_blocks(), block % hooks.result_blocks());
  depthwise.fetch_filter();
  depthwise.stage([](int, int) { return typename Depthwise<Hooks>::Floats{}; });
  depthwise.slide();
}
