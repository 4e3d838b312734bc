// A convolution or a matrix product. A block computes a tile of pixels for a block of channels.
//
// For each block of K, the input under the tile, with its halo, is staged in shared memory. Every tap
// of the filter then reads it from there, so the prologue runs once for each element. A step multiplies
// one column of taps, while the operands of the next few steps are on their way. `Microkernel` does the
// arithmetic, and its sums pass through shared memory to reach the epilogue in whole vectors.

// Where things lie in shared memory. Operands are counted in packets of 16 bytes.
//
// The staged input has a plane for each packet of K, so neighbouring pixels fall in neighbouring
// banks. Under a stride, a row's columns are dealt into phases to keep that so for every tap.
template <class Hooks>
struct Tiling {
  static constexpr int PACKET = 16 / sizeof(typename Hooks::Operand);
  using Packet = Vector<typename Hooks::Operand, PACKET>;
  static constexpr int PIXELS = Hooks::TILE_ROWS * Hooks::TILE_COLUMNS;
  static constexpr int INPUT_SIZE = Hooks::PACKETS * Hooks::PLANE_PITCH;
  static constexpr int TAP_SIZE = Hooks::PACKETS * Hooks::CHANNELS;
  static constexpr int FILTER_SIZE = Hooks::WINDOW_ROWS * TAP_SIZE;
  static constexpr int TAP_ROW_PITCH = Hooks::DILATION_DOWN * Hooks::ROW_PITCH;
  // The warps form slices, each of which sums its own share of K for the whole tile.
  static constexpr int SLICE_THREADS = Hooks::THREADS / Hooks::SLICES;
  static constexpr int SUMS_SIZE = PIXELS * Hooks::SUMS_PITCH;

  static INLINE int slice() { return Hooks::SLICES == 1 ? 0 : threadIdx.x / SLICE_THREADS; }

  static INLINE int column_offset(unsigned column) {
    return column % Hooks::STRIDE_ACROSS * Hooks::PHASE_PITCH + column / Hooks::STRIDE_ACROSS;
  }

  // The offset, within a plane, of the input that a pixel's first tap reads.
  static INLINE int pixel_offset(unsigned pixel) {
    const int row = Hooks::TILE_ROWS == 1 ? 0 : pixel / Hooks::TILE_COLUMNS;
    return row * Hooks::STRIDE_DOWN * Hooks::ROW_PITCH + pixel - row * Hooks::TILE_COLUMNS;
  }
};

// One step of the main loop: a block of K, a column of taps, and the ring buffers that hold them.
template <class Hooks>
struct Step {
  typename Hooks::Index depth_block = 0;
  int tap = 0, input_buffer = 0, filter_buffer = 0;

  INLINE void advance(int taps) {
    if (++filter_buffer == Hooks::STAGES) filter_buffer = 0;
    if (Hooks::WINDOW_COLUMNS > 1 && ++tap < taps) return;
    tap = 0;
    ++depth_block;
    if (++input_buffer == Hooks::INPUT_BUFFERS) input_buffer = 0;
  }
};

// Compensated summation, which keeps a long sum's error from growing with its length. After each run
// of steps the sums are added to totals, and the rounding error of that starts the next run.
template <class Microkernel>
struct KahanSum {
  static constexpr int ACROSS = Microkernel::ACROSS, COUNT = Microkernel::DOWN * ACROSS * 4;
  // Volatile, so that they lie in local memory and leave the registers to the sums.
  volatile float totals[COUNT];
  bool is_used = false;

  template <class Action>
  static INLINE void each_sum(Microkernel& microkernel, Action action) {
#pragma unroll
    for (int i = 0; i < COUNT; ++i) action(i, microkernel.sums[i / 4 / ACROSS][i / 4 % ACROSS][i % 4]);
  }

  INLINE void take(Microkernel& microkernel) {
    each_sum(microkernel, [&](int i, float& sum) {
      const float before = is_used ? totals[i] : 0.0f, after = before + sum, rest = (before - after) + sum;
      totals[i] = after;
      sum = rest - rest == 0 ? rest : 0;  // Once a total is infinite, the rest is not a number to keep.
    });
    is_used = true;
  }

  INLINE void give_back(Microkernel& microkernel) const {
    if (is_used) each_sum(microkernel, [&](int i, float& sum) { sum += totals[i]; });
  }
};

