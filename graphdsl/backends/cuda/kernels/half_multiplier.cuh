// Tensor cores: half-precision operands and single-precision sums, in fragments of 16 pixels by 8
// channels. A tap of the filter is [DEPTH / 8][CHANNELS][8], which is what ldmatrix reads.

template <class Hooks>
struct HalfMultiplier {
  using T = Tiling<Hooks>;
  static constexpr int WARPS = Hooks::THREADS / 32;
  static constexpr int WARPS_DOWN = T::PIXELS / 16 < WARPS ? T::PIXELS / 16 : WARPS;
  static constexpr int DOWN = T::PIXELS / 16 / WARPS_DOWN;
  static constexpr int ACROSS = Hooks::CHANNELS / 8 / (WARPS / WARPS_DOWN);

  float sums[DOWN][ACROSS][4] = {};

  static INLINE int lane() { return threadIdx.x % 32; }
  static INLINE int first_pixel(int i) { return (threadIdx.x / 32 % WARPS_DOWN * DOWN + i) * 16; }
  static INLINE int first_channel(int j) { return (threadIdx.x / 32 / WARPS_DOWN * ACROSS + j) * 8; }

  INLINE void add_tap(const Half* input, const Half* filter) {
#pragma unroll
    for (int k = 0; k < Hooks::DEPTH; k += 16) {
      // Each lane names its own row, so a fragment's pixels need not be evenly spaced.
      unsigned a[DOWN][4];
#pragma unroll
      for (int i = 0; i < DOWN; ++i) {
        load_matrices(a[i], input + T::input_offset(first_pixel(i) + lane() % 16) + k + lane() / 16 * 8);
      }
#pragma unroll
      for (int j = 0; j < ACROSS; ++j) {
        unsigned b[2];
        const int run = k / 8 + lane() / 8 % 2, channel = first_channel(j) + lane() % 8;
        load_matrices(b, filter + (run * Hooks::CHANNELS + channel) * 8);
#pragma unroll
        for (int i = 0; i < DOWN; ++i) multiply_add(sums[i][j], a[i], b);
      }
    }
  }

  INLINE void write_sums(float* tile) const {
#pragma unroll
    for (int i = 0; i < DOWN; ++i) {
#pragma unroll
      for (int j = 0; j < ACROSS; ++j) {
        const int pixel = first_pixel(i) + lane() / 4, channel = first_channel(j) + lane() % 4 * 2;
        float* const upper = tile + pixel * T::SUMS_PITCH + channel;
        store(upper, Vector<float, 2>{{sums[i][j][0], sums[i][j][1]}});
        store(upper + 8 * T::SUMS_PITCH, Vector<float, 2>{{sums[i][j][2], sums[i][j][3]}});
      }
    }
  }
};
