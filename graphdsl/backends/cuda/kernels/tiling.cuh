// What the pieces of a contraction share: where a block's tile is, and its layout in shared memory.
//
// A block may compute several parts, which are neighbouring outer indices that read one input with
// filters of their own, as the phases of a transposed convolution do. Most contractions have one.

// The rectangle of the window that a part's filter covers.
struct Taps {
  int first_row, rows, first_column, columns;
  int rows_before;  // Those of the earlier parts, whose filters come first in shared memory.

  INLINE bool has_row(int row) const { return row >= first_row && row < first_row + rows; }
  INLINE bool has_column(int column) const { return column >= first_column && column < first_column + columns; }
};

// Where things lie in shared memory. Operands are counted in packets of 16 bytes.
//
// The staged input has a plane for each packet of K, so neighbouring pixels fall in neighbouring
// banks. Under a stride, a row's columns are dealt into phases to keep that so for every tap.
template <class Hooks>
struct Tiling {
  static constexpr int PACKET = 16 / sizeof(typename Hooks::Operand);
  using Packet = Vector<typename Hooks::Operand, PACKET>;
  // Integers are summed unsigned, since signed overflow is undefined.
  using Sum = typename Hooks::Sum;
  static constexpr int PIXELS = Hooks::TILE_ROWS * Hooks::TILE_COLUMNS;
  static constexpr int INPUT_SIZE = Hooks::PACKETS * Hooks::PLANE_PITCH;
  static constexpr int TAP_SIZE = Hooks::PACKETS * Hooks::CHANNELS;
  static constexpr int FILTER_SIZE = Hooks::FILTER_ROWS * TAP_SIZE;
  static constexpr int TAP_ROW_PITCH = Hooks::DILATION_DOWN * Hooks::ROW_PITCH;
  // The warps form slices, each of which sums its own share of K for the whole tile.
  static constexpr int SLICE_THREADS = Hooks::THREADS / Hooks::SLICES;
  static constexpr int SUMS_SIZE = PIXELS * Hooks::SUMS_PITCH;

  // The remainder changes nothing, but tells the compiler the range.
  static INLINE unsigned thread() { return threadIdx.x % Hooks::THREADS; }
  static INLINE int slice() { return thread() / SLICE_THREADS; }

  static INLINE int column_offset(unsigned column) {
    return column % Hooks::STRIDE_ACROSS * Hooks::PHASE_PITCH + column / Hooks::STRIDE_ACROSS;
  }

  // The offset, within a plane, of the input that a pixel's first tap reads.
  static INLINE int pixel_offset(unsigned pixel) {
    const int row = Hooks::TILE_ROWS == 1 ? 0 : pixel / Hooks::TILE_COLUMNS;
    return row * Hooks::STRIDE_DOWN * Hooks::ROW_PITCH + pixel - row * Hooks::TILE_COLUMNS;
  }

  // One vector of a pixel's finished sums, added over the slices.
  template <int WIDTH>
  static INLINE Vector<Sum, WIDTH> total(int pixel, int place) {
    const Sum* const sums = reinterpret_cast<Sum*>(shared_memory()) + pixel * Hooks::SUMS_PITCH + place * WIDTH;
    auto total = load<WIDTH>(sums);
#pragma unroll
    for (int slice = 1; slice < Hooks::SLICES; ++slice) {
      const auto more = load<WIDTH>(sums + slice * SUMS_SIZE);
#pragma unroll
      for (int lane = 0; lane < WIDTH; ++lane) total[lane] += more[lane];
    }
    return total;
  }
};

// The tile that this block computes.
template <class Hooks>
struct Tile {
  typename Hooks::Index outer, number, down, across, channel_block;

  INLINE explicit Tile(const Hooks& hooks) {
    // Each of these counts is a factor of the grid's size, so 32 bits hold it.
    const unsigned channel_blocks = hooks.channel_blocks(), tiles_across = hooks.tiles_across();
    const unsigned tiles = hooks.tiles_down() * tiles_across, rest = blockIdx.x / channel_blocks;
    const unsigned tile = hooks.outers() == 1 ? rest : rest % tiles;
    channel_block = blockIdx.x % channel_blocks;
    outer = hooks.outers() == 1 ? 0 : rest / tiles;
    number = tile;
    down = hooks.tiles_down() == 1 ? 0 : tile / tiles_across;
    across = tile - down * tiles_across;
  }

  INLINE typename Hooks::Index first_row() const { return down * Hooks::TILE_ROWS; }
  INLINE typename Hooks::Index first_column() const { return across * Hooks::TILE_COLUMNS; }
};
