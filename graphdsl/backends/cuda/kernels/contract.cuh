// A convolution or a matrix product. A block computes a tile of pixels for a block of channels.
//
// For each block of K, the input under the tile, with its halo, is staged in shared memory through
// the loader. Every tap of the filter then reads it from there, so the loader runs once for each
// element. The filter streams through a second buffer, one row of taps at a time. `Multiplier` does
// the arithmetic, and its sums pass through shared memory to reach the epilogue in whole vectors.

template <class Hooks>
struct Tiling {
  using Operand = typename Hooks::Operand;
  static constexpr int PIXELS = Hooks::TILE_ROWS * Hooks::TILE_COLUMNS;
  static constexpr int VECTOR = 16 / sizeof(Operand);
  // One spare vector for each pixel spreads neighbouring pixels over all the banks.
  static constexpr int PIXEL_PITCH = Hooks::DEPTH + VECTOR;
  static constexpr int INPUT_SIZE = Hooks::HALO_ROWS * Hooks::HALO_COLUMNS * PIXEL_PITCH;
  static constexpr int TAP_SIZE = Hooks::DEPTH * Hooks::CHANNELS;
  static constexpr int FILTER_ROW_SIZE = Hooks::WINDOW_COLUMNS * TAP_SIZE;
  static constexpr int SUMS_PITCH = Hooks::CHANNELS + 4;

  // Where a pixel's first tap lies in the staged input.
  static INLINE int input_offset(int pixel) {
    const int row = pixel / Hooks::TILE_COLUMNS * Hooks::STRIDE_DOWN;
    const int column = pixel % Hooks::TILE_COLUMNS * Hooks::STRIDE_ACROSS;
    return (row * Hooks::HALO_COLUMNS + column) * PIXEL_PITCH;
  }
};

template <class Hooks, class Multiplier>
struct Contraction : Tiling<Hooks> {
  using T = Tiling<Hooks>;
  using Index = typename Hooks::Index;
  using Operand = typename Hooks::Operand;

  const Hooks& hooks;
  Index outer, tile, first_row, first_column, channel_block;

  INLINE explicit Contraction(const Hooks& hooks) : hooks(hooks) {
    const Index block = blockIdx.x, tiles = hooks.tiles_down() * hooks.tiles_across();
    channel_block = block % hooks.channel_blocks();
    tile = block / hooks.channel_blocks() % tiles;
    outer = block / hooks.channel_blocks() / tiles;
    first_row = tile / hooks.tiles_across() * Hooks::TILE_ROWS;
    first_column = tile % hooks.tiles_across() * Hooks::TILE_COLUMNS;
  }

  // Both buffers are double, so that one barrier for each step is enough.
  INLINE Operand* filter_buffer(int side) const {
    return reinterpret_cast<Operand*>(shared_memory()) + side * T::FILTER_ROW_SIZE;
  }

  INLINE Operand* input_buffer(Index depth_block) const {
    return filter_buffer(2) + int(depth_block % Hooks::INPUT_BUFFERS) * T::INPUT_SIZE;
  }

  INLINE void stage_input(Index depth_block) const {
    constexpr int PER_PIXEL = Hooks::DEPTH / T::VECTOR;
    constexpr int COUNT = Hooks::HALO_ROWS * Hooks::HALO_COLUMNS * PER_PIXEL;
    for (int i = threadIdx.x; i < COUNT; i += Hooks::THREADS) {
      const int pixel = i / PER_PIXEL, vector = i % PER_PIXEL;
      const Index row = first_row * Hooks::STRIDE_DOWN + pixel / Hooks::HALO_COLUMNS;
      const Index column = first_column * Hooks::STRIDE_ACROSS + pixel % Hooks::HALO_COLUMNS;
      store(input_buffer(depth_block) + pixel * T::PIXEL_PITCH + vector * T::VECTOR,
            hooks.input(outer, row, column, depth_block * PER_PIXEL + vector));
    }
  }

  INLINE void fetch_filter_row(int side, Index depth_block, int tap_row) const {
    const Index row = (channel_block * hooks.depth_blocks() + depth_block) * Hooks::WINDOW_ROWS + tap_row;
    const Operand* source = hooks.filter(outer) + row * T::FILTER_ROW_SIZE;
    for (int i = threadIdx.x * T::VECTOR; i < T::FILTER_ROW_SIZE; i += Hooks::THREADS * T::VECTOR) {
      copy_async(filter_buffer(side) + i, source + i);
    }
    commit_copies();
  }

  INLINE void multiply(Multiplier& multiplier) const {
    const int taps_down = hooks.taps_down(outer), taps_across = hooks.taps_across(outer);
    if (taps_down == 0 || hooks.depth_blocks() == 0) return;
    int side = 0;
    fetch_filter_row(side, 0, 0);
    for (Index depth_block = 0; depth_block < hooks.depth_blocks(); ++depth_block) {
      stage_input(depth_block);
      for (int tap_row = 0; tap_row < taps_down; ++tap_row, side ^= 1) {
        wait_for_copies<0>();
        __syncthreads();
        if (tap_row + 1 < taps_down) {
          fetch_filter_row(side ^ 1, depth_block, tap_row + 1);
        } else if (depth_block + 1 < hooks.depth_blocks()) {
          fetch_filter_row(side ^ 1, depth_block + 1, 0);
        }
        for (int tap = 0; tap < taps_across; ++tap) {
          const int shift = tap_row * Hooks::DILATION_DOWN * Hooks::HALO_COLUMNS +
                            tap * Hooks::DILATION_ACROSS;
          multiplier.add_tap(input_buffer(depth_block) + shift * T::PIXEL_PITCH,
                             filter_buffer(side) + tap * T::TAP_SIZE);
        }
      }
    }
  }

  // Each thread keeps to one vector of channels, so that its side reductions stay in registers.
  INLINE void finish(const float* sums) const {
    constexpr int WIDTH = Hooks::WIDTH, ACROSS = Hooks::CHANNELS / WIDTH;
    constexpr int DOWN = Hooks::THREADS / ACROSS;
    const int place = threadIdx.x % ACROSS, first_pixel = threadIdx.x / ACROSS;
    const Index vector = channel_block * ACROSS + place;
    const bool has_channels = vector < hooks.channel_vectors();

    typename Hooks::State states[WIDTH];
#pragma unroll
    for (int lane = 0; lane < WIDTH; ++lane) states[lane] = Hooks::start();
    for (int pixel = first_pixel; pixel < T::PIXELS; pixel += DOWN) {
      const Index row = first_row + pixel / Hooks::TILE_COLUMNS;
      const Index column = first_column + pixel % Hooks::TILE_COLUMNS;
      if (has_channels && row < hooks.rows() && column < hooks.columns()) {
        const auto values = load<WIDTH>(sums + pixel * T::SUMS_PITCH + place * WIDTH);
        hooks.epilogue(outer, row, column, vector, values, states);
      }
    }
    if constexpr (Hooks::REDUCES) {
      __syncthreads();
      merge_team<Hooks, DOWN, ACROSS>(states);
      if (has_channels && first_pixel == 0) hooks.store_partials(outer, tile, vector, states);
    }
  }
};

template <class Multiplier, class Hooks>
INLINE void run_contract(const Hooks& hooks) {
  const Contraction<Hooks, Multiplier> contraction(hooks);
  Multiplier multiplier;
  contraction.multiply(multiplier);
  float* const sums = reinterpret_cast<float*>(shared_memory());
  __syncthreads();
  multiplier.write_sums(sums);
  __syncthreads();
  contraction.finish(sums);
}
