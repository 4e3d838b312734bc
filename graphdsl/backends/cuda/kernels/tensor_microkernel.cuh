// Tensor cores: half or tf32 operands with single-precision sums, or bytes with 32-bit sums, in
// fragments of 16 pixels by 8 channels. A tap of the filter is [PACKETS][CHANNELS], which is what
// ldmatrix reads. Counted in packets, every type of operand has the same fragments.

template <class Hooks>
struct TensorMicrokernel {
  using T = Tiling<Hooks>;
  using Packet = typename T::Packet;
  using Operand = typename Hooks::Operand;
  using FilterOperand = typename Hooks::FilterOperand;  // A byte may differ from the input's in sign.
  using Sum = typename T::Sum;
  static constexpr int WARPS = T::SLICE_THREADS / 32, WARPS_DOWN = Hooks::WARPS_DOWN;
  static constexpr int DOWN = T::PIXELS / 16 / WARPS_DOWN;
  static constexpr int ACROSS = Hooks::CHANNELS / 8 / (WARPS / WARPS_DOWN);
  // The packets of K in one instruction: a single one serves a few input channels.
  static constexpr int DEEP = Hooks::PACKETS == 1 ? 1 : 2;
  // The fragments of the filter that one ldmatrix brings.
  static constexpr int BATCH = ACROSS < 4 / DEEP ? ACROSS : 4 / DEEP;
  // If each fragment is a row of the tile, the next tap down needs the same ones, but for the last.
  static constexpr bool SLIDES = Hooks::TILE_COLUMNS == 16 && Hooks::STRIDE_DOWN == Hooks::DILATION_DOWN;

  Sum sums[Hooks::PARTS * DOWN][ACROSS][4] = {};
  int input_offset, filter_offset;

  static INLINE int lane() { return threadIdx.x % 32; }
  static INLINE int warp() { return T::thread() / 32 % WARPS; }
  static INLINE int first_pixel() { return warp() % WARPS_DOWN * DOWN * 16; }
  static INLINE int first_channel() { return warp() / WARPS_DOWN * ACROSS * 8; }

  INLINE TensorMicrokernel() {
    // Each lane names one row of one 8x8 matrix, so a fragment's pixels need not be evenly spaced.
    const int packet = T::slice() * DEEP, matrix = lane() / 8 % (BATCH * DEEP);
    const int plane = packet + lane() / 16 % DEEP, channel = first_channel() + matrix / DEEP * 8 + lane() % 8;
    input_offset = opaque(plane * Hooks::PLANE_PITCH + T::pixel_offset(first_pixel() + lane() % 16));
    filter_offset = opaque((packet + matrix % DEEP) * Hooks::CHANNELS + channel);
  }

  INLINE void add_taps(const Packet* input, const Packet* filter, const Vector<Taps, Hooks::PARTS>& taps, int column) {
    input += input_offset;
    filter += filter_offset;
#pragma unroll
    for (int k = 0; k < Hooks::PACKETS; k += DEEP * Hooks::SLICES) {
      unsigned a[DOWN][2 * DEEP];
#pragma unroll
      for (int tap = 0; tap < Hooks::WINDOW_ROWS; ++tap) {
        // A lone part's taps start at the window's corner. Of several, one covers the whole window.
        if (Hooks::PARTS == 1 && !(taps[0].has_row(tap) && taps[0].has_column(column))) break;
        load_input(a, input + k * Hooks::PLANE_PITCH + tap * T::TAP_ROW_PITCH, SLIDES && tap > 0);
#pragma unroll
        for (int part = 0; part < Hooks::PARTS; ++part) {
          const int row = taps[part].rows_before + tap - taps[part].first_row;
          if (taps[part].has_row(tap) && taps[part].has_column(column)) {
            multiply(sums + part * DOWN, a, filter + k * Hooks::CHANNELS + row * T::TAP_SIZE);
          }
        }
      }
    }
  }

  static INLINE void load_input(unsigned (&a)[DOWN][2 * DEEP], const Packet* input, bool slides) {
#pragma unroll
    for (int i = 0; i < DOWN; ++i) {
      const bool is_loaded = !slides || i + 1 == DOWN;
      if (is_loaded) load_matrices(a[i], input + T::pixel_offset(16 * i));
#pragma unroll
      for (int word = 0; word < 2 * DEEP; ++word) {
        if (!is_loaded) a[i][word] = a[(i + 1) % DOWN][word];
        // The hardware would truncate to tf32, which shrinks every sum. The filter is rounded already.
        if (is_loaded && sizeof(Operand) == 4) a[i][word] = round_to_tf32(a[i][word]);
      }
    }
  }

  static INLINE void multiply(Sum (*sums)[ACROSS][4], const unsigned (&a)[DOWN][2 * DEEP], const Packet* filter) {
#pragma unroll
    for (int first = 0; first < ACROSS; first += BATCH) {
      unsigned b[BATCH * DEEP];
      load_matrices(b, filter + first * 8);
#pragma unroll
      for (int j = 0; j < BATCH; ++j) {
#pragma unroll
        for (int i = 0; i < DOWN; ++i) {
          multiply_add<Operand, DEEP, FilterOperand>(sums[i][first + j], a[i], b + j * DEEP);
        }
      }
    }
  }

  INLINE void write_sums(Sum* tile) const {
    tile += (first_pixel() + lane() / 4) * Hooks::SUMS_PITCH + first_channel() + lane() % 4 * 2;
#pragma unroll
    for (int i = 0; i < Hooks::PARTS * DOWN; ++i) {
#pragma unroll
      for (int j = 0; j < ACROSS; ++j) {
        Sum* const upper = tile + 16 * (i % DOWN) * Hooks::SUMS_PITCH + i / DOWN * Hooks::CHANNELS + 8 * j;
        store(upper, Vector<Sum, 2>{{sums[i][j][0], sums[i][j][1]}});
        store(upper + 8 * Hooks::SUMS_PITCH, Vector<Sum, 2>{{sums[i][j][2], sums[i][j][3]}});
      }
    }
  }
};