template <class Hooks>
struct Contraction {
  using T = Tiling<Hooks>;
  using Index = typename Hooks::Index;
  using Packet = typename T::Packet;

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

  static INLINE Packet* input_buffer(int number) {
    return reinterpret_cast<Packet*>(shared_memory()) + number * T::INPUT_SIZE;
  }

  static INLINE Packet* filter_buffer(int number) {
    return input_buffer(Hooks::INPUT_BUFFERS) + number * T::FILTER_SIZE;
  }

  // Calls `action(place, row, column, packet)` for this thread's share of a staged input.
  // Neighbouring threads follow the input in global memory, and no eight of them span two rows.
  template <class Action>
  INLINE void each_packet(const Step<Hooks>& step, Action action) const {
    constexpr int COLUMNS = (Hooks::HALO_COLUMNS + Hooks::GROUP - 1) / Hooks::GROUP * Hooks::GROUP;
    constexpr int PIXELS = Hooks::HALO_ROWS * COLUMNS, COUNT = PIXELS * Hooks::PACKETS;
    constexpr int ROUNDS = (COUNT + Hooks::THREADS - 1) / Hooks::THREADS;
#pragma unroll(ROUNDS <= Hooks::UNROLLED_ROUNDS ? ROUNDS : 2)
    for (int round = 0; round < ROUNDS; ++round) {
      const unsigned i = round * Hooks::THREADS + threadIdx.x % Hooks::THREADS;
      const unsigned pixel = Hooks::LOADS_ALONG_PIXELS ? i % PIXELS : i / Hooks::PACKETS;
      const int packet = Hooks::LOADS_ALONG_PIXELS ? i / PIXELS : i % Hooks::PACKETS;
      const int row = pixel / COLUMNS, column = pixel % COLUMNS;
      if (i < COUNT && column < Hooks::HALO_COLUMNS) {
        const int place = packet * Hooks::PLANE_PITCH + row * Hooks::ROW_PITCH + T::column_offset(column);
        action(input_buffer(step.input_buffer) + place, first_row * Hooks::STRIDE_DOWN + row,
               first_column * Hooks::STRIDE_ACROSS + column, step.depth_block * Hooks::PACKETS + packet);
      }
    }
  }

  INLINE void fetch_filter(const Step<Hooks>& step) const {
    const Index block = channel_block * hooks.depth_blocks() + step.depth_block;
    const Packet* const source = reinterpret_cast<const Packet*>(hooks.filter(outer)) +
                                 (block * Hooks::WINDOW_ROWS * Hooks::WINDOW_COLUMNS + step.tap) * T::TAP_SIZE;
#pragma unroll
    for (int first = 0; first < T::FILTER_SIZE; first += Hooks::THREADS) {
      const unsigned i = first + threadIdx.x % Hooks::THREADS;
      const int place = i / T::TAP_SIZE * Hooks::WINDOW_COLUMNS * T::TAP_SIZE + i % T::TAP_SIZE;
      if (i < T::FILTER_SIZE) copy_async(filter_buffer(step.filter_buffer) + i, source + place);
    }
  }

  // Starts the copies that a step needs, as one group. Past the last step the group is empty.
  INLINE void fetch(const Step<Hooks>& step) const {
    if (step.depth_block < hooks.depth_blocks()) {
      fetch_filter(step);
      if (step.tap == 0) {
        each_packet(step, [&](Packet* place, Index row, Index column, Index packet) {
          if constexpr (Hooks::COPIES) {
            const auto* const source = hooks.source(outer, row, column, packet);
            copy_async(place, source ? source : hooks.filter(outer), source != nullptr);
          } else {
            *place = hooks.input(outer, row, column, packet, Packet{});
          }
        });
      }
    }
    commit_copies();
  }

  // A copy cannot apply a prologue, so each thread does that afterwards to the packets that it copied.
  INLINE void apply_prologue(const Step<Hooks>& step) const {
    if constexpr (Hooks::COPIES && Hooks::TRANSFORMS) {
      each_packet(step, [&](Packet* place, Index row, Index column, Index packet) {
        *place = hooks.input(outer, row, column, packet, Packet(*place));
      });
    }
  }

