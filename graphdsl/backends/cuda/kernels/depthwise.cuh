// A depthwise convolution. A block computes a tile of pixels for a block of channels.
//
// The input under the tile, with its halo, is staged in shared memory as floats, and so is the filter.
// A thread then sums a strip of results down one column, for one vector of channels. From one row of
// taps to the next, the strip needs the same inputs but for the last, so those stay in registers.
// For a strip of three, under a column of the halo that holds a, b, c, d and e:
//
//     tap 0:  a b c        loads a, b and c
//     tap 1:    b c d      loads d
//     tap 2:      c d e    loads e

template <class Hooks>
struct Depthwise {
  using D = typename Hooks::DepthwiseTiling;
  using Index = typename Hooks::Index;
  using Floats = Vector<float, D::WIDTH>;
  static constexpr int FILTER_SIZE = D::WINDOW_ROWS * D::WINDOW_COLUMNS * D::VECTORS;
  static constexpr unsigned HALO_PIXELS = D::HALO_ROWS * D::HALO_COLUMNS;

  // One vector of the halo.
  struct Element {
    bool exists;
    int pixel, place, offset;   // Within the halo, the block of channels, and shared memory.
    Index row, column, vector;  // Within the padded input.
  };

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

  // The element of the halo that a thread stages in one round. Neighbouring threads follow the input in
  // memory. Past the halo or the channels it is the last one, so that a load needs no test.
  INLINE Element element(int round) const {
    const unsigned i = round * Hooks::THREADS + threadIdx.x % Hooks::THREADS;
    const unsigned pixel = D::LOADS_ALONG_PIXELS ? i % HALO_PIXELS : minimum(i / D::VECTORS, HALO_PIXELS - 1);
    const int place = D::LOADS_ALONG_PIXELS ? minimum(i / HALO_PIXELS, D::VECTORS - 1u) : i % D::VECTORS;
    const int row = pixel / D::HALO_COLUMNS, column = pixel % D::HALO_COLUMNS;
    const int offset = D::STRIDE_ACROSS == 1 ? pixel : row * D::ROW_PITCH + column_offset(column);
    return {i < HALO_PIXELS * D::VECTORS, int(pixel), place, place * D::PLANE_PITCH + offset,
            first_row * D::STRIDE_DOWN + row, first_column * D::STRIDE_ACROSS + column,
            minimum<Index>(channel_block * D::VECTORS + place, hooks.result_vectors() - 1)};
  }

  // Fills the halo. `fetch(element)` gives what the prologue starts from: a load, or the producer's sums.
  template <class Fetch>
  INLINE void stage(Fetch fetch) const {
    constexpr int ROUNDS = (HALO_PIXELS * D::VECTORS + Hooks::THREADS - 1) / Hooks::THREADS;
#pragma unroll 1
    for (int first = 0; first < ROUNDS; first += D::BATCH) {
      // A batch's loads are all on their way before anything has to wait for one.
      typename Hooks::Raw batch[D::BATCH];
#pragma unroll
      for (int j = 0; j < D::BATCH; ++j) batch[j] = fetch(element(first + j));
#pragma unroll
      for (int j = 0; j < D::BATCH; ++j) {
        const Element at = element(first + j);
        const Floats input = hooks.depthwise_input(outer, at.row, at.column, at.vector, batch[j]);
        if (at.exists) halo()[at.offset] = input;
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
  depthwise.stage([&](const auto& at) { return hooks.depthwise_load(depthwise.outer, at.row, at.column, at.vector); });
  depthwise.slide();
}
