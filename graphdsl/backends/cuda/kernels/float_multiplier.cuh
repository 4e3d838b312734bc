// True single precision: each thread keeps a small tile of sums in registers.
// A tap of the filter is [DEPTH][CHANNELS].

template <class Hooks>
struct FloatMultiplier {
  using T = Tiling<Hooks>;
  // A thread's pixels and vectors of channels are interleaved with the other threads', so that
  // a warp reads neighbouring addresses.
  static constexpr int VECTORS = T::PIXELS * Hooks::CHANNELS >= 32 * Hooks::THREADS ? 2 : 1;
  static constexpr int THREADS_ACROSS = Hooks::CHANNELS / (4 * VECTORS);
  static constexpr int THREADS_DOWN = Hooks::THREADS / THREADS_ACROSS;
  static constexpr int PIXELS = T::PIXELS / THREADS_DOWN;

  Vector<float, 4> sums[PIXELS][VECTORS] = {};

  static INLINE int pixel(int i) { return i * THREADS_DOWN + threadIdx.x / THREADS_ACROSS; }
  static INLINE int channel(int j) { return (j * THREADS_ACROSS + threadIdx.x % THREADS_ACROSS) * 4; }

  INLINE void add_tap(const float* input, const float* filter) {
#pragma unroll 2
    for (int k = 0; k < Hooks::DEPTH; k += 4) {
      Vector<float, 4> a[PIXELS];
#pragma unroll
      for (int i = 0; i < PIXELS; ++i) a[i] = load<4>(input + T::input_offset(pixel(i)) + k);
#pragma unroll
      for (int step = 0; step < Hooks::STEPS_IN_VECTOR; ++step) {
#pragma unroll
        for (int j = 0; j < VECTORS; ++j) {
          const auto b = load<4>(filter + (k + step) * Hooks::CHANNELS + channel(j));
#pragma unroll
          for (int i = 0; i < PIXELS; ++i) {
#pragma unroll
            for (int lane = 0; lane < 4; ++lane) sums[i][j][lane] += a[i][step] * b[lane];
          }
        }
      }
    }
  }

  INLINE void write_sums(float* tile) const {
#pragma unroll
    for (int i = 0; i < PIXELS; ++i) {
#pragma unroll
      for (int j = 0; j < VECTORS; ++j) store(tile + pixel(i) * T::SUMS_PITCH + channel(j), sums[i][j]);
    }
  }
};