  template <class Microkernel>
  INLINE void multiply(Microkernel& microkernel) const {
    const int taps_down = hooks.taps_down(outer), taps_across = hooks.taps_across(outer);
    if (taps_down == 0 || taps_across == 0) return;
    Step<Hooks> ahead, step;
    KahanSum<Microkernel> kahan;
    int steps_in_run = 0;
#pragma unroll 1
    for (int stage = 1; stage < Hooks::STAGES; ++stage, ahead.advance(taps_across)) fetch(ahead);
#pragma unroll 1
    for (; step.depth_block < hooks.depth_blocks(); step.advance(taps_across)) {
      wait_for_copies<Hooks::STAGES - 2>();
      if (step.tap == 0) apply_prologue(step);
      // This step's operands have arrived, and no thread still reads the previous step's buffers.
      __syncthreads();
      fetch(ahead);
      ahead.advance(taps_across);
      const int shift = T::column_offset(step.tap * Hooks::DILATION_ACROSS);
      microkernel.add_taps(input_buffer(step.input_buffer) + shift, filter_buffer(step.filter_buffer), taps_down);
      if (Hooks::RUN_STEPS > 0 && ++steps_in_run == Hooks::RUN_STEPS) {
        kahan.take(microkernel);
        steps_in_run = 0;
      }
    }
    kahan.give_back(microkernel);
  }

  INLINE void finish_one(const float* sums, int pixel, int place, typename Hooks::State* states) const {
    constexpr int WIDTH = Hooks::WIDTH;
    const Index row = first_row + pixel / Hooks::TILE_COLUMNS;
    const Index column = first_column + pixel % Hooks::TILE_COLUMNS;
    const Index vector = channel_block * (Hooks::CHANNELS / WIDTH) + place;
    if (row >= hooks.rows() || column >= hooks.columns() || vector >= hooks.channel_vectors()) return;
    sums += pixel * Hooks::SUMS_PITCH + place * WIDTH;
    auto total = load<WIDTH>(sums);
#pragma unroll
    for (int slice = 1; slice < Hooks::SLICES; ++slice) {
      const auto part = load<WIDTH>(sums + slice * T::SUMS_SIZE);
#pragma unroll
      for (int lane = 0; lane < WIDTH; ++lane) total[lane] += part[lane];
    }
    hooks.epilogue(outer, row, column, vector, total);
    hooks.accumulate(outer, row, column, vector, total, states);
  }

  // Neighbouring threads follow the output in memory. With side reductions each keeps to one vector
  // of channels, so that its states stay in registers.
  INLINE void finish(const float* sums) const {
    constexpr int ACROSS = Hooks::CHANNELS / Hooks::WIDTH;
    typename Hooks::State states[Hooks::WIDTH];
#pragma unroll
    for (int lane = 0; lane < Hooks::WIDTH; ++lane) states[lane] = Hooks::start();
    if constexpr (Hooks::STORES_ALONG_PIXELS) {
      for (unsigned i = threadIdx.x; i < T::PIXELS * ACROSS; i += Hooks::THREADS) {
        finish_one(sums, i % T::PIXELS, i / T::PIXELS, states);
      }
    } else {
      constexpr int DOWN = Hooks::THREADS / ACROSS;
      const int place = threadIdx.x % ACROSS, first_pixel = threadIdx.x / ACROSS;
      for (int pixel = first_pixel; pixel < T::PIXELS; pixel += DOWN) finish_one(sums, pixel, place, states);
      if constexpr (Hooks::REDUCES) {
        __syncthreads();
        merge_team<Hooks, DOWN, ACROSS>(states);
        const Index vector = channel_block * ACROSS + place;
        if (first_pixel == 0 && vector < hooks.channel_vectors()) hooks.store_partials(outer, tile, vector, states);
      }
    }
  }
};

template <class Microkernel, class Hooks>
INLINE void run_contract(const Hooks& hooks) {
  using T = Tiling<Hooks>;
  const Contraction<Hooks> contraction(hooks);
  Microkernel microkernel;
  contraction.multiply(microkernel);
  float* const sums = reinterpret_cast<float*>(shared_memory());
  __syncthreads();
  microkernel.write_sums(sums + T::slice() * T::SUMS_SIZE);
  __syncthreads();
  contraction.finish(sums);
}
