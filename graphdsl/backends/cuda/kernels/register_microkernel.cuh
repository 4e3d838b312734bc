// The microkernel without tensor cores, for true float32, float64 and wide integers: each thread keeps
// a small tile of sums in registers. A tap of the filter is [K][CHANNELS].

template <class Hooks>
struct RegisterMicrokernel {
  using T = Tiling<Hooks>;
  using Packet = typename T::Packet;
  using Sum = typename T::Sum;
  static constexpr int LANES = T::PACKET;
  using Sums = Vector<Sum, LANES>;
  // A thread's pixels and packets of channels are interleaved with the other threads', so that
  // a warp reads neighbouring addresses.
  static constexpr int ACROSS =
      T::PIXELS * Hooks::CHANNELS >= 8 * LANES * T::SLICE_THREADS && Hooks::CHANNELS > LANES ? 2 : 1;
  static constexpr int THREADS_ACROSS = Hooks::CHANNELS / (LANES * ACROSS);
  static constexpr int THREADS_DOWN = T::SLICE_THREADS / THREADS_ACROSS;
  static constexpr int DOWN = T::PIXELS / THREADS_DOWN;

  Sums sums[Hooks::PARTS * DOWN][ACROSS] = {};

  static INLINE int pixel(int i) { return i * THREADS_DOWN + threadIdx.x % T::SLICE_THREADS / THREADS_ACROSS; }
  static INLINE int packet(int j) { return j * THREADS_ACROSS + threadIdx.x % THREADS_ACROSS; }

  INLINE void add_taps(const Packet* input, const Packet* filter, const Vector<Taps, Hooks::PARTS>& taps, int column) {
#pragma unroll
    for (int part = 0; part < Hooks::PARTS; ++part) {
      if (!taps[part].has_column(column)) continue;
      add_rows(sums + part * DOWN, input + taps[part].first_row * T::TAP_ROW_PITCH,
               filter + taps[part].rows_before * T::TAP_SIZE, taps[part].rows);
    }
  }

  static INLINE void add_rows(Sums (*sums)[ACROSS], const Packet* input, const Packet* filter, int taps) {
#pragma unroll 1
    for (int tap = 0; tap < taps; ++tap) {
#pragma unroll 2
      for (int first = 0; first < Hooks::PACKETS; first += Hooks::SLICES) {
        const int k = first + T::slice();
        multiply(sums, input + k * Hooks::PLANE_PITCH + tap * T::TAP_ROW_PITCH,
                 filter + k * Hooks::CHANNELS + tap * T::TAP_SIZE);
      }
    }
  }

  static INLINE void multiply(Sums (*sums)[ACROSS], const Packet* input, const Packet* filter) {
    Packet a[DOWN];
#pragma unroll
    for (int i = 0; i < DOWN; ++i) a[i] = input[T::pixel_offset(pixel(i))];
#pragma unroll
    for (int k = 0; k < Hooks::USED_IN_PACKET; ++k) {
#pragma unroll
      for (int j = 0; j < ACROSS; ++j) {
        const Packet b = filter[k * Hooks::CHANNELS / LANES + packet(j)];
#pragma unroll
        for (int i = 0; i < DOWN; ++i) {
#pragma unroll
          for (int lane = 0; lane < LANES; ++lane) sums[i][j][lane] += Sum(a[i][k]) * Sum(b[lane]);
        }
      }
    }
  }

  INLINE void write_sums(Sum* tile) const {
#pragma unroll
    for (int i = 0; i < Hooks::PARTS * DOWN; ++i) {
      Sum* const first = tile + pixel(i % DOWN) * Hooks::SUMS_PITCH + i / DOWN * Hooks::CHANNELS;
#pragma unroll
      for (int j = 0; j < ACROSS; ++j) store(first + LANES * packet(j), sums[i][j]);
    }
  }
};
